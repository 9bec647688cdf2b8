"""BlackJAX's Riemannian HMC, with a metric from the Hessian.

The metric is `sqrt(H**2 + floor**2)`: the Hessian where that is large and definite, and smooth
everywhere, like Betancourt's (2013) SoftAbs. It is taken in coordinates that a Laplace
approximation whitens, where a curvature of 1 is typical.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from bayesjax.core.density import Density
from bayesjax.mcmc.metropolis import Kernel

_FLOOR = 0.15  # Higher slows the mouth of a funnel, and lower needs short steps at an inflection.
_LENGTH, _MOST_STEPS = 6.0, 100  # of the longest trajectory, about one period of a Gaussian


@jax.custom_jvp
def soft_absolute(matrix: Array) -> Array:
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors * jnp.hypot(values, _FLOOR)) @ vectors.T


@soft_absolute.defjvp
def _soft_absolute_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Daleckii and Krein's formula, which unlike the derivative of `eigh` allows equal
    eigenvalues."""
    values, vectors = jnp.linalg.eigh(primals[0])
    sizes = jnp.hypot(values, _FLOOR)
    ratios = (values[:, None] + values) / (sizes[:, None] + sizes)
    change = vectors @ (ratios * (vectors.T @ tangents[0] @ vectors)) @ vectors.T
    return (vectors * sizes) @ vectors.T, change


def _transitions(
    start: Array, noise: Array, step_size: Array, factor: Array, density: Density
) -> Any:
    import blackjax
    from blackjax.mcmc import integrators

    def log_density(whitened: Array) -> Array:
        return density(start + factor @ whitened)

    def solver(*arguments: Any) -> Any:
        """An unsolved implicit step is not reversible, so it must be rejected."""
        found, extra, info = integrators.solve_fixed_point_iteration(*arguments, max_iters=30)
        return jax.tree.map(lambda x: jnp.where(info.success, x, jnp.nan), found), extra, info

    kernel = blackjax.rmhmc.build_kernel(partial(integrators.implicit_midpoint, solver=solver))

    def step(state: Any, row: Array) -> Any:
        key = jax.random.wrap_key_data(
            lax.bitcast_convert_type(row[0], jnp.uint32), impl="threefry2x32"
        )
        steps = jnp.ceil(
            jax.scipy.special.ndtr(row[1]) * jnp.minimum(_LENGTH / step_size, _MOST_STEPS)
        )
        state, info = kernel(
            key, state, log_density, step_size,
            lambda whitened: soft_absolute(-jax.hessian(log_density)(whitened)), steps.astype(int),
        )  # fmt: skip
        return state, (start + factor @ state.position, info.acceptance_rate)

    return lax.scan(step, blackjax.rmhmc.init(jnp.zeros_like(start), log_density), noise)[1]


KERNEL = Kernel(_transitions, scale=0.5, target=0.88, thinning=1, chunk=25, windows=8, largest=0.7)
