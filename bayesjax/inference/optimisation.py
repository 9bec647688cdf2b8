"""The search for a mode, and what is said of it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesjax.compiler.minibatches import minibatches
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Role
from bayesjax.graph.mapping import downstream
from bayesjax.inference.failures import failure, names_of, values_of
from bayesjax.inference.hierarchies import check_joint_mode, marginal_advice
from bayesjax.inference.undefined import check_origin, first_origin
from bayesjax.optimize import stochastic
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver, scattered, survey
from bayesjax.optimize.solver import Solver
from bayesjax.posterior.target import Init, SiteTarget, Target
from bayesjax.results.mode import Mode
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import ConvergenceError, Error, ModelError
from bayesjax.runtime.options import Stream, stream

MAX_STEPS = 200
METHODS = ("auto", "newton", "lbfgs", "bfgs", "gd", "sgd")
_EDGE = 700.0  # a logarithm or logit this far out is the edge itself, to within 1e-300
_OBSTACLES = {
    Verdict.KINK: "a kink, where the density has no derivative",
    Verdict.WALL: "a wall where the density drops to zero, so its gradient is not zero",
}


class Options(NamedTuple):
    """Those of `bj.find_map`."""

    method: str = "auto"
    jacobian: bool = False
    init: Init = None
    max_steps: int = MAX_STEPS
    prior: bool = True
    optimizer: Any = None
    batch_size: int = 256


def _require_gradients(target: Target) -> None:
    for name in target.model.compilation.stepwise_sites():
        raise ModelError(
            f"'{name}' reaches the likelihood only through a comparison or by rounding, so its "
            "gradient ignores the data and no mode can be found. Smooth the step, as with "
            "`jax.nn.sigmoid`, make the site discrete, or use `bj.nuts`."
        )


def search(target: Target, solver: Solver, init: Init, seed: int) -> Survey:
    _require_gradients(target)
    rng = np.random.default_rng(stream(seed, Stream.SEARCH))
    return survey(rng, target.hints, solver, *target.placed(init, target.hints.centre))


def with_factor(target: SiteTarget, mode: Outcome) -> Outcome:
    """A mode of the unconstrained density with its dense Hessian, if the search formed none."""
    if not mode.found or mode.factor is not None:
        return mode
    dense = Solver(target.density, target.layout.kinds, "dense", MAX_STEPS)
    exact = (dense.run if mode.verdict is Verdict.MODE else dense.inspect)(mode.position)
    if mode.verdict is Verdict.MODE and not exact.found:
        raise failure(target, exact)
    return replace(mode, factor=exact.factor, history=mode.history + exact.history)


def likelihood(target: SiteTarget) -> SiteTarget:
    """Without priors, but for those of the sites that are integrated or summed out."""
    target.model.require_roles("Maximum likelihood")
    if target.effects and not target.integrated:
        raise ModelError(
            f"Without their prior, {', '.join(map(repr, target.effects))} would not depend on "
            "their scale. Integrate them out: `bj.find_map(bj.marginalize(posterior), "
            "prior=False)`."
        )
    trace = target.model.trace
    kept = {*target.integrated, *(site.name for site in trace.discretes)}
    priors = [t for t in trace.terms if t.role is not Role.LIKELIHOOD and t.name not in kept]
    # A factor that reads an integrated site is that site's prior.
    inner = {site.position for site in trace.latents if site.name in kept}
    names = [t.name for t in priors if not (t.is_factor and downstream([t.elements], inner))]
    return target.with_priors("flat", names)


def _by_minibatches(target: SiteTarget, seed: int, options: Options) -> Survey:
    jacobian, init, max_steps = options.jacobian, options.init, options.max_steps
    size, kinds = target.size, target.layout.kinds
    if target.integrated or not 0 < size <= stochastic.LARGEST:
        raise Error(
            f"method='sgd' is for 1 to {stochastic.LARGEST:,} coordinates, with no site integrated "
            "out. Use method='auto'."
        )
    _require_gradients(target)
    target.model.require_all_rows("method='sgd'")
    density, columns = minibatches(target.model.compilation, options.batch_size)
    density = density.configured(jacobian=jacobian)
    rows = stochastic.Minibatches(density, columns, options.batch_size)
    rng = np.random.default_rng(stream(seed, Stream.SEARCH))
    start, fixed = target.placed(init, target.centre)
    starts = itertools.chain([start], scattered(rng, density, target.hints, start, fixed))
    optimizer = options.optimizer or stochastic.default_optimizer()
    end = stochastic.stochastic_ascent(rng, rows, kinds, starts, optimizer, max_steps)
    if end.verdict is Verdict.SINGULAR:  # Only Newton's method can tell a boundary from a ridge.
        whole = target.density.configured(jacobian=jacobian)
        judged = make_solver(whole, target.hints, "newton", max_steps).run(end.position)
        end = replace(judged, history=end.history + judged.history)
    return Survey(end, [], 1)


def differences(layout: Layout, best: Outcome, other: Outcome) -> tuple[str, list[str]]:
    """The values that most set another mode apart, and their sites."""
    apart = np.abs(best.offsets(other.position)) / best.spread
    furthest = [int(index) for index in np.argsort(-apart)[:3] if apart[index] > 0.1 * apart.max()]
    return values_of(layout, other.position, sorted(furthest)), layout.sites(furthest)


def _check_kind(layout: Layout, mode: Outcome) -> list[Finding]:
    names, sites = names_of(layout, mode), layout.sites(np.flatnonzero(mode.direction))
    if mode.verdict is Verdict.BOUNDARY:
        text = (
            f"The mode has {names} on the boundary of its support, where it has no standard "
            "error; the others' are conditional on it. `bj.nuts` gives its uncertainty."
        )
        return [warning("boundary_mode", text, sites)]
    if mode.verdict in _OBSTACLES:
        text = (
            f"The mode of {names} is on {_OBSTACLES[mode.verdict]}. The Hessian ignores that, so "
            "it gives no valid standard errors. `bj.nuts` gives the uncertainty."
        )
        return [warning("kink_mode" if mode.verdict is Verdict.KINK else "wall_mode", text, sites)]
    return []


def _check_other_modes(layout: Layout, found: Survey) -> list[Finding]:
    modes = [end for end in found.others if end.found]
    if not modes:
        return []
    rival = max(modes, key=lambda end: end.log_density)
    gap = rival.log_density - found.best.log_density
    where, sites = differences(layout, found.best, rival)
    height = f"{'higher' if gap > 0 else 'lower'} by {abs(gap):.3g} in log density"
    text = (
        f"The {found.starts} starts disagreed: there is another mode at {where}, "
        f"{'just as high' if abs(gap) < 1e-3 else height}. `other_modes` lists them, and `init` "
        "selects one."
    )
    return [warning("other_mode", text, sites, log_density_gap=gap, starts=found.starts)]


def check_higher_ends(target: Target, found: Survey) -> list[Finding]:
    """Whether a search that found no mode rose above the best one."""
    best = found.best
    for end in found.others:
        if end.found or not (gap := end.log_density - best.log_density) > 1e-3:
            continue
        if end.verdict is Verdict.BAD_DERIVATIVE and not end.lacks_hessian:
            origin = first_origin(target, [end.position], gradient=True)
            if undefined := check_origin(origin, "where the density is higher than at this mode"):
                return undefined
        where, sites = differences(target.layout, best, end)
        text = (
            "This mode is only local: from another start the density rose higher, without "
            f"reaching a mode, along {names_of(target.layout, end)} ({where}). Check whether the "
            "posterior is proper."
        )
        return [warning("local_mode", text, sites, log_density_gap=gap)]
    return []


def make_mode(target: SiteTarget, found: Survey, jacobian: bool, seed: int) -> Mode:
    """The result of a search, or the error that says why it has none."""
    best, layout = found.best, target.layout
    is_near = best.verdict in (Verdict.MODE, Verdict.UNFINISHED)
    if target.placement.single and is_near and np.isfinite(best.log_density + best.spread.sum()):
        noise = np.random.default_rng(0).standard_normal((8, layout.size))
        steps = noise * best.spread if best.factor is None else noise @ best.factor.T
        target.require_precision(best.position + steps)
    # With the Jacobian, a density that levels out towards a boundary has infinite mass there.
    if not best.found or (jacobian and best.verdict is Verdict.BOUNDARY):
        raise failure(target, best)
    on_boundary = (best.direction != 0) & (best.verdict is Verdict.BOUNDARY)
    position = np.where(on_boundary, _EDGE * best.direction, best.position)
    others = [
        {"params": layout.constrain(end.position), "log_density": end.log_density}
        for end in found.others
        if end.found
    ]
    findings = [
        *target.model.findings, *_check_kind(layout, best), *_check_other_modes(layout, found),
        *check_higher_ends(target, found), *target.check_mode(position),
    ]  # fmt: skip
    kind = "interior" if best.verdict is Verdict.MODE else best.verdict.name.lower()
    return Mode(
        params=target.model.params(target.lift_mode(position)), log_density=best.log_density,
        jacobian=jacobian, position=position, kind=kind,
        method=" then ".join(dict(best.history)), seed=seed, starts=found.starts,
        other_modes=others, findings=findings, steps=best.history, factor=best.factor,
        on_boundary=on_boundary, labels=target.model.labels, source=Source(target),
        integrated=target.integrated,
    )  # fmt: skip


def find_map(target: SiteTarget, seed: int, options: Options) -> Mode:
    target = target if options.prior else likelihood(target)
    if not target.integrated:
        target.model.require_priors()
    (target, init), solver = target.started(options.init), None
    if options.method == "sgd":
        found = _by_minibatches(target, seed, options._replace(init=init))
    else:
        density = target.density.configured(jacobian=options.jacobian)
        solver = make_solver(density, target.hints, options.method, options.max_steps, exact=False)
        found = search(target, solver, init, seed)
    is_joint = target.effects and not target.integrated
    try:
        mode = make_mode(target, found, options.jacobian, seed)
    except ConvergenceError as error:
        if is_joint:
            raise ConvergenceError(f"{error} {marginal_advice(target)}", error.best) from None
        raise
    joint = check_joint_mode(target, solver, found.best) if is_joint else []
    return replace(mode, findings=mode.findings + joint, likelihood_only=not options.prior)
