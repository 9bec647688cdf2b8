"""Make nodes without tracing, which would cost a millisecond for each new shape.

An operand of an elementwise operation is a scalar or has the rank of the result, with length 1
along the axes that it is broadcast over.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from bayesjax.graph.axes import POINTWISE
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.keys import params_key
from bayesjax.graph.nodes import Node, compact, is_key, resident, rewrite, variable, varying
from bayesjax.graph.special import SPECIAL

_BROADCASTING = {
    *SPECIAL, "add", "and", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne", "or",
    "pow", "sub",
}  # fmt: skip
_PURE = {*POINTWISE, *MOVES, "cumsum", "dot_general", "gather", "reduce_sum"}
_REAL = np.dtype(np.float64)


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any = _REAL


def is_elementwise(node: Node) -> bool:
    """Whether it can be rebuilt on operands of other shapes."""
    return node.op in POINTWISE and node.size > 0 and not is_key(node.dtype)


def literal(number: float) -> Node:
    return resident(np.asarray(number, float), "literal")


def is_number(node: Node, number: float) -> bool:
    """Whether a node is data that equal this number throughout."""
    return not node.varies and bool(np.all(compact(value_of(node)) == number))


@cache
def _template(function: Callable[..., Any], types: tuple[Any, ...], **settings: Hashable) -> Node:
    """One use of a function of `lax`, whose parameters depend on the version of JAX."""
    return apply(function, *(variable(*pair) for pair in types), **settings)


def _moved(template: Node, node: Node, shape: tuple[int, ...], /, **params: Any) -> Node:
    return template.with_inputs([node], Type(shape, node.dtype), {**template.params, **params})


def placed_along(node: Node, shape: tuple[int, ...], axes: Sequence[int]) -> Node:
    """The node broadcast to a shape, in which its own axes are these."""
    if node.shape == shape:
        return node
    template = _template(lax.broadcast, (Type(()),), sizes=(2,))
    return _moved(template, node, shape, shape=shape, broadcast_dimensions=tuple(axes))


def spread(node: Node, shape: tuple[int, ...]) -> Node:
    return placed_along(node, shape, range(node.ndim))


def reshaped(node: Node, shape: tuple[int, ...]) -> Node:
    while node.shape != shape and node.op in ("reshape", "squeeze") and node.varies:
        node = node.inputs[0]
    if node.shape == shape:
        return node
    template = _template(lax.reshape, (Type((2, 2)),), new_sizes=(4,))
    return _moved(template, node, shape, new_sizes=shape)


def sliced(vector: Node, start: int, end: int) -> Node:
    template = _template(lax.slice, (Type((2,)),), start_indices=(0,), limit_indices=(1,))
    return _moved(template, vector, (end - start,), start_indices=(start,), limit_indices=(end,))


def summed(node: Node) -> Node:
    if node.size == 1:
        return reshaped(node, ())
    template = _template(lax.reduce_sum, (Type((2,)),), axes=(0,))
    return _moved(template, reshaped(node, (node.size,)), (), axes=(0,))


def like(node: Node, inputs: Sequence[Node]) -> Node:
    """An elementwise operation on other operands, with the shape that they broadcast to."""
    shapes = {child.shape for child in inputs}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if node.op not in _BROADCASTING:
        inputs = [spread(child, shape) for child in inputs]
    if tuple(inputs) == node.inputs and shape == node.shape:
        return node
    return node.with_inputs(inputs, Type(shape, node.dtype))


def op(function: Callable[..., Any], *operands: Node | float, **settings: Hashable) -> Node:
    """An elementwise primitive of `lax`, or a special function. Numbers become part of the code."""
    inputs = [x if isinstance(x, Node) else literal(x) for x in operands]
    return like(_template(function, tuple(Type((), x.dtype) for x in inputs), **settings), inputs)


def where(test: Node, then: Node | float, otherwise: Node | float) -> Node:
    return op(lax.select_n, test, otherwise, then)


def readers(outputs: Sequence[Node]) -> Counter[Node]:
    """How many operations that vary read each node. To be an output counts as one."""
    found = Counter(outputs)
    for node in varying(outputs):
        found.update(set(node.inputs))
    return found


def without_duplicates(outputs: Sequence[Node]) -> list[Node]:
    """The same graph, with one node for operations that are equal. Single numbers from the data
    stay apart, or new data would change the program."""
    seen: dict[Hashable, Node] = {}

    def rule(_: Node, node: Node) -> Node | None:
        if node.op == "literal":
            return seen.setdefault((node.dtype, node.value.tobytes()), node)
        if node.varies and node.op in _PURE:
            key = node.op, node.inputs, node.shape, node.dtype, params_key(node.params)
            return seen.setdefault(key, node)
        return None

    return rewrite(outputs, rule)
