"""Laplace's approximation, at the joint mode or with random effects integrated out."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from numpyro.distributions.transforms import OrderedTransform

from bayesjax.approximate import accuracy, hyperparameters, importance
from bayesjax.approximate.importance import Estimator, Sample, Weights
from bayesjax.approximate.levels import Levels
from bayesjax.approximate.matching import matched
from bayesjax.core import policy
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding, decision, listed, warning
from bayesjax.core.gaussian import Gaussian
from bayesjax.frontend.layout import Layout
from bayesjax.inference.failures import names_of
from bayesjax.inference.hierarchies import gaussian_block, latent_field
from bayesjax.inference.modes import within_a_turn
from bayesjax.inference.optimisation import MAX_STEPS, make_mode, search, with_factor
from bayesjax.inference.quick_mode import quick_survey
from bayesjax.inference.undefined import check_origin, first_origin
from bayesjax.optimize.outcome import Verdict
from bayesjax.optimize.search import make_solver
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.quantities import Quantities
from bayesjax.posterior.target import Init, ModelTarget, SiteTarget
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode, require_dense
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import ConvergenceError, Error, ModelError
from bayesjax.runtime.execution import in_parallel
from bayesjax.runtime.options import Stream, stream

DRAWS = 4000
_CHECK_DRAWS = (400, 4000)  # the fewest that can estimate Pareto k, and the most that are useful
_NODES = (250, 4000)  # the fewest and the most at which to integrate over hyperparameters
_SECONDS = 0.15  # for the nodes beyond the fewest
_ROUND = 2000  # nodes at a time, at most
_FAR_TAILS = 0.02  # the share of the points around a mode that may have no density
_FEW = 100  # effective draws, below which they cannot estimate their own noise
_COLUMNS = 32  # quantities whose draws fit the cache
_CLOSE_CALL = 4  # how many times its usual draws the check may take
USE_NUTS = "Run `bj.nuts(posterior)` instead."
_CORRECT = "Use `fit.corrected()`, or run `bj.nuts(posterior)`."


@np.errstate(all="ignore")
def check_weights(
    layout: Layout, weights: Weights, points: np.ndarray, name: str = "Laplace"
) -> list[Finding]:
    if weights.reliable:
        return []
    moved = np.abs(weights.weights @ (points - points.mean(axis=0)))
    worst = int(np.argmax(moved / points.std(axis=0)))
    k, size = weights.pareto_k, weights.effective_size
    text = (
        f"The {name} approximation cannot be trusted: the posterior is far from that Gaussian, "
        f"notably in '{layout.name(worst)}' (Pareto k {k:.2f}; {size:.0f} of {len(points)} "
        f"draws are effective). {USE_NUTS}"
    )
    return [warning("far_from_gaussian", text, layout.sites(worst), pareto_k=k, ess=size)]


def _few_decide(quantities: Quantities, column: int, weights: Weights, name: str) -> list[Finding]:
    (site, quantity), size = quantities.name(column), weights.effective_size
    text = (
        f"The {name} approximation cannot be trusted: a few points decide its estimate of "
        f"{quantity}, as when a tail is long ({size:.0f} of {len(weights.weights)} are "
        f"effective). {USE_NUTS}"
    )
    return [warning("long_tail", text, [site], ess=size)]


def _check_probes(
    quantities: Quantities, probed: accuracy.Probed, weights: Weights, name: str
) -> list[Finding]:
    """The `weights` are those of the first points, and show what a correction would achieve."""
    reference, errors = probed.reference, probed.errors
    if not (found := quantities.findings(errors, name, _CORRECT)):
        vague = np.flatnonzero(probed.is_vague)
        return _few_decide(quantities, vague[0], weights, name) if vague.size else []
    corrected = np.pad(weights.weights, (0, len(reference.weights) - len(weights.weights)))
    if np.all(np.abs(reference.errors(corrected)) < accuracy.LIMITS):
        return found
    (finding,) = quantities.findings(errors, name, USE_NUTS)
    text = f"The posterior has mass that the Gaussian's draws do not reach. {finding.text}"
    return [warning("long_tail", text, finding.sites, **finding.numbers)]


def check_gaussian(
    space: SiteTarget,
    rng: np.random.Generator,
    pair: tuple[Gaussian, Estimator],
    counts: tuple[int, int],
    name: str = "Laplace",
) -> tuple[Sample, Weights, list[Finding]]:
    """Draws of a Gaussian, their weights, and what is wrong with it in place of a target.

    `counts` are the draws to begin with, and those that it takes to say that no correction could
    help. They double until the verdict is clear of its noise.
    """
    (gaussian, estimator), (first, full) = pair, counts
    quantities = Quantities(space.model.layout)
    sample = importance.evaluated(estimator, *gaussian.sample(rng, first))
    probe = accuracy.Prober(rng, pair, sample, quantities)
    while True:
        count, weights = len(sample.points), importance.weigh(sample.log_ratios[:full])
        if count >= full and not weights.reliable:
            return sample, weights, check_weights(space.layout, weights, sample.points[:full], name)
        if count >= full or weights.are_even:
            findings = _check_probes(quantities, probed := probe(sample), weights, name)
            is_early = count < full and any(f.code == "long_tail" for f in findings)
            if (probed.is_clear and not is_early) or count >= _CLOSE_CALL * full:
                return sample, weights, findings
        sample = sample.joined(importance.evaluated(estimator, *gaussian.sample(rng, count)))


def _undefined_among(
    target: SiteTarget, positions: np.ndarray, failed: np.ndarray
) -> list[Finding]:
    """A warning if the density is NaN at more of the positions than the far tails account for."""
    if failed.mean() < _FAR_TAILS:
        return []
    origin = first_origin(target, positions[failed])
    return check_origin(origin, f"at up to {failed.mean():.0%} of the points that were tried")


def expansion(target: SiteTarget, seed: int, init: Init) -> tuple[Mode, Gaussian]:
    """The mode of the unconstrained density, and the Gaussian there."""
    layout = target.layout
    require_dense(layout.size)
    if (found := quick_survey(target, init, seed)) is None:
        solver = make_solver(target.density, target.hints, "auto", MAX_STEPS)
        found = search(target, solver, init, seed)
    best = found.best
    if best.verdict is Verdict.WALL or (best.verdict is Verdict.KINK and not best.definite):
        raise ConvergenceError(
            f"Laplace's method does not apply: the mode of {names_of(layout, best)} is on a "
            f"{best.verdict.name.lower()} of the density, where the gradient is not zero and the "
            "Hessian says nothing of the spread. Run `bj.nuts(posterior)` instead.",
            layout.constrain(best.position),
        )
    mode = make_mode(target, replace(found, best=with_factor(target, best)), True, seed)
    return mode, Gaussian(mode.position, Dense(mode.factor))


def _gaussian(target: SiteTarget, seed: int, draws: int, init: Init) -> Fit:
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    estimator = target.estimator(rng)  # compiles during the search
    mode, gaussian = expansion(target, seed, init)
    estimator = within_a_turn(estimator, target.layout.centres(mode.position))
    full = policy.evaluations(target.density, 1.6, *_CHECK_DRAWS)
    counts = min(full, importance.CHECKED), full
    sample, weights, doubts = check_gaussian(target, rng, (gaussian, estimator), counts)
    ratios, rest = sample.log_ratios, gaussian.sample(rng, max(draws - len(sample.points), 0))[0]
    findings = mode.findings + _undefined_among(target, sample.points, np.isinf(ratios)) + doubts
    positions = np.concatenate([sample.points[:draws], rest])[None]
    return Fit(
        target.model.draws_at(positions, stream(seed, Stream.DISCRETE)), "laplace", seed, findings,
        positions, mode.labels, mode.source, mode, pareto_k=weights.pareto_k,
        log_ratios=ratios[:draws],
    )  # fmt: skip


def _ordered_runs(layout: Layout) -> list[np.ndarray]:
    """The coordinates of each ordered vector."""
    runs: list[np.ndarray] = []
    for site in layout.trace.latents:
        transform = getattr(site.transform, "base_transform", site.transform)
        if isinstance(getattr(transform, "parts", [transform])[0], OrderedTransform):
            own = np.flatnonzero(layout.coordinates_of([site.name]))
            runs += [*own.reshape(-1, site.position.shape[-1])] if own.size else []
    return runs


def _around(
    marginal: MarginalTarget, seed: int, init: Init
) -> tuple[Mode | None, Gaussian, list[Finding]]:
    """The Gaussian from which the nodes start, and its mode. Where effects that multiply the
    integrated ones remain, a mode would lie in or near their funnel, so it has none."""
    if marginal.effects and gaussian_block(ModelTarget(marginal.model)):
        rng, slopes = np.random.default_rng(stream(seed, Stream.SEARCH)), marginal.evaluator.slopes
        start = marginal.placed(init, marginal.hints.centre)[0]
        if gaussian := matched(rng, slopes(True), start):
            return None, gaussian, [*marginal.model.findings, *marginal.check_mode(gaussian.mean)]
    mode, gaussian = expansion(marginal, seed, init)
    return mode, gaussian, mode.findings


def _integrated(
    target: SiteTarget, marginal: MarginalTarget, seed: int, draws: int, init: Init, effort: int
) -> Fit:
    marginal, init = marginal.started(init)
    seconds = _SECONDS / (10 if marginal.unbounded else 1)  # Most draws may be rejected.
    affordable = effort * policy.evaluations(marginal.density, seconds, *_NODES)
    each = max(1, round(draws / min(affordable, _ROUND)))
    nodes = max(-(-draws // each), _NODES[0])
    counts = nodes, nodes * max(round(min(affordable, draws) / nodes), 1)
    marginal.drawer(each)  # compiles during the search
    mode, gaussian, findings = _around(marginal, seed, init)
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    drawer, centres = marginal.drawer(each, gaussian), marginal.layout.centres(gaussian.mean)
    if marginal.unbounded:
        if (bounded := drawer.bounded(rng, gaussian.mean)) is None:
            raise ConvergenceError(
                f"Laplace's method does not apply: {listed(marginal.unbounded)} would lie almost "
                f"wholly beyond the bounds of the prior. Widen them, or use `bj.nuts`.",
                marginal.layout.constrain(gaussian.mean),
            )
        drawer = bounded
    estimator = within_a_turn(partial(drawer.draw, rng), centres)
    quantities = Quantities(marginal.layout)
    levels = Levels(gaussian, _ordered_runs(marginal.layout))
    found = hyperparameters.integrate(rng, estimator, levels, quantities, counts)
    undefined = _undefined_among(marginal, found.nodes, found.failed)
    findings = findings + (undefined or _inner_failures(marginal, found))
    typical = found.nodes[importance.resample(rng, found.weights.weights, nodes)]
    doubts, tilt = check_weights(marginal.layout, found.weights, found.nodes), None
    if not doubts:
        doubts, tilt = marginal.examined(typical, rng, drawer)
    if tilt:
        found = found.tilted(tilt(found.nodes))
    positions, ratios = found.resampled(rng, draws)
    findings += (
        doubts
        or _check_nodes(quantities, found)
        or _check_effects(target.model.layout, positions, ratios)
        or marginal.check_strays(drawer, positions, ratios)
    )
    positions = positions[None]
    return Fit(
        target.model.draws_at(positions, stream(seed, Stream.DISCRETE)), "marginal laplace", seed,
        findings, positions, target.model.labels, Source(target), mode,
        pareto_k=found.weights.pareto_k, log_ratios=ratios,
        integrated=marginal.integrated,
    )  # fmt: skip


def _check_nodes(quantities: Quantities, found: hyperparameters.Integrated) -> list[Finding]:
    if found.noise.max() <= 1:
        return []
    return _few_decide(quantities, int(found.noise.max(axis=0).argmax()), found.weights, "Laplace")


def _check_effects(layout: Layout, positions: np.ndarray, ratios: np.ndarray) -> list[Finding]:
    """Where the effects are few enough, their ratios show what their Gaussians do to every site."""
    quantities = Quantities(layout)
    if not ratios.any() or (weights := importance.weigh(ratios)).effective_size < _FEW:
        return []
    # Resampling repeats some draws, and the copies of one are a single piece of evidence.
    _, first, copies = np.unique(positions.sum(axis=1), return_index=True, return_inverse=True)
    shares, own = np.bincount(copies, weights.weights), np.bincount(copies) / len(copies)
    values = quantities(positions)
    chance = np.sqrt(2 * np.log(len(accuracy.LIMITS) * values.shape[1]))  # the most of noise alone

    def clear_errors(start: int) -> np.ndarray:
        reference = accuracy.Reference(values[first, start : start + _COLUMNS], shares)
        if not np.any(np.abs(errors := reference.errors(own)) > accuracy.LIMITS):
            return 0 * errors
        # A stray draw is an error of this fit and no noise, so the true estimate's is a bound.
        noise = np.fmin(reference.noise(own), reference.noise())
        noise[2:] = np.fmax(noise[2:], np.fmin(reference.tail_noise(own), reference.tail_noise()))
        return np.where(np.abs(errors) > chance * noise, errors, 0)

    errors = np.hstack(in_parallel(clear_errors, range(0, values.shape[1], _COLUMNS)))
    remedy = _CORRECT if weights.reliable else USE_NUTS
    return quantities.findings(errors, "Laplace", remedy)


def _inner_failures(marginal: MarginalTarget, found: hyperparameters.Integrated) -> list[Finding]:
    """A warning if the inner search fails at more nodes than the far tails account for."""
    failed = found.nodes[found.failed]
    if len(failed) < _FAR_TAILS * len(found.nodes):
        return []
    scores = (failed - np.median(found.nodes, axis=0)) / found.nodes.std(axis=0)
    error = marginal.inner_failure(failed[np.sum(scores**2, axis=1).argmin()])
    share = len(failed) / len(found.nodes)
    text = f"The draws leave out {share:.0%} of the points that were tried. {error}"
    return [warning("inner_search_failed", text, marginal.integrated, share=share)] if error else []


def _hierarchical(target: SiteTarget, seed: int, draws: int, init: Init, effort: int) -> Fit:
    """With the fixed effects among the integrated sites, or else without them, or else with
    none. Where effects multiply, a block of them comes before all those."""
    fits: list[Fit] = []
    reasons: list[Error] = []
    block = gaussian_block(target)
    for sites in dict.fromkeys(
        map(tuple, filter(None, [block, latent_field(target), target.effects]))
    ):
        try:
            marginal = MarginalTarget(target.model, sites, rejects=True)
            if not policy.affords_nodes(marginal.density):
                raise ModelError(
                    f"To integrate {listed(sites)} out would leave {marginal.size:,} coordinates, "
                    f"too many for so costly a density. {USE_NUTS}"
                )
            start = target.layout.constrain(np.median(fits[0].positions[0], 0)) if fits else init
            fits.append(_integrated(target, marginal, seed, draws, start, effort))
        except (ModelError, ConvergenceError) as reason:
            reasons.append(reason)
        # A long tail is the hyperparameters' own, whatever else is integrated out.
        if fits and (
            block or all(f.code == "long_tail" for f in fits[-1].findings if f.is_warning)
        ):
            break
    if fits:
        fit = fits[0] if fits[-1].warnings else fits[-1]
        text = f"The model is hierarchical, so {listed(fit.integrated)} were integrated out."
        note = decision("marginalised", text, fit.integrated)
        return replace(fit, findings=[*fit.findings, note])
    if not policy.dense_hessian_at_need(target.density):  # It would take long, only to warn.
        raise reasons[-1]
    try:
        fit = _gaussian(target, seed, draws, init)
    except ConvergenceError:
        raise reasons[-1] from None
    text = f"This is a Gaussian at the joint mode of a hierarchical model. {reasons[-1]}"
    return replace(fit, findings=[*fit.findings, warning("joint_mode", text, target.effects)])


def laplace(
    target: SiteTarget,
    seed: int,
    draws: int = DRAWS,
    init: Init = None,
    marginalize: bool = True,
    effort: int = 1,
) -> Fit:
    """A hierarchy may take `effort` times the usual nodes."""
    target.model.require_priors()
    if not (target.integrated or target.effects):
        require_dense(target.size)
    target.model.require_room(draws)
    if target.integrated:
        return _integrated(target, cast(MarginalTarget, target), seed, draws, init, effort)
    if marginalize and target.effects:
        return _hierarchical(target, seed, draws, init, effort)
    return _gaussian(target, seed, draws, init)
