"""`find_map`, `laplace` and `nuts` of a batch.

Data sets are fitted together, a chunk at a time. Those whose answers are not plainly clean are then
fitted alone, which either mends them or gives the message that a single fit would. If their lengths
differ they keep the group's padded density, so that they too compile once between them.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bayesjax.approximate import importance
from bayesjax.core import policy
from bayesjax.core.density import Density
from bayesjax.core.findings import labelled, warning, warnings_in
from bayesjax.frontend.angles import periods
from bayesjax.inference.batch_hierarchies import integrated, marginal_modes, plan
from bayesjax.inference.batch_laplace import gaussians
from bayesjax.inference.batch_nuts import CHECKS, in_step, rescaling
from bayesjax.inference.chunks import Answers, Chunk, chunks
from bayesjax.inference.hierarchies import check_shifts, joint_shifts
from bayesjax.inference.laplace import laplace
from bayesjax.inference.nuts import nuts
from bayesjax.inference.optimisation import Options, find_map
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.batch import Batch, by_shape, quiet_member
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.groups import Group
from bayesjax.posterior.target import Init, ModelTarget, SiteTarget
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

_TRIAL = 8  # chunks, whatever the number of cores
_HOPELESS = 0.9  # the share of their data sets that, if left to be fitted alone, ends the trial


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

    def alone(self, models: Mapping[int, list[BoundModel]], method: Alone) -> None:
        """Each data set has forms of its model to try in turn. The last one's error stands."""

        def fitted(index: int) -> Any:
            seed = int(np.random.default_rng([self.seed, index]).integers(2**32))
            for model in models[index]:
                try:
                    return method(self.batch.target(model), seed)
                except Error as error:
                    failure = str(error)
            return failure

        # A few would leave idle the cores that their own chains can use.
        with warnings.catch_warnings():  # Threads that set filters may not restore them in order.
            results = in_parallel(fitted, models, len(models) >= cores())
        for index, found in zip(models, results):
            if isinstance(found, str):
                self.failures[index] = found
                continue
            result, arrays = found
            for table, own in zip(self.tables, arrays):
                table.write([index], {name: np.asarray(a)[None] for name, a in own.items()})
            self.records.add(index, -1, record_of(result))
            self.said.setdefault(index, []).extend(result.findings)

    def bound(self, indices: Iterable[int]) -> dict[int, ModelTarget]:
        """Each data set by itself, but for those that cannot be."""
        targets = {}
        for index in indices:
            try:
                targets[index] = quiet_member(self.batch, index)
            except Error as error:
                self.failures[index] = str(error)
        return targets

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


class _Method(NamedTuple):
    """`together(group)` is None where a group's data sets must be fitted alone. It takes about so
    many `gradients(density)` for each, whose result has so many `draws`."""

    together: Callable[[Group], Together | None]
    alone: Alone
    gradients: Callable[[Density], float]
    draws: int


def _is_smooth(group: Group) -> bool:
    """Whether a model needs no care that only a single fit takes, unless for its effects."""
    model = group.example.model
    return not (model.findings or model.compilation.stepwise_sites())


def _has_hessian(group: Group) -> bool:
    return _is_smooth(group) and policy.dense_hessian(group.example.density)


def _rewrites(group: Group, method: _Method) -> bool:
    """Whether the data sets' own densities, as the compiler rewrites them, are much cheaper."""
    own = group.examples[len(group.examples) // 2].density
    repays = partial(policy.repays_rewriting, group.density, own, method.gradients(own))
    return group.is_abstract and repays(False) and (repays(True) or group.compiles_once)


def _narrowed(batch: Batch, group: Group, method: _Method, is_stacked: bool) -> list[Group]:
    """Groups for ranges of the lengths, if the padding costs more than their compiling."""
    if group.lengths is None or not (spread := np.ptp(group.lengths)):
        return []
    shortest, longest = (group.examples[end].density for end in (0, -1))
    growth = policy.gradient_cost(longest) - policy.gradient_cost(shortest)
    order, row = np.argsort(group.lengths), method.gradients(longest) * growth / spread
    if cuts := policy.length_cuts(group.lengths[order], row, is_stacked):
        with contextlib.suppress(Error):  # The whole group is right, if slower.
            return [batch.narrowed(group, np.sort(rows)) for rows in np.split(order, cuts)]
    return []


def _together(
    found: _Collection, group: Group, method: _Method, together: Together | None
) -> list[int]:
    """Returns the data sets that are left. If most of the first are, the rest are not tried."""
    sites = group.example.model.trace.reported.values()
    numbers = method.draws * (4 * group.density.size + sum(node.size for node in sites))
    remedy = "Ask for fewer draws, or split it."
    require_memory(len(found.batch) * numbers / 4, "The results of the batch", remedy)
    if together is None:
        return group.indices.tolist()
    waiting, left, tried = chunks(group, found.seed, numbers, found.batch.labels), list[int](), 0
    wave = list(itertools.islice(waiting, _TRIAL))
    while wave:
        for chunk, answers in zip(wave, in_parallel(together, wave)):
            left += found.together(chunk, answers)
        is_first, tried = not tried, tried + sum(len(chunk.indices) for chunk in wave)
        if is_first and len(left) > _HOPELESS * tried:
            return left + group.indices[tried:].tolist()
        wave = list(itertools.islice(waiting, 4 * cores()))
    return left


def _fit(batch: Batch, seed: int, method: _Method) -> tuple[dict[str, Any], list[Arrays]]:
    """The fields that every result has, and the tables."""
    found, groups = _Collection(batch, seed), list(batch.groups)
    left: dict[int, Group | None] = dict.fromkeys(batch.unstacked)
    for group in groups:
        if not batch.integrated:
            group.example.model.require_priors()
        if _rewrites(group, method):
            others, unstacked = by_shape(found.bound(group.indices.tolist()))
            groups += others
            left |= dict.fromkeys(unstacked)
            continue
        together = method.together(group)
        if parts := _narrowed(batch, group, method, together is not None):
            groups += parts
            continue
        lender = group if group.is_abstract and not group.compiles_once else None
        left |= dict.fromkeys(_together(found, group, method, together), lender)
    for wave in itertools.batched(sorted(left), 4 * cores()):
        models = {index: [own.model] for index, own in found.bound(wave).items()}
        for index, forms in models.items():
            if lender := left[index]:  # Its padding may be what spoiled a gradient.
                forms.insert(0, lender.lent(index, forms[0]))
        found.alone(models, method.alone)
    return found.fields(), [table.arrays for table in found.tables]


def _periods(batch: Batch) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Of the angles that have one circle, whatever the lengths of the data sets."""
    example = batch.groups[0].example if batch.groups else quiet_member(batch, batch.unstacked[0])
    return {
        name: (middle.flat[0], turn.flat[0])
        for name, (middle, turn) in periods(example.model.trace).items()
        if not np.ptp(middle) and not np.ptp(turn)
    }


def _modes(chunk: Chunk, options: Options) -> Answers:
    starts, example = chunk.starts(options.init), chunk.group.example
    found, findings = chunk.modes(starts, options.jacobian, options.max_steps), {}

    def factor_at(positions: np.ndarray) -> np.ndarray:
        moved = np.broadcast_to(positions[:, None], starts.shape)
        return chunk.modes(moved, options.jacobian, 0, is_near=True).factor

    if example.effects and found.clean.any():
        shifts = joint_shifts(example, found.position, found.factor, factor_at)
        findings = {
            int(row): check_shifts(chunk.example(row), None if shifts is None else shifts[row])
            for row in np.flatnonzero(found.clean)
        }
    record = chunk.mode_record(found, options.jacobian)
    return Answers(found.clean, chunk.mode_tables(found), record, findings)


def batch_map(batch: Batch, seed: int, options: Options) -> BatchMode:
    def together(group: Group) -> Together | None:
        if not (options.prior and options.method in ("auto", "newton") and _is_smooth(group)):
            return None
        if not (sites := batch.integrated):
            return partial(_modes, options=options) if _has_hessian(group) else None
        # The Jacobians of the integrated sites count, whether or not the others' do.
        layout = group.example.layout
        if layout.kinds[layout.coordinates_of(sites)].any() and not options.jacobian:
            return None
        given = {"jacobian": options.jacobian, "init": options.init, "steps": options.max_steps}
        return (found := plan(group, sites)) and partial(marginal_modes, plan=found, **given)

    def alone(target: SiteTarget, seed: int) -> Any:
        mode = find_map(target, seed, options)
        return mode, [mode.params, mode.standard_errors, {"": mode.log_density}]

    method = _Method(together, alone, lambda density: 100 + density.size, 2)
    fields, (params, errors, heights) = _fit(batch, seed, method)
    fields |= {"params": params, "standard_errors": errors, "log_density": heights[""]}
    return BatchMode(**fields, method=options.method)


def batch_laplace(batch: Batch, seed: int, draws: int, init: Init, marginalize: bool) -> BatchFit:
    def together(group: Group) -> Together | None:
        field, fixed, *_ = group.example.model.compilation.structure
        if not (batch.integrated or (marginalize and field)):
            return partial(gaussians, draws=draws, init=init) if _has_hessian(group) else None
        if not _is_smooth(group) or any(s.initial for s in group.example.model.trace.latents):
            return None
        given = {"draws": draws, "init": init, "chose": not batch.integrated}
        found = plan(group, batch.integrated or [*field, *fixed])
        return found and partial(integrated, plan=found, **given)

    def alone(target: SiteTarget, seed: int) -> Any:
        fit = laplace(target, seed, draws, init, marginalize)
        return fit, [fit.draws, {"pareto_k": fit.pareto_k}]

    method = _Method(together, alone, lambda _: importance.CHECKED, max(draws, importance.CHECKED))
    fields, (found, checks, _) = _fit(batch, seed, method)
    return BatchFit(**fields, method="laplace", draws=found, checks=checks, periods=_periods(batch))


def batch_nuts(batch: Batch, seed: int, settings: Settings, init: Init) -> BatchFit:
    def together(group: Group) -> Together | None:
        if batch.integrated or not (_is_smooth(group) and policy.stacks(group.example.density)):
            return None
        found = rescaling(group) if group.example.effects and not init else None
        is_missing = group.example.effects and found is None
        return (
            None if is_missing else partial(in_step, settings=settings, init=init, rescaling=found)
        )

    def alone(target: SiteTarget, seed: int) -> Any:
        fit = nuts(target, seed, settings, init, progress=False)
        return fit, [fit.draws, {name: getattr(fit.diagnostics, name) for name in CHECKS}]

    draws = settings.chains * settings.draws
    method = _Method(together, alone, lambda _: 4 * (draws + 200 * settings.chains), draws)
    fields, (found, checks, _) = _fit(batch, seed, method)
    return BatchFit(**fields, method="nuts", draws=found, checks=checks, periods=_periods(batch))
