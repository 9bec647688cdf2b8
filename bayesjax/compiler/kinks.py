"""Where a density has no derivative: its kinks, steps, and walls where it drops to zero."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.frontend.sites import Role, Trace
from bayesjax.graph.capture import apply, custom_name
from bayesjax.graph.evaluate import evaluate_all, value_of
from bayesjax.graph.nodes import Node, ancestors, compact, rewrite, varying

_COMPARISONS = {"gt": 1.0, "ge": 1.0, "lt": -1.0, "le": -1.0}  # the sign of the gap where it holds
_STEPS = {"floor", "ceil", "round", "sign"}


def stepwise_sites(trace: Trace) -> list[str]:
    """The latent sites that the likelihood depends on, but with a gradient of zero everywhere."""
    terms = [term for term in trace.terms if term.role is Role.LIKELIHOOD]
    others = [term.elements for term in trace.terms if term.role is Role.UNLABELLED]
    outputs = [*(term.elements for term in terms), *(m for term in terms for m in term.margins)]

    def is_step(node: Node) -> bool:
        return not node.varies or node.op in _STEPS or getattr(node.dtype, "kind", "f") in "biu"

    hidden = set(varying(outputs + others)) - set(ancestors(outputs + others, is_step))
    return [latent.name for latent in trace.latents if latent.position in hidden]


def _max(value: Any, bound: Any) -> Any:
    return jnp.where(value < bound, bound, value)


def _min(value: Any, bound: Any) -> Any:
    return jnp.where(value >= bound, bound, value)


def one_sided(outputs: Sequence[Node]) -> list[Node]:
    """Give `max` and `min` their derivatives from the right at a tie, as `abs` has.

    JAX averages the two sides instead. Smooth functions that are written as
    `max(x, 0) + f(abs(x))`, like NumPyro's Bernoulli and Binomial, then get a wrong gradient at
    exactly zero, which is where searches start.
    """

    def rule(_: Node, node: Node) -> Node | None:
        if node.op not in ("max", "min") or not node.varies or node.dtype.kind != "f":
            return None
        value, bound = sorted(node.inputs, key=lambda side: not side.varies)
        return None if bound.varies else apply(_max if node.op == "max" else _min, value, bound)

    return rewrite(outputs, rule)


def _is_guard(bound: Node) -> bool:
    """Whether a bound only keeps a number from underflowing, or from rounding to 1."""
    if bound.varies:
        return False
    size = np.abs(compact(value_of(bound)))
    is_tiny, is_nearly_one = (size > 0) & (size < 1e-30), (size < 1) & (size > 1 - 1e-15)
    return bool(np.all((size > 1e300) | is_tiny | is_nearly_one))


def _gap(node: Node) -> Node | None:
    """The quantity that is zero at a node's kink, if it has one."""
    if node.op == "pick" and custom_name(node.inputs[0]) == "relu":
        return node.inputs[0].inputs[0]
    if node.dtype != np.float64:
        return None
    if node.op == "sqrt":  # as in a norm
        return node
    if node.op in ("select_n", "convert_element_type"):
        test = node.inputs[0]
        if test.op in _COMPARISONS and test.varies and test.inputs[0].dtype == np.float64:
            return apply(jnp.subtract, *test.inputs)
    if node.op == "abs" and node.inputs[0].dtype == np.float64:
        return node.inputs[0]
    if node.op in ("max", "min") and not any(map(_is_guard, node.inputs)):
        return apply(jnp.subtract, *node.inputs)
    return None


def find_kinks(outputs: Sequence[Node]) -> dict[Node, Node]:
    """Each node with a kink, and its gap."""
    return {node: gap for node in varying(outputs) if (gap := _gap(node)) is not None}


def typical_gaps(
    kinks: Mapping[Node, Node], points: Sequence[Mapping[Node, Any]]
) -> dict[Node, float]:
    """A size for each gap, in its own units, by which to round the kink off."""
    tables = [evaluate_all([*kinks, *kinks.values()], point) for point in points]
    sizes = {
        n: np.fmax.reduce([np.mean(np.abs(t[gap])) for t in tables]) for n, gap in kinks.items()
    }
    return {
        node: float(size) if 0 < size < np.inf else 1.0
        for node, size in sizes.items()
        # A switch that guards against an infinite branch must stay sharp.
        if all(np.isfinite(tables[0].get(child, 0.0)).all() for child in node.inputs[1:])
    }


def _smooth_abs(gap: Any, size: Any, width: Any) -> Any:
    return _smooth_root(gap**2, size, width)


def _smooth_root(square: Any, size: Any, width: Any) -> Any:
    return jnp.sqrt(square + (size * width) ** 2)


def _smooth_switch(left: Any, right: Any, otherwise: Any, then: Any, size: Any, width: Any) -> Any:
    share = 0.5 + 0.5 * jnp.sign(size) * (left - right) / _smooth_abs(left - right, size, width)
    return otherwise + share * (then - otherwise)


def _smooth_extreme(left: Any, right: Any, size: Any, width: Any, sign: Any) -> Any:
    return 0.5 * (left + right + sign * _smooth_abs(left - right, size, width))


def _with_barrier(total: Any, margins: Sequence[Any], width: Any) -> Any:
    # A logarithm near a wall, but bounded far from it, where it must not outweigh the density.
    return total - width * sum(jnp.sum(jnp.log1p(1 / margin)) for margin in margins)


def smoothed(
    total: Node, sizes: Mapping[Node, float], margins: Sequence[Node], width: Node
) -> Node:
    """`total` with its kinks rounded off over `width` times their sizes, and a logarithmic
    barrier of weight `width` before each wall."""

    def rule(original: Node, node: Node) -> Node | None:
        if original not in sizes:
            return None
        size = np.float64(sizes[original])
        if node.op == "abs":
            return apply(_smooth_abs, node.inputs[0], size, width)
        if node.op == "sqrt":
            return apply(_smooth_root, node.inputs[0], size, width)
        if node.op in ("select_n", "convert_element_type"):
            test, cases = node.inputs[0], node.inputs[1:] or (0.0, 1.0)
            return apply(_smooth_switch, *test.inputs, *cases, _COMPARISONS[test.op] * size, width)
        sides = (node.inputs[0].inputs[0], 0.0) if node.op == "pick" else node.inputs
        return apply(_smooth_extreme, *sides, size, width, -1.0 if node.op == "min" else 1.0)

    return apply(_with_barrier, rewrite([total], rule)[0], list(margins), width)
