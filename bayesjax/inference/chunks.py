"""Data sets that go through compiled code together, and what a method says of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bayesjax.core import policy
from bayesjax.core.density import Density
from bayesjax.core.findings import Finding
from bayesjax.optimize.ascent import Limits
from bayesjax.optimize.batched import STEPS, Found, Solve
from bayesjax.optimize.multistart import stratified
from bayesjax.optimize.search import dispersed
from bayesjax.optimize.solver import reach
from bayesjax.posterior.bound import Labels
from bayesjax.posterior.draws import random_bits
from bayesjax.posterior.groups import Group, Template
from bayesjax.posterior.target import ModelTarget
from bayesjax.results.members import Arrays, Record
from bayesjax.runtime.execution import Compiled
from bayesjax.runtime.options import Stream, stream

FAR_TAILS = 0.02  # the share of the points that may have no density, before a single fit must look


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
    labels: list[Labels]  # of the sites, by row

    def example(self, row: int) -> ModelTarget:
        """For the words of one data set's findings."""
        return self.group.labelled(self.labels[row])

    def run(self, function: Any, rows: Any, *shared: Any, **options: Any) -> Any:
        """`function(rows, template, *shared)`, on all the devices. `options` are `Compiled`'s."""
        spread = self.group.example.placement.spread(function)
        arguments = rows, self.group.template, *shared
        return Compiled(spread, *arguments, **options)(*arguments)

    def starts(self, init: Any, pairs: int = 0) -> np.ndarray:
        """By (data set, start). So many further `pairs` lie where Stan's and NumPyro's chains would
        start."""
        example = self.group.example
        density, hints = self.group.density, example.hints
        starts = [example.placed(init, hints.centre)[0]]
        if not hints.concave:
            starts += dispersed(self.rng, density, hints, None)
            starts += [*2 * stratified(self.rng, pairs, density.size)] if pairs else []
        return np.tile(starts, (len(self.rows[0]), 1, 1))

    def modes(
        self, starts: np.ndarray, jacobian: bool = True, steps: int = STEPS, is_near: bool = False
    ) -> Found:
        """If the first start `is_near` its end, that may be the only search."""
        density, steps = self.group.density, min(steps, STEPS)
        limits = Limits(np.int32(steps), reach(density, self.group.example.hints.kinds))
        solve = Solve(jacobian, policy.searches_in_step(density))
        approach, large = np.int32(0 if is_near else 10 * steps), density.size > 64
        return self.run(solve, (self.rows, starts), limits, approach, large=large)

    def mode_tables(self, found: Found) -> list[Arrays]:
        return [self.named(found.sites), self.named(found.errors), {"": found.log_density}]

    def mode_record(self, found: Found, jacobian: bool) -> Record:
        return {
            "params": self.named(found.sites), "log_density": found.log_density,
            "jacobian": jacobian, "position": found.position, "factor": found.factor,
            "method": "newton", "starts": found.starts, "steps": found.history,
            "iterations": found.steps,
        }  # fmt: skip

    def density(self, row: int) -> Density:
        """Of one data set."""
        return self.group.template.member([np.asarray(a)[row] for a in self.rows]).density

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


def chunks(group: Group, seed: int, numbers: int, labels: Mapping[int, Labels]) -> Iterator[Chunk]:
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
        own = [labels[index] for index in group.indices[chosen]]
        yield Chunk(group, indices, [array[chosen] for array in group.rows], rng, own)
