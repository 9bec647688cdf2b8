"""The step that every solver takes: propose a direction, search along it, decide whether to stop.

A solver is this step with a strategy for the curvature, which makes the `Proposal`. The step is
written once for two drivers: `climb` compiles it into a loop, and `optimize.host` runs it in NumPy
on many starts at once. So its functions take the array module, and allow a leading axis.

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

from bayesjax.core.density import Density

TOLERANCE = 1e-12  # a millionth of a standard deviation, before the last step is taken
NEAR = 1e-6  # below this, a decrement that has stopped falling is rounding error
STEADY = 0.1  # the relative change in curvature over a step that still counts as none
HISTORY = 1024  # iterations that are recorded; later ones overwrite the last row
_PATIENCE = 5  # iterations without gain before giving up
_IDLE = 1e6  # a spread over the reach, and a decrement over what one coordinate could gain in it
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
    """A strategy's view of the density at one point."""

    log_density: Any
    gradient: Any
    step: Any
    decrement: Any
    escaping: Any  # whether the step includes one unit along negative curvature
    steady: Any  # whether the curvature is that of a maximum, and as it was a step ago
    singular: Any  # whether it is certainly singular
    spread: Any  # a standard deviation for each coordinate
    memory: Any


class Search(NamedTuple):
    """The state of a search, and its result. `growth` is the factor by which the spread of each
    coordinate has grown since the search came near its end, and `first_spread` what it was at the
    start. The columns of `history` are the log density, the decrement and the step length."""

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


class LineSearch(NamedTuple):
    """It looks for a length with a sufficient gain (Armijo). It backtracks ever faster, and
    doubles a step that gained more than a quadratic would."""

    open: Any
    trials: Any
    trial: Any  # the next length to try
    longest: Any
    length: Any  # the best so far, or zero
    log_density: Any  # there


def unstarted(position: Any, memory: Any) -> Search:
    zero, ones = np.zeros(position.shape[:-1]), np.ones(position.shape)
    count = zero.astype(np.int32)
    return Search(
        position, zero, ones, count, count, zero + np.inf, zero, count, ones, ones, ones, memory,
        None,
    )  # fmt: skip


def newton_step(value: Any, gradient: Any, factor: Any, escape: Any, xp: Any) -> Proposal:
    """From a `factor` of the inverse Hessian, and a unit step down any negative curvature. The
    strategy fills in the rest."""
    whitened = (gradient[..., None, :] @ factor)[..., 0, :]
    decrement = xp.sum(whitened**2, axis=-1)
    # Far from a stationary point the gradient leads away by itself.
    side = xp.where(xp.sum(gradient * escape, axis=-1) < 0, -1.0, 1.0)
    escape = xp.where((decrement < 1)[..., None], side[..., None] * escape, 0.0)
    step = (factor @ whitened[..., None])[..., 0] + escape
    spread, no = xp.sqrt(xp.sum(factor**2, axis=-1)), xp.zeros(decrement.shape, bool)
    escaping = xp.any(escape != 0, axis=-1)
    return Proposal(value, gradient, step, decrement, escaping, no, no, spread, None)


def without_idlers(proposal: Proposal, limits: Limits, xp: Any) -> Proposal:
    """With no move in the bounded coordinates that have ceased to matter, as the later ones of a
    simplex do once an element has taken all that is left. Their steps are ratios of rounding
    errors, and to keep those within reach would halt the others."""
    idle = proposal.spread > _IDLE * limits.reach
    idle &= _IDLE * limits.reach * xp.abs(proposal.gradient) < proposal.decrement[..., None]
    escaping = proposal.escaping & ~idle.any(axis=-1)
    return proposal._replace(step=xp.where(idle, 0.0, proposal.step), escaping=escaping)


def _noise(log_density: Any) -> Any:
    return 16 * np.finfo(float).eps * abs(log_density)


def _is_sound(proposal: Proposal, xp: Any) -> Any:
    return xp.isfinite(proposal.decrement) & xp.all(xp.isfinite(proposal.step), axis=-1)


def opened(search: Search, proposal: Proposal, limits: Limits, sure: Any, xp: Any) -> LineSearch:
    """The line search before its first trial. A full step that is `sure` to gain needs none."""
    value = proposal.log_density
    may_move = xp.isfinite(value) & _is_sound(proposal, xp) & ~proposal.singular
    may_move &= search.steps < limits.max_steps
    longest = xp.where(may_move, xp.min(limits.reach / xp.abs(proposal.step), axis=-1), 0.0)
    sure &= longest >= 1
    return LineSearch(
        (longest > 0) & ~sure, xp.zeros_like(value), xp.minimum(longest, 1.0), longest,
        xp.where(sure, 1.0, 0.0), xp.where(sure, value + proposal.decrement / 2, value),
    )  # fmt: skip


def tried(line: LineSearch, proposal: Proposal, value: Any, xp: Any) -> LineSearch:
    """The line search, given the log density at its trial."""
    gain, slope = value - proposal.log_density, proposal.decrement + proposal.escaping
    # Near a mode the gain is below the rounding error of a long sum, but the step is sound.
    slack = _noise(proposal.log_density) + xp.where(proposal.steady & (slope < 1e-3), 1e-4, 0.0)
    trial, first = line.trial, line.length == 0
    good = xp.isfinite(value) & (gain >= 1e-4 * slope * xp.minimum(trial, trial**2) - slack)
    good &= line.open & (first | (value > line.log_density))
    steep = (line.trials == 0) & (gain > 0.6 * trial * slope) & (slope > NEAR)
    extend = good & (steep | ~first) & (trial < line.longest)
    longer, shorter = xp.minimum(2 * trial, line.longest), trial * xp.exp2(-1 - line.trials / 2)
    return LineSearch(
        line.open & (extend | (~good & first)) & (line.trials < _TRIALS), line.trials + 1,
        xp.where(extend, longer, shorter), line.longest,
        xp.where(good, trial, line.length), xp.where(good, value, line.log_density),
    )  # fmt: skip


def has_converged(search: Search, proposal: Proposal, limits: Limits) -> Any:
    """The stopping rule."""
    decrement = proposal.decrement
    rounding = (decrement < NEAR) & (4 * decrement > search.decrement)
    return ((decrement < limits.tolerance) | rounding) & proposal.steady & (search.length >= 1)


def advanced(
    search: Search, proposal: Proposal, line: LineSearch, limits: Limits, xp: Any
) -> Search:
    """The search after the step, with its status."""
    value, decrement, length = proposal.log_density, proposal.decrement, line.length[..., None]
    gained = line.log_density - value > xp.maximum(_noise(value), TOLERANCE)
    idle = xp.where(gained & (proposal.escaping | (decrement > TOLERANCE)), 0, search.idle + 1)
    status = xp.zeros_like(search.status)
    for condition, outcome in [  # Later lines overrule earlier ones.
        (search.steps >= limits.max_steps, Status.OUT_OF_STEPS),
        (idle >= _PATIENCE, Status.STALLED),
        ((idle >= _PATIENCE) & (decrement < NEAR), Status.FLAT),
        (has_converged(search, proposal, limits), Status.CONVERGED),
        (~_is_sound(proposal, xp), Status.BAD_DERIVATIVE),
        (proposal.singular, Status.FLAT),
        (~xp.isfinite(value), Status.BAD_VALUE),
    ]:
        status = xp.where(condition, np.int32(outcome), status)
    # A hundredth: from there to the tolerance, a fading curvature grows the spread 1e5-fold.
    near, first = (search.decrement < 0.01)[..., None], (search.steps == 0)[..., None]
    return Search(
        xp.where(length > 0, search.position + length * proposal.step, search.position),
        line.log_density, proposal.gradient, status, search.steps + 1, decrement, line.length, idle,
        proposal.spread, xp.where(near, search.growth * proposal.spread / search.spread, 1.0),
        xp.where(first, proposal.spread, search.first_spread), proposal.memory, search.history,
    )  # fmt: skip


def climb(
    log_density: Callable[[Array], Array],
    start: Search,
    propose: Callable[[Search], Proposal],
    limits: Limits,
    spares_trials: bool,
) -> Search:
    """Step until the search converges or fails, in one compiled loop. If it `spares_trials`, a
    step that is sure to gain is taken without a look at the density."""

    def iterate(search: Search) -> Search:
        proposal, sure = without_idlers(propose(search), limits, jnp), np.False_
        if spares_trials:
            slope = proposal.decrement + proposal.escaping
            sure = (proposal.steady & (slope < 1)) | ((search.steps == 0) & (slope < 1e-4))

        def attempt(line: LineSearch) -> LineSearch:
            value = log_density(search.position + line.trial * proposal.step)
            return tried(line, proposal, value, jnp)

        line = opened(search, proposal, limits, sure, jnp)
        line = lax.while_loop(lambda line: line.open, attempt, line)
        if (history := search.history) is not None:
            row = jnp.stack([proposal.log_density, proposal.decrement, line.length])
            history = lax.dynamic_update_index_in_dim(history, row, search.steps, 0)
        return advanced(search, proposal, line, limits, jnp)._replace(history=history)

    return lax.while_loop(lambda search: search.status == np.int32(Status.RUNNING), iterate, start)


def ascend(
    density: Density,
    position: Array,
    memory: Any,
    propose: Callable[[Density, Search], Proposal],
    limits: Limits,
    recorded: int = HISTORY,
) -> Search:
    """`climb` a density, keeping a history. Pure, so it can be jitted and vmapped."""
    # Rounding to float32 leaves about a thousandth of a standard deviation in each coordinate.
    rounding = 1e-5 * position.size * density.traits.single
    limits = limits._replace(tolerance=jnp.maximum(limits.tolerance, rounding))
    start = unstarted(position, memory)._replace(history=jnp.zeros((recorded, 3)))
    # Each trial would be a pass over many rows, or be blurred by rounding.
    spares = density.traits.thins or density.traits.single
    return climb(density, start, lambda search: propose(density, search), limits, spares)
