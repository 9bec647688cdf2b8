"""Replace the priors of some sites: with none, or with Jeffreys'.

Jeffreys' prior is the root of the determinant of the Fisher information. Each observed site has a
known information `W` in the parameters of its family, and adds `J' W J`, where `J` is the
derivative of those parameters.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.families import FAMILIES
from bayesjax.families.information import categories
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.mapping import cut, downstream
from bayesjax.graph.nodes import Node, constant
from bayesjax.runtime.errors import ModelError

_INFORMATION = {name: row.information for name, row in FAMILIES.items() if row.information}


def without_priors(trace: Trace, names: Collection[str]) -> Trace:
    """The sites keep their supports."""

    def flat(term: Term) -> Term:
        zeros = constant(np.broadcast_to(0.0, term.elements.shape))
        role = term.role if term.is_factor else Role.IMPROPER
        return Term(term.name, role, zeros, term.event_dims, term.is_factor, value=term.value)

    return replace(trace, terms=[flat(t) if t.name in names else t for t in trace.terms])


def _information(
    shared: list[Any], pieces: list[Any], weights: Any, program: Any, family: str, names: Any
) -> Any:
    def arguments(pieces: list[Any]) -> dict[str, Any]:
        found = {n: a.astype(float) for n, a in zip(names, program(*shared, *pieces))}
        if _INFORMATION[family] is categories and "logits" in found:
            found["probs"] = jax.nn.softmax(found.pop("logits"))
        return found

    values, slopes = arguments(pieces), jax.jacfwd(arguments)(pieces)
    columns = {
        name: jnp.concatenate([s.reshape(*values[name].shape, -1) for s in slopes[name]], axis=-1)
        for name in values
    }
    total: Any = 0.0
    weights = weights[..., None] if _INFORMATION[family] is categories else weights
    for (left, right), size in _INFORMATION[family](**values).items():
        if left in columns:
            size = jnp.where(weights > 0, weights * size, 0.0)[..., None]
            sides = jnp.broadcast_arrays(size * columns[left], columns[right])
            part = jnp.einsum("...i,...j->ij", *sides)
            total += part if left == right else part + part.T
    return total


def _half_log_det(parts: list[Any], log_dets: list[Any]) -> Any:
    """On the declared scale. The information is that of the unconstrained coordinates."""
    root = jax.lax.linalg.cholesky(sum(parts[1:], parts[0]))
    return jnp.sum(jnp.log(jnp.sum(root * np.eye(len(root)), axis=1))) - sum(map(jnp.sum, log_dets))


def _weights(mask: Any, scale: Any, shape: tuple[int, ...]) -> Any:
    weights = (1.0 if mask is None else mask) * (1.0 if scale is None else scale)
    return jnp.broadcast_to(weights, shape)


def _term_information(term: Term, variables: list[Node]) -> Node:
    fixed = [term.value, *(term.arguments.get(name) for name in ("df", "total_count"))]
    if term.distribution not in _INFORMATION or any(node and node.varies for node in fixed):
        what = "is a factor" if term.is_factor else f"is a {term.distribution}"
        raise ModelError(
            f"Site '{term.name}' {what}, and Jeffreys' prior needs its Fisher information. That is "
            f"known for observations of: {', '.join(_INFORMATION)}, with fixed degrees of freedom."
        )
    program, shared = cut(list(term.arguments.values()), variables)
    weights = apply(_weights, term.mask, term.scale, shape=term.elements.shape)
    settings = {"program": program, "family": term.distribution, "names": tuple(term.arguments)}
    return apply(_information, shared, variables, weights, **settings)


def with_jeffreys(trace: Trace, names: Collection[str]) -> Trace:
    """One joint prior for these sites, given all the others. It is not normalised."""
    sites = [site for site in trace.latents if site.name in names]
    variables, parts, informative = [site.position for site in sites], [], []
    for term in trace.terms:
        if term.name not in names and downstream([term.elements], set(variables)):
            if term.role is not Role.LIKELIHOOD and not term.is_factor:
                raise ModelError(
                    f"The prior of '{term.name}' depends on a site that is to get Jeffreys' prior, "
                    "which is defined here only for parameters of the likelihood."
                )
            parts.append(_term_information(term, variables))
            informative.append(term.elements)
    for site in sites:
        if not downstream(informative, {site.position}):
            raise ModelError(
                f"No observed site depends on '{site.name}', so it has no information."
            )
    trace = without_priors(trace, names)
    prior = apply(_half_log_det, parts, [site.log_det for site in sites])
    terms = [replace(t, elements=prior) if t.name == sites[0].name else t for t in trace.terms]
    return replace(trace, terms=terms)


def require_normalised(trace: Trace) -> None:
    continuous = {site.name for site in trace.latents}
    for term in trace.terms:
        altered = term.name in continuous and (term.scale or term.mask)
        if term.role is Role.IMPROPER or (term.role is Role.PRIOR and (term.is_factor or altered)):
            what = "is a factor in the prior" if term.is_factor else "has an improper prior"
            what = "has a scaled or masked prior" if altered else what
            raise ModelError(
                f"'{term.name}' {what}, which is not normalised, so the evidence has an "
                "arbitrary constant. Give the site a proper prior; its width will matter."
            )
