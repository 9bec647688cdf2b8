"""The arguments of one call of a model, as a snapshot that nothing changes afterwards."""

from __future__ import annotations

import copy
import inspect
import sys
from collections import OrderedDict, UserDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, partial
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import jax
import numpy as np

from bayesjax.frontend import containers, copies, matching
from bayesjax.frontend.containers import as_frame, is_labelled, is_labels, is_numbers, is_pandas
from bayesjax.graph.nodes import Node, is_key
from bayesjax.runtime.errors import DataError

_DEPTH = 3  # of the search for data in an object, which may refer to itself


@dataclass(frozen=True)
class Arguments:
    """A snapshot of the arguments of one call, which later changes to the originals leave alone.

    Its leaves are arrays, frames, columns, flat lists and other values. They are named as the model
    would reach them, such as `data['x']`.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    names: tuple[str, ...]  # of `args`
    training: Arguments | None = None  # in prediction, those that these were matched with
    handler: Any = None  # in prediction, one of NumPyro's for the model to run under

    @classmethod
    def snapshot(
        cls, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Arguments:
        signature = inspect.signature(function)
        names = [p.name for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"argument {i}" for i in range(len(names), len(args))]
        return cls(args, kwargs, tuple(names[: len(args)])).checked().copied()

    def stored(self) -> dict[str, Any]:
        """The fields, without what has been read from them."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def copied(self) -> Arguments:
        return self.mapped(lambda _, leaf: copies.snapshot(leaf))

    def checked(self) -> Arguments:
        """Refuse pandas objects whose rows would pair one way by label and another by position."""
        first: dict[int, tuple[str, Any]] = {}
        for name, leaf in self.leaves.items():
            if containers.is_xarray(leaf) and leaf.ndim == 1 and leaf.indexes:
                leaf = leaf.to_series()
            if is_pandas(leaf):
                _require_aligned(*first.setdefault(len(leaf), (name, leaf.index)), name, leaf.index)
        return self

    def declared(self, declare: Callable[[Node], Any]) -> Arguments:
        """These arguments with a traced array for each variable, if data are abstract."""
        return self.mapped(lambda _, leaf: declare(leaf) if isinstance(leaf, Node) else leaf)

    def coded_like(self, training: Arguments) -> Arguments:
        """These arguments, with the columns, keys and categories of the training data, in their
        order. Raises a `DataError` that names whatever cannot be matched."""
        old = {**dict(zip(training.names, training.args)), **training.kwargs}
        ordered = replace(
            self,
            args=tuple(map(matching.keys_like, self.args, map(old.get, self.names))),
            kwargs=matching.keys_like(dict(self.kwargs), old),
            training=training,
        )
        return ordered.mapped(partial(matching.matched, training.columns | training.leaves))

    def lacking(self) -> str:
        """Sentences that name the training columns which these arguments lack, if there are any."""
        known = self.training.leaves if self.training else {}
        return " ".join(
            f"`{name}` lacks {matching.listed(columns)}, which it had in the training data."
            for name, leaf in self.leaves.items()
            if (columns := matching.lacking(leaf, known.get(name)))
        )

    def absent(self, function: Callable[..., Any]) -> list[str]:
        """The arguments that are None, as given or by default."""
        bound = inspect.signature(function).bind_partial(*self.args, **self.kwargs)
        bound.apply_defaults()
        return [name for name, value in bound.arguments.items() if value is None]

    def first_rows(self, count: int, of: Collection[int]) -> Arguments:
        """These arguments, with every array whose length is among `of` cut to `count` rows."""

        def cut(name: str, leaf: Any) -> Any:
            has_rows = getattr(leaf, "shape", ()) or is_numbers(leaf) or is_labels(leaf)
            return getattr(leaf, "iloc", leaf)[:count] if has_rows and len(leaf) in of else leaf

        return self.mapped(cut)

    @cached_property
    def leaves(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.mapped(found.setdefault)
        return found

    @cached_property
    def columns(self) -> dict[str, Any]:
        """The leaves, with each data frame taken apart."""
        found = {}
        for name, leaf in self.leaves.items():
            if (frame := as_frame(leaf)) is None:
                found[name] = leaf
            else:
                columns = containers.columns_of(name, frame)
                found |= {key: own.to_native() for key, own in columns.items()}
        return found

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """The columns of numbers and of dates. Categories are their codes, and whatever is missing
        is NaN or NaT."""
        read = {name: _numbers(name, column) for name, column in self.columns.items()}
        return {name: array for name, array in read.items() if array is not None}

    def arrays(self) -> Iterator[tuple[str, np.ndarray]]:
        """The `numbers`, with dates as floats, for messages that name where a value came from."""
        for name, array in self.numbers.items():
            is_dates = array.dtype.kind in "mM"
            yield name, np.where(np.isnat(array), np.nan, array.astype(int)) if is_dates else array

    def mapped(self, function: Callable[[str, Any], Any]) -> Arguments:
        """These arguments, in new containers, with `function(name, leaf)` for each leaf."""
        args = tuple(map(partial(_map_leaves, function), self.names, self.args))
        kwargs = {name: _map_leaves(function, name, value) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs)

    def with_columns(self, changed: Mapping[str, np.ndarray]) -> Arguments:
        """These arguments with other values in some of their `columns`, in the same containers."""
        return self.mapped(partial(copies.with_values, changed))


def _numbers(name: str, column: Any) -> np.ndarray | None:
    if type(column) in (float, int):
        return np.asarray(column) if abs(column) < 2**63 or type(column) is float else None
    if containers.is_sparse(column) or isinstance(column, jax.core.Tracer):
        return None
    is_jax = isinstance(column, jax.Array) and not is_key(column.dtype)
    if is_jax or isinstance(column, np.generic | int | float):
        column = np.asarray(column)
    try:
        array = containers.values(name, column)
    except DataError:
        return None
    return array if array is not None and array.dtype.kind in "biufmM" else None


def _map_leaves(
    function: Callable[[str, Any], Any], name: str, value: Any, parents: tuple[int, ...] = ()
) -> Any:
    """By hand, since JAX would sort a dictionary's keys, and models loop over them."""
    if containers.is_atom(value):
        return function(name, value)
    if id(value) in parents:  # An object that refers to itself.
        return value
    inner = partial(_map_leaves, function, parents=(*parents, id(value)))
    if isinstance(value, dict | UserDict) and _is_editable(value):
        own: Any = copy.copy(value)
        if getattr(value, "__dict__", None) is value:  # Its items are its attributes.
            own.__dict__ = own
        for key, item in value.items():
            own[key] = inner(f"{name}[{key!r}]", item)
        return own
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(inner, (f"{name}.{field}" for field in value._fields), value))
    if type(value) in (list, tuple) and not (is_numbers(value) or is_labels(value)):
        return type(value)(inner(f"{name}[{index}]", item) for index, item in enumerate(value))
    if attributes := _attributes(value):
        record = copy.copy(value)
        for field in attributes:
            object.__setattr__(record, field, inner(f"{name}.{field}", getattr(value, field)))
        return record
    return function(name, value)


def _is_editable(mapping: Any) -> bool:
    """Whether a dictionary stores what it is given, which a frozen subclass does not."""
    setter = type(mapping).__setitem__
    return any(setter is kind.__setitem__ for kind in (dict, OrderedDict, UserDict))


def _attributes(value: Any, depth: int = _DEPTH) -> list[str]:
    """Those of a record: a dataclass, a namespace, or a plain object that holds data."""
    kind, own = type(value), getattr(value, "__dict__", {})
    if is_dataclass(value) and not isinstance(value, type):
        declared = [field.name for field in fields(value) if hasattr(value, field.name)]
        return declared + [key for key in own if key not in declared and _is_data(own[key], depth)]
    if isinstance(value, SimpleNamespace):
        return list(own)
    is_plain = (
        kind.__bases__ != ()
        and kind.__new__ is object.__new__
        and kind.__reduce_ex__ is object.__reduce_ex__
        and not any(hasattr(kind, name) for name in ("__copy__", "__array__", "shape"))
        and not any(map(_is_from_a_library, kind.__mro__ if callable(value) else [kind]))
    )
    if not is_plain:
        return []
    members = (pair for base in kind.__mro__ for pair in vars(base).items())
    slots = [name for name, member in members if isinstance(member, MemberDescriptorType)]
    names = [*own, *(name for name in slots if hasattr(value, name))]
    return names if any(_is_data(getattr(value, name), depth) for name in names) else []


def _is_from_a_library(kind: type) -> bool:
    """Its compiled code may rely on the types of its arrays, so those must not be widened."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.startswith("bayesjax.") or "-packages" in path


def _is_data(value: Any, depth: int) -> bool:
    """Whether this is an array or a frame, or holds one within `depth` containers."""
    if isinstance(value, np.ndarray | jax.Array) or is_numbers(value) or is_labelled(value):
        return True
    if not depth:
        return False
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value[:1]
    else:
        items = [getattr(value, name) for name in _attributes(value, depth - 1)]
    return any(_is_data(item, depth - 1) for item in items)


def _require_aligned(first: str, index: Any, name: str, other: Any) -> None:
    # With no label in common these are other rows, such as two arms of a trial.
    if not index.equals(other) and index.to_flat_index().isin(other.to_flat_index()).any():
        row = int(np.argmax(index.to_numpy(object) != other.to_numpy(object)))
        raise DataError(
            f"`{first}` and `{name}` have different pandas indexes: row {row} is labelled "
            f"{index[row]} in one and {other[row]} in the other. Align them with "
            f"`{name}.reindex({first}.index)`, or pass `.to_numpy()` to pair by position."
        )
