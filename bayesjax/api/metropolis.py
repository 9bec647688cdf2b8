"""`metropolis`."""

from __future__ import annotations

import numpy as np

from bayesjax.api.find_map import Init, make_mode
from bayesjax.api.find_modes import Atlas, atlas
from bayesjax.api.marginalize import inner_doubt, reduced
from bayesjax.api.model import require_posterior
from bayesjax.api.nuts import CHAINS, DRAWS, latent_draws, missed_modes
from bayesjax.approximate import importance
from bayesjax.approximate.proposal import fitted
from bayesjax.errors import Error, ModelError, warn
from bayesjax.execution import require_memory, serial_blas
from bayesjax.marginal import Marginal
from bayesjax.mcmc import riemannian
from bayesjax.mcmc.metropolis import Walk, Walker, independent_choices, walking
from bayesjax.optimize.outcome import log_densities
from bayesjax.optimize.search import Survey
from bayesjax.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    resolve_seed,
    stream,
)
from bayesjax.posterior import Posterior
from bayesjax.results.diagnostics import Diagnostics, measure, problems
from bayesjax.results.fit import Fit
from bayesjax.results.mode import axis_labels
from bayesjax.results.storage import Source

METHODS = ("independence", "random-walk", "riemannian")
_RIEMANNIAN = 30  # coordinates; each step takes third derivatives and eigenvectors several times
_BURN_IN, _MOST_THINNING = 50, 16


def _independence(
    found: Atlas, rng: np.random.Generator, shape: tuple[int, int], start: np.ndarray | None
) -> Walk:
    """Positions are those of the whole posterior: effects are proposed along with the rest."""
    target = found.target(rng)
    proposal, pilot = fitted(rng, target, found.proposal, 1000)
    share = importance.weigh(pilot.log_ratios).effective_size / 1000
    thinning = int(np.clip(1 / max(share, 1e-9) ** 1.5, 1, _MOST_THINNING))
    steps = _BURN_IN + shape[1] * thinning
    require_memory(3 * steps * pilot.extras[0].shape[1], "The proposals", "Ask for fewer draws.")
    positions, chances = [], []
    for _ in range(shape[0]):
        first = (
            proposal.sample(rng, target, 1)
            if start is None
            else proposal.ratios(target, start[None])
        )
        sample = first.joined(proposal.sample(rng, target, steps))
        held, own = independent_choices(rng, sample.log_ratios)
        positions.append(sample.extras[0][held[_BURN_IN + thinning - 1 :: thinning]])
        chances.append(own[_BURN_IN:].reshape(-1, thinning).mean(axis=1))
    return Walk(np.array(positions), np.array(chances), _BURN_IN, thinning)


def _starts(
    space: Posterior,
    rng: np.random.Generator,
    centre: np.ndarray,
    factor: np.ndarray,
    count: int,
    init: Init,
) -> np.ndarray:
    """Points around the centre where the density is positive, with the user's values set."""
    trials = (
        centre
        + rng.standard_normal((count, 8, centre.size)) @ factor.T * 0.3 ** np.arange(8)[:, None]
    )
    trials = np.array([space._placed(init, x)[0] for x in trials.reshape(-1, centre.size)])
    usable = np.isfinite(log_densities(space._density, trials)).reshape(count, 8)
    if init and not usable.any():
        raise Error("The density is zero at `init`. Give values that the data allow.")
    chosen = trials.reshape(count, 8, -1)[np.arange(count), usable.argmax(axis=1)]
    return np.where(usable.any(axis=1)[:, None], chosen, centre)


def _riemannian(
    posterior: Posterior, seed: int, shape: tuple[int, int], init: Init
) -> tuple[Walk, Atlas | None]:
    """On the model as it is written, since a funnel is what this sampler is for."""
    density, rng = posterior._density, np.random.default_rng(stream(seed, Stream.SEARCH))
    if density.size > _RIEMANNIAN:
        raise Error(
            f"Riemannian HMC is for up to {_RIEMANNIAN} coordinates, not {density.size}. Use "
            "`bj.nuts`."
        )
    if (density.traits.first, density.traits.second) != (
        "reverse",
        "forward",
    ) or density.traits.thins:
        raise ModelError(
            "Riemannian HMC needs third derivatives, which this density lacks. Use `bj.nuts`."
        )
    walker, found = Walker(riemannian.KERNEL, density), None
    centre = posterior._centre
    factor = np.diag(np.nan_to_num(posterior._layout.prior_box[1], nan=1.0))
    if not posterior._effects:
        found = atlas(posterior, seed, init)
        centre, factor, _ = (part[0] for part in found.proposal)
    starts = _starts(posterior, rng, centre, factor, shape[0], init)
    return walker.sample(stream(seed, Stream.DRAWS), starts, factor, shape[1]), found


def quiet_metropolis(
    posterior: Posterior,
    seed: int,
    method: str,
    shape: tuple[int, int] = (CHAINS, DRAWS),
    init: Init = None,
) -> Fit:
    """`metropolis`, with its warnings left in the result. `shape` counts chains and draws."""
    posterior._require_priors()
    posterior._require_room(shape[0] * shape[1])
    rng, warnings = np.random.default_rng(stream(seed, Stream.EFFECTS)), list[str]()
    if method == "riemannian":
        (walk, found), space = _riemannian(posterior, seed, shape, init), posterior
    else:
        space, init = reduced(posterior)._started(init)
        walker = (
            Walker(walking(space._density.size), space._density)
            if method == "random-walk"
            else None
        )
        space._target(rng)  # compiles during the search
        found = atlas(space, seed, init)
        centre, factor, _ = (part[0] for part in found.proposal)
        starts = _starts(space, rng, centre, factor, shape[0], init) if walker or init else None
        if walker and starts is not None:
            walk = walker.sample(stream(seed, Stream.DRAWS), starts, factor, shape[1])
        else:
            walk = _independence(found, rng, shape, None if starts is None else starts[0])
    positions = walk.positions
    if method != "independence":
        warnings += missed_modes(space, found.modes if found else [], positions)
        if isinstance(space, Marginal):
            warnings += inner_doubt(
                space, space._drawer(1), positions.reshape(-1, positions.shape[2]), rng
            )
        positions = space._whole_draws(positions, rng)
    draws = posterior._report(positions, stream(seed, Stream.DISCRETE))
    diagnostics = Diagnostics(
        *measure(latent_draws(posterior, draws)), 0, 0,  # type: ignore
        np.full(shape[0], np.nan), "the mode" if found else "the prior's centre", walk.warmup,
        walk.thinning, walk.scale, np.nan, 0, False,
    )  # fmt: skip
    warnings = [
        *(found.doubts if found else posterior._doubts),
        *problems(diagnostics, *shape),
        *warnings,
    ]
    mode = (
        make_mode(space, Survey(found.modes[0], [], found.survey.starts), True, seed)
        if found
        else None
    )
    return Fit(
        draws, f"{method} metropolis", seed, warnings, positions, axis_labels(posterior),
        Source(posterior), mode, diagnostics, {"acceptance_rate": walk.acceptance},
        integrated=space._integrated,
    )  # fmt: skip


@checked_names
@serial_blas
def metropolis(
    posterior: Posterior,
    *,
    method: str = METHODS[0],
    chains: int = CHAINS,
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
) -> Fit:
    """Sample a posterior by Metropolis-Hastings, with proposals from its Hessian.

    Args:
        method: "independence" proposes from a heavy-tailed Laplace approximation at every mode;
            "random-walk" takes steps shaped like it; "riemannian" is Hamiltonian Monte Carlo with
            the local Hessian as its metric, for small models.
        draws: For each chain, after whatever thinning the method chooses.

    Warns as `nuts` does. Raises `ConvergenceError` if there is no mode to build on.

    Example:
        >>> bj.metropolis(coin([1, 0, 1])).draws["p"].shape
        (4, 1000)
    """
    require_posterior(posterior)
    require_choice("method", method, METHODS)
    shape = require_count("chains", chains), require_count("draws", draws)
    fit = quiet_metropolis(posterior, resolve_seed(seed), method, shape, init)
    warn(*fit.warnings)
    return fit
