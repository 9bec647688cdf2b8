"""What the rows of a plot lie along: numbers, dates or categories, from any kind of column."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bayesjax.frontend import containers
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd

_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal")
_UNITS = {"days": "D", "hours": "h", "minutes": "m", "seconds": "s"}


class Abscissa(NamedTuple):
    """`values` has a place for each row, or NaN: a number, Matplotlib's number for a date, or an
    index into `categories`."""

    label: str
    values: np.ndarray
    categories: list[str] | None = None
    is_dates: bool = False


def read(x: Any, label: str, site: str, size: int) -> Abscissa:
    """`x` for a site of `size` elements. Categories keep their declared order, and strings come in
    the order of their first rows."""
    shape = tuple(x.shape) if hasattr(x, "shape") else np.array(x, object).shape
    if shape != (size,):
        raise Error(
            f"`x` must hold a number, date or label for each of the {size} elements of '{site}', "
            f"and has shape {shape}."
        )
    column = _series(x)
    if column.isna().all():
        raise Error("`x` is missing in every row.")
    kind = pd.api.types.infer_dtype(column)
    if kind in _NUMBERS:
        return Abscissa(label, column.to_numpy(float, na_value=np.nan))
    if kind.startswith("timedelta"):
        lengths = pd.to_timedelta(column)
        longest = lengths.abs().max()
        unit = next(
            (u for u, code in _UNITS.items() if longest >= pd.Timedelta(2, code)), "seconds"
        )
        return Abscissa(f"{label} ({unit})", (lengths / pd.Timedelta(1, _UNITS[unit])).to_numpy())
    if kind.startswith("date") or kind == "period":
        from matplotlib.dates import date2num

        times = pd.PeriodIndex(column).to_timestamp() if kind == "period" else column
        local = pd.DatetimeIndex(times).tz_localize(None)
        return Abscissa(label, date2num(local.to_numpy()), is_dates=True)
    codes, labels = pd.factorize(column, sort=kind in ("categorical", "boolean"))
    return Abscissa(label, np.where(codes < 0, np.nan, codes), [*map(str, labels)])


def _series(x: Any) -> pd.Series:
    if containers.is_pandas(x) or containers.is_pandas_array(x):
        return pd.Series(x.to_flat_index() if isinstance(x, pd.Index) else x)
    if (column := containers.as_series(x)) is None:
        return pd.Series(np.asanyarray(x) if hasattr(x, "shape") else list(x))
    if containers.is_categorical(column):
        return pd.Series(pd.Categorical(column.to_list(), containers.categories(column)))
    return pd.Series(column.to_list())
