"""Drive the kernel: several chains on threads, a chunk of transitions at a time.

Each chain has random streams of its own and chunks carry its state exactly, so the draws depend
neither on the number of threads nor on where the chunks end.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bayesjax.density import Density
from bayesjax.execution import Compiled, in_parallel
from bayesjax.linalg.factors import Factor
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.kernel import Control, Point, Stats, run_chunk

_CHUNK_SECONDS = 0.4  # between updates of the progress bar, and so the delay of Ctrl-C


class Window(NamedTuple):
    """Consecutive transitions. Every array starts with (chain, transition)."""

    positions: np.ndarray
    gradients: np.ndarray
    stats: Stats


class Tuning(NamedTuple):
    metric: Factor
    step_size: float
    target_accept: float
    max_depth: int


def _control(count: int, tuning: Tuning, step_size: float, gain: float) -> Control:
    floats = map(np.float64, (step_size, gain, tuning.target_accept))
    return Control(np.int32(count), np.int32(tuning.max_depth), *floats)


class Chains:
    """Chains on one density. Compiling starts at once, in the background."""

    def __init__(self, density: Density, count: int, seed: np.random.SeedSequence) -> None:
        self.density, self.count, self.size = density, count, density.size
        self.dense = metrics.is_dense(density)
        self.points: list[Point] = []
        self.report: Callable[[int, int | None], None] = lambda done, total: None
        self.transitions = self.gradient_evaluations = 0
        self._streams = [[*map(np.random.default_rng, s.spawn(2))] for s in seed.spawn(count)]
        self._capacity = int(np.clip(2**17 // self.size, 8, 250))  # a few megabytes of output
        self._pace = 1e-7 * density.traits.work  # a guess at the seconds for a transition of all
        self._unit = metrics.from_scales(np.ones(self.size), self.dense)
        self._kernel = Compiled(
            run_chunk, *self._probe(np.zeros(self.size)), large=density.traits.large
        )

    def _buffers(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(self._capacity, np.uint64), np.zeros((self._capacity, self.size))

    def _probe(self, position: np.ndarray) -> tuple[object, ...]:
        """A transition that does not move, and must accept since its start looks so bad."""
        point = Point(position, np.float64(np.finfo(float).min), np.zeros(self.size))
        control = _control(1, Tuning(self._unit, 0.0, 0.0, 1), 0.0, 0.0)
        return *self._buffers(), point, self.density, self._unit, control

    def evaluate(self, position: np.ndarray) -> Point | None:
        """The state at a position, or None if the density or its gradient is not finite there.
        It borrows the kernel, which spares compiling a gradient."""
        point = self._last(self._kernel(*self._probe(position))[0][:1])
        return point if point.log_density > np.finfo(float).min else None

    def _last(self, rows: np.ndarray) -> Point:
        size, row = self.size, rows[-1]
        return Point(row[:size], row[2 * size], row[size : 2 * size])

    def chunks(self, length: int, tuning: Tuning, gain: float = 0.0) -> Iterator[Window]:
        """Advance every chain by `length` transitions, adapting step sizes if there is a `gain`."""
        self._kernel.wait()
        step_sizes = [tuning.step_size] * self.count

        def advance(chain: int) -> np.ndarray:
            (seeds, momenta), (choices, normals) = self._buffers(), self._streams[chain]
            seeds[:count] = choices.bit_generator.random_raw(count)
            normals.standard_normal(out=momenta[:count])
            control = _control(count, tuning, step_sizes[chain], gain)
            arguments = (self.points[chain], self.density, tuning.metric, control)
            rows, step_sizes[chain] = self._kernel(seeds, momenta, *arguments)
            return rows[:count]

        while length > 0:
            count = int(
                np.clip(_CHUNK_SECONDS / max(self._pace, 1e-9), 1, min(length, self._capacity))
            )
            began = time.perf_counter()
            rows = np.stack(in_parallel(advance, range(self.count)))
            self._pace = max((time.perf_counter() - began) / count, self._pace / 8)
            self.points = [self._last(chain) for chain in rows]
            stats = Stats(*np.moveaxis(rows[..., 2 * self.size :], -1, 0))
            length -= count
            self.transitions += count
            self.gradient_evaluations += int(stats.n_steps.sum())
            yield Window(rows[..., : self.size], rows[..., self.size : 2 * self.size], stats)

    def adapt(self, length: int, tuning: Tuning, gain: float) -> Window:
        """The chunks of `length` warm-up transitions, joined."""
        parts = []
        for part in self.chunks(length, tuning, gain):
            parts.append(part)
            self.report(self.transitions, None)
        if len(parts) == 1:
            return parts[0]
        positions, gradients, stats = zip(*parts)
        return Window(
            np.hstack(positions), np.hstack(gradients), Stats(*map(np.hstack, zip(*stats)))
        )
