"""Evaluate a marginal density from Python, reusing what earlier evaluations found."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bayesjax.approximate.integration import (
    Conditional,
    Joint,
    Status,
    condition,
    differentiate,
    relocate,
    unstarted,
)
from bayesjax.runtime.execution import Compiled, in_parallel


class _Evaluation(NamedTuple):
    position: np.ndarray
    value: np.ndarray
    gradient: np.ndarray
    found: Any


class Evaluator:
    """`locations` marks outer coordinates on which the inner Hessian does not depend. The parts
    compile at the same time, in the background."""

    def __init__(self, joint: Joint, locations: np.ndarray) -> None:
        self.joint, self.locations, large = joint, locations, joint.has_dense_algebra
        outer, found = np.zeros(locations.size), unstarted(joint)
        self._programs = [
            Compiled(condition, joint, outer, joint.start, large=large),
            Compiled(differentiate, joint, outer, found, np.True_, large=large),
        ]
        if locations.any():
            self._programs.append(Compiled(relocate, joint, outer, found.factor, large=large))

    def search(self, position: np.ndarray, start: np.ndarray | None = None) -> Conditional:
        return self._programs[0](self.joint, position, self.joint.start if start is None else start)

    def _evaluate(self, position: np.ndarray, jacobian: bool, near: Any) -> _Evaluation:
        search, differentiate, *relocate = self._programs
        if near and np.all((position == near.position) | self.locations):
            if not relocate:
                return near
            old, new = (relocate[0](self.joint, x, near.found.factor) for x in (near[0], position))
            change = map(np.subtract, new, old)
            return _Evaluation(position, *map(np.add, near[1:3], change), near.found)  # type: ignore
        found = search.start(self.joint, position, near.found.inner if near else self.joint.start)
        value, gradient = differentiate(self.joint, position, found, np.bool_(jacobian))
        if near and np.asarray(found.status) != Status.CONVERGED:
            return self._evaluate(position, jacobian, None)
        return _Evaluation(position, value, np.where(np.isnan(value), np.nan, gradient), found)

    def slopes(self, jacobian: bool) -> Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]:
        """Values and gradients by row. Inner searches start where the best so far ended."""
        best: _Evaluation | None = None
        for program in self._programs:
            program.wait()

        def slopes(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            nonlocal best

            def evaluate(position: np.ndarray) -> _Evaluation:
                result = self._evaluate(position, jacobian, best)
                return result if len(positions) == 1 else result._replace(found=None)

            results = in_parallel(evaluate, positions)
            if len(results) == 1 and results[0].value > (best.value - 1e-6 if best else -np.inf):
                best = results[0]
            return np.array([r.value for r in results]), np.array([r.gradient for r in results])

        return slopes
