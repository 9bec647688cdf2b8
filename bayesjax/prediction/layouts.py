"""Run a model on training rows and new rows, laid out one after another."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from bayesjax.frontend.simulation import Simulation
from bayesjax.frontend.sites import Role, Term
from bayesjax.graph.capture import apply
from bayesjax.graph.mapping import Static
from bayesjax.graph.nodes import Node
from bayesjax.prediction.changes import NEW, OLD, Change, Rows
from bayesjax.prediction.growth import Comparison, Plan
from bayesjax.prediction.probes import (
    Alignment,
    Probe,
    Values,
    close,
    differing,
    leading,
    subset,
    trailing,
)
from bayesjax.prediction.training import remembered, stem
from bayesjax.runtime.errors import DataError

_MANY = 500  # training rows, past which a sample of them is tried first
_SOLVER = 1e-3  # the difference that an adaptive solver may make when its output times change

type Shapes = dict[str, tuple[int, ...]]


def _last(sizes: tuple[int, ...], array: Any) -> Any:
    return array[tuple(slice(whole - size, None) for whole, size in zip(array.shape, sizes))]


def _cropped(simulation: Simulation, shapes: Shapes) -> Simulation:
    """A simulation that returns only the last elements of some sites."""

    def crop(node: Node, shape: tuple[int, ...]) -> Node:
        sizes = tuple(map(min, node.shape, shape[len(shape) - node.ndim :]))
        return node if sizes == node.shape else apply(Static(_last, sizes), node)

    sites, drawable = dict(simulation.sites), simulation.leaves()
    for name, shape in shapes.items():
        sites[name] = replace(sites[name], value=crop(sites[name].value, shape))
        if leaf := drawable.get(name):
            drawable[name] = leaf._replace(parameters=[crop(n, shape) for n in leaf.parameters])

    def cropped(term: Term) -> Term:
        conditions = [
            replace(own, value=crop(own.value, shapes[term.name]))
            if term.name in shapes and own.aligned and not own.constraint.event_dim
            else own
            for own in term.conditions
        ]
        return replace(term, conditions=conditions)

    terms = list(map(cropped, simulation.terms))
    return simulation._replace(sites=sites, drawable=drawable, terms=terms)


class Layouts:
    """The experiments for one prediction of new rows.

    Attributes:
        settled: The model on the training rows, under the prediction's settings.
        local: The latent sites that have values for each row, once `joined` has found them.
        error: Why the model last failed on a layout.
    """

    def __init__(self, change: Change, comparison: Comparison, settled: Probe) -> None:
        self.change, self.comparison, self.settled = change, comparison, settled
        self.training = change.training
        self.latents = [name for name in self.training.points[0] if name in settled.sites]
        self.local: list[str] = []
        self.error: Exception | None = None

    def _with_room(self, probe: Probe) -> Probe:
        """A model that counts the groups in its rows finds too few if some have none."""
        for site, _ in self.change.groups.short(probe.shapes) if self.change.groups else ():
            raise DataError(f"These rows give site '{site}' no element for a new group.")
        return probe

    def probe(self, *layout: Rows, **known: Any) -> Probe | None:
        """The model on these rows; None if it fails."""
        try:
            found = self.training.probe(self.change.laid_out(*layout), **known)
            return self._with_room(found) if any(rows is NEW for rows in layout) else found
        except Exception as error:  # A model may insist on a size, an order or known labels.
            self.error = error
            return None

    @remembered
    def _alone(self, redrawn: frozenset[str]) -> Probe | Exception:
        try:
            alone = self.training.probe(self.change.arguments, redrawn=redrawn, observed={})
            return self._with_room(alone)
        except Exception as error:  # It may lack some of the groups, or a statistic.
            return error

    def alone(self, redrawn: Collection[str] = ()) -> Probe | None:
        """The model on the arguments as they were given; None if it fails."""
        return found if isinstance(found := self._alone(frozenset(redrawn)), Probe) else None

    def require_alone(self, redrawn: Collection[str] = ()) -> Probe:
        if isinstance(found := self._alone(frozenset(redrawn)), Exception):
            raise found
        return found

    @cached_property
    def is_same_units(self) -> bool:
        return self.change.has_same_units()

    @property
    def has_local_series(self) -> bool:
        """Whether a local site is in a loop, where it can take no stand-in values."""
        return any(self.settled.sites[name].in_loop for name in self.local)

    def samples(self) -> Iterator[tuple[Rows, Alignment]]:
        """Ever more of the training rows, each with a way to find them among all."""
        (count, new), *others = self.change.spans
        if count > max(_MANY, 2 * new) and not others:
            size = 0
            for levels in (False, True):
                rows = self.training.sample(count, levels)
                if size < (size := len(rows)) < count / 2:
                    yield Rows(False, rows), partial(subset, rows, count)
        yield OLD, leading

    def _find_local(self, old: Rows) -> list[str]:
        """The latent sites that grow, or become more, when rows are repeated."""
        once, twice = (self.probe(*[old] * n, latents={}, observed={}) for n in (1, 2))
        if once is None or twice is None:
            return []
        numbered = set(map(stem, twice.sites.keys() - once.sites.keys()))
        return [
            name
            for name in self.latents
            if once.shapes.get(name) != twice.shapes.get(name) or stem(name) in numbered
        ]

    def joined(self, old: Rows) -> Probe | None:
        """The model on these training rows and then the new ones."""

        def probe() -> Probe | None:
            redrawn = [name for name in self.local if not self.settled.sites[name].in_loop]
            return self.probe(old, NEW, redrawn=redrawn)

        joined = probe()
        if not self.local and any(
            own is None
            or own.shapes.get(name) != self.settled.shapes[name]
            or len(own.sites) > len(self.settled.sites)
            for own in (joined, self.alone())
            for name in self.latents
        ):
            self.local = self._find_local(old)
            return probe() if self.local else joined
        return joined

    def values(self, probe: Probe, names: Collection[str], varied: bool = False) -> Values:
        return probe.values(names, self.local, varied)

    def has_grown(self, name: str, joined: Probe) -> bool:
        return joined.shapes[name] != self.settled.shapes[name]

    def moved(self, joined: Probe, align: Alignment, local: Collection[str]) -> list[str]:
        """The sites whose training rows are not as they were fitted."""
        names = self.comparison.sites(self.settled, joined)
        count = min(self.change.fitted_lengths)
        before = self.settled.before_forecast(self.settled.values(names, local), count)
        ends = [align, *[trailing] * (joined.simulation.has_reversed_scan and align is leading)]
        return differing(before, joined.values(names, local), *ends)

    def agrees(self, probe: Probe | None, other: Probe, align: Alignment) -> bool:
        """Whether the rows that two probes share have one law, to the accuracy of a solver."""
        if probe is None:
            return False
        names = self.comparison.sites(other, probe)
        first, second = self.values(other, names), self.values(probe, names)
        return not differing(first, second, align, tolerance=_SOLVER)

    def ignores_earlier_rows(self) -> bool:
        """Whether the last two training rows come out alone as they do after the others."""
        return self.agrees(self.probe(Rows(False, slice(-2, None))), self.settled, trailing)

    def _check_other_units(self) -> None:
        """Refuse rows that differ from the training rows only in how they are measured, as by a
        number of trials or a standard error. They may as well be the fitted units as new ones."""
        before, after = self.settled, self.require_alone(self.local)
        names = [name for name in self.training.observed if name in after.sites]
        old, new = (self.values(probe, names) for probe in (before, after))
        changed = [
            node
            for name in old
            for node, first, second in zip(before.sites[name].parameters, old[name], new[name])
            if first.shape != second.shape or not close(first, second)
        ]
        if changed and not any(node.varies for node in changed):
            for name in (name for name in self.local if name not in self.training.discretes):
                raise DataError(
                    f"Site '{name}' has a value for each row, and the new {self.change.names} does "
                    "not say whether these are the fitted units or as many new ones. For the "
                    "fitted units, give the model an argument that tells them apart, such as their "
                    "numbers. For new units, predict fewer or more of them at once."
                )

    def as_given(self, redrawn: list[str] | None = None) -> Plan:
        """The plan to run the model on the new rows. By default their local sites are drawn anew,
        unless they are the training units. Even then, a site for only some rows, such as those
        with gaps, is kept only if nothing has changed that could pick other rows."""
        if redrawn is None:
            redrawn = self.local
            if redrawn and self.is_same_units:
                counts = self.change.fitted_lengths
                sparse = [n for n in redrawn if counts.isdisjoint(self.settled.shapes[n])]
                redrawn = sparse if sparse and self.change.has_other_flags() else []
            elif redrawn and self.change.has_same_length():
                self._check_other_units()
        alone = self.require_alone(redrawn)
        self.comparison.check_factors(alone, redrawn + alone.grown, [Role.PRIOR])
        reason = f"Site '{redrawn[0]}' has a value for each row" if redrawn else ""
        return Plan(alone.simulation, reason)

    def later_rows(self, joined: Probe, shapes: Shapes, reason: str) -> Plan:
        """The plan to run the model on both kinds of rows, and return sites of these `shapes`."""
        outputs = self.comparison.outputs(self.settled, joined)
        totals = [n for n in outputs if self.comparison.is_summary(n, self.settled, joined)]
        for name in differing(self.settled.values(totals), joined.values(totals), leading):
            raise DataError(
                f"Site '{name}' sums up all the rows, and this model can predict "
                f"{self.change.names} only together with training rows. Leave it out, with "
                "`fit.predictor(sites=...)`."
            )
        simulation = _cropped(joined.simulation, shapes)
        try:
            simulation.check(self.training.points[0])
        except DataError:
            if alone := self.alone(self.local):  # Its message has the right row numbers.
                alone.simulation.check(self.training.points[0])
            raise
        return Plan(simulation, reason)
