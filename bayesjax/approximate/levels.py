"""Place nodes on the levels of an ordered site, rather than on the logs of the gaps between them.

Data tell each level apart from the others, as they do cut points or ordered scales. A level that
they know well, above one that they do not, is then a thin and bent ridge in the gaps.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.special import log_ndtr

from bayesjax.approximate.importance import Estimator
from bayesjax.core.factors import Dense
from bayesjax.core.gaussian import Gaussian


class Levels:
    """Each of `runs` lists the coordinates of a first level and its log gaps. Those are left alone
    for which most points of the `gaussian` would fall out of order. `start` is that, in levels."""

    def __init__(self, gaussian: Gaussian, runs: Sequence[np.ndarray]) -> None:
        mean, matrix, self._centre = gaussian.mean.copy(), gaussian.matrix.copy(), gaussian.mean
        inside = log_ndtr(1 / np.linalg.norm(matrix, axis=1))
        shares = np.cumsum([inside[run[1:]].sum() for run in runs])
        self._runs = [run for run, share in zip(runs, shares) if share > np.log(0.5)]
        for run in self._runs:
            gaps = np.exp(mean[run[1:]])
            mean[run[1:]] = mean[run[0]] + np.cumsum(gaps)
            matrix[run[1:]] = matrix[run[0]] + np.cumsum(gaps[:, None] * matrix[run[1:]], axis=0)
        self.start = Gaussian(mean, Dense(matrix))

    def in_order(self, points: np.ndarray) -> np.ndarray:
        rising = [np.all(np.diff(points[:, run]) > 0, axis=1) for run in self._runs]
        return np.all([np.ones(len(points), bool), *rising], axis=0)

    @np.errstate(all="ignore")
    def positions(self, points: np.ndarray) -> np.ndarray:
        """The centre stands in for points that are out of order."""
        positions = points.copy()
        for run in self._runs:
            positions[:, run[1:]] = np.log(np.diff(points[:, run]))
        return np.where(self.in_order(points)[:, None], positions, self._centre)

    def estimator(self, target: Estimator) -> Estimator:
        def estimate(points: np.ndarray) -> tuple[np.ndarray, ...]:
            values, *extras = target(positions := self.positions(points))
            values = values - sum(positions[:, run[1:]].sum(axis=1) for run in self._runs)
            return np.where(self.in_order(points), values, -np.inf), *extras

        return estimate
