"""A trace without some of its observations.

They are masked rather than removed, and the masks are data. So every choice of them gives arrays of
the same shapes, and shares one compiled program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular

from bayesjax.compiler.latent import Effect
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.frontend.terms import finish
from bayesjax.graph.capture import apply
from bayesjax.graph.dependence import Dependence, Entangled
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node, owned

type Kept = Mapping[str, np.ndarray]  # by site, which of its observations stay in

_READ = 16  # elements of an effect, past which a row is taken to read them all
_TEMPERED = "the observation that is left out"


def is_joint(term: Term) -> bool:
    """Whether a site observes one Gaussian vector, whose elements are then its observations."""
    is_plain = term.mask is None and term.scale is None and term.elements.shape == ()
    return term.family == "MultivariateNormal" and is_plain


def _restricted(loc: Any, root: Any, value: Any, kept: Any) -> tuple[Any, Any, Any]:
    """The covariance, and the factor and residuals of a vector in which standard normal zeros
    stand for the elements that are not kept."""
    covariance = root @ root.T
    own = jnp.where(kept[:, None] & kept, covariance, np.eye(len(kept)))
    return covariance, jnp.linalg.cholesky(own), jnp.where(kept, value - loc, 0.0)


def _marginal(loc: Any, root: Any, value: Any, kept: Any) -> Any:
    _, factor, residuals = _restricted(loc, root, value, kept)
    white = solve_triangular(factor, residuals, lower=True)
    logs = jnp.log(jnp.sum(factor * np.eye(len(kept)), axis=1))
    return -(white @ white + kept.sum() * np.log(2 * np.pi)) / 2 - logs.sum()


def _conditionals(loc: Any, root: Any, value: Any, kept: Any) -> Any:
    covariance, factor, residuals = _restricted(loc, root, value, kept)
    inverse = solve_triangular(factor, np.eye(len(kept)), lower=True)
    slopes, precisions = inverse.T @ (inverse @ residuals), jnp.sum(inverse**2, axis=0)
    across = covariance * kept
    left = jnp.sum(root**2, axis=1) - jnp.sum((across @ inverse.T) ** 2, axis=1)
    errors = jnp.where(kept, slopes / precisions, value - loc - across @ slopes)
    variances = jnp.where(kept, 1 / precisions, left)
    return -(errors**2 / variances + jnp.log(2 * np.pi * variances)) / 2


def _of_joint(formula: Any, term: Term, kept: np.ndarray) -> Node:
    loc, root = term.parameters["loc"], term.parameters["scale_tril"]
    return apply(formula, loc, root, term.value, owned(kept))


def conditionals(term: Term, kept: np.ndarray) -> Node:
    """The log density of each element of a joint site, given the others that are kept (Sundararajan
    and Keerthi 2001)."""
    return _of_joint(_conditionals, term, kept)


def _along(kept: np.ndarray, term: Term) -> np.ndarray:
    """With an axis for each of those within an observation."""
    return kept.reshape(kept.shape + (1,) * (term.elements.ndim - kept.ndim))


def _masked(term: Term, kept: np.ndarray) -> Term:
    if is_joint(term):
        return Term(term.name, term.role, _of_joint(_marginal, term, kept), is_factor=True)
    flags = owned(_along(kept, term))

    def joined(mask: Node | None) -> Node:
        return flags if mask is None else apply(jnp.logical_and, mask, flags)

    conditions = [replace(c, mask=joined(c.mask)) if c.aligned else c for c in term.conditions]
    term = replace(term, mask=joined(term.mask), conditions=conditions)
    if term.family:
        return finish(term)
    return replace(term, elements=apply(jnp.where, flags, term.elements, 0.0))


def held_out(trace: Trace, kept: Kept) -> Trace:
    terms = [_masked(term, kept[term.name]) if term.name in kept else term for term in trace.terms]
    return replace(trace, terms=terms)


def _weighted(logs: Any, weight: Any) -> Any:
    return weight * logs.sum()


def tempered(trace: Trace, logs: Node, weight: float) -> Trace:
    """With these log likelihoods added, times a weight."""
    elements = apply(_weighted, logs, owned(np.array(weight)))
    term = Term(_TEMPERED, Role.LIKELIHOOD, elements, is_factor=True)
    return replace(trace, terms=[*trace.terms, term])


class Readers:
    """What reads each element of each random effect. One that nothing reads follows its prior,
    given all the rest."""

    def __init__(self, trace: Trace, effects: Sequence[Effect]) -> None:
        self._terms = {term.name: term for term in trace.terms}
        self._read: dict[Effect, dict[str, np.ndarray]] = {}
        moved = downstream([t.elements for t in trace.terms], {e.position for e in effects})
        for effect in effects:
            prior, node = self._terms[effect.name], effect.position
            others = [t for t in trace.terms if t is not prior and t.elements in moved]
            labels = Dependence({node: np.arange(node.size).reshape(node.shape)}, _READ)
            if prior.mask is None and prior.scale is None:
                with contextlib.suppress(Entangled):
                    self._read[effect] = {term.name: labels(term.elements) for term in others}
        self._always = self._unread({})

    def _unread(self, kept: Kept) -> dict[Effect, np.ndarray]:
        terms = self._terms
        active = {n: _along(own, terms[n]) for n, own in kept.items() if not is_joint(terms[n])}
        found = {}
        for effect, readers in reversed(self._read.items()):  # so children before their parents
            unread = np.ones(effect.position.size + 1, bool)  # The last takes the padding.
            for name, labels in readers.items():
                unread[labels[np.broadcast_to(active.get(name, True), labels.shape[:-1])]] = False
            unread = unread[:-1].reshape(effect.position.shape)
            if terms[effect.name].family == "MultivariateNormal":
                active[effect.name] = ~unread.all(axis=-1)
                unread &= unread.all(axis=-1, keepdims=True)
            else:
                active[effect.name] = ~unread
            found[effect] = unread
        return dict(reversed(found.items()))

    def freed(self, kept: Kept) -> dict[Effect, np.ndarray]:
        """The elements that nothing reads, of the effects that have more such without the other
        observations. Parents come first."""
        found = self._unread(kept)
        return found if any((a != self._always[e]).any() for e, a in found.items()) else {}
