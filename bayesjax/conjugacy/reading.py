"""A model's sites as functions of its declared values, and the tests that conjugacy needs."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.frontend.sites import Term, Trace
from bayesjax.graph.algebra import homogeneity
from bayesjax.graph.dependence import Dependence, Entangled
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.lookups import numbered
from bayesjax.graph.nodes import Node, substitute, variable, varying
from bayesjax.runtime.errors import ModelError

type Law = tuple[str, dict[str, Any]]  # the name of a NumPyro distribution, and its parameters


def broken(site: str, reason: str) -> ModelError:
    return ModelError(
        f"Site '{site}' breaks conjugacy, as it is written: {reason}. Use `bj.nuts`, or "
        "`bj.laplace` for a quick approximation."
    )


class Link(NamedTuple):
    """A parameter as `coefficient * site.ravel()[index] ** power`."""

    index: np.ndarray
    coefficient: np.ndarray


class Reading:
    """The terms, with a variable in `values` for the declared value of each site in `names`."""

    def __init__(self, trace: Trace, names: Collection[str]) -> None:
        sites = {site.name: site.value for site in trace.latents if site.name in names}
        self.values = {name: variable(node.shape) for name, node in sites.items()}
        leaves, treedef = jax.tree.flatten(trace.terms)
        replaced = substitute(leaves, {node: self.values[name] for name, node in sites.items()})
        self.terms: dict[str, Term] = {t.name: t for t in jax.tree.unflatten(treedef, replaced)}

    def parents(self, term: Term, *nodes: Node) -> list[str]:
        """The sites that these nodes of a term depend on."""
        names = {node: name for name, node in self.values.items()}
        found = [node for node in varying(nodes) if node.op == "variable"]
        if not names.keys() >= set(found):
            raise broken(term.name, "it depends on a site that is in a loop, or is itself drawn")
        return [names[node] for node in found]

    def link(self, term: Term, node: Node, site: str, power: float, shape: Any) -> Link:
        value = self.values[site]
        try:
            labels = Dependence({value: numbered(value.shape)}, 1)(node)
        except Entangled:
            labels = None
        is_power = homogeneity(node, value) == power
        if labels is None or not is_power or self.parents(term, node) != [site]:
            form = {1: "", 0.5: "the square root of ", -0.5: "the inverse square root of "}[power]
            raise broken(term.name, f"it must take {form}'{site}' as it is, or times data")
        (coefficient,) = evaluate([node], {value: np.ones(value.shape)})
        return Link(*(np.broadcast_to(a, shape) for a in (labels[..., 0].clip(0), coefficient)))


def data(term: Term, node: Node | None, default: float = 1.0) -> np.ndarray:
    if node is not None and node.varies:
        raise broken(term.name, "its value, weights or other parameters depend on a latent site")
    return np.asarray(default if node is None else value_of(node), float)


def weights(term: Term) -> np.ndarray:
    """How often each element of a term counts."""
    return np.broadcast_to(data(term, term.mask) * data(term, term.scale), term.elements.shape)
