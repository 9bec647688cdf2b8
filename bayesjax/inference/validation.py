"""Cross-validation: by importance sampling from one fit, or by a refit for each fold.

The method is that of Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using
leave-one-out cross-validation and WAIC". The predictive density of an observation is the ratio of
the evidence with it to that without. Where the draws at hand do not overlap enough to give that,
posteriors that weigh the observation in part are put between the two, and bridged in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cached_property
from itertools import pairwise

import numpy as np

from bayesjax.approximate.normaliser import Estimate, bridged
from bayesjax.approximate.pareto import smooth_tails, tail_length
from bayesjax.core.findings import Finding, decision, labelled, listed, warning
from bayesjax.frontend.layout import nudged
from bayesjax.inference.nuts import nuts
from bayesjax.inference.refits import Refit, Refits
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.observations import Observations
from bayesjax.posterior.target import SiteTarget
from bayesjax.results.convergence import series_ess
from bayesjax.results.fit import Fit
from bayesjax.results.validation import CrossValidation, pareto_limit, standard_error
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import in_parallel

_CHUNK = 2**17  # values, which stay in the cache
_REFIT_DRAWS = 2000
_FITTED_DRAWS = 250  # for the effective number of parameters, which need only be rough
_RUNGS, _STEP_ERROR = 12, 0.1  # posteriors for one observation at most; the error of a good bridge
_FEW = 8  # effective draws, under which a mean of likelihoods is biased and its error unknown
_NOISY = 0.25  # the share of the standard error past which the Monte Carlo error matters


def _variance(influence: np.ndarray) -> float:
    """Of an estimate that the mean of this (chain, draw) series moves by as much."""
    return float(influence.var() / series_ess(influence))


@np.errstate(all="ignore")
def _leave_one_out(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From log likelihoods by (observation, draw): the predictive density without each, that with
    it, and Pareto k, by row; and the influence of each draw on the sum of the reliable ones."""
    count, least = logs.shape[1], logs.min(axis=1)
    weights = np.exp(np.maximum(least[:, None] - logs, -700))
    body = count - tail_length(count)
    ordered = np.partition(weights, body - 1, axis=1)
    largest = np.log(np.sort(ordered[:, body - 1 :], axis=1))
    tails, k = smooth_tails(largest)
    # A raw weight times its likelihood is the same for every draw.
    above = body + np.exp(tails - largest[:, 1:]).sum(axis=1)
    below = ordered[:, :body].sum(axis=1) + np.exp(tails).sum(axis=1)
    found = least + np.log(above / below), least + np.log((1 / weights).mean(axis=1)), k
    return np.array(found), ((k <= pareto_limit(count)) / weights.mean(axis=1)) @ weights


@np.errstate(all="ignore")
def _predicted(logs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Likewise: the log of the mean likelihood and its effective draws; and the influence."""
    top = np.fmax(logs.max(axis=1), -1e300)
    weights = np.exp(logs - top[:, None])
    means = weights.mean(axis=1)
    effective = np.nan_to_num(weights.sum(axis=1) ** 2 / np.vecdot(weights, weights))
    influence = np.where(effective >= _FEW, 1 / means, 0.0) @ weights
    return np.array([top + np.log(means), effective]), influence


def _ladder(logs: dict[float, np.ndarray], at: Callable[[float], np.ndarray]) -> Estimate:
    """The log predictive density of an observation. `logs` has its log likelihood among the draws
    of the posteriors that give it weights 0 and 1, and `at` finds that for another weight."""
    while True:
        pairs = list(pairwise(sorted(logs)))
        steps = [
            bridged((b - a) * logs[b], (b - a) * logs[a], series_ess, series_ess) for a, b in pairs
        ]
        poor = [pair for pair, s in zip(pairs, steps) if s.doubt or not s.error < _STEP_ERROR]
        if not poor or len(logs) >= _RUNGS:
            # Neighbouring steps share draws, which at most doubles the variance.
            variance = min(len(steps), 2) * sum(step.error**2 for step in steps)
            doubt = max(step.doubt for step in steps)
            return Estimate(sum(step.value for step in steps), variance**0.5, doubt)
        # Halfway by the Fisher metric, if one over the spread is linear in the weight.
        first, second = (np.std(logs[w], where=np.isfinite(logs[w])) ** 0.5 for w in poor[0])
        share = np.clip(np.nan_to_num(second / (first + second), nan=0.5), 1e-3, 0.9)
        weight = float(poor[0][0] + share * (poor[0][1] - poor[0][0]))
        logs[weight] = at(weight)


class _Run:
    """The estimates so far, for the draws of `fit`."""

    def __init__(self, fit: Fit, sites: Collection[str] | None, seed: int, draws: int) -> None:
        self.fit, self.seed, self._draws = fit, seed, draws
        self.observations = Observations(fit.source.get().model, fit.positions, sites)
        self.pointwise = np.full(self.observations.size, np.nan)
        self.findings = labelled("The fit", (f for f in fit.findings if f.is_warning))
        for name in self.observations.unlabelled:
            text = f"The factor '{name}' has no label and hardly any data, so it counts as a prior."
            self.findings.append(decision("factor_as_prior", text, [name]))
        self.variance, self.refitted, self.doubted = 0.0, list[int](), list[int]()

    @cached_property
    def sampled(self) -> Fit:
        """The fit, or a NUTS fit in place of one that has no chains to go on."""
        if self.fit.sampler is not None:
            return self.fit
        return nuts(self.fit.source.get(), self.seed, Settings(), progress=False)

    @cached_property
    def refits(self) -> Refits:
        return Refits(self.sampled, self.seed, self._draws)

    def over_draws(
        self,
        reduce: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        positions: np.ndarray,
        numbers: np.ndarray,
        left_out: bool,
    ) -> tuple[np.ndarray, float]:
        """What `reduce` finds for these observations, and the variance of its sum."""
        kept = self.observations.kept(numbers) if left_out else {}
        places, found, influence = [], list[np.ndarray](), np.zeros(positions.shape[:2])
        for own, matrix, columns in self.observations.blocks(positions, numbers, kept):
            chunks = np.array_split(columns, -(-columns.size // max(_CHUNK // len(matrix), 1)))

            def reduced(chunk: np.ndarray, matrix: np.ndarray = matrix) -> tuple[np.ndarray, ...]:
                return reduce(np.ascontiguousarray(matrix.take(chunk, axis=1).T))

            parts, series = zip(*in_parallel(reduced, chunks))
            places.append(own)
            found += parts
            influence += np.sum(series, axis=0).reshape(influence.shape)
        return np.hstack(found)[:, np.argsort(np.concatenate(places))], _variance(influence)

    def refit(self, what: str, left_out: np.ndarray, extra: tuple | None = None) -> Refit:
        try:
            found = self.refits(self.observations.kept(left_out), extra)
        except Error as error:
            raise type(error)(f"Without {what}: {error}") from None
        said = {finding.code for finding in self.findings}
        self.findings += labelled(
            f"Without {what}", (f for f in found.findings if f.code not in said)
        )
        return found

    def bridge(self, number: int, left_out: np.ndarray, ends: dict[float, np.ndarray]) -> None:
        """Estimate one observation's density anew, given all but those `left_out`. `ends` has any
        draws that are at hand, by its weight."""
        observations, kept = self.observations, self.observations.kept(left_out)
        node, what = observations.node(number, kept), f"'{observations.name(number)}'"

        def at(weight: float) -> np.ndarray:
            if weight not in ends:
                ends[weight] = self.refit(what, left_out, (node, weight) if weight else None)[0]
            return observations.logs(ends.pop(weight), number, kept)

        found = _ladder({weight: at(weight) for weight in (0.0, 1.0)}, at)
        self.pointwise[number], self.variance = found.value, self.variance + found.error**2
        self.refitted.append(number)
        self.doubted += [number] * bool(found.doubt)

    def _about(self, numbers: Collection[int]) -> tuple[str, list[str]]:
        """Their names, and their sites."""
        ordered = sorted(numbers)
        shown = ordered if len(ordered) <= 9 else [*ordered[:8], ordered[-1]]
        sites = [site for number in shown for site in self.observations.locate(number)[0].sites]
        return listed(map(self.observations.name, shown)), sites

    def _checks(self, missed: np.ndarray, remedy: str, se: float) -> list[Finding]:
        findings = []
        if count := len(self.refitted):
            names, sites = self._about(self.refitted)
            text = f"Refitted for {count} influential observation{'s' * (count > 1)}: {names}."
            findings.append(decision("refitted", text, sites, observations=count))
        if count := len(unreliable := [*missed, *self.doubted]):
            names, sites = self._about(unreliable)
            text = (
                f"The predictive density of {count:,} of {self.pointwise.size:,} observations "
                f"rests on a few draws, so the total may be off: {names}. {remedy}"
            )
            findings.append(warning("unreliable_elpd", text, sites, observations=count))
        elif not (error := self.variance**0.5) <= _NOISY * max(se, 1):
            text = (
                f"The Monte Carlo error of the total, {error:.2g}, is large beside its standard "
                f"error of {se:.2g}. Ask for more `draws`."
            )
            findings.append(warning("noisy_elpd", text, mcse=error))
        return findings

    def result(
        self,
        fitted: np.ndarray,
        missed: np.ndarray,
        remedy: str,
        groups: np.ndarray | None = None,
        **details: np.ndarray,
    ) -> CrossValidation:
        """`fitted` are the densities given all the data, and `missed` the numbers of those
        observations which needed a refit that they did not get."""
        observations, se = self.observations, standard_error(self.pointwise, groups)
        parts = [(part.sites, part.shape, part.elements) for part in observations.parts]
        return CrossValidation(
            self.pointwise, se, self.variance**0.5, float(np.sum(fitted - self.pointwise)),
            np.array(sorted(self.refitted), int), self.seed,
            self.findings + self._checks(missed, remedy, se), self.fit.positions[..., 0].size,
            parts, {sites[0]: self.fit.labels.get(sites[0], []) for sites, *_ in parts},
            observations.values(), **details,
        )  # fmt: skip


def loo(fit: Fit, sites: Collection[str] | None, refits: int | None, seed: int) -> CrossValidation:
    run = _Run(fit, sites, seed, _REFIT_DRAWS)
    run.observations.require_apart()
    numbers, count = np.arange(run.pointwise.size), fit.positions[..., 0].size
    found, variance = run.over_draws(_leave_one_out, fit.positions, numbers, False)
    run.pointwise, fitted, k = found
    # Draws that were resampled carry the error of those that they were taken from, too.
    run.variance = variance * (1 if fit.pareto_k is None else 2)
    k[run.observations.at_walls(fit.positions)] = np.inf
    failed = np.flatnonzero(~(k <= pareto_limit(count)))
    failed = failed[np.argsort(-k[failed], kind="stable")]
    if refits is None:
        refits = run.refits.budget if failed.size else 0
    for number in failed[:refits]:
        run.bridge(number, numbers[[number]], {1.0: run.sampled.positions})
    remedy = f"Use `bj.kfold(fit)`, or allow more refits with `refits={failed.size}`."
    return run.result(fitted, failed[refits:], remedy, influence=k)


def dealt(groups: np.ndarray, count: int) -> np.ndarray:
    """A fold for each observation, the same within a group. The order is shuffled in one fixed way,
    whatever the seed, so that models of the same data get the same folds."""
    sizes = np.bincount(groups)
    order = np.random.default_rng(0).permutation(len(sizes))
    order = order[np.argsort(-sizes[order], kind="stable")][: np.count_nonzero(sizes)]
    # Back and forth, so that the folds are about equal.
    turns, places = np.divmod(np.arange(len(order)), count)
    folds = np.zeros(len(sizes), int)
    folds[order] = np.where(turns % 2, count - 1 - places, places)
    return folds[groups]


def _split(
    observations: Observations, folds: int | np.ndarray, groups: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """The fold and the group of each observation."""
    groups = None if groups is None else observations.by_observation("groups", groups)
    if isinstance(folds, int):
        folds = dealt(np.arange(observations.size) if groups is None else groups, folds)
        observations.require_apart(groups)
    else:
        folds = np.unique(observations.by_observation("folds", folds), return_inverse=True)[1]
        # Two rows may share a fold by chance, but then few of the others that follow it do.
        observations.require_apart(folds if np.mean(np.diff(folds) == 0) > 0.75 else None)
    if not folds.any():
        raise Error("All the observations are in one fold or group, so none would be left to fit.")
    return folds, groups


def kfold(
    target: SiteTarget,
    fit: Fit | None,
    folds: int | np.ndarray,
    groups: np.ndarray | None,
    sites: Collection[str] | None,
    draws: int,
    seed: int,
) -> CrossValidation:
    """An array of `folds` or `groups` holds codes from zero. `fit` is by NUTS."""
    if fit is None:  # Refuse before the fit, rather than after.
        trials = [[nudged(target.model.layout.prior_box[0], size) for size in (0.1, -0.3)]]
        _split(Observations(target.model, np.array(trials), sites), folds, groups)
    run = _Run(fit or nuts(target, seed, Settings()), sites, seed, draws)
    folds, groups = _split(run.observations, folds, groups)
    fit, numbers = run.fit, np.arange(run.pointwise.size)
    missed, budget = [], run.refits.budget
    for fold in range(total := folds.max() + 1):
        own = numbers[folds == fold]
        refit = run.refit(f"fold {fold}", own)
        positions = run.refits.redrawn(refit)
        (run.pointwise[own], effective), variance = run.over_draws(_predicted, positions, own, True)
        run.variance += variance
        failed = own[np.argsort(effective)[: np.count_nonzero(effective < _FEW)]]
        allowed = (budget - len(run.refitted)) // min(total - fold, 4)
        for number in failed[:allowed]:
            run.bridge(number, own, {0.0: refit.positions})
        missed += [*failed[allowed:]]
    thinned = fit.positions[:, :: max(fit.positions[..., 0].size // _FITTED_DRAWS, 1)]
    fitted = run.over_draws(_predicted, thinned, numbers, False)[0][0]
    return run.result(fitted, np.array(missed), "Ask for more `draws`.", groups, folds=folds)
