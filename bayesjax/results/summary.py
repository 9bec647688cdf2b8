"""Summaries of draws, and their display as text and HTML."""

from __future__ import annotations

import html
import itertools
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from bayesjax.results.convergence import convergence, ess_mean
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import require_choice

# The coordinate labels of each axis of a site; None numbers an axis from zero.
type AxisLabels = Sequence[Sequence[Any] | None]

_MCMC_COLUMNS = ("mcse_mean", "ess_bulk", "ess_tail", "r_hat")
# Values summarised at once: 8 MB, which is enough for `convergence` to use its threads.
_BLOCK_VALUES = 2**20
# A table of this many rows fits on a screen, and a label this wide leaves room for the numbers.
_MAX_ROWS, _MAX_LABEL_WIDTH = 40, 48
# Columns that hold a row's uncertainty, which decides how many digits its other values need.
_SPREAD_COLUMNS = ("sd", "std_error")
# Magnitudes, as powers of ten, beyond which fixed notation is mostly zeros.
_FIXED_EXPONENTS = range(-4, 6)


def element_labels(
    name: str, shape: Sequence[int], coords_per_axis: AxisLabels | None = None
) -> list[str]:
    """Labels of a site's elements in C order, such as `beta[0]`, `L[1, 0]` or `theta[Choate]`.

    `coords_per_axis` labels the leading axes; the others are numbered.
    """
    coords = () if coords_per_axis is None else coords_per_axis
    if len(coords) > len(shape):
        raise Error(f"'{name}' has shape {tuple(shape)} but labels for {len(coords)} axes.")
    axes = []
    for axis, (size, given) in enumerate(itertools.zip_longest(shape, coords)):
        if given is not None and len(given) != size:
            raise Error(f"Axis {axis} of '{name}' has length {size} but {len(given)} labels.")
        axes.append(_coordinate_texts(range(size) if given is None else given))
    if not axes:
        return [name]
    return [f"{name}[{', '.join(index)}]" for index in itertools.product(*axes)]


def site_labels(sites: Mapping[str, Any], labels: Mapping[str, AxisLabels]) -> list[str]:
    """The labels of all the elements of these sites, from one value of each."""
    return [text for n, a in sites.items() for text in element_labels(n, a.shape, labels.get(n))]


def _coordinate_texts(coords: Any) -> list[str]:
    """Labels as text, with dates shown without a time of day when all fall at midnight."""
    dtype = getattr(coords, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind == "M":
        times = np.asarray(coords)
        if np.all(times == times.astype("datetime64[D]")):
            return np.datetime_as_string(times, unit="auto").tolist()
    return [str(label) for label in coords]


def _sorted_columns(values: np.ndarray) -> np.ndarray:
    """Each column as a sorted row of floats, all NaN if any is."""
    ordered = values.T.astype(float, order="C")
    ordered.sort()
    ordered[np.isnan(ordered[:, -1])] = np.nan
    return ordered


def _quantile(ordered: np.ndarray, prob: float) -> np.ndarray:
    position = prob * (ordered.shape[1] - 1)
    below, above = ordered[:, math.floor(position)], ordered[:, math.ceil(position)]
    with np.errstate(invalid="ignore"):
        between = below + (position % 1) * (above - below)
    return np.where(np.isinf(below), below, between)


def _interval(ordered: np.ndarray, prob: float, kind: str) -> tuple[np.ndarray, np.ndarray]:
    if kind == "eti":
        return _quantile(ordered, (1 - prob) / 2), _quantile(ordered, (1 + prob) / 2)
    rows, count = ordered.shape
    span = math.floor(prob * count)
    with np.errstate(invalid="ignore"):
        first = np.argmin(ordered[:, span:] - ordered[:, : count - span], axis=1)
    return ordered[np.arange(rows), first], ordered[np.arange(rows), first + span]


def summarise(
    draws: Mapping[str, np.ndarray],
    *,
    prob: float = 0.9,
    interval: str = "eti",
    labels: Mapping[str, AxisLabels] | None = None,
    mcmc: bool,
    superchains: int = 0,
) -> pd.DataFrame:
    """A table with one row for each element of the sites, whose draws are `(chain, draw, ...)`.

    The columns are `mean`, `sd`, `median` and the interval's ends: `5%` and `95%`, or
    `hdi_90%_low` and `hdi_90%_high`. `mcmc` adds `mcse_mean`, `ess_bulk`, `ess_tail` and `r_hat`.
    """
    if not isinstance(prob, Real) or not 0 < prob < 1:
        raise Error(f"prob must lie strictly between 0 and 1, such as 0.9, not {prob!r}.")
    require_choice("interval", interval, ("eti", "hdi"))
    columns = ["mean", "sd", "median", *_interval_names(prob, interval)]
    if mcmc:
        columns += _MCMC_COLUMNS
    index: list[str] = []
    blocks = [np.empty((len(columns), 0))]
    for name, site in draws.items():
        values = np.asarray(site)
        if values.ndim < 2 or 0 in values.shape[:2] or values.dtype.kind not in "biuf":
            raise Error(
                f"The draws of '{name}' must be real and shaped (chain, draw, ...) with at least "
                f"one draw, not {values.dtype} {values.shape}."
            )
        index += element_labels(name, values.shape[2:], (labels or {}).get(name))
        blocks += [_statistics(own, prob, interval, mcmc, superchains) for own in _blocks(values)]
    return pd.DataFrame(np.concatenate(blocks, axis=1).T, index=index, columns=columns)


def _interval_names(prob: float, kind: str) -> tuple[str, str]:
    # Ten digits hide the rounding in 1 - prob and keep every digit that a user would type.
    if kind == "eti":
        return f"{50 * (1 - prob):.10g}%", f"{50 * (1 + prob):.10g}%"
    return f"hdi_{100 * prob:.10g}%_low", f"hdi_{100 * prob:.10g}%_high"


def _blocks(values: np.ndarray) -> Iterable[np.ndarray]:
    """A site's elements as `(chain, draw, column)` blocks, never copying the whole site."""
    chains, length, *shape = values.shape
    size, width = math.prod(shape), max(1, _BLOCK_VALUES // (chains * length))
    for start in range(0, size, width):
        stop = min(start + width, size)
        if len(shape) <= 1 or values.flags.c_contiguous:
            yield values.reshape(chains, length, size)[:, :, start:stop]
        else:
            index: tuple[Any, ...] = np.unravel_index(np.arange(start, stop), shape)
            yield values[:, :, *index]


def _statistics(block: np.ndarray, prob: float, kind: str, mcmc: bool, groups: int) -> np.ndarray:
    ordered = _sorted_columns(block.reshape(-1, block.shape[2]))
    median, ends = _quantile(ordered, 0.5), np.stack(_interval(ordered, prob, kind))
    with np.errstate(all="ignore"):
        # Working from the median gives a constant its exact mean and an sd of exactly zero.
        origin = np.where(np.isfinite(median), median, 0.0)
        ordered -= origin[:, None]
        offset = ordered.mean(axis=1)
        ordered -= offset[:, None]
        sd = np.sqrt(np.einsum("rn,rn->r", ordered, ordered) / (ordered.shape[1] - 1))
    rows = [origin + offset, sd, median, *ends]
    if mcmc:
        checks = convergence(block, groups)
        rows += [sd / np.sqrt(ess_mean(block)), checks.ess_bulk, checks.ess_tail, checks.rhat]
    return np.stack(rows)


class Displayed:
    """A result that shows itself as a table with a title and notes."""

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return text_table(*self._display())

    def _repr_html_(self) -> str:
        return html_table(*self._display())


def text_table(frame: pd.DataFrame, title: str = "", notes: Sequence[str] = ()) -> str:
    """`frame` as aligned text under `title`, with a line for each note; long tables are cut."""
    rows, omitted = _cells(frame)
    for row in rows:
        row[0] = _shorten(row[0])
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    lines = [_printable(title)] if title else []
    for row in rows:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        numbers = [pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + pads[0], *numbers]).rstrip())
    return "\n".join(lines + _footer(omitted, notes))


def html_table(frame: pd.DataFrame, title: str = "", notes: Sequence[str] = ()) -> str:
    """The content of `text_table` as HTML, with all text escaped."""
    (header, *body), omitted = _cells(frame)

    def tags(tag: str, texts: Iterable[str], attributes: str = "") -> str:
        return "".join(f"<{tag}{attributes}>{html.escape(text)}</{tag}>" for text in texts)

    left = ' style="text-align: left"'
    rows = "".join(f"<tr>{tags('th', row[:1], left)}{tags('td', row[1:])}</tr>\n" for row in body)
    heading = f"<p>{tags('strong', [_printable(title)])}</p>\n" if title else ""
    return (
        f"<div>\n{heading}<table>\n<thead><tr>{tags('th', header)}</tr></thead>\n"
        f"<tbody>\n{rows}</tbody>\n</table>\n{tags('p', _footer(omitted, notes))}</div>"
    )


def _footer(omitted: int, notes: Sequence[str]) -> list[str]:
    cut = [f"... {omitted:,} more row{'s' * (omitted > 1)} not shown"] if omitted else []
    return cut + [_printable(note) for note in notes]


def _cells(frame: pd.DataFrame) -> tuple[list[list[str]], int]:
    """The header and the shown rows as text, and the number of rows left out."""
    columns = [str(column) for column in frame.columns]
    rows = [["", *map(_printable, columns)]]
    for label, *values in frame.iloc[:_MAX_ROWS].itertuples(name=None):
        pairs = list(zip(columns, values, strict=True))
        spread = next((v for c, v in pairs if c in _SPREAD_COLUMNS and isinstance(v, Real)), 0)
        rows.append([_printable(label), *(_cell(c, v, float(spread)) for c, v in pairs)])
    return rows, max(0, len(frame) - _MAX_ROWS)


def _cell(column: str, value: Any, spread: float) -> str:
    if not isinstance(value, float | np.floating):
        return _printable(value)
    if column == "r_hat" and value < 100:  # Three decimals show which side of 1.01 it is on.
        return f"{value:.3f}"
    if column == "log_evidence":  # Only its differences matter, however large it is.
        return f"{value:.3f}"
    if column.startswith("ess"):
        return f"{value:.0f}"
    if column.startswith("mcse"):
        return _number(float(value), digits=2)
    return _number(float(value), spread=spread)


def _number(value: float, digits: int = 3, spread: float = 0.0) -> str:
    """`value` to `digits` significant digits, or as many more as reach two digits of `spread`."""
    if value == 0 or not math.isfinite(value):
        return f"{value:z.0f}"
    exponent = _exponent(value, digits)
    if 0 < spread < math.inf:
        # A float holds 15 digits for certain.
        digits = min(max(digits, exponent - _exponent(spread, 3) + 2), 15)
        exponent = _exponent(value, digits)
    decimals = digits - 1 - exponent
    if exponent in _FIXED_EXPONENTS or (exponent > 0 and decimals >= 0):
        return f"{value:.{max(0, decimals)}f}"
    return f"{value:.{digits - 1}e}"


def _exponent(value: float, digits: int) -> int:
    """The power of ten of `value` once rounded to `digits` digits: 9.999 becomes 10.0."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def _printable(text: object) -> str:
    """Text on one line: line breaks, terminal escapes and the like are written as escapes."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def _width(text: str) -> int:
    """Terminal cells taken: none for a combining mark, two for a wide character."""
    return sum(
        0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF")
        for c in text
    )


def _shorten(label: str) -> str:
    """Cut the middle of a long label, since its ends hold the site and the index."""
    keep = (_MAX_LABEL_WIDTH - 3) // 2
    return label if len(label) <= _MAX_LABEL_WIDTH else f"{label[:keep]}...{label[-keep:]}"
