"""Keep our own `vmap`, over starts, chains, draws or states, from changing what a model does.

`vmap` runs both branches of a `cond` whose test it maps, and refuses most Python callbacks. The
model's author never asked for it. So a delicate operation goes inside a primitive that is a plain
call to every transformation but `vmap`, which loops over it if vectorising would do either.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching

from bayesjax.graph.operations import CALLBACKS, HIJAX, in_primitive, is_delicate, primal

shield_p = core.create_call_primitive("shield")
_vectorise = batching.fancy_primitive_batchers[shield_p]


def shielded(function: Callable[..., Any], *inputs: Any) -> Any:
    """`function(*inputs)`, for a function that closes over no tracer."""
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    return jax.tree.unflatten(jax.tree.structure(shapes), shield_p.bind(*inputs, call_jaxpr=jaxpr))


def _guards(jaxpr: core.Jaxpr) -> Counter[Hashable]:
    """The conditionals and loops whose one test keeps something delicate from running."""
    found = Counter[Hashable]()
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if not is_delicate(operations := in_primitive(name, params)):
            continue
        inner: list[Any] = list(core.jaxprs_in_params(params))
        if name == HIJAX:
            inner = [primal(equation.primitive, params, [atom.aval for atom in equation.invars])]
        single = name == "while" and not params["cond_jaxpr"].out_avals[0].shape
        if name == "cond" or (single and operations & CALLBACKS):
            found[tuple(part.debug_info.func_src_info for part in inner)] += 1
        for part in inner:
            found += _guards(part)
    return found


def _batch(
    axis: Any, inputs: Sequence[Any], dims: Sequence[int | None], call_jaxpr: core.Jaxpr
) -> tuple[Sequence[Any], Sequence[int | None]]:
    vectorised = partial(_vectorise, axis, dims=dims, call_jaxpr=call_jaxpr)
    mapped = {i: jnp.moveaxis(inputs[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}
    try:
        trial = jax.make_jaxpr(lambda *operands: vectorised(operands)[0])(*inputs)
    except Exception:  # JAX and the libraries on it refuse with all kinds, `Exception` included.
        trial = None
    if not mapped or (trial is not None and _guards(call_jaxpr) <= _guards(trial)):
        return vectorised(inputs)

    def one(row: dict[int, Any]) -> Any:
        return shield_p.bind(*(row.get(i, x) for i, x in enumerate(inputs)), call_jaxpr=call_jaxpr)

    results = jax.lax.map(one, mapped)
    return results, [0] * len(results)


batching.fancy_primitive_batchers[shield_p] = _batch
