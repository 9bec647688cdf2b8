"""Choose the simulation that answers a call of `predict`, or refuse the call."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.gaps import Outputs, check_gaps
from bayesjax.frontend.simulation import Known, Simulation, simulate
from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import ancestors
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.dependence import drift, surroundings
from bayesjax.prediction import tables
from bayesjax.prediction.changes import OLD, Change
from bayesjax.prediction.fillers import filled
from bayesjax.prediction.groups import matched, naming_groups, with_groups
from bayesjax.prediction.growth import Comparison, Plan
from bayesjax.prediction.layouts import Layouts
from bayesjax.prediction.new_rows import plan_new_rows
from bayesjax.prediction.omissions import completed
from bayesjax.prediction.probes import Probe, broadcast, differing
from bayesjax.prediction.training import GROUPS, Training, named
from bayesjax.runtime.errors import DataError, warn

type Call = tuple[tuple[Any, ...], Mapping[str, Any]]


def _sizes(change: Change) -> list[str]:
    """The changed arguments that give a site another shape."""
    training, grown = change.training, change.extended + [GROUPS] * bool(change.groups)
    settings = [*grown, *change.integers]

    def shapes(reverted: Collection[str]) -> Any:
        try:
            return training.reference(change.laid_out(OLD, reverted=reverted)).shapes
        except Exception:  # This size must change together with another.
            return None

    return grown + [
        name
        for name in change.integers
        if change.is_length(name) or shapes(set(settings) - {name}) != shapes(settings)
    ]


def _anonymous(change: Change) -> list[str]:
    """The discrete sites of rows that cannot be the training rows, since there are fewer of them;
    or that have a value for each observation, where no array says which rows those are."""
    training = change.training
    fewer = {old for old, new in change.integers.values() if new < old} & training.lengths
    observed = {y.shape for y in training.observed.values()}
    unnamed = {shape for shape in observed if shape and not change.has_axis(shape)}
    shapes = {site.name: site.value.shape for site in training.trace.discretes}
    names = [name for name, shape in shapes.items() if fewer & set(shape) or shape in unnamed]
    sites = training.reference(training.arguments).sites if names else {}
    return [name for name in names if fewer or not sites[name].in_loop]


def _with_read_responses(change: Change) -> Change:
    """The change, with any response that the model also reads as an input taken for one."""
    training, names = change.training, change.changed_responses()
    if not names:
        return change
    old = {n: leaf for n, leaf in change.old.items() if set(names) & {*tables.columns(n, leaf)}}
    # A model that centres its input sees no change in a shift, but does in another order.
    orders = {name: np.roll(range(len(old[name])), 1) for name in old.keys() & names}
    rolled = {name: tables.take(old[name], {0: order}) for name, order in orders.items()}
    before, *others = (
        training.reference(change.laid_out(OLD, others=own)).values(training.observed)
        for own in (old, {}, old | rolled)
    )
    is_read = any(differing(before, other, broadcast) for other in others)
    return Change(training, change.arguments, names) if is_read else change


def _check_tables(change: Change, comparison: Comparison) -> None:
    """Refuse a changed table that the predictions read if some site belongs to particular rows,
    since it may hold their numbers. Also refuse a table of groups if one group's entry moves every
    row, as it does through a mean."""
    training = change.training
    if not change.tables:
        return
    before = training.reference(change.laid_out(OLD, reverted=change.tables))
    given = training.reference(change.laid_out(OLD)).values(training.observed)
    is_read = differing(before.values(training.observed), given, broadcast)
    if is_read and not (change.spans and change.has_same_units()):
        shapes = {name: training.points[0][name].shape for name in training.by_single_rows}
        aligned = [name for name, shape in shapes.items() if training.lengths.intersection(shape)]
        comparison.check_inherited(f"`{change.tables[0]}`", aligned)
    for name in filter(change.is_by_group, change.tables):
        old, new = change.old[name], change.new[name]
        is_by_latent = (tables.shape_of(old) or (0,))[0] in training.latent_lengths
        if is_read and is_by_latent and tables.is_relabelled(old, new):
            raise DataError(
                f"`{name}` lists other groups than the fit's, or lists them in another order, so "
                "they would get each other's fitted values. Pass the fitted groups first, in their "
                "order, and then any new ones."
            )
        try:
            after = training.probe(change.with_one_entry(name))
        except Exception:  # Its entries are labels, say, or it has other columns.
            continue
        for site, values in after.values(training.observed).items():
            shape = before.shapes[site]
            if shape and before.moved_rows({site: values}) == shape[0] > 1:
                raise comparison.refusal(site, f"`{name}`", before)


def _with_settings(change: Change, comparison: Comparison) -> Plan:
    """The plan for the training rows, under the settings and sizes of the prediction."""
    training, arguments = change.training, change.laid_out(OLD)
    trace = training.reference if change.spans else training.probe
    sizes = _sizes(change)
    anchor = change.laid_out(OLD, reverted=sizes)
    before = training.reference(anchor) if sizes else trace(arguments)
    if not change.is_padded:
        for name in before.grown:
            raise DataError(
                f"Latent site '{name}' was fitted with shape {training.points[0][name].shape}, and "
                f"these arguments give it {before.shapes[name]}. Its size must not change, except "
                "for new groups. An array with an entry for each group must then start with the "
                "fitted groups' entries."
            )
    _check_tables(change, comparison)
    if not change.spans and (redrawn := _anonymous(change)):
        return Plan(training.probe(arguments, redrawn=redrawn).simulation, "The rows are new")
    if not sizes:
        return Plan(before.simulation)
    after = trace(arguments)
    if after.simulation.forecast - before.simulation.forecast:
        before = training.reference(anchor, kept=after.simulation.forecast)
    inputs = [name for name in sizes if name not in training.responses]
    cause = ", ".join("groups" if name == GROUPS else f"`{name}`" for name in inputs)
    return comparison.extension(before, after, cause or f"`{sizes[0]}`", bool(change.extended))


def _check_padding(model: BoundModel, change: Change, settled: Probe) -> None:
    """New columns of a matrix may be the indicators of new groups, but not new predictors."""
    fitted = change.training.reference(change.training.arguments).sites
    for name, site in settled.sites.items():
        if site.kind == "drawn" and name not in fitted:
            raise DataError(
                f"The new columns of {change.names} add the site '{name}', which was not fitted. "
                "Pass the fitted columns."
            )
    for name in settled.grown:
        if name not in model.effects and not any(change.training.trace.plates[name]):
            raise DataError(
                f"Latent site '{name}' was fitted with shape "
                f"{change.training.points[0][name].shape}, and {change.names} gives it "
                f"{settled.shapes[name]}. Its size must not change: pass the fitted columns."
            )


def _plan_change(model: BoundModel, change: Change, comparison: Comparison) -> Plan:
    found = _with_settings(change, comparison)
    if not change.spans:
        return found
    settled = change.training.reference(change.laid_out(OLD))
    if found.simulation is not settled.simulation:
        settled = Probe(found.simulation, settled.points)
    if change.is_padded:
        _check_padding(model, change, settled)
    return plan_new_rows(Layouts(change, comparison, settled))


def _check_ignored(change: Change, found: Simulation, wanted: Collection[str] | None) -> None:
    """Refuse to predict an omitted response from a fresh draw of one that was given new values,
    or from a fresh draw of a latent site that those values measure."""
    sites = {n: site for n, site in change.training.response_sites.items() if site in found.sites}
    if len(set(sites.values())) < 2:
        return
    old, new = tables.all_columns(change.old), tables.all_columns(change.new)
    omitted = {site for name, site in sites.items() if new.get(name) is None}
    noise = {site.noise for site in found.sites.values()}
    for name, site in sites.items():
        if site in omitted or tables.equal(old.get(name), new[name]) or _is_filler(new[name]):
            continue
        drawn = noise.intersection(ancestors([found.sites[site].value]))
        for other in sorted(omitted if wanted is None else omitted.intersection(wanted)):
            if drawn.intersection(ancestors(found.sites[other].parameters)):
                raise DataError(
                    f"Site '{site}' is observed, so it is drawn anew, and the new `{name}` would "
                    f"not reach the prediction of '{other}'. Have the model compute '{other}' from "
                    f"`{name}` itself, or fit again with the new rows and '{other}' masked in "
                    f"them. To draw both sites, pass zeros for `{name}`."
                )


def _is_filler(response: Any) -> bool:
    array = tables.values(response)
    return tables.is_constant(array) or not np.any((array == array) & (array != 0))


def _total(arrays: list[Any]) -> Any:
    return sum((array.sum() for array in arrays), 0.0)


def _check_gaps(training: Training, found: Simulation) -> None:
    """Refuse a missing value that the model's own code turns into a number."""
    redrawn = training.points[0].keys() - found.given.keys()

    def outputs(simulation: Simulation) -> Outputs:
        sites = simulation.sites
        totals = {name: apply(_total, sites[name].parameters) for name in simulation.outputs}
        return Outputs(totals, Probe(simulation, training.points).inputs(0))

    def run(arguments: Arguments) -> Outputs:
        return outputs(training.probe(named(arguments), redrawn=redrawn).simulation)

    check_gaps(run, run(found.arguments), found.arguments)


def _is_unchanged(model: BoundModel) -> bool:
    """Only a warning, since a model may take its new rows from a global on purpose."""
    if changed := drift(model):
        warn(f"{changed} These predictions use the function as it is now.")
    return not changed


def plan(
    model: BoundModel,
    draws: Mapping[str, np.ndarray],
    call: Call,
    wanted: Collection[str] | None,
) -> Plan:
    """How to predict the `wanted` sites, by default all, for the arguments in `call`."""
    return planned(model, draws, call, wanted)[0]


def planned(
    model: BoundModel,
    draws: Mapping[str, np.ndarray],
    call: Call,
    wanted: Collection[str] | None,
) -> tuple[Plan, Change | None]:
    """The `plan`, and how the arguments differ from the training ones, if there are any."""
    function = model.definition.function
    example = {name: draws[name][0, 0] for name in model.trace.unknowns}
    if not any(call):
        _is_unchanged(model)
        simulation = simulate(function, model.arguments, Known(example))
        simulation.check(example)
        return Plan(simulation), None
    training = Training.of(model, draws)
    before, now = training.surroundings, surroundings(function)
    if before is None or [*map(id, before)] != [*map(id, now)]:
        training.surroundings = now if _is_unchanged(model) else None
    given, added = matched(model, Arguments.snapshot(function, *call))
    comparison = Comparison(training, wanted)
    with naming_groups(added):
        with np.errstate(all="ignore"):  # One row may have no standard deviation, say.
            given, stand_ins = filled(training, given)
            if added:
                arguments = with_groups(model, training, given, added)
            else:
                arguments = completed(training, named(given))
            change = _with_read_responses(Change(training, arguments))
            found, change.filled = _plan_change(model, change, comparison), stand_ins
        comparison.check_columns({name: n.shape for name, n in found.simulation.outputs.items()})
        _check_ignored(change, found.simulation, wanted)
        found.simulation.check(example)
    if change.has_gaps():
        _check_gaps(training, found.simulation)
    return found, change
