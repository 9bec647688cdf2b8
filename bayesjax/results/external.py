"""Check draws that were made elsewhere: that they follow a density, by its gradient at them.

Under any smooth density, the gradient `g` of its logarithm has mean 0, and its covariance with the
position `x` is minus the identity (Stein's identity). R-hat cannot see draws that agree with each
other and are all wrong, as those of an approximate algorithm may be. This can.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bayesjax.core.density import Density, nearest_turn, slopes_by_row
from bayesjax.core.findings import Finding, warning
from bayesjax.posterior.target import Target
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import in_batches

_DRAWS = 1000  # at most, evenly spaced
_CROSSED = 200  # coordinates, at most, whose covariance with every gradient is checked
# What matters: a mean's error in standard deviations, and a variance's as a factor.
_SHIFT, _WIDER = 0.3, 1.25**2


class Misfit(NamedTuple):
    coordinate: int
    what: str  # "mean", "spread" or "correlations"
    errors: float  # standard errors


@np.errstate(all="ignore")
def misfit(
    density: Density, positions: np.ndarray, effective: float, kept: Any = True
) -> Misfit | None:
    """The clearest departure that is both beyond chance and large enough to matter. `positions`
    are by row, and worth `effective` independent ones. Only the `kept` coordinates count."""
    x = positions[np.unique(np.linspace(0, len(positions) - 1, _DRAWS).astype(int))]
    g = in_batches(slopes_by_row, x, density.traits.batch(100), density)[1]
    x, g, count = (x - x.mean(axis=0)) * kept, np.where(kept, g, np.nan), min(effective, len(x))
    products, centred = -x * g, g - g.mean(axis=0)
    some = np.unique(np.linspace(0, density.size - 1, _CROSSED).astype(int))
    crossed = x[:, some].T @ centred / len(x) * (some[:, None] != np.arange(density.size))
    noise = np.sqrt((x[:, some] ** 2).T @ centred**2 / len(x))
    correlations = np.abs(crossed) / np.outer(x[:, some].std(axis=0), g.std(axis=0))
    shifts, ratios = np.abs(g.mean(axis=0)) / g.std(axis=0), products.mean(axis=0)
    # The products are skewed, so their own spread is too small where they are by chance.
    spreads = np.abs(ratios - 1) / np.maximum(products.std(axis=0), 2**0.5)
    scores = {
        "mean": shifts * (shifts > _SHIFT),
        "spread": spreads * ~((ratios > 1 / _WIDER) & (ratios < _WIDER)),
        "correlations": np.fmax.reduce(np.abs(crossed) / noise * (correlations > _SHIFT)),
    }
    table = np.nan_to_num(list(scores.values())) * count**0.5
    row, coordinate = np.unravel_index(table.argmax(), table.shape)
    if table.max() < 2.5 + np.sqrt(2 * np.log(crossed.size + 2 * density.size)):
        return None
    return Misfit(int(coordinate), list(scores)[row], float(table.max()))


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
