"""Arrays that repeat themselves along some axes, held as their distinct slices."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.graph.capture import apply, broadcast
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.lookups import numbered, squeezed
from bayesjax.graph.nodes import Node, compact, is_key, owned, variable

type Pattern = Sequence[Classes | None]  # by axis; None where all positions may differ


@dataclass(frozen=True, eq=False)
class Classes:
    """The class of each position along an axis, and the first position of each class."""

    codes: np.ndarray
    firsts: np.ndarray

    def __len__(self) -> int:
        return len(self.firsts)


@functools.lru_cache(maxsize=64)
def _alike(count: int) -> Classes | None:
    return Classes(np.broadcast_to(0, count), np.zeros(1, int)) if count > 1 else None


def _classes(table: np.ndarray, axis: int = 0) -> Classes | None:
    """The classes of equal slices of an array of integers, if they are at most half as many."""
    count, table = table.shape[axis], np.moveaxis(compact(table), axis, 0)
    if (table == table[:1]).all():
        return _alike(count)
    rows = np.ascontiguousarray(table).reshape(count, -1)
    keys = rows if rows.shape[1] == 1 else rows.view(f"V{rows[0].nbytes}")
    _, firsts, codes = np.unique(keys.ravel(), return_index=True, return_inverse=True)
    return Classes(codes, firsts) if 2 * len(firsts) <= count else None


def pattern_of(array: np.ndarray) -> Pattern:
    """How an array of integers repeats itself."""
    return [_classes(array, axis) for axis in range(array.ndim)]


def firsts_of(array: np.ndarray, pattern: Pattern) -> np.ndarray:
    """The first slice of each class."""
    for axis, classes in enumerate(pattern):
        array = array[(slice(None),) * axis + (classes.firsts,)] if classes else array
    return array


def joined(parts: Sequence[Classes | None], count: int) -> Classes | None:
    """The classes of positions that agree in every part. It is one of them, if one will do."""
    if any(part is None for part in parts):
        return None
    splitting = [part for part in dict.fromkeys(parts) if part is not None and len(part) > 1]
    if len(splitting) < 2:
        return splitting[0] if splitting else next(iter(parts), _alike(count))
    found = _classes(np.stack([part.codes for part in splitting], axis=1))
    return next((part for part in splitting if found and len(part) == len(found)), found)


def distinct_shape(shape: Sequence[int], pattern: Pattern) -> tuple[int, ...]:
    return tuple(len(classes) if classes else size for size, classes in zip(shape, pattern))


def _taken(array: Any, index: Any, axis: int) -> Any:
    return array.at[(slice(None),) * axis + (index,)].get(mode="promise_in_bounds")


def _take(node: Node, axis: int, index: np.ndarray) -> Node:
    if node.shape[axis] == 1:
        return broadcast(node, (*node.shape[:axis], len(index), *node.shape[axis + 1 :]))
    if np.array_equal(index, np.arange(node.shape[axis])):
        return node
    return apply(_taken, node, index, axis=axis)


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that a reshape turns into each other."""
    i = j = 0
    while i < len(old) or j < len(new):
        a, b, i, j = i, j, i + 1, j + 1
        while (before := math.prod(old[a:i])) != (after := math.prod(new[b:j])):
            i, j = (i + 1, j) if before < after else (i, j + 1)
        yield slice(a, i), slice(b, j)


class Repeated:
    """An array of this `shape`, whose slices by the classes of `pattern` are those of `distinct`.
    `whole` is a node with the same value, if there is one to prefer."""

    def __init__(
        self, distinct: Node, pattern: Pattern, shape: Sequence[int], whole: Node | None = None
    ) -> None:
        self.distinct, self.pattern, self.shape = distinct, tuple(pattern), tuple(shape)
        self._nodes = {self.pattern: distinct} | ({(None,) * len(shape): whole} if whole else {})

    @classmethod
    def plain(cls, node: Node) -> Repeated:
        return cls(node, [None] * node.ndim, node.shape)

    @classmethod
    def data(cls, node: Node) -> Repeated:
        """Data, as one slice along each axis where they do not change."""
        if is_key(node.dtype) or node.size < 2:
            return cls.plain(node)
        value = squeezed(value_of(node))
        pattern = [_alike(size) if n == 1 else None for size, n in zip(node.shape, value.shape)]
        return cls(owned(value), pattern, node.shape, node) if any(pattern) else cls.plain(node)

    @classmethod
    def integers(cls, array: np.ndarray) -> Repeated:
        pattern = pattern_of(array)
        return cls(owned(firsts_of(array, pattern)), pattern, array.shape)

    @classmethod
    def variable(cls, shape: Sequence[int], dtype: Any, pattern: Pattern) -> Repeated:
        return cls(variable(distinct_shape(shape, pattern), dtype), pattern, shape)

    def by(self, pattern: Pattern) -> Node:
        """The slices for other classes, within each of which the array must not change."""
        if (pattern := tuple(pattern)) not in self._nodes:
            node = self.distinct
            for axis, (own, other) in enumerate(zip(self.pattern, pattern)):
                if own is not other:
                    positions = other.firsts if other else np.arange(self.shape[axis])
                    node = _take(node, axis, own.codes[positions] if own else positions)
            self._nodes[pattern] = node
        return self._nodes[pattern]

    @property
    def whole(self) -> Node:
        return self.by([None] * len(self.shape))

    def codes(self, axis: int) -> np.ndarray:
        """The slice of `distinct` at each position along an axis."""
        return classes.codes if (classes := self.pattern[axis]) else np.arange(self.shape[axis])

    def taken(self, axis: int, codes: np.ndarray) -> Repeated:
        """The array that has these slices of `distinct` along an axis."""
        pattern, shape = list(self.pattern), list(self.shape)
        pattern[axis], shape[axis] = (classes := _classes(codes)), len(codes)
        node = _take(self.distinct, axis, codes[classes.firsts] if classes else codes)
        return Repeated(node, pattern, shape)

    def reshaped(self, shape: Sequence[int]) -> Repeated:
        groups = list(_groups(self.shape, shape))
        sizes = tuple(math.prod(self.distinct.shape[old]) for old, _ in groups)
        node, pattern = apply(jnp.reshape, self.distinct, shape=sizes), list[Classes | None]()
        for axis, (old, new) in enumerate(groups):
            if not any(self.pattern[old]):
                pattern += [None] * len(shape[new])
                continue
            codes = map(self.codes, range(len(self.shape))[old])
            places = numbered(self.distinct.shape[old])[np.ix_(*codes)]
            found = Repeated.integers(places.reshape(shape[new]))
            node = _take(node, axis, found.distinct.value.ravel())
            pattern += found.pattern
        node = apply(jnp.reshape, node, shape=distinct_shape(shape, pattern))
        return Repeated(node, pattern, shape)
