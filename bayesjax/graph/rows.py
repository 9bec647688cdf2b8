"""Find the computation that a graph repeats for each row, and rebuild it for other rows.

Whatever all rows share is left as it is, even if it reads every row, as a mean does. So the
rebuilt graph gives exactly the old value for each row that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from bayesjax.graph.capture import apply, custom_name
from bayesjax.graph.evaluate import ELEMENTWISE, value_of
from bayesjax.graph.nodes import Node, owned

type Place = tuple[Node, int]  # a node, and its axis that runs over the rows

_ELEMENTWISE = {*ELEMENTWISE, "integer_pow", "erf_inv", "asinh", "atanh", "atan2", "clamp"}
# A function with a custom derivative has its shapes built in, and so must be traced again.
_CUSTOM: dict[str, Callable[..., Any]] = {
    "logaddexp": jnp.logaddexp, "_logaddexp": jnp.logaddexp,
    "relu": jax.nn.relu, "xlog1py": special.xlog1py, "xlogy": special.xlogy,
}  # fmt: skip
_SHAPE_PARAMETERS = {"broadcast_in_dim": "shape", "reshape": "new_sizes", "slice": "limit_indices"}


class NotRowWise(Exception):
    """An operation mixes the rows, or gives each row a parameter of its own."""


def _operands(node: Node) -> tuple[Node, ...]:
    return node.inputs[0].inputs if node.op == "pick" else node.inputs


def _without(ndim: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def _input_axes(node: Node, axis: int) -> list[int | None]:
    """For each operand, its axis over the rows, or None if all rows share it."""
    op, params, inputs, count = node.op, node.params, _operands(node), node.shape[axis]
    if op in _ELEMENTWISE or (op == "pick" and custom_name(node.inputs[0]) in _CUSTOM):
        return [axis if n.ndim == node.ndim and n.shape[axis] == count else None for n in inputs]
    if op == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        spread = axis not in kept or inputs[0].shape[kept.index(axis)] != count
        return [None if spread else kept.index(axis)]
    if op == "transpose":
        return [params["permutation"][axis]]
    if op == "squeeze" or (op.startswith("reduce_") and "axes" in params):
        return [_without(inputs[0].ndim, params.get("axes", params.get("dimensions")))[axis]]
    if op == "reshape" and params["dimensions"] is None:
        for old, size in enumerate(inputs[0].shape):
            if size == count and np.prod(inputs[0].shape[:old]) == np.prod(node.shape[:axis]):
                return [old]
    if op in ("slice", "concatenate") and all(n.shape[axis] == count for n in inputs):
        return [axis] * len(inputs)
    if op in ("cumsum", "cumprod") and axis != params["axis"]:
        return [axis]
    if op == "stack" and axis != params["axis"]:
        return [axis - (axis > params["axis"])] * len(inputs)
    if op == "dot_general":
        (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
        left = [[a, None] for a in _without(inputs[0].ndim, (*left_sum, *left_batch))]
        right = [[None, a] for a in _without(inputs[1].ndim, (*right_sum, *right_batch))]
        return [*map(list, zip(left_batch, right_batch)), *left, *right][axis]
    if op == "gather" and axis not in (numbers := params["dimension_numbers"]).offset_dims:
        index_axis = _without(node.ndim, numbers.offset_dims).index(axis)
        paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
        return [paired.get(index_axis), index_axis]
    raise NotRowWise


def _resized(shape: Sequence[int], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], count, *shape[axis + 1 :])


class Rows:
    """The row-wise part of the graph of some outputs, whose first axis runs over the rows.

    `leaves` are the data that differ by row, and `shared` the nodes that all rows read.
    Raises `NotRowWise`.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = outputs
        self.leaves: list[Place] = []
        self.shared: dict[Node, None] = {}
        self._steps: dict[Place, list[int | None]] = {}
        stack: list[tuple[Place, Any]] = [((node, 0), None) for node in outputs]
        seen: set[Place] = set()
        while stack:
            place, axes = stack.pop()
            node, axis = place
            if axes is not None:
                self._steps[place] = axes
            elif place not in seen:
                seen.add(place)
                if not node.varies:
                    if value_of(node).strides[axis]:
                        self.leaves.append(place)
                    continue
                axes = _input_axes(node, axis)
                stack.append((place, axes))
                for child, child_axis in zip(_operands(node), axes):
                    if child_axis is None:
                        self.shared[child] = None
                    else:
                        stack.append(((child, child_axis), None))

    def columns(self) -> list[np.ndarray]:
        """The data of the leaves, each with the rows first."""
        return [np.moveaxis(value_of(node), axis, 0) for node, axis in self.leaves]

    def take(self, chosen: np.ndarray) -> list[Node]:
        """The outputs for the rows with these indices."""
        leaves = [owned(np.take(value_of(node), chosen, axis)) for node, axis in self.leaves]
        return self.rebuild(leaves, len(chosen), lambda node: node)

    def rebuild(
        self,
        leaves: Sequence[Node],
        count: int,
        share: Callable[[Node], Node],
        single: bool = False,
    ) -> list[Node]:
        """The outputs for `count` rows, from new leaves and from `share` of each shared node.
        With `single`, those are float32, and so is every real operation on them."""
        new = dict(zip(self.leaves, leaves))

        def typed(node: Node) -> Any:
            return np.dtype(np.float32) if single and node.dtype == np.float64 else node.dtype

        def read(node: Node, axis: int | None) -> Node:
            if axis is None:
                return share(node)
            if (node, axis) not in new:  # data that are the same in every row
                one = np.take(value_of(node), [0], axis).astype(typed(node))
                new[node, axis] = owned(np.broadcast_to(one, _resized(node.shape, axis, count)))
            return new[node, axis]

        for (node, axis), axes in self._steps.items():
            inputs = list(map(read, _operands(node), axes))
            if node.op == "pick":
                new[node, axis] = apply(_CUSTOM[custom_name(node.inputs[0])], *inputs)
                continue
            params = dict(node.params)
            if name := _SHAPE_PARAMETERS.get(node.op):
                params[name] = _resized(params[name], axis, count)
            if single and node.op == "dot_general":
                highest = (jax.lax.Precision.HIGHEST,) * 2  # A GPU's default keeps ten bits.
                params.update(preferred_element_type=typed(node), precision=highest)
            if node.op == "convert_element_type":
                params["new_dtype"] = typed(node)
            like = jax.ShapeDtypeStruct(_resized(node.shape, axis, count), typed(node))
            new[node, axis] = Node(node.op, inputs, like, node.function, params, node.source)
        return [read(node, 0) for node in self.outputs]
