"""The latent structure of a model: its random effects, fixed effects and hyperparameters."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.kinks import find_kinks
from bayesjax.compiler.passes import attempt
from bayesjax.frontend.sites import Latent, Role, Term, Trace
from bayesjax.graph.algebra import PRODUCTS, SUMS, Degree, degree, is_linear, without_guards
from bayesjax.graph.capture import apply, body_of, custom_name
from bayesjax.graph.evaluate import MOVES, value_of
from bayesjax.graph.flow import Flow
from bayesjax.graph.mapping import downstream, without_scans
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


class LatentStructure(NamedTuple):
    """`field` holds the random effects, each with its number of levels: sites that are Gaussian, in
    themselves or in their logarithms, with a scale that is a parameter. A scalar site counts only
    if others share its scale, as in a loop, and together they are the levels.

    `fixed` are the other real sites that the model only ever adds to functions of the field, and
    the rest are `hyperparameters`. `effects` are the sites whose location and scale are known, in
    the field or not: the non-centred, whose parents involve no effect, and then the centred."""

    field: Mapping[str, int]
    fixed: Sequence[str]
    hyperparameters: Sequence[str]
    effects: Sequence[Effect]


def latent_structure(trace: Trace, notes: list[str]) -> LatentStructure:
    """A part of the analysis that declines finds nothing, and adds to `notes`."""
    reader = _Reader(trace)
    field = attempt("search for random effects", reader.field, notes) or {}
    fixed = attempt("search for fixed effects", lambda: fixed_effects(trace, field), notes) or []
    rest = [s.name for s in trace.latents if s.name not in field and s.name not in fixed]
    effects = attempt("rescaling of effects", reader.effects, notes) or []
    return LatentStructure(field, fixed, rest, effects)


def _is_standard_normal(term: Term) -> bool:
    if term.family != "Normal" or any(node.varies for node in term.parameters.values()):
        return False
    loc, scale = (value_of(term.parameters[name]) for name in ("loc", "scale"))
    return not loc.any() and bool(np.all(scale == 1))


def is_flat(term: Term) -> bool:
    """Whether a site's own density is the same all over its support."""
    return term.role is Role.IMPROPER or term.family == "Uniform"


def _is_prior(term: Term, site: Latent) -> bool:
    """Whether a term is a factor that gives a flat site its prior. One without a label does if it
    is Gaussian in the site, and holds no observations from which to form residuals."""
    if not term.is_factor or term.role is Role.LIKELIHOOD:
        return False
    (elements,), own = without_guards([term.elements]), {site.value}
    if term.role is Role.PRIOR or degree([elements], own).power != 2:
        return term.role is Role.PRIOR and site.position in varying([elements])
    sums = [node for node in varying([elements]) if node.op in ("add", "sub") and node.size]
    with_data = [n for n in sums if any(not c.varies and np.ptp(value_of(c)) for c in n.inputs)]
    return all(degree([node], own).power == 2 for node in with_data)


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


class _Scales(Flow):
    """Knows the functions of the `positive` variables, and of exponentials."""

    def __init__(self, outputs: Sequence[Node], positive: Collection[Node]) -> None:
        super().__init__(outputs)
        # The fewest parameters behind any positive number that each node depends on.
        self._fewest: dict[Node, float] = {}
        for node in self.nodes:
            counts = [0 if node in positive else math.inf]
            counts += [self._fewest[child] for child in node.inputs if child.varies]
            if min(counts) and (node.op == "exp" or custom_name(node).endswith("logaddexp")):
                counts.append(sum(n.size for n in self.members(self.parents([node]))))
            self._fewest[node] = min(counts)

    def met(self, effects: set[Node], size: int, ignored: int = 0) -> Iterator[Node]:
        """The scales, of fewer parameters than `size`, that multiply anything proportional to
        these variables; or the loop or branch in which one does."""
        own = self.parents(effects)
        for node in self.readers(effects, ignored):
            moving = {child for child in node.inputs if self.parents([child]) & own}
            scales = [n for n in set(node.inputs) - moving if self._fewest.get(n, size) < size]
            if body := body_of(node):
                inner = [{i for i, o in body.operands.items() if o in s} for s in (effects, scales)]
                if inner[0] and any(_Scales(body.outputs, inner[1]).met(inner[0], size)):
                    yield node
            if not is_linear(node, moving):
                continue
            if node.op in (*PRODUCTS, "div", "triangular_solve"):
                yield from scales
            # A residual is divided by a scale too, but first something is added to it.
            others = (child for child in node.inputs if child not in effects)
            if node.op not in ("add", "sub") or all(bounds(child) == (0, 0) for child in others):
                effects.add(node)


def is_pooled(trace: Trace, name: str) -> bool:
    """Whether the elements of a latent site come from a population that the fit has learnt about:
    their prior has unknown parameters, or the model multiplies them by an unknown scale."""
    term = next(term for term in trace.terms if term.name == name)
    site = next((latent for latent in trace.latents if latent.name == name), None)
    own = site.position if site else trace.reported[name]
    if any(node.op == "variable" and node is not own for node in varying([term.elements])):
        return True
    # Not the formulas of the other terms, in which a dispersion may divide a mean.
    others = (other for other in trace.terms if other is not term)
    outputs = [node for t in others for node in [*t.arguments.values()] or [t.elements]]
    return bool(site and any(_scales(trace, outputs).met({site.value}, own.size)))


def _scales(trace: Trace, outputs: Sequence[Node]) -> _Scales:
    positive = {s.position for s in trace.latents if s.kinds.any() or s.initial}
    return _Scales(outputs, positive)


class _Reader:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._terms = trace, {term.name: term for term in trace.terms}
        self._bits = {term.name: 1 << bit for bit, term in enumerate(trace.terms)}
        self._moved = self._priors = 0  # the variables of all effects; the standard ones' terms

    @cached_property
    def _flow(self) -> _Scales:
        return _scales(self._trace, [term.elements for term in self._trace.terms])

    def field(self) -> dict[str, int]:
        sites = self._trace.latents
        levels = {
            s.name: s.position.size for s in sites if s.position.size > 1 and self._is_random(s)
        }
        levels |= self._looped([site for site in sites if site.position.size == 1])
        return {site.name: levels[site.name] for site in sites if site.name in levels}

    def _is_random(self, site: Latent) -> bool:
        term, own = self._terms[site.name], {site.position}
        if term.family == "LogNormal":
            return term.parameters["scale"].varies
        priors = [term.elements]
        if is_flat(term):
            priors = [t.elements for t in self._trace.terms if _is_prior(t, site)] or priors
        if site.kinds.any():
            if priors == [term.elements]:
                return False
            return degree(without_guards(priors), {site.value}) == Degree(2, True)
        found = degree(without_guards(without_scans(priors, own) if site.scanned else priors), own)
        if found != Degree(2, False) or not (
            site.scanned or term.family != "Normal" or _is_standard_normal(term)
        ):
            return found == Degree(2, True)
        return any(self._flow.met(own, site.position.size, self._bits[site.name]))

    def _looped(self, scalars: list[Latent]) -> dict[str, int]:
        """The scalar sites whose scales share a parameter, with how many do. The noise of the
        observations does not count: a prior in its units makes no hierarchy."""
        scales: dict[str, list[Node]] = {}
        for site in scalars if len(scalars) > 1 else []:
            term = self._terms[site.name]
            if _is_standard_normal(term):
                met = self._flow.met({site.position}, len(scalars), self._bits[site.name])
                scales[site.name] = [n for n in met if not body_of(n) and _unspread(n).size == 1]
            elif term.family in ("Normal", "LogNormal"):
                scales[site.name] = [term.parameters["scale"]]
        behind = {name: set(varying(nodes)) for name, nodes in scales.items()}
        own = {site.position for site in scalars if behind.get(site.name)}
        observed = [t.parameters for t in self._trace.terms if own and t.role is Role.LIKELIHOOD]
        noises = (varying([given["scale"]]) for given in observed if "scale" in given)
        noise = set[Node]().union(*filter(own.isdisjoint, noises))
        counts = Counter(
            n for nodes in behind.values() for n in nodes - noise if n.op == "variable"
        )
        levels = {
            name: max((counts[n] for n in nodes), default=0) for name, nodes in behind.items()
        }
        return {name: count for name, count in levels.items() if count > 1}

    def effects(self) -> list[Effect]:
        centred = centred_effects(self._trace)
        standard = [
            site
            for site in self._trace.latents
            if site.position.size > 1 and not site.scanned
            if _is_standard_normal(self._terms[site.name])
        ]
        if standard:
            moved = [*(site.position for site in standard), *(e.position for e in centred)]
            self._moved = self._flow.parents(moved)
            self._priors = sum(self._bits[site.name] for site in standard)
        found = (self._standard_effect(site.name, site.position) for site in standard)
        return [*filter(None, found), *centred]

    def _next(self, node: Node, op: str) -> tuple[Node, Node] | None:
        """The one operation that reads a node, if it is `op`, and its other input, if no effect
        enters that."""
        readers = list(self._flow.readers({node}, self._priors))
        if [n.op for n in readers] == ["sub"] and bounds(readers[0].inputs[1]) == (0, 0):
            return self._next(readers[0], op)  # as `LocScaleReparam` writes it
        if len(readers) != 1 or readers[0].op != op:
            return None
        others = [child for child in readers[0].inputs if child is not node]
        usable = len(others) == 1 and not self._flow.parents(others) & self._moved
        return (readers[0], _unspread(others[0])) if usable else None

    def _standard_effect(self, name: str, position: Node) -> Effect | None:
        looked_up, axis = self._next(position, "gather"), None
        if found := self._next(looked_up[0] if looked_up else position, "mul"):
            product, scale = found
            suits = scale.size == 1 or (not looked_up and product.shape == position.shape)
            suits = suits and bounds(scale)[0] >= 0
        elif found := self._next(position, "dot_general"):
            (product, scale), side = found, int(found[0].inputs[1] is position)
            contracted, batch = product.params["dimension_numbers"]
            square = scale.ndim == 2 and scale.shape[0] == scale.shape[1]
            if not square or batch[0] or len(contracted[0]) != 1:
                return None
            (axis,), size = contracted[side], constant(1.0)
            if further := self._next(product, "mul"):
                product, size = further
            suits = size.size == 1
            turned = apply(jnp.transpose, scale) if contracted[1 - side][0] else scale
            scale = apply(_oriented, turned, size if suits else constant(1.0))
        if not found or not suits or not scale.varies:
            return None
        added = self._next(product, "add")
        aligned = not looked_up and (axis is None or position.ndim == 1)
        if added and (added[1].size == 1 or (aligned and added[0].shape == position.shape)):
            return Effect(name, position, added[1], scale, True, axis)
        return Effect(name, position, constant(np.float64(0)), scale, True, axis)


def products_of(trace: Trace, sites: Collection[str]) -> list[Node]:
    """Where these sites multiply each other, on their way to a parameter of the observations."""
    given = [t.parameters for t in trace.terms if t.role is Role.LIKELIHOOD]
    sources = {site.position for site in trace.latents if site.name in sites}
    moving = downstream([node for own in given for node in own.values()], sources)
    return [n for n in moving if n.op in PRODUCTS and all(side in moving for side in n.inputs)]


def fixed_effects(trace: Trace, field: Collection[str]) -> list[str]:
    if not (sources := {site.position for site in trace.latents if site.name in field}):
        return []
    elements = without_scans([term.elements for term in trace.terms], sources)
    flow, places = Flow(elements), {term.name: index for index, term in enumerate(trace.terms)}
    effects = flow.parents(sources)

    def is_fixed(site: Latent) -> bool:
        plain = {site.position}  # affine in the site, and not yet added to an effect
        for node in flow.readers(plain, 1 << places[site.name]):
            is_random = flow.parents([node]) & effects
            if not is_random and is_linear(node, plain):
                plain.add(node)
            elif not is_random or node.op not in SUMS:
                return False
        return not find_kinks([elements[places[site.name]]])

    real = [site for site in trace.latents if not site.kinds.any() and site.initial is None]
    return [site.name for site in real if site.name not in field and is_fixed(site)]
