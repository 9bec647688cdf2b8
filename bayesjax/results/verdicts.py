"""Whether one set of marginals is within a tolerance of another, beyond the noise of both.

Each error gets two bounds. A method is good enough if every upper bound is within the tolerance,
and is not if any lower bound is beyond it. One unlucky element could condemn a method, so the lower
bounds widen with the number of elements. To pass a bad method takes luck at its worst element,
however many others there are, so the upper bounds need not: it is an intersection-union test.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bayesjax.results.marginals import Marginals

GOOD, BAD, CLOSE = "good enough", "not good enough", "too close to call"
# In posterior standard deviations. An error of 0.2 in a mean costs a 90% interval under one point
# of coverage. The ends of intervals move with the spread as well.
TOLERANCE = (0.2, 0.35)
_FALSE_ALARM = 1e-4  # the chance of condemning a method whose every error is just tolerable
# The errors that pass and those that fail lie so many standard errors apart. Whatever the truth,
# one of the two verdicts is then as rare as a deviation of half as many.
_APART, _LEAST_SURE = 7.5, 2.5
_TYPICAL = 2.0  # standard errors, over which one is averaged for display
_ROUNDING = 1e-14  # of an element's size: a smaller spread is that of a constant


class Errors(NamedTuple):
    """In the reference's unit, shaped (estimate or end, element)."""

    found: np.ndarray  # NaN for a constant, and where either side has no value
    least: np.ndarray  # the bounds of the true size
    most: np.ndarray
    mcse: np.ndarray


class Ruling(NamedTuple):
    """A verdict, and the place in `Errors` that does most to decide it."""

    verdict: str
    statistic: int
    element: int


@np.errstate(all="ignore")
def errors(own: Marginals, truth: Marginals) -> Errors:
    """An error is infinite where only the reference has a value, and unbounded where it has none.
    The two sides' uncertainties add as squares."""
    difference = own.points - truth.points
    varies = ~(truth.sd <= _ROUNDING * np.abs(truth.estimate))
    strict = -ndtri(_FALSE_ALARM / (2 * len(difference) * max(varies.sum(), 1)))
    lenient = max(_APART - strict, _LEAST_SURE)

    def reach(count: float) -> tuple[np.ndarray, np.ndarray]:
        (down, up), (true_down, true_up) = own.reach(count), truth.reach(count)
        return np.hypot(down, true_up), np.hypot(up, true_down)

    down, up = reach(strict)
    least = np.fmax(np.fmax(difference - down, -difference - up) / truth.unit(strict), 0)
    least[np.isnan(own.points) & ~np.isnan(truth.points)] = np.inf
    down, up = reach(lenient)
    most = np.maximum(difference + up, down - difference) / truth.unit(-lenient)
    unit = np.where(varies, truth.unit(), np.nan)
    # The unit's error counts too, in proportion to the difference.
    relative = np.log(truth.unit(_TYPICAL) / truth.unit(-_TYPICAL))
    mcse = np.hypot(np.add(*reach(_TYPICAL)), difference * relative) / (2 * _TYPICAL * unit)
    most = np.where(np.isnan(most), np.inf, most)
    return Errors(difference / unit, np.where(varies, least, 0), np.where(varies, most, 0), mcse)


def shares(sizes: np.ndarray, tolerance: tuple[float, float]) -> np.ndarray:
    """Errors as shares of what is allowed; zero where anything is."""
    limits = np.array(tolerance)[[0, 1, 1], None]
    return np.divide(sizes, limits, out=np.zeros(sizes.shape), where=np.isfinite(limits))


def ruling(found: Errors, tolerance: tuple[float, float]) -> Ruling:
    """Of the grounds for failing, an estimate is named before an interval, and an error before a
    missing value."""
    least, most = shares(found.least, tolerance), shares(found.most, tolerance)
    if np.any(least > 1):
        measured = np.where(np.isfinite(least), least, 0)
        verdict, grounds = BAD, next(g for g in (measured[:1], measured, least) if g.max() > 1)
    else:
        verdict, grounds = GOOD if np.all(most <= 1) else CLOSE, most
    return Ruling(verdict, *map(int, np.unravel_index(grounds.argmax(), grounds.shape)))
