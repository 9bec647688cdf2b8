"""The logarithm of a density's integral, with one standard error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logsumexp

from bayesjax.approximate import importance
from bayesjax.approximate.importance import Estimator, Sample
from bayesjax.approximate.proposal import Proposal, fitted
from bayesjax.core.factors import Factor
from bayesjax.core.gaussian import Gaussian

_PILOT = 2000
_AIM = 0.005  # the error at which importance sampling stops


class Estimate(NamedTuple):
    value: float
    error: float
    doubt: str = ""  # why the error itself cannot be trusted


def _log_mean(logs: np.ndarray, effective: float) -> tuple[float, float]:
    """The log of a mean, and its squared error."""
    value = float(logsumexp(logs) - np.log(logs.size))
    return value, float(np.var(np.exp(logs - value)) / effective)


def by_importance(
    rng: np.random.Generator, target: Estimator, proposal: Proposal, most: int
) -> Estimate:
    """From `most` draws at most. The pilots, which the proposal was chosen by, do not count."""
    count = min(_PILOT, most // 4)
    proposal = fitted(rng, target, proposal, count)[0]
    ratios = np.zeros(0)
    while count > 0:
        ratios = np.append(ratios, proposal.sample(rng, target, 2 * count).log_ratios)
        if not np.isfinite(ratios).any():
            return Estimate(-np.inf, np.inf, "no draw has a positive density")
        value, variance = _log_mean(ratios, ratios.size)
        # In steps, so that a lucky start cannot stop it far too early.
        count = min(ratios.size, (most - ratios.size) // 2) if variance > _AIM**2 else 0
    weights = importance.weigh(ratios)
    doubt = (
        f"a few draws dominate the weights (Pareto k {weights.pareto_k:.2f}; "
        f"{weights.effective_size:.0f} of {ratios.size} are effective)"
    )
    return Estimate(value, variance**0.5, "" if weights.reliable else doubt)


def by_bridge(
    rng: np.random.Generator,
    target: Estimator,
    draws: tuple[np.ndarray, np.ndarray],
    factor: Factor,
    effective: Callable[[np.ndarray], float],
) -> Estimate:
    """Meng and Wong's (1996) optimal bridge, between chains and a Gaussian with this factor.

    `draws` are positions and log densities, by (chain, draw). Their first quarter only places the
    Gaussian. `effective` gives the ESS of a series; the error is Frühwirth-Schnatter's (2004).
    """
    (positions, values), cut = draws, draws[0].shape[1] // 4
    gaussian = Gaussian(positions[:, :cut].mean(axis=(0, 1)), factor)
    kept = positions[:, cut:]
    own = Sample(kept, gaussian.log_density(kept), values[:, cut:]).log_ratios
    other = importance.evaluated(target, *gaussian.sample(rng, 2 * own.size)).log_ratios
    return bridged(own, other, effective, lambda series: series.size)


def bridged(
    own: np.ndarray,
    other: np.ndarray,
    effective: Callable[[np.ndarray], float],
    other_effective: Callable[[np.ndarray], float],
) -> Estimate:
    """The log of the ratio of two integrals, from the log ratio of the first density to the second
    at its `own` draws and at those of the `other`."""
    odds = np.log(min(effective(own), own.size) / min(other_effective(other), other.size))
    value = float(np.median(own))
    for _ in range(200):
        above = -np.logaddexp(odds, value - other)
        below = -np.logaddexp(odds + own - value, 0)
        change = _log_mean(above, 1)[0] - _log_mean(below, 1)[0]
        value += change
        if not abs(change) > 1e-9:
            break
    variance = _log_mean(above, other_effective(np.exp(above)))[1]
    variance += _log_mean(below, effective(np.exp(below)))[1]
    shared = min(expit(other + odds - value).sum(), np.exp(below).sum())
    overlap = "the chains and the Gaussian fitted to them hardly overlap"
    return Estimate(value, variance**0.5, "" if shared > 30 and abs(change) < 1e-6 else overlap)
