"""`nuts`."""

from __future__ import annotations

from functools import partial
from numbers import Real

import numpy as np

from bayesjax.api.failures import failure, names_of
from bayesjax.api.find_map import Init, differences, make_mode, place, search
from bayesjax.api.model import require_posterior
from bayesjax.api.progress import progress_bar
from bayesjax.errors import Error, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.sites import Role
from bayesjax.linalg.factors import Dense
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.kernel import DEPTH_LIMIT
from bayesjax.mcmc.sampler import Samples, Settings, sample
from bayesjax.mcmc.start import choose_start
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver
from bayesjax.options import Stream, checked_names, require_count, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.diagnostics import Diagnostics, measure, problems
from bayesjax.results.fit import Fit
from bayesjax.results.mode import axis_labels
from bayesjax.results.storage import Source

CHAINS, DRAWS = 4, 1000
_SEARCH_STEPS = 50  # A mode that takes longer to find is seldom a good start.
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
    return point is not None and point.log_density > outcome.log_density - 0.01


def _why_dispersed(posterior: Posterior, outcome: Outcome) -> str:
    if outcome.verdict is Verdict.MODE:
        return "dispersed starts, since the mode is not typical of the posterior"
    reason = "the mode is on an edge" if outcome.found else "no mode was found"
    return f"dispersed starts, since {reason} ({names_of(posterior._layout, outcome)})"


def _missed_modes(posterior: Posterior, found: Survey, positions: np.ndarray) -> list[str]:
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
    main = modes[int(visits.argmax())][0]
    return [
        f"The chains missed a mode at {differences(posterior, main, mode)}, which holds about "
        f"{share:.0%} of the posterior, so the draws describe only a part of it. If the modes differ "
        "only by labels, order the parameters; otherwise fit each, starting there with `init`."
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


def quiet_nuts(
    posterior: Posterior,
    seed: int,
    count: int,
    settings: Settings,
    init: Init,
    progress: bool | None,
) -> Fit:
    """`nuts`, with its warnings left in the result."""
    landscape = posterior._landscape(jacobian=True)
    posterior._require_room(count * settings.draws)
    chain_seed, start_seed = stream(seed, Stream.DRAWS).spawn(2)
    chains = Chains(landscape.density, count, chain_seed)
    solver = make_solver(landscape, "auto", _SEARCH_STEPS)
    found = search(posterior, landscape, solver, init, seed)
    best, start = found.best, None
    if best.verdict is not Verdict.BAD_VALUE and not _is_improper(posterior, chains, best):
        rng = np.random.default_rng(start_seed)
        start = choose_start(rng, chains, landscape, solver, best, partial(place, posterior, init))
    if start is None:
        if best.found and init:
            raise Error("The density is zero at `init`. Give values that the data allow.")
        raise failure(posterior, best)
    chains.points = start.points
    with progress_bar(progress) as chains.report:
        samples = sample(chains, start.metric, settings)

    draws, stats = (
        posterior._report(samples.positions, stream(seed, Stream.DISCRETE)),
        _sample_stats(samples),
    )
    length, tuning = samples.positions.shape[1], samples.tuning
    where = "the mode" if start.at_mode else _why_dispersed(posterior, best)
    diagnostics = Diagnostics(
        **measure({site.name: draws[site.name] for site in posterior._trace.latents}, stats["energy"]),
        divergences=int(stats["diverging"].sum()),
        max_depth_hits=int(np.sum(stats["n_steps"] == 2**settings.max_depth - 1)),
        start=f"init, with other sites from {where}" if init else where,
        warmup=samples.warmup, step_size=tuning.step_size, target_accept=tuning.target_accept,
        gradient_evaluations=chains.gradient_evaluations, interrupted=length < settings.draws,
    )  # fmt: skip
    warnings = problems(diagnostics, count, length) + _missed_modes(
        posterior, found, samples.positions
    )
    mode = make_mode(posterior, found, True, seed) if start.at_mode else None
    return Fit(
        draws, "nuts", seed, warnings, samples.positions, axis_labels(posterior), Source(posterior),
        mode, diagnostics, stats,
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
    )
    count = require_count("chains", chains)
    fit = quiet_nuts(posterior, resolve_seed(seed), count, settings, init, progress)
    if fit.warnings:
        warn(" ".join(fit.warnings))
    return fit
