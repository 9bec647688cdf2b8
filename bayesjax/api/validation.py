"""`loo` and `kfold`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from bayesjax.inference import validation
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import target_of
from bayesjax.results.columns import short_names
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.results.validation import CrossValidation
from bayesjax.runtime.errors import DataError, Error, suggestion
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import checked_names, require_count, require_names, resolve_seed

_FEWEST = 100  # draws, under which a Pareto tail cannot be told from a light one


@checked_names
@serial_blas
def loo(
    fit: Fit,
    *,
    sites: Collection[str] | None = None,
    refits: int | None = None,
    seed: int | None = None,
) -> CrossValidation:
    """How well the model predicts each observation from all the others.

    This reweighs the fit's draws, by Pareto-smoothed importance sampling. Where that fails for an
    observation, the model is refitted without it, and the result says so.

    Args:
        fit: A fit by any method. An approximation is corrected first.
        sites: The observed sites to leave out and predict. By default, all.
        refits: The most observations to refit for. By default at least ten, and more if that is
            cheap.
        seed: For the refits. By default, the fit's.

    Warns if the fit did, or if an observation needed a refit and had none. Raises `ModelError` if
    observations cannot be left out one at a time, as in an autoregression.

    Example:
        >>> bj.loo(bj.nuts(coin([1, 0, 1, 1]))).pointwise.shape
        (4,)
    """
    if not isinstance(fit, Fit):
        kind = type(fit).__name__
        raise Error(f"`loo` takes a fit with draws, such as `bj.nuts(posterior)`, not a {kind}.")
    if (count := fit.positions.shape[0] * fit.positions.shape[1]) < _FEWEST:
        raise Error(f"`loo` needs at least {_FEWEST} draws, and this fit has {count}.")
    sites = None if sites is None else require_names("sites", sites)
    refits = None if refits is None else require_count("refits", refits, least=0)
    seed = fit.seed if seed is None else resolve_seed(seed)
    fit = fit if fit.log_ratios is None else fit.corrected()
    return announced(validation.loo(fit, sites, refits, seed))


def _codes(model: BoundModel, option: str, labels: Any) -> np.ndarray:
    """Numbers from zero, for labels or for the name of a column of the model's arguments."""
    arguments = model.arguments
    if isinstance(labels, str):
        short = short_names(arguments.columns)
        columns = {short[name]: column for name, column in arguments.columns.items()}
        if labels not in columns:
            raise Error(f"The model has no column {labels!r}. {suggestion(labels, columns)}")
        labels = columns[labels]
    replace(arguments, kwargs={**arguments.kwargs, option: labels}).checked()
    try:
        array = np.asarray(labels)
    except ValueError:  # Pairs of training and test rows, say.
        raise Error(f"`{option}` must hold one label for each row, such as 0, 0, 1, 2.") from None
    codes = pd.factorize(array.ravel(), sort=True)[0]
    if (codes < 0).any():
        raise DataError(f"`{option}` is missing in row {codes.argmin()}. Give every row a label.")
    return codes.reshape(array.shape)


@checked_names
@serial_blas
def kfold(
    posterior: Posterior | Fit,
    folds: Any = 10,
    groups: Any = None,
    *,
    sites: Collection[str] | None = None,
    draws: int = 500,
    seed: int | None = None,
) -> CrossValidation:
    """How well the model predicts each fold of the observations from the other folds.

    It is fitted by NUTS, and the chains then go on without each fold in turn.

    Args:
        posterior: Or a NUTS fit of it, which spares making one.
        folds: How many, or a label for each row that names its fold. The same number gives the
            same folds for any model and seed.
        groups: A label for each row, or the name of such a column among the model's arguments. A
            group is left out whole, and its effects are drawn anew from their population.
        sites: The observed sites to leave out and predict. By default, all.
        draws: For each fold, at least.
        seed: One seed gives one result.

    Warns and raises as `loo` does.

    Example:
        >>> bj.kfold(coin([1, 0, 1, 1]), folds=2).folds.size
        4
    """
    fit = posterior if isinstance(posterior, Fit) else None
    target = fit.source.get() if fit else target_of(posterior)
    seed = fit.seed if fit and seed is None else resolve_seed(seed)
    sites = None if sites is None else require_names("sites", sites)
    draws = require_count("draws", draws, least=_FEWEST)
    if np.iterable(folds):
        if groups is not None:
            raise Error("`groups` are dealt into a number of `folds`. Give folds by row alone.")
        folds = _codes(target.model, "folds", folds)
    else:
        folds = require_count("folds", folds, least=2)
    groups = None if groups is None else _codes(target.model, "groups", groups)
    fit = fit if fit and fit.sampler else None
    return announced(validation.kfold(target, fit, folds, groups, sites, draws, seed))
