"""Importance sampling from a Gaussian: the check of a Laplace approximation, and its correction."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from bayesjax.approximate.pareto import smooth_weights
from bayesjax.core.density import Density
from bayesjax.optimize.outcome import log_densities

CHECKED = 1000  # draws that give a steady Pareto k


class Weights(NamedTuple):
    """Normalised importance weights, and the tail index of the ratios behind them."""

    weights: np.ndarray
    pareto_k: float

    @property
    def effective_size(self) -> float:
        total = self.weights @ self.weights
        return float(1 / total) if total else 0.0

    @property
    def reliable(self) -> bool:
        """Whether the weighted draws stand for the target (Vehtari et al. 2024).

        The index knows no scale, so it can be large for weights that all but agree. Half of the
        draws surviving overrules it.
        """
        share = self.effective_size / len(self.weights)
        return share > 0.5 or (self.pareto_k <= 0.7 and share > 0.02)


def log_ratios(
    density: Density, mean: np.ndarray, factor: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """The log of the density over that of the Gaussian, up to a constant. `factor` is an upper
    triangular factor of the covariance."""
    noise = solve_triangular(factor, (draws - mean).T, check_finite=False)
    ratios = log_densities(density, draws) + 0.5 * np.sum(noise**2, axis=0)
    return np.where(np.isfinite(ratios), ratios, -np.inf)


def weigh(ratios: np.ndarray) -> Weights:
    log_weights, pareto_k = smooth_weights(ratios)
    return Weights(np.exp(log_weights), pareto_k)


def resample(rng: np.random.Generator, weights: np.ndarray, count: int) -> np.ndarray:
    """Indices of `count` draws, by systematic resampling, in random order."""
    chosen = np.searchsorted(np.cumsum(weights), (rng.random() + np.arange(count)) / count)
    return rng.permutation(np.minimum(chosen, len(weights) - 1))


def shifts(weighted: Weights, draws: np.ndarray) -> np.ndarray:
    """How far the weights move the mean of each column, in standard deviations, beyond what their
    own noise could explain."""
    spread = np.maximum(draws.std(axis=0), np.finfo(float).tiny)
    moved = np.abs(weighted.weights @ (draws - draws.mean(axis=0))) / spread
    return np.maximum(moved - 3 / max(weighted.effective_size, 1.0) ** 0.5, 0.0)
