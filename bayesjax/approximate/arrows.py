"""The marginal density of `approximate.integration`, for a Hessian with the shape of an arrow.

The inner coordinates are blocks of one size that do not touch each other, such as the effects of
each group, and a border that may touch them all. A few products then give the whole Hessian,
wherever the data put each row. So one program serves every data set of a batch, where a sparse plan
would belong to one. A further product checks the shape each time.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import Density
from bayesjax.optimize.ascent import STEADY, Limits, Proposal, Search, Status, climb, unstarted

_MISFIT = 1e-9  # of a curvature, beyond rounding


class Arrow(NamedTuple):
    """Indices of a position. An inner vector holds the `blocks`, by row, and then the `border`."""

    outer: np.ndarray
    blocks: np.ndarray
    border: np.ndarray

    @property
    def inner(self) -> Any:
        return np.concatenate([self.blocks.ravel(), self.border])

    def position(self, outer: Any, inner: Any, xp: Any = np) -> Any:
        order = xp.argsort(xp.concatenate([self.outer, self.blocks.ravel(), self.border]))
        return xp.concatenate([outer, inner], axis=-1)[..., order]


def _times(matrix: Any, vector: Any) -> Any:
    """For stacks of matrices that are too small for a library."""
    if isinstance(matrix, np.ndarray):
        return np.einsum("...ij,...j->...i", matrix, vector)
    return (matrix * vector[..., None, :]).sum(axis=-1)


class Factor(NamedTuple):
    """Of the inner covariance, after any leading axes: that of each block given the border, how far
    the border takes each block down, and that of the border."""

    roots: Any
    loadings: Any
    border: Any

    def _parts(self, vector: Any) -> tuple[Any, Any]:
        count, size = self.roots.shape[-3:-1]
        blocks = vector[..., : count * size].reshape(*vector.shape[:-1], count, size)
        return blocks, vector[..., count * size :]

    def apply(self, noise: Any, xp: Any = np) -> Any:
        blocks, border = self._parts(noise)
        border = _times(self.border, border)
        blocks = _times(self.roots, blocks) - _times(self.loadings, border[..., None, :])
        flat = blocks.reshape(*border.shape[:-1], noise.shape[-1] - border.shape[-1])
        return xp.concatenate([flat, border], axis=-1)

    def solve(self, vector: Array) -> Array:
        """The covariance times a vector."""
        blocks, border = self._parts(vector)
        border = _times(self.border.T, border - _times(self.loadings.mT, blocks).sum(axis=0))
        return self.apply(jnp.append(_times(self.roots.mT, blocks), border), jnp)

    def log_det(self) -> Any:
        """Of the factor, so minus half that of the Hessian. NaN unless that is definite."""
        parts = self.roots, self.border
        return sum(jnp.log((a * np.eye(a.shape[-1])).sum(axis=-1)).sum() for a in parts)


def _inverse_root(matrix: Array) -> Array:
    if matrix.shape[-1] <= 1:
        return lax.rsqrt(matrix)
    identity = jnp.broadcast_to(np.eye(matrix.shape[-1]), matrix.shape)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True).mT


class _Hessian(NamedTuple):
    """Minus the inner Hessian: the blocks, their entries with the border, and the border's own."""

    blocks: Array
    across: Array
    border: Array

    @classmethod
    def of(cls, multiply: Callable[[Array], Array], arrow: Arrow) -> _Hessian:
        (count, size), width = arrow.blocks.shape, arrow.border.size
        colours = np.append(np.tile(np.arange(size), count), size + np.arange(width))
        products = -jax.vmap(multiply)(np.eye(size + width)[:, colours.astype(int)]).T
        rows = products[: count * size].reshape(count, size, size + width)
        return cls(rows[..., :size], rows[..., size:], products[count * size :, size:])

    def diagonal(self) -> Array:
        return jnp.append(*((a * np.eye(a.shape[-1])).sum(axis=-1) for a in self[::2]))

    def factor(self) -> Factor:
        roots = _inverse_root(self.blocks)
        whitened = _times(roots.mT[:, None], self.across.mT)  # by (block, border, element)
        left = self.border - jnp.einsum("kiq,kjq->ij", whitened, whitened)
        return Factor(roots, _times(roots[:, None], whitened).mT, _inverse_root(left))

    def curvature(self, vector: Array) -> Array:
        blocks, border = Factor(*self)._parts(vector)
        inside = _times(self.blocks, blocks) + 2 * _times(self.across, border)
        return jnp.sum(inside * blocks) + border @ _times(self.border, border)


class Conditional(NamedTuple):
    """At one outer position. `marginal` is NaN if the inner search failed."""

    marginal: Any
    gradient: Any  # of that
    joint: Any  # the density at the inner `mode`
    mode: Any
    shift: Any  # from there to the inner mean, to the first order in the skewness
    factor: Factor


class _Joint(NamedTuple):
    density: Density
    arrow: Arrow

    def value(self, outer: Array, inner: Array) -> Array:
        return self.density(self.arrow.position(outer, inner, jnp))

    def expansion(self, outer: Array, inner: Array) -> tuple[Array, Array, Callable[..., Array]]:
        """The value, the inner gradient, and products with the inner Hessian."""
        slope = jax.value_and_grad(lambda at: self.value(outer, at))
        (value, gradient), multiply = jax.linearize(slope, inner)
        return value, gradient, lambda direction: multiply(direction)[1]

    def search(self, outer: Array, start: Array, limits: Limits) -> Search:
        """Newton's method, with the diagonal alone wherever the Hessian is not definite."""

        def propose(search: Search) -> Proposal:
            value, gradient, multiply = self.expansion(outer, search.position)
            hessian, no = _Hessian.of(multiply, self.arrow), jnp.array(False)
            factor, spread = hessian.factor(), lax.rsqrt(jnp.abs(hessian.diagonal()))
            log_det = factor.log_det()
            step = jnp.where(jnp.isnan(log_det), spread**2 * gradient, factor.solve(gradient))
            steady = jnp.abs(log_det - search.memory) < STEADY
            return Proposal(value, gradient, step, gradient @ step, no, steady, no, spread, log_det)

        first = unstarted(start, jnp.array(np.nan))
        return climb(lambda at: self.value(outer, at), first, propose, limits, False)


def conditional(
    density: Density, arrow: Arrow, outer: Array, start: Array, limits: Limits | None
) -> Conditional:
    """Without `limits` for the inner search, the density is taken to be quadratic in those
    coordinates, and fails unless its one step gains what that predicts."""
    joint, sound = _Joint(density, arrow), jnp.array(True)
    if limits is not None:
        end = joint.search(outer, start, limits)
        start, sound = end.position, end.status == Status.CONVERGED

    def volume(outer: Array, inner: Array) -> tuple[Array, Any]:
        first, gradient, multiply = joint.expansion(outer, inner)
        hessian = _Hessian.of(multiply, arrow)
        diagonal = hessian.diagonal()
        probe = np.sin(np.arange(1.0, inner.size + 1) ** 2) * lax.rsqrt(diagonal)
        fits = jnp.abs(hessian.curvature(probe) + probe @ multiply(probe)) < _MISFIT * inner.size
        return (factor := hessian.factor()).log_det(), (first, gradient, factor, diagonal, fits)

    slope = jax.value_and_grad(volume, (0,) if limits is None else (0, 1), has_aux=True)
    (log_det, (first, gradient, factor, diagonal, fits)), (tilt, *pull) = slope(outer, start)
    mode, shift = start + factor.solve(gradient), factor.solve(*pull) if pull else 0 * start

    def moved(outer: Array) -> tuple[Array, Array]:
        """The mode moves with the outer coordinates, and the determinant with it."""
        if not pull:
            return (joint.value(outer, mode),) * 2
        value, change = jax.jvp(lambda at: joint.value(outer, at), (mode,), (shift,))
        return value + change, value

    own, value = jax.grad(moved, has_aux=True)(outer)
    if limits is None:
        gain = gradient @ (mode - start) / 2
        sound = jnp.abs(value - first - gain) < 1e-6 + _MISFIT * (gain + jnp.abs(value))
    marginal = value + log_det + start.size / 2 * np.log(2 * np.pi)
    # Where the density is nothing like its expansion, nor is the shift.
    shift /= jnp.maximum(jnp.max(jnp.abs(shift) * jnp.sqrt(diagonal)) / 3, 1.0)
    return Conditional(
        jnp.where(sound & fits, marginal, np.nan), tilt + own, value, mode, shift, factor
    )
