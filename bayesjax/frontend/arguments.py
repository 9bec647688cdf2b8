"""A model's arguments as users hold them: pandas, polars, lists, masked arrays, any dtype.

A model first receives private copies of its arguments in their own containers, so that code
written for pandas means what it does in NumPyro. If it cannot digest them, it receives arrays.
Either way numbers are widened to 64 bits before any arithmetic can lose digits or overflow.
"""

from __future__ import annotations

import copy
import inspect
import numbers
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from bayesjax.errors import DataError
from bayesjax.execution import in_parallel, require_memory
from bayesjax.graph.nodes import Node, is_frozen, is_key

# Integers beyond this are measurements, not indices, and their squares overflow 64 bits.
_LARGEST_INTEGER = 2**31
_LARGE = 2**20  # elements, past which a copy takes milliseconds


@dataclass(frozen=True)
class Arguments:
    """A snapshot of the arguments of one call, which later changes to the originals leave alone."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # of `args`

    @classmethod
    def snapshot(
        cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Arguments:
        signature = inspect.signature(function)
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {i}" for i in range(len(names), len(args))]
        return cls(args, kwargs, tuple(names[: len(args)])).checked().copied()

    def copied(self) -> Arguments:
        return self.mapped(_copy)

    def checked(self) -> Arguments:
        _check_indexes(self)
        return self

    def declared(self, declare: Callable[[Node], Any]) -> Arguments:
        """These arguments with a traced array for each variable, if data are abstract."""
        return self.mapped(lambda _, leaf: declare(leaf) if isinstance(leaf, Node) else leaf)

    def as_arrays(self) -> Arguments:
        return self.mapped(to_array)

    def coded_like(self, training: Arguments) -> Arguments:
        """These arguments, with each categorical column coded as it was in the training data."""
        known = {name: leaf.dtype for name, leaf in training.columns() if _is_categorical(leaf)}

        def recode(name: str, leaf: Any) -> Any:
            if _is_pandas(leaf, "DataFrame"):
                changed = {c: recode(f"{name}[{c!r}]", leaf[c]) for c in leaf.columns}
                return type(leaf)(changed) if any(map(_is_categorical, changed.values())) else leaf
            if name not in known or not hasattr(leaf, "isin"):
                return leaf
            if not _is_categorical(leaf) and leaf.dtype.kind in "iuf":
                return leaf  # codes already
            unseen = np.asarray(leaf)[~np.asarray(leaf.isin(known[name].categories) | leaf.isna())]
            if unseen.size:
                raise DataError(
                    f"`{name}` has the category {unseen[0]!r}, which the training data did not. "
                    "Drop those rows, or fit again with that category among the known ones. For a "
                    "new group, grow its plate and pass integer codes."
                )
            return leaf.astype(object).astype(known[name])

        return self.mapped(recode)

    def absent(self, function: Callable[..., Any]) -> list[str]:
        """The arguments that are None, as given or by default."""
        bound = inspect.signature(function).bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return [name for name, value in bound.arguments.items() if value is None]

    def first_rows(self, count: int, of: Collection[int]) -> Arguments:
        """These arguments, with every array whose length is among `of` cut to `count` rows."""

        def cut(name: str, leaf: Any) -> Any:
            is_rows = (np.ndim(leaf) if hasattr(leaf, "shape") else _is_numbers(leaf)) and len(
                leaf
            ) in of
            return getattr(leaf, "iloc", leaf)[:count] if is_rows else leaf

        return self.mapped(cut)

    def with_gaps_at(self, number: float) -> Arguments:
        """These arguments with a number in place of every NaN."""

        def fill(name: str, leaf: Any) -> Any:
            if _is_pandas(leaf, "DataFrame"):
                return leaf.apply(partial(fill, name))
            if getattr(getattr(leaf, "dtype", None), "kind", "") != "f":
                return leaf
            return (
                leaf.fillna(number)
                if hasattr(leaf, "fillna")
                else np.where(np.isnan(leaf), number, leaf)
            )

        return self.mapped(fill)

    def leaves(self) -> list[tuple[str, Any]]:
        found: list[tuple[str, Any]] = []
        self.mapped(lambda name, leaf: found.append((name, leaf)))
        return found

    def columns(self) -> Iterator[tuple[str, Any]]:
        """The leaves, with each data frame taken apart."""
        for name, leaf in self.leaves():
            if _is_frame(leaf):
                yield from ((f"{name}[{column!r}]", leaf[column]) for column in leaf.columns)
            else:
                yield name, leaf

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """The numeric columns, for messages that name where a value came from."""
        for name, leaf in self.columns():
            try:
                array = leaf if type(leaf) is np.ndarray else np.asarray(to_array(name, leaf))
            except (DataError, TypeError):
                continue
            if array.dtype.kind in "biuf":
                yield name, array

    def mapped(self, function: Callable[[str, Any], Any]) -> Arguments:
        args = tuple(map(partial(_map_leaves, function), self.names, self.args))
        kwargs = {name: _map_leaves(function, name, value) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)


def _map_leaves(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    """By hand, since JAX would sort a dictionary's keys, and models loop over them."""
    inner = partial(_map_leaves, function)
    if type(value) is dict:
        return {key: inner(f"{name}[{key!r}]", item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, (f"{name}.{field}" for field in value._fields), value))
    if type(value) in (list, tuple) and not _is_numbers(value):
        return type(value)(inner(f"{name}[{index}]", item) for index, item in enumerate(value))
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        record = copy.copy(value)
        for field in [f.name for f in fields(value)] if is_dataclass(value) else vars(value):
            object.__setattr__(record, field, inner(f"{name}.{field}", getattr(value, field)))
        return record
    return function(name, value)


def _is_numbers(value: Any) -> bool:
    """Whether this is a list of numbers, or a list of such lists of one length."""
    if type(value) not in (list, tuple) or not value:
        return False
    if type(value[0]) in (list, tuple):
        return all(_is_numbers(row) and len(row) == len(value[0]) for row in value)
    kinds = set(map(type, value)) - {type(None)}
    return bool(kinds) and all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds)


def _is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, tuple(getattr(pandas, k) for k in kinds))


def _is_polars(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "polars"


def _is_xarray(value: Any) -> bool:
    return type(value).__name__ == "DataArray"


def _is_frame(value: Any) -> bool:
    return _is_pandas(value, "DataFrame") or (_is_polars(value) and hasattr(value, "columns"))


def _is_categorical(value: Any) -> bool:
    return _is_pandas(getattr(value, "dtype", None), "CategoricalDtype")


def _check_indexes(arguments: Arguments) -> None:
    first: dict[int, tuple[str, Any]] = {}
    for name, leaf in arguments.leaves():
        if _is_xarray(leaf) and leaf.ndim == 1 and leaf.indexes:
            leaf = leaf.to_series()
        if _is_pandas(leaf, "Series", "DataFrame"):
            other, index = first.setdefault(len(leaf), (name, leaf.index))
            if not index.equals(leaf.index):
                row = int(np.argmax(index.to_numpy(object) != leaf.index.to_numpy(object)))
                raise DataError(
                    f"`{other}` and `{name}` have different pandas indexes: row {row} is labelled "
                    f"{index[row]} in one and {leaf.index[row]} in the other. Align them with "
                    f"`{name}.reindex({other}.index)`, or pass `.to_numpy()` to pair by position."
                )


def _widest(array: np.ndarray) -> Any:
    if array.dtype.kind in "iu":
        size = max(abs(int(array.min(initial=0))), int(array.max(initial=0)))
        if size <= _LARGEST_INTEGER:
            return np.int64
        # Identifiers that floating point would confuse stay as they are.
        distinct = size < 2**53 or np.unique(array.astype(float)).size == np.unique(array).size
        return np.float64 if distinct else array.dtype
    return np.float64 if jax.numpy.issubdtype(array.dtype, np.floating) else array.dtype


def _private(array: np.ndarray) -> np.ndarray:
    """A widened, read-only copy, aligned so that JAX can share it rather than copy it again."""
    if array.dtype == object and _is_numbers(array.ravel().tolist()):
        array = _from_list(array.tolist())
    dtype = np.dtype(_widest(array))
    if dtype.kind not in "biuf":
        return array.copy()
    if dtype == array.dtype and isinstance(array, np.memmap) and is_frozen(array):
        return np.asarray(array)
    if array.size > _LARGE:
        jax.device_put(0.0)  # JAX lets go of an earlier posterior's data only at its next call.
    store = np.empty(array.size * dtype.itemsize + 64, np.uint8)
    start = -store.ctypes.data % 64
    private = store[start : start + array.size * dtype.itemsize].view(dtype).reshape(array.shape)
    # Most of the time goes on the first touch of each page, which threads can share.
    parts = min(len(array), 8) if array.size > _LARGE else 0
    pairs = (
        zip(np.array_split(private, parts), np.array_split(array, parts))
        if parts
        else [(private, array)]
    )
    in_parallel(lambda pair: np.copyto(pair[0], pair[1], "unsafe"), pairs)
    store.flags.writeable = private.flags.writeable = False
    return private


def _from_list(value: Any) -> np.ndarray:
    array = np.array(value)
    return array.astype(float) if array.dtype == object else array  # None becomes NaN


def _copy(name: str, value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray):
        return _private(value.astype(float).filled(np.nan) if value.mask.any() else value.data)
    if isinstance(value, np.ndarray):
        return _private(value)
    if isinstance(value, np.floating | np.integer):
        return _private(np.asarray(value))[()]
    if isinstance(value, jax.Array) and not is_key(value.dtype):
        with jax.enable_x64():
            return jax.device_put(_private(np.asarray(value)))
    if _is_numbers(value):
        array = _from_list(value)  # Lists of integers may be sizes, and tuples may be settings.
        return _private(array) if type(value) is list and array.dtype.kind == "f" else value[:]
    if _is_pandas(value, "Series"):
        if value.dtype.kind not in "iuf":
            return value.copy()
        widest = np.dtype(_widest(value.dropna().to_numpy())).name
        nullable = widest.capitalize().replace("Ui", "UI")
        return value.astype(widest if isinstance(value.dtype, np.dtype) else nullable).copy()
    if _is_xarray(value):
        return value.copy(data=_private(value.values))
    if _is_pandas(value, "DataFrame"):
        private = value.copy()
        for index in range(value.shape[1]):
            private.isetitem(index, _copy(name, value.iloc[:, index]))
        return private
    if _is_polars(value) and hasattr(value, "to_numpy"):
        if _is_frame(value):
            return type(value)([_copy(name, column) for column in value.get_columns()])
        if not value.dtype.is_numeric():
            return value.clone()
        return value.cast(int if _widest(value.drop_nulls().to_numpy()) == np.int64 else float)
    return value.copy() if hasattr(value, "to_numpy") and hasattr(value, "copy") else value


class Labelled(np.ndarray):
    """A column's numbers, which still answer to the attributes of the column itself."""

    _name: str
    _source: Any

    def __getattr__(self, attribute: str) -> Any:
        if attribute == "values":
            return self.view(np.ndarray)
        if attribute == "to_numpy":
            return lambda dtype=None, **_: np.asarray(self, dtype)
        if attribute.startswith("_") or "_source" not in vars(self):
            raise AttributeError(f"A NumPy array has no attribute '{attribute}'")
        return _forward(self._name, getattr(self._source, attribute))


class Table(Labelled):
    """A data frame's numbers, whose columns can still be picked by name."""

    def __getitem__(self, key: Any) -> Any:
        names = key if isinstance(key, list) and key else [key]
        if "_source" in vars(self) and all(isinstance(name, str) for name in names):
            return to_array(f"{self._name}[{key!r}]", self._source[key])
        return np.asarray(self)[key]


class _Proxy:
    """A frame with columns that are not numbers, or an accessor such as `.cat` or `.loc`."""

    def __init__(self, name: str, source: Any) -> None:
        self._name, self._source = name, source

    def __getattr__(self, attribute: str) -> Any:
        return _forward(f"{self._name}.{attribute}", getattr(self._source, attribute))

    def __getitem__(self, key: Any) -> Any:
        return _forward(f"{self._name}[{key!r}]", self._source[key])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _forward(self._name, self._source(*args, **kwargs))

    def __len__(self) -> int:
        return len(self._source)


def _forward(name: str, value: Any) -> Any:
    accessor = type(value).__name__.endswith(("Accessor", "Indexer", "Properties"))
    if accessor or inspect.ismethod(value):
        return _Proxy(name, value)
    return to_array(name, value) if _is_frame(value) or hasattr(value, "to_frame") else value


def _codes(name: str, labels: Any, codes: np.ndarray) -> np.ndarray:
    if (codes < 0).any():
        raise DataError(
            f"`{name}` has a missing category in row {int(np.argmax(codes < 0))}. Drop the row, "
            "or give missing values a category of their own."
        )
    if labels.dtype.kind in "iuf" and not np.array_equal(labels, np.arange(len(labels))):
        raise DataError(
            f"`{name}` is categorical with numbers for categories ({labels[0]}, ...), so it could "
            "mean those numbers or their codes. Pass its `.cat.codes` or its `.astype(float)`."
        )
    return codes


def _numbers(name: str, column: Any) -> np.ndarray:
    if _is_categorical(column):
        categorical = getattr(column, "array", column)
        return _codes(name, categorical.categories, categorical.codes)
    if _is_polars(column):
        if type(column.dtype).__name__ == "Enum":
            codes = column.to_physical().cast(int).fill_null(-1).to_numpy()
            return _codes(name, column.dtype.categories.to_numpy(), codes)
        return column.to_numpy()
    dtype = getattr(column.dtype, "numpy_dtype", None)  # nullable and Arrow columns have one
    if dtype is not None and dtype.kind in "biuf":
        missing = column.isna().any()
        if missing and dtype.kind == "b":  # As a mask, NaN would count as true.
            raise DataError(
                f"`{name}` is missing in row {int(np.argmax(column.isna()))}. Say what that "
                "means with `fillna(False)`, or drop the row."
            )
        return column.to_numpy(float, na_value=np.nan) if missing else column.to_numpy(dtype)
    return np.asarray(column)


def to_array(name: str, value: Any) -> Any:
    """A writable NumPy array of the numbers in any container; anything else, unchanged."""
    if _is_frame(value):
        columns = [value[column] for column in value.columns]
        if any(map(_is_categorical, columns)):
            return _Proxy(name, value)
        array, kind = np.column_stack([_numbers(name, column) for column in columns]), Table
    elif _is_numbers(value) or (type(value) is list and not value):
        return np.array(_private(_from_list(value)))
    elif isinstance(value, np.ndarray):
        return np.array(_copy(name, value))
    elif hasattr(value, "toarray"):  # a SciPy sparse matrix
        require_memory(2 * np.prod(value.shape), f"`{name}` as a dense matrix", "Use group codes.")
        return _private(value.toarray())
    elif hasattr(value, "to_numpy") and hasattr(value, "dtype"):
        array, kind = _numbers(name, value), Labelled  # type: ignore[assignment]
    else:
        return np.asarray(value) if isinstance(value, range) else value
    array = _private(array)
    if array.dtype.kind not in "biuf":
        return _Proxy(name, value) if kind is Table else value
    labelled = np.array(array).view(kind)
    labelled._name, labelled._source = name, value
    return labelled
