"""Sum discrete latent sites out of a density, and draw them again afterwards.

The structure is read from the computation, element by element, so a model needs neither plates
nor code that broadcasts over extra axes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csgraph

from bayesjax.compiler.discrete import refusals
from bayesjax.compiler.discrete.elimination import Elimination, adjacency
from bayesjax.compiler.discrete.enumeration import Tabulated, Unknowns, factors_of
from bayesjax.compiler.discrete.factors import Factors, accumulate, take
from bayesjax.compiler.discrete.singularities import with_finite_slopes
from bayesjax.compiler.passes import attempt
from bayesjax.frontend.sites import Discrete, Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.lookups import shorten_lookups
from bayesjax.graph.mapping import downstream, without_scans
from bayesjax.graph.nodes import Node, owned, varying


class SummedOut:
    """A trace without its discrete variables.

    `terms` are those that no discrete site touches, and the sum of `parts` stands for all the
    others. Neither depends on a discrete variable, nor do the latents of `trace`. If the sites
    cannot be summed out, a `ModelError` says why.
    """

    def __init__(self, trace: Trace) -> None:
        self.trace = _vectorised(trace) if trace.discretes else trace
        self.terms: Sequence[Term] = trace.terms
        self.parts: Sequence[Node] = []
        self.notes: Sequence[str] = []
        self.declined: Sequence[str] = []
        self._factors: dict[str, list[Factors]] = {}
        self._padding: list[Factors] = []
        self._unknowns = Unknowns([site.value for site in trace.discretes])
        if trace.discretes:
            self._tabulate()
            self.parts = self._parts(list(self._factors), self._joint)
            self.notes, self.declined = self._notes(), self._unknowns.notes

    def draw(self, bits: Node | None) -> Mapping[Node, Node]:
        """For each discrete variable, a joint draw given the continuous ones, from a node of two
        random uint32 words; without that, their most probable joint value."""
        if not self.trace.discretes:
            return {}
        return self._unknowns.values((self._joint if bits else self._best).states(bits))

    @cached_property
    def prior_parts(self) -> Sequence[Node]:
        """The prior's share of `parts`: the same sum without the likelihood. It is zero unless a
        discrete site governs the prior of a continuous one, or has a factor."""
        return self._parts(self._names(likelihood=False), self._prior) if self._factors else []

    @cached_property
    def pointwise(self) -> Mapping[str, Node]:
        """The log likelihood of each element, with the discrete sites summed out, for those
        touched likelihood terms whose observations share no discrete unknown with any other."""
        if not self._factors:
            return {}
        count = len(self._unknowns.sizes)
        graph = adjacency([group.scopes for group in self._gathered(list(self._factors))], count)
        total, component = csgraph.connected_components(graph, directed=False)
        terms = {term.name: term for term in self.trace.terms}
        holders, observations = {}, np.zeros(total, int)
        for name in self._names(likelihood=True):
            groups = [group for group in self._factors[name] if group.scopes.size]
            rows = np.concatenate([np.empty(0, int), *(group.rows for group in groups)])
            parts = component[np.concatenate([rows[:0], *(g.scopes[:, 0] for g in groups)])]
            shape = terms[name].elements.shape
            event = math.prod(shape[len(shape) - terms[name].event_dims :])
            pairs = np.unique(rows // event * total + parts)
            observations += np.bincount(pairs % total, minlength=total)
            holders[name] = pairs % total, pairs // total * event
        joint, prior = (
            [accumulate(node, component[labels], total) for node, labels in elimination.totals]
            for elimination in (self._joint, self._prior)
        )
        gains, found = apply(_difference, joint, prior), {}
        for name, (parts, rows) in holders.items():
            if (observations[parts] == 1).all():
                elements = terms[name].elements
                pieces = [(take(gains, parts), rows)] if parts.size else []
                pieces += [(take(g.table, g.rows), g.rows) for g in self._certain([name])]
                placed = [accumulate(*piece, elements.size) for piece in pieces]
                found[name] = apply(_shaped_sum, placed, shape=elements.shape)
        return found

    @cached_property
    def _joint(self) -> Elimination:
        return self._eliminate(list(self._factors))

    @cached_property
    def _prior(self) -> Elimination:
        return self._eliminate(self._names(likelihood=False))

    @cached_property
    def _best(self) -> Elimination:
        return self._eliminate(list(self._factors), maximise=True)

    def _names(self, likelihood: bool) -> list[str]:
        touched = [term for term in self.trace.terms if term.name in self._factors]
        return [term.name for term in touched if (term.role is Role.LIKELIHOOD) == likelihood]

    def _gathered(self, names: Sequence[str]) -> list[Factors]:
        return self._padding + [g for name in names for g in self._factors[name] if g.scopes.size]

    def _certain(self, names: Sequence[str]) -> list[Factors]:
        """The elements of touched terms that read no unknown."""
        return [group for name in names for group in self._factors[name] if not group.scopes.size]

    def _eliminate(self, names: Sequence[str], maximise: bool = False) -> Elimination:
        with refusals.explaining_size(self.trace):
            return Elimination(self._gathered(names), self._unknowns.sizes, maximise)

    def _parts(self, names: Sequence[str], elimination: Elimination) -> list[Node]:
        certain = [take(group.table, group.rows) for group in self._certain(names)]
        return [*(node for node, _ in elimination.totals), *certain]

    def _tabulate(self) -> None:
        trace, unknowns = self.trace, self._unknowns
        refusals.check_supports(trace, unknowns)
        terms = {term.name: term for term in trace.terms}
        for site in trace.discretes:
            with refusals.explaining_size(trace, site.name):
                low, high = refusals.finite_range(site, terms[site.name], unknowns)
                unknowns.declare(site.value, low, high)
            terms[site.name] = _normalised(site, terms[site.name])
        touched = downstream([term.elements for term in terms.values()], unknowns.labels)
        tables: dict[str, Tabulated] = {}
        for name, term in terms.items():
            if not term.elements.size:
                terms[name] = Term(name, term.role, owned(np.zeros(term.elements.shape)))
            elif term.elements in touched:
                with refusals.explaining_size(trace, name):
                    tables[name] = unknowns.tabulate(term.elements)
                    refusals.check_lookups(trace, term, tables[name])
                    refusals.check_scales(trace, term, unknowns)
        self.terms = [term for name, term in terms.items() if name not in tables]
        shared = set(varying([term.elements for term in terms.values()]))
        values = [table.values for table in tables.values()]
        shorter = partial(shorten_lookups, values, shared)
        values = attempt("merging of lookups", shorter, unknowns.notes) or values
        for (name, table), node in zip(tables.items(), with_finite_slopes(values)):
            self._factors[name] = factors_of(table._replace(values=node))
        # The sum without the likelihood must meet every unknown too.
        covered = np.zeros(len(unknowns.sizes), bool)
        for group in self._gathered(self._names(likelihood=False)):
            covered[group.scopes] = True
        for node, labels in unknowns.labels.items():
            if node.size and (unknowns.is_padded(node) or not covered[labels].all()):
                self._padding.append(unknowns.padding(node))

    def _notes(self) -> list[str]:
        layouts = self._joint.layouts
        states = max((math.prod(step.own + step.others) for step in layouts), default=1)
        chains = ", by the forward algorithm" if any(step.length for step in layouts) else ""
        names = ", ".join(site.name for site in self.trace.discretes)
        return [f"Summed out{chains}, over at most {states:,} joint states at a time: {names}."]


def _vectorised(trace: Trace) -> Trace:
    """The trace with its scans over discrete sites taken apart."""
    parts = (
        [(latent.value, latent.log_det) for latent in trace.latents],
        [site.bounds for site in trace.discretes],
        trace.terms,
    )
    nodes, treedef = jax.tree.flatten(parts)
    sources = {site.value for site in trace.discretes}
    values, bounds, terms = jax.tree.unflatten(treedef, without_scans(nodes, sources))
    latents = [replace(old, value=v, log_det=d) for old, (v, d) in zip(trace.latents, values)]
    discretes = [replace(site, bounds=pair) for site, pair in zip(trace.discretes, bounds)]
    return replace(trace, latents=latents, discretes=discretes, terms=terms)


def _normalised(site: Discrete, term: Term) -> Term:
    """A discrete site's own term, made to sum to 1 over the states that are enumerated."""
    elements, bounds = term.elements, site.bounds or ()
    if term.mask is not None:
        elements = apply(_uniform_if_masked, elements, term.mask, *bounds)
    if any(bound.varies for bound in bounds):
        elements = apply(_within, elements, site.value, *bounds)
    return replace(term, elements=elements)


def _uniform_if_masked(elements: Any, mask: Any, low: Any, high: Any) -> Any:
    """A masked element should leave the density alone, not multiply it by its number of states."""
    return jnp.where(mask, elements, -jnp.log(high - low + 1.0))


def _within(elements: Any, value: Any, low: Any, high: Any) -> Any:
    return jnp.where((low <= value) & (value <= high), elements, -jnp.inf)


def _difference(joint: list[Any], prior: list[Any]) -> Any:
    return sum(joint) - sum(prior)


def _shaped_sum(parts: list[Any], shape: tuple[int, ...]) -> Any:
    return sum(parts[1:], parts[0]).reshape(shape)
