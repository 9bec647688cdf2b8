"""Which axes of a graph run over the same things, position by position, and the data they meet.

Two axes are joined where an operation pairs their positions: elementwise, through a move, or as the
two sides of a product. An axis along which an array only repeats itself joins nothing, since a
broadcast scale may serve two sets of groups that have the same size by chance.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.graph.axes import Axes, input_axes, operation
from bayesjax.graph.capture import custom_name
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node, compact, is_key, varying

type Key = Hashable  # `(node, axis)`, or whatever else the caller joins to those


class Meeting(NamedTuple):
    """An `axis` of some data lies along `key`."""

    key: Key
    data: Node
    axis: int


class Lookup(NamedTuple):
    """The positions along `key` are picked by one `column` of the last axis of some data."""

    key: tuple[Node, int]
    indices: Node
    column: int


class Part(NamedTuple):
    """Position `i` of `result`, from `start` to `stop`, is position `i + shift` of `operand`."""

    result: Key
    operand: Key
    start: int
    stop: int
    shift: int


def _paired(node: Node, axis: int) -> Axes | None:
    """As `input_axes`. A library's function with a derivative of its own, such as a softmax, may
    mix positions but keeps their meaning, unless it is one of matrices."""
    whole = operation(node)
    if (found := input_axes(node, axis)) is not None or not custom_name(whole):
        return found
    is_square = node.ndim > 1 and node.shape[-1] == node.shape[-2]
    keeps_shape = {child.shape for child in whole.inputs} - {()} == {node.shape}
    if is_square or not keeps_shape:
        return None
    return [axis if child.ndim else None for child in whole.inputs]


class Alignment:
    """The joined axes of the nodes that vary. Its lists are in the order of computation."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.meetings: list[Meeting] = []
        self.lookups: list[Lookup] = []
        self.parts: list[Part] = []
        self._parents: dict[Key, Key] = {}
        self._changing: dict[Key, bool] = {}
        for node in varying(outputs):
            for axis in range(node.ndim if node.size else 0):
                self._follow(node, axis)
            if node.op == "dot_general":
                self._contract(node)
            elif node.op == "gather" or node.op.startswith("scatter"):
                self._look_up(node)
            elif node.op in ("concatenate", "slice"):
                self._divide(node)

    def root(self, key: Key) -> Key:
        """One key for all that are joined."""
        while (parent := self._parents.get(key, key)) != key:
            self._parents[key] = key = self._parents.get(parent, parent)
        return key

    def join(self, first: Key, second: Key) -> None:
        self._parents[self.root(first)] = self.root(second)

    def attach(self, key: Key, node: Node, axis: int) -> None:
        """Lay an axis of any node along `key`."""
        if node.varies:
            self.join(key, (node, axis))
        else:
            self.meetings.append(Meeting(key, node, axis))

    def changes(self, node: Node, axis: int) -> bool:
        """Whether the node may have different values along this axis."""
        if (node, axis) not in self._changing and not node.varies:
            is_data = node.size > 1 and not is_key(node.dtype)
            rows = np.moveaxis(compact(evaluate([node])[0]), axis, 0) if is_data else np.zeros(1)
            # A few rows mostly settle it.
            samples = rows[:: 1 + len(rows) // 16], rows
            self._changing[node, axis] = any((own != rows[:1]).any() for own in samples)
        return self._changing.get((node, axis), False)

    def _follow(self, node: Node, axis: int) -> None:
        axes = None if node.op == "variable" else _paired(node, axis)
        self._changing[node, axis] = axes is None
        for child, own in zip(operation(node).inputs, axes or ()):
            if own is not None and self.changes(child, own):
                self._changing[node, axis] = True
                self.attach((node, axis), child, own)

    def _contract(self, node: Node) -> None:
        for axes in zip(*node.params["dimension_numbers"][0]):
            (first, axis), (second, other) = sorted(
                zip(node.inputs, axes), key=lambda side: not side[0].varies
            )
            if self.changes(first, axis) and (not second.varies or self.changes(second, other)):
                self.attach((first, axis), second, other)

    def _look_up(self, node: Node) -> None:
        """A gather picks from its operand, and a scatter picks places in its result."""
        table, indices = node.inputs[0] if node.op == "gather" else node, node.inputs[1]
        if table.varies and not indices.varies:
            for column, axis in enumerate(node.params["dimension_numbers"][2]):
                if node.op != "gather" or node.params["slice_sizes"][axis] == 1:
                    self.lookups.append(Lookup((table, axis), indices, column))

    def _divide(self, node: Node) -> None:
        if node.op == "concatenate":
            axis, stop = node.params["dimension"], 0
            for child in node.inputs:
                start, stop = stop, stop + child.shape[axis]
                if child.varies and self.changes(child, axis):
                    self.parts.append(Part((node, axis), (child, axis), start, stop, -start))
            return
        whole, strides = node.inputs[0], node.params["strides"] or [1] * node.ndim
        for axis, (size, start) in enumerate(zip(node.shape, node.params["start_indices"])):
            if size < whole.shape[axis] and strides[axis] == 1 and self.changes(whole, axis):
                self.parts.append(Part((node, axis), (whole, axis), 0, size, start))
