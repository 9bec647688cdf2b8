"""`nuts`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from numbers import Real

import numpy as np

from bayesjax.api.coordinates import Coordinates
from bayesjax.api.failures import failure, names_of
from bayesjax.api.find_map import Init, differences, make_mode
from bayesjax.api.marginalize import inner_doubt
from bayesjax.api.model import require_posterior
from bayesjax.api.progress import progress_bar
from bayesjax.errors import Error, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.sites import Role
from bayesjax.linalg.factors import Dense
from bayesjax.marginal import Marginal
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.kernel import DEPTH_LIMIT
from bayesjax.mcmc.sampler import Samples, Settings, doubled, sample
from bayesjax.mcmc.scout import LARGEST, Scout
from bayesjax.mcmc.start import Start, choose_start
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver, survey
from bayesjax.options import Stream, checked_names, require_count, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.convergence import ebfmi
from bayesjax.results.diagnostics import Diagnostics, measure, needs_longer, problems
from bayesjax.results.fit import Draws, Fit
from bayesjax.results.mode import axis_labels
from bayesjax.results.storage import Source

CHAINS, DRAWS = 4, 1000
_SEARCH_STEPS = 50  # A mode that takes longer to find is seldom a good start.
_FUNNEL_STEPS = 4  # enough to find the units, where going on would only descend a funnel
_REAL_MASS = 0.01  # the share of a mode, by Laplace's method, that the chains may not miss


def _is_improper(posterior: Posterior, chains: Chains, outcome: Outcome) -> bool:
    """Whether the density stays level far along the direction that the search found open."""
    if outcome.verdict not in (Verdict.RUNAWAY, Verdict.SINGULAR, Verdict.BOUNDARY):
        return False
    flat = [term.name for term in posterior._trace.terms if term.role is Role.IMPROPER]
    moving = outcome.direction != 0
    if not (moving & posterior._layout.coordinates_of(flat)).any():
        return False
    sizes = np.abs(outcome.position) + outcome.spread / outcome.inflation()
    reach = np.min(sizes[moving] / np.abs(outcome.direction[moving]))
    point = chains.evaluate(outcome.position + 1e4 * reach * outcome.direction)
    return bool(point.log_density > outcome.log_density - 0.01)


def _why_dispersed(posterior: Posterior, outcome: Outcome) -> str:
    if outcome.verdict is Verdict.MODE:
        return "dispersed starts, since the mode is not typical of the posterior"
    reason = "the mode is on an edge" if outcome.found else "no mode was found"
    names = names_of(posterior._layout, outcome)
    return f"dispersed starts, since {reason}" + (f" ({names})" if names else "")


def _missed_modes(space: Coordinates, found: Survey, positions: np.ndarray) -> list[str]:
    """A sentence if the draws stay away from a mode that holds real mass."""
    ends = [found.best, *found.others]
    modes = [
        (end, end.factor) for end in ends if end.verdict is Verdict.MODE and end.factor is not None
    ]
    if len(modes) < 2:
        return []
    draws = positions.reshape(-1, positions.shape[-1])
    heights = np.array([mode.log_density for mode, _ in modes])
    masses = heights + [np.log(np.abs(np.diag(factor))).sum() for _, factor in modes]
    shares = np.exp(masses - np.logaddexp.reduce(masses))
    distances = [np.sum(Dense(f).solve(draws - mode.position) ** 2, axis=1) for mode, f in modes]
    nearest = np.argmax(heights[:, None] - 0.5 * np.array(distances), axis=0)
    visits = np.bincount(nearest, minlength=len(modes)) / len(draws)
    main = space.declared(modes[int(visits.argmax())][0])
    return [
        f"The chains missed a mode at {differences(space.posterior, main, space.declared(mode))}, "
        f"which holds about {share:.0%} of the posterior, so the draws describe only a part of it. "
        "If the modes differ only by labels, order the parameters; otherwise fit each in turn, "
        "starting there with `init`."
        for (mode, _), share, visited in zip(modes, shares, visits)
        if share > _REAL_MASS and visited < 0.05 * share
    ][:1]


def _sample_stats(samples: Samples) -> dict[str, np.ndarray]:
    stats = samples.stats
    return {
        "lp": stats.log_density, "energy": stats.energy, "acceptance_rate": stats.acceptance_rate,
        "step_size": stats.step_size, "n_steps": stats.n_steps.astype(int),
        "tree_depth": stats.tree_depth.astype(int), "diverging": stats.diverging.astype(bool),
    }  # fmt: skip


def _begin(space: Coordinates, seed: int, count: int, init: Init) -> tuple[Chains, Start, Survey]:
    chain_seed, start_seed = stream(seed, Stream.DRAWS).spawn(2)
    density, rng = space.landscape.density, np.random.default_rng(start_seed)
    chains = Chains(density, count, chain_seed)
    scouting = density.size <= LARGEST and not density.traits.large
    solver = (
        Scout(chains, space.landscape.kinds)
        if scouting
        else make_solver(space.landscape, "auto", _SEARCH_STEPS)
    )
    begin = space.place(init, space.tune(solver))
    landscape, chains.density = space.landscape, space.landscape.density
    found = None
    if (
        space.has_funnel
        and (nearby := solver.inspect(begin[0], _FUNNEL_STEPS)).verdict is Verdict.UNFINISHED
    ):
        found = Survey(nearby, [], 1)
    elif isinstance(solver, Scout):
        found = solver.survey(rng, landscape, *begin)
    if found is None:
        solver = make_solver(landscape, "auto", _SEARCH_STEPS)
        found = survey(rng, landscape, solver, *begin)
    best, start = found.best, None
    if best.verdict is not Verdict.BAD_VALUE and not _is_improper(space.posterior, chains, best):
        start = choose_start(rng, chains, landscape, solver, best, partial(space.place, init))
    if start is None:
        if best.found and init:
            raise Error("The density is zero at `init`. Give values that the data allow.")
        raise failure(space.posterior, space.declared(best))
    chains.points = start.points
    return chains, start, found


def _diagnose(
    posterior: Posterior, chains: Chains, samples: Samples, draws: Draws, start: str
) -> Diagnostics:
    stats, tuning = samples.stats, samples.tuning
    latents = {site.name: draws[site.name] for site in posterior._trace.latents}
    r_hat, ess_bulk, ess_tail = measure(latents)
    return Diagnostics(
        r_hat, ess_bulk, ess_tail, divergences=int(stats.diverging.sum()),
        max_depth_hits=int(np.sum(stats.n_steps == 2**tuning.max_depth - 1)),
        ebfmi=ebfmi(stats.energy), start=start, warmup=samples.warmup, thinning=samples.thinning,
        step_size=tuning.step_size, target_accept=tuning.target_accept,
        gradient_evaluations=chains.gradient_evaluations, interrupted=samples.interrupted,
    )  # fmt: skip


def quiet_nuts(
    posterior: Posterior,
    seed: int,
    count: int,
    settings: Settings,
    init: Init,
    progress: bool | None,
) -> Fit:
    """`nuts`, with its warnings left in the result."""
    posterior._require_priors()
    posterior._require_room(count * settings.draws)
    posterior, init = posterior._started(init)
    rng = np.random.default_rng(stream(seed, Stream.EFFECTS))
    space = Coordinates(posterior)
    chains, start, found = _begin(space, seed, count, init)
    where = "the mode" if start.at_mode else _why_dispersed(posterior, found.best)
    where = f"init, with other sites from {where}" if init else where
    if space.names:
        where += f", in coordinates that rescale {', '.join(space.names)} with their priors"
    with progress_bar(progress) as chains.report:
        samples = sample(chains, start.metric, settings)
        while True:
            positions = posterior._whole_draws(space.original(samples.positions), rng)
            draws = posterior._report(positions, stream(seed, Stream.DISCRETE))
            diagnostics = _diagnose(posterior, chains, samples, draws, where)
            if not needs_longer(diagnostics, count * settings.draws, settings.max_thinning):
                break
            samples = doubled(chains, samples)
    warnings = posterior._doubts + problems(diagnostics, *samples.positions.shape[:2])
    warnings += _missed_modes(space, found, samples.positions)
    if isinstance(posterior, Marginal):
        outer = samples.positions.reshape(-1, chains.size)
        warnings += inner_doubt(posterior, posterior._drawer(1), outer, rng)
        if diagnostics.divergences:
            warnings.append(f"A failed inner search for {posterior._names} counts as a divergence.")
    # The Hessian that served for a metric need not be exact, so standard errors take it afresh.
    found = replace(found, best=replace(found.best, factor=None))
    mode = make_mode(posterior, found, True, seed) if start.at_mode and not space.names else None
    return Fit(
        draws, "nuts", seed, warnings, positions, axis_labels(posterior), Source(posterior),
        mode, diagnostics, _sample_stats(samples), integrated=posterior._integrated,
    )  # fmt: skip


@checked_names
@serial_blas
def nuts(
    posterior: Posterior,
    *,
    chains: int = CHAINS,
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
    warmup: int = 0,
    target_accept: float | None = None,
    max_depth: int = Settings.max_depth,
    max_thinning: int = Settings.max_thinning,
) -> Fit:
    """Sample a posterior with the No-U-Turn sampler, on all cores, and check the result.

    Chains start around the mode, preconditioned by its Hessian, unless that mode is missing or
    misleading; `fit.diagnostics.start` says which. Ctrl-C keeps the draws so far.

    Args:
        draws: For each chain.
        init: Values of some or all sites, on the declared scale, at which every chain starts.
        seed: One seed gives one result, whatever the number of cores.
        progress: Whether to show a bar. By default, in terminals and notebooks, for slow runs.
        warmup: The least number of warm-up transitions. Warm-up lengthens itself as needed.
        target_accept: A fixed target. By default it starts at 0.8, and divergences raise it.
        max_depth: Trajectories stop at `2**max_depth` steps.
        max_thinning: A run that mixes too slowly for its checks is doubled and thinned, so that it
            still gives `draws`, up to this many transitions for each.

    Warns, and records in `fit.warnings`, if any check fails. Raises `ConvergenceError` if the
    posterior is found to be improper.

    Example:
        >>> bj.nuts(coin([1, 0, 1])).draws["p"].shape
        (4, 1000)
    """
    require_posterior(posterior)
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < target_accept < 1
    ):
        raise Error(f"`target_accept` must be between 0 and 1, not {target_accept!r}.")
    settings = Settings(
        require_count("draws", draws),
        require_count("warmup", warmup, least=0),
        target_accept,
        require_count("max_depth", max_depth, most=DEPTH_LIMIT),
        require_count("max_thinning", max_thinning),
    )
    count = require_count("chains", chains)
    fit = quiet_nuts(posterior, resolve_seed(seed), count, settings, init, progress)
    if fit.warnings:
        warn(" ".join(fit.warnings))
    return fit
