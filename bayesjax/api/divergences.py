"""Whether chains are in trouble because the density, or its gradient, is NaN beside them."""

from __future__ import annotations

import numpy as np

from bayesjax.api.coordinates import Coordinates
from bayesjax.api.undefined import Origin, first_origin, undefined_doubt
from bayesjax.errors import ModelError
from bayesjax.graph.program import operations
from bayesjax.mcmc.chains import Chains, Tuning, Window
from bayesjax.mcmc.sampler import Samples

_PROBES = 100
_CUT_OFF = 0.1  # the share of the probes that fail when a wall runs through the bulk of the draws


def _failed_probes(chains: Chains, starts: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The points without a density or a gradient, among some that lie about a standard deviation
    of the `draws` from the `starts`."""
    rng, draws = np.random.default_rng(0), draws.reshape(-1, chains.size)
    starts, ahead, behind = (rng.choice(rows, _PROBES) for rows in (starts, draws, draws))
    probes = starts + 0.7 * (ahead - behind)
    return probes[~np.isfinite(chains.evaluate(probes).log_density)]


def _origin(space: Coordinates, failed: np.ndarray, gradient: bool) -> Origin | None:
    if not len(failed) or space.posterior._placement.spans_hosts:
        return None
    return first_origin(space.posterior, space.original(failed[None])[0], gradient)


def undefined_nearby(space: Coordinates, chains: Chains, samples: Samples) -> list[str]:
    """A sentence if that is why trajectories diverged."""
    diverged = samples.positions[samples.stats.diverging > 0]
    if not len(diverged):
        return []
    origin = _origin(space, _failed_probes(chains, diverged, samples.positions), gradient=True)
    return undefined_doubt(origin, "right beside the draws, where trajectories diverge")


class CholeskyWatch:
    """Stops a warm-up whose chains are pressed against a matrix that only rounding makes singular.

    The posterior goes on beyond that, so the draws would be wrong. They would also take minutes,
    since the gradient there is mostly rounding error. Chains may merely pass by on their way from
    their starts, so it takes three windows in a row.
    """

    def __init__(self, space: Coordinates, chains: Chains) -> None:
        self.space, self.chains, self.windows = space, chains, 0
        terms = space.posterior._trace.terms
        self.factorises = "cholesky" in operations([term.elements for term in terms])

    def __call__(self, window: Window, tuning: Tuning) -> None:
        stuck = np.median(window.stats.tree_depth) >= tuning.max_depth
        origin = None
        if self.factorises and (stuck or window.stats.diverging.any()):
            later = window.positions[:, window.positions.shape[1] // 2 :]
            failed = _failed_probes(self.chains, np.concatenate(later), later)
            if stuck or len(failed) >= _CUT_OFF * _PROBES:
                origin = _origin(self.space, failed, gradient=False)
        self.windows = self.windows + 1 if origin and origin.by_rounding else 0
        if origin and self.windows > 2:
            raise ModelError(f"The density is NaN where the posterior lies: {origin.explanation()}")
