"""`laplace`."""

from __future__ import annotations

from typing import Any

from bayesjax.inference import laplace as inference
from bayesjax.inference.batches import batch_laplace
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.result import announced
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_count, require_flag, resolve_seed


@checked_names
@serial_blas
def laplace(
    posterior: Posterior | Batch,
    *,
    draws: int = inference.DRAWS,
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

    Raises `ConvergenceError` if there is no mode with a definite Hessian. Warns unless importance
    sampling finds the means within 0.3 standard deviations of the posterior's, the spreads within
    25%, and the 5% and 95% points within 0.4 standard deviations.

    Example:
        >>> bj.laplace(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    draws, marginalize = require_count("draws", draws), require_flag("marginalize", marginalize)
    if isinstance(posterior, Batch):
        return announced(batch_laplace(posterior, resolve_seed(seed), draws, init, marginalize))
    target = target_of(posterior)
    if target.integrated and not marginalize:
        raise Error("This posterior is already marginal. Pass the one that the model gave.")
    return announced(inference.laplace(target, resolve_seed(seed), draws, init, marginalize))
