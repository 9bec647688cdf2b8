"""Give part of a graph a leading axis, and turn loops that need no recursion into such parts."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import index_in_dim

from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import Node, rewrite, variable, varying
from bayesjax.graph.program import Program, Scan, inputs_of


@dataclass(frozen=True)
class Static:
    """A function with its first argument fixed. Unlike a `partial`, it is equal to its copies."""

    function: Callable[..., Any]
    setting: Hashable

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.setting, *arguments)


def downstream(outputs: Sequence[Node], sources: Collection[Node]) -> set[Node]:
    """The ancestors of the outputs that depend on any of these variables."""
    reached: set[Node] = set()
    for node in varying(outputs):
        if node in sources or not reached.isdisjoint(node.inputs):
            reached.add(node)
    return reached


def cut(outputs: Sequence[Node], variables: Sequence[Node]) -> tuple[Program, list[Node]]:
    """The outputs as a program of the nodes returned, which it shares, and then the variables."""
    inside = downstream(outputs, set(variables))
    shared = inputs_of(outputs, lambda node: node not in inside)
    return Program(outputs, [*shared, *variables]), shared


def mapped(*inputs: Any, program: Program, axes: tuple[int | None, ...], count: int) -> list[Any]:
    """A program's results, stacked over `count` positions along these axes of its inputs."""
    return jax.vmap(program, axes, axis_size=count)(*inputs)


def vectorise(outputs: Sequence[Node], rows: Mapping[Node, Node], count: int) -> list[Node]:
    """The outputs, stacked over the `count` values that `rows` gives for some variables."""
    used = [node for node in varying(outputs) if node in rows]
    program, shared = cut(outputs, used)
    axes = (None,) * len(shared) + (0,) * len(used)
    return apply(mapped, *shared, *map(rows.get, used), program=program, axes=axes, count=count)


def _delayed(start: Any, results: Any, reverse: bool) -> Any:
    return jnp.concatenate([results[1:], start[None]] if reverse else [start[None], results[:-1]])


def _recursion(
    scan: Scan, updates: Mapping[Node, Node], starts: Mapping[Node, Node], rows: Mapping[Node, Node]
) -> list[Node]:
    """The values that these carried variables have on entering each step."""
    outputs = [*updates.values(), *updates]
    used = [node for node in varying(outputs) if node in rows]
    program, shared = cut(outputs, [*updates, *used])
    smaller = Scan(program, len(shared), len(updates), scan.length, scan.reverse, scan.unroll)
    operands = [*shared, *(starts[node] for node in updates), *(rows[node] for node in used)]
    return apply(smaller, *operands)[len(updates) :]


def _unrolled(scan: Scan, inputs: Sequence[Node]) -> list[Node]:
    split = scan.fixed + scan.carried
    starts = {variable(node.shape, node.dtype): node for node in inputs[scan.fixed : split]}
    rows = {variable(node.shape[1:], node.dtype): node for node in inputs[split:]}
    outputs = apply(scan.body, *inputs[: scan.fixed], *starts, *rows)
    pending = dict(zip(starts, outputs))
    while pending:
        needs = {node: set(varying([new])) & set(pending) for node, new in pending.items()}
        for _ in pending:
            needs = {node: own.union(*(needs[n] for n in own)) for node, own in needs.items()}
        node = min(pending, key=lambda node: len(needs[node] | {node}) + (node in needs[node]) / 2)
        if pending[node] is node:
            del pending[node]
            (rows[node],) = vectorise([starts[node]], {}, scan.length)
        elif needs[node]:
            cycle = {n: pending.pop(n) for n in list(pending) if n in needs[node]}
            rows.update(zip(cycle, _recursion(scan, cycle, starts, rows)))
        else:
            (results,) = vectorise([pending.pop(node)], rows, scan.length)
            rows[node] = apply(_delayed, starts[node], results, reverse=scan.reverse)
    stacked, last = vectorise(outputs, rows, scan.length), 0 if scan.reverse else -1
    finals = [apply(index_in_dim, x, index=last, keepdims=False) for x in stacked[: scan.carried]]
    return [*finals, *stacked[scan.carried :]]


def without_scans(outputs: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The outputs, with each scan that reads one of the sources computed for all steps at once.

    A carried value that only repeats something from the step before is a shifted array. A smaller
    scan remains for each that truly depends on itself, such as a counter or a running sum.
    """
    reached = downstream(outputs, sources)
    results: dict[Node, list[Node]] = {}

    def rule(original: Node, node: Node) -> Node | None:
        if original in reached and isinstance(node.function, Scan) and node.function.length:
            results[node] = _unrolled(node.function, node.inputs)
        elif node.op == "pick" and node.inputs[0] in results:
            return results[node.inputs[0]][node.params["index"]]
        return None

    return rewrite(outputs, rule)
