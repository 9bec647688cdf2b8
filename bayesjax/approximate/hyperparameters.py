"""Integrate over the outer coordinates of a marginal density, and check its inner Gaussians.

The nodes are a low-discrepancy sample of Student's t around the mode, moved and stretched to the
weighted moments of a pilot sample if that fits badly. Importance weights then bring out the skew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp, stdtrit

from bayesjax.approximate import importance
from bayesjax.approximate.integration import Drawn

_PILOTS = 3
_FITS = 0.6  # the share of effective nodes that is not worth another pilot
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


def _even(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """Points of the unit cube: a randomly shifted Kronecker sequence, or beyond a few dimensions,
    where a short one is uneven, a Latin hypercube."""
    if size > 6:
        order = rng.permuted(np.tile(np.arange(count), (size, 1)), axis=1).T
        return (order + rng.random((count, size))) / count
    root = 2.0
    for _ in range(40):
        root = (1 + root) ** (1 / (size + 1))
    return (rng.random(size) + np.outer(np.arange(count), root ** -np.arange(1.0, size + 1))) % 1


def integrate(
    rng: np.random.Generator,
    drawer: Drawer,
    centre: np.ndarray,
    factor: np.ndarray,
    counts: tuple[int, int],
) -> Integrated:
    """Draws from the approximate posterior. `counts` are those of the nodes and of the draws."""
    (count, draws), size = counts, centre.size
    freedom, pilot = max(5, 2 * size), count // 4

    def sample(count: int) -> tuple[np.ndarray, ...]:
        scores = stdtrit(freedom, np.clip(_even(rng, count, size), 1e-12, 1 - 1e-12))
        nodes = centre + scores @ factor.T
        drawn = drawer.call(nodes, drawer.noise(rng, count))
        ratios = drawn.marginal + (freedom + 1) / 2 * np.log1p(scores**2 / freedom).sum(axis=1)
        return nodes, np.where(np.isfinite(ratios), ratios, -np.inf), *drawn[1:]

    for attempt in range(_PILOTS + 1):
        first = sample(pilot)
        weights = importance.weigh(first[1])
        effective = weights.effective_size
        if effective > _FITS * pilot or effective < 2 * size or attempt == _PILOTS:
            break
        # The present proposal counts as some nodes too, which steadies a small pilot.
        trust, mean = effective / (effective + 3 * size), weights.weights @ first[0]
        spread = (first[0] - mean) * np.sqrt(weights.weights)[:, None]
        factor = np.linalg.qr(
            np.vstack([trust**0.5 * spread, (1 - trust) ** 0.5 * factor.T]), "r"
        ).T
        centre = centre + trust * (mean - centre)
    nodes, ratios, positions, inner = map(np.concatenate, zip(first, sample(count - pilot)))
    weights = importance.weigh(ratios)
    shares = weights.weights
    if not weights.reliable:  # A few nodes would take all the draws.
        shares, inner = np.isfinite(ratios) / np.isfinite(ratios).sum(), inner + ratios[:, None]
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
