"""Recognise densities that are log-concave, and so have one mode at most."""

from __future__ import annotations

from bayesjax.families import FAMILIES
from bayesjax.frontend.sites import Term, Trace
from bayesjax.graph.algebra import degree
from bayesjax.graph.nodes import Node, varying


def _is_affine(*outputs: Node) -> bool:
    return degree(outputs, {node for node in varying(outputs) if not node.inputs}).power <= 1


def _is_concave(term: Term) -> bool:
    if not term.elements.varies:
        return True
    moving = {name: node for name, node in term.parameters.items() if node.varies}
    if term.value is None or term.margins or (term.scale is not None and term.scale.varies):
        return False
    if term.family not in FAMILIES or not (concave_in := FAMILIES[term.family].concave_in):
        return False
    name, link = concave_in
    if moving.keys() - {name} or (term.value.varies and name != "loc"):
        return False
    if link is None:
        return _is_affine(term.value, *moving.values())
    return name in moving and moving[name].op == link and _is_affine(moving[name].inputs[0])


def is_log_concave(trace: Trace) -> bool:
    """True only if it is certain: real unknowns, and terms that are concave in affine maps."""
    real = not any(latent.kinds.any() for latent in trace.latents)
    return real and not trace.discretes and all(map(_is_concave, trace.terms))
