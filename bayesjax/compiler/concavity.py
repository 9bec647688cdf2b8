"""Recognise densities that are log-concave, and so have one mode at most."""

from __future__ import annotations

from bayesjax.compiler.passes import analysis
from bayesjax.families import FAMILIES
from bayesjax.frontend.sites import Term, Trace
from bayesjax.graph.evaluate import MOVES
from bayesjax.graph.nodes import Node, varying

_LINEAR = {*MOVES, "add", "add_any", "cumsum", "neg", "reduce_sum", "sub", "variable"}


def _is_affine(output: Node) -> bool:
    for node in varying([output]):
        moving = [child.varies for child in node.inputs]
        scaling = node.op in ("mul", "dot_general") and sum(moving) == 1
        indexing = node.op in ("div", "gather", "dynamic_slice") and not any(moving[1:])
        if not (node.op in _LINEAR or scaling or indexing):
            return False
    return True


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
        return all(map(_is_affine, [term.value, *moving.values()]))
    return name in moving and moving[name].op == link and _is_affine(moving[name].inputs[0])


@analysis("test of log-concavity", otherwise=bool)
def is_log_concave(trace: Trace) -> bool:
    """True only if it is certain: real unknowns, and terms that are concave in affine maps."""
    real = not any(latent.kinds.any() for latent in trace.latents)
    return real and not trace.discretes and all(map(_is_concave, trace.terms))
