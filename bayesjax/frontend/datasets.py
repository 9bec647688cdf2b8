"""The arguments of a batch: a snapshot, each data set's share of it, and its stacked arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any

import jax
import numpy as np

from bayesjax.frontend import roster
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import to_array
from bayesjax.frontend.roster import Roster
from bayesjax.frontend.tables import Tables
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


def _snapshot(name: str, value: Any) -> Any:
    """A copy of an argument's items: an array, or a list."""
    if not isinstance(value, list | tuple):
        value = to_array(name, value) if np.ndim(value) else None
        if value is None:
            raise DataError(
                f"`{name}` has no axis over the data sets. If they share it, pass "
                f"`bj.shared({name})`."
            )
    own = list(value) if isinstance(value, tuple) else value
    return Arguments((own,), {}, (name,)).copied().args[0]


class _Each:
    """An item for each data set."""

    def __init__(self, name: str, given: Any) -> None:
        self.items = self.given = given  # A data set's own list stays one.
        if isinstance(given, list) and all(isinstance(x, list | int | float) for x in given):
            arrays = (np.array(x, float if None in np.ravel(x) else None) for x in given)
            self.items = [np.asarray(to_array(name, array)) for array in arrays]
        self.tables = Tables.of(given)

    def __getitem__(self, index: int) -> Any:
        item = self.given[index]
        return item.item() if isinstance(item, np.generic | np.ndarray) and not item.ndim else item

    @cached_property
    def lengths(self) -> np.ndarray | None:
        """Of the items, or zeros if all have one, if they are pandas objects or arrays of numbers
        that differ in nothing else."""
        if self.tables:
            return self.tables.lengths * (np.ptp(self.tables.lengths) > 0)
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


def alike(lengths: np.ndarray, among: np.ndarray) -> Iterator[np.ndarray]:
    """Sets of data sets, in order, whose lengths are close enough to be padded to one."""
    left = among.copy()
    while left.any():
        longest = lengths[left].max()
        even = _WASTE * lengths[left].mean() >= longest
        chosen = left & (even | (_WASTE * lengths >= longest))
        yield np.flatnonzero(chosen)
        left &= ~chosen


def key_sets(value: Any) -> Iterator[frozenset[Any]]:
    """Those of a dict and of the dicts inside it, any of which may be the labels of data sets."""
    if isinstance(value, dict) and value:
        yield frozenset(value)
        for item in value.values():
            yield from key_sets(item)


class Datasets:
    """`given` has None where `items` has, under that name, something for each data set."""

    def __init__(self, given: Arguments, items: dict[str, Any], labels: Roster) -> None:
        self._given, self.roster, self.count = given, labels, len(labels.labels)
        self._parts = {name: _Each(name, own) for name, own in items.items()}
        patterns = [part.lengths for part in self._parts.values()]
        ragged = [lengths for lengths in patterns if lengths is not None and lengths.any()]
        self.lengths = ragged[0] if ragged else np.ones(self.count, int)
        self._stacks = np.all([self.lengths > 0, *(own == self.lengths for own in ragged)], axis=0)
        self._stacks &= all(lengths is not None for lengths in patterns)
        for one, other in combinations(filter(None, (p.tables for p in self._parts.values())), 2):
            self._stacks &= one.are_aligned(other)

    @classmethod
    def read(
        cls, function: Callable[..., Any], args: Any, kwargs: Any, keys: Collection[Any] = ()
    ) -> Datasets:
        """A dict with these `keys` has an item for each data set. Any other holds arguments."""
        names = Arguments.snapshot(function, (None,) * len(args), {}).names
        items, rosters = dict[str, Any](), dict[str, Roster]()

        def taken_out(name: str, value: Any) -> Any:
            if value is None or isinstance(value, Shared):
                return value and value.value
            if isinstance(value, dict) and not (keys and value.keys() == keys):
                return {key: taken_out(f"{name}[{key!r}]", item) for key, item in value.items()}
            labels, own = roster.read(name, value)
            items[name] = _snapshot(name, own)
            rosters.update({name: labels} if labels else {})
            return None

        given = (*map(taken_out, names, args),), {k: taken_out(k, v) for k, v in kwargs.items()}
        labels, orders = roster.agreed(rosters)
        counts = {name: len(own) for name, own in items.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            found = ", ".join(f"`{name}` has {count}" for name, count in counts.items())
            raise DataError(
                "A batch needs one item for each data set in every argument, and "
                f"{found or 'none has any'}. Wrap an argument that they share in `bj.shared`."
            )
        for name, order in orders.items():
            own = items[name]
            items[name] = [own[at] for at in order] if isinstance(own, list) else own[order]
        labels = labels or Roster(range(max(counts.values())))
        return cls(Arguments.snapshot(function, *given), items, labels)

    @property
    def state(self) -> dict[str, Any]:
        """As plain values, but for the roster."""
        items = {name: part.given for name, part in self._parts.items()}
        return {"given": self._given.stored(), "items": items}

    @classmethod
    def restored(cls, state: dict[str, Any], labels: Roster) -> Datasets:
        return cls(Arguments(**state["given"]), state["items"], labels)

    def _filled(self, fill: Callable[[_Each], Any]) -> Arguments:
        parts = self._parts
        return self._given.mapped(lambda name, leaf: fill(parts[name]) if name in parts else leaf)

    def arguments(self, index: int) -> Arguments:
        return self._filled(lambda part: part[index]).checked()

    def stackable(self) -> Iterator[np.ndarray]:
        """Sets of data sets, in order, that are alike enough to be padded to one shape."""
        return alike(self.lengths, self._stacks)

    def abstract(self, indices: np.ndarray) -> tuple[Arguments, dict[Node, np.ndarray], list[Node]]:
        """The arguments with a variable for each array; the values of those by data set; and the
        ones that are padded."""
        data: dict[Node, np.ndarray] = {}
        padded = []

        def declare(part: _Each, array: np.ndarray) -> Node:
            data[node := variable(array.shape[1:], array.dtype)] = array
            if np.any(part.lengths) and np.ptp(self.lengths[indices]):
                padded.append(node)
            return node

        def fill(part: _Each) -> Any:
            if part.tables is None:
                return declare(part, part.stacked(indices))
            return {key: declare(part, a) for key, a in part.tables.stacked(indices).items()}

        return self._filled(fill), data, padded

    def with_stand_ins(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """The model as it takes `abstract` arguments, in which a pandas object is a dict."""
        tables = {name: part.tables for name, part in self._parts.items() if part.tables}

        def dressed(name: str, value: Any) -> Any:
            if name in tables:
                return tables[name].stand_in(value)
            if any(own.startswith(f"{name}[") for own in tables):
                return {key: dressed(f"{name}[{key!r}]", item) for key, item in value.items()}
            return value

        def model(*args: Any, **kwargs: Any) -> Any:
            given = map(dressed, self._given.names, args)
            return function(*given, **{name: dressed(name, v) for name, v in kwargs.items()})

        return model if tables else function
