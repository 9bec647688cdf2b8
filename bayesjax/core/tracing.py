"""A density as a JAX function for other people's code, whatever their precision.

A density's data and arithmetic are float64. A JAX in 32-bit mode would round them wherever one of
its transformations met them, and again when it lowered them. So differentiating, vectorising and
lowering are done here, in 64-bit mode, and only the results take the precision of the position.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export
from jax.custom_batching import custom_vmap

from bayesjax.core.density import Density


def _in_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    def rounded(*arrays: Array) -> Any:
        results = function(*(array.astype(jnp.float64) for array in arrays))
        return jax.tree.map(lambda result: result.astype(arrays[0].dtype), results)

    @custom_vmap
    def widened(*arrays: Array) -> Any:
        if jax.enable_x64.value:
            return rounded(*arrays)
        with jax.enable_x64():
            shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
            lowered = export.export(jax.jit(rounded))(*shapes)
        return lowered.call(*arrays)

    @widened.def_vmap
    def vectorised(size: int, batched: list[bool], *arrays: Array) -> Any:
        axes = [0 if flag else None for flag in batched]
        results = _in_float64(jax.vmap(function, axes))(*arrays)
        return results, jax.tree.map(lambda _: True, results)

    return widened


def traceable(density: Density) -> Callable[[Array], Array]:
    """It has a gradient in either mode, and a Hessian in forward mode over that."""

    @jax.custom_jvp
    def value(position: Array) -> Array:
        return _in_float64(density)(position)

    @jax.custom_jvp
    def slope(position: Array) -> tuple[Array, Array]:
        return _in_float64(density.value_and_gradient)(position)

    @value.defjvp
    def value_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        found, gradient = slope(*primals)
        return found, gradient @ tangents[0]

    @slope.defjvp
    def slope_jvp(primals: Any, tangents: Any) -> Any:
        found, gradient = slope(*primals)
        product = _in_float64(lambda *both: density.curvature(*both)[2])(*primals, *tangents)
        return (found, gradient), (gradient @ tangents[0], product)

    return value
