"""Find the operation at which a density, or its gradient, stops being a number."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.derivatives import operation_name
from bayesjax.compiler.lowering import total
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.sites import Term
from bayesjax.graph.capture import apply
from bayesjax.graph.closure import Closure, close
from bayesjax.graph.evaluate import evaluate, evaluate_all
from bayesjax.graph.nodes import Node, rewrite, user_line, variable, varying
from bayesjax.graph.program import held_by, operations
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.target import Target
from bayesjax.runtime.execution import call

type Point = Mapping[Node, Any]

_ROUNDING = 1e-12  # of the largest eigenvalue, more than rounding takes from the least
_TRIED = 8  # positions, at each of which the model is evaluated in NumPy


class Origin(NamedTuple):
    """The operation that first gives NaN on the way to a site, in its value or its derivative."""

    site: str
    node: Node
    in_gradient: bool = False
    by_rounding: bool = False  # whether it is a Cholesky factor that exact arithmetic would find

    def explanation(self) -> str:
        """The cause and the remedy, to follow a colon."""
        start = f"on the way to site '{self.site}', {operation_name(self.node)}"
        if self.by_rounding:
            return (
                f"{start} is given a matrix that is singular to within rounding, so that it has "
                "no reliable Cholesky factor. Keep it positive definite with jitter on its "
                "diagonal, as in `K + 1e-6 * jnp.eye(len(K))`."
            )
        if "cholesky" in held_by(self.node) and not self.in_gradient:
            return (
                f"{start} gives NaN, as a Cholesky factor is when its matrix is not positive "
                "definite. Build the matrix so that it always is, as from `LKJCholesky`, or if it "
                "is a kernel's, add jitter to its diagonal."
            )
        if self.in_gradient:
            return (
                f"{start} has no finite derivative. `jnp.where` differentiates the branch that it "
                "does not take, so make that branch safe too: `jnp.log(jnp.where(x > 0, x, 1))`. "
                "`sqrt` and `norm` have no derivative at zero, nor where their argument underflows "
                "to it, and an infinite bound in the data has none either: use a large finite one."
            )
        return (
            f"{start} gives NaN. Keep its arguments within its domain, by bounds in the priors or "
            "by rewriting it."
        )


def _gaps(value: Any) -> np.ndarray:
    """Where a node's value is NaN; for several results, whether any is."""
    if isinstance(value, list | tuple):
        return np.any([_gaps(part).any() for part in value])
    return np.isnan(value) if getattr(value.dtype, "kind", "") in ("f", "c") else np.False_


@np.errstate(all="ignore")
def _is_barely_singular(node: Node, values: Point) -> bool:
    """Whether a node factors matrices whose least eigenvalue, in any units, is lost in rounding."""
    if node.op != "cholesky":
        return False
    matrices = values[node.inputs[0]]
    scales = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
    correlations = matrices / scales[..., None] / scales[..., None, :]
    if not np.isfinite(correlations).all():
        return False
    spectra = np.linalg.eigvalsh(correlations)
    return bool(abs(np.min(spectra[..., 0] / spectra[..., -1])) < _ROUNDING)


def singular_factor(target: Target, position: np.ndarray) -> Origin | None:
    """A Cholesky factor that is mostly rounding error at this position, if there is one."""
    terms = [t for t in target.model.trace.terms if "cholesky" in operations([t.elements])]
    if not terms:
        return None
    point = target.model.layout.point(target.lift_mode(position))
    values = evaluate_all([term.elements for term in terms], point)
    for term in terms:
        for node in varying([term.elements]):
            if _is_barely_singular(node, values):
                return Origin(term.name, node, by_rounding=True)
    return None


def of_value(terms: Sequence[Term], point: Point) -> Origin | None:
    """Where the model's own code makes a NaN that reaches a term. None if there is no such place,
    as when a parameter merely leaves the range that its distribution allows."""
    values = evaluate_all([term.elements for term in terms], point)

    def shared_gaps(node: Node, child: Node) -> int:
        """The branch that a `where` does not take may hold harmless NaNs in other elements."""
        own, other = _gaps(values[node]), _gaps(values[child])
        return int(np.sum(own & other)) if own.shape == other.shape else int(other.any())

    for term in terms:
        node = term.elements
        if np.isfinite(values[node]).all():
            continue
        while spoilt := [c for c in node.inputs if c.varies and _gaps(values[c]).any()]:
            node = spoilt[int(np.argmax([shared_gaps(node, child) for child in spoilt]))]
        if _gaps(values[node]).any() and (user_line(node) or node.op == "cholesky"):
            return Origin(term.name, node, by_rounding=_is_barely_singular(node, values))
    return None


def _slopes(function: Closure, shifts: Any, *values: Any) -> Any:
    return jax.grad(lambda shifts: function(*shifts, *values)[0])(shifts)


def _spoilt_edges(outputs: Sequence[Node], point: Point) -> set[tuple[Node, Node]]:
    """The operands, as (operation, input), along which the gradient flows back NaN or infinite.
    Each gets a shift of zero added, and one reverse pass gives the derivative in each shift."""
    shifts: dict[tuple[Node, Node], Node] = {}

    def shifted(node: Node, rebuilt: Node) -> Node | None:
        inputs = [
            apply(jnp.add, new, shifts.setdefault((node, old), variable(())))
            if old.varies and old.dtype is not None and old.dtype == np.float64
            else new
            for old, new in zip(node.inputs, rebuilt.inputs)
        ]
        return rebuilt.with_inputs(inputs) if node.varies and inputs else None

    function = close([total(rewrite(outputs, shifted))], [*shifts.values(), *point])
    slopes = call(_slopes, function, np.zeros(len(shifts)), *map(np.asarray, point.values()))
    return {edge for edge, slope in zip(shifts, slopes) if not np.isfinite(slope)}


def of_gradient(terms: Sequence[Term], point: Point) -> Origin | None:
    """The operation that turns a finite gradient into one that is not, which then reaches a
    variable."""
    outputs = [term.elements for term in terms]
    edges = _spoilt_edges(outputs, point)
    edges |= {(node, node.inputs[0]) for _, node in edges if node.op == "pick"}
    passing_on, reached = {child for _, child in edges}, set(point)
    for node in varying(outputs):
        if any((node, child) in edges and child in reached for child in node.inputs):
            if node not in passing_on:
                site = next(term.name for term in terms if node in varying([term.elements]))
                return Origin(site, node, in_gradient=True, by_rounding=node.op == "cholesky")
            reached.add(node)
    return None


def has_density(model: BoundModel, point: Point) -> bool:
    """Whether the log density at a point of the whole posterior is finite."""
    summed = model.compilation.summed
    parts = evaluate([*(term.elements for term in summed.terms), *summed.parts], point)
    return all(np.isfinite(part).all() for part in parts)


def first_origin(
    target: Target, positions: Sequence[np.ndarray], gradient: bool = False
) -> Origin | None:
    """What is undefined at the first few of these positions, if anything is. With `gradient`, a
    position that has a density is one that lacks a gradient."""
    whole, terms = target.model, target.model.trace.terms
    points = [whole.layout.point(target.lift_mode(x)) for x in positions[:_TRIED]]
    for point in points:
        if origin := of_value(terms, point):
            return origin
    if gradient and whole.density.traits.first == "reverse":
        for point in points:
            if has_density(whole, point):
                return of_gradient(terms, point)
    return None


def check_origin(origin: Origin | None, where: str) -> list[Finding]:
    """The warning of a fit that met such a place."""
    if origin is None:
        return []
    what = "gradient" if origin.in_gradient else "density"
    text = f"The {what} is NaN {where}, so the fit may be cut off there: {origin.explanation()}"
    return [warning("nan_region", text, [origin.site])]
