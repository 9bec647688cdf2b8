"""A model bound to many data sets, which are put in groups that share compiled code.

The model is traced once with its data abstract, and shorter data sets are padded and masked. That
is trusted only where it gives the density that ordinary binding does, whatever the padding and at
every length. A model that needs concrete data, couples its rows or computes with their number, and
any data set that looks doubtful, is traced for each data set instead. The constants of those traces
are then padded, and checked for each. Failing that, only data sets of one shape make a group.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.datasets import Datasets, alike, key_sets
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.overflow import largest, may_overflow
from bayesjax.frontend.roster import Indexed
from bayesjax.frontend.sites import Trace
from bayesjax.frontend.tracing import bind
from bayesjax.graph.nodes import variable
from bayesjax.posterior import padding
from bayesjax.posterior.bound import BoundModel, Labels
from bayesjax.posterior.groups import Group, Member, Template, signature
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.naming import has_labels, row_labels
from bayesjax.posterior.padding import Data, Padded, Padding
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import ModelTarget, SiteTarget
from bayesjax.runtime.errors import DataError, Error, InferenceWarning, ModelError
from bayesjax.runtime.execution import serial_blas

type Bound = dict[int, ModelTarget]  # data sets by their positions, as each is bound alone

_COMPARED = 3  # data sets of each length, since the values of one might hide a difference
_TRIED = 20  # data sets, in a search for one that is sound


def _runs(definition: Definition, data: Datasets) -> Datasets:
    """The data, if the model runs on any of the first few. Otherwise raises the first's error."""
    errors: list[Exception] = []
    for index in range(min(data.count, _TRIED)):
        try:
            with warnings.catch_warnings(action="ignore"):
                bind(definition, data.arguments(index))
            return data
        except Exception as error:  # The model's own code may raise anything.
            errors.append(error)
    raise errors[0]


def _read(definition: Definition, args: Any, kwargs: Any) -> Datasets:
    """The keys of a dict name the model's own fields if it runs so, and otherwise data sets."""
    choices = dict.fromkeys(keys for value in (*args, *kwargs.values()) for keys in key_sets(value))
    if not choices:
        return Datasets.read(definition.function, args, kwargs)
    errors: list[Exception] = []
    for keys in (frozenset(), *choices):
        try:
            return _runs(definition, Datasets.read(definition.function, args, kwargs, keys))
        except Exception as error:
            errors.append(error)
    raise DataError(
        f"No data set can be bound. With a dict's keys as the model's own: {errors[0]} With them "
        f"as the labels of the data sets: {errors[1]}"
    ) from errors[0]


class Batch(Indexed[Posterior]):
    """A model bound to a snapshot of many data sets. Call `model.batch` to get one. `batch[label]`
    or `batch[i]` is the posterior of one. If labels are numbers, an integer is always a label."""

    @serial_blas
    def __init__(self, definition: Definition, args: Any, kwargs: Any) -> None:
        if definition.shard or definition.precision != "float64":
            raise Error(
                "A batch shares out data sets, in float64. Leave out `shard` and `precision`."
            )
        self.definition, self.data = definition, _read(definition, args, kwargs)
        self.roster = self.data.roster
        self._labels: list[tuple[Labels, list[int]]] = []
        self.labels: dict[int, Labels] = {}  # of each data set's sites
        self.groups: list[Group] = []
        self.failures: dict[int, str] = {}
        self.findings: dict[int, list[Finding]] = {}
        self.unstacked: list[int] = []  # to be fitted one by one
        self.integrated: tuple[str, ...] = ()
        left = np.ones(len(self), bool)
        for indices in self.data.stackable():
            with contextlib.suppress(Error):  # Binding each will say what is wrong, if anything is.
                self.groups.append(self._abstract(indices))
                left[self.groups[-1].indices] = False
        self._concrete(np.flatnonzero(left))
        if len(self.failures) == len(self):
            raise DataError(f"No data set can be bound. The first: {self.failures[0]}")

    def marginalised(self, sites: Iterable[str]) -> Batch:
        """The same data sets, with these sites integrated out of each."""
        other = object.__new__(Batch)
        vars(other).update(vars(self), integrated=tuple(sites))
        return other

    def target(self, model: BoundModel) -> SiteTarget:
        """What a method is to fit, of one data set."""
        return MarginalTarget(model, self.integrated) if self.integrated else ModelTarget(model)

    def _member(self, position: int) -> Posterior:
        return Posterior(self.target(self._target(position).model))

    def _sound(self) -> list[int]:
        return [index for index in range(len(self)) if index not in self.failures]

    def _target(self, index: int) -> ModelTarget:
        return ModelTarget(BoundModel(self.definition, self.data.arguments(index)))

    def _label(self, labels: Labels, indices: list[int]) -> None:
        if not self._labels or self._labels[-1][0] != labels:
            self._labels.append((labels, []))
        self._labels[-1][1].extend(indices)
        self.labels |= dict.fromkeys(indices, self._labels[-1][0])

    def _label_like(self, examples: list[ModelTarget], indices: list[int]) -> None:
        """Data sets that were traced together differ only in the labels of their rows."""
        if not (axes := _row_axes(examples)):
            self._label(_labels_of(examples[0]), indices)
            return
        for index in indices:
            labels, leaves = _labels_of(examples[0]), self.data.arguments(index).leaves
            for (site, axis), name in axes.items():
                own = leaves[name]
                labels[site][axis] = row_labels(own.index) if has_labels(own) else None
            self._label(labels, [index])

    def site_labels(self) -> list[tuple[Labels, list[int]]]:
        """The labels along the axes of the sites, each with the data sets that have them."""
        return list(self._labels)

    def __reduce__(self) -> Any:
        raise Error("A batch does not pickle. Its model, its posteriors and its results do.")

    def __repr__(self) -> str:
        name = getattr(self.definition.function, "__name__", "a model")
        return f"<Batch of {len(self):,} data sets for {name}>"

    @contextlib.contextmanager
    def _noting(self, index: int) -> Iterator[None]:
        """Keep what binding says, to report it with the data set's index."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InferenceWarning)
            try:
                yield
            except Error as error:
                self.failures[index] = str(error)
        if said := [str(w.message) for w in caught if w.category is InferenceWarning]:
            self.findings[index] = [warning("binding", text) for text in said]

    def _examples(self, indices: np.ndarray) -> Bound:
        """The shortest sound data set, one between, and the longest. One that draws a warning
        is not sound, since only its own binding can record that."""
        order, found = indices[np.argsort(self.data.lengths[indices], kind="stable")], {}
        for candidates in (order, order[len(order) // 2 :], order[::-1]):
            for index in candidates[:_TRIED]:
                with contextlib.suppress(Error, InferenceWarning), _strictly():
                    found[index] = self._target(index)
                    break
        if not found:
            raise DataError("No data set is sound.")
        return found

    def _traced(self, indices: np.ndarray) -> tuple[Trace, Data, list[Any]]:
        """With abstract data; those that the model reads; and which of them are padded."""
        function = self.data.with_stand_ins(self.definition.function)
        try:
            arguments, data, ragged = self.data.abstract(indices)
            with _strictly():
                trace = bind(replace(self.definition, function=function), arguments)
        except Exception as error:  # The model's own code may assert what it is given.
            raise ModelError("The model does not run on abstract data.") from error
        data = padding.read_by(trace, data)
        return trace, data, [node for node in ragged if node in data]

    def _padded(self, indices: np.ndarray) -> tuple[Trace, list[Any], Padding, Padded, Bound]:
        """An abstract trace, its ragged variables, its masks, and the examples that it matches."""
        examples, lengths = self._examples(indices), self.data.lengths[indices]
        trace, data, ragged = self._traced(indices)
        pad, padded = _masked(trace, data, lengths, next(iter(examples.values())))
        for index, example in examples.items():
            padded.require_equal(int(np.searchsorted(indices, index)), example.model.trace, {})
        return trace, ragged, pad, padded, examples

    def narrowed(self, group: Group, rows: np.ndarray) -> Group:
        """Some data sets of a padded group, in order, padded only to their own longest."""
        indices = group.indices[rows]
        if group.is_merged and group.lengths is not None:
            return _merged({int(i): quiet_member(self, i) for i in indices}, group.lengths[rows])
        trace, _, pad, padded, examples = self._padded(indices)
        return _group(indices, *padding.hoisted(trace, padded.data), pad, list(examples.values()))

    def _abstract(self, indices: np.ndarray) -> Group:
        trace, ragged, pad, padded, examples = self._padded(indices)
        lengths = self.data.lengths[indices]
        integers = {node: largest(a) for node, a in padded.data.items() if a.dtype.kind in "iu"}
        if may_overflow(padding.outputs_of(padded.masked), integers):
            raise ModelError("Only the data sets themselves can show whether integers overflow.")
        sound = padding.screened(trace, padded.data)
        if ragged:
            sound &= padded.ignore_padding(ragged, lengths)
        # A model may do anything with `len(y)`, so it is traced at each length.
        for length in np.setdiff1d(lengths[sound], [pad.longest]):
            rows = np.flatnonzero(sound & (lengths == length))[:_COMPARED]
            own, given, _ = self._traced(indices[rows])
            for place, row in enumerate(rows):
                padded.require_equal(row, own, {node: a[place] for node, a in given.items()})
        if not sound.any():
            raise ModelError("No data set is sound, or the padding changes them all.")
        kept = {node: array[sound] for node, array in padded.data.items()}
        trace, kept = padding.hoisted(trace, kept)
        group = _group(indices[sound], trace, kept, pad, list(examples.values()))
        self._label_like(group.examples, group.indices.tolist())
        return group

    def _concrete(self, indices: np.ndarray) -> None:
        outlines: dict[Hashable, Bound] = {}
        for index in map(int, indices):
            with self._noting(index):
                target = self._target(index)
                target.model.require_continuous()
                self._label(_labels_of(target), [index])
                outlines.setdefault(padding.outline(target.model.trace), {})[index] = target
        left: Bound = {}
        for bound in outlines.values():
            order = np.array(list(bound))
            lengths = padding.lengths_of([own.model.trace for own in bound.values()])
            for rows in (own for own in alike(lengths, lengths > 0) if len(own) > 1):
                with contextlib.suppress(Error):
                    self.groups.append(_merged({i: bound[i] for i in order[rows]}, lengths[rows]))
                    bound = {i: own for i, own in bound.items() if i not in order[rows]}
            left |= bound
        groups, unstacked = by_shape(dict(sorted(left.items())))
        self.groups += groups
        self.unstacked += unstacked


def _masked(
    trace: Trace, data: Data, lengths: np.ndarray, shortest: ModelTarget
) -> tuple[Padding, Padded]:
    pad = Padding(shortest.model.trace, variable((), np.int64), int(lengths.max()))
    data = data | {pad.length: lengths}
    return pad, Padded(pad.masked(trace), data, pad.shortest, shortest.centre)


def _group(
    indices: np.ndarray, trace: Trace, data: Data, pad: Padding, examples: list[ModelTarget]
) -> Group:
    """From a trace whose data are variables."""
    masked = replace(trace, terms=pad.masked(trace).terms)
    compilation = Compilation(masked, False, examples[0].placement)
    density = compilation.with_data({node: array[0] for node, array in data.items()})
    leaves, treedef = jax.tree.flatten(Member.of(compilation, density, list(data), pad.site))
    shared = [None if any(leaf is own for own in density.supplies) else leaf for leaf in leaves]
    template = Template(shared, treedef)
    return Group(indices, list(data.values()), template, examples, density, data[pad.length])


def _merged(bound: Bound, lengths: np.ndarray) -> Group:
    """From traces of concrete data that have one outline."""
    targets, order = list(bound.values()), np.argsort(lengths, kind="stable")
    examples = [targets[row] for row in dict.fromkeys(order[[0, len(order) // 2, -1]])]
    traces = [own.model.trace for own in targets]
    trace, data = padding.merged(traces, examples[-1].model.trace)
    pad, padded = _masked(trace, data, lengths, examples[0])
    for row, own in enumerate(traces):
        padded.require_equal(row, own, {})
    return _group(np.array(list(bound)), trace, padded.data, pad, examples)._replace(is_merged=True)


def by_shape(bound: Mapping[int, ModelTarget]) -> tuple[list[Group], list[int]]:
    """Groups of the data sets whose own densities, as the compiler rewrites them, have one program
    and shape; and the data sets that are in none."""
    found: dict[Any, list[tuple[int, list[np.ndarray]]]] = {}
    groups, unstacked = list[Group](), list[int]()
    for index, target in bound.items():
        try:
            member = Member.of(target.model.compilation, target.density, ())
        except Error:  # Fitting it alone will say why.
            unstacked.append(index)
            continue
        key = signature(member), tuple(target.model.trace.reported)
        found.setdefault(key, []).append((index, [*map(np.asarray, jax.tree.leaves(member))]))
    for ((treedef, *_), _), members in found.items():
        own, leaves = zip(*members)
        columns = list(zip(*leaves))
        same = [all(np.array_equal(a, column[0]) for a in column) for column in columns]
        if all(same):
            unstacked += own
            continue
        examples = [bound[own[0]], bound[own[-1]]]
        shared = [column[0] if flag else None for column, flag in zip(columns, same)]
        template = Template(examples[0].placement.put(shared), treedef)
        rows = [np.stack(column) for column, flag in zip(columns, same) if not flag]
        groups.append(Group(np.array(own), rows, template, examples, examples[0].density))
    return groups, unstacked


def quietly() -> warnings.catch_warnings:
    """Without repeating the warnings of binding, which the batch has recorded."""
    return warnings.catch_warnings(action="ignore", category=InferenceWarning)


def _strictly() -> warnings.catch_warnings:
    return warnings.catch_warnings(action="error", category=InferenceWarning)


def quiet_member(batch: Batch, index: int) -> ModelTarget:
    with quietly():
        return batch._target(index)


def _labels_of(target: ModelTarget) -> dict[str, list[Any]]:
    return {site: target.model.labels[site] for site in target.model.trace.reported}


def _row_axes(examples: list[ModelTarget]) -> dict[tuple[str, int], str]:
    """The axes of sites that an example labels by its rows, each with the argument whose index
    those labels are."""
    return {
        (site, axis): name
        for model in (own.model for own in examples)
        for name, leaf in model.arguments.leaves.items()
        if has_labels(leaf)
        for site in model.trace.reported
        for axis, labels in enumerate(model.labels[site])
        if labels == row_labels(leaf.index) and not model.labels.meanings[site, axis].has_names
    }
