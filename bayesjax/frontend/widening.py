"""Run code that was written for 32-bit JAX, where `jnp.int32` and `jnp.float32` are the defaults.

In 64 bits such code mixes the two widths. `jax.numpy` promotes them, but loops, conditionals and
much of `jax.lax` raise a TypeError. A model that fails so is traced again, with the arguments of
those functions widened to 64 bits, and likewise the results of their bodies.

A profile function does the widening as each call begins. Unlike a patch of `jax.lax`, it affects
only this thread, and it also sees a function that the model imported by name.
"""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.ode import odeint

_STRICT = frozenset(
    inspect.unwrap(function).__code__
    for function in (
        lax.scan, lax.while_loop, lax.fori_loop, lax.cond, lax.switch, lax.associative_scan,
        lax.custom_root, odeint, lax.select, lax.select_n, lax.clamp, lax.concatenate, lax.pad,
        lax.dynamic_slice, lax.dynamic_update_slice, lax.dynamic_update_slice_in_dim,
        lax.dynamic_update_index_in_dim, lax.conv, lax.conv_general_dilated, lax.conv_transpose,
        lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min,
    )
)  # fmt: skip
_WIDER = {"int32": np.int64, "float32": np.float64, "complex64": np.complex128}
_NARROW_TYPE = re.compile(r"\b(int32|i32|float32|f32|complex64)\b")
_JAX = os.path.dirname(jax.__file__) + os.sep


def _wide_array(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    wider = _WIDER.get(str(leaf.dtype)) if is_array else None
    return leaf if wider is None else leaf.astype(wider)


def _wide_body(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.tree.map(_wide_array, body(*args))


def _widen_arguments(frame: FrameType, event: str, _: Any) -> None:
    if event != "call" or frame.f_code not in _STRICT:
        return
    caller = frame.f_back
    if caller and caller.f_code is lax.scan.__code__:  # the wrapper of JAX's public functions
        caller = caller.f_back
    if caller and caller.f_code.co_filename.startswith(_JAX):
        return  # JAX's own code keeps its types consistent.
    names, rest, _, values = inspect.getargvalues(frame)
    for name in [*names, rest] if rest else names:
        if name in ("f", "fn", "func", "solve", "tangent_solve") or name.endswith("_fun"):
            values[name] = _wide_body(values[name])
        elif name == "branches":
            values[name] = [*map(_wide_body, values[name])]
        else:
            values[name] = jax.tree.map(_wide_array, values[name])


def widened_on_failure[**P, T](trace: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that traces a model, so that it tries again if 32-bit types failed it."""

    @functools.wraps(trace)
    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        profile = sys.getprofile()
        try:
            return trace(*args, **kwargs)
        except Exception as error:
            cause = error.__cause__
            mixed = isinstance(cause, TypeError) and _NARROW_TYPE.search(str(cause))
            if not mixed or profile is _widen_arguments:
                raise
        sys.setprofile(_widen_arguments)
        try:
            return trace(*args, **kwargs)
        finally:
            sys.setprofile(profile if callable(profile) else None)

    return attempt
