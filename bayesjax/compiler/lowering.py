"""Assemble the terms of a trace into a `Density`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.kinks import one_sided
from bayesjax.density import Density, Settings, Traits
from bayesjax.devices import Placement
from bayesjax.errors import ModelError
from bayesjax.frontend.sites import Term
from bayesjax.graph.capture import apply, body_of, custom_name
from bayesjax.graph.closure import close
from bayesjax.graph.nodes import Node, variable, varying
from bayesjax.graph.program import Program

# Operations that may lack a derivative of some mode or order, or may hide one that does.
_OPAQUE = {"custom_vjp_call", "pure_callback", "io_callback", "ffi_call", "custom_linear_solve"}
_MODES = [
    ("reverse", "forward"), ("reverse", "reverse"), ("forward", "forward"),
    ("reverse", "differences"), ("forward", "differences"),
]  # fmt: skip


class Knobs(NamedTuple):
    """The variables through which a graph reads the `Settings` of its density."""

    smoothing: Node
    thinning: Node
    placement: Placement  # and where that density will live
    terms: Sequence[Term]  # and those that it stands for, which a refusal names

    @classmethod
    def new(cls, placement: Placement, terms: Sequence[Term] = ()) -> Knobs:
        return cls(variable(()), variable((4,)), placement, terms)


def _sum(*parts: Any) -> Any:
    return sum((jnp.sum(part) for part in parts), np.float64(0))


def total(parts: Sequence[Node]) -> Node:
    """The sum of all elements. Those that depend on data alone are added up first, once."""
    fixed = apply(_sum, *(part for part in parts if not part.varies))
    return apply(_sum, fixed, *(part for part in parts if part.varies))


def cost(outputs: Sequence[Node]) -> tuple[int, int]:
    """The elements that one evaluation touches, and the most that one result holds."""
    work = footprint = 0
    for node in varying(outputs):
        inner = cost(body.outputs)[0] if (body := body_of(node)) else 0
        work += node.size + sum(child.size for child in node.inputs if not child.varies)
        work += inner * getattr(node.function, "length", 1)
        own_work, own_footprint = getattr(node.function, "cost", (0, 0))
        work, footprint = work + own_work, max(footprint, node.size, own_footprint)
    return work, footprint


def may_lack_derivatives(outputs: Sequence[Node]) -> bool:
    for node in varying(outputs):
        if node.op in _OPAQUE or type(node.function).__name__ in ("While", "Switch"):
            return True
        if node.op == "custom_jvp_call" and not custom_name(node):
            return True
        if node.op in ("igamma", "igammac", "regularized_incomplete_beta", "checkpoint", "remat"):
            return True
        if (body := body_of(node)) and may_lack_derivatives(body.outputs):
            return True
    return False


@lru_cache(maxsize=128)
def _known_modes(program: Program) -> list[tuple[str, str]]:
    """Empty until `_with_modes` has filled it in."""
    return []


def _with_modes(density: Density) -> Density:
    """Choose the first way of differentiating that JAX can trace."""
    vector = jax.ShapeDtypeStruct((density.size,), np.float64)
    known, failure = _known_modes(density.function.program), None
    for first, second in known or _MODES:
        attempt = replace(density, traits=replace(density.traits, first=first, second=second))
        if known:
            return attempt
        try:
            with jax.enable_x64():
                jax.jit(lambda d, x: d.linearize(x)[2](x)).lower(attempt, vector)
        except (TypeError, ValueError, NotImplementedError) as error:
            failure = failure or error
        else:
            known[:] = [(first, second)]
            return attempt
    raise ModelError(
        f"JAX cannot differentiate the model, in forward or reverse mode: {failure}"
    ) from failure


def lower(
    variables: Sequence[Node],
    log_density: Node,
    log_det: Node,
    knobs: Knobs,
    supplies: Mapping[Node, Any] | None = None,
) -> Density:
    """The density of the variables, from its value before the Jacobian and the log of that.
    `supplies` gives the values of any further variables."""
    supplies = supplies or {}
    outputs = one_sided([log_density, log_det])
    function = close(outputs, [*variables, *knobs[:2], *supplies], knobs.placement)
    work, footprint = cost(outputs)
    shapes = tuple(node.shape for node in variables)
    thins = knobs.thinning in varying(outputs)
    traits = Traits(
        shapes,
        work=work,
        footprint=footprint,
        thins=thins,
        single=knobs.placement.single,
        accelerated=knobs.placement.accelerated,
    )
    density = Density(function, np.array(Settings(), float), traits).supplied(*supplies.values())
    return _with_modes(density) if may_lack_derivatives(outputs) else density
