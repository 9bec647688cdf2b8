"""Evaluate a marginal density from Python, reusing what earlier evaluations found.

The inner search, the derivatives and the draws are separate programs that hand their results on,
so each is compiled once, whether it serves a search for the mode or a thousand nodes.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.approximate import integration
from bayesjax.approximate.integration import Conditional, Joint, Slopes, Status
from bayesjax.core import hints
from bayesjax.runtime.execution import in_parallel
from bayesjax.runtime.rows import RowWise

ROUGH = 1e-7  # a tolerance of the inner search that leaves the marginal right to about 0.001
_RECENT = 24  # ends of inner searches that are kept to start others from


class _Evaluation(NamedTuple):
    positions: np.ndarray
    values: np.ndarray
    gradients: np.ndarray
    found: Any


class Evaluator:
    """`locations` marks outer coordinates on which the inner Hessian does not depend. A call takes
    up to `batch` positions. The parts compile at the same time, in the background."""

    def __init__(self, joint: Joint, locations: np.ndarray, batch: int = 1) -> None:
        self.joint, self.locations, self.batch = joint, locations, batch
        outer, found = np.zeros(locations.size), integration.unstarted(joint)
        self._start = start = np.asarray(joint.start)
        self._programs = [
            self.compiled(integration.condition, outer, start, np.float64(0)),
            self.compiled(integration.differentiate, outer, found, np.True_, start),
        ]
        if locations.any():
            self._programs.append(self.compiled(integration.relocate, outer, found.factor, batch=1))

    def compiled(self, function: Callable[..., Any], *row: Any, batch: int = 0) -> RowWise:
        """A function of the joint density and of arguments like these."""
        return RowWise(function, self.joint, batch or self.batch, row, self.joint.has_dense_algebra)

    def wait(self) -> None:
        for program in self._programs:
            program.wait()

    def conditions(
        self, positions: np.ndarray, starts: Any = None, tolerance: float = integration.TOLERANCE
    ) -> Conditional:
        """The inner searches for one batch, as `RowWise` returns them."""
        return self._programs[0](positions, self._start if starts is None else starts, tolerance)

    def derivatives(
        self, positions: np.ndarray, found: Conditional, jacobian: bool = True, forces: Any = 0.0
    ) -> Slopes:
        """For one batch, given its `conditions`."""
        slopes = self._programs[1](positions, found, jacobian, forces)
        return Slopes(*(np.asarray(array)[: len(positions)] for array in slopes))

    def search(
        self, position: np.ndarray, start: Any = None, tolerance: float = integration.TOLERANCE
    ) -> Conditional:
        found = self.conditions(position[None], start, tolerance)
        return jax.tree.map(lambda array: np.asarray(array)[0], found)

    def _relocated(self, position: np.ndarray, near: _Evaluation) -> _Evaluation:
        if not self.locations.any():
            return near
        factor = near.found.factor
        if self.batch > 1:
            factor = jax.tree.map(lambda array: np.asarray(array)[:1], factor)
        old, new = (self._programs[2](x, factor) for x in (near.positions, position[None]))
        changes = (np.asarray(after) - np.asarray(before) for after, before in zip(new, old))
        return _Evaluation(position[None], *map(np.add, near[1:3], changes), near.found)  # type: ignore

    def _evaluate(
        self,
        positions: np.ndarray,
        jacobian: bool,
        start: Any,
        tolerance: float = integration.TOLERANCE,
    ) -> _Evaluation:
        found = self.conditions(positions, start, tolerance)
        values, gradients = self.derivatives(positions, found, jacobian)[:2]
        failed = np.asarray(found.status)[: len(positions)] != Status.CONVERGED
        if start is not None and failed.any():
            starts = np.where(failed[:, None], self._start, np.asarray(found.inner)[: failed.size])
            found = self.conditions(positions, starts, tolerance)
            values, gradients = self.derivatives(positions, found, jacobian)[:2]
        gradients = np.where(np.isnan(values)[:, None], np.nan, gradients)
        return _Evaluation(positions, values, gradients, found)

    def roaming(self, position: np.ndarray, inner: np.ndarray) -> hints.Slopes:
        """Rough values and gradients by row, with the Jacobian, for searches that lie far apart.
        An inner search starts where the nearest recent one ended, or else at this `inner` mode."""
        recent: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=_RECENT)

        def evaluate(positions: np.ndarray) -> tuple[np.ndarray, ...]:
            places, inners = zip((position, inner), *recent)
            nearest = np.linalg.norm(positions[:, None] - places, axis=2).argmin(axis=1)
            starts = np.array([inners[index] for index in nearest])
            *found, ends = self._evaluate(positions, True, starts, ROUGH)
            return *found, np.asarray(ends.inner)[: len(positions)]

        def slopes(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            batches = np.split(positions, range(self.batch, len(positions), self.batch))
            _, values, gradients, ends = map(np.concatenate, zip(*in_parallel(evaluate, batches)))
            recent.extend(compress(zip(positions, ends), np.isfinite(values)))
            return values, gradients

        return slopes

    def slopes(self, jacobian: bool) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Values and gradients by row. Inner searches start where the best so far ended."""
        best: _Evaluation | None = None
        self.wait()

        def slopes(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nonlocal best
            known = np.zeros(len(positions), bool)
            if best:
                known = np.all((positions == best.positions) | self.locations, axis=1)
            start, new = best and np.asarray(best.found.inner)[0], np.flatnonzero(~known)
            groups = [*np.flatnonzero(known)[:, None]]
            groups += [new[at : at + self.batch] for at in range(0, new.size, self.batch)]

            def evaluate(rows: np.ndarray) -> _Evaluation:
                if best and known[rows[0]]:
                    return self._relocated(positions[rows[0]], best)
                result = self._evaluate(positions[rows], jacobian, start)
                return result if len(positions) == 1 else result._replace(found=None)

            results, order = in_parallel(evaluate, groups), np.argsort(np.concatenate(groups))
            values, gradients = (np.concatenate([r[i] for r in results])[order] for i in (1, 2))
            if len(positions) == 1 and values[0] > (best.values[0] - 1e-6 if best else -np.inf):
                best = results[0]
            return values, gradients

        return slopes
