"""What predictions need to know of a fit's training data, worked out once."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import as_series, is_categorical, is_sparse
from bayesjax.frontend.simulation import Known, simulate
from bayesjax.frontend.sites import Role
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.program import frontier
from bayesjax.posterior.bound import BoundModel
from bayesjax.prediction import tables
from bayesjax.prediction.probes import Probe
from bayesjax.prediction.tables import Named

# New groups go wherever the arguments go, as a setting under a name that no parameter can have.
GROUPS = "new groups"
_SAMPLE = 200  # rows, whose mean is far from that of all rows by the standard of `probes.TOLERANCE`
_NARROW = 16  # columns, up to which each is searched for its extremes
_SEARCHED = 10**7  # elements of a site's draws, whose extremes take milliseconds
_KEPT = 4  # traces of all the training rows: the most that one prediction needs

_trainings: WeakKeyDictionary[BoundModel, Training] = WeakKeyDictionary()


def named(arguments: Arguments) -> Named:
    groups = {GROUPS: arguments.handler} if arguments.handler else {}
    return {**dict(zip(arguments.names, arguments.args)), **arguments.kwargs, **groups}


def stem(site: str) -> str:
    """A site's name, without the number that a loop gave it."""
    return re.sub(r"\d+", "", site)


def remembered[T](method: Callable[..., T]) -> Callable[..., T]:
    """As `functools.cache`, but the results are kept in the first argument, and go when it does."""

    def cached(owner: Any, *key: Any) -> T:
        results = vars(owner).setdefault("_remembered", {})
        if (method, key) not in results:
            results[method, key] = method(owner, *key)
        return results[method, key]

    return cached


def _equal(first: Named, second: Named) -> bool:
    left, right = tables.leaves(first), tables.leaves(second)
    return left.keys() == right.keys() and all(
        type(left[name]) is type(right[name]) and tables.equal(left[name], right[name])
        for name in left
    )


class Training:
    """A model, the arguments that it was fitted to, and two draws of its posterior."""

    def __init__(self, model: BoundModel, draws: Mapping[str, np.ndarray]) -> None:
        self.function, self.trace = model.definition.function, model.trace
        self.arguments, self.observed = named(model.arguments), model.observed
        self.given = model.arguments
        self.surroundings: list[Any] | None = None  # in which it last gave the fitted density
        self.points = [
            {site.name: draws[site.name][end, end].copy() for site in self.trace.latents}
            for end in (0, -1)
        ]
        for site in self.trace.discretes:  # Each indicator is off at one point and on at the other.
            some = draws[site.name][:, :: 1 + draws[site.name].size // _SEARCHED]
            for point, extreme in zip(self.points, (np.min, np.max)):
                point[site.name] = np.asarray(extreme(some, axis=(0, 1)))
        self.parameters = inspect.signature(self.function).parameters
        defaults = {n: p.default for n, p in self.parameters.items() if p.default is not p.empty}
        self.leaves = tables.leaves(defaults | self.arguments)
        roles = Role.LIKELIHOOD, Role.UNLABELLED
        self._likelihoods = [term for term in self.trace.terms if term.role in roles]
        nodes = [node for t in self._likelihoods for node in (t.elements, t.value) if node]
        self.lengths = {size for node in nodes for size in node.shape}  # of the observed axes
        self.latent_lengths = {n for value in self.points[0].values() for n in value.shape}
        self.discretes = {site.name for site in self.trace.discretes}
        self._references: deque[tuple[Named, Collection[str], Probe]] = deque(maxlen=_KEPT)

    @classmethod
    def of(cls, model: BoundModel, draws: Mapping[str, np.ndarray]) -> Training:
        if model not in _trainings:
            _trainings[model] = cls(model, draws)
        return _trainings[model]

    @cached_property
    def responses(self) -> set[str]:
        """The arguments and columns that are the observations of a site."""
        return {name for name, site in self.response_sites.items() if site in self.observed}

    @cached_property
    def response_sites(self) -> dict[str, str]:
        """The site that observes each of those, or an argument whose gaps the model imputes."""
        observed = list(self.observed.items())
        for term in self.trace.terms:
            if term.role is Role.LIKELIHOOD and term.value is not None and term.value.varies:
                data = (node for node in frontier([term.value]) if node.dtype.kind == "f")
                observed += [(term.name, value_of(node)) for node in data]
        columns = tables.all_columns(self.leaves)
        coded = [name for name, own in columns.items() if is_categorical(as_series(own))]
        columns |= {name: self.given.numbers[name] for name in self.given.numbers.keys() & coded}
        pairs = ((site, y, *pair) for site, y in observed[::-1] for pair in columns.items())
        return {name: site for site, y, name, x in pairs if _holds(x, y)}

    @cached_property
    def constant_columns(self) -> dict[str, int]:
        """The length of each column that has one value throughout."""
        columns = {n: own for n, own in self.given.columns.items() if as_series(own) is not None}
        return {name: len(own) for name, own in columns.items() if tables.has_equal_rows(own)}

    @cached_property
    def has_reversed_scan(self) -> bool:
        return self.reference(self.arguments).simulation.has_reversed_scan

    @cached_property
    def group_counts(self) -> set[int]:
        """The lengths of the latent sites' axes, and the ranges of the columns of integers."""
        arrays = (array for _, array in self.given.arrays() if array.ndim and array.size)
        ranges = {int(array.max()) + 1 for array in arrays if array.dtype.kind in "iu"}
        return ranges | self.latent_lengths

    @cached_property
    def by_single_rows(self) -> list[str]:
        """The latent sites whose first and last elements each move just one observed row."""
        probe = self.reference(self.arguments)
        names = [name for name in self.observed if probe.shapes.get(name)]

        def moves_one_row(site: str, end: int) -> bool:
            node = probe.simulation.given[site]
            value = self.points[0][site].reshape(node.shape).copy()
            old = value.flat[end]
            value.flat[end] = 0.9 * old + 0.01 if node.dtype.kind == "f" else abs(old - 1)
            return probe.moved_rows(probe.at(names, 0, {node: value})) == 1

        sites = [name for name, node in probe.simulation.given.items() if node.shape and node.size]
        return [name for name in sites if moves_one_row(name, 0) and moves_one_row(name, -1)]

    @remembered
    def is_rows(self, length: int) -> bool:
        """Whether axes of this length run over the observations, if only after the model has
        lagged, filtered or reshaped them. Others, as of a table of groups, do not."""
        if length in self.lengths:
            return True

        def doubled(name: str, leaf: Any) -> Any:
            shape = tables.shape_of(leaf) or ()
            return tables.join([leaf] * 2, [shape.index(length)], leaf) if length in shape else leaf

        is_longest, terms = length > max(self.lengths, default=0), self._likelihoods
        if is_longest and any(term.is_factor and not term.elements.shape for term in terms):
            return True  # A likelihood that the model sums itself does not show its rows.
        try:
            arguments = tables.map_leaves(doubled, self.arguments)
            after = self.probe(arguments, latents={}, observed={}).shapes
        except Exception:  # The length is written into the model, or into another argument.
            return is_longest
        before = self.reference(self.arguments).shapes
        numbered = {stem(name) for name in after.keys() - before.keys() if not after[name]}
        return any(
            before.get(t.name) != after.get(t.name) or stem(t.name) in numbered for t in terms
        )

    @remembered
    def frame(self, name: str, *columns: Any) -> Any:
        """Some columns of a training frame; the same object at every call, so that it compares
        equal at no cost."""
        whole = self.leaves[name]
        return whole if [*columns] == tables.column_names(whole) else tables.select(whole, columns)

    def leaf_like(self, name: str, new: Any) -> Any:
        """A training leaf, without the columns that a new frame lacks."""
        old, present = self.leaves[name], tables.column_names(new)
        kept = [column for column in tables.column_names(old) if column in present]
        return self.frame(name, *kept) if kept else old

    def call(self, arguments: Named) -> Arguments:
        """Arguments by position as far as they can be, and then by keyword."""
        rest, positional = dict(arguments), []
        for name, parameter in self.parameters.items():
            if parameter.kind > parameter.POSITIONAL_OR_KEYWORD or name not in rest:
                break
            positional.append(name)
        positional += [name for name in rest if name.startswith("argument ")]  # as in `*args`
        args, groups = tuple(map(rest.pop, positional)), rest.pop(GROUPS, None)
        return Arguments(args, rest, tuple(positional), self.given, groups)

    def probe(self, arguments: Named, **known: Any) -> Probe:
        """The model on these arguments. The options are the fields of `Known`."""
        fitted = replace(Known(self.points[0], self.observed), **known)
        return Probe(simulate(self.function, self.call(arguments), fitted), self.points)

    def reference(self, arguments: Named, kept: Collection[str] = ()) -> Probe:
        """As `probe`, for arguments that hold the training rows, and so are worth remembering."""
        for other, other_kept, probe in list(self._references):
            if set(kept) == set(other_kept) and _equal(arguments, other):
                return probe
        probe = self.probe(arguments, kept=kept)
        self._references.append((arguments, kept, probe))
        return probe

    @remembered
    def sample(self, count: int, levels: bool) -> np.ndarray:
        """A few of the `count` rows, evenly spaced and at the extremes of each column and index.
        With `levels`, also the first row with each value of an index."""
        data = frontier([term.elements for term in self.trace.terms])
        rows = [np.linspace(0, count - 1, _SAMPLE).astype(int)]
        indices = [value_of(n) for n in data if count in n.shape and n.dtype.kind in "iu"]
        columns = tables.all_columns(self.leaves).values()
        for array in indices + [tables.values(c) for c in columns if _is_numeric(c, count)]:
            rows += _extremes(np.moveaxis(array, array.shape.index(count), 0))
        if levels:
            rows += [np.unique(i, return_index=True)[1] for i in indices if i.size == count]
        return np.unique(np.hstack(rows))


def _holds(column: Any, observations: np.ndarray) -> bool:
    """Whether a column is these observations, once its gaps are filled or dropped."""
    shape = tables.shape_of(column) or ()
    if shape == observations.shape:
        x = tables.values(column)
        return x.dtype.kind in "biuf" and bool(np.all((x == observations) | np.isnan(x)))
    if len(shape) == observations.ndim == 1 and shape > observations.shape:
        x = tables.values(column)
        return x.dtype.kind == "f" and np.array_equal(x[~np.isnan(x)], observations)
    return False


def _is_numeric(column: Any, count: int) -> bool:
    """Whether a column has `count` rows of numbers, judging by the first."""
    shape = tables.shape_of(column) or ()
    if count not in shape or is_sparse(column):
        return False
    return tables.values(tables.take(column, {shape.index(count): slice(1)})).dtype.kind in "biuf"


@np.errstate(all="ignore")
def _extremes(array: np.ndarray) -> list[Any]:
    """The rows of the least and greatest value of each column, or of its first missing value."""
    matrix = array.reshape(len(array), -1)
    if matrix.shape[1] > _NARROW:
        matrix = matrix @ np.sqrt(np.arange(2.0, matrix.shape[1] + 2))[:, None]
    return [find(column) for column in matrix.T for find in (np.argmin, np.argmax)]
