"""How the arguments of a prediction differ from those of the fit.

An array along the observations either starts with the training rows, and so *extends* them, or
*replaces* them. Replaced rows can be laid out together with the training rows, in any order.
Whatever else has changed is a setting.
"""

from __future__ import annotations

import numbers
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.checks import has_gaps
from bayesjax.frontend.groups import Groups
from bayesjax.prediction import tables
from bayesjax.prediction.tables import Named
from bayesjax.prediction.training import GROUPS, Training
from bayesjax.runtime.errors import DataError

type Span = tuple[int, int]  # the length of an axis at the fit, and now


class Rows(NamedTuple):
    """Some of the training rows, or of the new ones."""

    new: bool
    index: Any = slice(None)


OLD, NEW = Rows(False), Rows(True)


def is_integer(value: Any) -> bool:
    is_number = isinstance(value, numbers.Integral) or getattr(value, "shape", None) == ()
    return is_number and np.asarray(value).dtype.kind in "iu"


class Change:
    """The difference between the training arguments and `arguments`.

    Attributes:
        axes: For each array whose rows are replaced, its axes over them.
        spans: The lengths of those axes.
        counts: The integers that equal those lengths.
        extended: The arrays that have only gained elements.
        added: Those of these arrays for which the fit had one number, or nothing.
        tables: The other arrays that have changed, unless they are responses.
        integers: The other integers that have changed.
        filled: The columns that the user left out, and that hold only a stand-in.
        groups: The new groups, if any. The columns of `old` have their categories too.
    """

    def __init__(self, training: Training, arguments: Named, read: Collection[str] = ()) -> None:
        """`read` names responses that are also inputs, as those of an autoregression are."""
        self.responses = training.responses - set(read)
        self.training, self.arguments = training, arguments
        self.new = tables.leaves(arguments)
        shared = [name for name in self.new if name in training.leaves]
        self.old = {name: training.leaf_like(name, self.new[name]) for name in shared}
        self.groups: Groups | None = arguments.get(GROUPS)
        self._narrow: Named = {}  # the training leaves that have gained categories, without them
        for name, leaf in self.old.items() if self.groups else ():
            if (widened := arguments[GROUPS].widened(name, leaf)) is not leaf:
                self._narrow[name], self.old[name] = leaf, widened
        self._shapes = self._spans()
        self.spans = self._replaced()
        self.axes = {name: axes for name in self._shapes if (axes := self._row_axes(name))}
        self._check_rows()
        grown = [n for n in self._shapes if n not in self.axes and self._resized(n)]
        self.extended = [name for name in grown if name in self.responses or self._extends(name)]
        others = self._shapes.keys() - {*self.axes, *self.extended, *self.responses}
        self.tables = [name for name in self._shapes if name in others and not self._extends(name)]
        integers = {
            name: (int(old), int(self.new[name]))
            for name, old in self.old.items()
            if is_integer(old) and is_integer(self.new[name])
        }
        self.counts = {name: span for name, span in integers.items() if span in self.spans}
        if self.counts and self.has_same_length():
            self._check_counts()
        changed = {name: span for name, span in integers.items() if span[0] != span[1]}
        self.integers = {name: span for name, span in changed.items() if name not in self.counts}
        self.added: list[str] = []
        self.filled: Collection[str] = ()
        self._add_arrays()

    def _resized(self, *names: str) -> list[Span]:
        """The axes of these arrays whose lengths have changed."""
        return [(old, new) for name in names for old, new in self._shapes[name] if old != new]

    def _runs_on_all_rows(self) -> bool:
        try:
            arguments = self.laid_out(OLD, NEW, reverted=() if self.spans else self.extended)
            self.training.probe(arguments, latents={}, observed={})
        except Exception:
            return False
        return True

    def _add_arrays(self) -> None:
        """An array for each new row, such as an offset that the fit went without, lends its values
        to the training rows. One that suits any number of rows is a setting."""
        counts = {now: old for old, now in [*self._resized(*self.extended), *self.spans]}
        shapes = {
            name: shape
            for name, leaf in self.new.items()
            if not tables.shape_of(self.old.get(name))
            if (shape := tables.shape_of(leaf)) and shape[0] in counts
        }
        if not shapes or self._runs_on_all_rows():
            return
        for name, (now, *row) in shapes.items():
            span = counts[now], now
            self.old[name] = tables.take(self.new[name], {0: np.arange(span[0]) % now})
            self._shapes[name] = [span, *zip(row, row)]
            self.added.append(name)
            if span in self.spans:
                self.axes[name] = {0: span}
            else:
                self.extended.append(name)

    def _check_rows(self) -> None:
        for name in (name for name in self.axes if name not in self.responses):
            before, now = zip(*self._shapes[name])
            if any(span[1] < span[0] and span not in self.spans for span in self._shapes[name]):
                raise DataError(
                    f"`{name}` was fitted with shape {before}, and now has {now}. Pass all the "
                    "fitted columns, in their order."
                )
            if not all(now):
                raise DataError(f"`{name}` has no rows, so there is nothing to predict.")

    def _check_counts(self) -> None:
        """An unchanged integer counts the rows only if the model needs it to. It may instead count
        groups that have one row each."""
        counts, self.counts = self.counts, {}
        if not self._runs_on_all_rows():
            self.counts = counts

    def _spans(self) -> dict[str, list[Span]]:
        """The lengths of the axes of each array. One number or one row that stands for all the new
        rows is repeated for each, and a grid is flattened."""
        found, reshaped = {}, []
        for name, old in self.old.items():
            new = self.new[name]
            before, now = tables.shape_of(old), tables.shape_of(new)
            if before and now and len(before) == len(now):
                is_frame = tables.are_frames(old, new)
                found[name] = list(zip(before, now))[: 1 if is_frame else None]
            elif before and (now or isinstance(new, numbers.Real | np.ndarray)):
                fits = not np.size(new) % np.prod(before[1:]) and self.training.is_rows(before[0])
                reshaped += [(name, before)] * bool(fits)
        for name, (length, *row) in reshaped:
            new = np.reshape(np.asarray(self.new[name]), (-1, *row))
            counts = [now for spans in found.values() for old, now in spans if old == length]
            self.new[name] = np.repeat(new, counts[0], axis=0) if counts and len(new) == 1 else new
            found[name] = list(zip((length, *row), self.new[name].shape))
        return found

    def _inputs(self, name: str, index: dict[int, slice]) -> Iterator[tuple[Any, Any]]:
        """An array, or each column of a frame, at the fit and in part now. A frame's responses
        are left out if it has other columns."""
        old, new, without = self.old[name], self.new[name], self.responses
        if tables.are_frames(old, new):
            now = tables.columns(name, new)
            before = tables.columns(name, old, without) or tables.columns(name, old)
            pairs = [(column, now[label]) for label, column in before.items()]
        else:
            pairs = [(old, new)]
        return ((first, tables.take(second, index)) for first, second in pairs)

    def _extends(self, name: str) -> bool:
        spans = self._shapes[name]
        if any(old > new for old, new in spans):
            return False
        grown = {axis: old for axis, (old, new) in enumerate(spans) if old != new}

        def holds_training(index: dict[int, slice]) -> bool:
            return all(tables.equal(*pair) for pair in self._inputs(name, index))

        return holds_training({axis: slice(old) for axis, old in grown.items()}) or (
            holds_training({axis: slice(-old, None) for axis, old in grown.items()})
            and self.training.has_reversed_scan  # Its later steps stand at the start.
        )

    def _replaced(self) -> set[Span]:
        inputs = [n for n in self._shapes if tables.columns(n, self.old[n], self.responses)]
        changed = [name for name in self._shapes if not self._extends(name)]
        found = {span for name in changed if name in inputs for span in self._row_spans(name, ())}
        # Responses tell which rows these are only along an axis that has no input. Nor do they if
        # they only fill a place, or if other inputs explain the change.
        covered = {span for name in inputs for span in self._shapes[name]}
        for name in (name for name in changed if name not in inputs):
            spans, is_filler = self._shapes[name], tables.is_constant(self.new[name])
            if self._resized(name) or not (is_filler or found.intersection(spans)):
                found.update(self._row_spans(name, covered))
        return found

    def _row_spans(self, name: str, excluded: Collection[Span]) -> list[Span]:
        """The axes along which a changed array has other rows: those resized, or else the first."""
        spans, resized = self._shapes[name], self._resized(name)
        if not resized and len(spans) > 1 and tables.has_equal_rows(self.old[name]):
            spans = spans[1:]  # Times that all subjects share do not tell the subjects apart.
        candidates = [span for span in resized or spans if span not in excluded]
        observed = [span for span in candidates if span[0] in self.training.lengths]
        rows = observed or [span for span in candidates if self.training.is_rows(span[0])]
        return rows if resized else rows[:1]

    def changed_responses(self) -> list[str]:
        """The responses that have other values, although the rows are the training rows."""
        leaves = [name for name in self._shapes if name not in (*self.axes, *self.extended)]
        old, new = (tables.all_columns({n: own[n] for n in leaves}) for own in (self.old, self.new))
        shared = self.responses & old.keys() & new.keys()
        return [name for name in shared if not tables.equal(old[name], new[name])]

    def _row_axes(self, name: str) -> dict[int, Span]:
        """A square matrix has rows along both axes only if it is resized or symmetric."""
        axes = {axis: span for axis, span in enumerate(self._shapes[name]) if span in self.spans}
        if len(axes) == 2 and axes.get(0) == axes.get(1) and axes[0][0] == axes[0][1]:
            old = tables.values(self.old[name])
            return axes if tables.equal(old, old.swapaxes(0, 1)) else {0: axes[0]}
        return axes

    @cached_property
    def given(self) -> Arguments:
        """The arguments of the prediction, as the model would be called with them."""
        return self.training.call(self.arguments)

    @property
    def names(self) -> str:
        """The arguments that have other rows, for a message."""
        inputs = [name for name in self.axes if name not in self.responses]
        changed = [name for name in inputs if not self._extends(name)]
        return ", ".join(f"`{name}`" for name in changed or self.axes)

    @property
    def is_padded(self) -> bool:
        """Whether a matrix has gained columns as well as other rows."""
        return not self.spans.issuperset(self._resized(*self.axes.keys() - self.responses))

    @property
    def fitted_lengths(self) -> set[int]:
        """The training lengths of the axes that have other rows."""
        return {old for old, _ in self.spans}

    def row_lengths(self) -> set[int]:
        """Those, and of the axes that have more rows."""
        return self.fitted_lengths | {old for old, _ in self._resized(*self.extended)}

    def resized_lengths(self) -> set[int]:
        """Those, and the training values of changed integers that may count rows."""
        counts = {old for old, _ in self.integers.values()} & self.training.lengths
        return self.row_lengths() | counts

    def has_axis(self, lengths: Collection[int]) -> bool:
        """Whether some array now has an axis that had one of these lengths at the fit."""
        return any(old in lengths for spans in self._shapes.values() for old, _ in spans)

    def is_by_group(self, name: str) -> bool:
        """Whether a table has an entry for each element of a latent site, or value of an index."""
        return self._shapes[name][0][0] in self.training.group_counts

    def with_one_entry(self, name: str) -> Named:
        """The training rows and tables, with just one entry of this table changed."""
        old, new = self.old[name], self.new[name]
        count = min(self._shapes[name][0])
        pairs = ([tables.take(own, {0: [i]}) for own in (old, new)] for i in range(count))
        row = next((i for i, pair in enumerate(pairs) if not tables.equal(*pair)), 0)
        cuts = [(old, slice(row)), (new, slice(row, row + 1)), (old, slice(row + 1, None))]
        parts = [tables.take(own, {0: cut}) for own, cut in cuts]
        table = tables.join([part for part in parts if len(part)], [0], old)
        return self.laid_out(OLD, reverted=self.tables, others={name: table})

    @cached_property
    def completed_tables(self) -> Named:
        """The tables of groups that are too short for the training rows, each followed by the
        training entries that it lacks."""
        found = {}
        for name in self.tables if self.spans else ():
            (old, now), table = self._shapes[name][0], self.new[name]
            if now < old and old not in self.training.latent_lengths and self.is_by_group(name):
                rest = tables.take(self.old[name], {0: slice(now, None)})
                found[name] = tables.join([table, rest], [0], table)
        return found

    def is_length(self, name: str) -> bool:
        """Whether an integer has changed as the length of an extended array has."""
        return any(self.integers[name] in self._shapes[array] for array in self.extended)

    def _row_inputs(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The columns along the rows that are not responses, at the fit and now."""
        for name in (name for name in self.axes if name not in (*self.responses, *self.added)):
            for pair in self._inputs(name, {}):
                old, new = (np.moveaxis(tables.values(a), min(self.axes[name]), 0) for a in pair)
                yield from zip(old.reshape(len(old), -1).T, new.reshape(len(new), -1).T)

    def has_same_length(self) -> bool:
        return all(old == new for old, new in self.spans)

    def has_same_units(self) -> bool:
        """Whether a column that tells all the rows apart, such as a date, is unchanged."""
        return self.has_same_length() and any(
            tables.equal(old, new) and len(set(old.tolist())) == len(old)
            for old, new in self._row_inputs()
        )

    def starts_alike(self) -> bool:
        """Whether the first new row is the first training row."""
        pairs = list(self._row_inputs())
        return bool(pairs) and all(tables.equal(old[:1], new[:1]) for old, new in pairs)

    def continues(self) -> bool:
        """Whether a column that rises through the training rows, as time does, goes on rising."""

        def rises(old: np.ndarray, new: np.ndarray) -> bool:
            both = np.concatenate([old, new.astype(old.dtype) if old.dtype.kind == "M" else new])
            return bool(np.all(both[1:] > both[:-1]))

        return any(old.dtype.kind in "iufM" and rises(old, new) for old, new in self._row_inputs())

    def has_gaps(self) -> bool:
        """Whether any of the new numbers is missing."""
        return any(has_gaps(array) for _, array in self.given.arrays())

    def has_other_flags(self) -> bool:
        """Whether the new rows have gaps elsewhere, or other integers, flags or labels."""
        pairs = ((a != a, b != b) if a.dtype.kind == "f" else (a, b) for a, b in self._row_inputs())
        return not all(tables.equal(*pair) for pair in pairs)

    def _laid_out(self, name: str, layout: Sequence[Rows]) -> Any:
        old, new, axes = self.old[name], self.new[name], self.axes[name]
        if len(layout) == 1 and layout[0] is OLD and self.spans.issuperset(self._resized(name)):
            return old
        if tables.are_frames(old, new):
            new = tables.select(new, tables.column_names(old))
        parts = [tables.take(new if r.new else old, dict.fromkeys(axes, r.index)) for r in layout]
        return tables.join(parts, axes, new)

    def laid_out(
        self, *layout: Rows, reverted: Collection[str] = (), others: Named | None = None
    ) -> Named:
        """The arguments with these rows, with the training values of the `reverted` leaves, and
        with any `others` in place of the given leaves. For the training rows alone, `GROUPS` can
        be reverted too."""
        settings = self.completed_tables | {n: self.old[n] for n in reverted if n != GROUPS}
        settings |= others or {}
        narrow = self._narrow if GROUPS in reverted else {}

        def leaf(name: str, value: Any) -> Any:
            if name in narrow:
                return narrow[name]
            if name in self.axes:
                return self._laid_out(name, layout)
            if name in self.counts:
                lengths = ((self.counts[name][rows.new], rows.index) for rows in layout)
                return sum(len(range(n)[i] if isinstance(i, slice) else i) for n, i in lengths)
            return settings.get(name, value)

        arguments = {
            n: own for n, own in self.arguments.items() if n != GROUPS or n not in reverted
        }
        return tables.map_leaves(leaf, arguments)
