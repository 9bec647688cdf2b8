"""Check the indices that come from data.

JAX clamps an index that is out of range when it reads, and drops it when it differentiates, so a
model with one-based codes would otherwise be fitted without complaint, and wrongly.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from jax.lax import GatherScatterMode

from bayesjax.errors import DataError, warn
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.running import quote_line
from bayesjax.graph.capture import body_of
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, ancestors, user_line

_RESHAPING = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}


def check_indices(outputs: Mapping[str, Node], arguments: Arguments) -> None:
    """Stop on an index out of range, and warn of negative codes, in any of these sites."""
    seen: set[Node] = set()
    for site, output in outputs.items():
        for node, indices, size in _lookups([output], {}, seen):
            _check(site, node, indices, size, arguments)


def _lookups(
    outputs: list[Node], outer: Mapping[Node, Node], seen: set[Node]
) -> Iterator[tuple[Node, np.ndarray, int]]:
    """Each lookup by data: its node, the indices as the user gave them, and the valid count."""
    for node in ancestors(outputs, seen.__contains__):
        if node in seen:
            continue
        seen.add(node)
        if body := body_of(node):
            operands = {inner: outer.get(n, n) for inner, n in body.operands.items()}
            yield from _lookups(body.outputs, operands, seen)
        for index, size in _indices(node):
            index = _as_given(index)
            index = outer.get(index, index)
            if not index.varies:
                yield node, value_of(index), size


def _indices(node: Node) -> list[tuple[Node, int]]:
    if node.op == "dynamic_slice":
        sizes = np.subtract(node.inputs[0].shape, node.shape) + 1
        return [pair for pair, n in zip(zip(node.inputs[1:], sizes), node.shape) if n == 1]
    if node.op == "gather":
        axes = node.params["dimension_numbers"].start_index_map
        fill = node.params["fill_value"]
        if fill is not None and np.isfinite(fill) and node.dtype.kind == "f":
            return []  # The user has said what an index out of range means.
        sizes = np.subtract(node.inputs[0].shape, node.params["slice_sizes"]) + 1
    elif node.op.startswith("scatter") and node.varies:
        axes = node.params["dimension_numbers"].scatter_dims_to_operand_dims
        sizes = np.array(node.shape)
    else:
        return []
    indices = node.inputs[1]
    if node.params["mode"] == GatherScatterMode.CLIP or not axes:
        return []
    if len(axes) == 1:
        return [(indices, sizes[axes[0]])]
    if indices.op == "concatenate" and len(indices.inputs) == len(axes):
        return [(part, sizes[axis]) for part, axis in zip(indices.inputs, axes)]
    return []


def _as_given(index: Node) -> Node:
    """An index before JAX reshaped it and counted its negative entries from the end."""
    while True:
        if index.op in _RESHAPING and index.inputs[0].dtype.kind in "iu":
            index = index.inputs[0]
        elif index.op == "select_n" and index.inputs[2].inputs[:1] == index.inputs[1:2]:
            index = index.inputs[1]
        else:
            return index


def _check(site: str, node: Node, indices: np.ndarray, size: int, arguments: Arguments) -> None:
    low, high = indices.min(initial=0), indices.max(initial=0)
    if low >= 0 and high < size:
        return
    outside = (indices >= size) | (indices < -size)
    row = int(np.argmax(outside if outside.any() else indices < 0))
    names = [name for name, array in arguments.arrays() if np.array_equal(array, indices)]
    line = user_line(node)
    found = (
        f"{f'`{names[0]}`' if names else 'An index array'} holds index {indices.flat[row]}"
        f"{f' in row {row}' if indices.ndim else ''}, and is used for site '{site}' on an axis of "
        f"size {size}{f' at {quote_line(*line)}' if line else ''}."
    )
    if outside.any():
        one_based = indices.min() >= 1 and high == size
        remedy = (
            "These look one-based: subtract 1." if one_based else "Correct the codes or the size."
        )
        raise DataError(f"{found} Indices run from 0 to {size - 1}. {remedy}")
    # Written-out positions, such as [0, -1], neither repeat nor come in as arguments.
    if indices.ndim and (names or np.unique(indices).size < indices.size):
        warn(
            f"{found} A negative index counts from the end, but pandas uses -1 for a missing "
            "category. If that is what it is, drop those rows or give them a code of their own."
        )
