"""A model bound to many data sets.

The model is traced once with its data abstract, and shorter data sets are padded and masked. That
is trusted only where it gives the density that ordinary binding does, whatever the padding and at
every length. A model that needs concrete data, couples its rows or computes with their number, and
any data set that looks doubtful, is traced for each data set instead. Those whose programs agree
are still fitted together.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.core.density import Density, split
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.datasets import Datasets, key_sets
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.indices import varying_indices
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.overflow import largest, may_overflow
from bayesjax.frontend.roster import Indexed
from bayesjax.frontend.sites import Trace
from bayesjax.frontend.terms import holds
from bayesjax.frontend.tracing import bind
from bayesjax.graph.capture import apply
from bayesjax.graph.closure import Closure, close
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.mapping import Static
from bayesjax.graph.nodes import Node, variable, varying
from bayesjax.posterior.bound import BoundModel, Labels
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import ModelTarget
from bayesjax.runtime.errors import DataError, Error, InferenceWarning, ModelError
from bayesjax.runtime.execution import serial_blas

_COMPARED = 3  # data sets of each length, since the values of one might hide a difference
_TRIED = 20  # data sets, in a search for one that is sound
_NUDGES = (0.1, 2.0, -2.0)  # of the positions compared, since a threshold might hide one too


class Member(NamedTuple):
    """One data set, inside compiled code."""

    density: Density
    most_probable: Closure
    drawn: Closure

    def sites(self, position: Any, bits: Any = None) -> list[Any]:
        """The reported sites. Discrete ones are drawn with `bits`, or else are the most
        probable."""
        pieces = [*split(position, self.density.traits.shapes), *self.density.supplies]
        return self.most_probable(*pieces) if bits is None else self.drawn(bits, *pieces)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Template:
    """A `Member` that lacks the leaves in which data sets differ. Those are None in `leaves`."""

    leaves: list[Any]
    treedef: Any = field(metadata={"static": True})

    def member(self, own: Sequence[Any], jacobian: bool = True) -> Member:
        given = iter(own)
        leaves = [next(given) if leaf is None else leaf for leaf in self.leaves]
        member = jax.tree.unflatten(self.treedef, leaves)
        return member._replace(density=member.density.configured(jacobian=jacobian))


class Group(NamedTuple):
    """Data sets that share one program. `rows` holds their own leaves, and `example` is one."""

    indices: np.ndarray
    rows: list[np.ndarray]
    template: Template
    example: ModelTarget
    density: Density


def _member(
    compilation: Compilation, density: Density, data: Sequence[Node], finish: Any = None
) -> Member:
    bits, variables = variable((2,), np.uint32), [*compilation.trace.variables, *data]

    def sites(bits: Node | None, inputs: list[Node]) -> Closure:
        reported = compilation.reported(bits).items()
        nodes = [finish(name, node) if finish else node for name, node in reported]
        return close(nodes, inputs, compilation.placement)

    return Member(density, sites(None, variables), sites(bits, [bits, *variables]))


def _masked(setting: tuple[tuple[int, ...], int, float], array: Any, length: Any) -> Any:
    axes, padded, filling = setting
    for axis in axes:  # A series of differences, say, is shorter than its data.
        kept = jnp.arange(array.shape[axis]) < length + array.shape[axis] - padded
        array = jnp.where(jnp.expand_dims(kept, tuple(range(1, array.ndim - axis))), array, filling)
    return array


class _Padding(NamedTuple):
    """Masks what lies beyond a data set's `length`, along the axes that are shorter in the trace of
    the `shortest`."""

    shortest: Trace
    length: Node
    longest: int

    def _node(self, node: Node, short: Node, filling: float) -> Node:
        if node.ndim != short.ndim:
            raise ModelError("The shapes depend on the data set.")
        axes = tuple(axis for axis in range(node.ndim) if node.shape[axis] != short.shape[axis])
        masked = Static(_masked, (axes, self.longest, filling))
        return apply(masked, node, self.length) if axes else node

    def site(self, name: str, node: Node) -> Node:
        return self._node(node, self.shortest.reported[name], np.nan)

    def masked(self, trace: Trace) -> Trace:
        """With zeros in the terms, and NaN in the reported sites."""
        _require_same_sites(trace, self.shortest)
        terms = [
            replace(term, elements=self._node(term.elements, short.elements, 0.0))
            for term, short in zip(trace.terms, self.shortest.terms)
        ]
        reported = {name: self.site(name, node) for name, node in trace.reported.items()}
        return replace(trace, terms=terms, reported=reported)


def _outputs(trace: Trace) -> list[Node]:
    return [*(term.elements for term in trace.terms), *trace.reported.values()]


def _require_same_sites(trace: Trace, other: Trace) -> None:
    def sites(own: Trace) -> Any:
        shapes = [s.position.shape for s in own.latents] + [s.value.shape for s in own.discretes]
        return shapes, [term.name for term in own.terms], list(own.reported)

    if sites(trace) != sites(other):
        raise ModelError("The sites depend on the data set.")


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
        self.groups: list[Group] = []
        self.failures: dict[int, str] = {}
        self.findings: dict[int, list[Finding]] = {}
        self.unstacked: list[int] = []  # to be fitted one by one
        left = np.ones(len(self), bool)
        for indices in self.data.stackable():
            with contextlib.suppress(Error):  # Binding each will say what is wrong, if anything is.
                self.groups.append(self._abstract(indices))
                left[self.groups[-1].indices] = False
        self._concrete(np.flatnonzero(left))
        if len(self.failures) == len(self):
            raise DataError(f"No data set can be bound. The first: {self.failures[0]}")

    def _member(self, position: int) -> Posterior:
        return Posterior(self._target(position))

    def _sound(self) -> list[int]:
        return [index for index in range(len(self)) if index not in self.failures]

    def _target(self, index: int) -> ModelTarget:
        return ModelTarget(BoundModel(self.definition, self.data.arguments(index)))

    def _label(self, labels: Labels, indices: list[int]) -> None:
        if not self._labels or self._labels[-1][0] != labels:
            self._labels.append((labels, []))
        self._labels[-1][1].extend(indices)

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

    def _examples(self, indices: np.ndarray) -> list[tuple[int, ModelTarget]]:
        """The shortest sound data set, the longest, and one between."""
        order, found = indices[np.argsort(self.data.lengths[indices], kind="stable")], {}
        for candidates in (order, order[len(order) // 2 :], order[::-1]):
            for index in candidates[:_TRIED]:
                with contextlib.suppress(Error):
                    found[index] = quiet_member(self, index)
                    break
        if not found:
            raise DataError("No data set is sound.")
        return list(found.items())

    def _abstract(self, indices: np.ndarray) -> Group:
        (_, shortest), *_ = examples = self._examples(indices)
        arguments, data, ragged = self.data.abstract(indices)
        length = variable((), np.int64)
        data[length] = self.data.lengths[indices]
        trace = shortest.model.rebind(arguments)
        padding = _Padding(shortest.model.trace, length, int(data[length].max()))
        masked = padding.masked(trace)
        point, outputs = _point(trace, padding.shortest, nudged(shortest.centre)), _outputs(masked)
        if may_overflow(outputs, {n: largest(a) for n, a in data.items() if a.dtype.kind in "iu"}):
            raise ModelError("Only the data sets themselves can show whether integers overflow.")

        def require_equal(index: int, own: Trace, given: Mapping[Node, Any]) -> None:
            row = np.searchsorted(indices, index)
            padded = {node: array[row] for node, array in data.items()}
            for size in _NUDGES:
                position = nudged(shortest.centre, size)
                here, there = (_point(t, shortest.model.trace, position) for t in (trace, own))
                _require_equal(masked, here | padded, own, there | dict(given))

        for index, example in examples:
            require_equal(index, example.model.trace, {})
        sound = self._screened(trace, data)
        if ragged:
            sound &= _ignores_padding(outputs, point, data, ragged, data[length])
            for index, own, given in self._unpadded(indices[sound], shortest, padding.longest):
                require_equal(index, own, given)
        if not sound.any():
            raise ModelError("No data set is sound, or the padding changes them all.")
        compilation = Compilation(replace(trace, terms=masked.terms), False, shortest.placement)
        density = compilation.with_data({node: array[0] for node, array in data.items()})
        leaves, treedef = jax.tree.flatten(_member(compilation, density, list(data), padding.site))
        shared = [None if any(leaf is own for own in density.supplies) else leaf for leaf in leaves]
        rows = [array[sound] for array in data.values()]
        self._label(_common(*(own.model.labels for _, own in examples)), indices[sound].tolist())
        return Group(indices[sound], rows, Template(shared, treedef), shortest, density)

    def _unpadded(
        self, indices: np.ndarray, example: ModelTarget, padded: int
    ) -> Iterator[tuple[int, Trace, dict[Node, np.ndarray]]]:
        """A few data sets of every length, each with the model's trace at that length and the
        values of its data. A model may do anything with `len(y)`, so each length is checked."""
        lengths = self.data.lengths[indices]
        for length in np.setdiff1d(lengths, [padded]):
            chosen = indices[lengths == length][:_COMPARED]
            arguments, data, _ = self.data.abstract(chosen)
            trace = example.model.rebind(arguments)
            for row, index in enumerate(chosen):
                yield index, trace, {node: array[row] for node, array in data.items()}

    def _screened(self, trace: Trace, data: Mapping[Node, np.ndarray]) -> np.ndarray:
        """Which data sets are finite, within their supports, and have no index out of range."""
        tests = [holds(condition) for term in trace.terms for condition in term.conditions]
        lookups = varying_indices(_outputs(trace))
        tests += [apply(_in_range, index, np.int64(size)) for index, size in lookups]
        tests = [test for test in tests if test.varies]
        own = [t for t in tests if all(n in data for n in varying([t]) if n.op == "variable")]
        finite = [np.isfinite(a).reshape(len(a), -1).all(axis=1) for a in data.values()]
        given = {node: array[None] for node, array in data.items()}
        flags = at_draws({"": apply(_all, own)}, given, "Split the batch.")
        return np.all(finite, axis=0) & flags[""][0]

    def _concrete(self, indices: np.ndarray) -> None:
        found: dict[Any, list[tuple[int, list[np.ndarray]]]] = {}
        examples: dict[Any, ModelTarget] = {}
        for index in map(int, indices):
            with self._noting(index):
                target = self._target(index)
                model = target.model
                self._label(model.labels, [index])
                leaves, treedef = jax.tree.flatten(_member(model.compilation, target.density, ()))
                key = treedef, tuple(model.trace.reported), *((a.shape, a.dtype) for a in leaves)
                found.setdefault(key, []).append((index, list(map(np.asarray, leaves))))
                examples.setdefault(key, target)
        for key, members in found.items():
            own, columns = zip(*members)
            columns = list(zip(*columns))
            same = [all(np.array_equal(a, column[0]) for a in column) for column in columns]
            if all(same):
                self.unstacked += own
                continue
            example, shared = examples[key], [c[0] if s else None for c, s in zip(columns, same)]
            template = Template(example.placement.put(shared), key[0])
            rows = [np.stack(column) for column, flag in zip(columns, same) if not flag]
            self.groups.append(Group(np.array(own), rows, template, example, example.density))


def quietly() -> warnings.catch_warnings:
    """Without repeating the warnings of binding, which the batch has recorded."""
    return warnings.catch_warnings(action="ignore", category=InferenceWarning)


def quiet_member(batch: Batch, index: int) -> ModelTarget:
    with quietly():
        return batch._target(index)


def _common(labels: Labels, *others: Labels) -> Labels:
    """Without the labels of any axis on which these models disagree."""
    return {
        site: [
            axis if all(own.get(site, [])[k : k + 1] == [axis] for own in others) else None
            for k, axis in enumerate(axes)
        ]
        for site, axes in labels.items()
    }


def _in_range(indices: Any, size: Any) -> Any:
    return (indices >= 0) & (indices < size)


def _all(flags: list[Any]) -> Any:
    return jnp.all(jnp.array([True, *map(jnp.all, flags)]))


def _total(arrays: list[Any]) -> Any:
    return jnp.stack([jnp.nansum(array.astype(float)) for array in arrays])


def _ignores_padding(
    outputs: list[Node],
    point: Mapping[Node, Any],
    data: Mapping[Node, np.ndarray],
    ragged: list[Node],
    lengths: np.ndarray,
) -> np.ndarray:
    """Which data sets give the same outputs with zeros for padding, and with NaN or other codes."""
    shape = 3, len(lengths)
    given = {node: np.broadcast_to(a, shape + node.shape) for node, a in {**point, **data}.items()}
    for node in ragged:
        array, own = data[node], np.arange(node.shape[0]) < lengths[:, None]
        own = own.reshape(own.shape + (1,) * (node.ndim - 1))
        fillings = array, np.zeros_like(array), np.nan if array.dtype.kind == "f" else ~array
        given[node] = np.stack([np.where(own, array, filling) for filling in fillings])
    totals = at_draws({"": apply(_total, outputs)}, given, "Split the batch.")[""]
    return np.isclose(totals, totals[0], 1e-12, 0).all(axis=(0, 2))


def _point(trace: Trace, example: Trace, position: np.ndarray) -> dict[Node, Any]:
    """The variables of a trace, at a position of an ordinary binding."""
    _require_same_sites(trace, example)
    layout = Layout(example)
    point = dict(zip(trace.variables, split(position, layout.shapes)))
    own = layout.point(position) if trace.discretes else {}
    return point | {a.value: own[b.value] for a, b in zip(trace.discretes, example.discretes)}


def _require_equal(
    masked: Trace, padded: Mapping[Node, Any], own: Trace, point: Mapping[Node, Any]
) -> None:
    """Raise unless the masked trace, on one data set's padded data, agrees with its own trace."""
    ours, theirs = evaluate(_outputs(masked), padded), evaluate(_outputs(own), point)
    for place, (found, expected) in enumerate(zip(ours, theirs)):
        if place < len(own.terms):
            found, expected = found.sum(), expected.sum()
        elif found.ndim == expected.ndim and np.all(np.greater_equal(found.shape, expected.shape)):
            filled = np.full(found.shape, np.nan)
            filled[tuple(map(slice, expected.shape))] = expected
            expected = filled
        fits = found.shape == expected.shape
        if not (fits and np.allclose(found, expected, 1e-11, 1e-11, equal_nan=True)):
            raise ModelError("Padding or abstract data change the model.")
