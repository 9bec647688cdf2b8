"""Split a graph into code and data. Whatever depends on data alone is computed here, once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node, compact, is_key
from bayesjax.graph.precision import double_precision, forget_copies
from bayesjax.graph.program import Program, frontier
from bayesjax.runtime.devices import ANYWHERE, Placement, is_sharded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Closure:
    """A function of the variables of a graph, as a pytree whose leaves are its data."""

    scalars: Any
    arrays: tuple[Any, ...]
    program: Program = field(metadata={"static": True})
    shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    def __call__(self, *variables: Any, only: Sequence[int] | None = None) -> list[Any]:
        forget_copies()  # Custom derivatives are traced now, and may read global arrays.
        count = self.scalars.shape[0]
        stored = [jax.lax.index_in_dim(self.scalars, i, keepdims=False) for i in range(count)]
        stored += self.arrays
        data = [
            value if value.shape == shape else jnp.broadcast_to(value, shape)
            for value, shape in zip(stored, self.shapes)
        ]
        return self.program(*data, *variables, only=only)


def close(
    outputs: Sequence[Node], variables: Sequence[Node], placement: Placement = ANYWHERE
) -> Closure:
    """The outputs as a function of the variables, with the data on the device."""
    nodes = frontier(outputs)
    scalars, arrays = {}, {}
    for node, value in zip(nodes, evaluate(nodes)):
        value = value if is_key(node.dtype) or is_sharded(value) else compact(value)
        if node.dtype == np.float64 and value.size == 1:
            scalars[node] = value.item()
        else:
            arrays[node] = value
    data = [*scalars, *arrays]
    with double_precision():
        packed, placed = placement.put((np.array([*scalars.values()], float), (*arrays.values(),)))
    program = Program(outputs, [*data, *variables])
    return Closure(packed, placed, program, tuple(node.shape for node in data))
