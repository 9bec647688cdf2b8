"""`laplace`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesjax.api.failures import failure, names_of
from bayesjax.api.find_map import MAX_STEPS, Init, make_mode, search
from bayesjax.api.model import require_posterior
from bayesjax.approximate import importance
from bayesjax.errors import ConvergenceError, warn
from bayesjax.execution import serial_blas
from bayesjax.optimize.outcome import Verdict
from bayesjax.optimize.search import make_solver
from bayesjax.optimize.solver import Solver
from bayesjax.options import Stream, checked_names, require_count, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.fit import Fit
from bayesjax.results.mode import require_dense

DRAWS = 4000
_CHECK_DRAWS = (400, 4000)  # the fewest that can estimate Pareto k, and the most that are useful
_CHECK_WORK = 4e9  # array elements, a second or two, that the check may touch within those limits
_SHIFT = 0.5  # standard deviations by which a mean must be wrong to deserve a warning


def _doubt(posterior: Posterior, weights: importance.Weights, positions: np.ndarray) -> list[str]:
    shifts = importance.shifts(weights, positions)
    if not weights.reliable:
        moved = np.abs(weights.weights @ (positions - positions.mean(axis=0))) / positions.std(
            axis=0
        )
        return [
            f"The Laplace approximation cannot be trusted: the posterior is far from Gaussian, "
            f"notably in '{posterior._layout.name(int(moved.argmax()))}' (Pareto k "
            f"{weights.pareto_k:.2f}; {weights.effective_size:.0f} of {len(positions)} draws are "
            "effective). Run `bj.nuts(posterior)` instead."
        ]
    if shifts.max() > _SHIFT:
        return [
            f"The Laplace approximation misplaces '{posterior._layout.name(int(shifts.argmax()))}' "
            f"by at least {shifts.max():.1f} standard deviations. Use `fit.corrected()`, or run "
            "`bj.nuts(posterior)`."
        ]
    return []


def quiet_laplace(posterior: Posterior, seed: int, draws: int = DRAWS, init: Init = None) -> Fit:
    """`laplace`, with its warnings left in the result."""
    layout, landscape = posterior._layout, posterior._landscape(jacobian=True)
    density = landscape.density
    require_dense(layout.size)
    posterior._require_room(draws)
    found = search(posterior, landscape, make_solver(landscape, "auto", MAX_STEPS), init, seed)
    best = found.best
    if best.verdict is Verdict.WALL or (best.verdict is Verdict.KINK and not best.definite):
        raise ConvergenceError(
            f"Laplace's method does not apply: the mode of {names_of(layout, best)} is on a "
            f"{best.verdict.name.lower()} of the density, where the gradient is not zero and the "
            "Hessian says nothing of the spread. Run `bj.nuts(posterior)` instead.",
            layout.constrain(best.position),
        )
    if best.found and best.factor is None:
        dense = Solver(density, layout.kinds, "dense", MAX_STEPS)
        exact = (
            dense.run(best.position)
            if best.verdict is Verdict.MODE
            else dense.inspect(best.position)
        )
        if best.verdict is Verdict.MODE and not exact.found:
            raise failure(posterior, exact)
        best = replace(best, factor=exact.factor, history=best.history + exact.history)
    mode = make_mode(posterior, replace(found, best=best), True, seed)
    assert best.factor is not None

    checked = int(np.clip(_CHECK_WORK / (density.traits.work + 1), *_CHECK_DRAWS))
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    positions = (
        best.position + rng.standard_normal((max(draws, checked), layout.size)) @ best.factor.T
    )
    ratios = importance.log_ratios(density, best.position, best.factor, positions[:checked])
    weights = importance.weigh(ratios)
    warnings = mode.warnings + _doubt(posterior, weights, positions[:checked])
    positions = positions[None, :draws]
    return Fit(
        posterior._report(positions, stream(seed, Stream.DISCRETE)), "laplace", seed, warnings,
        positions, mode._labels, mode._source, mode, pareto_k=weights.pareto_k,
        _log_ratios=ratios[:draws],
    )  # fmt: skip


@checked_names
@serial_blas
def laplace(
    posterior: Posterior, *, draws: int = DRAWS, init: Init = None, seed: int | None = None
) -> Fit:
    """Approximate a posterior by a Gaussian at its mode, in unconstrained coordinates.

    The fit has one chain of independent `draws` on the declared scale, with `mode`, `covariance`,
    `standard_errors`, `pareto_k` and `corrected()`. `init` and `seed` are as in `find_map`.

    Raises `ConvergenceError` if there is no mode with a definite Hessian. Warns if importance
    sampling shows that the Gaussian is far from the posterior.

    Example:
        >>> bj.laplace(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    require_posterior(posterior)
    fit = quiet_laplace(posterior, resolve_seed(seed), require_count("draws", draws), init)
    for message in fit.warnings:
        warn(message)
    return fit
