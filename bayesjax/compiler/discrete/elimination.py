"""Variable elimination, planned in NumPy so that each step removes many unknowns at once.

Unknowns whose neighbours all share one factor go first, which finishes mixtures, groups and trees.
Long, narrow components are then cut into a chain of blocks by their distance from one end, for the
forward algorithm. Whatever remains loses its cheapest unknowns, round by round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from bayesjax.compiler.discrete.factors import Factors, alike, combine
from bayesjax.compiler.discrete.messages import Layout, recover, send
from bayesjax.graph.capture import apply
from bayesjax.graph.dependence import Entangled
from bayesjax.graph.nodes import Node, owned

MOST_STATES = 2**16  # of the unknowns in one table
MOST_ENTRIES = 2**26  # in one array of tables: half a gigabyte, and a gradient holds several
_MOST_PIECES = 400  # arrays added in irregular rounds; each takes some 50 ms to compile
_SHORTEST_CHAIN = 4  # A hub puts everything within three blocks.


class TooLarge(Entangled):
    """The tables over these labels, `rows` of them, would hold too much."""

    def __init__(self, labels: np.ndarray, states: int, rows: int) -> None:
        super().__init__(labels)
        self.states, self.rows = states, rows


class Irregular(Entangled):
    """Eliminating these labels would take a program too long to compile."""


def require_room(labels: np.ndarray, sizes: Sequence[int], rows: int) -> None:
    """Refuse tables that are too large, before anything is allocated."""
    states = math.prod(sizes)
    if states > MOST_STATES or states * rows > MOST_ENTRIES:
        raise TooLarge(labels, states, rows)


def adjacency(scopes: Sequence[np.ndarray], count: int) -> Any:
    """Which unknowns share a scope. Each that is in some scope is its own neighbour."""
    starts = np.cumsum(np.concatenate([[0], *(np.full(len(s), s.shape[1]) for s in scopes)]))
    labels = np.concatenate([np.empty(0, int), *(s.ravel() for s in scopes)])
    entries = np.ones(labels.size, bool), labels, starts
    incidence = sparse.csr_array(entries, (starts.size - 1, count))
    graph = (incidence.T @ incidence).tocsr()
    graph.sort_indices()
    return graph


def _first_among_neighbours(graph: Any, candidates: np.ndarray) -> np.ndarray:
    """The candidates, given in order of preference, that have no better one for a neighbour."""
    rank = np.full(graph.shape[0], len(candidates))
    rank[candidates] = np.arange(len(candidates))
    rows = graph[candidates]
    best = np.minimum.reduceat(rank[rows.indices], rows.indptr[:-1])
    return np.sort(candidates[best == rank[candidates]])


def _levels(graph: Any, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each live unknown: its component, its distance from one end of that, and the number of
    such distances there. No factor spans more than two distances."""
    found = csgraph.connected_components(graph, directed=False)[1][live]
    _, firsts, component = np.unique(found, return_index=True, return_inverse=True)
    ends = live[firsts]
    for _ in range(2):
        distance = csgraph.dijkstra(graph, indices=ends, unweighted=True, min_only=True)[live]
        order = np.lexsort((distance, component))
        farthest = order[np.cumsum(np.bincount(component)) - 1]
        ends = live[farthest]
    depth = distance[farthest][component].astype(int) + 1
    return component, depth - 1 - distance.astype(int), depth


class Elimination:
    """Removes every unknown from a set of factors, by summing over it or by maximising.

    `totals` pairs arrays of log sums with a label from the connected component of each. Label `i`
    has `sizes[i]` states.
    """

    def __init__(
        self, factors: Sequence[Factors], sizes: np.ndarray, maximise: bool = False
    ) -> None:
        self.totals: list[tuple[Node, np.ndarray]] = []
        self.layouts: list[Layout] = []
        self._factors, self._sizes, self._maximise = list(factors), sizes, maximise
        self._records: list[Node] = []
        self._pieces = 0
        while self._factors:
            self._round()

    def states(self, bits: Node | None) -> Node:
        """A state for every label: a joint draw or, after maximising, the best."""
        params = {"layouts": tuple(self.layouts), "count": len(self._sizes)}
        like = np.broadcast_to(0, len(self._sizes) + 1)
        return Node("call", [*self._records, *([bits] if bits else [])], like, recover, params)

    def _round(self) -> None:
        count = len(self._sizes)
        graph = adjacency([group.scopes for group in self._factors], count)
        degree, widest = np.diff(graph.indptr), np.zeros(count, int)
        for group in sorted(self._factors, key=lambda group: group.scopes.shape[1]):
            widest[group.scopes] = group.scopes.shape[1]
        live = np.flatnonzero(degree)
        simple = live[degree[live] == widest[live]]
        # Removing a fixed share each time keeps the number of rounds logarithmic.
        if 4 * len(simple) > len(live):
            self._remove(graph, _first_among_neighbours(graph, simple), twins=True)
        elif not self._remove_chains(graph, live):
            cost = (graph @ np.log(self._sizes))[live].round(6)
            order = np.lexsort((np.random.default_rng(0).random(len(live)), cost))
            self._pieces += self._remove(graph, _first_among_neighbours(graph, live[order]))
            if self._pieces > _MOST_PIECES:
                raise Irregular(live)

    def _remove(self, graph: Any, chosen: np.ndarray, twins: bool = False) -> int:
        """Remove unknowns of which no two are neighbours; with `twins`, also those neighbours that
        have no others. Returns the number of arrays that this adds up."""
        degree, pieces = np.diff(graph.indptr), 0
        for (width,), places in alike(degree[chosen, None]):
            centres = chosen[places]
            around = graph.indices[graph.indptr[centres, None] + np.arange(width)]
            leaving = degree[around] == width if twins else around == centres[:, None]
            around = np.take_along_axis(around, np.argsort(~leaving, axis=1, kind="stable"), axis=1)
            for (own, *sizes), rows in alike(np.c_[leaving.sum(axis=1), self._sizes[around]]):
                members = around[rows]
                require_room(members[0], sizes, len(members))
                owner = np.full(len(self._sizes), len(members))
                owner[members[:, :own]] = np.arange(len(members))[:, None]
                table, added = combine(self._claim(owner, len(members)), members, tuple(sizes))
                self._send(Layout(tuple(sizes[:own]), tuple(sizes[own:])), table, members)
                pieces += added
        return pieces

    def _remove_chains(self, graph: Any, live: np.ndarray) -> bool:
        component, level, depth = _levels(graph, live)
        found = False
        # Chains are padded to one length, so only those within a factor of two go together.
        for _, places in alike(np.log2(depth).astype(int)[:, None]):
            length = int(depth[places].max())
            chain = np.unique(component[places], return_inverse=True)[1]
            count = int(chain.max()) + 1
            if length >= _SHORTEST_CHAIN:
                block = level[places] * count + chain
                found |= self._remove_blocks(live[places], block, length, count)
        return found

    def _remove_blocks(
        self, labels: np.ndarray, block: np.ndarray, length: int, count: int
    ) -> bool:
        """Remove `count` chains if they are narrow enough. Blocks are numbered step by step."""
        order = np.lexsort((-self._sizes[labels], block))
        labels, block, rows = labels[order], block[order], length * count
        slot = np.arange(len(block)) - np.searchsorted(block, block)
        widths = np.zeros(slot.max() + 1, int)
        np.maximum.at(widths, slot, self._sizes[labels])
        sizes = tuple(widths.tolist())
        if math.prod(sizes) ** 2 > MOST_STATES:
            return False
        require_room(labels, sizes * 2, rows)
        blocks = np.full((rows + count, len(sizes)), -1)
        blocks[block, slot] = labels
        members = np.c_[blocks[:rows], blocks[count:]]
        owner = np.full(len(self._sizes), rows)
        owner[labels] = block
        table, _ = combine(self._claim(owner, rows), members, sizes * 2)
        actual = np.append(self._sizes, 1)[blocks[:rows]]
        if (actual != widths).any():
            exists = (np.stack(np.indices(sizes), -1)[..., None, :] < actual).all(axis=-1)
            shape = (*sizes, *[1] * len(sizes), rows)
            table = apply(jnp.add, table, np.where(exists, 0.0, -np.inf).reshape(shape))
        self._send(Layout(sizes, sizes, length), table, members)
        return True

    def _claim(self, owner: np.ndarray, count: int) -> list[tuple[Factors, np.ndarray]]:
        """Take out each factor with an unknown that one of `count` tables owns, with the first."""
        claimed, left = [], []
        for group in self._factors:
            targets = owner[group.scopes].min(axis=1)
            taken = targets < count
            claimed += [(group.select(taken), targets[taken])] if taken.any() else []
            left += [] if taken.all() else [group.select(~taken)]
        self._factors = left
        return claimed

    def _send(self, layout: Layout, table: Node, members: np.ndarray) -> None:
        message, weights = apply(send, table, layout=layout, maximise=self._maximise)
        self.layouts.append(layout)
        self._records += [weights, owned(members.astype(np.int64))]
        if layout.others and not layout.length:
            scopes = members[:, len(layout.own) :]
            self._factors.append(Factors(message, np.arange(len(members)), scopes))
        else:
            self.totals.append((message, members[: message.size, 0]))
