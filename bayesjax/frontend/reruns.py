"""Run a model again on altered data, to learn what its own NumPy or data frame code did with them.

That code leaves nothing in a trace but its results, which are the constants of the graph. So two
runs are compared by their constants.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import as_series, is_categorical
from bayesjax.frontend.integers import Overflow, watched
from bayesjax.frontend.matching import completed
from bayesjax.frontend.overflow import find_overflow, largest
from bayesjax.frontend.readings import Columns, Reading, Run, Tracing, first_that_runs, unmatched
from bayesjax.graph.nodes import constants, user_line
from bayesjax.runtime.errors import DataError

type Arrays = Mapping[str, np.ndarray]
type Marks = set[tuple[int, bytes]]
type Runner = Callable[[Arguments], Run]
type Altered = Callable[[Arrays], Run | None]  # the run with other values in these columns

_SAMPLE = 64  # rows by which a column is recognised among the constants
_NARROW_ROOT = 2**15  # Below it, a product of two fits in 32 bits, and of four in 64.
_WHOLE = 2**53  # Floats hold every integer up to this.


def _attempt(run: Runner, arguments: Arguments, raising: Any = ()) -> Run | None:
    """None if the model does not run on these arguments."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return run(arguments)
    except raising:
        raise
    except Exception:
        return None


def _rerun(run: Tracing, reading: Reading, arguments: Arguments) -> Run:
    return run(partial(reading.given, arguments))


def checked_run(run: Tracing, arguments: Arguments) -> Run:
    """Run a model with the first reading of its arguments that suits it. Integers that would
    overflow are floats instead, or else an error."""
    try:
        reading, first = first_that_runs(run, arguments)
    except Overflow as error:
        return _after_overflow(partial(checked_run, run), arguments, error)
    _require_unread_columns(partial(_rerun, run, reading), arguments, first)
    return _without_overflow(run, reading, arguments, first)


def _integers(arguments: Arguments) -> dict[str, np.ndarray]:
    """The columns of integers that could overflow. A tuple of them is a shape or a setting."""
    columns = arguments.columns
    return {
        name: array
        for name, array in arguments.numbers.items()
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
    if floats is None or nudged is None or unmatched(floats.constants, nudged.constants):
        raise error
    return floats


def _marks(*arrays: np.ndarray) -> Marks:
    """What identifies each column of these arrays, whatever its type and offset."""
    found: Marks = set()
    for head in (np.atleast_1d(array)[:_SAMPLE].astype(float) for array in arrays if array.size):
        with np.errstate(invalid="ignore"):
            columns = (head - head[0]).reshape(len(head), -1)[:, : _SAMPLE**2].T
        found.update((len(head), column.tobytes()) for column in columns)
    return found


def _constant_marks(run: Run) -> Marks:
    return _marks(*(array for array in run.constants if array.ndim))


def _index_marks(run: Run) -> Marks:
    """Of the constants that the graph uses as indices."""
    lookups = (n for n in run.order if n.op == "gather" or n.op.startswith("scatter"))
    indices = constants(node.inputs[1] for node in lookups)
    return _marks(*(node.value for node in indices if node.ndim == 1 and node.dtype == np.int64))


def _count_marks(run: Run) -> Marks:
    """Of the observations and the numbers of trials."""
    sites = [site for site in run.recorder.sites.values() if site.get("is_observed")]
    given = [x for s in sites for x in (s["value"], getattr(s["fn"], "total_count", None))]
    return _marks(*(x for x in given if isinstance(x, np.ndarray) and x.ndim))


def _unexplained(arguments: Arguments, found: Marks) -> Marks:
    """The columns of the graph's arrays that are neither constant nor among the arguments."""
    given = _marks(*(array for _, array in arguments.arrays()))
    return {mark for mark in found - given if any(mark[1])}


def _computed_with(integers: Arrays, arguments: Arguments, run: Run) -> dict[str, np.ndarray]:
    """The integer columns that the model's own code may have done arithmetic on. That excludes one
    which is observed, or which reaches a graph whose arrays are all columns of the arguments,
    unless it is so large that a summary of it, such as its sum of cubes, could overflow unseen."""
    found, indices = _constant_marks(run), _index_marks(run)
    derived, counts, chosen = _unexplained(arguments, found) - indices, _count_marks(run), {}
    for name, array in integers.items():
        marks, is_large = _marks(array), array.size * largest(array) ** 3 >= 2**63
        if array.ndim == 1 and marks <= indices:
            continue  # An index cannot be a float.
        if is_large or (array.ndim and not marks <= (counts if derived else found)):
            chosen[name] = array
    return chosen


def _may_hide_overflow(arguments: Arguments, integers: Arrays, run: Run) -> bool:
    """Whether a data frame library may have computed in integers that no float would replace: those
    that the model casts to, the 8-bit codes of categories, or the fields of dates."""
    series = {name: as_series(column) for name, column in arguments.columns.items()}
    columns = {name: own for name, own in series.items() if own is not None}
    if any(largest(integers[name]) >= _NARROW_ROOT for name in columns.keys() & integers.keys()):
        return True
    is_narrow = any(is_categorical(own) or own.dtype.is_temporal() for own in columns.values())
    return is_narrow and bool(_unexplained(arguments, _constant_marks(run)))


def _with_most_floats(altered: Altered, integers: Arrays, first: Run) -> tuple[Arrays, Run | None]:
    """As many columns as the model accepts floats for, found by bisection, and that run. It accepts
    none for integers that name its sites."""
    accepted: dict[str, np.ndarray] = {}
    groups, last = [list(integers)] if integers else [], None
    while groups:
        names = groups.pop()
        tried = accepted | {name: integers[name] for name in names}
        run = altered(_floats(tried))
        if run and run.recorder.sites.keys() == first.recorder.sites.keys():
            accepted, last = tried, run
        elif len(names) > 1:
            groups += [names[len(names) // 2 :], names[: len(names) // 2]]
    return accepted, last


def _without_overflow(run: Tracing, reading: Reading, arguments: Arguments, first: Run) -> Run:
    def altered(changed: Arrays) -> Run | None:
        return _attempt(partial(_rerun, run, reading), arguments.with_columns(changed))

    wrapped, integers = find_overflow(first.nodes), _integers(arguments)
    if integers and not wrapped:
        integers = _computed_with(integers, arguments, first)
    accepted, floats = _with_most_floats(altered, integers, first)
    if wrapped:
        if floats and wrapped.reader != "rem" and not find_overflow(floats.nodes):
            return floats
        line = user_line(wrapped.node)
        place = f" at line {line[1]} of {line[0]}" if line else ""
        sources = [node.value for node in constants([wrapped.node])]
        names = [name for name, array in integers.items() if not unmatched([array], sources)]
        raise Overflow(names, f"{wrapped.node.dtype} arithmetic{place}")
    if floats and (changed := _changed_by_floats(altered, accepted, first, floats)):
        nudged = altered(_nudged(accepted))
        if nudged is None or unmatched(changed, nudged.constants) or find_overflow(floats.nodes):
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
    altered: Altered, integers: Arrays, first: Run, floats: Run
) -> list[np.ndarray]:
    """The constants of the run on floats that the run on integers gets wrong by overflowing."""

    def differences(exact: Run | None, rounded: Run | None) -> list[np.ndarray]:
        return unmatched(rounded.constants, exact.constants) if exact and rounded else []

    changed = differences(first, floats)
    if changed and any(largest(array) > _WHOLE for array in integers.values()):
        with np.errstate(invalid="ignore"):  # Perhaps the floats have only lost digits.
            rounded = {name: a.astype(float).astype(a.dtype) for name, a in integers.items()}
        changed = differences(altered(rounded), floats)
    if not changed:
        return []
    # A model may tell integers from floats on purpose, as by `np.zeros_like`. It then does so with
    # small ones too.
    small = {name: array % 2 + 1 for name, array in integers.items()}
    on_purpose = differences(altered(small), altered(_floats(small)))
    return changed if len(changed) > len(on_purpose) else []


def _require_unread_columns(rerun: Runner, arguments: Arguments, run: Run) -> None:
    """New rows may lack a column, such as the response, only if supplying it changes nothing."""
    if arguments.training is None or not (lacking := arguments.lacking()):
        return
    known = arguments.training.leaves
    whole = _attempt(lambda own: rerun(own.mapped(partial(completed, known))), arguments)
    if whole and unmatched(run.constants, whole.constants):
        raise DataError(
            f"{lacking} The model reads its columns by position or all together, so it needs every "
            "one."
        )
