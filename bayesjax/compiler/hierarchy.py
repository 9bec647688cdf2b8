"""Find the latent Gaussian sites of a hierarchical model, and the fixed effects beside them."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from bayesjax.compiler.kinks import find_kinks
from bayesjax.compiler.passes import analysis
from bayesjax.frontend.sites import Latent, Role, Term, Trace
from bayesjax.graph.algebra import PRODUCTS, SUMS, Degree, degree, is_linear, without_guards
from bayesjax.graph.capture import body_of, custom_name
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.mapping import downstream, without_scans
from bayesjax.graph.nodes import Node, varying
from bayesjax.graph.ranges import bounds


def is_standard_normal(term: Term) -> bool:
    if term.family != "Normal" or any(node.varies for node in term.parameters.values()):
        return False
    loc, scale = (value_of(term.parameters[name]) for name in ("loc", "scale"))
    return not loc.any() and bool(np.all(scale == 1))


def _is_scale(node: Node, size: int) -> bool:
    """Whether a node makes a positive number of fewer parameters than `size`."""
    if node.op != "exp" and not custom_name(node).endswith("logaddexp"):
        return False
    return sum(n.size for n in varying([node]) if n.op == "variable") < size


def _meets_scale(outputs: Sequence[Node], effects: set[Node], scales: set[Node], size: int) -> bool:
    """Whether anything proportional to the effects is multiplied by a function of the scales."""
    reached = set(effects)
    for node in varying(outputs):
        if body := body_of(node):
            inside = [{i for i, o in body.operands.items() if o in s} for s in (effects, scales)]
            if inside[0] and _meets_scale(body.outputs, inside[0], inside[1], size):
                return True
        if reached.isdisjoint(node.inputs):
            if not scales.isdisjoint(node.inputs) or _is_scale(node, size):
                scales.add(node)
            continue
        reached.add(node)
        if effects.isdisjoint(node.inputs) or not is_linear(node, reached):
            continue
        if node.op in (*PRODUCTS, "div", "triangular_solve") and not scales.isdisjoint(node.inputs):
            return True
        # A residual is divided by a scale too, but first something is added to it.
        others = [child for child in node.inputs if child not in effects]
        if node.op not in ("add", "sub") or all(bounds(child) == (0, 0) for child in others):
            effects.add(node)
    return False


def _is_effect(trace: Trace, latent: Latent, term: Term) -> bool:
    if term.family == "LogNormal":
        return term.parameters["scale"].varies
    if latent.kinds.any():
        return False
    priors = [term.elements]
    if term.role is Role.IMPROPER:
        priors = [t.elements for t in trace.terms if t.is_factor and t.role is Role.PRIOR] or priors
    own = {latent.position}
    found = degree(without_guards(without_scans(priors, own) if latent.scanned else priors), own)
    if found != Degree(2, False) or not (
        latent.scanned or term.family != "Normal" or is_standard_normal(term)
    ):
        return found == Degree(2, True)
    others = [other.elements for other in trace.terms if other is not term]
    scales = {site.position for site in trace.latents if site.kinds.any() or site.initial}
    return _meets_scale(others, own, scales, latent.position.size)


@analysis("search for random effects", otherwise=list)
def random_effects(trace: Trace) -> list[str]:
    """The sites of two or more elements that are Gaussian, in themselves or in their logarithms,
    with a scale that is a parameter: in their prior, or multiplied in afterwards."""
    terms = {term.name: term for term in trace.terms}
    return [
        latent.name
        for latent in trace.latents
        if latent.position.size > 1 and _is_effect(trace, latent, terms[latent.name])
    ]


@analysis("search for fixed effects", otherwise=list)
def fixed_effects(trace: Trace, effects: Collection[str]) -> list[str]:
    """The other real sites that the model only ever adds to functions of the effects."""
    sources = {latent.position for latent in trace.latents if latent.name in effects}
    elements = without_scans([term.elements for term in trace.terms], sources)
    terms = dict(zip((term.name for term in trace.terms), elements))
    random = downstream(elements, sources)

    def is_fixed(latent: Latent) -> bool:
        plain = {latent.position}  # affine in the site, and not yet added to an effect
        for node in varying([node for name, node in terms.items() if name != latent.name]):
            if plain.isdisjoint(node.inputs):
                continue
            if node not in random and is_linear(node, plain):
                plain.add(node)
            elif node not in random or node.op not in SUMS:
                return False
        return not find_kinks([terms[latent.name]])

    return [
        latent.name
        for latent in trace.latents
        if latent.name not in effects and not latent.kinds.any() and latent.initial is None
        if is_fixed(latent)
    ]
