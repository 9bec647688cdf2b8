"""NumPy arrays of integers that raise where NumPy's own would wrap around."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from bayesjax.runtime.errors import DataError

ARITHMETIC = {
    np.add, np.subtract, np.multiply, np.power, np.square, np.negative, np.matmul, np.matvec,
    np.vecdot, np.vecmat, np.convolve, np.correlate, np.cross, np.cumprod, np.cumsum, np.diff,
    np.dot, np.einsum, np.inner, np.kron, np.linalg.matrix_power, np.nanprod, np.nansum, np.outer,
    np.polyval, np.prod, np.sum, np.tensordot, np.trace, np.vander, np.vdot,
}  # fmt: skip


class Overflow(DataError):
    """Integer arithmetic on the arguments called `names` has a result too large for its type."""

    def __init__(self, names: Iterable[str], operation: str = "arithmetic") -> None:
        self.names = sorted(names)
        subject = " and ".join(f"`{name}`" for name in self.names[:3]) or "data"
        super().__init__(
            f"Integers overflow in the model's {operation}, on {subject}. Convert them to floats "
            "before that step with `.astype(float)`, or to 64 bits if they are narrower."
        )


def out_of_range(exact: np.ndarray, dtype: Any) -> bool:
    """Whether an integer type cannot hold these results, computed as floats."""
    limits = np.iinfo(dtype)
    return not np.all((exact >= float(limits.min)) & (exact < limits.max + 1.0))


def watched(name: str, value: Any, floats: bool = False) -> Any:
    """An array of integers, dates or records that notices overflow; anything else, unchanged.
    `floats` are watched too, for the integers that they may be cast to."""
    is_wanted = type(value) is np.ndarray and (floats or value.dtype.kind != "f")
    return _watched(frozenset([name]), value) if is_wanted else value


def _watched(names: frozenset[str], value: Any) -> Any:
    if type(value) in (list, tuple) and all(type(item) is np.ndarray for item in value):
        return type(value)(_watched(names, item) for item in value)
    if type(value) is not np.ndarray or value.dtype.kind not in "iufmMV":
        return value
    value = value.view(Watched)
    value._names = names
    return value


def check_result(name: str, ufunc: np.ufunc, operands: Any, result: Any) -> None:
    """Raise if a data frame library's arithmetic on these arrays has wrapped around."""
    if ufunc in ARITHMETIC and isinstance(result, np.ndarray) and result.dtype.kind in "iu":
        names = {name}.union(*(a._names for a in operands if isinstance(a, Watched)))
        # The arrays are 64 bits wide, whatever type the library computed in.
        if not np.array_equal(ufunc(*operands), np.asarray(result)):
            raise Overflow(names, f"`{ufunc.__name__}`")


def _as_float(value: Any) -> Any:
    is_integer = isinstance(value, np.ndarray | np.integer) and value.dtype.kind in "iu"
    return value.astype(float) if is_integer else value


def _checked(function: Callable[..., Any], identity: Any, args: Any, kwargs: Any) -> Any:
    """Call NumPy on plain arrays. Arithmetic is done in floats too, which cannot wrap around."""
    names: set[str] = set()

    def plain(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(plain, value))
        if not isinstance(value, Watched):
            return value
        names.update(value._names)
        return value.view(np.ndarray)

    args, kwargs = plain(args), {key: plain(value) for key, value in kwargs.items()}
    exact = None
    if identity in ARITHMETIC and not any(
        isinstance(a, np.ndarray) and a.dtype.kind not in "biu" for a in args
    ):
        options = {key: value for key, value in kwargs.items() if key not in ("dtype", "out")}
        with np.errstate(all="ignore"):  # This comes first, since `out` may be an operand.
            exact = function(*map(_as_float, args), **options)
    result = function(*args, **kwargs)
    is_integer = isinstance(result, np.ndarray | np.integer) and result.dtype.kind in "iu"
    if exact is not None and is_integer and out_of_range(exact, result.dtype):
        raise Overflow(names, f"`{identity.__name__}`")
    return _watched(frozenset(names), result)


class Watched(np.ndarray):
    """An argument, or what NumPy has computed from it."""

    _names: frozenset[str]

    def __array_finalize__(self, source: Any) -> None:
        self._names = getattr(source, "_names", frozenset())

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        # The other methods take indices among their operands.
        identity = ufunc if method in ("__call__", "accumulate", "outer", "reduce") else None
        return _checked(getattr(ufunc, method), identity, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def implementation(*args: Any, **kwargs: Any) -> Any:
            return np.ndarray.__array_function__(self, function, (np.ndarray,), args, kwargs)

        foreign = any(not issubclass(kind, np.ndarray) for kind in types)
        return NotImplemented if foreign else _checked(implementation, function, args, kwargs)

    def __jax_array__(self) -> np.ndarray:
        """JAX reads an array only when the trace ends, so it gets a copy of one that may change."""
        return np.array(self, copy=self.flags.writeable or None)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other, out)

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        array = self.view(np.ndarray)
        is_numeric = array.dtype.kind in "iuf" and np.dtype(dtype).kind in "iu"
        narrows = is_numeric and not np.can_cast(array.dtype, dtype)
        if narrows and out_of_range(np.trunc(np.nan_to_num(array.astype(float))), dtype):
            raise Overflow(self._names, f"conversion to {np.dtype(dtype)}")
        return _watched(self._names, array.astype(dtype, *args, **kwargs))
