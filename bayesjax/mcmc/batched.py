"""NUTS on many data sets at once, from their Laplace approximations.

Every data set has its own chains, dense metric and step size, and all follow one short warm-up.
Whatever that is too short for will fail its checks, and can then be fitted alone.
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
from bayesjax.mcmc.chains import Window
from bayesjax.mcmc.integrator import Geometry, Point
from bayesjax.mcmc.kernel import Control, Stats, pack, run_chunk, unpack
from bayesjax.mcmc.lockstep import run_chains
from bayesjax.mcmc.tuning import Tuning
from bayesjax.mcmc.warmup import Settings, Stage, Warmup

CAPACITY = 50  # transitions in one call
_TARGET = 0.85  # a little cautious, since a divergence means fitting again
_WINDOWS = 2  # at most, since the slowest data set holds up the others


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

    def __call__(self, rows: tuple[Array, Any, Array], template: Any) -> Array:
        packed, own, matrices = rows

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

        def one(row: tuple[Array, Any, Array]) -> Array:
            density, geometry = density_of(row[1]), Geometry.plain(Dense(row[2]))
            return lax.map(lambda chain: run_chunk(chain, density, geometry), row[0])

        return lax.map(one, rows)


def confined(points: Point, centres: np.ndarray) -> Point:
    """Starts by (data set, chain), moved into the turn around each data set's `centres`."""
    centres = centres[:, None]
    position = nearest_turn(points.position, centres)
    return Point(position, points.log_density + log_window(position, centres), points.gradient)


def sample_batch(
    rng: np.random.Generator,
    advance: Callable[[np.ndarray, np.ndarray], np.ndarray],
    points: Point,
    factors: np.ndarray,
    settings: Settings,
) -> Run:
    """`advance(packed, factors)` is the compiled `Advance`, and `points` are the starts."""
    count, chains, size = points.position.shape
    seeds, done = rng.integers(2**53, size=(count, chains)), 0
    gradients = np.zeros(count, int)
    settings = replace(settings, target_accept=settings.target_accept or _TARGET)
    warmup = Warmup.begin(settings, Dense(factors), size)
    warmup = replace(warmup, most_windows=_WINDOWS)

    def run(length: int, gain: float) -> Window:
        nonlocal points, done
        metric, step_size, target, depth, *_ = warmup.tuning
        parts, steps = [], np.reshape(step_size, (-1, 1))
        for start in range(0, length, CAPACITY):
            control = Control(min(CAPACITY, length - start), depth, steps, gain, target)
            momenta = rng.standard_normal((count, chains, CAPACITY, size))
            rows = advance(pack(points, control, seeds, done, momenta), *metric)
            parts.append(rows[:, :, : control.count])
            (points, _, steps), done = unpack(parts[-1][:, :, -1], size), done + control.count
        window = Window.of(np.concatenate(parts, axis=2), size)
        gradients[:] += window.stats.n_steps.sum(axis=(1, 2)).astype(int)
        return window

    while warmup.stage is not Stage.DONE:
        warmup = warmup.after(run(*warmup.next_window()))
    positions, _, stats, _ = run(settings.draws, 0.0)
    last = Point(*map(np.array, points))
    return Run(positions, stats, last, warmup.tuning, warmup.transitions, gradients)
