"""The names and labels of the axes of a model's sites: the user's, or else those of its data."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesjax.compiler.passes import Declined, attempt
from bayesjax.frontend import containers
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.claims import Claim, Claims, Columns, Kind, Place, read
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.running import inside_model
from bayesjax.frontend.shuffling import confirmed
from bayesjax.frontend.sites import Trace
from bayesjax.runtime.errors import warn

type Dims = dict[str, list[str | None]]
type Coords = dict[str, Sequence[Any]]

# The classes of these modules open wherever the library does. Other labels become text.
_PLAIN = {"builtins", "datetime", "decimal", "numpy", "pandas"}


class Meaning(NamedTuple):
    """What the data say of an axis.

    Attributes:
        name, labels: For its dimension, unless there are no labels.
        groups: The categorical columns whose codes are its positions.
        rows: The arguments whose rows lie along it.
        is_looked_up: Whether data pick its positions, whatever data those are.
        has_names: Whether categories or the names of columns belong to its positions.
    """

    name: str = ""
    labels: list[Any] | None = None
    groups: Sequence[str] = ()
    rows: Sequence[str] = ()
    is_looked_up: bool = False
    has_names: bool = False


def unused(name: str, taken: Collection[str]) -> str:
    """The name, with a number if it needs one."""
    names = [name, *(f"{name}_{count}" for count in range(2, len(taken) + 2))]
    return next(own for own in names if own not in taken)


def row_dimension(index: Any) -> str:
    return index.name if isinstance(getattr(index, "name", None), str) else "row"


def numbered(labels: Sequence[Any]) -> list[Any] | None:
    """The labels, with its position in place of each None; or None if two would read the same."""
    filled = [place if label is None else label for place, label in enumerate(labels)]
    return filled if len(set(map(str, filled))) == len(filled) else None


def _plain(label: Any) -> Any:
    if type(label) is tuple:
        return tuple(map(_plain, label))
    return label if type(label).__module__.partition(".")[0] in _PLAIN else str(label)


def has_labels(leaf: Any) -> bool:
    """Whether a pandas index tells the rows apart, and says more than their positions."""
    if not containers.is_pandas(leaf) or not leaf.index.is_unique:
        return False
    return leaf.index.dtype.kind != "i" or not np.array_equal(leaf.index, np.arange(len(leaf)))


def row_labels(index: Any) -> list[Any]:
    if isinstance(index.dtype, np.dtype) and index.dtype.kind == "M":
        days = index.to_numpy().astype("datetime64[D]")
        if np.array_equal(days, index.to_numpy()):
            return list(days)
    return list(map(_plain, index.tolist())) if index.dtype.kind == "O" else index.tolist()


def _last_word(name: str) -> str:
    """Such as `city`, of `data['city']`."""
    return re.findall(r"[^\W\d]\w*", name)[-1]


def _check_order(dim: str, given: Sequence[Any], found: list[Any], site: str) -> None:
    """The user's `coords` win. But the data's own names in another order are surely a slip, as
    from `unique()`, which lists categories as they come."""
    own, true = list(map(str, given)), list(map(str, found))
    if own != true and sorted(own) == sorted(true):
        place = next(i for i, (a, b) in enumerate(zip(own, true)) if a != b)
        warn(
            f"`coords` labels element {place} of '{site}' as {own[place]!r}, but the model uses it "
            f"for {true[place]!r}, so results along '{dim}' are mislabelled. List the labels in "
            "the order of the categories or columns, or omit those `coords`."
        )


class Naming(Mapping[str, list[Any]]):
    """For each site, the labels along each of its axes, or None.

    Labels that come from the data cost another run of the model, so they are found when they are
    first read. This pickles as a plain dictionary.
    """

    def __init__(self, definition: Definition, trace: Trace, arguments: Arguments) -> None:
        self._definition, self._trace, self._arguments = definition, trace, arguments
        self._declared = definition.named_axes(trace)
        self.shapes = trace.shapes

    def __getitem__(self, site: str) -> list[Any]:
        dims, coords = self._dimensions
        return [coords.get(dim or "") for dim in dims[site]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    @property
    def dims(self) -> Dims:
        """The dimension along each axis of each site, or None."""
        return self._dimensions[0]

    @property
    def coords(self) -> Coords:
        """The labels along each dimension that has them."""
        return self._dimensions[1]

    @cached_property
    def columns(self) -> Columns:
        return Columns(self._arguments)

    @cached_property
    def _claims(self) -> Claims:
        def search() -> Claims:
            return read(self._trace, self._declared, self.columns)

        return attempt("search for labels", search, []) or Claims({}, {})

    @cached_property
    def meanings(self) -> Mapping[Place, Meaning]:
        """Of each axis. Nothing is known of one that the analysis has declined."""
        found = attempt("choice of labels", self._meanings, []) or {}
        return defaultdict(Meaning, found)

    @property
    def recognised(self) -> set[str]:
        """The columns that were seen to reach the graph. Others may reach it too."""
        return {claim.column for own in {*self._kept.values()} for claim in own} - {""}

    def out_of_order(self, site: str, always: bool) -> set[str]:
        """The sites that share the first axis of this one, unless it lies row for row along some
        column: in the training data, or `always`."""
        family, claims = self._claims.family, self._kept if always else self._claims.claims
        if (site, 0) not in claims or any(c.kind is Kind.ROWS for c in claims[site, 0]):
            return set()
        return {name for name, axis in family if not axis and family[name, 0] == family[site, 0]}

    @cached_property
    def _kept(self) -> dict[Place, frozenset[Claim]]:
        def check() -> dict[Place, frozenset[Claim]]:
            if inside_model():
                raise Declined("the model that is running would record the sites")
            return confirmed(self._definition, self._arguments, self.columns, self._claims)

        return attempt("check of labels", check, []) or {}

    def _meanings(self) -> dict[Place, Meaning]:
        kept = self._kept
        sized = {place: (claims, self.shapes[place[0]][place[1]]) for place, claims in kept.items()}
        found = {pair: self._meaning(*pair) for pair in set(sized.values())}
        return {place: found[pair] for place, pair in sized.items()}

    def _meaning(self, claims: Collection[Claim], size: int) -> Meaning:
        columns, leaves = self.columns, self._arguments.leaves
        order = {name: place for place, name in enumerate(self._arguments.columns)}
        ordered = sorted(claims, key=lambda claim: (order.get(claim.column, -1), claim[2:5]))
        lookups, groups, coefficients, rows = (
            [claim for claim in ordered if claim.kind is kind] for kind in Kind
        )
        whole = [c.column for c in groups if (c.start, c.stop, c.shift) == (0, size, 0)]
        owners = list(dict.fromkeys(columns.owners[claim.column] for claim in rows))
        found = Meaning("", None, list(dict.fromkeys(whole)), owners, bool(lookups))
        if groups or coefficients:
            first = (groups or coefficients)[0].column
            name = (
                str(columns.headers.get(first, _last_word(first)))
                if groups
                else f"{_last_word(columns.owners[first])}_column"
            )
            # Another index as long as the rows, such as a shifted one, may mean something else.
            is_doubtful = {c.lookup for c in lookups} - {None, *(c.lookup for c in groups)}
            labels = None if is_doubtful else self._labels(groups + coefficients, size)
            return found._replace(name=name, labels=labels, has_names=True)
        indexes = [leaves[name].index for name in owners if has_labels(leaves[name])]
        if indexes and all(index.equals(indexes[0]) for index in indexes):
            return found._replace(name=row_dimension(indexes[0]), labels=row_labels(indexes[0]))
        return found

    def _labels(self, claims: Sequence[Claim], size: int) -> list[Any] | None:
        """A position that columns of frames disagree on keeps its number. If categories disagree,
        all do."""
        found: list[set[Any]] = [set() for _ in range(size)]
        for kind, column, start, stop, shift, _ in claims:
            if kind is Kind.COLUMN:
                found[start].add(self.columns.headers[column])
            else:
                labels = self.columns.categories[column][start + shift : stop + shift]
                for own, label in zip(found[start:], labels):
                    own.add(label)
        if claims[0].kind is Kind.GROUPS and any(len(own) > 1 for own in found):
            return None
        counts = Counter(label for own in found for label in own)
        sure = [[_plain(x) for x in own if len(own) == counts[x] == 1] for own in found]
        return numbered([own[0] if own else None for own in sure]) if any(sure) else None

    def _may_have_labels(self) -> bool:
        """Whether the run that confirms claims could find any."""
        leaves = self._arguments.leaves
        if not any(map(containers.is_labelled, leaves.values())):
            return False
        claims = set[Claim]().union(*set(self._claims.claims.values()))
        owners = {self.columns.owners[claim.column] for claim in claims if claim.kind is Kind.ROWS}
        is_named = any(claim.kind in (Kind.GROUPS, Kind.COLUMN) for claim in claims)
        return is_named or any(has_labels(leaves[name]) for name in owners)

    @cached_property
    def _dimensions(self) -> tuple[Dims, Coords]:
        dims = {site: list(axes) for site, axes in self._declared.items()}
        coords = dict(self._definition.coords)
        if not self._may_have_labels():
            return dims, coords
        families, sizes = defaultdict(list), defaultdict(set)
        for (site, axis), family in self._claims.family.items():
            families[family].append((site, axis))
            if dim := dims[site][axis]:
                sizes[dim].add(self.shapes[site][axis])
        for places in families.values():
            # Sites of one family lose the same claims, unless the shuffle has changed the graph.
            meanings = [self.meanings[place] for place in places]
            name, labels = meanings[0][:2]
            if labels is None or any(own is not meanings[0] for own in meanings):
                continue
            named = [dim for s, a in places if (dim := dims[s][a]) and len(sizes[dim]) == 1]
            given = [dim for dim in named if dim in coords]
            if given and meanings[0].has_names:
                _check_order(given[0], coords[given[0]], labels, places[0][0])
            if not named and (name in sizes or coords.get(name) != labels):
                name = unused(name, {*coords, *sizes})
            for dim in named or [name]:
                coords.setdefault(dim, coords[given[0]] if given else labels)
            for site, axis in places:
                dims[site][axis] = dims[site][axis] or (given or named or [name])[0]
        return dims, coords
