"""Keep derivatives finite where a log density is minus infinity.

An impossible state has weight zero in a sum over states, but the chain rule multiplies that zero
by the infinite slope of, say, `log` at 0. So each operation that could meet such a point is made
constant there. Values do not change, and XLA removes the selections from their computation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.graph.axes import operation
from bayesjax.graph.capture import apply, custom_name
from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.nodes import Node, compact, rewrite

# Each of these is regular if the input at this position is positive.
_SINGULAR = {"div": 1, "lgamma": 0, "log": 0, "log1p": 0, "pow": 0, "rsqrt": 0, "sqrt": 0}
_CURVED = {*_SINGULAR, "exp", "expm1", "integer_pow", "logistic", "mul", "square"}
_KEEPS_SIGN = {*MOVES, "add", "div", "dynamic_slice", "gather", "mul", "reduce_sum", "sqrt"}


def _is_regular(result: Any, *inputs: Any) -> Any:
    regular = jnp.isfinite(result)
    for value in inputs:
        regular &= jnp.isfinite(value)
    return regular


def _and_nonzero(regular: Any, value: Any) -> Any:
    return regular & (value != 0)


def _frozen_unless(regular: Any, value: Any) -> Any:
    value = jnp.broadcast_to(value, regular.shape)
    return lax.select(regular, value, lax.stop_gradient(value))


def _guarded(node: Node) -> Node:
    regular = apply(_is_regular, node, *node.inputs)
    if node.op in ("sqrt", "pow"):
        regular = apply(_and_nonzero, regular, node.inputs[0])
    inputs = [apply(_frozen_unless, regular, n) if n.varies else n for n in node.inputs]
    return apply(_frozen_unless, regular, node.with_inputs(inputs))


def _xlogy(x: Any, y: Any) -> Any:
    return x * jnp.log(jnp.where((x != 0) | ((y > 0) & (y < jnp.inf)), y, 1.0))


def _xlog1py(x: Any, y: Any) -> Any:
    return x * jnp.log1p(jnp.where((x != 0) | ((y > -1) & (y < jnp.inf)), y, 0.0))


def _written_out(_: Node, node: Node) -> Node | None:
    """JAX gives these two a slope of 0 / 0 where they are defined as `0 log 0 = 0`."""
    name = custom_name(whole := operation(node))
    if not (node.varies and node.op == "pick" and name in ("xlogy", "xlog1py")):
        return None
    result = apply(_xlogy if name == "xlogy" else _xlog1py, *whole.inputs)
    return result if (result.shape, result.dtype) == (node.shape, node.dtype) else None


def with_finite_slopes(outputs: Sequence[Node]) -> list[Node]:
    """The same values, with derivatives of zero in place of infinite and undefined ones."""
    positive: set[Node] = set()
    unbounded: set[Node] = set()

    def rule(original: Node, node: Node) -> Node | None:
        op, inputs = original.op, original.inputs
        if not original.varies:
            if original.dtype == np.float64:
                values = compact(value_of(original))
                positive.update([original] if (values > 0).all() else [])
                unbounded.update([] if np.isfinite(values).all() else [original])
            return None
        signs = inputs[:1] if op in ("gather", "dynamic_slice") else inputs
        if op in ("exp", "logistic") or (op in _KEEPS_SIGN and positive.issuperset(signs)):
            positive.add(original)
        singular = op in _SINGULAR and inputs[_SINGULAR[op]] not in positive
        singular |= op == "integer_pow" and node.params["y"] < 0 and inputs[0] not in positive
        if not singular and unbounded.isdisjoint(inputs):
            return None
        unbounded.add(original)
        scaling = op == "mul" and any(not n.varies and n not in unbounded for n in inputs)
        return _guarded(node) if op in _CURVED and node.dtype.kind == "f" and not scaling else None

    return rewrite(rewrite(outputs, _written_out), rule)
