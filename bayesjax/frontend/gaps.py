"""Find missing values that the model's own NumPy code has turned into ordinary numbers.

Every comparison with NaN is false, so `x > 0` files a missing row with the negative ones, and no
NaN ever reaches JAX. Such a model treats NaN exactly as it treats one extreme and not the other,
whereas a model that masks the row treats it like both, and one that imputes it like neither.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from bayesjax.errors import DataError
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import first, has_gaps, row_name
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Trace
from bayesjax.graph.evaluate import evaluate

_EXTREME = 1e30


def _terms_at(trace: Trace, position: np.ndarray) -> dict[str, float]:
    values = evaluate([term.elements for term in trace.terms], Layout(trace).point(position))
    return {term.name: float(np.sum(value)) for term, value in zip(trace.terms, values)}


@np.errstate(all="ignore")
def check_compared_gaps(
    bind: Callable[[Arguments], Trace], trace: Trace, arguments: Arguments, position: np.ndarray
) -> None:
    """Stop if a NaN in the arguments acts as a number. `bind` traces the model on other data."""
    gaps = [(n, a) for n, a in arguments.arrays() if has_gaps(a) and np.isnan(a).any()]
    if not gaps:
        return
    as_is = _terms_at(trace, position)
    try:
        low, high = (
            _terms_at(bind(arguments.with_gaps_at(sign * _EXTREME)), position) for sign in (-1, 1)
        )
    except Exception:  # The model's very structure depends on what is missing.
        return
    for site, value in as_is.items():
        if (low.get(site) == value) != (high.get(site) == value):
            places = " and ".join(f"`{n}`{row_name(first(np.isnan(a)))}" for n, a in gaps[:3])
            raise DataError(
                f"A missing value (NaN) reaches site '{site}' through a comparison, which treats "
                f"it as a number. See {places}. Drop the row, fill it in, or hide it with "
                "`numpyro.handlers.mask`."
            )
