"""`variational`."""

from __future__ import annotations

import numpy as np

from bayesjax.api.find_map import Init
from bayesjax.api.find_modes import within_a_turn
from bayesjax.api.laplace import DRAWS, expansion, gaussian_doubt
from bayesjax.api.marginalize import reduced
from bayesjax.api.model import require_posterior
from bayesjax.approximate import importance
from bayesjax.approximate.variational import Gaussian, maximise_bound
from bayesjax.errors import ConvergenceError, warn
from bayesjax.execution import serial_blas
from bayesjax.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    resolve_seed,
    stream,
)
from bayesjax.posterior import Posterior
from bayesjax.results.fit import Fit
from bayesjax.results.storage import Source

METHODS = ("full-rank", "mean-field")


def quiet_variational(
    posterior: Posterior, seed: int, method: str = METHODS[0], draws: int = DRAWS, init: Init = None
) -> Fit:
    """`variational`, with its warnings left in the result."""
    posterior._require_priors()
    posterior._require_room(draws)
    space, init = reduced(posterior)._started(init)
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    target, mode = space._target(rng), expansion(space, seed, init)
    assert mode._factor is not None
    centres = space._layout.centres(mode.position)
    found = maximise_bound(
        rng,
        space._density.around(centres),
        Gaussian(mode.position, mode._factor),
        method == "full-rank",
    )
    if found is None:
        raise ConvergenceError(
            "The density is zero at points near its mode, so every Gaussian has a bound of minus "
            "infinity. Declare the bounds that the data imply in the priors, or use `bj.nuts`.",
            mode.params,
        )
    noise = rng.standard_normal((max(draws, importance.CHECKED), found.mean.size))
    points = found.mean + noise @ found.factor.T
    values, positions = within_a_turn(target, centres)(points)
    ratios = (
        values
        + 0.5 * np.sum(noise**2 + np.log(2 * np.pi), axis=1)
        + np.linalg.slogdet(found.factor)[1]
    )
    ratios = np.where(np.isfinite(ratios), ratios, -np.inf)
    weights, name = importance.weigh(ratios), f"{method} variational"
    # The Gaussian is fitted to the density itself, so a kink at the mode is no matter.
    warnings = [text for text in mode.warnings if "is on a kink" not in text]
    warnings += gaussian_doubt(space, weights, points, name)
    if not found.converged:
        warnings.append(
            "The search for the best Gaussian did not converge. Run `bj.nuts(posterior)`."
        )
    positions = positions[None, :draws]
    return Fit(
        posterior._report(positions, stream(seed, Stream.DISCRETE)), name, seed, warnings,
        positions, mode._labels, Source(posterior), mode, pareto_k=weights.pareto_k,
        _log_ratios=ratios[:draws], integrated=space._integrated,
    )  # fmt: skip


@checked_names
@serial_blas
def variational(
    posterior: Posterior,
    *,
    method: str = METHODS[0],
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
) -> Fit:
    """Fit the Gaussian with the highest evidence lower bound, starting from Laplace's.

    `method` is "full-rank", or "mean-field" for independent coordinates, which understates the
    spread of correlated ones. Random effects are integrated out first. The fit is like that of
    `laplace`, with the same check, and `evidence(fit, method="elbo")` gives its bound.

    Example:
        >>> bj.variational(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    require_posterior(posterior)
    require_choice("method", method, METHODS)
    fit = quiet_variational(
        posterior, resolve_seed(seed), method, require_count("draws", draws), init
    )
    warn(*fit.warnings)
    return fit
