"""Find missing values that the model's own NumPy code has turned into ordinary numbers.

Every comparison with NaN or NaT is false, so `x > 0` files a missing row with the negative ones,
and no NaN ever reaches JAX. Such a model treats the gap exactly as it treats one extreme and not
the other, whereas a model that masks the row treats it like both, and one that imputes it like
neither.

A cast turns NaT or NaN into the least 64-bit integer. That shows when the cast is made to give
another number, or as a row that lies centuries from the rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from bayesjax.errors import DataError
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import first, has_gaps, row_name
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Trace
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, is_key, owned, substitute
from bayesjax.graph.program import frontier

_EXTREME = 1e30
_FAR = 2**62  # half as far from zero as NaT is


class Outputs(NamedTuple):
    """What a model computes for each site, and values of its variables at which to compare it."""

    nodes: Mapping[str, Node]
    point: Mapping[Node, Any]

    def totals(self) -> dict[str, float]:
        values = evaluate(list(self.nodes.values()), self.point)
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
        f"it as a number. See {' and '.join(places[:3])}. Drop the row, fill it in, or hide it "
        "with `numpyro.handlers.mask`."
    )


@np.errstate(all="ignore")
def check_gaps(run: Callable[[Arguments], Outputs], given: Outputs, arguments: Arguments) -> None:
    """Stop if a missing value in the arguments acts as a number in the `given` outputs. `run`
    traces the model on other data."""
    suspects = ((n, a) for n, a in arguments.numbers() if a.dtype.kind in "mM" or has_gaps(a))
    gaps = {name: array for name, array in suspects if np.isnan(array).any()}
    if not gaps:
        return

    def altered(changed: Mapping[str, np.ndarray]) -> Outputs | None:
        with contextlib.suppress(Exception):  # The model's structure depends on what is missing.
            return run(arguments.with_columns(changed))
        return None

    dates = {name: array for name, array in gaps.items() if array.dtype.kind in "mM"}
    numbers = {name: array for name, array in gaps.items() if name not in dates}
    plain = {name for name, leaf in arguments.leaves() if isinstance(leaf, np.ndarray)}
    as_is = given.totals()
    for own in filter(None, (dates, numbers)):
        low, high = (altered({n: _filled(a, sign) for n, a in own.items()}) for sign in (-1, 1))
        casts = [_without_far_rows(given, low, dates)] if low and own is dates else []
        if arrays := {name: a.view(_Marked) for name, a in own.items() if name in plain}:
            casts += filter(None, [altered(arrays)])
        for site, value in (item for other in casts for item in other.totals().items()):
            if not np.array_equal(value, as_is.get(site, value), equal_nan=True):
                raise _error(site, "a cast", own)
        below, above = (low.totals(), high.totals()) if low and high else ({}, {})
        for site, value in as_is.items():
            if (below.get(site) == value) != (above.get(site) == value):
                raise _error(site, "a comparison", own)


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
    nodes = [replacements.get(node, node) for node in nodes]
    return Outputs(dict(zip(given.nodes, nodes)), given.point)


def _is_far(values: np.ndarray, usual: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Which values lie as far out as NaT would, in units of the span of the dates. That is least
    when they are counted in nanoseconds, where it comes to 292 years."""
    missing = np.isnat(dates)
    if missing.all():
        return np.abs(values) >= _FAR
    span = np.ptp(dates[~missing]).astype("m8[s]").astype(float) + 1
    ratio, varies = max(_FAR / (1e9 * span), 3.0), np.ptp(usual, axis=0) > 0
    if values.shape[: dates.ndim] != dates.shape:  # such as differences of the dates
        return varies & (np.abs(values) > ratio * np.abs(usual).max(axis=0))
    rest = values[~missing]
    far = np.abs(values - rest[0]) > ratio * np.ptp(rest, axis=0)
    return far & (np.ptp(usual[~missing], axis=0) > 0)


def check_compared_gaps(
    bind: Callable[[Arguments], Trace], trace: Trace, arguments: Arguments, position: np.ndarray
) -> None:
    """`check_gaps` for the terms of a density at a position."""

    def outputs(own: Trace) -> Outputs:
        return Outputs(
            {term.name: term.elements for term in own.terms}, Layout(own).point(position)
        )

    check_gaps(lambda other: outputs(bind(other)), outputs(trace), arguments)
