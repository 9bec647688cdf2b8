"""Stochastic gradient ascent over minibatches of rows, which stay where they are until needed.

It runs in rounds. Each begins with one pass over all the rows, whose gradient takes the noise out
of the minibatches' (Johnson and Zhang 2013) and tells how far the mode still is. The optimiser
works in coordinates where the Hessian of a sample of rows is the identity and the mode is about one
unit away along each axis, so one learning rate suits every model, in any units.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import Density, Kind
from bayesjax.optimize.differences import measured, unmeasured
from bayesjax.optimize.newton import hessian_products
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.runtime.execution import Compiled, call, in_parallel

STEPS = 300  # in a round
LARGEST = 1000  # coordinates
_TOLERANCE = 1e-4  # of the decrement: a hundredth of a standard deviation
_CHUNK = 2**20  # numbers that one call reads, at most
_SAMPLE = 50_000  # rows for the Hessian, or 200 for each coordinate if that is more


class Minibatches(NamedTuple):
    """`density.supplied(share, weights, *batch)` is the weighted sum of a batch of the `columns`'
    rows, plus a share of all the other terms."""

    density: Density
    columns: Sequence[np.ndarray]
    batch: int


def _summed(batches: Any, position: Array, basis: Array, density: Density) -> Any:
    """The value, the gradient and the Hessian times each row of `basis`, over some batches."""

    def one(batch: Any) -> Any:
        own = density.supplied(*batch)
        if basis.size:
            return hessian_products(own, position, basis)
        return *own.value_and_gradient(position), basis

    zeros = np.float64(0), jnp.zeros_like(position), jnp.zeros_like(basis)
    return lax.scan(lambda sums, b: (jax.tree.map(jnp.add, sums, one(b)), None), zeros, batches)[0]


@functools.cache
def default_optimizer() -> Any:
    import optax

    return optax.adam(optax.cosine_decay_schedule(0.1, STEPS))


@dataclass(frozen=True)
class _Round:
    optimizer: Any
    __name__ = "round"

    def __call__(
        self, batches: Any, anchor: Any, basis: Array, height: Array, density: Density
    ) -> Array:
        """The mean of the later half of the optimiser's steps, in the columns of `basis`. Its loss
        is in units of `height`."""
        import optax

        (position, gradient), optimizer = anchor, optax.with_extra_args_support(self.optimizer)

        def step(state: Any, batch: Any) -> tuple[Any, Array]:
            (moved, memory), own = state, density.supplied(*batch)
            ends = jnp.stack([position + basis @ moved, position])
            (value, base), (here, there) = lax.map(own.value_and_gradient, ends)
            tilt = (gradient - there) @ basis

            def loss(value: Array, moved: Array) -> Array:
                return (base - value - tilt @ moved) / height

            slope = -(here @ basis + tilt) / height
            update, memory = optimizer.update(
                slope, memory, moved, value=loss(value, moved), grad=slope,
                value_fn=lambda at: loss(own(position + basis @ at), at),
            )  # fmt: skip
            return (moved + update, memory), moved + update

        zeros = jnp.zeros_like(position)
        return lax.scan(step, (zeros, self.optimizer.init(zeros)), batches)[1][STEPS // 2 :].mean(0)


class _Reader:
    def __init__(self, rows: Minibatches) -> None:
        self.rows, self.count = rows, len(rows.columns[0])
        width = sum(column[0].size for column in rows.columns)
        self.blocks = int(np.clip(_CHUNK // (rows.batch * width), 1, -(-self.count // rows.batch)))

    def batches(self, chosen: Any, blocks: int, share: float, weight: float) -> list[np.ndarray]:
        """These rows, padded with weightless copies to fill the blocks."""
        size, parts = blocks * self.rows.batch, [column[chosen] for column in self.rows.columns]
        weights = np.where(np.arange(size) < len(parts[0]), weight, 0.0)
        parts = [p if len(p) == size else np.resize(p, (size, *p.shape[1:])) for p in parts]
        blocked = [part.reshape(blocks, -1, *part.shape[1:]) for part in [weights, *parts]]
        return [np.full(blocks, share), *blocked]

    def total(
        self, position: np.ndarray, basis: np.ndarray, sample: np.ndarray | None = None
    ) -> Any:
        """As `_summed`, over all rows, or estimated from a sample of them."""
        size, count = self.blocks * self.rows.batch, self.count if sample is None else len(sample)
        starts, rest = range(0, count, size), (position, basis, self.rows.density)
        share, weight = 1 / (len(starts) * self.blocks), self.count / count

        def chunk(start: int) -> list[np.ndarray]:
            chosen = slice(start, start + size) if sample is None else sample[start : start + size]
            return self.batches(chosen, self.blocks, share, weight)

        program = Compiled(_summed, chunk(0), *rest).wait()
        sums = in_parallel(lambda start: program(chunk(start), *rest), starts)
        return [sum(parts) for parts in zip(*sums)]


@np.errstate(all="ignore")
def stochastic_ascent(
    rng: np.random.Generator,
    rows: Minibatches,
    kinds: np.ndarray,
    starts: Iterable[np.ndarray],
    optimizer: Any,
    rounds: int,
) -> Outcome:
    """From the first of the `starts` that has a gradient. The verdict is `SINGULAR` wherever the
    gradient has gone but no clean mode is seen."""
    reader, size, nothing = _Reader(rows), kinds.size, np.zeros((0, kinds.size))
    sample = np.sort(rng.choice(reader.count, min(reader.count, max(_SAMPLE, 200 * size)), False))
    for start in starts:
        value, gradient, _ = reader.total(start, nothing)
        verdict = Verdict.UNFINISHED if np.isfinite(value + gradient.sum()) else Verdict.BAD_VALUE
        if verdict is Verdict.UNFINISHED:
            break
    position, hessian = start, unmeasured(np.eye(size))
    history, trust, idle = list[Any](), 1.0, 0
    while verdict is Verdict.UNFINISHED and len(history) < rounds and trust > 1e-8:
        hessian = measured(reader.total(position, hessian.factor.T, sample)[2], hessian.factor)
        decrement = np.sum((gradient @ hessian.factor) ** 2)
        history.append((value, decrement, trust))
        idle += decrement < _TOLERANCE
        if decrement < _TOLERANCE and hessian.definite and hessian.steady:
            verdict = Verdict.MODE
            break
        verdict = Verdict.SINGULAR if idle > 3 else verdict
        spread = np.linalg.norm(hessian.factor, axis=1)
        distance = np.sqrt(decrement / size)
        unit = trust * min(distance, *(1 / spread[kinds != Kind.REAL]), np.inf)
        chosen = rng.integers(reader.count, size=STEPS * rows.batch)
        batches = reader.batches(chosen, STEPS, 1.0, reader.count / rows.batch)
        basis, height = unit * hessian.factor, np.float64(unit * distance)
        moved = call(_Round(optimizer), batches, (position, gradient), basis, height, rows.density)
        trial = position + basis @ moved
        reached, slope, _ = reader.total(trial, nothing)
        if np.isfinite(slope.sum()) and reached > value - 1e-13 * abs(value):
            position, value, gradient, trust = trial, reached, slope, min(3 * trust, 1.0)
        else:  # Minibatches that the sample missed may be what bends the density here.
            trust /= 4
            if len(sample) < reader.count and trust < 0.1:
                sample, trust = np.arange(reader.count), 1.0
    spread = np.linalg.norm(hessian.factor, axis=1)
    pull = np.abs(np.nan_to_num(gradient * spread))
    direction = 1.0 * (pull == pull.max()) * (verdict is not Verdict.MODE)
    return Outcome(
        verdict, position, float(value), spread, direction, gradient, None,
        [("sgd", np.array(history).reshape(-1, 3))], start, out_of_steps=True,
    )  # fmt: skip
