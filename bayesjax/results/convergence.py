"""Convergence diagnostics for Markov chains.

R-hat and the effective sample sizes (ESS) follow Vehtari, Gelman, Simpson, Carpenter and Bürkner
(2021), "Rank-normalization, folding, and localization: an improved R-hat".

They run inside every fit, so the work is arranged for speed: columns become contiguous rows, a
block at a time, and autocovariances are computed only as far as they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri

from bayesjax.core.density import within_half_turn
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import cores, in_parallel

# With half chains under 5 draws Geyer's sum has no terms, and ESS would ignore the draws.
MIN_DRAWS = 10
# Values in a block: enough to hide NumPy's call overhead, few enough to stay in cache.
_BLOCK_VALUES = 2**17
# Waking threads costs a fraction of a block, and beyond 4 they mostly wait for the GIL.
_BLOCKS_PER_THREAD, _MAX_THREADS = 2, 4
# Lags tried by dot products, in pairs. Most well-mixed series end within the first number; an FFT
# costs about as much as the second.
_DIRECT_LAGS = (10, 40)


class Convergence(NamedTuple):
    """Diagnostics with one entry for each column of the draws."""

    rhat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray


def unwrapped(
    draws: Mapping[str, np.ndarray], periods: Mapping[str, tuple[np.ndarray, np.ndarray]]
) -> dict[str, np.ndarray]:
    """The draws, with each angle moved into the turn around its circular mean, where ordinary
    statistics describe it. `periods` gives the middle and the length of each circle."""
    moved = dict(draws)
    for name in periods.keys() & draws.keys():
        middle, turn = periods[name]
        directions = np.exp(2j * np.pi * (draws[name] - middle) / turn)
        mean = middle + np.angle(directions.mean(axis=(0, 1))) * turn / (2 * np.pi)
        moved[name] = mean + within_half_turn(draws[name] - mean, turn)
    return moved


def convergence(draws: ArrayLike, superchains: int = 0) -> Convergence:
    """Rank-normalised split R-hat, bulk ESS and tail ESS of draws shaped `(chain, draw, k)`.

    A column that is constant or not finite gets NaN, as do all when the chains are shorter than
    `MIN_DRAWS`. The R-hat of a single chain compares its two halves. It is nested R-hat if
    there are `superchains`: distinct starts, which the chains took in turn.
    """
    return Convergence(*by_blocks(partial(_diagnose, superchains), draws, outputs=3))


def ess_mean(draws: ArrayLike) -> np.ndarray:
    """Split-chain ESS for the mean of draws shaped `(chain, draw, k)`; NaN as in `convergence`."""
    return by_blocks(_ess_of_values, draws, outputs=1)[0]


def series_ess(series: np.ndarray) -> float:
    """The same of one `(chain, draw)` series. If that is undefined, its draws count in full."""
    return float(np.nan_to_num(ess_mean(series[..., None])[0], nan=series.size))


def ebfmi(energy: ArrayLike) -> np.ndarray:
    """Each chain's energy Bayesian fraction of missing information, from `(chain, draw)` values.

    A chain whose energy is constant or not finite gets NaN.
    """
    energy = np.asarray(energy, dtype=float)
    if energy.ndim != 2:
        raise Error(f"energy must have shape (chain, draw), not {energy.shape}.")
    if energy.shape[1] < 2:
        return np.full(len(energy), np.nan)
    with np.errstate(all="ignore"):
        energy = energy - energy[:, :1]  # Makes the variance of a constant exactly zero.
        return np.mean(np.diff(energy) ** 2, axis=1) / energy.var(axis=1, ddof=1)


def by_blocks(
    statistic: Callable[[np.ndarray], np.ndarray], draws: ArrayLike, outputs: int
) -> np.ndarray:
    """Apply `statistic` to `(column, chain, draw)` blocks of the finite, varying columns."""
    values = np.asarray(draws)
    if values.ndim != 3 or values.dtype.kind not in "biuf":
        raise Error(
            f"draws must be real and shaped (chain, draw, k), not {values.dtype} {values.shape}."
        )
    chains, length, columns = values.shape
    result = np.full((outputs, columns), np.nan)
    if chains == 0 or length < MIN_DRAWS:
        return result
    width = max(1, _BLOCK_VALUES // (chains * length))

    def fill(start: int) -> None:
        # Gathering the columns first lets the transpose run in cache.
        block = np.ascontiguousarray(values[:, :, start : start + width])
        block = block.transpose(2, 0, 1).astype(float, order="C")
        with np.errstate(all="ignore"):
            spread = np.ptp(block, axis=(1, 2))
            usable = np.flatnonzero(np.isfinite(spread) & (spread > 0))
            if usable.size:
                whole = usable.size == len(block)
                result[:, start + usable] = statistic(block if whole else block[usable])

    starts = range(0, columns, width)
    threads = max(1, min(len(starts) // _BLOCKS_PER_THREAD, _MAX_THREADS, cores()))
    in_parallel(lambda first: [*map(fill, starts[first::threads])], range(threads))
    return result


def _split(block: np.ndarray) -> np.ndarray:
    """Halve every chain, dropping the middle draw of an odd length."""
    rows, chains, length = block.shape
    if length % 2:
        block = np.delete(block, length // 2, axis=2)
    return block.reshape(rows, 2 * chains, length // 2)


def _diagnose(superchains: int, block: np.ndarray) -> np.ndarray:
    halves = _split(block)
    rows, size = len(halves), halves[0].size
    # Normal scores, two tail indicators, folded scores, and two scratch arrays. One allocation
    # that outweighs all the others stops glibc from returning the memory after every block:
    # faulting it back in would add 70% to the time.
    work = np.empty((6, rows, size))
    flat, ordered, distance = halves.reshape(rows, size), work[4], work[5]
    ordered[:] = _write_normal_scores(flat, work[0])
    median = (ordered[:, size // 2 - 1] + ordered[:, size // 2]) / 2
    np.subtract(flat, median[:, None], out=distance)
    _write_normal_scores(np.abs(distance, out=distance), work[3])
    if block.size != halves.size:  # The tail quantiles count the dropped draws too.
        ordered = np.sort(block.reshape(rows, -1))
    for indicator, prob in zip(work[1:3], (0.05, 0.95), strict=True):
        # No draw lies between an interpolated quantile and the order statistic below it.
        indicator[:] = flat <= ordered[:, int(prob * (ordered.shape[1] - 1)), None]
    series = work[:4].reshape(-1, *halves.shape[1:])
    means = series.mean(axis=2) if superchains else None
    within, pooled = _centre(series)
    rhat = np.sqrt(pooled / within).reshape(4, rows)
    if means is not None:
        rhat = _nested_rhat(means.reshape(4 * rows, -1, 2), within, superchains).reshape(4, rows)
    bulk, low, high = _ess(series[:-rows], within[:-rows], pooled[:-rows]).reshape(3, rows)
    # Folding two equally common values leaves a constant, whose NaN fmax ignores.
    return np.stack([np.fmax(rhat[0], rhat[3]), bulk, np.minimum(low, high)])


def _nested_rhat(means: np.ndarray, within: np.ndarray, count: int) -> np.ndarray:
    """From the means of (row, chain, half). It compares superchains, whose members share a start,
    so the chains may be short (Margossian et al. 2024)."""
    groups = [means[:, first::count].reshape(len(means), -1) for first in range(count)]
    between = np.var([group.mean(axis=1) for group in groups], axis=0, ddof=1)
    inside = np.mean([group.var(axis=1, ddof=1) for group in groups], axis=0)
    return np.sqrt(1 + between / (within + inside))


def _ess_of_values(block: np.ndarray) -> np.ndarray:
    block -= block[:, :1, :1].copy()
    block /= np.ptp(block, axis=(1, 2), keepdims=True)  # Squares must not underflow or overflow.
    halves = _split(block)
    return _ess(halves, *_centre(halves))


@lru_cache(maxsize=4)
def _score_table(size: int) -> np.ndarray:
    """Normal scores of the ranks 1, 1.5, 2, ..., `size`, with Blom's offset of 3/8."""
    return ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4))


def _write_normal_scores(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write the normal scores of each row's average ranks to `out`; return the sorted rows."""
    rows, size = values.shape
    order, ordered = _sort(values)
    table = _score_table(size)
    scores = np.tile(table[::2], rows)
    equal = np.zeros((rows, size), dtype=bool)
    np.equal(ordered[:, 1:], ordered[:, :-1], out=equal[:, :-1])
    ties = np.flatnonzero(equal)
    if ties.size:
        edges = np.flatnonzero(np.concatenate([[True], ties[1:] - ties[:-1] > 1, [True]]))
        counts = edges[1:] - edges[:-1]
        # A run of equal values from position a to b has the score table[a + b].
        shared = table[2 * (ties[edges[:-1]] % size) + counts]
        scores[ties] = scores[ties + 1] = shared.repeat(counts)
    out.reshape(-1)[order.reshape(-1)] = scores
    return ordered


def _sort(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices that sort each row, and the sorted rows, at half the cost of `argsort`.

    Non-negative floats order as their bits do, so a plain integer sort carries along an index
    written over the lowest bits. Values that differ only there are put right afterwards.
    """
    mask = (1 << values.size.bit_length()) - 1
    order = (values - values.min(axis=1, keepdims=True)).view(np.int64)
    order &= ~mask & np.iinfo(np.int64).max  # Clears the sign too, for the sake of -0.0.
    order |= np.arange(values.size).reshape(values.shape)
    order.sort()
    order &= mask
    ordered = values.take(order)
    for row in np.flatnonzero((ordered[:, 1:] < ordered[:, :-1]).any(axis=1)):
        repair = ordered[row].argsort(kind="stable")  # Linear time when almost sorted.
        order[row], ordered[row] = order[row][repair], ordered[row][repair]
    return order, ordered


def _centre(series: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Centre each chain in place; return the within-chain and pooled variances, W and var+."""
    length = series.shape[2]
    means = np.vecdot(series, np.ones(length)) / length
    series -= means[:, :, None]
    variance = np.vecdot(series, series).mean(axis=1) / length
    return variance * length / (length - 1), variance + means.var(axis=1, ddof=1)


def _ess(centred: np.ndarray, within: np.ndarray, pooled: np.ndarray) -> np.ndarray:
    """ESS of `(row, chain, draw)` series by Geyer's initial monotone sequence, as in Stan."""
    rows, chains, length = centred.shape
    size = chains * length
    usable_lags = (length - 1) // 2 * 2
    # A constant series (the indicator of a discrete maximum) counts as independent draws.
    times = np.ones(rows)
    active = np.flatnonzero(pooled > 0)
    for lags in (*(n for n in _DIRECT_LAGS if n < usable_lags), usable_lags):
        if active.size == 0:
            break
        covariance = _lagged_products(centred if active.size == rows else centred[active], lags)
        rho = 1 - (within[active, None] - covariance / size) / pooled[active, None]
        rho[:, 0] = 1
        pairs = rho[:, ::2] + rho[:, 1::2]
        stops = pairs <= 0
        stops[:, -1] |= lags == usable_lags
        row, end = np.arange(active.size), stops.argmax(axis=1)
        kept = np.minimum.accumulate(pairs, axis=1) * (np.arange(lags // 2) < end[:, None])
        # Half of the next pair lowers the variance of the estimate for antithetic chains.
        last = rho[row, 2 * end]
        last = np.where(pairs[row, end] < 0, np.maximum(last, 0), last)
        # The floor caps ESS at size * log10(size), beyond which the estimate is unstable.
        times[active] = np.maximum(2 * kept.sum(axis=1) - 1 + last, 1 / np.log10(size))
        active = active[~stops[row, end]]
    return size / times


def _lagged_products(centred: np.ndarray, lags: int) -> np.ndarray:
    """The sum of `x[t] * x[t + lag]` over draws and chains, shaped `(row, lag)`."""
    length = centred.shape[2]
    if lags <= _DIRECT_LAGS[-1]:
        sums = [np.vecdot(centred[..., : length - lag], centred[..., lag:]) for lag in range(lags)]
        return np.stack(sums, axis=1).sum(axis=2)
    padded = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(centred, padded).view(float)
    power = np.einsum("rcf,rcf->rf", spectrum, spectrum)
    return np.fft.irfft(power[:, ::2] + power[:, 1::2], padded)[:, :lags]
