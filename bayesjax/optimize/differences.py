"""A Hessian from differences of gradients, for solvers that run in NumPy."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from bayesjax.optimize.ascent import STEADY

DIFFERENCE = 1e-4  # in standard deviations


class Measured(NamedTuple):
    factor: np.ndarray  # of the covariance, with the signs of the curvature put right
    definite: np.ndarray
    steady: np.ndarray  # whether the basis was such a factor already


def measured(changes: np.ndarray, bases: np.ndarray) -> Measured:
    """From the gradient's rate of change along each column of a basis, in the rows of `changes`.
    Both may have leading axes."""
    identity = np.eye(bases.shape[-1])
    whitened = -changes @ bases
    sound = np.isfinite(whitened).all(axis=(-2, -1))
    # Where a difference left the support, try one a thousand times smaller.
    whitened = np.where(sound[..., None, None], (whitened + whitened.mT) / 2, 1e6 * identity)
    diagonal = np.abs(whitened.diagonal(axis1=-2, axis2=-1))
    scales = np.where(diagonal > 1e-200, diagonal, 1e-6)[..., None, :] ** -0.5
    curvatures, vectors = np.linalg.eigh(scales.mT * whitened * scales)
    factors = (bases * scales) @ vectors / np.maximum(np.abs(curvatures), 1e-8)[..., None, :] ** 0.5
    steady = np.abs(whitened - identity).max(axis=(-2, -1)) < STEADY
    return Measured(factors, sound & (curvatures[..., 0] > 0), steady)


def bfgs_updated(factor: np.ndarray, step: np.ndarray, change: np.ndarray) -> np.ndarray:
    """A factor of the covariance, after a step over which the gradient fell by `change` (Brodlie,
    Gourlay and Greenstadt 1973)."""
    whitened, curvature = np.linalg.solve(factor, step), step @ change
    if not curvature > 0:
        return factor
    along = whitened / np.sqrt(curvature * (whitened @ whitened))
    return factor + np.outer(step, along - change @ factor / curvature)
