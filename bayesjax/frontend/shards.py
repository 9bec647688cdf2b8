"""Check that a model means the same when each process sees only its own rows."""

from __future__ import annotations

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import Role, Trace
from bayesjax.frontend.tracing import bind
from bayesjax.graph.evaluate import evaluate
from bayesjax.runtime.errors import Error, ModelError


def _terms(trace: Trace, position: np.ndarray) -> dict[str, np.ndarray]:
    values = evaluate([term.elements for term in trace.terms], Layout(trace).point(position))
    return {term.name: value for term, value in zip(trace.terms, values)}


def _coupled_site(
    definition: Definition, trace: Trace, arguments: Arguments, position: np.ndarray
) -> str:
    """A site whose density changes when the last rows are left out, if there is one."""
    roles = Role.LIKELIHOOD, Role.UNLABELLED
    observed = {term.name: term.elements.shape for term in trace.terms if term.role in roles}
    lengths = {shape[0] for shape in observed.values() if shape}
    count = max(min(lengths, default=0) * 9 // 10, 1)
    try:
        whole = _terms(trace, position)
        fewer = _terms(bind(definition, arguments.first_rows(count, lengths)), position)
    except (Error, ValueError):  # Even the parameters depend on the rows.
        return trace.terms[0].name
    for name, values in whole.items():
        part = fewer[name]
        own = values[: len(part)] if name in observed and values.ndim else values
        if own.shape != part.shape or not np.allclose(own, part, 1e-11, 1e-11, equal_nan=True):
            return name
    return ""


def check_shards(
    definition: Definition, trace: Trace, arguments: Arguments, position: np.ndarray
) -> None:
    """Every process stops if any one must, since the others would wait for it for ever."""
    discrete = next((site.name for site in trace.discretes), "")
    site = discrete or _coupled_site(definition, trace, arguments, position)
    values = _terms(trace, position)
    prior = sum(values[t.name].sum() for t in trace.terms if t.role in (Role.PRIOR, Role.IMPROPER))
    names = [term.name for term in trace.terms]
    flags, *rest = definition.placement.gathered(
        [names.index(site) if site else -1, prior, position.size, len(names)]
    ).T
    if flags.max() >= 0:
        raise ModelError(
            f"Site '{names[int(flags.max())]}' is discrete or depends on all the rows at once, as "
            "through `x.mean()` or `len(x)`, but each process has only its own. Compute such "
            "things over all the data beforehand, and pass them in."
        )
    if not np.allclose(rest, np.array(rest)[:, :1], 1e-11, 1e-11, equal_nan=True):
        raise ModelError(
            "The processes have different parameters or priors. Give each the same model, and "
            "the same sizes."
        )
