"""Carry the sum over the rows back through everything that is linear.

A log density is a weighted sum of its last operations. Weights pass through additions, products
with data, lookups and masks in NumPy, so that data which enter linearly are summed ahead of time,
and constants become one number. A parameter that multiplies all rows multiplies their sum. What is
left is added up once for each shape.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesjax.compiler import kernels
from bayesjax.compiler.passes import Pass, attempt
from bayesjax.compiler.simplify.streaming import FEWEST_STREAMED, streamed
from bayesjax.graph.building import is_number, literal, op, summed, where
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.lookups import lookup_of
from bayesjax.graph.nodes import Node, call, compact, owned, varying
from bayesjax.graph.ranges import Facts

# Data that are added to rows may cancel against them, as times do against an origin. They are
# summed apart only if that loses fewer than four digits.
_MODEST = 1e4
_MOST_USES = 4  # of one node with different factors, past which it is computed instead
_FEWEST_LOGS = 512
_ZEROS = {"log": 1.0, "log1p": 0.0, "log_expit": np.inf}  # where each function is zero
_SIGNS = {"add": (1.0, 1.0), "add_any": (1.0, 1.0), "sub": (1.0, -1.0), "neg": (-1.0,)}


class _Weight(NamedTuple):
    """Both broadcast to a node's shape. An element that is not `live` may hold anything, and has a
    weight of zero. A Python float comes from the code alone, and an array from the data."""

    values: Any = 1.0
    live: Any = np.True_

    def times(self, factor: Any) -> _Weight:
        return _Weight(self.values * factor, self.live)

    def only(self, chosen: np.ndarray) -> _Weight:
        return _Weight(np.where(chosen, self.values, 0.0), self.live & chosen)

    def folded(self, shape: tuple[int, ...], smaller: tuple[int, ...]) -> _Weight:
        """For an operand that is broadcast to the shape."""
        axes = tuple(a for a, size in enumerate(shape) if not smaller or smaller[a] != size)
        values, live, keep = self.values, self.live, bool(smaller)
        count = math.prod(shape[a] for a in axes if not np.ndim(values) or values.shape[a] == 1)
        values = np.sum(values, axes, keepdims=keep) if np.ndim(values) and axes else values
        return _Weight(values * count, np.any(live, axes, keepdims=keep) if live.ndim else live)

    def moved(self, move: Any) -> _Weight:
        return _Weight(*(move(part) if np.ndim(part) else part for part in self))


class _Use(NamedTuple):
    """The output whose sum a node is in, and the varying numbers that multiply it there."""

    output: int
    factors: tuple[Node, ...] = ()


type _Passed = list[tuple[Node, _Weight, tuple[Node, ...]]]


def _data(node: Node) -> Any:
    return float(node.value) if node.op == "literal" else compact(value_of(node))


def _node(values: Any) -> Node:
    if type(values) is float:
        return literal(values)
    return owned(values.reshape(()) if values.size == 1 else values)


def _through_product(node: Node, weight: _Weight) -> _Passed | None:
    first, second = sorted(node.inputs, key=lambda child: (child.varies, child.size))
    if not first.varies:
        if not np.isfinite(values := _data(first)).all():
            return None
        return [(second, weight.times(values).folded(node.shape, second.shape), ())]
    return [(second, weight, (first,))] if not first.ndim and second.size > 1 else None


def _through_dot(node: Node, weight: _Weight) -> _Passed | None:
    contracted, batch = node.params["dimension_numbers"]
    side = int(node.inputs[0].varies)  # of the data
    data, other = node.inputs[side], node.inputs[1 - side]
    plain = not batch[0] and other.ndim == len(contracted[0]) == 1 and other.dtype == np.float64
    if data.varies or not plain:
        return None
    matrix = np.moveaxis(value_of(data), contracted[side][0], -1)
    values = np.tensordot(np.broadcast_to(weight.values, node.shape), matrix, node.ndim)
    return [(other, _Weight(values), ())] if np.isfinite(values).all() else None


def _through_lookup(node: Node, weight: _Weight) -> _Passed | None:
    if node.inputs[0].size >= node.size or not (found := lookup_of(node)):
        return None
    source, index = found
    values, live = (
        np.bincount(index.ravel(), np.broadcast_to(part, node.shape).ravel(), source.size)
        for part in weight
    )
    return [(source, _Weight(values.reshape(source.shape), live.reshape(source.shape) > 0), ())]


def _through(node: Node, weight: _Weight) -> _Passed | None:
    """The weights of the operands, if the node is linear in them."""
    name, inputs, shape = node.op, node.inputs, node.shape
    if name in _SIGNS:
        if node.size > 1 and any(
            not x.varies and np.max(np.abs(_data(x))) > _MODEST for x in inputs
        ):
            return None
        signed = zip(inputs, _SIGNS[name])
        return [(x, weight.times(sign).folded(shape, x.shape), ()) for x, sign in signed]
    if name == "mul":
        return _through_product(node, weight)
    if name == "select_n" and not inputs[0].varies and inputs[0].dtype == bool:
        chosen = compact(value_of(inputs[0]))
        return [(inputs[1], weight.only(~chosen), ()), (inputs[2], weight.only(chosen), ())]
    if name == "reduce_sum":
        return [(inputs[0], weight.moved(partial(np.expand_dims, axis=node.params["axes"])), ())]
    if name in ("reshape", "squeeze"):
        moved = weight.moved(lambda x: np.broadcast_to(x, shape).reshape(inputs[0].shape))
        return [(inputs[0], moved, ())]
    if name == "broadcast_in_dim":
        sizes = dict(zip(node.params["broadcast_dimensions"], inputs[0].shape))
        folded = weight.folded(shape, tuple(sizes.get(axis, 1) for axis in range(node.ndim)))
        added = tuple(axis for axis in range(node.ndim) if axis not in sizes)
        return [(inputs[0], folded.moved(partial(np.squeeze, axis=added)), ())]
    if name == "dot_general":
        return _through_dot(node, weight)
    return _through_lookup(node, weight) if name == "gather" else None


def _inside(total: Any, walls: list[Any]) -> Any:
    return jnp.where(reduce(jnp.logical_and, map(jnp.all, walls)), total, -jnp.inf)


class Sums(Pass):
    """For scalar outputs. Logs of products and streaming suit a CPU."""

    name = "summing ahead"

    def __init__(self, on_cpu: bool) -> None:
        super().__init__()
        self._facts, self._on_cpu = Facts(), on_cpu
        self._weights = defaultdict[Node, dict[_Use, _Weight]](dict)
        self._needed: set[Node] = set()
        self._constants = defaultdict[_Use, Any](float)
        self._terms = defaultdict[_Use, dict[tuple[int, ...], list[tuple[Node, Any]]]](dict)
        self._walls = defaultdict[int, list[Node]](list)

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        for index, node in enumerate(outputs):
            self._add(node, _Use(index), _Weight())
        for node in reversed(varying(outputs)):
            uses = self._weights.pop(node, {})
            if uses and not (self._passes_on(node, uses) or self._as_product(node, uses)):
                self._needed.add(node)
                for use, weight in uses.items():
                    kept = node if weight.live.all() else where(_node(weight.live), node, 0.0)
                    self._keep(kept, use, weight.values)
            if node in self._needed:
                self._needed.update(node.inputs)
        return self._totals(len(outputs))

    def _add(self, node: Node, use: _Use, weight: _Weight) -> None:
        if not (node.size and weight.live.any()):
            return
        if not node.varies:
            products = np.where(weight.live, weight.values * _data(node), 0.0)
            self._constants[use] += np.sum(products) * (node.size / products.size)
        elif old := self._weights[node].get(use):
            self._weights[node][use] = _Weight(old.values + weight.values, old.live | weight.live)
        else:
            self._weights[node][use] = weight

    def _keep(self, node: Node, use: _Use, values: Any) -> None:
        self._terms[use].setdefault(node.shape, []).append((node, values))

    def _passes_on(self, node: Node, uses: dict[_Use, _Weight]) -> bool:
        """A node that is computed anyway is summed as it is, beside what may cancel it."""
        if node in self._needed or len(uses) > _MOST_USES or node.dtype != np.float64:
            return False
        if node.op == "select_n" and node.inputs[0].varies:
            return self._as_wall(node, uses)
        passed = {use: _through(node, weight) for use, weight in uses.items()}
        if None in passed.values():
            return False
        for use, parts in passed.items():
            for child, weight, factors in parts or ():
                self._needed.update(factors)
                self._add(child, _Use(use.output, use.factors + factors), weight)
                if child.varies and np.size(uses[use].values) > max(child.size, 32):
                    self.note("data summed ahead where they enter linearly")
        return True

    def _as_wall(self, node: Node, uses: dict[_Use, _Weight]) -> bool:
        """Minus infinity in any row is that of the whole sum."""
        test, *cases = node.inputs
        walls = [is_number(case, -np.inf) for case in cases]
        counted = (np.all((w.values > 0) | ~w.live) and not use.factors for use, w in uses.items())
        if node.size == 1 or test.dtype != bool or not any(walls) or not all(counted):
            return False
        self._needed.add(test)
        for use, weight in uses.items():
            holds = test if walls[0] else op(lax.bitwise_not, test)
            masked = holds if weight.live.all() else op(lax.bitwise_or, holds, _node(~weight.live))
            self._walls[use.output].append(masked)
            self._add(cases[walls[0]], use, weight)
        return True

    def _as_product(self, node: Node, uses: dict[_Use, _Weight]) -> bool:
        """Logs with equal weights add up to the log of a product."""
        is_log = node.op in ("log", "log1p", "log_expit") and node.size >= _FEWEST_LOGS
        if not (self._on_cpu and is_log) or len(uses) > 1 or node in self._needed:
            return False
        ((use, weight),), (x,), shifted = uses.items(), node.inputs, node.op == "log1p"
        values, live = (np.broadcast_to(part, node.shape) for part in weight)
        values, (low, high) = values[live], self._facts.bounds(x)
        if np.ptp(values) or (shifted and low < 0) or node.dtype != np.float64:
            return False
        if node.op == "log_expit" and (use.factors or abs(values[0]) > _MODEST):
            return False  # Its kernel rounds each row to the precision of 1.
        self._needed.add(x)
        x = x if weight.live.all() else where(_node(weight.live), x, _ZEROS[node.op])
        if node.op == "log_expit":
            total = call(kernels.Fused(kernels.bernoulli, x.size), x, literal(1), literal(0))
        else:
            total = call(kernels.SumOfLogs(shifted, high < 1e18 and (shifted or low > 1e-18)), x)
        self._keep(total, use, values[0])
        self.note("logs of rows taken as logs of their products")
        return True

    def _totals(self, count: int) -> list[Node]:
        parts: list[list[Node]] = [[] for _ in range(count)]
        long = {}  # multiples of the first output's sums over many rows
        for use in {**self._terms, **self._constants}:
            times = partial(reduce, partial(op, lax.mul), use.factors)
            short = [owned(self._constants[use])] if use in self._constants else []
            for total, values in _sums(self._terms[use]):
                if self._on_cpu and not use.output and _is_long(total):
                    own = total.with_inputs(total.inputs)  # apart from any use as a factor
                    long[times(_scaled(own, values))] = own
                else:
                    short.append(_scaled(total, values))
            parts[use.output] += [times(_added(short))] if short else []
        others = [node for nodes in (*parts, *self._walls.values()) for node in nodes]
        declined = list[str]()
        found = attempt("streaming", partial(streamed, long, others), declined)
        for text in ["rows streamed through the cache in blocks"] if found else declined:
            self.note(text)
        parts[0] += found or long
        totals = [_added(own or [owned(np.zeros(()))]) for own in parts]
        walls = [self._walls[index] for index in range(count)]
        return [apply(_inside, total, own) if own else total for total, own in zip(totals, walls)]


def _scaled(node: Node, values: Any) -> Node:
    return node if type(values) is float and values == 1 else op(lax.mul, _node(values), node)


def _added(nodes: Iterable[Node]) -> Node:
    return reduce(partial(op, lax.add), nodes)


def _sums(terms: dict[tuple[int, ...], list[tuple[Node, Any]]]) -> Iterator[tuple[Node, Any]]:
    """A sum for each shape, and its weight. Numbers stay apart."""
    for shape, own in terms.items():
        if not shape or (len(own) == 1 and np.size(own[0][1]) == 1):
            yield from ((summed(node), values) for node, values in own)
        else:
            yield summed(_added(_scaled(*term) for term in reversed(own))), 1.0


def _is_long(node: Node) -> bool:
    is_sum = node.op == "reduce_sum" or getattr(node.function, "takes_any_shape", False)
    return is_sum and node.inputs[0].ndim == 1 and node.inputs[0].size >= FEWEST_STREAMED
