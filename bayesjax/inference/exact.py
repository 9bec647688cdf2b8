"""Posteriors in closed form."""

from __future__ import annotations

import numpy as np

from bayesjax.conjugacy.enumeration import enumerate_states
from bayesjax.conjugacy.reading import Law
from bayesjax.conjugacy.solution import Solution
from bayesjax.inference.laplace import DRAWS
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.target import ModelTarget
from bayesjax.results.fit import Fit
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import DataError, Error, ModelError
from bayesjax.runtime.options import Stream, stream


def solve(model: BoundModel) -> tuple[float, dict[str, Law], Solution | None]:
    """The log evidence and the marginal laws, or a `ModelError` that says why there are none."""
    model.require_priors()
    model.require_all_rows("An exact answer")
    trace = model.trace
    if trace.latents or not trace.discretes:
        solution = Solution(trace)
        return solution.log_evidence, solution.laws, solution
    log_evidence, laws = enumerate_states(trace, model.layout.trial_points(np.zeros(0)))
    if not log_evidence > -np.inf:
        raise DataError("The observations are impossible in every state of the latent sites.")
    return log_evidence, laws, None


def exact(model: BoundModel, seed: int, draws: int = DRAWS) -> Fit:
    if not model.trace.unknowns:
        raise Error(f"{model.name} has no latent site. `bj.evidence` gives its likelihood.")
    model.require_room(draws)
    log_evidence: float | str
    log_evidence, laws, solution = solve(model)
    values = (
        solution.draw(np.random.default_rng(stream(seed, Stream.DRAWS)), draws) if solution else {}
    )
    values = {name: array[None] for name, array in values.items()}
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
