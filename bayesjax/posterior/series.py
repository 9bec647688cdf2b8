"""Find observations that the likelihood of other observations reads, as in an autoregression.

To leave out the term of such an observation would not leave out its value. A model's NumPy code
leaves no mark in the graph, so this changes single values, and looks at what moves.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import owned, substitute
from bayesjax.graph.program import frontier
from bayesjax.posterior.bound import BoundModel

_PLACES = (0.37, 0.58)  # Two, since a row may be masked, or the last of its subject.
_LAGS = 24
_DISTINCT = 10, 200  # values of a series: so many are no coincidence, and so many are compared


class Link(NamedTuple):
    """An element of a site's observations, and one of the `reader`'s terms that reads it."""

    site: str
    index: tuple[int, ...]
    reader: str
    at: tuple[int, ...]


type Arrays = dict[str, np.ndarray]

_found: WeakKeyDictionary[BoundModel, list[Link]] = WeakKeyDictionary()


def _differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ~np.isclose(first, second, rtol=1e-9, atol=1e-12, equal_nan=True)


def _edited(array: np.ndarray, share: float) -> np.ndarray:
    """With one value replaced by another that the array holds, which is so likely to be valid."""
    flat = array.flatten()
    index = int(share * flat.size)
    others = flat[(flat != flat[index]) & (flat == flat)]
    flat[index] = others[len(others) // 2] if others.size else flat[index]
    return flat.reshape(array.shape)


def _indices(flags: np.ndarray) -> list[tuple[int, ...]]:
    return [tuple(map(int, index)) for index in np.argwhere(flags)[:_LAGS]]


def _likelihoods(trace: Trace) -> list[Term]:
    return [term for term in trace.terms if term.role is Role.LIKELIHOOD]


class _Experiments:
    def __init__(self, model: BoundModel, position: np.ndarray) -> None:
        self.model, self.position = model, position
        self.columns = {name: a for name, a in model.arguments.numbers.items() if a.size > 1}
        self.values, self.terms = self._at({})

    def _at(self, columns: Mapping[str, np.ndarray]) -> tuple[Arrays, Arrays]:
        trace = self.model.rebind(self.model.arguments.with_columns(columns))
        terms = _likelihoods(trace)
        found = evaluate([term.elements for term in terms], Layout(trace).point(self.position))
        values = {
            term.name: value_of(term.value)
            for term in terms
            if term.value is not None and not (term.is_factor or term.value.varies)
        }
        return values, {term.name: array for term, array in zip(terms, found)}

    def after(self, columns: Mapping[str, np.ndarray]) -> tuple[Arrays, Arrays] | None:
        """The observations and the terms with these columns; None if they have other shapes."""
        try:
            values, terms = self._at(columns)
        except Exception:  # A model may insist on an order, or on values that suit each other.
            return None
        old, new = (
            {name: array.shape for name, array in own.items()} for own in (self.terms, terms)
        )
        return (values, terms) if old == new else None

    def through(self, names: list[str], share: float) -> Iterator[tuple[str, list[Link]]]:
        """Each of these columns that holds observations, found by halving, with its links."""
        after = self.after({name: _edited(self.columns[name], share) for name in names})
        changed = [
            (site, index)
            for site, values in (after[0] if after else {}).items()
            if values.shape == self.values[site].shape
            for index in _indices(_differs(values, self.values[site]))
        ]
        if len(names) > 1 and (changed or not after):
            yield from self.through(names[::2], share)
            yield from self.through(names[1::2], share)
        elif after and changed:
            # Many change if the model sorts or standardises them, and then so do their terms.
            is_one = len({index for _, index in changed}) == 1
            moved = {name: _indices(_differs(a, self.terms[name])) for name, a in after[1].items()}
            links = [Link(*changed[0], name, at) for name, own in moved.items() for at in own]
            yield names[0], links * is_one

    def of_factors(self, names: list[str], share: float) -> Iterator[Link]:
        """A factor does not say which data are its observations. But if its rows are apart, an
        exchange of two whole rows gives new values to those two at most."""
        count = max(map(len, self.columns.values()))
        order, pair = np.arange(count), [int(share * count), int(share * count / 2)]
        order[pair] = pair[::-1]
        after = self.after({n: a[order] for n, a in self.columns.items() if len(a) == count})
        for name in names if after else ():
            old, new = np.sort(self.terms[name], axis=None), after[1][name]  # type: ignore[index]
            above = np.searchsorted(old, new).clip(1, old.size - 1)
            unseen = _differs(new, old[above]) & _differs(new, old[above - 1])
            rows = np.flatnonzero(unseen.reshape(len(new), -1).any(axis=1))
            if len(rows) > 2:
                rest = (0,) * (new.ndim - 1)
                yield Link(name, (int(rows[0]), *rest), name, (int(rows[1]), *rest))


def _lagged(term: Term, values: np.ndarray) -> Iterator[Link]:
    """Where a term's data hold its observations in other rows, however they came there."""
    series = values.reshape(len(values), -1)[:, 0]
    rows = np.unique(series, return_index=True)[1]
    if len(rows) < _DISTINCT[0] or np.all(np.diff(rows) > 0):
        return
    rows, rest = np.sort(rows)[: _DISTINCT[1]], (0,) * (values.ndim - 1)
    for node in frontier([term.elements]):
        if node.shape[:1] == series.shape and node.dtype == series.dtype:
            for lag in range(1, min(_LAGS, len(series) // 2)):
                own = rows[rows + lag < len(series)]
                later = value_of(node)[own + lag].reshape(len(own), -1)
                matches = later == series[own, None]
                if (matches.sum(axis=0) > len(rows) / 2).any():
                    row = int(own[matches.any(axis=1).argmax()])
                    yield Link(term.name, (row, *rest), term.name, (row + lag, *rest))


def _carried(term: Term, values: np.ndarray, point: Mapping) -> Iterator[Link]:
    """For observations that are no argument, and that the graph itself hands on, as a scan does."""
    copies = [node for node in frontier([term.elements]) if node.size == values.size]
    copies = [node for node in copies if np.array_equal(value_of(node), values)]
    edited = _edited(values, _PLACES[0])
    changed = substitute([term.elements], {n: owned(edited.astype(n.dtype)) for n in copies})
    for index in _indices(edited != values)[:1]:
        for at in _indices(_differs(*evaluate([term.elements, *changed], point))):
            yield Link(term.name, index, term.name, at)


def links(model: BoundModel) -> list[Link]:
    """A few of them. Most lead from an observation to its own term."""
    if model not in _found:
        _found[model] = _search(model, nudged(model.layout.prior_box[0]))
    return _found[model]


def _search(model: BoundModel, position: np.ndarray) -> list[Link]:
    experiments, terms = _Experiments(model, position), _likelihoods(model.trace)
    size = sum(term.value.size for term in terms if term.value is not None)
    # A design matrix holds no observations, and is slow to copy.
    names = [name for name, array in experiments.columns.items() if array.size <= 4 * size]
    factors = [t.name for t in terms if t.is_factor and t.elements.shape[:1] > (2,)]
    found: list[Link] = []
    for share in _PLACES:
        responses = dict(experiments.through(names, share)) if names else {}
        found += [link for own in responses.values() for link in own]
        found += experiments.of_factors(factors, share) if factors and experiments.columns else ()
        names = list(responses) or names
    for term in terms:
        values = experiments.values.get(term.name)
        if values is not None and values.size > 1 and term.elements.ndim:
            found += _lagged(term, values)
            if not any(link.site == term.name for link in found):
                found += _carried(term, values, model.layout.point(position))
    return found
