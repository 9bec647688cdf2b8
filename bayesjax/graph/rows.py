"""Find the computation that a graph repeats for each row, and rebuild it for other rows.

Whatever all rows share is left as it is, even if it reads every row, as a mean does. So the
rebuilt graph gives exactly the old value for each row that it keeps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bayesjax.graph.axes import RETRACED, TRAILING, Axes, input_axes, operation, resized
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


def narrowed(array: Any) -> Any:
    return array.astype(np.float32) if array.dtype == np.float64 else array


class Rows:
    """The row-wise part of the graph of some outputs, whose first axis runs over the rows.

    `leaves` are the data that differ by row. Raises `NotRowWise`.
    """

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.outputs = outputs
        self.leaves: list[Place] = []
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
                operands = zip(operation(node).inputs, axes)
                stack += [((child, own), None) for child, own in operands if own is not None]

    @property
    def nodes(self) -> list[Node]:
        """Those that vary and differ by row."""
        return [node for node, _ in self._steps]

    def columns(self) -> list[np.ndarray]:
        """The data of the leaves, each with the rows first."""
        return [np.moveaxis(value_of(node), axis, 0) for node, axis in self.leaves]

    def take(self, chosen: np.ndarray) -> list[Node]:
        """The outputs for the rows with these indices."""
        leaves = [owned(np.take(value_of(node), chosen, axis)) for node, axis in self.leaves]
        return self.rebuild(leaves, len(chosen))

    def rebuild(self, leaves: Sequence[Node], count: int, single: bool = False) -> list[Node]:
        """The outputs for `count` rows, from new leaves. With `single`, those are float32, and so
        is every real operation on them."""
        new = dict(zip(self.leaves, leaves))

        def typed(node: Node) -> Any:
            return np.dtype(np.float32) if single and node.dtype == np.float64 else node.dtype

        def shape(node: Node, axis: int) -> tuple[int, ...]:
            return (*node.shape[:axis], count, *node.shape[axis + 1 :])

        def read(node: Node, axis: int | None) -> Node:
            if axis is None:
                return apply(narrowed, node) if single else node
            if (node, axis) not in new:  # data that are the same in every row
                one = np.take(value_of(node), [0], axis).astype(typed(node))
                new[node, axis] = owned(np.broadcast_to(one, shape(node, axis)))
            return new[node, axis]

        for (node, axis), axes in self._steps.items():
            inputs = list(map(read, operation(node).inputs, axes))
            params: dict[str, Any] = {}
            if single and node.op == "dot_general":
                highest = (jax.lax.Precision.HIGHEST,) * 2  # A GPU's default keeps ten bits.
                params.update(preferred_element_type=typed(node), precision=highest)
            if node.op == "convert_element_type":
                params["new_dtype"] = typed(node)
            new[node, axis] = resized(node, inputs, shape(node, axis), typed(node), **params)
        return [read(node, 0) for node in self.outputs]
