"""`find_map`, `laplace` and `nuts` of a batch.

Data sets are fitted together, a chunk at a time. Those whose answers are not plainly clean are then
fitted alone, which either mends them or gives the message that a single fit would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from bayesjax.approximate import accuracy, importance
from bayesjax.core import policy
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding, labelled, warning, warnings_in
from bayesjax.core.gaussian import Gaussian
from bayesjax.frontend.angles import periods
from bayesjax.inference.laplace import USE_NUTS, check_weights, laplace
from bayesjax.inference.nuts import nuts
from bayesjax.inference.optimisation import Options, find_map
from bayesjax.mcmc import batched
from bayesjax.mcmc.integrator import Point
from bayesjax.mcmc.warmup import Settings
from bayesjax.optimize.ascent import Limits
from bayesjax.optimize.batched import Found, Solve
from bayesjax.optimize.multistart import stratified
from bayesjax.optimize.search import dispersed
from bayesjax.optimize.solver import reach
from bayesjax.posterior.batch import Batch, Group, Template, quiet_member
from bayesjax.posterior.draws import random_bits
from bayesjax.posterior.quantities import Quantities
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results import diagnostics
from bayesjax.results.batches import Arrays, BatchFit, BatchMode
from bayesjax.results.convergence import convergence
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import call, cores, in_parallel
from bayesjax.runtime.memory import require_memory
from bayesjax.runtime.options import Stream, stream

_STEPS = 40  # A data set that needs more would hold up its whole chunk.
_PAIRS = 4  # of the starts of dispersed chains: as many as a single NUTS fit has at most
_CHECKS = ("max_r_hat", "min_ess", "divergences")
_BLOCK = importance.CHECKED // 4  # points, so that draws and probes share their compiled code


class _Table:
    """Arrays by data set, which grow to the largest shape that they are given."""

    def __init__(self, count: int) -> None:
        self.count, self.arrays = count, dict[str, np.ndarray]()

    def write(self, indices: Any, values: Mapping[str, np.ndarray]) -> None:
        for name, value in values.items():
            old = self.arrays.get(name, value[:0])
            shape = tuple(map(max, old.shape[1:], value.shape[1:]))
            if old.shape != (self.count, *shape):
                what = f"'{name}' of every data set"
                require_memory(self.count * np.prod(shape), what, "Split the batch.")
                self.arrays[name] = np.full((self.count, *shape), np.nan)
                self.arrays[name][tuple(map(slice, old.shape))] = old
            self.arrays[name][(indices, *map(slice, value.shape[1:]))] = value


class _Chunk(NamedTuple):
    """Data sets of one group, the last repeated if there are too few, with a random stream."""

    group: Group
    indices: np.ndarray  # without the repeats
    rows: list[Any]
    rng: np.random.Generator

    def run(self, function: Any, rows: Any, *shared: Any) -> Any:
        """`function(rows, template, *shared)`, on all the devices."""
        spread = self.group.example.placement.spread(function)
        return call(spread, rows, self.group.template, *shared)

    def modes(self, jacobian: bool, init: Any, max_steps: int = _STEPS, pairs: int = 0) -> Found:
        """So many `pairs` of further searches start where Stan's and NumPyro's chains would."""
        example = self.group.example
        density, hints = self.group.density, example.hints
        starts = [example.placed(init, hints.centre)[0]]
        if not hints.concave:
            starts += dispersed(self.rng, density, hints, None)
            starts += [*2 * stratified(self.rng, pairs, density.size)] if pairs else []
        limits = Limits(np.int32(min(max_steps, _STEPS)), reach(density, hints.kinds))
        tiled = np.tile(starts, (len(self.rows[0]), 1, 1))
        return self.run(Solve(jacobian), (self.rows, tiled), limits)

    def named(self, arrays: list[np.ndarray]) -> Arrays:
        return dict(zip(self.group.example.model.trace.reported, arrays))

    def draws(self, positions: np.ndarray) -> Arrays:
        """The sites at positions by (data set, chain, draw)."""
        bits = random_bits(self.rng.bit_generator.seed_seq.spawn(1)[0], positions.shape[:3])
        return self.named(self.run(_sites, (self.rows, positions, bits)))


type Answer = tuple[list[Arrays], list[Finding]]  # a data set's row of each table, and its findings
type AtOnce = Callable[[_Chunk], tuple[np.ndarray, list[Arrays], dict[int, list[Finding]]]]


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


def _chunks(group: Group, seed: int, numbers: int) -> Iterator[_Chunk]:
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
        yield _Chunk(group, indices, [array[chosen] for array in group.rows], rng)


def _is_plain(example: SiteTarget) -> bool:
    """Whether a model needs none of the machinery that only a single fit has."""
    example.model.require_priors()
    special = (
        example.effects or example.model.findings or example.model.compilation.stepwise_sites()
    )
    return not special and policy.stacks(example.density)


def _fit(
    batch: Batch,
    seed: int,
    draws: int,
    at_once: AtOnce | None,
    alone: Callable[[SiteTarget, int], Answer],
) -> tuple[dict[str, Any], list[Arrays]]:
    """The fields that every result has, and the tables."""
    tables, left = [_Table(len(batch)) for _ in range(3)], list(batch.unstacked)
    said, failures = {i: list(own) for i, own in batch.findings.items()}, dict(batch.failures)
    for group in batch.groups:
        sites = group.example.model.trace.reported.values()
        numbers = draws * (4 * group.density.size + sum(node.size for node in sites))
        remedy = "Ask for fewer draws, or split it."
        require_memory(len(batch) * numbers / 4, "The results of the batch", remedy)
        if at_once is None or not _is_plain(group.example):
            left += group.indices.tolist()
            continue
        for wave in itertools.batched(_chunks(group, seed, numbers), 4 * cores()):
            for chunk, (clean, arrays, found) in zip(wave, in_parallel(at_once, wave)):
                indices = chunk.indices
                kept = np.flatnonzero(clean[: len(indices)])
                for table, own in zip(tables, arrays):
                    table.write(indices[kept], {name: array[kept] for name, array in own.items()})
                for row in found.keys() & set(kept):
                    said.setdefault(int(indices[row]), []).extend(found[row])
                left += np.delete(indices, kept).tolist()
    for index in sorted(left):
        own_seed = int(np.random.default_rng([seed, index]).integers(2**32))
        try:
            arrays, findings = alone(quiet_member(batch, index), own_seed)
        except Error as error:
            failures[index] = str(error)
            continue
        for table, own in zip(tables, arrays):
            table.write([index], {name: np.asarray(array)[None] for name, array in own.items()})
        said.setdefault(index, []).extend(findings)
    said |= {index: [warning("failed", text)] for index, text in failures.items()}
    messages = {i: " ".join(texts) for i in sorted(said) if (texts := warnings_in(said[i]))}
    if len(failures) == len(batch):
        raise Error(f"No data set could be fitted. The first: {failures[min(failures)]}")
    status = np.full(len(batch), "ok", "<U6")
    status[list(messages)], status[list(failures)] = "warned", "failed"
    findings = [f for i in sorted(said) for f in labelled(i, said[i], data_set=i)]
    fields = {"status": status, "messages": messages, "findings": findings, "seed": seed}
    return fields | {"labels": _example(batch).model.labels}, [table.arrays for table in tables]


def _example(batch: Batch) -> SiteTarget:
    return batch.groups[0].example if batch.groups else quiet_member(batch, batch.unstacked[0])


def _periods(batch: Batch) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of the angles that have one circle, whatever the lengths of the data sets."""
    found = periods(_example(batch).model.trace).items()
    return {
        name: (middle.flat[0], turn.flat[0])
        for name, (middle, turn) in found
        if not np.ptp(middle) and not np.ptp(turn)
    }


def batch_map(batch: Batch, seed: int, options: Options) -> BatchMode:
    def at_once(chunk: _Chunk) -> Any:
        found = chunk.modes(options.jacobian, options.init, options.max_steps)
        arrays = [chunk.named(found.sites), chunk.named(found.errors), {"": found.log_density}]
        return found.clean, arrays, {}

    def one(target: SiteTarget, seed: int) -> Answer:
        mode = find_map(target, seed, options)
        return [mode.params, mode.standard_errors, {"": np.array(mode.log_density)}], mode.findings

    by_newton = options.prior and options.method in ("auto", "newton")
    fields, (params, errors, heights) = _fit(batch, seed, 2, at_once if by_newton else None, one)
    fields |= {"params": params, "standard_errors": errors, "log_density": heights[""]}
    return BatchMode(**fields, method=options.method)


def batch_laplace(batch: Batch, seed: int, draws: int, init: Init, marginalize: bool) -> BatchFit:
    count = max(draws, importance.CHECKED)

    @np.errstate(all="ignore")
    def at_once(chunk: _Chunk) -> Any:
        found, layout = chunk.modes(True, init), chunk.group.example.layout
        factors = np.where(found.clean[:, None, None], found.factor, np.eye(layout.size))
        gaussian = Gaussian(np.nan_to_num(found.position), Dense(factors))
        (positions, logs), quantities = gaussian.sample(chunk.rng, count), Quantities(layout)

        def estimator(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            total = points.shape[1]
            padded = np.pad(points, [(0, 0), (0, -total % _BLOCK), (0, 0)], "edge")
            blocks = np.split(padded, padded.shape[1] // _BLOCK, axis=1)
            values = np.hstack([chunk.run(_values, (chunk.rows, own)) for own in blocks])
            return values[:, :total], points

        checked = slice(importance.CHECKED)
        sample = importance.evaluated(estimator, positions[:, checked], logs[:, checked])
        weights = [*map(importance.weigh, sample.log_ratios)]
        probed = accuracy.Prober(chunk.rng, (gaussian, estimator), sample, quantities)(sample)
        findings = {
            row: check_weights(layout, weights[row], sample.points[row])
            or quantities.findings(probed.errors[row], "Laplace", USE_NUTS)
            for row in np.flatnonzero(found.clean)
        }
        checks = {"pareto_k": np.array([own.pareto_k for own in weights])}
        warned = [bool(findings.get(row)) for row in range(len(logs))]
        settled = found.clean & (~probed.is_vague.any(axis=1) | warned)
        return settled, [chunk.draws(positions[:, None, :draws]), checks], findings

    def one(target: SiteTarget, seed: int) -> Answer:
        fit = laplace(target, seed, draws, init, marginalize)
        return [fit.draws, {"pareto_k": np.array(fit.pareto_k)}], fit.findings

    fields, (found, checks, _) = _fit(batch, seed, count, at_once, one)
    return BatchFit(**fields, method="laplace", draws=found, checks=checks, periods=_periods(batch))


@np.errstate(all="ignore")
def _sample(chunk: _Chunk, settings: Settings, init: Init) -> Any:
    example, chains = chunk.group.example, settings.chains
    # All the chains start at one mode, so R-hat would not see a second.
    found = chunk.modes(True, init, pairs=_PAIRS)
    count, size = found.position.shape
    factors = np.where(found.clean[:, None, None], found.factor, np.eye(size))
    offsets = 1.5 * chunk.rng.standard_normal((count, chains, size)) @ factors.mT
    placed, fixed = example.placed(init, example.centre)
    starts = np.where(fixed, placed, np.nan_to_num(found.position)[:, None] + offsets)
    points = Point(starts, *chunk.run(_slopes, (chunk.rows, starts)))
    usable = found.clean & np.isfinite(points.log_density + points.gradient.sum(axis=2)).all(axis=1)
    if not usable.any():
        return usable, [], {}
    # A data set without sound starts runs as a copy of one that has them.
    stand_in = np.where(usable, np.arange(count), usable.argmax())
    rows, points, factors = jax.tree.map(lambda a: a[stand_in], (chunk.rows, points, factors))
    own = example.placement.put(rows) if example.placement.replicas == 1 else rows
    chunk = chunk._replace(rows=own)
    if has_angles := bool(example.layout.circular.any()):
        centres = example.layout.centres(found.position[stand_in])
        own, points = (own, centres), batched.confined(points, centres)
    function = batched.Advance(example.placement.accelerated, has_angles)

    def advance(packed: Any, factors: Any) -> Any:
        return chunk.run(function, (packed, own, factors))

    positions, _, stats, _ = batched.sample_batch(chunk.rng, advance, points, factors, settings)
    draws = chunk.draws(positions)
    sites = [draws[site.name] for site in example.model.trace.latents]
    latent = np.concatenate([array.reshape(*array.shape[:3], -1) for array in sites], axis=3)
    columns = np.moveaxis(latent, 0, 2).reshape(chains, settings.draws, -1)
    r_hat, bulk, tail = (array.reshape(count, -1) for array in convergence(columns))
    worst, least = np.fmax.reduce(r_hat, 1), np.fmin.reduce(np.fmin(bulk, tail), 1)
    checks = dict(zip(_CHECKS, (worst, least, stats.diverging.sum((1, 2)))))
    cut_short = np.mean(stats.n_steps == 2**settings.max_depth - 1, axis=(1, 2))
    healthy, mixed = diagnostics.screen(checks, stats.energy, cut_short, r_hat.shape[1])
    findings = {}
    for row in np.flatnonzero(~mixed):
        figures = f"R-hat {worst[row]:.3f}; ESS {least[row]:.0f}"
        text = f"The draws are too few for their checks ({figures}). Ask for more."
        findings[row] = [warning("too_few_draws", text, r_hat=worst[row], ess=least[row])]
    return usable & healthy, [draws, checks], findings


def batch_nuts(batch: Batch, seed: int, settings: Settings, init: Init) -> BatchFit:
    def one(target: SiteTarget, seed: int) -> Answer:
        fit = nuts(target, seed, settings, init, progress=False)
        return [fit.draws, {name: getattr(fit.diagnostics, name) for name in _CHECKS}], fit.findings

    at_once = partial(_sample, settings=settings, init=init)
    fields, (draws, checks, _) = _fit(batch, seed, settings.chains * settings.draws, at_once, one)
    return BatchFit(**fields, method="nuts", draws=draws, checks=checks, periods=_periods(batch))
