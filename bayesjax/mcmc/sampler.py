"""Warm-up and sampling.

Warm-up is as short as what it sees allows. Windows of doubling length refine one metric and one
step size from all chains together, until the metric stops changing and the chains have mixed.
Divergences shrink the step, and if they appear while sampling, those draws become warm-up too.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesjax.linalg.factors import Dense, Factor, LowRank
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Chains, Tuning, Window
from bayesjax.mcmc.kernel import Stats

_TARGETS = (0.8, 0.9, 0.95, 0.99)  # acceptance rates, raised in turn by divergences
_WINDOWS = (25, 50, 100, 200, 400)  # transitions for each of four chains
# Mismatches with a Gaussian: below the first the metric needs no more work; above the second, steps
# of the usual size diverge now and then; above the third, no one metric fits.
_GAUSSIAN, _SKEWED, _FUNNEL = 0.05, 0.2, 0.5
_DEEP = 128  # mean steps of a transition, past which a smaller step costs more than it mends


@dataclass(frozen=True)
class Settings:
    chains: int = 4
    draws: int = 1000
    warmup: int = 0  # the least number of transitions
    target_accept: float | None = None
    max_depth: int = 10
    max_thinning: int = 8
    target_ess: float | None = None
    max_draws: int = 100_000
    layout: str = "auto"


@dataclass(frozen=True)
class Samples:
    positions: np.ndarray  # (chain, draw, coordinate)
    stats: Stats
    tuning: Tuning
    warmup: int
    thinning: int  # transitions for each draw
    interrupted: bool = False

    @property
    def state(self) -> dict[str, Any]:
        """As plain values."""
        metric, *tuning = self.tuning
        return {**vars(self), "stats": list(self.stats), "tuning": [list(metric), *tuning]}

    @classmethod
    def restored(cls, state: dict[str, Any]) -> Samples:
        metric, *rest = state["tuning"]
        tuning = Tuning((Dense if len(metric) == 1 else LowRank)(*metric), *rest)
        return cls(**{**state, "stats": Stats(*state["stats"]), "tuning": tuning})


def _pooled(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def settled_step(sizes: np.ndarray) -> np.ndarray:
    """From (..., chain, transition): the typical step size, once they have had time to settle."""
    return np.exp(np.median(np.log(sizes[..., sizes.shape[-1] // 3 :]).mean(axis=-1), axis=-1))


def _step_size(window: Window) -> float:
    return float(settled_step(window.stats.step_size))


def _has_mixed(window: Window, metric: Factor) -> bool:
    """Whether the halves of all chains agree, in every whitened coordinate and in log density."""
    chains, length, size = window.positions.shape
    whitened = metric.solve(_pooled(window.positions - window.positions[0, 0]))
    values = np.column_stack([whitened, window.stats.log_density.ravel()])
    halves = values.reshape(chains, length, -1)[:, length % 2 :].reshape(
        2 * chains, length // 2, -1
    )
    # The ratio is about 1 / ESS of a half, and its largest value grows with the dimension.
    allowed = 0.1 * (1 + 0.3 * np.log(size))
    return bool(
        np.all(halves.mean(axis=1).var(axis=0) <= allowed * halves.var(axis=1).mean(axis=0))
    )


def _diverges(stats: Stats) -> bool:
    """Whether up to eight chains had any divergence, or more had them as often."""
    return bool(stats.diverging.sum() > (len(stats.diverging) - 1) // 8)


def _cautious(tuning: Tuning, stats: Stats, settings: Settings) -> Tuning:
    """The next target acceptance rate, if there is one and the user has left it to us."""
    higher = [target for target in _TARGETS if target > tuning.target_accept]
    if settings.target_accept is not None or not higher or stats.n_steps.mean() > _DEEP:
        return tuning
    return tuning._replace(target_accept=higher[0], step_size=0.75 * tuning.step_size)


def _tune_step(chains: Chains, tuning: Tuning, length: int) -> tuple[Tuning, Window]:
    # Near a target of 1 the acceptance rate hardly responds, so the gain must be larger.
    window = chains.adapt(length, tuning, gain=0.06 / (1 - tuning.target_accept) ** 0.75)
    return tuning._replace(step_size=_step_size(window)), window


def _learn_metric(
    chains: Chains, tuning: Tuning, settings: Settings
) -> tuple[Tuning, Window, float]:
    """Run windows until the metric has settled. Returns the last, and its mismatch."""
    stretch, index = _stretch(chains), 0
    while True:
        length = stretch * _WINDOWS[min(index, len(_WINDOWS) - 1)]
        window = chains.adapt(length, tuning, gain=0.6 if index < 2 else 0.3)
        draws, gradients = _pooled(window.positions), _pooled(window.gradients)
        metric, change = metrics.update(tuning.metric, draws, gradients)
        mismatch = metrics.mismatch(metric, draws, gradients)
        depth = min(settings.max_depth, 7 + index)
        tuning = tuning._replace(metric=metric, step_size=_step_size(window), max_depth=depth)
        if change > 10 and chains.transitions < 300 * stretch:
            continue  # still travelling: short windows forget the way here sooner
        index += 1
        if mismatch < _GAUSSIAN:  # The estimate is then exact, and NUTS mixes in a few transitions.
            settled = change < 3
        else:
            settled = change < 2 and index > 1 + (mismatch > _FUNNEL) and _has_mixed(window, metric)
        if (settled or index >= len(_WINDOWS)) and chains.transitions >= settings.warmup:
            return tuning._replace(max_depth=settings.max_depth), window, mismatch


def _stretch(chains: Chains) -> int:
    """Fewer than four chains need longer windows to learn as much."""
    return -(-4 // chains.count)


def warm_up(chains: Chains, metric: Factor, settings: Settings) -> Tuning:
    """Adapt the metric and the step size, leaving the chains in the typical set."""
    target = settings.target_accept or _TARGETS[0]
    # Until the metric is known, long trajectories cost much and teach little.
    tuning = Tuning(metric, chains.size**-0.25, target, min(settings.max_depth, 5))
    tuning = tuning._replace(step_size=_step_size(chains.adapt(12, tuning, gain=1.5)))
    tuning, window, mismatch = _learn_metric(chains, tuning, settings)
    if mismatch > _SKEWED:
        tuning = _cautious(tuning, window.stats, settings)
    if mismatch > _FUNNEL and _diverges(window.stats):
        tuning = _cautious(tuning, window.stats, settings)
    length = _stretch(chains) * (20 if mismatch < _GAUSSIAN else 50)
    while True:
        tuning, window = _tune_step(chains, tuning, length)
        safer = _cautious(tuning, window.stats, settings)
        if safer is tuning or not _diverges(window.stats):
            return tuning
        tuning = safer


def _collect(chains: Chains, tuning: Tuning, store: Samples, span: range) -> int:
    """Fill these draws of `store`, keeping one transition in `store.thinning`. Returns where it
    stopped, which is early after Ctrl-C. A draw's `diverging` counts all those on the way to it."""
    filled, every, pending = span.start, store.thinning, np.zeros((chains.count, 0))
    with contextlib.suppress(KeyboardInterrupt):
        for window in chains.chunks(every * len(span), tuning):
            kept = slice(every - 1 - pending.shape[1], None, every)
            pending = np.hstack([pending, window.stats.diverging])
            count = pending.shape[1] // every
            target = slice(filled, filled + count)
            store.positions[:, target] = window.positions[:, kept]
            for column, values in zip(store.stats, window.stats):
                column[:, target] = values[:, kept]
            whole, pending = np.hsplit(pending, [count * every])
            store.stats.diverging[:, target] = whole.reshape(chains.count, count, every).sum(axis=2)
            filled += count
            chains.report(filled, store.positions.shape[1])
    return filled


def _empty(chains: Chains, draws: int, tuning: Tuning, warmup: int, thinning: int) -> Samples:
    stats = Stats(*np.empty((len(Stats._fields), chains.count, draws)))
    return Samples(np.empty((chains.count, draws, chains.size)), stats, tuning, warmup, thinning)


def _first(samples: Samples, count: int) -> Samples:
    stats = Stats(*(column[:, :count] for column in samples.stats))
    return replace(samples, positions=samples.positions[:, :count], stats=stats)


def sample(chains: Chains, metric: Factor, settings: Settings) -> Samples:
    """Warm up and draw. After Ctrl-C, the result holds the draws so far, if there are any."""
    tuning = warm_up(chains, metric, settings)
    while True:
        samples = _empty(chains, settings.draws, tuning, chains.transitions, 1)
        # Looking at fixed points, not after every chunk, keeps the result independent of timing.
        for start, stop in [(0, 500), (500, 1000), (1000, settings.draws)]:
            span = range(min(start, settings.draws), min(stop, settings.draws))
            so_far = _first(samples, filled := _collect(chains, tuning, samples, span))
            if not filled:
                raise KeyboardInterrupt
            if filled < span.stop or start == 1000:
                return replace(so_far, interrupted=filled < span.stop)
            if _diverges(so_far.stats):
                tuning = _cautious(tuning, so_far.stats, settings)
                if tuning is not samples.tuning:
                    break
        try:
            tuning = _tune_step(chains, tuning, 50)[0]
        except KeyboardInterrupt:
            return replace(so_far, interrupted=True)


def doubled(chains: Chains, samples: Samples) -> Samples:
    """As many draws from a run of twice the length: every other one so far, and then new ones."""
    draws = samples.positions.shape[1]
    longer = _empty(chains, draws, samples.tuning, samples.warmup, 2 * samples.thinning)
    half = draws // 2
    for old, new in zip([samples.positions, *samples.stats], [longer.positions, *longer.stats]):
        new[:, :half] = old[:, 1::2]
    longer.stats.diverging[:, :half] += samples.stats.diverging[:, : 2 * half : 2]
    if _collect(chains, samples.tuning, longer, range(half, draws)) < draws:
        return replace(samples, interrupted=True)
    return longer


def extended(chains: Chains, samples: Samples, draws: int) -> Samples:
    """The same draws, and then more, up to `draws` in each chain."""
    had = samples.positions.shape[1]
    longer = _empty(chains, draws, samples.tuning, samples.warmup, samples.thinning)
    for old, new in zip([samples.positions, *samples.stats], [longer.positions, *longer.stats]):
        new[:, :had] = old
    filled = _collect(chains, samples.tuning, longer, range(had, draws))
    return replace(_first(longer, filled), interrupted=filled < draws)
