"""Which elements of some variables each element of a node depends on.

Every element of those variables has an integer label. A node's labels are an array of its own
shape and one more axis, which lists a set in descending order, padded with -1. The sets may be too
large but never too small: an operation without a rule here couples everything that it reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayesjax.graph.capture import apply, inline
from bayesjax.graph.evaluate import ELEMENTWISE, MOVES, compute, value_of
from bayesjax.graph.lookups import addresses, numbered
from bayesjax.graph.nodes import Node, ancestors, compact
from bayesjax.graph.program import Switch

type Labels = np.ndarray

_ELEMENTWISE = {
    *ELEMENTWISE, "acos", "acosh", "asin", "asinh", "atan2", "atanh", "bessel_i0e", "bessel_i1e",
    "cbrt", "clamp", "erf_inv", "exp2", "igamma", "igammac", "integer_pow", "log2", "nextafter",
    "polygamma", "regularized_incomplete_beta", "round", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "zeta",
}  # fmt: skip


class Entangled(Exception):
    """An element of `node` depends on too many `labels`."""

    def __init__(self, labels: np.ndarray) -> None:
        super().__init__()
        self.labels = labels
        self.node: Node | None = None


def _spread(labels: Labels, shape: Sequence[int]) -> Labels:
    return np.broadcast_to(labels, (*shape, labels.shape[-1]))


def _tidy(labels: Labels) -> Labels:
    if labels.shape[-1] <= 1:
        return labels
    labels = -np.sort(-labels)
    labels[..., 1:][labels[..., 1:] == labels[..., :-1]] = -1
    return -np.sort(-labels)[..., : (labels >= 0).sum(axis=-1).max(initial=0)]


def _union(parts: Iterable[Labels], shape: Sequence[int]) -> Labels:
    kept: list[Labels] = []
    for part in (compact(part) for part in parts if part.size):
        if not any(np.array_equal(part, other) for other in kept):
            kept.append(part)
    if len(kept) < 2:
        return _spread(kept[0] if kept else np.empty(0, np.int32), shape)
    common = np.broadcast_shapes(*(part.shape[:-1] for part in kept))
    return _spread(_tidy(np.concatenate([_spread(part, common) for part in kept], -1)), shape)


def _pooled(labels: Labels, axes: Iterable[int]) -> Labels:
    """The union along some axes, which stay with length 1."""
    axes, labels = tuple(axes), compact(labels) if labels.size else labels
    moved = np.moveaxis(labels, axes, range(-len(axes), 0))
    rest = moved.shape[: labels.ndim - 1 - len(axes)]
    flat = moved.reshape(*rest, int(np.prod(moved.shape[len(rest) :])))
    return np.expand_dims(_tidy(flat), axes)


def _everything(labels: Labels) -> Labels:
    return _pooled(labels, range(labels.ndim - 1))[(0,) * (labels.ndim - 1)]


def _moved(move: Callable[..., np.ndarray], parts: Sequence[Labels]) -> Labels:
    """Rearrange labels as `move` does elements."""
    planes = [
        move(*(p[..., i] if i < p.shape[-1] else np.full(p.shape[:-1], -1, p.dtype) for p in parts))
        for i in range(max(part.shape[-1] for part in parts))
    ]
    return np.asarray(planes[0])[..., None] if len(planes) == 1 else np.stack(planes, -1)


def _gather(node: Node, operand: Labels, indices: Labels) -> Labels:
    numbers, index = node.params["dimension_numbers"], node.inputs[1]
    chosen = np.expand_dims(_pooled(indices, [index.ndim - 1])[..., 0, :], numbers.offset_dims)
    if not operand.size:
        return chosen
    joined = index.op == "concatenate" and index.params["dimension"] == index.ndim - 1
    parts = index.inputs if joined else [index]
    # An index that is not known may pick anything along its axis.
    unknown = [part.varies for part in parts for _ in range(part.shape[-1])]
    axes = [axis for axis, flag in zip(numbers.start_index_map, unknown) if flag]
    values = np.concatenate(
        [np.zeros(p.shape, int) if p.varies else value_of(p) for p in parts], -1
    )
    operand = _spread(_pooled(operand, axes), node.inputs[0].shape)
    found = operand[np.unravel_index(compact(addresses(node, values)), node.inputs[0].shape)]
    return _union([found, chosen], node.shape)


def _scatter(node: Node, operand: Labels, updates: Labels, limit: int) -> Labels:
    targets = addresses(node, value_of(node.inputs[1]))[..., None]
    targets, labels = np.broadcast_to(targets, updates.shape)[updates >= 0], updates[updates >= 0]
    base = int(labels.max(initial=0)) + 1
    targets, labels = np.divmod(np.unique(targets * base + labels), base)
    places = np.arange(targets.size) - np.searchsorted(targets, targets)
    if places.max(initial=0) >= limit:
        raise Entangled(labels[targets == targets[places.argmax()]])
    written = np.full((node.size, places.max(initial=0) + 1), -1, np.int32)
    written[targets, places] = labels
    return _union([operand, _tidy(written.reshape(*node.shape, -1))], node.shape)


def _dynamic_slice(node: Node, operand: Labels, *starts: Labels) -> Labels:
    given = node.inputs[1:]
    operand = _pooled(operand, [axis for axis, start in enumerate(given) if start.varies])
    corner = [np.zeros((), int) if start.varies else value_of(start) for start in given]
    index = compute(_with_dtype(node), [numbered(node.inputs[0].shape), *corner])
    found = _spread(operand, node.inputs[0].shape)[np.unravel_index(index, node.inputs[0].shape)]
    return _union([found, *starts], node.shape)


def _with_dtype(node: Node) -> Node:
    """The same operation, on integers."""
    like = np.broadcast_to(0, node.shape)
    return Node(node.op, node.inputs, like, node.function, node.params)


def _sparse_dot(matrix: np.ndarray, labels: Labels) -> Labels:
    """A matrix of data times a vector. A row reads nothing where it is zero."""
    columns = np.flatnonzero(labels[:, 0] >= 0)
    rows, places = np.nonzero(matrix[:, columns])
    ranks = np.arange(rows.size) - np.searchsorted(rows, rows)
    found = np.full((len(matrix), ranks.max(initial=0) + 1, labels.shape[-1]), -1, np.int32)
    found[rows, ranks] = labels[columns[places]]
    return _tidy(found.reshape(len(matrix), -1))


def _dot(node: Node, *sides: Labels) -> Labels:
    side = int(node.inputs[0].varies)
    data, labels = node.inputs[side], sides[1 - side]
    if not data.varies and data.ndim == labels.ndim == 2 and node.ndim == 1:
        contracted = node.params["dimension_numbers"][0][side]
        matrix = np.moveaxis(value_of(data), contracted[0], 1)
        if np.count_nonzero(matrix) < matrix.size // 2:
            return _sparse_dot(matrix, labels)
    parts, before = [], 0
    for labels, contracted, batch in zip(sides, *node.params["dimension_numbers"]):
        free = [axis for axis in range(labels.ndim - 1) if axis not in (*contracted, *batch)]
        ordered = _pooled(labels, contracted).transpose(*contracted, *batch, *free, -1)
        own = [*range(len(batch)), *range(len(batch) + before, len(batch) + before + len(free))]
        missing = tuple(axis for axis in range(node.ndim) if axis not in own)
        parts.append(np.expand_dims(ordered[(0,) * len(contracted)], missing))
        before = len(free)
    return _union(parts, node.shape)


def _rule(node: Node, inputs: list[Any], limit: int) -> Any:
    """The labels of a node, or a list of them if it has several results. None if unknown."""
    op, params, first = node.op, node.params, inputs[0]
    if op in _ELEMENTWISE or getattr(node.function, "elementwise", False):
        return _union(inputs, node.shape)
    if op in MOVES:
        return _moved(lambda *planes: MOVES[op](node, *planes), inputs)
    if op == "pad":
        return _moved(lambda *p: compute(_with_dtype(node), [a.astype(int) for a in p]), inputs)
    if op == "tile":
        return np.tile(first, (*params["reps"], 1))
    if op == "split":
        return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
    if op == "unstack":
        return list(np.moveaxis(first, params["axis"], 0))
    if op in ("argmax", "argmin") or (op.startswith("reduce_") and "axes" in params):
        return _pooled(first, params["axes"]).squeeze(tuple(params["axes"]))
    if op in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"):
        return _pooled(first, [params["axis"]])
    if op == "sort":
        pooled = [_pooled(labels, [params["dimension"]]) for labels in inputs]
        return [_union(pooled, node.inputs[0].shape)] * len(inputs)
    if op == "cholesky":
        return _pooled(first, [node.ndim - 2, node.ndim - 1])
    if op == "triangular_solve":
        solved = _pooled(inputs[1], [node.ndim - (2 if params["left_side"] else 1)])
        return _union([_pooled(first, [node.ndim - 2, node.ndim - 1]), solved], node.shape)
    if op.startswith("scatter") and not node.inputs[1].varies:
        return _scatter(node, first, inputs[2], limit)
    rules: dict[str, Callable[..., Labels]] = {
        "dot_general": _dot, "dynamic_slice": _dynamic_slice, "gather": _gather,
    }  # fmt: skip
    return rules[op](node, *inputs) if op in rules else None


class Dependence:
    """The labels of nodes, given those of some variables. No set may be larger than `limit`."""

    def __init__(self, labels: Mapping[Node, np.ndarray], limit: int) -> None:
        self._known: dict[Node, Any] = {n: a.astype(np.int32)[..., None] for n, a in labels.items()}
        self._limit = limit

    def __call__(self, output: Node) -> Labels:
        for node in ancestors([output], lambda node: not node.varies or node in self._known):
            if node not in self._known:
                try:
                    self._known[node] = self._checked(node)
                except Entangled as error:
                    error.node = error.node or node
                    raise
        return self._known[output]

    def _checked(self, node: Node) -> Any:
        found = self._find(node)
        for labels in found if isinstance(found, list) else [found]:
            if labels.shape[-1] > self._limit:
                raise Entangled(
                    labels[np.unravel_index(labels[..., -1].argmax(), labels.shape[:-1])]
                )
        return found if node.dtype is None else _spread(found, node.shape)

    def _find(self, node: Node) -> Any:
        inputs = [self._known[child] for child in node.inputs] if node.varies else []
        if node.op == "pick" and inputs:
            return inputs[0][node.params["index"]] if isinstance(inputs[0], list) else inputs[0]
        if not any(labels.size for labels in inputs) or not node.size:
            return np.empty(0, np.int32)
        if node.op in ("custom_jvp_call", "custom_vjp_call"):
            return [self(n) for n in inline(node.params["call_jaxpr"], node.inputs, "literal")]
        if isinstance(node.function, Switch):
            results = zip(*(apply(branch, *node.inputs) for branch in node.function.branches))
            which = inputs[node.function.lifted]
            return [_union([which, *map(self, nodes)], nodes[0].shape) for nodes in results]
        found = _rule(node, inputs, self._limit)
        return _union(map(_everything, inputs), ()) if found is None else found
