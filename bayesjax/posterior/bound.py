"""A model bound to a snapshot of its data: its sites, its checks and its compiled forms."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.priors import require_normalised, with_jeffreys, without_priors
from bayesjax.conjugacy.enumeration import enumerate_states
from bayesjax.conjugacy.reading import Law
from bayesjax.conjugacy.solution import Solution
from bayesjax.core.density import Density, split
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import check
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.gaps import check_compared_gaps
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.shards import check_shards
from bayesjax.frontend.sites import Role, Trace
from bayesjax.frontend.tracing import bind
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, variable
from bayesjax.optimize.outcome import log_densities
from bayesjax.posterior.draws import at_draws, random_bits
from bayesjax.posterior.naming import Dims, Naming
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import DataError, ModelError
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.memory import require_memory
from bayesjax.storage import fingerprints, records

type Labels = Mapping[str, list[Any]]

_ROUNDING = 0.1  # of the log density, over about three standard deviations
_PRIORS = {"flat": without_priors, "jeffreys": with_jeffreys}


class BoundModel:
    """Positions here are those of all the continuous latent sites, as `layout` lays them out."""

    @serial_blas
    def __init__(self, definition: Definition, arguments: Arguments) -> None:
        self.definition, self.arguments = definition, arguments
        self.as_written = trace = self.rebind(arguments)
        self.labels = Naming(definition, trace, arguments)
        trace = replace(trace, labels=self.labels)
        self.layout = Layout(trace)
        centre = self.layout.prior_box[0]
        nearby = nudged(centre)
        self.trace = check(trace, arguments, self.layout.trial_points(centre, nearby))
        check_compared_gaps(self.rebind, trace, arguments, nearby)
        for kind, names in definition.priors:
            self.trace = _PRIORS[kind](self.trace, names)
        self.compilation = Compilation(self.trace, definition.optimize, definition.placement)
        if self.placement.spans_hosts:
            check_shards(definition, self.trace, arguments, nearby)

    def rebind(self, arguments: Arguments) -> Trace:
        return bind(self.definition, arguments)

    def with_priors(self, kind: str, names: Sequence[str]) -> BoundModel:
        """On the same snapshot of the data, without running the model again."""
        other, priors = copy.copy(self), (*self.definition.priors, (kind, tuple(names)))
        other.definition = replace(self.definition, priors=priors)
        other.trace = _PRIORS[kind](self.trace, names)
        other.compilation = Compilation(other.trace, self.definition.optimize, self.placement)
        return other

    @property
    def name(self) -> str:
        return getattr(self.definition.function, "__name__", "the model")

    @property
    def placement(self) -> Placement:
        return self.compilation.placement

    @property
    def density(self) -> Density:
        self.require_continuous()
        return self.compilation.density

    @property
    def effects(self) -> list[str]:
        return list(self.compilation.structure.field)

    @property
    def dims(self) -> Dims:
        return self.labels.dims

    @property
    def real_sites(self) -> dict[str, Node]:
        sites = self.compilation.reported(None)
        return {name: node for name, node in sites.items() if node.dtype == np.float64}

    @cached_property
    def observed(self) -> dict[str, np.ndarray]:
        return {
            term.name: value_of(term.value)
            for term in self.trace.terms
            if term.role is Role.LIKELIHOOD and not term.is_factor
            if term.value is not None and not term.value.varies
        }

    def mask(self, site: str) -> np.ndarray | None:
        """The mask of a site, if it has one that depends only on the data."""
        mask = next((term.mask for term in self.trace.terms if term.name == site), None)
        return None if mask is None or mask.varies else value_of(mask)

    def unmasked(self, site: str) -> np.ndarray | None:
        """The observations of a site, with NaN for those that a mask leaves out."""
        values, mask = self.observed.get(site), self.mask(site)
        return values if values is None or mask is None else np.where(mask, values, np.nan)

    @cached_property
    def span(self) -> float:
        """The range of the real-valued observations."""
        if self.placement.spans_hosts:  # Every process must choose the same starts.
            return np.nan
        arrays = [a for a in self.observed.values() if a.dtype.kind == "f" and a.size]
        ranges = [np.fmax.reduce(a, axis=None) - np.fmin.reduce(a, axis=None) for a in arrays]
        return max((float(size) for size in ranges if np.isfinite(size)), default=np.nan)

    @property
    def findings(self) -> list[Finding]:
        """What every result should say of the model itself."""
        if any(term.role in (Role.LIKELIHOOD, Role.UNLABELLED) for term in self.trace.terms):
            return []
        text = "No site is observed, so this is the prior. `{}` is None: did you mean to pass it?"
        absent = self.arguments.absent(self.definition.function)[:1]
        return [warning("no_observations", text.format(name)) for name in absent]

    def by_site(self, params: Any) -> Any:
        """Params by site name, if they come in the shape of the pytree of `from_log_density`."""
        if self.definition.start is None:
            return params
        try:
            structure: Any = jax.tree.structure(self.definition.start)
            leaves = structure.flatten_up_to(params)
        except (TypeError, ValueError):
            return params
        if any(isinstance(leaf, Mapping) for leaf in leaves):
            return params
        return {latent.name: leaf for latent, leaf in zip(self.trace.latents, leaves)}

    def params(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """Every latent and deterministic site, with discrete ones at their most probable."""
        sites = self.compilation.reported(None)
        values = evaluate(list(sites.values()), self.layout.point(position))
        return dict(zip(sites, map(np.array, values)))

    def variables_at(self, positions: np.ndarray) -> dict[Any, np.ndarray]:
        return dict(zip(self.trace.variables, split(positions, self.layout.shapes)))

    def draws_at(self, positions: np.ndarray, seed: np.random.SeedSequence) -> dict[str, Any]:
        """The latent and deterministic sites at positions shaped (chain, draw, coordinate)."""
        given, bits = self.variables_at(positions), variable((2,), np.uint32)
        if self.trace.discretes:
            given[bits] = random_bits(seed, positions.shape[:2])
        draws = at_draws(self.compilation.reported(bits), given, "Ask for fewer draws.")
        # Copies, so that changing a fit's draws cannot change what it computes later.
        return {
            name: a.copy() if np.may_share_memory(a, positions) else a for name, a in draws.items()
        }

    def positions_of(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """From draws of the continuous latent sites, shaped (chain, draw, ...)."""
        nodes, values = self.layout.inverse()
        given = {node: draws[name] for name, node in values.items()}
        pieces = at_draws(nodes, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*piece.shape[:2], -1) for piece in pieces])

    def solve(self) -> tuple[float, dict[str, Law], Solution | None]:
        """The exact log evidence and marginal laws, or a `ModelError` that says why not."""
        self.require_priors()
        self.require_all_rows("An exact answer")
        if self.trace.latents or not self.trace.discretes:
            solution = Solution(self.trace)
            return solution.log_evidence, solution.laws, solution
        log_evidence, laws = enumerate_states(self.trace, self.layout.trial_points(np.zeros(0)))
        if not log_evidence > -np.inf:
            raise DataError("The observations are impossible in every state of the latent sites.")
        return log_evidence, laws, None

    @serial_blas
    def record(self, positions: np.ndarray) -> records.Record:
        """The model and its data as plain values, with its density at these positions."""
        if self.placement.spans_hosts:
            return records.record(self.definition, None, None)
        fingerprint = fingerprints.take(self.layout, positions)
        return records.record(self.definition, self.arguments, fingerprint)

    def with_model(self, model: Any, positions: np.ndarray) -> BoundModel:
        """With other code, whose density must agree with this one's at `positions`."""
        fingerprint = fingerprints.take(self.layout, positions)
        with records.reopening(model):
            return restored((self.definition, self.arguments), model, fingerprint)

    def require_continuous(self) -> None:
        if not self.layout.size:
            raise ModelError(
                f"{self.name} has no continuous latent site, so there is nothing to fit. Declare "
                "unknowns with `sample`, without `obs`; for discrete ones alone, use `bj.exact`."
            )

    def require_all_rows(self, what: str) -> None:
        if self.placement.spans_hosts:
            raise ModelError(f"{what} needs all the rows in one process. Use `bj.nuts`.")

    def require_priors(self) -> None:
        for name in (site.name for site in self.trace.latents if site.initial is not None):
            raise ModelError(
                f"'{name}' is a numpyro.param site, which has no prior. Only empirical Bayes "
                "estimates it: `bj.find_map(bj.marginalize(posterior))`. For other methods give it "
                "a prior with `sample`, or fix it with `numpyro.handlers.substitute`."
            )

    def require_roles(self, purpose: str) -> None:
        for term in self.trace.terms:
            if term.role is Role.UNLABELLED:
                raise ModelError(
                    f"{purpose} depends on whether the factor '{term.name}' is part of the prior "
                    "or of the likelihood. Say which, as in "
                    f"bj.model(fn, factors={{'{term.name}': 'prior'}})."
                )

    def require_proper(self) -> None:
        """Refuse a model whose evidence has an arbitrary constant."""
        self.require_priors()
        if self.definition.start is None:  # Otherwise the user has given the whole density.
            self.require_roles("The evidence")
            require_normalised(self.trace)

    def require_room(self, draws: int) -> None:
        """Refuse, before any work, a fit whose draws could not be stored."""
        sites = self.trace.reported
        largest = max(sites, key=lambda name: sites[name].size)
        require_memory(
            draws * (2 * self.layout.size + sum(node.size for node in sites.values())),
            f"Storing {draws:,} draws, mostly of '{largest}',",
            "Ask for fewer draws, or if that site is deterministic, compute it afterwards.",
        )

    def require_precision(self, positions: np.ndarray) -> None:
        """Stop if float32 distorts the density among these few typical positions, by row."""
        summed = self.compilation.summed
        terms = [*(term.elements for term in summed.terms), *summed.parts]
        exact = [sum(map(np.sum, evaluate(terms, self.layout.point(x)))) for x in positions]
        errors = log_densities(self.density.configured(jacobian=False), positions) - exact
        if not np.ptp(errors) < _ROUNDING:
            raise ModelError(
                f"Rounding to float32 changes the log density by {np.ptp(errors):.2g} across the "
                "posterior, so the fit would be wrong. Use precision='float64', or centre the "
                "columns and the response."
            )


@serial_blas
def restored(stored: records.Contents, model: Any, fingerprint: Any) -> BoundModel:
    """Bind a stored model, or `model` in its place, and check it against the fingerprint."""
    bound = BoundModel(*records.complete(stored, model))
    if fingerprint is not None:
        fingerprints.require_match(fingerprint, bound.layout)
    return bound
