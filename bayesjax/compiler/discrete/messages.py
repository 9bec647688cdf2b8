"""The arithmetic of variable elimination: summing states out of tables, and choosing them again."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax, random


class Layout(NamedTuple):
    """The shape of one step of elimination. It removes blocks of unknowns with `own` states each,
    from tables that also have axes of the sizes `others`.

    If `length` is not 0, the blocks form chains of that length, and the others are the next block.
    """

    own: tuple[int, ...]
    others: tuple[int, ...]
    length: int = 0


def _reduced(table: Any, maximise: bool) -> Any:
    """The log of the sum over the first axis, with a zero slope if every state is impossible."""
    if maximise:
        return table.max(axis=0)
    peak = lax.stop_gradient(table).max(axis=0)
    impossible = peak == -jnp.inf
    weights = jnp.exp(table - jnp.where(impossible, 0.0, peak)).sum(axis=0)
    return peak + jnp.log(jnp.where(impossible, 1.0, weights))


def send(table: Any, layout: Layout, maximise: bool) -> tuple[Any, Any]:
    """Sum or maximise the blocks out. Returns what is left, and the log weights of each block's
    states given the others'. A chain leaves one number."""
    states = math.prod(layout.own)
    if not layout.length:
        table = table.reshape(states, *layout.others, -1)
        return _reduced(table, maximise), table

    def forward(before: Any, weights: Any) -> tuple[Any, Any]:
        return _reduced(before[:, None] + weights, maximise), before

    table = jnp.moveaxis(table.reshape(states, states, layout.length, -1), 2, 0)
    last, befores = lax.scan(forward, jnp.zeros((states, table.shape[-1])), table)
    return last[0], befores[:, :, None] + table


def _choose(weights: Any, uniform: Any) -> Any:
    """A state for each column of log weights: the best, or a draw by inverting its distribution."""
    if uniform is None:
        return weights.argmax(axis=0)
    cumulative = jnp.exp(weights - weights.max(axis=0)).cumsum(axis=0)
    # The sum is not taken in order, so rounding may leave a step at an impossible state.
    passed = (cumulative > uniform * cumulative[-1]) & (weights > -jnp.inf)
    return jnp.where(passed.any(axis=0), passed.argmax(axis=0), weights.argmax(axis=0))


def _given(weights: Any, others: Any) -> Any:
    return weights[:, others, jnp.arange(weights.shape[-1])]


def _choose_chain(weights: Any, uniform: Any) -> Any:
    def backward(after: Any, step: Any) -> tuple[Any, Any]:
        state = _choose(_given(step[0], after), step[1])
        return state, state

    uniform = None if uniform is None else uniform.reshape(len(weights), -1)
    start = jnp.zeros(weights.shape[-1], int)
    return lax.scan(backward, start, (weights, uniform), reverse=True)[1].ravel()


def recover(*inputs: Any, layouts: tuple[Layout, ...], count: int) -> Any:
    """The states of all unknowns, by undoing the steps from last to first.

    The inputs are the weights and the members of each step, and then the random bits, if any.
    """
    key = random.wrap_key_data(inputs[-1], impl="threefry2x32") if len(inputs) % 2 else None
    states = jnp.zeros(count + 1, int)  # The last is written to by padding, whose label is -1.
    for i, layout in reversed(list(enumerate(layouts))):
        weights, members = inputs[2 * i : 2 * i + 2]
        own, others = members[:, : len(layout.own)], members[:, len(layout.own) :]
        uniform = None if key is None else random.uniform(random.fold_in(key, i), (len(own),))
        if layout.length:
            chosen = _choose_chain(weights, uniform)
        else:
            if layout.others:
                at = jnp.ravel_multi_index(tuple(states[others.T]), layout.others, mode="clip")
                weights = _given(weights.reshape(len(weights), -1, len(own)), at)
            chosen = _choose(weights, uniform)
        states = states.at[own].set(jnp.stack(jnp.unravel_index(chosen, layout.own), axis=-1))
    return states
