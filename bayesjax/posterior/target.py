"""What every method works on: a log density of a flat vector, and the way back to the sites.

A model gives a `ModelTarget`. Integrating sites out, changing coordinates and dropping priors each
map one target to another, and a method never asks which it holds.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.approximate.importance import Estimator
from bayesjax.core.density import Density, split
from bayesjax.core.findings import Finding
from bayesjax.core.hints import Hints
from bayesjax.core.tracing import traceable
from bayesjax.frontend.angles import oriented
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Role
from bayesjax.graph.closure import close
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.mcmc.blocks import Conditional
from bayesjax.optimize.outcome import log_density_by_rows
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.variances import variances
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import call

type Init = Mapping[str, Any] | None


class Target(ABC):
    """It never changes. `layout` names its coordinates, and `model.layout` those of all the
    model's sites; `integrated` lists the sites that are not among its own, and `sites` those that
    it holds in standardised coordinates."""

    model: BoundModel
    layout: Layout
    integrated: tuple[str, ...] = ()
    sites: Sequence[str] = ()
    description = "in the model's own coordinates"

    @property
    @abstractmethod
    def density(self) -> Density:
        """With the Jacobian."""

    @property
    @abstractmethod
    def hints(self) -> Hints: ...

    @abstractmethod
    def lift(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draws shaped (chain, draw, coordinate), as positions of the model. Integrated sites are
        drawn given each."""

    @abstractmethod
    def lift_mode(self, position: np.ndarray) -> np.ndarray:
        """One position as that of the model, with integrated sites at their conditional mode."""

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self.layout.size

    def log_density(self, position: Any) -> Array:
        """The log density of one position, Jacobian included, as a JAX function. Its arithmetic is
        in float64 whatever JAX's mode, and its result has the precision of the position."""
        position = jnp.asarray(position, jnp.result_type(jnp.asarray(position), float))
        if position.shape != (self.size,):
            raise Error(
                f"A position is a flat vector of {self.size} numbers, not an array of shape "
                f"{position.shape}. For several, use `jax.vmap`."
            )
        return self._traceable(position)

    @cached_property
    def _traceable(self) -> Callable[[Array], Array]:
        with jax.core.eval_context():  # The first use may be inside the caller's `jit`.
            return jax.jit(traceable(self.density))

    @property
    def placement(self) -> Placement:
        return self.model.placement

    @property
    def effects(self) -> list[str]:
        """The random effects among the coordinates."""
        return [name for name in self.model.effects if name not in self.integrated]

    @property
    def centre(self) -> np.ndarray:
        """The centre of the prior, or the initial values that the model gives."""
        latents, centre = self.layout.trace.latents, self.layout.prior_box[0]
        given = {s.name: s.initial for s in latents if s.initial and not s.initial.varies}
        start = {name: value_of(node) for name, node in given.items()}
        if self.model.definition.start is not None:
            named = self.model.by_site(self.model.definition.start)
            start = {site.name: named[site.name] for site in latents}
        position = self.layout.unconstrain(start, centre)
        return np.where(np.isfinite(position), position, centre)

    def _search_centre(self) -> np.ndarray:
        """With angles facing their data, unless processes that share rows would disagree."""
        if not self.layout.circular.any() or self.placement.spans_hosts:
            return self.centre
        return oriented(self.layout, self.centre)

    @property
    def coordinates(self) -> Any:
        """What `posterior.coordinates` makes this target from, as plain values."""
        return []

    def alternative(self) -> Target | None:
        """Other coordinates that may suit a sampler better, once they are `refitted`."""
        return None

    def conditional(self) -> Conditional | None:
        """The density of a few elements of a plate given the rest, if that is cheap."""
        return None

    def refitted(self, slopes: Callable[..., Any], draws: np.ndarray) -> Target:
        """With its coordinates fitted to draws of the declared ones. `slopes(density, positions)`
        gives values and gradients by row. May raise `LinAlgError`."""
        return self

    def without_data(self, chosen: np.ndarray) -> Target:
        """In coordinates that suit it if the data say nothing of the chosen ones."""
        return self

    def declared(self, position: np.ndarray) -> np.ndarray:
        """The position in the coordinates that `layout` maps to the sites, for a message."""
        return position

    def undeclared(self, position: np.ndarray) -> np.ndarray:
        """The inverse of `declared`."""
        return position

    def started(self, init: Init) -> tuple[Target, Init]:
        """The target and the `init` of its coordinates, given one that may name any site."""
        return self, init

    def placed(self, init: Init, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position with the user's initial values set in it, and which coordinates they fix."""
        layout, values = self.layout, self.model.by_site({} if init is None else init)
        position, fixed = layout.unconstrain(values, position), layout.coordinates_of(values)
        for index in np.flatnonzero(fixed & ~np.isfinite(position))[:1]:
            raise Error(
                f"The `init` of '{layout.name(int(index))}' is outside its support, or on its "
                "edge. Give a finite value strictly inside it, on the scale that the model "
                "declares."
            )
        return position, fixed

    def value_and_gradient(self, position: np.ndarray, jacobian: bool) -> Any:
        density = self.density.configured(jacobian=jacobian)
        return call(Density.value_and_gradient, density, position, large=density.traits.large)

    def require_precision(self, positions: np.ndarray) -> None:
        """Stop if float32 distorts the density among these typical positions."""
        if self.placement.single:
            chosen = positions.reshape(-1, self.size)
            chosen = chosen[np.linspace(0, len(chosen) - 1, 8).astype(int)]
            self.model.require_precision(np.array([*map(self.lift_mode, chosen)]))

    def check_mode(self, position: np.ndarray) -> list[Finding]:
        """What is wrong with the integration of sites, if any, at a mode."""
        return []

    def check_draws(self, positions: np.ndarray, rng: np.random.Generator) -> list[Finding]:
        """The same among draws, by row."""
        return []

    def inner_failure(self, position: np.ndarray) -> Error | None:
        """Why the search over the integrated sites fails at this position, if it does."""
        return None


class MappedTarget(Target):
    """Its parent, with the `sites` in standardised coordinates, which `rescaled` marks."""

    def __init__(self, parent: Target, sites: Sequence[str]) -> None:
        self.parent, self.model, self.layout = parent, parent.model, parent.layout
        self.sites, self.rescaled = list(sites), parent.layout.coordinates_of(sites)
        self.description = f"in coordinates that rescale {', '.join(sites)} with their priors"

    @cached_property
    def hints(self) -> Hints:
        own = self.parent.hints
        centre, width = np.where(self.rescaled, [[0.0], [1.0]], [own.centre, own.width])
        return replace(own, centre=centre, width=width, smoothed=lambda positions: None)

    def lift_mode(self, position: np.ndarray) -> np.ndarray:
        return self.declared(position)

    def placed(self, init: Init, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.sites or not init:
            return self.parent.placed(init, position)
        original, fixed = self.parent.placed(init, self.declared(position))
        # An effect keeps its value only if its parents keep theirs.
        return self.undeclared(original), fixed | (fixed & self.rescaled).any()


class SiteTarget(Target):
    """A target whose coordinates are those of sites, so that it can stand behind a `Posterior`."""

    @abstractmethod
    def rebuilt(self, model: BoundModel) -> SiteTarget:
        """The same target of a like model."""

    @abstractmethod
    def estimator(self, rng: np.random.Generator) -> Estimator:
        """From positions to the log density, or the log of an unbiased estimate, and to positions
        of the model. Compiling starts at once."""

    @abstractmethod
    def variances(self, position: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        """Of the real sites, where the rows of `columns` factor the position's covariance."""

    @abstractmethod
    def log_prior(self, position: np.ndarray) -> float: ...

    def log_likelihood(self, position: np.ndarray) -> float:
        return float(self.value_and_gradient(position, False)[0]) - self.log_prior(position)

    def started(self, init: Init) -> tuple[SiteTarget, Init]:
        return self, init

    def with_priors(self, kind: str, names: Sequence[str]) -> SiteTarget:
        return self.rebuilt(self.model.with_priors(kind, names))

    @property
    def state(self) -> dict[str, Any]:
        """What makes this target of its model, as plain values."""
        return {"integrated": self.integrated, "guesses": None}

    def explain(self) -> str:
        title = f"{self.model.name}: {self.model.density.size} unconstrained coordinates"
        return "\n".join([title, *self.model.compilation.explanation()])


class ModelTarget(SiteTarget):
    """The posterior of all the continuous latent sites, in their unconstrained coordinates."""

    def __init__(self, model: BoundModel) -> None:
        self.model, self.layout = model, model.layout

    @property
    def density(self) -> Density:
        return self.model.density

    @cached_property
    def hints(self) -> Hints:
        layout, compilation = self.layout, self.model.compilation

        def smoothed(positions: list[np.ndarray]) -> Any:
            if (found := compilation.smoothed([*map(layout.point, positions)])) is None:
                return None
            density, locate = found
            return density, lambda position, width: locate(layout.point(position), width)

        concave, width = compilation.is_log_concave(), layout.prior_box[1]
        return Hints(layout.kinds, self._search_centre(), width, self.model.span, concave, smoothed)

    def lift(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return positions

    def lift_mode(self, position: np.ndarray) -> np.ndarray:
        return position

    def conditional(self) -> Conditional | None:
        return self.model.compilation.plate()

    def rebuilt(self, model: BoundModel) -> ModelTarget:
        return ModelTarget(model)

    def estimator(self, rng: np.random.Generator) -> Estimator:
        log_density = log_density_by_rows(self.density)
        return lambda positions: (log_density(positions), positions)

    def variances(self, position: np.ndarray, columns: np.ndarray) -> dict[str, np.ndarray]:
        sites = self.model.real_sites
        function = close(list(sites.values()), self.model.trace.variables)
        return dict(zip(sites, variances(function, split(position, self.layout.shapes), columns)))

    def _sum(self, nodes: Sequence[Any], position: np.ndarray) -> float:
        return float(sum(map(np.sum, evaluate(nodes, self.layout.point(position)))))

    def log_prior(self, position: np.ndarray) -> float:
        summed = self.model.compilation.summed
        terms = [term.elements for term in summed.terms if term.role is not Role.LIKELIHOOD]
        return self._sum([*terms, *summed.prior_parts], position)

    def log_likelihood(self, position: np.ndarray) -> float:
        if self.placement.spans_hosts:
            return super().log_likelihood(position)
        summed = self.model.compilation.summed
        terms = [term.elements for term in summed.terms if term.role is Role.LIKELIHOOD]
        joint = self._sum([*terms, *summed.parts], position)
        return joint - self._sum(summed.prior_parts, position)
