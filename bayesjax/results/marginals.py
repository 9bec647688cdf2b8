"""The estimates and 90% intervals of a result, and how far its Monte Carlo error could move them.

A quantile is bounded by order statistics, as in Vehtari et al. (2021), so its error needs no
estimate of a density, and is as lopsided as the tail.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtri

from bayesjax.results.convergence import by_blocks, convergence, unwrapped
from bayesjax.results.fit import Fit

_TAIL = 0.05
# The quantiles that are kept around each end, by their offset in logits. They span six standard
# errors at 100 effective draws.
_STEP, _STEPS = 0.2, 15
_LEVELS = expit(np.add.outer(logit([_TAIL, 1 - _TAIL]), _STEP * np.arange(-_STEPS, _STEPS + 1)))
# Of n even points in a region of d dimensions only those at its edge are a matter of chance, which
# cuts the variance by n^(-1/d). The constant allows for their coming in sets, with uneven weights.
_UNEVEN = 2.0


class Marginals(NamedTuple):
    """Arrays whose last axis is the element."""

    estimate: np.ndarray
    sd: np.ndarray
    tails: np.ndarray  # (end, offset, element): the quantiles at `_LEVELS`
    kurtosis: np.ndarray
    core: np.ndarray  # the sd of the draws, with those outside the interval moved to its ends
    noise: np.ndarray  # the reciprocal of the effective sample size

    @property
    def points(self) -> np.ndarray:
        """The estimate, and the two ends of the interval."""
        return np.vstack([self.estimate, self.tails[:, _STEPS]])

    def taken(self, elements: np.ndarray) -> Marginals:
        return Marginals(*(array[..., elements] for array in self))

    def moved(self, shift: np.ndarray) -> Marginals:
        return self._replace(estimate=self.estimate + shift, tails=self.tails + shift)

    def grown(self, growth: float) -> Marginals:
        """As sure as so many times the draws would make them."""
        return self._replace(noise=self.noise / growth)

    @np.errstate(all="ignore")
    def reach(self, errors: float) -> tuple[np.ndarray, np.ndarray]:
        """How far below and above the `points` their true values may lie, within so many standard
        errors."""
        share = errors * np.sqrt(self.noise)
        steps = np.nan_to_num(share / np.sqrt(_TAIL * (1 - _TAIL)) / _STEP, nan=np.inf)
        whole, columns = np.fmin(steps, _STEPS - 1).astype(int), np.arange(steps.size)

        def along(sign: int) -> np.ndarray:
            near, far = (self.tails[:, _STEPS + sign * n, columns] for n in (whole, whole + 1))
            ends = sign * (near + (steps - whole) * (far - near) - self.tails[:, _STEPS])
            mean = np.where(share > 0, share * self.sd, 0.0)
            return np.vstack([mean, np.where(steps > _STEPS, np.inf, ends)])

        return along(-1), along(1)

    @np.errstate(all="ignore")
    def unit(self, errors: float = 0.0) -> np.ndarray:
        """The spread in which errors are measured, or its bound so many standard errors above or
        below. It is the sd, unless half the interval is less: a tail so heavy would excuse any
        error. The error of an sd grows with the kurtosis, but no outlier inflates the `core`."""
        share = errors * np.sqrt(self.noise)
        relative = share * np.sqrt(np.fmax(self.kurtosis - 1, 0))
        (_, low, high), (down, up) = self.points, self.reach(abs(errors))
        if errors < 0:
            sd = np.fmax(self.sd * np.sqrt(1 + relative), self.core * np.exp(share))
            width = high - low - np.hypot(up[1], down[2])
        else:
            sd, width = self.sd * np.exp(relative / 2), high - low + np.hypot(down[1], up[2])
        return np.where(high > low, np.clip(width / 2, 0, sd), sd)


def of_mode(estimate: np.ndarray, error: np.ndarray) -> Marginals:
    """With the intervals of a Gaussian, and no Monte Carlo error."""
    ends = estimate + np.outer(ndtri([_TAIL, 1 - _TAIL]), error)
    tails, zero = np.repeat(ends[:, None], _LEVELS.shape[1], axis=1), np.zeros(estimate.size)
    return Marginals(estimate, error, tails, zero + 3, error, zero)


class _Nodes(NamedTuple):
    """The draws of a marginal Laplace fit share a few values of the hyperparameters."""

    order: np.ndarray  # of the draws, which brings those of each node together
    starts: np.ndarray  # of each node's run
    copies: float  # the factor by which repeated draws raise a variance
    dimensions: int


def _nodes(fit: Fit, latents: Sequence[str]) -> _Nodes | None:
    if fit.method != "marginal laplace":
        return None
    count = fit.positions.shape[1]
    kept = [fit.draws[name].reshape(count, -1) for name in latents if name not in fit.integrated]
    _, owners, sizes = np.unique(np.hstack(kept).sum(1), return_inverse=True, return_counts=True)
    copies = np.unique(fit.positions[0].sum(axis=1), return_counts=True)[1]
    dimensions = sum(array.shape[1] for array in kept)
    return _Nodes(owners.argsort(), sizes.cumsum() - sizes, copies @ copies / count, dimensions)


def _node_variance(nodes: _Nodes, scores: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """What sharing nodes adds to the relative variance of a mean, or of the share of the draws in
    either tail, whichever is most. The `scores` are centred."""
    scores, sizes = scores.take(nodes.order, axis=1), np.diff([*nodes.starts, len(nodes.order)])

    def added(sums: np.ndarray, independent: np.ndarray, weights: np.ndarray) -> np.ndarray:
        effective = weights.sum(axis=-1) ** 2 / np.vecdot(weights, weights)
        unevenness = np.fmin(_UNEVEN * effective ** (-1 / nodes.dimensions), 1)
        return unevenness * np.fmax(np.vecdot(sums, sums) / independent - nodes.copies, 0)

    found = [added(np.add.reduceat(scores, nodes.starts, 1), np.vecdot(scores, scores), sizes)]
    for beyond in scores <= ends[0, :, None], scores >= ends[1, :, None]:
        counts = np.add.reduceat(beyond, nodes.starts, 1, float)
        found.append(added(counts - _TAIL * sizes, sizes.sum() * _TAIL * (1 - _TAIL), counts))
    return np.max(found, axis=0) / sizes.sum()


def _statistics(nodes: _Nodes | None, block: np.ndarray) -> np.ndarray:
    """Of (element, chain, draw): the mean, sd, kurtosis, core and nodes' noise, then the tails."""
    values = block.reshape(len(block), -1)
    count, mean, width = values.shape[1], values.mean(axis=1), np.ptp(values, axis=1)
    scores = values - mean[:, None]
    scores /= width[:, None]  # Fourth powers must not overflow.
    squares = scores * scores
    variance, fourth = squares.mean(axis=1), np.vecdot(squares, squares) / count
    values.sort()
    below, part = np.divmod(_LEVELS.ravel() * (count - 1), 1)
    lower, upper = values[:, below.astype(int)], values[:, below.astype(int) + 1]
    tails = (lower + part * (upper - lower)).T
    ends = (tails.reshape(*_LEVELS.shape, -1)[:, _STEPS] - mean) / width
    shared = _node_variance(nodes, scores, ends) if nodes else np.zeros(len(block))
    inner = np.clip(scores, *ends[:, :, None], out=scores)
    core = width * np.sqrt(np.vecdot(inner, inner) / count - inner.mean(axis=1) ** 2)
    sd = width * np.sqrt(variance * count / (count - 1))
    return np.vstack([mean, sd, fourth / variance**2, core, shared, tails])


def of_draws(
    draws: np.ndarray, sizes: np.ndarray | float, nodes: _Nodes | None = None
) -> Marginals:
    """From (chain, draw, element), which are worth `sizes` independent draws. Draws that are not
    all finite give NaN."""
    rows = by_blocks(partial(_statistics, nodes), draws, 5 + _LEVELS.size)
    noise = np.ones(draws.shape[2]) / sizes
    for column in np.flatnonzero(np.isnan(rows[0])):
        if np.all(draws[..., column] == (value := draws[0, 0, column])):
            rows[:, column], rows[1:5, column], noise[column] = value, 0, 0
    mean, sd, kurtosis, core, shared = rows[:5]
    tails = rows[5:].reshape(*_LEVELS.shape, draws.shape[2])
    return Marginals(mean, sd, tails, kurtosis, core, noise + shared)


def of_fit(
    fit: Fit, sites: Sequence[str], latents: Sequence[str], aligned: Mapping[str, np.ndarray] | None
) -> Marginals:
    """Of the elements of `sites`, from the fit's draws or from the same `aligned`."""
    draws = unwrapped({name: (aligned or fit.draws)[name] for name in sites}, fit.source.periods)
    nodes, checks, parts = _nodes(fit, latents), fit.diagnostics, []
    for name, array in draws.items():
        flat = array.reshape(*array.shape[:2], np.prod(array.shape[2:], dtype=int))
        if checks is None:
            sizes = flat.shape[0] * flat.shape[1] / (nodes.copies if nodes else 1)
        elif name in checks.ess_bulk and not aligned:
            sizes = np.minimum(checks.ess_bulk[name], checks.ess_tail[name]).ravel()
        else:
            sizes = np.minimum(*convergence(flat)[1:])
        parts.append(of_draws(flat, sizes, nodes))
    return Marginals(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts)))
