"""Data sets that go through compiled code together, and what a method says of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bayesjax.core.findings import Finding
from bayesjax.optimize.ascent import Limits
from bayesjax.optimize.batched import STEPS, Found, Solve
from bayesjax.optimize.multistart import stratified
from bayesjax.optimize.search import dispersed
from bayesjax.optimize.solver import reach
from bayesjax.posterior.batch import Group, Template
from bayesjax.posterior.draws import random_bits
from bayesjax.results.members import Arrays, Record
from bayesjax.runtime.execution import call
from bayesjax.runtime.options import Stream, stream


class Answers(NamedTuple):
    """For a chunk. Only the `clean` data sets keep theirs, and the others are fitted alone."""

    clean: np.ndarray
    tables: list[Arrays]  # those of the batch's result
    record: Record  # the rest of each data set's own
    findings: dict[int, list[Finding]]  # by row


class Chunk(NamedTuple):
    """Data sets of one group, the last repeated if there are too few, with a random stream."""

    group: Group
    indices: np.ndarray  # without the repeats
    rows: list[Any]
    rng: np.random.Generator

    def run(self, function: Any, rows: Any, *shared: Any) -> Any:
        """`function(rows, template, *shared)`, on all the devices."""
        spread = self.group.example.placement.spread(function)
        return call(spread, rows, self.group.template, *shared)

    def modes(self, jacobian: bool, init: Any, max_steps: int = STEPS, pairs: int = 0) -> Found:
        """So many `pairs` of further searches start where Stan's and NumPyro's chains would."""
        example = self.group.example
        density, hints = self.group.density, example.hints
        starts = [example.placed(init, hints.centre)[0]]
        if not hints.concave:
            starts += dispersed(self.rng, density, hints, None)
            starts += [*2 * stratified(self.rng, pairs, density.size)] if pairs else []
        limits = Limits(np.int32(min(max_steps, STEPS)), reach(density, hints.kinds))
        tiled = np.tile(starts, (len(self.rows[0]), 1, 1))
        return self.run(Solve(jacobian), (self.rows, tiled), limits)

    def mode_record(self, found: Found, jacobian: bool) -> Record:
        return {
            "params": self.named(found.sites), "log_density": found.log_density,
            "jacobian": jacobian, "position": found.position, "factor": found.factor,
            "method": "newton", "starts": found.starts, "steps": found.history,
            "iterations": found.steps,
        }  # fmt: skip

    def named(self, arrays: list[np.ndarray]) -> Arrays:
        return dict(zip(self.group.example.model.trace.reported, arrays))

    def draws(self, positions: np.ndarray) -> Arrays:
        """The sites at positions by (data set, chain, draw)."""
        bits = random_bits(self.rng.bit_generator.seed_seq.spawn(1)[0], positions.shape[:3])
        return self.named(self.run(_sites, (self.rows, positions, bits)))

    def values(self, positions: np.ndarray) -> np.ndarray:
        """The log density at positions by (data set, point)."""
        return self.run(_values, (self.rows, positions))

    def slopes(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The same with its gradient."""
        return self.run(_slopes, (self.rows, positions))


def _sites(rows: Any, template: Template) -> Any:
    return jax.vmap(lambda own, *at: jax.vmap(jax.vmap(template.member(own).sites))(*at))(*rows)


def _slopes(rows: Any, template: Template) -> Any:
    def one(own: Any, positions: Any) -> Any:
        return jax.vmap(template.member(own).density.value_and_gradient)(positions)

    return jax.vmap(one)(*rows)


def _values(rows: Any, template: Template) -> Any:
    def one(own: Any, positions: Any) -> Any:
        return lax.map(template.member(own).density, positions, batch_size=25)

    return jax.vmap(one)(*rows)


def chunks(group: Group, seed: int, numbers: int) -> Iterator[Chunk]:
    """Each holds about 30 MB on a CPU or 2 GB elsewhere, given the `numbers` of a data set's
    result."""
    placement, count = group.example.placement, len(group.indices)
    each = numbers + 20 * group.density.size * (group.density.traits.footprint + group.density.size)
    most = 2**28 // each if placement.accelerated else min(2**22 // each, 256)
    size = min(most, 2 ** (count - 1).bit_length())
    size = -(-max(size, 1) // placement.replicas) * placement.replicas
    for start in range(0, count, size):
        chosen = np.arange(start, start + size).clip(max=count - 1)
        indices = group.indices[start : start + size]
        rng = np.random.default_rng([*stream(seed, Stream.DRAWS).generate_state(4), indices[0]])
        yield Chunk(group, indices, [array[chosen] for array in group.rows], rng)
