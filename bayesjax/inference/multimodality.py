"""Whether chains have found every mode that matters."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding, warning
from bayesjax.inference.optimisation import differences
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.posterior.target import Target

REAL_MASS = 0.01  # the share of a mode, by Laplace's method, that the chains may not miss


def missed_modes(target: Target, ends: list[Outcome], positions: np.ndarray) -> list[Finding]:
    """A warning if the draws stay away from a mode that holds real mass."""
    modes = [
        (end, end.factor) for end in ends if end.verdict is Verdict.MODE and end.factor is not None
    ]
    if len(modes) < 2:
        return []
    draws = positions.reshape(-1, positions.shape[-1])
    heights = np.array([mode.log_density for mode, _ in modes])
    masses = heights + [np.log(np.abs(np.diag(factor))).sum() for _, factor in modes]
    shares = np.exp(masses - np.logaddexp.reduce(masses))
    distances = [np.sum(Dense(f).solve(mode.offsets(draws)) ** 2, axis=1) for mode, f in modes]
    nearest = np.argmax(heights[:, None] - 0.5 * np.array(distances), axis=0)
    visits = np.bincount(nearest, minlength=len(modes)) / len(draws)
    missed = (shares > min(REAL_MASS, 0.5 * shares.max())) & (visits < 0.05 * shares)
    if not missed.any():
        return []
    main, other = (modes[index][0] for index in (visits.argmax(), missed.argmax()))
    main, other = (replace(m, position=target.declared(m.position)) for m in (main, other))
    (where, sites), share = differences(target.layout, main, other), shares[missed.argmax()]
    text = (
        f"The chains missed a mode at {where}, which holds about {share:.0%} of the posterior, so "
        "the draws describe only a part of it. If the modes differ only by labels, order the "
        "parameters; otherwise fit each in turn, starting there with `init`."
    )
    return [warning("missed_mode", text, sites, share=share)]
