"""Warm-up, for one data set or for many.

It is as short as what it sees allows. Windows of doubling length refine one metric and one step
size from all chains together, until the metric stops changing and the chains have mixed.
Divergences shrink the step.

`Warmup` is a state that says which window to run, and gives the next state from the result. So it
can be stored at any point. With many data sets, windows and tunings have a leading axis over them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

import numpy as np

from bayesjax.core.factors import Factor
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Tuning, Window
from bayesjax.mcmc.kernel import Stats

USUAL_ACCEPTANCE = 0.8
_TARGETS = (USUAL_ACCEPTANCE, 0.9, 0.95, 0.99)  # raised in turn by divergences
_WINDOWS = (25, 50, 100, 200, 400)  # transitions for each of four chains
# Mismatches with a Gaussian: below the first the metric needs no more work; above the second, steps
# of the usual size diverge now and then; above the third, no one metric fits.
_GAUSSIAN, _SKEWED, _FUNNEL = 0.05, 0.2, 0.5
_DEEP = 128  # mean steps of a transition, past which a smaller step costs more than it mends


@dataclass(frozen=True)
class Settings:
    """The options of `bj.nuts`."""

    chains: int = 4
    draws: int = 1000
    warmup: int = 0  # the least number of transitions
    target_accept: float | None = None
    max_depth: int = 10
    max_thinning: int = 8
    target_ess: float | None = None
    max_draws: int = 100_000
    layout: str = "auto"


class Stage(StrEnum):
    FIRST_STEP = auto()  # a rough step size
    METRIC = auto()
    STEP = auto()  # the step size for the final metric
    SAFER_STEP = auto()  # and again, after draws have diverged
    DONE = auto()


def _pooled(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-3], -1, array.shape[-1])


def _first_step(size: int) -> float:
    """What suits a standard normal."""
    return size**-0.25


def _settled_step(window: Window) -> Any:
    """The typical step size, once the chains' own have had time to settle."""
    sizes = window.stats.step_size
    return np.exp(np.median(np.log(sizes[..., sizes.shape[-1] // 3 :]).mean(axis=-1), axis=-1))


def _has_mixed(window: Window, metric: Factor) -> bool:
    """Whether the halves of all chains agree, in every whitened coordinate and in log density."""
    *leading, chains, length, size = window.positions.shape
    whitened = metric.solve(_pooled(window.positions - window.positions[..., :1, :1, :]))
    values = np.concatenate([whitened, _pooled(window.stats.log_density[..., None])], axis=-1)
    halves = values.reshape(*leading, chains, length, -1)[..., length % 2 :, :]
    halves = halves.reshape(*leading, 2 * chains, length // 2, -1)
    # The ratio is about 1 / ESS of a half, and its largest value grows with the dimension.
    allowed = 0.1 * (1 + 0.3 * np.log(size))
    between, within = halves.mean(axis=-2).var(axis=-2), halves.var(axis=-2).mean(axis=-2)
    return bool(np.all(between <= allowed * within))


def _diverges(stats: Stats) -> bool:
    """Whether up to eight chains had any divergence, or more had them as often."""
    return bool(stats.diverging.sum() > (stats.diverging[..., 0].size - 1) // 8)


@dataclass(frozen=True)
class Warmup:
    settings: Settings
    tuning: Tuning
    stage: Stage = Stage.FIRST_STEP
    transitions: int = 0  # in the windows so far
    windows: int = 0  # that have refined the metric
    most_windows: int = len(_WINDOWS)
    mismatch: float = np.inf
    apart: bool = False  # whether chains began in several modes, and have not met since
    restarted: int = 0  # chains

    @classmethod
    def begin(cls, settings: Settings, metric: Factor, size: int) -> Warmup:
        # Until the metric is known, long trajectories cost much and teach little.
        target, depth = settings.target_accept or USUAL_ACCEPTANCE, min(settings.max_depth, 5)
        return cls(settings, Tuning(metric, _first_step(size), target, depth))

    @property
    def _stretch(self) -> int:
        """Fewer than four chains need longer windows to learn as much."""
        return -(-4 // self.settings.chains)

    def next_window(self) -> tuple[int, float]:
        """Its length, and the gain with which the step size adapts in it."""
        if self.stage is Stage.FIRST_STEP:
            return 12, 1.5
        if self.stage is Stage.METRIC:
            length = _WINDOWS[min(self.windows, self.most_windows - 1)]
            return self._stretch * length, 0.6 if self.windows < 2 else 0.3
        # Near a target of 1 the acceptance rate hardly responds, so the gain must be larger.
        gain = 0.06 / (1 - self.tuning.target_accept) ** 0.75
        if self.stage is Stage.SAFER_STEP:
            return 50, gain
        return self._stretch * (20 if self.mismatch < _GAUSSIAN else 50), gain

    def after(self, window: Window) -> Warmup:
        tuning = self.tuning._replace(step_size=_settled_step(window))
        transitions = self.transitions + window.positions.shape[-2]
        state = replace(self, tuning=tuning, transitions=transitions)
        if self.stage is Stage.FIRST_STEP:
            return replace(state, stage=Stage.METRIC)
        if self.stage is Stage.METRIC:
            return state._learnt(window)
        safer = self.stage is Stage.STEP and _diverges(window.stats) and state._safer(window.stats)
        return safer or replace(state, stage=Stage.DONE)

    def after_restart(self, window: Window, count: int) -> Warmup:
        """From the `window` of the other chains. Another follows at least, so that the restarted
        ones forget where they came from."""
        state = replace(self, windows=0, restarted=self.restarted + count).after(window)
        return replace(
            state,
            stage=Stage.METRIC,
            tuning=state.tuning._replace(target_accept=self.tuning.target_accept),
        )

    def after_draws(self, stats: Stats) -> Warmup:
        """If draws have diverged, they become warm-up too, and the step is tuned again."""
        safer = _diverges(stats) and self._safer(stats)
        return replace(safer, stage=Stage.SAFER_STEP) if safer else self

    def _safer(self, stats: Stats) -> Warmup | None:
        """With the next target acceptance rate, if there is one and the user has left it to us."""
        tuning = self.tuning
        higher = [target for target in _TARGETS if target > tuning.target_accept]
        if self.settings.target_accept is not None or not higher or stats.n_steps.mean() > _DEEP:
            return None
        tuning = tuning._replace(target_accept=higher[0], step_size=0.75 * tuning.step_size)
        return replace(self, tuning=tuning)

    def _learnt(self, window: Window) -> Warmup:
        apart = self.apart and not _has_mixed(window, self.tuning.metric)
        # The metric must suit each mode, and not the distance between them.
        draws, gradients = (
            _pooled(a - a.mean(-2, keepdims=True) if apart else a) for a in window[:2]
        )
        metric, change = metrics.update(self.tuning.metric, draws, gradients)
        mismatch, deepest = metrics.mismatch(metric, draws, gradients), self.settings.max_depth
        tuning = self.tuning._replace(metric=metric, max_depth=min(deepest, 7 + self.windows))
        state = replace(self, tuning=tuning, mismatch=mismatch, apart=apart)
        if change > 10 and self.transitions < 300 * self._stretch:
            # Still travelling. Short windows forget the way here sooner, and a step size that
            # suited so different a metric is no guide.
            tuning = tuning._replace(step_size=_first_step(draws.shape[-1]))
            return replace(state, tuning=tuning, stage=Stage.FIRST_STEP)
        state = replace(state, windows=(windows := self.windows + 1))
        if apart:  # They may never meet, so wait only until their modes can be weighed.
            settled = change < 2 and windows > 3
        elif mismatch < _GAUSSIAN:  # The estimate is then exact, and NUTS mixes at once.
            settled = change < 3
        else:
            settled = (
                change < 2 and windows > 1 + (mismatch > _FUNNEL) and _has_mixed(window, metric)
            )
        if not (settled or windows >= self.most_windows) or self.transitions < self.settings.warmup:
            return state
        state = replace(state, tuning=tuning._replace(max_depth=deepest), stage=Stage.STEP)
        for _ in range((mismatch > _SKEWED) + (mismatch > _FUNNEL and _diverges(window.stats))):
            state = state._safer(window.stats) or state
        return state

    @property
    def state(self) -> dict[str, Any]:
        """As plain values, without the settings."""
        fields = {name: value for name, value in vars(self).items() if name != "settings"}
        return fields | {"tuning": self.tuning.state, "stage": self.stage.value}

    @classmethod
    def restored(cls, settings: Settings, state: dict[str, Any]) -> Warmup:
        tuning, stage = Tuning.restored(state["tuning"]), Stage(state["stage"])
        return replace(cls(settings, **state), tuning=tuning, stage=stage)
