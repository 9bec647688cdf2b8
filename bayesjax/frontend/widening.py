"""Run code that was written for 32-bit JAX, where `jnp.int32` and `jnp.float32` are the defaults.

In 64 bits such code mixes the two widths. `jax.numpy` promotes them, but loops, conditionals and
much of `jax.lax` raise a TypeError. A model that fails so is traced again, with the arguments of
those functions widened to 64 bits, and likewise the results of their bodies and each `dtype` that
the model's own code passes to JAX.

A profile function does the widening as each call begins. Unlike a patch of `jax.lax`, it affects
only this thread, and it also sees a function that the model imported by name.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.ode import odeint

from bayesjax.graph.nodes import is_user_file
from bayesjax.runtime.errors import Error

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
_NARROW_TYPE = re.compile(r"\b(int32|i32|float32|f32|complex64|dtype)\b")
_JAX = os.path.dirname(jax.__file__) + os.sep
# Those of JAX's public functions, of `jnp.float32(x)` and of a tracer's methods.
_WRAPPERS = {
    function.__code__
    for function in (lax.scan, type(jnp.float32).__call__, jax.core.Tracer.astype)  # type: ignore[attr-defined]
}


def _wide_array(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
    wider = _WIDER.get(str(leaf.dtype)) if is_array else None
    return leaf if wider is None else leaf.astype(wider)


def _wide_type(dtype: Any) -> Any:
    return _WIDER.get(getattr(dtype, "__name__", str(dtype)), dtype)


def _wide_body(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: jax.tree.map(_wide_array, body(*args))


def _widen_arguments(libraries: bool, frame: FrameType, event: str, _: Any) -> None:
    code, caller = frame.f_code, frame.f_back
    if event != "call" or not (code in _STRICT or "dtype" in code.co_varnames):
        return
    while caller and caller.f_code in _WRAPPERS:
        caller = caller.f_back
    if not caller or (path := caller.f_code.co_filename).startswith(_JAX):
        return  # JAX's own code keeps its types consistent.
    is_own = is_user_file(path) and "-packages" not in path
    names, rest, _, values = inspect.getargvalues(frame)
    if is_own and "dtype" in names and code.co_filename.startswith(_JAX):
        values["dtype"] = _wide_type(values["dtype"])
    if code not in _STRICT or not (is_own or libraries):
        return
    for name in [*names, rest] if rest else names:
        if name in ("f", "fn", "func", "solve", "tangent_solve") or name.endswith("_fun"):
            values[name] = _wide_body(values[name])
        elif name == "branches":
            values[name] = [*map(_wide_body, values[name])]
        else:
            values[name] = jax.tree.map(_wide_array, values[name])


def _is_mixed(error: Exception) -> bool:
    cause = error.__cause__ or error
    is_foreign = isinstance(cause, TypeError | ValueError) and not isinstance(cause, Error)
    return is_foreign and bool(_NARROW_TYPE.search(str(cause)))


@contextlib.contextmanager
def profiled(function: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    """Show a profile function each call that this thread makes."""
    previous = sys.getprofile()
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(previous if callable(previous) else None)


def widened_on_failure[T](trace: Callable[[], T]) -> T:
    """Trace a model, and try again if 32-bit types failed it."""
    # The calls that libraries make come last, since their custom derivatives are traced unwidened.
    for attempt in (contextlib.nullcontext(), profiled(partial(_widen_arguments, False))):
        try:
            with attempt:
                return trace()
        except Exception as error:
            if not _is_mixed(error):
                raise
    with profiled(partial(_widen_arguments, True)):
        return trace()
