"""A solver for few coordinates and a costly gradient, such as that of a marginal density.

It runs in NumPy around one compiled gradient, which may remember where its last inner search
ended. BFGS updates carry it along. A Hessian from differences starts them off, replaces them when
they mislead, and has the last word on convergence.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import rq

from bayesjax.core.hints import Nested, Slopes
from bayesjax.density import Density, Kind, Settings
from bayesjax.optimize.ascent import NEAR, TOLERANCE, Search, Status
from bayesjax.optimize.differences import DIFFERENCE, Measured, bfgs_updated, measured
from bayesjax.optimize.newton import SINGULAR, Curvature
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.solver import Solver

# By `Kind`. A scale that is far too small has no gradient to bring it back.
_REACH = np.array([np.inf, 3.0, 2.0, 2.0])
_LONGEST_DIFFERENCE = np.array([np.inf, 1e-3, 1e-3, 1e-3])
_PATIENCE = 5  # Hessians that find nothing left to gain, and yet no mode


class _Point(NamedTuple):
    position: np.ndarray
    value: float
    gradient: np.ndarray


class _Climb:
    def __init__(
        self, slopes: Slopes, kinds: np.ndarray, position: np.ndarray, cheap: np.ndarray
    ) -> None:
        self.slopes, self.kinds, self.order = slopes, kinds, np.argsort(~cheap, kind="stable")
        self.point = self.at(position)
        self.hessian = Measured(np.eye(position.size), np.False_, np.False_)
        self.fresh = False  # whether the Hessian was measured at this point

    def at(self, position: np.ndarray) -> _Point:
        (value,), (gradient,) = self.slopes(position[None])
        return _Point(position, value if np.isfinite(value + gradient.sum()) else -np.inf, gradient)

    @property
    def spread(self) -> np.ndarray:
        return np.linalg.norm(self.hessian.factor, axis=1)

    def measure(self) -> None:
        for _ in range(6):
            basis = np.empty_like(self.hessian.factor)  # Its first columns move the cheap alone.
            basis[self.order] = rq(self.hessian.factor[self.order], mode="r", check_finite=False)
            limits = np.min(_LONGEST_DIFFERENCE[self.kinds][:, None] / np.abs(basis), axis=0)
            lengths = np.minimum(DIFFERENCE, limits)
            ahead = self.slopes(self.point.position + (basis * lengths).T)[1]
            self.hessian = measured((ahead - self.point.gradient) / lengths[:, None], basis)
            # In unknown units the first differences may span many standard deviations.
            if np.all(self.spread > 9 * DIFFERENCE * np.linalg.norm(basis, axis=1)):
                break
        self.fresh = True

    def advance(self, step: np.ndarray, decrement: float) -> float:
        """Move along the step to where the slope has mostly gone. Returns the length."""
        start, longest = self.point, np.min(_REACH[self.kinds] / np.abs(step))
        length, taken = min(1.0, longest), 0.0
        # Near a mode the gain is below the rounding error of a long sum, but the step is sound.
        slack = 1e-13 * abs(start.value) + (1e-7 if decrement < NEAR else 0.0)
        enough = decrement * (0.6 if decrement > 0.01 else 0.45)  # A fading slope is halved.
        for trial in range(30):
            point = self.at(start.position + length * step)
            if point.value > max(start.value + 1e-4 * length * decrement, self.point.value) - slack:
                self.point, taken = point, length
                if length < 1 or length == longest or point.gradient @ step < enough:
                    break
                fall = np.fmax(decrement - point.gradient @ step, 0)  # Aim where it would vanish.
                length = min(length * np.clip(decrement / fall, 2, 4), longest)
            elif taken:
                break
            else:  # to the top of the parabola through what is known
                top = 0.5 * decrement * length / (decrement * length + start.value - point.value)
                length *= np.clip(np.nan_to_num(top), 0.1 / (1 + trial) ** 2, 0.5)
        if taken:
            change = start.gradient - self.point.gradient
            factor = bfgs_updated(self.hessian.factor, taken * step, change)
            self.hessian, self.fresh = Measured(factor, np.False_, np.False_), False
        return taken

    def inflation(self) -> float:
        rows = self.hessian.factor / self.spread[:, None]
        return float(np.linalg.cond(rows)) if np.isfinite(rows).all() else np.inf


@np.errstate(all="ignore")
def quasi_newton(
    slopes: Slopes, kinds: np.ndarray, position: np.ndarray, max_steps: int, cheap: np.ndarray
) -> Search:
    """Find a mode, and report as `ascent.ascend` does."""
    climb = _Climb(slopes, kinds, position, cheap)
    rows = list[tuple[float, float, float]]()
    idle = 0
    status = Status.RUNNING if np.isfinite(climb.point.value) else Status.BAD_VALUE
    if status is Status.RUNNING:
        climb.measure()
    first_spread = near_spread = climb.spread
    decrement, length, age = np.inf, 0.0, 0
    while status is Status.RUNNING:
        whitened = climb.point.gradient @ climb.hessian.factor
        decrement, value = float(whitened @ whitened), climb.point.value
        misled = not 0.05 < length < 9 or age > 2 * position.size + 8
        if not climb.fresh and (decrement < 0.1 * NEAR or misled or len(rows) >= max_steps):
            climb.measure()
            age = 0
            continue
        near_spread = climb.spread if decrement > 0.01 else near_spread
        # Where the density only flattens out, the spread grows as the decrement fades.
        grown = (climb.spread > 5 * near_spread) | ((kinds != Kind.REAL) & (climb.spread > 100))
        believed = climb.hessian.definite and (climb.hessian.steady or not grown.any())
        singular = climb.fresh and decrement < 1 and climb.inflation() > SINGULAR
        hessian, step = climb.hessian, climb.hessian.factor @ whitened
        stop = singular or len(rows) >= max_steps
        if believed and decrement < NEAR and not stop:  # The last step needs no trial.
            climb.point = _Point(climb.point.position + step, value + decrement / 2, 0 * step)
            status, rows = Status.CONVERGED, [*rows, (value, decrement, 1.0)]
            break
        length, age = 0.0 if stop else climb.advance(step, decrement), age + 1
        rows.append((value, decrement, length))
        gained = climb.point.value - value > 1e-13 * abs(value) and decrement > TOLERANCE
        idle = 0 if gained else idle + 1
        if singular or (idle >= _PATIENCE and decrement < NEAR):
            status = Status.FLAT
        elif stop or idle >= _PATIENCE:
            status = Status.OUT_OF_STEPS if stop else Status.STALLED
        climb.hessian = climb.hessian if status is Status.RUNNING else hessian
    factor = rq(climb.hessian.factor, mode="r", check_finite=False)
    return Search(
        *climb.point, status, len(rows), decrement, length, idle, climb.spread,
        climb.spread / near_spread, first_spread, Curvature(factor, *climb.hessian[1:], np.True_),
        np.array(rows).reshape(-1, 3),
    )  # fmt: skip


class QuasiNewton(Solver):
    def __init__(self, density: Density, kinds: np.ndarray, max_steps: int, nested: Nested) -> None:
        self.density, self.kinds, self.max_steps, self._nested = density, kinds, max_steps, nested
        self._stages = {"quasi-newton": nested}

    def wait(self) -> None:
        self._nested.slopes(False)

    def _second_look(self, density: Density, outcome: Outcome) -> Outcome:
        if outcome.verdict is Verdict.KINK:  # the edge of where the inner search works
            return replace(outcome, verdict=Verdict.UNFINISHED)
        return super()._second_look(density, outcome)

    def _climb(
        self, name: str, density: Density, position: np.ndarray, steps: int, tolerance: float = 0
    ) -> Search:
        slopes = self._nested.slopes(bool(Settings(*density.settings).jacobian))
        cheap = self._nested.locations

        def of_cheap(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            positions = np.tile(position, (len(rows), 1))
            positions[:, cheap] = rows
            values, gradients = slopes(positions)
            return values, gradients[:, cheap]

        if (
            cheap.any() and steps
        ):  # Until these are in place, the scales would only make up for them.
            near = quasi_newton(of_cheap, self.kinds[cheap], position[cheap], 1, cheap[cheap])
            position = position.copy()
            position[cheap] = near.position
        return quasi_newton(slopes, self.kinds, position, steps, cheap)
