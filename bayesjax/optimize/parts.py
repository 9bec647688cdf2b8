"""Steps on a streamed density whose rows are shared out among threads.

XLA runs the loops of one program in turn, since they share its scratch memory. So the parts are
separate calls.
"""

from __future__ import annotations

from itertools import product

import numpy as np

from bayesjax.density import Density
from bayesjax.execution import Compiled, in_parallel
from bayesjax.optimize.differences import bfgs_updated

_PARTS = 8  # whatever the number of cores, so that the rounding is the same
_NEAR = 1e-3  # a decrement from which one step here, and two of the compiled search, converge


def slopes_of(density: Density) -> Compiled:
    """The value and gradient, compiling in the background."""
    return Compiled(Density.value_and_gradient, density, np.zeros(density.size), large=True)


def on_all_cores(
    density: Density, position: np.ndarray, factor: np.ndarray, steps: int
) -> tuple[np.ndarray, list[tuple[float, float, float]]]:
    """BFGS steps from a good `factor` of the covariance, for as long as full ones gain. Returns
    where they lead, and rows of history."""
    slopes = slopes_of(density).wait()
    parts = [density.configured(part=part, parts=_PARTS) for part in range(_PARTS)]
    rows: list[tuple[float, float, float]] = []
    step, before = np.zeros((2, position.size))
    for _ in range(steps):
        trial = position + step
        values, gradients = zip(*in_parallel(lambda pair: slopes(*pair), product(parts, [trial])))
        value, gradient = np.mean(values), np.mean(gradients, axis=0)
        if not np.isfinite(value + gradient.sum()) or (rows and value < rows[-1][0]):
            break
        factor = bfgs_updated(factor, step, before - gradient)
        position, before, step = trial, gradient, factor @ (gradient @ factor)
        rows.append((value, step @ gradient, 1.0))
        if step @ gradient < _NEAR:
            return position + step, rows
    return position, rows
