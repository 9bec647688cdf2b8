"""Metropolis-Hastings, with proposals from the modes and their Hessians."""

from __future__ import annotations

import numpy as np

from bayesjax.approximate import importance
from bayesjax.approximate.proposal import fitted
from bayesjax.core.density import Density
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding
from bayesjax.core.gaussian import Gaussian
from bayesjax.inference.hierarchies import reduced
from bayesjax.inference.modes import FoundModes, all_modes
from bayesjax.inference.multimodality import missed_modes
from bayesjax.inference.optimisation import make_mode
from bayesjax.mcmc import riemannian
from bayesjax.mcmc.metropolis import Walk, Walker, independent_choices, walking
from bayesjax.mcmc.warmup import Settings
from bayesjax.optimize.outcome import log_densities
from bayesjax.optimize.search import Survey
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.diagnostics import check_chains, diagnose
from bayesjax.results.fit import Fit
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import Error, ModelError
from bayesjax.runtime.memory import require_memory
from bayesjax.runtime.options import Stream, stream

METHODS = ("independence", "random-walk", "riemannian")
_RIEMANNIAN = 30  # coordinates; each step takes third derivatives and eigenvectors several times
_BURN_IN, _MOST_THINNING = 50, 16


def _independence(
    found: FoundModes, rng: np.random.Generator, shape: tuple[int, int], start: np.ndarray | None
) -> Walk:
    """Positions are those of the whole posterior: effects are proposed along with the rest."""
    estimator = found.estimator(rng)
    proposal, pilot = fitted(rng, estimator, found.proposal, 1000)
    share = importance.weigh(pilot.log_ratios).effective_size / 1000
    thinning = int(np.clip(1 / max(share, 1e-9) ** 1.5, 1, _MOST_THINNING))
    steps = _BURN_IN + shape[1] * thinning
    require_memory(3 * steps * pilot.extras[0].shape[1], "The proposals", "Ask for fewer draws.")
    positions, chances = [], []
    for _ in range(shape[0]):
        if start is None:
            first = proposal.sample(rng, estimator, 1)
        else:
            first = proposal.ratios(estimator, start[None])
        sample = first.joined(proposal.sample(rng, estimator, steps))
        held, own = independent_choices(rng, sample.log_ratios)
        positions.append(sample.extras[0][held[_BURN_IN + thinning - 1 :: thinning]])
        chances.append(own[_BURN_IN:].reshape(-1, thinning).mean(axis=1))
    return Walk(np.array(positions), np.array(chances), _BURN_IN, thinning)


def _starts(
    space: SiteTarget, rng: np.random.Generator, around: Gaussian, count: int, init: Init
) -> np.ndarray:
    """Points of a Gaussian where the density is positive, with the user's values set."""
    scores = rng.standard_normal((count, 8, space.size)) * 0.3 ** np.arange(8)[:, None]
    trials = around.place(scores.reshape(-1, space.size))
    trials = np.array([space.placed(init, trial)[0] for trial in trials])
    usable = np.isfinite(log_densities(space.density, trials)).reshape(count, 8)
    if init and not usable.any():
        raise Error("The density is zero at `init`. Give values that the data allow.")
    chosen = trials.reshape(count, 8, -1)[np.arange(count), usable.argmax(axis=1)]
    return np.where(usable.any(axis=1)[:, None], chosen, around.mean)


def _walker(method: str, density: Density) -> Walker | None:
    """The compiled chain, which independent proposals do without."""
    if method != "riemannian":
        return Walker(walking(density.size), density) if method == "random-walk" else None
    if density.size > _RIEMANNIAN:
        raise Error(
            f"Riemannian HMC is for up to {_RIEMANNIAN} coordinates, not {density.size}. Use "
            "`bj.nuts`."
        )
    traits = density.traits
    if (traits.first, traits.second) != ("reverse", "forward") or traits.thins:
        raise ModelError(
            "Riemannian HMC needs third derivatives, which this density lacks. Use `bj.nuts`."
        )
    return Walker(riemannian.KERNEL, density)


def metropolis(
    target: SiteTarget,
    seed: int,
    method: str,
    shape: tuple[int, int] = (Settings.chains, Settings.draws),
    init: Init = None,
) -> Fit:
    """`shape` counts chains and draws."""
    target.model.require_priors()
    target.model.require_room(shape[0] * shape[1])
    rng, findings = np.random.default_rng(stream(seed, Stream.EFFECTS)), list[Finding]()
    # The Riemannian sampler is meant for funnels, so it takes the model as it is written.
    space, init = (target if method == "riemannian" else reduced(target)).started(init)
    walker = _walker(method, space.density)
    space.estimator(rng)  # compiles during the search
    if method == "riemannian" and target.effects:
        found, widths = None, np.nan_to_num(target.layout.prior_box[1], nan=1.0)
        around = Gaussian(target.centre, Dense(np.diag(widths)))
    else:
        found = all_modes(space, seed, init)
        around = found.proposal.components[0]
    if walker:
        starts = _starts(space, rng, around, shape[0], init)
        walk = walker.sample(stream(seed, Stream.DRAWS), starts, around.matrix, shape[1])
    else:
        assert found is not None
        start = _starts(space, rng, around, 1, init)[0] if init else None
        walk = _independence(found, rng, shape, start)
    positions = walk.positions
    if method != "independence":
        findings += missed_modes(space, found.modes if found else [], positions)
        findings += space.check_draws(positions.reshape(-1, positions.shape[2]), rng)
        positions = space.lift(positions, rng)
    draws = target.model.draws_at(positions, stream(seed, Stream.DISCRETE))
    diagnostics = diagnose(
        target.model, draws, start="the mode" if found else "the prior's centre",
        warmup=walk.warmup, thinning=walk.thinning, step_size=walk.scale,
    )  # fmt: skip
    before = found.findings if found else target.model.findings
    findings = [*before, *check_chains(diagnostics, *shape), *findings]
    mode = found and make_mode(space, Survey(found.modes[0], [], found.survey.starts), True, seed)
    return Fit(
        draws, f"{method} metropolis", seed, findings, positions, target.model.labels,
        Source(target), mode, diagnostics, {"acceptance_rate": walk.acceptance},
        integrated=space.integrated,
    )  # fmt: skip
