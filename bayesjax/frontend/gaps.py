"""Find missing values that the model's own NumPy code has turned into ordinary numbers.

Every comparison with NaN or NaT is false, so `x > 0` files a missing row with the negative ones,
and no NaN ever reaches JAX. Such a model treats the gap exactly as it treats one extreme and not
the other, whereas a model that masks the row treats it like both, and one that imputes it like
neither. A feature of the calendar, such as a weekend, is tried likewise on a year's dates. Neither
counts against a model that has asked which rows are missing, as `x.isna() | (x > 0)` does.

A cast turns NaT or NaN into the least 64-bit integer. That shows when the cast is made to give
another number, or as a row that lies centuries from the rest.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from bayesjax.frontend import labelled
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import DROP, first, has_gaps, row_name
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Trace
from bayesjax.frontend.widening import profiled
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, is_key, is_user_file, owned, substitute
from bayesjax.graph.program import frontier
from bayesjax.graph.repeats import evaluate_shared
from bayesjax.runtime.errors import DataError

_EXTREME = 1e30
_FAR = 2**62  # half as far from zero as NaT is
_STRIDE = np.timedelta64(31 * 24 + 2, "h")  # Twelve cover the months, the weekdays and the clock.
_QUESTIONS = {
    "fillna", "fmax", "fmin", "isna", "isnan", "isnat", "isnull", "nan_to_num", "notna", "notnull",
}  # fmt: skip


class Outputs(NamedTuple):
    """What a model computes for each site, and values of its variables at which to compare it."""

    nodes: Mapping[str, Node]
    point: Mapping[Node, Any]

    def totals(self) -> dict[str, float]:
        values = evaluate_shared(list(self.nodes.values()), self.point)
        return {name: float(np.sum(value)) for name, value in zip(self.nodes, values)}


class _Marked(np.ndarray):
    """An array in which a cast that has no NaN or NaT to give gives another number than NumPy's."""

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        cast = super().astype(dtype, *args, **kwargs)
        lossy = {"f": "iu", "m": "iuf", "M": "iuf"}.get(self.dtype.kind, "")
        if cast.dtype.kind not in lossy:
            return cast
        return np.where(np.isnan(self), _FAR + 1, cast).astype(cast.dtype)


def _filled(array: np.ndarray, sign: int) -> np.ndarray:
    """With a value in each gap that is below all the others, or above them."""
    if array.dtype.kind == "f":
        return np.where(np.isnan(array), sign * _EXTREME, array)
    ticks, known = array.astype(np.int64), ~np.isnat(array)
    low, high = (ticks[known].min(), ticks[known].max()) if known.any() else (0, 0)
    step = (high - low) // 2 + 1
    return np.where(known, ticks, low - step if sign < 0 else high + step).astype(array.dtype)


def _error(site: str, how: str, gaps: Mapping[str, np.ndarray]) -> DataError:
    places = [f"`{name}`{row_name(first(np.isnan(array)))}" for name, array in gaps.items()]
    kinds = sorted({"NaN" if array.dtype.kind == "f" else "NaT" for array in gaps.values()})
    return DataError(
        f"A missing value ({' or '.join(kinds)}) reaches site '{site}' through {how}, which treats "
        f"it as a number. See {' and '.join(places[:3])}. {DROP}"
    )


def _asked_about(run: Callable[[], Any], gaps: Mapping[str, np.ndarray]) -> set[str]:
    """The columns whose gaps the model looks for or fills, in them or in what it computes from
    them. Only calls that pass through Python show, which NumPy's on plain floats do not."""
    found: set[str] = set()

    def watch(frame: FrameType, event: str, _: Any) -> None:
        name = frame.f_code.co_name
        if event != "call" or frame.f_back is None:
            return
        if name == "__array_ufunc__":
            name = getattr(frame.f_locals.get("ufunc"), "__name__", "")
        caller = frame.f_back.f_code.co_filename
        if name in _QUESTIONS and (is_user_file(caller) or caller == labelled.__file__):
            names, rest, _, values = inspect.getargvalues(frame)
            subjects = [values[key] for key in [*names[:1], rest] if key]
            for seen in Arguments((subjects,), {}, ("",)).numbers.values():
                same = (key for key, array in gaps.items() if array.shape == seen.shape)
                found.update(key for key in same if np.isnan(seen[np.isnan(gaps[key])]).all())

    with profiled(watch):
        run()
    return found


def _later(dates: np.ndarray, strides: Any) -> np.ndarray:
    """The earliest of some dates or durations, moved on by numbers of `_STRIDE`."""
    known = dates[~np.isnat(dates)]
    start = known.min() if known.size else np.zeros((), dates.dtype)
    is_months = dates.dtype.kind == "m" and np.datetime_data(dates.dtype)[0] in "YM"
    return np.asarray(start + strides * (1 if is_months else _STRIDE)).astype(dates.dtype)


class _Trials:
    """Runs of a model with other values in some columns."""

    def __init__(self, run: Callable[[Arguments], Outputs], given: Outputs, arguments: Arguments):
        self._run, self._given, self._arguments = run, given, arguments
        self._as_is = given.totals()

    def _altered(self, changed: Mapping[str, np.ndarray]) -> Outputs | None:
        with contextlib.suppress(Exception):  # The model's structure depends on what is missing.
            return self._run(self._arguments.with_columns(changed))
        return None

    def _extremes(self, gaps: Mapping[str, np.ndarray]) -> list[Outputs | None]:
        return [self._altered({n: _filled(a, sign) for n, a in gaps.items()}) for sign in (-1, 1)]

    def _mimicked(self, fillings: Iterable[Outputs | None]) -> str | None:
        """A site that is as it would be with some of these fillings, but not with all."""
        totals = [own.totals() for own in fillings if own]
        same = {site: {own.get(site) == x for own in totals} for site, x in self._as_is.items()}
        return next((site for site in same if len(same[site]) > 1), None)

    def _check_casts(self, gaps: Mapping[str, np.ndarray], others: list[Outputs | None]) -> None:
        if plain := [n for n in gaps if isinstance(self._arguments.leaves.get(n), np.ndarray)]:
            others = [*others, self._altered({name: gaps[name].view(_Marked) for name in plain})]
        for site, value in (item for other in others if other for item in other.totals().items()):
            if not np.array_equal(value, self._as_is.get(site, value), equal_nan=True):
                raise _error(site, "a cast", gaps)

    def _unasked(self, gaps: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        asked = _asked_about(lambda: self._altered({}), gaps)
        return {name: array for name, array in gaps.items() if name not in asked}

    def _check_comparisons(self, gaps: Mapping[str, np.ndarray], extremes: Any) -> None:
        if (site := self._mimicked(extremes)) and (rest := self._unasked(gaps)):
            site = site if len(rest) == len(gaps) else self._mimicked(self._extremes(rest))
            if site:
                raise _error(site, "a comparison", rest)

    def check_numbers(self, gaps: Mapping[str, np.ndarray]) -> None:
        self._check_casts(gaps, [])
        self._check_comparisons(gaps, self._extremes(gaps))

    def check_dates(self, gaps: Mapping[str, np.ndarray]) -> None:
        low, high = self._extremes(gaps)
        self._check_casts(gaps, [low and _without_far_rows(self._given, low, gaps)])
        self._check_comparisons(gaps, [low, high])
        order = {n: np.arange(a.size).reshape(a.shape) % 97 for n, a in gaps.items()}
        other = self._altered({name: _later(a, order[name]) for name, a in gaps.items()})
        if other and other.totals() == self._as_is:
            return  # The model does not read them.
        if rest := self._unasked(gaps):
            year = (
                self._altered({n: np.where(np.isnat(a), _later(a, i), a) for n, a in rest.items()})
                for i in range(1, 13)
            )
            if site := self._mimicked(year):
                raise _error(site, "a feature of the calendar", rest)


@np.errstate(all="ignore")
def check_gaps(run: Callable[[Arguments], Outputs], given: Outputs, arguments: Arguments) -> None:
    """Stop if a missing value in the arguments acts as a number in the `given` outputs. `run`
    traces the model on other data."""
    suspects = ((n, a) for n, a in arguments.numbers.items() if a.dtype.kind in "mM" or has_gaps(a))
    gaps = {name: array for name, array in suspects if np.isnan(array).any()}
    if not gaps:
        return
    trials = _Trials(run, given, arguments)
    if dates := {name: array for name, array in gaps.items() if array.dtype.kind in "mM"}:
        trials.check_dates(dates)
    if numbers := {name: array for name, array in gaps.items() if name not in dates}:
        trials.check_numbers(numbers)


def _without_far_rows(given: Outputs, filled: Outputs, dates: Mapping[str, np.ndarray]) -> Outputs:
    """The outputs, with those data taken from `filled` that only a cast of NaT can explain."""
    replacements = {}
    for node, other in zip(*(frontier(list(own.nodes.values())) for own in (given, filled))):
        if node.shape == other.shape and node.ndim and node.size and not is_key(node.dtype):
            values, usual = value_of(node), value_of(other)
            far = [_is_far(values.astype(float), usual.astype(float), a) for a in dates.values()]
            if np.any(far):
                mended = np.where(np.any(far, axis=0), usual, values)
                replacements[node] = owned(mended.astype(node.dtype))
    nodes = substitute(list(given.nodes.values()), replacements)
    return Outputs(dict(zip(given.nodes, nodes)), given.point)


def _is_far(values: np.ndarray, usual: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Which values lie as far out as NaT would, in units of the span of the dates. That is least
    when they are counted in nanoseconds, where it comes to 292 years."""
    missing = np.isnat(dates)
    if missing.all():
        return np.abs(values) >= _FAR
    span = np.ptp(dates[~missing]).astype("m8[s]").astype(float) + 1
    ratio, varies = max(_FAR / (1e9 * span), 3.0), np.ptp(usual, axis=0) > 0
    beyond = varies & (np.abs(values) > ratio * np.abs(usual).max(axis=0))
    if values.shape[: dates.ndim] != dates.shape:  # such as differences of the dates
        return beyond
    rest = values[~missing]
    far = np.abs(values - rest[0]) > ratio * np.ptp(rest, axis=0)
    return (far | beyond) & (np.ptp(usual[~missing], axis=0) > 0)


def check_compared_gaps(
    bind: Callable[[Arguments], Trace], trace: Trace, arguments: Arguments, position: np.ndarray
) -> None:
    """`check_gaps` for the terms of a density at a position."""

    def outputs(own: Trace) -> Outputs:
        return Outputs({t.name: t.elements for t in own.terms}, Layout(own).point(position))

    check_gaps(lambda other: outputs(bind(other)), outputs(trace), arguments)
