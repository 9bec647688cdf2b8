"""The transitions of `mcmc.kernel`, as one flat loop that can be vectorised over chains.

Vectorising nested loops would make every chain wait, at every transition, for the deepest tree.
Here each pass takes one gradient of whatever tree a chain is building, and a chain that
finishes one starts its next at once.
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
from bayesjax.mcmc.integrator import Geometry, Point, Stride, select
from bayesjax.mcmc.kernel import Builder, Packed, Subtree, Tree, empty_checkpoints


class _Lane(NamedTuple):
    index: Any  # of the transition
    step_size: Any
    start_energy: Any
    tree: Tree
    sub: Subtree
    stride: Stride


def _bare(tree: Any) -> Any:
    """Without the checkpoints. They are always written before they are read, so one array serves
    every tree, and need not be selected."""
    return tree._replace(checkpoints=None)


class _State(NamedTuple):
    lane: _Lane
    checkpoints: Any
    rows: Any


class _Chain:
    def __init__(self, packed: Array, density: Density, geometry: Geometry) -> None:
        self.chunk, self.density = Packed.unpack(packed, density.size), density
        self.geometry = geometry

    def _builder(self, index: Array, step_size: Array) -> Builder:
        control = self.chunk.control._replace(step_size=step_size)
        target = self.density.value_and_gradient
        return Builder(self.chunk.seed_of(index), target, self.geometry, control)

    def _planted(self, index: Array, step_size: Array, point: Point) -> tuple[Array, Tree]:
        tree = self._builder(index, step_size).sapling(point, self.chunk.vector(index))
        return tree.energy, _bare(tree)

    def start(self) -> _State:
        index = jnp.zeros((), np.int32)
        step_size = self.chunk.control.step_size
        point = self.chunk.point
        energy, tree = self._planted(index, step_size, point)
        builder = self._builder(index, step_size)
        tree, sub = builder.opened(tree)
        lane = _Lane(index, step_size, energy, tree, sub, builder.stride(sub))
        return _State(lane, empty_checkpoints(point.position), self.chunk.empty_rows())

    def advance(self, state: _State) -> _State:
        lane, checkpoints, rows = state
        builder = self._builder(lane.index, lane.step_size)
        stride, sub = (
            builder.advanced(lane.sub, lane.stride),
            lane.sub._replace(checkpoints=checkpoints),
        )
        # The checkpoint of an unfinished step is written again before it is read.
        sub = builder.add_leaf(lane.start_energy, lane.tree, sub, stride)
        checkpoints, merged = sub.checkpoints, _bare(builder.merged(lane.tree, sub))
        closes = stride.done & ~builder.is_open(lane.tree, sub)
        ends = closes & ~builder.may_grow(merged)
        row, step_size = self.chunk.row(merged.proposal, builder.stats(merged))
        # The row of an unfinished transition is written again and again, until it is right.
        rows = rows.at[lane.index].set(row, mode="drop")
        index, step_size = lane.index + ends, jnp.where(ends, step_size, lane.step_size)
        planted = self._planted(index, step_size, merged.proposal)
        energy, tree = select(ends, planted, (lane.start_energy, merged))
        opened = self._builder(index, step_size).opened(tree)
        tree, sub = select(closes, opened, (lane.tree, select(stride.done, _bare(sub), lane.sub)))
        stride = select(stride.done, builder.stride(sub), stride)
        return _State(_Lane(index, step_size, energy, tree, sub, stride), checkpoints, rows)


def run_chains(packed: Array, density: Any, geometry: Geometry, member: Any = None) -> Array:
    """A chain for each row of `packed`, each with the result of `kernel.run_chunk`.

    With `member`, `density` and the metric have a leading axis too, and `member(density)` makes one
    chain's density of its row.
    """

    def each(method: Callable[..., Any], *state: _State) -> Any:
        def one(row: Array, density: Any, metric: Any, *state: _State) -> Any:
            own = member(density) if member else density
            return method(_Chain(row, own, geometry._replace(metric=metric)), *state)

        axis = 0 if member else None
        return jax.vmap(one, (0, axis, axis, *[0] * len(state)))(
            packed, density, geometry.metric, *state
        )

    # A chain that is done runs on, past the rows that count. Holding it would copy all its rows.
    counts = each(lambda chain: chain.chunk.control.count)
    return lax.while_loop(
        lambda state: jnp.any(state.lane.index < counts),
        partial(each, _Chain.advance),
        each(_Chain.start),
    ).rows
