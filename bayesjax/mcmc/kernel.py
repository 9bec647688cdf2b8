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

from bayesjax.density import Density
from bayesjax.linalg.factors import Factor
from bayesjax.linalg.random import random_bits, uniform

Target = Callable[[Array], tuple[Array, Array]]  # position -> log density and its gradient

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


def _select(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(partial(lax.select, condition), if_true, if_false)


def _dot(left: Array, right: Array) -> Array:
    return jnp.sum(left * right)


def _row(array: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(array, index, 0, False, allow_negative_indices=False)


def _set_row(array: Array, index: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def _log_add(left: Array, right: Array) -> Array:
    return lax.max(left, right) + lax.log1p(lax.exp(-lax.abs(left - right)))


def leapfrog(target: Target, metric: Factor, step_size: Array, edge: Edge) -> tuple[Edge, Point]:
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
    whole, through_left, through_right = (
        left_sum + right_sum,
        left_sum + inner_right,
        right_sum + inner_left,
    )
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


def transition(
    seed: Array, momentum: Array, point: Point, target: Target, metric: Factor, control: Control
) -> tuple[Point, Stats]:
    """One NUTS transition, given a standard normal `momentum` and a random 64-bit `seed`."""
    start_energy = 0.5 * _dot(momentum, momentum) - point.log_density
    zero = np.zeros((), momentum.dtype)

    def add_leaf(steps_before: Array, sub: Subtree) -> Subtree:
        tip, candidate = leapfrog(target, metric, control.step_size, sub.tip)
        energy = 0.5 * _dot(tip.momentum, tip.momentum) - candidate.log_density
        gain = jnp.where(lax.is_finite(energy), start_energy - energy, -np.inf)
        log_weight = _log_add(sub.log_weight, gain)
        chance = uniform(seed, 2 * DEPTH_LIMIT + steps_before + sub.leaves)
        proposal, energy = _select(
            chance < lax.exp(gain - log_weight), (candidate, energy), (sub.proposal, sub.energy)
        )
        checkpoints, turning = _close_spans(sub.checkpoints, sub.leaves, tip.momentum)
        return Subtree(
            tip, proposal, energy, log_weight, checkpoints, sub.leaves + 1,
            sub.acceptance_sum + lax.exp(lax.min(gain, zero)), turning, gain < -DIVERGENCE,
        )  # fmt: skip

    def double(tree: Tree) -> Tree:
        # Growing backwards in time is growing forwards from the tail, with every momentum negated.
        flip = uniform(seed, 2 * tree.depth) < 0.5
        sign = jnp.where(flip, zero - 1, zero + 1)
        head, tail = (
            edge._replace(momentum=sign * edge.momentum)
            for edge in _select(flip, (tree.tail, tree.head), (tree.head, tree.tail))
        )
        momentum_sum = sign * tree.momentum_sum
        size = lax.shift_left(np.int32(1), tree.depth)
        sub = lax.while_loop(
            lambda sub: (sub.leaves < size) & ~(sub.turning | sub.diverging),
            partial(add_leaf, tree.n_steps),
            Subtree(
                head, tree.proposal, tree.energy, zero - np.inf, tree.checkpoints,
                np.int32(0), tree.acceptance_sum, np.False_, np.False_,
            ),
        )  # fmt: skip
        valid = ~(sub.turning | sub.diverging)
        ratio = sub.log_weight - tree.log_weight
        proposal, energy = _select(
            valid & (uniform(seed, 2 * tree.depth + 1) < lax.exp(ratio)),
            (sub.proposal, sub.energy),
            (tree.proposal, tree.energy),
        )
        span = _row(sub.checkpoints, tree.depth)
        turning = turns((tail.momentum, head.momentum, momentum_sum), (span[0], span[1], span[2]))
        log_weight = _log_add(sub.log_weight, tree.log_weight)
        return Tree(
            sub.tip, tail, proposal, energy, log_weight, momentum_sum + span[2], sub.checkpoints,
            tree.depth + 1, tree.n_steps + sub.leaves, sub.acceptance_sum, turning | ~valid,
            sub.diverging,
        )  # fmt: skip

    edge = Edge(point.position, momentum, metric.apply_transposed(point.gradient))
    checkpoints = jnp.zeros((DEPTH_LIMIT + 1, 3, momentum.size), momentum.dtype)
    tree = lax.while_loop(
        lambda tree: (tree.depth < control.max_depth) & ~tree.stopped,
        double,
        Tree(
            edge, edge, point, start_energy, zero, momentum, checkpoints, np.int32(0),
            np.int32(0), zero, np.False_, np.False_,
        ),
    )  # fmt: skip
    return tree.proposal, Stats(
        tree.proposal.log_density, tree.energy, tree.acceptance_sum / tree.n_steps,
        control.step_size, tree.n_steps, tree.depth, tree.diverging,
    )  # fmt: skip


def pack(point: Point, control: Control, seed: int, first: int, momenta: np.ndarray) -> np.ndarray:
    """The changing arguments of `run_chunk` as one vector, since each array costs a transfer.

    `seed`, below 2**53, names the chain's stream of random choices, and `first` is its place in it.
    """
    numbers = [seed, first, point.log_density, *control]
    return np.concatenate([numbers, point.position, point.gradient, momenta.ravel()])


def run_chunk(packed: Array, density: Density, metric: Factor) -> Array:
    """`control.count` transitions, one for each leading row of the momenta.

    With a step size of zero the rows are positions instead, each a start of its own.
    Returns a row for each: its position, its gradient, its `Stats` and the next step size.
    """
    size, header = density.size, 3 + len(Control._fields)
    seed, first, log_density, *settings = packed[:header]
    vectors = packed[header:].reshape(-1, size)
    control = Control(*settings)
    control = control._replace(max_depth=control.max_depth.astype(np.int32))

    def advance(index: Array, state: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, rows, step_size = state
        stream = random_bits(seed.astype(np.uint64), first + index)
        vector = _row(vectors, index + 2)
        point = _select(step_size == 0, Point(vector, log_density, point.gradient), point)
        point, stats = transition(
            stream, vector, point, density.value_and_gradient, metric,
            control._replace(step_size=step_size),
        )  # fmt: skip
        step_size *= lax.exp(control.gain * (stats.acceptance_rate - control.target_accept))
        numbers = jnp.stack([*(stat.astype(rows.dtype) for stat in stats), step_size])
        row = jnp.concatenate([point.position, point.gradient, numbers])
        return point, _set_row(rows, index, row), step_size

    rows = jnp.zeros((len(vectors) - 2, 2 * size + len(Stats._fields) + 1), packed.dtype)
    start = (Point(vectors[0], log_density, vectors[1]), rows, control.step_size)
    return lax.fori_loop(np.int32(0), control.count.astype(np.int32), advance, start)[1]
