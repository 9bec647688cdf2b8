"""`nuts`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from bayesjax.api.batches import batch_nuts
from bayesjax.api.beginning import begin, make_chains
from bayesjax.api.checkpoints import checkpointing
from bayesjax.api.coordinates import Coordinates
from bayesjax.api.divergences import CholeskyWatch, undefined_nearby
from bayesjax.api.find_map import Init, differences, make_mode
from bayesjax.api.marginalize import inner_doubt
from bayesjax.api.model import require_posterior
from bayesjax.api.progress import progress_bar
from bayesjax.batch import Batch
from bayesjax.errors import Error, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.angles import periods
from bayesjax.linalg.factors import Dense
from bayesjax.marginal import Marginal
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.journal import Journal
from bayesjax.mcmc.kernel import DEPTH_LIMIT
from bayesjax.mcmc.sampler import Samples, Settings, doubled, extended, sample
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    resolve_seed,
    stream,
)
from bayesjax.posterior import Posterior
from bayesjax.results.convergence import ebfmi, unwrapped
from bayesjax.results.diagnostics import Diagnostics, measure, needs_longer, problems
from bayesjax.results.fit import Draws, Fit
from bayesjax.results.mode import Mode, axis_labels
from bayesjax.results.storage import Source

CHAINS, DRAWS = 4, 1000
_GPU_CHAINS, _IDLE = 64, 1_000_000  # and the array elements of a gradient that leave room for them
REAL_MASS = 0.01  # the share of a mode, by Laplace's method, that the chains may not miss


def missed_modes(
    posterior: Posterior,
    ends: list[Outcome],
    positions: np.ndarray,
    declared: Callable[[Outcome], Outcome] = lambda end: end,
) -> list[str]:
    """A sentence if the draws stay away from a mode that holds real mass. `declared` puts one in
    the model's own coordinates."""
    modes = [
        (end, end.factor) for end in ends if end.verdict is Verdict.MODE and end.factor is not None
    ]
    if len(modes) < 2:
        return []
    draws = positions.reshape(-1, positions.shape[-1])
    heights = np.array([mode.log_density for mode, _ in modes])
    masses = heights + [np.log(np.abs(np.diag(factor))).sum() for _, factor in modes]
    shares = np.exp(masses - np.logaddexp.reduce(masses))
    distances = [np.sum(Dense(f).solve(mode.offsets(draws)) ** 2, axis=1) for mode, f in modes]
    nearest = np.argmax(heights[:, None] - 0.5 * np.array(distances), axis=0)
    visits = np.bincount(nearest, minlength=len(modes)) / len(draws)
    main = declared(modes[int(visits.argmax())][0])
    return [
        f"The chains missed a mode at {differences(posterior, main, declared(mode))}, "
        f"which holds about {share:.0%} of the posterior, so the draws describe only a part of it. "
        "If the modes differ only by labels, order the parameters; otherwise fit each in turn, "
        "starting there with `init`."
        for (mode, _), share, visited in zip(modes, shares, visits)
        if share > min(REAL_MASS, 0.5 * shares.max()) and visited < 0.05 * share
    ][:1]


def _sample_stats(samples: Samples) -> dict[str, np.ndarray]:
    stats = samples.stats
    return {
        "lp": stats.log_density, "energy": stats.energy, "acceptance_rate": stats.acceptance_rate,
        "step_size": stats.step_size, "n_steps": stats.n_steps.astype(int),
        "tree_depth": stats.tree_depth.astype(int), "diverging": stats.diverging.astype(bool),
    }  # fmt: skip


def latent_draws(posterior: Posterior, draws: Draws) -> Draws:
    """What the checks of chains look at: the continuous latent sites, with angles unwrapped."""
    latents = {site.name: draws[site.name] for site in posterior._trace.latents}
    return unwrapped(latents, periods(posterior._trace))


def _diagnose(
    posterior: Posterior, chains: Chains, samples: Samples, draws: Draws, start: str
) -> Diagnostics:
    stats, tuning = samples.stats, samples.tuning
    r_hat, ess_bulk, ess_tail = measure(latent_draws(posterior, draws))
    return Diagnostics(
        r_hat, ess_bulk, ess_tail, divergences=int(stats.diverging.sum()),
        max_depth_hits=int(np.sum(stats.n_steps == 2**tuning.max_depth - 1)),
        ebfmi=ebfmi(stats.energy), start=start, warmup=samples.warmup, thinning=samples.thinning,
        step_size=tuning.step_size, target_accept=tuning.target_accept,
        gradient_evaluations=chains.gradient_evaluations, interrupted=samples.interrupted,
    )  # fmt: skip


def _wanted(found: Diagnostics, length: int, settings: Settings) -> int:
    """The draws that each chain should have, for a `target_ess`."""
    if found.interrupted or settings.target_ess is None or found.min_ess >= settings.target_ess:
        return length
    growth = np.clip(np.nan_to_num(1.1 * settings.target_ess / found.min_ess, nan=4), 1.2, 8)
    return max(length, min(int(growth * length) + 1, settings.max_draws))


def _finish(
    space: Coordinates, chains: Chains, samples: Samples, settings: Settings, seed: int, where: str
) -> Fit:
    """Run on for as long as the checks ask, and report."""
    posterior, rng = space.posterior, np.random.default_rng(stream(seed, Stream.EFFECTS))
    undefined = undefined_nearby(space, chains, samples)
    while True:
        positions = posterior._whole_draws(space.original(samples.positions), rng)
        draws = posterior._report(positions, stream(seed, Stream.DISCRETE))
        diagnostics = _diagnose(posterior, chains, samples, draws, where)
        length = positions.shape[1]
        if (wanted := _wanted(diagnostics, length, settings)) > length:
            posterior._require_room(chains.count * (wanted + length))
            samples = extended(chains, samples, wanted)
        elif not undefined and needs_longer(
            diagnostics, chains.count * length, settings.max_thinning
        ):
            samples = doubled(chains, samples)
        else:
            break
    warnings = posterior._doubts + undefined + problems(diagnostics, *positions.shape[:2])
    if settings.target_ess and not diagnostics.min_ess >= settings.target_ess:
        warnings.append(
            f"The least ESS is {diagnostics.min_ess:.0f} after {length} draws of each chain, short "
            f"of the target of {settings.target_ess}. Raise `max_draws`, or reparameterise."
        )
    if isinstance(posterior, Marginal):
        outer = samples.positions.reshape(-1, chains.size)
        warnings += inner_doubt(posterior, posterior._drawer(1), outer, rng)
        if diagnostics.divergences:
            warnings.append(f"A failed inner search for {posterior._names} counts as a divergence.")
    state = {
        "space": space.state,
        "chains": chains.state,
        "samples": samples.state,
        "layout": settings.layout,
    }
    return Fit(
        draws, "nuts", seed, warnings, positions, axis_labels(posterior), Source(posterior),
        None, diagnostics, _sample_stats(samples), integrated=posterior._integrated, _state=state,
    )  # fmt: skip


def _with_search(fit: Fit, mode: Mode | None, missed: list[str], factor: Any) -> Fit:
    """The `factor` of the search serves plots, which need no exact one."""
    state = {**(fit._state or {}), "missed": missed, "factor": factor}
    return replace(fit, mode=mode, warnings=fit.warnings + missed, _state=state)


def quiet_nuts(
    posterior: Posterior,
    seed: int,
    count: int,
    settings: Settings,
    init: Init,
    progress: bool | None,
    journal: Journal | None = None,
) -> Fit:
    """`nuts`, with its warnings left in the result."""
    posterior._require_priors()
    posterior._require_room(count * settings.draws)
    posterior, init = posterior._started(init)
    space = Coordinates(posterior)
    chains, start, found, where = begin(space, seed, count, settings.layout, init)
    chains.journal, chains.watch = journal, CholeskyWatch(space, chains)
    if start.at_mode:
        posterior._check_rounding(space.original(np.asarray(start.points.position)[None]))
    with progress_bar(progress) as chains.report:
        fit = _finish(space, chains, sample(chains, start.metric, settings), settings, seed, where)
    posterior._check_rounding(fit._positions)
    assert fit._state is not None
    positions = fit._state["samples"]["positions"]
    missed = missed_modes(posterior, [found.best, *found.others], positions, space.declared)
    # The Hessian that served for a metric need not be exact, so standard errors take it afresh.
    factor, found = found.best.factor, replace(found, best=replace(found.best, factor=None))
    mode = make_mode(posterior, found, True, seed) if start.at_mode and not space.names else None
    return _with_search(fit, mode, missed, factor if mode else None)


def resumed(fit: Fit) -> tuple[Coordinates, Chains, Samples]:
    """The sampler of a fit, as it was left."""
    if fit._state is None:
        raise Error(
            f"Only a NUTS fit of this release can go on, and this is a fit by {fit.method}."
        )
    space, samples = Coordinates(fit._source.get()), Samples.restored(fit._state["samples"])
    space.state = fit._state["space"]
    chains = make_chains(
        space, len(samples.positions), fit._state["layout"], np.random.SeedSequence(0)
    )
    chains.state = fit._state["chains"]
    if not chains.gives(samples.positions[:, -1], samples.stats.log_density[:, -1]):
        raise Error("The model no longer gives the density that this fit sampled. Fit it afresh.")
    return space, chains, samples


def _extend(fit: Fit, settings: Settings, progress: bool | None) -> Fit:
    space, chains, samples = resumed(fit)
    assert fit.diagnostics is not None and fit._state is not None
    had, settings = samples.positions.shape[1], replace(settings, layout=fit._state["layout"])
    space.posterior._require_room(chains.count * (had + settings.draws))
    with progress_bar(progress) as chains.report:
        samples = extended(chains, samples, had + settings.draws)
        longer = _finish(space, chains, samples, settings, fit.seed, fit.diagnostics.start)
    # Sites that are drawn given the chains keep the values that they had.
    longer._positions[:, :had] = fit._positions
    for name, array in longer.draws.items():
        array[:, :had] = fit.draws[name]
    return _with_search(longer, fit.mode, fit._state["missed"], fit._state["factor"])


@checked_names
@serial_blas
def nuts(
    posterior: Posterior | Batch | Fit,
    *,
    chains: int | None = None,
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
    warmup: int = 0,
    target_accept: float | None = None,
    max_depth: int = Settings.max_depth,
    max_thinning: int = Settings.max_thinning,
    target_ess: int | None = None,
    max_draws: int = Settings.max_draws,
    layout: str = Settings.layout,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Sample a posterior with the No-U-Turn sampler, on all cores, and check the result.

    Chains start around the mode, preconditioned by its Hessian, unless that mode is missing or
    misleading; `fit.diagnostics.start` says which. Ctrl-C keeps the draws so far.

    Args:
        posterior: Or a NUTS fit, whose chains go on without a new warm-up. The result has its
            draws and `draws` more, or with `target_ess` as many more as that needs.
        chains: By default 4; on a GPU, 64 if the model is small enough to leave it idle. From 32
            on, R-hat is nested R-hat, and chains may be short.
        draws: For each chain.
        init: Values of some or all sites, on the declared scale, at which every chain starts.
        seed: One seed gives one result, whatever the number of cores.
        progress: Whether to show a bar. By default, in terminals and notebooks, for slow runs.
        warmup: The least number of warm-up transitions. Warm-up lengthens itself as needed.
        target_accept: A fixed target. By default it starts at 0.8, and divergences raise it.
        max_depth: Trajectories stop at `2**max_depth` steps.
        max_thinning: A run that mixes too slowly for its checks is doubled and thinned, so that it
            still gives `draws`, up to this many transitions for each.
        target_ess: Draw on until every bulk and tail ESS has reached this, or each chain has
            `max_draws`.
        layout: "threads" runs each chain as a call of its own, and "vectorized" many in each call,
            shared out among the model's devices. "auto" chooses by the device.
        checkpoint: A file to write to as the chains run. The same call resumes from it, and gives
            the draws that an unbroken run would.

    Returns a `Fit`, or for a batch a `BatchFit`.

    Warns, and records in `fit.warnings`, if any check fails. Raises `ConvergenceError` if the
    posterior is found to be improper.

    Example:
        >>> bj.nuts(coin([1, 0, 1])).draws["p"].shape
        (4, 1000)
    """
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < target_accept < 1
    ):
        raise Error(f"`target_accept` must be between 0 and 1, not {target_accept!r}.")
    settings = Settings(
        require_count("draws", draws),
        require_count("warmup", warmup, least=0),
        target_accept and float(target_accept),
        require_count("max_depth", max_depth, most=DEPTH_LIMIT),
        require_count("max_thinning", max_thinning),
        None if target_ess is None else require_count("target_ess", target_ess),
        require_count("max_draws", max_draws),
        layout,
    )
    require_choice("layout", layout, ["auto", "threads", "vectorized"])
    if target_ess is None and max_draws != Settings.max_draws:
        raise Error("`max_draws` caps a run with `target_ess`. Otherwise set `draws`.")
    count = CHAINS if chains is None else require_count("chains", chains)
    if isinstance(posterior, Batch):
        if checkpoint is not None or target_ess is not None:
            raise Error("A batch takes neither `checkpoint` nor `target_ess`. Fit it in parts.")
        alone = partial(quiet_nuts, count=count, settings=settings, init=init, progress=False)
        return batch_nuts(posterior, resolve_seed(seed), count, settings, init, alone)
    if settings.target_ess:
        settings = replace(settings, draws=min(draws, max_draws), max_thinning=1)
    if isinstance(posterior, Fit):
        tuning = (warmup, max_depth, max_thinning, layout)
        chosen = any(
            option is not None for option in (chains, init, seed, target_accept, checkpoint)
        )
        if chosen or tuning != (0, Settings.max_depth, Settings.max_thinning, Settings.layout):
            raise Error(
                "A fit goes on with its own chains, seed and tuning, so they cannot be set."
            )
        settings = replace(settings, draws=0 if target_ess else draws, max_thinning=1)
        fit = _extend(posterior, settings, progress)
    else:
        require_posterior(posterior)
        if (
            chains is None
            and posterior._placement.accelerated
            and posterior._density.traits.work < _IDLE
        ):
            count = _GPU_CHAINS
        options = {"chains": count, **vars(settings)}
        with checkpointing(checkpoint, posterior, seed, options, init) as (journal, seed):
            fit = quiet_nuts(posterior, seed, count, settings, init, progress, journal)
    warn(*fit.warnings)
    return fit
