"""`calibrate`."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from numpyro import handlers

from bayesjax import prediction
from bayesjax.api.laplace import laplace
from bayesjax.api.model import require_posterior
from bayesjax.api.nuts import nuts
from bayesjax.batch import Batch
from bayesjax.errors import Error, InferenceWarning, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.datasets import shared
from bayesjax.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    resolve_seed,
    stream,
)
from bayesjax.posterior import Posterior
from bayesjax.results.calibration import RANKS, Calibration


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
    require_posterior(posterior)
    require_choice("method", method, ["nuts", "laplace"])
    count, seed = require_count("simulations", simulations, least=50), resolve_seed(seed)
    posterior._require_all_rows("Calibration")
    posterior._require_proper()
    observed, latent = list(posterior._observed), [site.name for site in posterior._trace.latents]
    if (
        posterior._integrated
        or not observed
        or any(term.is_factor for term in posterior._trace.terms)
    ):
        raise Error(
            "Calibration simulates the observed sites of a whole model, so it needs some, and no "
            "`factor`. Bind the model to any observations of the right shape."
        )
    truth = prediction.from_prior(posterior, count, stream(seed, Stream.PREDICT), observed + latent)
    function = posterior._definition.function

    def simulated(observations: Any, args: Any, kwargs: Any) -> None:
        handlers.condition(function, observations)(*args, **kwargs)

    data = {
        name: truth[name][0].astype(float if truth[name].dtype.kind == "f" else int)
        for name in observed
    }
    own = data, shared(posterior._arguments.args), shared(dict(posterior._arguments.kwargs))
    definition = replace(posterior._definition, function=simulated, precision="float64", shard=None)
    batch = Batch(definition, own, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", InferenceWarning)  # The result counts them.
        fits: Any = (
            nuts(batch, seed=seed)
            if method == "nuts"
            else laplace(batch, draws=RANKS - 1, seed=seed)
        )
    fitted = fits.status != "failed"
    ranks = {}
    rng = np.random.default_rng(stream(seed, Stream.RESAMPLE))
    for name in latent:
        draws = fits.draws[name].reshape(count, -1, *truth[name].shape[2:])
        spaced = draws[:, np.linspace(0, draws.shape[1] - 1, RANKS - 1).astype(int)]
        below, equal = (
            compare(spaced, truth[name][0][:, None]).sum(axis=1) for compare in (np.less, np.equal)
        )
        ranks[name] = (below + rng.integers(equal + 1))[fitted]  # A constant ties with every draw.
    result = Calibration(ranks, fits.status, fits.messages, method, seed, fits._labels)
    warn(*result.warnings)
    return result
