"""Predict new rows where a row depends on its place, or on the rows before it.

The new rows may be the training rows under other inputs, their continuation, or a series of their
own. The arguments must show which.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from bayesjax.graph.mapping import downstream
from bayesjax.prediction.changes import NEW, OLD
from bayesjax.prediction.growth import Plan
from bayesjax.prediction.layouts import Layouts
from bayesjax.prediction.probes import Probe, Values, broadcast, differing, leading, trailing
from bayesjax.prediction.training import named, stem
from bayesjax.runtime.errors import DataError

_SKIP = 1.75  # times the longest training step: more than a long month or weekend, less than two
_JITTER = 0.1  # the share by which a kernel's jitter may part a process's values at equal inputs


def _ambiguity(layouts: Layouts, name: str) -> DataError:
    return DataError(
        f"Site '{name}' depends on the place of each row among the others, as in a series, a lag "
        f"or a rank, and {layouts.change.names} does not say where the new rows stand. Append "
        "them to the training rows, and take the later predictions. For the training rows under "
        "other inputs, also pass a column that tells them apart, such as a date."
    )


def _appended(layouts: Layouts) -> Plan:
    """The new rows as they come out after the training rows, given all that was fitted."""
    change, before = layouts.change, layouts.settled
    after = layouts.training.probe(change.laid_out(OLD, NEW))
    simulation = layouts.comparison.extension(before, after, change.names, True).simulation
    shapes = {
        name: tuple(a - b or a for a, b in zip(node.shape, before.shapes[name]))
        for name, node in simulation.outputs.items()
        if name in before.shapes
    }
    reason = "The new rows depend on the training rows"
    return layouts.later_rows(Probe(simulation, after.points), shapes, reason)


def _steps_heed(layouts: Layouts, name: str, times: np.ndarray) -> bool:
    """Whether the steps from row to row change when this column takes these other values."""
    training, arguments = layouts.training, layouts.change.laid_out(OLD, NEW)
    other = named(training.call(arguments).with_columns({name: times}))
    redrawn = [own for own in layouts.local if not layouts.settled.sites[own].in_loop]

    def steps(probe: Probe) -> Values:
        """Without a trend, which reads the times too."""
        names = [own for own in probe.simulation.outputs if own not in redrawn]
        first, second = (probe.at(names, 0, probe.stand_ins(redrawn, i)) for i in (0, 1))
        effects: Values = {n: [a - 1.0 * b for a, b in zip(first[n], second[n])] for n in names}
        return {**effects, **probe.values(redrawn, redrawn)} if redrawn else first

    given, closed = (steps(training.probe(own, redrawn=redrawn)) for own in (arguments, other))
    return bool(differing(given, closed, broadcast))


def _require_next_rows(layouts: Layouts) -> None:
    """Refuse new rows that skip some times, if the model takes one step for each row. Any column
    that rises may be the time."""
    change, skips = layouts.change, []
    counts = {count + more: count for count, more in change.spans if count > 2}
    for name, times in layouts.training.call(change.laid_out(OLD, NEW)).numbers.items():
        is_input = times.ndim == 1 and times.size in counts and name not in change.responses
        if is_input and np.all(times[1:] > times[:-1]):
            gaps = np.diff(times)
            usual = gaps[: counts[times.size] - 1].max()
            long = gaps / usual > _SKIP
            closed = times[0] + np.append(0 * usual, np.where(long, usual, gaps).cumsum())
            if not long.any() or _steps_heed(layouts, name, closed):
                return
            skips.append((name, *times[long.argmax() :][:2]))
    for name, before, after in skips:
        raise DataError(
            f"`{name}` skips from {before} to {after}, but the model takes one step for each row, "
            "however far apart they are. Pass a row for every time in between too."
        )


def _restarted(layouts: Layouts, redrawn: list[str]) -> Plan:
    """The new rows as a series of their own. It has the training rows' statistics if neither
    series changes when the other follows it."""
    alone = layouts.require_alone(redrawn)
    is_reversed = alone.simulation.has_reversed_scan
    order = -1 if is_reversed else 1
    training_first = layouts.probe(*(OLD, NEW)[::order], observed={})
    new_first = layouts.probe(*(NEW, OLD)[::order], redrawn=redrawn, observed={})
    if training_first is None or new_first is None:
        raise layouts.comparison.unchecked(layouts.change.names, layouts.error)
    names = layouts.comparison.sites(alone, new_first)
    own = alone.before_forecast(alone.values(names), min(n for _, n in layouts.change.spans))
    moved = differing(own, new_first.values(names), leading, *[trailing] * is_reversed)
    for name in moved or layouts.moved(training_first, leading, ()):
        raise layouts.comparison.refusal(name, layouts.change.names, alone)
    return layouts.as_given(redrawn)


def _is_process(layouts: Layouts, names: Collection[str]) -> bool:
    """Whether the local sites move a repeated row as they move the original, as those of a
    Gaussian process do and the steps of a series do not."""
    if layouts.has_local_series or not (twice := layouts.probe(OLD, OLD)):
        return False
    names = [name for name in names if name not in layouts.local]
    first, second = (twice.at(names, 0, twice.stand_ins(layouts.local, i)) for i in (0, 1))
    gaps = []
    for name, originals in layouts.settled.values(names).items():
        for original, one, other in zip(originals, first[name], second[name]):
            effect = np.subtract(one, other, dtype=float)
            if effect.ndim == original.ndim and effect.any():
                early, late = leading(original, effect)[1], np.flip(trailing(original, effect)[1])
                gaps.append(np.abs(early - late).max() / np.abs(effect).max())
    return bool(gaps) and bool(np.max(gaps) <= _JITTER)


def plan_joint(layouts: Layouts) -> Plan:
    """For rows that are the elements of one multivariate site."""
    if layouts.is_same_units:
        return _restarted(layouts, [])
    for term in layouts.training.trace.terms:
        if term.distribution == "GaussianRandomWalk":
            if not layouts.change.continues():
                raise _ambiguity(layouts, term.name)
            _require_next_rows(layouts)
    return _appended(layouts)


def plan_numbered(layouts: Layouts, joined: Probe) -> Plan:
    """For a Python loop that gives each row sites of its own, such as `f"y{i}"`."""
    if layouts.is_same_units:
        return _restarted(layouts, [])
    change, found = layouts.change, _restarted(layouts, layouts.local)
    alone = layouts.require_alone(layouts.local)
    # Sites that read earlier draws state their own start, as those of a scan do.
    parameters = [node for site in alone.sites.values() for node in site.parameters]
    is_chain = bool(downstream(parameters, {alone.simulation.bits}))
    is_own_series = is_chain or change.has_same_length() or change.starts_alike()
    if is_own_series and not (layouts.local or change.continues()):
        return found
    for kind in dict.fromkeys(map(stem, alone.simulation.outputs)):
        own, both = ([n for n in p.sites if stem(n) == kind] for p in (alone, joined))
        later = dict(zip(own[::-1], [*layouts.values(joined, both).values()][::-1]))
        moved = differing(layouts.values(alone, own), later, trailing)
        if moved and len(both) > len(own):
            raise _ambiguity(layouts, moved[0])
    return found


def plan_series(layouts: Layouts, joined: Probe) -> Plan:
    """For rows that come out otherwise in `joined`, after the training rows, than elsewhere."""
    change, names = layouts.change, layouts.comparison.sites(layouts.settled, joined)
    if layouts.is_same_units:
        return _restarted(layouts, [])
    if layouts.local and _is_process(layouts, names):
        return _appended(layouts)
    if change.continues():
        _require_next_rows(layouts)
        return _appended(layouts)
    for name in layouts.local:
        if name not in layouts.training.discretes or not joined.sites[name].in_loop:
            raise _ambiguity(layouts, name)
    # A scan of sites states its own start, and so describes a new series as well as the old.
    is_scan = any(joined.sites[name].in_loop for name in names)
    if is_scan or change.has_same_length() or change.starts_alike():
        return _restarted(layouts, layouts.local)
    if layouts.ignores_earlier_rows():
        return _restarted(layouts, [])
    raise _ambiguity(layouts, max(names, key=lambda name: layouts.has_grown(name, joined)))
