"""The loop that every solver shares: propose a step, search along it, and decide whether to stop.

Nothing here depends on units. Progress is measured by the Newton decrement `g' H^-1 g`, the
squared distance to the mode in posterior standard deviations. A small decrement alone proves
nothing, since it also fades where the density flattens out towards infinity. There the curvature
shrinks by a factor of about e at every step, so convergence also needs a curvature that has
stopped changing.
"""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.density import Density

TOLERANCE = 1e-12  # a millionth of a standard deviation, before the last step is taken
NEAR = 1e-6  # below this, a decrement that has stopped falling is rounding error
STEADY = 0.1  # the relative change in curvature over a step that still counts as none
HISTORY = 1024  # iterations that are recorded; later ones overwrite the last row
_PATIENCE = 5  # iterations without gain before giving up
_TRIALS = 40  # of a line search, enough to shrink a step by 1e-120


class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    FLAT = 2  # no gradient is left, but the curvature vanishes or keeps changing
    STALLED = 3  # there is a gradient, but no step along it gains
    OUT_OF_STEPS = 4
    BAD_VALUE = 5
    BAD_DERIVATIVE = 6


class Limits(NamedTuple):
    """`reach` is the most that each coordinate may move in one step. It keeps a long step from
    landing where a transform has saturated."""

    max_steps: Any
    reach: Any
    tolerance: Any = np.float64(TOLERANCE)


class Proposal(NamedTuple):
    """A solver's view of the density at one point."""

    log_density: Array
    gradient: Array
    step: Array
    decrement: Array
    escaping: Array  # whether the step includes one unit along negative curvature
    steady: Array  # whether the curvature is that of a maximum, and as it was a step ago
    singular: Array  # whether it is certainly singular
    spread: Array  # a standard deviation for each coordinate
    memory: Any


class Search(NamedTuple):
    """The state of a search, and its result. `growth` is the factor by which the spread of each
    coordinate has grown since the search came near its end, and `first_spread` what it was at the
    start. The columns of `history` are the log
    density, the decrement and the step length."""

    position: Any
    log_density: Any
    gradient: Any
    status: Any
    steps: Any
    decrement: Any
    length: Any
    idle: Any
    spread: Any
    growth: Any
    first_spread: Any
    memory: Any
    history: Any


def line_search(
    density: Density, search: Search, proposal: Proposal, longest: Array
) -> tuple[Array, Array]:
    """A step length with a sufficient gain (Armijo), or zero, and the log density there.

    It backtracks ever faster, and doubles a step that gained more than a quadratic would.
    """
    start, slope = proposal.log_density, proposal.decrement + proposal.escaping
    # Near a mode the gain is below the rounding error of a long sum, but the step is sound.
    slack = _noise(start) + jnp.where(proposal.steady & (slope < 1e-3), 1e-4, 0.0)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        _, count, length, best_length, best = state
        value = density(search.position + length * proposal.step)
        needed = 1e-4 * slope * jnp.minimum(length, length**2) - slack
        good = jnp.isfinite(value) & (value - start >= needed)
        good &= (best_length == 0) | (value > best)
        steep = (count == 0) & (value - start > 0.6 * length * slope) & (slope > NEAR)
        extend = good & (steep | (best_length > 0)) & (length < longest)
        again = (extend | (~good & (best_length == 0))) & (count < _TRIALS)
        following = jnp.where(
            extend, jnp.minimum(2 * length, longest), length * jnp.exp2(-1 - count / 2)
        )
        return again, count + 1, following, *_where(good, (length, value), (best_length, best))

    zero = jnp.zeros_like(start)
    first: Any = (longest > 0, zero, jnp.minimum(longest, 1.0), zero, start)
    # Spare the trials that are certain, if each is a pass over many rows or is blurred by rounding.
    if density.traits.thins or density.traits.single:
        begun_at_mode = (search.steps == 0) & (slope < 1e-4)
        certain = ((proposal.steady & (slope < 1)) | begun_at_mode) & (longest >= 1)
        first = _where(certain, (False, zero, zero, zero + 1, start + slope / 2), first)
    return lax.while_loop(lambda state: state[0], attempt, first)[3:]


def _noise(log_density: Array) -> Array:
    return 16 * np.finfo(float).eps * jnp.abs(log_density)


def _where(condition: Array, if_true: Any, if_false: Any) -> Any:
    return tuple(jnp.where(condition, a, b) for a, b in zip(if_true, if_false))


def ascend(
    density: Density,
    position: Array,
    memory: Any,
    propose: Callable[[Density, Search], Proposal],
    limits: Limits,
) -> Search:
    """Climb until the search converges or fails. Pure, so it can be jitted and vmapped."""

    # Rounding to float32 leaves about a thousandth of a standard deviation in each coordinate.
    rounding = 1e-5 * position.size * density.traits.single

    def iterate(search: Search) -> Search:
        proposal = propose(density, search)
        value, decrement = proposal.log_density, proposal.decrement
        sound = jnp.isfinite(decrement) & jnp.all(jnp.isfinite(proposal.step))
        may_move = jnp.isfinite(value) & sound & ~proposal.singular
        may_move &= search.steps < limits.max_steps
        longest = jnp.where(may_move, jnp.min(limits.reach / jnp.abs(proposal.step)), 0.0)
        length, reached = line_search(density, search, proposal, longest)

        settled = (decrement < jnp.maximum(limits.tolerance, rounding)) | (
            (decrement < NEAR) & (4 * decrement > search.decrement)
        )
        gained = (reached - value > jnp.maximum(_noise(value), TOLERANCE)) & (
            proposal.escaping | (decrement > TOLERANCE)
        )
        idle = jnp.where(gained, 0, search.idle + 1)
        status = jnp.asarray(Status.RUNNING, jnp.int32)
        for condition, outcome in [  # Later lines overrule earlier ones.
            (search.steps >= limits.max_steps, Status.OUT_OF_STEPS),
            (idle >= _PATIENCE, Status.STALLED),
            ((idle >= _PATIENCE) & (decrement < NEAR), Status.FLAT),
            (settled & proposal.steady & (search.length >= 1), Status.CONVERGED),
            (~sound, Status.BAD_DERIVATIVE),
            (proposal.singular, Status.FLAT),
            (~jnp.isfinite(value), Status.BAD_VALUE),
        ]:
            status = jnp.where(condition, np.int32(outcome), status)
        # A hundredth: from there to the tolerance, a fading curvature grows the spread 1e5-fold.
        near = search.decrement < 0.01
        growth = jnp.where(near, search.growth * proposal.spread / search.spread, 1.0)
        first_spread = jnp.where(search.steps == 0, proposal.spread, search.first_spread)
        row = jnp.stack([value, decrement, length])
        return Search(
            jnp.where(length > 0, search.position + length * proposal.step, search.position),
            reached, proposal.gradient, status, search.steps + 1, decrement, length, idle,
            proposal.spread, growth, first_spread, proposal.memory,
            lax.dynamic_update_index_in_dim(search.history, row, search.steps, 0),
        )  # fmt: skip

    zero, ones, count = np.float64(0), np.ones(position.shape), np.int32(0)
    start = Search(
        position, zero, ones, count, count, zero + np.inf, zero, count, ones, ones, ones, memory,
        jnp.zeros((HISTORY, 3)),
    )  # fmt: skip
    return lax.while_loop(lambda search: search.status == np.int32(Status.RUNNING), iterate, start)
