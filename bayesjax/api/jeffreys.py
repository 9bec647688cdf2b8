"""`jeffreys`."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bayesjax.api.model import require_posterior, require_sites
from bayesjax.errors import Error, ModelError
from bayesjax.execution import serial_blas
from bayesjax.frontend.layout import nudged
from bayesjax.graph.evaluate import evaluate
from bayesjax.options import checked_names
from bayesjax.posterior import Posterior

_LARGEST = 30  # coordinates; every gradient differentiates the model along each of them


@checked_names
@serial_blas
def jeffreys(posterior: Posterior, sites: Collection[str] | None = None) -> Posterior:
    """The same posterior with Jeffreys' prior in place of the priors of `sites`, by default all.

    The prior is derived from the Fisher information of the observed sites, on the supports that the
    model declares. It is not normalised, so the result has no evidence.

    Raises `ModelError` if the information of an observed site is unknown or singular.

    Example:
        >>> fit = bj.nuts(bj.jeffreys(coin([1, 0, 1])))  # Beta(2.5, 1.5)
    """
    require_posterior(posterior)
    posterior._require_all_rows("Jeffreys' prior")
    if posterior._integrated or posterior._trace.discretes:
        raise ModelError(
            "Jeffreys' prior needs a likelihood with no site integrated or summed out."
        )
    layout = posterior._layout
    names = require_sites(
        posterior, [s.name for s in layout.trace.latents] if sites is None else sites
    )
    if not 0 < (size := layout.coordinates_of(names).sum()) <= _LARGEST:
        raise Error(
            f"Jeffreys' prior is for 1 to {_LARGEST} coordinates, and these sites have {size}."
        )
    result = posterior._with_priors("jeffreys", names)
    priors = [term.elements for term in result._trace.terms if term.name in names]
    trials = [nudged(posterior._centre, size) for size in (0, 0.1, 1e-9)]
    if not any(np.isfinite(sum(map(np.sum, evaluate(priors, layout.point(x))))) for x in trials):
        raise ModelError(
            f"The Fisher information of {', '.join(map(repr, names))} is singular: the data do not "
            "determine them all. Remove the redundant parameter, or name fewer `sites`."
        )
    return result
