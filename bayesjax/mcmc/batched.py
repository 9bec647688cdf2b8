"""NUTS on many data sets at once, from their Laplace approximations.

Every data set has its own chains, dense metric and step size, and all follow one short warm-up.
Its last window tries quarter turns, which each keeps if they pay. Whatever that warm-up is too
short for will fail its checks, and can then be fitted alone.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import Density, log_window, nearest_turn
from bayesjax.core.factors import Dense
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Window
from bayesjax.mcmc.integrator import Geometry, Point
from bayesjax.mcmc.kernel import Control, Stats, pack, run_chunk, unpack
from bayesjax.mcmc.lockstep import run_chains
from bayesjax.mcmc.tails import Tails
from bayesjax.mcmc.tuning import Rotation, Tuning
from bayesjax.mcmc.warmup import FUNNEL, Settings, Stage, Warmup
from bayesjax.runtime.compat import as_one

CAPACITY = 50  # transitions in one call
_TARGET = 0.85  # a little cautious, since a divergence means fitting again
_WINDOWS = 2  # at most, since the slowest data set holds up the others


class Gaussians(NamedTuple):
    """By data set: a factor of the covariance, its dual, and the centre of a quarter turn."""

    metric: Any
    dual: Any
    centre: Any

    @classmethod
    def of(cls, metric: Dense, centre: np.ndarray) -> Gaussians:
        identity = np.broadcast_to(np.eye(centre.shape[1]), metric.matrix.shape)
        return cls(metric.matrix, metric.solve(identity), centre)


class Run(NamedTuple):
    """Draws by (data set, chain, draw), and what their chains would need to go on."""

    positions: np.ndarray
    stats: Stats
    last: Point
    tuning: Tuning
    warmup: int
    gradient_evaluations: np.ndarray
    centres: np.ndarray | None = None  # that confine the angles


@dataclass(frozen=True)
class Advance:
    """`run_chunk` for (data set, chain). `template.member(own)` gives a data set's density.

    If the density has angles, `own` is a pair of those leaves and the centres that confine them.
    """

    lockstep: bool
    has_angles: bool = False
    __name__ = "advance"

    def __call__(self, rows: tuple[Array, Any, Gaussians], template: Any) -> Array:
        packed, own, (matrices, *_) = rows

        def density_of(own: Any) -> Density:
            leaves, centres = own if self.has_angles else (own, None)
            return replace(template.member(leaves).density, centres=centres)

        if self.lockstep:
            own, matrices = jax.tree.map(
                lambda a: jnp.repeat(a, packed.shape[1], 0), (own, matrices)
            )
            flat = packed.reshape(-1, packed.shape[2])
            found = run_chains(flat, own, Geometry.plain(Dense(matrices)), density_of)
            return found.reshape(*packed.shape[:2], *found.shape[1:])

        def one(row: tuple[Array, Any, Gaussians]) -> Array:
            density, (metric, dual, centre) = density_of(row[1]), row[2]
            geometry = Geometry(Dense(metric), Dense(dual), centre, np.float64(0))
            # The arrays of all the data sets are too large for XLA to join the loops over them.
            return lax.map(lambda chain: as_one(run_chunk)(chain, density, geometry), row[0])

        return lax.map(one, rows)


def confined(points: Point, centres: np.ndarray) -> Point:
    """Starts by (data set, chain), moved into the turn around each data set's `centres`."""
    centres = centres[:, None]
    position = nearest_turn(points.position, centres)
    return Point(position, points.log_density + log_window(position, centres), points.gradient)


class _Chains:
    """`advance(packed, gaussians)` is the compiled `Advance`, and `points` are the starts."""

    def __init__(
        self, rng: np.random.Generator, advance: Callable[..., Any], points: Point
    ) -> None:
        self._rng, self._advance, self.points = rng, advance, points
        self._seeds = rng.integers(2**53, size=points.log_density.shape)
        self.transitions, self.gradients = 0, np.zeros(len(self._seeds), int)

    def run(self, control: Control, gaussians: Gaussians) -> Window:
        """Each setting of the `control` is one number, or one for each data set."""
        length, size, parts = control.count, self.points.position.shape[-1], []
        control = Control(*(np.reshape(setting, (-1, 1)) for setting in control))
        for start in range(0, length, CAPACITY):
            control = control._replace(count=min(CAPACITY, length - start))
            momenta = self._rng.standard_normal((*self._seeds.shape, CAPACITY, size))
            packed = pack(self.points, control, self._seeds, self.transitions, momenta)
            parts.append(self._advance(packed, gaussians)[:, :, : control.count])
            self.points, _, steps = unpack(parts[-1][:, :, -1], size)
            self.transitions += control.count
            control = control._replace(step_size=steps)
        window = Window.of(np.concatenate(parts, axis=2), size)
        self.gradients += window.stats.n_steps.sum(axis=(1, 2)).astype(int)
        return window


def _turning(
    chains: _Chains, warmup: Warmup, seen: Window, log_density: Callable[[int], Any]
) -> tuple[Tuning, Gaussians]:
    """The tuning after a trial of quarter turns, which each data set judges as a single fit does,
    from the window that it has last `seen`."""
    tuning, (count, *_, size) = warmup.tuning, seen.positions.shape
    draws, gradients = (array.reshape(count, -1, size) for array in seen[:2])
    factors = [Dense(matrix) for matrix in tuning.metric[0]]
    centres = np.array([*map(metrics.centre, factors, draws, gradients)])
    gaussians, rotation = (
        Gaussians.of(Dense(*tuning.metric), centres),
        Rotation(centres, 0 * centres),
    )
    trial = replace(
        warmup, tuning=tuning._replace(rotation=rotation).with_turns(1.0), stage=Stage.TURNS
    )
    length, gain = trial.next_window()
    window = chains.run(trial.tuning.control(length, tuning.step_size, gain), gaussians)
    shares, stretches, steps = np.zeros(count), np.ones(count), seen.stats.n_steps.mean(axis=(1, 2))
    for row in np.flatnonzero(metrics.mismatch(tuning.metric, draws, gradients).max(1) <= FUNNEL):
        own = replace(trial, doubling=(tuning.step_size[row], steps[row]))
        found = own.after(jax.tree.map(lambda array, row=row: array[row], window)).tuning.rotation
        if found and found.turns:
            tails = Tails(factors[row], centres[row], None, log_density(row))
            shares[row], stretches[row] = (
                found.turns * ~tails.heavy(np.arange(size)).any(),
                found[3],
            )
    return tuning._replace(rotation=Rotation(*rotation[:2], shares, stretches)), gaussians


def sample_batch(
    rng: np.random.Generator,
    advance: Callable[[np.ndarray, Gaussians], np.ndarray],
    points: Point,
    factors: np.ndarray,
    settings: Settings,
    log_density: Callable[[int], Any] | None,
) -> Run:
    """`advance` is the compiled `Advance`, and `points` are the starts. Quarter turns are tried
    only if `log_density(row)` gives that of a data set, as a function of positions by row."""
    chains, nowhere = _Chains(rng, advance, points), np.zeros(factors.shape[:2])
    settings = replace(settings, target_accept=settings.target_accept or _TARGET)
    warmup = replace(
        Warmup.begin(settings, Dense(factors), nowhere.shape[1]), most_windows=_WINDOWS
    )
    while warmup.stage is not Stage.DONE:
        tuning, (length, gain) = warmup.tuning, warmup.next_window()
        gaussians = Gaussians(tuning.metric[0], tuning.metric[0], nowhere)
        window = chains.run(tuning.control(length, tuning.step_size, gain), gaussians)
        warmup = warmup.after(window)
    tuning = warmup.tuning
    if log_density is not None:
        tuning, gaussians = _turning(chains, warmup, window, log_density)
    turns, before = tuning.rotation[2:] if tuning.rotation else (), chains.transitions
    control = Control(settings.draws, tuning.max_depth, tuning.step_size, 0.0, 0.0, np.inf, *turns)
    positions, _, stats, _ = chains.run(control, gaussians)
    last = Point(*map(np.array, chains.points))
    return Run(positions, stats, last, tuning, before, chains.gradients)
