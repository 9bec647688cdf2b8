"""Turn what a Python loop wrote out for each of many scalars back into operations on arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.flow import Flow
from bayesjax.graph.mapping import downstream, mapped
from bayesjax.graph.nodes import Node, constant, rewrite, variable
from bayesjax.graph.program import Program, inputs_of


def _flat(pieces: list[Any]) -> Any:
    return jnp.concatenate([piece.ravel() for piece in pieces])


def _taken(pieces: list[Any], places: Any, shape: tuple[int, ...]) -> Any:
    return _flat(pieces)[places].reshape(shape)


class Rolling:
    """`variables` are those given, but with one vector for each run of the `scalars`."""

    def __init__(self, variables: Sequence[Node], scalars: set[Node]) -> None:
        runs = [(key, list(run)) for key, run in groupby(variables, scalars.__contains__)]
        parts = [[variable((len(run),))] if key else run for key, run in runs]
        self.variables = [node for part in parts for node in part]
        self._vectors = [part[0] for part, (key, _) in zip(parts, runs) if key]
        self._places = {n: place for place, n in enumerate(n for n in variables if n in scalars)}

    def _read(self, scalars: Sequence[Node], shape: tuple[int, ...]) -> Node:
        places = constant(np.array([self._places[node] for node in scalars]))
        return apply(_taken, self._vectors, places, shape=shape)

    def _column(self, nodes: Sequence[Node]) -> tuple[Node, int | None]:
        """One argument of like computations, and the axis along which it differs."""
        if all(node is nodes[0] for node in nodes):
            return nodes[0], None
        if all(node in self._places for node in nodes):
            return self._read(nodes, (len(nodes), *nodes[0].shape)), 0
        if any(node.varies for node in nodes):
            return apply(jnp.stack, list(nodes)), 0
        values = np.stack([value_of(node) for node in nodes])
        return (nodes[0], None) if np.all(values == values[0]) else (constant(values), 0)

    def grouped(self, nodes: Sequence[Node]) -> list[tuple[list[int], Node]]:
        """The indices of the nodes that are computed alike from the scalars, each with a stack of
        those nodes."""
        groups: dict[Any, dict[int, list[Node]]] = {}
        flow = Flow(nodes if self._places else [])
        scalars = flow.parents(self._places)

        def is_input(node: Node) -> bool:
            """Data, a variable, what several of the nodes read, or a piece of that."""
            whole = node.inputs[0] if node.op == "slice" else node
            shared = node.dtype is not None and flow.is_shared(whole)
            return shared or not node.varies or node.op == "variable"

        for index, node in enumerate(nodes):
            if not flow.parents([node]) & scalars:
                groups[index] = {index: []}
            else:
                inputs = inputs_of([node], is_input)
                groups.setdefault(Program([node], inputs), {})[index] = inputs
        found = []
        for program, rows in groups.items():
            stack = nodes[next(iter(rows))]
            if len(rows) > 1:
                columns, axes = zip(*map(self._column, zip(*rows.values())))
                (stack,) = apply(mapped, *columns, program=program, axes=axes, count=len(rows))
            found.append((list(rows), stack))
        return found

    def joined(self, nodes: Sequence[Node], shape: tuple[int, ...] = (-1,)) -> Node:
        """The elements of the nodes, end to end."""
        indices, stacks = zip(*self.grouped(nodes))
        if len(stacks) == len(nodes) and shape == (-1,):
            return apply(_flat, list(nodes))
        order = np.concatenate(indices)
        owners = np.repeat(order, [nodes[index].size for index in order])
        places = constant(np.argsort(owners, kind="stable"))
        return apply(_taken, list(stacks), places, shape=shape)

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        """The outputs in the new variables."""
        if not self._places:
            return list(outputs)
        moving = downstream(outputs, self._places)

        def join(original: Node, node: Node) -> Node | None:
            axis = node.params.get("axis", node.params.get("dimension"))
            joins = original in moving and node.op in ("stack", "concatenate") and axis == 0
            return self.joined(node.inputs, node.shape) if joins else None

        def read(node: Node, _: Node) -> Node | None:
            return self._read([node], node.shape) if node in self._places else None

        return rewrite(rewrite(outputs, join), read)
