"""Run a solver from one start, and find out what the point where it stopped really is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from jax import Array, lax
from scipy.linalg import solve_triangular

from bayesjax.density import Density, Kind
from bayesjax.execution import Compiled, in_batches
from bayesjax.optimize.ascent import HISTORY, TOLERANCE, Limits, Search, Status
from bayesjax.optimize.matrix_free import lbfgs, newton_cg
from bayesjax.optimize.newton import newton

History = list[tuple[str, np.ndarray]]  # for each solver that ran, its iterations

DENSE_LIMIT = 500  # coordinates; past it, factoring the Hessian costs more than solving with it
# By `Kind`. A logit saturates at about 37, and a logarithm underflows at 745.
_REACH = np.array([np.inf, 10.0, 3.0])
_LEVEL = 1e-6  # log densities that are closer than this are taken as equal
_GROWN = 30.0  # a factor by which a spread does not change near a proper mode
_PROBED = 64  # suspicious coordinates that are tried; the rest share the fate of the last
_FAR = 12.0  # a scale that has changed by more than e**12 on a failed search has run away


class Verdict(Enum):
    MODE = auto()
    BOUNDARY = auto()  # the mode has some coordinates on the edge of their support
    KINK = auto()  # the mode is where the density has no derivative
    WALL = auto()  # the mode is where the density drops to zero
    RUNAWAY = auto()  # the density levels out as real coordinates go to infinity
    COLLAPSE = auto()  # the density keeps rising as constrained coordinates near their edge
    SINGULAR = auto()
    UNFINISHED = auto()
    BAD_VALUE = auto()
    BAD_DERIVATIVE = auto()


FOUND = (Verdict.MODE, Verdict.BOUNDARY, Verdict.KINK, Verdict.WALL)


@dataclass(frozen=True)
class Outcome:
    """The end of one search. `direction` is non-zero in the coordinates that the verdict is
    about. `factor` is a triangular factor of the inverse Hessian, if the solver formed one."""

    verdict: Verdict
    position: np.ndarray
    log_density: float
    spread: np.ndarray
    direction: np.ndarray
    gradient: np.ndarray
    factor: np.ndarray | None = None
    history: History = field(default_factory=list)
    start: np.ndarray | float = 0.0
    out_of_steps: bool = False
    definite: bool = True  # whether the Hessian is that of a maximum, as it stands

    @property
    def found(self) -> bool:
        return self.verdict in FOUND

    def is_at(self, position: np.ndarray, log_density: float) -> bool:
        """Whether a point is this mode, to a hundredth of a standard deviation."""
        if not self.found or abs(self.log_density - log_density) > 1e-3:
            return False
        edge = (self.verdict is Verdict.BOUNDARY) & (self.direction * position > _FAR)
        return bool(np.all(edge | (np.abs(self.position - position) < 0.01 * self.spread)))

    def inflation(self) -> np.ndarray:
        """Each coordinate's standard deviation, over what it would be with the others known."""
        factor = self.factor
        if factor is None or not np.isfinite(factor).all() or not np.diag(factor).all():
            return np.ones_like(self.spread)
        with np.errstate(all="ignore"):
            inverse = solve_triangular(factor / self.spread[:, None], np.eye(len(factor)))
            return np.nan_to_num(np.linalg.norm(inverse, axis=0), nan=1.0)


def _log_densities(positions: Array, density: Density) -> Array:
    batch = density.traits.batch(len(positions)) if density.traits.large else None
    return lax.map(density, positions, batch_size=batch)


def log_densities(density: Density, positions: Any) -> np.ndarray:
    """The log density at each row, with minus infinity for NaN."""
    rows = 16 if density.traits.large else max(1, min(256, 2**20 // density.size))
    values = in_batches(
        _log_densities, np.asarray(positions), rows, density, large=density.traits.large
    )
    return np.where(np.isnan(values), -np.inf, values)


class Solver:
    """A compiled search: `method`, then Newton's method to confirm its answer. Compiling starts
    at once, in the background."""

    def __init__(
        self, density: Density, kinds: np.ndarray, method: str, max_steps: int, exact: bool = True
    ) -> None:
        stages: dict[str, Callable[..., Search]] = {"lbfgs": lbfgs} if method == "lbfgs" else {}
        dense = method == "dense" or density.size <= DENSE_LIMIT
        stages.update({"newton": newton} if dense else {"newton-cg": newton_cg})
        self.density, self.kinds, self.max_steps = density, kinds, max_steps
        self.exact = exact  # whether a mode must come with its exact Hessian
        example = (density, np.zeros(density.size), Limits(np.int32(0), _REACH[kinds]))
        self._stages = {
            name: Compiled(solver, *example, large=density.traits.large or density.size > 64)
            for name, solver in stages.items()
        }

    def wait(self) -> None:
        for stage in self._stages.values():
            stage.wait()

    def _climb(
        self,
        name: str,
        density: Density,
        position: np.ndarray,
        steps: int,
        tolerance: float = TOLERANCE,
    ) -> Search:
        # An L-BFGS step costs one gradient, where a Newton step costs one for each dimension.
        most = np.int32(min(steps * (10 if name == "lbfgs" else 1), 2**31 - 1))
        return self._stages[name](
            density, position, Limits(most, _REACH[self.kinds], np.float64(tolerance))
        )

    def inspect(self, position: np.ndarray, steps: int = 0) -> Outcome:
        """The value and curvature at a point, or where a few steps from it lead."""
        first, *_, last = [*self._stages] * 2
        if first != last and steps:
            position, steps = self._climb(first, self.density, position, steps).position, 0
        return _unjudged(self._climb(last, self.density, position, steps), last)

    def run(
        self, start: np.ndarray, density: Density | None = None, rival: Outcome | None = None
    ) -> Outcome:
        """Search from `start`, on the solver's density or on another of the same structure.

        A search that ends at the mode `rival`, or fails below it, returns that.
        """
        density, position = density or self.density, start
        history: History = []
        if density.traits.thins and list(self._stages) == ["newton"]:
            position, history, estimate = self._thinned(density, start)
            if estimate is not None and not self.exact:
                return estimate
        for name in self._stages:
            search = self._climb(name, density, position, self.max_steps)
            history.append((name, search.history[: min(int(search.steps), HISTORY)].copy()))
            position = search.position
            if name == "lbfgs" and self._collapsing(search, start).any():
                break
            if rival is not None and rival.is_at(search.position, search.log_density):
                return rival
        beaten = rival is not None and not search.log_density > rival.log_density + 1e-3
        if rival is not None and beaten and search.status != Status.CONVERGED:
            return rival
        outcome = replace(_unjudged(search, name), history=history, start=start)
        return self._judge(density, outcome, search, start)

    def _thinned(
        self, density: Density, start: np.ndarray
    ) -> tuple[np.ndarray, History, Outcome | None]:
        """On many rows: find the mode of a share of them, then go on with the true gradient and
        the Hessian of that share. Returns where that leads, and the mode if it is one."""
        # With 200 rows for each coordinate, such a step gains about one digit. So the share's mode is
        # itself many standard deviations out, and the last step leaves about 1e-5 of one.
        stride = min(density.traits.work // (200 * density.size**2), 32)
        position = start
        history: History = []
        for thinning, tolerance in [(stride, 100.0), (1, 1e-8)] if stride > 1 else []:
            variant = density.configured(thinning=thinning, hessian_thinning=stride)
            search = self._climb("newton", variant, position, min(self.max_steps, 20), tolerance)
            if search.status != Status.CONVERGED:
                break
            history.append(("newton", search.history[: int(search.steps)].copy()))
            position = search.position
            if thinning == 1:
                outcome = self._judge(density, _unjudged(search, "newton"), search, start)
                if outcome.verdict is Verdict.MODE:
                    return position, history, replace(outcome, factor=None, history=history)
        return position, history, None

    def _collapsing(self, search: Search, start: np.ndarray) -> np.ndarray:
        """The direction of the constrained coordinates that a failed search drove far out."""
        travel = np.where(self.kinds != Kind.REAL, search.position - start, 0.0)
        if search.decrement < 1e-3 or search.status == Status.CONVERGED:
            return 0 * travel
        far = np.abs(travel) >= max(_FAR, 0.5 * np.abs(travel).max())
        return np.where(far, np.sign(travel), 0.0)

    def _judge(
        self, density: Density, outcome: Outcome, search: Search, start: np.ndarray
    ) -> Outcome:
        if outcome.verdict is Verdict.BAD_VALUE:
            return outcome
        if (collapsing := self._collapsing(search, start)).any():
            return replace(outcome, verdict=Verdict.COLLAPSE, direction=collapsing)
        if search.status not in (Status.CONVERGED, Status.FLAT):
            return outcome
        freedom = _freedom(density, outcome, search)
        if freedom.any():
            return _flat(density, outcome, freedom, self.kinds)
        if search.status == Status.FLAT and search.growth.min() < 1 / _GROWN:  # a cusp
            return replace(
                outcome, verdict=Verdict.KINK, direction=1.0 * (search.growth < 1 / _GROWN)
            )
        verdict = Verdict.MODE if outcome.definite else Verdict.SINGULAR
        return replace(
            outcome,
            verdict=verdict,
            direction=0 * outcome.direction if outcome.definite else outcome.direction,
        )


def _unjudged(search: Search, solver: str) -> Outcome:
    bad = {Status.BAD_VALUE: Verdict.BAD_VALUE, Status.BAD_DERIVATIVE: Verdict.BAD_DERIVATIVE}
    verdict = bad.get(Status(int(search.status)), Verdict.UNFINISHED)
    with np.errstate(all="ignore"):
        pull = np.nan_to_num(search.gradient * search.spread)
    direction = ~np.isfinite(search.gradient) if verdict is Verdict.BAD_DERIVATIVE else _main(pull)
    return Outcome(
        verdict, np.array(search.position), float(search.log_density), np.array(search.spread),
        direction.astype(float), np.array(search.gradient),
        search.memory.factor if solver == "newton" else None,
        out_of_steps=bool(search.status == Status.OUT_OF_STEPS),
        definite=bool(solver != "newton" or search.memory.definite),
    )  # fmt: skip


def _main(vector: np.ndarray, share: float = 0.3) -> np.ndarray:
    return np.where(np.abs(vector) >= share * np.abs(vector).max(), vector, 0.0)


def _along(outcome: Outcome, coordinate: int) -> np.ndarray:
    """How the others follow when a coordinate moves by one standard deviation."""
    if outcome.factor is None:
        return np.where(np.arange(outcome.spread.size) == coordinate, outcome.spread, 0.0)
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            outcome.factor @ (outcome.factor[coordinate] / outcome.spread[coordinate])
        )


def _freedom(density: Density, outcome: Outcome, search: Search) -> np.ndarray:
    """Positive for the coordinates whose curvature is not to be believed, the more so the worse.

    Rounding can leave a curvature that looks steady where the gradient has underflowed, or along a
    curved ridge. So wherever a spread has grown suspiciously, walk a tenth of it each way, and see
    whether the density falls as the Hessian says.
    """
    with np.errstate(all="ignore"):
        # Both kinds of rounding inflate a spread about 1e8-fold.
        usual = np.fmin(search.first_spread, 1 + np.abs(outcome.position))
        suspicion = np.fmax(search.spread / usual, outcome.inflation()) / 1e5
        suspicion = np.nan_to_num(np.fmax(suspicion, search.growth / _GROWN), nan=1e300)
    count = np.sum(suspicion > 1)
    suspects = np.argsort(-suspicion)[
        : count if search.status == Status.CONVERGED else max(count, _PROBED)
    ]
    if not suspects.size:
        return np.zeros_like(suspicion)
    lines = np.array([_along(outcome, index) for index in suspects[:_PROBED]])
    values = log_densities(density, outcome.position + 0.1 * np.vstack([lines, -lines]))
    drops = outcome.log_density - values.reshape(2, -1)  # 0.005 by the Hessian
    sound = np.all((drops > 5e-5) & (drops < 0.5), axis=0)
    cleared = np.append(sound, np.full(len(suspects) - len(sound), sound[-1]))
    return np.where(np.isin(np.arange(len(suspicion)), suspects[~cleared]), suspicion, 0.0)


def _flat(density: Density, outcome: Outcome, freedom: np.ndarray, kinds: np.ndarray) -> Outcome:
    """Tell a boundary from a runaway from a ridge, by going out and back along the coordinates
    whose curvature has gone."""
    position, level, open_ = outcome.position, outcome.log_density - _LEVEL, freedom > 0
    loosest = int(np.argmax(freedom))
    line = _along(outcome, loosest) * open_
    line = line / line[loosest] if line[loosest] else open_.astype(float)
    outward = np.where(open_, position, 0.0)
    for ray in (outward, line * position[loosest]):
        ahead, *behind = log_densities(density, position + np.outer([1, -0.5, -1, -2], ray))
        if (kinds[open_] != Kind.REAL).all() and np.abs(position[open_]).min() > 3:
            # A scale may underflow further out, so only a finite fall counts against a boundary.
            if min(behind) < level and not -np.inf < ahead < level:
                return replace(outcome, verdict=Verdict.BOUNDARY, direction=np.sign(outward))
        elif min(behind) < level - 0.1 and ahead >= level:
            return replace(outcome, verdict=Verdict.RUNAWAY, direction=ray)
    if (
        outcome.factor is None
    ):  # The matrix-free solver leaves the size of each share, not its sign.
        line = open_.astype(float)
    shares = np.abs(line) * outcome.inflation() / outcome.spread
    return replace(
        outcome, verdict=Verdict.SINGULAR, direction=line * (shares >= 1e-6 * shares.max())
    )
