"""A target whose latent field is whitened, as `approximate.transport` describes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.approximate.exact_transport import Bounds, ExactTransport
from bayesjax.approximate.transport import Transport
from bayesjax.compiler.lowering import cost
from bayesjax.core.density import Density, Settings, Traits, split
from bayesjax.graph.closure import close
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.target import MappedTarget, Target
from bayesjax.runtime.execution import Compiled, in_batches

_LIFTED = 50  # positions in one call


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Function:
    """The function of a `Density`. `joint` gives the outputs of an `Integrand`, whose inner
    variables have these `shapes`. `inner` marks the pieces that hold the noise."""

    joint: Any
    inner: tuple[bool, ...] = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    def variables(self, pieces: Sequence[Array], transport: Any) -> tuple[list[Any], Array]:
        """Those of the `Integrand`, and the log Jacobian."""
        outer, noise = ([p for p, own in zip(pieces, self.inner) if own == side] for side in (0, 1))
        values, log_det = transport.field(
            *(jnp.concatenate([piece.ravel() for piece in part]) for part in (outer, noise))
        )
        return [*outer, *split(values, self.shapes)], log_det

    def __call__(self, *arguments: Array) -> tuple[Array, Array]:
        count = len(self.inner)
        variables, volume = self.variables(arguments[:count], arguments[-1])
        value, log_det = self.joint(*variables, only=[0, 1])
        return value + volume, log_det


def _lifted(positions: Array, density: Density) -> Array:
    def one(position: Array) -> Array:
        pieces, function = split(position, density.traits.shapes), density.function
        return function.joint(*function.variables(pieces, *density.supplies)[0], only=[2])[0]

    return lax.map(one, positions)


class TransportedTarget(MappedTarget):
    """The coordinates of the `sites` hold the noise. Another transport of the same shapes gives a
    target with the same compiled code."""

    def __init__(
        self, parent: Target, marginal: MarginalTarget, transport: Transport | ExactTransport
    ) -> None:
        super().__init__(parent, marginal.integrated)
        self.marginal, self.transport = marginal, transport
        self.description += " and their data, as one field"

    @property
    def work(self) -> int:
        """That the map adds to a gradient."""
        own = self.transport
        return own.work if isinstance(own, Transport) else 3 * self.marginal.step_work

    @cached_property
    def density(self) -> Density:
        parts, placement = self.marginal.integrand, self.placement
        compilation, latents = self.model.compilation, self.layout.trace.latents
        outputs = [*compilation.simplified([parts.value, parts.log_det]), parts.position]
        function = _Function(
            close(outputs, [*parts.outer, *parts.inner], placement),
            tuple(site.name in self.sites for site in latents),
            tuple(node.shape for node in parts.inner),
        )
        work, footprint = min(cost(outputs[:2]), cost([parts.value, parts.log_det]))
        traits = Traits(
            self.layout.shapes, work=work + self.work, accelerated=placement.accelerated,
            footprint=max(footprint, self.marginal.joint.plan.edges.size, self.size),
        )  # fmt: skip
        density = Density(function, Settings(), traits).supplied(placement.put(self.transport))
        Compiled(_lifted, np.zeros((_LIFTED, self.size)), density)
        return density

    def alternative(self) -> Target:
        return self.parent

    @property
    def coordinates(self) -> dict[str, Any]:
        own, sites = self.transport, list(self.sites)
        if isinstance(own, Transport):
            return {"sites": sites, "transport": list(own)}
        return {"sites": sites, "point": own.point, "bounds": list(own.bounds or ())}

    @classmethod
    def restored(cls, parent: Target, state: dict[str, Any]) -> TransportedTarget | None:
        """From its `coordinates`. None if they are of other effects."""
        bounds = Bounds(*state["bounds"]) if state.get("bounds") else None
        marginal = MarginalTarget(parent.model, state["sites"], rejects=bounds is not None)
        inner = parent.size - marginal.size
        if "point" in state:
            exact = ExactTransport(state["point"], marginal.joint, bounds)
            return cls(parent, marginal, exact) if exact.point.size == inner else None
        transport = Transport(*state["transport"])
        suits = (transport.centre.size, transport.origin.size) == (marginal.size, inner)
        return cls(parent, marginal, transport) if suits else None

    def lift(self, positions: np.ndarray, rng: Any = None) -> np.ndarray:
        rows = positions.reshape(-1, self.size)
        return in_batches(_lifted, rows, _LIFTED, self.density).reshape(positions.shape)

    def declared(self, position: np.ndarray) -> np.ndarray:
        return self.lift(position)

    @np.errstate(all="ignore")
    def undeclared(self, position: np.ndarray) -> np.ndarray:
        inner = self.marginal.integrand.standardised(self.layout.point(position))
        moved = position.copy()
        moved[self.rescaled] = self.transport.noise(position[~self.rescaled], inner)
        return moved
