"""From nodes back to a JAX function that holds no data and is equal to any of the same structure.

Compiled code is cached by program, so new data of the same shape compile nothing.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from bayesjax.graph.nodes import Node, ancestors, is_user_file

# A custom derivative is a fresh Python object at every trace. It is identified instead by the
# function that it belongs to, and by `_rule_key`.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_NO_FORWARD_MODE = {"custom_vjp_call", "pure_callback", "io_callback", "ffi_call"}


class Step(NamedTuple):
    op: str
    function: Any
    params: Mapping[str, Any]
    inputs: tuple[int, ...]


def run(op: str, function: Any, params: Mapping[str, Any], inputs: Sequence[Any]) -> Any:
    """Perform one operation with JAX."""
    if op == "pick":
        return inputs[0][params["index"]]
    if op == "literal":
        return function
    if not isinstance(function, core.Primitive):
        return function(*inputs)
    return function.bind(*inputs, **function.get_bind_params(params))


class Program:
    """A function from the values of `inputs` to the list of values of `outputs`."""

    def __init__(self, outputs: Sequence[Node], inputs: Sequence[Node]) -> None:
        slots = {node: index for index, node in enumerate(inputs)}
        self.steps: list[Step] = []
        key: list[Hashable] = [(node.shape, node.dtype) for node in inputs]
        for node in ancestors(outputs, slots.__contains__):
            if node in slots:
                continue
            assert node.op not in ("variable", "constant"), f"{node} is not among the inputs"
            function = node.value if node.op == "literal" else node.function
            step = Step(node.op, function, node.params, tuple(slots[n] for n in node.inputs))
            slots[node] = len(inputs) + len(self.steps)
            self.steps.append(step)
            key.append((_fingerprint(function), _params_key(node.params), step.inputs))
            if node.op in ("custom_jvp_call", "custom_vjp_call"):
                key.append(_rule_key(node))
        self.outputs = tuple(slots[node] for node in outputs)
        self._key = (tuple(key), self.outputs)
        self._hash = hash(self._key)

    @property
    def has_forward_mode(self) -> bool:
        inner = [s.function.body for s in self.steps if isinstance(s.function, Scan | While)]
        inner += [
            b for s in self.steps if isinstance(s.function, Switch) for b in s.function.branches
        ]
        own = _NO_FORWARD_MODE.isdisjoint(step.op for step in self.steps)
        return own and all(program.has_forward_mode for program in inner)

    def __call__(self, *inputs: Any, only: Sequence[int] | None = None) -> list[Any]:
        """With `only`, the outputs of those indices, without tracing what they do not need."""
        outputs = self.outputs if only is None else [self.outputs[index] for index in only]
        steps, needed = list(enumerate(self.steps, len(inputs))), set(outputs)
        for slot, step in reversed(steps):
            needed.update(step.inputs if slot in needed else ())
        values = dict(enumerate(inputs))
        for slot, (op, function, params, operands) in steps:
            if slot in needed:
                values[slot] = run(op, function, params, [values[i] for i in operands])
        return [values[index] for index in outputs]

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)


def frontier(outputs: Sequence[Node]) -> list[Node]:
    """The data-only nodes that the outputs, or operations on variables, read directly."""
    nodes = ancestors(outputs, lambda node: not node.varies)
    return [node for node in nodes if not node.varies and node.op != "literal"]


def _rule_key(node: Node) -> Hashable:
    """What a custom derivative computes, unless it is a library's and closes over nothing. A rule
    keeps its own copy of any data that it closes over, and a user may edit one between fits."""
    where = node.params["call_jaxpr"].jaxpr.debug_info.func_src_info.partition(" at ")[2]
    if not is_user_file(where) and not node.params["num_consts"]:
        return None

    def pulled_back(*inputs: Any) -> Any:
        outputs, pull = jax.vjp(lambda *xs: run(node.op, node.function, node.params, xs), *inputs)
        return pull(outputs)

    types = [jax.ShapeDtypeStruct(child.shape, child.dtype) for child in node.inputs]
    try:
        with jax.enable_x64():
            return _jaxpr_key(jax.make_jaxpr(pulled_back)(*types))
    except Exception:  # There is no telling, so it equals no other program.
        return object()


def _params_key(params: Mapping[str, Any]) -> Hashable:
    return tuple((name, _fingerprint(v)) for name, v in params.items() if name not in _RULES)


def _fingerprint(value: Any) -> Hashable:
    if value is None or isinstance(value, int | str | core.Primitive):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        return _jaxpr_key(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.ascontiguousarray(value)
        return array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest()
    return value if isinstance(value, Hashable) else object()


def _jaxpr_key(closed: Any) -> Hashable:
    jaxpr = getattr(closed, "jaxpr", closed)
    names = {var: index for index, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> Hashable:
        return _fingerprint(np.asarray(atom.val)) if isinstance(atom, core.Literal) else names[atom]

    key = [jaxpr.debug_info.func_src_info, _fingerprint(list(getattr(closed, "consts", ())))]
    for equation in jaxpr.eqns:
        key.append((equation.primitive, _params_key(equation.params), *map(name, equation.invars)))
        for var in equation.outvars:
            names[var] = len(names)
    return (*key, *map(name, jaxpr.outvars))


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
    test: Program
    body: Program
    fixed: int

    def __call__(self, *inputs: Any) -> list[Any]:
        fixed, start = inputs[: self.fixed], list(inputs[self.fixed :])
        return lax.while_loop(
            lambda state: self.test(*fixed, *state)[0],
            lambda state: self.body(*fixed, *state),
            start,
        )


@dataclass(frozen=True)
class Switch:
    branches: tuple[Program, ...]
    lifted: int

    def __call__(self, *inputs: Any) -> list[Any]:
        return lax.switch(jnp.asarray(inputs[self.lifted]), self.branches, *inputs)
