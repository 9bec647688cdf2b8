"""The dimensions of predicted sites, and their labels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesjax.frontend import containers
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.claims import Place
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.naming import Coords, Dims, Meaning, Naming, numbered, row_dimension, unused
from bayesjax.prediction import tables
from bayesjax.prediction.changes import Change
from bayesjax.runtime.lazy import pd


class Labelling(NamedTuple):
    """`rows` names the dimensions that run over the rows of an argument."""

    dims: Dims
    coords: Coords
    rows: list[str]


def _is_same(first: Sequence[Any] | None, second: Sequence[Any] | None) -> bool:
    if hasattr(first, "equals"):
        return first is second or first.equals(second)  # type: ignore[union-attr]
    return type(first) is type(second) and first == second


class _Labeller:
    def __init__(self, model: BoundModel, given: Arguments, change: Change | None) -> None:
        self._naming, self._given, self._change = model.labels, given, change
        self._model = model
        self._explicit = model.definition.coords
        leaves = [*given.leaves.values(), *model.arguments.leaves.values()]
        self._has_tables = any(map(containers.is_labelled, leaves))
        self._added = change.groups.added if change and change.groups else {}

    @cached_property
    def _varied(self) -> Mapping[Place, Meaning] | None:
        """The meanings of the axes once the columns that were constant vary as the new ones do,
        if there are any. No shuffle could show that the model sorts by those."""
        if self._change is None:
            return None
        model, new, training = self._model, self._given.columns, self._change.training
        varied = {
            name: tables.take(new[name], {0: np.arange(length) % len(new[name])})
            for name, length in training.constant_columns.items()
            if containers.as_series(new.get(name)) is not None
            if not tables.has_equal_rows(new[name])
        }
        if not varied:
            return None
        try:
            arguments = training.call(tables.with_columns(training.arguments, varied))
            return Naming(model.definition, model.rebind(arguments), arguments).meanings
        except Exception:  # The model's own code may raise anything.
            return defaultdict(Meaning)

    def _index(self, meaning: Meaning, place: Place, size: int) -> Any:
        """That of the given rows, if they lie along this axis. A frame without one numbers them."""
        if not meaning.rows or (self._varied is not None and not self._varied[place].rows):
            return None
        old = self._naming.shapes[place[0]][place[1]]
        fitted = self._change.training.leaves if self._change else self._given.leaves
        # The argument that showed the order of the rows may be the response, which is now absent.
        beside = [
            name for name, own in fitted.items() if (tables.shape_of(own) or ())[:1] == (old,)
        ]
        leaves = [self._given.leaves.get(name) for name in (*meaning.rows, *beside)]
        leaves = [leaf for leaf in leaves if containers.is_labelled(leaf) and len(leaf) == size]  # type: ignore[arg-type]
        if any(map(containers.is_pandas, leaves)):
            return next(leaf for leaf in leaves if containers.is_pandas(leaf)).index  # type: ignore[union-attr]
        return pd.RangeIndex(size) if leaves else None

    def _has_changed(self, length: int) -> bool:
        """Whether the axes that had this length may now run over other things."""
        if (change := self._change) is None:
            return False
        changed = {(tables.shape_of(change.old[name]) or (0,))[0] for name in change.tables}
        return length in change.row_lengths() | changed

    def _groups(self, meaning: Meaning, fitted: Sequence[Any], size: int) -> list[Any] | None:
        labels = list(fitted)
        for added in (self._added[name] for name in meaning.groups if name in self._added):
            kept = labels[: len(added.fitted)]
            labels = kept + added.categories[len(kept) :]
        return numbered(labels[:size] + [None] * (size - len(labels)))

    def axis(self, place: Place, size: int) -> tuple[str | None, Sequence[Any] | None, bool]:
        """A name for its dimension, its labels, and whether those are of rows."""
        site, axis = place
        dim, old = self._naming.dims[site][axis], self._naming.shapes[site][axis]
        fitted = self._naming.coords.get(dim or "")
        meaning = self._naming.meanings[place] if self._has_tables else Meaning()
        is_replaced = self._change and not self._change.axes.keys().isdisjoint(meaning.rows)
        if meaning.has_names and not is_replaced:
            if fitted is not None and meaning.groups:
                return dim, self._groups(meaning, fitted, size), False
            return dim, fitted if size == old else None, False
        if dim in self._explicit and fitted is not None and not self._has_changed(old):
            is_named = size > old and containers.holds(fitted, str)
            if size == old or is_named:
                return dim, self._groups(meaning, fitted, size) if is_named else fitted, False
        if (index := self._index(meaning, place, size)) is not None:
            return dim or row_dimension(index), index, True
        return dim, None, False


def labelling(
    model: BoundModel, given: Arguments, change: Change | None, shapes: Mapping[str, Any]
) -> Labelling:
    """For sites of these shapes, predicted for the `given` arguments. Without a `change`, those
    are the training arguments."""
    labeller = _Labeller(model, given, change)
    found = Labelling({site: [None] * len(shape) for site, shape in shapes.items()}, {}, [])
    places = [
        (site, axis)
        for site, shape in shapes.items()
        if len(model.dims.get(site, ())) == len(shape)
        for axis in range(len(shape))
    ]
    taken, sizes = {dim for axes in model.dims.values() for dim in axes if dim}, dict[str, int]()
    # Rows without a dimension of their own come last, and share one that has their labels.
    for site, axis in sorted(places, key=lambda place: model.dims[place[0]][place[1]] is None):
        size, declared = shapes[site][axis], model.dims[site][axis]
        dim, labels, is_rows = labeller.axis((site, axis), size)
        if dim is None:
            continue
        options = [dim] if declared else found.rows
        same = (
            d for d in options if sizes.get(d) == size and _is_same(found.coords.get(d), labels)
        )
        is_free = declared and dim not in sizes
        dim = dim if is_free else next(same, None) or unused(dim, {*sizes, *taken})
        sizes[dim], found.dims[site][axis] = size, dim
        if labels is not None:
            found.coords[dim] = labels
        if is_rows and dim not in found.rows:
            found.rows.append(dim)
    return found
