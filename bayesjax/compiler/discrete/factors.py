"""Tables of log weights over the states of a few discrete unknowns, many tables to an array.

An unknown is one element of a discrete site, known by an integer label. Its states count from 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import Node


class Factors(NamedTuple):
    """Factor `i` is `table[..., rows[i]]`, with an axis for each unknown in `scopes[i]`."""

    table: Node
    rows: np.ndarray
    scopes: np.ndarray

    def select(self, which: np.ndarray) -> Factors:
        return Factors(self.table, self.rows[which], self.scopes[which])


def alike(patterns: np.ndarray) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """Each distinct row of a matrix, and the places where it occurs."""
    if not len(patterns):
        return
    differing = patterns[:, (patterns != patterns[0]).any(axis=0)]
    order = np.lexsort(differing.T) if differing.size else np.arange(len(patterns))
    breaks = np.flatnonzero(np.diff(differing[order], axis=0).any(axis=1)) + 1
    for places in np.split(order, breaks):
        yield tuple(patterns[places[0]].tolist()), places


def _as_range(index: np.ndarray) -> range | None:
    step = int(index[1] - index[0]) if len(index) > 1 else 1
    regular = step > 0 and (np.diff(index) == step).all()
    return range(int(index[0]), int(index[-1]) + 1, step) if regular else None


def _taken(table: Any, rows: Any) -> Any:
    return table.at[..., rows].get(mode="promise_in_bounds", unique_indices=True)


def take(table: Node, rows: np.ndarray) -> Node:
    """`table[..., rows]`, for rows that differ."""
    if not (run := _as_range(rows)):
        return apply(_taken, table, rows)
    bounds = {"start_index": run.start, "limit_index": run.stop, "stride": run.step}
    return apply(lax.slice_in_dim, table, **bounds, axis=table.ndim - 1)


def _padded(table: Any, places: range, count: int) -> Any:
    last = (places.start, count - 1 - places[-1], places.step - 1)
    return lax.pad(table, 0.0, [(0, 0, 0)] * (table.ndim - 1) + [last])


def _folded(table: Any, shape: tuple[int, int], axis: int) -> Any:
    return table.reshape(table.shape[:-1] + shape).sum(axis)


def _scattered(table: Any, targets: Any, count: int) -> Any:
    zeros = jnp.zeros((*table.shape[:-1], count))
    return zeros.at[..., targets].add(table, mode="promise_in_bounds")


def accumulate(table: Node, targets: np.ndarray, count: int) -> Node:
    """Add each `table[..., i]` into place `targets[i]` of `count`. Scatters are slow, so the
    regular patterns have their own code."""
    if places := _as_range(targets):
        return table if len(places) == count else apply(_padded, table, places=places, count=count)
    if len(targets) % count == 0:
        each, order = len(targets) // count, np.arange(count)
        if (targets.reshape(count, each) == order[:, None]).all():
            return apply(_folded, table, shape=(count, each), axis=-1)
        if (targets.reshape(each, count) == order).all():
            return apply(_folded, table, shape=(each, count), axis=-2)
    return apply(_scattered, table, targets, count=count)


def _aligned(table: Any, axes: tuple[int, ...], sizes: tuple[int, ...]) -> Any:
    missing = [(0, sizes[axis] - size, 0) for axis, size in zip(axes, table.shape)]
    if any(high for _, high, _ in missing):
        table = lax.pad(table, 0.0, [*missing, (0, 0, 0)])
    table = table.transpose(*np.argsort(axes), len(axes))
    return table.reshape(*(size if i in axes else 1 for i, size in enumerate(sizes)), -1)


def _added(tables: list[Any], shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(sum(tables[1:], tables[0]), shape)


def combine(
    factors: Sequence[tuple[Factors, np.ndarray]], members: np.ndarray, sizes: tuple[int, ...]
) -> tuple[Node, int]:
    """Tables over the unknowns in each row of `members`, of shape `(*sizes, rows)`, and how many
    arrays were added to make them. Each factor comes with the row that it is added to."""
    parts = []
    for group, targets in factors:
        positions = (group.scopes[:, :, None] == members[targets][:, None, :]).argmax(axis=-1)
        for axes, places in alike(positions):
            table = accumulate(take(group.table, group.rows[places]), targets[places], len(members))
            parts.append(apply(_aligned, table, axes=axes, sizes=sizes))
    return apply(_added, parts, shape=(*sizes, len(members))), len(parts)
