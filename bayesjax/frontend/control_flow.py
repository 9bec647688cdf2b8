"""NumPyro's `scan` and `cond`, whose bodies are hidden from the handlers around them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.handlers import scope
from numpyro.primitives import _PYRO_STACK, Messenger

from bayesjax.frontend.containers import to_array
from bayesjax.runtime.compat import SCAN_STACKS_BY_POSITION

type Message = dict[str, Any]

_PROMOTIONS = 4  # of a scan's initial carry. Each may pass a wider type on to one more part of it.


class Loop(NamedTuple):
    """A scan. `flipped` says that its sites are stacked in the reverse of the order of iteration,
    and `step` counts the iterations."""

    length: int
    flipped: bool
    step: Any = None


def loop_of(msg: Message) -> Loop | None:
    """The scan that a control-flow message starts; None if it is a `cond`."""
    if msg["fn"].__name__ != "scan_wrapper":
        return None
    _, _, rows, length, reverse = msg["args"]
    length = len(jax.tree.leaves(rows)[0]) if length is None else length
    return Loop(length, reverse and SCAN_STACKS_BY_POSITION)


class _Body(Messenger):
    """Marks a body on the stack of handlers, and shows `outer` the parameters declared in it."""

    def __init__(self, fn: Callable[..., Any], outer: Messenger, loop: Loop | None) -> None:
        super().__init__()
        self.fn, self.outer, self.loop = fn, outer, loop
        self._last = ""  # the type of the last message

    def process_message(self, msg: Message) -> None:
        last, self._last = self._last, msg["type"]
        if msg["type"] == "prng_key" and last == "control_flow":
            msg["stop"] = True  # NumPyro asks for a key for nested control flow, which needs none.
        elif msg["type"] == "control_flow":
            follow(msg, self.outer)
        elif msg["type"] == "param":
            self.outer.process_message(msg)


def enclosing_loops() -> list[Loop]:
    """The scans whose bodies are running, the outermost first."""
    return [h.loop for h in _PYRO_STACK if isinstance(h, _Body) and h.loop]


def _prefix(handlers: list[Messenger]) -> str:
    scopes = [h for h in handlers if isinstance(h, scope) and "sample" not in h.hide_types]
    return "".join(h.prefix + h.divider for h in scopes)


def pending_prefix() -> str:
    """What the scopes around the running body will put before the names of its sites."""
    depths = [depth for depth, handler in enumerate(_PYRO_STACK) if isinstance(handler, _Body)]
    return _prefix(_PYRO_STACK[: max(depths, default=0)])


def for_a_body(data: dict[str, Any]) -> dict[str, Any]:
    """The values of a `condition` or `substitute`, which a body looks up by unscoped names and
    indexes by a tracer."""
    prefix = _prefix(_PYRO_STACK)
    arrays = {name: jnp.asarray(to_array(name, value)) for name, value in data.items()}
    return arrays | {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}


def follow(msg: Message, outer: Messenger) -> None:
    """Make a control-flow message run its bodies where `enclosing_loops` and `outer` see them."""
    if loop := loop_of(msg):
        scan = functools.partial(_scan, msg["fn"], functools.partial(_step, outer, loop))
        msg["fn"] = functools.update_wrapper(scan, msg["fn"])
    else:
        test, *branches, operand = msg["args"]
        msg["args"] = (test, *(_Body(branch, outer, None) for branch in branches), operand)


class _NarrowCarry(Exception):
    """Holds the types that the leaves of a scan's carry need."""


def _type(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype)


def _holding_both(before: Any, after: Any) -> jax.ShapeDtypeStruct:
    before, after = _type(before), _type(after)
    dtype = before.dtype
    if dtype != after.dtype:
        dtype = jnp.promote_types(dtype, after.dtype)
        dtype = np.float64 if dtype == np.float32 else dtype
    sizes = zip(before.shape[::-1], after.shape[::-1])
    broadcasts = before.ndim <= after.ndim and all(old in (1, new) for old, new in sizes)
    return jax.ShapeDtypeStruct(after.shape if broadcasts else before.shape, dtype)


def _cast(leaf: Any, dtype: Any) -> Any:
    return leaf if _type(leaf).dtype == dtype else jnp.asarray(leaf).astype(dtype)


def _step(outer: Messenger, loop: Loop, function: Any, carry: Any, row: Any) -> Any:
    # The innermost handler is the one by which NumPyro tells each site its step.
    step = _PYRO_STACK[-1].config_fn({})["_scan_current_index"]
    return _Body(function, outer, loop._replace(step=step))(carry, row)


def _scan(original: Any, step: Any, function: Any, init: Any, *args: Any, **kwargs: Any) -> Any:
    """A scan whose initial carry is promoted to what the body returns.

    A carry of int32 or float32 suits NumPyro's 32 bits but not our 64. And where NumPyro sums out
    discrete sites it unrolls the first step, so that the initial carry may have any type or be a
    scalar.
    """

    def body(promotes: bool, carry: Any, row: Any) -> Any:
        result, output = step(function, carry, row)
        structures: Any = [jax.tree.structure(tree) for tree in (carry, result)]
        if not promotes or structures[0] != structures[1]:
            return result, output  # JAX explains any mismatch.
        needed = jax.tree.map(_holding_both, carry, result)
        if jax.tree.leaves(needed) != [*map(_type, jax.tree.leaves(carry))]:
            raise _NarrowCarry(needed)
        return jax.tree.map(lambda leaf, like: _cast(leaf, like.dtype), result, needed), output

    for _ in range(_PROMOTIONS):
        try:
            return original(functools.partial(body, True), init, *args, **kwargs)
        except _NarrowCarry as narrow:
            init = jax.tree.map(
                lambda leaf, like: jnp.broadcast_to(_cast(leaf, like.dtype), like.shape),
                init,
                *narrow.args,
            )
    return original(functools.partial(body, False), init, *args, **kwargs)
