"""Drive the kernel: several chains on threads, a chunk of transitions at a time.

Each chain has random streams of its own and chunks carry its state exactly, so the draws depend
neither on the number of threads nor on where the chunks end.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesjax.density import Density
from bayesjax.execution import Compiled, in_parallel
from bayesjax.linalg.factors import Factor
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.kernel import Control, Point, Stats, pack, run_chunk

_WORST = -1e300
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


class Chains:
    """Chains on one density. Compiling starts at once, in the background."""

    def __init__(self, density: Density, count: int, seed: np.random.SeedSequence) -> None:
        self.density, self.count, self.size = density, count, density.size
        self.dense = metrics.is_dense(density)
        self.points: list[Point] = []
        self.report: Callable[[int, int | None], None] = lambda done, total: None
        self.transitions = self.gradient_evaluations = 0
        self._streams = [np.random.default_rng(child) for child in seed.spawn(count)]
        self._seeds = [int(stream.integers(2**53)) for stream in self._streams]
        self._capacity = int(np.clip(2**16 // self.size, 8, 500))  # a megabyte of output
        self._pace = 1e-8 * density.traits.work  # a guess at the seconds for a transition of all
        self._unit = metrics.from_scales(np.ones(self.size), self.dense)
        probe = self._probe(np.zeros((1, self.size)))
        self._kernel = Compiled(run_chunk, *probe, whole=not density.traits.large)

    @property
    def state(self) -> dict[str, Any]:
        """All that the chains' future depends on, as plain values."""
        return {
            "points": [[np.array(part) for part in point] for point in self.points],
            "streams": [stream.bit_generator.state for stream in self._streams],
            "seeds": list(self._seeds),
            "counts": [self.transitions, self.gradient_evaluations],
        }

    @state.setter
    def state(self, state: dict[str, Any]) -> None:
        self.points, self._seeds = [Point(*point) for point in state["points"]], state["seeds"]
        self.transitions, self.gradient_evaluations = state["counts"]
        for stream, own in zip(self._streams, state["streams"]):
            stream.bit_generator.state = own

    def _probe(self, positions: np.ndarray) -> tuple[object, ...]:
        """Transitions that do not move, and must accept since their starts look so bad."""
        rows, nowhere = np.zeros((self._capacity, self.size)), np.zeros(self.size)
        rows[: len(positions)] = positions
        control = Control(len(positions), 1, 0, 0, 0)
        return pack(Point(nowhere, _WORST, nowhere), control, 0, 0, rows), self.density, self._unit

    def evaluate(self, positions: np.ndarray) -> Point:
        """The states at positions with any leading axes. The log density is minus infinity wherever
        it or its gradient is not finite. This borrows the kernel, to spare compiling a gradient."""
        flat = positions.reshape(-1, self.size)
        parts = [flat[at : at + self._capacity] for at in range(0, len(flat), self._capacity)]
        results = [self._kernel.start(*self._probe(part)) for part in parts]
        rows = np.concatenate([np.asarray(rows)[: len(part)] for rows, part in zip(results, parts)])
        _, values, gradients = self._point(rows.reshape(*positions.shape[:-1], -1))
        return Point(positions, np.where(values > _WORST, values, -np.inf), gradients)

    def _point(self, row: np.ndarray) -> Point:
        return Point(
            row[..., : self.size], row[..., 2 * self.size], row[..., self.size : 2 * self.size]
        )

    def chunks(self, length: int, tuning: Tuning, gain: float = 0.0) -> Iterator[Window]:
        """Advance every chain by `length` transitions, adapting step sizes if there is a `gain`."""
        self._kernel.wait()
        step_sizes = np.full(self.count, tuning.step_size)

        def advance(chain: int) -> np.ndarray:
            momenta = np.zeros((self._capacity, self.size))
            self._streams[chain].standard_normal(out=momenta[:count])
            control = Control(
                count, tuning.max_depth, step_sizes[chain], gain, tuning.target_accept
            )
            packed = pack(
                self.points[chain], control, self._seeds[chain], self.transitions, momenta
            )
            return self._kernel(packed, self.density, tuning.metric)[:count]

        while length > 0:
            count = int(min(max(_CHUNK_SECONDS / max(self._pace, 1e-9), 1), length, self._capacity))
            began = time.perf_counter()
            rows = np.stack(in_parallel(advance, range(self.count), self._pace * count > 5e-4))
            self._pace = max((time.perf_counter() - began) / count, self._pace / 8)
            self.points, step_sizes = [*map(self._point, rows[:, -1])], rows[:, -1, -1]
            stats = Stats(*np.moveaxis(rows[..., 2 * self.size : -1], -1, 0))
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
