"""Multinomial NUTS in whitened coordinates, as one small program.

The transition is that of Betancourt (2017), with the two further U-turn checks across the seam of
merged subtrees that Stan makes. Momentum lives in the whitened space of the metric, where the mass
is the identity. The program holds a single copy of the gradient and serves warm-up and sampling
alike: the metric, the step size and the number of transitions are all arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import Density
from bayesjax.core.factors import Factor
from bayesjax.linalg.random import random_bits, uniform

type Slope = Callable[[Array], tuple[Array, Array]]  # position -> log density and its gradient

DEPTH_LIMIT = 15  # rows of checkpoints, and so the largest `max_depth`
DIVERGENCE = 1000.0  # the energy error past which a trajectory is abandoned, as in Stan


class Point(NamedTuple):
    """The state of a chain."""

    position: Any
    log_density: Any
    gradient: Any


class Stats(NamedTuple):
    """What one transition reports."""

    log_density: Any
    energy: Any
    acceptance_rate: Any
    step_size: Any
    n_steps: Any
    tree_depth: Any
    diverging: Any


class Control(NamedTuple):
    """How to run a chunk. After each transition the log step size moves by
    `gain * (acceptance_rate - target_accept)`, so a gain of zero samples."""

    count: Any
    max_depth: Any
    step_size: Any
    gain: Any
    target_accept: Any


_HEADER = 3 + len(Control._fields)  # numbers before the vectors of a packed chunk


class Edge(NamedTuple):
    """An end of a trajectory. `force` is the gradient in whitened coordinates."""

    position: Array
    momentum: Array
    force: Array


class Subtree(NamedTuple):
    """A subtree under construction, one leaf at a time."""

    tip: Edge
    proposal: Point
    energy: Any
    log_weight: Any
    checkpoints: Any
    leaves: Any
    acceptance_sum: Any
    turning: Any
    diverging: Any


class Tree(NamedTuple):
    """A trajectory. Momenta point from `tail` to `head`, the end that grew last."""

    head: Edge
    tail: Edge
    proposal: Point
    energy: Any
    log_weight: Any
    momentum_sum: Any
    checkpoints: Any
    depth: Any
    n_steps: Any
    acceptance_sum: Any
    stopped: Any
    diverging: Any


def select(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(lax.select, condition), if_true, if_false)


def _dot(left: Array, right: Array) -> Array:
    return jnp.sum(left * right)


def _row(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def _set_row(array: Array, index: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def _log_add(left: Array, right: Array) -> Array:
    return lax.max(left, right) + lax.log1p(lax.exp(-lax.abs(left - right)))


def leapfrog(target: Slope, metric: Factor, step_size: Array, edge: Edge) -> tuple[Edge, Point]:
    """One step of the integrator."""
    momentum = edge.momentum + 0.5 * step_size * edge.force
    position = edge.position + step_size * metric.apply(momentum)
    log_density, gradient = target(position)
    force = metric.apply_transposed(gradient)
    edge = Edge(position, momentum + 0.5 * step_size * force, force)
    return edge, Point(position, log_density, gradient)


def turns(left: tuple[Array, Array, Array], right: tuple[Array, Array, Array]) -> Array:
    """Whether two adjoining spans make a U-turn. Each is (first, last, sum) of its momenta."""
    (first, inner_left, left_sum), (inner_right, last, right_sum) = left, right
    whole = left_sum + right_sum
    through_left = left_sum + inner_right
    through_right = right_sum + inner_left
    products = (
        *(whole * first, whole * last),
        *(through_left * first, through_left * inner_right),
        *(through_right * inner_left, through_right * last),
    )
    return jnp.any(jnp.sum(jnp.stack(products), axis=1) <= 0)


def _close_spans(checkpoints: Array, leaf: Array, momentum: Array) -> tuple[Array, Array]:
    """Merge leaf number `leaf` with every span that it completes, and store the result.

    Spans of 2**level leaves wait in `checkpoints[level]` for their right-hand neighbours, as the
    digits of a binary counter wait for a carry.
    """

    def carries(state: tuple[Array, Array, Array, Array]) -> Array:
        return lax.shift_right_logical(leaf, state[0]) & 1 == 1

    def merge(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        level, first, total, turning = state
        left = _row(checkpoints, level)
        turning |= turns((left[0], left[1], left[2]), (first, momentum, total))
        return level + 1, left[0], left[2] + total, turning

    start: Any = (np.int32(0), momentum, momentum, np.False_)
    level, first, total, turning = lax.while_loop(carries, merge, start)
    return _set_row(checkpoints, level, jnp.stack([first, momentum, total])), turning


def empty_checkpoints(vector: Array) -> Array:
    return jnp.zeros((DEPTH_LIMIT + 1, 3, vector.size), vector.dtype)


class Builder(NamedTuple):
    """The steps of one transition, which has a random 64-bit `seed` of its own."""

    seed: Any
    start_energy: Any
    target: Slope
    metric: Factor
    control: Control

    def sapling(self, point: Point, momentum: Array) -> Tree:
        """The tree of one point. Its `energy` is the `start_energy`."""
        edge = Edge(point.position, momentum, self.metric.apply_transposed(point.gradient))
        energy, zero = 0.5 * _dot(momentum, momentum) - point.log_density, np.float64(0)
        return Tree(
            edge, edge, point, energy, zero, momentum, empty_checkpoints(momentum), np.int32(0),
            np.int32(0), zero, np.False_, np.False_,
        )  # fmt: skip

    def may_grow(self, tree: Tree) -> Array:
        return (tree.depth < self.control.max_depth) & ~tree.stopped

    def opened(self, tree: Tree) -> tuple[Tree, Subtree]:
        """The tree facing the way that it will grow, and an empty subtree there."""
        # Growing backwards in time is growing forwards from the tail, with every momentum negated.
        flip = uniform(self.seed, 2 * tree.depth) < 0.5
        sign = jnp.where(flip, np.float64(-1), np.float64(1))
        head, tail = (
            edge._replace(momentum=sign * edge.momentum)
            for edge in select(flip, (tree.tail, tree.head), (tree.head, tree.tail))
        )
        return tree._replace(head=head, tail=tail, momentum_sum=sign * tree.momentum_sum), Subtree(
            head, tree.proposal, tree.energy, np.float64(-np.inf), tree.checkpoints, np.int32(0),
            tree.acceptance_sum, np.False_, np.False_,
        )  # fmt: skip

    def is_open(self, tree: Tree, sub: Subtree) -> Array:
        return (sub.leaves < lax.shift_left(np.int32(1), tree.depth)) & ~(
            sub.turning | sub.diverging
        )

    def add_leaf(self, tree: Tree, sub: Subtree) -> Subtree:
        tip, candidate = leapfrog(self.target, self.metric, self.control.step_size, sub.tip)
        energy = 0.5 * _dot(tip.momentum, tip.momentum) - candidate.log_density
        gain = jnp.where(lax.is_finite(energy), self.start_energy - energy, -np.inf)
        log_weight = _log_add(sub.log_weight, gain)
        chance = uniform(self.seed, 2 * DEPTH_LIMIT + tree.n_steps + sub.leaves)
        proposal, energy = select(
            chance < lax.exp(gain - log_weight), (candidate, energy), (sub.proposal, sub.energy)
        )
        checkpoints, turning = _close_spans(sub.checkpoints, sub.leaves, tip.momentum)
        return Subtree(
            tip, proposal, energy, log_weight, checkpoints, sub.leaves + 1,
            sub.acceptance_sum + lax.exp(lax.min(gain, np.float64(0))), turning, gain < -DIVERGENCE,
        )  # fmt: skip

    def merged(self, tree: Tree, sub: Subtree) -> Tree:
        valid = ~(sub.turning | sub.diverging)
        ratio = sub.log_weight - tree.log_weight
        proposal, energy = select(
            valid & (uniform(self.seed, 2 * tree.depth + 1) < lax.exp(ratio)),
            (sub.proposal, sub.energy),
            (tree.proposal, tree.energy),
        )
        span, own = _row(sub.checkpoints, tree.depth), (tree.tail.momentum, tree.head.momentum)
        turning = turns((*own, tree.momentum_sum), (span[0], span[1], span[2]))
        return Tree(
            sub.tip, tree.tail, proposal, energy, _log_add(sub.log_weight, tree.log_weight),
            tree.momentum_sum + span[2], sub.checkpoints, tree.depth + 1, tree.n_steps + sub.leaves,
            sub.acceptance_sum, turning | ~valid, sub.diverging,
        )  # fmt: skip

    def stats(self, tree: Tree) -> Stats:
        return Stats(
            tree.proposal.log_density, tree.energy, tree.acceptance_sum / tree.n_steps,
            self.control.step_size, tree.n_steps, tree.depth, tree.diverging,
        )  # fmt: skip


def transition(
    seed: Array, momentum: Array, point: Point, target: Slope, metric: Factor, control: Control
) -> tuple[Point, Stats]:
    """One NUTS transition, given a standard normal `momentum` and a random 64-bit `seed`."""
    sapling = Builder(seed, None, target, metric, control).sapling(point, momentum)
    builder = Builder(seed, sapling.energy, target, metric, control)

    def double(tree: Tree) -> Tree:
        tree, sub = builder.opened(tree)
        sub = lax.while_loop(partial(builder.is_open, tree), partial(builder.add_leaf, tree), sub)
        return builder.merged(tree, sub)

    tree = lax.while_loop(builder.may_grow, double, sapling)
    return tree.proposal, builder.stats(tree)


def pack(point: Point, control: Control, seed: Any, first: int, momenta: np.ndarray) -> np.ndarray:
    """The changing arguments of `run_chunk` as one vector, since each array costs a transfer. With
    leading axes, a vector for each chain.

    `seed`, below 2**53, names the chain's stream of random choices, and `first` is its place in it.
    """
    chains = momenta.shape[:-2]
    numbers = np.empty((*chains, _HEADER))
    for index, number in enumerate([seed, first, point.log_density, *control]):
        numbers[..., index] = number
    return np.concatenate(
        [numbers, point.position, point.gradient, momenta.reshape(*chains, -1)], -1
    )


def unpack(rows: np.ndarray, size: int) -> tuple[Point, Stats, np.ndarray]:
    """The points, statistics and next step sizes in the rows that `run_chunk` returns."""
    stats = Stats(*(rows[..., column] for column in range(2 * size, rows.shape[-1] - 1)))
    points = Point(rows[..., :size], stats.log_density, rows[..., size : 2 * size])
    return points, stats, rows[..., -1]


class Packed(NamedTuple):
    """What `pack` packed."""

    seed: Any
    first: Any
    point: Point
    control: Control
    vectors: Any

    @classmethod
    def unpack(cls, packed: Array, size: int) -> Packed:
        seed, first, log_density, *settings = packed[:_HEADER]
        vectors, control = packed[_HEADER:].reshape(-1, size), Control(*settings)
        control = control._replace(max_depth=control.max_depth.astype(np.int32))
        return cls(seed, first, Point(vectors[0], log_density, vectors[1]), control, vectors)

    def seed_of(self, index: Array) -> Array:
        return random_bits(self.seed.astype(np.uint64), self.first + index)

    def vector(self, index: Array) -> Array:
        return _row(self.vectors, index + 2)

    def empty_rows(self) -> Array:
        count, size = self.vectors.shape
        return jnp.zeros((count - 2, 2 * size + len(Stats._fields) + 1))

    def row(self, point: Point, stats: Stats) -> tuple[Array, Array]:
        """The record of a transition, and the step size for the next."""
        miss = stats.acceptance_rate - self.control.target_accept
        step_size = stats.step_size * lax.exp(self.control.gain * miss)
        numbers = jnp.stack([*(stat.astype(float) for stat in stats), step_size])
        return jnp.concatenate([point.position, point.gradient, numbers]), step_size


def run_chunk(packed: Array, density: Density, metric: Factor) -> Array:
    """`control.count` transitions, one for each leading row of the momenta.

    With a step size of zero the rows are positions instead, each a start of its own.
    Returns a row for each: its position, its gradient, its `Stats` and the next step size.
    """
    chunk = Packed.unpack(packed, density.size)

    def advance(index: Array, state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        (point, rows, step_size), vector = state, chunk.vector(index)
        point = select(
            step_size == 0, Point(vector, chunk.point.log_density, point.gradient), point
        )
        point, stats = transition(
            chunk.seed_of(index), vector, point, density.value_and_gradient, metric,
            chunk.control._replace(step_size=step_size),
        )  # fmt: skip
        row, step_size = chunk.row(point, stats)
        return point, _set_row(rows, index, row), step_size

    start = (chunk.point, chunk.empty_rows(), chunk.control.step_size)
    return lax.fori_loop(np.int32(0), chunk.control.count.astype(np.int32), advance, start)[1]
