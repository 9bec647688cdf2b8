"""Everything that is derived from a trace, each on first use."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler import kinks
from bayesjax.compiler.concavity import is_log_concave
from bayesjax.compiler.discrete.summing import SummedOut
from bayesjax.compiler.latent import LatentStructure, latent_structure
from bayesjax.compiler.lowering import Knobs, cost, lower, total
from bayesjax.compiler.passes import Declined, attempt
from bayesjax.compiler.placing import placed
from bayesjax.compiler.plates import Plate, plate_of
from bayesjax.compiler.reparameterisation import PseudoData, Reparameterisation
from bayesjax.compiler.rewrites import rewrite_term
from bayesjax.compiler.simplify.pipeline import simplified
from bayesjax.compiler.small_matrices import without_lapack
from bayesjax.core.density import Density
from bayesjax.core.findings import listed
from bayesjax.frontend.sites import Role, Term, Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node, owned, substitute
from bayesjax.graph.operations import LEAK, is_opaque
from bayesjax.graph.program import operations
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import ModelError

type Point = Mapping[Node, Any]
type Smoothed = tuple[Density, Callable[[Point, float], str | None]]


def event_axes(term: Term, are_apart: bool = True) -> tuple[int, ...]:
    """Those within one observation. Independent elements that `to_event` all joins stay apart."""
    is_all = are_apart and term.event_dims == term.elements.ndim
    return () if is_all else tuple(range(-term.event_dims, 0))


class Compilation:
    def __init__(self, trace: Trace, optimize: bool, placement: Placement) -> None:
        self.trace, self.optimize, self.placement = trace, optimize, placement
        self.notes: list[str] = []  # on the passes over the whole density that declined
        self._knobs = Knobs.new(placement, trace.terms, [] if optimize else None)

    @cached_property
    def summed(self) -> SummedOut:
        return SummedOut(self.trace)

    @cached_property
    def structure(self) -> LatentStructure:
        return latent_structure(self.trace, self.notes)

    def stepwise_sites(self) -> list[str]:
        step = partial(kinks.stepwise_sites, self.trace)
        return attempt("search for steps", step, self.notes) or []

    def is_log_concave(self) -> bool:
        step = partial(is_log_concave, self.trace)
        return attempt("test of log-concavity", step, self.notes) or False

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

    def simplified(self, outputs: list[Node], keeps_rows: bool = False) -> list[Node]:
        """The parts of another form of this density, ready to compile."""
        return simplified(outputs, self.placement, [], keeps_rows) if self.optimize else outputs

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
        return is_opaque(operations([term.elements for term in self.trace.terms]))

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

    def plate(self, mapped: tuple[Reparameterisation, PseudoData] | None = None) -> Plate | None:
        """The density of a few elements, in the model's own coordinates or in `mapped` ones."""

        def step() -> Plate:
            parts = [*(term.elements for term in self.summed.terms), *self.summed.parts]
            parts, variables = [*parts, self._totals[1]], self.trace.variables
            if mapped:
                change, data = mapped
                parts = [*substitute(parts, change.replaced), *change.log_dets]
                parts = substitute(parts, dict(zip(change.data, map(owned, data))))
                variables = change.variables
            return plate_of(total(parts), variables, self.placement)

        plain = self.optimize and not (self.is_opaque or self.placement.single)
        return attempt("updates of a block", step, self.notes) if plain else None

    @cached_property
    def _rough(self) -> tuple[Node, dict[Node, Node], list[Node]]:
        """The density as it was written, with its kinks and the margins of its walls."""
        roots = [*(term.elements for term in self.summed.terms), *self.summed.parts]
        margins = [margin for term in self.summed.terms for margin in term.margins]
        gaps = attempt("search for kinks", lambda: kinks.find_kinks(roots), self.notes)
        return total(roots), gaps or {}, margins

    def smoothed(self, points: Sequence[Point]) -> Smoothed | None:
        """The density without kinks or walls, if it has any, at a scale that suits `points`; and a
        function that says which of the two a mode found at some width is pressed against."""
        return attempt("smoothing of kinks", lambda: self._smoothed(points), self.notes)

    def _smoothed(self, points: Sequence[Point]) -> Smoothed | None:
        whole, gaps, margins = self._rough
        if not (gaps or margins) or self.placement.spans_hosts:
            return None
        sizes, width = kinks.typical_gaps(gaps, points), self._knobs.smoothing
        rounded = kinks.smoothed(whole, sizes, margins, width)

        def locate(point: Point, width: float) -> str | None:
            # The mode stays within some widths of what holds it, and far from all the rest.
            for margin in evaluate(margins, point):
                if margin.min() < width**0.5 * max(np.median(margin[np.isfinite(margin)]), 1.0):
                    return "wall"
            values = evaluate([gaps[node] for node in sizes], point)
            closed = any(np.abs(v).min() < 1e4 * width * s for v, s in zip(values, sizes.values()))
            return "kink" if closed else None

        return lower(self.trace.variables, rounded, self._totals[1], self._knobs), locate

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
            term.name: apply(
                jnp.sum, elements[term.name], axis=event_axes(term, term.name in untouched)
            )
            for term in self.trace.terms
            if term.role is Role.LIKELIHOOD and term.name in elements
        }

    def explanation(self) -> Iterator[str]:
        """What the compiler found, in lines of text."""
        traits, latents = self.density.traits, {site.name: site for site in self.trace.latents}
        for term in self.trace.terms:
            family = f"{term.family} " if term.family else ""
            yield f"  {term.name}: {family}{term.role}, shape {term.elements.shape}"
            if term.name in latents and latents[term.name].kinds.any():
                yield f"    transformed by {type(latents[term.name].transform).__name__}"
            yield from (f"    {note}" for note in self.rewritten.get(term.name, (0, []))[1])
        yield from self.summed.notes
        if self.structure.field:
            parts = zip(["Random effects", "Fixed effects", "Hyperparameters"], self.structure[:3])
            yield " ".join(f"{title}: {listed(names)}." for title, names in parts if names)
        self.stepwise_sites()  # for its note, if it declines
        concave = self.is_log_concave()
        declined = dict.fromkeys([*(self._knobs.notes or ()), *self.summed.declined, *self.notes])
        yield from (f"{note[0].upper()}{note[1:]}." for note in declined)
        if not self.optimize:
            yield "Rewrites are off (optimize=False)."
        if concave:
            yield "The density is log-concave, so one start finds its mode."
        yield f"Gradient: {traits.first} mode. Second derivatives: {self.density.second_mode}."
