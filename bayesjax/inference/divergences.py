"""Whether chains are in trouble because the density, or its gradient, is NaN beside them."""

from __future__ import annotations

import numpy as np

from bayesjax.core.findings import Finding
from bayesjax.graph.program import operations
from bayesjax.inference.undefined import Origin, check_origin, first_origin
from bayesjax.mcmc.chains import Chains, Window
from bayesjax.mcmc.sampler import Samples
from bayesjax.mcmc.tuning import Tuning
from bayesjax.posterior.target import Target
from bayesjax.runtime.errors import ModelError

_PROBES = 100
_CUT_OFF = 0.1  # the share of the probes that fail when a wall runs through the bulk of the draws


def _failed_probes(chains: Chains, starts: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The points without a density or a gradient, among some that lie about a standard deviation
    of the `draws` from the `starts`."""
    rng, draws = np.random.default_rng(0), draws.reshape(-1, chains.size)
    starts, ahead, behind = (rng.choice(rows, _PROBES) for rows in (starts, draws, draws))
    probes = starts + 0.7 * (ahead - behind)
    return probes[~np.isfinite(chains.evaluate(probes).log_density)]


def _origin(target: Target, failed: np.ndarray, gradient: bool) -> Origin | None:
    if not len(failed) or target.placement.spans_hosts:
        return None
    return first_origin(target, failed, gradient)


def undefined_nearby(target: Target, chains: Chains, samples: Samples) -> list[Finding]:
    """A warning if that is why trajectories diverged."""
    diverged = samples.positions[samples.stats.diverging > 0]
    if not len(diverged):
        return []
    origin = _origin(target, _failed_probes(chains, diverged, samples.positions), gradient=True)
    return check_origin(origin, "right beside the draws, where trajectories diverge")


class CholeskyWatch:
    """Stops a warm-up whose chains are pressed against a matrix that only rounding makes singular.

    The posterior goes on beyond that, so the draws would be wrong. They would also take minutes,
    since the gradient there is mostly rounding error. Chains may merely pass by on their way from
    their starts, so it takes three windows in a row.
    """

    def __init__(self, target: Target, chains: Chains) -> None:
        self.target, self.chains, self.windows = target, chains, 0
        terms = target.model.trace.terms
        self.factorises = "cholesky" in operations([term.elements for term in terms])

    def __call__(self, window: Window, tuning: Tuning) -> None:
        stuck = np.median(window.stats.tree_depth) >= tuning.max_depth
        origin = None
        if self.factorises and (stuck or window.stats.diverging.any()):
            later = window.positions[:, window.positions.shape[1] // 2 :]
            failed = _failed_probes(self.chains, np.concatenate(later), later)
            if stuck or len(failed) >= _CUT_OFF * _PROBES:
                origin = _origin(self.target, failed, gradient=False)
        self.windows = self.windows + 1 if origin and origin.by_rounding else 0
        if origin and self.windows > 2:
            raise ModelError(f"The density is NaN where the posterior lies: {origin.explanation()}")
