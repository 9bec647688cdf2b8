"""The ways to hand a model its arguments, and the search for one that it runs with.

Every run gets fresh data, so a model that edits its arguments changes neither the snapshot nor a
later run. The first reading is NumPyro's: frames and columns come as they are. Later ones replace
them, and lists, by stand-ins that JAX accepts.
"""

from __future__ import annotations

import contextlib
import re
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import jax
import narwhals as nw
import numpy as np

from bayesjax.frontend import containers, copies
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import AmbiguousData, as_frame, as_series, is_categorical
from bayesjax.frontend.integers import Overflow, watched
from bayesjax.frontend.labelled import Edited, Origin, stand_in
from bayesjax.frontend.lists import Usage, list_stand_in
from bayesjax.frontend.overflow import largest
from bayesjax.graph.nodes import Node, ancestors, compact, is_key
from bayesjax.runtime.errors import DataError, Error

_MOST_ARRAYS = 4  # made one run at a time, before all lists or categoricals are at once
_SHORT = 64  # items, up to which a list may be a pytree or a setting, rather than a column
_HEAD = 64  # rows that are compared first, which mostly settles that two arrays differ
_TOLERANCE = 1e-6  # relative; rounding stays far below it, and wrapping around goes far above


@dataclass(frozen=True)
class Run:
    """One trace of a model: its recorder, and the recorder's results with nodes for the arrays."""

    recorder: Any
    results: Any

    @property
    def nodes(self) -> list[Node]:
        return [leaf for leaf in jax.tree.leaves(self.results) if isinstance(leaf, Node)]

    @cached_property
    def order(self) -> list[Node]:
        return ancestors(self.nodes)

    @cached_property
    def constants(self) -> list[np.ndarray]:
        found = (node for node in self.order if node.op == "constant")
        return [n.value for n in found if not is_key(n.dtype) and n.dtype.kind in "biuf"]


type Tracing = Callable[[Callable[[], Arguments]], Run]  # given a source of fresh arguments


def _close(left: np.ndarray, right: np.ndarray) -> bool:
    if (left.ctypes.data, left.strides) == (right.ctypes.data, right.strides):
        return True
    left, right = (np.atleast_1d(compact(array)) for array in (left, right))
    if not _within_rounding(left[:_HEAD], right[:_HEAD]):
        return False
    return np.array_equal(left, right) or _within_rounding(left, right)


def _within_rounding(left: np.ndarray, right: np.ndarray) -> bool:
    floor = 1e-12 * largest(np.where(np.isfinite(right), right, 0))
    return np.allclose(left, right, _TOLERANCE, floor, equal_nan=True)


def unmatched(constants: Iterable[np.ndarray], others: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The constants whose values, in whatever type, none of the others has."""
    by_shape, scalars = defaultdict(list), {float(other) for other in others if not other.ndim}
    for other in others:
        by_shape[other.shape].append(other)
    left = (own for own in constants if own.ndim or float(own) not in scalars)
    return [own for own in left if not any(_close(own, other) for other in by_shape[own.shape])]


def _agree(left: Run, right: Run) -> bool:
    own, others = left.constants, right.constants
    shapes = [node.shape for node in left.nodes] == [node.shape for node in right.nodes]
    in_order = len(own) != len(others) or all(
        a.shape == b.shape and _close(a, b) for a, b in zip(own, others)
    )
    return shapes and in_order and not unmatched(own, others) and not unmatched(others, own)


class Columns(Enum):
    """What the model gets for frames and columns."""

    NATIVE = auto()
    LABELLED = auto()  # stand-ins
    CODED = auto()  # stand-ins, with arrays of codes for categorical columns
    ARRAYS = auto()


class Lists(Enum):
    """What the model gets for lists and tuples of numbers."""

    BOTH = auto()  # lists that also do what only arrays can
    ARRAYS = auto()
    NATIVE = auto()


@dataclass(frozen=True)
class Reading:
    columns: Columns = Columns.NATIVE
    lists: Lists = Lists.BOTH
    editable: frozenset[Hashable] = frozenset()  # where the model gets a stand-in that it edits
    arrays: frozenset[Hashable] = frozenset()  # the lists and categoricals that JAX has refused
    plain: frozenset[str] = frozenset()  # the lists that a stand-in would change the meaning of
    writable: bool = False  # whether arrays are copies, rather than read-only views
    elementwise: bool = False  # whether `2 * x` doubles the numbers in a list, or repeats them

    def given(self, arguments: Arguments, usage: Usage | None = None) -> Arguments:
        """Fresh arguments for one run."""
        usage = usage or Usage(self.elementwise)
        training = arguments.training or arguments

        def give(name: str, leaf: Any) -> Any:
            if containers.is_atom(leaf):
                return leaf
            is_plain = self.lists is Lists.NATIVE or name in self.plain
            if not is_plain and containers.is_numbers(leaf):
                is_array = self.lists is Lists.ARRAYS or name in self.arrays
                return list_stand_in(name, leaf, usage, is_array)
            if self.columns is Columns.NATIVE or not _is_foreign(leaf):
                return watched(name, copies.fresh(leaf, self.writable), floats=self.writable)
            if self.columns is Columns.ARRAYS or not containers.is_labelled(leaf):
                return watched(name, copies.fresh(containers.to_array(name, leaf), self.writable))
            origin = Origin(
                name,
                self.editable,
                self.writable,
                lambda place: self.columns is Columns.CODED or place in self.arrays,
                usage.inspect,
                _undeclared_categories(training.leaves.get(name, training.columns.get(name)), leaf),
                leaf.index if containers.is_pandas(leaf) else None,
                as_frame(leaf) is not None,
            )
            return stand_in(copies.fresh(leaf, self.writable), origin, is_argument=True)

        return arguments.mapped(give)


def _is_foreign(leaf: Any) -> bool:
    """Whether JAX would refuse this container of data."""
    return containers.is_labelled(leaf) or containers.is_sparse(leaf) or isinstance(leaf, range)


def _undeclared_categories(training: Any, leaf: Any) -> dict[Any, list[Any]]:
    """By the name of a column of `leaf`, the training categories of those that declare none."""
    if (frame := as_frame(training)) is not None:
        names = [name for name, dtype in frame.schema.items() if dtype == nw.Categorical]
        columns: dict[Any, Any] = {name: frame.get_column(name) for name in names}
    else:
        columns = {getattr(leaf, "name", None): as_series(training)}
    return {
        name: containers.categories(column)
        for name, column in columns.items()
        if is_categorical(column) and containers.declared_categories(column) is None
    }


def _readings(arguments: Arguments) -> tuple[list[Reading], list[Reading]]:
    """Those that keep every meaning, in the order to try them; and the last resorts."""
    leaves = [leaf for leaf in arguments.leaves.values() if not containers.is_atom(leaf)]
    foreign, lists = any(map(_is_foreign, leaves)), any(map(containers.is_numbers, leaves))
    kinds = [Lists.BOTH, Lists.ARRAYS] if lists else [Lists.BOTH]
    columns = [Columns.NATIVE, Columns.LABELLED] if foreign else [Columns.NATIVE]
    if foreign and any(is_categorical(as_series(column)) for column in arguments.columns.values()):
        columns.append(Columns.CODED)
    resorts = [Reading(own, Lists.NATIVE) for own in columns if lists]
    resorts += [Reading(Columns.ARRAYS, kinds[-1])] if foreign else []
    return [Reading(own, kind) for kind in kinds for own in columns], resorts


def first_that_runs(run: Tracing, arguments: Arguments) -> tuple[Reading, Run]:
    """The first reading with which `run` succeeds, and its result."""
    faithful, resorts = _readings(arguments)
    errors: list[Exception] = []
    for reading in faithful + resorts:
        try:
            return _with_one_meaning(run, arguments, reading)
        except (AmbiguousData, Overflow):
            raise
        except Exception as error:
            if not errors and _is_verdict(error):
                raise
            errors.append(error)
            for own in filter(None, (error, error.__cause__)):  # They hold that run's data.
                traceback.clear_frames(own.__traceback__)
    about_data = [error for error in errors if isinstance(error, DataError)]
    # A complaint about a stand-in would mean nothing to the user.
    plain = [error for error in errors[: len(faithful)] if "__jax_array__" not in str(error)]
    raise about_data[0] if about_data else (plain or errors)[-1]


def _is_verdict(error: Exception) -> bool:
    """Our own complaints are about the model, not about what its arguments are held in."""
    return isinstance(error, Error) and error.__cause__ is None


def _with_one_meaning(run: Tracing, arguments: Arguments, reading: Reading) -> tuple[Reading, Run]:
    """Where the model applies to a list an operator that arrays have too, try both meanings.

    `type(x)` and JAX's pytrees tell a stand-in from a list, and leave no sign of it. So the model
    is tried with the short lists themselves too, and that run counts if it differs.
    """
    usage = Usage()

    def attempt(**changes: Any) -> tuple[Reading, Run] | None:
        other = replace(reading, **changes)
        with contextlib.suppress(Exception):
            return _adapting(run, arguments, other, Usage(other.elementwise))
        return None

    def with_plain_lists(used: Reading) -> tuple[Reading, Run] | None:
        short = (name for name, leaf in arguments.leaves.items() if _is_short_list(leaf))
        plain = frozenset(short) - usage.as_arrays
        choices = filter(None, dict.fromkeys([plain, plain - used.arrays]))
        return next(filter(None, (attempt(**vars(used) | {"plain": own}) for own in choices)), None)

    try:
        as_lists = _adapting(run, arguments, reading, usage)
    except Exception as error:
        if usage.ambiguous:
            return _adapting(run, arguments, replace(reading, elementwise=True), Usage(True))
        is_final = _is_verdict(error) and not isinstance(error, AmbiguousData | Overflow)
        if is_final and (found := with_plain_lists(reading)):
            return found
        raise
    if not usage.ambiguous:
        found = None if reading.lists is Lists.NATIVE else with_plain_lists(as_lists[0])
        return found if found and not _agree(as_lists[1], found[1]) else as_lists
    as_arrays = attempt(elementwise=True)
    if as_arrays is None or _agree(as_lists[1], as_arrays[1]):
        return as_lists
    doubtful = [name for name in usage.ambiguous if name not in usage.as_arrays]
    # NumPy's functions, such as `np.max`, use a list as an array without the model meaning to.
    if not doubtful and not attempt(lists=Lists.NATIVE):
        return as_arrays
    for name in doubtful or usage.ambiguous:
        if type(arguments.leaves[name]) is list:
            raise _two_meanings(name, usage.ambiguous[name])
    return as_lists


def _is_short_list(leaf: Any) -> bool:
    return type(leaf) in (list, tuple) and len(leaf) <= _SHORT and containers.is_numbers(leaf)


def _two_meanings(name: str, symbol: str) -> AmbiguousData:
    meanings = {"+": "joins lists but adds", "*": "repeats a list but multiplies"}
    meaning = meanings.get(symbol, "compares whole lists but the elements of")
    return AmbiguousData(
        f"`{name}` is a list, and the model applies `{symbol}` to it, which {meaning} arrays. The "
        f"model runs either way, with different results. Pass `np.array({name})` for arithmetic, "
        f"or `tuple({name})` to keep Python's meaning."
    )


def _adapting(
    run: Tracing, arguments: Arguments, reading: Reading, usage: Usage
) -> tuple[Reading, Run]:
    """Only a model that edits its data pays for the copies that let it, and only a list or a
    categorical column that JAX has refused becomes an array."""
    while True:
        try:
            return reading, run(partial(reading.given, arguments, usage))
        except Exception as error:
            cause = error.__cause__ or error
            if isinstance(cause, Edited) and cause.place not in reading.editable:
                reading = replace(reading, editable=reading.editable | {cause.place})
            elif re.search("read-?only|write?able", str(cause)) and not reading.writable:
                reading = replace(reading, writable=True)
            elif usage.inspected - reading.arrays and len(reading.arrays) < _MOST_ARRAYS:
                reading = replace(reading, arrays=reading.arrays | usage.inspected)
            else:
                raise
