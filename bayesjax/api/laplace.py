"""`laplace`."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesjax.api.batches import batch_laplace
from bayesjax.api.failures import names_of
from bayesjax.api.find_map import MAX_STEPS, Init, make_mode, search, with_factor
from bayesjax.api.marginalize import inner_doubt, latent_field
from bayesjax.api.model import require_posterior
from bayesjax.api.undefined import first_origin, undefined_doubt
from bayesjax.approximate import hyperparameters, importance
from bayesjax.approximate.integration import Drawn
from bayesjax.batch import Batch
from bayesjax.density import log_window
from bayesjax.errors import ConvergenceError, Error, ModelError, warn
from bayesjax.execution import serial_blas
from bayesjax.marginal import Marginal
from bayesjax.optimize.outcome import Verdict, log_density_by_rows
from bayesjax.optimize.search import make_solver
from bayesjax.options import (
    Stream,
    checked_names,
    require_count,
    require_flag,
    resolve_seed,
    stream,
)
from bayesjax.posterior import Posterior
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode, require_dense
from bayesjax.results.storage import Source

DRAWS = 4000
_CHECK_DRAWS = (400, 4000)  # the fewest that can estimate Pareto k, and the most that are useful
_CHECK_WORK = 4e9  # array elements, a second or two, that the check may touch within those limits
_NODES = (250, 4000)  # the fewest and the most at which to integrate over hyperparameters
_NODE_WORK = 2e9  # array elements, about a second, that they may touch within those limits
_FAR_TAILS = 0.02  # the share of the points around a mode that may have no density
_SHIFT = 0.5  # standard deviations by which a mean must be wrong to deserve a warning


@np.errstate(all="ignore")
def gaussian_doubt(
    posterior: Posterior, weights: importance.Weights, positions: np.ndarray, name: str = "Laplace"
) -> list[str]:
    shifts = importance.shifts(weights, positions)
    if not weights.reliable:
        moved = np.abs(weights.weights @ (positions - positions.mean(axis=0))) / positions.std(
            axis=0
        )
        return [
            f"The {name} approximation cannot be trusted: the posterior is far from that Gaussian, "
            f"notably in '{posterior._layout.name(int(moved.argmax()))}' (Pareto k "
            f"{weights.pareto_k:.2f}; {weights.effective_size:.0f} of {len(positions)} draws are "
            "effective). Run `bj.nuts(posterior)` instead."
        ]
    if shifts.max() > _SHIFT:
        return [
            f"The {name} approximation misplaces '{posterior._layout.name(int(shifts.argmax()))}' "
            f"by at least {shifts.max():.1f} standard deviations. Use `fit.corrected()`, or run "
            "`bj.nuts(posterior)`."
        ]
    return []


def _undefined_among(posterior: Posterior, positions: np.ndarray, failed: np.ndarray) -> list[str]:
    """A sentence if the density is NaN at more of the positions than the far tails account for."""
    if failed.mean() < _FAR_TAILS:
        return []
    origin = first_origin(posterior, positions[failed])
    return undefined_doubt(origin, f"at up to {failed.mean():.0%} of the points that were tried")


def expansion(posterior: Posterior, seed: int, init: Init) -> Mode:
    """The mode of the unconstrained density, with the factor of its covariance."""
    layout, landscape = posterior._layout, posterior._landscape(jacobian=True)
    require_dense(layout.size)
    found = search(posterior, landscape, make_solver(landscape, "auto", MAX_STEPS), init, seed)
    best = found.best
    if best.verdict is Verdict.WALL or (best.verdict is Verdict.KINK and not best.definite):
        raise ConvergenceError(
            f"Laplace's method does not apply: the mode of {names_of(layout, best)} is on a "
            f"{best.verdict.name.lower()} of the density, where the gradient is not zero and the "
            "Hessian says nothing of the spread. Run `bj.nuts(posterior)` instead.",
            layout.constrain(best.position),
        )
    return make_mode(posterior, replace(found, best=with_factor(posterior, best)), True, seed)


def _gaussian(posterior: Posterior, seed: int, draws: int, init: Init) -> Fit:
    density = posterior._density
    log_density_by_rows(density)  # compiles during the search
    mode = expansion(posterior, seed, init)
    assert mode._factor is not None
    checked = int(np.clip(_CHECK_WORK / (density.traits.work + 1), *_CHECK_DRAWS))
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    noise = rng.standard_normal((max(draws, checked), density.size))
    positions = mode.position + noise @ mode._factor.T
    density = density.around(posterior._layout.centres(mode.position))
    ratios = importance.log_ratios(density, mode.position, mode._factor, positions[:checked])
    weights = importance.weigh(ratios)
    warnings = mode.warnings + _undefined_among(posterior, positions[:checked], np.isinf(ratios))
    warnings += gaussian_doubt(posterior, weights, positions[:checked])
    positions = positions[None, :draws]
    return Fit(
        posterior._report(positions, stream(seed, Stream.DISCRETE)), "laplace", seed, warnings,
        positions, mode._labels, mode._source, mode, pareto_k=weights.pareto_k,
        _log_ratios=ratios[:draws],
    )  # fmt: skip


def _integrated(posterior: Posterior, marginal: Marginal, seed: int, draws: int, init: Init) -> Fit:
    marginal, init = marginal._started(init)
    affordable = np.clip(_NODE_WORK / marginal._density.traits.work, *_NODES)
    each = max(1, round(draws / affordable))
    nodes = max(-(-draws // each), _NODES[0])
    marginal._evaluator  # noqa: B018  (compiles at the same time as the drawer)
    marginal._drawer(each)
    if not marginal._joint.structure.quadratic:
        marginal._skewness()
    mode = expansion(marginal, seed, init)
    assert mode._factor is not None
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    drawer, centres = marginal._drawer(each, mode.position), marginal._layout.centres(mode.position)

    def within_a_turn(outer: np.ndarray, noise: np.ndarray) -> Drawn:
        drawn = drawer.call(outer, noise)
        return drawn._replace(marginal=drawn.marginal + log_window(outer, centres))

    found = hyperparameters.integrate(
        rng, drawer._replace(call=within_a_turn), mode.position, mode._factor, (nodes, draws)
    )
    undefined = _undefined_among(marginal, found.nodes, found.failed)
    warnings = mode.warnings + (undefined or _inner_failures(marginal, found))
    if not found.weights.reliable:
        warnings += gaussian_doubt(marginal, found.weights, found.nodes)
    else:
        outer = found.nodes[importance.resample(rng, found.weights.weights, nodes)]
        warnings += inner_doubt(marginal, drawer, outer, rng)
    positions = found.positions[None]
    return Fit(
        posterior._report(positions, stream(seed, Stream.DISCRETE)), "marginal laplace", seed,
        warnings, positions, mode._labels, Source(posterior), mode,
        pareto_k=found.weights.pareto_k, _log_ratios=found.log_ratios,
        integrated=marginal._integrated,
    )  # fmt: skip


def _inner_failures(marginal: Marginal, found: hyperparameters.Integrated) -> list[str]:
    """A sentence if the inner search fails at more nodes than the far tails account for."""
    failed = found.nodes[found.failed]
    if len(failed) < _FAR_TAILS * len(found.nodes):
        return []
    scores = (failed - np.median(found.nodes, axis=0)) / found.nodes.std(axis=0)
    error = marginal._inner_failure(failed[np.sum(scores**2, axis=1).argmin()])
    share = len(failed) / len(found.nodes)
    return (
        [f"The draws leave out {share:.0%} of the points that were tried. {error}"] if error else []
    )


def _hierarchical(posterior: Posterior, seed: int, draws: int, init: Init) -> Fit:
    """With the fixed effects among the integrated sites, or else without them, or else with
    none."""
    fits: list[Fit] = []
    reasons: list[Error] = []
    for sites in dict.fromkeys([tuple(latent_field(posterior)), tuple(posterior._effects)]):
        try:
            fits.append(_integrated(posterior, Marginal(posterior, sites), seed, draws, init))
        except (ModelError, ConvergenceError) as reason:
            reasons.append(reason)
        if fits and not fits[-1].warnings:
            return fits[-1]
    if fits:
        return fits[0]
    try:
        fit = _gaussian(posterior, seed, draws, init)
    except ConvergenceError:
        raise reasons[-1] from None
    doubt = f"This is a Gaussian at the joint mode of a hierarchical model. {reasons[-1]}"
    return replace(fit, warnings=[*fit.warnings, doubt])


def quiet_laplace(
    posterior: Posterior, seed: int, draws: int = DRAWS, init: Init = None, marginalize: bool = True
) -> Fit:
    """`laplace`, with its warnings left in the result."""
    posterior._require_priors()
    if not (posterior._integrated or posterior._effects):
        require_dense(posterior._layout.size)
    posterior._require_room(draws)
    if isinstance(posterior, Marginal):
        return _integrated(posterior, posterior, seed, draws, init)
    if marginalize and posterior._effects:
        return _hierarchical(posterior, seed, draws, init)
    return _gaussian(posterior, seed, draws, init)


@checked_names
@serial_blas
def laplace(
    posterior: Posterior | Batch,
    *,
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
    marginalize: bool = True,
) -> Any:
    """Approximate a posterior by a Gaussian at its mode, in unconstrained coordinates.

    The fit has one chain of independent `draws` on the declared scale, with `mode`, `covariance`,
    `standard_errors`, `pareto_k` and `corrected()`. `init` and `seed` are as in `find_map`. A
    batch gives a `BatchFit`.

    A hierarchical model has no useful joint mode. Unless `marginalize` is False, its effects are
    integrated out, as `fit.integrated` records; the hyperparameters are then integrated over
    numerically, so that skewed ones come out right, and the effects are drawn given each.

    Raises `ConvergenceError` if there is no mode with a definite Hessian. Warns if importance
    sampling shows that the Gaussian is far from the posterior.

    Example:
        >>> bj.laplace(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    draws, marginalize = require_count("draws", draws), require_flag("marginalize", marginalize)
    if isinstance(posterior, Batch):
        alone = partial(quiet_laplace, draws=draws, init=init, marginalize=marginalize)
        return batch_laplace(posterior, resolve_seed(seed), draws, init, alone, gaussian_doubt)
    require_posterior(posterior)
    if posterior._integrated and not marginalize:
        raise Error("This posterior is already marginal. Pass the one that the model gave.")
    fit = quiet_laplace(posterior, resolve_seed(seed), draws, init, marginalize)
    warn(*fit.warnings)
    return fit
