"""How far an approximation is from the posterior, in means, spreads and tail quantiles.

One set of points is weighted twice, to stand for each of the two, so most of their noise cancels.
Arrays hold a point in each row and a quantity in each column, after any axis for data sets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayesjax.approximate.importance import Estimator, Sample, evaluated
from bayesjax.core.gaussian import Gaussian

TAILS = (0.05, 0.95)
# For the mean, the log of the spread and each tail; all but the spread in standard deviations.
_PROMISE = np.array([0.3, np.log(1.25), 0.4, 0.4])[:, None]
LIMITS = 0.9 * _PROMISE  # The rest is left for the noise of the check and of the fit's draws.
_NEAR = 2 / 3  # of the promise: an error under this should not earn a warning
_SURE = 3.0  # standard errors
_TAIL_NOISE = 2.1  # the standard error of a Gaussian's 5% point over that of its mean
_EDGE, _BIN = 5.0, 0.05  # of a histogram of scores. No 5% point is 4.4 standard deviations out.
_WIDER = 2.0  # the scale of the probes that go in every direction
_BANDS = 3  # of distance along a coordinate: 2 to 4 standard deviations, 4 to 8, and 8 to 16
_MOST_ALONG = 3000  # probes along coordinates, in one round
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
            return bool(np.any(failed & (least > _NEAR * _PROMISE)))
        return bool(np.all(sizes + doubt < _PROMISE) and not self.is_open.any())

    @property
    def is_vague(self) -> np.ndarray:
        """For each quantity, whether noise could hide an error well past its limit."""
        room = np.fmax(_PROMISE - np.abs(self.errors), (1 - _NEAR) * _PROMISE)
        return self.is_open | np.any(_SURE * self.noise > room, axis=-2)


class Prober:
    """Judges a Gaussian, whose own draws cannot show mass that they never reach.

    So probes join them, and all are weighted as draws of that mixture (Hesterberg 1995). Some are
    wider in every direction. The others are stratified: each coordinate has its own on both sides,
    in each of some bands of distance that double. `quantities` reads the target's first extra.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        gaussian: Gaussian,
        target: Estimator,
        quantities: Quantities,
    ) -> None:
        self._rng, self._gaussian = rng, gaussian
        self._target, self._quantities = target, quantities
        self._spreads = np.linalg.norm(gaussian.matrix, axis=-1)[..., None, :]
        self._probes: list[Sample] = []
        self._wide = 0
        self._along = np.zeros(_BANDS)  # by band, the probes on each side of each coordinate

    def _add_probes(self, wide: int) -> None:
        """So many wide ones, and about as many along the coordinates, unless those need more."""
        rng, (*stack, size) = self._rng, self._gaussian.mean.shape
        strata = (size, 2, len(self._along))
        cells = np.tile(rng.permutation(total := np.prod(strata)), max(wide // total, 1))
        coordinate, side, band = np.unravel_index(cells[:_MOST_ALONG], strata)
        distances = (2 * side - 1) * 2 ** (1 + band + rng.random((*stack, len(band))))
        lines = (self._gaussian.matrix / self._spreads.mT)[..., coordinate, :]
        scores = rng.standard_normal((*stack, wide + len(band), size))
        scores[..., :wide, :] *= _WIDER
        along = scores[..., wide:, :]
        along += (distances - np.vecdot(along, lines))[..., None] * lines
        self._probes.append(evaluated(self._target, *self._gaussian.at(scores)))
        self._wide += wide
        self._along += len(band) / total

    def _log_mixture(self, sample: Sample, distances: np.ndarray, draws: int) -> np.ndarray:
        """The density of all the points over the Gaussian's, times their number."""
        fall, size = self._gaussian.log_peak - sample.log_proposal, distances.shape[-1]
        wide = np.log(self._wide) + fall * (1 - _WIDER**-2) - size * np.log(_WIDER)
        mixture = np.logaddexp(np.log(draws), wide)
        banded = np.nonzero(distances >= 2)
        far = distances[banded]
        counts = np.append(self._along, 0).take(np.log2(far / 2).astype(int), mode="clip")
        terms = np.log(counts * np.sqrt(2 * np.pi) / (far * np.log(2))) + far**2 / 2
        np.logaddexp.at(mixture, banded[:-1], terms)
        return mixture

    @np.errstate(all="ignore")
    def __call__(self, draws: Sample) -> Probed:
        """One round, given all the draws so far, which are more each time. The next goes further
        out if the farthest probes still find mass."""
        count = draws.log_target.shape[-1]
        self._add_probes(count // 8 - self._wide)
        sample = draws.joined(*self._probes)
        distances = np.abs(sample.points - self._gaussian.mean[..., None, :]) / self._spreads
        mixture = self._log_mixture(sample, distances, count)
        true, own = softmax(sample.log_ratios - mixture, -1), softmax(-mixture, -1)
        reference = Reference(self._quantities(sample.extras[0]), true)
        farthest = true * np.any(distances > 2 ** len(self._along), axis=-1)
        is_open = (farthest[..., None, :] @ reference.squares)[..., 0, :] > _FAR
        if is_open.any():
            self._along = np.pad(self._along, (0, _BANDS))
        return Probed(reference, reference.errors(own), reference.noise(own), is_open)
