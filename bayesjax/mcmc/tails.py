"""Look at the density far out, where a few draws may never have been.

A rotation or a warp that suits the draws can keep chains out of a heavy tail, or off a low, wide
shelf, for longer than any run. Nothing in the draws would then show it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bayesjax.core.factors import Factor
from bayesjax.mcmc.warp import Warp

_DISTANCES = 4.0 * 2 ** np.arange(7)  # in standard deviations
_FINER = np.concatenate([np.arange(1, 4, 0.5), np.geomspace(4, 256, 19)])
_GONE = 20.0  # a fall after which no farther look is taken. A Gaussian's at 8 is 32.
_VALLEY = 0.2  # a rise, in log density
_BENT = 0.2  # a skew or a loss of power that is worth a look
_ALONE = 1.15  # a spread over what it would be with the others known: a correlation of 0.5
_OUT_OF_REACH = 12.0  # standard deviations


def _has_mass(falls: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Whether the density is high enough there to hold a share of 0.00005."""
    return falls < 10 + np.log(distances)


class Tails(NamedTuple):
    """Of the warped coordinates, which have this `metric`, and a `centre` near their mode.
    `log_density` takes the target's own positions, by row."""

    metric: Factor
    centre: np.ndarray
    warp: Warp | None
    log_density: Callable[[np.ndarray], np.ndarray]

    def _heights(self, positions: np.ndarray) -> np.ndarray:
        own, volume, _ = self.warp.unwarped(positions) if self.warp else (positions, 0.0, None)
        return self.log_density(own) + volume

    def _axes(self, chosen: np.ndarray) -> np.ndarray:
        return 1.0 * (chosen[:, None] == np.arange(self.centre.size))

    def _lines(self, chosen: np.ndarray) -> np.ndarray:
        """The whitened unit vectors that move these coordinates farthest."""
        lines = self.metric.apply_transposed(self._axes(chosen))
        return lines / np.linalg.norm(lines, axis=1, keepdims=True)

    @np.errstate(invalid="ignore")
    def _falls(self, lines: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Of the log density from the centre, along each line and then against each."""
        moves, top = self.metric.apply(np.vstack([lines, -lines])), self._heights(self.centre[None])
        falls, left = np.full((len(moves), distances.size), np.inf), np.arange(len(moves))
        for column, distance in zip(falls.T, distances):
            column[left] = top - self._heights(self.centre + distance * moves[left])
            if not (left := left[column[left] < _GONE]).size:
                break
        return falls

    def heavy(self, chosen: np.ndarray) -> np.ndarray:
        """Which whitened coordinates take part in a tail of the `chosen` ones that has mass, and
        falls by less than Student's t with 5 degrees of freedom does."""
        falls = self._falls(lines := self._lines(chosen), _DISTANCES)
        slow = (falls < 4 * np.log2(_DISTANCES) - 3) & _has_mass(falls, _DISTANCES)
        return np.any(lines[slow.reshape(2, len(lines), -1).any(axis=(0, 2))] ** 2 > 0.05, axis=0)

    def safe_warp(self, draws: np.ndarray) -> Warp:
        """The warp, less any coordinate in which it leaves mass beyond a valley, or stretches it
        out of reach. For a coordinate that moves with others, a valley within the range of the
        warped `draws` is only the bend of a ridge."""
        assert self.warp is not None
        skews, powers = self.warp.numbers[2:4]
        if not (bent := np.flatnonzero(np.maximum(np.abs(skews), 1 - powers) > _BENT)).size:
            return self.warp
        lines = self._lines(index := self.warp.index[bent])
        falls, moves = self._falls(lines, _FINER), self.metric.apply(lines)[range(bent.size), index]
        offsets = np.hstack([own := (draws - self.centre)[:, index] / moves, -own])
        is_stretched = np.append(skews[bent], -skews[bent])[:, None] > _BENT
        is_cut_off = falls < np.maximum.accumulate(falls, axis=1) - _VALLEY
        is_alone = moves * np.linalg.norm(self.metric.solve(self._axes(index)), axis=1) < _ALONE
        is_cut_off &= np.where(np.tile(is_alone, 2), 0, offsets.max(axis=0) + 1)[:, None] < _FINER
        is_cut_off |= is_stretched & (_FINER > _OUT_OF_REACH)
        unsafe = (is_cut_off & _has_mass(falls, _FINER)).reshape(2, bent.size, -1).any(axis=(0, 2))
        return self.warp.without(bent[unsafe]) if unsafe.any() else self.warp
