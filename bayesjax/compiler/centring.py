"""Coordinates without the funnel of a hierarchical prior.

If `v ~ Normal(loc, scale)`, and the rest of the model says of `v` roughly what an observation
`estimate` of precision `information` would, then given its parents `v` is near

    Normal(w * loc + (1 - w) * estimate, scale * sqrt(w)),  w = 1 / (1 + scale**2 * information).

Sampling its standardised value instead is non-centred where the scale is small, and centred where
the data dominate (Kleppe 2019, "Dynamically rescaled Hamiltonian Monte Carlo"). The map is a
bijection with a known Jacobian whatever the two guesses are: they affect only the speed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.density import split
from bayesjax.frontend.sites import Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node, ancestors, substitute, variable


class Effect(NamedTuple):
    """A site whose unconstrained value is Normal, with a scale that is a parameter."""

    name: str
    position: Node
    loc: Node
    scale: Node


def find_effects(trace: Trace, multivariate: bool = False) -> list[Effect]:
    """With `multivariate`, also those whose `scale` is a Cholesky factor."""
    terms, effects = {term.name: term for term in trace.terms}, []
    earlier: set[Node] = set()
    for latent in trace.latents:
        term, shape = terms.get(latent.name), latent.position.shape
        if term and (
            (term.family in ("Normal", "LogNormal") and term.elements.shape == shape)
            or (term.family == "MultivariateNormal" and multivariate)
        ):
            loc, scale = (term.parameters[name] for name in sorted(term.parameters))
            parents = {node for node in ancestors([loc, scale]) if node.op == "variable"}
            if scale.varies and parents <= earlier:
                effects.append(Effect(latent.name, latent.position, loc, scale))
        earlier.add(latent.position)
    return effects


def _conditional(loc: Any, scale: Any, estimate: Any, information: Any) -> tuple[Any, Any]:
    weight, off = 1 / (1 + scale**2 * jnp.abs(information)), information < 0
    mean, spread = estimate + weight * (loc - estimate), scale * jnp.sqrt(weight)
    return jnp.where(off, 0.0, mean), jnp.where(off, 1.0, spread)


def _restored(standard: Any, mean: Any, spread: Any) -> tuple[Any, Any]:
    # Without the barrier XLA repeats this arithmetic for every row that reads an effect.
    return jax.lax.optimization_barrier(mean + spread * standard), jnp.log(spread)


@dataclass(frozen=True)
class Centring:
    """One choice of the guesses, which are flat vectors like a position. A negative
    `information` leaves a coordinate as it is."""

    trace: Trace
    effects: list[Effect]
    estimate: np.ndarray
    information: np.ndarray

    def _by_variable(self, vector: np.ndarray) -> dict[Node, np.ndarray]:
        variables = self.trace.variables
        return dict(zip(variables, split(vector, tuple(node.shape for node in variables))))

    @cached_property
    def _conditionals(self) -> dict[Node, tuple[Node, Node]]:
        """The mean and spread of each effect, in the original variables."""
        estimate, information = map(self._by_variable, (self.estimate, self.information))
        return {
            old: apply(_conditional, loc, scale, estimate[old], information[old])
            for _, old, loc, scale in self.effects
        }

    @cached_property
    def change(self) -> tuple[list[Node], Mapping[Node, Node], list[Node]]:
        """The new variables, each effect in terms of them, and the log Jacobians of that."""
        variables, log_dets = {node: node for node in self.trace.variables}, []
        replaced: dict[Node, Node] = {}
        for old, moments in self._conditionals.items():
            variables[old] = variable(old.shape)
            replaced[old], log_det = apply(
                _restored, variables[old], *substitute(moments, replaced)
            )
            log_dets.append(log_det)
        return list(variables.values()), replaced, log_dets

    def original(self, position: np.ndarray) -> np.ndarray:
        variables, replaced, _ = self.change
        given = dict(zip(variables, self._by_variable(position).values()))
        values = evaluate([replaced.get(node, node) for node in self.trace.variables], given)
        return np.concatenate([value.ravel() for value in values])

    def spreads(self, position: np.ndarray) -> np.ndarray:
        """The conditional standard deviations of all the effects."""
        given = self._by_variable(self.original(position))
        spreads = evaluate([spread for _, spread in self._conditionals.values()], given)
        return np.concatenate([spread.ravel() for spread in spreads])

    def standardised(self, original: np.ndarray) -> np.ndarray:
        position, given = original.copy(), self._by_variable(original)
        for old, target in self._by_variable(position).items():
            if old in self._conditionals:
                mean, spread = evaluate(self._conditionals[old], given)
                with np.errstate(all="ignore"):
                    target[...] = (target - mean) / spread
        return position

    def refined(
        self, position: np.ndarray, gradient: np.ndarray, curvature: np.ndarray
    ) -> Centring:
        """Better guesses, from the gradient and the diagonal curvature at a position.

        Taking away the prior's share of each leaves that of the rest of the model.
        """
        given = self._by_variable(self.original(position))
        estimate, information = np.zeros_like(position), np.zeros_like(position)
        parts = [*map(self._by_variable, (gradient, curvature, estimate, information))]
        for _, old, *prior in self.effects:
            loc, scale, spread = evaluate([*prior, self._conditionals[old][1]], given)
            slope, bend, guess, precision = (part[old] for part in parts)
            with np.errstate(all="ignore"):
                rest = bend / spread**2 - 1 / scale**2
                pull = slope / spread + (given[old] - loc) / scale**2
                # Much less than the prior's share is within the error of the subtraction.
                usable = np.isfinite(rest + pull) & (rest * scale**2 > 0.01)
                precision[...] = np.where(usable, rest, 0.0)
                guess[...] = np.where(usable, given[old] + pull / rest, 0.0)
        return Centring(self.trace, self.effects, estimate, information)
