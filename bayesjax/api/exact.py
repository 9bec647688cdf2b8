"""`exact`."""

from __future__ import annotations

from bayesjax.inference import exact as inference
from bayesjax.inference.laplace import DRAWS
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import target_of
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_count, resolve_seed


@checked_names
@serial_blas
def exact(posterior: Posterior, *, draws: int = DRAWS, seed: int | None = None) -> Fit:
    """The posterior in closed form, for a conjugate or a purely discrete model.

    The fit has `distributions`, `log_evidence` and `predictive(...)`, and independent `draws`.

    Raises `ModelError`, naming the site that breaks conjugacy, for any other model.

    Example:
        >>> bj.exact(coin([1, 0, 1])).distributions["p"].concentration1
        array(3.)
    """
    model, draws = target_of(posterior).model, require_count("draws", draws)
    return announced(inference.exact(model, resolve_seed(seed), draws))
