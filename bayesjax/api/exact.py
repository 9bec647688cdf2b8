"""`exact`."""

from __future__ import annotations

import numpy as np

from bayesjax.api.laplace import DRAWS
from bayesjax.api.model import require_posterior
from bayesjax.conjugacy.enumeration import enumerate_states
from bayesjax.conjugacy.reading import Law
from bayesjax.conjugacy.solution import Solution
from bayesjax.errors import DataError, Error, ModelError, warn
from bayesjax.execution import serial_blas
from bayesjax.options import Stream, checked_names, require_count, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.fit import Fit
from bayesjax.results.mode import axis_labels
from bayesjax.results.storage import Source


def solve(posterior: Posterior) -> tuple[float, dict[str, Law], Solution | None]:
    """The log evidence and the marginal laws, or a `ModelError` that says why there are none."""
    posterior._require_priors()
    posterior._require_all_rows("An exact answer")
    trace = posterior._trace
    if trace.latents or not trace.discretes:
        solution = Solution(trace)
        return solution.log_evidence, solution.laws, solution
    log_evidence, laws = enumerate_states(trace, posterior._layout.trial_points(np.zeros(0)))
    if not log_evidence > -np.inf:
        raise DataError("The observations are impossible in every state of the latent sites.")
    return log_evidence, laws, None


def quiet_exact(posterior: Posterior, seed: int, draws: int = DRAWS) -> Fit:
    """`exact`, with its warnings left in the result."""
    posterior = posterior._whole
    if not posterior._trace.unknowns:
        raise Error(f"{posterior._name} has no latent site. `bj.evidence` gives its likelihood.")
    posterior._require_room(draws)
    log_evidence: float | str
    log_evidence, laws, solution = solve(posterior)
    values = (
        solution.draw(np.random.default_rng(stream(seed, Stream.DRAWS)), draws) if solution else {}
    )
    values = {name: array[None] for name, array in values.items()}
    positions = posterior._positions_of(values) if values else np.zeros((1, draws, 0))
    reported = posterior._report(positions, stream(seed, Stream.DISCRETE)) | values
    try:
        posterior._require_proper()
    except ModelError as error:
        log_evidence = str(error)
    return Fit(
        reported, "exact", seed, posterior._doubts, positions, axis_labels(posterior),
        Source(posterior), _laws=laws, _log_evidence=log_evidence,
    )  # fmt: skip


@checked_names
@serial_blas
def exact(posterior: Posterior, *, draws: int = DRAWS, seed: int | None = None) -> Fit:
    """The posterior in closed form, for a conjugate or a purely discrete model.

    The fit has `distributions`, `log_evidence` and `predictive(...)`, and independent `draws`.

    Raises `ModelError`, naming the site that breaks conjugacy, for any other model.

    Example:
        >>> bj.exact(coin([1, 0, 1])).distributions["p"].concentration1
        array(3.)
    """
    require_posterior(posterior)
    fit = quiet_exact(posterior, resolve_seed(seed), require_count("draws", draws))
    warn(*fit.warnings)
    return fit
