"""How a node depends on some variables: linearly, as a polynomial, or in some other way."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.nodes import Node, compact, rewrite, varying

SUMS = {"add", "add_any", "sub", "concatenate", "stack", "pad"}
PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_LINEAR = {
    *MOVES, *SUMS, "cumsum", "neg", "reduce_sum", "reduce_window_sum", "split", "unstack", "pick",
    "tile",
}  # fmt: skip
# The inputs that must not depend on the variables, for the result to be linear in the others.
_FIXED = {
    "div": slice(1, 2), "gather": slice(1, 2), "dynamic_slice": slice(1, None),
    "scatter": slice(1, 2), "scatter-add": slice(1, 2), "dynamic_update_slice": slice(2, None),
    "select_n": slice(0, 1), "triangular_solve": slice(0, 1),
}  # fmt: skip
_SCALING = {*PRODUCTS, "div", "triangular_solve"}


def is_linear(node: Node, moving: Collection[Node]) -> bool:
    """Whether a node's operation is affine in those of its inputs that are among `moving`."""
    flags = [child in moving for child in node.inputs]
    if node.op in _FIXED:
        return not any(flags[_FIXED[node.op]])
    return node.op in _LINEAR or (node.op in PRODUCTS and sum(flags) == 1)


class Degree(NamedTuple):
    """The degree of a polynomial, infinite for anything else, and whether other variables scale
    its leading term."""

    power: float
    scaled: bool


def degree(outputs: Sequence[Node], variables: Collection[Node]) -> Degree:
    """The highest degree of the outputs in these variables."""
    found: dict[Node, Degree] = {}
    for node in varying(outputs):
        inputs = [found[child] for child in node.inputs if child in found]
        if node in variables:
            found[node] = Degree(1, False)
        elif not inputs:
            continue
        elif is_linear(node, found):
            others = any(child.varies and child not in found for child in node.inputs)
            power, scaled = max(inputs)
            found[node] = Degree(power, scaled or (others and node.op in _SCALING))
        elif node.op in PRODUCTS:
            found[node] = Degree(sum(d.power for d in inputs), any(d.scaled for d in inputs))
        elif node.op == "square" or (node.op == "integer_pow" and node.params["y"] > 0):
            found[node] = inputs[0]._replace(power=inputs[0].power * node.params.get("y", 2))
        else:
            found[node] = Degree(math.inf, False)
    return max(found.get(node, Degree(0, False)) for node in outputs)


_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0, "cholesky": 0.5}


def homogeneity(output: Node, variable: Node) -> float:
    """The power `p` for which scaling the variable by `t` scales the output by `t**p`, or NaN."""
    found = {variable: 1.0}
    for node in varying([output]):
        if node is variable or found.keys().isdisjoint(node.inputs):
            continue
        powers, last = [found.get(child, 0.0) for child in node.inputs], node.inputs[-1]
        if node.op in PRODUCTS:
            found[node] = sum(powers)
        elif node.op in ("div", "triangular_solve"):
            found[node] = (powers[0] - powers[1]) * (1 if node.op == "div" else -1)
        elif node.op in _POWERS or node.op == "integer_pow":
            found[node] = powers[0] * _POWERS.get(node.op, node.params.get("y", 0))
        elif node.op == "pow" and not last.varies and compact(value_of(last)).size == 1:
            found[node] = powers[0] * float(value_of(last).flat[0])
        else:  # Whatever is joined or added must scale alike, as zeros do.
            values = list(node.inputs)
            del values[_FIXED.get(node.op, slice(0))]
            own = {found.get(n, 0.0) for n in values if n.varies or compact(value_of(n)).any()}
            found[node] = own.pop() if len(own) == 1 and is_linear(node, found) else math.nan
    return found.get(output, 0.0)


def tested_for_finiteness(test: Node) -> list[Node] | None:
    """The values that a test compares with NaN and infinity, if it does nothing else."""
    if not test.varies:
        return [] if np.all(compact(value_of(test))) else None
    if test.op in ("and", "broadcast_in_dim", "reduce_and"):
        parts = [tested_for_finiteness(part) for part in test.inputs]
        return None if None in parts else [value for part in parts for value in part or ()]
    if test.op not in ("eq", "ne", "is_finite"):
        return None
    value, other = test.inputs[0], test.inputs[-1]
    if test.op == "ne":
        return [value] if not other.varies and np.isinf(compact(value_of(other))).all() else None
    return [value] if value is other else None


def without_guards(outputs: Sequence[Node]) -> list[Node]:
    """Drop NumPyro's tests that a real value is finite, which hide the algebra behind them."""

    def rule(_: Node, node: Node) -> Node | None:
        if node.op != "select_n" or not node.inputs[0].varies or node.inputs[1].varies:
            return None
        test, otherwise = node.inputs[:2]
        guard = tested_for_finiteness(test) and np.all(compact(value_of(otherwise)) == -np.inf)
        return node.inputs[2] if guard else None

    return rewrite(outputs, rule)
