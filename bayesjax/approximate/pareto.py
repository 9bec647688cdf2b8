"""Pareto-smoothed importance sampling.

The method is that of Vehtari, Simpson, Gelman, Yao and Gabry (2024), "Pareto smoothed importance
sampling". The tail is fitted as in Zhang and Stephens (2009), "A new and efficient estimation
method for the generalized Pareto distribution".
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import exprel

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
    k = _smooth_tail(values)
    values -= values.max()
    log_weights[finite] = values - np.log(np.exp(values).sum())
    return log_weights, k


def _smooth_tail(values: np.ndarray) -> float:
    """Smooth the tail of log ratios whose maximum is zero, in place, and return its shape k."""
    length = math.ceil(min(values.size / 5, 3 * math.sqrt(values.size)))
    if length < _MIN_TAIL:
        return math.inf
    order = np.argsort(values)
    cutoff, tail = values[order[-length - 1]], order[-length:]
    if cutoff > -_ROUNDING:
        return -math.inf
    # Ratios tied with the cutoff do not exceed it, and the fit divides by a small excess. The
    # tolerance shrinks with the tail so that a narrow but smooth one keeps its points.
    cutoff = max(cutoff, -_MAX_SPAN)
    tail = tail[values[tail] - cutoff > _ROUNDING * min(1.0, -cutoff)]
    if tail.size < _MIN_TAIL:
        return math.inf
    # The excesses are in units of the cutoff's weight.
    k, scale = _fit_generalised_pareto(np.expm1(values[tail] - cutoff))
    exponential = -np.log1p(-(np.arange(tail.size) + 0.5) / tail.size)
    with np.errstate(over="ignore"):  # An overflow is cut to the largest raw ratio, like the rest.
        quantiles = scale * exponential * exprel(k * exponential)
    values[tail] = np.minimum(cutoff + np.log1p(quantiles), 0.0)
    return k


def _fit_generalised_pareto(excess: np.ndarray) -> tuple[float, float]:
    """Shape and scale from positive, ascending excesses.

    Zhang and Stephens average theta = -shape / scale over a grid of its prior's quantiles,
    weighted by the profile likelihood. The grid's constants are theirs, with 30 points for 20.
    """
    count = excess.size
    points = 30 + math.isqrt(count)
    quartile = excess[int(count / 4 + 0.5) - 1]
    grid = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    grid = grid[grid != 0]  # The profile likelihood is 0/0 there, which equal excesses can hit.
    shapes = np.log1p(-grid[:, None] * excess).mean(axis=1)
    profile = count * (np.log(-grid / shapes) - shapes - 1)
    theta = np.average(grid, weights=np.exp(profile - profile.max()))
    shape = float(np.log1p(-theta * excess).mean())
    return (count * shape + _PRIOR_COUNT * _PRIOR_K) / (count + _PRIOR_COUNT), -shape / theta
