"""The axes along which an operation does the same thing at each position, apart from the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from bayesjax.graph.capture import apply, custom_name
from bayesjax.graph.evaluate import ELEMENTWISE
from bayesjax.graph.nodes import Node

type Axes = Sequence[int | None]

POINTWISE = {
    *ELEMENTWISE, "acos", "acosh", "acospi", "asin", "asinpi", "atan2pi", "atanh", "atanpi",
    "bessel_i0e", "bessel_i1e", "cbrt", "clamp", "complex", "conj", "cospi", "eq_to", "erf_inv",
    "exp2", "exp2m1", "fma", "fmuladd", "igamma", "igamma_grad_a", "igammac", "imag",
    "integer_pow", "le_to", "log2p1", "lt_to", "nextafter", "one_minus_square", "polygamma",
    "real", "regularized_incomplete_beta", "round", "shift_left", "shift_right_arithmetic",
    "shift_right_logical", "sinpi", "tanpi", "zeta", "clz", "population_count", "reduce_precision",
}  # fmt: skip
# A function with a custom derivative has its shapes built in, and so must be traced again.
RETRACED: dict[str, Callable[..., Any]] = {
    "logaddexp": jnp.logaddexp, "_logaddexp": jnp.logaddexp,
    "relu": jax.nn.relu, "xlog1py": special.xlog1py, "xlogy": special.xlogy,
}  # fmt: skip
# These work on the last axes of their first operand, so many of them, and map over the others.
TRAILING = {
    "cholesky": 2, "eig": 2, "eigh": 2, "lu": 2, "lu_pivots_to_permutation": 1, "qr": 2, "svd": 2,
    "triangular_solve": 2, "tridiagonal_solve": 1,
}  # fmt: skip
# These mix positions only along the axes that a parameter names.
_ALONG = {
    "concatenate": "dimension", "cumlogsumexp": "axis", "cummax": "axis", "cummin": "axis",
    "cumprod": "axis", "cumsum": "axis", "rev": "dimensions", "sort": "dimension", "split": "axis",
    "top_k": "axis",
}  # fmt: skip
_SHAPES = {
    "broadcast_in_dim": "shape", "dynamic_slice": "slice_sizes", "reshape": "new_sizes",
    "slice": "limit_indices",
}  # fmt: skip


def operation(node: Node) -> Node:
    """The node itself, or the one that it is a result of."""
    return node.inputs[0] if node.op == "pick" else node


def _without(ndim: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(ndim) if axis not in axes]


def _in_moves(node: Node, axis: int) -> Axes | None:
    whole, count = operation(node), node.shape[axis]
    op, params, inputs = whole.op, whole.params, whole.inputs
    if op == "broadcast_in_dim":
        kept = params["broadcast_dimensions"]
        spread = axis not in kept or inputs[0].shape[kept.index(axis)] != count
        return [None if spread else kept.index(axis)]
    if op == "transpose":
        return [params["permutation"][axis]]
    if op == "reshape":
        for old, size in enumerate(inputs[0].shape):
            if size == count and np.prod(inputs[0].shape[:old]) == np.prod(node.shape[:axis]):
                return [old]
    if op == "stack" and axis != params["axis"]:
        return [axis - (axis > params["axis"])] * len(inputs)
    if op == "unstack":
        return [axis + (axis >= params["axis"])]
    if op == "pad" and not any(params["padding_config"][axis]):
        return [axis, None]
    if op in ("slice", "dynamic_slice", "tile") and inputs[0].shape[axis] == count:
        return [axis] + [None] * (len(inputs) - 1)
    if op == "dynamic_update_slice" and inputs[1].shape[axis] == count:
        return [axis, axis] + [None] * (len(inputs) - 2)
    return None


def _sliced_axes(gather: Node) -> dict[int, int]:
    """For each axis of the result that runs along a slice, that of the operand."""
    numbers = gather.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    return dict(zip(numbers.offset_dims, _without(gather.inputs[0].ndim, dropped)))


def _in_gather(node: Node, axis: int) -> Axes | None:
    numbers = node.params["dimension_numbers"]
    if (own := _sliced_axes(node).get(axis)) is not None:
        whole = node.inputs[0].shape[own] == node.shape[axis] and own not in numbers.start_index_map
        return [own, None] if whole else None
    index_axis = _without(node.ndim, numbers.offset_dims).index(axis)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    return [paired.get(index_axis), index_axis]


def _in_scatter(node: Node, axis: int) -> Axes | None:
    window, inserted, indexed, batched, index_batched = node.params["dimension_numbers"]
    updates = node.inputs[2]
    if axis in batched:
        index_axis = index_batched[batched.index(axis)]
        return [axis, index_axis, _without(updates.ndim, window)[index_axis]]
    if axis in (*inserted, *indexed):
        return None
    own = window[_without(node.ndim, (*inserted, *batched)).index(axis)]
    return [axis, None, own] if updates.shape[own] == node.shape[axis] else None


def _in_convolution(node: Node, axis: int) -> Axes | None:
    params = node.params
    signal, kernel, result = params["dimension_numbers"]
    if params["batch_group_count"] > 1 or axis not in result[:2]:
        return None
    if axis == result[0]:
        return [signal[0], None]
    if params["feature_group_count"] == 1:
        return [None, kernel[0]]
    counts = {params["feature_group_count"], node.inputs[0].shape[signal[1]], node.shape[axis]}
    return [signal[1], kernel[0]] if len(counts) == 1 else None  # as `vmap` makes it


def _in_windows(node: Node, axis: int) -> Axes | None:
    whole = operation(node)
    names = "window_dimensions", "window_strides", "base_dilation", "window_dilation"
    is_apart = all(whole.params[name][axis] == 1 for name in names)
    is_apart &= not any(whole.params["padding"][axis])
    return [axis if n.ndim else None for n in whole.inputs] if is_apart else None


def input_axes(node: Node, axis: int) -> Axes | None:
    """For each input of the node's `operation`, the axis that lines up with this one, or None if
    all positions share that input. None for all if the positions are, or may be, mixed."""
    whole, count = operation(node), node.shape[axis]
    op, params, inputs = whole.op, whole.params, whole.inputs
    is_recast = op == "bitcast_convert_type" and inputs[0].shape == node.shape
    if op in POINTWISE or is_recast or custom_name(whole) in RETRACED:
        return [axis if n.ndim == node.ndim and n.shape[axis] == count else None for n in inputs]
    if op in ("squeeze", "argmax", "argmin") or (op.startswith("reduce_") and "axes" in params):
        return [_without(inputs[0].ndim, params.get("axes", params.get("dimensions")))[axis]]
    if op in _ALONG:
        return None if axis in np.ravel(params[_ALONG[op]]) else [axis] * len(inputs)
    if op == "triangular_solve" and axis == node.ndim - (1 if params["left_side"] else 2):
        return [None, axis]
    if op in TRAILING or op == "fft":
        mixed = TRAILING.get(op) or len(params["fft_lengths"])
        return [axis] * len(inputs) if axis < inputs[0].ndim - mixed else None
    if op == "dot_general":
        (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
        left = [[a, None] for a in _without(inputs[0].ndim, (*left_sum, *left_batch))]
        right = [[None, a] for a in _without(inputs[1].ndim, (*right_sum, *right_batch))]
        return [*map(list, zip(left_batch, right_batch)), *left, *right][axis]
    if op == "conv_general_dilated":
        return _in_convolution(node, axis)
    if op.startswith("reduce_window"):
        return _in_windows(node, axis)
    if op.startswith("scatter"):
        return _in_scatter(node, axis)
    return _in_gather(node, axis) if op == "gather" else _in_moves(node, axis)


def resized(
    node: Node, inputs: list[Node], shape: Sequence[int], dtype: Any, **params: Any
) -> Node:
    """The same operation on inputs that have other sizes along axes that line up, so that its
    result has this shape. `params` replace its own."""
    if node.op == "pick":
        return apply(RETRACED[custom_name(node.inputs[0])], *inputs)
    old = node.params
    changed = {axis: new for axis, (new, size) in enumerate(zip(shape, node.shape)) if new != size}
    if name := _SHAPES.get(node.op):
        params[name] = tuple(changed.get(axis, size) for axis, size in enumerate(old[name]))
    if node.op == "conv_general_dilated" and (groups := old["feature_group_count"]) > 1:
        params["feature_group_count"] = changed.get(old["dimension_numbers"].out_spec[1], groups)
    if node.op == "gather":
        sizes = {own: shape[axis] for axis, own in _sliced_axes(node).items()}
        params["slice_sizes"] = tuple(sizes.get(*pair) for pair in enumerate(old["slice_sizes"]))
        params.update(unique_indices=False, indices_are_sorted=False)
    return node.with_inputs(
        inputs, jax.ShapeDtypeStruct(shape, dtype), params and {**old, **params}
    )
