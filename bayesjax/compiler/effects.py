"""Find the location and the scale of Gaussian effects, whether or not they are written centred."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.hierarchy import is_standard_normal
from bayesjax.compiler.passes import analysis
from bayesjax.frontend.sites import Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import MOVES
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node, ancestors, constant, varying
from bayesjax.graph.ranges import bounds


class Effect(NamedTuple):
    """A site whose unconstrained value is `loc + scale * z`, with `z` standard normal and a scale
    that is a parameter. A `standard` site is `z` itself, and the model goes on to form that sum.
    With an `axis`, the scale is a matrix that multiplies along it, and `loc` has that axis last."""

    name: str
    position: Node
    loc: Node
    scale: Node
    standard: bool = False
    axis: int | None = None


def centred_effects(trace: Trace) -> list[Effect]:
    """In the model's order. Each depends only on sites before it."""
    terms, effects = {term.name: term for term in trace.terms}, []
    earlier: set[Node] = set()
    for latent in trace.latents:
        term, position = terms.get(latent.name), latent.position
        axis = -1 if term and term.family == "MultivariateNormal" else None
        if term and term.family in ("Normal", "LogNormal", "MultivariateNormal"):
            loc, scale = (term.parameters[name] for name in sorted(term.parameters))
            parents = {node for node in ancestors([loc, scale]) if node.op == "variable"}
            if scale.varies and parents <= earlier and term.elements.shape == position.shape[:axis]:
                effects.append(Effect(latent.name, position, loc, scale, axis=axis))
        earlier.add(position)
    return effects


def _unspread(node: Node) -> Node:
    while node.op in MOVES and len(node.inputs) == 1 and node.inputs[0].size == 1:
        node = node.inputs[0]
    return apply(jnp.squeeze, node) if node.size == 1 and node.shape else node


def _oriented(matrix: Any, factor: Any) -> Any:
    return factor * matrix.T


class _Readers:
    """Follows a value forwards through the terms, for as long as one operation reads it."""

    def __init__(self, outputs: list[Node], moved: set[Node]) -> None:
        self._moved, self._readers = moved, dict[Node, list[Node]]()
        for node in varying(outputs):
            for child in dict.fromkeys(node.inputs):
                self._readers.setdefault(child, []).append(node)

    def next(self, node: Node, op: str) -> tuple[Node, Node] | None:
        """That operation, if it is `op`, and its other input, if no effect enters that."""
        readers = self._readers.get(node, [])
        if [n.op for n in readers] == ["sub"] and bounds(readers[0].inputs[1]) == (0, 0):
            return self.next(readers[0], op)  # as `LocScaleReparam` writes it
        if len(readers) != 1 or readers[0].op != op:
            return None
        others = [child for child in readers[0].inputs if child is not node]
        usable = len(others) == 1 and not downstream(others, self._moved)
        return (readers[0], _unspread(others[0])) if usable else None

    def effect(self, name: str, position: Node) -> Effect | None:
        looked_up, axis = self.next(position, "gather"), None
        if found := self.next(looked_up[0] if looked_up else position, "mul"):
            product, scale = found
            suits = scale.size == 1 or (not looked_up and product.shape == position.shape)
            suits = suits and bounds(scale)[0] >= 0
        elif found := self.next(position, "dot_general"):
            (product, scale), side = found, int(found[0].inputs[1] is position)
            contracted, batch = product.params["dimension_numbers"]
            square = scale.ndim == 2 and scale.shape[0] == scale.shape[1]
            if not square or batch[0] or len(contracted[0]) != 1:
                return None
            (axis,), size = contracted[side], constant(1.0)
            if further := self.next(product, "mul"):
                product, size = further
            suits = size.size == 1
            turned = apply(jnp.transpose, scale) if contracted[1 - side][0] else scale
            scale = apply(_oriented, turned, size if suits else constant(1.0))
        if not found or not suits or not scale.varies:
            return None
        added = self.next(product, "add")
        aligned = not looked_up and (axis is None or position.ndim == 1)
        if added and (added[1].size == 1 or (aligned and added[0].shape == position.shape)):
            return Effect(name, position, added[1], scale, True, axis)
        return Effect(name, position, constant(np.float64(0)), scale, True, axis)


@analysis("rescaling of effects", otherwise=list)
def all_effects(trace: Trace) -> list[Effect]:
    """The non-centred effects, whose scales and locations involve no effect, then the centred."""
    terms, centred = {term.name: term for term in trace.terms}, centred_effects(trace)
    standard = [
        site
        for site in trace.latents
        if site.position.size > 1 and not site.scanned and is_standard_normal(terms[site.name])
    ]
    if not standard:
        return centred
    names = {site.name for site in standard}
    outputs = [term.elements for term in trace.terms if term.name not in names]
    readers = _Readers(outputs, {site.position for site in [*standard, *centred]})  # type: ignore
    return [*filter(None, (readers.effect(s.name, s.position) for s in standard)), *centred]
