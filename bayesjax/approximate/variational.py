"""The Gaussian with the highest evidence lower bound.

The bound is estimated from one fixed set of draws, which makes it a smooth, deterministic function
with a real stopping rule (Giordano, Ingram and Broderick 2024). The draws come in opposed pairs and
have exactly unit covariance, so the answer is exact for a Gaussian posterior.
"""

from __future__ import annotations

import numpy as np

from bayesjax.core import policy
from bayesjax.core.density import Density, slopes_by_row
from bayesjax.core.factors import Dense
from bayesjax.core.gaussian import Gaussian
from bayesjax.runtime.execution import in_batches

_PAIRS = (32, 150)  # the fewest and the most, unless the dimension needs more
_TOLERANCE = 1e-3  # of the gradient, in standard deviations


def _noise(rng: np.random.Generator, density: Density, full: bool) -> np.ndarray:
    pairs = policy.evaluations(density, 0.01, *_PAIRS)
    half = rng.standard_normal((max(pairs, 3 * density.size if full else 0), density.size))
    if len(half) > density.size:
        half = np.linalg.qr(half)[0]
    half *= len(half) ** 0.5 / np.linalg.norm(half, axis=0)
    return np.vstack([half, -half])


def maximise_bound(
    rng: np.random.Generator, density: Density, start: Gaussian, full: bool
) -> tuple[Gaussian, bool] | None:
    """From a Laplace approximation, whose units the search works in; with whether it converged.
    None if the density is zero somewhere in the bulk of every Gaussian near it."""
    from scipy.optimize import minimize

    noise, size = _noise(rng, density, full), density.size
    factor = start.matrix
    conditional = 1 / np.linalg.norm(np.linalg.inv(factor), axis=0)
    basis = factor if full else np.diag(conditional)
    below = np.tril_indices(size if full else 0, -1)
    batch = min(len(noise), 1000 if density.traits.work < 1e4 else 32)

    def unpacked(vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        root = np.diag(np.exp(vector[size : 2 * size]))
        root[below] = vector[2 * size :]
        return start.mean + factor @ vector[:size], root

    def loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        mean, root = unpacked(vector)
        positions = mean + noise @ (basis @ root).T
        values, gradients = in_batches(
            slopes_by_row, positions, batch, density, large=density.traits.large
        )
        by_root = (gradients @ basis).T @ noise / len(noise)
        slope = [gradients.mean(axis=0) @ factor, np.diag(by_root * root) + 1, by_root[below]]
        return -values.mean() - vector[size : 2 * size].sum(), -np.concatenate(slope)

    vector = np.zeros(2 * size + len(below[0]))
    with np.errstate(all="ignore"):
        first, slope = loss(vector)
        if not np.isfinite(first + slope.sum()):
            return None

        def guarded(vector: np.ndarray) -> tuple[float, np.ndarray]:
            """Relative to the start, and finite, so that the line search can step back."""
            value, slope = loss(vector)
            return (value - first, slope) if np.isfinite(value + slope.sum()) else (1e3, 0 * vector)

        options = {"gtol": _TOLERANCE, "ftol": 1e-10, "maxiter": 500}
        result = minimize(guarded, vector, jac=True, method="L-BFGS-B", options=options)
    mean, root = unpacked(result.x)
    return Gaussian(mean, Dense(basis @ root)), bool(np.abs(result.jac).max() < 50 * _TOLERANCE)
