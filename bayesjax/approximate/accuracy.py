"""How far an approximation is from the posterior, in means, spreads and tail quantiles.

One set of points is weighted twice, to stand for each of the two, so most of their noise cancels.
Arrays hold a point in each row and a quantity in each column, after any axis for data sets.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayesjax.approximate.importance import Estimator, Sample, evaluated
from bayesjax.core.gaussian import Gaussian

TAILS = (0.05, 0.95)
# For the mean, the log of the spread and each tail. The promise is 0.3 standard deviations, 25%
# and 0.4 standard deviations, and a tenth of each is left for the noise of the check.
LIMITS = 0.9 * np.array([0.3, np.log(1.25), 0.4, 0.4])[:, None]
_TAIL_NOISE = 2.1  # the standard error of a Gaussian's 5% point over that of its mean
_SORTED = 16  # quantities whose quantiles are found: those whose moments are the worst
_ALONG, _ALL = 4.0, 2.0  # how much wider probes are in one coordinate, or in all
_FAR = 0.01  # the share of a variance, from the farthest probes, at which more go beyond them

type Quantities = Callable[[np.ndarray], np.ndarray]


def _standardised(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With zeros for a quantity that is constant but for rounding."""
    values = np.fmin(np.fmax(values, -1e100), 1e100)
    values -= (mean := weights[..., None, :] @ values)
    squares = values**2
    varies = np.ones_like(weights[..., None, :]) @ squares > 1e-22 * mean**2
    values /= np.where(varies, np.sqrt(weights[..., None, :] @ squares), np.inf)
    return values


@np.errstate(all="ignore")
def errors(values: np.ndarray, true: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The error of each quantity under the weights `own`, with a row for each of `LIMITS`, in the
    standard deviations that it has under the weights `true`."""
    scores = _standardised(values, true)
    mean = own[..., None, :] @ scores
    spread = np.log(own[..., None, :] @ (scores - mean) ** 2) / 2
    found = np.concatenate([mean, np.where(mean == 0, 0, spread), 0 * mean, 0 * mean], axis=-2)
    worst = np.argsort(-np.abs(found).sum(axis=-2, keepdims=True))[..., :_SORTED]
    rows = np.take_along_axis(scores.mT, worst.mT, -2)
    order, tails = rows.argsort(), []
    for weights in (own, true):
        shares = np.take_along_axis(weights[..., None, :], order, -1).cumsum(axis=-1)
        ranks = np.stack([np.argmax(shares >= tail, axis=-1) for tail in TAILS], -1)
        tails.append(np.take_along_axis(rows, np.take_along_axis(order, ranks, -1), -1))
    np.put_along_axis(found[..., 2:, :], worst, (tails[0] - tails[1]).mT, -1)
    return np.nan_to_num(found, nan=np.inf, posinf=np.inf, neginf=-np.inf)


@np.errstate(all="ignore")
def noise(values: np.ndarray, true: np.ndarray, own: np.ndarray | float = 0.0) -> np.ndarray:
    """The standard errors of `errors`; or without `own`, of the estimates under `true`."""
    squares, weights = np.fmin(_standardised(values, true) ** 2, 1e100), (true - own) ** 2
    mean, spread = np.sqrt([weights @ squares, weights @ (squares - 1) ** 2 / 4])
    return np.array([mean, np.where(mean == 0, 0, spread), *[_TAIL_NOISE * mean] * 2])


class Probed(NamedTuple):
    """Quantities at a Gaussian's draws and then at more points, with both sets of weights."""

    values: np.ndarray
    true: np.ndarray
    own: np.ndarray
    errors: np.ndarray
    is_open: np.ndarray  # whether the posterior goes on past the last probes


def _wider(squares: np.ndarray, scale: float, size: int) -> np.ndarray:
    """The log density of a wider Gaussian, less that of the standard one."""
    return squares * (1 - scale**-2) / 2 - size * np.log(scale)


@np.errstate(all="ignore")
def probe(
    rng: np.random.Generator,
    gaussian: Gaussian,
    target: Estimator,
    sample: Sample,
    quantities: Quantities,
    rounds: int,
) -> Probed:
    """Judge a Gaussian, given a `sample` of it whose first extra is what `quantities` reads.

    Its own draws cannot show mass that they never reach. So a quarter as many probes join them,
    half wider in every direction and half much wider in one coordinate, and all are weighted as
    draws of that mixture (Hesterberg 1995). Further rounds follow while noise could change the
    verdict, and go further out while the farthest probes still find mass.
    """
    *stack, count, size = sample.points.shape
    rows, half = gaussian.matrix, count // 8
    spreads = np.linalg.norm(rows, axis=-1)[..., None, :]
    widths = [_ALONG]
    for done in range(rounds):
        if done:
            sample = sample.joined(evaluated(target, *gaussian.sample(rng, count)))
        scores = rng.standard_normal((*stack, 2 * half, size))
        lines = (rows / spreads.mT)[..., np.resize(rng.permutation(size), half), :]
        along = scores[..., half:, :]
        along += (widths[-1] - 1) * np.sum(along * lines, axis=-1, keepdims=True) * lines
        scores[..., :half, :] *= _ALL
        sample = sample.joined(evaluated(target, *gaussian.at(scores)))
        squares = ((sample.points - gaussian.mean[..., None, :]) / spreads) ** 2
        wider, most = (
            _wider(2 * (gaussian.log_peak - sample.log_proposal), _ALL, size),
            squares.max(-1),
        )
        for width, times in Counter(widths).items():
            terms = np.exp(_wider(squares - most[..., None], width, 0))
            share = terms @ np.full(size, times / len(widths) / size)
            wider = np.logaddexp(wider, _wider(most, width, 1) + np.log(share))
        mixture = np.logaddexp(0, wider + np.log(half / count))
        true, own = softmax(sample.log_ratios - mixture, -1), softmax(-mixture, -1)
        values = quantities(sample.extras[0])
        found = errors(values, true, own)
        is_open = (true[..., None, :] @ (squares * (squares > 2 * widths[-1] ** 2))).max(-1) > _FAR
        if done + 1 < rounds:
            excess, doubt = np.abs(found) / LIMITS - 1, 3 * noise(values, true, own) / LIMITS
            if np.any(excess > np.fmin(doubt, 1)) or (np.all(excess < -doubt) and not is_open):
                break
            widths.append(widths[-1] * (_ALONG if is_open else 1))
    return Probed(values, true, own, found, is_open[..., 0])
