"""A likelihood whose rows are sharded over devices, or are held in single precision.

Only the work that is repeated for each row changes. Parameters, priors and the sum over the rows
stay in float64, and matrix products use all of float32's digits.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.passes import Declined
from bayesjax.frontend.sites import Term
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, owned, resident
from bayesjax.graph.rows import NotRowWise, Rows, narrowed
from bayesjax.runtime.devices import Placement


def _sum(elements: Any, counted: Any) -> Any:
    rows = elements.astype(float).reshape(len(elements), -1).sum(axis=1)
    return jnp.sum(rows if counted is None else jnp.where(counted, rows, 0.0))


def placed(term: Term, placement: Placement) -> tuple[Node, list[str]]:
    """A node with the sum of the term over every process's rows. Raises `Declined`."""
    try:
        rows = Rows([term.elements]) if term.elements.shape else None
    except NotRowWise:
        rows = None
    if rows is None or not rows.leaves:
        raise Declined("its rows depend on each other, have parameters of their own, or are summed")
    count, single = term.elements.shape[0], placement.single
    size = placement.padded(count)

    def leaf(array: np.ndarray, axis: int) -> Node:
        if array.shape[axis] != size:
            array = array.take(np.arange(size), axis, mode="wrap")
        array = narrowed(array) if single else array
        return resident(placement.shard(array, axis)) if placement.rows else owned(array)

    leaves = [leaf(value_of(node), axis) for node, axis in rows.leaves]
    counted = leaf(np.arange(size) < count, 0) if placement.rows else None
    (elements,) = rows.rebuild(leaves, leaves[0].shape[rows.leaves[0][1]], single)
    notes = ["rows computed in float32"] * single
    notes += [f"rows sharded over {len(placement.devices)} devices"] * placement.rows
    return apply(_sum, elements, counted), notes
