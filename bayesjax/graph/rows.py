"""Find the computation that a graph repeats for each row, and rebuild it for other rows.

Whatever all rows share is left as it is, even if it reads every row, as a mean does. So the
rebuilt graph gives exactly the old value for each row that it keeps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bayesjax.graph.axes import RETRACED, TRAILING, Axes, input_axes, operation, resized_params
from bayesjax.graph.capture import apply, custom_name
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, owned

type Place = tuple[Node, int]  # a node, and its axis that runs over the rows


class NotRowWise(Exception):
    """An operation mixes the rows, or gives each row a parameter of its own."""


def _row_axes(node: Node, axis: int) -> Axes:
    """For each operand, its axis over the rows, or None if all rows share it. Factorisations and
    complex numbers stay as they are, since rows may be rebuilt in float32."""
    whole = operation(node)
    plain = whole is node or custom_name(whole) in RETRACED
    real = getattr(node.dtype, "kind", "") != "c" and whole.op not in TRAILING
    if not (plain and real) or (axes := input_axes(node, axis)) is None:
        raise NotRowWise
    return axes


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
        self._steps: dict[Place, Axes] = {}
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
                axes = _row_axes(node, axis)
                stack.append((place, axes))
                for child, child_axis in zip(operation(node).inputs, axes):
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
            inputs = list(map(read, operation(node).inputs, axes))
            if node.op == "pick":
                new[node, axis] = apply(RETRACED[custom_name(node.inputs[0])], *inputs)
                continue
            params = resized_params(node, _resized(node.shape, axis, count))
            if single and node.op == "dot_general":
                highest = (jax.lax.Precision.HIGHEST,) * 2  # A GPU's default keeps ten bits.
                params.update(preferred_element_type=typed(node), precision=highest)
            if node.op == "convert_element_type":
                params["new_dtype"] = typed(node)
            like = jax.ShapeDtypeStruct(_resized(node.shape, axis, count), typed(node))
            new[node, axis] = Node(node.op, inputs, like, node.function, params, node.source)
        return [read(node, 0) for node in self.outputs]
