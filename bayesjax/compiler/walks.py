"""Change the steps of a series for the series itself, which turns a full Hessian into a band.

A running sum, or a loop `x[t] = decay[t] * x[t - 1] + steps[t]`, makes every value depend on all
the steps before it. Where those are a site times a scale, the same recursion of the site becomes
the variable. The change has a Jacobian of one. A second-order walk takes two such changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.compiler.sparsity import labels_of
from bayesjax.graph.algebra import degree
from bayesjax.graph.capture import apply, broadcast
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.mapping import Static, downstream, vectorise
from bayesjax.graph.nodes import Node, constant, rewrite, substitute, variable, varying
from bayesjax.graph.program import Program, Scan

_ARITHMETIC: dict[str, Any] = {
    "add": jnp.add,
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
}


def _delayed(start: Any, series: Any) -> Any:
    return jnp.concatenate([jnp.broadcast_to(start, series.shape[1:])[None], series[:-1]])


def _started(steps: Any, decay: Any, start: Any) -> Any:
    return steps + jnp.concatenate([decay[:1] * start, jnp.zeros_like(steps[1:])])


def _running(axis: int, steps: Any, decay: Any) -> Any:
    if decay is None:
        return jnp.cumsum(steps, axis)

    def step(last: Any, row: Any) -> Any:
        return row[0] * last + row[1], last

    return decay * lax.scan(step, jnp.zeros(steps.shape[1:]), (decay, steps))[1] + steps


def _run(place: tuple[int, int, int], function: Any, whole: Any, decay: Any) -> Any:
    """`function` applied to the part of an array from one index to another along an axis."""
    before, own, after = jnp.split(whole, place[1:], place[0])
    parts = [before, function(place[0], own, decay), after]
    return jnp.concatenate([part for part in parts if part.size], place[0])


def _steps(axis: int, walk: Any, decay: Any) -> Any:
    if decay is None:
        return jnp.diff(walk, axis=axis, prepend=0.0)
    return walk - decay * _delayed(0.0, walk)


def _to_steps(place: tuple[int, int, int], whole: Any, decay: Any) -> Any:
    return _run(place, _steps, whole, decay)


def _from_steps(place: tuple[int, int, int], whole: Any, decay: Any) -> Any:
    return _run(place, _running, whole, decay)


def _chained(axis: int, walks: list[Any]) -> Any:
    joined = walks[:1]
    for walk in walks[1:]:
        joined.append(walk + lax.index_in_dim(joined[-1], -1, axis))
    return jnp.concatenate(joined, axis)


def _slope(body: Program, fixed: list[Any], carry: Any, rows: list[Any]) -> Any:
    return jax.jvp(lambda at: body(*fixed, at, *rows)[0], (carry,), (jnp.ones_like(carry),))[1]


def _is_level(node: Node, axis: int) -> bool:
    """Whether a node is plainly the same all along an axis."""
    if node.op == "broadcast_in_dim" and axis not in node.params["broadcast_dimensions"]:
        return True
    return node.size == 1 or node.shape[axis] == 1


class _Recursion(NamedTuple):
    """A running sum, or with a `decay` a loop, whose node lags a step behind, from a `start`."""

    steps: Node
    axis: int
    decay: Node | None = None
    start: Node | None = None


def _recursion(node: Node) -> _Recursion | None:
    """A loop counts in the form that `graph.mapping.without_scans` leaves."""
    if node.op == "cumsum" and not node.params["reverse"]:
        return _Recursion(node.inputs[0], node.params["axis"])
    if node.op != "pick" or node.params["index"] != 1 or node.dtype != np.float64:
        return None
    scan, inputs = node.inputs[0].function, node.inputs[0].inputs
    if not isinstance(scan, Scan) or scan.carried != 1 or scan.reverse:
        return None
    fixed, start = list(inputs[: scan.fixed]), inputs[scan.fixed]
    rows = {variable(n.shape[1:], n.dtype): n for n in inputs[scan.fixed + 1 :]}
    carry = variable(start.shape, start.dtype)
    new, given, *_ = apply(scan.body, *fixed, carry, *rows)
    if given is not carry or degree([new], {carry}).power != 1:
        return None
    if not np.array_equal(labels_of([new], carry) or 0, np.arange(carry.size)[None, :, None]):
        return None
    slope = apply(Static(_slope, scan.body), fixed, carry, list(rows))
    at_zero = substitute([new, slope], {carry: constant(np.zeros(start.shape))})
    steps, decay = vectorise(at_zero, rows, scan.length)
    return _Recursion(apply(_started, steps, decay, start), 0, decay, start)


def _span_of(node: Node, site: Node, axis: int) -> tuple[int, int, int] | None:
    """The axis and the range along it, if a node is a site or such a range of it."""
    if node is site:
        return (axis, 0, site.shape[axis]) if axis < site.ndim else None
    if node.op != "slice" or node.inputs[0] is not site or axis >= site.ndim:
        return None
    first, last = node.params["start_indices"][axis], node.params["limit_indices"][axis]
    is_range = node.shape == (*site.shape[:axis], last - first, *site.shape[axis + 1 :])
    return (axis, first, last) if is_range else None


class Walk:
    """The change from a `site` to `new`, which at this `place` is the site's recursion."""

    def __init__(self, site: Node, place: tuple[int, int, int], decay: Node | None) -> None:
        self.site, self.new, self._span, self._decay = site, variable(site.shape), place, decay

    def _shares(self, other: _Recursion) -> bool:
        """Whether a recursion is this one, though its graph may be a copy."""
        if self._decay is None or other.decay is None:
            return self._decay is other.decay and other.axis == self._span[0]
        rng, decays = np.random.default_rng(0), [self._decay, other.decay]
        point = {n: rng.uniform(0.1, 0.9, n.shape) for n in varying(decays) if n.op == "variable"}
        return np.array_equal(*evaluate(decays, point))

    def _summed(self, node: Node, leaves: Collection[Node]) -> Node | None:
        """The recursion of a node in terms of that of the leaves, if the node is that simple."""
        (axis, first, last), moving = self._span, downstream([node], leaves)
        if node in leaves:
            return apply(lax.slice_in_dim, self.new, start_index=first, limit_index=last, axis=axis)
        if not moving:
            return apply(Static(_running, axis), node, self._decay)
        if node.op == "concatenate" and node.params["dimension"] == axis and self._decay is None:
            sides = [self._summed(side, leaves) for side in node.inputs]
            return None if None in sides else apply(Static(_chained, axis), sides)
        if node.op not in _ARITHMETIC or any(
            n in moving and n.shape != node.shape for n in node.inputs
        ):
            return None
        if node.op in ("add", "sub"):
            sides = [self._summed(broadcast(side, node.shape), leaves) for side in node.inputs]
        else:
            fixed = [side for side in node.inputs[node.op == "div" :] if side not in moving]
            if len(fixed) != 1 or not _is_level(fixed[0], axis):
                return None
            sides = [self._summed(n, leaves) if n in moving else n for n in node.inputs]
        return None if None in sides else apply(_ARITHMETIC[node.op], *sides)

    def replacement(self, found: _Recursion | None) -> Node | None:
        """For the node of a recursion, if this change spares it the site."""
        if found is None:
            return None
        leaves = {
            n for n in varying([found.steps]) if _span_of(n, self.site, found.axis) == self._span
        }
        if not (leaves and self._shares(found)):
            return None
        series = self._summed(found.steps, leaves)
        return apply(_delayed, found.start, series) if series and found.start else series

    def __call__(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes in terms of the new variable."""
        nodes = rewrite(nodes, lambda _, node: self.replacement(_recursion(node)))
        steps = apply(Static(_to_steps, self._span), self.new, self._decay)
        return substitute(nodes, {self.site: steps})

    def inverse(self, value: Node) -> Node:
        """The new variable, for this value of the site."""
        return apply(Static(_from_steps, self._span), value, self._decay)


def _candidates(nodes: Sequence[Node], sites: Collection[Node]) -> Iterator[Walk]:
    for node in varying(nodes):
        found = _recursion(node)
        if found is None or (found.decay and downstream([found.decay], sites)):
            continue
        for part in varying([found.steps]):
            site = part.inputs[0] if part.op == "slice" else part
            place = _span_of(part, site, found.axis) if site in sites else None
            is_long = place and place[2] - place[1] > 1
            if place and is_long and (walk := Walk(site, place, found.decay)).replacement(found):
                yield walk


def walks_of(nodes: Sequence[Node], sites: Collection[Node]) -> list[Walk]:
    """The changes that take recursions of these variables out of the nodes, in order."""
    walks, sites = list[Walk](), set(sites)
    while walk := next(_candidates(nodes, sites), None):
        walks.append(walk)
        nodes, sites = walk(nodes), sites - {walk.site} | {walk.new}
    return walks
