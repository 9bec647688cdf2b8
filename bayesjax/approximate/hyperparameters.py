"""Integrate over the outer coordinates of a marginal density, and check its inner Gaussians.

The nodes are a low-discrepancy sample of a heavy-tailed proposal around the mode, and importance
weights bring out the skew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesjax.approximate import importance
from bayesjax.approximate.integration import Drawn
from bayesjax.approximate.proposal import fitted, mixture

_CHECK_DRAWS = 200


class Drawer(NamedTuple):
    """`call(outer, noise)` gives `each` draws at every outer position, from `size` normals each."""

    call: Callable[[np.ndarray, np.ndarray], Drawn]
    each: int
    size: int

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, self.each, self.size))


class Integrated(NamedTuple):
    positions: np.ndarray
    log_ratios: np.ndarray  # of the true posterior to what the positions are drawn from
    weights: importance.Weights  # of the nodes
    nodes: np.ndarray
    failed: np.ndarray  # which of them have no density


@np.errstate(all="ignore")
def integrate(
    rng: np.random.Generator,
    drawer: Drawer,
    centre: np.ndarray,
    factor: np.ndarray,
    counts: tuple[int, int],
) -> Integrated:
    """Draws from the approximate posterior. `counts` are those of the nodes and of the draws."""
    (count, draws), pilot = counts, counts[0] // 4

    def target(nodes: np.ndarray) -> Drawn:
        return drawer.call(nodes, drawer.noise(rng, len(nodes)))

    proposal, first = fitted(rng, target, mixture([centre], [factor], np.ones(1)), pilot, even=True)
    rest = proposal.sample(rng, target, count - pilot, even=True)
    nodes, ratios, (positions, inner) = first.joined(rest)
    weights = importance.weigh(ratios)
    shares = weights.weights
    if not weights.reliable:  # A few nodes would take all the draws.
        shares = np.isfinite(ratios) / max(np.isfinite(ratios).sum(), 1)
        inner = np.fmax(inner, -np.inf) + ratios[:, None]
    chosen = importance.resample(rng, np.repeat(shares, drawer.each) / drawer.each, draws)
    inner = inner.ravel()[chosen]
    return Integrated(
        positions.reshape(-1, positions.shape[-1])[chosen],
        np.where(np.isfinite(inner), inner, -np.inf), weights, nodes, ~np.isfinite(ratios),
    )  # fmt: skip


@np.errstate(all="ignore")
def bias(
    rng: np.random.Generator, drawer: Drawer, centre: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """How far the inner Gaussians displace the posterior along each row of `directions`, in units
    of that row, less two standard errors of this estimate.

    The marginal is off by the log mean of the inner importance ratios, and the slope of that tilts
    the posterior. With many effects the mean is beyond any sample, but the log ratio is then a long
    sum and its first two cumulants give it. All points share their noise.
    """
    repeats = -(-_CHECK_DRAWS // drawer.each)
    points = centre + np.concatenate([directions, -directions])
    noise = np.tile(drawer.noise(rng, repeats), (len(points), 1, 1))
    ratios = drawer.call(np.repeat(points, repeats, axis=0), noise).log_ratios
    ratios = ratios.reshape(2, len(directions), -1)[..., :_CHECK_DRAWS]
    if np.nanmedian(ratios.std(axis=-1)) < 2:
        terms = np.exp(ratios - logsumexp(ratios, axis=-1, keepdims=True)) * _CHECK_DRAWS
        errors = logsumexp(ratios, axis=-1)
    else:
        terms = ratios + 0.5 * (ratios - ratios.mean(axis=-1, keepdims=True)) ** 2
        errors = terms.mean(axis=-1)
    slopes, noise = (errors[0] - errors[1]) / 2, (terms[0] - terms[1]).std(axis=-1) / 2
    return np.nan_to_num(np.abs(slopes) - 2 * noise / _CHECK_DRAWS**0.5, nan=np.inf)
