"""Sort the factors of a product: single numbers, data, exponentials and the rest.

The numbers then multiply the rows once, or leave the sum over them altogether. The data are
multiplied ahead of time, and the exponentials become one.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from jax import lax

from bayesjax.compiler.passes import Pass
from bayesjax.graph.building import literal, op, readers, spread
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, compact, rewrite

_FEWEST = 8  # elements
# Data that are further than this from 1 stay where they are, since their products could overflow.
_MODERATE = 1e30


class _Product(NamedTuple):
    """`number * data * exp(exponent) * rest`, of those that there are."""

    number: Node | None = None
    data: Node | None = None
    exponent: Node | None = None
    rest: Node | None = None

    def whole(self) -> Node:
        factors = [self.rest, self.exponent and op(lax.exp, self.exponent), self.data, self.number]
        return reduce(partial(op, lax.mul), filter(None, factors))


def _is_moderate(node: Node) -> bool:
    sizes = np.abs(compact(value_of(node)))
    return bool(np.all((sizes < _MODERATE) & ((sizes > 1 / _MODERATE) | (sizes == 0))))


def _factor(node: Node) -> _Product:
    if not (node.varies or _is_moderate(node)):
        return _Product(rest=node)
    if not node.ndim:
        return _Product(number=node)
    return _Product(rest=node) if node.varies else _Product(data=node)


def _times(left: _Product, right: _Product) -> _Product:
    ways = lax.mul, lax.mul, lax.add, lax.mul
    return _Product(*(op(f, a, b) if a and b else a or b for f, a, b in zip(ways, left, right)))


def _over(left: _Product, right: _Product) -> _Product:
    exponent = right.exponent and op(lax.neg, right.exponent)
    number, data = (x and op(lax.div, 1.0, x) for x in right[:2])
    rest = op(lax.div, left.rest or 1.0, right.rest) if right.rest else left.rest
    return _times(left._replace(rest=rest), _Product(number, data, exponent))


def _raised(base: _Product, power: int) -> _Product:
    if base.exponent and base.rest:  # One may be huge where the other is tiny.
        base = base._replace(exponent=None, rest=_Product(None, None, *base[2:]).whole())
    number, data, rest = (x and op(lax.integer_pow, x, y=power) for x in (*base[:2], base.rest))
    return _Product(number, data, base.exponent and op(lax.mul, float(power), base.exponent), rest)


class Products(Pass):
    """A factor that something else reads too stays whole."""

    name = "sorting of products"

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        counts, known = readers(outputs), dict[Node, _Product]()

        def rule(original: Node, node: Node) -> Node | None:
            if not node.varies or node.dtype != np.float64 or node.size < _FEWEST:
                return None
            if node.op == "exp":
                known[original] = _Product(exponent=node.inputs[0])
            if node.op not in ("mul", "div", "neg", "square", "integer_pow"):
                return None
            first, *others = (
                known[old] if old in known and counts[old] == 1 else _factor(new)
                for old, new in zip(original.inputs, node.inputs)
            )
            if node.op == "neg":
                found = _times(first, _Product(literal(-1)))
            elif node.op == "div":
                found = _over(first, others[0])
            elif node.op == "mul" and node.inputs[0] is not node.inputs[1]:
                found = _times(first, others[0])
            elif abs(power := node.params.get("y", 2)) in (1, 2):
                found = _raised(first, power)
            else:
                return None
            known[original] = found
            is_plain = node.op == "neg" and first.rest is node.inputs[0]
            return None if is_plain else spread(found.whole(), node.shape)

        return rewrite(outputs, rule)
