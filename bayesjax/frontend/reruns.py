"""Run a model again on altered data, to learn what its own NumPy or data frame code did with them.

That code leaves nothing in a trace but its results, which are the constants of the graph. So two
runs are compared by their constants.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import as_series, is_categorical
from bayesjax.frontend.integers import Overflow, watched
from bayesjax.frontend.matching import completed
from bayesjax.frontend.overflow import find_overflow, largest
from bayesjax.frontend.readings import Columns, Fresh, Reading, first_that_runs
from bayesjax.graph.nodes import Node, ancestors, compact, is_key, user_line
from bayesjax.runtime.errors import DataError

type Arrays = Mapping[str, np.ndarray]
type Marks = set[tuple[int, bytes]]

_SAMPLE = 64  # rows by which a column is recognised among the constants
_TOLERANCE = 1e-6  # relative; rounding stays far below it, and wrapping around goes far above
_NARROW_ROOT = 2**15  # Below it, a product of two fits in 32 bits, and of four in 64.
_WHOLE = 2**53  # Floats hold every integer up to this.


class Run(NamedTuple):
    """One trace of a model: its recorder, and the recorder's results with nodes for the arrays."""

    recorder: Any
    results: Any

    @property
    def nodes(self) -> list[Node]:
        return [leaf for leaf in jax.tree.leaves(self.results) if isinstance(leaf, Node)]

    @property
    def constants(self) -> list[np.ndarray]:
        found = (node for node in ancestors(self.nodes) if node.op == "constant")
        return [n.value for n in found if not is_key(n.dtype) and n.dtype.kind in "biuf"]


type Runner = Callable[[Arguments], Run]


def _close(left: np.ndarray, right: np.ndarray) -> bool:
    if (left.ctypes.data, left.strides) == (right.ctypes.data, right.strides):
        return True
    left, right = (np.atleast_1d(compact(array)) for array in (left, right))
    if not _within_rounding(left[:_SAMPLE], right[:_SAMPLE]):
        return False
    return np.array_equal(left, right) or _within_rounding(left, right)


def _within_rounding(left: np.ndarray, right: np.ndarray) -> bool:
    floor = 1e-12 * largest(np.where(np.isfinite(right), right, 0))
    return np.allclose(left, right, _TOLERANCE, floor, equal_nan=True)


def _unmatched(constants: Iterable[np.ndarray], others: Sequence[np.ndarray]) -> list[np.ndarray]:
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
    return shapes and in_order and not _unmatched(own, others) and not _unmatched(others, own)


def _attempt(run: Runner, arguments: Arguments, raising: Any = ()) -> Run | None:
    """None if the model does not run on these arguments."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return run(arguments)
    except raising:
        raise
    except Exception:
        return None


def _rerun(run: Callable[[Fresh], Run], reading: Reading, arguments: Arguments) -> Run:
    return run(partial(reading.given, arguments))


def checked_run(run: Callable[[Fresh], Run], arguments: Arguments) -> Run:
    """Run a model with the first reading of its arguments that suits it. Integers that would
    overflow are floats instead, or else an error."""
    try:
        reading, first = first_that_runs(run, arguments, _agree)
    except Overflow as error:
        return _after_overflow(partial(checked_run, run), arguments, error)
    _require_unread_columns(partial(_rerun, run, reading), arguments, first)
    return _without_overflow(run, reading, arguments, first)


def _integers(arguments: Arguments) -> dict[str, np.ndarray]:
    """The columns of integers that could overflow. A tuple of them is a shape or a setting."""
    columns = dict(arguments.columns())
    return {
        name: array
        for name, array in arguments.numbers()
        if array.dtype.kind in "iu" and not isinstance(columns[name], tuple | range)
        if not is_categorical(as_series(columns[name])) and largest(array) > 1
    }


def _floats(integers: Arrays) -> dict[str, np.ndarray]:
    return {name: array.astype(float) for name, array in integers.items()}


def _nudged(integers: Arrays) -> dict[str, np.ndarray]:
    """As floats that are off by one rounding error. A result that this changes, such as the
    remainder of a huge product, is beyond floats too."""
    return {name: array * (1 + 2.0**-51) for name, array in integers.items()}


def _after_overflow(run: Runner, arguments: Arguments, error: Overflow) -> Run:
    """The run with floats for the columns that overflowed, if floats give a sure result."""
    integers = {name: a for name, a in _integers(arguments).items() if name in error.names}

    def attempt(floats: Arrays) -> Run | None:
        own = {name: watched(name, array, floats=True) for name, array in floats.items()}
        return _attempt(run, arguments.with_columns(own))

    floats = attempt(_floats(integers)) if integers else None
    nudged = floats and attempt(_nudged(integers))
    if floats is None or nudged is None or _unmatched(floats.constants, nudged.constants):
        raise error
    return floats


def _marks(array: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """What identifies each column of an array, whatever its type and offset."""
    head = np.atleast_1d(array)[:_SAMPLE].astype(float)
    if head.size:
        with np.errstate(invalid="ignore"):
            columns = (head - head[0]).reshape(len(head), -1)[:, : _SAMPLE**2].T
        yield from ((len(head), column.tobytes()) for column in columns)


def _constant_marks(run: Run) -> Marks:
    return {mark for array in run.constants if array.ndim for mark in _marks(array)}


def _index_marks(run: Run) -> Marks:
    """Of the constants that the graph uses as indices."""
    lookups = (n for n in ancestors(run.nodes) if n.op == "gather" or n.op.startswith("scatter"))
    indices = ancestors(node.inputs[1] for node in lookups)
    given = (n.value for n in indices if n.op == "constant" and n.ndim == 1 and n.dtype == np.int64)
    return {mark for array in given for mark in _marks(array)}


def _count_marks(run: Run) -> Marks:
    """Of the observations and the numbers of trials."""
    sites = [site for site in run.recorder.sites.values() if site.get("is_observed")]
    given = [x for s in sites for x in (s["value"], getattr(s["fn"], "total_count", None))]
    return {mark for x in given if isinstance(x, np.ndarray) and x.ndim for mark in _marks(x)}


def _unexplained(arguments: Arguments, found: Marks) -> Marks:
    """The columns of the graph's arrays that are neither constant nor among the arguments."""
    given = {mark for _, array in arguments.arrays() for mark in _marks(array)}
    return {mark for mark in found - given if any(mark[1])}


def _computed_with(integers: Arrays, arguments: Arguments, run: Run) -> dict[str, np.ndarray]:
    """The integer columns that the model's own code may have done arithmetic on. That excludes one
    which is observed, or which reaches a graph whose arrays are all columns of the arguments,
    unless it is so large that a summary of it, such as its sum of cubes, could overflow unseen."""
    found, indices = _constant_marks(run), _index_marks(run)
    derived, counts, chosen = _unexplained(arguments, found) - indices, _count_marks(run), {}
    for name, array in integers.items():
        marks, is_large = set(_marks(array)), array.size * largest(array) ** 3 >= 2**63
        if array.ndim == 1 and marks <= indices:
            continue  # An index cannot be a float.
        if is_large or (array.ndim and not marks <= (counts if derived else found)):
            chosen[name] = array
    return chosen


def _may_hide_overflow(arguments: Arguments, integers: Arrays, run: Run) -> bool:
    """Whether a data frame library may have computed in integers that no float would replace: those
    that the model casts to, the 8-bit codes of categories, or the fields of dates."""
    columns = {
        name: own for name, leaf in arguments.columns() if (own := as_series(leaf)) is not None
    }
    if any(largest(integers[name]) >= _NARROW_ROOT for name in columns.keys() & integers.keys()):
        return True
    is_narrow = any(is_categorical(own) or own.dtype.is_temporal() for own in columns.values())
    return is_narrow and bool(_unexplained(arguments, _constant_marks(run)))


def _with_most_floats(
    rerun: Runner, arguments: Arguments, integers: Arrays, first: Run
) -> tuple[Arrays, Run | None]:
    """As many columns as the model accepts floats for, found by bisection, and that run. It accepts
    none for integers that name its sites."""
    accepted: dict[str, np.ndarray] = {}
    groups, last = [list(integers)] if integers else [], None
    while groups:
        names = groups.pop()
        tried = accepted | {name: integers[name] for name in names}
        run = _attempt(rerun, arguments.with_columns(_floats(tried)))
        if run and run.recorder.sites.keys() == first.recorder.sites.keys():
            accepted, last = tried, run
        elif len(names) > 1:
            groups += [names[len(names) // 2 :], names[: len(names) // 2]]
    return accepted, last


def _without_overflow(
    run: Callable[[Fresh], Run], reading: Reading, arguments: Arguments, first: Run
) -> Run:
    rerun = partial(_rerun, run, reading)
    wrapped, integers = find_overflow(first.nodes), _integers(arguments)
    if integers and not wrapped:
        integers = _computed_with(integers, arguments, first)
    accepted, floats = _with_most_floats(rerun, arguments, integers, first)
    if wrapped:
        if floats and wrapped.reader != "rem" and not find_overflow(floats.nodes):
            return floats
        line = user_line(wrapped.node)
        place = f" at line {line[1]} of {line[0]}" if line else ""
        sources = [n.value for n in ancestors([wrapped.node]) if n.op == "constant"]
        names = [name for name, array in integers.items() if not _unmatched([array], sources)]
        raise Overflow(names, f"{wrapped.node.dtype} arithmetic{place}")
    if floats and (changed := _changed_by_floats(rerun, arguments, accepted, first, floats)):
        nudged = _attempt(rerun, arguments.with_columns(_nudged(accepted)))
        if nudged is None or _unmatched(changed, nudged.constants) or find_overflow(floats.nodes):
            raise Overflow(accepted)
        return floats
    if reading.columns is Columns.NATIVE and _may_hide_overflow(arguments, integers, first):
        watching = partial(_rerun, run, replace(reading, columns=Columns.LABELLED))
        try:
            _attempt(watching, arguments, raising=Overflow)
        except Overflow as error:
            return _after_overflow(watching, arguments, error)
    return first


def _changed_by_floats(
    rerun: Runner, arguments: Arguments, integers: Arrays, first: Run, floats: Run
) -> list[np.ndarray]:
    """The constants of the run on floats that the run on integers gets wrong by overflowing."""

    def differences(exact: Run | None, rounded: Run | None) -> list[np.ndarray]:
        return _unmatched(rounded.constants, exact.constants) if exact and rounded else []

    changed = differences(first, floats)
    if changed and any(largest(array) > _WHOLE for array in integers.values()):
        with np.errstate(invalid="ignore"):  # Perhaps the floats have only lost digits.
            rounded = {name: a.astype(float).astype(a.dtype) for name, a in integers.items()}
        changed = differences(_attempt(rerun, arguments.with_columns(rounded)), floats)
    if not changed:
        return []
    # A model may tell integers from floats on purpose, as by `np.zeros_like`. It then does so with
    # small ones too.
    small = {name: array % 2 + 1 for name, array in integers.items()}
    controls = (_attempt(rerun, arguments.with_columns(own)) for own in (small, _floats(small)))
    return changed if len(changed) > len(differences(*controls)) else []


def _require_unread_columns(rerun: Runner, arguments: Arguments, run: Run) -> None:
    """New rows may lack a column, such as the response, only if supplying it changes nothing."""
    if arguments.training is None or not (lacking := arguments.lacking()):
        return
    known = dict(arguments.training.leaves())
    whole = _attempt(lambda own: rerun(own.mapped(partial(completed, known))), arguments)
    if whole and _unmatched(run.constants, whole.constants):
        raise DataError(
            f"{lacking} The model reads its columns by position or all together, so it needs every "
            "one."
        )
