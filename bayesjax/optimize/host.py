"""The step of `optimize.ascent`, driven from NumPy around any batched gradient.

It compiles nothing. That suits a gradient that is compiled already, and one that keeps state or
spans threads. All arrays have a leading axis over the starts.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from bayesjax.core.hints import Slopes
from bayesjax.optimize import ascent
from bayesjax.optimize.ascent import Limits, Proposal, Search, Status

# From the search, and the value and gradient at its position.
type Propose = Callable[[Search, np.ndarray, np.ndarray], Proposal]
# Which of the running searches to give up, given those that ended at earlier steps.
type Abandon = Callable[[Search, dict[int, Search]], np.ndarray]


def _rows[T](tree: T, index: int | np.ndarray) -> T:
    return jax.tree.map(lambda array: array[index], tree)


@np.errstate(all="ignore")
def ascend(
    slopes: Slopes,
    starts: np.ndarray,
    propose: Propose,
    limits: Limits,
    abandon: Abandon | None = None,
) -> dict[int, Search]:
    """The end of each search, by the index of its start. One that was abandoned is still
    `RUNNING`. The `memory` that `propose` gets is None at first."""
    search, active = ascent.unstarted(starts, None), np.arange(len(starts))
    (value, gradient), ends = slopes(starts), dict[int, Search]()
    history: list[np.ndarray] = []
    while active.size:
        proposal = propose(search, value, gradient)
        last = ascent.has_converged(search, proposal, limits)
        line, gradient = ascent.opened(search, proposal, limits, last, np), gradient.copy()
        while (rows := line.open).any():
            values, trial = line.log_density.copy(), line.trial
            steps = trial[rows, None] * proposal.step[rows]
            values[rows], found = slopes(search.position[rows] + steps)
            values[rows] += 0 * found.sum(axis=1)  # A point without a gradient is of no use.
            line = ascent.tried(line, proposal, values, np)
            taken = rows & (line.length == trial)
            gradient[taken] = found[taken[rows]]
        history.append(np.empty((len(starts), 3)))
        history[-1][active] = np.column_stack([value, proposal.decrement, line.length])
        search = ascent.advanced(search, proposal, line, limits, np)
        running = search.status == Status.RUNNING
        if abandon and running.any():
            running &= ~abandon(search, ends)
        for row in np.flatnonzero(~running):
            own = np.array([table[active[row]] for table in history])
            ends[int(active[row])] = _rows(search, row)._replace(history=own)
        if not running.all():
            search, gradient, active = _rows((search, gradient, active), running)
        value = search.log_density
    return ends
