"""Posteriors in closed form."""

from __future__ import annotations

import numpy as np

from bayesjax.inference.laplace import DRAWS
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.target import ModelTarget
from bayesjax.results.fit import Fit
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import Error, ModelError
from bayesjax.runtime.options import Stream, stream


def exact(model: BoundModel, seed: int, draws: int = DRAWS) -> Fit:
    if not model.trace.unknowns:
        raise Error(f"{model.name} has no latent site. `bj.evidence` gives its likelihood.")
    model.require_room(draws)
    log_evidence: float | str
    log_evidence, laws, solution = model.solve()
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    values = {name: a[None] for name, a in solution.draw(rng, draws).items()} if solution else {}
    positions = model.positions_of(values) if values else np.zeros((1, draws, 0))
    reported = model.draws_at(positions, stream(seed, Stream.DISCRETE)) | values
    try:
        model.require_proper()
    except ModelError as error:
        log_evidence = str(error)
    return Fit(
        reported, "exact", seed, model.findings, positions, model.labels,
        Source(ModelTarget(model)), laws=laws, evidence=log_evidence,
    )  # fmt: skip
