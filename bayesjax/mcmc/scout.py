"""A quick look for the mode that borrows the gradient of the NUTS kernel.

The compiled solvers take as long to build as the kernel does, which would double the time to a
first fit. Most posteriors need none of their care. So NUTS first tries plain Newton steps in NumPy,
from all starts at once, with Hessians from differences of gradients. It vouches only for a clean
mode or an evident funnel, and leaves every other case to `optimize`.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.linalg import rq

from bayesjax.core.hints import Hints
from bayesjax.density import Density, Kind, has_edges
from bayesjax.mcmc.chains import Chains
from bayesjax.optimize.differences import DIFFERENCE, measured
from bayesjax.optimize.outcome import FAR, History, Outcome, Verdict
from bayesjax.optimize.search import Survey, dispersed, ranked
from bayesjax.optimize.solver import reach

LARGEST = 150  # coordinates, past which the compiled L-BFGS repays its compiling
_TOLERANCE = 1e-5  # of the decrement, before the last step
# Of a step, all tried at once. A scale that is far too small grows by only a half in each full one.
_LENGTHS = np.array([1.0, 12, 4, 2, 0.4, 0.1, 0.01, 1e-4, 1e-7])
_STEPS = 40
_GRACE = 4  # steps that lower starts may go on for, once the first has converged
# Differences of gradients cannot tell a worse-conditioned Hessian from a singular one.
_INFLATION = 1e4


class Scout:
    def __init__(self, chains: Chains, kinds: np.ndarray) -> None:
        self.chains, self.kinds, self.reach = chains, kinds, reach(chains.density, kinds)

    def _curvature(self, points: np.ndarray, bases: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each point: the value, the gradient, a factor of the covariance from differences
        along the columns of its basis, and whether that was definite, and already right."""
        shifts = np.concatenate([0 * points[:, None], DIFFERENCE * bases.mT], axis=1)
        _, values, gradients = self.chains.evaluate(points[:, None] + shifts)
        changes = (gradients[:, 1:] - gradients[:, :1]) / DIFFERENCE
        changes[~np.isfinite(values).all(axis=1)] = np.nan
        return values[:, 0], gradients[:, 0], *measured(changes, bases)

    @np.errstate(all="ignore")
    def _climb(self, starts: np.ndarray, steps: int) -> list[Outcome]:
        """The ends of the first start and of those others that converge."""
        points, bases = starts.copy(), np.tile(np.eye(starts.shape[1]), (len(starts), 1, 1))
        active, ends, rows = np.arange(len(starts)), dict[int, Outcome](), []
        deadline = steps
        for step in range(steps + 1):
            values, gradients, factors, definite, steady = self._curvature(points, bases)
            whitened = np.einsum("sd,sde->se", gradients, factors)
            moves = np.einsum("sde,se->sd", factors, whitened)
            decrements = (whitened**2).sum(axis=1)
            rows.append(np.full((len(starts), 3), np.nan))
            rows[-1][active] = np.column_stack([values, decrements, np.ones_like(values)])
            travel = np.where(has_edges(self.kinds), points - starts[active], 0.0)
            converged = definite & steady & (decrements < _TOLERANCE)
            lost = ~np.isfinite(values + decrements) | (travel.min(axis=1) < -2 * FAR)
            if 0 in ends and step >= deadline:
                lost |= values < ends[0].log_density
            if 0 in ends:  # A start that is about to arrive at the same mode has nothing to add.
                gaps = np.linalg.solve(ends[0].factor, ends[0].offsets(points + moves).T)
                lost |= definite & (decrements < 1) & (np.sum(gaps**2, axis=0) < 0.25)
            over = converged | lost | (step == steps)
            for row in np.flatnonzero(converged | (over & (active == 0))):
                position = points[row] + moves[row] if converged[row] else points[row]
                if active[row] and any(end.is_at(position, values[row]) for end in ends.values()):
                    continue
                history = [("newton", np.array([table[active[row]] for table in rows]))]
                end = _outcome(
                    position,
                    values[row],
                    gradients[row],
                    factors[row],
                    converged[row],
                    history,
                    definite[row],
                )
                ends[int(active[row])] = replace(end, circular=self.kinds == Kind.CIRCULAR)
                deadline = min(deadline, step + _GRACE) if not active[row] else deadline
            if over.all() or (0 in ends and not ends[0].found):
                break
            active, points, bases, moves, values = (
                a[~over] for a in (active, points, factors, moves, values)
            )
            near = (definite & (decrements < 0.1))[~over].all() and np.all(
                np.abs(moves) < self.reach
            )
            points = points + moves if near else self._advanced(points, values, moves)
        return [ends.pop(0), *ends.values()]

    def _advanced(self, points: np.ndarray, values: np.ndarray, moves: np.ndarray) -> np.ndarray:
        longest = np.min(self.reach / np.abs(moves), axis=1, keepdims=True)
        lengths = np.minimum(_LENGTHS * np.minimum(longest, 1.0), longest)
        trials, reached, _ = self.chains.evaluate(
            points[:, None] + lengths[..., None] * moves[:, None]
        )
        reached[:, 0] += 1e-6  # Near a mode the full step is right, whatever rounding says.
        best = np.arange(len(points)), reached.argmax(axis=1)
        return np.where((reached[best] >= values)[:, None], trials[best], points)

    def inspect(self, position: np.ndarray, steps: int, density: Density) -> Outcome:
        """The value and curvature at a point, or where a few steps from it lead. The chains take
        on the density."""
        self.chains.density = density
        return self._climb(position[None], steps)[0]

    def survey(
        self, rng: np.random.Generator, hints: Hints, start: np.ndarray, fixed: np.ndarray
    ) -> Survey | None:
        """As `optimize.search.survey`, or None if that is needed."""
        pairs = 0 if hints.concave or start.size > 50 else max(2, 12 // start.size)
        others = dispersed(rng, self.chains.density, hints, None)[: 2 * pairs] if pairs else []
        first, *ends = self._climb(np.array([start, *others]), _STEPS)
        travel = np.where(has_edges(self.kinds), first.position - start, 0.0)
        if not first.found and np.isfinite(first.log_density) and travel.min() < -FAR:
            first = replace(first, verdict=Verdict.COLLAPSE, direction=-1.0 * (travel < -FAR))
            return Survey(first, [], 1)
        if not first.found or first.inflation().max() > _INFLATION:
            return None
        ends = [end for end in ends if not first.is_at(end.position, end.log_density)]
        return ranked([first, *ends], fixed, 1 + len(others))


def _outcome(
    position: np.ndarray,
    value: float,
    gradient: np.ndarray,
    factor: np.ndarray,
    converged: bool,
    history: History,
    definite: bool,
) -> Outcome:
    verdict = (
        Verdict.MODE if converged else Verdict.UNFINISHED if value > -np.inf else Verdict.BAD_VALUE
    )
    return Outcome(
        verdict, position, float(value), np.linalg.norm(factor, axis=1), np.zeros_like(position),
        gradient, rq(factor, mode="r", check_finite=False), history, definite=bool(definite),
    )  # fmt: skip
