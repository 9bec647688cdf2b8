"""Coordinates without the funnel of a hierarchical prior.

Let an effect be `v = loc + scale * z`, and let the rest of the model say of `v` roughly what an
observation `estimate` of precision `information` would. Then given its parents `z` is near

    Normal(scale * information * (estimate - loc) / p, 1 / sqrt(p)),

where `p = 1 + scale**2 * information`, and likewise for a scale that is a matrix. Sampling the
standardised value of that is non-centred where the scale is small, and centred where the data
dominate, element by element (Kleppe 2019, "Dynamically rescaled Hamiltonian Monte Carlo"). The map
is a bijection with a known Jacobian whatever those pseudo-data are: they affect only the speed.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.compiler.latent import Effect, LatentStructure
from bayesjax.core.density import split
from bayesjax.frontend.sites import Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.mapping import Static, downstream
from bayesjax.graph.nodes import Node, substitute, variable, varying

_SMALL, _COUPLED = 8, 16  # levels of one factor, and of all, that are coupled with fixed effects
_FIXED = 50


class PseudoData(NamedTuple):
    """Flat vectors like a position, where `pull` is the information times the estimate; then the
    rest of the coupled effects' information, and how the fixed effects make up for them. Unless it
    is `active`, the map leaves the model's own coordinates."""

    pull: Any
    information: Any
    coupling: Any
    shear: Any
    active: Any


def _by_matrix(y: Any, loc: Any, scale: Any, pull: Any, information: Any) -> tuple[Any, Any]:
    """`z`, and the factors of its Jacobian, for a scale and an information that are matrices."""
    identity, loc = np.eye(y.shape[-1]), jnp.broadcast_to(loc, y.shape)[..., None]
    root = lax.linalg.cholesky(identity + scale.mT @ information @ scale, symmetrize_input=False)
    z = scale.mT @ (pull[..., None] - information @ loc)
    z = y[..., None] + lax.linalg.triangular_solve(root, z, left_side=True, lower=True)
    z = lax.linalg.triangular_solve(root, z, left_side=True, lower=True, transpose_a=True)
    return z[..., 0], 1 / jnp.sum(root * identity, -1)


def _finished(active: Any, y: Any, value: Any, spread: Any) -> tuple[Any, Any]:
    # Without the barrier XLA repeats this arithmetic for every row that reads an effect.
    value = jax.lax.optimization_barrier(jnp.where(active == 0, y, value))
    return value, jnp.log(jnp.where(active == 0, 1.0, spread))


def _restored(form: Any, part: Any, active: Any) -> Any:
    """The site's own value, and the log Jacobian."""
    (standard, axis), (y, loc, scale, pull, information) = form, part
    if axis is None:
        spread = lax.rsqrt(1 + scale**2 * information)
        z = spread * (y + spread * scale * (pull - information * loc))
        moved = (z, spread) if standard else (loc + scale * z, scale * spread)
        return _finished(active, y, *moved)
    start, pull, information = (jnp.moveaxis(a, axis, -1) for a in (y, pull, information))
    identity = np.eye(start.shape[-1])
    value, spread = _by_matrix(start, loc, scale, pull, information[..., None] * identity)
    if not standard:
        value = loc + (scale @ value[..., None])[..., 0]
        spread = jnp.sum(scale * identity, -1) * spread
    return _finished(active, y, jnp.moveaxis(value, -1, axis), spread)


def _coupled(
    standard: tuple[bool, ...], parts: Any, fixed: list[Any], coupling: Any, shear: Any, active: Any
) -> Any:
    """The same for several effects at once, and the fixed effects beside them."""
    y, loc, scale, pull, information = (
        jnp.concatenate([jnp.broadcast_to(part[k], part[0].shape).ravel() for part in parts])
        for k in range(5)
    )
    own = np.repeat(standard, [part[0].size for part in parts])
    z, spread = _by_matrix(y, loc, jnp.diag(scale), pull, jnp.diag(information) + coupling)
    value, log_det = _finished(
        active,
        y,
        jnp.where(own, z, loc + scale * z),
        jnp.where(own, 1, scale) * spread,
    )
    shifts = split(shear @ (loc + scale * z), tuple(site.shape for site in fixed))
    moved = [site - shift for site, shift in zip(fixed, shifts)]
    return [*split(value, tuple(part[0].shape for part in parts)), *moved], log_det


def _pieces(shapes: Any, vector: Any) -> list[Any]:
    return split(vector, shapes)


def _couple(trace: Trace, structure: LatentStructure) -> tuple[list[Effect], list[Node]]:
    """Factors of few levels, and the fixed effects that they can trade off with.

    The scale of such a factor is poorly known, and so is the spread of that trade: a funnel that
    no map of one element at a time removes.
    """
    moved, small = {effect.position for effect in structure.effects}, list[Effect]()
    for effect in structure.effects:
        room = _COUPLED - sum(other.position.size for other in small)
        if effect.axis is None and 1 < effect.position.size <= min(_SMALL, room):
            small += [] if downstream([effect.loc, effect.scale], moved) else [effect]
    names = structure.fixed if small else []
    taken = {*moved, *varying([node for effect in small for node in (effect.loc, effect.scale)])}
    fixed = [s.position for s in trace.latents if s.name in names and s.position not in taken]
    return (small, fixed) if 0 < sum(node.size for node in fixed) <= _FIXED else ([], [])


class Reparameterisation:
    """The map as a graph of the new `variables` and of variables for the pseudo-`data`. Only a
    search that forms the whole Hessian can fit `coupled` effects."""

    def __init__(self, trace: Trace, structure: LatentStructure, coupled: bool) -> None:
        self.all_effects = effects = structure.effects
        self.old, self.shapes = trace.variables, tuple(node.shape for node in trace.variables)
        self.coupled, self.fixed = _couple(trace, structure) if coupled else ([], [])
        self.effects = [effect for effect in effects if effect not in self.coupled]
        moved = [*(effect.position for effect in self.coupled), *self.fixed]
        size, few, fixed = (
            sum(n.size for n in nodes)
            for nodes in (self.old, moved[: len(self.coupled)], self.fixed)
        )
        self.data = PseudoData(*map(variable, [(size,), (size,), (few, few), (fixed, few), ()]))
        pieces = [
            dict(zip(self.old, apply(Static(_pieces, self.shapes), g))) for g in self.data[:2]
        ]
        new = {node: node for node in self.old} | {
            n: variable(n.shape) for n in [*moved, *(e.position for e in effects)]
        }
        self.variables, self.replaced, self.log_dets = list(new.values()), dict[Node, Node](), []
        if self.coupled:
            parts = [
                (new[old], loc, scale, *(p[old] for p in pieces))
                for _, old, loc, scale, *_ in self.coupled
            ]
            forms = Static(_coupled, tuple(effect.standard for effect in self.coupled))
            values, log_det = apply(
                forms, parts, [new[node] for node in self.fixed], *self.data[2:]
            )
            self.replaced, self.log_dets = dict(zip(moved, values)), [log_det]
        for _, old, loc, scale, *form in self.effects:
            prior = substitute([loc, scale], self.replaced)
            part = new[old], *prior, *(piece[old] for piece in pieces)
            restored = Static(_restored, tuple(form))
            self.replaced[old], log_det = apply(restored, part, self.data.active)
            self.log_dets.append(log_det)

    @property
    def no_data(self) -> PseudoData:
        """Which make every effect non-centred."""
        return PseudoData(*(np.zeros(node.shape) for node in self.data))._replace(
            active=np.ones(())
        )
