"""A quick look for the mode that borrows a gradient which is compiled already.

The compiled solvers take as long to build as the NUTS kernel does, which would double the time to
a first fit. Most posteriors need none of their care. So NUTS first tries Newton steps on the host,
from all starts at once, with Hessians from differences of its kernel's gradient. That vouches only
for a clean mode or an evident funnel, and leaves every other case to `optimize.search`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bayesjax.core.density import Density, Kind, has_edges, within_half_turn
from bayesjax.core.hints import Hints
from bayesjax.optimize import host
from bayesjax.optimize.ascent import Limits, Search, Status
from bayesjax.optimize.differences import Differences, as_curvature
from bayesjax.optimize.outcome import FAR, Outcome, Verdict, unjudged
from bayesjax.optimize.search import Survey, dispersed, ranked
from bayesjax.optimize.solver import reach

_TOLERANCE = 1e-5  # of the decrement, before the last step
_STEPS = 40
_GRACE = 4  # steps that lower starts may go on for, once the first has converged
# Differences of gradients cannot tell a worse-conditioned Hessian from a singular one.
_INFLATION = 1e4


class QuickSolver:
    """`slopes(density, positions)` gives values and gradients by row."""

    def __init__(self, slopes: Callable[..., Any], kinds: np.ndarray) -> None:
        self._slopes, self.kinds = slopes, kinds

    def _outcome(self, search: Search) -> Outcome:
        outcome = unjudged(search._replace(memory=as_curvature(search.memory)), self.kinds)
        verdict = Verdict.MODE if search.status == Status.CONVERGED else Verdict.UNFINISHED
        return replace(
            outcome, verdict=verdict if np.isfinite(search.log_density) else Verdict.BAD_VALUE,
            direction=0 * outcome.direction, history=[("newton", search.history)],
        )  # fmt: skip

    def _is_lost(self, centre: np.ndarray, search: Search, ends: dict[int, Search]) -> np.ndarray:
        """The starts that have nothing more to add."""
        travel = np.where(has_edges(self.kinds), search.position - centre, 0.0)
        collapsed = travel.min(axis=1) < -2 * FAR
        if 0 not in ends:
            return collapsed
        if (first := ends[0]).status != Status.CONVERGED:
            return np.ones(len(search.position), bool)
        offsets = search.position - first.position
        offsets = np.where(self.kinds == Kind.CIRCULAR, within_half_turn(offsets), offsets)
        gaps = np.sum(np.linalg.solve(first.memory.factor, offsets.T) ** 2, axis=0)
        arriving = search.memory.definite & (search.decrement < 1) & (gaps < 0.25)
        late = search.steps > first.steps + _GRACE
        return collapsed | arriving | (late & (search.log_density < first.log_density))

    def _climb(self, density: Density, starts: np.ndarray, steps: int) -> list[Outcome]:
        """The ends of the first start and of those others that converge."""
        slopes = partial(self._slopes, density)
        limits = Limits(steps, reach(density, self.kinds), _TOLERANCE)
        lost = partial(self._is_lost, starts[0])
        ends = host.ascend(slopes, starts, Differences(slopes), limits, lost)
        found = [self._outcome(ends.pop(0))]
        for end in ends.values():
            known = any(mode.is_at(end.position, end.log_density) for mode in found)
            found += [self._outcome(end)] if end.status == Status.CONVERGED and not known else []
        return found

    def inspect(self, position: np.ndarray, steps: int, density: Density) -> Outcome:
        """The value and curvature at a point, or where a few steps from it lead."""
        return self._climb(density, position[None], steps)[0]

    def survey(
        self,
        rng: np.random.Generator,
        density: Density,
        hints: Hints,
        start: np.ndarray,
        fixed: np.ndarray,
    ) -> Survey | None:
        """As `optimize.search.survey`, or None if that is needed."""
        pairs = 0 if hints.concave else max(2, 12 // start.size)
        others = dispersed(rng, density, hints, None)[: 2 * pairs] if pairs else []
        first, *ends = self._climb(density, np.array([start, *others]), _STEPS)
        travel = np.where(has_edges(self.kinds), first.position - start, 0.0)
        if not first.found and np.isfinite(first.log_density) and travel.min() < -FAR:
            first = replace(first, verdict=Verdict.COLLAPSE, direction=-1.0 * (travel < -FAR))
            return Survey(first, [], 1)
        if not first.found or first.inflation().max() > _INFLATION:
            return None
        return ranked([first, *ends], fixed, 1 + len(others))
