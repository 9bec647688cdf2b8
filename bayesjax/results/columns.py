"""The arguments of a model as columns, under the names by which plots and ArviZ know them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from bayesjax.frontend.sites import Term
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.program import frontier
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.dependence import columns_read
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


def reordered(model: BoundModel, is_new: bool) -> set[str]:
    """The sites along the observations whose rows cannot be paired with those of the columns by
    position, as where the model sorts them. Sorted training data would hide that from new rows."""
    found, naming = set[str](), model.labels
    for term in (t for t in model.trace.terms if t.name in model.observed and t.elements.ndim == 1):
        if sites := naming.out_of_order(term.name, False):
            # Data that were transformed beyond recognition are no sign of another order.
            found |= sites if _reads_permutation(term, naming.columns.vectors.values()) else set()
        elif is_new:
            found |= naming.out_of_order(term.name, True)
    return found


def _reads_permutation(term: Term, columns: Iterable[np.ndarray]) -> bool:
    """Whether some of a term's data are a column in another order."""
    shape = term.elements.shape
    data = [value_of(node) for node in frontier([term.elements]) if node.shape == shape]
    pairs = ((column, own) for column in columns if column.shape == shape for own in data)
    return any(not _equal(a, b) and _equal(np.sort(a), np.sort(b)) for a, b in pairs)


def constant_data(
    model: BoundModel, new: Mapping[str, np.ndarray], whole: bool
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The numeric arguments that are not the observations: of the fit, and among the `new` ones
    of a prediction. Unless `whole`, only those that the model reads, since the file may be shared.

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
        kept = {names[name]: array for name, array in arrays.items() if name in wanted}
        return {name + "_data" * (name in observed): array for name, array in kept.items()}

    others = [name for name in old if not is_response(name)]
    # Of what only the prediction has, a whole argument was surely passed to be read.
    added = {name for name in new.keys() - old.keys() if whole or name.isidentifier()}
    wanted = added.union(others if whole else columns_read(model, others))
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
