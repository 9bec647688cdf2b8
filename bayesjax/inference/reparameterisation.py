"""Fit the coordinates of random effects to the data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bayesjax.approximate.integration import Conditional, Status
from bayesjax.compiler.passes import attempt
from bayesjax.core import policy
from bayesjax.core.density import Density
from bayesjax.optimize.outcome import UNUSABLE, Outcome, Verdict
from bayesjax.optimize.search import make_solver, scattered
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.reparameterised import ReparameterisedTarget
from bayesjax.posterior.target import Target
from bayesjax.runtime.errors import Error

type Inspect = Callable[[np.ndarray, int, Density], Outcome]

# Steps between updates of the pseudo-data. With stale ones, a long search overfits the effects.
_ROUNDS = (0, 2, 3, 5, 8, 8, 8, 8, 8)
_AGREED = 0.2  # the change in the log of any spread below which the pseudo-data have settled
_SETTLING = 1.0  # and below which a long round earns another
_MARGINAL_STEPS = 60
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
    for steps in _ROUNDS:
        end = inspect(position, steps, unconfined(target))
        if not steps and end.verdict in UNUSABLE and not end.lacks_hessian:
            end = _usable_nearby(target, inspect, end)
        if end.verdict in UNUSABLE:
            break
        try:
            better, position, change = target.standardisation.refined(
                end.position, end.gradient, end.curvature()
            )
        except np.linalg.LinAlgError:
            break
        target = target.with_data(better.data)
        if steps and end.definite and change < _AGREED:
            return target, position
        if steps == _ROUNDS[-1] and not (end.definite or change < _SETTLING):
            break
    return None


def _usable_nearby(target: Target, inspect: Inspect, failed: Outcome) -> Outcome:
    density, free = unconfined(target), np.zeros(target.size, bool)
    starts = scattered(np.random.default_rng(0), density, target.hints, failed.position, free)
    ends = (inspect(start, 0, density) for start in starts)
    return next((end for end in ends if end.verdict not in UNUSABLE), failed)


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
    coordinates. Those of the `unfitted` target are the marginal's own."""

    target: ReparameterisedTarget
    mode: Outcome
    effects: Conditional  # there
    marginal: MarginalTarget
    unfitted: ReparameterisedTarget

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
        if self.marginal.joint.structure.quadratic:
            return False
        # Given the other sites at their mode, do the effects stay in a mode of their own?
        moved = np.where(effects, self.target.declared(end.position), self.mode.position)
        other = evaluator.search(home, self.unfitted.undeclared(moved)[effects])
        gaps = (other.inner - self.effects.inner) ** 2 * self.effects.factor.diagonal
        return bool(other.status == Status.CONVERGED and gaps.max() > 1)


@np.errstate(all="ignore")
def by_marginal_mode(target: ReparameterisedTarget) -> MarginalMode | None:
    marginal = attempt("marginal start", lambda: _marginal(target), target.model.compilation.notes)
    if marginal is None:
        return None
    hints, effects = marginal.hints, target.rescaled
    end = make_solver(marginal.density, hints, "auto", _MARGINAL_STEPS).run(hints.centre)
    if end.verdict is not Verdict.MODE:
        return None
    found = marginal.evaluator.search(end.position)
    position, curvature, spread = np.ones((3, effects.size))
    position[~effects], spread[~effects] = end.position, end.spread
    position[effects], curvature[effects] = found.inner, found.factor.diagonal
    better, position, _ = target.standardisation.refined(position, 0 * position, curvature)
    zeros = np.zeros_like(position)
    mode = replace(
        end, position=position, spread=spread, direction=zeros, gradient=zeros, factor=None,
        circular=target.layout.circular,
    )  # fmt: skip
    return MarginalMode(target.with_data(better.data), mode, found, marginal, target)
