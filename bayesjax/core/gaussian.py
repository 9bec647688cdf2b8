"""A place and a spread."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bayesjax.core.factors import Dense, Factor


class Gaussian(NamedTuple):
    """Points are rows. With a stack of dense factors it is one Gaussian for each, and their
    points have that leading axis too."""

    mean: np.ndarray
    factor: Factor

    @property
    def matrix(self) -> np.ndarray:
        """The factor, dense."""
        if isinstance(self.factor, Dense):
            return self.factor.matrix
        return self.factor.apply(np.eye(self.mean.size)).T

    def log_det(self) -> Any:
        """Of the factor, so half that of the covariance."""
        return self.factor.log_det()

    @property
    def log_peak(self) -> np.ndarray:
        """The log density at the mean, with an axis for the points."""
        return -np.expand_dims(self.log_det() + self.mean.shape[-1] / 2 * np.log(2 * np.pi), -1)

    def place(self, scores: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        return self.mean[..., None, :] + self.factor.apply(scores)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        return self.factor.solve(points - self.mean[..., None, :])

    def _log_density(self, scores: np.ndarray) -> np.ndarray:
        return self.log_peak - 0.5 * np.einsum("...i,...i", scores, scores)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return self._log_density(self.whiten(points))

    def at(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points with these scores, and the log density at each."""
        return self.place(scores), self._log_density(scores)

    def sample(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draws, and the log density at each."""
        return self.at(rng.standard_normal((*self.mean.shape[:-1], count, self.mean.shape[-1])))
