"""Gathers whose indices are data: where each element comes from, and a cheaper way to fetch it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.graph.capture import apply, broadcast
from bayesjax.graph.evaluate import ELEMENTWISE, MOVES, value_of
from bayesjax.graph.nodes import Node, compact, owned, rewrite


def numbered(shape: Sequence[int]) -> np.ndarray:
    """The flat index of each element of an array."""
    return np.arange(math.prod(shape)).reshape(shape)


def flat_take(array: Any, index: Any) -> Any:
    """`array.flat[index]` in JAX, for indices that are known to be in range."""
    return array.ravel().at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def addresses(node: Node, indices: np.ndarray) -> np.ndarray:
    """The flat index in the operand of each element that a gather reads or a scatter writes,
    with indices that are out of range clamped."""
    operand = node.inputs[0].shape
    # The two operations name these differently, but list them in the same order.
    window, collapsed, indexed, batched, index_batched = node.params["dimension_numbers"]
    shape = node.shape if node.op == "gather" else node.inputs[2].shape
    outer = [axis for axis in range(len(shape)) if axis not in window]
    kept = [axis for axis in range(len(operand)) if axis not in (*collapsed, *batched)]
    grids = np.indices(shape, sparse=True)
    coordinates = {axis: grids[at] for axis, at in zip(kept, window)}
    coordinates.update({axis: grids[outer[at]] for axis, at in zip(batched, index_batched)})
    for column, axis in enumerate(indexed):
        offsets = coordinates.get(axis, np.zeros((), int))
        starts = np.expand_dims(compact(indices[..., column]).astype(int), tuple(window))
        coordinates[axis] = np.clip(starts, 0, operand[axis] - offsets.size) + offsets
    flat = sum(values * math.prod(operand[axis + 1 :]) for axis, values in coordinates.items())
    return np.broadcast_to(flat, shape)


def overrun(node: Node) -> tuple[int, int] | None:
    """An index that is out of range in a gather by data, and the size of its axis."""
    indices, operand = value_of(node.inputs[1]), node.inputs[0].shape
    for column, axis in enumerate(node.params["dimension_numbers"].start_index_map):
        values = compact(indices[..., column])
        low, high = int(values.min(initial=0)), int(values.max(initial=0))
        if low < 0 or high > operand[axis] - node.params["slice_sizes"][axis]:
            return (low - operand[axis] if low < 0 else high), operand[axis]
    return None


def reads_in_range(node: Node) -> bool:
    """Whether it is a gather by data, which neither clamps nor fills in."""
    return node.op == "gather" and not node.inputs[1].varies and not overrun(node)


def lookup_of(node: Node) -> tuple[Node, np.ndarray] | None:
    """A source and an index, if the node is `source.flat[index]` by a gather or a broadcast."""
    if not node.size or not node.inputs:
        return None
    if reads_in_range(node):
        return node.inputs[0], addresses(node, value_of(node.inputs[1]))
    if node.op not in MOVES or len(node.inputs) > 1:
        return None
    found = lookup_of(operand := node.inputs[0])
    if found is None and node.op == "broadcast_in_dim":
        found = operand, numbered(operand.shape)
    return found and (found[0], MOVES[node.op](node, found[1]))


def taken(source: Node, index: np.ndarray) -> Node:
    """`source.flat[index]`, for indices that are in range."""
    return apply(flat_take, source, owned(index.astype(np.int32 if source.size < 2**31 else int)))


def squeezed(array: np.ndarray) -> np.ndarray:
    """Cut to length 1 each axis along which the values do not change."""
    array = compact(array)
    for axis in range(array.ndim):
        first = array[(slice(None),) * axis + (slice(0, 1),)]
        array = first if (array == first).all() else array
    return array


class _Lookup(NamedTuple):
    """The array `base.flat[index]`."""

    base: Node
    positions: np.ndarray
    gathered: bool


def _transposed(base: Any, stored: tuple[int, ...], order: tuple[int, ...]) -> Any:
    return base.reshape(stored).transpose(order)


def fetched(source: Node, index: np.ndarray) -> Node:
    """As `taken`, but without a gather where the index only transposes the source."""
    if index.size == source.size:
        steps = [index[tuple(unit)] for unit in np.diag(np.greater(index.shape, 1).astype(int))]
        axes = np.argsort(np.negative(steps), kind="stable")
        stored, order = tuple(index.shape[i] for i in axes), tuple(np.argsort(axes).tolist())
        if np.array_equal(numbered(stored).transpose(order), index):
            return apply(_transposed, source, stored=stored, order=order)
    return taken(source, index)


def _filled(array: Any, shape: tuple[int, ...]) -> Any:
    return jnp.broadcast_to(array[(0,) * array.ndim], shape)


def _on_base(node: Node, lookups: Sequence[_Lookup | None]) -> _Lookup | None:
    """An elementwise function of equal lookups and numbers, applied before any are repeated."""
    uniform = [(n.size if n.varies else compact(value_of(n)).size) == 1 for n in node.inputs]
    first = next((found for found, flag in zip(lookups, uniform) if not flag), None)
    if first is None or first.base.size >= node.size:
        return None
    inputs, shape, positions = [], first.base.shape, first.positions
    for child, found, flag in zip(node.inputs, lookups, uniform):
        if flag:
            inputs.append(apply(_filled, child, shape=shape))
        elif found and found.base.shape == shape and np.array_equal(found.positions, positions):
            inputs.append(found.base)
        else:
            return None
    return first._replace(base=node.with_inputs(inputs, jax.ShapeDtypeStruct(shape, node.dtype)))


def shorten_lookups(outputs: Sequence[Node], keep: set[Node]) -> list[Node]:
    """Merge each run of gathers, moves and elementwise functions into one gather, as small as
    broadcasting allows: the derivative of a gather is a scatter, which is slow. Nodes in `keep`
    stay as they are."""
    known: dict[Node, _Lookup] = {}

    def rule(original: Node, node: Node) -> Node | None:
        if original in keep or not node.varies or not node.size or not node.inputs:
            return None
        lookups, found = [known.get(child) for child in original.inputs], None
        source, operand = lookups[0], node.inputs[0]
        if reads_in_range(node):
            index = addresses(node, value_of(node.inputs[1]))
            if source is not None:
                index = source.positions[np.unravel_index(compact(index), operand.shape)]
            base = source.base if source else operand
            found = _Lookup(base, np.broadcast_to(index, node.shape), True)
        elif node.op in MOVES and len(node.inputs) == 1:
            source = source or _Lookup(operand, numbered(operand.shape), False)
            found = source._replace(positions=MOVES[node.op](node, source.positions))
        elif node.op in ELEMENTWISE or node.op == "integer_pow":
            found = _on_base(node, lookups)
        if found is None:
            return None
        known[original] = found
        if not found.gathered:
            return None
        return broadcast(fetched(found.base, squeezed(found.positions)), node.shape)

    return rewrite(outputs, rule)
