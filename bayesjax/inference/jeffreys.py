"""Jeffreys' prior in place of a model's own."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bayesjax.frontend.layout import nudged
from bayesjax.graph.evaluate import evaluate
from bayesjax.posterior.target import SiteTarget
from bayesjax.posterior.validation import require_sites
from bayesjax.runtime.errors import Error, ModelError

_LARGEST = 30  # coordinates; every gradient differentiates the model along each of them


def with_jeffreys_prior(target: SiteTarget, sites: Collection[str] | None) -> SiteTarget:
    target.model.require_all_rows("Jeffreys' prior")
    if target.integrated or target.model.trace.discretes:
        raise ModelError(
            "Jeffreys' prior needs a likelihood with no site integrated or summed out."
        )
    layout = target.layout
    names = require_sites(
        target.model, [s.name for s in layout.trace.latents] if sites is None else sites
    )
    if not 0 < (size := layout.coordinates_of(names).sum()) <= _LARGEST:
        raise Error(
            f"Jeffreys' prior is for 1 to {_LARGEST} coordinates, and these sites have {size}."
        )
    result = target.with_priors("jeffreys", names)
    priors = [term.elements for term in result.model.trace.terms if term.name in names]
    trials = [nudged(target.centre, size) for size in (0, 0.1, 1e-9)]
    if not any(np.isfinite(sum(map(np.sum, evaluate(priors, layout.point(x))))) for x in trials):
        raise ModelError(
            f"The Fisher information of {', '.join(map(repr, names))} is singular: the data do not "
            "determine them all. Remove the redundant parameter, or name fewer `sites`."
        )
    return result
