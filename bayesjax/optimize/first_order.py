"""BFGS and gradient descent. Like L-BFGS, they only approach a mode, and Newton confirms it."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from bayesjax.core.density import Density
from bayesjax.optimize.ascent import Limits, Proposal, Search, ascend
from bayesjax.optimize.matrix_free import equilibrate


def _proposal(
    value: Array, gradient: Array, step: Array, spread: Array, memory: object
) -> Proposal:
    decrement, no = gradient @ step, jnp.array(False)
    return Proposal(value, gradient, step, decrement, no, decrement < 1e-10, no, spread, memory)


def bfgs(density: Density, position: Array, limits: Limits) -> Search:
    """BFGS on a dense inverse Hessian, which starts from the true one's scale in each coordinate
    and returns there when a step fails (Nocedal and Wright, 6.1)."""

    def propose(density: Density, search: Search) -> Proposal:
        value, gradient = density.value_and_gradient(search.position)
        inverse, before = search.memory
        moved, change = search.position - before, search.gradient - gradient
        curvature, pushed = moved @ change, inverse @ change

        def update() -> Array:
            crossed = jnp.outer(moved, pushed)
            along = (1 + change @ pushed / curvature) * jnp.outer(moved, moved)
            return inverse + (along - crossed - crossed.T) / curvature

        def restart() -> Array:
            multiply = density.linearize(search.position)[2]
            return jnp.diag(equilibrate(multiply, jnp.sqrt(jnp.abs(jnp.diag(inverse))), 8) ** 2)

        usable = (curvature > 0) & (search.length > 1e-4)
        inverse = lax.cond(usable, update, restart)
        spread = jnp.sqrt(jnp.abs(jnp.diag(inverse)))
        return _proposal(value, gradient, inverse @ gradient, spread, (inverse, search.position))

    memory = (jnp.eye(position.size), position)
    return ascend(density, position, memory, propose, limits)._replace(memory=None)


def gradient_descent(density: Density, position: Array, limits: Limits) -> Search:
    """Plain steps along the gradient, each trying the length that the last one settled on."""

    def propose(density: Density, search: Search) -> Proposal:
        value, gradient = density.value_and_gradient(search.position)
        first = 1 / jnp.maximum(jnp.linalg.norm(gradient), 1.0)
        rate = jnp.where(search.length > 0, search.memory * search.length, first)
        return _proposal(value, gradient, rate * gradient, jnp.full_like(gradient, rate**0.5), rate)

    return ascend(density, position, jnp.ones(()), propose, limits)._replace(memory=None)
