"""Recognise a vector that is affine in a few parameter-dependent arrays, however it is spelt.

Those arrays, the sources, are whatever is smaller than the vector; they may depend on the
parameters in any way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.lax import GatherScatterMode

from bayesjax.compiler.passes import Declined
from bayesjax.graph.algebra import is_linear
from bayesjax.graph.building import readers
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import MOVES, compute, value_of
from bayesjax.graph.lookups import numbered
from bayesjax.graph.nodes import Node, ancestors, compact, varying

_MOST_LOOKUPS = 64  # beyond this, the user's own array operations are faster than lookups
_FEWEST_ROWS = 1000  # for which a new layout repays the search for predictors
_SPELLINGS = {*MOVES, "add", "div", "dot_general", "gather", "mul", "neg", "reduce_sum", "sub"}
_ONE, _ZERO = np.ones(()), np.zeros(())


class Lookup(NamedTuple):
    """`weight * source.ravel()[index]`."""

    source: Node
    index: Any
    weight: np.ndarray


class Product(NamedTuple):
    """`matrix @ source.ravel()`, with a row for each element."""

    source: Node
    matrix: np.ndarray


class Affine(NamedTuple):
    """The sum of its parts. Indices, weights and the offset have the shape of the node."""

    lookups: list[Lookup]
    products: list[Product]
    offset: np.ndarray


def is_all(array: np.ndarray, number: float) -> bool:
    """Whether an array is this one number, broadcast."""
    return compact(array).size == 1 and array.flat[0] == number


def _times(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if is_all(left, 1) or is_all(right, 1):
        return right if is_all(left, 1) else left
    return np.broadcast_to(compact(left) * compact(right), left.shape)


def _plus(left: Affine, right: Affine) -> Affine:
    offset = np.broadcast_to(compact(left.offset) + compact(right.offset), left.offset.shape)
    return Affine(left.lookups + right.lookups, left.products + right.products, offset)


def _moved(form: Affine, move: Callable[[np.ndarray], np.ndarray], keeps_order: bool) -> Affine:
    if form.products and not keeps_order:
        raise Declined("a matrix product is rearranged")
    lookups = [Lookup(source, move(index), move(weight)) for source, index, weight in form.lookups]
    return Affine(lookups, form.products, move(form.offset))


def _spread(form: Affine, node: Node) -> Affine:
    same = form.offset.size == node.size
    return _moved(form, lambda array: np.broadcast_to(array, node.shape), same)


def _scaled(form: Affine, factor: np.ndarray) -> Affine:
    factor = np.broadcast_to(factor, form.offset.shape)
    lookups = [part._replace(weight=_times(part.weight, factor)) for part in form.lookups]
    if compact(factor).size == 1:  # Scaling the source spares a copy of the matrix.
        number = np.float64(factor.flat[0])
        products = [Product(apply(jnp.multiply, s, number), matrix) for s, matrix in form.products]
    else:
        products = [Product(s, matrix * factor.reshape(-1, 1)) for s, matrix in form.products]
    return Affine(lookups, products, _times(form.offset, factor))


def without_unread(source: Node, index: np.ndarray) -> Node:
    """A source with zero wherever `index` does not point. It may hold NaN there, which a weight of
    zero would not stop."""
    read = np.bincount(index.ravel(), minlength=source.size).reshape(source.shape) > 0
    return source if read.all() else apply(jnp.where, read, source, _ZERO)


def _only_at(form: Affine, rows: np.ndarray) -> Affine:
    lookups, products, offset = _scaled(form, 1.0 * rows)
    lookups = [Lookup(without_unread(s, index[w != 0]), index, w) for s, index, w in lookups]
    return Affine(lookups, products if rows.any() else [], offset)


def _scalar(form: Affine) -> Node | None:
    """The node whose one number every element of a form is, if there is such a node."""
    if len(form.lookups) != 1 or form.products or not is_all(form.offset, 0):
        return None
    source, _, weight = form.lookups[0]
    return apply(jnp.squeeze, source) if source.size == 1 and is_all(weight, 1) else None


def _scaled_by_node(form: Affine, scalar: Node) -> Affine:
    lookups = [Lookup(apply(jnp.multiply, s, scalar), *rest) for s, *rest in form.lookups]
    products = [Product(apply(jnp.multiply, s, scalar), matrix) for s, matrix in form.products]
    if not is_all(form.offset, 0):
        lookups.append(Lookup(scalar, np.broadcast_to(0, form.offset.shape), form.offset))
    return Affine(lookups, products, np.broadcast_to(_ZERO, form.offset.shape))


def _product(node: Node, left: Affine, right: Affine) -> Affine:
    if not node.inputs[1].varies:
        return _scaled(left, right.offset if node.op == "mul" else 1 / compact(right.offset))
    if (scalar := _scalar(right)) is not None:
        return _scaled_by_node(left, scalar if node.op == "mul" else apply(jnp.reciprocal, scalar))
    if node.op == "mul" and not node.inputs[0].varies:
        return _scaled(right, left.offset)
    if node.op == "mul" and (scalar := _scalar(left)) is not None:
        return _scaled_by_node(right, scalar)
    raise Declined("it multiplies parameters that vary by row")


def _summed(form: Affine, axis: int) -> Affine:
    """The sum along one axis of a matrix."""
    if form.products or form.offset.ndim != 2:
        raise Declined("it sums a product")
    form = _moved(form, lambda array: np.moveaxis(array, axis, 1), True)
    lookups, products = [], []
    for source, index, weight in form.lookups:
        if not index.strides[0] and np.array_equal(index[0], np.arange(source.size)):
            products.append(Product(source, weight))
        else:
            lookups += [Lookup(source, *columns) for columns in zip(index.T, weight.T)]
    zero = np.broadcast_to(_ZERO, form.offset.shape[:1])
    return Affine(lookups, products, zero if is_all(form.offset, 0) else form.offset.sum(axis=1))


def _dot(node: Node, forms: dict[Node, Affine]) -> Affine:
    contracted, batch = node.params["dimension_numbers"]
    side = int(node.inputs[0].varies)  # of the data
    data, other = node.inputs[side], node.inputs[1 - side]
    if not data.varies and data.ndim == 2 and len(contracted[side]) == 1:
        matrix = np.moveaxis(np.asarray(value_of(data), float), contracted[side][0], 1)
        if not batch[side] and other.size == matrix.shape[1]:
            return Affine([], [Product(other, matrix)], np.broadcast_to(_ZERO, node.shape))
        if batch[side] and other.ndim == 2:  # a coefficient vector for each row
            axis = contracted[1 - side][0]
            return _summed(_scaled(forms[other], np.moveaxis(matrix, 1, axis)), axis)
    raise Declined("it multiplies matrices of parameters")


def _form(node: Node, forms: dict[Node, Affine]) -> Affine:
    op, first = node.op, node.inputs[0] if node.inputs else node
    if op in ("add", "add_any", "sub", "mul", "div"):
        left, right = (_spread(forms[child], node) for child in node.inputs)
        if op in ("mul", "div"):
            return _product(node, left, right)
        return _plus(left, _scaled(right, -_ONE) if op == "sub" else right)
    if op == "neg":
        return _scaled(forms[first], -_ONE)
    if (op in MOVES and len(node.inputs) == 1) or (op == "gather" and not node.inputs[1].varies):
        indices = [value_of(child) for child in node.inputs[1:]]
        fills = op == "gather" and node.params["mode"] == GatherScatterMode.FILL_OR_DROP
        if fills and np.any(compute(node, [np.full(first.shape, np.pi), *indices]) != np.pi):
            raise Declined("it fills in for indices that are out of range")

        def move(array: np.ndarray) -> np.ndarray:
            if compact(array).size == 1:
                return np.broadcast_to(array.flat[0], node.shape)
            return compute(node, [array.astype(float), *indices]).astype(array.dtype, copy=False)

        reshapes = op in ("reshape", "squeeze", "broadcast_in_dim", "transpose")
        vector = first.size == node.size and max(node.shape) == node.size == max(first.shape)
        if op == "broadcast_in_dim":  # lazily
            return _moved(forms[first], lambda array: MOVES[op](node, array), vector)
        return _moved(forms[first], move, reshapes and vector)
    if op == "reduce_sum" and len(node.params["axes"]) == 1:
        return _summed(forms[first], node.params["axes"][0])
    if op == "dot_general":
        return _dot(node, forms)
    if op == "select_n" and not first.varies and first.dtype == bool:
        chosen = np.broadcast_to(value_of(first), node.shape)
        other, picked = (_spread(forms[child], node) for child in node.inputs[1:])
        return _plus(_only_at(other, ~chosen), _only_at(picked, chosen))
    if op == "variable":
        raise Declined("each row has a parameter of its own")
    raise Declined(f"it applies `{op}` to rows")


def affine_form(output: Node) -> Affine:
    """The parts of a vector. Raises `Declined` if it is not affine in smaller arrays."""
    forms: dict[Node, Affine] = {}

    def is_source(node: Node) -> bool:
        return node.dtype is not None and (not node.varies or node.size < output.size)

    with np.errstate(all="ignore"):
        for node in ancestors([output], is_source):
            if node.dtype is None:
                raise Declined("it comes from a loop or a special function")
            if not node.varies:
                forms[node] = Affine([], [], value_of(node))
            elif node.dtype != np.float64:
                raise Declined("it is not in double precision throughout")
            elif is_source(node):
                one, zero = (np.broadcast_to(number, node.shape) for number in (_ONE, _ZERO))
                forms[node] = Affine([Lookup(node, numbered(node.shape), one)], [], zero)
            else:
                forms[node] = _form(node, forms)
                if len(forms[node].lookups) > _MOST_LOOKUPS:
                    raise Declined("it has too many parts")
    form = forms[output]
    arrays: list[Any] = [form.offset, *(part.weight for part in form.lookups)]
    if not all(np.isfinite(compact(array)).all() for array in arrays):
        raise Declined("its data are not all finite")
    return form


def predictors(outputs: Sequence[Node]) -> list[Node]:
    """The long vectors that are affine in short arrays, and hold a product with a matrix or a sum
    along rows. One ends where several operations read it, so that no two share any work."""
    counts, found = readers(outputs), dict[Node, bool]()
    for node in varying(outputs):
        long = [child for child in node.inputs if child.varies and child.size >= node.size]
        linear = (
            node.op in _SPELLINGS
            and (not long or is_linear(node, long))
            and node.size >= _FEWEST_ROWS
        )
        if linear and all(child in found and counts[child] == 1 for child in long):
            inner = [found.pop(child) for child in dict.fromkeys(long)]
            found[node] = any(inner) or node.op in ("dot_general", "reduce_sum")
    return [node for node, has_matrix in found.items() if has_matrix and node.ndim == 1]
