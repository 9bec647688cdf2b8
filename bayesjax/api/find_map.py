"""`find_map`, and the search for a mode that the other methods share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from bayesjax.api.failures import failure, names_of, values_of
from bayesjax.api.marginalize import joint_mode_doubt, marginal_advice
from bayesjax.api.model import require_posterior
from bayesjax.compiler.kinks import stepwise_sites
from bayesjax.errors import ConvergenceError, ModelError, warn
from bayesjax.execution import serial_blas
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Landscape, Survey, make_solver, survey
from bayesjax.optimize.solver import Solver
from bayesjax.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    require_flag,
    resolve_seed,
    stream,
)  # fmt: skip
from bayesjax.posterior import Posterior
from bayesjax.results.mode import Mode, axis_labels
from bayesjax.results.storage import Source

Init = Mapping[str, Any] | None

MAX_STEPS = 200
_EDGE = 700.0  # a logarithm or logit this far out is the edge itself, to within 1e-300
_KINDS = {
    Verdict.MODE: "interior",
    Verdict.BOUNDARY: "boundary",
    Verdict.KINK: "kink",
    Verdict.WALL: "wall",
}


def search(
    posterior: Posterior, landscape: Landscape, solver: Solver, init: Init, seed: int
) -> Survey:
    for name in stepwise_sites(posterior._trace):
        raise ModelError(
            f"'{name}' reaches the likelihood only through a comparison or by rounding, so its "
            "gradient ignores the data and no mode can be found. Smooth the step, as with "
            "`jax.nn.sigmoid`, make the site discrete, or use `bj.nuts`."
        )
    rng = np.random.default_rng(stream(seed, Stream.SEARCH))
    return survey(rng, landscape, solver, *posterior._placed(init, landscape.centre))


def differences(posterior: Posterior, best: Outcome, other: Outcome) -> str:
    """The values that most set another mode apart."""
    apart = np.abs(other.position - best.position) / best.spread
    furthest = [int(index) for index in np.argsort(-apart)[:3] if apart[index] > 0.1 * apart.max()]
    return values_of(posterior._layout, other.position, sorted(furthest))


def _doubts(posterior: Posterior, found: Survey) -> list[str]:
    best, layout, doubts = found.best, posterior._layout, posterior._doubts
    if best.verdict is Verdict.BOUNDARY:
        doubts.append(
            f"The mode has {names_of(layout, best)} on the boundary of its support, where it has "
            "no standard error; the others' are conditional on it. `bj.nuts` gives its uncertainty."
        )
    if best.verdict in (Verdict.KINK, Verdict.WALL):
        what = "a kink, where the density has no derivative"
        if best.verdict is Verdict.WALL:
            what = "a wall where the density drops to zero, so its gradient is not zero"
        doubts.append(
            f"The mode of {names_of(layout, best)} is on {what}. The Hessian ignores that, so it "
            "gives no valid standard errors. `bj.nuts` gives the uncertainty."
        )
    modes = sorted((end for end in found.others if end.found), key=lambda end: -end.log_density)
    if modes:
        gap = modes[0].log_density - best.log_density
        height = f"{'higher' if gap > 0 else 'lower'} by {abs(gap):.3g} in log density"
        height = "just as high" if abs(gap) < 1e-3 else height
        doubts.append(
            f"The {found.starts} starts disagreed: there is another mode at "
            f"{differences(posterior, best, modes[0])}, {height}. "
            "`other_modes` lists them, and `init` selects one."
        )
    for end in found.others:
        if not end.found and end.log_density > best.log_density + 1e-3:
            doubts.append(
                f"This mode is only local: from another start the density rose higher, without "
                f"reaching a mode, along {names_of(layout, end)} "
                f"({differences(posterior, best, end)}). Check whether the posterior is proper."
            )
            break
    return doubts


def make_mode(posterior: Posterior, found: Survey, jacobian: bool, seed: int) -> Mode:
    """The result of a search, or the error that says why it has none."""
    best, layout = found.best, posterior._layout
    # With the Jacobian, a density that levels out towards a boundary has infinite mass there.
    if not best.found or (jacobian and best.verdict is Verdict.BOUNDARY):
        raise failure(posterior, best)
    on_boundary = (best.direction != 0) & (best.verdict is Verdict.BOUNDARY)
    position = np.where(on_boundary, _EDGE * best.direction, best.position)
    others = [
        {"params": layout.constrain(end.position), "log_density": end.log_density}
        for end in found.others
        if end.found
    ]
    return Mode(
        posterior._params(position), best.log_density, jacobian,
        position, _KINDS[best.verdict], " then ".join(dict(best.history)), seed, found.starts,
        others, _doubts(posterior, found), best.history, best.factor, on_boundary,
        axis_labels(posterior), posterior._integrated, _source=Source(posterior),
    )  # fmt: skip


def quiet_map(
    posterior: Posterior, seed: int, method: str = "auto", jacobian: bool = False,
    init: Init = None, max_steps: int = MAX_STEPS,
) -> Mode:  # fmt: skip
    """`find_map`, with its warnings left in the result."""
    if not posterior._integrated:
        posterior._require_priors()
    posterior, init = posterior._started(init)
    landscape = posterior._landscape(jacobian)
    solver = make_solver(landscape, method, max_steps, exact=False)
    found = search(posterior, landscape, solver, init, seed)
    if posterior._integrated or not posterior._effects:
        return make_mode(posterior, found, jacobian, seed)
    try:
        mode = make_mode(posterior, found, jacobian, seed)
    except ConvergenceError as error:
        raise ConvergenceError(f"{error} {marginal_advice(posterior)}", error.best) from None
    return replace(mode, warnings=mode.warnings + joint_mode_doubt(posterior, solver, found.best))


@checked_names
@serial_blas
def find_map(
    posterior: Posterior,
    *,
    method: str = "auto",
    jacobian: bool = False,
    init: Init = None,
    seed: int | None = None,
    max_steps: int = MAX_STEPS,
) -> Mode:
    """Find the mode of a posterior.

    Args:
        method: "newton", "lbfgs" (which Newton's method then confirms), or "auto".
        jacobian: False for the mode of the parameters as declared; True for that of their
            unconstrained coordinates.
        init: Starting values for some or all sites, on the declared scale. The mode that they
            lead to is returned, even if another start finds a higher one.
        seed: For the further starts that are tried unless the density is log-concave.
        max_steps: Newton steps from each start. L-BFGS may take ten times as many.

    Raises `ConvergenceError` if there is no mode, the Hessian is singular, or the search fails.
    Warns of other modes, of a mode on a boundary, a kink or a wall, and of a hierarchical model's
    misleading joint mode, for which `find_map(marginalize(posterior))` is the remedy.

    Example:
        >>> bj.find_map(coin([1, 0, 1])).params["p"].round(3)
        0.667
    """
    require_posterior(posterior)
    require_choice("method", method, ["auto", "newton", "lbfgs"])
    jacobian, max_steps = require_flag("jacobian", jacobian), require_count("max_steps", max_steps)
    mode = quiet_map(posterior, resolve_seed(seed), method, jacobian, init, max_steps)
    for message in mode.warnings:
        warn(message)
    return mode
