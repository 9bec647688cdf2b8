"""A density over a batch of rows, which are supplied afresh at each call."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.lowering import Knobs, lower, total
from bayesjax.core.density import Density
from bayesjax.frontend.sites import Role
from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import variable
from bayesjax.graph.rows import NotRowWise, Rows
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import ModelError


def _weighted(share: Any, rest: Any, weights: Any, elements: list[Any]) -> Any:
    return share * rest + sum(weights @ e.reshape(len(weights), -1).sum(axis=1) for e in elements)


def minibatches(compilation: Compilation, batch: int) -> tuple[Density, list[np.ndarray]]:
    """The density of `optimize.stochastic.Rows`, and its columns. The rows are the leading axis of
    the longest likelihoods."""
    summed = compilation.summed
    observed = (Role.LIKELIHOOD, Role.UNLABELLED)
    terms = [term for term in summed.terms if term.role in observed and term.elements.varies]
    count = max((term.elements.shape[0] for term in terms if term.elements.shape), default=0)
    chosen = [term for term in terms if term.elements.shape[:1] == (count,)]
    try:
        rows = Rows([term.elements for term in chosen])
    except NotRowWise:
        raise ModelError(
            f"The rows of site '{chosen[0].name}' depend on each other, or each has a parameter of "
            "its own, so they cannot be taken in minibatches. Use another `method`."
        ) from None
    if not rows.leaves:
        raise ModelError(
            "Minibatches need an observed site, or a `factor` that is not summed, with a row for "
            "each observation and no discrete latent site behind it. Use another `method`."
        )
    columns = rows.columns()
    share, weights = variable(()), variable((batch,))
    given = [variable((batch, *column.shape[1:]), column.dtype) for column in columns]
    axes = [axis for _, axis in rows.leaves]
    leaves = [apply(jnp.moveaxis, x, source=0, destination=axis) for x, axis in zip(given, axes)]
    names = {term.name for term in chosen}
    rest = total([*(t.elements for t in summed.terms if t.name not in names), *summed.parts])
    value = apply(_weighted, share, rest, weights, rows.rebuild(leaves, batch))
    log_det = apply(jnp.multiply, share, total([site.log_det for site in summed.trace.latents]))
    supplies = {node: np.zeros(node.shape, node.dtype) for node in [share, weights, *given]}
    knobs = Knobs.new(Placement(compilation.placement.devices[:1]))
    return lower(compilation.trace.variables, value, log_det, knobs, supplies), columns
