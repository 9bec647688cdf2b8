"""`find_map`, `laplace` and `nuts` of a batch.

Data sets are fitted together, a chunk at a time. Those whose answers are not plainly clean are then
fitted alone, which either mends them or gives the message that a single fit would.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from bayesjax.approximate import importance
from bayesjax.core import policy
from bayesjax.core.findings import labelled, warning, warnings_in
from bayesjax.frontend.angles import periods
from bayesjax.inference.batch_laplace import gaussians
from bayesjax.inference.batch_nuts import CHECKS, in_step
from bayesjax.inference.chunks import Answers, Chunk, chunks
from bayesjax.inference.laplace import laplace
from bayesjax.inference.nuts import nuts
from bayesjax.inference.optimisation import Options, find_map
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.batch import Batch, Group, quiet_member
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.batches import BatchFit, BatchMode
from bayesjax.results.fit import Fit
from bayesjax.results.members import Arrays, Members, Records, record_of
from bayesjax.results.mode import Mode
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import cores, in_parallel
from bayesjax.runtime.memory import require_memory

type Together = Callable[[Chunk], Answers]
# A data set's own result, and its row of each table.
type Alone = Callable[[SiteTarget, int], tuple[Fit | Mode, list[Mapping[str, Any]]]]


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


class _Collection:
    """The answers so far."""

    def __init__(self, batch: Batch, seed: int) -> None:
        self.batch, self.seed = batch, seed
        self.tables = [_Table(len(batch)) for _ in range(3)]
        self.records = Records(np.full((len(batch), 2), -1))
        self.said = {index: list(own) for index, own in batch.findings.items()}
        self.failures = dict(batch.failures)

    def together(self, chunk: Chunk, answers: Answers) -> list[int]:
        """Returns the data sets that are still without an answer."""
        indices = chunk.indices
        kept = np.flatnonzero(answers.clean[: len(indices)])
        for table, own in zip(self.tables, answers.tables):
            table.write(indices[kept], {name: array[kept] for name, array in own.items()})
        if kept.size:
            self.records.add(indices[kept], kept, answers.record)
        for row in answers.findings.keys() & set(kept):
            self.said.setdefault(int(indices[row]), []).extend(answers.findings[row])
        return np.delete(indices, kept).tolist()

    def alone(self, index: int, method: Alone) -> None:
        seed = int(np.random.default_rng([self.seed, index]).integers(2**32))
        try:
            result, arrays = method(quiet_member(self.batch, index), seed)
        except Error as error:
            self.failures[index] = str(error)
            return
        for table, own in zip(self.tables, arrays):
            table.write([index], {name: np.asarray(array)[None] for name, array in own.items()})
        self.records.add(index, -1, record_of(result))
        self.said.setdefault(index, []).extend(result.findings)

    def fields(self) -> dict[str, Any]:
        """Those that every result has."""
        batch, failures, roster = self.batch, self.failures, self.batch.roster
        if len(failures) == len(batch):
            raise Error(f"No data set could be fitted. The first: {failures[min(failures)]}")
        said = self.said | {index: [warning("failed", text)] for index, text in failures.items()}
        texts = {i: " ".join(own) for i in sorted(said) if (own := warnings_in(said[i]))}
        status = np.full(len(batch), "ok", "<U6")
        status[list(texts)], status[list(failures)] = "warned", "failed"
        (labels, _), *relabelled = batch.site_labels()
        return {
            "status": status, "messages": {roster.labels[i]: text for i, text in texts.items()},
            "findings": [
                f for i in sorted(said) for f in labelled(roster.text(i), said[i], data_set=i)
            ],
            "seed": self.seed, "labels": labels, "relabelled": tuple(relabelled), "roster": roster,
            "members": Members(self.records, roster, (batch.definition, batch.data)),
        }  # fmt: skip


def _is_plain(group: Group) -> bool:
    """Whether a model needs none of the machinery that only a single fit has."""
    example = group.example
    example.model.require_priors()
    special = (
        example.effects or example.model.findings or example.model.compilation.stepwise_sites()
    )
    return not special and policy.stacks(example.density)


def _fit(
    batch: Batch, seed: int, draws: int, choose: Callable[[Group], Together | None], alone: Alone
) -> tuple[dict[str, Any], list[Arrays]]:
    """The fields that every result has, and the tables."""
    found, left = _Collection(batch, seed), list(batch.unstacked)
    for group in batch.groups:
        sites = group.example.model.trace.reported.values()
        numbers = draws * (4 * group.density.size + sum(node.size for node in sites))
        remedy = "Ask for fewer draws, or split it."
        require_memory(len(batch) * numbers / 4, "The results of the batch", remedy)
        if (together := choose(group)) is None:
            left += group.indices.tolist()
            continue
        for wave in itertools.batched(chunks(group, seed, numbers), 4 * cores()):
            for chunk, answers in zip(wave, in_parallel(together, wave)):
                left += found.together(chunk, answers)
    for index in sorted(left):
        found.alone(index, alone)
    return found.fields(), [table.arrays for table in found.tables]


def _periods(batch: Batch) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of the angles that have one circle, whatever the lengths of the data sets."""
    example = batch.groups[0].example if batch.groups else quiet_member(batch, batch.unstacked[0])
    return {
        name: (middle.flat[0], turn.flat[0])
        for name, (middle, turn) in periods(example.model.trace).items()
        if not np.ptp(middle) and not np.ptp(turn)
    }


def batch_map(batch: Batch, seed: int, options: Options) -> BatchMode:
    def modes(chunk: Chunk) -> Answers:
        found = chunk.modes(options.jacobian, options.init, options.max_steps)
        tables = [chunk.named(found.sites), chunk.named(found.errors), {"": found.log_density}]
        return Answers(found.clean, tables, chunk.mode_record(found, options.jacobian), {})

    def choose(group: Group) -> Together | None:
        by_newton = options.prior and options.method in ("auto", "newton")
        return modes if by_newton and _is_plain(group) else None

    def alone(target: SiteTarget, seed: int) -> Any:
        mode = find_map(target, seed, options)
        return mode, [mode.params, mode.standard_errors, {"": mode.log_density}]

    fields, (params, errors, heights) = _fit(batch, seed, 2, choose, alone)
    fields |= {"params": params, "standard_errors": errors, "log_density": heights[""]}
    return BatchMode(**fields, method=options.method)


def batch_laplace(batch: Batch, seed: int, draws: int, init: Init, marginalize: bool) -> BatchFit:
    def choose(group: Group) -> Together | None:
        return partial(gaussians, draws=draws, init=init) if _is_plain(group) else None

    def alone(target: SiteTarget, seed: int) -> Any:
        fit = laplace(target, seed, draws, init, marginalize)
        return fit, [fit.draws, {"pareto_k": fit.pareto_k}]

    fields, (found, checks, _) = _fit(batch, seed, max(draws, importance.CHECKED), choose, alone)
    return BatchFit(**fields, method="laplace", draws=found, checks=checks, periods=_periods(batch))


def batch_nuts(batch: Batch, seed: int, settings: Settings, init: Init) -> BatchFit:
    def choose(group: Group) -> Together | None:
        return partial(in_step, settings=settings, init=init) if _is_plain(group) else None

    def alone(target: SiteTarget, seed: int) -> Any:
        fit = nuts(target, seed, settings, init, progress=False)
        return fit, [fit.draws, {name: getattr(fit.diagnostics, name) for name in CHECKS}]

    fields, (draws, checks, _) = _fit(batch, seed, settings.chains * settings.draws, choose, alone)
    return BatchFit(**fields, method="nuts", draws=draws, checks=checks, periods=_periods(batch))
