"""Exact logs of the probabilities that a model builds by hand from distribution functions.

`1 - cdf(x)` and `cdf(b) - cdf(a)` round to zero for a far row, which then walls the posterior in.
Models write censoring, truncation and ordinal likelihoods that way. Where the graph shows such a
probability, its log is taken from the arguments of the distribution functions instead. Those are
the Normal's and the logistic, which the `cdf` of most families ends in.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesjax.families.chances import log_between
from bayesjax.families.densities import LOG_LINKS, of_category
from bayesjax.frontend.sites import Term
from bayesjax.graph.capture import apply, broadcast
from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.nodes import Node, ancestors, compact, owned, substitute

# For each operation that only picks elements, the operands that it picks from.
_PICKS = dict.fromkeys([*MOVES, "pad"], slice(None))
_PICKS |= {"gather": slice(1), "dynamic_slice": slice(1), "select_n": slice(1, None)}


class Chance(NamedTuple):
    """`link(upper) - link(lower)`. Zeros and ones have no link, and infinite arguments."""

    link: str | None
    upper: Node
    lower: Node | None = None


def _certain(node: Node) -> Chance | None:
    values = compact(value_of(node))
    if not np.all((values == 0) | (values == 1)):
        return None
    return Chance(None, owned(np.broadcast_to(np.where(values, np.inf, -np.inf), node.shape)))


def _complement(chance: Chance | None) -> Chance | None:
    """Both links are symmetric about zero."""
    if chance is None or chance.lower is not None:
        return None
    return Chance(chance.link, apply(jnp.negative, chance.upper))


def _difference(node: Node, link: str, left: Chance, right: Chance) -> Chance | None:
    if left.lower is not None or right.lower is not None:
        return None
    upper, lower = broadcast(left.upper, node.shape), broadcast(right.upper, node.shape)
    if left.link is None and np.all(compact(value_of(left.upper)) == np.inf):
        return _complement(Chance(link, lower))
    return Chance(link, upper, lower)


def _picked(node: Node, link: str, parts: list[Chance]) -> Chance:
    def picked(nodes: list[Node]) -> Node:
        inputs = list(node.inputs)
        inputs[_PICKS[node.op]] = nodes
        return node.with_inputs(inputs)

    upper = picked([part.upper for part in parts])
    if all(part.lower is None for part in parts):
        return Chance(link, upper)
    lowers = [part.lower or owned(np.broadcast_to(-np.inf, part.upper.shape)) for part in parts]
    return Chance(link, upper, picked(lowers))


def as_chance(output: Node) -> Chance | None:
    """The node as values of one link, or differences of them, if that is what it is."""

    def is_leaf(node: Node) -> bool:
        return not node.varies or (node.op not in _PICKS and node.op != "sub")

    if not output.varies or output.dtype != np.float64:
        return None
    nodes = ancestors([output], is_leaf)
    links = {node.op for node in nodes if node.varies and node.op in LOG_LINKS}
    if len(links) != 1:
        return None
    link, found = links.pop(), dict[Node, Any]()
    for node in (node for node in nodes if node.dtype == np.float64):
        if is_leaf(node):
            own = Chance(link, node.inputs[0]) if node.op == link else None
            found[node] = own if node.varies else _certain(node)
        elif None in (parts := [found[n] for n in node.inputs[_PICKS.get(node.op, slice(None))]]):
            found[node] = None
        elif node.op == "sub":
            found[node] = _difference(node, link, *parts)
        else:
            found[node] = _picked(node, link, parts)
    return found[output]


@dataclass(frozen=True)
class _Log:
    link: Any

    def __call__(self, upper: Any, lower: Any) -> Any:
        standard = dist.Normal if self.link == "ndtr" else dist.Logistic
        return log_between(standard(validate_args=False), lower, upper)


@dataclass(frozen=True)
class _Ordinal:
    """The elements of a Categorical term."""

    link: Any

    def __call__(self, upper: Any, lower: Any, value: Any, mask: Any, scale: Any) -> Any:
        value = (value if mask is None else jnp.where(mask, value, 0)).astype(int)
        log_prob = _Log(self.link)(of_category(upper, value), of_category(lower, value))
        log_prob = log_prob if mask is None else jnp.where(mask, log_prob, 0.0)
        return log_prob if scale is None else scale * log_prob


def _exact_log(node: Node) -> Node | None:
    if node.op == "log":
        chance = as_chance(node.inputs[0])
    elif node.op == "log1p" and node.inputs[0].op == "neg":
        chance = _complement(as_chance(node.inputs[0].inputs[0]))
    else:
        return None
    return chance and apply(_Log(chance.link), chance.upper, chance.lower)


def with_exact_logs(term: Term) -> Node:
    """The elements of a traced term."""
    if term.distribution == "CategoricalProbs" and (probs := term.arguments.get("probs")):
        chance = as_chance(probs)
        if chance and chance.lower:
            elements = apply(_Ordinal(chance.link), *chance[1:], term.value, term.mask, term.scale)
            return broadcast(elements, term.elements.shape)
    given = {term.value, *term.arguments.values()}
    nodes = ancestors([term.elements], lambda node: not node.varies or node in given)
    exact = {node: new for node in nodes if node not in given and (new := _exact_log(node))}
    return substitute([term.elements], exact)[0] if exact else term.elements
