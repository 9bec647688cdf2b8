"""Simulate a posterior's model, from its prior or from draws."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bayesjax.conjugacy.solution import Solution, distribution
from bayesjax.draws import at_draws, random_bits
from bayesjax.errors import DataError, Error, ModelError, suggestion, warn
from bayesjax.execution import require_memory
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.simulation import Simulation, simulate
from bayesjax.frontend.sites import Role
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.mapping import downstream
from bayesjax.options import require_names
from bayesjax.posterior import Posterior

type Draws = dict[str, np.ndarray]


def select[T](values: Mapping[str, T], sites: Collection[str] | None) -> dict[str, T]:
    """The entries that the user's `sites` option names."""
    names = values if sites is None else require_names("sites", sites)
    for name in names:
        if name not in values:
            raise Error(f"There is no site '{name}' here. {suggestion(name, values)}")
    return {name: values[name] for name in names}


def _run(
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
    leaves = {name: leaf for name, leaf in simulation.leaves.items() if name in outputs}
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
    posterior: Posterior,
    count: int,
    seed: np.random.SeedSequence,
    sites: Collection[str] | None = None,
) -> Draws:
    """The sites, by default all, drawn from the prior for the posterior's own arguments."""
    posterior._require_roles("The prior")
    for _, names in posterior._definition.priors:
        raise ModelError(f"Site '{names[0]}' has an improper prior, which cannot be drawn from.")
    for term in posterior._trace.terms:
        if term.is_factor and term.role is Role.PRIOR:
            raise ModelError(
                f"The factor '{term.name}' is part of the prior, which therefore cannot be drawn "
                "from directly. Write it as the distribution of a `sample` site."
            )
    simulation = simulate(posterior._definition.function, posterior._arguments, {})
    return _run(simulation, sites, {}, seed, (1, count), "Ask for fewer draws.")


def _belongs_to_rows(posterior: Posterior, name: str) -> bool:
    """Whether a site has a value for each observation, and so says nothing of new ones."""
    trace = posterior._trace
    shape, plates = trace.reported[name].shape, set(trace.plates[name]) - {None}
    return bool(shape) and any(
        term.elements.shape[: len(shape)] == shape or plates & set(trace.plates[term.name])
        for term in trace.terms
        if term.role is Role.LIKELIHOOD
    )


def _check_kept_rows(posterior: Posterior, arguments: Arguments) -> None:
    """Warn if a continuous site with a value for each row meets rows that it was not fitted to."""
    latents, old = posterior._trace.latents, dict(posterior._arguments.arrays())
    per_row = [s for s in latents if s.value.size > 1 and _belongs_to_rows(posterior, s.name)]
    for site, (name, new) in itertools.product(per_row, arguments.arrays() if per_row else ()):
        before, rows = old.get(name, np.zeros(())), site.value.shape[0]
        if before.shape[:1] != (rows,) or new.shape[1:] != before.shape[1:] or not new.ndim:
            continue
        responses = (np.array_equal(before, y, True) for y in posterior._observed.values())
        if not (np.array_equal(new[:rows], before, True) or any(responses)):
            return warn(
                f"Site '{site.name}' has a value for each row, and keeps its draws for the first "
                f"{rows}, but `{name}` has changed there. That is right only if they are still the "
                "same units. For new rows, as of a Gaussian process, append them to the training "
                "rows, and take the later predictions."
            )


def _growing(posterior: Posterior) -> dict[str, list[int]]:
    """For each random effect, the axes along which it may grow outside a plate: those that the
    model never cuts up or turns round, which would move the groups that it has."""
    trace, axes = posterior._trace, {}
    for site in (site for site in trace.latents if site.name in posterior._whole._effects):
        terms = [term.elements for term in trace.terms if term.name != site.name]
        moves = [
            n
            for n in downstream(terms, {site.position})
            if n.op in ("reshape", "slice", "split", "rev")
        ]
        axes[site.name] = [
            axis
            for axis, size in enumerate(site.value.shape)
            if not any(
                size in n.inputs[0].shape and (size not in n.shape or n.op == "rev") for n in moves
            )
        ]
    return axes


def from_draws(
    posterior: Posterior,
    draws: Mapping[str, np.ndarray],
    call: tuple[tuple[Any, ...], Mapping[str, Any]],
    seed: np.random.SeedSequence,
    sites: Collection[str] | None,
) -> Draws:
    """The observed and deterministic sites, for the arguments in `call` or the training data."""
    trace, function = posterior._trace, posterior._definition.function
    arguments, redrawn = posterior._arguments, []
    if any(call):
        arguments = Arguments.snapshot(function, *call).coded_like(arguments)
        redrawn = [site.name for site in trace.discretes if _belongs_to_rows(posterior, site.name)]
    example = {name: draws[name][0, 0] for name in trace.unknowns}
    simulation = simulate(
        function, arguments, example, redrawn, _growing(posterior) if any(call) else {}
    )
    for name, observed in posterior._observed.items():
        shape = simulation.outputs[name].shape if name in simulation.outputs else ()
        if len(shape) > observed.ndim > 0 and shape[-1] == shape[-2] > 1:
            raise DataError(
                f"These arguments give site '{name}' the shape {shape}, where it was fitted with "
                f"{observed.shape}. Is one a column (n, 1)? `ravel()` turns it into a vector."
            )
    if any(call):
        _check_kept_rows(posterior, arguments)
    remedy = "Use `fit.predictor(draws=..., sites=...)` for fewer draws or sites, or fewer rows."
    return _run(simulation, sites, draws, seed, draws[trace.unknowns[0]].shape[:2], remedy)


def in_closed_form(
    posterior: Posterior, call: tuple[tuple[Any, ...], Mapping[str, Any]]
) -> dict[str, Any]:
    """The predictive distribution of each observed site of a conjugate model."""
    trace, definition = posterior._trace, posterior._definition
    if not trace.latents:
        raise Error("A discrete model has no predictive family. `predict` draws from it.")
    if any(call):
        arguments = Arguments.snapshot(definition.function, *call).coded_like(posterior._arguments)
        trace = Posterior(definition, arguments)._trace
    laws = Solution(posterior._trace).predictive(trace, list(posterior._observed))
    return {name: distribution(law) for name, law in laws.items()}
