"""Stand-ins for data frames and columns, for a model that mixes them with its parameters.

JAX accepts no pandas, polars, Arrow or xarray object, so `slope * df["x"]` fails in NumPyro. A
stand-in passes every operation to the object that it stands for, which keeps the meaning of
`x.std()` or `df[df.x > 0]`. It acts as an array of numbers where that object cannot.

A `Labelled` is a NumPy array, which every JAX function accepts, but which cannot follow an edit. A
`Proxy` follows any edit, but only `jax.numpy` and the operators accept it.
"""

from __future__ import annotations

import contextlib
import inspect
import operator
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import narwhals as nw
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from bayesjax.frontend import containers
from bayesjax.frontend.containers import StandIn, as_frame, as_series, is_categorical, is_pandas
from bayesjax.frontend.integers import ARITHMETIC, check_result, watched
from bayesjax.graph.nodes import is_user_file
from bayesjax.runtime.errors import DataError

_OPERATORS: dict[np.ufunc, Any] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul,
    np.true_divide: operator.truediv, np.floor_divide: operator.floordiv,
    np.remainder: operator.mod, np.power: operator.pow, np.matmul: operator.matmul,
    np.negative: operator.neg, np.invert: operator.invert, np.bitwise_and: operator.and_,
    np.bitwise_or: operator.or_, np.bitwise_xor: operator.xor, np.equal: operator.eq,
    np.not_equal: operator.ne, np.less: operator.lt, np.less_equal: operator.le,
    np.greater: operator.gt, np.greater_equal: operator.ge,
}  # fmt: skip
# Both NumPy and the data frame libraries have these methods, often with other defaults.
_SHARED_METHODS = (
    "all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumprod", "cumsum",
    "dot", "max", "mean", "min", "prod", "repeat", "round", "sort", "std", "sum", "take", "tolist",
    "var",
)  # fmt: skip
_EDITING_METHODS = {
    "append", "drop_in_place", "extend", "insert", "insert_column", "isetitem", "pop",
    "replace_column", "scatter", "update",
}  # fmt: skip
# The ends of the names of the classes that lead from a frame or column to another.
_ACCESSORS = (
    "Accessor", "Expanding", "GroupBy", "Indexer", "LazyFrame", "Methods", "NameSpace",
    "Properties", "Resampler", "Rolling", "Window",
)  # fmt: skip


class Edited(Exception):
    """The model edits a `Labelled`. The next run must make a `Proxy` at the same `place`."""

    def __init__(self, place: Hashable) -> None:
        super().__init__()
        self.place = place


@dataclass(frozen=True)
class Origin:
    """The argument that a stand-in comes from, and how the model is to see it."""

    name: str
    editable: frozenset[Hashable]  # the places where it makes something that it goes on to edit
    writable: bool  # whether the arrays that a column gives are copies
    coded: Callable[[Hashable], bool]  # where a categorical column is an array, to be an index
    inspected: Callable[[Hashable], None]  # notes where one was made that is taken for an array
    categories: Mapping[Any, Sequence[Any]]  # by column, where a column declares none
    rows: Any = None  # a pandas index that came with the data, so that integers mean positions
    is_frame: bool = False  # whether the argument is one


def stand_in(value: Any, origin: Origin, is_argument: bool = False) -> Any:
    """A stand-in for a frame, a column, or an accessor such as `.loc`; anything else, unchanged."""
    if isinstance(value, StandIn):
        return value
    if type(value) is tuple:
        return tuple(stand_in(item, origin) for item in value)
    if inspect.ismethod(value) or type(value).__name__.endswith(_ACCESSORS):
        return Proxy(value, origin)
    if not containers.is_labelled(value):
        is_locked = origin.writable and type(value) is np.ndarray and not value.flags.writeable
        return watched(origin.name, value.copy() if is_locked else value, floats=True)
    place = origin.name if is_argument else _instruction()
    if place in origin.editable:
        return Proxy(value, origin)
    if is_categorical(as_series(value)) and not origin.coded(place):
        return Proxy(value, origin, place)
    try:
        array = _numbers(value, origin)
    except DataError:  # It is raised again if the model needs these numbers.
        return Proxy(value, origin)
    if array is None:  # Names of columns and groups must stay what pandas takes for keys.
        return value if type(value).__name__.endswith("Index") else Proxy(value, origin)
    labelled = array.view(Labelled)
    vars(labelled).update(_source=value, _origin=origin, _place=place)
    return labelled


def _instruction() -> Hashable:
    """Where the user's code is now."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = (frame for frame in frames if is_user_file(frame.f_code.co_filename))
    return next(((frame.f_code, frame.f_lasti) for frame in own), None)


def _numbers(value: Any, origin: Origin) -> np.ndarray | None:
    column = getattr(value, "name", None)
    labels = origin.categories.get(column) if isinstance(column, str) else None
    array = containers.to_array(origin.name, value, labels)
    return None if array is value else array


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value) if isinstance(value, StandIn) else value


def _native(value: Any) -> Any:
    def source(item: Any) -> Any:
        return item._as_array() if getattr(item, "_source", None) is None else item._source

    return _mapped(source, value)


def _plain(value: Any) -> Any:
    return _mapped(lambda item: item._as_array(), value)


def _mentions_text(args: Sequence[Any]) -> bool:
    """Whether a call on a categorical column is about its labels, as `astype(str)` is."""
    others = (arg for arg in args if not isinstance(arg, StandIn | jax.Array))
    return any(np.asarray(arg).dtype.kind in "SUT" or arg is str or arg is object for arg in others)


def _paired_by_position(inputs: Sequence[Any], result: Any) -> bool:
    """Whether pandas or xarray has aligned operands whose labels cannot have been meant to match,
    as in `y[1:] - y[:-1]`."""
    if not all(is_pandas(item) or containers.is_xarray(item) for item in inputs):
        return False
    shapes = {item.shape for item in inputs}
    return len(shapes) == 1 and result.ndim == inputs[0].ndim and result.shape not in shapes


class _Forwarding(StandIn, NDArrayOperatorsMixin):
    _source: Any = None  # None in a view that NumPy has made, which is just an array.
    _origin: Any = None

    @property
    def _is_coded(self) -> bool:
        return isinstance(self, Labelled) and is_categorical(as_series(self._source))

    @property
    def _has_own_rows(self) -> bool:
        rows = self._origin.rows
        return rows is not None and is_pandas(self._source) and self._source.index.equals(rows)

    def _require_editable(self) -> None:
        raise NotImplementedError

    def _either(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The function of the original objects if they can compute it, or else of their numbers."""
        if self._source is not None:
            try:
                return stand_in(function(*_native(args), **_native(kwargs)), self._origin)
            except Exception:
                if _numbers(self._source, self._origin) is None:
                    raise
        return function(*_plain(args), **_plain(kwargs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._call(function, function, args, kwargs)

    def _call(self, function: Any, in_numpy: Any, args: Any, kwargs: Any) -> Any:
        """Call a function or a method, which NumPy has as `in_numpy`."""
        if self._is_coded and not _mentions_text(args[1:]):
            return function(*_plain(args), **_plain(kwargs))
        if in_numpy in ARITHMETIC and isinstance(self, Labelled) and self.dtype.kind in "iu":
            with contextlib.suppress(TypeError, ValueError):  # Its options are not NumPy's.
                in_numpy(*_plain(args), **_plain(kwargs))  # This raises if the numbers overflow.
        return self._either(function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if isinstance(target := kwargs.get("out", [None])[0], _Forwarding):
            return target._update(ufunc, inputs)
        if method != "__call__" or kwargs:
            return getattr(ufunc, method)(*_plain(inputs), **_plain(kwargs))
        function = _OPERATORS.get(ufunc, ufunc)
        if self._source is None or self._needs_numbers(inputs):
            return function(*_plain(inputs))
        result = self._either(function, *inputs)
        if len(inputs) != 2 or ufunc is np.matmul or getattr(result, "_source", None) is None:
            return result
        if _paired_by_position(natives := _native(inputs), result._source):
            return function(*_plain(inputs))
        self._require_one_order(natives)
        is_plain = {np.shape(item) for item in natives} <= {(), result._source.shape}
        if is_plain and not any(type(item) is Proxy for item in inputs):
            check_result(self._origin.name, ufunc, _plain(inputs), result)
        return result

    def _needs_numbers(self, inputs: Sequence[Any]) -> bool:
        """Whether the original objects would misread these operands, rather than refuse them."""
        natives = _native(inputs)
        if any(isinstance(item, jax.Array) for item in natives):
            return True
        others = [item for item in natives if not containers.is_labelled(item)]
        if (column := as_series(self._source)) is not None and is_categorical(column):
            named = not containers.are_numeric(containers.categories(column))
            return named and any(np.asarray(item).dtype.kind in "iuf" for item in others)
        # Only pandas and xarray broadcast arrays of several dimensions.
        broadcasts = is_pandas(self._source) or containers.is_xarray(self._source)
        ranks = [len(getattr(item, "shape", ())) for item in natives]
        return not broadcasts and max(ranks) > 1 and min(ranks) > 0

    def _require_one_order(self, operands: Sequence[Any]) -> None:
        left, right = operands
        if not (is_pandas(left) and is_pandas(right)) or left.shape != right.shape:
            return
        if not left.index.equals(right.index):
            raise containers.AmbiguousData(
                f"The model combines `{self._origin.name}` with the same rows in another order, "
                "which pandas pairs by label and arrays by position. Say which: `reindex` one of "
                "them, or take its `.to_numpy()`."
            )

    def _update(self, ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
        """An operator such as `/=`, which pandas and xarray do in place."""
        result = self.__array_ufunc__(ufunc, "__call__", *inputs)
        in_place = f"__i{_OPERATORS.get(ufunc, ufunc).__name__.strip('_')}__"
        if self._source is not None and inputs[0] is self:
            if isinstance(result, jax.Array) or not hasattr(type(self._source), in_place):
                return result
            self._require_editable()
            getattr(self._source, in_place)(_native(inputs[1]))
            return stand_in(self._source, self._origin)
        raise ValueError("The output array is read-only.")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`, so that models and pandas' functions take this for the original."""
        # pandas would store an index or a bare array as it is, and then make views of it.
        is_whole = type(self._source).__name__ in ("DataArray", "DataFrame", "Series")
        return type(self._source if is_whole or type(self) is Proxy else self)

    def __getattr__(self, attribute: str) -> Any:
        if self._source is None or attribute.startswith("__"):
            raise AttributeError(f"A NumPy array has no attribute '{attribute}'")
        if attribute.startswith("_"):
            return getattr(self._source, attribute)
        if attribute in ("values", "to_numpy") and self._is_coded:
            return self if attribute == "values" else lambda *_, **__: self
        if not hasattr(self._source, attribute) and hasattr(np.ndarray, attribute):
            return getattr(self._as_array(), attribute)
        return self._part(getattr(self._source, attribute), attribute)

    def _part(self, value: Any, key: str) -> Any:
        origin, frame = self._origin, as_frame(self._source)
        if frame is not None and key in frame.columns:
            origin = replace(origin, name=f"{origin.name}[{key!r}]")
        part = stand_in(value, origin)
        if type(part) is Proxy and not containers.is_labelled(value):
            object.__setattr__(part, "_owner", self)  # An edit through it is an edit of this.
        return part

    def __getitem__(self, key: Any) -> Any:
        if self._source is None or isinstance(key, jax.Array):
            return self._as_array()[_plain(key)]
        if isinstance(key, str):
            return self._part(self._source[key], key)
        if isinstance(key, int) and nw.dependencies.is_polars_dataframe(self._source):
            return self._as_array()[key]  # a row, where polars would give a frame
        own_rows = self._has_own_rows
        if own_rows and self._source.ndim == 1:
            self._require_one_row(_plain(key))
            with contextlib.suppress(Exception):
                return self._rows(self._source.iloc[_plain(key)])
        result = self._either(operator.getitem, self, key)
        is_frame = own_rows and self._source.ndim == 2 and isinstance(result, _Forwarding)
        return self._rows(result._source) if is_frame else result

    def _require_one_row(self, key: Any) -> None:
        """Code that is given a frame was written for pandas, where these integers are labels."""
        index, keys = self._source.index, np.ravel(None if isinstance(key, tuple) else key)
        if not self._origin.is_frame or keys.dtype.kind not in "iu" or index.dtype.kind not in "iu":
            return
        is_both = np.isin(keys, index).all() and np.all((keys >= 0) & (keys < len(index)))
        if is_both and not np.array_equal(index[keys], keys):
            raise containers.AmbiguousData(
                f"The model indexes `{self._origin.name}` by integers, which are labels to pandas "
                "and positions to an array, and here those are different rows. Say which, with "
                "`.loc` or `.iloc`."
            )

    def _rows(self, chosen: Any) -> Any:
        rows = chosen.index if is_pandas(chosen) else None
        return stand_in(chosen, replace(self._origin, rows=rows))

    def __setitem__(self, key: Any, value: Any) -> None:
        self._require_editable()
        keys = _native(key if type(key) is tuple else (key,))
        is_position = all(isinstance(k, int | slice | np.integer | np.ndarray) for k in keys)
        by_position = is_position and self._has_own_rows and len(keys) == self._source.ndim
        if by_position and len(keys) == 1:
            self._require_one_row(_plain(key))
        (self._source.iloc if by_position else self._source)[_native(key)] = _native(value)

    def __delitem__(self, key: Any) -> None:
        self._require_editable()
        del self._source[key]

    def __setattr__(self, attribute: str, value: Any) -> None:
        self._require_editable()
        setattr(self._source, attribute, _native(value))

    def __iter__(self) -> Iterator[Any]:
        if self._source is None or self._is_coded:
            return iter(self._as_array())
        if (column := as_series(self._source)) is not None:
            return iter(column.to_list())
        return (stand_in(item, self._origin) for item in self._source)

    def __contains__(self, item: Any) -> bool:
        return item in (self._as_array() if self._source is None else self._source)


class Labelled(_Forwarding, np.ndarray):
    """The numbers in a frame or column, which still answer as the original does."""

    def _as_array(self) -> np.ndarray:
        array = self.view(np.ndarray)
        return array if self._source is None else watched(self._origin.name, array, floats=True)

    def _require_editable(self) -> None:
        if self._source is None:
            raise ValueError("This array is read-only.")
        raise Edited(self._place)


def _shared_method(name: str) -> Callable[..., Any]:
    def invoke(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(owner, name)(*args, **kwargs)

    def method(self: _Forwarding, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inplace"):
            self._require_editable()
        if name in ("copy", "tolist"):  # These keep the labels of a categorical column.
            return self._either(invoke, self, *args, **kwargs)
        return self._call(invoke, getattr(np, name, None), (self, *args), kwargs)

    return method


for _name in _SHARED_METHODS:
    setattr(_Forwarding, _name, _shared_method(_name))


class Proxy(_Forwarding):
    """A frame, column, method or accessor, whose numbers are read when they are needed."""

    _owner: _Forwarding | None = None

    def __init__(self, source: Any, origin: Origin, place: Hashable = None) -> None:
        """A `place` says where a categorical column was made, in case it must be an array."""
        self.__dict__.update(_source=source, _origin=origin, _place=place)

    def _note_inspection(self) -> None:
        if self._place is not None:
            self._origin.inspected(self._place)

    def _as_array(self) -> np.ndarray:
        if (array := _numbers(self._source, self._origin)) is None:
            raise TypeError(f"`{self._origin.name}` does not hold numbers.")
        return array

    def _require_editable(self) -> None:
        if self._owner is not None:
            self._owner._require_editable()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._note_inspection()
        return np.array(self._source, dtype)

    @property
    def __jax_array__(self) -> Callable[[], jax.Array]:
        """JAX looks this up even where it then refuses anything but an array."""
        self._note_inspection()
        return lambda: jax.numpy.asarray(self._as_array())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        name = getattr(self._source, "__name__", "")
        if kwargs.get("inplace") or name in _EDITING_METHODS:
            self._require_editable()
        if name in ("eval", "query"):  # pandas finds `@limit` among its caller's variables.
            kwargs["level"] = kwargs.get("level", 0) + 1
        return stand_in(self._source(*_native(args), **_native(kwargs)), self._origin)

    def __len__(self) -> int:
        return len(self._source)

    def __bool__(self) -> bool:
        return bool(self._source)
