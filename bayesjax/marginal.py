"""A posterior with some latent sites integrated out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesjax.approximate import integration
from bayesjax.approximate.evaluator import Evaluator
from bayesjax.approximate.hyperparameters import Drawer
from bayesjax.approximate.integration import Joint, Status, Structure
from bayesjax.approximate.proposal import Target
from bayesjax.compiler.integrand import Integrand
from bayesjax.compiler.lowering import cost
from bayesjax.compiler.sparsity import atoms, colour
from bayesjax.density import Density, Settings, Traits, split
from bayesjax.devices import Placement
from bayesjax.errors import ConvergenceError, Error, ModelError
from bayesjax.execution import Compiled, in_batches
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Role
from bayesjax.graph.algebra import degree
from bayesjax.graph.closure import close
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node
from bayesjax.linalg.ordering import Ordering
from bayesjax.optimize.search import Landscape
from bayesjax.posterior import Posterior
from bayesjax.storage.records import Detached
from bayesjax.variances import effect_variances

_DENSE_LIMIT = 3000  # effects that all touch; a gradient then takes seconds


class Marginal(Posterior):
    """A posterior over the sites that remain. Call `bj.marginalize` to get one.

    Its `params`, positions and densities are those of the remaining sites alone. Modes and fits
    of it hold every site.
    """

    def __new__(cls, whole: Any, sites: Sequence[str], guesses: Any = None) -> Any:
        """A pickle passes a `Detached` where the model's code cannot be used."""
        if isinstance(whole, Detached):
            return whole.then(cls, sites, guesses)
        return super().__new__(cls)

    def __init__(self, whole: Posterior, sites: Sequence[str], guesses: Any = None) -> None:
        whole._require_all_rows("Integrating sites out")
        self._base, self._guesses = whole, guesses
        self._integrated = tuple(s.name for s in whole._trace.latents if s.name in sites)
        self._definition, self._arguments = whole._definition, whole._arguments
        self._trace, self._compilation, self._dims = whole._trace, whole._compilation, whole._dims
        kept = [site for site in self._trace.latents if site.name not in sites]
        self._layout = Layout(replace(self._trace, latents=kept))
        self._sources = {site.position for site in self._trace.latents if site.name in sites}
        if not kept:
            raise Error(f"Integrating out {self._names} would leave nothing to fit. Keep a site.")
        for site in kept:
            if downstream([site.value], self._sources):
                raise ModelError(
                    f"The support of '{site.name}' depends on {self._names}, which therefore "
                    "cannot be integrated out without it. Name both in `sites`, or use `bj.nuts`."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Marginal, (self._whole, self._integrated, self._guesses)

    def _with_model(self, model: Any, positions: np.ndarray) -> Posterior:
        return Marginal(self._whole._with_model(model, positions), self._integrated, self._guesses)

    def __repr__(self) -> str:
        sites = ", ".join(site.name for site in self._layout.trace.latents)
        return f"<Posterior of {self._name} over {sites}, with {self._names} integrated out>"

    @property
    def _whole(self) -> Posterior:
        return self._base

    @property
    def _names(self) -> str:
        return ", ".join(f"'{name}'" for name in self._integrated)

    def explain(self) -> str:
        structure = self._joint.structure
        how = "exactly, being Gaussian" if structure.quadratic else "by Laplace's method"
        return (
            f"{self._whole.explain()}\nIntegrated out {how}: {self._names}.\n"
            f"Of their {self._joint.plan.size:,} coordinates, {self._compiled[1]}."
        )

    @cached_property
    def _integrand(self) -> Integrand:
        traits = self._compilation.density.traits if self._compilation.is_opaque else None
        if traits and (traits.first, traits.second) != ("reverse", "forward"):
            raise ModelError(
                f"Integrating out {self._names} needs derivatives in both forward and reverse "
                "mode, and the model has a `while_loop`, `custom_vjp` or callback that lacks one. "
                "Use `bj.nuts`."
            )
        for term in self._trace.terms:
            kinked = "Laplace" in (term.distribution or "")
            if kinked and downstream([term.elements], self._sources):
                raise ModelError(
                    f"Site '{term.name}' has a kink in {self._names}, so their Hessian says "
                    "nothing of their spread, and they cannot be integrated out. Use `bj.nuts`."
                )
        return Integrand(self._compilation, self._integrated)

    @cached_property
    def _compiled(self) -> tuple[Joint, Ordering, int]:
        """The joint density, the ordering of its Hessian, and the work of one Newton step."""
        parts = self._integrand
        arrays = atoms(parts.value, parts.inner)
        colouring, size = colour(arrays, parts.inner), sum(node.size for node in parts.inner)
        if (dense := len(colouring.dense)) > _DENSE_LIMIT:
            raise ModelError(
                f"{dense:,} elements of {self._names} all depend on each other, and the limit for "
                f"a dense Hessian is {_DENSE_LIMIT:,}. Write a time series centred, each value "
                "around the one before; or use `bj.nuts`."
            )
        entries = colouring.entries()
        real = entries.min(axis=0) >= 0
        ordering = Ordering(size, entries[:, real & (entries[0] != entries[1])], colouring.dense)
        targets = np.full(len(real), ordering.plan.slots, np.int32)
        targets[real] = ordering.locate(*entries[:, real])
        shapes = [(len(pairs), a.size) for pairs, a in zip(colouring.pairs(), arrays) if pairs]
        work, footprint = cost([parts.value])
        structure = Structure(
            self._layout.shapes, tuple(node.shape for node in parts.inner), colouring.pairs(),
            dense, Traits((), footprint=footprint).batch(_DENSE_LIMIT),
            quadratic=degree([parts.value], parts.inner).power <= 2,
        )  # fmt: skip
        outputs = [parts.value, parts.log_det, parts.position, *arrays]
        # Not zero, which is a saddle wherever effects are exchangeable or multiply each other.
        start = np.sin(1.0 + np.arange(size)) * (0.0 if structure.quadratic else 0.01)
        if self._guesses is not None:
            start = parts.standardised(self._whole._layout.point(self._guesses))
        placement = Placement(self._placement.devices[:1])
        seeds, slots, plan, start = placement.put(
            (colouring.seeds, split(targets, tuple(shapes)), ordering.plan, start)
        )
        joint = Joint(
            close(outputs, [*parts.outer, *parts.inner], placement),
            seeds,
            slots,
            plan,
            start,
            structure,
        )
        return joint, ordering, work * (2 + dense) + len(targets) + ordering.plan.work

    @property
    def _joint(self) -> Joint:
        return self._compiled[0]

    @cached_property
    def _density(self) -> Density:  # type: ignore[override]
        work = self._compiled[2] * (3 if self._joint.structure.quadratic else 8)
        bounded = tuple(bool(site.kinds.any()) for site in self._layout.trace.latents)
        traits = Traits(self._layout.shapes, "reverse", "differences", work, 2**22, bounded=bounded)
        return Density(self._joint, np.array(Settings(), float), traits)

    @cached_property
    def _evaluator(self) -> Evaluator:
        """Compiling starts at once."""
        parts = self._integrand
        # The Hessian does not depend on a site in which the density is quadratic too.
        locations = [
            site.name
            for site in self._layout.trace.latents
            if self._joint.structure.quadratic and not site.kinds.any()
            if degree([parts.value], [*parts.inner, site.position]).power <= 2
        ]
        return Evaluator(self._joint, self._layout.coordinates_of(locations))

    def _landscape(self, jacobian: bool, density: Density | None = None) -> Landscape:
        density = (density or self._density).configured(jacobian=jacobian)
        width = self._layout.prior_box[1]
        return Landscape(
            density, self._layout.kinds, self._centre, width, self._span, marginal=self._evaluator
        )

    def _started(self, init: Any) -> tuple[Marginal, Any]:
        init = self._whole._by_site(init)
        if not isinstance(init, Mapping) or not set(init) & set(self._integrated):
            return self, init
        guesses = self._whole._placed(init, self._whole._centre)[0]
        rest = {
            site.name: init[site.name] for site in self._layout.trace.latents if site.name in init
        }
        return Marginal(self._whole, self._integrated, guesses), rest

    def _inner_name(self, coordinate: Any) -> str:
        inner = [site for site in self._trace.latents if site.name in self._integrated]
        return f"'{Layout(replace(self._trace, latents=inner)).name(int(coordinate))}'"

    def _mode_doubts(self, position: np.ndarray) -> list[str]:
        """Raises if the inner search cannot be repeated, and tries it from the opposite side."""
        if self._joint.structure.quadratic:
            return []
        position, inner = self._near(position)
        if error := self._inner_failure(position):
            raise error
        other = self._evaluator.search(position, -inner)
        apart = np.abs(other.inner - inner) * np.sqrt(np.abs(other.factor.diagonal))
        if other.status != Status.CONVERGED or apart.max() < 0.1:
            return []
        return [
            f"Given the other sites, {self._names} have several modes, notably in "
            f"{self._inner_name(apart.argmax())}, and only one is counted. If they differ by "
            "labels or signs, order or constrain them; otherwise use `bj.nuts` on the whole "
            "posterior."
        ]

    def _skewness(self, near: np.ndarray | None = None) -> Callable[[np.ndarray], Any]:
        """`integration.most_skewed`, which starts compiling at once."""
        joint = self._joint if near is None else replace(self._joint, start=self._near(near)[1])
        example = np.zeros(self._layout.size)
        program = Compiled(integration.most_skewed, joint, example, large=joint.has_dense_algebra)
        return lambda position: program(joint, position)

    def _inner_failure(self, position: np.ndarray) -> Error | None:
        """Why the inner search fails at this position, unless it is for a density of zero."""
        found = self._evaluator.search(position)
        if found.status in (Status.CONVERGED, Status.BAD_VALUE):
            return None
        where = self._names if found.blame < 0 else self._inner_name(found.blame)
        cause = (
            f"the Hessian in {where} is singular or indefinite. Remove any redundant effect or "
            "collinear column"
            if found.status == Status.INDEFINITE
            else f"{where} was still moving, as it does on a kink, among several modes, or when "
            "the data bound it on one side only. Give it a proper prior and a smooth likelihood"
        )
        return ConvergenceError(
            f"The inner search that integrates out {self._names} found no mode: {cause}, or use "
            "`bj.nuts` on the whole posterior.",
            self._layout.constrain(position),
        )

    def _first(self, position: np.ndarray, jacobian: bool) -> Any:
        (value,), (gradient,) = self._evaluator.slopes(jacobian)(position[None])
        if np.isnan(value) and (error := self._inner_failure(position)):
            raise error
        return np.fmax(value, -np.inf), gradient

    def _share(self, params: Mapping[str, Any], likelihood: bool) -> float:
        """The likelihood is that of the remaining sites, with the others integrated out."""
        self._require_roles("Splitting the density")
        position = self.unconstrain(params)
        if np.isnan(position).any():
            return -np.inf
        priors = [
            t.elements for t in self._compilation.summed.terms if t.role is not Role.LIKELIHOOD
        ]
        own = [node for node in priors if not downstream([node], self._sources)]
        prior = float(sum(map(np.sum, evaluate(own, self._layout.point(position)))))
        return self.log_density(params) - prior if likelihood else prior

    def _near(self, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position, moved off any boundary until the inner search works, and the inner mode."""
        for limit in (np.inf, 30, 15, 7):
            near = np.where(np.abs(position) > 600, np.clip(position, -limit, limit), position)
            near = np.where(self._layout.kinds, near, position)
            found = self._evaluator.search(near)
            if found.status == Status.CONVERGED:
                break
        return near, found.inner

    def _point(self, outer: np.ndarray, inner: np.ndarray) -> dict[Node, Any]:
        pieces = split(inner, self._joint.structure.inner)
        return {**self._layout.point(outer), **dict(zip(self._integrand.inner, pieces))}

    def _whole_position(self, position: np.ndarray) -> np.ndarray:
        inner = self._near(position)[1]
        inner = inner if np.isfinite(inner).all() else np.asarray(self._joint.start)
        return evaluate([self._integrand.position], self._point(position, inner))[0]

    def _variances(self, position: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        sites, (near, start) = self._real_sites, self._near(position)
        nodes = self._integrand.changed(list(sites.values()))
        variables = self._integrand.outer, self._integrand.inner
        joint = replace(self._joint, start=start)
        return dict(
            zip(sites, effect_variances(joint, self._compiled[1], nodes, variables, near, columns))
        )

    def _drawer(self, each: int, near: np.ndarray | None = None) -> Drawer:
        """Conditional draws, from inner searches that start at the mode for `near`. Compiling
        starts at once."""
        joint, size = self._joint, self._joint.plan.size
        joint = joint if near is None else replace(joint, start=self._near(near)[1])
        batch = int(np.clip(min(2**19 // (each * size), 2e7 // self._density.traits.work), 1, 250))
        example = np.zeros((batch, self._layout.size)), np.zeros((batch, each, size))
        Compiled(integration.draw, example, joint, large=joint.has_dense_algebra)

        def call(*rows: np.ndarray) -> integration.Drawn:
            return in_batches(integration.draw, rows, batch, joint, large=joint.has_dense_algebra)

        return Drawer(call, each, size)

    def _target(self, rng: np.random.Generator) -> Target:
        """One draw of the effects at each position makes the estimate unbiased."""
        drawer = self._drawer(1)

        def target(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            drawn = drawer.call(positions, drawer.noise(rng, len(positions)))
            return drawn.marginal + drawn.log_ratios[:, 0], drawn.positions[:, 0]

        return target

    def _with_priors(self, kind: str, names: Sequence[str]) -> Posterior:
        return Marginal(self._whole._with_priors(kind, names), self._integrated, self._guesses)

    def _whole_draws(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        flat = positions.reshape(-1, positions.shape[-1])
        drawer = self._drawer(1)
        drawn = drawer.call(flat, drawer.noise(rng, len(flat)))
        return drawn.positions.reshape(*positions.shape[:2], -1)
