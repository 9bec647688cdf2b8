"""Evaluate a term at every joint state of the discrete unknowns that each of its elements reads.

Unknowns are coloured so that those which meet in an element differ. Giving all unknowns of one
colour the same state then visits every state of every element, in as many evaluations of the whole
term as the colours have joint states: K for a mixture and K * K for a chain, whatever the rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.discrete.elimination import MOST_STATES, adjacency, require_room
from bayesjax.compiler.discrete.factors import Factors, alike
from bayesjax.compiler.passes import attempt
from bayesjax.graph.capture import apply
from bayesjax.graph.dependence import Dependence
from bayesjax.graph.lookups import numbered, squeezed
from bayesjax.graph.mapping import downstream, vectorise
from bayesjax.graph.nodes import Node, owned, varying
from bayesjax.graph.repeats import on_distinct


class Support(NamedTuple):
    """The least value of each element of a discrete variable, and how many values it has."""

    low: np.ndarray
    number: np.ndarray


class Tabulated(NamedTuple):
    """`values` stacks a node over the joint states of colours with these `sizes`. Row `i` of
    `scopes` lists the labels that element `i` reads and row `i` of `colours` their colours, both
    padded with -1. `states` are the nodes that took the variables' place."""

    values: Node
    sizes: tuple[int, ...]
    scopes: np.ndarray
    colours: np.ndarray
    states: list[Node]


def _greedy(scopes: np.ndarray, count: int) -> np.ndarray:
    parts = [scopes[rows][:, np.array(used, bool)] for used, rows in alike(scopes >= 0)]
    graph, colours = adjacency(parts, count), [-1] * count
    starts, neighbours = graph.indptr.tolist(), graph.indices.tolist()
    for label in np.unique(scopes[scopes >= 0]).tolist():
        taken = {colours[other] for other in neighbours[starts[label] : starts[label + 1]]}
        colour = 0
        while colour in taken:
            colour += 1
        colours[label] = colour
    return np.array(colours)


def _colouring(scopes: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """A colour for each label, or -1 if no scope has it, and the states of each colour."""
    colours = np.full(len(sizes), -1)
    found: list[int] = []
    states = np.where(scopes >= 0, sizes[scopes], 0)
    for size in np.flatnonzero(np.bincount(states[scopes >= 0])).tolist():
        same = states == size
        labels, places = scopes[same], (same.cumsum(axis=1) - 1)[same]
        colours[labels] = places
        if (colours[labels] != places).any():  # Otherwise its place in a scope will do.
            places = _greedy(np.where(same, scopes, -1), len(sizes))[labels]
        colours[labels] = places + len(found)
        found += [size] * (places.max() + 1)
    return colours, tuple(found)


def _restricted(values: Any, sizes: tuple[int, ...], colours: tuple[int, ...]) -> Any:
    others = [colour for colour in range(len(sizes)) if colour not in colours]
    table = values.reshape(*sizes, -1).transpose(*others, *colours, -1)
    return table.reshape(-1, *table.shape[len(others) :])[0] if others else table


def factors_of(tabulated: Tabulated) -> list[Factors]:
    """The elements of a term as factors. Those that read no unknown have empty scopes."""
    found = []
    for pattern, rows in alike(tabulated.colours):
        colours = tuple(colour for colour in pattern if colour >= 0)
        table = apply(_restricted, tabulated.values, sizes=tabulated.sizes, colours=colours)
        found.append(Factors(table, rows, tabulated.scopes[rows, : len(colours)]))
    return found


def _values(states: Any, low: Any, start: int, shape: tuple[int, ...]) -> Any:
    return states[start : start + math.prod(shape)].reshape(shape).astype(jnp.int64) + low


class Unknowns:
    """The elements of the discrete variables, labelled in order. Each variable must be
    declared before any node that reads it is tabulated."""

    def __init__(self, variables: Sequence[Node]) -> None:
        starts = np.cumsum([0, *(node.size for node in variables)]).tolist()
        self.labels = {node: start + numbered(node.shape) for node, start in zip(variables, starts)}
        self.sizes = np.ones(starts[-1], int)
        self.notes: list[str] = []  # on the passes that declined
        self._starts = dict(zip(variables, starts))
        self._supports: dict[Node, Support] = {}
        # Every unknown worth the name has two states or more.
        self._dependence = Dependence(self.labels, int(math.log2(MOST_STATES)))

    def declare(self, node: Node, low: np.ndarray, high: np.ndarray) -> None:
        """Give the elements of a variable their bounds. All get as many states as the widest."""
        low, high = (squeezed(np.broadcast_to(a, node.shape)).astype(int) for a in (low, high))
        self._supports[node] = Support(low, np.maximum(high - low + 1, 1))
        size = int(self._supports[node].number.max(initial=1))
        require_room(self.labels[node].ravel()[:1], [size], node.size)
        self.sizes[self.labels[node]] = size

    def padding(self, node: Node) -> Factors:
        """Factors that rule out the states beyond each element's upper bound, and no others."""
        count = np.broadcast_to(self._supports[node].number, node.shape).ravel()
        weights = np.where(np.arange(count.max())[:, None] < count, 0.0, -np.inf)
        return Factors(owned(weights), np.arange(node.size), self.labels[node].reshape(-1, 1))

    def is_padded(self, node: Node) -> bool:
        return bool(np.ptp(self._supports[node].number))

    def tabulate(self, output: Node) -> Tabulated:
        """A node at all joint states of the unknowns in each of its elements."""
        labels = self._dependence(output)
        scopes = labels.reshape(output.size, labels.shape[-1])
        colours, sizes = _colouring(scopes, self.sizes)
        widest = scopes[(scopes >= 0).sum(axis=1).argmax()]
        require_room(widest[widest >= 0], sizes, output.size)
        count = math.prod(sizes)
        # The last column is for colour -1: unknowns that do not matter take their first state.
        grid = np.c_[np.indices(sizes).reshape(len(sizes), count).T, np.zeros(count, int)]
        read = [node for node in varying([output]) if node in self.labels]
        kinds = {node: self._kinds(node, colours) for node in read}
        spread = {node: np.broadcast_to(kinds[node], (*node.shape, 3)) for node in read}
        shared = partial(on_distinct, [output], spread)
        if found := attempt("sharing of repeated rows", shared, self.notes):
            (output,), kinds = found
        rows = {}
        for node, array in kinds.items():
            colour, low, limit = np.moveaxis(array, -1, 0)
            values = low + np.minimum(grid[:, colour], limit - 1)
            rows[node] = owned(np.broadcast_to(values, (count, *node.shape)))
        largest = max(node.size for node in [output, *downstream([output], rows)])
        require_room(widest[widest >= 0], sizes, largest)
        (stacked,) = vectorise([output], rows, count)
        painted = np.where(scopes >= 0, colours[scopes], -1)
        return Tabulated(stacked, sizes, scopes, painted, list(rows.values()))

    def _kinds(self, node: Node, colours: np.ndarray) -> np.ndarray:
        """The colour, the least value and the number of values of each element, along a last
        axis. The other axes have length 1 where these do not change."""
        own = colours[self.labels[node]]
        own = np.where(own < 0, own.max(initial=-1), own)  # Any will do for one that nothing reads.
        parts = np.broadcast_arrays(squeezed(own), *self._supports[node])
        return np.stack(parts, axis=-1)

    def values(self, states: Node) -> dict[Node, Node]:
        """The variables' values, given a state for each label."""
        return {
            node: apply(_values, states, self._supports[node].low, start=start, shape=node.shape)
            for node, start in self._starts.items()
        }
