"""Factor, solve with and invert a sparse positive definite matrix, by an `ordering.Plan`.

Without its border the matrix is `A = L D L'`. With the border's rows `[B C]` and the Cholesky
factor `R` of `C - B A^-1 B'`, the inverse is `A^-1 + W'W`, where `W = R^-1 [-B A^-1, I]`. Each
routine is one loop over the plan's steps, so the code is as small for any pattern. Vectors are the
columns of a matrix.

A few *ties* `g` may each add `g g'`, which would fill the matrix. They take `V'V` off its inverse
(Woodbury's identity).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from bayesjax.linalg.ordering import Plan

_ROUNDING = 1e-13  # a smaller share of its diagonal entry leaves a pivot with no digits
_BLOCK = 300  # rows, past which inverting by halves saves more than it adds to compiling


class Cholesky(NamedTuple):
    multipliers: Array  # the entries of `L`, by edge, and a zero
    pivots: Array  # the diagonal of `D`, with ones for the tail and the border
    tail: Array  # the upper Cholesky factor of what elimination leaves there
    border: Array  # R
    loadings: Array  # W
    diagonal: Array  # of the matrix itself
    log_det: Array
    definite: Array
    downdates: Any = None  # V


def blank(plan: Plan) -> Cholesky:
    """A factor of the right shapes."""
    tail, border = plan.tail.size, plan.border.size
    shapes = [
        plan.tail_start - plan.size,
        plan.size,
        (tail,) * 2,
        (border,) * 2,
        (border, plan.size),
    ]
    return Cholesky(*(np.broadcast_to(0.0, shape) for shape in [*shapes, plan.size, ()]), np.False_)  # type: ignore


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(array: Array, index: Array, values: Array) -> Array:
    # The barrier ends all reading of the array before any writing, which lets XLA work in place.
    array, values = lax.optimization_barrier((array, values))
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _sweep(step: Callable[..., Array], array: Array, tables: Any, reverse: bool = False) -> Array:
    if not tables[0].size:
        return array
    array, _ = lax.scan(lambda a, rows: (step(a, *rows), None), array, tables, reverse=reverse)
    return array


def _along(edges: Array, multipliers: Array, vectors: Array, transposed: bool) -> Array:
    def step(vectors: Array, ends: Array, multipliers: Array) -> Array:
        source, target = ends[::-1] if transposed else ends
        return _add(vectors, target, -(multipliers * _take(vectors, source).T).T)

    return _sweep(step, vectors, (edges, multipliers), transposed)


def _along_forward(edges: Array, multipliers: Array, vectors: Array, transposed: bool) -> Any:
    solved = _along(edges, multipliers, vectors, transposed)
    return solved, (edges, multipliers, solved)


def _along_backward(transposed: bool, saved: Any, pull: Array) -> Any:
    edges, multipliers, solved = saved
    pull = _along(edges, multipliers, pull, not transposed)
    products = _take(solved, edges[:, int(transposed)]) * _take(pull, edges[:, 1 - transposed])
    return None, -products.sum(tuple(range(2, products.ndim))), pull


# Solve with `L`, or with `L'`. Its gradient is another sweep, where that of the loop itself would
# copy the vectors at every step.
substitute = jax.custom_vjp(_along, nondiff_argnums=(3,))
substitute.defvjp(_along_forward, _along_backward)


def _substitute(plan: Plan, factor: Cholesky, vectors: Array, transposed: bool) -> Array:
    entries = factor.multipliers[:-1].reshape(plan.edges[:, 0].shape)
    return substitute(plan.edges, entries, vectors, transposed)


def _eliminate(updates: Array, slots: Array) -> Array:
    def update(slots: Array, table: Array) -> Array:
        first, second, target, pivot = table
        change = _take(slots, first) * _take(slots, second) / _take(slots, pivot)
        return _add(slots, target, -change)

    return _sweep(update, slots, (updates,))


def _eliminate_forward(updates: Array, slots: Array) -> Any:
    slots = _eliminate(updates, slots)
    return slots, (updates, slots)


def _eliminate_backward(saved: Any, pull: Array) -> Any:
    """An update reads only slots that are final, so nothing else need be kept."""
    updates, slots = saved

    def update(pull: Array, table: Array) -> Array:
        first, second, target, pivot = table
        left, right = (_take(slots, s) / _take(slots, pivot) for s in (first, second))
        changes = jnp.stack([-right, -left, left * right]) * _take(pull, target)
        return _add(pull, jnp.concatenate([first, second, pivot]), changes.ravel())

    return None, _sweep(update, pull, (updates,), reverse=True)


_eliminated = jax.custom_vjp(_eliminate)
_eliminated.defvjp(_eliminate_forward, _eliminate_backward)


def _off_border(plan: Plan, vectors: Array) -> Array:
    return vectors.at[plan.border].set(0.0) if plan.border.size else vectors


def _solve_inside(plan: Plan, factor: Cholesky, vectors: Array) -> Array:
    vectors = _substitute(plan, factor, _off_border(plan, vectors), False) / factor.pivots[:, None]
    if plan.tail.size:
        vectors = vectors.at[plan.tail].set(cho_solve((factor.tail.T, True), vectors[plan.tail]))
    return _substitute(plan, factor, vectors, True)


def cholesky(plan: Plan, matrix: Array) -> Cholesky:
    slots, rows = matrix[: plan.border_start], matrix[plan.border_start :].reshape(-1, plan.size)
    slots = _eliminated(plan.updates, slots.at[plan.border].set(1.0))
    pivots = every_pivot = slots[: plan.size]
    tail = slots[plan.tail_start :].reshape(plan.tail.size, plan.tail.size)
    if plan.tail.size:
        # LAPACK stores by column, so these transposes spare copies rather than make them.
        tail = lax.linalg.cholesky((tail + jnp.diag(pivots[plan.tail])).T, symmetrize_input=False).T
        every_pivot = pivots.at[plan.tail].set(jnp.diag(tail) ** 2)
        pivots = pivots.at[plan.tail].set(1.0)
    unknown: Any = None
    multipliers = slots[plan.size : plan.tail_start - 1] / _take(pivots, plan.edges[:, 0].ravel())
    multipliers = jnp.append(multipliers, 0.0)
    factor = Cholesky(
        multipliers, pivots, tail, rows[:, :0], rows, _take(matrix, plan.diagonal), unknown, unknown
    )
    if plan.border.size:
        solved = _solve_inside(plan, factor, rows.T)
        root = lax.linalg.cholesky(rows[:, plan.border] - rows @ solved, symmetrize_input=False)
        spanning = (-solved).at[plan.border].set(jnp.eye(plan.border.size))
        loadings = solve_triangular(root, spanning.T, lower=True)
        factor = factor._replace(border=root, loadings=loadings)
        every_pivot = every_pivot.at[plan.border].set(jnp.diag(root) ** 2)
    definite = jnp.all(every_pivot > _ROUNDING * jnp.abs(factor.diagonal))
    return factor._replace(log_det=jnp.sum(jnp.log(every_pivot)), definite=definite)


def solve(plan: Plan, factor: Cholesky, vectors: Array) -> Array:
    found = _solve_inside(plan, factor, vectors) + factor.loadings.T @ (factor.loadings @ vectors)
    downdates = factor.downdates
    return found if downdates is None else found - downdates.T @ (downdates @ vectors)


def tied(plan: Plan, factor: Cholesky, ties: Array) -> Cholesky:
    """With a tie added for each row. Only `solve` and `inverse` heed them."""
    solved = solve(plan, factor, ties.T)
    root = lax.linalg.cholesky(jnp.eye(len(ties)) + ties @ solved)
    log_det = factor.log_det + 2 * jnp.sum(jnp.log(jnp.diag(root)))
    return factor._replace(downdates=solve_triangular(root, solved.T, lower=True), log_det=log_det)


def correlate(plan: Plan, factor: Cholesky, noise: Array) -> Array:
    """Turn standard normal vectors into ones whose precision is the matrix."""
    vectors = _off_border(plan, noise) * lax.rsqrt(factor.pivots)[:, None]
    if plan.tail.size:
        tail = solve_triangular(factor.tail.T, noise[plan.tail], lower=True, trans="T")
        vectors = vectors.at[plan.tail].set(tail)
    return _substitute(plan, factor, vectors, True) + factor.loadings.T @ noise[plan.border]


def _dense_inverse(root: Array) -> Array:
    """By halves, which takes under half the operations of solving for every column."""
    if len(root) <= _BLOCK:
        return cho_solve((root, True), jnp.eye(len(root)))
    half = len(root) // 2
    first, last = root[:half, :half], _dense_inverse(root[half:, half:])
    reach = lax.linalg.triangular_solve(first, root[half:, :half], left_side=False, lower=True)
    across = -last @ reach
    return jnp.block([[_dense_inverse(first) - reach.T @ across, across.T], [across, last]])


def inverse_inside(plan: Plan, factor: Cholesky) -> Array:
    """The entries of `A^-1` that have slots (Takahashi, Fagan and Chen 1973)."""

    def update(found: Array, table: Array) -> Array:
        first, second, target, pivot = table
        left, right = (_take(factor.multipliers, s - plan.size) for s in (first, second))
        known, apart = _take(found, target), first != second
        changes = [-right * known, -left * known * apart, (1 + apart) * left * right * known]
        return _add(found, jnp.concatenate([first, second, pivot]), jnp.concatenate(changes))

    diagonal, tail = 1 / factor.pivots, factor.tail
    if plan.tail.size:
        tail = _dense_inverse(tail.T)
        diagonal = diagonal.at[plan.tail].set(jnp.diag(tail))
    found = jnp.concatenate([diagonal, jnp.zeros(plan.tail_start - plan.size), tail.ravel()])
    return _sweep(update, found, (plan.updates,), reverse=True)


def _gram(plan: Plan, rows: Array) -> Array:
    """The entries of `rows.T @ rows` that have slots."""
    ends, on_tail = rows.T[plan.edges], rows[:, plan.tail]
    parts = [
        jnp.sum(rows**2, axis=0), jnp.sum(ends[:, 0] * ends[:, 1], axis=-1), jnp.zeros(1),
        on_tail.T @ on_tail, rows[:, plan.border].T @ rows,
    ]  # fmt: skip
    return jnp.concatenate([part.ravel() for part in parts])


def inverse(plan: Plan, factor: Cholesky) -> Array:
    """The entries of the whole inverse that have slots."""
    found = inverse_inside(plan, factor)
    if plan.border.size:
        found = jnp.pad(found, (0, factor.loadings.size)) + _gram(plan, factor.loadings)
    return found if factor.downdates is None else found - _gram(plan, factor.downdates)
