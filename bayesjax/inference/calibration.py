"""Simulation-based calibration (Talts et al. 2018)."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpyro import handlers

from bayesjax.frontend.datasets import shared
from bayesjax.inference.batches import batch_laplace, batch_nuts
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.target import Target
from bayesjax.prediction.drawing import from_prior
from bayesjax.results.calibration import RANKS, Calibration
from bayesjax.runtime.errors import Error
from bayesjax.runtime.options import Stream, stream


def calibrate(target: Target, seed: int, method: str, count: int) -> Calibration:
    model = target.model
    model.require_all_rows("Calibration")
    model.require_proper()
    observed, latent = list(model.observed), [site.name for site in model.trace.latents]
    if target.integrated or not observed or any(term.is_factor for term in model.trace.terms):
        raise Error(
            "Calibration simulates the observed sites of a whole model, so it needs some, and no "
            "`factor`. Bind the model to any observations of the right shape."
        )
    truth = from_prior(model, count, stream(seed, Stream.PREDICT), observed + latent)
    function = model.definition.function

    def simulated(observations: Any, args: Any, kwargs: Any) -> None:
        handlers.condition(function, observations)(*args, **kwargs)

    data = {
        name: truth[name][0].astype(float if truth[name].dtype.kind == "f" else int)
        for name in observed
    }
    own = data, shared(model.arguments.args), shared(dict(model.arguments.kwargs))
    definition = replace(model.definition, function=simulated, precision="float64", shard=None)
    batch = Batch(definition, own, {})
    if method == "nuts":
        fits = batch_nuts(batch, seed, Settings(), None)
    else:
        fits = batch_laplace(batch, seed, RANKS - 1, None, marginalize=True)
    fitted = fits.status != "failed"
    ranks = {}
    rng = np.random.default_rng(stream(seed, Stream.RESAMPLE))
    for name in latent:
        draws = fits.draws[name].reshape(count, -1, *truth[name].shape[2:])
        spaced = draws[:, np.linspace(0, draws.shape[1] - 1, RANKS - 1).astype(int)]
        value = truth[name][0][:, None]
        below, equal = np.sum(spaced < value, axis=1), np.sum(spaced == value, axis=1)
        ranks[name] = (below + rng.integers(equal + 1))[fitted]  # A constant ties with every draw.
    return Calibration(ranks, fits.status, fits.messages, method, seed, fits.labels)
