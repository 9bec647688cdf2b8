"""Which elements of some variables each element of a node depends on.

Every element of those variables has an integer label. A node's labels are an array of its own
shape and one more axis, which lists a set in descending order, padded with -1. The sets may be too
large but never too small: an operation without a rule here couples everything that it reads.
"""

from __future__ import annotations

import copy
import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bayesjax.graph.axes import POINTWISE, input_axes, operation
from bayesjax.graph.capture import apply, inline
from bayesjax.graph.evaluate import MOVES, compute, value_of
from bayesjax.graph.lookups import addresses, numbered
from bayesjax.graph.nodes import Node, ancestors, compact, variable
from bayesjax.graph.operations import is_guarded, primal
from bayesjax.graph.program import Scan, Switch, While, held_by

type Labels = np.ndarray

_MOST_ROUNDS = 32  # of following labels round a loop, after which it couples everything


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


def _moved(move: Callable[..., np.ndarray], parts: Sequence[Labels]) -> Labels:
    """Rearrange labels as `move` does elements."""
    planes = [
        move(*(p[..., i] if i < p.shape[-1] else np.full(p.shape[:-1], -1, p.dtype) for p in parts))
        for i in range(max(part.shape[-1] for part in parts))
    ]
    return np.asarray(planes[0])[..., None] if len(planes) == 1 else np.stack(planes, -1)


def _known_or_zero(index: Node) -> np.ndarray:
    return np.zeros(index.shape, int) if index.varies else value_of(index)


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
    values = np.concatenate(list(map(_known_or_zero, parts)), -1)
    operand = _spread(_pooled(operand, axes), node.inputs[0].shape)
    found = operand[np.unravel_index(compact(addresses(node, values)), node.inputs[0].shape)]
    return _union([found, chosen], node.shape)


def _collected(targets: np.ndarray, labels: Labels, shape: Sequence[int], limit: int) -> Labels:
    """The labels of an array, if each set of these goes to the element with that flat index."""
    targets = np.broadcast_to(targets[..., None], labels.shape)[labels >= 0]
    base = int(labels.max(initial=0)) + 1
    targets, labels = np.divmod(np.unique(targets * base + labels[labels >= 0]), base)
    places = np.arange(targets.size) - np.searchsorted(targets, targets)
    if places.max(initial=0) >= limit:
        raise Entangled(labels[targets == targets[places.argmax()]])
    written = np.full((math.prod(shape), places.max(initial=0) + 1), -1, np.int32)
    written[targets, places] = labels
    return _tidy(written.reshape(*shape, -1))


def _dynamic_slice(node: Node, operand: Labels, *starts: Labels) -> Labels:
    given = node.inputs[1:]
    operand = _pooled(operand, [axis for axis, start in enumerate(given) if start.varies])
    index = _on_integers(node, numbered(node.inputs[0].shape), *map(_known_or_zero, given))
    found = _spread(operand, node.inputs[0].shape)[np.unravel_index(index, node.inputs[0].shape)]
    return _union([found, *starts], node.shape)


def _on_integers(node: Node, *inputs: np.ndarray) -> np.ndarray:
    same = node.with_inputs(node.inputs, np.broadcast_to(0, node.shape))
    return compute(same, [array.astype(int, copy=False) for array in inputs])


def _sparse_dot(node: Node, sides: list[Labels], limit: int) -> Labels | None:
    """A matrix of data, mostly zeros, times a vector. A row reads nothing where it is zero."""
    side = int(node.inputs[0].varies)
    data, labels = node.inputs[side], sides[1 - side]
    if data.varies or not (data.ndim == labels.ndim == 2 and node.ndim == 1):
        return None
    matrix = np.moveaxis(value_of(data), node.params["dimension_numbers"][0][side][0], 1)
    if np.count_nonzero(matrix) >= matrix.size // 2:
        return None
    rows, columns = np.nonzero(matrix)
    return _collected(rows, labels[columns], node.shape, limit)


def _windowed(
    labels: Labels, taps: np.ndarray, shape: Sequence[int], axes: Iterable[Any], limit: int
) -> Labels | None:
    """The union over the `taps` of a window that slides along the first axes, to give this `shape`.
    Each of `axes` is a stride, a padding, and the dilations of the operand and of the window."""
    if taps.sum() > limit:
        return None
    places = []
    for axis, (stride, (before, _), apart, gap) in enumerate(axes):
        dilated = np.add.outer(gap * np.arange(taps.shape[axis]), stride * np.arange(shape[axis]))
        index, between = np.divmod(dilated - before, apart)
        inside = (between == 0) & (index >= 0) & (index < labels.shape[axis])
        places.append(np.where(inside, index, -1))
    ends = [(0, axis < taps.ndim) for axis in range(labels.ndim)]
    padded = np.pad(labels, np.array(ends, int), constant_values=-1)
    read = [padded[np.ix_(*(own[i] for own, i in zip(places, tap)))] for tap in np.argwhere(taps)]
    return _tidy(np.concatenate(read, -1)) if read else None


def _convolved(node: Node, operand: Labels, kernel: Labels, limit: int) -> Labels | None:
    """An element reads all channels, wherever the kernel is not known to be zero. Groups and
    kernels with labels of their own, as `vmap` makes them, are left to the analysis of rows."""
    params, weights = node.params, node.inputs[1]
    given, own, made = params["dimension_numbers"]  # each: batch, channel, and then space
    kernels = weights.shape[own[0]] if kernel.size else 1
    if max(params["batch_group_count"], params["feature_group_count"], kernels) > 1:
        return None
    nonzero = np.ones(weights.shape, bool) if weights.varies else value_of(weights) != 0
    axes = zip(*(params[k] for k in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")))
    operand = _spread(_pooled(operand, [given[1]]), node.inputs[0].shape)
    found = _windowed(
        operand.transpose(*given[2:], *given[:2], -1)[..., :1, :],
        nonzero.transpose(own).any(axis=(0, 1)), [node.shape[a] for a in made[2:]], axes, limit,
    )  # fmt: skip
    if found is None:
        return None
    found = found.transpose(*np.argsort([*made[2:], *made[:2]]), -1)
    return _union([found, _pooled(kernel, range(weights.ndim))], node.shape)


def _rule(node: Node, inputs: list[Any], limit: int) -> Any:
    """The labels of a node, or a list of them for several results, if it has a rule of its own."""
    op, params, first = node.op, node.params, inputs[0]
    if op in POINTWISE or getattr(node.function, "elementwise", False):
        return _union(inputs, node.shape)
    if op in MOVES:
        return _moved(partial(MOVES[op], node), inputs)
    if op == "pad":
        return _moved(partial(_on_integers, node), inputs)
    if op == "optimization_barrier":
        return inputs
    if op == "tile":
        return np.tile(first, (*params["reps"], 1))
    if op == "split":
        return np.split(first, np.cumsum(params["sizes"])[:-1], params["axis"])
    if op == "unstack":
        return list(np.moveaxis(first, params["axis"], 0))
    if op.startswith("scatter") and not node.inputs[1].varies:
        targets = addresses(node, value_of(node.inputs[1]))
        return _union([first, _collected(targets, inputs[2], node.shape, limit)], node.shape)
    if op == "conv_general_dilated":
        return _convolved(node, first, inputs[1], limit)
    if op in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        keys = "window_strides", "padding", "base_dilation", "window_dilation"
        taps = np.ones(params["window_dimensions"], bool)
        return _windowed(first, taps, node.shape, zip(*map(params.get, keys)), limit)
    if op in ("gather", "dynamic_slice"):
        return (_gather if op == "gather" else _dynamic_slice)(node, *inputs)
    return _sparse_dot(node, inputs, limit) if op == "dot_general" else None


def _by_axes(node: Node, inputs: list[Labels]) -> Labels:
    """Each input is pooled, but for its axes that line up with one of the node's."""
    lines, parts = [input_axes(node, axis) for axis in range(node.ndim)], []
    for index, labels in enumerate(inputs):
        owns = [None if line is None else line[index] for line in lines]
        kept = [own for own in owns if own is not None]
        mixed = [axis for axis in range(labels.ndim - 1) if axis not in kept]
        ordered = _pooled(labels, mixed).transpose(*mixed, *kept, -1)[(0,) * len(mixed)]
        parts.append(np.expand_dims(ordered, [a for a, own in enumerate(owns) if own is None]))
    return _union(parts, node.shape)


def _inlined(node: Node) -> list[Node] | None:
    """The results of an operation that calls a program once, as nodes of their own."""
    params, inputs = node.params, node.inputs
    if node.op == "custom_linear_solve":
        ends = np.cumsum(params["const_lengths"])
        given = [*inputs[ends[1] : ends[2]], *inputs[ends[3] :]]
        return inline(params["jaxprs"].solve, given, "literal")
    jaxpr = primal(node.function, params, inputs)
    return None if jaxpr is None else inline(jaxpr, inputs, "literal")


class Dependence:
    """The labels of nodes, given those of some variables. No set may be larger than `limit`."""

    def __init__(self, labels: Mapping[Node, np.ndarray], limit: int) -> None:
        self._known: Any = {node: a.astype(np.int32)[..., None] for node, a in labels.items()}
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
        for labels in found if isinstance(found, list) else [] if found is None else [found]:
            if labels.shape[-1] > self._limit:
                widest = np.unravel_index(labels[..., -1].argmax(), labels.shape[:-1])
                raise Entangled(labels[widest])
        return found if node.dtype is None else _spread(found, node.shape)

    def _find(self, node: Node) -> Any:
        """For an operation with several results, a list, or None to leave it to each of them."""
        if not node.varies:
            return np.empty(0, np.int32)
        if node.op == "pick" and (results := self._known[node.inputs[0]]) is not None:
            return results[node.params["index"]]
        inputs = [self._known[child] for child in operation(node).inputs]
        if not any(labels.size for labels in inputs) or not node.size:
            return None if node.dtype is None else np.empty(0, np.int32)
        if (found := _rule(node, inputs, self._limit)) is not None:
            return found
        return self._inside(node, inputs) if node.dtype is None else _by_axes(node, inputs)

    def _inside(self, node: Node, inputs: list[Labels]) -> list[Labels] | None:
        """The labels of the results of an operation that holds programs."""
        function = node.function
        if is_guarded(held_by(node)):
            return None
        try:
            if isinstance(function, Scan | While):
                return self._loop(node, inputs)
            if not isinstance(function, Switch):
                return None if (outputs := _inlined(node)) is None else list(map(self, outputs))
            results = zip(*(apply(branch, *node.inputs) for branch in function.branches))
            which = inputs[function.lifted]
            return [_union([which, *map(self, nodes)], nodes[0].shape) for nodes in results]
        except Entangled as error:
            error.node = None  # The nodes inside do not know the user's line.
            raise

    def _loop(self, node: Node, inputs: list[Labels]) -> list[Labels] | None:
        """Labels that hold at every step: what is carried gathers them until it gains no more."""
        loop = node.function
        fixed, split = node.inputs[: loop.fixed], loop.fixed + getattr(loop, "carried", len(inputs))
        state = [variable(n.shape, n.dtype) for n in node.inputs[loop.fixed : split]]
        rows = [variable(n.shape[1:], n.dtype) for n in node.inputs[split:]]
        outputs = apply(loop.body, *fixed, *state, *rows)
        tests = apply(loop.test, *fixed, *state) if isinstance(loop, While) else []
        carried = inputs[loop.fixed : split]
        read = [_spread(_pooled(a, [0])[0], row.shape) for a, row in zip(inputs[split:], rows)]
        for _ in range(_MOST_ROUNDS):
            inner = copy.copy(self)
            inner._known = ChainMap(dict(zip([*state, *rows], [*carried, *read])), self._known)
            found, updated = list(map(inner, outputs)), []
            for part, old, new in zip(state, carried, found):
                tested = [np.expand_dims(inner(n), [*range(n.ndim, part.ndim)]) for n in tests]
                updated.append(_union([old, new, *tested], part.shape))
            if all((new >= 0).sum() == (old >= 0).sum() for new, old in zip(updated, carried)):
                return [*carried, *found[len(state) :]]
            carried = updated
        return None
