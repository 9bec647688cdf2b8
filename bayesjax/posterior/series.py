"""Find observations that the likelihood of other observations reads, as in an autoregression.

To leave out the term of such an observation would not leave out its value. This changes single
values to see what moves, and looks for copies of the observations among the predictors.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bayesjax.frontend.sites import Term
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import owned, substitute
from bayesjax.graph.program import frontier
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.experiments import Arrays, Experiments, Outcome, differs, likelihoods

_PLACES = (0.37, 0.58)  # Two, since a row may be masked, or the last of its subject.
_READERS = 24  # that are kept of one observation
_LINES = 12  # columns of a matrix that are tried, since each may go to another site
_LOCAL = 3  # observations that one value may enter, as it does a second difference
_DISTINCT = 10, 200  # values of a series: so many are no coincidence, and so many are compared
_SEARCHED = 2_000_000  # values of a matrix of predictors

type Index = tuple[int, ...]


class Link(NamedTuple):
    """An element of a site's observations, and one of the `reader`'s terms that reads it."""

    site: str
    element: Index
    reader: str
    at: Index


_found: WeakKeyDictionary[BoundModel, list[Link]] = WeakKeyDictionary()


def _line(array: np.ndarray, cell: Index) -> tuple[np.ndarray, int]:
    """A view along the longest axis, and the cell's place in that."""
    axis = int(np.argmax(array.shape))
    return array[(*cell[:axis], slice(None), *cell[axis + 1 :])], cell[axis]


def _cells(array: np.ndarray) -> list[Index]:
    """Some that are not missing. One has the least value, which a hurdle treats apart."""
    axis = int(np.argmax(array.shape))
    lines = np.moveaxis(array, axis, -1)
    cells = []
    for turn, flat in enumerate(np.linspace(0, lines[..., 0].size - 1, _LINES).round().astype(int)):
        rest = np.unravel_index(flat, lines.shape[:-1]) if array.ndim > 1 else ()
        if (present := np.flatnonzero(lines[rest] == lines[rest])).size:
            places = [present[int(_PLACES[turn % 2] * present.size)]]
            places += [present[lines[rest][present].argmin()]] * (turn == 0)
            cells += [tuple(map(int, (*rest[:axis], own, *rest[axis:]))) for own in places]
    return list(dict.fromkeys(cells))


def _edited(array: np.ndarray, cells: list[Index], partner: float | None = None) -> np.ndarray:
    """With these values replaced by others of their lines, which are so likely to be valid. Each
    is exchanged with a `partner`, if that says how far along to find one."""
    array = array.copy()
    for cell in cells:
        line, place = _line(array, cell)
        if (others := np.flatnonzero((line != line[place]) & (line == line))).size:
            other = others[int((partner or 0.5) * others.size)]
            line[place], line[other] = line[other], line[place if partner else other]
    return array


def _indices(flags: np.ndarray) -> list[Index]:
    return [tuple(map(int, index)) for index in np.argwhere(flags)[:_READERS]]


def _elements(flags: Arrays) -> list[tuple[str, Index]]:
    return [(site, index) for site, own in flags.items() for index in _indices(own)]


def _responses(experiments: Experiments, names: list[str]) -> Iterator[str]:
    """Those of these columns that hold observations, found by halving."""
    columns = {name: experiments.columns[name] for name in names}
    after = experiments.after({name: _edited(a, _cells(a)) for name, a in columns.items()})
    if after is None or _elements(experiments.moved(after).values):
        if len(names) == 1:
            yield names[0]
        else:
            yield from _responses(experiments, names[::2])
            yield from _responses(experiments, names[1::2])


def _exchanged(experiments: Experiments, name: str, cell: Index) -> Outcome | None:
    """What moves whichever value a cell is exchanged with. That leaves the column's mean and
    spread as they are, which a model may use without making a series of it."""
    both = []
    for partner in 0.1, 0.9:
        after = experiments.after({name: _edited(experiments.columns[name], [cell], partner)})
        if after is None:
            return None
        both.append(experiments.moved(after))
    return Outcome(*({n: a & second[n] for n, a in first.items()} for first, second in zip(*both)))


def _through(experiments: Experiments, name: str, cell: Index) -> list[Link]:
    """The links of the observations that one cell of a column enters."""
    after = experiments.after({name: _edited(experiments.columns[name], [cell])})
    if after is None:
        return []
    moved, before = experiments.moved(after), experiments.before
    pairs = ((a, before.values[site]) for site, a in after.values.items())
    if not any(differs(np.sort(a, axis=None), np.sort(b, axis=None)).any() for a, b in pairs):
        return []  # The model at most sorts by this column.
    if any(own.sum() > max(own.size / 2, 1) for own in moved.terms.values()):
        moved = _exchanged(experiments, name, cell) or moved
    changed = _elements(moved.values)
    if not 0 < (count := len({index for _, index in changed})) <= _LOCAL:
        return []
    # The term of each observation that changed moves for that reason alone.
    readers = _elements(moved.parameters if count > 1 else moved.terms)
    if count > 1 and readers == changed:  # A row went from one total to another.
        return []
    return [Link(*changed[0], *reader) for reader in readers]


def _of_factors(experiments: Experiments, names: list[str], share: float) -> Iterator[Link]:
    """A factor does not say which data are its observations. But if its rows are apart, an
    exchange of two whole rows gives new values to those two at most."""
    count = max(map(len, experiments.columns.values()))
    order, pair = np.arange(count), [int(share * count), int(share * count / 2)]
    order[pair] = pair[::-1]
    columns = {name: a[order] for name, a in experiments.columns.items() if len(a) == count}
    if (after := experiments.after(columns)) is None:
        return
    for name in names:
        old, new = np.sort(experiments.before.terms[name], axis=None), after.terms[name]
        above = np.searchsorted(old, new).clip(1, old.size - 1)
        unseen = differs(new, old[above]) & differs(new, old[above - 1])
        rows = np.flatnonzero(unseen.reshape(len(new), -1).any(axis=1))
        if len(rows) > 2:
            rest = (0,) * (new.ndim - 1)
            yield Link(name, (int(rows[0]), *rest), name, (int(rows[1]), *rest))


def _copied(series: np.ndarray, columns: np.ndarray) -> tuple[int, int] | None:
    """A row of a series, and another in which a predictor has its value, if most values recur so.
    They must do that at one lag, unless they are too finely measured to recur by chance."""
    distinct, rows = np.unique(series, return_index=True)
    if len(rows) < _DISTINCT[0]:
        return None
    gaps = np.diff(distinct[distinct == distinct])
    # Counts and rounded values have ties, and ranks are evenly spaced.
    is_fine = len(rows) > max(0.95 * len(series), 30) and np.median(gaps) > 4 * gaps.min()
    rows = np.sort(rows)[: _DISTINCT[1]]
    columns = columns[: max(_SEARCHED // columns.shape[1], 1)]
    present = np.isin(columns, series[rows])
    for j in np.flatnonzero(present.sum(axis=0) > len(rows) / 2):
        places = np.flatnonzero(present[:, j])
        values, first = np.unique(columns[places, j], return_index=True)
        own = rows[np.isin(series[rows], values)]
        lags = places[first[np.searchsorted(values, series[own])]] - own
        usual, counts = np.unique(lags, return_counts=True)
        is_copy = (lags != 0) & (is_fine | (lags == usual[counts.argmax()]))
        if is_copy.sum() > len(rows) * (2 / 3 if is_fine else 1 / 2):
            return int(own[is_copy][0]), int((own + lags)[is_copy][0])
    return None


def _lagged(term: Term, values: np.ndarray) -> Iterator[Link]:
    """Where a term's data hold its observations in other rows, however they came there."""
    for node in frontier([term.elements]):
        for rank in {1, values.ndim}:
            if node.size and node.shape[:rank] == (shape := values.shape[:rank]):
                series = values.reshape(*shape, -1)[..., 0].ravel()
                if pair := _copied(series, value_of(node).reshape(series.size, -1)):
                    rest = (0,) * (values.ndim - rank)
                    index, at = ((*map(int, np.unravel_index(i, shape)), *rest) for i in pair)
                    yield Link(term.name, index, term.name, at)


def _carried(term: Term, values: np.ndarray, point: Mapping) -> Iterator[Link]:
    """For observations that are no argument, and that the graph itself hands on, as a scan does."""
    copies = [node for node in frontier([term.elements]) if node.size == values.size]
    copies = [node for node in copies if np.array_equal(value_of(node), values)]
    edited = _edited(values, _cells(values)[:1])
    changed = substitute([term.elements], {n: owned(edited.astype(n.dtype)) for n in copies})
    for index in _indices(differs(edited, values)):
        for at in _indices(differs(*evaluate([term.elements, *changed], point))):
            yield Link(term.name, index, term.name, at)


def links(model: BoundModel) -> list[Link]:
    """A few of them. Most lead from an observation to its own term."""
    if model not in _found:
        _found[model] = _search(model)
    return _found[model]


def _search(model: BoundModel) -> list[Link]:
    experiments, terms = Experiments(model), likelihoods(model.trace)
    factors = [t.name for t in terms if t.is_factor and t.elements.shape[:1] > (2,)]
    found: list[Link] = []
    for name in _responses(experiments, experiments.names) if experiments.names else ():
        for cell in _cells(experiments.columns[name]):
            found += _through(experiments, name, cell)
    for share in _PLACES if factors and experiments.columns else ():
        found += _of_factors(experiments, factors, share)
    for term in terms:
        values = model.observed.get(term.name)
        if values is not None and values.size > 1 and term.elements.ndim:
            found += _lagged(term, values)
            if not any(link.site == term.name for link in found):
                found += _carried(term, values, model.layout.point(experiments.position))
    return found
