"""Draw from a posterior's model: from its prior, or at the draws of a fit."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bayesjax.conjugacy.solution import Solution, distribution
from bayesjax.frontend.simulation import Known, Simulation, simulate
from bayesjax.frontend.sites import Role
from bayesjax.graph.evaluate import value_of
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.draws import at_draws, random_bits
from bayesjax.prediction.planning import Call, plan
from bayesjax.runtime.errors import DataError, Error, ModelError
from bayesjax.runtime.memory import require_memory
from bayesjax.runtime.options import select

type Draws = dict[str, np.ndarray]


def run_simulation(
    simulation: Simulation,
    sites: Collection[str] | None,
    draws: Mapping[str, np.ndarray],
    seed: np.random.SeedSequence,
    shape: tuple[int, ...],
    remedy: str,
) -> Draws:
    """The sites at each of the draws, whose chains and length are `shape`."""
    outputs = select(simulation.outputs, sites)
    given = {node: draws[name] for name, node in simulation.given.items()}
    given[simulation.bits] = random_bits(seed, shape)
    leaves = {name: leaf for name, leaf in simulation.leaves().items() if name in outputs}
    nodes = {name: node for name, node in outputs.items() if name not in leaves}
    for name, leaf in leaves.items():
        numbers = 4 * np.prod(shape) * outputs[name].size
        require_memory(numbers, f"Storing {np.prod(shape):,} draws of '{name}'", remedy)
        nodes |= {f"{name}\0{i}": node for i, node in enumerate(leaf.parameters) if node.varies}
    found = at_draws(nodes, given, remedy)
    for name, leaf in leaves.items():
        output = outputs[name]
        parameters = [
            found.pop(f"{name}\0{i}").reshape(shape + (1,) * (output.ndim - node.ndim) + node.shape)
            if node.varies
            else value_of(node)
            for i, node in enumerate(leaf.parameters)
        ]
        rng = np.random.default_rng([*seed.generate_state(4), *name.encode()])
        values = leaf.draw(name, rng, shape + output.shape, parameters)
        found[name] = values.astype(output.dtype, copy=False)
    return {name: found[name] for name in outputs}


def from_prior(
    model: BoundModel,
    count: int,
    seed: np.random.SeedSequence,
    sites: Collection[str] | None = None,
) -> Draws:
    """The sites, by default all, drawn from the prior for the posterior's own arguments."""
    model.require_roles("The prior")
    for _, names in model.definition.priors:
        raise ModelError(f"Site '{names[0]}' has an improper prior, which cannot be drawn from.")
    for term in model.trace.terms:
        if term.is_factor and term.role is Role.PRIOR:
            raise ModelError(
                f"The factor '{term.name}' is part of the prior, which therefore cannot be drawn "
                "from directly. Write it as the distribution of a `sample` site."
            )
    simulation = simulate(model.definition.function, model.arguments, Known())
    simulation.check({})
    return run_simulation(simulation, sites, {}, seed, (1, count), "Ask for fewer draws.")


def in_closed_form(
    model: BoundModel, call: Call, draws: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """The predictive distribution of each observed site of a conjugate model."""
    trace, observed = model.trace, list(model.observed)
    if not trace.latents:
        raise Error("A discrete model has no predictive family. `predict` draws from it.")
    if any(call):
        simulation, reason = plan(model, draws, call, observed)
        if reason:
            raise DataError(f"{reason}, which `predict` allows for and `predictive` cannot.")
        trace = BoundModel(model.definition, simulation.arguments).trace
    laws = Solution(model.trace).predictive(trace, observed)
    return {name: distribution(law) for name, law in laws.items()}
