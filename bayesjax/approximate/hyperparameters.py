"""Integrate over the outer coordinates of a marginal density, and check its inner Gaussians.

The nodes are a low-discrepancy sample of a heavy-tailed proposal around the mode, and importance
weights bring out the skew. Some come from a wider one, in case the posterior has a long tail.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bayesjax.approximate import accuracy, importance
from bayesjax.approximate.importance import Estimator
from bayesjax.approximate.integration import Drawn
from bayesjax.approximate.proposal import Proposal, fitted
from bayesjax.core.factors import Dense
from bayesjax.core.gaussian import Gaussian

_CHECK_DRAWS = 200
_WIDER = 3.0
_DOUBTFUL = 3  # how many times the usual nodes a doubt may take
_HOPEFUL = 0.1  # the share of effective nodes from which unreliable weights earn another round
_EASY = 0.5  # of the tolerable noise, under which fewer nodes than usual will do
_SURE = 2.5  # standard errors


class Drawer(NamedTuple):
    """`call(outer, noise)` gives `each` draws at every outer position, from `size` normals each."""

    call: Callable[[np.ndarray, np.ndarray], Drawn]
    each: int
    size: int

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, self.each, self.size))

    def draw(self, rng: np.random.Generator, outer: np.ndarray) -> Drawn:
        return self.call(outer, self.noise(rng, len(outer)))


class Integrated(NamedTuple):
    positions: np.ndarray
    log_ratios: np.ndarray  # of the true posterior to what the positions are drawn from
    weights: importance.Weights  # of the nodes
    nodes: np.ndarray
    failed: np.ndarray  # which of them have no density, among those that are not far out
    noise: np.ndarray  # of the mean and the spread of each quantity, over what is tolerable


@np.errstate(all="ignore")
def integrate(
    rng: np.random.Generator,
    target: Estimator,
    start: Gaussian,
    quantities: accuracy.Quantities,
    counts: tuple[int, int, int],
) -> Integrated:
    """Draws from the approximate posterior, where the `target` gives a `Drawn`.

    `counts` are those of the nodes in a round, of the usual nodes in all, and of the draws.
    More nodes follow if they could settle a doubt about the weights or the `quantities`.
    """
    count, usual, draws = counts
    pilot, far, one = count // 4, count // 8, np.ones(1)
    rounds = round(_DOUBTFUL * usual / count)
    near, sample = fitted(rng, target, Proposal([start], one), pilot, even=True)
    wide = near.components[0]._replace(factor=Dense(_WIDER * near.components[0].matrix))
    used: list[Gaussian] = []
    for done in range(rounds):
        for part, size in (near, count - far - pilot * (not done)), (Proposal([wide], one), far):
            sample = sample.joined(part.sample(rng, target, size, even=True))
        used += [*near.components, wide]
        shares = np.tile([count - far, far], done + 1) / (count * (done + 1))
        parts = Proposal(used, shares).parts(nodes := sample.points)
        ratios = sample._replace(log_proposal=logsumexp(parts, axis=0)).log_ratios
        weights = importance.weigh(ratios)
        reference = accuracy.Reference(quantities(nodes), weights.weights)
        noise = (_SURE * reference.noise() / accuracy.LIMITS)[:2]
        is_enough = noise.max() < _EASY or len(nodes) >= usual
        if weights.reliable and is_enough and not 1 < noise.max() < (rounds / (done + 1)) ** 0.5:
            break
        if not weights.reliable:
            if is_enough and weights.effective_size < _HOPEFUL * len(nodes):
                break
            # Squared weights lead to where the nodes were too thin.
            near = near.adapted(nodes, weights.weights**2 * weights.effective_size)
    positions, inner = sample.extras
    shares, each = weights.weights, inner.shape[1]
    if not weights.reliable:  # A few nodes would take all the draws.
        shares = np.isfinite(ratios) / max(np.isfinite(ratios).sum(), 1)
        inner = np.fmax(inner, -np.inf) + ratios[:, None]
    chosen = importance.resample(rng, np.repeat(shares, each) / each, draws)
    inner = inner.ravel()[chosen]
    return Integrated(
        positions.reshape(-1, positions.shape[-1])[chosen],
        np.where(np.isfinite(inner), inner, -np.inf), weights, nodes,
        ~np.isfinite(ratios) & (parts[0] > parts[1]), noise,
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
