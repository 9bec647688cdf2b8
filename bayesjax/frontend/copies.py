"""Copies of data, or of some of their rows, in the containers that they came in."""

from __future__ import annotations

import array as stdlib_array
import copy
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import jax
import narwhals as nw
import numpy as np

from bayesjax.frontend import containers
from bayesjax.frontend.containers import (
    as_series,
    as_table,
    is_atom,
    is_labels,
    is_numbers,
    is_pandas,
    is_xarray,
    private,
    unmasked,
)
from bayesjax.graph.nodes import is_frozen, is_key


def _widened(column: nw.Series[Any]) -> nw.Series[Any]:
    if column.dtype.is_float() or column.dtype.is_decimal():
        return column.cast(nw.Float64)
    if not column.dtype.is_integer():
        return column
    ends = [column.min(), column.max()] if column.null_count() < len(column) else []
    fits = all(abs(int(end)) < 2**63 for end in ends)
    return column.cast(nw.Int64) if fits else column


def _copied_table(table: Any) -> Any:
    """A widened copy of a narwhals frame or series."""
    if isinstance(table, nw.Series):
        table = _widened(table)
    else:
        narrow = [
            name
            for name, dtype in table.schema.items()
            if dtype.is_numeric() and dtype not in (nw.Float64, nw.Int64)
        ]
        if narrow:
            table = table.with_columns(_widened(table.get_column(name)) for name in narrow)
    if is_pandas(table.to_native()):
        return nw.from_native(table.to_native().copy(), allow_series=True)
    # Polars and Arrow may share memory with a NumPy array, and only a gather is sure to copy it.
    return table[np.arange(len(table))]


def _python_numbers(items: Any) -> Any:
    if type(items[0]) in (list, tuple):
        return type(items)(map(_python_numbers, items))
    return type(items)([x.item() if isinstance(x, np.generic) else x for x in items])


def snapshot(value: Any) -> Any:
    """A widened copy, in the same container, which later changes to the original leave alone."""
    if is_atom(value):
        return value
    if isinstance(value, np.ndarray):
        return private(unmasked(value) if isinstance(value, np.ma.MaskedArray) else value)
    if isinstance(value, np.floating | np.integer):
        return private(np.asarray(value))[()]
    if isinstance(value, jax.Array):
        if is_key(value.dtype) or (value.dtype == np.uint32 and value.shape == (2,)):
            return value  # A random key, of the new kind or the old.
        with jax.enable_x64():
            return jax.device_put(private(np.asarray(value)))
    if containers.is_numbers(value):
        return _python_numbers(value)
    is_multi_index = containers.is_instance(value, "pandas", "MultiIndex")
    if not is_multi_index and (table := containers.as_table(value)) is not None:
        return containers.in_container(value, _copied_table(table))
    if is_xarray(value):
        return value.copy(data=private(value.values))
    if containers.is_sparse(value):
        return value.astype(containers.widest(np.zeros(0, value.dtype)))
    return fresh(value)


def _lazy_copy(frame: Any) -> Any:
    """pandas copies a column when it is first written to, but not through the `.values` of one
    that NumPy does not hold."""
    own = frame.copy(deep=False)
    for index, dtype in enumerate(frame.dtypes):
        if not isinstance(dtype, np.dtype):
            own.isetitem(index, frame.iloc[:, index].array.copy())
    return own


def fresh(value: Any, writable: bool = False) -> Any:
    """A snapshot's value for one run of a model, which cannot change the snapshot through it.
    Arrays of numbers are read-only views, unless they must be `writable`."""
    if is_atom(value):
        return value
    if isinstance(value, np.ndarray):
        return value.view() if is_frozen(value) and not writable else value.copy()
    if type(value) in (list, tuple):
        is_nested = bool(value) and type(value[0]) in (list, tuple)
        return type(value)(map(fresh, value)) if is_nested else value[:]
    if is_xarray(value):
        return value.copy(data=fresh(value.values, writable))
    if containers.is_instance(value, "polars", "DataFrame", "Series"):
        return value.clone()
    if is_pandas(value):
        return value.copy() if writable or value.ndim == 1 else _lazy_copy(value)
    if containers.is_sparse(value) or containers.is_pandas_array(value):
        return value.copy()
    if containers.is_instance(value, "xarray", "Dataset"):
        return value.copy(deep=True)
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return copy.deepcopy(value)
    if isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools"):
        return itertools.tee(value, 1)[0]  # such as a `zip`, which one run would use up
    is_mutable = isinstance(value, set | deque | bytearray | stdlib_array.array)
    return copy.copy(value) if is_mutable else value


def shape_of(leaf: Any) -> tuple[int, ...] | None:
    """The shape of an array, a frame, a column, or a list of numbers or labels; otherwise None."""
    if is_numbers(leaf) or is_labels(leaf) or isinstance(leaf, range):
        return (len(leaf), *(shape_of(leaf[0]) or () if leaf else ()))
    shape = getattr(leaf, "shape", None)
    if shape is None and as_series(leaf) is not None:
        return (len(leaf),)
    return shape if isinstance(shape, tuple) and shape else None


def values(leaf: Any) -> np.ndarray:
    """The numbers or the labels in an array or a column."""
    if is_numbers(leaf):
        return containers.from_list(leaf)
    return leaf.toarray() if containers.is_sparse(leaf) else np.asarray(leaf)


def take(leaf: Any, axes: Mapping[int, Any]) -> Any:
    """The elements at these positions or slices of some axes."""
    for axis, index in axes.items():
        table = None if axis else as_table(leaf)
        if table is not None:
            leaf = containers.in_container(leaf, table[index])
        elif type(leaf) in (list, tuple, range) and not axis:
            leaf = list(leaf[index]) if isinstance(index, slice) else [leaf[i] for i in index]
        else:
            if not (containers.is_sparse(leaf) or containers.is_xarray(leaf)):
                leaf = values(leaf)
            leaf = (leaf.tocsr() if hasattr(leaf, "tocsr") else leaf)[*[slice(None)] * axis, index]
    return leaf


def column_for(table: Any, name: Any, array: np.ndarray) -> nw.Series[Any]:
    """A column with the library and the index of a narwhals frame or series."""
    column = nw.new_series(name, np.asarray(array), backend=table.implementation).to_native()
    if is_pandas(column):
        column.index = table.to_native().index
    return nw.from_native(column, series_only=True).alias(name)


def _column_like(old: nw.Series[Any], array: np.ndarray) -> nw.Series[Any]:
    new, zone = column_for(old, old.name, array), getattr(old.dtype, "time_zone", None)
    if containers.is_periods(old):
        periods = new.to_native().dt.to_period(old.to_native().dtype.freq)
        return nw.from_native(periods, series_only=True)
    return new.dt.replace_time_zone("UTC").dt.convert_time_zone(zone) if zone else new


def with_values(changed: Mapping[str, np.ndarray], name: str, value: Any) -> Any:
    """The container with other numbers or dates in it, if `changed` names it or its columns."""
    if (frame := containers.as_frame(value)) is not None:
        return containers.map_columns(partial(with_values, changed), name, frame)
    if name not in changed:
        return value
    array = changed[name]
    if (column := containers.as_series(value)) is not None:
        return containers.in_container(value, _column_like(column, array))
    if type(value) in (list, tuple):
        return type(value)(array.tolist())
    if is_xarray(value):
        return value.copy(data=array)
    if isinstance(value, jax.Array):
        with jax.enable_x64():
            return jax.device_put(array)
    return array if isinstance(value, np.ndarray) else array[()]
