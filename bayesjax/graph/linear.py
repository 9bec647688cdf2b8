"""A linear map whose transpose is written by hand. JAX's `linear_call` cannot be mapped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

_linear_p = core.Primitive("linear")


def linear(forward: Callable[..., Any], backward: Callable[..., Any], x: Any, *data: Any) -> Any:
    """`forward(x, *data)`, whose transpose is `backward(y, *data)`. Both must be hashable, and the
    data integers."""
    return _linear_p.bind(x, *data, forward=forward, backward=backward)


def _evaluate(*inputs: Any, forward: Any, backward: Any) -> Any:
    return forward(*inputs)


def _type(*inputs: Any, forward: Any, backward: Any) -> Any:
    result = jax.eval_shape(forward, *inputs)
    return jax.core.ShapedArray(result.shape, result.dtype)


def _jvp(inputs: Sequence[Any], steps: Sequence[Any], **functions: Any) -> tuple[Any, Any]:
    step = ad.instantiate_zeros(steps[0])
    return _linear_p.bind(*inputs, **functions), _linear_p.bind(step, *inputs[1:], **functions)


def _transpose(y: Any, _: Any, *data: Any, forward: Any, backward: Any) -> list[Any]:
    return [
        None if type(y) is ad.Zero else linear(backward, forward, y, *data),
        *[None] * len(data),
    ]


def _batch(inputs: Sequence[Any], dims: Sequence[int | None], **functions: Any) -> tuple[Any, int]:
    return jax.vmap(partial(_evaluate, **functions), tuple(dims))(*inputs), 0


_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(_type)
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=False))
