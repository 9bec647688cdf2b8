"""Evaluate nodes at many draws, in compiled batches of bounded size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bayesjax.graph.closure import Closure, close
from bayesjax.graph.nodes import Node, varying
from bayesjax.runtime.execution import in_batches
from bayesjax.runtime.memory import require_memory

_BATCH_ELEMENTS = 2**19  # in the largest array of a batch: 4 MB
_MOST_ROWS = 4000


def _vectorised(rows: list[Any], function: Closure) -> list[Any]:
    return jax.vmap(function)(*rows)


def at_draws(
    outputs: Mapping[str, Node], draws: Mapping[Node, np.ndarray], remedy: str
) -> dict[str, np.ndarray]:
    """The outputs at each draw of the variables. All arrays start with (chain, draw)."""
    shape = next(iter(draws.values())).shape[:2]
    count = shape[0] * shape[1]
    computed = {name: node for name, node in outputs.items() if node not in draws}
    results = {}
    if computed:
        nodes = list(computed.values())
        largest = max(computed, key=lambda name: computed[name].size)
        needed = count * sum(node.size for node in nodes)
        require_memory(needed, f"Storing {count:,} draws of '{largest}'", remedy)
        footprint = max(1, *(node.size for node in [*nodes, *varying(nodes)]))
        size = int(np.clip(_BATCH_ELEMENTS // footprint, 1, _MOST_ROWS if count > 500 else 500))
        rows = [array.reshape(count, *node.shape) for node, array in draws.items()]
        arrays = in_batches(_vectorised, rows, size, close(nodes, list(draws)), large=True)
        results = {name: a.reshape(shape + a.shape[1:]) for name, a in zip(computed, arrays)}
    return {name: results[name] if name in results else draws[n] for name, n in outputs.items()}


def random_bits(seed: np.random.SeedSequence, shape: tuple[int, ...]) -> np.ndarray:
    """Two words for each draw, from which compiled code makes a JAX key."""
    return np.random.default_rng(seed).integers(2**32, size=(*shape, 2), dtype=np.uint32)
