"""The pandas frames or series of a batch, as arrays over its data sets.

The model is traced on stand-ins for them, which know only the commonest ways to take the numbers
out of a frame. Anything else raises, and the model is then traced on each data set's own frame.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partialmethod
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.frontend import containers
from bayesjax.runtime.errors import DataError
from bayesjax.runtime.lazy import pd


def _plain(column: Any, dtype: Any = None) -> Any:
    return jnp.array(column, dtype, copy=True)


def _statistic(column: Any, name: str, ddof: int = 1) -> Any:
    return getattr(_plain(column), name)(ddof=ddof)


def _refuse(*_: Any) -> Any:
    raise TypeError("Only the data set itself can show its categories.")


def _column(array: Any, categories: Any) -> Any:
    """The traced array itself, with some members of a series. JAX would refuse a wrapper as an
    index. An array is unequal to any string, so a categorical column must not be compared."""
    members: dict[str, Any]
    if categories is None:
        members = {name: partialmethod(_statistic, name) for name in ("std", "var")}
        members |= {"values": property(_plain), "to_numpy": _plain, "iloc": property(_plain)}
    else:
        members = dict.fromkeys(["__eq__", "__ne__", "__getitem__", "__iter__"], _refuse)
        members["cat"] = SimpleNamespace(codes=_column(_plain(array), None), categories=categories)
    array.__class__ = type("Column", (type(array),), {"__slots__": (), **members})
    return array


class _Frame:
    """`columns` are all the frame's, and `numbers` has those that hold any."""

    def __init__(self, numbers: Mapping[Any, Any], columns: Any, length: int) -> None:
        self._numbers, self.columns, self.shape = numbers, columns, (length, len(columns))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, list):
            return _Frame({name: self._numbers[name] for name in key}, pd.Index(key), len(self))
        return self._numbers[key]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(pd.DataFrame, name) or name not in self._numbers:
            raise AttributeError(name)
        return self._numbers[name]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self.columns else default

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def to_numpy(self, dtype: Any = None) -> Any:
        columns = [self._numbers[name].to_numpy(dtype) for name in self.columns]
        return jnp.stack(columns, axis=1)

    values, __jax_array__ = property(to_numpy), to_numpy

    def __matmul__(self, other: Any) -> Any:
        return self.to_numpy() @ other


class Tables:
    """Frames with the same columns, or else series."""

    def __init__(self, items: Sequence[Any]) -> None:
        self._items, self._is_frame = items, items[0].ndim == 2
        self.lengths = np.array([*map(len, items)])

    @classmethod
    def of(cls, items: Any) -> Tables | None:
        if not isinstance(items, list) or not all(map(containers.is_pandas, items)):
            return None
        first = items[0]
        if any(item.ndim != first.ndim for item in items):
            return None
        if first.ndim == 2 and not all(item.columns.equals(first.columns) for item in items):
            return None
        return cls(items) if first.ndim == 1 or first.columns.is_unique else None

    def are_aligned(self, other: Tables) -> np.ndarray:
        """For each data set, whether the two have one index, or else different lengths."""
        pairs = zip(self._items, other._items)
        return np.array([len(a) != len(b) or a.index.equals(b.index) for a, b in pairs])

    def _categories(self, key: Any) -> Any:
        """None for a column of numbers. Raises unless all the data sets code theirs alike."""
        if not hasattr(self._dtypes[key], "categories"):
            return None
        first, *rest = (
            (item[key] if self._is_frame else item).dtype.categories for item in self._items
        )
        if not all(map(first.equals, rest)):
            raise DataError("The data sets order their categories differently.")
        return first

    @cached_property
    def _whole(self) -> dict[Any, Any]:
        whole = pd.concat(self._items, ignore_index=True)
        return dict(whole.items()) if self._is_frame else {None: whole}

    @cached_property
    def _dtypes(self) -> dict[Any, Any]:
        return {key: column.dtype for key, column in self._whole.items()}

    @cached_property
    def _numbers(self) -> dict[Any, tuple[np.ndarray, Any]]:
        """The columns of numbers or of codes, end to end, each with any categories."""
        found = {}
        for key, column in self._whole.items():
            with contextlib.suppress(DataError):
                array = containers.to_array(str(key), column)
                if isinstance(array, np.ndarray) and array.dtype.kind in "biuf":
                    found[key] = array, self._categories(key)
        return found

    def stacked(self, indices: np.ndarray) -> dict[Any, np.ndarray]:
        """By column. Shorter items repeat themselves, as arrays do."""
        lengths, starts = self.lengths[indices, None], (self.lengths.cumsum() - self.lengths)
        rows = starts[indices, None] + np.arange(lengths.max()) % np.maximum(lengths, 1)
        return {key: array[rows] for key, (array, _) in self._numbers.items()}

    def stand_in(self, traced: Mapping[Any, Any]) -> Any:
        """From a traced array for each of the `stacked` columns."""
        columns = {key: _column(array, self._numbers[key][1]) for key, array in traced.items()}
        if not self._is_frame:
            return columns[None]
        return _Frame(columns, self._items[0].columns, len(next(iter(traced.values()))))
