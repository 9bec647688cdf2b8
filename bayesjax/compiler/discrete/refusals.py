"""The models whose discrete sites cannot be summed out, and what to tell their authors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpyro.distributions import constraints

from bayesjax.compiler.discrete.elimination import MOST_ENTRIES, MOST_STATES, Irregular, TooLarge
from bayesjax.compiler.discrete.enumeration import Tabulated, Unknowns
from bayesjax.frontend.running import quote_line
from bayesjax.frontend.sites import Discrete, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.dependence import Entangled
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.lookups import overrun, shorten_lookups
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node, ancestors, compact, user_line
from bayesjax.runtime.errors import ModelError

_NAMED = 4  # sites in one message


def _sites(trace: Trace, labels: np.ndarray) -> str:
    """The names of the sites that these labels belong to."""
    ends = np.cumsum([site.value.size for site in trace.discretes])
    found = np.unique(np.searchsorted(ends, labels[labels >= 0], side="right"))
    names = ", ".join(f"'{trace.discretes[i].name}'" for i in found[:_NAMED])
    return names + (f" and {len(found) - _NAMED} more" if len(found) > _NAMED else "")


def _cause(error: Entangled, place: str) -> str:
    if isinstance(error, Irregular):
        return "the elements are tied together in a network that is too large and irregular"
    if isinstance(error, TooLarge) and error.states <= MOST_STATES:
        return (
            f"{error.states:,} joint states for each of {error.rows:,} elements{place} exceed the "
            f"limit of {MOST_ENTRIES:,} numbers in one table"
        )
    count = np.count_nonzero(error.labels >= 0)
    what = f"{count:,} elements are tied together{place}" if count > 1 else "it has too many values"
    return f"{what}, and the limit is {MOST_STATES:,} joint states"


@contextlib.contextmanager
def explaining_size(trace: Trace, site: str | None = None) -> Iterator[None]:
    """Turn the discovery of too many joint states, in the term of `site`, into a message."""
    try:
        yield
    except Entangled as error:
        line = user_line(error.node) if error.node else None
        place = f" in site '{site}'" if site else ""
        place += f" at {quote_line(*line)}" if line else ""
        raise ModelError(
            f"Discrete site {_sites(trace, error.labels)} cannot be summed out: "
            f"{_cause(error, place)}. Let each term depend on fewer discrete values: write "
            "`f(theta)[z]` for `f(theta[z])` if `f` mixes its rows, as an adaptive solver does. Or "
            "sum them out yourself in a `factor`, or use a continuous prior, such as a horseshoe "
            "in place of a spike and slab."
        ) from None


def finite_range(site: Discrete, term: Term, unknowns: Unknowns) -> list[np.ndarray]:
    """The least and greatest value of each element, over the states of the sites before it."""
    if site.bounds is None:
        raise ModelError(
            f"Site '{site.name}' is discrete, and its values are not a finite range of integers: "
            "they are unbounded, as a Poisson's are, or tied together, as a Multinomial's are. So "
            "it cannot be summed out. Observe it, or list its values: use a `Categorical` from 0 "
            "to some largest value, with the same log probabilities."
        )
    if term.scale is not None and (term.scale.varies or (value_of(term.scale) != 1).any()):
        raise ModelError(
            f"Site '{site.name}' is discrete and under `handlers.scale`, which could weight "
            "each of its states or their sum. Take it out of the handler, or sum it out "
            "yourself, as `dist.MixtureSameFamily` does, and scale that."
        )
    found = []
    for bound, extreme in zip(site.bounds, (np.min, np.max)):
        node = unknowns.tabulate(bound).values if bound.varies else bound
        if node.varies or not np.isfinite(compact(value_of(node))).all():
            cause = "depends on a continuous site" if node.varies else "is infinite or missing"
            raise ModelError(
                f"Site '{site.name}' is discrete, and a bound of its values {cause}, so it cannot "
                "be summed out. Give it finite bounds that are data."
            )
        found.append(extreme(value_of(node), axis=0) if bound.varies else value_of(node))
    return found


def check_supports(trace: Trace, unknowns: Unknowns) -> None:
    """A continuous site must have one value, whatever the states of the discrete ones."""
    for latent in trace.latents:
        if reached := downstream([latent.value, latent.log_det], unknowns.labels):
            names = ", ".join(f"'{s.name}'" for s in trace.discretes if s.value in reached)
            raise ModelError(
                f"The support of site '{latent.name}' depends on the discrete site {names}, which "
                "therefore cannot be summed out. Sample it on a fixed support, such as (0, 1), "
                "and shift or scale it afterwards."
            )


def _is_checked(gather: Node) -> bool:
    """False if the user has given a value for indices out of range, or asked for a window.

    The mode "clip" does not count, since `vmap` gives it to plain indexing by one number.
    """
    params, fill = gather.params, gather.params["fill_value"]
    return not (
        (fill is not None and gather.dtype.kind == "f" and np.isfinite(fill))
        or any(params["slice_sizes"][i] > 1 for i in params["dimension_numbers"].start_index_map)
    )


def check_lookups(trace: Trace, term: Term, table: Tabulated) -> None:
    """JAX would clamp an index that some state takes out of range."""
    reached = set(table.states)
    for node in ancestors([table.values]):
        if reached.isdisjoint(node.inputs):
            continue
        reached.add(node)
        by_state = node.op == "gather" and node.inputs[1] in reached and not node.inputs[1].varies
        if by_state and _is_checked(node) and (found := overrun(node)):
            raise ModelError(
                f"Some values of {_sites(trace, table.scopes)} make site '{term.name}' read index "
                f"{found[0]} on an axis of size {found[1]}. Give the array an entry for every "
                "value, narrow the range of the discrete site, or `jnp.clip` the index."
            )


def _vanishes(value: Any, mask: Any) -> Any:
    return value == 0 if mask is None else (value == 0) & mask


def check_scales(trace: Trace, term: Term, unknowns: Unknowns) -> None:
    """A scale of zero is meant as a point mass, but its state would be dropped as impossible."""
    for condition in term.conditions:
        positive = type(condition.constraint) is type(constraints.positive)
        if positive and condition.parameter and downstream([condition.value], unknowns.labels):
            table = unknowns.tabulate(apply(_vanishes, condition.value, condition.mask))
            # Arbitrary values, at which nothing vanishes by chance.
            point = {
                node: np.sin(1.0 + i + np.arange(node.size)).reshape(node.shape)
                for i, node in enumerate(trace.variables)
            }
            if compact(evaluate(shorten_lookups([table.values], set()), point)[0]).any():
                raise ModelError(
                    f"Some values of {_sites(trace, table.scopes)} give site '{term.name}' a "
                    f"`{condition.parameter}` of 0, where {condition.distribution} has no density. "
                    "Use a small positive value. To switch a coefficient off, multiply it by the "
                    "indicator where it is used."
                )
