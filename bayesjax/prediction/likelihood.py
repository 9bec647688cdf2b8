"""The log likelihood of each observation at the draws of a fit.

New rows are planned as a prediction is, so they get the training statistics and new groups' effects
in the same way, or the same refusals.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from bayesjax.compiler.compilation import event_axes
from bayesjax.compiler.holdout import is_joint
from bayesjax.frontend.simulation import Scored
from bayesjax.frontend.sites import Role
from bayesjax.graph.nodes import variable
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.observations import observations, shared_discrete, unlabelled_priors
from bayesjax.prediction.drawing import Draws, run_simulation
from bayesjax.prediction.growth import FROM_ALL_ROWS
from bayesjax.prediction.planning import Call, plan
from bayesjax.runtime.errors import DataError, ModelError

_REMEDY = "For a total, `bj.loo(fit)` needs no such matrix. Otherwise pass the rows in parts."

_scorings: WeakKeyDictionary[BoundModel, BoundModel] = WeakKeyDictionary()


def _sites(model: BoundModel) -> list[str]:
    return [term.name for term in model.trace.terms if term.role is Role.LIKELIHOOD]


def _of_own_rows(model: BoundModel, positions: np.ndarray) -> Draws:
    nodes = model.compilation.pointwise()
    for name in (name for name in _sites(model) if name not in nodes):
        raise shared_discrete(name)
    # A purely discrete model has no variable that would give the shape of the draws.
    found = at_draws(nodes, model.variables_at(positions) or {variable((0,)): positions}, _REMEDY)
    for name, counted in observations(model, positions).items():
        found[name][..., ~counted] = 0
    return found


def _scoring(model: BoundModel) -> BoundModel:
    if model not in _scorings:
        own, scored = copy.copy(model), Scored(model.definition.function, model.definition.factors)
        own.definition = replace(model.definition, function=scored)
        _scorings[model] = own
    return _scorings[model]


def _is_summed(model: BoundModel) -> bool:
    """Whether observations have discrete sites, and share none."""
    untouched = {term.name for term in model.compilation.summed.terms}
    touched = set(_sites(model)) - untouched
    return bool(touched) and touched <= model.compilation.pointwise().keys()


def _of_new_rows(
    model: BoundModel, draws: Mapping[str, np.ndarray], call: Call, seed: np.random.SeedSequence
) -> Draws:
    for term in filter(is_joint, model.trace.terms):
        if term.role is Role.LIKELIHOOD:
            raise ModelError(
                f"Site '{term.name}' is one joint draw for all its rows, so new rows have no log "
                "likelihood of their own. `bj.loo` and `bj.kfold` can take it apart."
            )
    simulation, reason = plan(_scoring(model), draws, call, _sites(model))
    terms = {term.name: term for term in simulation.terms if term.role is Role.LIKELIHOOD}
    for name in simulation.forecast or ([] if terms else _sites(model)):
        raise DataError(f"Site '{name}' lacks observations in these rows. Pass their responses.")
    shape = draws[model.trace.unknowns[0]].shape[:2]
    if not _is_summed(model):
        found = run_simulation(simulation, list(terms), draws, seed, shape, _REMEDY)
        return {name: array.sum(event_axes(terms[name])) for name, array in found.items()}
    cut = [n for n, term in terms.items() if term.elements.shape != simulation.outputs[n].shape]
    if cut or reason == FROM_ALL_ROWS:
        raise DataError(
            f"{reason}, and '{model.trace.discretes[0].name}' can then not be summed out of new "
            "rows. Compute such statistics outside the model, and pass them in."
        )
    bound = BoundModel(model.definition, simulation.arguments)
    drawn = [site.name for site in bound.trace.latents if site.name in simulation.outputs]
    values = run_simulation(simulation, drawn, draws, seed, shape, _REMEDY) if drawn else {}
    return _of_own_rows(bound, bound.positions_of({**draws, **values}))


def log_likelihood(
    model: BoundModel,
    draws: Mapping[str, np.ndarray],
    positions: np.ndarray,
    call: Call,
    seed: np.random.SeedSequence,
) -> Draws:
    """By observed site, shaped (chain, draw, ...)."""
    unlabelled_priors(model, "The log likelihood")
    if not _sites(model):
        model.require_roles("The log likelihood")
        raise ModelError(f"No site of {model.name} is observed, so it has no likelihood.")
    return _of_new_rows(model, draws, call, seed) if any(call) else _of_own_rows(model, positions)
