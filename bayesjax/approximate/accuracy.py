"""How far an approximation is from the posterior, in means, spreads and tail quantiles.

One set of points is weighted twice, to stand for each of the two, so most of their noise cancels.
Arrays hold a point in each row and a quantity in each column, after any axis for data sets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, ndtri, softmax

from bayesjax.approximate.importance import Estimator, Sample, evaluated
from bayesjax.core.factors import Dense
from bayesjax.core.gaussian import Gaussian

TAILS = (0.05, 0.95)
# For the mean, the log of the spread and each tail; all but the spread in standard deviations.
_PROMISE = np.array([0.3, np.log(1.25), 0.4, 0.4])[:, None]
LIMITS = 0.9 * _PROMISE  # The rest is left for the noise of the check and of the fit's draws.
NEAR = 2 / 3  # of the promise: an error under this should not earn a warning
_SURE = 3.0  # standard errors
_TAIL_NOISE = 2.1  # the standard error of a Gaussian's 5% point over that of its mean
_EDGE, _BIN = 5.0, 0.05  # of a histogram of scores. No 5% point is 4.4 standard deviations out.
_BANDS = 3  # of distance along a line: 2 to 4 standard deviations, 4 to 8, and 8 to 16
_MOST_ALONG = 3000  # probes along lines, in one round
_STEP = 0.1  # of a difference, in standard deviations
_FAR = 1e-3  # the share of a variance, from the farthest band, at which probes go beyond it

type Quantities = Callable[[np.ndarray], np.ndarray]


class Reference:
    """Quantities at some points, with the weights that make those stand for the posterior."""

    @np.errstate(all="ignore")
    def __init__(self, values: np.ndarray, weights: np.ndarray) -> None:
        scores = np.fmin(np.fmax(values, -1e100), 1e100)
        scores -= (mean := weights[..., None, :] @ scores)
        squares = scores**2
        # A quantity that is constant but for rounding scores zero.
        varies = np.ones_like(weights[..., None, :]) @ squares > 1e-22 * mean**2
        scores /= np.where(varies, np.sqrt(weights[..., None, :] @ squares), np.inf)
        self.weights, self.scores, self.squares = weights, scores, np.fmin(scores**2, 1e100)

    def _tails(self, weights: np.ndarray) -> np.ndarray:
        """The `TAILS` of the scores, by row, under each of a stack of weights. Histograms give them
        several times as fast as sorting would."""
        shape, length = self.scores[..., 0, :].shape, round(2 * _EDGE / _BIN) + 1
        starts = length * np.arange(np.prod(shape)).reshape(shape)[..., None, :]
        bins = (np.fmin(np.fmax(self.scores, -_EDGE), _EDGE) / _BIN + length / 2).astype(int)
        bins, total = (bins + starts).ravel(), length * starts.size
        masses = np.array([np.bincount(bins, own.repeat(shape[-1]), total) for own in weights])
        masses = masses.reshape(len(weights), *shape, length)
        before = masses.cumsum(axis=-1) - masses
        below = [np.fmin(np.fmax((tail - before) / masses, 0), 1).sum(axis=-1) for tail in TAILS]
        return _BIN * (np.stack(below, axis=-2) - length / 2)

    @np.errstate(all="ignore")
    def errors(self, own: np.ndarray) -> np.ndarray:
        """The error of each quantity under the weights `own`, with a row for each of `LIMITS`."""
        mean = own[..., None, :] @ self.scores
        spread = np.log(own[..., None, :] @ (self.scores - mean) ** 2) / 2
        tails = np.subtract(*self._tails(np.stack([own, self.weights])))
        found = np.concatenate([mean, np.where(mean == 0, 0, spread), tails], axis=-2)
        return np.where(np.isnan(found), np.inf, found)

    @np.errstate(all="ignore")
    def noise(self, own: np.ndarray | float = 0.0) -> np.ndarray:
        """The standard errors of `errors`; or without `own`, of the posterior's own statistics."""
        weights = (self.weights - own)[..., None, :] ** 2
        mean, spread = np.sqrt([weights @ self.squares, weights @ (self.squares - 1) ** 2 / 4])
        return np.concatenate([mean, np.where(mean == 0, 0, spread), *[_TAIL_NOISE * mean] * 2], -2)

    def tail_noise(self, own: np.ndarray | float = 0.0) -> np.ndarray:
        """The last two rows of `noise`, from the points beyond each tail. These are larger where
        one heavy point lies in a tail, which moves its quantile far more than it does the mean."""
        weights, point = (self.weights - own)[..., None, :] ** 2, -ndtri(TAILS[0])
        shares = [weights @ ((side * self.scores > point) - TAILS[0]) ** 2 for side in (-1, 1)]
        return np.sqrt(2 * np.pi * np.concatenate(shares, -2)) * np.exp(point**2 / 2)


class Probed(NamedTuple):
    """What one round of probes found. The points are the Gaussian's draws, and then the probes."""

    reference: Reference
    errors: np.ndarray
    noise: np.ndarray
    is_open: np.ndarray  # for each quantity, whether the posterior goes on past the last probes

    @property
    def is_clear(self) -> bool:
        """Whether the fit surely keeps the promise, or else surely comes near to breaking it."""
        sizes, doubt = np.abs(self.errors), _SURE * self.noise
        # An error that one far point makes is as large as its own noise, however large that is.
        least = sizes - np.fmin(doubt, _PROMISE)
        if np.any(failed := sizes > LIMITS):
            return bool(np.any(failed & (least > NEAR * _PROMISE)))
        return bool(np.all(sizes + doubt < _PROMISE) and not self.is_open.any())

    @property
    def is_vague(self) -> np.ndarray:
        """For each quantity, whether noise could hide an error of any size."""
        return self.is_open | np.any(_SURE * self.noise > _PROMISE, axis=-2)


@np.errstate(all="ignore")
def _steepest_line(gaussian: Gaussian, target: Estimator, draws: Sample) -> np.ndarray:
    """The unit scores along which the ratio rises fastest where it is largest. A long tail lies
    that way, even if it follows no coordinate."""
    heaviest = draws.log_ratios.argmax(axis=-1)[..., None, None]
    scores = gaussian.whiten(np.take_along_axis(draws.points, heaviest, -2))
    steps = _STEP * np.eye(scores.shape[-1] + 1, scores.shape[-1], -1)
    ratios = evaluated(target, *gaussian.at(scores + steps)).log_ratios[..., None, :]
    line = np.nan_to_num(ratios[..., 1:] - ratios[..., :1], posinf=0, neginf=0) + 1e-9 * scores
    return line / np.linalg.norm(line, axis=-1, keepdims=True)


class Prober:
    """Judges a Gaussian, whose own draws cannot show mass that they never reach.

    So probes join them, and all are weighted as draws of that mixture (Hesterberg 1995). Probes are
    stratified in the log of their distance. Some go in any direction, 1 to 16 times as far as the
    draws. The others go both ways along lines: that of each coordinate, and the steepest that the
    first `draws` show. `quantities` reads the target's first extra.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        pair: tuple[Gaussian, Estimator],
        draws: Sample,
        quantities: Quantities,
    ) -> None:
        self._rng, (self._gaussian, self._target), self._quantities = rng, pair, quantities
        matrix, steepest = self._gaussian.matrix, _steepest_line(*pair, draws)
        self._spreads = np.linalg.norm(matrix, axis=-1)[..., None, :]
        self._lines = np.concatenate([matrix / self._spreads.mT, steepest], axis=-2)
        self._reader = Dense(matrix.mT).solve(steepest).mT  # of an offset's score along that
        self._probes: list[Sample] = []
        # For each doubling of distance from 1: the probes in any direction, and on each half line.
        self._around, self._along = np.zeros((2, 1 + _BANDS))

    def _scores_around(self, count: int) -> np.ndarray:
        *stack, size = self._gaussian.mean.shape
        scores = self._rng.standard_normal((*stack, count, size))
        strata = (np.arange(count) + self._rng.random((*stack, count))) / count
        radii = size**0.5 * 2 ** (len(self._around) * strata)
        self._around += count / len(self._around)
        return scores * (radii / np.linalg.norm(scores, axis=-1))[..., None]

    def _scores_along(self, count: int) -> np.ndarray:
        """About so many, or more if that leaves some stratum without one."""
        rng, (*stack, size) = self._rng, self._gaussian.mean.shape
        strata = (size + 1, 2, len(self._along) - 1)
        cells = np.tile(rng.permutation(total := np.prod(strata)), max(count // total, 1))
        line, side, band = np.unravel_index(cells[:_MOST_ALONG], strata)
        distances = (2 * side - 1) * 2 ** (1 + band + rng.random((*stack, len(band))))
        scores, lines = rng.standard_normal((*stack, len(band), size)), self._lines[..., line, :]
        self._along[1:] += len(band) / total
        return scores + (distances - np.vecdot(scores, lines))[..., None] * lines

    @np.errstate(all="ignore")
    def __call__(self, draws: Sample) -> Probed:
        """One round, given all the draws so far, which double each time. The next goes further out
        if the farthest probes still find mass."""
        gaussian, (count, size) = self._gaussian, draws.points.shape[-2:]
        scores = np.concatenate(
            [self._scores_around(count // 6), self._scores_along(count // 8)], -2
        )
        self._probes.append(evaluated(self._target, *gaussian.at(scores)))
        sample = draws.joined(*self._probes)
        offsets = sample.points - gaussian.mean[..., None, :]
        distances = np.abs(np.concatenate([offsets / self._spreads, offsets @ self._reader], -1))
        radii = np.sqrt(2 * (gaussian.log_peak - sample.log_proposal))
        mixture = np.logaddexp(np.log(count), _log_share(self._around, radii, size))
        far = np.nonzero(distances >= 2)
        np.logaddexp.at(mixture, far[:-1], _log_share(2 * self._along, distances[far], 1))
        true, own = softmax(sample.log_ratios - mixture, -1), softmax(-mixture, -1)
        reference = Reference(self._quantities(sample.extras[0]), true)
        last = 2 ** (len(self._along) - 1)
        farthest = true * (np.any(distances > last, axis=-1) | (radii > last * size**0.5))
        is_open = (farthest[..., None, :] @ reference.squares)[..., 0, :] > _FAR
        if is_open.any():
            self._around, self._along = np.pad([self._around, self._along], [(0, 0), (0, _BANDS)])
        return Probed(reference, reference.errors(own), reference.noise(own), is_open)


def _log_share(counts: np.ndarray, radii: np.ndarray, size: int) -> np.ndarray:
    """The density of probes over that of a standard Gaussian in `size` dimensions, at these radii.
    `counts` has the probes for each doubling of the radius, from the root of `size`."""
    bands = np.log2(2 * radii / size**0.5).astype(int)
    density = np.pad(counts, 1).take(bands, mode="clip") / np.log(2)
    halves = radii**2 / 2
    return np.log(density / 2) + halves - size / 2 * np.log(halves) + gammaln(size / 2)
