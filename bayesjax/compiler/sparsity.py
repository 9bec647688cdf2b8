"""Find the pattern of a Hessian, and how to read its entries off a few derivatives.

A log density is a sum of *atoms*: arrays whose elements each depend on few coordinates. Colour the
coordinates so that no element meets a colour twice. The second derivative of an element along two
colours is then its share of one entry. Two crossed factors need two colours, however many levels
they have, where products with the Hessian would need one for each level of the smaller.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, combinations_with_replacement
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bayesjax.compiler.kernels import ByRow, Fused
from bayesjax.compiler.passes import attempt
from bayesjax.core.density import split
from bayesjax.graph.algebra import degree, is_linear
from bayesjax.graph.capture import apply
from bayesjax.graph.closure import Closure, close
from bayesjax.graph.dependence import Dependence, Entangled
from bayesjax.graph.lookups import numbered
from bayesjax.graph.mapping import Static, cut, downstream
from bayesjax.graph.nodes import Node, ancestors, call, substitute, variable, varying
from bayesjax.runtime import execution

_COLOURS = 12  # for one site, past which its rows of the Hessian are taken as full


def _weights(setting: Any, shared: list[Any]) -> list[Any]:
    program, shapes = setting
    zeros = [jnp.zeros(shape) for shape in shapes]
    return jax.grad(lambda atoms: program(*shared, *atoms)[0])(zeros)


def atoms(total: Node, variables: Sequence[Node]) -> list[Node]:
    """Arrays whose elements add up to `total`, but for terms that are linear in the variables."""
    moving = downstream([total], set(variables))

    def ends(node: Node) -> bool:
        several = node.op == "pick" and not is_linear(node.inputs[0], moving)
        return node not in moving or several or not is_linear(node, moving)

    found = [node for node in ancestors([total], ends) if node in moving and ends(node)]
    stand_ins = {node: variable(node.shape) for node in found if node.op != "variable"}
    if not stand_ins:
        return []
    # The total is linear in them, so their weights are its gradient anywhere.
    program, shared = cut(substitute([total], stand_ins), list(stand_ins.values()))
    weights = apply(Static(_weights, (program, tuple(n.shape for n in stand_ins))), shared)
    return [apply(jnp.multiply, weight, _by_row(node)) for weight, node in zip(weights, stand_ins)]


def _by_row(node: Node) -> Node:
    if not isinstance(node.function, Fused):
        return node
    return call(ByRow(node.function.kernel), *node.inputs, shape=node.inputs[0].shape)


def _colours(size: int, tables: list[np.ndarray]) -> np.ndarray | None:
    """A colour for each label, such that those in one row of a table differ."""
    pairs = [
        table[:, [a, b]] for table in tables for a, b in combinations(range(table.shape[1]), 2)
    ]
    if not pairs:
        return np.zeros(size, int)
    clashes = np.concatenate(pairs)
    left, right = clashes[clashes[:, 1] >= 0].T
    labels, width = np.arange(size), max(table.shape[1] for table in tables)
    for guess in (labels % width, labels * width // size):  # bands and blocks, in either order
        if np.all(guess[left] != guess[right]):
            return guess
    graph = sparse.csr_array((np.ones(len(left), bool), (left, right)), (size, size))
    starts, earlier, colours = graph.indptr.tolist(), graph.indices.tolist(), list[int]()
    for label in range(size):  # Labels descend along a row, so `right` is coloured before `left`.
        taken = {colours[other] for other in earlier[starts[label] : starts[label + 1]]}
        colours.append(next(colour for colour in range(len(taken) + 1) if colour not in taken))
        if colours[-1] >= _COLOURS:
            return None
    return np.array(colours)


def labels_of(nodes: Sequence[Node], site: Node) -> list[np.ndarray] | None:
    """For each element of each node, a row of the site's elements that it depends on, padded with
    -1. None if one depends on many, or on all of several."""
    dependence = Dependence({site: numbered(site.shape)}, min(_COLOURS, max(site.size - 1, 1)))

    def follow() -> list[np.ndarray] | None:
        try:
            return [dependence(node) for node in nodes]
        except Entangled:
            return None

    if (found := attempt("sparse Hessian", follow, [])) is None:
        return None
    return [labels.reshape(node.size, labels.shape[-1]) for node, labels in zip(nodes, found)]


def _products(function: Closure, probes: Any, pieces: list[Any]) -> Any:
    """Of the constant Hessian of a scalar function of these pieces, with each row."""
    shapes = tuple(piece.shape for piece in pieces)
    slope = jax.grad(lambda vector: function(*split(vector, shapes))[0].sum())
    return jax.vmap(slope)(probes) - slope(0 * probes[0])


def tie_of(atom: Node, variables: Sequence[Node]) -> np.ndarray | None:
    """The `g` for which minus the atom's Hessian is always `g g'`, if that would fill the rows of
    a site, as a soft constraint on its sum does."""
    own = {node for node in varying([atom]) if node.op == "variable"}
    if atom.size > 1 or not own <= set(variables) or degree([atom], own).power != 2:
        return None
    if all(site.size <= _COLOURS or labels_of([atom], site) for site in own):
        return None
    pieces = [np.zeros(site.shape) for site in variables]
    probes = np.random.default_rng(0).normal(size=(2, sum(site.size for site in variables)))
    products = -execution.call(_products, close([atom], variables), probes, pieces)
    tie = products[0] / np.sqrt(np.abs(products[0] @ probes[0]))
    return tie if np.allclose(products, np.outer(probes @ tie, tie), atol=0) else None


class Colouring(NamedTuple):
    """`seeds` marks the coordinates of each colour. For each node, `met` maps the colours that it
    meets to the coordinate that each element has in them, or -1. `dense` are the coordinates that
    were too entangled to colour."""

    seeds: np.ndarray
    met: list[dict[int, np.ndarray]]
    dense: np.ndarray

    def pairs(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        """For each node, the pairs of its colours."""
        return tuple(tuple(combinations_with_replacement(met, 2)) for met in self.met)

    def entries(self) -> np.ndarray:
        """The two coordinates for each node, pair and element, in that order."""
        ends = [[met[a], met[b]] for met, pairs in zip(self.met, self.pairs()) for a, b in pairs]
        return np.hstack([np.zeros((2, 0), int), *ends])


def colour(nodes: Sequence[Node], variables: Sequence[Node]) -> Colouring:
    """Colour the coordinates of the variables, which lie end to end in one vector."""
    ends = np.cumsum([0, *(site.size for site in variables)])
    colours, met = np.full(ends[-1], -1), [dict[int, np.ndarray]() for _ in nodes]
    for site, start in zip(variables, ends):
        tables = labels_of(nodes, site)
        if tables is None or (own := _colours(site.size, tables)) is None:
            continue
        own = own + colours.max(initial=-1) + 1
        colours[start : start + site.size] = own
        for table, found in zip(tables, met):
            by_label = np.where(table >= 0, own[table], -1)
            for value in range(own.min(), own.max() + 1):
                labels = np.where(by_label == value, table + start, -1).max(axis=1, initial=-1)
                if labels.max(initial=-1) >= 0:
                    found[value] = labels
    seeds = colours == np.arange(colours.max(initial=-1) + 1)[:, None]
    return Colouring(seeds.astype(float), met, np.flatnonzero(colours < 0))
