"""The log likelihood of each observation at the draws of a fit."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bayesjax.graph.nodes import variable
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.draws import at_draws
from bayesjax.prediction.drawing import Draws
from bayesjax.prediction.planning import Call


def log_likelihood(
    model: BoundModel,
    draws: Mapping[str, np.ndarray],
    positions: np.ndarray,
    call: Call,
    seed: np.random.SeedSequence,
) -> Draws:
    """By observed site, shaped (chain, draw, ...)."""
    # A purely discrete model has no variable that would give the shape of the draws.
    given = model.variables_at(positions) or {variable((0,)): positions}
    return at_draws(model.compilation.pointwise(), given, "Ask for fewer draws.")
