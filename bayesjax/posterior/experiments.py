"""Learn what a model does with its data, by changing some values and looking at what moves.

A model's NumPy code leaves no mark in the graph, so there is no other way to tell.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.evaluate import evaluate
from bayesjax.posterior.bound import BoundModel

type Arrays = dict[str, np.ndarray]

_SMALL = 100_000  # values of an array that is quick to copy


class Outcome(NamedTuple):
    """By observed site: its observations, its log likelihoods, and the sum of its parameters."""

    values: Arrays
    terms: Arrays
    parameters: Arrays


def differs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return ~np.isclose(first, second, rtol=1e-9, atol=1e-12, equal_nan=True)


def likelihoods(trace: Trace) -> list[Term]:
    return [term for term in trace.terms if term.role is Role.LIKELIHOOD]


def _shapes(outcome: Outcome) -> list[dict[str, tuple[int, ...]]]:
    return [{name: array.shape for name, array in own.items()} for own in outcome]


class Experiments:
    def __init__(self, model: BoundModel) -> None:
        self.model, self.position = model, nudged(model.layout.prior_box[0])
        self.columns = {name: a for name, a in model.arguments.numbers.items() if a.size > 1}
        self.before = self._at({})
        # A large design matrix holds no observations, and is slow to copy.
        size = sum(a.size for a in (self.before.terms | self.before.values).values())
        self.names = [n for n, a in self.columns.items() if a.size <= max(4 * size, _SMALL)]

    def _at(self, columns: Mapping[str, np.ndarray]) -> Outcome:
        trace = self.model.rebind(self.model.arguments.with_columns(columns))
        found, point = Outcome({}, {}, {}), Layout(trace).point(self.position)
        terms = likelihoods(trace)
        for term, array in zip(terms, evaluate([term.elements for term in terms], point)):
            found.terms[term.name] = array
            if term.value is not None and not term.is_factor:
                own = [node for node in term.arguments.values() if node.shape == array.shape]
                found.values[term.name], *parameters = evaluate([term.value, *own], point)
                found.parameters[term.name] = sum(parameters, np.zeros(array.shape))
        return found

    def after(self, columns: Mapping[str, np.ndarray]) -> Outcome | None:
        """With these columns; None if the sites then have other shapes."""
        try:
            with np.errstate(all="ignore"):
                found = self._at(columns)
        except Exception:  # A model may insist on an order, or on values that suit each other.
            return None
        return found if _shapes(found) == _shapes(self.before) else None

    def moved(self, after: Outcome) -> Outcome:
        """Which elements differ from those for the real data."""
        pairs = zip(self.before, after)
        return Outcome(*({n: differs(a, new[n]) for n, a in old.items()} for old, new in pairs))

    def _following(self, name: str, rows: np.ndarray, field: str) -> Arrays:
        """What moves with these rows of a column. They get each other's values, which keeps its
        mean and spread; or where those tie, the next value that it holds."""
        column = self.columns[name].copy()
        present = column == column
        chosen = present & rows.reshape(-1, *(1,) * (column.ndim - 1))
        old, distinct = column[chosen], np.unique(column[present])
        new = np.roll(np.sort(old), old.size // 2)[np.argsort(np.argsort(old))]
        following = distinct.take(np.searchsorted(distinct, old) + 1, mode="wrap")
        column[chosen] = np.where(new == old, following, new)
        after = self.after({name: column})
        return getattr(self.moved(after), field) if after else {}

    def rows(self, names: Collection[str], counted: Arrays) -> Arrays:
        """The row of these columns from which each counted observation comes, for those sites
        where that can be told. A model may sort its rows, or deal them to several sites.

        Each experiment changes the rows that have one bit of their number set. Another, on a
        random half, confirms the result. A predictor may be lagged, so responses are tried first.
        """
        found: Arrays = {}
        for field, name in product(("values", "terms"), names):
            wanted = counted.keys() & getattr(self.before, field).keys() - found.keys()
            count = len(self.columns[name])
            half = np.random.default_rng(0).random(count) < 0.5
            trial = self._following(name, half, field) if wanted else {}
            if not (trial and any(trial[site].any() for site in wanted)):
                continue
            # Counted down from all ones, so that no bit is set in a single row.
            top = 2 ** count.bit_length() - 1
            sets = ((top - np.arange(count)) >> bit & 1 > 0 for bit in range(count.bit_length()))
            bits = [self._following(name, own, field) for own in sets]
            for site in wanted if all(bits) else ():
                rows = np.asarray(top - sum(own[site] * 2**bit for bit, own in enumerate(bits)))
                expected, shape = (rows < count) & half.take(rows, mode="clip"), counted[site].shape
                if np.array_equal(expected, trial[site]) and rows.shape[: len(shape)] == shape:
                    rows = np.asarray(rows.reshape(*shape, -1).min(axis=-1))
                    if np.all(rows[counted[site]] < count):
                        found[site] = rows
        return found
