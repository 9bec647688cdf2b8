"""What the columns of a model's arguments seem to say of the axes of its sites.

The model's NumPy and data frame code leaves only values in the graph, so a column is recognised by
its values. They could agree by chance. A `Claim` therefore counts only once a run on shuffled
columns has made it too; see `frontend.shuffling`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from bayesjax.frontend import containers
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.sites import Trace
from bayesjax.graph.alignment import Alignment, Key, Meeting, Part
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.lookups import squeezed
from bayesjax.graph.nodes import is_key

type Place = tuple[str, int]  # a site, and one of its axes

_COMPARED = 200  # evenly spaced rows, whose order tells one column from another
_WITNESSES = 4  # columns of a matrix that are tried as a sign of the order of its rows
_TIES = 64  # columns in one order, past which there are too few rows to tell them apart
_SAME = 1e-4  # in standard deviations: loose enough for a cast to float32


class Kind(Enum):
    LOOKUP = auto()  # Some data index the axis.
    GROUPS = auto()  # Those data are the codes of `column`.
    COLUMN = auto()  # One position belongs to `column`, as a coefficient does.
    ROWS = auto()  # The axis runs over the rows of `column`, in their order.


class Claim(NamedTuple):
    """It covers the positions from `start` to `stop`, and position `i` has the code `i + shift`.
    `lookup` numbers the lookups that are as long as a categorical column."""

    kind: Kind
    column: str = ""
    start: int = 0
    stop: int = 0
    shift: int = 0
    lookup: int | None = None


class Claims(NamedTuple):
    """Sites whose axes are joined have one `family`, and the same claims."""

    family: dict[Place, int]
    claims: dict[Place, frozenset[Claim]]


class Columns:
    """The columns of some arguments, ready to be recognised.

    Attributes:
        categories, codes: Those of each categorical column.
        vectors: Every column of numbers, dates or codes.
        headers: The name that each column of a frame has there.
        owners: The argument that holds each column.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.categories: dict[str, list[Any]] = {}
        self.codes: dict[str, np.ndarray] = {}
        for name, column in arguments.columns.items():
            series = containers.as_series(column)
            if series is not None and containers.is_categorical(series):
                self.categories[name] = containers.categories(series)
                self.codes[name] = containers.codes(series, self.categories[name])
        numbers = arguments.numbers.items()
        self.vectors = {name: a for name, a in numbers if a.ndim == 1 and a.size} | self.codes
        self.headers: dict[str, Any] = {}
        self.owners = {name: name for name in self.vectors}
        for name, leaf in arguments.leaves.items():
            if (frame := containers.as_frame(leaf)) is not None:
                headers = {containers.column_name(name, key): key for key in frame.columns}
                self.headers |= headers
                self.owners |= dict.fromkeys(headers, name)
        self.lengths = {len(vector) for vector in self.vectors.values()}
        self._orders: dict[int, tuple[np.ndarray, dict[bytes, list[str]]]] = {}

    def telling_rows(self, length: int) -> np.ndarray:
        """A few rows, among which each column of this length changes if it ever does."""
        return self._ordered(length)[0]

    def _ordered(self, length: int) -> tuple[np.ndarray, dict[bytes, list[str]]]:
        if length not in self._orders:
            vectors = {name: a for name, a in self.vectors.items() if len(a) == length}
            rows = np.unique(np.linspace(0, length - 1, _COMPARED).astype(int))
            rare = [np.argmax(a != a[0]) for a in vectors.values() if np.all(a[rows] == a[0])]
            rows, names = np.union1d(rows, np.array(rare, int)), defaultdict(list)
            for name, vector in vectors.items():
                names[_order(vector[rows])].append(name)
            self._orders[length] = rows, dict(names)
        return self._orders[length]

    def rising_with(self, vector: np.ndarray) -> list[str]:
        """The columns of which this may be a rising function."""
        rows, names = self._ordered(len(vector))
        return names.get(_order(vector[rows]), [])

    def coded_as(self, index: np.ndarray) -> Iterator[str]:
        """The categorical columns with these codes. Masked rows may lack a category."""
        for name, codes in self.codes.items():
            if codes.shape == index.shape and np.all((codes == index) | (codes < 0)):
                yield name


def _order(values: np.ndarray) -> bytes:
    return np.unique(values, return_inverse=True)[1].tobytes()


def _is_constant(values: np.ndarray) -> bool:
    return bool(np.all(values == values[0]))


@np.errstate(all="ignore")
def _is_rescaled(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two vectors differ only in their origin and unit."""
    known = np.isfinite(first) & np.isfinite(second)
    if known.sum() < 2:
        return False
    left, right = ((a - a.mean()) / a.std() for a in (first[known], second[known]))
    return bool(np.all(np.abs(left - right) < _SAME))


def _coefficients(columns: Columns, matrix: np.ndarray) -> list[Claim]:
    """The columns of frames that those of a matrix are. They may be standardised, but only if all
    of them are found, since the first of an orthogonal basis is a standardised column too."""
    rows, is_whole = columns.telling_rows(len(matrix)), True
    exact, rescaled = list[Claim](), list[Claim]()
    for place, vector in enumerate(matrix.T):
        names = [n for n in columns.rising_with(vector) if n in columns.headers]
        names = [n for n in names if n not in columns.codes and len(names) <= _TIES]
        own, count = vector[rows].astype(float), len(exact) + len(rescaled)
        for name in (n for n in names if columns.vectors[n].dtype.kind in "biuf"):
            given = columns.vectors[name][rows].astype(float)
            if np.allclose(own, given, 1e-6, 0, equal_nan=True):
                exact.append(Claim(Kind.COLUMN, name, place, place + 1))
            elif _is_rescaled(own, given):
                rescaled.append(Claim(Kind.COLUMN, name, place, place + 1))
        is_whole &= count < len(exact) + len(rescaled) or _is_constant(own)
    return exact + rescaled if is_whole else exact


def _indicators(columns: Columns, matrix: np.ndarray) -> Iterator[Claim]:
    """For the dummy columns of a categorical column, with or without the first."""
    width = matrix.shape[1]
    for name, codes in columns.codes.items():
        shift = len(columns.categories[name]) - width
        if shift in (0, 1) and len(codes) == len(matrix):
            parts = columns.telling_rows(len(matrix)), slice(None)
            ones = (matrix[p] == (codes[p, None] == np.arange(width) + shift) for p in parts)
            if all(np.all(same) for same in ones):
                yield Claim(Kind.GROUPS, name, 0, width, shift)


def _met(columns: Columns, meeting: Meeting) -> Iterator[Claim]:
    """What some data say of an axis that lies along one of their own."""
    _, node, axis = meeting
    size = node.shape[axis]
    others = [own for other, own in enumerate(node.shape) if other != axis and own > 1]
    is_matrix = len(others) == 1 and others[0] in columns.lengths
    if not (is_matrix or size in columns.lengths) or not node.size:
        return
    if is_key(node.dtype) or node.dtype.kind not in "biuf":
        return
    vectors = np.moveaxis(evaluate([node])[0], axis, -1)
    if size in columns.lengths:
        for index in np.ndindex(*np.minimum(vectors.shape[:-1], _WITNESSES if is_matrix else 2)):
            if not _is_constant(vectors[index]):
                yield from (Claim(Kind.ROWS, name) for name in columns.rising_with(vectors[index]))
    if is_matrix:
        matrix = vectors.reshape(others[0], size)
        yield from [*_indicators(columns, matrix)] or _coefficients(columns, matrix)


def _carried(claim: Claim, part: Part) -> Claim | None:
    """A claim on the result of a slice or a concatenation, as one on its operand."""
    start, stop = max(claim.start, part.start), min(claim.stop, part.stop)
    if claim.kind is Kind.ROWS or start >= stop:
        return None
    shift = claim.shift - part.shift
    return claim._replace(start=start + part.shift, stop=stop + part.shift, shift=shift)


def _aligned_sites(trace: Trace, dims: dict[str, list[str | None]]) -> Alignment:
    """The alignment of the graph, with a `Place` for each axis of each site."""
    values = {term.name: term.value for term in trace.terms if term.value and not term.is_factor}
    values |= trace.reported
    alignment = Alignment([*(term.elements for term in trace.terms), *values.values()])
    for site, node in values.items():
        for axis, size in enumerate(node.shape):
            alignment.attach((site, axis), node, axis)
            if dim := dims[site][axis]:
                alignment.join((site, axis), ("dimension", dim, size))
    for term in (term for term in trace.terms if term.name in values and term.elements.varies):
        if values[term.name].shape[: term.elements.ndim] == term.elements.shape:
            for axis in range(term.elements.ndim):
                if alignment.changes(term.elements, axis):
                    alignment.attach((term.name, axis), term.elements, axis)
    return alignment


def _looked_up(columns: Columns, alignment: Alignment) -> Iterator[tuple[Key, Claim]]:
    lengths, count = {len(codes) for codes in columns.codes.values()}, 0
    for key, indices, column in alignment.lookups if lengths else ():
        index, size = squeezed(evaluate([indices])[0][..., column]), key[0].shape[key[1]]
        if index.size > 1:
            count += index.size in lengths
            lookup = count if index.size in lengths else None
            yield key, Claim(Kind.LOOKUP, "", 0, size, 0, lookup)
            for name in columns.coded_as(index.ravel()):
                yield key, Claim(Kind.GROUPS, name, 0, size, 0, lookup)


def read(trace: Trace, dims: dict[str, list[str | None]], columns: Columns) -> Claims:
    """The claims on each axis of each site. `dims` names the axes that the user has named."""
    alignment, found = _aligned_sites(trace, dims), defaultdict(set)
    for key, claim in _looked_up(columns, alignment):
        found[alignment.root(key)].add(claim)
    met: dict[Any, list[Claim]] = {}
    for meeting in alignment.meetings:
        if meeting[1:] not in met:
            met[meeting[1:]] = list(_met(columns, meeting))
        found[alignment.root(meeting.key)].update(met[meeting[1:]])
    # Only towards the operands: the differences `u[1:] - u[:-1]` belong to neither group.
    for part in reversed(alignment.parts):
        carried = [_carried(claim, part) for claim in found[alignment.root(part.result)]]
        found[alignment.root(part.operand)].update(filter(None, carried))
    places = [(site, axis) for site, axes in dims.items() for axis in range(len(axes))]
    roots = {place: alignment.root(place) for place in places}
    numbers = {root: number for number, root in enumerate(dict.fromkeys(roots.values()))}
    frozen = {root: frozenset(found[root]) for root in numbers}
    return Claims(
        {place: numbers[root] for place, root in roots.items()},
        {place: frozen[root] for place, root in roots.items()},
    )
