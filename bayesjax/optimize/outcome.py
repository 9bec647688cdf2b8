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
from bayesjax.optimize.ascent import HISTORY, Limits, Search, Status
from bayesjax.optimize.matrix_free import lbfgs, newton_cg
from bayesjax.optimize.newton import newton

DENSE_LIMIT = 500  # coordinates; past it, factoring the Hessian costs more than solving with it
# By `Kind`. A logit saturates at about 37, and a logarithm underflows at 745.
_REACH = np.array([np.inf, 10.0, 3.0])
_LEVEL = 1e-6  # log densities that are closer than this are taken as equal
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
    factor: np.ndarray | None = None
    history: list[tuple[str, np.ndarray]] = field(default_factory=list)
    out_of_steps: bool = False
    definite: bool = True  # whether the Hessian is that of a maximum, as it stands

    @property
    def found(self) -> bool:
        return self.verdict in FOUND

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

    def __init__(self, density: Density, kinds: np.ndarray, method: str, max_steps: int) -> None:
        stages: dict[str, Callable[..., Search]] = {"lbfgs": lbfgs} if method == "lbfgs" else {}
        dense = method == "dense" or density.size <= DENSE_LIMIT
        stages.update({"newton": newton} if dense else {"newton-cg": newton_cg})
        self.density, self.kinds, self.max_steps = density, kinds, max_steps
        self._limits = Limits(np.int32(max_steps), _REACH[kinds])
        example = (density, np.zeros(density.size), self._limits)
        self._stages = {
            name: Compiled(solver, *example, large=density.traits.large or density.size > 64)
            for name, solver in stages.items()
        }

    def wait(self) -> None:
        for stage in self._stages.values():
            stage.wait()

    def inspect(self, position: np.ndarray) -> Outcome:
        """The value and curvature at a point, without moving."""
        name, stage = list(self._stages.items())[-1]
        search = stage(self.density, position, self._limits._replace(max_steps=np.int32(0)))
        return _unjudged(search, name)

    def run(self, start: np.ndarray, density: Density | None = None) -> Outcome:
        """Search from `start`, on the solver's density or on another of the same structure."""
        density, history, position = density or self.density, [], start
        for name, stage in self._stages.items():
            # An L-BFGS step costs one gradient, where a Newton step costs one for each dimension.
            steps = np.int32(min(self.max_steps * (10 if name == "lbfgs" else 1), 2**31 - 1))
            search = stage(density, position, self._limits._replace(max_steps=steps))
            history.append((name, search.history[: min(int(search.steps), HISTORY)].copy()))
            position = search.position
            if name == "lbfgs" and self._collapsing(search, start).any():
                break
        outcome = replace(_unjudged(search, name), history=history)
        return self._judge(density, outcome, search, start)

    def _collapsing(self, search: Search, start: np.ndarray) -> np.ndarray:
        """The direction of the constrained coordinates that a failed search drove far out."""
        travel = np.where(self.kinds != Kind.REAL, search.position - start, 0.0)
        if search.decrement < 1e-3:
            return 0 * travel
        far = np.abs(travel) >= max(_FAR, 0.5 * np.abs(travel).max())
        return np.where(far, np.sign(travel), 0.0)

    def _judge(
        self, density: Density, outcome: Outcome, search: Search, start: np.ndarray
    ) -> Outcome:
        if search.status == Status.CONVERGED:
            return _confirmed(density, outcome)
        if outcome.verdict is Verdict.BAD_VALUE:
            return outcome
        if (collapsing := self._collapsing(search, start)).any():
            return replace(outcome, verdict=Verdict.COLLAPSE, direction=collapsing)
        if search.status == Status.FLAT:
            return _flat(density, outcome, search.growth, self.kinds)
        return outcome


def _unjudged(search: Search, solver: str) -> Outcome:
    bad = {Status.BAD_VALUE: Verdict.BAD_VALUE, Status.BAD_DERIVATIVE: Verdict.BAD_DERIVATIVE}
    verdict = bad.get(Status(int(search.status)), Verdict.UNFINISHED)
    with np.errstate(all="ignore"):
        pull = np.nan_to_num(search.gradient * search.spread)
    direction = ~np.isfinite(search.gradient) if verdict is Verdict.BAD_DERIVATIVE else _main(pull)
    return Outcome(
        verdict, np.array(search.position), float(search.log_density), np.array(search.spread),
        direction.astype(float), search.memory.factor if solver == "newton" else None,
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


def _confirmed(density: Density, outcome: Outcome) -> Outcome:
    """On a curved ridge, rounding leaves a tiny curvature that looks steady. Walk along it."""
    inflation = outcome.inflation()
    if inflation.max() > 1e5:  # Such a curvature gives about 1e8.
        line = _along(outcome, int(inflation.argmax()))
        values = log_densities(density, outcome.position + np.outer([-0.1, 0.1], line))
        drop = outcome.log_density - values.mean()  # 0.005, by the Hessian
        if not 5e-5 < drop < 0.5:
            open_ = _main(inflation, 1e-3) != 0
            return replace(outcome, verdict=Verdict.SINGULAR, direction=line * open_)
    return replace(outcome, verdict=Verdict.MODE, direction=0 * outcome.direction)


def _flat(density: Density, outcome: Outcome, growth: np.ndarray, kinds: np.ndarray) -> Outcome:
    """Tell a boundary from a runaway from a ridge, by going out and back along the coordinates
    whose curvature has gone."""
    position, level = outcome.position, outcome.log_density - _LEVEL
    inflation = outcome.inflation()
    freedom = np.maximum(np.nan_to_num(growth, nan=1e300), inflation / 1e9)
    open_ = freedom >= min(30.0, freedom.max())
    loosest = int(np.argmax(np.where(open_, inflation if inflation.max() > 1e5 else freedom, 0)))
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
    return replace(outcome, verdict=Verdict.SINGULAR, direction=line)
