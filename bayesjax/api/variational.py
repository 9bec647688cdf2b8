"""`variational`."""

from __future__ import annotations

from bayesjax.inference import variational as inference
from bayesjax.inference.laplace import DRAWS
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_choice, require_count, resolve_seed


@checked_names
@serial_blas
def variational(
    posterior: Posterior,
    *,
    method: str = inference.METHODS[0],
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
    target, draws = target_of(posterior), require_count("draws", draws)
    require_choice("method", method, inference.METHODS)
    return announced(inference.variational(target, resolve_seed(seed), method, draws, init))
