"""Replace the priors of some sites: with none, or with Jeffreys'.

Jeffreys' prior is the root of the determinant of the Fisher information. Each observed site has a
known information `W` in the parameters of its family, and adds `J' W J`, where `J` is the
derivative of those parameters.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import polygamma

from bayesjax.errors import ModelError
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.mapping import Static, cut, downstream
from bayesjax.graph.nodes import Node, constant

type Information = dict[tuple[str, str], Any]  # one triangle of `W`


def _located(loc: Any, spread: Any) -> Callable[..., Information]:
    return lambda scale, **_: {
        ("loc", "loc"): loc / scale**2,
        ("scale", "scale"): spread / scale**2,
    }


def _reciprocal(mean: Any) -> Any:
    """An outcome that cannot happen, as with no exposure, tells nothing."""
    return (mean != 0) / jnp.where(mean != 0, mean, 1.0)


def _beta(concentration1: Any, concentration0: Any) -> Information:
    a, b, both = "concentration1", "concentration0", polygamma(1, concentration1 + concentration0)
    own = polygamma(1, concentration1), polygamma(1, concentration0)
    return {(a, a): own[0] - both, (b, b): own[1] - both, (a, b): -both}


def _probs(probs: Any, total_count: Any = 1) -> Information:
    return {("probs", "probs"): total_count / (probs * (1 - probs))}


def _logits(logits: Any, total_count: Any = 1) -> Information:
    return {("logits", "logits"): total_count * jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)}


def _shares(probs: Any, total_count: Any = 1) -> Information:
    return {("probs", "probs"): jnp.expand_dims(total_count, -1) * _reciprocal(probs)}


_FAMILIES: dict[str, Callable[..., Information]] = {
    "Normal": _located(1, 2), "LogNormal": _located(1, 2), "HalfNormal": _located(0, 2),
    "Cauchy": _located(0.5, 0.5), "HalfCauchy": _located(0, 0.5), "Laplace": _located(1, 1),
    "StudentT": lambda df, **rest: _located((df + 1) / (df + 3), 2 * df / (df + 3))(**rest),
    "BernoulliProbs": _probs, "BinomialProbs": _probs,
    "BernoulliLogits": _logits, "BinomialLogits": _logits,
    "CategoricalProbs": _shares, "MultinomialProbs": _shares, "Beta": _beta,
    "CategoricalLogits": _shares, "MultinomialLogits": _shares,
    "Poisson": lambda rate: {("rate", "rate"): _reciprocal(rate)},
    "Exponential": lambda rate: {("rate", "rate"): rate**-2},
    "Gamma": lambda concentration, rate: {
        ("concentration", "concentration"): polygamma(1, concentration),
        ("concentration", "rate"): -1 / rate, ("rate", "rate"): concentration / rate**2,
    },
}  # fmt: skip


def without_priors(trace: Trace, names: Collection[str]) -> Trace:
    """The sites keep their supports."""

    def flat(term: Term) -> Term:
        zeros = constant(np.broadcast_to(0.0, term.elements.shape))
        role = term.role if term.is_factor else Role.IMPROPER
        return Term(term.name, role, zeros, term.event_dims, term.is_factor, value=term.value)

    return replace(
        trace, terms=[flat(term) if term.name in names else term for term in trace.terms]
    )


def _information(setting: Any, shared: list[Any], pieces: list[Any], weights: Any) -> Any:
    program, family, names = setting

    def arguments(pieces: list[Any]) -> dict[str, Any]:
        found = {n: a.astype(float) for n, a in zip(names, program(*shared, *pieces))}
        if _FAMILIES[family] is _shares and "logits" in found:
            found["probs"] = jax.nn.softmax(found.pop("logits"))
        return found

    values, slopes = arguments(pieces), jax.jacfwd(arguments)(pieces)
    columns = {
        name: jnp.concatenate([s.reshape(*values[name].shape, -1) for s in slopes[name]], axis=-1)
        for name in values
    }
    total: Any = 0.0
    weights = weights[..., None] if _FAMILIES[family] is _shares else weights
    for (left, right), size in _FAMILIES[family](**values).items():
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


def _weights(shape: tuple[int, ...], mask: Any, scale: Any) -> Any:
    return jnp.broadcast_to(
        (1.0 if mask is None else mask) * (1.0 if scale is None else scale), shape
    )


def _term_information(term: Term, variables: list[Node]) -> Node:
    fixed = [term.value, *(term.arguments.get(name) for name in ("df", "total_count"))]
    if term.distribution not in _FAMILIES or any(node and node.varies for node in fixed):
        what = "is a factor" if term.is_factor else f"is a {term.distribution}"
        raise ModelError(
            f"Site '{term.name}' {what}, and Jeffreys' prior needs its Fisher information. That is "
            f"known for observations of: {', '.join(_FAMILIES)}, with fixed degrees of freedom."
        )
    program, shared = cut(list(term.arguments.values()), variables)
    weights = apply(Static(_weights, term.elements.shape), term.mask, term.scale)
    setting = program, term.distribution, tuple(term.arguments)
    return apply(Static(_information, setting), shared, variables, weights)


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
