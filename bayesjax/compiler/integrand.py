"""Prepare a density for integrating some sites out of it.

Laplace's method gives the same answer after any affine change of the integrated sites, so two are
made. Centred effects are standardised, which keeps the arithmetic exact as their scale goes to
zero. The steps of a series give way to the series (`compiler.walks`).
Sites that a loop declares one by one become a vector.

A site that is flat between bounds may also be *unbounded*: integrated on its declared scale, where
a factor makes it Gaussian, as if the bounds were not there. Its positions beyond them are infinite.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.kinks import one_sided
from bayesjax.compiler.latent import centred_effects, is_flat
from bayesjax.compiler.lowering import total
from bayesjax.compiler.passes import attempt
from bayesjax.compiler.rewrites import rewrite_term
from bayesjax.compiler.sparsity import labels_of
from bayesjax.compiler.walks import walks_of
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Latent, Term, Trace
from bayesjax.graph.algebra import without_guards
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.lookups import shorten_lookups
from bayesjax.graph.mapping import Static, downstream, without_scans
from bayesjax.graph.nodes import Node, constant, substitute, variable, varying
from bayesjax.graph.rolling import Rolling


def _unstandardised(multivariate: bool, standard: Any, loc: Any, scale: Any) -> tuple[Any, Any]:
    spread = jnp.sum(scale * standard[..., None, :], axis=-1) if multivariate else scale * standard
    return loc + spread, -0.5 * standard**2 - 0.5 * np.log(2 * np.pi)


class Change:
    """The change from the variables of the integrated sites to `inner`."""

    def __init__(self, trace: Trace, names: Collection[str]) -> None:
        old = [latent.position for latent in trace.latents if latent.name in names]
        self._old, self._new = set(old), {node: node for node in old}
        self._replaced: dict[Node, Node] = {}
        self.priors: dict[str, Node] = {}  # of the standardised sites, Jacobians included
        self._standard: dict[Node, tuple[Node, Node, bool]] = {}
        elements = [term.elements for term in trace.terms]
        self._walks = attempt("change of a series", partial(walks_of, elements, old), []) or []
        for walk in self._walks:
            self._new = {k: walk.new if new is walk.site else new for k, new in self._new.items()}
        terms = {term.name: term for term in trace.terms}
        effects = centred_effects(trace)
        parents = {e.position: {n for n in varying([e.scale]) if not n.inputs} for e in effects}
        for name, position, loc, scale, _, axis in effects:
            term = terms[name]
            # To standardise the steps of a walk would make each depend on all before it.
            if position.size == 1 and parents[position] in map(parents.get, varying([loc])):
                continue
            plain = term.mask is None and term.scale is None and not term.margins
            free = self._new.get(position) is position
            if plain and free and not downstream([scale], self._old):
                self._new[position] = variable(position.shape)
                multivariate = axis is not None
                self._standard[position] = loc, scale, multivariate
                self._replaced[position], self.priors[name] = apply(
                    Static(_unstandardised, multivariate), self._new[position], *self([loc, scale])
                )
        self.inner = list(self._new.values())
        centred = {effect.position for effect in effects} & self._old
        self.standardises_only = not self._walks and centred == set(self._standard)

    def inverse(self, point: Mapping[Node, Any]) -> np.ndarray:
        """The inner coordinates at a point of the model's own variables."""
        pieces, walked = [], dict[Node, Node]()
        for walk in self._walks:
            walked[walk.new] = walk.inverse(walked.get(walk.site, walk.site))
        for old, new in self._new.items():
            piece = evaluate([walked[new]], point)[0] if new in walked else point[old]
            if old in self._standard:
                loc, scale = evaluate(self._standard[old][:2], point)
                if self._standard[old][2]:
                    piece = np.linalg.solve(scale, (piece - loc)[..., None])
                else:
                    piece = (piece - loc) / scale
            pieces.append(piece.ravel())
        return np.concatenate(pieces)

    def __call__(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes in terms of the new variables."""
        for walk in self._walks:
            nodes = walk(nodes)
        return substitute(nodes, self._replaced)


def unrolled(nodes: Sequence[Node], sources: Collection[Node]) -> list[Node]:
    """The nodes without loops over the sources, whose elements could not be told apart."""
    flat = without_scans(nodes, sources)
    return without_guards(flat if flat == list(nodes) else shorten_lookups(flat, set()))


def _placed(value: Any, position: Any, first: Any, last: Any) -> Any:
    """The position of a value, where the least and the greatest give `first` and `last`."""
    before, after = (jnp.sign(last - first) * gap <= 0 for gap in (value - first, last - value))
    return jnp.where(before, -np.inf, jnp.where(after, np.inf, position))


def can_unbound(site: Latent, term: Term) -> bool:
    """Whether each element of a site is flat between fixed bounds of its own."""
    if not (is_flat(term) and site.kinds.all() and site.value.shape == site.position.shape):
        return False
    parents = {node for node in varying([site.value, term.elements]) if node.op == "variable"}
    labels = labels_of([site.value], site.position)
    return parents == {site.position} and labels is not None and labels[0].shape[1] == 1


def _unbounded(trace: Trace, names: Collection[str]) -> tuple[list[Latent], dict[Node, Node]]:
    """The latent sites, with a variable for the value of each of these, and what to replace."""
    latents, replaced = list(trace.latents), dict[Node, Node]()
    terms = {term.name: term for term in trace.terms}
    for index, site in enumerate(latents):
        if site.name in names:
            positions, values = Layout(replace(trace, latents=[site])).inverse()
            value, prior = values[site.name], terms[site.name].elements
            (first, _), (_, height), (last, _) = (
                evaluate([site.value, prior], {site.position: np.full(value.shape, at)})
                for at in (-700.0, 0.0, 700.0)
            )
            ends = constant(first), constant(last)
            replaced[site.position] = apply(_placed, value, positions[site.name], *ends)
            replaced |= {site.value: value, prior: constant(height)}
            latents[index] = replace(site, position=value, value=value, log_det=constant(0.0))
    return latents, replaced


class Integrand:
    """The joint density as nodes of the `outer` and `inner` variables.

    `value` includes the Jacobians of the integrated sites, and `log_det` is that of the others.
    `position` is the model's own flat vector.
    """

    def __init__(
        self, compilation: Compilation, names: Collection[str], unbounded: Collection[str] = ()
    ) -> None:
        summed = compilation.summed
        latents, self._unbounded = _unbounded(summed.trace, unbounded)
        self._sources = {latent.position for latent in latents if latent.name in names}
        leaves, treedef = jax.tree.flatten((summed.terms, [site.log_det for site in latents]))
        terms, log_dets = jax.tree.unflatten(treedef, self._unrolled(leaves))
        self._change = change = Change(replace(summed.trace, terms=terms, latents=latents), names)
        self._declared = {
            new.position: old.value
            for old, new in zip(summed.trace.latents, latents)
            if old.name in unbounded
        }
        own = [*summed.parts, *(site.position for site in summed.trace.latents)]
        own = substitute(own, self._unbounded) if unbounded else own
        others, positions = own[: len(summed.parts)], own[len(summed.parts) :]
        parts = [
            rewrite_term(term, None)[0]
            if compilation.optimize and term.name not in unbounded
            else term.elements
            for term in terms
            if term.name not in change.priors
        ]
        pairs = list(zip(latents, log_dets))
        parts += [node for s, node in pairs if s.name in names and s.name not in change.priors]
        self.outer = [latent.position for latent in latents if latent.name not in names]
        looped = any(s.position.size == 1 for s in latents if s.name in compilation.structure.field)
        scalars = {node for node in change.inner if looped and node.size == 1}
        self._rolling = rolling = Rolling(change.inner, scalars)
        self.inner = rolling.variables
        self.standardises_only = change.standardises_only
        parts = [*change([*parts, *others]), *change.priors.values()]
        outputs = [
            total([node for _, node in rolling.grouped(parts)]),
            total([node for site, node in pairs if site.name not in names]),
            rolling.joined(change(positions)),
        ]
        value, self.log_det, self.position = one_sided(rolling(outputs))
        (self.value,) = compilation.simplified([value], keeps_rows=True)

    def _unrolled(self, nodes: Sequence[Node]) -> list[Node]:
        nodes = substitute(nodes, self._unbounded) if self._unbounded else nodes
        return unrolled(nodes, self._sources)

    def standardised(self, point: Mapping[Node, Any]) -> np.ndarray:
        """The inner coordinates at a point of the model's own variables."""
        values = zip(self._declared, evaluate(list(self._declared.values()), point))
        return self._change.inverse({**point, **dict(values)})

    def changed(self, nodes: Sequence[Node]) -> list[Node]:
        """Other nodes of the model, in the same variables."""
        return self._rolling(self._change(self._unrolled(nodes)))
