"""Exact logs of the probabilities that a model builds by hand from distribution functions.

`1 - cdf(x)` and `cdf(b) - cdf(a)` round to zero for a far row, which then walls the posterior in.
Models write censoring, truncation and ordinal likelihoods that way. Where the graph shows such a
probability, its log is taken from the arguments of the distribution functions instead. Those are
the Normal's and the logistic, to which every other is brought by way of its log odds.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesjax.families.chances import log_between, log_tails
from bayesjax.families.densities import LOG_LINKS, of_category
from bayesjax.frontend.sites import Term
from bayesjax.graph.capture import apply, broadcast
from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.mapping import Static
from bayesjax.graph.nodes import Node, ancestors, compact, owned, substitute
from bayesjax.graph.ranges import bounds
from bayesjax.graph.special import log_complement

# For each operation that only picks elements, the operands that it picks from.
_PICKS = dict.fromkeys([*MOVES, "pad"], slice(None))
_PICKS |= {"gather": slice(1), "dynamic_slice": slice(1), "select_n": slice(1, None)}
_PICKS |= {"scatter": slice(0, 3, 2), "dynamic_update_slice": slice(2)}
# Operations of linear predictors, which their parameters and operands determine.
_PLAIN = {"add", "sub", "mul", "div", "neg", "exp", "dot_general", "gather", "broadcast_in_dim"}
_PLAIN |= {"slice", "squeeze", "reshape"}


class Chance(NamedTuple):
    """`link(upper) - link(lower)`. Zeros and ones have no link, and infinite arguments."""

    link: str | None
    upper: Node
    lower: Node | None = None


class _Scaled(NamedTuple):
    """`offset + scale * chance`, with a positive scale."""

    chance: Chance
    offset: float = 0.0
    scale: float = 1.0


def _exp_log_odds(x: Any) -> Any:
    return x - log_complement(x)


def _gamma_log_odds(shape: Any, x: Any) -> Any:
    return jnp.subtract(*log_tails(dist.Gamma(shape, validate_args=False), x))


def _beta_log_odds(a: Any, b: Any, x: Any) -> Any:
    return jnp.subtract(*log_tails(dist.Beta(a, b, validate_args=False), x))


# Each of these operations is `offset + scale * link(argument(*operands))`.
_SPELLINGS: dict[str, tuple[float, float, str, Callable[..., Any] | None]] = {
    "logistic": (0, 1, "logistic", None),
    "ndtr": (0, 1, "ndtr", None),
    "erf": (-1, 2, "ndtr", lambda x: np.sqrt(2) * x),
    "erfc": (2, -2, "ndtr", lambda x: np.sqrt(2) * x),
    "tanh": (-1, 2, "logistic", lambda x: 2 * x),
    "exp": (0, 1, "logistic", _exp_log_odds),
    "expm1": (-1, 1, "logistic", _exp_log_odds),
    "igamma": (0, 1, "logistic", _gamma_log_odds),
    "igammac": (1, -1, "logistic", _gamma_log_odds),
    "regularized_incomplete_beta": (0, 1, "logistic", _beta_log_odds),
    "incomplete_beta": (0, 1, "logistic", _beta_log_odds),
}


def _number(node: Node) -> float | None:
    """The value of data that are the same in every element."""
    values = np.empty(0) if node.varies else compact(value_of(node))
    return float(values.item()) if values.size == 1 else None


def _certain(node: Node) -> _Scaled | None:
    values = compact(value_of(node))
    if not np.all((values == 0) | (values == 1)):
        return None
    arguments = np.broadcast_to(np.where(values, np.inf, -np.inf), node.shape)
    return _Scaled(Chance(None, owned(arguments)))


def _rescaled(part: _Scaled, offset: float, scale: float) -> _Scaled:
    """`offset + scale * part`."""
    (link, upper, lower), offset = part.chance, offset + scale * part.offset
    if (scale := scale * part.scale) >= 0:
        return _Scaled(part.chance, offset, scale)
    if lower is not None:
        return _Scaled(Chance(link, lower, upper), offset, -scale)
    return _Scaled(Chance(link, apply(jnp.negative, upper)), offset + scale, -scale)


def _is_same(first: Node, second: Node) -> bool:
    """Whether two nodes are one expression, written twice."""
    pairs, seen = [(first, second)], set()
    while pairs:
        a, b = pair = pairs.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if not (a.varies or b.varies):
            if not np.array_equal(value_of(a), value_of(b), equal_nan=True):
                return False
        elif a.op == b.op and a.op in _PLAIN and a.params == b.params:
            pairs += zip(a.inputs, b.inputs)
        else:
            return False
    return True


def _sigmoid(top: Node, bottom: Node) -> _Scaled | None:
    """`1 / (1 + exp(x))` or `exp(x) / (1 + exp(x))`."""
    if bottom.op != "add":
        return None
    one, odds = sorted(bottom.inputs, key=lambda node: node.varies)
    if odds.op != "exp" or _number(one) != 1:
        return None
    share = _Scaled(Chance("logistic", odds.inputs[0]))
    if _is_same(top, odds):
        return share
    return _rescaled(share, 1, -1) if _number(top) == 1 else None


def _spelled(node: Node) -> _Scaled | None:
    """One operation as a link. An exponential is one only if it cannot exceed 1."""
    if node.op == "div":
        return _sigmoid(*node.inputs)
    if node.op not in _SPELLINGS:
        return None
    offset, scale, link, argument = _SPELLINGS[node.op]
    if argument is _exp_log_odds and bounds(node.inputs[0])[1] > 0:
        return None
    if any(not shape.varies and bounds(shape)[0] <= 0 for shape in node.inputs[:-1]):
        return None  # A shape of zero, as for "at least no events", has no distribution.
    upper = apply(argument, *node.inputs) if argument else node.inputs[0]
    return _rescaled(_Scaled(Chance(link, upper)), offset, scale)


def _is_affine(node: Node) -> bool:
    """Whether an operation shifts or scales its one operand that varies."""
    if node.op in ("add", "sub", "mul"):
        return not all(child.varies for child in node.inputs)
    return node.op == "neg" or (node.op == "div" and not node.inputs[1].varies)


def _affine(node: Node, part: _Scaled) -> _Scaled | None:
    if node.op == "neg":
        return _rescaled(part, 0, -1)
    is_first = node.inputs[0].varies
    if not (number := _number(node.inputs[is_first])):
        return None
    if node.op == "sub":
        return _rescaled(part, -number, 1) if is_first else _rescaled(part, number, -1)
    if node.op == "add":
        return _rescaled(part, number, 1)
    return _rescaled(part, 0, number if node.op == "mul" else 1 / number)


def _combined(node: Node, parts: list[_Scaled]) -> _Scaled | None:
    """A difference of two parts, or elements picked from several."""
    chances, offsets, scales = zip(*parts)
    links = {chance.link for chance in chances} - {None}
    if len(links) != 1 or len(set(offsets)) > 1 or len(set(scales)) > 1:
        return None
    link, is_plain = links.pop(), all(chance.lower is None for chance in chances)
    if node.op == "sub":
        difference = Chance(link, *(chance.upper for chance in chances))
        return _Scaled(difference, 0, scales[0]) if is_plain else None

    def picked(nodes: list[Node]) -> Node:
        inputs = list(node.inputs)
        inputs[_PICKS[node.op]] = nodes
        return node.with_inputs(inputs)

    lowers = [c.lower or owned(np.broadcast_to(-np.inf, c.upper.shape)) for c in chances]
    upper = picked([chance.upper for chance in chances])
    return _Scaled(Chance(link, upper, None if is_plain else picked(lowers)), offsets[0], scales[0])


def as_chance(output: Node) -> Chance | None:
    """The node as values of one link, or differences of them, if that is what it is."""

    def is_leaf(node: Node) -> bool:
        return not (node.varies and (node.op in _PICKS or node.op == "sub" or _is_affine(node)))

    def read(node: Node) -> _Scaled | None:
        if is_leaf(node):
            return _spelled(node)
        operands = node.inputs[_PICKS.get(node.op, slice(None))]
        known: list[Any] = [found.get(child) for child in operands if child.varies]
        if not known or None in known:
            return None
        if _is_affine(node) and (scaled := _affine(node, known[0])):
            return scaled
        if node.op != "sub" and node.op not in _PICKS:
            return None
        parts: list[Any] = [found[child] if child.varies else _certain(child) for child in operands]
        return None if None in parts else _combined(node, parts)

    if output.op in _SPELLINGS.keys() - LOG_LINKS.keys():  # Alone, these lose no digits.
        return None
    found: dict[Node, Any] = {}
    for node in ancestors([output], is_leaf):
        if node.varies and node.dtype == np.float64 and (scaled := read(node)):
            link, upper, lower = scaled.chance
            upper, lower = broadcast(upper, node.shape), lower and broadcast(lower, node.shape)
            found[node] = scaled._replace(chance=Chance(link, upper, lower))
    whole = found.get(output)
    return whole.chance if whole and (whole.offset, whole.scale) == (0, 1) else None


def _log(link: str | None, upper: Any, lower: Any) -> Any:
    standard = dist.Normal if link == "ndtr" else dist.Logistic
    return log_between(standard(validate_args=False), lower, upper)


def _ordinal(link: str | None, upper: Any, lower: Any, value: Any, mask: Any, scale: Any) -> Any:
    """The elements of a Categorical term."""
    value = (value if mask is None else jnp.where(mask, value, 0)).astype(int)
    log_prob = _log(link, of_category(upper, value), of_category(lower, value))
    log_prob = log_prob if mask is None else jnp.where(mask, log_prob, 0.0)
    return log_prob if scale is None else scale * log_prob


def _log_of(chance: Chance | None) -> Node | None:
    return chance and apply(Static(_log, chance.link), chance.upper, chance.lower)


def _log_of_factors(node: Node) -> Node | None:
    """The log of a product or a ratio of chances, such as survival given late entry."""
    if node.op not in ("mul", "div") or not (first := as_chance(node.inputs[0])):
        return None
    if not (second := as_chance(node.inputs[1])) or (first.lower and second.lower):
        return None  # Two differences could both be negative.
    return apply(jnp.add if node.op == "mul" else jnp.subtract, _log_of(first), _log_of(second))


def _exact_log(node: Node) -> Node | None:
    if node.op == "log":
        return _log_of(as_chance(node.inputs[0])) or _log_of_factors(node.inputs[0])
    if node.op == "log1p" and node.inputs[0].op == "neg":
        return _log_of(as_chance(apply(jnp.subtract, 1.0, node.inputs[0].inputs[0])))
    return None


def with_exact_logs(term: Term) -> Node:
    """The elements of a traced term."""
    if term.distribution == "CategoricalProbs" and (probs := term.arguments.get("probs")):
        chance = as_chance(probs)
        if chance and chance.lower:
            formula = Static(_ordinal, chance.link)
            elements = apply(formula, chance.upper, chance.lower, term.value, term.mask, term.scale)
            return broadcast(elements, term.elements.shape)
    given = {term.value, *(node for name, node in term.arguments.items() if name != "logits")}
    nodes = ancestors([term.elements], lambda node: not node.varies or node in given)
    exact = {node: new for node in nodes if node not in given and (new := _exact_log(node))}
    return substitute([term.elements], exact)[0] if exact else term.elements
