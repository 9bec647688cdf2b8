"""`metropolis`."""

from __future__ import annotations

from bayesjax.inference import metropolis as inference
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_choice, require_count, resolve_seed


@checked_names
@serial_blas
def metropolis(
    posterior: Posterior,
    *,
    method: str = inference.METHODS[0],
    chains: int = Settings.chains,
    draws: int = Settings.draws,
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
    target = target_of(posterior)
    require_choice("method", method, inference.METHODS)
    shape = require_count("chains", chains), require_count("draws", draws)
    init = None if init is None else target.model.by_site(init)
    return announced(inference.metropolis(target, resolve_seed(seed), method, shape, init))
