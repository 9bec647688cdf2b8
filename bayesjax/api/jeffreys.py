"""`jeffreys`."""

from __future__ import annotations

from collections.abc import Collection

from bayesjax.inference.jeffreys import with_jeffreys_prior
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import target_of
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names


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
    return Posterior(with_jeffreys_prior(target_of(posterior), sites))
