"""A model bound to its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayesjax.approximate.proposal import Target
from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.concavity import is_log_concave
from bayesjax.compiler.explanation import explanation
from bayesjax.compiler.hierarchy import random_effects
from bayesjax.compiler.priors import require_normalised, with_jeffreys, without_priors
from bayesjax.definition import Definition
from bayesjax.density import Density, split
from bayesjax.devices import Placement
from bayesjax.draws import at_draws, random_bits
from bayesjax.errors import Error, ModelError
from bayesjax.execution import call, require_memory, serial_blas
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import check
from bayesjax.frontend.gaps import check_compared_gaps
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.shares import check_shares
from bayesjax.frontend.sites import Role, Trace
from bayesjax.frontend.tracing import bind
from bayesjax.graph.closure import close
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, variable
from bayesjax.optimize.newton import hessian_products
from bayesjax.optimize.outcome import Verdict, log_densities, log_density_by_rows
from bayesjax.optimize.search import Landscape
from bayesjax.storage import fingerprints, records
from bayesjax.storage.parcels import require_packed
from bayesjax.variances import variances

_ROUNDING = 0.1  # of the log density, over about three standard deviations
_PRIORS = {"flat": without_priors, "jeffreys": with_jeffreys}


class Posterior:
    """A model bound to a snapshot of its data. Call a `bj.model` to get one.

    `params` are mappings from site names to values on the declared scale. A `position` is a flat
    vector of the unconstrained coordinates that the algorithms work in, named by `coordinates`.
    """

    _integrated: tuple[str, ...] = ()  # the sites that are not among the coordinates

    @serial_blas
    def __init__(self, definition: Definition, arguments: Arguments) -> None:
        self._definition, self._arguments = definition, arguments
        trace = self._rebind(arguments)
        self._layout = Layout(trace)
        centre = self._layout.prior_box[0]
        nearby = nudged(centre)
        self._trace = check(trace, arguments, self._layout.trial_points(centre, nearby))
        check_compared_gaps(self._rebind, trace, arguments, nearby)
        self._dims = definition.named_axes(self._trace)
        for kind, names in definition.priors:
            self._trace = _PRIORS[kind](self._trace, names)
        self._compilation = Compilation(self._trace, definition.optimize, definition.placement)
        if self._placement.spans_hosts:
            check_shares(self._rebind, self._trace, arguments, nearby, self._placement)

    def _rebind(self, arguments: Arguments) -> Trace:
        definition = self._definition
        return bind(definition.function, arguments, definition.factors, definition.periodic)

    @property
    def _placement(self) -> Placement:
        return self._compilation.placement

    def _require_all_rows(self, what: str) -> None:
        if self._placement.spans_hosts:
            raise ModelError(f"{what} needs all the rows in one process. Use `bj.nuts`.")

    def _check_rounding(self, positions: np.ndarray) -> None:
        """Stop if float32 distorts the density among these typical positions of `_whole`."""
        if not self._placement.single or self._integrated:
            return
        positions = positions.reshape(-1, positions.shape[-1])
        chosen = positions[np.linspace(0, len(positions) - 1, 8).astype(int)]
        terms = [t.elements for t in self._compilation.summed.terms] + [
            *self._compilation.summed.parts
        ]
        exact = [sum(map(np.sum, evaluate(terms, self._layout.point(x)))) for x in chosen]
        errors = log_densities(self._density.configured(jacobian=False), chosen) - exact
        if not np.ptp(errors) < _ROUNDING:
            raise ModelError(
                f"Rounding to float32 changes the log density by {np.ptp(errors):.2g} across the "
                "posterior, so the fit would be wrong. Use precision='float64', or centre the "
                "columns and the response."
            )

    def _with_priors(self, kind: str, names: Sequence[str]) -> Posterior:
        """On the same snapshot of the data, without running the model again."""
        other, priors = object.__new__(Posterior), (*self._definition.priors, (kind, tuple(names)))
        other._definition = replace(self._definition, priors=priors)
        other._arguments, other._layout, other._dims = self._arguments, self._layout, self._dims
        other._trace = _PRIORS[kind](self._trace, names)
        other._compilation = Compilation(other._trace, self._definition.optimize, self._placement)
        return other

    @serial_blas
    def with_model(self, model: Any) -> Posterior:
        """This posterior with its model's code given again, as after a change of Python.

        Raises `ModelError` if the model's density differs from this one's.
        """
        records.require_given(model)
        return self._with_model(model, self._whole._trial_positions)

    def _with_model(self, model: Any, positions: np.ndarray) -> Posterior:
        """`positions`, of `_whole`, are where the densities must agree."""
        fingerprint = fingerprints.take(self._layout, positions)
        with records.reopening(model):
            return restored((self._definition, self._arguments), model, fingerprint)

    @property
    def _trial_positions(self) -> np.ndarray:
        return np.array([nudged(self._centre, size) for size in (0.1, -0.3)])

    @serial_blas
    def _record(self, positions: np.ndarray) -> records.Record:
        if self._placement.spans_hosts:
            return records.record(self._definition, None, None)
        fingerprint = fingerprints.take(self._layout, positions)
        return records.record(self._definition, self._arguments, fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        record = self._record(self._trial_positions)
        require_packed(record["function"], record["options"], record["arguments"])
        return _load, (record,)

    def __repr__(self) -> str:
        sites = ", ".join(self._trace.unknowns)
        return f"<Posterior of {self._name} over {sites or 'nothing'}>"

    @property
    def _name(self) -> str:
        return getattr(self._definition.function, "__name__", "the model")

    @property
    def coordinates(self) -> list[str]:
        """A label for each entry of a position."""
        return self._layout.labels()

    def constrain(self, position: Any) -> dict[str, np.ndarray]:
        """The params at a position."""
        return self._layout.constrain(self._vector(position))

    def unconstrain(self, params: Mapping[str, Any]) -> np.ndarray:
        """The position of these params; NaN where a value is outside its support."""
        return self._layout.unconstrain(self._by_site(params), None)

    def log_density(self, params: Mapping[str, Any], *, jacobian: bool = False) -> float:
        """The log prior plus the log likelihood, constants included and discrete sites summed out.

        With `jacobian`, the density of the unconstrained coordinates instead.
        """
        position = self.unconstrain(params)
        return -np.inf if np.isnan(position).any() else float(self._first(position, jacobian)[0])

    def log_prior(self, params: Mapping[str, Any]) -> float:
        """The prior's share of `log_density`. An improper prior counts as zero."""
        return self._share(params, likelihood=False)

    def log_likelihood(self, params: Mapping[str, Any]) -> float:
        """The likelihood's share of `log_density`."""
        return self._share(params, likelihood=True)

    def gradient(self, position: Any, *, jacobian: bool = True) -> np.ndarray:
        """The gradient of the log density with respect to the position."""
        return np.array(self._first(self._vector(position), jacobian)[1])

    def hessian_vector_product(
        self, position: Any, vector: Any, *, jacobian: bool = True
    ) -> np.ndarray:
        """The Hessian times a vector, at the cost of a few gradients."""
        return self._second(position, self._vector(vector)[None], jacobian)[0]

    def hessian(self, position: Any, *, jacobian: bool = True) -> np.ndarray:
        """The Hessian of the log density with respect to the position."""
        size = self._layout.size
        require_memory(4 * size**2, "The dense Hessian", "Use `hessian_vector_product`.")
        return self._second(position, np.eye(size), jacobian)

    def explain(self) -> str:
        """What the compiler found in the model, and what it did with each term."""
        title = f"{self._name}: {self._density.size} unconstrained coordinates"
        return "\n".join([title, *explanation(self._compilation)])

    @property
    def _density(self) -> Density:
        if not self._layout.size:
            raise ModelError(
                f"{self._name} has no continuous latent site, so there is nothing to fit. Declare "
                "unknowns with `sample`, without `obs`; for discrete ones alone, use `bj.exact`."
            )
        return self._compilation.density

    def _landscape(self, jacobian: bool, density: Density | None = None) -> Landscape:
        """With a `density` in place of this posterior's own, if one is given."""
        layout, verdicts = self._layout, {"wall": Verdict.WALL, "kink": Verdict.KINK}

        def smoothed(positions: list[np.ndarray]) -> Any:
            if (found := self._compilation.smoothed([*map(layout.point, positions)])) is None:
                return None
            density, locate = found
            return density, lambda at, width: verdicts.get(locate(layout.point(at), width) or "")

        density = (density or self._density).configured(jacobian=jacobian)
        width = layout.prior_box[1]
        return Landscape(
            density, layout.kinds, self._centre, width, self._span, self._concave, smoothed=smoothed
        )

    @property
    def _centre(self) -> np.ndarray:
        """Where searches start."""
        latents, centre = self._layout.trace.latents, self._layout.prior_box[0]
        given = {s.name: s.initial for s in latents if s.initial and not s.initial.varies}
        start = {name: value_of(node) for name, node in given.items()}
        if self._definition.start is not None:
            named = self._by_site(self._definition.start)
            start = {site.name: named[site.name] for site in latents}
        position = self._layout.unconstrain(start, centre)
        return np.where(np.isfinite(position), position, centre)

    def _started(self, init: Any) -> tuple[Posterior, Any]:
        """The posterior and the `init` of its coordinates, given one that may name any site."""
        return self, init

    def _placed(self, init: Any, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position with the user's initial values set in it, and which coordinates they are."""
        layout, values = self._layout, self._by_site({} if init is None else init)
        position, fixed = layout.unconstrain(values, position), layout.coordinates_of(values)
        for index in np.flatnonzero(fixed & ~np.isfinite(position))[:1]:
            raise Error(
                f"The `init` of '{layout.name(int(index))}' is outside its support, or on its "
                "edge. Give a finite value strictly inside it, on the scale that the model "
                "declares."
            )
        return position, fixed

    @property
    def _whole(self) -> Posterior:
        """The posterior with nothing integrated out."""
        return self

    @cached_property
    def _effects(self) -> list[str]:
        """The random effects among the coordinates."""
        return [name for name in random_effects(self._trace) if name not in self._integrated]

    @property
    def _estimated(self) -> list[str]:
        """The `numpyro.param` sites."""
        return [site.name for site in self._trace.latents if site.initial is not None]

    def _require_priors(self) -> None:
        for name in self._estimated:
            raise ModelError(
                f"'{name}' is a numpyro.param site, which has no prior. Only empirical Bayes "
                "estimates it: `bj.find_map(bj.marginalize(posterior))`. For other methods give it "
                "a prior with `sample`, or fix it with `numpyro.handlers.substitute`."
            )

    def _require_proper(self) -> None:
        """Refuse a model whose evidence has an arbitrary constant."""
        self._require_priors()
        if self._definition.start is not None:  # The user has given the whole density.
            return
        self._require_roles("The evidence")
        require_normalised(self._trace)

    def _target(self, rng: np.random.Generator) -> Target:
        """From positions to the log density, or the log of an unbiased estimate, and to positions
        of `_whole`. Compiling starts at once."""
        evaluate = log_density_by_rows(self._density)
        return lambda positions: (evaluate(positions), positions)

    def _positions_of(self, draws: Mapping[str, np.ndarray]) -> np.ndarray:
        """From draws of the continuous latent sites, shaped (chain, draw, ...)."""
        nodes, values = self._layout.inverse()
        given = {node: draws[name] for name, node in values.items()}
        pieces = at_draws(nodes, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*piece.shape[:2], -1) for piece in pieces])

    def _mode_doubts(self, position: np.ndarray) -> list[str]:
        """What a mode should say of the integrated sites."""
        return []

    def _whole_position(self, position: np.ndarray) -> np.ndarray:
        """A position of `_whole`, with any integrated sites at their conditional mode."""
        return position

    def _whole_draws(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """The same for draws shaped (chain, draw, coordinate), with those sites drawn."""
        return positions

    def _params(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """Every latent and deterministic site, with discrete ones at their most probable."""
        sites = self._compilation.reported(None)
        point = self._whole._layout.point(self._whole_position(position))
        return dict(zip(sites, map(np.array, evaluate(list(sites.values()), point))))

    @property
    def _real_sites(self) -> dict[str, Node]:
        sites = self._compilation.reported(None)
        return {name: node for name, node in sites.items() if node.dtype == np.float64}

    def _variances(self, position: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Of the real sites, where the rows of `columns` factor the position's covariance."""
        sites = self._real_sites
        function = close(list(sites.values()), self._trace.variables)
        return dict(zip(sites, variances(function, split(position, self._layout.shapes), columns)))

    @cached_property
    def _observed(self) -> dict[str, np.ndarray]:
        return {
            term.name: value_of(term.value)
            for term in self._trace.terms
            if term.role is Role.LIKELIHOOD and not term.is_factor
            if term.value is not None and not term.value.varies
        }

    def _unmasked(self, site: str) -> np.ndarray | None:
        """The observations of a site, with NaN for those that a mask leaves out."""
        values = self._observed.get(site)
        mask = next((term.mask for term in self._trace.terms if term.name == site), None)
        if values is None or mask is None or mask.varies:
            return values
        return np.where(value_of(mask), values, np.nan)

    @cached_property
    def _span(self) -> float:
        """The range of the real-valued observations."""
        if self._placement.spans_hosts:  # Every process must choose the same starts.
            return np.nan
        arrays = [a for a in self._observed.values() if a.dtype.kind == "f" and a.size]
        ranges = [np.fmax.reduce(a, axis=None) - np.fmin.reduce(a, axis=None) for a in arrays]
        return max((float(size) for size in ranges if np.isfinite(size)), default=np.nan)

    @property
    def _doubts(self) -> list[str]:
        """What every fit should say of the model itself."""
        if any(term.role in (Role.LIKELIHOOD, Role.UNLABELLED) for term in self._trace.terms):
            return []
        return [
            f"No site is observed, so this is the prior. `{name}` is None: did you mean to pass it?"
            for name in self._arguments.absent(self._definition.function)[:1]
        ]

    @cached_property
    def _concave(self) -> bool:
        return is_log_concave(self._trace)

    def _by_site(self, params: Any) -> Any:
        """Params by site name, if they come in the shape of the pytree of `from_log_density`."""
        if self._definition.start is None:
            return params
        try:
            structure: Any = jax.tree.structure(self._definition.start)
            leaves = structure.flatten_up_to(params)
        except (TypeError, ValueError):
            return params
        if any(isinstance(leaf, Mapping) for leaf in leaves):
            return params
        return {latent.name: leaf for latent, leaf in zip(self._trace.latents, leaves)}

    def _vector(self, position: Any) -> np.ndarray:
        if isinstance(position, Mapping) or np.shape(position) != (self._layout.size,):
            raise Error(
                f"Expected a flat vector of {self._layout.size} numbers. `unconstrain(params)` "
                "gives the position of named values."
            )
        return np.array(position, float)

    def _first(self, position: np.ndarray, jacobian: bool) -> Any:
        density = self._density.configured(jacobian=jacobian)
        return call(Density.value_and_gradient, density, position, large=density.traits.large)

    def _second(self, position: Any, rows: np.ndarray, jacobian: bool) -> np.ndarray:
        arguments = (self._density.configured(jacobian=jacobian), self._vector(position), rows)
        return np.array(call(hessian_products, *arguments, large=self._density.traits.large)[2])

    def _require_roles(self, purpose: str) -> None:
        for term in self._trace.terms:
            if term.role is Role.UNLABELLED:
                raise ModelError(
                    f"{purpose} depends on whether the factor '{term.name}' is part of the prior "
                    "or of the likelihood. Say which, as in "
                    f"bj.model(fn, factors={{'{term.name}': 'prior'}})."
                )

    def _share(self, params: Mapping[str, Any], likelihood: bool) -> float:
        self._require_roles("Splitting the density")
        position, summed = self.unconstrain(params), self._compilation.summed
        if np.isnan(position).any():
            return -np.inf
        if likelihood and self._placement.spans_hosts:
            return self.log_density(params) - self.log_prior(params)
        parts = [t.elements for t in summed.terms if (t.role is Role.LIKELIHOOD) == likelihood]
        point = self._layout.point(position)
        own, joint, prior = (
            float(sum(map(np.sum, evaluate(nodes, point))))
            for nodes in (parts, summed.parts if likelihood else [], summed.prior_parts)
        )
        return own + (joint - prior if likelihood else prior)

    def _variables_at(self, positions: np.ndarray) -> dict[Any, np.ndarray]:
        return dict(zip(self._trace.variables, split(positions, self._whole._layout.shapes)))

    def _require_room(self, draws: int) -> None:
        """Refuse, before any work, a fit whose draws could not be stored."""
        sites = self._trace.reported
        largest = max(sites, key=lambda name: sites[name].size)
        require_memory(
            draws * (2 * self._whole._layout.size + sum(node.size for node in sites.values())),
            f"Storing {draws:,} draws, mostly of '{largest}',",
            "Ask for fewer draws, or if that site is deterministic, compute it afterwards.",
        )

    def _report(self, positions: np.ndarray, seed: np.random.SeedSequence) -> dict[str, np.ndarray]:
        """The latent and deterministic sites at positions shaped (chain, draw, coordinate)."""
        given, bits = self._variables_at(positions), variable((2,), np.uint32)
        if self._trace.discretes:
            given[bits] = random_bits(seed, positions.shape[:2])
        draws = at_draws(self._compilation.reported(bits), given, "Ask for fewer draws.")
        # Copies, so that changing a fit's draws cannot change what it computes later.
        return {
            name: a.copy() if np.may_share_memory(a, positions) else a for name, a in draws.items()
        }


@serial_blas
def restored(stored: records.Contents, model: Any, fingerprint: Any) -> Posterior:
    """Bind a stored model, or `model` in its place, and check it against the fingerprint."""
    posterior = Posterior(*records.complete(stored, model))
    if fingerprint is not None:
        fingerprints.require_match(fingerprint, posterior._layout)
    return posterior


def _load(stored: records.Record | bytes) -> Posterior | records.Detached:
    """Pickles name this function."""
    record = records.migrated(stored)

    def attach(model: Any = None) -> Posterior:
        with records.reopening(model):
            return restored(records.contents(record), model, record["fingerprint"])

    try:
        return attach()
    except Error as error:
        return records.Detached(str(error), (_load, (record,)), attach)
