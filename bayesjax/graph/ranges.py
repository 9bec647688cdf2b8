"""Interval arithmetic: bounds that hold for every element of a node, whatever the variables."""

from __future__ import annotations

import numpy as np

from bayesjax.graph.capture import custom_name
from bayesjax.graph.evaluate import ELEMENTWISE, MOVES, value_of
from bayesjax.graph.nodes import Node, ancestors, compact

type Range = tuple[float, float]

_ANY: Range = (-np.inf, np.inf)
_INCREASING = {"exp", "expm1", "logistic", "tanh", "erf", "atan", "max", "min", "add"}
_SELECTING = {"gather", "dynamic_slice", "reduce_max", "reduce_min", "pick", "stop_gradient"}
_KNOWN = {
    *MOVES, *_INCREASING, *_SELECTING, "abs", "cumprod", "cumsum", "custom_jvp_call", "div",
    "dot_general", "integer_pow", "mul", "neg", "pad", "pow", "reduce_sum", "select_n", "sqrt",
    "square", "sub",
}  # fmt: skip


def bounds(output: Node) -> Range:
    """The least and greatest values that the node can take, NaN aside."""
    found: dict[Node, Range] = {}
    with np.errstate(all="ignore"):
        for node in ancestors([output], lambda node: not node.varies or node.op not in _KNOWN):
            if not node.varies:
                values = compact(value_of(node))
                low, high = (values.min(), values.max()) if values.size else (0, 0)
            elif node.op in _KNOWN:
                low, high = _propagate(node, [found[child] for child in node.inputs])
            else:
                low, high = _ANY
            found[node] = (np.fmax(float(low), -np.inf), np.fmin(float(high), np.inf))
    return found[output]


def _product(left: Range, right: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in left for b in right]
    return min(corners), max(corners)


def _propagate(node: Node, inputs: list[Range]) -> Range:
    op, (low, high) = node.op, inputs[0]
    lows, highs = zip(*inputs)
    if op in MOVES or op == "pad":
        return min(lows), max(highs)
    if op in _SELECTING:
        return low, high
    if op in _INCREASING:
        return ELEMENTWISE[op](*lows), ELEMENTWISE[op](*highs)
    if op == "select_n":
        return min(lows[1:]), max(highs[1:])
    if op == "neg":
        return -high, -low
    if op == "sub":
        return low - highs[1], high - lows[1]
    if op == "mul":
        return _product(*inputs)
    if op == "custom_jvp_call":
        return (max(lows), np.inf) if custom_name(node).endswith("logaddexp") else _ANY
    even = op == "integer_pow" and node.params["y"] % 2 == 0
    signs = lows[:1] if op == "pow" else lows
    return (0.0, np.inf) if even or op in ("abs", "sqrt", "square") or min(signs) >= 0 else _ANY
