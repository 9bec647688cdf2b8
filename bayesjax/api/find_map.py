"""`find_map`, and the search for a mode that the other methods share."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bayesjax.api.batches import batch_map
from bayesjax.api.failures import failure, names_of, values_of
from bayesjax.api.marginalize import joint_mode_doubt, marginal_advice
from bayesjax.api.model import require_posterior
from bayesjax.api.undefined import first_origin, undefined_doubt
from bayesjax.batch import Batch
from bayesjax.compiler.kinks import stepwise_sites
from bayesjax.compiler.minibatches import minibatches
from bayesjax.errors import ConvergenceError, Error, ModelError, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.angles import oriented
from bayesjax.frontend.sites import Role
from bayesjax.graph.mapping import downstream
from bayesjax.optimize import stochastic
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Landscape, Survey, make_solver, scattered, survey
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

type Init = Mapping[str, Any] | None

MAX_STEPS = 200
METHODS = ("auto", "newton", "lbfgs", "bfgs", "gd", "sgd")
_EDGE = 700.0  # a logarithm or logit this far out is the edge itself, to within 1e-300
_KINDS = {
    Verdict.MODE: "interior",
    Verdict.BOUNDARY: "boundary",
    Verdict.KINK: "kink",
    Verdict.WALL: "wall",
}


def _require_gradients(posterior: Posterior) -> None:
    for name in stepwise_sites(posterior._trace):
        raise ModelError(
            f"'{name}' reaches the likelihood only through a comparison or by rounding, so its "
            "gradient ignores the data and no mode can be found. Smooth the step, as with "
            "`jax.nn.sigmoid`, make the site discrete, or use `bj.nuts`."
        )


def facing_the_data(posterior: Posterior, landscape: Landscape) -> Landscape:
    """With any angles of its centre `oriented`, unless processes that share rows would disagree."""
    if not posterior._layout.circular.any() or posterior._placement.spans_hosts:
        return landscape
    return replace(landscape, centre=oriented(posterior._layout, landscape.centre))


def search(
    posterior: Posterior, landscape: Landscape, solver: Solver, init: Init, seed: int
) -> Survey:
    _require_gradients(posterior)
    rng = np.random.default_rng(stream(seed, Stream.SEARCH))
    landscape = facing_the_data(posterior, landscape)
    return survey(rng, landscape, solver, *posterior._placed(init, landscape.centre))


def with_factor(posterior: Posterior, mode: Outcome) -> Outcome:
    """A mode of the unconstrained density with its dense Hessian, if the search formed none."""
    if not mode.found or mode.factor is not None:
        return mode
    dense = Solver(posterior._density, posterior._layout.kinds, "dense", MAX_STEPS)
    exact = (
        dense.run(mode.position) if mode.verdict is Verdict.MODE else dense.inspect(mode.position)
    )
    if mode.verdict is Verdict.MODE and not exact.found:
        raise failure(posterior, exact)
    return replace(mode, factor=exact.factor, history=mode.history + exact.history)


def likelihood(posterior: Posterior) -> Posterior:
    """Without priors, but for those of the sites that are integrated or summed out."""
    posterior._require_roles("Maximum likelihood")
    if posterior._effects and not posterior._integrated:
        raise ModelError(
            f"Without their prior, {', '.join(map(repr, posterior._effects))} would not depend on "
            "their scale. Integrate them out: `bj.find_map(bj.marginalize(posterior), "
            "prior=False)`."
        )
    kept = {*posterior._integrated, *(site.name for site in posterior._trace.discretes)}
    # A factor that reads an integrated site is that site's prior.
    inner = {site.position for site in posterior._trace.latents if site.name in kept}
    priors = [
        t for t in posterior._trace.terms if t.role is not Role.LIKELIHOOD and t.name not in kept
    ]
    names = [t.name for t in priors if not (t.is_factor and downstream([t.elements], inner))]
    return posterior._with_priors("flat", names)


class Minibatching(NamedTuple):
    optimizer: Any = None
    batch_size: int = 256


def _by_minibatches(
    posterior: Posterior,
    jacobian: bool,
    init: Init,
    seed: int,
    max_steps: int,
    options: Minibatching,
) -> Survey:
    size, kinds = posterior._layout.size, posterior._layout.kinds
    if posterior._integrated or not 0 < size <= stochastic.LARGEST:
        raise Error(
            f"method='sgd' is for 1 to {stochastic.LARGEST:,} coordinates, with no site integrated "
            "out. Use method='auto'."
        )
    _require_gradients(posterior)
    posterior._require_all_rows("method='sgd'")
    density, columns = minibatches(posterior._compilation, options.batch_size)
    rows = stochastic.Rows(density.configured(jacobian=jacobian), columns, options.batch_size)
    rng = np.random.default_rng(stream(seed, Stream.SEARCH))
    start, fixed = posterior._placed(init, posterior._centre)
    landscape = Landscape(rows.density, kinds, start, posterior._layout.prior_box[1])
    starts = itertools.chain([start], scattered(rng, landscape, start, fixed))
    optimizer = options.optimizer or stochastic.default_optimizer()
    end = stochastic.stochastic_ascent(rng, rows, kinds, starts, optimizer, max_steps)
    if end.verdict is Verdict.SINGULAR:  # Only Newton's method can tell a boundary from a ridge.
        judged = make_solver(posterior._landscape(jacobian), "newton", max_steps).run(end.position)
        end = replace(judged, history=end.history + judged.history)
    return Survey(end, [], 1)


def differences(posterior: Posterior, best: Outcome, other: Outcome) -> str:
    """The values that most set another mode apart."""
    apart = np.abs(best.offsets(other.position)) / best.spread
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
            if end.verdict is Verdict.BAD_DERIVATIVE and not end.lacks_hessian:
                origin = first_origin(posterior, [end.position], gradient=True)
                if doubt := undefined_doubt(
                    origin, "where the density is higher than at this mode"
                ):
                    return doubts + doubt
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
    if posterior._placement.single and np.isfinite(best.log_density + best.spread.sum()):
        noise = np.random.default_rng(0).standard_normal((8, layout.size))
        steps = (
            noise * best.spread / best.inflation() if best.factor is None else noise @ best.factor.T
        )
        if best.verdict in (Verdict.MODE, Verdict.UNFINISHED):
            posterior._check_rounding(best.position + steps)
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
        others, _doubts(posterior, found) + posterior._mode_doubts(position),
        best.history, best.factor, on_boundary,
        axis_labels(posterior), posterior._integrated, _source=Source(posterior),
    )  # fmt: skip


def quiet_map(
    posterior: Posterior,
    seed: int,
    method: str = "auto",
    jacobian: bool = False,
    init: Init = None,
    max_steps: int = MAX_STEPS,
    minibatching: Minibatching | None = None,
) -> Mode:
    """`find_map`, with its warnings left in the result."""
    if not posterior._integrated:
        posterior._require_priors()
    posterior, init = posterior._started(init)
    solver = None
    if method == "sgd":
        found = _by_minibatches(
            posterior, jacobian, init, seed, max_steps, minibatching or Minibatching()
        )
    else:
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
    posterior: Posterior | Batch,
    *,
    method: str = "auto",
    jacobian: bool = False,
    init: Init = None,
    seed: int | None = None,
    max_steps: int = MAX_STEPS,
    prior: bool = True,
    optimizer: Any = None,
    batch_size: int | None = None,
) -> Any:
    """Find the `Mode` of a posterior, or of its likelihood. A batch gives a `BatchMode`.

    Args:
        method: "auto" or "newton"; "lbfgs", "bfgs" or "gd" (gradient descent), whose answers
            Newton's method confirms; or "sgd", which takes the rows in minibatches.
        jacobian: False for the mode of the parameters as declared; True for that of their
            unconstrained coordinates.
        init: Starting values for some or all sites, on the declared scale. The mode that they
            lead to is returned, even if another start finds a higher one.
        seed: For the further starts that are tried unless the density is log-concave.
        max_steps: Newton steps from each start, or rounds of "sgd". The others may take ten times
            as many.
        prior: False for maximum likelihood, within the supports that the priors declare.
        optimizer: For "sgd", any optax optimiser. Each round gives it 300 steps to cover a
            distance of about 1 in each coordinate; by default Adam, from a rate of 0.1.
        batch_size: For "sgd", the rows in a minibatch; by default 256.

    Raises `ConvergenceError` if there is no mode, the Hessian is singular, or the search fails.
    Warns of other modes, of a mode on a boundary, a kink or a wall, and of a hierarchical model's
    misleading joint mode, for which `find_map(marginalize(posterior))` is the remedy.

    Example:
        >>> bj.find_map(coin([1, 0, 1])).params["p"].round(3)
        0.667
    """
    require_choice("method", method, METHODS)
    jacobian, max_steps = require_flag("jacobian", jacobian), require_count("max_steps", max_steps)
    if method != "sgd" and (optimizer is not None or batch_size is not None):
        raise Error("`optimizer` and `batch_size` are options of method='sgd'.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise Error("`optimizer` must be an optax optimiser, such as `optax.adam(0.05)`.")
    options = Minibatching(optimizer)
    if batch_size is not None:
        options = options._replace(batch_size=require_count("batch_size", batch_size))
    if not require_flag("prior", prior) and jacobian:
        raise Error("A likelihood has no Jacobian. Leave out `jacobian` with `prior=False`.")

    def alone(posterior: Posterior, seed: int) -> Mode:
        posterior = posterior if prior else likelihood(posterior)
        mode = quiet_map(posterior, seed, method, jacobian, init, max_steps, options)
        return replace(mode, likelihood_only=not prior)

    if isinstance(posterior, Batch):
        together = (jacobian, init, max_steps) if prior and method in ("auto", "newton") else None
        return batch_map(posterior, resolve_seed(seed), method, together, alone)
    require_posterior(posterior)
    mode = alone(posterior, resolve_seed(seed))
    warn(*mode.warnings)
    return mode
