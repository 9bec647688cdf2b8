"""Check draws that another algorithm has made."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesjax.core.density import nearest_turn
from bayesjax.core.findings import Finding, warning
from bayesjax.posterior.target import Target
from bayesjax.results.scores import misfit
from bayesjax.runtime.errors import Error


def checked_positions(target: Target, positions: Any) -> np.ndarray:
    """A float64 copy, or an error that says what is wrong with them."""
    expected = f"`positions` must be real numbers shaped (chain, draw, {target.size})"
    try:
        given = np.asarray(positions)
    except (TypeError, ValueError):
        raise Error(f"{expected}, and these have no one shape.") from None
    if given.dtype.kind not in "fiu" or given.shape[2:] != (target.size,) or not given.size:
        one_chain = " For one chain, pass `positions[None]`." * (given.shape[1:] == (target.size,))
        raise Error(f"{expected}, not {given.dtype} of shape {given.shape}.{one_chain}")
    given = given.astype(float)
    for chain, draw, coordinate in np.argwhere(~np.isfinite(given))[:1]:
        raise Error(
            f"`positions` has {given[chain, draw, coordinate]} for "
            f"'{target.layout.name(coordinate)}' at draw {draw} of chain {chain}, so the "
            "algorithm failed there. Run it again with a smaller step or another start."
        )
    return given


def check_density(
    target: Target, positions: np.ndarray, values: np.ndarray, effective: float
) -> list[Finding]:
    """Whether draws, at which the log density has these `values`, could be the target's."""
    if (impossible := ~np.isfinite(values)).any():
        text = (
            f"The density is zero or NaN at {impossible.sum()} of the {values.size} draws, so they "
            "are not from this posterior. Check that they are positions of `posterior.target()`."
        )
        return [warning("impossible_draws", text, share=impossible.mean())]
    if np.isnan(effective):  # They are too few or never moved, which has its own warning.
        return []
    rows = positions.reshape(-1, target.size)
    centres = target.layout.centres(np.angle(np.exp(1j * rows).mean(axis=0)))
    rows = nearest_turn(rows, centres)
    # The identity fails where a density jumps, as an angle's does if it fills its whole turn.
    kept = ~np.any(np.abs(rows - centres) > 0.9 * np.pi, axis=0)
    found = misfit(target.density, rows, effective, kept)
    if found is None:
        return []
    text = (
        f"The draws of '{target.layout.name(found.coordinate)}' do not follow the posterior: its "
        f"gradient shows an error in their {found.what}, of {found.errors:.0f} standard errors. "
        "The algorithm may be approximate, or not have converged; compare with `bj.nuts`. A "
        "density that drops to zero at a bound which its priors do not declare can cause this too."
    )
    return [warning("biased_draws", text, target.layout.sites(found.coordinate), z=found.errors)]
