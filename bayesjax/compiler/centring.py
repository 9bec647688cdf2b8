"""Coordinates without the funnel of a hierarchical prior.

Let an effect be `v = loc + scale * z`, and let the rest of the model say of `v` roughly what an
observation `estimate` of precision `information` would. Then given its parents `z` is near

    Normal(scale * information * (estimate - loc) / p, 1 / sqrt(p)),

where `p = 1 + scale**2 * information`, and likewise for a scale that is a matrix. Sampling the
standardised value of that is non-centred where the scale is small, and centred where the data
dominate, element by element (Kleppe 2019, "Dynamically rescaled Hamiltonian Monte Carlo"). The map
is a bijection with a known Jacobian whatever the two guesses are: they affect only the speed.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.compiler.effects import Effect
from bayesjax.density import split
from bayesjax.frontend.sites import Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.mapping import Static
from bayesjax.graph.nodes import Node, substitute, variable


def _conditional(y: Any, loc: Any, scale: Any, estimate: Any, information: Any) -> tuple[Any, Any]:
    spread = lax.rsqrt(1 + scale**2 * information)
    return spread * (y + spread * scale * information * (estimate - loc)), spread


def _restored(form: Any, y: Any, loc: Any, scale: Any, *guesses: Any) -> tuple[Any, Any]:
    """The site's own value, and the log Jacobian. A negative information leaves it as it is."""
    (standard, axis), (estimate, information), off = form, guesses, jnp.all(guesses[1] < 0)
    if axis is None:
        z, spread = _conditional(y, loc, scale, estimate, jnp.maximum(information, 0))
        value, spread = (z, spread) if standard else (loc + scale * z, scale * spread)
    else:
        start, estimate, information = (jnp.moveaxis(a, axis, -1) for a in (y, *guesses))
        weighted = scale.mT * jnp.maximum(information, 0)[..., None, :]
        precision = jnp.eye(start.shape[-1]) + weighted @ scale
        root = lax.linalg.cholesky(precision, symmetrize_input=False)
        z = weighted @ (estimate - loc)[..., None]
        z = start[..., None] + lax.linalg.triangular_solve(root, z, left_side=True, lower=True)
        z = lax.linalg.triangular_solve(root, z, left_side=True, lower=True, transpose_a=True)
        identity = np.eye(start.shape[-1])
        value, spread = z[..., 0], 1 / jnp.sum(root * identity, -1)
        if not standard:
            value, spread = loc + (scale @ z)[..., 0], jnp.sum(scale * identity, -1) * spread
        value = jnp.moveaxis(value, -1, axis)
    if not standard:
        value, spread = jnp.where(off, y, value), jnp.where(off, 1.0, spread)
    # Without the barrier XLA repeats this arithmetic for every row that reads an effect.
    return jax.lax.optimization_barrier(value), jnp.log(spread)


class Change:
    """The map as a graph of the new `variables` and of two flat vectors of `guesses`."""

    def __init__(self, trace: Trace, effects: list[Effect]) -> None:
        self.effects, self.old = effects, trace.variables
        self.shapes = tuple(node.shape for node in self.old)
        self.guesses = [variable((sum(node.size for node in self.old),)) for _ in range(2)]
        pieces = [dict(zip(self.old, apply(Static(_pieces, self.shapes), g))) for g in self.guesses]
        new = {node: node for node in self.old}
        self.replaced: dict[Node, Node] = {}
        self.log_dets = []
        for _, old, loc, scale, *form in effects:
            new[old], prior = variable(old.shape), substitute([loc, scale], self.replaced)
            self.replaced[old], log_det = apply(
                Static(_restored, tuple(form)), new[old], *prior, *(p[old] for p in pieces)
            )
            self.log_dets.append(log_det)
        self.variables = list(new.values())


def _pieces(shapes: Any, vector: Any) -> list[Any]:
    return split(vector, shapes)


class _Frame(NamedTuple):
    """An effect at one point, in NumPy, as a stack of blocks that may be single numbers."""

    effect: Effect
    index: np.ndarray  # (block, k): its coordinates
    loc: np.ndarray
    scale: np.ndarray  # (block, k, k)
    root: np.ndarray  # the Cholesky factor of the precision of z
    centre: np.ndarray  # root^-1 times the precision-weighted mean of z

    @property
    def factor(self) -> np.ndarray:
        """How `v` moves with the new coordinates."""
        return _solve(self.root, self.scale.mT).mT

    def z(self, original: np.ndarray) -> np.ndarray:
        own = original[self.index][..., None]
        return own if self.effect.standard else _solve(self.scale, own - self.loc[..., None])


def _solve(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    return right / matrices if matrices.shape[-1] == 1 else np.linalg.solve(matrices, right)


def _least_squares(matrices: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A smooth Gaussian process leaves some directions open, and those get zero."""
    if matrices.shape[-1] == 1:
        return right / matrices[..., 0]
    return (np.linalg.pinv(matrices, rcond=1e-5) @ right[..., None])[..., 0]


@dataclass(frozen=True)
class Centring:
    """One choice of the guesses, which are flat vectors like a position. Its methods may raise
    `LinAlgError` where a scale has broken down."""

    change: Change
    estimate: np.ndarray
    information: np.ndarray

    def _frames(self, original: np.ndarray) -> Iterator[_Frame]:
        """`original` needs to hold an effect's parents only when its turn comes."""
        old, shapes = self.change.old, self.change.shapes
        places = dict(zip(old, split(np.arange(original.size), shapes)))
        for effect in self.change.effects:
            loc, scale = evaluate(
                [effect.loc, effect.scale], dict(zip(old, split(original, shapes)))
            )
            index = places[effect.position]
            if effect.axis is None:
                index, loc, scale = index[..., None], loc[..., None], scale[..., None, None]
            index = index if effect.axis is None else np.moveaxis(index, effect.axis, -1)
            size = index.shape[-1]
            loc = np.broadcast_to(loc, index.shape).reshape(-1, size)
            scale = np.broadcast_to(scale, (*index.shape, size)).reshape(-1, size, size)
            index = index.reshape(-1, size)
            weighted = scale.mT * self.information[index][:, None]
            precision = np.eye(size) + weighted @ scale
            root = np.sqrt(precision) if size == 1 else np.linalg.cholesky(precision)
            centre = _solve(root, weighted @ (self.estimate[index] - loc)[..., None])
            yield _Frame(effect, index, loc, scale, root, centre)

    def original(self, position: np.ndarray) -> np.ndarray:
        original = position.copy()
        for effect, index, loc, scale, root, centre in self._frames(original):
            z = _solve(root.mT, centre + position[index][..., None])
            original[index] = z[..., 0] if effect.standard else loc + (scale @ z)[..., 0]
        return original

    def standardised(self, original: np.ndarray) -> np.ndarray:
        position = original.copy()
        for frame in self._frames(original):
            position[frame.index] = (frame.root.mT @ frame.z(original) - frame.centre)[..., 0]
        return position

    def refined(
        self, position: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
    ) -> tuple[Centring, np.ndarray, float]:
        """Better guesses from the gradient and minus the Hessian, or its diagonal, at a position;
        that position under them; and the most by which the log of a spread has changed.

        With the right guesses each effect's block of the curvature would be the identity.
        """
        original = self.original(position)
        estimate, information = np.zeros_like(position), np.zeros_like(position)
        before = list(self._frames(original))
        for frame in before:
            index, factor, z = frame.index, frame.factor, frame.z(original)
            units = np.linalg.norm(factor, axis=-1)
            factor = factor / units[..., None]
            if curvature.ndim == 1 or index.shape[-1] == 1:
                diagonal = curvature if curvature.ndim == 1 else curvature.diagonal()
                extra = _least_squares(factor.mT**2, diagonal[index] - 1)
            else:
                excess = curvature[index[..., None], index[:, None]] - np.eye(index.shape[-1])
                seen = np.sum((factor @ excess) * factor, axis=-1)
                extra = _least_squares((factor @ factor.mT) ** 2, seen)
            value = frame.loc + (frame.scale @ z)[..., 0]
            # The gradient would be minus the position, so the rest is a further pull on the effect.
            pull = self.information[index] * (self.estimate[index] - value)
            pull += _least_squares(factor.mT, gradient[index] + position[index]) / units
            rest = self.information[index] + extra / units**2
            # Much less than the prior's share is within the error of the curvature.
            usable = np.isfinite(rest + pull) & (rest * np.sum(frame.scale**2, axis=-1) > 0.01)
            information[index] = np.where(usable, rest, 0.0)
            estimate[index] = np.where(usable, value + pull / rest, 0.0)
        better = replace(self, estimate=estimate, information=information)
        ratios = [
            np.linalg.norm(new.factor, axis=-1) / np.linalg.norm(old.factor, axis=-1)
            for old, new in zip(before, better._frames(original))
        ]
        change = np.max([np.abs(np.log(ratio)).max() for ratio in ratios])
        return better, better.standardised(original), float(change)
