"""A target whose random effects are standardised, as `compiler.reparameterisation` describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesjax.compiler.passes import attempt
from bayesjax.compiler.pseudo_data import Standardisation
from bayesjax.compiler.reparameterisation import PseudoData, Reparameterisation
from bayesjax.core.density import Density, has_edges, split
from bayesjax.core.hints import Hints
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import owned, substitute
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.target import Init, Target


class ReparameterisedTarget(Target):
    """Other pseudo-data give another target with the same compiled code. So does switching the
    map off, which leaves the parent's coordinates."""

    def __init__(self, parent: Target, standardisation: Standardisation, density: Density) -> None:
        self.parent, self.model, self.layout = parent, parent.model, parent.layout
        self.standardisation, (self._map, self.data) = standardisation, standardisation
        self._density = density.supplied(*self.data)
        self.sites = [effect.name for effect in self._map.all_effects] if self.data.active else []
        self.rescaled = self.layout.coordinates_of(self.sites)

    def with_data(self, data: PseudoData) -> ReparameterisedTarget:
        return ReparameterisedTarget(self.parent, Standardisation(self._map, data), self._density)

    def switched_off(self) -> ReparameterisedTarget:
        return self.with_data(self._map.no_data._replace(active=np.float64(0)))

    @property
    def is_coupled(self) -> bool:
        return bool(self._map.coupled)

    @property
    def density(self) -> Density:
        return self._density

    @cached_property
    def hints(self) -> Hints:
        own = self.parent.hints
        centre, width = np.where(self.rescaled, [[0.0], [1.0]], [own.centre, own.width])
        spreads = [effect.scale for effect in self._map.all_effects if self.sites]
        names = [s.name for s in self.layout.trace.latents if downstream(spreads, {s.position})]
        scales = self.layout.coordinates_of(names) & has_edges(own.kinds) & ~self.rescaled
        return replace(
            own, centre=centre, width=width, smoothed=lambda positions: None, scales=scales
        )

    @np.errstate(all="ignore")
    def declared(self, position: np.ndarray) -> np.ndarray:
        return self.standardisation.original(position) if self.sites else position

    @np.errstate(all="ignore")
    def undeclared(self, position: np.ndarray) -> np.ndarray:
        try:
            return self.standardisation.standardised(position) if self.sites else position
        except np.linalg.LinAlgError:  # A scale has broken down there.
            return position

    def lift_mode(self, position: np.ndarray) -> np.ndarray:
        return self.declared(position)

    def lift(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self.sites:
            return positions
        nodes = [self._map.replaced.get(node, node) for node in self._map.old]
        nodes = substitute(nodes, dict(zip(self._map.data, map(owned, self.data))))
        given = dict(zip(self._map.variables, split(positions, self._map.shapes)))
        named = {site.name: node for site, node in zip(self.model.trace.latents, nodes)}
        pieces = at_draws(named, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*positions.shape[:2], -1) for piece in pieces])

    def placed(self, init: Init, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.sites or not init:
            return self.parent.placed(init, position)
        original, fixed = self.parent.placed(init, self.standardisation.original(position))
        # An effect keeps its value only if its parents keep theirs.
        return self.standardisation.standardised(original), fixed | (fixed & self.rescaled).any()


def reparameterised(target: Target, coupled: bool) -> ReparameterisedTarget | None:
    """With every effect non-centred, as a first guess. None if there is no effect to move."""
    model = target.model
    if not model.definition.optimize or target.integrated:
        return None

    def build() -> ReparameterisedTarget | None:
        if not (structure := model.compilation.structure).effects:
            return None
        change = Reparameterisation(model.trace, structure, coupled)
        density = model.compilation.reparameterised(change)
        return ReparameterisedTarget(target, Standardisation(change, change.no_data), density)

    return attempt("rescaling", build, model.compilation.notes)


def coordinates_state(target: Target) -> list[np.ndarray]:
    """What `with_coordinates` needs, as plain values."""
    return list(map(np.asarray, target.density.supplies))


def with_coordinates(target: Target, state: Sequence[Any]) -> Target | None:
    """The target in stored coordinates, or None if they are of other effects."""
    if not state:
        return target
    data = PseudoData(*state)
    found = reparameterised(target, coupled=data.coupling.size > 0)
    suits = found and [*map(np.shape, found.data)] == [*map(np.shape, data)]
    return found.with_data(data) if found and suits else None
