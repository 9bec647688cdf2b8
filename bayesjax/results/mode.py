"""The result of a search for the mode."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding
from bayesjax.frontend.layout import nudged
from bayesjax.optimize.outcome import Verdict
from bayesjax.optimize.search import make_solver
from bayesjax.posterior.bound import Labels
from bayesjax.results import plots
from bayesjax.results.storage import Source, WithModel
from bayesjax.results.summary import Displayed, site_labels
from bayesjax.runtime.errors import ConvergenceError, warn
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.memory import require_memory
from bayesjax.runtime.options import checked_names, select


def require_dense(size: int) -> None:
    require_memory(
        12 * size**2,  # the matrices that one Newton step holds
        f"A dense Hessian of {size:,} coordinates",
        "`find_map` and `nuts` need none; take uncertainties from `nuts`.",
    )


@dataclass(frozen=True, eq=False, repr=False)
class Mode(WithModel, Displayed):
    """A mode of the posterior.

    Attributes:
        params: The latent and deterministic sites at the mode, on the declared scale.
        log_density: The value of the objective there.
        jacobian: Whether the objective was the density of the unconstrained coordinates.
        position: The mode in those coordinates.
        kind: "interior", or "boundary", "kink" or "wall" for a mode with no standard errors.
        method: The solvers that ran.
        starts: How many starts were tried.
        other_modes: The `params` and `log_density` of each other mode that they found.
        findings: What the checks found wrong.
        integrated: The sites that were integrated out. `params` holds their conditional modes, and
            `position` leaves them out.
        likelihood_only: Whether the priors were dropped, so that this is maximum likelihood.
    """

    params: dict[str, np.ndarray]
    log_density: float
    jacobian: bool
    position: np.ndarray
    kind: str
    method: str
    seed: int
    starts: int
    other_modes: list[dict[str, Any]]
    findings: list[Finding]
    steps: list[tuple[str, np.ndarray]]
    factor: np.ndarray | None
    on_boundary: np.ndarray
    labels: Labels
    source: Source
    integrated: tuple[str, ...] = ()
    likelihood_only: bool = False

    @property
    def iterations(self) -> int:
        """The number of iterations from the start that reached this mode."""
        return sum(len(rows) for _, rows in self.steps)

    @property
    def history(self) -> pd.DataFrame:
        """A row for each iteration: the solver, the log density before the step, the estimated
        `distance` to the mode in standard deviations, and the step length."""
        height, decrement, step = np.concatenate([rows for _, rows in self.steps]).T[:3]
        solvers = [name for name, rows in self.steps for _ in rows]
        columns = {"log_density": height, "distance": decrement**0.5, "step_length": step}
        return pd.DataFrame({"solver": solvers, **columns}).rename_axis("iteration")

    def plot(self) -> plots.Figure:
        """The `history` of the search."""
        return plots.history(self.history)

    @cached_property
    @serial_blas
    def standard_errors(self) -> dict[str, np.ndarray]:
        """Standard errors of `params` from the exact Hessian of the objective, by the delta
        method. They are NaN for a value on a boundary, and everywhere at a kink or a wall."""
        errors = {name: np.full(value.shape, np.nan) for name, value in self.params.items()}
        if self.kind in ("kink", "wall"):
            return errors
        columns = np.where(self.on_boundary, 0.0, self.dense_factor().T)
        for name, variance in self.source.get().variances(self.position, columns).items():
            error = np.sqrt(variance)
            # What is left of the error of a value on the boundary is rounding.
            pinned = self.on_boundary.any() & (error <= 1e-13 * error.max(initial=0))
            errors[name] = np.where(pinned, np.nan, error)
        return errors

    def dense_factor(self) -> np.ndarray:
        """A factor of the inverse Hessian, which is formed now if the search formed none."""
        if self.factor is not None:
            return self.factor
        require_dense(self.position.size)
        start = np.where(self.on_boundary, np.clip(self.position, -30, 30), self.position)
        target = self.source.get()
        density = target.density.configured(jacobian=self.jacobian)
        solver = make_solver(density, target.hints, "dense", 20)
        outcome = solver.inspect(start)
        # One Hessian is enough, unless it is so ill-conditioned that a second can add digits.
        if outcome.factor is not None and outcome.definite and outcome.inflation().max() < 1e3:
            return outcome.factor
        outcome = solver.run(start)
        if outcome.verdict not in (Verdict.MODE, Verdict.BOUNDARY) or outcome.factor is None:
            name = target.layout.name(int(np.argmax(outcome.direction != 0)))
            raise ConvergenceError(
                f"The Hessian is singular along '{name}', so there are no standard errors. Give "
                "it a tighter prior.",
                self.params,
            )
        return outcome.factor

    def _typical_positions(self) -> np.ndarray:
        layout = self.source.get().model.layout
        values = {site.name: self.params[site.name] for site in layout.trace.latents}
        position = layout.unconstrain(values, None) if self.integrated else self.position
        position = np.where(layout.kinds, np.clip(np.nan_to_num(position), -30, 30), position)
        return np.array([position, nudged(position, 0.01)])

    def _state(self) -> dict[str, Any]:
        if self.factor is not None:
            self.standard_errors  # noqa: B018  (stored, so that they open without the model)
        return super()._state()

    @checked_names
    def summary(self, *, sites: Collection[str] | None = None) -> pd.DataFrame:
        """A row for each element of `sites`, by default all: its estimate and standard error."""
        params = select(self.params, sites)
        if "standard_errors" not in vars(self) and (problem := self.source.problem()):
            warn(f"The standard errors are unknown. {problem}")
            errors = {name: np.full(value.shape, np.nan) for name, value in params.items()}
        else:
            errors = select(self.standard_errors, sites)
        return self._table({"estimate": params, "std_error": errors})

    def _table(self, columns: dict[str, dict[str, np.ndarray]]) -> pd.DataFrame:
        flat = {k: np.concatenate([[], *map(np.ravel, v.values())]) for k, v in columns.items()}
        return pd.DataFrame(flat, index=site_labels(columns["estimate"], self.labels), dtype=float)

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        scale = "unconstrained density" if self.jacobian else "declared parameters"
        scale = "likelihood" if self.likelihood_only else scale
        scale += f", with {', '.join(self.integrated)} integrated out" if self.integrated else ""
        title = (
            f"Mode of the {scale}: log density {self.log_density:.6g}, "
            f"{self.iterations} iterations of {self.method}"
        )
        has_errors = self.factor is not None  # Otherwise they take a Hessian, which is slow.
        table = self.summary() if has_errors else self._table({"estimate": self.params})
        return table, title, self.warnings
