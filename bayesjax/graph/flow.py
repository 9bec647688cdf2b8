"""Follow values forwards through a graph, at a cost that depends only on how far they go."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

from bayesjax.graph.nodes import Node, varying


class Flow:
    """An index of the nodes that vary. Sets of variables and of outputs are the bits of an int."""

    def __init__(self, outputs: Sequence[Node]) -> None:
        self.nodes = varying(outputs)
        self.variables = [node for node in self.nodes if node.op == "variable"]
        self._parents = {node: 1 << bit for bit, node in enumerate(self.variables)}
        self._readers, self._feeds = dict[Node, list[int]](), dict.fromkeys(self.nodes, 0)
        for index, node in enumerate(self.nodes):
            self._parents[node] = self.parents([node, *node.inputs])
            for child in dict.fromkeys(node.inputs):
                self._readers.setdefault(child, []).append(index)
        for bit, node in enumerate(outputs):
            self._feeds[node] = self._feeds.get(node, 0) | 1 << bit
        for node in reversed(self.nodes):
            for child in node.inputs:
                self._feeds[child] = self._feeds.get(child, 0) | self._feeds[node]

    def parents(self, nodes: Iterable[Node]) -> int:
        """The variables on which any of these nodes depends."""
        return reduce(or_, (self._parents.get(node, 0) for node in nodes), 0)

    def is_shared(self, node: Node) -> bool:
        """Whether it feeds several of the outputs."""
        return self._feeds.get(node, 0).bit_count() > 1

    def members(self, parents: int) -> list[Node]:
        return [node for bit, node in enumerate(self.variables) if parents >> bit & 1]

    def readers(self, carried: set[Node], ignored: int = 0) -> Iterator[Node]:
        """The nodes that read `carried`, inputs first, but for those that feed only the `ignored`
        outputs. One that the caller adds to `carried` is followed in its turn."""
        seen = {index for node in carried for index in self._readers.get(node, [])}
        queue = sorted(seen)
        while queue:
            node = self.nodes[heapq.heappop(queue)]
            if self._feeds[node] & ~ignored:
                yield node
                for index in set(self._readers.get(node, []) if node in carried else []) - seen:
                    seen.add(index)
                    heapq.heappush(queue, index)
