"""Checks of the data, made once at binding, in NumPy and in time linear in their size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from numpyro.distributions import constraints

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.indices import check_indices
from bayesjax.frontend.running import quote_line
from bayesjax.frontend.sites import Condition, Role, Term, Trace
from bayesjax.frontend.terms import holds
from bayesjax.graph.capture import body_of
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, ancestors, compact, owned, substitute, user_line, varying
from bayesjax.graph.program import frontier
from bayesjax.graph.repeats import evaluate_shared
from bayesjax.runtime.errors import DataError, ModelError

type Point = Mapping[Node, Any]

DROP = "Drop the row, fill it in, or hide it with `numpyro.handlers.mask`."


def check(trace: Trace, arguments: Arguments, points: Sequence[Point]) -> Trace:
    """Stop on bad data, trying the model at `points` where that is needed. Returns the trace with
    missing values that do not reach the density filled in, lest they reach its gradient."""
    observed = [t for t in trace.terms if t.role is Role.LIKELIHOOD]
    if observed and not any(term.elements.size for term in observed):
        raise DataError(f"There are no data: site '{observed[0].name}' observes an empty array.")
    for term in trace.terms:
        for condition in term.conditions:
            if not _varies(condition):
                check_condition(term, condition, arguments, {})
            elif condition.constraint is constraints.simplex:
                _check_sums(term, condition, points[-1])
    masks = {t.name: value_of(t.mask) for t in trace.terms if t.mask and not t.mask.varies}
    # Terms come first, so that a lookup which a mask covers is seen with that mask.
    outputs = [*((term.name, term.elements) for term in trace.terms), *trace.reported.items()]
    check_indices(outputs, arguments, masks, points[-1])
    # Times an infinite predictor, a coefficient of one sign merely makes a row certain.
    mirrored = {**points[-1], **{node: -points[-1][node] for node in trace.variables}}
    terms = [_without_gaps(term, arguments, [*points, mirrored]) for term in trace.terms]
    return replace(trace, terms=terms)


def check_simulation(terms: Sequence[Term], arguments: Arguments, point: Point) -> None:
    """Stop on data that would make nonsense of the sites that a simulation draws."""
    for term in terms:
        for condition in term.conditions:
            if not _varies(condition):
                check_condition(term, condition, arguments, {})
            elif (spoilt := _reached_by_gaps(condition.value, [point])[0]).any():
                raise _gap_error(term.name, condition.value, spoilt, arguments)


def _varies(condition: Condition) -> bool:
    return any(node.varies for node in jax.tree.leaves(condition))


def row_name(index: Sequence[int]) -> str:
    """Such as " in row 3", for a sentence."""
    if len(index) > 1:
        return f" at index ({', '.join(map(str, index))})"
    return f" in row {index[0]}" if index else ""


def first(flags: np.ndarray) -> tuple[int, ...]:
    """The index of the first true element."""
    return tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))


def _describe(constraint: Any, shape: tuple[int, ...], index: tuple[int, ...], point: Point) -> str:
    def bound(side: str) -> str:
        value = getattr(constraint, side)
        value = evaluate([value], point)[0] if isinstance(value, Node) else value
        return f"{np.broadcast_to(value, shape)[index]:g}"

    if constraint is constraints.boolean:
        return "0 or 1"
    if constraint is constraints.real:
        return "finite"
    if constraint is constraints.simplex:
        return "non-negative and sum to 1"
    low, high = hasattr(constraint, "lower_bound"), hasattr(constraint, "upper_bound")
    if constraint.event_dim or not (low or high):
        return f"in the set `{type(constraint).__name__.strip('_')}`"
    whole = "a whole number, " if constraint.is_discrete else ""
    if low and high:
        strictly = "strictly " if isinstance(constraint, constraints.open_interval) else ""
        return f"{whole}{strictly}between {bound('lower_bound')} and {bound('upper_bound')}"
    if high:
        return f"below {bound('upper_bound')}"
    inclusive = constraint.is_discrete or isinstance(constraint, constraints.greater_than_eq)
    return f"{whole}{'at least' if inclusive else 'above'} {bound('lower_bound')}"


def check_condition(term: Term, condition: Condition, arguments: Arguments, point: Point) -> None:
    """Raise if an observation is outside its support, or a distribution's parameter is invalid."""
    met, values = evaluate([holds(condition), condition.value], point)
    if compact(met).all():
        return
    index = first(~met)
    event = values.shape[values.ndim - condition.constraint.event_dim :]
    value = np.broadcast_to(values, met.shape + event)[index]
    shown = "NaN" if np.isnan(value).all() else np.array2string(np.asarray(value), threshold=8)
    place = row_name(index) + (f" (and {n} more)" if (n := int((~met).sum()) - 1) else "")
    if not np.isfinite(value).all():
        what = "observes" if condition.parameter is None else f"has a `{condition.parameter}` of"
        source = _source(arguments, index)
        raise DataError(f"Site '{term.name}' {what} {shown}{place}.{source} {DROP}")
    rule = _describe(condition.constraint, met.shape, index, point)
    if condition.parameter is None:
        raise DataError(
            f"Site '{term.name}' observes {shown}{place}, outside the support of "
            f"{condition.distribution}: values must be {rule}. Correct the data, or choose a "
            "distribution that allows them."
        )
    raise (ModelError if condition.value.varies or not index else DataError)(
        f"Site '{term.name}' gives {condition.distribution} an invalid `{condition.parameter}`: "
        f"{shown}{place}, where it must be {rule}. Correct it, or the data that it comes from."
    )


def _check_sums(term: Term, condition: Condition, point: Point) -> None:
    sums = evaluate_shared([condition.value], point)[0].sum(axis=-1)
    wrong = np.abs(sums - 1) > 1e-6  # NumPyro's tolerance
    if wrong.any() and condition.mask is None:
        raise ModelError(
            f"Site '{term.name}' gives {condition.distribution} `{condition.parameter}` that sum "
            f"to {sums[first(wrong)]:g}{row_name(first(wrong))}, not to 1. Normalise them, or "
            "pass `logits`."
        )


def _source(arguments: Arguments, index: tuple[int, ...]) -> str:
    """A sentence naming an argument that is not finite, in this row if possible."""
    found = []
    for name, array in arguments.arrays():
        bad = ~np.isfinite(array)
        if bad.any():
            in_row = bool(index and bad.ndim and index[0] < len(bad) and bad[index[0]].any())
            where = (index[0], *first(bad[index[0]])) if in_row else first(bad)
            shown = "missing (NaN)" if np.isnan(array[where]) else array[where]
            found.append((in_row, f" `{name}` is {shown}{row_name(where)}."))
    return max(found, key=lambda pair: pair[0])[1] if found else ""


def _is_suspect(node: Node) -> bool:
    if not isinstance(node.dtype, np.dtype) or node.dtype.kind != "f":
        return False
    values = compact(value_of(node))
    # A lone infinity is an open bound, or the value of an excluded case.
    return math.isnan(values.item()) if values.size == 1 else has_gaps(values)


@np.errstate(all="ignore")
def has_gaps(values: np.ndarray) -> bool:
    """Whether anything is NaN or infinite, at the speed of a dot product if nothing is."""
    flat = values.ravel("K")
    return flat.dtype.kind == "f" and not np.isfinite(flat @ flat) and not np.isfinite(flat).all()


def _tested_in_bodies(outputs: Sequence[Node], outer: Mapping[Node, Node]) -> set[Node]:
    """The data in which a loop or a conditional looks for missing values itself, as a Kalman filter
    does to skip them. `outer` gives what the variables of an enclosing body stand for."""
    found: set[Node] = set()
    for node in varying(outputs):
        is_test = node.op == "is_finite" or (node.op == "ne" and len(set(node.inputs)) == 1)
        if is_test:
            read = [n for n in ancestors([node]) if not n.inputs and n.dtype == np.float64]
            sources = {outer.get(n, n) for n in read}
            found |= set() if any(n.varies for n in sources) else sources
        if body := body_of(node):
            for part in body.branches or [body]:
                operands = {inner: outer.get(n, n) for inner, n in part.operands.items()}
                found |= _tested_in_bodies(part.outputs, operands)
    return found


def _reached_by_gaps(output: Node, points: Sequence[Point]) -> tuple[np.ndarray, dict[Node, Node]]:
    """Which elements of a node missing or infinite data spoil, and fillings for the missing."""
    suspects = [node for node in frontier([output]) if _is_suspect(node)]
    spoilt = np.zeros((), bool)
    if not suspects:
        return spoilt, {}
    tested = _tested_in_bodies([output], {})
    filled = {
        n: owned(np.where(np.isnan(n.value), 1.0, n.value)) for n in suspects if n not in tested
    }
    finite = {n: owned(np.where(np.isfinite(n.value), n.value, 1.0)) for n in suspects}
    versions = [output, *substitute([output], filled), *substitute([output], finite)]
    for point in points:
        as_is, without_nan, without_either = evaluate_shared(versions, point)
        spoilt = spoilt | ((as_is != without_nan) & ~np.isnan(without_nan))
        spoilt = spoilt | (~np.isfinite(as_is) & np.isfinite(without_either))
    return spoilt, filled


def _gap_error(name: str, node: Node, spoilt: np.ndarray, arguments: Arguments) -> DataError:
    """The error for a site that missing or infinite data reach."""
    source = _source(arguments, first(spoilt))
    lines = [user_line(n) for n in frontier([node]) if _is_suspect(n)]
    if not source and lines and lines[0]:
        source = f" The value is computed from the data at {quote_line(*lines[0])}."
    place = row_name(first(spoilt))
    return DataError(f"NaN or infinite data reach site '{name}'{place}.{source} {DROP}")


def _without_gaps(term: Term, arguments: Arguments, points: Sequence[Point]) -> Term:
    spoilt, filled = _reached_by_gaps(term.elements, points)
    if spoilt.any():
        raise _gap_error(term.name, term.elements, spoilt, arguments)
    if not filled:
        return term
    nodes, treedef = jax.tree.flatten(term)
    return jax.tree.unflatten(treedef, substitute(nodes, filled))
