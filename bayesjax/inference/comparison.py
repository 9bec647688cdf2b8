"""Run several methods on one posterior, and draw more where a verdict is too close to call."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from bayesjax.core import policy
from bayesjax.core.findings import Finding, decision, listed, warning
from bayesjax.inference import metropolis, optimisation, variational
from bayesjax.inference.alignment import Alignment, alignment
from bayesjax.inference.exact import exact
from bayesjax.inference.hierarchies import marginalised
from bayesjax.inference.laplace import DRAWS, laplace
from bayesjax.inference.nuts import continued, nuts
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.comparison import (
    Comparison,
    Values,
    diverged_by_chance,
    doubts,
    growth_to_settle,
)
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode
from bayesjax.results.verdicts import CLOSE
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import compile_seconds

DEFAULT = ("map", "laplace", "nuts")
_EXACT_DRAWS = 20_000  # which leave an error of under a hundredth of a standard deviation
_CAUTIOUS = 0.95  # the least target acceptance for a reference that diverged as it ran on
_ENOUGH = 400  # effective draws, which pass the checks of chains

# From how many times its usual draws a method should make, and its last result, to a new one.
type Run = Callable[[int, Any], Any]


class Criteria(NamedTuple):
    """The options of `bj.compare` that concern the verdict."""

    sites: list[str]
    tolerance: tuple[float, float]
    max_growth: int | None


def _for_modes(target: SiteTarget) -> tuple[SiteTarget, list[Finding]]:
    """A hierarchy's joint mode is nobody's estimate, so its effects are integrated out."""
    if target.integrated or not (effects := target.effects):
        return target, []
    try:
        marginal = marginalised(target, effects)
    except Error as reason:
        text = f"This is the joint mode of a hierarchical model. {reason}"
        return target, [warning("joint_mode", text, effects)]
    text = (
        f"The model is hierarchical, so the mode is that of `bj.marginalize(posterior)`, with "
        f"{listed(effects)} integrated out."
    )
    return marginal, [decision("marginalised", text, effects)]


def runs(target: SiteTarget, seed: int, init: Init, progress: bool | None) -> dict[str, Run]:
    """Each method that can be compared, ready to run."""
    for_modes = cache(partial(_for_modes, target))

    def mode(options: optimisation.Options, *_: Any) -> Mode:
        # Minibatches need every site among the coordinates.
        space, notes = (target, []) if options.method == "sgd" else for_modes()
        found = optimisation.find_map(space, seed, options)
        return replace(found, findings=[*found.findings, *notes])

    def gaussian(kind: str, growth: int, _: Any) -> Fit:
        return variational.variational(target, seed, kind, growth * DRAWS, init)

    def walk(kind: str, growth: int, _: Any) -> Fit:
        shape = Settings.chains, growth * Settings.draws
        return metropolis.metropolis(target, seed, kind, shape, init)

    def chains(growth: int, last: Fit | None) -> Fit:
        draws = growth * Settings.draws
        if last is None:
            return nuts(target, seed, Settings(draws=draws), init, progress)
        longer = continued(last, Settings(draws=draws - last.positions.shape[1]), progress)
        if diverged_by_chance(longer, growth):
            return longer
        # Only a fresh run can take smaller steps, and left alone it would repeat these chains.
        assert longer.diagnostics is not None
        accept = max(_CAUTIOUS, (1 + longer.diagnostics.target_accept) / 2)
        return nuts(target, seed, Settings(draws=draws, target_accept=accept), init, progress)

    options = optimisation.Options(init=init)
    modes = {"map": options, "mle": options._replace(prior=False)}
    modes |= {name: options._replace(method=name) for name in optimisation.METHODS[1:]}
    found: dict[str, Run] = {name: partial(mode, own) for name, own in modes.items()}
    found["laplace"] = lambda growth, _: laplace(target, seed, growth * DRAWS, init, effort=growth)
    found |= {kind: partial(gaussian, kind) for kind in variational.METHODS}
    found |= {kind: partial(walk, kind) for kind in metropolis.METHODS}
    found["variational"] = found[variational.METHODS[0]]
    found["metropolis"] = found[metropolis.METHODS[0]]
    found["nuts"] = chains
    found["exact"] = lambda growth, _: exact(target.model, seed, growth * _EXACT_DRAWS)
    return found


def _standard_errors(mode: Mode) -> Values:
    try:
        return mode.standard_errors
    except Error:  # The estimates can still be judged.
        return {name: np.full(value.shape, np.nan) for name, value in mode.params.items()}


def _fitted(runs: Mapping[str, Run], methods: Collection[str], **fields: Any) -> Comparison:
    """The time of a mode includes that of its standard errors, since those are judged too."""
    results: dict[str, Any] = {}
    failures: dict[str, str] = {}
    seconds: dict[str, tuple[float, float]] = {}
    errors: dict[str, Values] = {}

    def run(method: str, needed: bool = False) -> None:
        began, compiled = time.perf_counter(), compile_seconds()
        try:
            results[method] = runs[method](1, None)
        except Error as error:
            if needed:
                raise
            failures[method] = str(error)
        if isinstance(results.get(method), Mode):
            errors[method] = _standard_errors(results[method])
        compiling = compile_seconds() - compiled
        seconds[method] = (compiling, time.perf_counter() - began - compiling)

    run("exact")
    reference = "exact" if results else "nuts"
    order = list(dict.fromkeys([*methods, reference]))
    for method in order:
        if method != "exact":
            run(method, needed=method == reference)
    tables = [{m: table[m] for m in order if m in table} for table in (results, failures, seconds)]
    return Comparison(*tables, reference=reference, standard_errors=errors, **fields)  # type: ignore


def _aligned(found: Comparison, labels: Alignment | None, methods: Collection[str]) -> Comparison:
    """With the results of these methods aligned."""
    if labels is None:
        return found
    aligned, errors, checks = dict(found.aligned), dict(found.standard_errors), found.checks
    for method in methods:
        if isinstance(result := found.results[method], Mode):
            aligned[method], errors[method] = labels.mode(result, errors[method])
            continue
        aligned[method], positions = labels.draws(result)
        if method == found.reference:
            checks = labels.findings(result, aligned[method], positions)
    return replace(found, aligned=aligned, standard_errors=errors, checks=checks)


def _affordable_growth(target: SiteTarget, reference: Fit) -> int:
    values = sum(array.size for array in reference.draws.values())
    if reference.diagnostics is None:
        return policy.growth_of_draws(values)
    sampling = reference.sample_stats["n_steps"].sum() * reference.diagnostics.thinning
    return policy.growth_of_draws(values, sampling * policy.gradient_cost(target.density))


def _to_mix(found: Comparison, most: int) -> dict[str, int]:
    """A doubling, if aligned chains fail only for being short. NUTS would have run on by itself,
    had their labels not made that look hopeless."""
    so_far = found.growth.get(found.reference, 1)
    failed = {finding.code: finding.numbers for finding in doubts(found)}
    is_short = found.aligned and failed and failed.keys() <= {"low_ess", "high_r_hat"}
    room, size = most // so_far, failed.get("low_ess", {}).get("ess", _ENOUGH)
    return {found.reference: 2 * so_far} if is_short and room > 1 and room * size > _ENOUGH else {}


def _settled(
    found: Comparison, runs: Mapping[str, Run], labels: Alignment | None, most: int, to_mix: int
) -> Comparison:
    """With more draws of the reference and of each undecided method, for as long as up to `most`
    times the usual number promises to decide one; or up to `to_mix` times, to pass the checks."""
    while True:
        began = time.perf_counter()
        close = [method for method, verdict in found.verdicts.items() if verdict == CLOSE]
        if not (growth := growth_to_settle(found, close, most) or _to_mix(found, to_mix)):
            return found
        try:
            longer = {m: runs[m](times, found.results[m]) for m, times in growth.items()}
        except Error:  # as for want of memory
            return found
        found = replace(
            found, results={**found.results, **longer}, growth={**found.growth, **growth},
            extra_seconds=found.extra_seconds + time.perf_counter() - began,
        )  # fmt: skip
        found = _aligned(found, labels, longer)


def compare(
    target: SiteTarget, runs: Mapping[str, Run], methods: Collection[str], criteria: Criteria
) -> Comparison:
    latents = [site.name for site in target.model.trace.latents]
    found = _fitted(
        runs, methods, sites=criteria.sites, tolerance=criteria.tolerance, latents=latents
    )
    reference = found.results[found.reference]
    labels = alignment(target, reference)
    most = criteria.max_growth or _affordable_growth(target, reference)
    to_mix = criteria.max_growth or max(most, Settings.max_thinning)
    return _settled(_aligned(found, labels, found.results), runs, labels, most, to_mix)
