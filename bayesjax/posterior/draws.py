"""Evaluate nodes at many draws: a few in NumPy, and others in compiled batches of bounded size."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from bayesjax.graph.closure import Closure, close
from bayesjax.graph.evaluate import IN_NUMPY, evaluate
from bayesjax.graph.mapping import vectorise
from bayesjax.graph.nodes import Node, variable, varying
from bayesjax.graph.program import operations
from bayesjax.runtime.execution import in_batches
from bayesjax.runtime.memory import require_memory

_BATCH_ELEMENTS = 2**19  # in the largest array of a batch: 4 MB
_MOST_ROWS = 4000
_BRIEF = 2**14  # elements of a draw, up to which drawing costs no more than compiling
_FEW_ELEMENTS = 2**22  # which NumPy computes in less time than the smallest program compiles


def _vectorised(rows: list[Any], function: Closure) -> list[Any]:
    return jax.vmap(function)(*rows)


def _in_numpy(nodes: list[Node], rows: dict[Node, np.ndarray], count: int) -> list[Any] | None:
    """None if that would take longer than to compile."""
    steps = [node for node in varying(nodes) if node.inputs]
    if count * sum(node.size for node in [*nodes, *steps]) > _FEW_ELEMENTS:
        return None
    if not {node.op for node in steps} | operations(nodes) <= IN_NUMPY:
        return None
    stacks = {node: variable(array.shape, node.dtype) for node, array in rows.items()}
    given = dict(zip(stacks.values(), rows.values()))
    return [*map(np.array, evaluate(vectorise(nodes, stacks, count), given))]


def _compiled(nodes: list[Node], rows: dict[Node, np.ndarray], count: int) -> list[Any]:
    footprint = max(1, *(node.size for node in [*nodes, *varying(nodes)]))
    size = int(np.clip(_BATCH_ELEMENTS // footprint, 1, _MOST_ROWS if count > 500 else 500))
    # Each shape of random bits takes LLVM long to optimise, and runs no faster for it.
    used = operations(nodes)
    brief = footprint <= _BRIEF and "random_bits" in used and used.isdisjoint(["scan", "while"])
    function = close(nodes, [*rows])
    return in_batches(_vectorised, [*rows.values()], size, function, large=True, brief=brief)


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
        rows = {node: array.reshape(count, *node.shape) for node, array in draws.items()}
        arrays = _in_numpy(nodes, rows, count) or _compiled(nodes, rows, count)
        results = {name: a.reshape(shape + a.shape[1:]) for name, a in zip(computed, arrays)}
    return {name: results[name] if name in results else draws[n] for name, n in outputs.items()}


def random_bits(seed: np.random.SeedSequence, shape: tuple[int, ...]) -> np.ndarray:
    """Two words for each draw, from which compiled code makes a JAX key."""
    return np.random.default_rng(seed).integers(2**32, size=(*shape, 2), dtype=np.uint32)
