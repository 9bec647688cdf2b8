"""Recognise and read the containers that users hold data in.

Data frames and their columns are read through narwhals. Numbers are widened to 64 bits when they
are copied, before any arithmetic can lose digits.
"""

from __future__ import annotations

import array as stdlib_array
import datetime
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import chain
from typing import Any

import jax
import narwhals as nw
import numpy as np
from narwhals import dependencies
from narwhals.exceptions import DuplicateError

from bayesjax.graph.nodes import is_frozen
from bayesjax.runtime.errors import DataError
from bayesjax.runtime.execution import in_parallel
from bayesjax.runtime.memory import require_memory

_LARGE = 2**20  # elements, past which a copy takes milliseconds
_DATES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
# Ruled out at once, since narwhals is slow to refuse and a list of records has many leaves.
_BUILT_IN = frozenset({bool, float, int, list, str, tuple, type(None), np.float64, np.ndarray})


class AmbiguousData(DataError):
    """The model can be read in two ways on these data, so no other reading should be tried."""


class StandIn:
    """What a model receives in place of a container, and which knows the numbers in it."""

    __slots__ = ()

    def _as_array(self) -> np.ndarray:
        raise NotImplementedError


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    owner = sys.modules.get(module)
    return owner is not None and isinstance(value, tuple(getattr(owner, c) for c in classes))


def is_pandas(value: Any) -> bool:
    """Whether this is a pandas frame or series, and so has an index."""
    return is_instance(value, "pandas", "DataFrame", "Series")


def is_pandas_array(value: Any) -> bool:
    """Whether this is a pandas column with no series around it."""
    is_extension = is_instance(value, "pandas.api.extensions", "ExtensionArray")
    return is_extension or dependencies.is_pandas_index(value)


def is_xarray(value: Any) -> bool:
    return is_instance(value, "xarray", "DataArray")


def is_sparse(value: Any) -> bool:
    return is_instance(value, "scipy.sparse", "sparray", "spmatrix")


def as_frame(value: Any) -> nw.DataFrame[Any] | None:
    """A data frame of any library, if its columns have distinct names; otherwise None."""
    if type(value) in _BUILT_IN:
        return None
    try:
        return nw.from_native(value) if dependencies.is_into_dataframe(value) else None
    except DuplicateError:
        return None


def as_series(value: Any) -> nw.Series[Any] | None:
    """A column of any library, with or without a series around it; otherwise None."""
    if type(value) in _BUILT_IN:
        return None
    if is_pandas_array(value):
        value = dependencies.get_pandas().Series(value)
    elif is_instance(value, "pyarrow", "Array"):
        value = dependencies.get_pyarrow().chunked_array([value])
    return nw.from_native(value, series_only=True) if dependencies.is_into_series(value) else None


def as_table(value: Any) -> Any:
    """A frame or a column of any library, as narwhals has it; otherwise None."""
    frame = as_frame(value)
    return as_series(value) if frame is None else frame


def in_container(value: Any, table: Any) -> Any:
    """A frame or column in the kind of container that `as_table` took `value` from."""
    native = table.to_native()
    if dependencies.is_into_series(value) or isinstance(table, nw.DataFrame):
        return native
    if dependencies.is_pandas_index(value):
        return dependencies.get_pandas().Index(native)
    return native.array if is_pandas(native) else native.combine_chunks()


def column_name(frame: str, key: Any) -> str:
    """The name under which a model reaches a column, such as `data['x']`."""
    return f"{frame}[{key!r}]"


def columns_of(name: str, frame: nw.DataFrame[Any]) -> dict[str, nw.Series[Any]]:
    return {column_name(name, key): frame.get_column(key) for key in frame.columns}


def map_columns(function: Callable[[str, Any], Any], name: str, frame: nw.DataFrame[Any]) -> Any:
    """The native frame, with `function(name, column)` for each native column."""
    changed = [
        nw.from_native(new, series_only=True).alias(column.name)
        for key, column in columns_of(name, frame).items()
        if (new := function(key, own := column.to_native())) is not own
    ]
    return (frame.with_columns(changed) if changed else frame).to_native()


def is_labelled(value: Any) -> bool:
    """Whether this is a frame, a column or an xarray array, none of which JAX accepts."""
    return type(value) not in _BUILT_IN and (
        dependencies.is_into_dataframe(value)
        or is_instance(value, "xarray", "DataArray", "Dataset")
        or is_instance(value, "pyarrow", "RecordBatch")
        or as_series(value) is not None
    )


def holds(value: Iterable[Any], kinds: Any) -> bool:
    """Whether the items of a list, None aside, are all of these kinds."""
    found = set(map(type, value)) - {type(None)}
    return bool(found) and all(issubclass(kind, kinds) for kind in found)


def is_numbers(value: Any) -> bool:
    """Whether this is a list or tuple of numbers, or of such lists of one length."""
    if type(value) not in (list, tuple) or not value:
        return False
    if type(value[0]) in (list, tuple):
        is_even = set(map(type, value)) <= {list, tuple} and len(set(map(len, value))) == 1
        return is_even and is_numbers(list(chain.from_iterable(value)))
    return holds(value, numbers.Real | np.bool_) and not isinstance(value[0], np.timedelta64)


def is_atom(value: Any) -> bool:
    """Whether this is one of Python's numbers or strings, or None, which need no copy."""
    return type(value) in (float, int, str, bool, type(None))


def is_labels(value: Any) -> bool:
    """Whether this is a list or tuple of strings, or of dates."""
    return type(value) in (list, tuple) and (holds(value, str) or holds(value, _DATES))


def widest(array: np.ndarray) -> Any:
    """The 64-bit type for these numbers, signed if they allow it."""
    if array.dtype.names:
        return [(key, widest(array[key]), array.dtype[key].shape) for key in array.dtype.names]
    if array.dtype.kind in "iu":
        return np.uint64 if array.dtype == np.uint64 and array.max(initial=0) >= 2**63 else np.int64
    return np.float64 if jax.numpy.issubdtype(array.dtype, np.floating) else array.dtype


def private(array: np.ndarray) -> np.ndarray:
    """A widened, read-only copy, aligned so that JAX can share it rather than copy it again."""
    if array.dtype == object and is_numbers(array.ravel().tolist()):
        array = from_list(array.tolist())
    dtype = np.dtype(widest(array))
    if dtype.kind not in "biuf":
        return array.astype(dtype)
    if dtype == array.dtype and isinstance(array, np.memmap) and is_frozen(array):
        return np.asarray(array)
    if array.size > _LARGE:
        jax.device_put(0.0)  # JAX lets go of an earlier posterior's data only at its next call.
    store = np.empty(array.size * dtype.itemsize + 64, np.uint8)
    start = -store.ctypes.data % 64
    own = store[start : start + array.size * dtype.itemsize].view(dtype).reshape(array.shape)
    # Most of the time goes on the first touch of each page, which threads can share.
    parts = min(len(array), 8) if array.size > _LARGE else 0
    pairs = zip(*(np.array_split(whole, parts) if parts else [whole] for whole in (own, array)))
    in_parallel(lambda pair: np.copyto(pair[0], pair[1], "unsafe"), pairs)
    store.flags.writeable = own.flags.writeable = False
    return own


def from_list(value: Sequence[Any]) -> np.ndarray:
    """The numbers in a list, with NaN for None."""
    array = np.array(value)
    return array.astype(float if array.dtype == object else widest(array), copy=False)


def unmasked(array: np.ma.MaskedArray) -> np.ndarray:
    """With NaN or NaT in the masked places."""
    if not np.ma.is_masked(array):
        return array.data
    if array.dtype.kind in "mM":
        return array.filled(np.array("NaT", array.dtype))
    return array.astype(float).filled(np.nan)


def is_categorical(column: nw.Series[Any] | None) -> bool:
    return column is not None and column.dtype in (nw.Categorical, nw.Enum)


def is_periods(column: nw.Series[Any]) -> bool:
    return is_instance(getattr(column.to_native(), "dtype", None), "pandas", "PeriodDtype")


def declared_categories(column: nw.Series[Any]) -> list[Any] | None:
    """The labels of a categorical column, in the order of their codes. None for a polars
    `Categorical`, whose codes come from a table that the whole process shares."""
    native = column.to_native()
    if isinstance(column.dtype, nw.Enum):
        return list(column.dtype.categories)
    if column.implementation.is_polars():
        return None
    if is_pandas(native) and hasattr(native.dtype, "categories"):
        return native.dtype.categories.tolist()
    return column.to_arrow().dictionary.to_pylist()


def categories(column: nw.Series[Any]) -> list[Any]:
    """The declared categories, or else the column's own labels in sorted order, as in pandas."""
    declared = declared_categories(column)
    return sorted(column.drop_nulls().unique().to_list()) if declared is None else declared


def are_numeric(labels: Sequence[Any]) -> bool:
    return is_numbers(list(labels)) and not isinstance(labels[0], bool)


def codes(column: nw.Series[Any], labels: Sequence[Any]) -> np.ndarray:
    """The place of each row's category among the column's `labels`, or -1 if it has none."""
    native = column.to_native()
    if column.implementation.is_polars():
        polars = dependencies.get_polars()
        coded = native.cast(polars.Enum(labels), strict=False).to_physical()
        return coded.cast(polars.Int64).fill_null(-1).to_numpy()
    if hasattr(getattr(native, "array", None), "codes"):
        return native.array.codes
    return column.to_arrow().indices.cast("int64").fill_null(-1).to_numpy()


def _codes(name: str, column: nw.Series[Any], labels: Sequence[Any] | None) -> np.ndarray | None:
    if column.null_count():
        raise DataError(
            f"`{name}` has a missing category in row {column.is_null().arg_true()[0]}. Drop the "
            "row, or give missing values a category of their own."
        )
    if (labels := declared_categories(column) or labels) is None:
        return None
    if are_numeric(labels) and list(labels) != list(range(len(labels))):
        raise DataError(
            f"`{name}` is categorical with numbers for categories ({labels[0]}, ...), so it could "
            "mean those numbers or their codes. Pass its `.cat.codes` or its `.astype(float)`."
        )
    found = codes(column, labels)
    return None if found.min(initial=0) < 0 else found


def _column_values(name: str, column: nw.Series[Any], labels: Any = None) -> np.ndarray | None:
    if is_categorical(column):
        return _codes(name, column, labels)
    if column.dtype == nw.Boolean and column.null_count():  # As a mask, NaN would count as true.
        raise DataError(
            f"`{name}` is missing in row {column.is_null().arg_true()[0]}. Say what that means "
            "with `fillna(False)` or `fill_null(False)`, or drop the row."
        )
    if column.dtype == nw.String:
        return None
    if is_periods(column):
        return column.to_native().dt.start_time.to_numpy()
    array = (column.cast(nw.Float64) if column.dtype.is_decimal() else column).to_numpy()
    if array.dtype != object:
        return array
    items = np.where(column.is_null().to_numpy(), None, array).tolist()
    return from_list(items) if is_numbers(items) or holds(items, Decimal) else _dates(items)


def _dates(items: Sequence[Any]) -> np.ndarray | None:
    """Python's or NumPy's dates or durations as one array, with NaT for None."""
    if not holds(items, _DATES) or any(getattr(item, "tzinfo", None) for item in items):
        return None
    items = [item if item == item else None for item in items]  # pandas has a NaT of its own.
    is_duration = holds(items, (datetime.timedelta, np.timedelta64))
    return np.array(items, "m8" if is_duration else "M8")


def _frame_values(name: str, frame: nw.DataFrame[Any]) -> np.ndarray | None:
    dtypes = set(frame.schema.dtypes())
    if dtypes == {nw.Float64()}:
        return frame.to_numpy()
    if not dtypes or any(d in (nw.Categorical, nw.Enum, nw.String) for d in dtypes):
        return None
    columns = [_column_values(*pair) for pair in columns_of(name, frame).items()]
    numeric = all(column is not None and column.dtype.kind in "biuf" for column in columns)
    return np.column_stack(columns) if numeric else None


def values(name: str, value: Any, labels: Sequence[Any] | None = None) -> np.ndarray | None:
    """The numbers or dates in any container, or None if it holds others. They may not be a copy.
    A categorical column gives its codes, by `labels` if it declares none."""
    array: Any = None
    if isinstance(value, StandIn):
        return value._as_array()
    if isinstance(value, jax.Array):  # It needs no reading, and narwhals is slow to refuse it.
        return None
    if isinstance(value, np.ndarray) and value.dtype != object:
        array = unmasked(value) if isinstance(value, np.ma.MaskedArray) else value
    elif isinstance(value, np.ndarray):
        array = _dates(value.tolist()) if value.ndim == 1 else None
        array = private(value) if array is None else array
    elif is_numbers(value) or (type(value) is list and not value):
        array = from_list(value)
    elif type(value) in (list, tuple):
        array = _dates(value)
    elif (frame := as_frame(value)) is not None:
        array = _frame_values(name, frame)
    elif (column := as_series(value)) is not None:
        array = _column_values(name, column, labels)
    elif is_sparse(value):
        require_memory(2 * np.prod(value.shape), f"`{name}` as a dense matrix", "Use group codes.")
        array = value.toarray()
    elif isinstance(value, range | stdlib_array.array) or is_xarray(value) or is_pandas(value):
        array = np.asarray(value)
    is_other = array is None or array.dtype.kind in "OSUT" or array.dtype.names
    return None if is_other else array


def to_array(name: str, value: Any, labels: Sequence[Any] | None = None) -> Any:
    """A widened, read-only NumPy array of the numbers in a container; anything else, unchanged."""
    array = values(name, value, labels)
    if array is None or array.dtype.kind in "mM":
        return value
    is_private = is_frozen(array) and array.dtype == widest(array)
    return np.asarray(array) if is_private else private(array)
