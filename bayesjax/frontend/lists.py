"""Stand-ins for lists and tuples of numbers, which a model may use as lists or as arrays.

Most operations make sense for only one of the two: `knots.append(1.0)` and `[0.0] + knots` for a
list, `x / 2` and `x == 1` for an array. A few make sense for both: `2 * x`, and `x + z` or `x == z`
for two arguments of one length. Those are noted in a `Usage`, so that the model can be tried with
each meaning.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bayesjax.frontend.containers import StandIn, from_list
from bayesjax.frontend.integers import watched

_ARRAY_OPERATORS = ("sub", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
# Libraries tell arrays from lists by the first, and the others would edit a copy.
_ONLY_ARRAYS = {"dtype", "fill", "flat", "partition", "put", "resize", "sort"}
_ARRAY_ATTRIBUTES = {name for name in dir(np.ndarray) if not name.startswith("_")} - _ONLY_ARRAYS
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


@dataclass
class Usage:
    """What one run of a model does with its lists."""

    elementwise: bool = False  # the meaning to give an operator that has two
    ambiguous: dict[str, str] = field(default_factory=dict)  # by argument, such an operator
    as_arrays: set[str] = field(default_factory=set)  # the arguments used as no list could be
    inspected: frozenset[Hashable] = frozenset()  # the last stand-in that was taken for an array

    def inspect(self, place: Hashable) -> None:
        self.inspected = frozenset([place])


def list_stand_in(name: str, value: Any, usage: Usage, array: bool) -> Any:
    """The stand-in for a list or tuple. Every JAX function accepts it if it is an `array`."""
    if array:
        own: Any = from_list(value).view(ListArray)
    else:
        is_nested = len(value) and type(value[0]) in (list, tuple)
        items = [list_stand_in(name, row, usage, False) for row in value] if is_nested else value
        own = (NumberTuple if isinstance(value, tuple) else NumberList)(items)
    own._name, own._usage = name, usage
    return own


def _items(value: Any) -> list[Any]:
    """As plain, nested lists."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    is_nested = len(value) and isinstance(value[0], list | tuple)
    return [_items(row) for row in value] if is_nested else list(value)


class _Numbers(StandIn):
    _name = ""
    _usage: Any = None  # None in a view that NumPy has made, which is just an array.
    _is_joined = False  # Only a list would have been joined with another.
    __len__: Callable[[], int]
    __iter__: Callable[[], Iterator[Any]]

    def _like(self, items: list[Any], is_joined: bool = False) -> Any:
        """The result of an operation on lists, which holds anything that a list may."""
        kind = tuple if isinstance(self, tuple) else list
        if not all(isinstance(item, numbers.Real | _Numbers | list | None) for item in items):
            return kind(items)
        result = list_stand_in(self._name, kind(items), self._usage, False)
        result._is_joined = is_joined or self._is_joined
        return result

    def _elementwise(self, function: Any, other: Any, reflected: bool = False) -> Any:
        if self._usage is not None:
            self._usage.as_arrays.add(self._name)
        left, right = self._as_array(), other._as_array() if isinstance(other, _Numbers) else other
        return function(right, left) if reflected else function(left, right)

    def _means_list(self, symbol: str) -> bool:
        """The meaning of an operator that has two."""
        if self._usage is None:
            return False
        self._usage.ambiguous.setdefault(self._name, symbol)
        return not self._usage.elementwise

    def _pairs_as_list(self, other: Any, symbol: str) -> bool:
        if self._usage is None or not isinstance(other, list | tuple | _Numbers):
            return False
        if not isinstance(other, _Numbers) or self._is_joined or other._is_joined:
            return True
        if other._usage is None:
            return False
        shapes = self._as_array().shape, other._as_array().shape
        if len(shapes[0]) != len(shapes[1]):
            return False
        return shapes[0] != shapes[1] or shapes[0] == (1,) or self._means_list(symbol)

    def __add__(self, other: Any) -> Any:
        if self._pairs_as_list(other, "+"):
            return self._like([*self, *other], True)
        return self._elementwise(operator.add, other)

    def __radd__(self, other: Any) -> Any:
        if self._pairs_as_list(other, "+"):
            return self._like([*other, *self], True)
        return self._elementwise(operator.add, other, True)

    def __mul__(self, other: Any) -> Any:
        is_count = isinstance(other, numbers.Integral) and int(other) >= 0
        if is_count and (self._is_joined or self._means_list("*")):
            return self._like([*self] * int(other))
        return self._elementwise(operator.mul, other)

    __rmul__ = __mul__

    def __bool__(self) -> bool:
        return bool(self._as_array()) if self._usage is None else len(self) > 0


def _array_operator(name: str, reflected: bool) -> Callable[..., Any]:
    return lambda self, other: self._elementwise(getattr(operator, f"__{name}__"), other, reflected)


def _comparison(name: str) -> Callable[..., Any]:
    function = getattr(operator, name)

    def compare(self: _Numbers, other: Any) -> Any:
        if self._usage is not None and (other is None or isinstance(other, str)):
            return NotImplemented
        if self._pairs_as_list(other, _COMPARISONS[name]):
            return function(_items(self), _items(other))
        return self._elementwise(function, other)

    return compare


for _name in _ARRAY_OPERATORS:
    setattr(_Numbers, f"__{_name}__", _array_operator(_name, False))
    setattr(_Numbers, f"__r{_name}__", _array_operator(_name, True))
for _name in _COMPARISONS:
    setattr(_Numbers, f"__{_name}__", _comparison(_name))


class _Sequence(_Numbers):
    """A list or tuple that also does what only an array can."""

    def _as_array(self) -> np.ndarray:
        return watched(self._name, from_list(_items(self)))

    def _used_as_array(self) -> np.ndarray:
        self._usage.as_arrays.add(self._name)
        return self._as_array()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._as_array(), dtype)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("__jax_array__", "dtype") and self._usage is not None:
            self._usage.inspect(self._name)
        if attribute not in _ARRAY_ATTRIBUTES:
            raise AttributeError(f"A list has no attribute '{attribute}'")
        return getattr(self._used_as_array(), attribute)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return self._like(list(super().__getitem__(key)))  # type: ignore[misc]
        if isinstance(key, numbers.Integral):
            return super().__getitem__(key)  # type: ignore[misc]
        return self._used_as_array()[key]

    def __neg__(self) -> np.ndarray:
        return -self._used_as_array()

    def __abs__(self) -> np.ndarray:
        return abs(self._used_as_array())

    def __invert__(self) -> np.ndarray:
        return ~self._used_as_array()


class NumberTuple(_Sequence, tuple):  # type: ignore[misc]
    __hash__ = tuple.__hash__


class NumberList(_Sequence, list):  # type: ignore[misc]
    def _replace(self, result: Any) -> Any:
        """An operator such as `+=` changes a list in place, for all who hold it."""
        if not isinstance(result, list | np.ndarray):
            return result
        self[:] = result if isinstance(result, list) else result.tolist()
        self._is_joined = getattr(result, "_is_joined", False)
        return self

    def __iadd__(self, other: Any) -> Any:
        is_iterable = isinstance(other, Iterator | range | set)
        return self._replace(self + (list(other) if is_iterable else other))

    def __imul__(self, other: Any) -> Any:
        return self._replace(self * other)

    def __isub__(self, other: Any) -> Any:
        return self._replace(self - other)

    def __itruediv__(self, other: Any) -> Any:
        return self._replace(self / other)

    def copy(self) -> Any:
        return self[:]


class ListArray(_Numbers, np.ndarray):  # type: ignore[misc]
    """An array that still joins, repeats, compares and counts as true as a list does."""

    def _as_array(self) -> np.ndarray:
        return self.view(np.ndarray)

    def __array_wrap__(self, array: np.ndarray, context: Any = None, scalar: bool = False) -> Any:
        return array[()] if scalar else array.view(np.ndarray)

    def __getitem__(self, key: Any) -> Any:
        part = self._as_array()[key]
        if self._usage is None or not isinstance(key, slice):
            return part
        part = part.view(ListArray)
        part._name, part._usage = self._name, self._usage
        return part

    def __iadd__(self, other: Any) -> Any:
        return self + other if self._pairs_as_list(other, "+") else np.add(self, other, out=self)

    def __imul__(self, other: Any) -> Any:
        return self * other
