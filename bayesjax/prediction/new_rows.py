"""Predict rows that replace the training rows.

The model is run on training rows followed by the new ones. If the training rows come out as they
were fitted, then whatever the model computes from all rows has its fitted value, and the later rows
are right. Usually they are also what the model gives for the new rows alone, which is then the
simulation to run. A sample of the training rows stands in for all of them wherever it passes.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesjax.frontend.sites import Role
from bayesjax.prediction import tables
from bayesjax.prediction.changes import NEW, OLD, Rows
from bayesjax.prediction.growth import FROM_ALL_ROWS, Plan
from bayesjax.prediction.layouts import Layouts
from bayesjax.prediction.probes import Alignment, Probe, close, differing, leading, trailing
from bayesjax.prediction.series import plan_joint, plan_numbered, plan_series


def plan_new_rows(layouts: Layouts) -> Plan:
    """The plan for a prediction whose arguments replace the training rows."""
    change, comparison = layouts.change, layouts.comparison
    if alone := layouts.alone():  # Plain mistakes are best reported by the new rows' own numbers.
        comparison.check_columns(alone.shapes)
        if change.has_gaps():
            alone.simulation.check(layouts.training.points[0])
    for old, align in layouts.samples():
        if (joined := layouts.joined(old)) is None:
            continue
        outputs = comparison.outputs(layouts.settled, joined)
        if not any(layouts.has_grown(name, joined) for name in outputs):
            if old is not OLD:
                continue
            if joined.simulation.outputs.keys() - layouts.settled.sites.keys():
                return plan_numbered(layouts, joined)
            return layouts.as_given()  # The changed arrays are not the rows of anything wanted.
        elif _is_one_draw(layouts.settled, joined):
            if old is OLD:
                return plan_joint(layouts)
        elif found := _plan_joined(layouts, joined, old, align):
            return found
    return _plan_unjoined(layouts)


def _is_one_draw(before: Probe, joined: Probe) -> bool:
    """Whether the rows are elements of one multivariate site."""
    shared = before.sites.keys() & joined.sites.keys()
    return any(joined.sites[name].event_shape != before.sites[name].event_shape for name in shared)


def _plan_joined(layouts: Layouts, joined: Probe, old: Rows, align: Alignment) -> Plan | None:
    """A plan from these training rows. None means that it takes more of them to tell."""
    comparison, probe = layouts.comparison, joined
    lost = moved = layouts.moved(joined, align, layouts.local)
    # An observed site that only sums over the rows has no training value to go back to.
    observed = layouts.training.observed.keys() & moved
    if moved and all(layouts.has_grown(name, joined) for name in observed):
        probe = comparison.restored(layouts.settled, joined, align)
        lost = layouts.moved(probe, align, layouts.local)
    if not lost and not layouts.has_local_series:
        names, alone = comparison.sites(layouts.settled, probe), layouts.alone(layouts.local)
        later = layouts.values(probe, names, varied=True)
        if alone and not differing(layouts.values(alone, names, varied=True), later, trailing):
            return layouts.as_given()
        if found := _plan_later_rows(layouts, probe, old, align if moved else None):
            return found
    if old is not OLD:
        return None
    if lost and _is_rearranged(layouts, joined):
        return layouts.as_given()
    if lost and not joined.simulation.has_reversed_scan:
        raise comparison.refusal(lost[0], layouts.change.names, joined)
    if not layouts.is_same_units:
        comparison.check_inherited(layouts.change.names, layouts.local)
    return plan_series(layouts, probe)


def _plan_later_rows(
    layouts: Layouts, joined: Probe, old: Rows, restore: Alignment | None
) -> Plan | None:
    """The plan to take the new rows from `joined`, if all its rows come out the same after another
    copy of the training rows. Then none depends on its place or on the other new rows."""
    if (layouts.local and layouts.is_same_units) or _reads_tables_by_place(layouts):
        return None
    if (again := layouts.probe(old, old, NEW, redrawn=layouts.local)) is None:
        return None
    if restore:
        again = layouts.comparison.restored(layouts.settled, again, restore)
    names = layouts.comparison.sites(layouts.settled, joined)
    once, twice = (layouts.values(probe, names, varied=True) for probe in (joined, again))
    if differing(once, twice, trailing):
        return None
    layouts.comparison.check_factors(joined, layouts.local, [Role.PRIOR])
    layouts.comparison.check_factors(joined, joined.grown, (Role.PRIOR, Role.UNLABELLED))
    shapes = {
        name: tuple(2 * a - b for a, b in zip(node.shape, again.shapes[name]))
        for name, node in joined.simulation.outputs.items()
        if name in again.shapes
    }
    return layouts.later_rows(joined, shapes, FROM_ALL_ROWS)


def _reads_tables_by_place(layouts: Layouts) -> bool:
    """Whether a table is not as it was given, or holds integers that may point at the new rows, as
    the numbers of the censored ones do. Those rows no longer stand where it says."""
    change, count = layouts.change, max(count for _, count in layouts.change.spans)
    arrays = (tables.values(change.new[name]) for name in change.tables)
    points = any(array.dtype.kind in "iu" and array.max(initial=0) < count for array in arrays)
    return points or bool(change.completed_tables)


def _is_rearranged(layouts: Layouts, joined: Probe) -> bool:
    """Whether the model only sorts or stacks its rows, so that `joined` holds the values of the
    training rows and of the new rows alone, in another order. Quantile groups do that too, but not
    for many copies of one row."""
    count, row = max(layouts.change.fitted_lengths), Rows(True, slice(1))
    alone = layouts.alone(layouts.local)
    one = layouts.probe(row, redrawn=layouts.local, observed={})
    copies = layouts.probe(OLD, Rows(True, np.zeros(count, int)), redrawn=layouts.local)
    if layouts.has_local_series or not (alone and one and copies):
        return False
    names = [n for n in layouts.comparison.sites(layouts.settled, joined) if n in alone.sites]

    def holds(times: int, both: np.ndarray, old: np.ndarray, new: np.ndarray) -> bool:
        if both.shape == old.shape == new.shape:
            return close(old, both) and close(old, new)
        parts = np.sort(np.append(old, np.repeat(new, times)))
        return parts.size == both.size and close(parts, np.sort(both, axis=None))

    def is_union(whole: Probe, part: Probe, times: int) -> bool:
        found = [layouts.values(probe, names) for probe in (whole, layouts.settled, part)]
        return all(
            holds(times, *arrays)
            for name in names
            for arrays in zip(*(own.get(name, ()) for own in found))
        )

    return is_union(joined, alone, 1) and is_union(copies, one, count)


def _plan_unjoined(layouts: Layouts) -> Plan:
    """The plan for a model that cannot run on more rows than it was fitted to."""
    change, cause = layouts.change, layouts.error
    count = max(change.fitted_lengths)
    layouts.require_alone(layouts.local)
    first_two = Rows(False, slice(2))
    if change.has_same_length() and not layouts.probe(first_two, latents={}):
        # The number of rows is written into the model, so only a shape can mark a local site.
        layouts.local = [name for name in layouts.latents if count in layouts.settled.shapes[name]]
        is_sound = _halves_agree(layouts, count // 2) and (
            layouts.is_same_units or _rows_are_apart(layouts)
        )
    else:
        start = layouts.probe(first_two) if change.starts_alike() else None
        is_sound = not layouts.local and (
            layouts.ignores_earlier_rows() or layouts.agrees(start, layouts.settled, leading)
        )
    if not layouts.is_same_units:
        layouts.comparison.check_inherited(change.names, layouts.local)
    if not is_sound:
        raise layouts.comparison.unchecked(change.names, cause) from cause
    return layouts.as_given()


def _rows_are_apart(layouts: Layouts) -> bool:
    """Whether each element of each local site belongs to one row, and not to a series."""
    return set(layouts.local) <= set(layouts.training.by_single_rows)


def _halves_agree(layouts: Layouts, half: int) -> bool:
    """Whether the first half of the rows keep their law when the other half are exchanged."""
    first, second, counts = slice(half), slice(half, None), dict(layouts.change.spans)

    def head(left: np.ndarray, right: np.ndarray) -> Any:
        index = (*(first if size in counts else slice(None) for size in left.shape), ...)
        return (left[index], right[index]) if left.shape == right.shape else None

    return all(
        layouts.agrees(layouts.probe(Rows(new, first), Rows(not new, second)), whole, head)
        for new, whole in ((False, layouts.settled), (True, layouts.require_alone()))
    )
