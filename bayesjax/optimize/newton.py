"""Newton's method with a dense Hessian.

The solver keeps a triangular factor `B` of the inverse Hessian, and differentiates along its
columns. So it sees `B' H B`, which is close to the identity whatever the units, and its rounding
error grows with the square root of the condition number of `H`, not with the number itself. An
indefinite Hessian has its eigenvalues replaced by their magnitudes (Nocedal and Wright, 3.4).
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import Density
from bayesjax.optimize.ascent import HISTORY, STEADY, Limits, Proposal, Search, ascend, newton_step

_FLOOR = 1e-12  # smaller eigenvalues of an equilibrated matrix are mostly rounding error
# Rounding alone leaves an exactly singular direction with a standard deviation about 1e15 times
# the conditional ones. A column of unit spread around 1e9 needs 1e9.
SINGULAR = 1e12


class Curvature(NamedTuple):
    factor: Array  # upper triangular, of the covariance
    definite: Array  # whether that is the true Hessian's, unmodified
    steady: Array
    keep: Array  # whether the next step should differentiate along it


def newton(
    density: Density,
    position: Array,
    limits: Limits,
    recorded: int = HISTORY,
    vectorised: bool = False,
) -> Search:
    """Find a mode. The result's `memory` is the `Curvature` there. A Hessian that is `vectorised`
    is quicker to form, and slower to compile."""
    start = Curvature(jnp.eye(position.size), *[jnp.array(False)] * 3)
    return ascend(
        density, position, start, partial(_propose, vectorised=vectorised), limits, recorded
    )


def hessian_products(
    density: Density, position: Array, rows: Array, vectorised: bool = False
) -> tuple[Array, Array, Array]:
    """The value, the gradient, and each row times the Hessian."""
    if density.traits.large or vectorised:
        value, gradient, multiply = density.linearize(position)
        return value, gradient, lax.map(multiply, rows, batch_size=density.traits.batch(len(rows)))
    # With everything inside one loop, XLA builds a single function, and builds it much sooner.
    values, gradients, products = lax.map(lambda row: density.curvature(position, row), rows)
    return values[0], gradients[0], products


def _made_definite(matrix: Array) -> tuple[Array, Array]:
    """The Cholesky factor after the change of eigenvalues, and a unit step down any clearly
    negative curvature."""
    vectors, values = lax.linalg.eigh(matrix, symmetrize_input=False)
    largest = jnp.maximum(jnp.max(jnp.abs(values)), 1.0)
    kept = jnp.maximum(jnp.abs(values), _FLOOR * largest)
    escape = jnp.where(values[0] < -1e4 * _FLOOR * largest, lax.rsqrt(kept[0]), 0.0)
    root = lax.linalg.cholesky((vectors * kept) @ vectors.T, symmetrize_input=False)
    return root, escape * vectors[:, 0]


def _propose(density: Density, search: Search, vectorised: bool) -> Proposal:
    identity = jnp.eye(search.position.size)
    basis = jnp.where(search.memory.keep, search.memory.factor, identity)
    reuse: Any = False
    if density.traits.thins:  # A Hessian that is only an estimate is not worth making again.
        rows = density.settings.rows
        reuse = search.memory.steady & (rows.hessian_stride > 1)
        density = density.reading(rows._replace(hessian_stride=rows.hessian_stride + 1e9 * reuse))
    value, gradient, products = hessian_products(density, search.position, basis.T, vectorised)
    curvature = jnp.where(reuse, identity, -products @ basis)
    diagonal = jnp.abs(jnp.sum(curvature * identity, axis=1))
    scale = jnp.where(diagonal > 1e-200, lax.rsqrt(diagonal), 1.0)
    balanced = scale[:, None] * curvature * scale
    root = lax.linalg.cholesky(balanced)
    definite = jnp.all(jnp.sum(root * identity, axis=1) ** 2 > _FLOOR)
    root, escape = lax.cond(definite, lambda: (root, 0 * scale), lambda: _made_definite(balanced))
    scaled = basis * scale
    factor = solve_triangular(root, scaled.T, lower=True).T
    proposal = newton_step(value, gradient, factor, scaled @ escape, jnp)
    spread, near = proposal.spread, proposal.decrement < 1
    inflation = jnp.max(jnp.sqrt(jnp.sum(solve_triangular(factor, identity) ** 2, axis=0)) * spread)
    usable = inflation < SINGULAR
    finite = jnp.all(jnp.isfinite(products))
    steady = definite & jnp.all(jnp.abs(curvature - identity) < STEADY)
    return proposal._replace(
        steady=steady,
        singular=~usable & finite & (search.decrement < 1),
        memory=Curvature(factor, definite, steady, usable & (definite | near)),
    )
