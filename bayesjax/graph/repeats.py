"""Compute each distinct row once, where an input has only a few.

When a mixture is summed out, all rows are given the same component at a time. What the model
computes from the component alone, such as `cholesky(covariance[z])`, is then the same in every
row. Each operation here runs on the distinct slices of its inputs, and is spread over the rows
only where it meets something that differs by row. An operation without a rule runs as written.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.graph.axes import RETRACED, Axes, input_axes, operation, resized
from bayesjax.graph.capture import apply, custom_name, inline
from bayesjax.graph.evaluate import evaluate, slices_of, value_of
from bayesjax.graph.lookups import overrun
from bayesjax.graph.nested_repeats import RULES, Traced
from bayesjax.graph.nodes import Node, variable, varying
from bayesjax.graph.operations import is_guarded
from bayesjax.graph.patterns import Classes, Repeated, distinct_shape, firsts_of, joined, pattern_of
from bayesjax.graph.program import held_by

_WORTH_SHARING = 10**7  # elements, which NumPy computes in about the time that the search takes


def without_repeats(outputs: Sequence[Node], given: Mapping[Node, Repeated]) -> list[Node]:
    """The outputs, where some variables have the values `given`."""
    return [result.whole for result in _Walk(given)(outputs)]


def on_distinct(
    outputs: Sequence[Node], values: Mapping[Node, np.ndarray]
) -> tuple[list[Node], dict[Node, np.ndarray]]:
    """The outputs from smaller variables, which have one slice for all that are equal in `values`;
    and the values of those. Each is an array of integers, which may have further axes."""
    given, smaller = {}, {}
    for node, array in values.items():
        pattern = pattern_of(array)[: node.ndim]
        given[node] = Repeated.variable(node.shape, node.dtype, pattern)
        smaller[given[node].distinct] = firsts_of(array, pattern)
    return without_repeats(outputs, given), smaller


def evaluate_shared(outputs: Sequence[Node], point: Mapping[Node, Any]) -> list[Any]:
    """As `evaluate`, but a large array that the discrete variables select is computed once for each
    of their values. Row by row, a mixture's component may not fit in memory."""
    order = varying(outputs)
    discrete = [n for n in order if n.op == "variable" and n.dtype == np.int64 and n.size > 1]
    if discrete and sum(node.size for node in order) > _WORTH_SHARING:
        with contextlib.suppress(Exception):  # The model then runs as written.
            values = {n: np.broadcast_to(point[n], n.shape) for n in discrete}
            outputs, smaller = on_distinct(outputs, values)
            point = {**point, **smaller}
    return evaluate(outputs, point)


def _traced(function: Any, examples: Sequence[Repeated]) -> Traced:
    """A JAX function or a jaxpr, on arrays that repeat themselves as these do."""
    inputs = [Repeated.variable(x.shape, x.distinct.dtype, x.pattern) for x in examples]
    wholes = [variable(x.shape, x.distinct.dtype) for x in examples]
    nodes = apply(function, *wholes) if callable(function) else inline(function, wholes, "literal")
    return Traced(inputs, _Walk(dict(zip(wholes, inputs)))(nodes))


class _Walk:
    """Rebuilds what depends on the given variables. The rest is only searched for broadcasts."""

    def __init__(self, given: Mapping[Node, Repeated]) -> None:
        self._known, self._moving = dict[Node, Any](given), set(given)
        self._parents: dict[tuple[Node, ...], Node] = {}

    def __call__(self, outputs: Sequence[Node]) -> list[Repeated]:
        for node in varying(outputs):
            if node in self._known:
                continue
            if moves := not self._moving.isdisjoint(node.inputs):
                self._moving.add(node)
            if node.dtype is None:
                self._known[node] = self._inside(node)
            elif node.op == "pick" and (results := self._known[node.inputs[0]]):
                self._known[node] = results[node.params["index"]]
            elif moves:
                self._known[node] = self._step(node)
            else:
                found = self._step(node) if node.inputs else Repeated.plain(node)
                self._known[node] = Repeated(found.distinct, found.pattern, node.shape, node)
        return [self._read(node) for node in outputs]

    def _read(self, node: Node) -> Repeated:
        if node not in self._known:
            self._known[node] = Repeated.data(node)
        return self._known[node]

    def _inside(self, node: Node) -> list[Repeated] | None:
        """The results of an operation that holds a program, if that has repeats to leave out."""
        rule = RULES.get(type(node.function) if node.op == "call" else node.op)
        repeats = any(any(self._known[n].pattern) for n in node.inputs if n in self._moving)
        if not (rule and repeats) or custom_name(node) in RETRACED or is_guarded(held_by(node)):
            return None
        found = rule(node, [self._read(child) for child in node.inputs], _traced)
        return found and [Repeated(*parts) for parts in zip(*found)]

    def _step(self, node: Node) -> Repeated:
        operands = operation(node).inputs
        repeats = any(any(self._known[n].pattern) for n in operands if n.varies)
        if not node.size or not (repeats or node.op == "broadcast_in_dim"):
            wholes = [self._known[n].whole if n.varies else n for n in operands]
            return Repeated.plain(self._rebuilt(node, wholes, node.shape))
        inputs = [self._read(child) for child in operands]
        if node.op == "reshape":
            return inputs[0].reshaped(node.shape)
        if node.op in ("slice", "rev"):
            return _sliced(node, inputs[0])
        if node.op == "concatenate":
            return _concatenated(node, inputs)
        if node.op == "gather" and not operands[1].varies and not overrun(node):
            inputs = _looked_up(node, inputs[0])
        return self._aligned(node, inputs)

    def _aligned(self, node: Node, inputs: list[Repeated]) -> Repeated:
        lines = [input_axes(node, axis) for axis in range(node.ndim)]
        pattern, wanted = _lined_up(node, inputs, lines)
        shape = distinct_shape(node.shape, pattern)
        result = _with_one_matrix(node, inputs, wanted, lines, shape)
        result = result or self._rebuilt(node, list(map(Repeated.by, inputs, wanted)), shape)
        return Repeated(result, pattern, node.shape)

    def _rebuilt(self, node: Node, inputs: list[Node], shape: tuple[int, ...]) -> Node:
        whole = operation(node)
        if tuple(inputs) == whole.inputs and shape == node.shape:
            return node
        if whole is node or (shape != node.shape and custom_name(whole) in RETRACED):
            return resized(node, inputs, shape, node.dtype)
        parent = self._parents.setdefault((whole, *inputs), whole.with_inputs(inputs))
        return node.with_inputs([parent], jax.ShapeDtypeStruct(shape, node.dtype))


def _with_one_matrix(
    node: Node, inputs: list[Repeated], wanted: Any, lines: Any, shape: tuple[int, ...]
) -> Node | None:
    """One large product or solve in place of many small ones, if they all have the same matrix."""
    for side in {"dot_general": (0, 1), "triangular_solve": (0,)}.get(node.op, ()):
        for axis in np.argsort(shape)[::-1].tolist():
            line = lines[axis] or [None]
            own = None if None in line else inputs[side].pattern[line[side]]
            if own and len(own) == 1 < shape[axis]:
                wanted[side][line[side]] = own
                axes = tuple(None if index == side else a for index, a in enumerate(line))
                parts, params = map(Repeated.by, inputs, wanted), tuple(node.params.items())
                return apply(_sharing, *parts, op=node.function, params=params, axes=axes, out=axis)
    return None


def _sharing(*operands: Any, op: Any, params: Any, axes: Axes, out: int) -> Any:
    def one(*rows: Any) -> Any:
        given = [x if axis is None else jnp.expand_dims(x, axis) for x, axis in zip(rows, axes)]
        return op.bind(*given, **dict(params)).squeeze(out)

    return jax.vmap(one, axes, out)(*operands)


def _lined_up(
    node: Node, inputs: Sequence[Repeated], lines: Sequence[Axes | None]
) -> tuple[list[Classes | None], list[list[Classes | None]]]:
    """The pattern of a result, and those that its inputs must be given."""
    pattern: list[Classes | None] = [None] * node.ndim
    wanted: list[list[Classes | None]] = [[None] * len(part.shape) for part in inputs]
    for axis, line in enumerate(lines):
        if line is not None:
            places = [(i, own) for i, own in enumerate(line) if own is not None]
            pattern[axis] = joined([inputs[i].pattern[own] for i, own in places], node.shape[axis])
            for i, own in places:
                wanted[i][own] = pattern[axis]
    return pattern, wanted


def _indexed(array: Any, slices: tuple[slice, ...]) -> Any:
    return array[slices]


def _sliced(node: Node, array: Repeated) -> Repeated:
    slices = list(slices_of(node))
    for axis, classes in enumerate(array.pattern):
        if classes:
            array, slices[axis] = array.taken(axis, classes.codes[slices[axis]]), slice(None)
    result = apply(_indexed, array.distinct, slices=tuple(slices))
    return Repeated(result, array.pattern, node.shape)


def _concatenated(node: Node, inputs: list[Repeated]) -> Repeated:
    axis = node.params["dimension"]
    pattern, wanted = _lined_up(node, inputs, [input_axes(node, a) for a in range(node.ndim)])
    for part, own in zip(inputs, wanted):
        own[axis] = part.pattern[axis]
    parts = list(map(Repeated.by, inputs, wanted))
    starts = np.cumsum([0, *(part.shape[axis] for part in parts)])
    codes = np.concatenate([start + part.codes(axis) for start, part in zip(starts, inputs)])
    result = apply(lax.concatenate, parts, dimension=axis)
    return Repeated(result, pattern, node.shape).taken(axis, codes)


def _looked_up(gather: Node, operand: Repeated) -> list[Repeated]:
    """The inputs of a gather by data, changed to read the operand's distinct slices directly."""
    index, pattern, shape = value_of(gather.inputs[1]), list(operand.pattern), list(operand.shape)
    columns = list(np.moveaxis(index, -1, 0))
    for column, axis in enumerate(gather.params["dimension_numbers"].start_index_map):
        if (classes := pattern[axis]) and gather.params["slice_sizes"][axis] == 1:
            columns[column] = classes.codes[columns[column]]
            pattern[axis], shape[axis] = None, len(classes)
    if tuple(pattern) == operand.pattern:
        return [operand, Repeated.data(gather.inputs[1])]
    return [Repeated(operand.distinct, pattern, shape), Repeated.integers(np.stack(columns, -1))]
