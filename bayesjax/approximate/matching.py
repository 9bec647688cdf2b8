"""Fit a Gaussian to a density from its gradients, where a mode would mislead or is missing.

Under the fit, the mean of the gradient is zero and its regression on the position is minus the
precision. Those are the conditions of the variational Gaussian, which stays out of the neck of a
funnel. The averages are over opposite points along random axes, and exact for a Gaussian density.
"""

from __future__ import annotations

import numpy as np

from bayesjax.core.factors import Dense
from bayesjax.core.gaussian import Gaussian
from bayesjax.core.hints import Slopes

_ROUNDS = 30
_FIRST_SPREAD = 0.1
_LEAST_CURVATURE = 0.4  # in the units of the last round, so that a spread grows by 1.6 at most
_LONGEST = 6.0  # the root mean square of a step, in standard deviations


@np.errstate(all="ignore")
def matched(rng: np.random.Generator, slopes: Slopes, start: np.ndarray) -> Gaussian | None:
    """None if it does not settle."""
    size, settled = start.size, list[tuple[np.ndarray, np.ndarray]]()
    mean, root = start, _FIRST_SPREAD * np.eye(size)
    for _ in range(_ROUNDS):
        axes = np.linalg.qr(rng.standard_normal((size, size)))[0]
        offsets = size**0.5 * axes @ root.T
        slopes(mean[None])  # The inner searches of a marginal then start from there.
        pulls = slopes(np.vstack([mean + offsets, mean - offsets]))[1] @ root
        if not np.isfinite(pulls).all():
            root = root / 2
            continue
        precision = axes.T @ (pulls[size:] - pulls[:size]) / (2 * size**0.5)
        curvatures, vectors = np.linalg.eigh((precision + precision.T) / 2)
        own = vectors * np.maximum(np.abs(curvatures), _LEAST_CURVATURE) ** -0.5
        step = pulls.mean(axis=0) @ own
        length = np.sqrt(np.mean(step**2))
        mean, root = mean + root @ own @ step * min(1, _LONGEST / length), root @ own
        is_near = length < 0.3 and np.abs(np.log(np.abs(curvatures))).mean() < 0.3
        settled = [*settled, (mean, root @ root.T)] if is_near else []
        if len(settled) == 3:
            means, covariances = zip(*settled)
            return Gaussian(np.mean(means, 0), Dense(np.linalg.cholesky(np.mean(covariances, 0))))
    return None
