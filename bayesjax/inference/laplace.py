"""Laplace's approximation, at the joint mode or with random effects integrated out."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np

from bayesjax.approximate import hyperparameters, importance
from bayesjax.approximate.integration import Drawn
from bayesjax.core import policy
from bayesjax.core.density import log_window
from bayesjax.core.findings import Finding, decision, warning
from bayesjax.frontend.layout import Layout
from bayesjax.inference.failures import names_of
from bayesjax.inference.hierarchies import latent_field
from bayesjax.inference.optimisation import MAX_STEPS, make_mode, search, with_factor
from bayesjax.inference.undefined import check_origin, first_origin
from bayesjax.optimize.outcome import Verdict, log_density_by_rows
from bayesjax.optimize.search import make_solver
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode, require_dense
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import ConvergenceError, Error, ModelError
from bayesjax.runtime.options import (
    Stream,
    stream,
)

DRAWS = 4000
_CHECK_DRAWS = (400, 4000)  # the fewest that can estimate Pareto k, and the most that are useful
_NODES = (250, 4000)  # the fewest and the most at which to integrate over hyperparameters
_FAR_TAILS = 0.02  # the share of the points around a mode that may have no density
_SHIFT = 0.5  # standard deviations by which a mean must be wrong to deserve a warning


@np.errstate(all="ignore")
def check_gaussian(
    layout: Layout, weights: importance.Weights, positions: np.ndarray, name: str = "Laplace"
) -> list[Finding]:
    shifts = importance.shifts(weights, positions)
    if not weights.reliable:
        moved = np.abs(weights.weights @ (positions - positions.mean(axis=0)))
        worst = int(np.argmax(moved / positions.std(axis=0)))
        k, size = weights.pareto_k, weights.effective_size
        text = (
            f"The {name} approximation cannot be trusted: the posterior is far from that Gaussian, "
            f"notably in '{layout.name(worst)}' (Pareto k {k:.2f}; {size:.0f} of {len(positions)} "
            "draws are effective). Run `bj.nuts(posterior)` instead."
        )
        return [warning("far_from_gaussian", text, layout.sites(worst), pareto_k=k, ess=size)]
    if (shift := shifts.max()) > _SHIFT:
        worst = int(shifts.argmax())
        text = (
            f"The {name} approximation misplaces '{layout.name(worst)}' by at least {shift:.1f} "
            "standard deviations. Use `fit.corrected()`, or run `bj.nuts(posterior)`."
        )
        return [warning("wrong_mean", text, layout.sites(worst), shift=shift)]
    return []


def _undefined_among(
    target: SiteTarget, positions: np.ndarray, failed: np.ndarray
) -> list[Finding]:
    """A warning if the density is NaN at more of the positions than the far tails account for."""
    if failed.mean() < _FAR_TAILS:
        return []
    origin = first_origin(target, positions[failed])
    return check_origin(origin, f"at up to {failed.mean():.0%} of the points that were tried")


def expansion(target: SiteTarget, seed: int, init: Init) -> Mode:
    """The mode of the unconstrained density, with the factor of its covariance."""
    layout = target.layout
    require_dense(layout.size)
    found = search(target, make_solver(target.density, target.hints, "auto", MAX_STEPS), init, seed)
    best = found.best
    if best.verdict is Verdict.WALL or (best.verdict is Verdict.KINK and not best.definite):
        raise ConvergenceError(
            f"Laplace's method does not apply: the mode of {names_of(layout, best)} is on a "
            f"{best.verdict.name.lower()} of the density, where the gradient is not zero and the "
            "Hessian says nothing of the spread. Run `bj.nuts(posterior)` instead.",
            layout.constrain(best.position),
        )
    return make_mode(target, replace(found, best=with_factor(target, best)), True, seed)


def _gaussian(target: SiteTarget, seed: int, draws: int, init: Init) -> Fit:
    density = target.density
    log_density_by_rows(density)  # compiles during the search
    mode = expansion(target, seed, init)
    assert mode.factor is not None
    checked = policy.evaluations(density, 2, *_CHECK_DRAWS)
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    noise = rng.standard_normal((max(draws, checked), density.size))
    positions = mode.position + noise @ mode.factor.T
    density = density.around(target.layout.centres(mode.position))
    ratios = importance.log_ratios(density, mode.position, mode.factor, positions[:checked])
    weights = importance.weigh(ratios)
    findings = mode.findings + _undefined_among(target, positions[:checked], np.isinf(ratios))
    findings += check_gaussian(target.layout, weights, positions[:checked])
    positions = positions[None, :draws]
    return Fit(
        target.model.draws_at(positions, stream(seed, Stream.DISCRETE)), "laplace", seed, findings,
        positions, mode.labels, mode.source, mode, pareto_k=weights.pareto_k,
        log_ratios=ratios[:draws],
    )  # fmt: skip


def _integrated(
    target: SiteTarget, marginal: MarginalTarget, seed: int, draws: int, init: Init
) -> Fit:
    marginal, init = marginal.started(init)
    affordable = policy.evaluations(marginal.density, 1, *_NODES)
    each = max(1, round(draws / affordable))
    nodes = max(-(-draws // each), _NODES[0])
    marginal.evaluator  # noqa: B018  (compiles at the same time as the drawer)
    marginal.drawer(each)
    if not marginal.joint.structure.quadratic:
        marginal.skewness()
    mode = expansion(marginal, seed, init)
    assert mode.factor is not None
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    drawer, centres = marginal.drawer(each, mode.position), marginal.layout.centres(mode.position)

    def within_a_turn(outer: np.ndarray, noise: np.ndarray) -> Drawn:
        drawn = drawer.call(outer, noise)
        return drawn._replace(marginal=drawn.marginal + log_window(outer, centres))

    found = hyperparameters.integrate(
        rng, drawer._replace(call=within_a_turn), mode.position, mode.factor, (nodes, draws)
    )
    undefined = _undefined_among(marginal, found.nodes, found.failed)
    findings = mode.findings + (undefined or _inner_failures(marginal, found))
    if not found.weights.reliable:
        findings += check_gaussian(marginal.layout, found.weights, found.nodes)
    else:
        outer = found.nodes[importance.resample(rng, found.weights.weights, nodes)]
        findings += marginal.check_gaussians(outer, rng, drawer)
    positions = found.positions[None]
    return Fit(
        target.model.draws_at(positions, stream(seed, Stream.DISCRETE)), "marginal laplace", seed,
        findings, positions, mode.labels, Source(target), mode,
        pareto_k=found.weights.pareto_k, log_ratios=found.log_ratios,
        integrated=marginal.integrated,
    )  # fmt: skip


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


def _hierarchical(target: SiteTarget, seed: int, draws: int, init: Init) -> Fit:
    """With the fixed effects among the integrated sites, or else without them, or else with
    none."""
    fits: list[Fit] = []
    reasons: list[Error] = []
    for sites in dict.fromkeys([tuple(latent_field(target)), tuple(target.effects)]):
        try:
            fits.append(_integrated(target, MarginalTarget(target.model, sites), seed, draws, init))
        except (ModelError, ConvergenceError) as reason:
            reasons.append(reason)
        if fits and not fits[-1].warnings:
            break
    if fits:
        fit = fits[0] if fits[-1].warnings else fits[-1]
        text = f"The model is hierarchical, so {', '.join(fit.integrated)} were integrated out."
        return replace(
            fit, findings=[*fit.findings, decision("marginalised", text, fit.integrated)]
        )
    try:
        fit = _gaussian(target, seed, draws, init)
    except ConvergenceError:
        raise reasons[-1] from None
    text = f"This is a Gaussian at the joint mode of a hierarchical model. {reasons[-1]}"
    return replace(fit, findings=[*fit.findings, warning("joint_mode", text, target.effects)])


def laplace(
    target: SiteTarget, seed: int, draws: int = DRAWS, init: Init = None, marginalize: bool = True
) -> Fit:
    target.model.require_priors()
    if not (target.integrated or target.effects):
        require_dense(target.size)
    target.model.require_room(draws)
    if target.integrated:
        return _integrated(target, cast(MarginalTarget, target), seed, draws, init)
    if marginalize and target.effects:
        return _hierarchical(target, seed, draws, init)
    return _gaussian(target, seed, draws, init)
