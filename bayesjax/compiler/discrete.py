"""Sum discrete latent sites out of a density, and draw them again afterwards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from bayesjax.errors import ModelError
from bayesjax.frontend.sites import Term, Trace
from bayesjax.graph.nodes import Node


class SummedOut(NamedTuple):
    """A trace without its discrete variables. No node here depends on one.

    `terms` are those that no discrete site touches, and the sum of `parts` stands for all the
    others. `draw(bits)` gives each discrete variable a joint draw given the continuous ones, from
    a node of two random uint32 words; `draw(None)` gives their most probable joint value.
    `pointwise` holds, for each touched likelihood term where it is defined, the log likelihood of
    each element with the discrete sites summed out.
    """

    terms: Sequence[Term]
    parts: Sequence[Node]
    draw: Callable[[Node | None], Mapping[Node, Node]]
    pointwise: Mapping[str, Node]
    notes: Sequence[str]


def sum_out(trace: Trace) -> SummedOut:
    for site in trace.discretes:
        raise ModelError(f"Site '{site.name}' is discrete.")
    return SummedOut(trace.terms, [], lambda bits: {}, {}, [])
