"""The prior of a fit's model: its density at the draws, site by site, and draws from it."""

from __future__ import annotations

from collections.abc import Collection

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.lowering import total
from bayesjax.frontend.simulation import Known, simulate
from bayesjax.frontend.sites import Role, Term
from bayesjax.graph.capture import apply
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node
from bayesjax.graph.program import operations
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.draws import at_draws
from bayesjax.prediction.drawing import Draws, run_simulation
from bayesjax.runtime.errors import ModelError


def log_prior(model: BoundModel, positions: np.ndarray, top_level: bool) -> Draws:
    """The log prior density of each element of each continuous site, on the declared scale, and of
    each factor of the prior. With the log likelihood, they add up to the log density.

    Discrete sites are summed out, so their distributions count as part of the likelihood. Priors
    that depend on them are one mixture, whose name joins theirs with `+`.

    With `top_level`, random effects are left out, as is every prior that depends on another site.
    """
    model.require_roles("The log prior")
    if not model.trace.latents:
        raise ModelError("The model has no continuous site, and discrete ones are summed out.")
    summed, discrete = model.compilation.summed, {site.name for site in model.trace.discretes}
    apart = {term.name: term for term in summed.terms}
    priors = [t for t in model.trace.terms if t.role is not Role.LIKELIHOOD]
    names = [term.name for term in priors if term.name not in discrete]
    nodes = {name: _by_element(apart[name]) for name in names if name in apart}
    if mixed := [name for name in names if name not in apart]:
        nodes["+".join(mixed)] = total(summed.prior_parts)
    if top_level:
        lower = {term.name for term in priors if _is_conditional(model, term)}
        nodes = {name: node for name, node in nodes.items() if name in {*names} - lower}
    return at_draws(nodes, model.variables_at(positions), "Ask for fewer draws.")


def _by_element(term: Term) -> Node:
    """A factor has no elements to speak of, and nor has Jeffreys' prior."""
    rank = term.elements.ndim
    first = 0 if term.is_factor else max(rank - term.event_dims, 0)
    return apply(jnp.sum, term.elements, axis=tuple(range(first, rank)))


def _is_conditional(model: BoundModel, term: Term) -> bool:
    """Whether a term is a level of a hierarchy. A factor is if it ties one to other sites."""
    sites = {site.position: site.name for site in model.trace.latents}
    sites |= {site.value: site.name for site in model.trace.discretes}
    read = {sites[node] for node in downstream([term.elements], sites) if node in sites}
    return bool(read.intersection(model.effects)) or (len(read) > 1 and term.role is Role.PRIOR)


def open_ended(model: BoundModel) -> set[str]:
    """The sites that depend on a loop of unknown length, as an ODE's solution does. At the extreme
    values that a prior gives, it may run for hours."""
    # The formula of a family may have such a loop too, but drawing needs only its parameters.
    needs = {name: [node] for name, node in model.trace.reported.items()}
    needs |= {t.name: [*t.parameters.values()] or [t.elements] for t in model.trace.terms}
    return {name for name, nodes in needs.items() if "while" in operations(nodes)}


def given_observations(
    model: BoundModel, count: int, seed: np.random.SeedSequence, sites: Collection[str]
) -> Draws:
    """Draws from the prior that leave the observed sites alone, for when those cannot be drawn."""
    model.require_proper()
    simulation = simulate(model.definition.function, model.arguments, Known(kept=model.observed))
    simulation.check({})
    return run_simulation(simulation, sites, {}, seed, (1, count), "Ask for fewer draws.")
