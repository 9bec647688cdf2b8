"""Warm-up and sampling.

Warm-up is as short as what it sees allows. Windows of doubling length refine one metric and one
step size from all chains together, until the metric stops changing and the chains have mixed.
Divergences shrink the step, and if they appear while sampling, those draws become warm-up too.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bayesjax.linalg.factors import Factor
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Chains, Tuning, Window
from bayesjax.mcmc.kernel import Stats

_TARGETS = (0.8, 0.9, 0.95, 0.99)  # acceptance rates, raised in turn by divergences
_WINDOWS = (25, 50, 100, 200, 400)  # transitions for each of four chains
_GAUSSIAN = 0.05  # a mismatch below which the metric needs no more work
_DEEP = 128  # mean steps of a transition, past which a smaller step costs more than it mends


@dataclass(frozen=True)
class Settings:
    draws: int
    warmup: int = 0  # the least number of transitions
    target_accept: float | None = None
    max_depth: int = 10


@dataclass(frozen=True)
class Samples:
    positions: np.ndarray  # (chain, draw, coordinate)
    stats: Stats
    tuning: Tuning
    warmup: int


def _pooled(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _step_size(window: Window) -> float:
    """The geometric mean of the step sizes, once they have had time to settle."""
    sizes = window.stats.step_size
    return float(np.exp(np.median(np.log(sizes[:, sizes.shape[1] // 3 :]).mean(axis=1))))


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


def _cautious(tuning: Tuning, window: Window, settings: Settings) -> Tuning:
    """The next target acceptance rate, if there is one and the user has left it to us."""
    higher = [target for target in _TARGETS if target > tuning.target_accept]
    if settings.target_accept is not None or not higher or window.stats.n_steps.mean() > _DEEP:
        return tuning
    return tuning._replace(target_accept=higher[0], step_size=0.75 * tuning.step_size)


def _tune_step(chains: Chains, tuning: Tuning, length: int) -> tuple[Tuning, Window]:
    # Near a target of 1 the acceptance rate hardly responds, so the gain must be larger.
    window = chains.adapt(length, tuning, gain=0.06 / (1 - tuning.target_accept) ** 0.75)
    return tuning._replace(step_size=_step_size(window)), window


def warm_up(chains: Chains, metric: Factor, settings: Settings) -> Tuning:
    """Adapt the metric and the step size, leaving the chains in the typical set."""
    target = settings.target_accept or _TARGETS[0]
    # Until the metric is known, long trajectories cost much and teach little.
    tuning = Tuning(metric, chains.size**-0.25, target, min(settings.max_depth, 5))
    tuning = tuning._replace(step_size=_step_size(chains.adapt(12, tuning, gain=1.5)))
    stretch = max(1, -(-4 // chains.count))  # Fewer chains need longer to learn as much.
    index = 0
    while True:
        length = stretch * _WINDOWS[min(index, len(_WINDOWS) - 1)]
        window = chains.adapt(length, tuning, gain=0.6 if index < 2 else 0.3)
        draws, gradients = _pooled(window.positions), _pooled(window.gradients)
        metric, change = metrics.update(tuning.metric, draws, gradients)
        gaussian = metrics.mismatch(metric, draws, gradients) < _GAUSSIAN
        depth = min(settings.max_depth, 7 + index)
        tuning = tuning._replace(metric=metric, step_size=_step_size(window), max_depth=depth)
        if change > 10 and chains.transitions < 300 * stretch:
            continue  # still travelling: short windows forget the way here sooner
        index += 1
        settled = change < 1.5 if gaussian else change < 2 and index > 2
        done = index >= len(_WINDOWS) or (settled and _has_mixed(window, metric))
        if done and chains.transitions >= settings.warmup:
            break
    tuning = tuning._replace(max_depth=settings.max_depth)
    if not gaussian:
        tuning = _cautious(tuning, window, settings)
    for _ in _TARGETS:
        tuning, window = _tune_step(chains, tuning, stretch * (20 if gaussian else 50))
        if (
            not window.stats.diverging.any()
            or (safer := _cautious(tuning, window, settings)) is tuning
        ):
            break
        tuning = safer
    return tuning


def sample(chains: Chains, metric: Factor, settings: Settings) -> Samples:
    """Warm up and draw. After Ctrl-C, the result holds the draws so far, if there are any."""
    tuning = warm_up(chains, metric, settings)
    positions = np.empty((chains.count, settings.draws, chains.size))
    stats = np.empty((len(Stats._fields), chains.count, settings.draws))
    filled, warmup = 0, chains.transitions
    try:
        while filled < settings.draws:
            # Looking at fixed points, not at chunks, keeps the result independent of timing.
            goal = min(settings.draws, filled + 250)
            for window in chains.chunks(goal - filled, tuning):
                span = slice(filled, filled + window.positions.shape[1])
                positions[:, span], stats[:, :, span] = window.positions, window.stats
                filled = span.stop
                chains.report(filled, settings.draws)
            so_far = window._replace(stats=Stats(*stats[:, :, :filled]))
            if so_far.stats.diverging.any() and filled <= 1000:
                if (safer := _cautious(tuning, so_far, settings)) is not tuning:
                    tuning = _tune_step(chains, safer, 50)[0]
                    filled, warmup = 0, chains.transitions
    except KeyboardInterrupt:
        if not filled:
            raise
    return Samples(positions[:, :filled], Stats(*stats[:, :, :filled]), tuning, warmup)
