"""Look for every mode: from many starts, and from each mode with its labels exchanged."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from bayesjax.core.density import Kind
from bayesjax.core.hints import Hints
from bayesjax.optimize.outcome import Outcome, log_densities
from bayesjax.optimize.search import Survey, dispersed, ranked
from bayesjax.optimize.solver import Solver
from bayesjax.runtime.execution import in_parallel

MOST_MODES = 150  # five exchangeable components have 120
_ROUNDS, _UNSEEN = 8, 0.03  # of starts at most, until a new one is this unlikely to find a new mode
_SCREENED = 100  # points whose density is merely looked at, for each start
_NEGLIGIBLE = 12.0  # in log density below the highest, for a mode whose relabellings are not sought


class _Explorer:
    def __init__(self, solver: Solver, found: Survey) -> None:
        self.solver, self.ends, self.tried = solver, [found.best, *found.others], found.starts

    @property
    def modes(self) -> list[Outcome]:
        return [end for end in self.ends if end.found]

    def run(self, starts: list[np.ndarray]) -> list[float]:
        """The height of each mode that the starts reach."""
        rival = max(self.modes, key=lambda mode: mode.log_density, default=None)
        outcomes = in_parallel(partial(self.solver.run, rival=rival), starts)
        for outcome in outcomes:
            known = any(end.is_at(outcome.position, outcome.log_density) for end in self.ends)
            highest = outcome.log_density > max(end.log_density for end in self.ends)
            if not known and (outcome.found or highest):
                self.ends.append(outcome)
        self.tried += len(starts)
        return [outcome.log_density for outcome in outcomes if outcome.found]

    def relabel(self, relabelled: Callable[[np.ndarray], list[np.ndarray]]) -> None:
        done = 0
        while done < len(modes := self.modes) < MOST_MODES:
            floor = max(mode.log_density for mode in modes) - _NEGLIGIBLE
            starts = [
                x for m in modes[done:] if m.log_density > floor for x in relabelled(m.position)
            ]
            self.run([x for x in starts if not any(m.is_at(x, m.log_density) for m in modes)])
            done = len(modes)


def _from_prior(rng: np.random.Generator, hints: Hints, count: int) -> np.ndarray:
    real = np.nan_to_num(hints.width, nan=np.fmax(hints.span, 1.0))
    width = np.where(hints.kinds == Kind.REAL, real, 1.7)  # a uniform's, in logits
    return hints.centre + width * rng.standard_normal((count, width.size))


def explore(
    rng: np.random.Generator,
    hints: Hints,
    solver: Solver,
    found: Survey,
    count: int,
    relabelled: Callable[[np.ndarray], list[np.ndarray]],
) -> tuple[Survey, bool]:
    """Go on from a survey, with about `count` starts, and many more if modes keep turning up.

    Also says whether they have stopped. The share of starts that alone reached their height
    estimates the chance that another would find a new one (Good 1953).
    """
    explorer, heights, complete = _Explorer(solver, found), list[float](), False
    for _ in range(_ROUNDS):
        starts = list(_from_prior(rng, hints, count // 4))
        while len(starts) < count:
            starts += dispersed(rng, solver.density, hints, found.best)
        heights += explorer.run(starts)
        if len(explorer.modes) > 1:  # The highest may have a narrow basin, but not a low one.
            trials = _from_prior(rng, hints, _SCREENED * count)
            explorer.run(list(trials[np.argsort(-log_densities(solver.density, trials))[:8]]))
        reached = np.unique(np.round(heights, 2), return_counts=True)[1]
        complete = np.sum(reached == 1) <= _UNSEEN * len(heights) + 1
        if complete or len(explorer.modes) >= MOST_MODES:
            break
    explorer.relabel(relabelled)
    complete = complete and len(explorer.modes) < MOST_MODES
    return ranked(explorer.ends, np.zeros(1, bool), explorer.tried), complete
