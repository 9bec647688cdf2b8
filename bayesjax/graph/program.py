"""From nodes back to a JAX function that holds no data and is equal to any of the same structure.

Compiled code is cached by program, so new data of the same shape compile nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from bayesjax.graph.batching import shielded
from bayesjax.graph.keys import WithRules, fingerprint, params_key
from bayesjax.graph.nodes import Node, ancestors, varying
from bayesjax.graph.operations import NO_FORWARD_MODE, in_primitive, is_delicate


def run(op: str, function: Any, params: Mapping[str, Any], *inputs: Any) -> Any:
    """Perform one operation with JAX."""
    if op == "pick":
        return inputs[0][params["index"]]
    if op == "literal":
        return function
    if not isinstance(function, core.Primitive):
        return function(*inputs, **params)
    return function.bind(*inputs, **function.get_bind_params(params))


def held_by(node: Node) -> frozenset[str]:
    """The operations that a node holds, at any depth. See `graph.operations`."""
    if not isinstance(node.function, core.Primitive):
        return getattr(node.function, "operations", frozenset())
    own = in_primitive(node.op, node.params)
    return own | node.params.operations if isinstance(node.params, WithRules) else own


def operations(outputs: Sequence[Node]) -> frozenset[str]:
    """The operations between the variables and the outputs."""
    return frozenset[str]().union(*map(held_by, varying(outputs)))


class Program:
    """A function from the values of `inputs` to the list of values of `outputs`."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        slots = {node: index for index, node in enumerate(inputs)}
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...]]] = []
        self.operations = frozenset[str]()
        key: list[Hashable] = [(node.shape, node.dtype) for node in inputs]
        for node in ancestors(outputs, slots.__contains__):
            if node in slots:
                continue
            assert node.op not in ("variable", "constant"), f"{node} is not among the inputs"
            function = node.value if node.op == "literal" else node.function
            operands, held = tuple(slots[child] for child in node.inputs), held_by(node)
            perform = partial(run, node.op, function, node.params)
            perform = partial(shielded, perform) if is_delicate(held) else perform
            slots[node] = len(inputs) + len(self._steps)
            self._steps.append((slots[node], perform, operands))
            self.operations |= held
            key.append((fingerprint(function), params_key(node.params), operands))
        self.outputs = tuple(slots[node] for node in outputs)
        self._key = (tuple(key), self.outputs)
        self._hash = hash(self._key)

    @property
    def has_forward_mode(self) -> bool:
        """Whether that is certain."""
        return self.operations.isdisjoint(NO_FORWARD_MODE)

    def __call__(self, *inputs: Any, only: Sequence[int] | None = None) -> list[Any]:
        """With `only`, the outputs of those indices, without tracing what they do not need."""
        outputs = self.outputs if only is None else [self.outputs[index] for index in only]
        needed, values = set(outputs), dict(enumerate(inputs))
        for slot, _, operands in reversed(self._steps):
            needed.update(operands if slot in needed else ())
        for slot, perform, operands in self._steps:
            if slot in needed:
                values[slot] = perform(*(values[index] for index in operands))
        return [values[index] for index in outputs]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)


def inputs_of(outputs: Sequence[Node], is_input: Callable[[Node], bool]) -> list[Node]:
    """The inputs of the program that begins at nodes of this kind. Literals are part of it."""
    return [n for n in ancestors(outputs, is_input) if is_input(n) and n.op != "literal"]


def frontier(outputs: Sequence[Node]) -> list[Node]:
    """The data-only nodes that the outputs, or operations on variables, read directly."""
    return inputs_of(outputs, lambda node: not node.varies)


# Control flow. The bodies are programs too, so numbers inside them are arguments, not code. Each
# operation takes the lifted data of its bodies first, and then the operands of the JAX primitive.


@dataclass(frozen=True)
class Scan:
    body: Program
    fixed: int  # inputs that are the same at every step
    carried: int
    length: int
    reverse: bool
    unroll: int

    @property
    def operations(self) -> frozenset[str]:
        return self.body.operations | {"scan"}

    def __call__(self, *inputs: Any) -> list[Any]:
        fixed, rest = inputs[: self.fixed], inputs[self.fixed :]

        def step(carry: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.body(*fixed, *carry, *row)
            return results[: self.carried], results[self.carried :]

        start, rows = list(rest[: self.carried]), list(rest[self.carried :])
        last, stacked = lax.scan(step, start, rows, self.length, self.reverse, self.unroll)
        return [*last, *stacked]


@dataclass(frozen=True)
class While:
    """Under the model's own `vmap` the test is an array, along the first axes of all that is
    carried. The loop then runs while any element holds, and the others keep their state."""

    test: Program
    body: Program
    fixed: int

    @property
    def operations(self) -> frozenset[str]:
        return self.test.operations | self.body.operations | {"while"}

    def __call__(self, *inputs: Any) -> list[Any]:
        fixed, start = inputs[: self.fixed], inputs[self.fixed :]
        test, body = (jax.make_jaxpr(partial(f, *fixed))(*start) for f in (self.test, self.body))
        # `lax.while_loop` takes only a scalar test.
        return core.primitives.while_p.bind(
            *test.consts, *body.consts, *start,
            cond_jaxpr=test.with_consts([]), cond_nconsts=len(test.consts),
            body_jaxpr=body.with_consts([]), body_nconsts=len(body.consts),
        )  # fmt: skip


@dataclass(frozen=True)
class Switch:
    """With `platforms`, which lists those of each branch or None for the default, the choice is
    made when the code is compiled."""

    branches: tuple[Program, ...]
    lifted: int
    platforms: tuple[tuple[str, ...] | None, ...] = ()

    @property
    def operations(self) -> frozenset[str]:
        return frozenset({"cond"}).union(*(branch.operations for branch in self.branches))

    def __call__(self, *inputs: Any) -> list[Any]:
        if not self.platforms:
            return lax.switch(jnp.asarray(inputs[self.lifted]), self.branches, *inputs)
        pairs = zip(self.platforms, self.branches)
        named = {name: branch for names, branch in pairs for name in names or ["default"]}
        return lax.platform_dependent(*inputs, **named)
