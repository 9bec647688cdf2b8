"""The labels of a batch's data sets: reading them from its arguments, and finding one by them."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Number
from typing import Any

import numpy as np

from bayesjax.core.pickling import Stored
from bayesjax.frontend.containers import is_instance, is_pandas, is_xarray, to_array
from bayesjax.runtime.errors import DataError, Error
from bayesjax.runtime.lazy import pd


class NoSuchDataSet(Error, KeyError, IndexError):
    """Whichever of those a caller would catch, for a label or for a position."""

    __str__ = Error.__str__  # A `KeyError` would quote its message.


def _is_integer(key: Any) -> bool:
    return isinstance(key, Integral) and not isinstance(key, bool)


@dataclass(frozen=True)
class Roster(Stored):
    """`labels` has a tuple for each data set if there are several keys, whose `names` follow."""

    labels: Sequence[Any]
    names: Sequence[Any] = (None,)

    @classmethod
    def of(cls, index: Any) -> Roster:
        """From a pandas index."""
        is_default = isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index)))
        return cls(range(len(index)) if is_default else index.tolist(), list(index.names))

    def _state(self) -> dict[str, Any]:
        return {"labels": self.labels, "names": self.names}

    @property
    def is_default(self) -> bool:
        """Whether the data sets are only numbered."""
        return isinstance(self.labels, range)

    @cached_property
    def index(self) -> pd.Index:
        if len(self.names) > 1:
            return pd.MultiIndex.from_tuples(self.labels, names=self.names)
        return pd.Index(self.labels, name=self.names[0], tupleize_cols=False)

    @cached_property
    def _has_numbers(self) -> bool:
        """Whether an integer could be meant as a label, or as the first key of one."""
        firsts = (own[0] if isinstance(own, tuple) and own else own for own in self.labels)
        return any(isinstance(first, Number) and first == first for first in firsts)

    def text(self, position: int) -> str:
        label = self.labels[position]
        keys = label if isinstance(label, tuple) else [label]
        return ", ".join(str(key).removesuffix(" 00:00:00") for key in keys)

    def at(self, position: Any) -> int:
        """A position, which may count from the end."""
        if not _is_integer(position):
            raise NoSuchDataSet(
                f"A position is one integer, not {reprlib.repr(position)}. For several data sets, "
                "pass them to `model.batch`."
            )
        if not -len(self.labels) <= position < len(self.labels):
            raise NoSuchDataSet(f"There are {len(self.labels):,} data sets, so no {position}.")
        return int(position) % len(self.labels)

    def labelled(self, label: Any) -> int | None:
        """The position of the one data set with this label."""
        try:
            found = self.index.get_loc(label)
        except (KeyError, TypeError, pd.errors.InvalidIndexError):
            return None
        return int(found) if isinstance(found, Integral) else None

    def find(self, key: Any) -> int:
        """A label's position. An integer is a position only if no label is a number."""
        if self.is_default or (_is_integer(key) and not self._has_numbers):
            return self.at(key)
        if (position := self.labelled(key)) is not None:
            return position
        advice = " An integer is a label here. For a position, use `.iloc`." * _is_integer(key)
        raise NoSuchDataSet(
            f"No data set is labelled {reprlib.repr(key)}. The labels are "
            f"{reprlib.repr(list(self.labels))}.{advice}"
        )

    def order(self, name: str, other: Roster, other_name: str) -> np.ndarray:
        """Where each of these data sets is among those of another argument, whose keys may be the
        same in another order."""
        index = other.index
        if len(self.names) > 1 and Counter(other.names) == Counter(set(self.names)):
            index = index.reorder_levels([other.names.index(own) for own in self.names])
        found = index.get_indexer(self.index) if len(self.names) == len(other.names) else [-1]
        for place in np.flatnonzero(np.less(found, 0))[:1]:
            raise DataError(
                f"`{name}` has a data set labelled {self.labels[place]!r}, which `{other_name}` "
                "lacks. Give them the same labels, or pass a list or an array to pair them by "
                "position."
            )
        return np.asarray(found)


def _pandas_groups(groups: Any) -> tuple[Roster, list[Any]]:
    sizes, pairs = groups.size(), list(groups)
    names = list(sizes.index.names if sizes.ndim == 1 else sizes.columns[:-1]) or [None]
    return _keyed([key for key, _ in pairs], names), [item for _, item in pairs]


def _polars_groups(groups: Any) -> tuple[Roster, list[Any]]:
    """Sorted, unless they `maintain_order`, since polars would give another order each time."""
    pairs = [*iter(groups)]
    if not groups.maintain_order:
        pairs.sort(key=lambda pair: [(part is None, part) for part in pair[0]])
    keys = [key for key, _ in pairs]
    return _keyed(keys, [None] * max(map(len, keys), default=1)), [item for _, item in pairs]


def _keyed(keys: list[Any], names: list[Any]) -> Roster:
    def plain(key: Any) -> Any:
        if not isinstance(key, tuple):
            return key.item() if isinstance(key, np.number | np.bool_ | np.str_) else key
        return plain(key[0]) if len(key) == len(names) == 1 else tuple(map(plain, key))

    return Roster([*map(plain, keys)], names)


def _rows(name: str, value: Any) -> Any:
    """An item for each row of a pandas frame or series."""
    if isinstance(array := to_array(name, value), np.ndarray):
        return array
    return value.tolist() if value.ndim == 1 else [row for _, row in value.iterrows()]


def read(name: str, value: Any) -> tuple[Roster | None, Any]:
    """The labels that an argument gives its data sets, if any, and its items."""
    if is_instance(value, "pandas.core.groupby", "DataFrameGroupBy", "SeriesGroupBy"):
        roster, items = _pandas_groups(value)
    elif is_instance(value, "polars.dataframe.group_by", "GroupBy"):
        roster, items = _polars_groups(value)
    elif isinstance(value, Mapping):
        widths = {len(key) if isinstance(key, tuple) else 1 for key in value}
        names = [None] * (widths.pop() if len(widths) == 1 else 1)
        roster, items = _keyed(list(value), names), list(value.values())
    elif is_pandas(value):
        roster, items = Roster.of(value.index), _rows(name, value)
    elif is_xarray(value) and value.ndim and value.dims[0] in value.indexes:
        roster, items = Roster.of(value.indexes[value.dims[0]]), value
    else:
        return None, value
    for place in np.flatnonzero(roster.index.duplicated())[:1]:
        raise DataError(
            f"`{name}` has the label {roster.labels[place]!r} more than once. If those rows make "
            "one data set, pass its `.groupby(level=0)`; if each is its own, its `.to_numpy()`."
        )
    return roster, items


def agreed(rosters: Mapping[str, Roster]) -> tuple[Roster | None, dict[str, np.ndarray]]:
    """The labels of the batch, and the order that puts each argument's items under them. A default
    index goes by position, unless its numbers could be meant as labels."""
    given = [name for name, roster in rosters.items() if not roster.is_default]
    if not given:
        return None, {}
    first, orders = rosters[given[0]], {}
    for name, own in rosters.items():
        if own is not first and (name in given or any(map(_is_integer, first.labels))):
            own.order(name, first, given[0])
            orders[name] = first.order(given[0], own, name)
    return first, orders


class _ByPosition[T]:
    def __init__(self, roster: Roster, member: Callable[[int], T]) -> None:
        self._roster, self._member = roster, member

    def __getitem__(self, position: int) -> T:
        return self._member(self._roster.at(position))


class Indexed[T]:
    """Something for each data set of a `roster`."""

    roster: Roster

    def _member(self, position: int) -> T:
        raise NotImplementedError

    def _sound(self) -> Sequence[int]:
        """The positions that have a member."""
        raise NotImplementedError

    @property
    def index(self) -> pd.Index:
        """The label of each data set, or its number."""
        return self.roster.index

    @property
    def iloc(self) -> _ByPosition[T]:
        """`iloc[i]` is the data set at a position, whatever the labels."""
        return _ByPosition(self.roster, self._member)

    def items(self) -> Iterator[tuple[Any, T]]:
        """Each data set after its label, leaving out those that failed."""
        return ((self.roster.labels[at], self._member(at)) for at in self._sound())

    def __len__(self) -> int:
        return len(self.roster.labels)

    def __getitem__(self, key: Any) -> T:
        return self._member(self.roster.find(key))

    def __contains__(self, label: Any) -> bool:
        return self.roster.labelled(label) is not None

    def __iter__(self) -> Iterator[T]:
        return map(self._member, range(len(self)))

    def __reversed__(self) -> Iterator[T]:
        return map(self._member, reversed(range(len(self))))
