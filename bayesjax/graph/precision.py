"""Trace in float64, whatever has run in the process before.

JAX converts a NumPy array once, and hands out that copy for as long as anything holds it, such as a
cached `jit`. It does so whatever the precision has become since. So after 32-bit NumPyro has run a
model, the model's global arrays would reach us as float32 and int32, and the other way about.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np


@functools.cache
def _tables() -> list[Any]:
    """Where JAX keeps its weak references to arrays and their copies. It has no public name."""
    probe = np.zeros(2)
    with jax.core.eval_context():
        jaxpr = jax.make_jaxpr(lambda x: x + probe)(0.0)  # This holds a copy of the probe.
    holders = gc.get_referrers(*weakref.getweakrefs(probe))
    del jaxpr
    return [holder for holder in holders if type(holder).__module__.startswith("jax")]


def forget_copies() -> None:
    """Have JAX convert each array afresh. `jax.clear_caches` does so only if nothing else holds the
    copy, and at the price of everybody's compiled code."""
    for entry in gc.get_referents(*_tables()):
        if isinstance(entry, weakref.ref) and isinstance(entry(), np.ndarray):
            entry.__callback__(entry)  # as if the array had died


@contextlib.contextmanager
def double_precision() -> Iterator[None]:
    """Like `jax.enable_x64`, but no converted array crosses into the block, or out of it."""
    forget_copies()
    try:
        with jax.enable_x64():
            yield
    finally:
        forget_copies()
