"""Pareto-smoothed importance sampling.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance
sampling". The tail is fitted as in Zhang and Stephens (2009), "A new and efficient estimation
method for the generalized Pareto distribution".
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import exprel, softmax

from bayesjax.runtime.errors import Error

# The fewest points to which the paper's implementations fit two parameters.
_MIN_TAIL = 5
# Log ratios closer than this are equal. It is 100 times the rounding error of a log density of
# 1e7, and far below any difference between weights that could change an estimate.
_ROUNDING = 1e-6
# A tail that spans more than this, in logs, overflows the fit (floats end near exp(709)). Its
# largest weight then dwarfs the rest.
_MAX_SPAN = 600.0
# The paper's prior on k: worth 10 observations at 0.5.
_PRIOR_COUNT, _PRIOR_K = 10, 0.5


def smooth_weights(log_ratios: ArrayLike) -> tuple[np.ndarray, float]:
    """Smoothed, normalised log weights and Pareto k, from log ratios of independent draws.

    The weights have the shape of `log_ratios`, which is taken as one sample. A ratio of `-inf`
    has weight zero. Estimates are unreliable when k exceeds 0.7.

    An infinite k comes with unsmoothed weights. It is `-inf` when the largest ratios are equal up
    to rounding, so that there is no tail, and `inf` when there are too few finite ratios (under
    21) or under 5 stand out from the rest. With no finite ratio, every log weight is `-inf`.
    """
    ratios = np.asarray(log_ratios, dtype=float)
    if not np.all(ratios < np.inf):
        raise Error("Log importance ratios must be finite or -inf, but some are NaN or +inf.")
    log_weights = np.full(ratios.shape, -np.inf)
    finite = np.isfinite(ratios)
    if not finite.any():
        return log_weights, math.inf
    values = ratios[finite] - ratios.max()
    order = np.argsort(values)[-tail_length(values.size) - 1 :]
    smoothed, k = smooth_tails(values[order][None])
    values[order[1:]] = smoothed[0]
    values -= values.max()
    log_weights[finite] = values - np.log(np.exp(values).sum())
    return log_weights, float(k[0])


def tail_length(draws: int) -> int:
    return min(math.ceil(min(draws / 5, 3 * math.sqrt(draws))), draws - 1)


@np.errstate(all="ignore")  # An overflow is cut to the largest raw ratio, like the rest.
def smooth_tails(largest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row holds the `tail_length` largest log ratios of a sample and the one before, rising to
    zero. Returns those tails smoothed, and their shapes k, as `smooth_weights` describes them."""
    tails, length = largest[:, 1:].copy(), largest.shape[1] - 1
    # Ratios tied with the cutoff do not exceed it, and the fit divides by a small excess. The
    # tolerance shrinks with the tail so that a narrow but smooth one keeps its points.
    cutoff = np.maximum(largest[:, :1], -_MAX_SPAN)
    exceeds = tails - cutoff > _ROUNDING * np.minimum(1.0, -cutoff)
    is_level = (cutoff[:, 0] > -_ROUNDING) & (length >= _MIN_TAIL)
    shapes = np.where(is_level, -np.inf, np.inf)
    if not (rows := np.flatnonzero((exceeds.sum(axis=1) >= _MIN_TAIL) & ~is_level)).size:
        return tails, shapes
    cutoff, exceeds = cutoff[rows], exceeds[rows]
    counts = exceeds.sum(axis=1, keepdims=True)
    # The excesses are in units of the cutoff's weight.
    k, scale = _fit_generalised_pareto(np.expm1(tails[rows] - cutoff) * exceeds, counts)
    exponential = -np.log((length - 0.5 - np.arange(length)) / counts)
    quantiles = scale * exponential * exprel(k * exponential)
    tails[rows] = np.where(exceeds, np.minimum(cutoff + np.log1p(quantiles), 0.0), tails[rows])
    shapes[rows] = k[:, 0]
    return tails, shapes


def _fit_generalised_pareto(excess: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """Columns of shapes and scales, from rows of zeros and then `counts` ascending excesses.

    Zhang and Stephens average theta = -shape / scale over a grid of its prior's quantiles,
    weighted by the profile likelihood. The grid's constants are theirs, with 30 points for 20.
    """
    length = excess.shape[1]
    points = 30 + math.isqrt(length)
    quartile = np.take_along_axis(excess, length - counts + (counts + 2) // 4 - 1, axis=1)
    grid = 1 / excess[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    # One logarithm serves four points. The cap keeps their product finite, and binds only where k
    # is in the tens.
    padded = np.pad(np.minimum(excess, 1e70 * quartile), [(0, 0), (-length % 4, 0)])
    fours = padded.reshape(len(excess), 4, 1, -1).swapaxes(0, 1)
    products = math.prod(1 - grid[:, :, None] * part for part in fours)
    shapes = np.log(products).sum(axis=2) / counts
    # The profile likelihood is 0/0 at zero, which equal excesses can hit.
    profile = np.where(
        np.abs(shapes) > 1e-10, counts * (np.log(-grid / shapes) - shapes - 1), -np.inf
    )
    theta = np.sum(grid * softmax(profile, axis=1), axis=1, keepdims=True)
    shape = np.log1p(-theta * excess).sum(axis=1, keepdims=True) / counts
    return (counts * shape + _PRIOR_COUNT * _PRIOR_K) / (counts + _PRIOR_COUNT), -shape / theta
