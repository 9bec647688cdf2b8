"""Check that draws follow a density, by its gradient at them.

Under any smooth density, the gradient `g` of its logarithm has mean 0, and its covariance with the
position `x` is minus the identity (Stein's identity). R-hat cannot see draws that agree with each
other and are all wrong, as those of an approximate algorithm may be. This can.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from bayesjax.core.density import Density, slopes_by_row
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
