"""Where a search ended, and what that point is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

import numpy as np
from jax import Array, lax
from scipy.linalg import solve_triangular

from bayesjax.core.density import Density, Kind, within_half_turn
from bayesjax.optimize.ascent import Search, Status
from bayesjax.optimize.newton import Curvature
from bayesjax.runtime.execution import Compiled, in_batches

type History = list[tuple[str, np.ndarray]]  # for each solver that ran, its iterations

FAR = 12.0  # a scale that has changed by more than e**12 has run away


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
UNUSABLE = (Verdict.BAD_VALUE, Verdict.BAD_DERIVATIVE)


@dataclass(frozen=True, eq=False)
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
    circular: Any = False  # which coordinates are angles

    @property
    def state(self) -> dict[str, Any]:
        """As plain values."""
        return {**vars(self), "verdict": self.verdict.name}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Outcome:
        history = [(name, rows) for name, rows in state["history"]]
        return replace(cls(**state), verdict=Verdict[state["verdict"]], history=history)

    @property
    def found(self) -> bool:
        return self.verdict in FOUND

    @property
    def lacks_hessian(self) -> bool:
        """Whether the search ended where only the second derivatives are not finite."""
        return self.verdict is Verdict.BAD_DERIVATIVE and bool(np.isfinite(self.gradient).all())

    def offsets(self, positions: np.ndarray) -> np.ndarray:
        """The way from here to these positions, going the shorter way round any angle."""
        offsets = positions - self.position
        return np.where(self.circular, within_half_turn(offsets), offsets)

    def is_at(self, position: np.ndarray, log_density: float) -> bool:
        """Whether a point is this mode, to a hundredth of a standard deviation."""
        if not self.found or abs(self.log_density - log_density) > 1e-3:
            return False
        edge = (self.verdict is Verdict.BOUNDARY) & (self.direction * position > FAR)
        return bool(np.all(edge | (np.abs(self.offsets(position)) < 0.01 * self.spread)))

    def curvature(self) -> np.ndarray:
        """Minus the Hessian, made definite; or a guess at its diagonal, if there is no factor."""
        if self.factor is None:
            return self.spread**-2
        inverse = np.linalg.inv(self.factor / self.spread[:, None]) / self.spread
        return inverse.T @ inverse

    def inflation(self) -> np.ndarray:
        """Each coordinate's standard deviation, over what it would be with the others known."""
        with np.errstate(all="ignore"):
            # A spread that has overflowed leaves a zero on the diagonal.
            scaled = None if self.factor is None else self.factor / self.spread[:, None]
            if scaled is None or not np.isfinite(scaled).all() or not np.diag(scaled).all():
                return np.ones_like(self.spread)
            inverse = solve_triangular(scaled, np.eye(len(scaled)))
            return np.nan_to_num(np.linalg.norm(inverse, axis=0), nan=1.0)


def _log_densities(positions: Array, density: Density) -> Array:
    batch = density.traits.batch(len(positions)) if density.traits.large else None
    return lax.map(density, positions, batch_size=batch)


def log_density_by_rows(density: Density) -> Callable[[Any], np.ndarray]:
    """The log density at each row, with minus infinity for NaN. Compiling starts at once."""
    large = density.traits.large
    # About a millisecond of work, since the last call is padded to as many rows.
    rows = (
        16
        if large
        else max(1, min(1024, 2**20 // density.size, 2**19 // (density.traits.work + 1) + 32))
    )
    Compiled(_log_densities, np.zeros((rows, density.size)), density, large=large)

    def evaluate(positions: Any) -> np.ndarray:
        values = in_batches(_log_densities, np.asarray(positions), rows, density, large=large)
        return np.where(np.isnan(values), -np.inf, values)

    return evaluate


def log_densities(density: Density, positions: Any) -> np.ndarray:
    return log_density_by_rows(density)(positions)


def has_arrived(whitened: np.ndarray, drop: np.ndarray) -> np.ndarray:
    """Whether each point is within a standard deviation of a mode, and about as far below it as
    that suggests."""
    near = np.abs(whitened).max(axis=1) < 1
    return near & (np.abs(drop) < 0.5 + np.sum(whitened**2, axis=1))


def unjudged(search: Search, kinds: np.ndarray) -> Outcome:
    dense = isinstance(search.memory, Curvature)
    bad = {Status.BAD_VALUE: Verdict.BAD_VALUE, Status.BAD_DERIVATIVE: Verdict.BAD_DERIVATIVE}
    verdict = bad.get(Status(int(search.status)), Verdict.UNFINISHED)
    with np.errstate(all="ignore"):
        pull = np.nan_to_num(search.gradient * search.spread)
    direction = ~np.isfinite(search.gradient) if verdict is Verdict.BAD_DERIVATIVE else _main(pull)
    return Outcome(
        verdict, np.array(search.position), float(search.log_density), np.array(search.spread),
        direction.astype(float), np.array(search.gradient),
        search.memory.factor if dense else None,
        out_of_steps=bool(search.status == Status.OUT_OF_STEPS),
        definite=bool(not dense or search.memory.definite), circular=kinds == Kind.CIRCULAR,
    )  # fmt: skip


def _main(vector: np.ndarray, share: float = 0.3) -> np.ndarray:
    return np.where(np.abs(vector) >= share * np.abs(vector).max(), vector, 0.0)
