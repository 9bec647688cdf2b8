"""`marginalize`."""

from __future__ import annotations

from collections.abc import Collection

from bayesjax.inference.hierarchies import marginalised
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import require_sites, target_of
from bayesjax.runtime.errors import ModelError
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names


@checked_names
@serial_blas
def marginalize(posterior: Posterior, sites: Collection[str] | None = None) -> Posterior:
    """Integrate latent sites out of a posterior by Laplace's method, as lme4 and TMB do.

    Every method accepts the result, and its modes and fits hold the integrated sites again, with
    their uncertainty. The integral is exact where those sites are Gaussian given the rest.

    Args:
        sites: By default the random effects: Normal, multivariate Normal, log-normal and random
            walk sites whose scale is a parameter, centred or not.

    Raises `ModelError` if there are none, or if they are too many to treat as dense and have no
    structure.

    Example:
        >>> mode = bj.find_map(bj.marginalize(schools(effects, errors)))
    """
    target = target_of(posterior)
    model = target.model
    if not (names := model.effects if sites is None else require_sites(model, sites)):
        known = ", ".join(site.name for site in model.trace.latents)
        raise ModelError(
            f"{model.name} has no random effects to integrate out: no Gaussian site whose "
            f"scale is a parameter. To name others, pass `sites` from: {known}."
        )
    return Posterior(marginalised(target, names))
