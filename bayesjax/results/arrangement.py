"""How to lay out the draws of a vector against `x`, so that the picture claims no more than is so.

A band says that the distribution is a smooth function of `x`. That is judged from the draws, since
the model may have other predictors: a row is odd if it differs from the rows that share its `x`, or
from what its neighbours lead one to expect, by more than Monte Carlo error and visibly.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bayesjax.results.abscissa import Abscissa
from bayesjax.results.plots import NAMED

MOST_INTERVALS = 200  # side by side, past which they merge
_KNOTS = 500  # of a band: about one for each pixel
_BINS, _BINNED = 30, 25  # the most bins of zeros and ones, and the fewest rows in each
_DOSES = 10  # repeated values, up to which a number is taken to stand for a group
_CROWD = 5  # rows for each value of `x`, from which they are worth pooling
_JUDGED = 2**24  # numbers
_ERRORS, _VISIBLE = 4, 0.02  # standard errors, and a share of the figure's height
_STRAY = 500  # One row in so many may be odd by chance.


class Arrangement(NamedTuple):
    """Each mark lies at one of the `places`, and pools the draws of the rows in its `members`."""

    places: np.ndarray
    members: list[np.ndarray]
    is_band: bool = False
    room: float = 0.0  # along `x`, for the observations of one mark
    note: str = ""
    ticks: list[str] | None = None  # the categories at 0, 1, ...


def arrange(x: Abscissa, draws: np.ndarray, wants_shares: bool) -> Arrangement:
    """For draws shaped (draw, row). Many observed zeros and ones can be read only as shares."""
    rows = np.flatnonzero(np.isfinite(x.values))
    places, slot = np.unique(x.values[rows], return_inverse=True)
    is_many = len(rows) > MOST_INTERVALS
    if wants_shares and is_many and x.categories is None and len(places) > _BINS:
        ranks = np.searchsorted(np.sort(slot), slot)  # Rows that share an `x` stay together.
        bins = ranks * min(_BINS, len(rows) // _BINNED) // len(rows)
        return _pooled(x, rows, bins)._replace(note=f"Rows pooled in bins of {x.label}")
    levels, margins = _levels(draws[:: -(-draws.size // _JUDGED), rows])
    visible = _VISIBLE * np.ptp(levels)
    shared, leeway = (_means(slot, array) for array in (levels, margins))
    odd = _odd(levels - shared[:, slot], np.hypot(margins, leeway[:, slot]), visible)
    is_alike = odd <= len(rows) // _STRAY
    is_grouped = x.categories is not None or len(places) <= min(_DOSES, len(rows) // 2)
    if not is_grouped and is_alike and _is_curve(places, shared, leeway, visible, x.values):
        # Bins of equal width, so that none blurs the curve.
        bins = ((places - places[0]) / np.ptp(places) * _KNOTS).astype(int)[slot]
        return _pooled(x, rows, bins if len(places) > 2 * _KNOTS else slot)._replace(is_band=True)
    is_crowded = is_many and (is_grouped or len(rows) >= _CROWD * len(places))
    notes, ticks = [], None
    if x.categories is not None:
        ticks = [x.categories[int(place)] for place in places]
        if len(places) > NAMED:
            slot, ticks = np.argsort(np.argsort(shared[0], kind="stable"))[slot], None
            notes.append("in order of size")
        places = np.arange(len(places), dtype=float)
    # Along numbers, a wide fan would pass for other values of `x`.
    room = 0.7 if x.categories or len(places) == 1 else 0.35 * float(np.median(np.diff(places)))
    if is_alike or is_crowded:
        notes += [] if is_alike else [f"rows pooled for each {x.label}"]
        found = Arrangement(places, _members(rows, slot), room=room, ticks=ticks)
        is_by_row = x.categories is None and len(places) == len(rows)
        return _thinned(found, "rows" if is_by_row else f"values of {x.label}", notes)
    notes += [f"rows with the same {x.label} side by side, in order of size"] * (not notes)
    order = np.lexsort((levels[0], slot))
    places = places[slot[order]] + room * fanned(np.bincount(slot))
    return _thinned(Arrangement(places, list(rows[order, None]), ticks=ticks), "rows", notes)


def _thinned(marks: Arrangement, what: str, notes: list[str]) -> Arrangement:
    """With no more marks than can be told apart, and its caption."""
    if (count := len(marks.members)) > MOST_INTERVALS:
        kept = np.linspace(0, count - 1, MOST_INTERVALS).astype(int)
        marks = marks._replace(places=marks.places[kept], members=[marks.members[i] for i in kept])
        notes = [f"{MOST_INTERVALS} of {count:,} {what}", *notes]
    note = "; ".join(notes)
    return marks._replace(note=note[:1].upper() + note[1:])


def fanned(counts: np.ndarray) -> np.ndarray:
    """For consecutive runs of these lengths, even offsets within each, between -1/2 and 1/2."""
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    return (np.arange(len(starts)) - starts + 0.5) / np.repeat(counts, counts) - 0.5


def _members(rows: np.ndarray, slot: np.ndarray) -> list[np.ndarray]:
    return np.split(rows[np.argsort(slot, kind="stable")], np.cumsum(np.bincount(slot))[:-1])


def _means(slot: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.array([np.bincount(slot, own) for own in values]) / np.bincount(slot)


def _pooled(x: Abscissa, rows: np.ndarray, slot: np.ndarray) -> Arrangement:
    slot = np.unique(slot, return_inverse=True)[1]
    return Arrangement(_means(slot, x.values[None, rows])[0], _members(rows, slot))


@np.errstate(invalid="ignore")
def _levels(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By row, the median and the quartiles, or the mean of discrete draws; and the most that Monte
    Carlo error may move each. For a quantile, that is read from the order statistics around it."""
    count = len(draws)
    if draws.dtype.kind != "f":
        return draws.mean(axis=0)[None], _ERRORS * draws.std(axis=0)[None] / count**0.5
    ordered, shares = np.sort(np.ascontiguousarray(draws.T)), np.array([0.5, 0.25, 0.75])
    reach = _ERRORS * np.sqrt(shares * (1 - shares) / count)
    low, middle, high = (
        ordered[:, np.rint((count - 1) * np.clip(own, 0, 1)).astype(int)].T
        for own in (shares - reach, shares, shares + reach)
    )
    levels, margins = np.nan_to_num([middle, (high - low) / 2], posinf=0.0, neginf=0.0)
    return levels, margins


def _odd(gaps: np.ndarray, margins: np.ndarray, visible: float) -> int:
    return int(np.sum(np.any(np.abs(gaps) > np.maximum(margins, visible), axis=0)))


def _is_curve(
    places: np.ndarray, levels: np.ndarray, margins: np.ndarray, visible: float, given: np.ndarray
) -> bool:
    """Whether all but a few points, as at a jump, lie on a line or a cubic through their
    neighbours; or else the rows are a series that wanders."""
    if (count := len(places)) < 3:
        return False
    gaps = [np.abs(_expected(places, levels, width) - levels) for width in (3, min(count, 5))]
    odd = _odd(np.minimum(*gaps)[:, 1:-1], 1.5 * margins[:, 1:-1], visible)
    return odd <= min(count // 10, 4) + count // _STRAY or _wanders(given, levels[0])


def _expected(places: np.ndarray, levels: np.ndarray, width: int) -> np.ndarray:
    """At each place, Lagrange's polynomial through the others of the `width` places around it."""
    own = np.arange(len(places))[:, None]
    window = np.clip(own - width // 2, 0, len(places) - width) + np.arange(width)
    others = window[window != own].reshape(len(places), -1)
    offsets, total = places[others] - places[own], np.zeros_like(levels)
    for i in range(width - 1):
        rest = np.delete(offsets, i, axis=1)
        total += np.prod(rest / (rest - offsets[:, [i]]), axis=1) * levels[:, others[:, i]]
    return total


def _wanders(x: np.ndarray, centres: np.ndarray) -> bool:
    """Whether the rows are in order, at intervals as even as working days, and each step is kept.
    Successive steps have a correlation of 0 in a random walk, and of -1/2 where another predictor
    moves single rows. Thirty steps tell these apart nine times in ten."""
    spacing = np.diff(x)
    if len(x) <= 30 or not 0 < spacing.max() <= 5 * spacing.min():
        return False
    steps = np.diff(centres) - np.diff(centres).mean()
    return bool(steps[1:] @ steps[:-1] > -0.25 * (steps @ steps))
