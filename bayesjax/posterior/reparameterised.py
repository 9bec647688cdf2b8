"""A target whose random effects are standardised, as `compiler.reparameterisation` describes."""

from __future__ import annotations

from collections.abc import Callable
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
from bayesjax.mcmc.blocks import Conditional
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.target import MappedTarget, Target


class ReparameterisedTarget(MappedTarget):
    """Other pseudo-data give another target with the same compiled code. So does switching the
    map off, which leaves the parent's coordinates."""

    def __init__(self, parent: Target, standardisation: Standardisation, density: Density) -> None:
        self.standardisation, (self._map, self.data) = standardisation, standardisation
        self._density = density.supplied(*self.data)
        super().__init__(parent, [e.name for e in self._map.all_effects if self.data.active])

    def with_data(self, data: PseudoData) -> ReparameterisedTarget:
        return ReparameterisedTarget(self.parent, Standardisation(self._map, data), self._density)

    def switched_off(self) -> ReparameterisedTarget:
        return self.with_data(self._map.no_data._replace(active=np.float64(0)))

    def alternative(self) -> ReparameterisedTarget | None:
        if self.sites:
            return self.switched_off()
        # Coupled effects take a whole Hessian to fit.
        return None if self.is_coupled else self.with_data(self._map.no_data)

    def conditional(self) -> Conditional | None:
        return self.model.compilation.plate((self._map, self.data) if self.sites else None)

    def refitted(self, slopes: Callable[..., Any], draws: np.ndarray) -> ReparameterisedTarget:
        """Among draws, the variance of the gradient is the mean curvature."""
        target = self
        for _ in range(2 if self.sites else 0):
            positions = np.array([*map(target.undeclared, draws)])
            gradients = slopes(target.density, positions)[1]
            better = target.standardisation.refined(
                positions.mean(axis=0), gradients.mean(axis=0), gradients.var(axis=0)
            )[0]
            target = target.with_data(better.data)
        return target

    def without_data(self, chosen: np.ndarray) -> ReparameterisedTarget:
        pull, information, coupling, shear, active = self.data
        flags = dict(zip(self._map.old, split(~chosen, self._map.shapes)))
        own = np.hstack([[], *(flags[effect.position].ravel() for effect in self._map.coupled)])
        coupled = coupling * own * own[:, None], shear * own
        return self.with_data(PseudoData(pull * ~chosen, information * ~chosen, *coupled, active))

    @property
    def is_coupled(self) -> bool:
        return bool(self._map.coupled)

    @property
    def density(self) -> Density:
        return self._density

    @cached_property
    def hints(self) -> Hints:
        own = super().hints
        spreads = [effect.scale for effect in self._map.all_effects if self.sites]
        names = [s.name for s in self.layout.trace.latents if downstream(spreads, {s.position})]
        scales = self.layout.coordinates_of(names) & has_edges(own.kinds) & ~self.rescaled
        return replace(own, scales=scales)

    @property
    def coordinates(self) -> list[np.ndarray]:
        return list(map(np.asarray, self.data))

    @np.errstate(all="ignore")
    def declared(self, position: np.ndarray) -> np.ndarray:
        return self.standardisation.original(position) if self.sites else position

    @np.errstate(all="ignore")
    def undeclared(self, position: np.ndarray) -> np.ndarray:
        try:
            return self.standardisation.standardised(position) if self.sites else position
        except np.linalg.LinAlgError:  # A scale has broken down there.
            return position

    def lift(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not self.sites:
            return positions
        nodes = [self._map.replaced.get(node, node) for node in self._map.old]
        nodes = substitute(nodes, dict(zip(self._map.data, map(owned, self.data))))
        given = dict(zip(self._map.variables, split(positions, self._map.shapes)))
        named = {site.name: node for site, node in zip(self.model.trace.latents, nodes)}
        pieces = at_draws(named, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*positions.shape[:2], -1) for piece in pieces])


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
