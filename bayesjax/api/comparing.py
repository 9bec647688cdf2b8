"""Compare models by their evidence, and methods by their answers."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bayesjax.inference import calibration, comparison
from bayesjax.inference import evidence as inference
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init, ModelTarget
from bayesjax.posterior.validation import target_of
from bayesjax.results.calibration import Calibration
from bayesjax.results.comparison import Comparison, checked_tolerance, chosen_elements
from bayesjax.results.evidence import BayesFactor, Evidence
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.results.verdicts import TOLERANCE
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import (
    checked_names,
    require_choice,
    require_count,
    require_names,
    resolve_seed,
)
from bayesjax.storage.records import Detached


def _evidence(source: Any, method: str, seed: int) -> Evidence:
    require_choice("method", method, inference.METHODS)
    if isinstance(source, Fit):
        return inference.evidence(source.source.get(), seed, method, source)
    if not isinstance(source, Posterior | Detached):
        raise Error(
            f"The evidence is of one posterior or its fit, not of a {type(source).__name__}. "
            "Call the model with its data to get one, or take `batch[i]`."
        )
    return inference.evidence(target_of(source), seed, method)


@checked_names
@serial_blas
def evidence(
    posterior: Posterior | Fit, *, method: str = "auto", seed: int | None = None
) -> Evidence:
    """The log marginal likelihood of a posterior, or of the one behind a fit, with its error.

    Args:
        method: "exact", "laplace", "importance", "bridge", "nested", or "elbo" for a lower bound.
            "auto" tries exact, importance, bridge and nested in turn, until one passes its checks.
            "bridge" reuses the draws of a NUTS fit, and "elbo" those of a variational one.

    Raises `ModelError`, naming the site, if a prior is improper. Warns if the checks fail.

    Example:
        >>> round(bj.evidence(coin([1, 0, 1])).log_evidence, 4)
        -2.4849
    """
    return announced(_evidence(posterior, method, resolve_seed(seed)))


@checked_names
@serial_blas
def bayes_factor(
    *models: Any, prior: Any = None, method: str = "auto", seed: int | None = None
) -> BayesFactor:
    """Compare two or more models of the same observations by their evidence.

    Args:
        models: Posteriors, fits or results of `evidence`; or one list of those, or one mapping
            from names to them.
        prior: The models' prior probabilities or odds, in order or by name; by default equal.
        method: As in `evidence`.

    Raises `DataError` if the models were fitted to different observations.

    Example:
        >>> bj.bayes_factor(coin([1] * 12), fair([1] * 12)).reading
        'decisive'
    """
    named = models[0] if len(models) == 1 and isinstance(models[0], Mapping) else None
    if len(models) == 1 and isinstance(models[0], list | tuple):
        models = tuple(models[0])
    given = list(named.values() if named else models)
    if hasattr(prior, "keys"):
        if not named or set(prior.keys()) != set(named):
            raise Error("A `prior` by name needs the models as a mapping with the same names.")
        prior = [prior[name] for name in named]
    if len(given) < 2:
        raise Error("A Bayes factor compares two or more models.")
    try:
        odds = np.ones(len(given)) if prior is None else np.array(prior, float).reshape(len(given))
    except (TypeError, ValueError):
        odds = np.zeros(1)
    if not np.all((odds > 0) & np.isfinite(odds)):
        raise Error(f"`prior` must be {len(given)} positive numbers, one for each model.")
    seed = resolve_seed(seed)
    results = [
        m if isinstance(m, Evidence) else _evidence(m, method, seed + i)
        for i, m in enumerate(given)
    ]
    names = [str(name) for name in named] if named else [own.model for own in results]
    if len(set(names)) < len(names):
        names = [f"{name} {index}" for index, name in enumerate(names, 1)]
    result = BayesFactor(dict(zip(names, results)), odds / odds.sum(), seed)
    inference.require_comparable(result.evidence)
    return announced(result)


@checked_names
@serial_blas
def compare(
    posterior: Posterior,
    methods: Collection[str] = comparison.DEFAULT,
    *,
    sites: Collection[str] | None = None,
    tolerance: float | tuple[float, float] = TOLERANCE[0],
    max_growth: int | None = None,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Run several methods, and say whether each was good enough.

    They are measured against the exact answer if there is one, and otherwise against NUTS. A
    verdict allows for the Monte Carlo error of both sides, and is "too close to call" where that
    could decide it. The mode of a hierarchical model is the marginal one, and the components of a
    mixture are aligned first. A method that gives no answer is reported in the result, not raised.
    Code that one method compiles is reused by the next, and counts towards the first.

    Args:
        methods: Any of "map", "mle", "laplace", "variational", "metropolis", "nuts" and "exact",
            and any `method` of `find_map`, `variational` or `metropolis`.
        sites: What to judge: continuous latent or deterministic sites, or elements such as "b[2]".
            By default all continuous latent sites.
        tolerance: The error allowed in each estimate, in posterior standard deviations. The ends
            of its 90% interval are allowed 1.75 times as much. A pair sets the two apart, and
            infinity ignores either.
        max_growth: How many times their usual draws the methods may make, where that promises to
            settle a close call. By default 16 for a quick model, and down to 2 for a slow one.

    Example:
        >>> print(bj.compare(coin([1, 0, 1] * 100), ["map", "laplace"]).verdict)
        MAP is good enough: it agrees with the exact answer.
        Laplace is good enough: it agrees with the exact answer.
    """
    target = target_of(posterior)
    model = target.model
    model.require_continuous()
    runs = comparison.runs(target, resolve_seed(seed), init, progress)
    methods = require_names("methods", methods)
    for method in methods:
        require_choice("method", method, runs)
    names = [site.name for site in model.trace.latents]
    if sites is not None:
        shapes = {name: node.shape for name, node in model.real_sites.items()}
        chosen_elements(shapes, model.labels, names := require_names("sites", sites))
    most = None if max_growth is None else require_count("max_growth", max_growth)
    criteria = comparison.Criteria(names, checked_tolerance(tolerance), most)
    whole = ModelTarget(model)
    whole.placed(init, whole.centre)  # A bad `init` is an error, and no failure of a method.
    return announced(comparison.compare(target, runs, methods, criteria))


@checked_names
@serial_blas
def calibrate(
    posterior: Posterior, *, method: str = "nuts", simulations: int = 200, seed: int | None = None
) -> Calibration:
    """Simulation-based calibration (Talts et al. 2018) of a model and a method, "nuts" or
    "laplace".

    It draws parameters from the prior and observations from them, keeping the posterior's other
    data; fits all those data sets as one batch; and ranks each true value among its draws. If all
    is well the ranks are uniform. Warns if they are not.

    Example:
        >>> bj.calibrate(coin([1, 0, 1])).passed
        True
    """
    target, count = target_of(posterior), require_count("simulations", simulations, least=50)
    require_choice("method", method, ["nuts", "laplace"])
    return announced(calibration.calibrate(target, resolve_seed(seed), method, count))
