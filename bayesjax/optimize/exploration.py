"""Look for every mode: from many starts, and from each mode with its labels exchanged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from bayesjax.execution import in_parallel
from bayesjax.optimize.search import Landscape, Survey, dispersed, ranked
from bayesjax.optimize.solver import Solver

MOST_MODES = 150  # five exchangeable components have 120
_NEGLIGIBLE = 12.0  # in log density below the highest, for a mode whose relabellings are not sought


def explore(
    rng: np.random.Generator,
    landscape: Landscape,
    solver: Solver,
    found: Survey,
    count: int,
    relabelled: Callable[[np.ndarray], list[np.ndarray]],
) -> Survey:
    """Go on from a survey, with about `count` starts in all and those that `relabelled` gives."""
    ends, tried, starts = [found.best, *found.others], found.starts, list[np.ndarray]()
    while tried + len(starts) < count:
        starts += dispersed(rng, landscape, found.best)
    expanded = 0
    while True:
        top = max((end.log_density for end in ends if end.found), default=np.inf)
        for end in ends[expanded:]:
            starts += (
                relabelled(end.position)
                if end.found and end.log_density > top - _NEGLIGIBLE
                else []
            )
        expanded, modes = len(ends), [end for end in ends if end.found]
        starts = [x for x in starts if not any(mode.is_at(x, mode.log_density) for mode in modes)]
        if not starts or len(modes) >= MOST_MODES:
            return ranked(ends, np.zeros(1, bool), tried)
        for outcome in in_parallel(partial(solver.run, rival=modes[0] if modes else None), starts):
            known = any(end.is_at(outcome.position, outcome.log_density) for end in ends)
            if not known and (
                outcome.found or outcome.log_density > max(e.log_density for e in ends)
            ):
                ends.append(outcome)
        tried, starts = tried + len(starts), []
