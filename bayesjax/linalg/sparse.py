"""Factor, solve with and invert a sparse positive definite matrix, by an `ordering.Plan`.

Without its border the matrix is `A = L D L'`. With the border's rows `[B C]` and the Cholesky
factor `R` of `C - B A^-1 B'`, the inverse is `A^-1 + W'W`, where `W = R^-1 [-B A^-1, I]`. Each
routine is one loop over the plan's steps, so the code is as small for any pattern. Vectors are the
columns of a matrix.

A few *ties* `g` may each add `g g'`, which would fill the matrix. They take `V'V` off its inverse
(Woodbury's identity). The matrix may be singular without them, so one coordinate is *pinned* for
each by a little more on its diagonal. To release the pins again adds `U'U` to the inverse.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular
from scipy.linalg import qr

from bayesjax.linalg.ordering import Plan

_ROUNDING = 1e-13  # a smaller share of its diagonal entry leaves a pivot with no digits
_PIN = 1e-6  # of a diagonal entry: about half way to that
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
    releases: Any = None  # U
    readers: Any = None  # rows that turn a draw without ties into its share of each of V, then U


def blank(plan: Plan, ties: int = 0) -> Cholesky:
    """A factor of the right shapes."""
    size, tail, border = plan.size, plan.tail.size, plan.border.size
    shapes = [plan.tail_start - size, size, (tail,) * 2, (border,) * 2, (border, size), size, ()]
    low_rank = [(ties, size), (ties, size), (2 * ties, size)] if ties else []
    own, rest = ([np.broadcast_to(0.0, shape) for shape in part] for part in (shapes, low_rank))
    return Cholesky(*own, np.False_, *rest)  # type: ignore


def _take(array: Array, index: Array) -> Array:
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add(array: Array, index: Array, values: Array) -> Array:
    # The barrier ends all reading of the array before any writing, which lets XLA work in place.
    array, values = lax.optimization_barrier((array, values))
    return array.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _set(array: Array, index: Array, values: Any) -> Array:
    return array.at[index].set(values, mode="promise_in_bounds", wrap_negative_indices=False)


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
    return _set(vectors, plan.border, 0.0) if plan.border.size else vectors


def _solve_inside(plan: Plan, factor: Cholesky, vectors: Array) -> Array:
    vectors = _substitute(plan, factor, _off_border(plan, vectors), False) / factor.pivots[:, None]
    if plan.tail.size:
        tail = cho_solve((factor.tail.T, True), _take(vectors, plan.tail))
        vectors = _set(vectors, plan.tail, tail)
    return _substitute(plan, factor, vectors, True)


def _is_dense(plan: Plan) -> bool:
    """Whether the matrix is all border, which takes far less code."""
    return plan.border.size == plan.size


def _judged(factor: Cholesky, pivots: Array) -> Cholesky:
    sound = pivots > _ROUNDING * jnp.abs(factor.diagonal)
    log_det = jnp.sum(jnp.log(jnp.where(sound, pivots, np.nan)))
    return factor._replace(log_det=log_det, definite=~jnp.isnan(log_det))


def _dense_cholesky(plan: Plan, rows: Array) -> Cholesky:
    root = lax.linalg.cholesky(_take(rows.T, plan.border).T, symmetrize_input=False)
    spanning = (plan.border[:, None] == jnp.arange(plan.size)).astype(float)
    factor = blank(plan)._replace(
        pivots=np.ones(plan.size), border=root, diagonal=jnp.sum(rows * spanning, axis=0),
        loadings=solve_triangular(root, spanning, lower=True),
    )  # fmt: skip
    return _judged(jax.tree.map(jnp.asarray, factor), jnp.diag(root) ** 2 @ spanning)


def cholesky(plan: Plan, matrix: Array) -> Cholesky:
    slots, rows = matrix[: plan.border_start], matrix[plan.border_start :].reshape(-1, plan.size)
    if _is_dense(plan):
        return _dense_cholesky(plan, rows)
    slots = _eliminated(plan.updates, _set(slots, plan.border, 1.0))
    pivots = every_pivot = slots[: plan.size]
    tail = slots[plan.tail_start :].reshape(plan.tail.size, plan.tail.size)
    if plan.tail.size:
        # LAPACK stores by column, so these transposes spare copies rather than make them.
        tail = (tail + jnp.diag(_take(pivots, plan.tail))).T
        tail = lax.linalg.cholesky(tail, symmetrize_input=False).T
        every_pivot = _set(pivots, plan.tail, jnp.diag(tail) ** 2)
        pivots = _set(pivots, plan.tail, 1.0)
    unknown: Any = None
    multipliers = slots[plan.size : plan.tail_start - 1] / _take(pivots, plan.edges[:, 0].ravel())
    multipliers = jnp.append(multipliers, 0.0)
    factor = Cholesky(
        multipliers, pivots, tail, rows[:, :0], rows, diagonal_of(plan, matrix), unknown, unknown
    )
    if plan.border.size:
        solved = _solve_inside(plan, factor, rows.T)
        root = _take(rows.T, plan.border).T - rows @ solved
        root = lax.linalg.cholesky(root, symmetrize_input=False)
        spanning = _set(-solved, plan.border, jnp.eye(plan.border.size))
        loadings = solve_triangular(root, spanning.T, lower=True)
        factor = factor._replace(border=root, loadings=loadings)
        every_pivot = _set(every_pivot, plan.border, jnp.diag(root) ** 2)
    return _judged(factor, every_pivot)


def solve(plan: Plan, factor: Cholesky, vectors: Array) -> Array:
    found = jnp.zeros_like(vectors) if _is_dense(plan) else _solve_inside(plan, factor, vectors)
    for sign, rows in _low_rank(factor):
        found += sign * rows.T @ (rows @ vectors)
    return found


def _low_rank(factor: Cholesky) -> list[tuple[int, Array]]:
    """The rows whose products with themselves the inverse has beside `A^-1`, with their signs."""
    parts = [(1, factor.loadings), (-1, factor.downdates), (1, factor.releases)]
    return [(sign, rows) for sign, rows in parts if rows is not None and rows.size]


def diagonal_of(plan: Plan, matrix: Array) -> Array:
    return _take(matrix, plan.diagonal)


def enlarged(plan: Plan, matrix: Array, share: Array) -> Array:
    """With this share of the size of its diagonal added to that."""
    return _add(matrix, plan.diagonal, share * jnp.abs(diagonal_of(plan, matrix)))


def pins_of(ties: np.ndarray) -> np.ndarray:
    """A coordinate for each tie, such that together they hold what the ties do."""
    return qr(ties, mode="r", pivoting=True)[1][: len(ties)].astype(np.int32)


def with_ties(plan: Plan, matrix: Array, ties: Array, pins: Array) -> Cholesky:
    """The factor of the matrix plus `g g'` for each row of `ties`.

    The ties and then the releases are changes of rank one, each to what those before it left. The
    `readers` give the same changes to a square root of the inverse (Potter's).
    """
    count, slots = len(ties), _take(plan.diagonal, pins)
    weights = _PIN * jnp.abs(_take(matrix, slots))
    factor = cholesky(plan, _add(matrix, slots, weights))
    rows = jnp.vstack([ties, (pins[:, None] == jnp.arange(plan.size)) * jnp.sqrt(weights)[:, None]])
    signs = np.repeat([1.0, -1.0], count)

    def change(solved: Array, own: Any) -> tuple[Array, Any]:
        index, row, sign = own
        growth = 1 + sign * row @ solved[index]
        root = jnp.sqrt(jnp.where(growth > _ROUNDING / _PIN, growth, np.nan))
        vector = solved[index] / root
        return solved - sign * jnp.outer(rows @ vector, vector), (vector, row / (root + 1), root)

    given = np.arange(2 * count, dtype=np.uint32), rows, signs
    vectors, readers, roots = lax.scan(change, solve(plan, factor, rows.T).T, given)[1]
    log_det = factor.log_det + 2 * jnp.sum(jnp.log(roots))
    return factor._replace(
        log_det=log_det, definite=~jnp.isnan(log_det), downdates=vectors[:count],
        releases=vectors[count:], readers=readers,
    )  # fmt: skip


def correlate(plan: Plan, factor: Cholesky, noise: Array) -> Array:
    """Turn standard normal vectors into ones whose precision is the matrix."""
    if _is_dense(plan) and factor.readers is None:
        return factor.loadings.T @ _take(noise, plan.border)
    vectors = _off_border(plan, noise) * lax.rsqrt(factor.pivots)[:, None]
    if plan.tail.size:
        tail = solve_triangular(factor.tail.T, _take(noise, plan.tail), lower=True, trans="T")
        vectors = _set(vectors, plan.tail, tail)
    vectors = _substitute(plan, factor, vectors, True)
    if plan.border.size:
        vectors += factor.loadings.T @ _take(noise, plan.border)
    if factor.readers is None:
        return vectors
    changes = jnp.vstack([-factor.downdates, factor.releases]), factor.readers
    return lax.scan(lambda x, own: (x + jnp.outer(own[0], own[1] @ x), None), vectors, changes)[0]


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
        diagonal = _set(diagonal, plan.tail, jnp.diag(tail))
    found = jnp.concatenate([diagonal, jnp.zeros(plan.tail_start - plan.size), tail.ravel()])
    return _sweep(update, found, (plan.updates,), reverse=True)


def _gram(plan: Plan, left: Array, right: Array) -> Array:
    """The entries of `left @ right.T`, which is symmetric, that have slots."""
    parts = [
        jnp.sum(left * right, axis=1),
        jnp.sum(_take(left, plan.edges[:, 0]) * _take(right, plan.edges[:, 1]), axis=-1),
        jnp.zeros(1), _take(left, plan.tail) @ _take(right, plan.tail).T,
        _take(left, plan.border) @ right.T,
    ]  # fmt: skip
    return jnp.concatenate([part.ravel() for part in parts])


def inverse(plan: Plan, factor: Cholesky) -> Array:
    """The entries of the whole inverse that have slots."""
    if _is_dense(plan) and factor.readers is None:
        rows = _take(factor.loadings.T, plan.border) @ factor.loadings
        return jnp.pad(rows.ravel(), (plan.border_start, 0))
    found = inverse_inside(plan, factor)
    if not (parts := _low_rank(factor)):
        return found
    left = jnp.vstack([sign * rows for sign, rows in parts])
    right = jnp.vstack([rows for _, rows in parts])
    return jnp.pad(found, (0, factor.loadings.size)) + _gram(plan, left.T, right.T)
