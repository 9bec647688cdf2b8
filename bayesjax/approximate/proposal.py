"""A heavy-tailed proposal: a mixture with a component for each mode, which learns from its draws.

A component is Student's t along each axis of its factor. Polynomial tails keep the importance
ratios of most posteriors bounded, where a Gaussian's would not be.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, logsumexp, softmax, stdtrit

from bayesjax.approximate import importance

# From positions to the log density, or the log of an unbiased estimate of it, and then anything
# else.
type Estimator = Callable[[np.ndarray], tuple[np.ndarray, ...]]

_PILOTS = 4
_FITS = 0.6  # the share of effective draws that is not worth another pilot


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


class Sample(NamedTuple):
    points: np.ndarray
    log_ratios: np.ndarray  # of the target to the proposal; minus infinity where it has no density
    extras: tuple[Any, ...]

    def joined(self, other: Sample) -> Sample:
        extras = tuple(map(np.concatenate, zip(self.extras, other.extras)))
        return Sample(np.vstack([self[0], other[0]]), np.append(self[1], other[1]), extras)


class Proposal(NamedTuple):
    centres: np.ndarray  # (component, coordinate)
    factors: np.ndarray
    shares: np.ndarray

    @property
    def _freedom(self) -> float:
        """Heavy tails cost a share of the draws for each dimension, so they lighten as those
        grow."""
        return 2 + 3 * self.centres.shape[1] ** 0.5

    def _parts(self, points: np.ndarray) -> np.ndarray:
        """The log of each component's share of the density, by row."""
        freedom, parts = self._freedom, []
        for centre, factor, share in zip(*self):
            units = np.linalg.norm(factor, axis=1)
            scores = (points - centre) / units @ np.linalg.inv(factor / units[:, None]).T
            tails = np.log1p(scores**2 / freedom).sum(axis=1)
            parts.append(np.log(share) - np.linalg.slogdet(factor)[1] - (freedom + 1) / 2 * tails)
        return np.array(parts) - points.shape[1] * (np.log(freedom) / 2 + betaln(0.5, freedom / 2))

    def ratios(self, target: Estimator, points: np.ndarray) -> Sample:
        values, *extras = target(points)
        ratios = values - logsumexp(self._parts(points), axis=0)
        return Sample(points, np.where(np.isfinite(ratios), ratios, -np.inf), tuple(extras))

    def sample(
        self, rng: np.random.Generator, target: Estimator, count: int, even: bool = False
    ) -> Sample:
        """Independent draws, or `even` ones, which integrate better but give no error."""
        size = self.centres.shape[1]
        if even:
            points = stdtrit(self._freedom, np.clip(_even(rng, count, size), 1e-12, 1 - 1e-12))
        else:
            points = rng.standard_t(self._freedom, (count, size))
        owners = rng.choice(len(self.shares), count, p=self.shares)
        for index, (centre, factor) in enumerate(zip(self.centres, self.factors)):
            points[owners == index] = centre + points[owners == index] @ factor.T
        return self.ratios(target, points)

    def adapted(self, points: np.ndarray, weights: np.ndarray) -> Proposal:
        """Each component moved towards the moments of its share of some weighted points."""
        owned, size = softmax(self._parts(points), axis=0) * weights, points.shape[1]
        centres, factors = self.centres.copy(), self.factors.copy()
        for index in np.flatnonzero(owned.sum(axis=1) > 1e-6):
            own = owned[index] / owned[index].sum()
            # The present component counts as some points too, which steadies a small sample.
            trust, mean = 1 / (1 + (size**2 / 4 + 3 * size) * own @ own), own @ points
            rows = [
                (points - mean) * np.sqrt(trust * own)[:, None],
                (1 - trust) ** 0.5 * factors[index].T,
            ]
            factors[index] = np.linalg.qr(np.vstack(rows), "r").T
            centres[index] += trust * (mean - centres[index])
        return mixture(centres, factors, owned.sum(axis=1))


def mixture(centres: Any, factors: Any, masses: np.ndarray) -> Proposal:
    """Every component keeps some draws, in case its mass was underestimated."""
    return Proposal(
        np.array(centres), np.array(factors), 0.95 * masses / masses.sum() + 0.05 / len(masses)
    )


def fitted(
    rng: np.random.Generator, target: Estimator, proposal: Proposal, count: int, even: bool = False
) -> tuple[Proposal, Sample]:
    """The proposal after as many pilots of `count` draws as help, and a last sample from it."""
    for _ in range(_PILOTS):
        sample = proposal.sample(rng, target, count, even)
        ratios, weights = sample.log_ratios, importance.weigh(sample.log_ratios)
        if not 0 < weights.effective_size < _FITS * count:
            return proposal, sample
        for _ in range(20):  # Flatter weights lead part of the way, from more than a few points.
            if weights.effective_size >= 0.05 * np.isfinite(ratios).sum():
                break
            weights = importance.weigh(ratios := ratios / 2)
        proposal = proposal.adapted(sample.points, weights.weights)
    return proposal, proposal.sample(rng, target, count, even)
