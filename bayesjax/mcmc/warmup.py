"""Warm-up, for one data set or for many.

It is as short as what it sees allows. Windows of doubling length refine one metric and one step
size from all chains together, until the metric stops changing and the chains have mixed.
Divergences shrink the step, or let it be split. Where sampling is costly, coordinates that are far
from Gaussian are warped. Those that look Gaussian rotate, and a last window tries quarter turns,
which are kept if they mix faster for each gradient.

`Warmup` is a state that says which window to run, and gives the next state from the result. So it
can be stored at any point. With many data sets, windows and tunings have a leading axis over them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any

import numpy as np

from bayesjax.core import policy
from bayesjax.core.density import Density
from bayesjax.core.factors import Factor
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Window
from bayesjax.mcmc.kernel import Stats
from bayesjax.mcmc.tails import Tails
from bayesjax.mcmc.tuning import USUAL_ACCEPTANCE, Rotation, Tuning
from bayesjax.mcmc.warp import MOST, Warp, refined

_TARGETS = (USUAL_ACCEPTANCE, 0.9, 0.95, 0.99)  # raised in turn by divergences
_WINDOWS = (25, 50, 100, 200, 400)  # transitions for each of four chains
# Mismatches with a Gaussian: below the first the metric needs no more work; above the second, steps
# of the usual size diverge now and then; above the third, no one metric fits.
_GAUSSIAN, _SKEWED, FUNNEL = 0.05, 0.2, 0.5
_DEEP = 128  # mean steps of a transition, past which a smaller step costs more than it mends
_OVERLAP = 1.0  # Chains that differ by no more than they spread are not in different modes.
_HALVINGS = 7  # of a step, once the chains have arrived. Past that, it has diverged.
# The mismatch of Student's t with 5 degrees of freedom. A rotation would stick in heavier tails.
_ROTATED = 0.1
_PROBED = 64  # coordinates, the least Gaussian, whose tails are looked at
_ROTATING_STEP = 0.8  # a first guess, whatever the dimension
# Effective draws for each transition: about the most that doubling gives in the tails, and the
# least for which turns are kept, since the checks need them from a fixed number of draws.
_DOUBLING_YIELD, _LEAST_YIELD = 0.6, 0.3
_TURNS = 0.8  # their share. The rest double, and so leave a tail in which a turn would stick.
LEAST_SHARE = 0.01  # of effective draws among transitions, that a window can tell from none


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
    trajectory: str = "auto"


class Stage(StrEnum):
    FIRST_STEP = auto()  # a rough step size
    METRIC = auto()
    STEP = auto()  # the step size for the final metric
    SAFER_STEP = auto()  # and again, after draws have diverged
    TURNS = auto()  # the trial of quarter turns
    DONE = auto()


class Splits(StrEnum):
    """When steps may be split."""

    AT_ONCE = auto()
    AT_NEED = auto()  # once a smaller step has diverged too
    NEVER = auto()


def _pooled(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-3], -1, array.shape[-1])


def _samples(window: Window, apart: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The draws and the gradients. If chains are `apart`, the metric must suit each mode, and not
    the distance between them."""
    draws, gradients = (a - a.mean(-2, keepdims=True) if apart else a for a in window[:2])
    return _pooled(draws), _pooled(gradients)


def _first_step(size: int) -> float:
    """What suits a standard normal."""
    return size**-0.25


def _settled_step(window: Window) -> Any:
    """The typical step size, once the chains' own have had time to settle."""
    sizes = window.stats.step_size
    return np.exp(np.median(np.log(sizes[..., sizes.shape[-1] // 3 :]).mean(axis=-1), axis=-1))


def _has_mixed(window: Window, metric: Factor, ratio: float = 0.1) -> bool:
    """Whether the halves of all chains agree, in every whitened coordinate and in log density, to
    about this `ratio` of the variance between them to that within."""
    *leading, chains, length, size = window.positions.shape
    whitened = metric.solve(_pooled(window.positions - window.positions[..., :1, :1, :]))
    values = np.concatenate([whitened, _pooled(window.stats.log_density[..., None])], axis=-1)
    halves = values.reshape(*leading, chains, length, -1)[..., length % 2 :, :]
    halves = halves.reshape(*leading, 2 * chains, length // 2, -1)
    # The ratio is about 1 / ESS of a half, and its largest value grows with the dimension.
    allowed = ratio * (1 + 0.3 * np.log(size))
    between, within = halves.mean(axis=-2).var(axis=-2), halves.var(axis=-2).mean(axis=-2)
    return bool(np.all(between <= allowed * within))


@np.errstate(all="ignore")
def effective_share(positions: np.ndarray, log_densities: np.ndarray) -> float:
    """Effective draws for each transition in the worst coordinate, or in the log density, by the
    autocorrelation at lag one, less what noise adds to the largest of so many."""
    values = np.dstack([positions, log_densities])
    jumps = np.mean(np.diff(values, axis=1) ** 2, axis=(0, 1)) / values.var(axis=(0, 1))
    noise = np.sqrt(2 * np.log(values.shape[-1]) / log_densities.size)
    correlation = max(1 - (1 + noise) * np.nan_to_num(jumps).min() / 2, 0)
    return (1 - correlation) / (1 + correlation)


def gradients_per_draw(window: Window) -> float:
    """For each effective one, roughly, once the step size has settled."""
    share, steps = effective_share(window.positions, window.stats.log_density), window.stats.n_steps
    return steps[:, steps.shape[1] // 2 :].mean() / max(share, LEAST_SHARE)


def _warped(window: Window, warp: Warp | None) -> Window:
    if warp is None:
        return window
    positions, values, gradients = warp.warped(window[0], window.stats.log_density, window[1])
    return Window(positions, gradients, window.stats._replace(log_density=values), window[3])


def _vetted(metric: Factor, warp: Warp, window: Window, log_density: Any) -> tuple[Warp, Factor]:
    """What is safe of a new warp, and the metric for that. The mean of a curved ridge may lie off
    it, so the tails are seen from the highest draw."""
    draws, gradients = _samples(seen := _warped(window, warp))
    own, highest = metrics.update(metric, draws, gradients)[0], seen.stats.log_density.argmax()
    if (safe := Tails(own, draws[highest], warp, log_density).safe_warp(draws)) is warp:
        return warp, own
    return safe, metrics.update(metric, *_samples(_warped(window, safe)))[0]


def recentred(tuning: Tuning, window: Window) -> Tuning:
    """For a posterior of the same shape that lies elsewhere."""
    if tuning.rotation is None:
        return tuning
    centre = metrics.centre(tuning.metric, *_samples(_warped(window, tuning.warp)))
    return tuning._replace(rotation=tuning.rotation._replace(centre=centre))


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
    dispersed: bool = False  # whether they began where searches that found no mode had stopped
    restarted: int = 0  # chains
    rotates: bool = False  # whether it may
    heavy: bool = False  # whether a tail is too heavy to rotate
    splits: Splits = Splits.NEVER
    doubling: tuple[float, float] = (0.0, 0.0)  # its step size and mean steps, for comparison
    # Gradients for each effective draw, past which a first warp is fitted, and a later one.
    warps_past: tuple[float, float] = (np.inf, np.inf)

    @classmethod
    def begin(cls, settings: Settings, metric: Factor, size: int) -> Warmup:
        """With a metric and a step size alone to tune."""
        # Until the metric is known, long trajectories cost much and teach little.
        target, depth = settings.target_accept or USUAL_ACCEPTANCE, min(settings.max_depth, 5)
        return cls(settings, Tuning(metric, _first_step(size), target, depth))

    @classmethod
    def of(cls, settings: Settings, metric: Factor, density: Density) -> Warmup:
        """With all that suits the density. An angle may be moved by a whole turn after any window,
        away from the centre of a rotation or a warp."""
        full = policy.full_kernel(density)
        is_free = density.centres is None and settings.trajectory == "auto"
        first, later = (policy.gradients_worth_a_warp(density, done) for done in (full, True))
        return replace(
            cls.begin(settings, metric, density.size),
            rotates=is_free,
            splits=Splits.AT_ONCE if full else Splits.AT_NEED,
            warps_past=(first, later) if is_free else (np.inf, np.inf),
        )

    def around(self, centre: np.ndarray) -> Warmup:
        """For a metric that is known to fit the posterior there."""
        rotation = Rotation(centre, np.ones_like(centre))
        tuning = self.tuning._replace(rotation=rotation, step_size=_ROTATING_STEP)
        return replace(self, tuning=tuning) if self.rotates and not self.apart else self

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
        if self.stage is Stage.TURNS:
            return self._stretch * 36, 1.0
        return self._stretch * (20 if self.mismatch < _GAUSSIAN else 50), gain

    def after(self, window: Window, log_density: Any = None) -> Warmup:
        """If it `rotates`, it needs the `log_density` of positions by row."""
        tuning = self.tuning._replace(step_size=_settled_step(window))
        transitions = self.transitions + window.positions.shape[-2]
        state = replace(self, tuning=tuning, transitions=transitions)
        if self.stage is Stage.FIRST_STEP:
            return replace(state, stage=Stage.METRIC)
        if self.stage is Stage.METRIC:
            return state._learnt(window, log_density)
        if self.stage is Stage.TURNS:
            return state._tried(_warped(window, tuning.warp))
        if _diverges(window.stats):
            safer = self.stage is Stage.STEP and state._safer(window.stats)
            return safer or replace(state, stage=Stage.DONE)
        return state._turning(window)

    def _turning(self, window: Window) -> Warmup:
        """The trial of quarter turns, now that doubling is tuned. In a long tail they would be
        slower than so short a trial can see."""
        if (tuning := self.tuning).rotation is None or self.mismatch > FUNNEL or self.heavy:
            return replace(self, stage=Stage.DONE)
        doubling = float(tuning.step_size), float(window.stats.n_steps.mean())
        return replace(self, tuning=tuning.with_turns(1.0), stage=Stage.TURNS, doubling=doubling)

    def _tried(self, window: Window) -> Warmup:
        """The end of warm-up, with quarter turns if they have paid."""
        (step_size, steps), tuning = self.doubling, self.tuning
        settled = np.s_[:, window.positions.shape[1] // 4 :]
        stats = Stats(*(column[settled] for column in window.stats))
        found = effective_share(window.positions[settled], stats.log_density)
        pays = found > max(_LEAST_YIELD, _DOUBLING_YIELD * stats.n_steps.mean() / steps)
        share = _TURNS * (pays and not _diverges(stats))
        tuning = tuning.with_turns(float(share), float(tuning.step_size / step_size))
        return replace(self, tuning=tuning._replace(step_size=step_size), stage=Stage.DONE)

    def after_restart(self, window: Window, count: int, log_density: Any) -> Warmup:
        """From the `window` of the other chains. Another follows at least, so that the restarted
        ones forget where they came from."""
        state = replace(self, windows=0, restarted=self.restarted + count).after(
            window, log_density
        )
        return replace(
            state,
            stage=Stage.METRIC,
            tuning=state.tuning._replace(target_accept=self.tuning.target_accept),
        )

    def after_draws(self, stats: Stats) -> Warmup:
        """If draws have diverged, they become warm-up too, and the step is tuned again."""
        if not _diverges(stats):
            return self
        doubling = replace(self, tuning=self.tuning.with_turns(0.0), stage=Stage.SAFER_STEP)
        if safer := doubling._safer(stats):
            return safer
        return replace(doubling, mismatch=np.inf) if self.tuning.turns else self

    def _safer(self, stats: Stats) -> Warmup | None:
        """With the next target acceptance rate, if there is one and the user has left it to us; or
        with split steps, once that has been tried."""
        tuning, is_fixed = self.tuning, self.settings.target_accept is not None
        higher = [target for target in _TARGETS if target > tuning.target_accept]
        is_stuck = is_fixed or not higher or stats.n_steps.mean() > _DEEP
        may_split = self.splits is not Splits.NEVER and not tuning.halvings
        if may_split and (is_stuck or tuning.target_accept > USUAL_ACCEPTANCE):
            return replace(self, tuning=tuning._replace(halvings=_HALVINGS))
        if is_stuck:
            return None
        tuning = tuning._replace(target_accept=higher[0], step_size=0.75 * tuning.step_size)
        return replace(self, tuning=tuning)

    def _refitted(
        self, window: Window, apart: bool, log_density: Any
    ) -> tuple[Warp | None, Factor, float]:
        """The warp, the metric, and the factor by which they have changed."""
        warp, old = self.tuning.warp, self.tuning.metric
        draws, gradients = _samples(seen := _warped(window, warp), apart)
        metric, change = metrics.update(old, draws, gradients)
        past = self.warps_past[warp is not None]
        if apart or change > 10 or past == np.inf or gradients_per_draw(seen) < past:
            return warp, metric, change
        doubts = metrics.unexplained(metric, draws, gradients)
        if np.sum(doubts > _SKEWED) > MOST:  # To bend some of so many would only fit noise.
            return warp, metric, change
        start = warp or Warp.blank(doubts.size)
        better, share = refined(start, *_samples(window), doubts - _GAUSSIAN)
        if share == 1:
            return warp, metric, change
        safe, metric = _vetted(metric, better, window, log_density)
        # A warp that has lost a coordinate would be proposed and cut again in every window.
        return safe, metric, max(change, min(1 / share, 10) * (safe is better))

    def _learnt(self, window: Window, log_density: Any) -> Warmup:
        apart = self.apart and not _has_mixed(window, self.tuning.metric, _OVERLAP)
        warp, metric, change = self._refitted(window, apart, log_density)
        samples = _samples(window := _warped(window, warp), apart)
        mismatches, deepest = metrics.mismatch(metric, *samples), self.settings.max_depth
        mismatch, rotation, heavy = float(mismatches.max()), None, np.zeros(0, bool)
        if self.rotates and not apart and change <= 10:
            centre, doubtful = metrics.centre(metric, *samples), mismatches.argsort()[-_PROBED:]
            heavy = Tails(metric, centre, warp, log_density).heavy(doubtful)
            rotation = Rotation(centre, ((mismatches < _ROTATED) & ~heavy).astype(float))
        depth = min(deepest, 7 + self.windows)
        tuning = self.tuning._replace(metric=metric, max_depth=depth, rotation=rotation, warp=warp)
        if self.splits is Splits.AT_ONCE or warp:  # A tail that is drawn in is stiffer.
            tuning = tuning._replace(halvings=_HALVINGS * int(change <= 10))
        is_new = not self.tuning.rotation or (warp is not self.tuning.warp and change > 3)
        if rotation and is_new and mismatch < (_SKEWED if warp else _ROTATED):
            # A step that is too long shrinks far sooner than one that is too short grows.
            tuning = tuning._replace(step_size=max(tuning.step_size, _ROTATING_STEP))
        state = replace(
            self, tuning=tuning, mismatch=mismatch, apart=apart, heavy=bool(heavy.any())
        )
        if change > 10 and self.transitions < 300 * self._stretch:
            # Still travelling. Short windows forget the way here sooner, and a step size that
            # suited so different a metric is no guide.
            tuning = tuning._replace(step_size=_first_step(window.positions.shape[-1]))
            return replace(state, tuning=tuning, stage=Stage.FIRST_STEP)
        state = replace(state, windows=(windows := self.windows + 1))
        if apart:  # They may never meet, so wait only until their modes can be weighed.
            settled = change < 2 and windows > 3
        elif mismatch < _GAUSSIAN:
            # The estimate is then exact, and NUTS mixes at once. A new warp may only fit its draws.
            settled = change < 3 and (warp is self.tuning.warp or windows > 2)
        else:
            settled = (
                change < 2 and windows > 1 + (mismatch > FUNNEL) and _has_mixed(window, metric)
            )
        if not (settled or windows >= self.most_windows) or self.transitions < self.settings.warmup:
            return state
        state = replace(state, tuning=tuning._replace(max_depth=deepest), stage=Stage.STEP)
        is_exact = mismatch < _GAUSSIAN and change < 1.5 and not state.heavy
        if is_exact and self.tuning.rotation and not _diverges(window.stats):
            return state._turning(window)  # The step has been tuned to this geometry already.
        doubts = (mismatch > _SKEWED) + (mismatch > FUNNEL and _diverges(window.stats))
        for _ in range(0 if tuning.halvings else doubts):
            state = state._safer(window.stats) or state
        return state

    @property
    def state(self) -> dict[str, Any]:
        """As plain values, without the settings."""
        fields = {name: value for name, value in vars(self).items() if name != "settings"}
        return fields | {
            "tuning": self.tuning.state,
            "stage": self.stage.value,
            "splits": self.splits.value,
        }

    @classmethod
    def restored(cls, settings: Settings, state: dict[str, Any]) -> Warmup:
        tuning, stage = Tuning.restored(state["tuning"]), Stage(state["stage"])
        return replace(
            cls(settings, **state), tuning=tuning, stage=stage, splits=Splits(state["splits"])
        )
