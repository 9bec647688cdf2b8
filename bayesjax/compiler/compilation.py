"""Everything that is derived from a trace, each on first use."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler import kinks
from bayesjax.compiler.derivatives import may_lack_derivatives
from bayesjax.compiler.discrete.summing import SummedOut, sum_out
from bayesjax.compiler.latent import LatentStructure, latent_structure
from bayesjax.compiler.lowering import Knobs, cost, lower, total
from bayesjax.compiler.passes import Declined, attempt
from bayesjax.compiler.placing import placed
from bayesjax.compiler.reparameterisation import Reparameterisation
from bayesjax.compiler.rewrites import rewrite_term
from bayesjax.compiler.small_matrices import without_lapack
from bayesjax.core.density import Density
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node, substitute
from bayesjax.graph.operations import LEAK
from bayesjax.graph.program import operations
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import ModelError

type Point = Mapping[Node, Any]


class Compilation:
    def __init__(self, trace: Trace, optimize: bool, placement: Placement) -> None:
        self.trace, self.optimize, self.placement = trace, optimize, placement
        self.notes: list[str] = []  # on the passes over the whole density that declined
        self._knobs = Knobs.new(placement, trace.terms)

    @cached_property
    def summed(self) -> SummedOut:
        return sum_out(self.trace)

    @cached_property
    def structure(self) -> LatentStructure:
        return latent_structure(self.trace, self.notes)

    @cached_property
    def rewritten(self) -> dict[str, tuple[Node, list[str]]]:
        """For each term, a node with the same sum, and notes on what was done to it."""
        return {term.name: self._rewrite(term) for term in self.summed.terms}

    def _rewrite(self, term: Term) -> tuple[Node, list[str]]:
        placement, node, notes = self.placement, term.elements, list[str]()
        observed = term.role in (Role.LIKELIHOOD, Role.UNLABELLED)
        if observed and placement.spans_hosts:
            try:
                return placed(term, placement)
            except Declined as reason:
                raise ModelError(
                    f"Site '{term.name}' cannot be shared among processes: {reason}. If it is a "
                    "factor of the prior, label it so with `factors=`."
                ) from None
        moves = observed and (placement.rows or placement.single) and term.elements.varies
        if self.optimize:  # Streaming through a cache is for one CPU.
            thinning = None if moves or placement.accelerated else self._knobs.thinning
            found = attempt("rewrite", lambda: rewrite_term(term, thinning), notes)
            node, notes = found or (node, notes)
        # A term that the rewrites have shrunk gains nothing from more devices, or fewer digits.
        if moves and 4 * cost([node])[1] > term.elements.size:
            moved = attempt("sharding or float32", lambda: placed(term, placement), notes)
            return moved or (node, notes)
        return node, notes

    def _with_small_loops(self, outputs: list[Node]) -> list[Node]:
        found = attempt("loops for small matrices", lambda: without_lapack(outputs), self.notes)
        return found or outputs

    def with_data(self, data: Mapping[Node, np.ndarray]) -> Density:
        """The density of a trace whose data are variables too, with examples of those."""
        whole = self._with_small_loops([self._totals[0]])[0]
        return lower(self.trace.variables, whole, self._totals[1], self._knobs, data)

    @cached_property
    def _totals(self) -> tuple[Node, Node]:
        """The rewritten log density, and the log Jacobian."""
        for term in self.trace.terms:
            if LEAK in operations([term.elements]):
                raise ModelError(
                    f"Site '{term.name}' uses a function whose custom derivative closes over a "
                    "traced value, such as a parameter. Pass that to the function as an argument."
                )
        whole = total([*(node for node, _ in self.rewritten.values()), *self.summed.parts])
        log_det = total([latent.log_det for latent in self.summed.trace.latents])
        return self._with_small_loops([whole])[0] if self.optimize else whole, log_det

    @property
    def is_opaque(self) -> bool:
        """Whether some mode or order of derivative may be missing."""
        return may_lack_derivatives([term.elements for term in self.trace.terms])

    @cached_property
    def density(self) -> Density:
        return lower(self.trace.variables, *self._totals, self._knobs)

    def apart(self) -> tuple[Density, Density]:
        """The prior, and the likelihood."""
        summed, sides = self.summed, ([], [])  # type: ignore[var-annotated]
        for term in summed.terms:
            sides[term.role is Role.LIKELIHOOD].append(self.rewritten[term.name][0])
        share = total(summed.prior_parts)
        likelihood = apply(jnp.subtract, total([*sides[1], *summed.parts]), share)
        return (
            lower(self.trace.variables, total([*sides[0], share]), self._totals[1], self._knobs),
            lower(self.trace.variables, likelihood, total([]), self._knobs),
        )

    def reparameterised(self, change: Reparameterisation) -> Density:
        """The density in other coordinates. `supplied` gives it other pseudo-data."""
        whole, log_det = substitute(self._totals, change.replaced)
        whole, log_det = self._with_small_loops([whole, total([log_det, *change.log_dets])])
        supplies = dict(zip(change.data, change.no_data))
        return lower(change.variables, whole, log_det, self._knobs, supplies)

    @cached_property
    def _rough(self) -> tuple[Node, dict[Node, Node], list[Node]]:
        """The density as it was written, with its kinks and the margins of its walls."""
        roots = [*(term.elements for term in self.summed.terms), *self.summed.parts]
        margins = [margin for term in self.summed.terms for margin in term.margins]
        gaps = attempt("search for kinks", lambda: kinks.find_kinks(roots), self.notes)
        return total(roots), gaps or {}, margins

    def smoothed(
        self, points: Sequence[Point]
    ) -> tuple[Density, Callable[[Point, float], str | None]] | None:
        """The density without kinks or walls, if it has any, at a scale that suits `points`; and a
        function that says which of the two a mode found at some width is pressed against."""
        return attempt("smoothing of kinks", lambda: self._smoothed(points), self.notes)

    def _smoothed(
        self, points: Sequence[Point]
    ) -> tuple[Density, Callable[[Point, float], str | None]] | None:
        whole, gaps, margins = self._rough
        if not (gaps or margins) or self.placement.spans_hosts:
            return None
        sizes, width = kinks.typical_gaps(gaps, points), self._knobs.smoothing
        density = lower(
            self.trace.variables,
            kinks.smoothed(whole, sizes, margins, width),
            self._totals[1],
            self._knobs,
        )

        def locate(point: Point, width: float) -> str | None:
            # The mode stays within some widths of what holds it, and far from all the rest.
            for margin in evaluate(margins, point):
                if margin.min() < width**0.5 * max(np.median(margin[np.isfinite(margin)]), 1.0):
                    return "wall"
            values = evaluate([gaps[node] for node in sizes], point)
            closed = any(np.abs(v).min() < 1e4 * width * s for v, s in zip(values, sizes.values()))
            return "kink" if closed else None

        return density, locate

    def reported(self, bits: Node | None) -> dict[str, Node]:
        """The latent and deterministic sites. Discrete ones are drawn with `bits`, or take their
        most probable values without."""
        nodes = substitute(list(self.trace.reported.values()), self.summed.draw(bits))
        return dict(zip(self.trace.reported, nodes))

    def pointwise(self) -> dict[str, Node]:
        """The log likelihood of each observation, on the original rows."""
        untouched = {term.name: term.elements for term in self.summed.terms}
        elements = {**untouched, **self.summed.pointwise}
        return {
            term.name: apply(_SumLast(term.event_dims), elements[term.name])
            for term in self.trace.terms
            if term.role is Role.LIKELIHOOD and term.name in elements
        }


class _SumLast(int):
    def __call__(self, elements: Any) -> Any:
        return jnp.sum(elements, axis=tuple(range(-self, 0)))
