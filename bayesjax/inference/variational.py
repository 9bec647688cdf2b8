"""The Gaussian with the highest evidence lower bound, from Laplace's."""

from __future__ import annotations

import numpy as np

from bayesjax.approximate import importance
from bayesjax.approximate.variational import maximise_bound
from bayesjax.core.findings import warning
from bayesjax.inference.hierarchies import reduced
from bayesjax.inference.laplace import DRAWS, check_gaussian, expansion
from bayesjax.inference.modes import within_a_turn
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.fit import Fit
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import ConvergenceError
from bayesjax.runtime.options import Stream, stream

METHODS = ("full-rank", "mean-field")


def variational(
    target: SiteTarget, seed: int, method: str = METHODS[0], draws: int = DRAWS, init: Init = None
) -> Fit:
    target.model.require_priors()
    target.model.require_room(draws)
    space, init = reduced(target).started(init)
    rng = np.random.default_rng(stream(seed, Stream.DRAWS))
    estimator, (mode, start) = space.estimator(rng), expansion(space, seed, init)
    centres = space.layout.centres(mode.position)
    found = maximise_bound(rng, space.density.around(centres), start, method == "full-rank")
    if found is None:
        raise ConvergenceError(
            "The density is zero at points near its mode, so every Gaussian has a bound of minus "
            "infinity. Declare the bounds that the data imply in the priors, or use `bj.nuts`.",
            mode.params,
        )
    (gaussian, converged), estimator = found, within_a_turn(estimator, centres)
    count, name = max(draws, importance.CHECKED), f"{method} variational"
    sample, weights, doubts = check_gaussian(
        space, rng, (gaussian, estimator), (count, count), name
    )
    # The Gaussian is fitted to the density itself, so a kink at the mode is no matter.
    findings = [finding for finding in mode.findings if finding.code != "kink_mode"] + doubts
    if not converged:
        text = "The search for the best Gaussian did not converge. Run `bj.nuts(posterior)`."
        findings.append(warning("bound_not_maximised", text))
    positions = sample.extras[0][None, :draws]
    return Fit(
        target.model.draws_at(positions, stream(seed, Stream.DISCRETE)), name, seed, findings,
        positions, mode.labels, Source(target), mode, pareto_k=weights.pareto_k,
        log_ratios=sample.log_ratios[:draws], integrated=space.integrated,
    )  # fmt: skip
