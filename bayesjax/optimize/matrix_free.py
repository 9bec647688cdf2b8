"""Solvers whose memory is linear in the dimension: Newton-CG and L-BFGS.

Both work in coordinates scaled by a stochastic estimate of the Hessian's row norms (Bradley and
Murray 2011), which frees them of units.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import Density
from bayesjax.linalg.random import uniform
from bayesjax.optimize.ascent import NEAR, STEADY, Limits, Proposal, Search, ascend

type Multiply = Callable[[Array], Array]

_PROBES = 4  # random vectors in each round of scaling
_FLAT = 1e-12  # a smaller Rayleigh quotient of the scaled Hessian counts as zero


def _noise(size: int, stream: Any) -> Array:
    """Fixed pseudo-random numbers of unit variance."""
    return (uniform(np.uint64(1), stream * np.int64(size) + jnp.arange(size)) - 0.5) * 12**0.5


def equilibrate(multiply: Multiply, scale: Array, rounds: Any) -> Array:
    """Improve `scale`, so that the rows of `scale * H * scale` have about unit length. Each round
    halves the logarithm of the error."""

    def probe(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        scale, total = state
        # Not random signs: in a row such as (1, -2, 1), those often cancel exactly.
        total += (scale * multiply(scale * _noise(scale.size, index % _PROBES))) ** 2
        update = jnp.where(total > 0, lax.rsqrt(jnp.sqrt(total / _PROBES)), 1.0)
        last = index % _PROBES == _PROBES - 1
        return jnp.where(last, scale * update, scale), jnp.where(last, 0.0, total)

    return lax.fori_loop(0, rounds * _PROBES, probe, (scale, jnp.zeros_like(scale)))[0]


class _Solve(NamedTuple):
    solution: Array
    residual: Array
    direction: Array
    rayleigh: Array  # the curvature along `direction`, if the solve stopped there
    steps: Array


def _conjugate_gradients(multiply: Multiply, target: Array, tolerance: Array) -> _Solve:
    """Solve, stopping early along a direction whose curvature is not positive."""
    goal = tolerance**2 * (target @ target)
    # Rounding makes the method need more steps than there are dimensions.
    most = min(20_000, 100 + 4 * target.size)

    def unfinished(state: _Solve) -> Array:
        return (
            (state.residual @ state.residual > goal)
            & (state.rayleigh > _FLAT)
            & (state.steps < most)
        )

    def advance(state: _Solve) -> _Solve:
        solution, residual, direction, _, steps = state
        product = multiply(direction)
        curvature, before = direction @ product, residual @ residual
        rayleigh = curvature / (direction @ direction)
        length = jnp.where(rayleigh > _FLAT, before / curvature, 0.0)
        residual -= length * product
        following = residual + (residual @ residual) / before * direction
        following = jnp.where(rayleigh > _FLAT, following, direction)
        return _Solve(solution + length * direction, residual, following, rayleigh, steps + 1)

    start = _Solve(jnp.zeros_like(target), target, target, jnp.ones(()), jnp.zeros((), int))
    return lax.while_loop(unfinished, advance, start)


class _Krylov(NamedTuple):
    scale: Array
    step: Array  # the last one
    curvature: Array  # along it
    checked: Array  # whether a random solve has found the Hessian definite


def newton_cg(density: Density, position: Array, limits: Limits) -> Search:
    """Find a mode by truncated Newton steps. Before it stops, one solve with a random right-hand
    side looks for the flat or negative curvature that the gradient never points along."""
    start = _Krylov(
        jnp.ones_like(position), jnp.zeros_like(position), jnp.zeros(()), jnp.array(False)
    )
    return ascend(density, position, start, _propose_cg, limits)


def _propose_cg(density: Density, search: Search) -> Proposal:
    memory, size = search.memory, search.position.size
    value, gradient, hessian = density.linearize(search.position)
    scale = equilibrate(hessian, memory.scale, jnp.where(search.steps == 0, 8, 1))
    checking = (search.decrement < NEAR) & ~memory.checked
    forcing = jnp.clip(jnp.sqrt(search.decrement / size), 1e-6, 0.1)
    # A random vector has a share of about 1 / sqrt(size) along any one direction.
    solve = _conjugate_gradients(
        lambda vector: -scale * hessian(scale * vector),
        jnp.where(checking, _noise(size, _PROBES), scale * gradient),
        jnp.where(checking, 1e-3 / size**0.5, forcing),
    )
    definite, negative = solve.rayleigh > _FLAT, solve.rayleigh < -1e4 * _FLAT
    unit = solve.direction / jnp.linalg.norm(solve.direction)
    unit = jnp.where(scale * gradient @ unit < 0, -unit, unit)
    newton_step = jnp.where(checking, 0.0, scale * solve.solution)
    # Where the curvature fails, go on as if it had the opposite sign, or were 1.
    magnitude = jnp.where(negative, -solve.rayleigh, 1.0)
    extra = jnp.where(
        checking, negative * lax.rsqrt(magnitude), scale * gradient @ unit / magnitude
    )
    step = newton_step + jnp.where(definite, 0.0, extra * scale * unit)
    before, now = lax.map(lambda v: -v @ hessian(v), jnp.stack([memory.step, step]))
    steady = definite & memory.checked & (jnp.abs(before - memory.curvature) <= STEADY * before)
    singular = checking & ~definite & ~negative
    decrement = jnp.where(checking, search.decrement, jnp.abs(gradient @ step))
    kept = jnp.where(checking, memory.step, step), jnp.where(checking, memory.curvature, now)
    return Proposal(
        value, gradient, step, decrement, checking & negative, steady, singular,
        spread=scale * jnp.where(singular, 1 + 1e6 * jnp.abs(unit), 1.0),
        memory=_Krylov(scale, *kept, (decrement < NEAR) & definite & (checking | memory.checked)),
    )  # fmt: skip


def lbfgs(density: Density, position: Array, limits: Limits) -> Search:
    """Approach a mode by L-BFGS, with optax's two-loop recursion.

    Its own estimate of the decrement knows only the directions that it has moved in, so the
    result needs confirming by one of the Newton solvers.
    """
    import optax  # here, because most fits never need it

    recursion = optax.scale_by_lbfgs()
    fresh = recursion.init(position)

    def propose(density: Density, search: Search) -> Proposal:
        value, gradient = density.value_and_gradient(search.position)
        scale, state, failed = search.memory

        def restart() -> tuple[Array, Any]:
            rounds = jnp.where(search.steps == 0, 8, 2)
            return equilibrate(density.linearize(search.position)[2], scale, rounds), fresh

        # Curvature changes fastest at the start, so rescale after 0, 16, 32, 64, ... steps.
        due = (search.steps & (search.steps - 1) == 0) & (search.steps % 16 == 0)
        scale, state = lax.cond(
            due | failed | (search.length == 0), restart, lambda: (scale, state)
        )
        descent, state = recursion.update(-scale * gradient, state, search.position / scale)
        step = -scale * descent
        uphill = gradient @ step > 0
        step = jnp.where(uphill, step, scale**2 * gradient)
        decrement, no = gradient @ step, jnp.array(False)
        steady = decrement < 1e-10
        return Proposal(
            value, gradient, step, decrement, no, steady, no, scale, (scale, state, ~uphill)
        )

    start = (jnp.ones_like(position), fresh, jnp.array(False))
    return ascend(density, position, start, propose, limits)._replace(memory=None)
