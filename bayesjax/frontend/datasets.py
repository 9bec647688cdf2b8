"""The arguments of a batch: a snapshot, each data set's share of it, and its stacked arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import to_array
from bayesjax.graph.nodes import Node, variable
from bayesjax.runtime.errors import DataError

_WASTE = 4  # the most that padding may multiply the rows by


@dataclass(frozen=True)
class Shared:
    value: Any


def shared(value: Any) -> Shared:
    """Mark an argument of `model.batch` as the same for every data set."""
    return Shared(value)


def _is_numbers(item: Any) -> bool:
    return isinstance(item, np.ndarray | np.generic | jax.Array) and item.dtype.kind in "biuf"


class _Each:
    """An item for each data set: an array, or a list."""

    def __init__(self, name: str, value: Any) -> None:
        if not isinstance(value, list | tuple):
            value = to_array(name, value) if np.ndim(value) else None
            if value is None:
                raise DataError(
                    f"`{name}` has no axis over the data sets. If they share it, pass "
                    f"`bj.shared({name})`."
                )
        own = list(value) if isinstance(value, tuple) else value
        self.items: Any = Arguments((own,), {}, (name,)).copied().args[0]
        self._given = self.items  # A data set's own list stays one.
        if isinstance(own, list) and all(isinstance(x, list | int | float) for x in self.items):
            arrays = (np.array(x, float if None in np.ravel(x) else None) for x in self.items)
            self.items = [np.asarray(to_array(name, array)) for array in arrays]

    def __getitem__(self, index: int) -> Any:
        item = self._given[index]
        return item.item() if isinstance(item, np.generic | np.ndarray) and not item.ndim else item

    @property
    def lengths(self) -> np.ndarray | None:
        """Of the items, if they are arrays of numbers that differ in nothing else."""
        if not isinstance(self.items, list):
            return np.zeros(len(self.items), int) if _is_numbers(self.items) else None
        kinds = {(x.ndim, x.shape[1:]) if _is_numbers(x) else None for x in self.items}
        if None in kinds or len(kinds) > 1:
            return None
        lengths = np.array([len(x) if x.ndim else 0 for x in self.items])
        return lengths * (np.ptp(lengths) > 0)

    def stacked(self, indices: np.ndarray) -> np.ndarray:
        """Shorter items repeat themselves, so that the padding is as valid as the data."""
        if isinstance(self.items, list):
            items = [np.asarray(self.items[index]) for index in indices]
            shape = max(item.shape for item in items)
            array = np.stack([a if a.shape == shape else np.resize(a, shape) for a in items])
        else:
            array = np.asarray(self.items)[indices]
        # A data set's own flag is a Python bool, which adds as an integer does.
        return array.astype(int) if array.dtype == bool and array.ndim == 1 else array


class Datasets:
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._parts: dict[str, _Each] = {}
        names = Arguments.snapshot(function, (None,) * len(args), {}).names

        def wrap(name: str, value: Any) -> Any:
            if value is None or isinstance(value, Shared):
                return value and value.value
            if isinstance(value, dict):
                return {key: wrap(f"{name}[{key!r}]", item) for key, item in value.items()}
            return self._parts.setdefault(name, _Each(name, value))

        given = tuple(map(wrap, names, args)), {name: wrap(name, v) for name, v in kwargs.items()}
        self._given = Arguments.snapshot(function, *given)
        counts = {name: len(part.items) for name, part in self._parts.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            found = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
            raise DataError(
                "A batch needs one item for each data set in every argument, and "
                f"{found or 'none has any'}. Wrap an argument that they share in `bj.shared`."
            )
        self.count = next(iter(counts.values()))
        patterns = [part.lengths for part in self._parts.values()]
        ragged = [lengths for lengths in patterns if lengths is not None and lengths.any()]
        self.lengths = ragged[0] if ragged else np.ones(self.count, int)
        self._stacks = np.all([self.lengths > 0, *(own == self.lengths for own in ragged)], axis=0)
        self._stacks &= all(lengths is not None for lengths in patterns)

    def arguments(self, index: int) -> Arguments:
        own = self._given.mapped(lambda _, leaf: leaf[index] if isinstance(leaf, _Each) else leaf)
        return own.checked()

    def stackable(self) -> Iterator[np.ndarray]:
        """Sets of data sets, in order, that are alike enough to be padded to one shape."""
        left = self._stacks.copy()
        while left.any():
            longest = self.lengths[left].max()
            even = _WASTE * self.lengths[left].mean() >= longest
            chosen = left & (even | (_WASTE * self.lengths >= longest))
            yield np.flatnonzero(chosen)
            left &= ~chosen

    def abstract(self, indices: np.ndarray) -> tuple[Arguments, dict[Node, np.ndarray], list[Node]]:
        """The arguments with a variable for each array; the values of those by data set; and the
        ones that are padded."""
        data: dict[Node, np.ndarray] = {}
        padded = []

        def declare(name: str, leaf: Any) -> Any:
            if not isinstance(leaf, _Each):
                return leaf
            array = leaf.stacked(indices)
            data[node := variable(array.shape[1:], array.dtype)] = array
            if np.any(leaf.lengths) and np.ptp(self.lengths[indices]):
                padded.append(node)
            return node

        return self._given.mapped(declare), data, padded
