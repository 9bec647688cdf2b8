"""From a sample site to its term of the log density.

Common families are recorded by name and parameters, which lets the compiler rewrite them and
spares tracing their formulas at every binding. Any other distribution is traced as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from bayesjax.families import Recorded, copied, exact, family_of, own_family
from bayesjax.families.chances import interior
from bayesjax.families.densities import linked_trials
from bayesjax.frontend.links import as_chance, with_exact_logs
from bayesjax.frontend.sites import Condition, Role, Term
from bayesjax.graph.capture import apply
from bayesjax.graph.fractions import FRACTIONS, GREATEST_SHAPE, LEAST_SHAPE
from bayesjax.graph.nodes import Node, ancestors, rewrite
from bayesjax.graph.ranges import bounds
from bayesjax.graph.special import SPECIAL
from bayesjax.runtime.errors import DataError, ModelError, warn


def _normal_mixture(loc: Any, scale: Any, validate_args: bool, **weights: Any) -> Any:
    mixing = dist.Categorical(**weights, validate_args=validate_args)
    parts = dist.Normal(loc, scale, validate_args=validate_args)
    return dist.MixtureSameFamily(mixing, parts, validate_args=validate_args)


def base_constraint(constraint: Any) -> Any:
    """A constraint without the wrapper that groups its elements into events. A distribution that
    declares no support has the real line."""
    return getattr(constraint, "base_constraint", constraint or constraints.real)


def unwrap(fn: Any) -> tuple[Any, Any, int]:
    """The distribution inside any expanding, masking and `to_event`; the mask along its batch
    axes, which is None if there is none; and the number of those axes that became event axes."""
    masks, event_dims = [], 0
    while type(fn) in (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution):
        if type(fn) is dist.Independent:
            event_dims += fn.reinterpreted_batch_ndims
        elif type(fn) is dist.MaskedDistribution and fn._mask is not True:
            masks.append((fn._mask, event_dims))
        fn = fn.base_dist
    combined: Any = None
    for mask, outside in masks:
        if mask is False:
            return fn, False, event_dims
        mask = mask.reshape(mask.shape + (1,) * (event_dims - outside))
        combined = mask if combined is None else jnp.logical_and(combined, mask)
    return fn, combined, event_dims


def _nested(fn: Any) -> Iterator[Any]:
    for value in vars(fn).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, dist.Distribution):
                yield item
                yield from _nested(item)


def _validating(base: Any, stacked: bool) -> Any:
    """A copy whose parts give minus infinity outside their supports, as mixtures and transformed
    distributions rely on them to. Its own support is among the term's conditions."""

    def validate(part: Any) -> None:
        part._validate_args = base_constraint(part.support) is not constraints.real

    new = copied(base, validate)
    new._validate_args &= stacked
    return new


def _check_shapes(site: dict[str, Any]) -> None:
    """Refuse to count one observation many times, unless a plate says that this is meant."""
    observed, expected = np.shape(site["value"]), site["fn"].shape()
    advice = "Give them the same shape: `ravel()` turns a column (n, 1) into a vector (n,)."
    both = f"Site '{site['name']}' observes shape {observed}, and its distribution has {expected}"
    try:
        shape = np.broadcast_shapes(observed, expected)
    except ValueError:
        raise DataError(f"{both}. {advice}") from None
    padded = (1,) * (len(shape) - len(observed)) + observed
    rank = len(shape) - site["fn"].event_dim
    planned = {rank + frame.dim for frame in site["cond_indep_stack"]}
    repeated = [axis for axis, size in enumerate(shape) if size > padded[axis]]
    batch_axes = {axis for axis, size in enumerate(shape[:rank]) if size > 1}
    meant = np.prod(observed) > 1 and planned >= batch_axes | {*repeated}
    if observed and repeated and not meant:
        raise DataError(
            f"{both}, so {np.prod(observed)} observations would give {np.prod(shape)} terms. "
            f"{advice} If the repetition is meant, broadcast the observations yourself."
        )


def _is_known(site: dict[str, Any], base: Any) -> bool:
    where = Recorded.ALWAYS if "_control_flow_done" in site else Recorded.OUTSIDE_SCANS
    return own_family(base).recorded in (Recorded.ALWAYS, where)


def conditions(site: dict[str, Any], base: Any, mask: Any) -> list[Condition]:
    """What must hold of a site's observations, and of the parameters of its distribution."""
    found: list[tuple[str | None, Any, Any, Any]] = []
    plain = _is_known(site, base)
    stacked = site.get("_control_flow_done", False) and not plain
    inner = [] if plain or stacked or mask is not None else list(_nested(base))
    for fn in [] if stacked else [base, *inner]:
        for name, value in fn.get_args().items():
            open_ended = name in ("low", "high")  # where infinity is a sound value
            if value is None or open_ended or constraints.is_dependent(fn.arg_constraints[name]):
                continue
            found.append((name, fn, fn.arg_constraints[name], value))
    for name, constraint in base.arg_constraints.items() if stacked else ():
        if constraint is constraints.boolean:  # Other bad parameters give NaN, and so are caught.
            found.append((name, base, constraint, base.get_args()[name]))
    family = own_family(base)
    if site["is_observed"] and not stacked:
        observed = family.checked(base, site["value"]) if family.checked else site["value"]
        found.append((None, base, family.observable or base.support, observed))
    kept = []
    for name, fn, constraint, value in found:
        constraint = base_constraint(constraint)
        by_row = type(base) is dist.CategoricalProbs and name == "probs"
        aligned = fn is base and (by_row or base.event_dim == constraint.event_dim)
        if constraint.event_dim <= np.ndim(value) and (aligned or mask is None):
            kept.append(Condition(name, type(fn).__name__, constraint, value, mask, aligned))
    if site["is_observed"] and family.width:
        width, name = family.width(base, site["value"]), type(base).__name__
        kept.append(Condition("width", name, constraints.nonnegative, width, mask, True))
    return kept


def _check_site(site: dict[str, Any], base: Any) -> None:
    """Refuse observations that cannot be read, and unknowns that cannot be explored."""
    name, value = site["name"], site["value"]
    if site["is_observed"]:
        is_text = np.dtype(getattr(value, "dtype", float)).kind in "OSUM"
        if is_text or isinstance(value, list | tuple | str):
            raise DataError(
                f"Site '{name}' observes values that are not numbers in one array. Pass codes for "
                "labels, and rows of equal length."
            )
        return _check_shapes(site)
    for part in [base, *_nested(base)]:
        if family_of(type(part)).has_atom and not base.support.is_discrete:
            raise ModelError(
                f"Site '{name}' is continuous, but {type(part).__name__} gives one of its values a "
                "chance of its own, which no search or sampler would find. Use `deterministic` for "
                "a fixed value, and a Bernoulli site times a continuous one for a possible zero."
            )


def _scale(site: dict[str, Any], shape: tuple[int, ...], event_dims: int) -> Any:
    """A site's weights, along the axes of its elements."""
    scale = site["scale"]
    if scale is None or not np.ndim(scale):
        return scale
    scale = jnp.reshape(scale, np.shape(scale) + (1,) * event_dims)
    if np.prod(np.broadcast_shapes(scale.shape, shape)) > np.prod(shape):
        raise DataError(
            f"Site '{site['name']}' has shape {shape} but is scaled by weights of shape "
            f"{scale.shape}, which would multiply its terms. Give the weights its shape, as with "
            "`ravel()`."
        )
    return scale


def _recorded(site: dict[str, Any], base: Any) -> tuple[str, dict[str, Any]] | None:
    """The family and parameters of a site whose formula need not be traced."""
    if _is_known(site, base):
        return type(base).__name__, base.get_args()
    if "_control_flow_done" in site:
        return None
    if type(base) is dist.MultivariateNormal:
        return "MultivariateNormal", {"loc": base.loc, "scale_tril": base.scale_tril}
    if type(base) is dist.MixtureSameFamily and type(base.component_distribution) is dist.Normal:
        parts = base.component_distribution.get_args() | base.mixing_distribution.get_args()
        return "NormalMixture", parts
    return None


def _unmasked(log_prob: Any, base: Any, value: Any, mask: Any, shape: tuple[int, ...]) -> Any:
    """`log_prob(value)` in this shape, and zero where masked. A masked row may hold anything, so it
    is computed at a harmless value. NumPyro's is the middle of an interval, which may be open."""
    if mask is None:
        return jnp.broadcast_to(log_prob(value), shape)
    with contextlib.suppress(NotImplementedError):
        rows = jnp.broadcast_to(value, shape + base.event_shape)
        is_interval = isinstance(base.support, constraints.interval)
        harmless = interior(base) if is_interval else base.support.feasible_like(rows)
        value = jnp.where(mask.reshape(mask.shape + (1,) * base.event_dim), rows, harmless)
    return jnp.broadcast_to(jnp.where(mask, log_prob(value), 0.0), shape)


def _traced(site: dict[str, Any], base: Any, mask: Any, shape: tuple[int, ...]) -> Any:
    """A site's elements, from its distribution's own `log_prob`."""
    value = site["value"]
    is_float = np.dtype(jnp.result_type(value)).kind == "f"
    is_index = not is_float or isinstance(base.support, constraints.integer_interval)
    base = _validating(base, "_control_flow_done" in site and type(base) is not dist.Unit)
    dtype = jnp.int64 if is_index and base_constraint(base.support).is_discrete else jnp.float64
    value = jnp.asarray(value) if jnp.iscomplexobj(value) else jnp.asarray(value).astype(dtype)
    try:
        return _unmasked(base.log_prob, base, value, mask, shape).astype(float)
    except NotImplementedError as error:
        reason = str(error) or f"{type(base).__name__}, or a part of it, has no `log_prob`"
        raise ModelError(
            f"Site '{site['name']}' has no density: {reason}. Choose another distribution, or "
            "write the log density with `numpyro.factor`."
        ) from None


def describe(site: dict[str, Any], role: Role) -> Term:
    """A site's term, with traced arrays where `finish` will find nodes."""
    name, fn, value = site["name"], site["fn"], site["value"]
    base, mask, event_dims = unwrap(fn)
    base, is_factor = exact(base), type(base) is dist.Unit
    if not is_factor:
        _check_site(site, base)
    batch = np.shape(value)[: max(np.ndim(value) - base.event_dim, 0)]
    shape = np.broadcast_shapes(batch, fn.shape()[: len(fn.shape()) - base.event_dim])
    scale = _scale(site, shape, event_dims)
    if is_factor and len(shape) == 2 and shape[0] == shape[1] > 5:
        warn(
            f"The factor '{name}' has shape {shape}, as a column (n, 1) against a vector (n,) "
            "would give. If every pair is meant to count, sum them in the model."
        )
    zeros: Any = np.broadcast_to(0.0, shape)
    term = Term(name, role, zeros, event_dims, is_factor, value=value)
    if mask is False or (type(base) is dist.ImproperUniform and not site["is_observed"]):
        return term if site["is_observed"] else replace(term, role=Role.IMPROPER)
    term = replace(term, mask=mask, scale=scale)
    if not is_factor:
        term = replace(term, conditions=conditions(site, base, mask))
        readable = _is_known(site, base) or "_control_flow_done" not in site
        given = base.get_args() if readable else {}
        arguments = {name: array for name, array in given.items() if array is not None}
        term = replace(term, distribution=type(base).__name__, arguments=arguments)
    if recorded := _recorded(site, base):
        return replace(term, family=recorded[0], parameters=recorded[1])
    elements = _traced(site, base, mask, shape)
    return replace(term, elements=elements if scale is None else scale * elements)


jax.tree_util.register_dataclass(
    Condition, ["constraint", "value", "mask"], ["parameter", "distribution", "aligned"]
)
jax.tree_util.register_dataclass(
    Term,
    ["elements", "parameters", "value", "mask", "scale", "conditions", "margins", "arguments"],
    ["name", "role", "event_dims", "is_factor", "family", "distribution"],
)


def _without_checks(fn: Any) -> None:
    fn._validate_args = False


@dataclass(frozen=True)
class _Formula:
    """The elements of a term of a known family."""

    family: str
    shape: tuple[int, ...]
    link: str | None = None  # of `probs`, in which case `parameters` has their "predictor" too

    def __call__(self, parameters: dict[str, Any], value: Any, mask: Any, scale: Any) -> Any:
        floats = {name: array.astype(float) for name, array in parameters.items()}
        predictor = floats.pop("predictor", None)
        build = _normal_mixture if self.family == "NormalMixture" else getattr(dist, self.family)
        base = copied(exact(build(**floats, validate_args=False)), _without_checks)
        formula = partial(own_family(base).site_log_prob or type(base).log_prob, base)
        if self.link:
            formula = partial(linked_trials, self.link, predictor, floats.get("total_count"))
        log_prob = _unmasked(formula, base, value.astype(float), mask, self.shape)
        return log_prob if scale is None else scale * log_prob


def _written_out(term: Term) -> Node:
    formula, parameters = _Formula(str(term.family), term.elements.shape), dict(term.parameters)
    has_trials = "probs" in parameters and term.family != "NormalMixture"
    if has_trials and (chance := as_chance(parameters["probs"])) and not chance.lower:
        formula, parameters["predictor"] = replace(formula, link=chance.link), chance.upper
    return apply(formula, parameters, term.value, term.mask, term.scale)


def _has_fraction(node: Node) -> bool:
    if not node.varies or node.op not in FRACTIONS or node.inputs[0].varies:
        return False
    low, high = bounds(node.inputs[0])
    return low >= LEAST_SHAPE and high <= GREATEST_SHAPE


def _refined(term: Term) -> Node:
    """The elements of a traced term, with exact logs, and faster tails where shapes are known."""

    def faster(node: Node, rebuilt: Node) -> Node | None:
        name = FRACTIONS[node.op] if node in slow else None
        return Node(name, rebuilt.inputs, node, SPECIAL[name], None, node.source) if name else None

    elements, given = with_exact_logs(term), set(term.arguments.values())
    own = ancestors([elements], lambda node: not node.varies or node in given)
    slow = set(filter(_has_fraction, own))
    return rewrite([elements], faster)[0] if slow else elements


def _holds(constraint: Any, value: Any, mask: Any) -> Any:
    holds = jnp.asarray(constraint(value.astype(int) if value.dtype == bool else value))
    return holds if mask is None else holds | ~mask


def holds(condition: Condition) -> Node:
    """Where a condition is met or masked."""
    return apply(_holds, condition.constraint, condition.value, condition.mask)


def _margin(low: Any, high: Any, mask: Any) -> Any:
    return high - low if mask is None else jnp.where(mask, high - low, 1.0)


def _inside(elements: Any, holds: Any) -> Any:
    return jnp.where(holds, elements, -jnp.inf)


def _inside_all(elements: Any, holds: Any) -> Any:
    """The sum is the same whichever element fails, but one flag for all would tie together the
    discrete sites of every row."""
    by_row = holds.shape[: elements.ndim] == elements.shape
    return _inside(elements, holds.all(axis=tuple(range(elements.ndim * by_row, holds.ndim))))


def _walls(condition: Condition) -> list[Node]:
    """The margins of those bounds of a condition that the parameters could cross."""
    constraint, value, margins = condition.constraint, condition.value, []
    low, high = (getattr(constraint, side, None) for side in ("lower_bound", "upper_bound"))
    if constraint is constraints.simplex:
        low = 0.0
    for pair in [(low, value), (value, high)] if constraint.event_dim == 0 or low == 0.0 else []:
        if None not in pair and any(isinstance(side, Node) and side.varies for side in pair):
            margin = apply(_margin, *pair, condition.mask if constraint.event_dim == 0 else None)
            if bounds(margin)[0] < 0:
                margins.append(margin)
    return margins


def finish(term: Term) -> Term:
    """Complete a traced term: write out its formula, and make it minus infinity wherever the
    parameters take an observation out of its support or make a distribution invalid."""
    elements, margins = _refined(term) if term.family is None else _written_out(term), []
    for condition in term.conditions:
        if walls := _walls(condition):
            inside = holds(condition)
            elements = apply(_inside if condition.aligned else _inside_all, elements, inside)
            margins += walls
    return replace(term, elements=elements, margins=margins)
