"""The exact marginals of a purely discrete model.

Add a bonus to the log density for each state of each element. The gradient of the log evidence in
those bonuses, at zero, is the probability of that state.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.discrete.summing import SummedOut
from bayesjax.compiler.lowering import total
from bayesjax.conjugacy.reading import Law
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.closure import Closure, close
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import variable
from bayesjax.runtime.execution import call


def _bonus(table: Any, value: Any, low: Any) -> Any:
    return jnp.take_along_axis(table, (value - low)[..., None], axis=-1, mode="clip")[..., 0]


def _probabilities(function: Closure, tables: list[Any]) -> Any:
    return jax.value_and_grad(lambda tables: function(*tables)[0])(tables)


def enumerate_states(trace: Trace, points: list[Any]) -> tuple[float, dict[str, Law]]:
    """The log evidence, and the law of each site. The `points` span the sites' bounds."""
    SummedOut(trace)  # refuses what cannot be summed, in terms of the model's own sites
    tables, terms, lows = [], list(trace.terms), []
    for site in trace.discretes:
        bounds = np.hstack([np.ravel(b) for p in points for b in evaluate(site.bounds or (), p)])
        lows.append(low := min(int(bounds.min()), 0))
        tables.append(variable((*site.value.shape, int(bounds.max()) - low + 1)))
        bonus = apply(_bonus, tables[-1], site.value, np.int64(low))
        terms.append(Term(f"{site.name} ", Role.LIKELIHOOD, bonus, is_factor=True))
    summed = SummedOut(replace(trace, terms=terms))
    whole = total([*(term.elements for term in summed.terms), *summed.parts])
    arguments = close([whole], tables), [np.zeros(table.shape) for table in tables]
    value, found = call(_probabilities, *arguments)
    laws: dict[str, Law] = {}
    for site, low, probs in zip(trace.discretes, lows, found):
        family = next(term.distribution for term in trace.terms if term.name == site.name)
        if family and family.startswith("Bernoulli"):
            laws[site.name] = "BernoulliProbs", {"probs": probs[..., 1].clip(0, 1)}
        else:
            laws[site.name] = "CategoricalProbs", {"probs": probs.clip(0), "low": low}
    return float(value), laws
