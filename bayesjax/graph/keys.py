"""Hashable keys that are equal only for operations which compute the same thing."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.extend import core

from bayesjax.graph.nodes import Node, is_inexact, is_key
from bayesjax.graph.operations import LEAK, in_jaxpr
from bayesjax.graph.precision import double_precision

# A custom derivative is a fresh Python object at every trace. It is identified instead by the
# function that it belongs to, and by `WithRules`.
_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}

_tracing = ContextVar("tracing a rule", default=False)


class WithRules(dict[str, Any]):
    """The parameters of a primitive that holds custom derivatives, with a `key` to what those
    compute and the `operations` in them, if they can be `traced`. A rule keeps its own copy of any
    data that it closes over, and a user may edit one between fits."""

    def __init__(
        self, primitive: core.Primitive, params: Mapping[str, Any], inputs: Sequence[Node]
    ) -> None:
        super().__init__(params)
        self.key: Hashable = object()  # If there is no telling, it equals no other.
        self.operations, self.traced = frozenset[str](), True
        if _tracing.get():  # A rule of ours builds nodes, which may have the same rule again.
            return
        operands = list(enumerate(inputs))[params.get("num_consts", 0) :]
        moving = [index for index, node in operands if node.varies and is_inexact(node.dtype)]

        def pulled_back(*operands: Any) -> Any:
            def function(moved: dict[int, Any]) -> list[Any]:
                given = (moved.get(index, operand) for index, operand in enumerate(operands))
                results = primitive.bind(*given, **primitive.get_bind_params(params))
                return [x for x in jax.tree.leaves(results) if is_inexact(x.dtype)]

            outputs, pull = jax.vjp(function, {index: operands[index] for index in moving})
            return pull(outputs)

        types = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs]
        token = _tracing.set(True)
        try:
            with double_precision():
                jaxpr = jax.make_jaxpr(pulled_back)(*types)
        except Exception as error:  # It has no reverse mode, which the model may not need.
            leaks = isinstance(error, jax.errors.UnexpectedTracerError)
            self.operations, self.traced = frozenset([LEAK] if leaks else []), False
            return
        finally:
            _tracing.reset(token)
        if any(isinstance(value, jax.core.Tracer) for value in jaxpr.consts):
            self.operations = frozenset([LEAK])
        else:
            self.key, self.operations = _jaxpr_key(jaxpr), in_jaxpr(jaxpr)


def params_key(params: Mapping[str, Any]) -> Hashable:
    key = tuple((name, fingerprint(v)) for name, v in params.items() if name not in _RULES)
    return (key, params.key) if isinstance(params, WithRules) else key


def fingerprint(value: Any) -> Hashable:
    if value is None or isinstance(value, int | str | core.Primitive):
        return value
    if isinstance(value, tuple | list):
        return tuple(map(fingerprint, value))
    if isinstance(value, core.Jaxpr):
        return _jaxpr_key(value)
    if isinstance(value, jax.core.Tracer):  # Equinox leaves these in the jaxprs that it stores.
        return object()
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.ascontiguousarray(jax.random.key_data(value) if is_key(value.dtype) else value)
        return value.shape, value.dtype, hashlib.blake2b(array.tobytes()).digest()
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _jaxpr_key(jaxpr: core.Jaxpr) -> Hashable:
    names = {var: index for index, var in enumerate(jaxpr.all_invars)}

    def name(atom: Any) -> Hashable:
        return fingerprint(np.asarray(atom.val)) if isinstance(atom, core.Literal) else names[atom]

    key = [jaxpr.debug_info.func_src_info, fingerprint(jaxpr.consts)]
    for equation in jaxpr.eqns:
        key.append((equation.primitive, params_key(equation.params), *map(name, equation.invars)))
        for var in equation.outvars:
            names[var] = len(names)
    return (*key, *map(name, jaxpr.outvars))
