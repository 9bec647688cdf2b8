"""Check the indices that come from data.

JAX clamps an index that is out of range when it reads, and drops it when it differentiates, so a
model with one-based codes would otherwise be fitted without complaint, and wrongly.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode

from bayesjax.frontend import containers
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.running import quote_line
from bayesjax.graph.evaluate import running_body, value_of
from bayesjax.graph.nodes import Node, ancestors, substitute, user_line, varying
from bayesjax.graph.repeats import evaluate_shared
from bayesjax.runtime.errors import DataError, warn

_RESHAPING = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"}


class _Lookup(NamedTuple):
    """`lenient` marks an operation that may be meant to ignore what is out of range."""

    indices: Node
    size: int
    lenient: bool = False


def check_indices(
    outputs: Iterable[tuple[str, Node]],
    arguments: Arguments,
    masks: Mapping[str, np.ndarray],
    point: Mapping[Node, Any] | None = None,
) -> None:
    """Stop on an index out of range, and warn of negative codes, in the unmasked rows of sites.
    With a `point` to try the model at, an index passes if the model discards what it reads."""
    outputs = list(outputs)
    seen: set[Node] = set()
    for site, output in outputs:
        for node, (index, size, lenient) in _lookups([output], {}, seen):
            if index.varies:
                continue
            indices = value_of(index)
            low, high = indices.min(initial=0), indices.max(initial=0)
            if (low >= 0 and high < size) or (lenient and not _is_one_based(indices, size)):
                continue
            is_outside = high >= size or low < -size
            if is_outside and point and _is_discarded(node, [n for _, n in outputs], point):
                continue
            counted = masks[site] if site in masks and masks[site].shape == indices.shape else True
            _check(site, node, indices, counted, size, arguments)


def varying_indices(outputs: list[Node]) -> list[tuple[Node, int]]:
    """The indices that depend on variables, each with the size of the axis that it runs along."""
    return [(index, size) for _, (index, size, _) in _lookups(outputs, {}, set()) if index.varies]


def _is_discarded(lookup: Node, outputs: list[Node], point: Mapping[Node, Any]) -> bool:
    """Whether the outputs are the same with NaN for what is out of range, as they are in
    `jnp.where(known, effect[group], 0)`."""
    if lookup.op != "gather" or lookup.dtype.kind != "f" or lookup not in varying(outputs):
        return False
    params = {**lookup.params, "mode": GatherScatterMode.FILL_OR_DROP, "fill_value": np.nan}
    filled = Node("gather", lookup.inputs, lookup, lookup.function, params)
    spoilt = substitute(outputs, {node: node for node in point} | {lookup: filled})
    pairs = [(old, new) for old, new in zip(outputs, spoilt) if old is not new]
    values = (evaluate_shared(pair, point) for pair in pairs)
    return all(np.isfinite(old).all() and np.array_equal(old, new) for old, new in values)


def _is_one_based(indices: np.ndarray, size: int) -> bool:
    return bool(indices.size > 1 and indices.min() == 1 and indices.max() == size)


def _lookups(
    outputs: list[Node], outer: Mapping[Node, Node], seen: set[Node]
) -> Iterator[tuple[Node, _Lookup]]:
    """Each lookup, with the indices as the user gave them."""
    for node in ancestors(outputs, seen.__contains__):
        if node in seen:
            continue
        seen.add(node)
        if body := running_body(node):
            operands = {inner: outer.get(n, n) for inner, n in body.operands.items()}
            yield from _lookups(body.outputs, operands, seen)
        for lookup in _indices(node):
            index = _as_given(lookup.indices)
            if outer and index.op == "dynamic_slice":  # a loop that reads them one at a time
                index = index.inputs[0]
            yield node, lookup._replace(indices=outer.get(index, index))


def _indices(node: Node) -> list[_Lookup]:
    if node.op == "dynamic_slice":
        pairs = zip(node.inputs[1:], node.inputs[0].shape, node.shape)
        return [_Lookup(start, size) for start, size, length in pairs if length == 1]
    if node.op == "eq" and node.inputs[0].dtype.kind == "i":  # as in `one_hot`
        codes, positions = map(_as_given, node.inputs)
        counting = positions.op == "iota" and positions.size == max(positions.shape)
        return [_Lookup(codes, positions.size, lenient=True)] if counting else []
    if node.op == "gather":
        axes, fill = node.params["dimension_numbers"].start_index_map, node.params["fill_value"]
        # With a finite filling, the user has said what an index out of range means.
        lenient = fill is not None and np.isfinite(fill) and node.dtype.kind == "f"
        sizes = np.subtract(node.inputs[0].shape, node.params["slice_sizes"]) + 1
    elif node.op.startswith("scatter"):
        axes = node.params["dimension_numbers"].scatter_dims_to_operand_dims
        sizes, lenient = np.array(node.shape), not node.varies  # `jnp.unique` drops on purpose.
    else:
        return []
    indices = node.inputs[1]
    lenient = lenient or node.params["mode"] == GatherScatterMode.CLIP
    parts = indices.inputs if len(axes) > 1 and indices.op == "concatenate" else [indices]
    if len(parts) != len(axes):
        return []
    return [_Lookup(part, sizes[axis], bool(lenient)) for part, axis in zip(parts, axes)]


def _as_given(index: Node) -> Node:
    """An index before JAX reshaped it and counted its negative entries from the end."""
    while True:
        if index.op in _RESHAPING and index.inputs[0].dtype.kind in "iu":
            index = index.inputs[0]
        elif index.op == "select_n" and index.inputs[2].inputs[:1] == index.inputs[1:2]:
            index = index.inputs[1]
        else:
            return index


def _check(
    site: str, node: Node, indices: np.ndarray, counted: Any, size: int, arguments: Arguments
) -> None:
    outside, negative = ((indices >= size) | (indices < -size)) & counted, (indices < 0) & counted
    if not (outside.any() or negative.any()):
        return
    row = int(np.argmax(outside if outside.any() else negative))
    names = [name for name, array in arguments.arrays() if np.array_equal(array, indices)]
    line = user_line(node)
    found = (
        f"{f'`{names[0]}`' if names else 'An index array'} holds index {indices.flat[row]}"
        f"{f' in row {row}' if indices.ndim else ''}, and is used for site '{site}' on an axis of "
        f"size {size}{f' at {quote_line(*line)}' if line else ''}."
    )
    if outside.any():
        one_based = indices.min() >= 1 and indices.max() == size
        remedy = (
            "These look one-based: subtract 1." if one_based else "Correct the codes or the size."
        )
        column = containers.as_series(arguments.columns[names[0]]) if names else None
        if containers.is_categorical(column) and np.unique(indices).size <= size:
            remedy = (
                "Some of its categories have no rows, and `nunique()` does not count those. Count "
                "its categories, or drop the unused ones with `.cat.remove_unused_categories()`."
            )
        raise DataError(f"{found} Indices run from 0 to {size - 1}. {remedy}")
    # Written-out positions, such as [0, -1], neither repeat nor come in as arguments.
    if indices.ndim and (names or np.unique(indices).size < indices.size):
        warn(
            f"{found} A negative index counts from the end, but pandas uses -1 for a missing "
            "category. If that is what it is, drop those rows or give them a code of their own."
        )
