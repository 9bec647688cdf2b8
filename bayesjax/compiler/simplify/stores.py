"""Store what XLA would compute several times.

On a CPU each kernel has one result, and repeats all the cheap arithmetic that leads to it. A long
predictor would be added up afresh for the value, for each slope and for each test of its sign, and
a table for each row that looks it up.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax import lax

from bayesjax.compiler.passes import Pass
from bayesjax.graph.building import readers
from bayesjax.graph.nodes import Node, call, rewrite, varying

_FEWEST = 1000  # elements
_ARITHMETIC = {"add", "broadcast_in_dim", "mul", "neg", "reshape", "sub"}
_MOST_READS = 2  # arrays that a kernel may read in place of the stored one


def _stored(node: Node) -> Node:
    return call(lax.optimization_barrier, node, shape=node.shape)


class Stores(Pass):
    name = "storing of predictors"

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        counts, reads = readers(outputs), dict[Node, int]()
        curved = (node for node in varying(outputs) if node.op not in (*_ARITHMETIC, "reduce_sum"))
        repeated = {child for node in curved for child in node.inputs}
        summed = {node.inputs[0] for node in counts if node.op == "reduce_sum"}

        def rule(original: Node, node: Node) -> Node | None:
            if not node.varies or node.size < _FEWEST or node.dtype != np.float64:
                return None
            if node.op == "reshape" and node.ndim == 1 and original in summed:
                return _stored(node)  # or XLA would sum the matrix, which is slower
            if node.op == "gather" and node.inputs[0].varies and node.inputs[0].size < node.size:
                return node.with_inputs([_stored(node.inputs[0]), node.inputs[1]])
            if node.op in _ARITHMETIC:
                count = sum(reads.get(x, 1) for x in original.inputs if x.size == node.size)
                if count > _MOST_READS and (counts[original] > 1 or original in repeated):
                    return _stored(node)
                reads[original] = count
            return None

        return rewrite(outputs, rule)
