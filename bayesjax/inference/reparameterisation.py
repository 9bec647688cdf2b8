"""Fit the coordinates of random effects to the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesjax.approximate.evaluator import ROUGH
from bayesjax.approximate.integration import Conditional, Status
from bayesjax.compiler.passes import attempt
from bayesjax.core import policy
from bayesjax.core.density import Density
from bayesjax.core.hints import Slopes
from bayesjax.optimize.multistart import stratified
from bayesjax.optimize.outcome import UNUSABLE, Outcome, Verdict
from bayesjax.optimize.search import make_solver, scattered
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.reparameterised import ReparameterisedTarget
from bayesjax.posterior.target import MappedTarget, Target
from bayesjax.runtime.errors import Error

type Inspect = Callable[[np.ndarray, int, Density], Outcome]

# Steps between updates of the pseudo-data. With stale ones, a long search overfits the effects.
ROUNDS = (0, 2, 3, 5, 8, 8, 8, 8, 8)
AGREED = 0.2  # the change in the log of any spread below which the pseudo-data have settled
_SETTLING = 1.0  # and below which a long round earns another
_STEPS, _FAILURES = 60, 10  # of the search for a marginal mode, and of its inner searches
_WAY = np.array([0.25, 0.5, 0.75, 1.0])  # where a valley in the marginal density is looked for


def unconfined(target: Target) -> Density:
    """The density with its angles free to go round, in the form that chains later confine. So
    searches and chains share their compiled code."""
    if not target.layout.circular.any():
        return target.density
    return replace(target.density, centres=np.full(target.size, np.nan))


@np.errstate(all="ignore")
def by_search(
    target: ReparameterisedTarget, inspect: Inspect
) -> tuple[ReparameterisedTarget, np.ndarray] | None:
    """The fitted target, and a position in it to search on from.

    Pseudo-data and search take turns until they agree. None if they never do, as when effects
    multiply each other.
    """
    position = target.hints.centre
    for steps in ROUNDS:
        end = inspect(position, steps, unconfined(target))
        if not steps and end.verdict in UNUSABLE and not end.lacks_hessian:
            end = usable_nearby(target, inspect, end.position) or end
        if end.verdict in UNUSABLE:
            break
        try:
            better, position, change = target.standardisation.refined(
                end.position, end.gradient, end.curvature()
            )
        except np.linalg.LinAlgError:
            break
        target = target.with_data(better.data)
        if steps and end.definite and change < AGREED:
            return target, position
        if steps == ROUNDS[-1] and not (end.definite or change < _SETTLING):
            break
    return None


def usable_nearby(target: Target, inspect: Inspect, failed: np.ndarray) -> Outcome | None:
    density, free = unconfined(target), np.zeros(target.size, bool)
    starts = scattered(np.random.default_rng(0), density, target.hints, failed, free)
    ends = (inspect(start, 0, density) for start in starts)
    return next((end for end in ends if end.verdict not in UNUSABLE), None)


def _marginal(target: ReparameterisedTarget) -> MarginalTarget | None:
    """The posterior of everything but the effects, if it is quick to fit."""
    if target.is_coupled:
        return None
    try:
        marginal = MarginalTarget(target.model, target.sites)
        if not policy.marginal_start(marginal.density):
            return None
        marginal.evaluator  # noqa: B018
    except Error:
        return None
    return marginal if marginal.integrand.standardises_only else None


class MarginalMode(NamedTuple):
    """The `target` that is fitted to the mode of the `marginal`, and that `mode` in its
    coordinates, and as the `end` of the marginal's search."""

    target: MappedTarget
    mode: Outcome
    effects: Conditional  # there
    marginal: MarginalTarget
    end: Outcome

    @classmethod
    def of(
        cls,
        target: MappedTarget,
        marginal: MarginalTarget,
        end: Outcome,
        effects: Conditional,
        scores: np.ndarray,
    ) -> MarginalMode:
        """`scores` are the effects, in the target."""
        inner, (position, spread, zeros) = target.rescaled, np.zeros((3, target.size))
        position[~inner], spread[~inner] = end.position, end.spread
        position[inner], spread[inner] = scores, 1.0
        mode = replace(
            end, position=position, spread=spread, direction=zeros, gradient=zeros, factor=None,
            circular=target.layout.circular,
        )  # fmt: skip
        return cls(target, mode, effects, marginal, end)

    @property
    def factor(self) -> np.ndarray:
        """Of the covariance of the marginal."""
        return np.diag(self.end.spread) if self.end.factor is None else self.end.factor

    @np.errstate(all="ignore")
    def is_apart(self, end: Outcome) -> bool:
        """Whether the end of a search in the target may be in another mode. The joint density has
        peaks and ridges where the effects overfit, which the marginal does not."""
        effects, evaluator = self.target.rescaled, self.marginal.evaluator
        home, there = self.mode.position[~effects], end.position[~effects]
        values, gradients = evaluator.slopes(True)(home + _WAY[:, None] * (there - home))
        rises = np.diff(values, prepend=self.mode.log_density + 0.1) > 0
        if np.any(rises | (gradients @ (there - home) > 0.1)):
            return True
        return self.stays_apart(self.target.declared(end.position))

    @np.errstate(all="ignore")
    def stays_apart(self, position: np.ndarray) -> bool:
        """Whether the effects of a declared position climb to a mode of their own, given the other
        sites at their mode."""
        if self.marginal.joint.structure.quadratic:
            return False
        effects, evaluator = self.target.rescaled, self.marginal.evaluator
        moved, home = np.where(effects, position, self.mode.position), self.mode.position[~effects]
        try:
            start = self.marginal.integrand.standardised(self.target.layout.point(moved))
        except np.linalg.LinAlgError:  # A scale has broken down there.
            return False
        other = evaluator.search(home, start, ROUGH)
        gaps = (other.inner - self.effects.inner) ** 2 * self.effects.factor.diagonal
        return bool(other.status == Status.CONVERGED and gaps.max() > 1)


class _Patient:
    """A `Nested` density that is NaN once its inner search has failed too often. Each failure costs
    many successes, and a marginal with so many would not be trusted in the end."""

    def __init__(self, nested: Any) -> None:
        self._nested, self._failures = nested, 0
        self.locations, self.is_defined = nested.locations, nested.is_defined
        self.roaming = nested.roaming

    def slopes(self, jacobian: bool) -> Slopes:
        own = self._nested.slopes(jacobian)

        def slopes(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if self._failures > _FAILURES:
                return np.full(len(positions), np.nan), np.nan * positions
            values, gradients = own(positions)
            self._failures += np.isnan(values).sum()
            return values, gradients

        return slopes


def marginal_mode(marginal: MarginalTarget) -> tuple[Outcome, Conditional] | None:
    """The mode, if it has a plain one, and the effects there. The centre of the prior may lie
    between the modes that matter, so a few other points are looked at, and a higher one climbed."""
    hints = replace(marginal.hints, nested=_Patient(marginal.hints.nested))
    solver = make_solver(marginal.density, hints, "auto", _STEPS)
    end, others = (
        solver.run(hints.centre),
        2 * stratified(np.random.default_rng(0), 2, marginal.size),
    )
    values = np.nan_to_num(marginal.evaluator.slopes(True)(others)[0], nan=-np.inf)
    if end.verdict is Verdict.MODE and values.max() > end.log_density:
        end = solver.run(others[values.argmax()])
    return (end, marginal.evaluator.search(end.position)) if end.verdict is Verdict.MODE else None


@np.errstate(all="ignore")
def by_marginal_mode(target: ReparameterisedTarget) -> MarginalMode | None:
    marginal = attempt("marginal start", lambda: _marginal(target), target.model.compilation.notes)
    if marginal is None or (found := marginal_mode(marginal)) is None:
        return None
    (end, effects), inner, (position, curvature) = found, target.rescaled, np.ones((2, target.size))
    position[~inner], position[inner] = end.position, effects.inner
    curvature[inner] = effects.factor.diagonal
    better, position, _ = target.standardisation.refined(position, 0 * position, curvature)
    return MarginalMode.of(target.with_data(better.data), marginal, end, effects, position[inner])
