"""The arguments of a model as columns, under the names by which plots and ArviZ know them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from bayesjax.graph.evaluate import value_of
from bayesjax.posterior.bound import BoundModel
from bayesjax.runtime.errors import Error

_MOST = 1000  # arrays: xarray takes a millisecond for each, and a list of records has one a field
_LAST_KEY = re.compile(r"""\[(['"])(?P<key>.+?)\1\]$|\.(?P<field>\w+)$""")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """`income` for `data['income']`, unless another argument or column is called that too."""

    def last(name: str) -> str:
        found = _LAST_KEY.search(name, max(name.rfind("]["), 0))
        return found["key"] or found["field"] if found else name

    short = {name: last(name) for name in names}
    users = Counter(short.values())
    return {name: own if users[own] == 1 else name for name, own in short.items()}


def constant_data(
    model: BoundModel, new: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The numeric arguments that are not the observations: of the fit, and among the `new` ones
    of a prediction.

    Under the name of a right-censored site, ArviZ looks for 1 where the event was seen. So that is
    added, and an argument with the name of an observed site gains the suffix `_data`.
    """
    if (count := len(model.arguments.columns)) > _MOST:
        raise Error(f"The arguments hold {count:,} separate values, too many to name one by one.")
    old, observed = model.arguments.numbers, model.observed
    names = short_names({**model.arguments.columns, **new})

    def is_response(name: str) -> bool:
        # Two numbers may well be equal by chance, and two arrays hardly.
        sites = [s for s, y in observed.items() if y.size > 1 or s == names[name]]
        return any(_equal(old[name], observed[site]) for site in sites)

    def named(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        kept = {names[name]: array for name, array in arrays.items() if name not in responses}
        return {name + "_data" * (name in observed): array for name, array in kept.items()}

    responses = set(filter(is_response, old))
    return named(old) | _events(model), named(new)


def _equal(array: np.ndarray, observed: np.ndarray) -> bool:
    return array.dtype.kind in "biuf" and np.array_equal(array, observed, equal_nan=True)


def _events(model: BoundModel) -> dict[str, np.ndarray]:
    flags = {
        term.name: term.arguments.get("censored")
        for term in model.trace.terms
        if term.distribution == "RightCensoredDistribution" and term.name in model.observed
    }
    return {
        site: np.broadcast_arrays(value_of(flag) == 0, model.observed[site])[0].astype(int)
        for site, flag in flags.items()
        if flag is not None and not flag.varies
    }
