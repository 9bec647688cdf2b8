"""Metropolis-Hastings from a Laplace approximation: independent proposals, or a random walk."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import Density
from bayesjax.runtime.execution import Compiled, in_parallel


class Walk(NamedTuple):
    """Arrays start with (chain, draw)."""

    positions: np.ndarray
    acceptance: np.ndarray  # the mean chance of the moves that led to each draw
    warmup: int
    thinning: int
    scale: float = math.nan


def independent_choices(
    rng: np.random.Generator, ratios: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which proposal a chain holds after each, starting from the first, and the chance of each
    move. Proposals do not depend on the chain, so all their log ratios are known beforehand."""
    held, values = [0], ratios.tolist()
    for index, slack in enumerate(rng.standard_exponential(len(values) - 1).tolist(), 1):
        held.append(index if values[index] + slack > values[held[-1]] else held[-1])
    with np.errstate(invalid="ignore"):
        chances = np.exp(np.fmin(ratios[1:] - ratios[held[:-1]], 0))
    return np.array(held[1:]), chances


def random_walk(start: Array, noise: Array, scale: Array, factor: Array, density: Density) -> Any:
    """A step for each row of standard normal noise, whose last two numbers decide on it."""

    def step(state: tuple[Array, Array], row: tuple[Array, Array]) -> Any:
        position = state[0] + row[0]
        gain = (value := density(position)) - state[1]
        accepted = gain > -row[1]  # A NaN gain compares false.
        state = jnp.where(accepted, position, state[0]), jnp.where(accepted, value, state[1])
        return state, (state[0], jnp.where(gain == gain, jnp.exp(jnp.minimum(gain, 0)), 0))

    rows = scale * noise[:, :-2] @ factor.T, 0.5 * jnp.sum(noise[:, -2:] ** 2, axis=1)
    return lax.scan(step, (start, density(start)), rows)[1]


class Kernel(NamedTuple):
    """A compiled transition like `random_walk`, and how to tune and run it."""

    function: Callable[..., Any]
    scale: float
    target: float  # the acceptance rate
    thinning: int
    chunk: int  # transitions in one call, and in one window of warm-up
    windows: int
    largest: float = math.inf  # of the scale


def walking(size: int) -> Kernel:
    """The optimal scale and acceptance of Gelman, Roberts and Gilks (1996), under which a draw
    takes about three steps for each dimension."""
    chunk = int(np.clip(2**16 // size, 100, 100 * (size + 2)))
    return Kernel(random_walk, 2.38 / size**0.5, 0.234 + 0.2 / size, min(3 * size, 300), chunk, 6)


class Walker:
    """Compiling starts at once."""

    def __init__(self, kernel: Kernel, density: Density) -> None:
        self.kernel, self.density, size = kernel, density, density.size
        examples = np.zeros(size), np.zeros((kernel.chunk, size + 2)), np.float64(1), np.eye(size)
        self._run = Compiled(kernel.function, *examples, density)

    def sample(
        self, seed: np.random.SeedSequence, starts: np.ndarray, factor: np.ndarray, draws: int
    ) -> Walk:
        """Warm up by tuning the scale, and draw."""
        kernel, scale, run = self.kernel, self.kernel.scale, self._run.wait()
        streams = [np.random.default_rng(child) for child in seed.spawn(len(starts))]

        def advance(steps: int, every: int) -> tuple[np.ndarray, np.ndarray]:
            def chain(index: int) -> tuple[np.ndarray, np.ndarray]:
                position, kept, chances = starts[index], [], []
                for done in range(0, steps, kernel.chunk):
                    noise = streams[index].standard_normal((kernel.chunk, position.size + 2))
                    rows, own = run(position, noise, np.float64(scale), factor, self.density)
                    kept.append(rows[(every - 1 - done) % every :: every].copy())
                    position = rows[-1]
                    chances.append(own)
                means = np.concatenate(chances)[:steps].reshape(-1, every).mean(axis=1)
                return np.concatenate(kept)[: steps // every], means

            return tuple(map(np.array, zip(*in_parallel(chain, range(len(starts))))))  # type: ignore

        for window in range(kernel.windows):
            positions, chances = advance(kernel.chunk, 1)
            scale *= math.exp(3 * (chances.mean() - kernel.target) / (1 + window / 3))
            scale, starts = min(scale, kernel.largest), positions[:, -1]
        drawn = advance(draws * kernel.thinning, kernel.thinning)
        return Walk(*drawn, kernel.windows * kernel.chunk, kernel.thinning, scale)
