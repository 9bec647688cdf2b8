"""Check that more groups, steps or appended rows leave the fitted ones as they were."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from bayesjax.frontend.simulation import Simulation
from bayesjax.frontend.sites import Role
from bayesjax.prediction.probes import Alignment, Probe, broadcast, differing, leading, trailing
from bayesjax.prediction.statistics import with_training_statistics
from bayesjax.prediction.training import Training
from bayesjax.runtime.errors import DataError

FROM_ALL_ROWS = "The model computes something from all its rows"


class Plan(NamedTuple):
    """A simulation, and why it is not just the model on the given arguments, if it is not."""

    simulation: Simulation
    reason: str = ""


class Comparison:
    """Compares the sites that a prediction returns, by default all, between simulations."""

    def __init__(self, training: Training, wanted: Collection[str] | None) -> None:
        self.training, self.wanted = training, wanted

    def outputs(self, before: Probe, after: Probe) -> list[str]:
        """The sites of both on which the wanted ones may depend."""
        return [
            name
            for name in after.simulation.outputs
            if name in before.sites
            if self.wanted is None or name in self.wanted or name in self.training.points[0]
        ]

    def is_summary(self, name: str, before: Probe, after: Probe) -> bool:
        """Whether a site is a deterministic summary, such as a total, which more rows may move."""
        shape = before.shapes[name]
        is_fixed = shape == after.shapes[name] and self.training.lengths.isdisjoint(shape)
        return after.sites[name].kind == "deterministic" and is_fixed

    def sites(self, before: Probe, after: Probe) -> list[str]:
        """The outputs that must not move, observed ones first."""
        names = [n for n in self.outputs(before, after) if not self.is_summary(n, before, after)]
        return sorted(names, key=lambda name: name not in self.training.observed)

    def restored(self, before: Probe, after: Probe, align: Alignment) -> Probe:
        """`after`, with the statistics of `before`."""
        names = [
            name
            for name in self.outputs(before, after)
            if len(before.sites[name].parameters) == len(after.sites[name].parameters)
        ]
        simulation = with_training_statistics(before.simulation, after.simulation, names, align)
        return Probe(simulation, after.points)

    def refusal(self, name: str, cause: str, probe: Probe) -> DataError:
        """The error for a site whose training rows move when `cause` changes."""
        grown = [own for own in probe.grown if not probe.sites[own].in_loop]
        if grown:
            why = (
                f"The model ties the elements of '{grown[0]}' together, as a mean, a softmax or a "
                "sum to zero does, or numbers them afresh. Fit it with room for the new groups, "
                "which need no rows, and pass their codes"
            )
        else:
            why = (
                f"{FROM_ALL_ROWS}, such as knots, ranks, a boundary or codes for labels, and the "
                "fit's value of that cannot be recovered. Compute it outside the model, from the "
                "training rows, and pass it in"
            )
        if probe.sites[name].kind == "deterministic":
            why += f"; or leave '{name}' out, with `fit.predictor(sites=...)`"
        return DataError(
            f"Site '{name}' cannot be predicted for the new {cause}, which would change its "
            f"predictions for the training rows too. {why}."
        )

    def unchecked(self, cause: str, error: Exception | None) -> DataError:
        """The error for a model that fails on the training rows and the new ones together."""
        return DataError(
            f"The model cannot run on the training rows followed by the new {cause}, and without "
            "them it may not compute what it did at the fit. Make its sizes follow its arguments, "
            f"and compute codes and statistics outside it. It said: {error}"
        )

    def check_columns(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a column that has multiplied the rows."""
        for name, observed in self.training.observed.items():
            shape = shapes.get(name, ())
            if len(shape) > observed.ndim > 0 and shape[-1] == shape[-2] > 1:
                raise DataError(
                    f"These arguments give site '{name}' the shape {shape}, where it was fitted "
                    f"with {observed.shape}. Is one a column (n, 1)? `ravel()` turns it into a "
                    "vector."
                )

    def check_inherited(self, cause: str, redrawn: Collection[str] = ()) -> None:
        """Refuse to hand the fitted values of single rows on to whatever rows take their places."""
        for name in self.training.by_single_rows:
            if name not in redrawn:
                raise DataError(
                    f"Each element of '{name}' belongs to one training row, and the new {cause} "
                    "would inherit them. Have the model find those rows and their number itself, "
                    "as with `np.flatnonzero(np.isnan(x))`; new rows then get draws of their own."
                )

    def check_factors(self, probe: Probe, names: Sequence[str], roles: Collection[Role]) -> None:
        """Refuse to draw elements of these sites from their own priors if a factor reads them."""
        factors = [t.name for t in self.training.trace.terms if t.is_factor and t.role in roles]
        factors = [name for name in factors if name in probe.sites]
        for name in names if factors else ():
            first, second = (probe.at(factors, 0, probe.noise([name], level)) for level in (0, 1))
            for factor in differing(first, second, broadcast):
                raise DataError(
                    f"The factor '{factor}' reads the new elements of '{name}', which therefore "
                    "cannot be drawn from that site's own prior. Fit the model with them in it. If "
                    "the factor is a likelihood, say so: "
                    f"bj.model(fn, factors={{'{factor}': 'likelihood'}})."
                )

    def check_events(self, before: Probe, after: Probe) -> None:
        """Refuse to draw more of an observed vector without regard to what was observed."""
        for name in self.training.observed.keys() & self.outputs(before, after):
            site = after.sites[name]
            is_continued = site.noise is not None and site.noise.shape != site.value.shape
            if site.event_shape > before.sites[name].event_shape and not is_continued:
                raise DataError(
                    f"Site '{name}' is one joint draw for all its rows, so new rows depend on the "
                    "observed ones. Only a `MultivariateNormal` or a `GaussianRandomWalk` with the "
                    "fitted batch shape can be conditioned on those. Write it as one, or condition "
                    "it yourself on `fit.draws`."
                )

    def extension(self, before: Probe, after: Probe, cause: str, restore: bool) -> Plan:
        """The plan for `after`, whose sites start with the elements of those of `before`. With
        `restore`, statistics that have moved may be given their old values."""
        self.check_events(before, after)
        names = self.sites(before, after)
        resized = [name for name in names if before.shapes[name] != after.shapes[name]]
        if all(after.sites[name].kind == "deterministic" for name in resized):  # a finer grid, say
            names = [name for name in names if name not in resized]
        ends = [leading, trailing] if after.simulation.has_reversed_scan else [leading]
        lost = moved = differing(before.values(names), after.values(names), *ends)
        probe = after
        # A site that only sums over the rows has no training value to go back to.
        if moved and restore and (after.grown or set(moved) <= set(resized)):
            probe = self.restored(before, after, leading)
            lost = differing(before.values(names), probe.values(names), *ends)
        if lost:
            raise self.refusal(moved[0], cause, after)
        self.check_factors(probe, after.grown, (Role.PRIOR, Role.UNLABELLED))
        return Plan(probe.simulation, FROM_ALL_ROWS if moved else "")
