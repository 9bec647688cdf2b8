"""`calibrate`."""

from __future__ import annotations

from bayesjax.inference import calibration
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import target_of
from bayesjax.results.calibration import Calibration
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_choice, require_count, resolve_seed


@checked_names
@serial_blas
def calibrate(
    posterior: Posterior, *, method: str = "nuts", simulations: int = 200, seed: int | None = None
) -> Calibration:
    """Simulation-based calibration (Talts et al. 2018) of a model and a method, "nuts" or
    "laplace".

    It draws parameters from the prior and observations from them, keeping the posterior's other
    data; fits all those data sets as one batch; and ranks each true value among its draws. If all
    is well the ranks are uniform. Warns if they are not.

    Example:
        >>> bj.calibrate(coin([1, 0, 1])).passed
        True
    """
    target, count = target_of(posterior), require_count("simulations", simulations, least=50)
    require_choice("method", method, ["nuts", "laplace"])
    return announced(calibration.calibrate(target, resolve_seed(seed), method, count))
