"""One trace for data sets of several lengths: their data as variables, masks for the padding, and
the checks that these change nothing."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.core.density import split
from bayesjax.frontend.indices import varying_indices
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.sites import Trace
from bayesjax.frontend.terms import holds
from bayesjax.graph.capture import apply, body_of
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.mapping import Static, downstream
from bayesjax.graph.nodes import Node, ancestors, is_key, substitute, variable, varying
from bayesjax.graph.program import frontier
from bayesjax.posterior.draws import at_draws
from bayesjax.runtime.errors import ModelError

type Data = dict[Node, np.ndarray]  # the value of each variable, by data set

_NUDGES = (0.1, 2.0, -2.0)  # of the positions compared, since a threshold might hide a difference
_SPLIT = "Split the batch."


def _masked(setting: tuple[tuple[int, ...], int, float], array: Any, length: Any) -> Any:
    axes, padded, filling = setting
    for axis in axes:  # A series of differences, say, is shorter than its data.
        kept = jnp.arange(array.shape[axis]) < length + array.shape[axis] - padded
        array = jnp.where(jnp.expand_dims(kept, tuple(range(1, array.ndim - axis))), array, filling)
    return array


class Padding(NamedTuple):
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


def outputs_of(trace: Trace) -> list[Node]:
    return [*(term.elements for term in trace.terms), *trace.reported.values()]


def _sites(trace: Trace) -> Hashable:
    shapes = [s.position.shape for s in trace.latents] + [s.value.shape for s in trace.discretes]
    return *shapes, tuple(term.name for term in trace.terms), tuple(trace.reported)


def _require_same_sites(trace: Trace, other: Trace) -> None:
    if _sites(trace) != _sites(other):
        raise ModelError("The sites depend on the data set.")


def _parts(trace: Trace) -> tuple[list[Node], Any]:
    """All the nodes from which a density and its sites are made."""
    latents = [(site.value, site.log_det) for site in trace.latents]
    return jax.tree.flatten((list(trace.terms), latents, list(trace.reported.values())))


def read_by(trace: Trace, data: Data) -> Data:
    """Without the variables that the model ignores."""
    bounds = [node for site in trace.discretes for node in site.bounds or ()]
    read = set(varying([*_parts(trace)[0], *bounds]))
    return {node: array for node, array in data.items() if node in read}


def _replaced(trace: Trace, replacements: Mapping[Node, Node]) -> Trace:
    nodes, structure = _parts(trace)
    terms, pairs, reported = jax.tree.unflatten(structure, substitute(nodes, replacements))
    latents = [replace(s, value=a, log_det=b) for s, (a, b) in zip(trace.latents, pairs)]
    return replace(
        trace, terms=terms, latents=latents, reported=dict(zip(trace.reported, reported))
    )


def _is_opaque(trace: Trace) -> bool:
    """Whether it reads data where they cannot be replaced: in a loop, or in a discrete support."""
    return bool(trace.discretes) or any(map(body_of, varying(_parts(trace)[0])))


def hoisted(trace: Trace, data: Data) -> tuple[Trace, Data]:
    """With what the density computes from the data alone, such as log factorials, among the data.
    Each gradient would otherwise compute it again."""
    terms = [term.elements for term in trace.terms]
    moving, largest = downstream(terms, set(trace.variables)), max(node.size for node in data)
    read = (child for node in varying(terms) if node in moving for child in node.inputs)
    nodes = [n for n in dict.fromkeys(read) if n.varies and n.inputs and n not in moving]
    nodes = [node for node in nodes if node.dtype == np.float64 and node.size <= largest]
    if not nodes or _is_opaque(trace):
        return trace, data
    given = {node: array[None] for node, array in data.items()}
    values = at_draws({str(k): node for k, node in enumerate(nodes)}, given, _SPLIT).values()
    new = {node: variable(node.shape) for node in nodes}
    return _replaced(trace, new), data | {own: a[0] for own, a in zip(new.values(), values)}


def outline(trace: Trace) -> Hashable:
    """Equal for traces of concrete data that may differ in nothing but those and their length."""
    roots, slots, steps = _parts(trace)[0], dict[Node, int](), []
    for node in ancestors(roots, lambda node: not node.varies):
        slots[node] = len(slots)
        operands = map(slots.__getitem__, node.inputs) if node.varies else ()
        kind = node.op if node.varies else node.op == "literal" and node.value.tobytes()
        steps.append((kind, node.ndim, node.dtype, *operands))
    return _sites(trace), *steps, *map(slots.__getitem__, roots)


def lengths_of(traces: Sequence[Trace]) -> np.ndarray:
    """Of traces with one `outline`: the first size in which they differ, if there is one."""
    sizes = np.array([[1, *(n for node in outputs_of(own) for n in node.shape)] for own in traces])
    return sizes[:, np.argmax(np.ptp(sizes, axis=0) > 0)]


def merged(traces: Sequence[Trace], longest: Trace) -> tuple[Trace, Data]:
    """The longest of traces with one `outline`, with a variable for each constant in which they
    differ. Shorter ones repeat themselves."""
    constants, replacements, data = frontier(_parts(longest)[0]), {}, {}
    if _is_opaque(longest) or any(is_key(node.dtype) for node in constants):
        raise ModelError("The data of this model cannot be replaced.")
    for node, *values in zip(constants, *(evaluate(frontier(_parts(t)[0])) for t in traces)):
        if node.size and not all(value.size for value in values):
            raise ModelError("There is nothing to pad with.")
        own = value_of(node)
        if not all(np.array_equal(_repeated(value, node.shape), own) for value in values):
            replacements[node] = new = variable(node.shape, node.dtype)
            data[new] = np.array([_repeated(value, node.shape) for value in values], node.dtype)
    return _replaced(longest, replacements), data


def _repeated(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis, size in enumerate(shape):
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
    return array


def _in_range(indices: Any, size: Any) -> Any:
    return (indices >= 0) & (indices < size)


def _all(flags: list[Any]) -> Any:
    return jnp.all(jnp.array([True, *map(jnp.all, flags)]))


def screened(trace: Trace, data: Data) -> np.ndarray:
    """Which data sets are finite, within their supports, and have no index out of range."""
    tests = [holds(condition) for term in trace.terms for condition in term.conditions]
    lookups = varying_indices(outputs_of(trace))
    tests += [apply(_in_range, index, np.int64(size)) for index, size in lookups]
    tests = [test for test in tests if test.varies]
    own = [t for t in tests if all(n in data for n in varying([t]) if n.op == "variable")]
    finite = [np.isfinite(a).reshape(len(a), -1).all(axis=1) for a in data.values()]
    given = {node: array[None] for node, array in data.items()}
    return np.all(finite, axis=0) & at_draws({"": apply(_all, own)}, given, _SPLIT)[""][0]


def _total(arrays: list[Any]) -> Any:
    return jnp.stack([jnp.nansum(array.astype(float)) for array in arrays])


def _point(trace: Trace, example: Trace, position: np.ndarray) -> dict[Node, Any]:
    """The variables of a trace, at a position of an ordinary binding."""
    _require_same_sites(trace, example)
    shapes = tuple(node.shape for node in example.variables)
    point = dict(zip(trace.variables, split(position, shapes)))
    own = Layout(example).point(position) if trace.discretes else {}
    return point | {a.value: own[b.value] for a, b in zip(trace.discretes, example.discretes)}


class Padded(NamedTuple):
    """A masked trace and its `data`, beside an ordinary trace and the `centre` of that."""

    masked: Trace
    data: Data
    example: Trace
    centre: np.ndarray

    def ignore_padding(self, ragged: Sequence[Node], lengths: np.ndarray) -> np.ndarray:
        """Which data sets give the same outputs with zeros for padding, and with NaN or other
        codes."""
        point, shape = _point(self.masked, self.example, nudged(self.centre)), (3, len(lengths))
        given = {n: np.broadcast_to(a, shape + n.shape) for n, a in (point | self.data).items()}
        for node in ragged:
            array, own = self.data[node], np.arange(node.shape[0]) < lengths[:, None]
            own = own.reshape(own.shape + (1,) * (node.ndim - 1))
            fillings = array, np.zeros_like(array), np.nan if array.dtype.kind == "f" else ~array
            given[node] = np.stack([np.where(own, array, filling) for filling in fillings])
        totals = at_draws({"": apply(_total, outputs_of(self.masked))}, given, _SPLIT)[""]
        return np.isclose(totals, totals[0], 1e-12, 0).all(axis=(0, 2))

    def require_equal(self, row: int, own: Trace, given: Mapping[Node, Any]) -> None:
        """Raise unless the masked trace, on one data set's padded data, agrees with its own trace,
        whose variables for data, if it has any, are `given`."""
        padded = {node: array[row] for node, array in self.data.items()}
        for size in _NUDGES:
            position = nudged(self.centre, size)
            here, there = (_point(t, self.example, position) for t in (self.masked, own))
            ours = evaluate(outputs_of(self.masked), here | padded)
            theirs = evaluate(outputs_of(own), there | dict(given))
            for place, pair in enumerate(zip(ours, theirs)):
                if not _agree(*(map(np.sum, pair) if place < len(own.terms) else pair)):
                    raise ModelError("Padding or abstract data change the model.")


def _agree(found: np.ndarray, expected: np.ndarray) -> bool:
    """Whether an array is another one, with NaN past its end."""
    if found.ndim != expected.ndim or np.any(np.less(found.shape, expected.shape)):
        return False
    filled = np.full(found.shape, np.nan)
    filled[tuple(map(slice, expected.shape))] = expected
    return np.allclose(found, filled, 1e-11, 1e-11, equal_nan=True)
