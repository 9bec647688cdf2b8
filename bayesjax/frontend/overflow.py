"""Find integer arithmetic in a graph that wraps around.

A bound on the size of each node clears almost every graph without evaluating anything. What it
cannot clear is computed again in floating point. A result that is out of range counts only if it is
used: JAX's own integer powers overflow in squares that they then discard.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.frontend.integers import out_of_range
from bayesjax.graph.capture import Body, apply
from bayesjax.graph.evaluate import MOVES, compute, evaluate, running_body
from bayesjax.graph.nodes import Node, ancestors, compact, is_key
from bayesjax.graph.program import Program, Scan, frontier

type Point = Mapping[Node, Any]

_ARITHMETIC = {
    "add", "convert_element_type", "cumprod", "cumsum", "dot_general", "integer_pow", "mul", "neg",
    "polynomial", "reduce_prod", "reduce_sum", "scatter-add", "square", "sub",
}  # fmt: skip
_PASSING = {*_ARITHMETIC, *MOVES, "select_n"}  # These can pass on a true value, as a float.
# Hashes and random number generators wrap around on purpose, and then take the bits apart.
_BITWISE = {"and", "bitcast_convert_type", "or", "shift_left", "shift_right_logical", "xor"}
_EXPONENT_BITS = 6  # all that JAX reads of an integer array of exponents
_FOLLOWED = 64  # steps of a loop, within which whatever doubles at each will overflow


class Wrapped(NamedTuple):
    """A node whose value has wrapped around, and the operation that then reads it."""

    node: Node
    reader: str


def _is_integer(node: Node) -> bool:
    return isinstance(node.dtype, np.dtype) and node.dtype.kind in "iu"


def _is_arithmetic(node: Node) -> bool:
    return node.op in _ARITHMETIC and _is_integer(node)


def largest(array: np.ndarray) -> float:
    """The greatest magnitude in an array, NaN aside."""
    ends = (extreme.reduce(compact(array), None, initial=0) for extreme in (np.fmin, np.fmax))
    return max(abs(float(end)) for end in ends)


def _power(base: float, exponent: float) -> float:
    return max(base, 1.0) ** exponent if exponent * math.log2(max(base, 1.0)) < 100 else math.inf


def _bound(node: Node, inputs: list[float]) -> float:
    """Of an integer node's magnitude, given those of its inputs."""
    count = max((child.size for child in node.inputs), default=node.size)
    match node.op:
        case "sub" | "neg" if node.dtype.kind == "u":
            return math.inf
        case "add" | "sub":
            return sum(inputs)
        case "mul":
            return math.prod(inputs)
        case "square" | "integer_pow":
            return _power(inputs[0], node.params.get("y", 2))
        case "reduce_sum" | "cumsum":
            return count * inputs[0]
        case "scatter-add":
            return inputs[0] + count * inputs[2]
        case "polynomial":
            return sum(size * _power(inputs[0], i) for i, size in enumerate(inputs[1:]) if size)
        case "reduce_prod" | "cumprod":
            return _power(inputs[0], count)
        case "dot_general":
            summed = node.params["dimension_numbers"][0][0]
            return math.prod(node.inputs[0].shape[axis] for axis in summed) * math.prod(inputs)
        case "iota" | "argmax" | "argmin":
            return count
        case "pow":
            return _power(inputs[0], inputs[1])
        case "shift_left":
            return inputs[0] * _power(2, inputs[1])
    return max(inputs, default=0.0)


def _bounds(
    order: Sequence[Node], given: Mapping[Node, float], wanted: Sequence[Node] = ()
) -> dict[Node, float]:
    """For the arithmetic and the `wanted` nodes, unless they depend on random bits or on a variable
    that is not given. Only those of integer nodes mean anything."""
    needed = set(ancestors([*wanted, *filter(_is_arithmetic, order)]))
    bounds = dict(given)
    for node in (node for node in order if node in needed and node.op != "variable"):
        if (node.dtype is not None and is_key(node.dtype)) or node.op.startswith("threefry"):
            continue
        if not all(child in bounds for child in node.inputs):
            continue
        is_rounded = node.op == "convert_element_type" and not _is_integer(node.inputs[0])
        if node.dtype is not None and not _is_integer(node):
            bounds[node] = 1.0
        elif not node.varies and (node.op in ("constant", "literal", "pick") or is_rounded):
            bounds[node] = largest(evaluate([node])[0])
        else:
            bounds[node] = _bound(node, [bounds[child] for child in node.inputs])
    return bounds


def _is_suspect(node: Node, bounds: Mapping[Node, float]) -> bool:
    if node not in bounds or not _is_arithmetic(node):
        return False
    changes_sign = node.op == "convert_element_type" and node.dtype.kind == "u"
    return changes_sign or not bounds[node] <= np.iinfo(node.dtype).max


class _Loop(NamedTuple):
    """A body, with the outer node of each integer variable that is known. `carries` gives the next
    value of those that a scan carries."""

    outputs: Sequence[Node]
    operands: dict[Node, Node]
    carries: dict[Node, Node]
    steps: range


def _loop(node: Node, body: Body, given: Mapping[Node, float]) -> _Loop:
    scan, operands, carries, steps = node.function, dict(body.operands), {}, range(1)
    if isinstance(scan, Scan):
        carried = [inner for inner in body.inputs if inner not in operands]
        operands = dict(zip(body.inputs, node.inputs[len(node.inputs) - len(body.inputs) :]))
        carries, steps = dict(zip(carried, body.outputs)), range(scan.length)
        steps = steps[::-1] if scan.reverse else steps
    known = {i: o for i, o in operands.items() if _is_integer(o) and (not o.varies or o in given)}
    while unknown := [i for i in carries if i in known and _is_unknown(carries[i], known)]:
        del known[unknown[0]]
    return _Loop(body.outputs, known, {i: carries[i] for i in carries if i in known}, steps)


def _carried_bounds(loop: _Loop, sizes: Mapping[Node, float]) -> dict[Node, float]:
    """Over all the steps of a loop. After the first few, each is taken to grow as a power of the
    step: anything faster has overflowed by then."""
    results, history = list(loop.carries.values()), [dict(sizes)]
    order = ancestors(results)
    for _ in loop.steps[:_FOLLOWED] if results else ():
        bounds, last = _bounds(order, history[-1], results), history[-1]
        history.append(
            last | {i: max(last[i], bounds.get(r, 0.0)) for i, r in loop.carries.items()}
        )
    doublings, halfway = math.log2(max(len(loop.steps) / _FOLLOWED, 1)), history[len(history) // 2]
    return {
        node: size * _power(size / max(halfway[node], 1.0), doublings) if size < math.inf else size
        for node, size in history[-1].items()
    }


def _loops(order: Sequence[Node], given: Mapping[Node, float]) -> list[_Loop]:
    """Those with arithmetic that may overflow."""
    found = []
    for loop in (_loop(node, body, given) for node in order if (body := running_body(node))):
        operands = loop.operands.items()
        sizes = {i: given[o] if o.varies else largest(evaluate([o])[0]) for i, o in operands}
        if may_overflow(loop.outputs, _carried_bounds(loop, sizes)):
            found.append(loop)
    return found


def may_overflow(outputs: Sequence[Node], sizes: Mapping[Node, float]) -> bool:
    """Whether any arithmetic could overflow, with variables of at most these magnitudes."""
    order = ancestors(outputs)
    bounds = _bounds(order, sizes)
    return any(n.varies and _is_suspect(n, bounds) for n in order) or bool(_loops(order, sizes))


def _in_floats(node: Node, inputs: list[np.ndarray]) -> np.ndarray:
    if node.op == "scatter-add":
        with jax.enable_x64():
            operand, indices, updates = inputs
            numbers = node.params["dimension_numbers"]
            return np.asarray(jax.lax.scatter_add(operand, indices.astype(int), updates, numbers))
    like, params = jax.ShapeDtypeStruct(node.shape, np.float64), dict(node.params)
    if "preferred_element_type" in params:
        params["preferred_element_type"] = np.dtype(float)
    return compute(Node(node.op, node.inputs, like, node.function, params), inputs)


def _drops_exponent_bits(node: Node, point: Point) -> bool:
    """Whether this is the last step of JAX's power by repeated squaring, with bits left over."""
    if node.op != "select_n" or not _is_integer(node) or node.inputs[-1].op != "mul":
        return False
    exponent = node.inputs[0]
    while exponent.op in ("broadcast_in_dim", "convert_element_type", "ne", "and"):
        exponent = exponent.inputs[0]
    shifted, shifts = exponent, 0
    while shifted.op == "shift_right_logical":
        shifted, shifts = shifted.inputs[0], shifts + 1
    if shifts != _EXPONENT_BITS - 1 or _is_unknown(node, point):
        return False
    left, square = evaluate([exponent, node.inputs[-1].inputs[1]], point)
    return bool(np.any((left > 1) & (square != 1) & (left < 2**32)))


def _wrapped(order: Sequence[Node], outputs: Sequence[Node], point: Point) -> Wrapped | None:
    """`order` holds the ancestors of the outputs."""
    bounds = _bounds(order, {node: largest(value) for node, value in point.items()})
    exact: dict[Node, np.ndarray] = {}  # the true values of the nodes that have wrapped around
    cause: dict[Node, Node] = {}
    for node in order:
        wrong = [child for child in node.inputs if child in exact]
        if wrong and (node.op not in _PASSING or not _is_integer(node) or _is_unknown(node, point)):
            if node.op not in _BITWISE:
                return Wrapped(cause[wrong[0]], node.op)
        elif wrong or _is_suspect(node, bounds):
            given = zip(node.inputs, evaluate(node.inputs, point))
            value = _in_floats(node, [exact.get(c, np.asarray(v, float)) for c, v in given])
            is_rounded = not _is_integer(node.inputs[-1])  # NaN there is for the checks of data.
            if out_of_range(np.nan_to_num(np.trunc(value)) if is_rounded else value, node.dtype):
                exact[node], cause[node] = value, cause[wrong[0]] if wrong else node
        if _drops_exponent_bits(node, point):
            return Wrapped(node, "")
    return next((Wrapped(cause[node], "") for node in outputs if node in exact), None)


def _reached(loop: _Loop, values: Mapping[Node, np.ndarray]) -> dict[Node, float]:
    """The magnitudes of a loop's integers, by running just those. Bounds alone may be far too wide,
    and it is slow to check every step."""
    sizes = {node: largest(value) for node, value in values.items()}
    if not loop.carries or len(loop.steps) <= _FOLLOWED:
        return _carried_bounds(loop, sizes)
    rows = [node for node, value in values.items() if value.ndim > node.ndim]
    fixed = [node for node in values if node not in loop.carries and node not in rows]
    outputs, inner = [*loop.carries.values(), *loop.carries], [*fixed, *loop.carries, *rows]
    lifted, count = frontier(outputs), len(loop.carries)
    body, reverse = Program(outputs, [*lifted, *inner]), loop.steps.step < 0
    scan = Scan(body, len(lifted) + len(fixed), count, len(loop.steps), reverse, 1)
    paths = evaluate(apply(scan, *lifted, *map(loop.operands.get, inner))[count:])
    return sizes | dict(zip(loop.carries, map(largest, paths)))


def _is_unknown(node: Node, point: Point) -> bool:
    return node.varies and any(n.op == "variable" and n not in point for n in ancestors([node]))


@np.errstate(all="ignore")
def find_overflow(outputs: Sequence[Node]) -> Wrapped | None:
    """The first overflow that the outputs depend on. Discrete variables are taken to be 1."""
    order = ancestors(outputs)
    discrete = [n for n in order if n.op == "variable" and n.dtype == np.int64]
    if found := _wrapped(order, outputs, {node: np.ones(node.shape, int) for node in discrete}):
        return found
    for loop in _loops(order, {}):
        values = dict(zip(loop.operands, evaluate(list(loop.operands.values()))))
        if not may_overflow(loop.outputs, _reached(loop, values)):
            continue
        stepped = [node for node, value in values.items() if value.ndim > node.ndim]
        inner = ancestors(loop.outputs)
        for step in loop.steps if stepped or loop.carries else [0]:
            point = values | {node: np.asarray(values[node][step]) for node in stepped}
            if found := _wrapped(inner, loop.outputs, point):
                return found
            values.update(zip(loop.carries, evaluate(list(loop.carries.values()), point)))
    return None
