"""Importance ratios and their weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bayesjax.approximate.pareto import smooth_weights

CHECKED = 1000  # draws that give a steady Pareto k

# From positions to the log density, or the log of an unbiased estimate of it, and then anything
# else.
type Estimator = Callable[[np.ndarray], tuple[np.ndarray, ...]]


class Sample(NamedTuple):
    """Points of a proposal, by row, after any axis for data sets."""

    points: np.ndarray
    log_proposal: np.ndarray
    log_target: np.ndarray
    extras: tuple[Any, ...] = ()

    @property
    def log_ratios(self) -> np.ndarray:
        """Of the target to the proposal; minus infinity where the target has no density."""
        ratios = self.log_target - self.log_proposal
        return np.where(np.isfinite(ratios), ratios, -np.inf)

    def joined(self, *others: Sample) -> Sample:
        fields = zip(*((*sample[:3], *sample.extras) for sample in (self, *others)))
        arrays = [np.concatenate(parts, self.log_target.ndim - 1) for parts in fields]
        return Sample(arrays[0], arrays[1], arrays[2], tuple(arrays[3:]))


def evaluated(target: Estimator, points: np.ndarray, log_proposal: np.ndarray) -> Sample:
    values, *extras = target(points)
    return Sample(points, log_proposal, values, tuple(extras))


class Weights(NamedTuple):
    """Normalised importance weights, and the tail index of the ratios behind them."""

    weights: np.ndarray
    pareto_k: float

    @property
    def effective_size(self) -> float:
        total = self.weights @ self.weights
        return float(1 / total) if total else 0.0

    @property
    def are_even(self) -> bool:
        """Whether half of the draws survive."""
        return self.effective_size > 0.5 * len(self.weights)

    @property
    def reliable(self) -> bool:
        """Whether the weighted draws stand for the target (Vehtari et al. 2024). The index knows no
        scale, so it can be large for weights that all but agree."""
        enough = self.effective_size > 0.02 * len(self.weights)
        return self.are_even or (self.pareto_k <= 0.7 and enough)


def weigh(ratios: np.ndarray) -> Weights:
    log_weights, pareto_k = smooth_weights(ratios)
    return Weights(np.exp(log_weights), pareto_k)


def flattened(ratios: np.ndarray, share: float) -> np.ndarray:
    """Log ratios, halved until this share of the finite ones is effective. They then lead part of
    the way, from more than a few points."""
    for _ in range(20):
        if weigh(ratios).effective_size >= share * np.isfinite(ratios).sum():
            break
        ratios = ratios / 2
    return ratios


def resample(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Indices of `count` draws, by systematic resampling, in random order."""
    chosen = np.searchsorted(np.cumsum(weights), (rng.random() + np.arange(count)) / count)
    return rng.permutation(np.minimum(chosen, len(weights) - 1))
