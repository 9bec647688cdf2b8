"""`find_modes`."""

from __future__ import annotations

from bayesjax.inference import modes
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.modes import Modes
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_count, resolve_seed


@checked_names
@serial_blas
def find_modes(
    posterior: Posterior, *, starts: int = modes.STARTS, init: Init = None, seed: int | None = None
) -> Modes:
    """Find the distinct modes of a posterior, and the share of its mass around each.

    After the search that `laplace` makes, more run on all cores: from about `starts` dispersed
    points, from as many again while new modes turn up, and from each mode with its labels
    exchanged. These are modes of the unconstrained density, with any random effects integrated
    out. No search can prove that it has found them all.

    Raises `ConvergenceError` if there is none.

    Example:
        >>> len(bj.find_modes(coin([1, 0, 1])))
        1
    """
    target, starts = target_of(posterior), require_count("starts", starts)
    return announced(modes.find_modes(target, resolve_seed(seed), init, starts))
