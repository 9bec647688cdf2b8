"""Arguments that the fit was given and a prediction is not.

A setting keeps its training value. An array along the rows cannot, so it may be left out only if
that leaves the training rows' predictions as they were, as for responses, masks and weights.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from bayesjax.graph.mapping import downstream
from bayesjax.prediction import tables
from bayesjax.prediction.changes import Change
from bayesjax.prediction.probes import broadcast, differing
from bayesjax.prediction.tables import Named
from bayesjax.prediction.training import Training, remembered
from bayesjax.runtime.errors import DataError


def _label(parent: str, key: Any) -> str:
    return f"{parent}[{key!r}]" if parent else key


def _omitted(old: Any, new: Any, parent: str = "") -> Iterator[tuple[str, Any]]:
    """The arguments, entries of dictionaries and columns that `new` lacks."""
    if type(old) is dict and type(new) is dict:
        for key, value in old.items():
            label = _label(parent, key)
            yield from _omitted(value, new[key], label) if key in new else [(label, value)]
    elif tables.are_frames(old, new):
        yield from tables.columns(parent, old, without=tables.columns(parent, new)).items()


def _restored(old: Any, new: Any, names: Collection[str], parent: str = "") -> Any:
    """`new`, with the training values of these omitted arguments and entries."""
    if type(old) is not dict or type(new) is not dict:
        return new
    found = {k: _restored(old.get(k), v, names, _label(parent, k)) for k, v in new.items()}
    return found | {k: v for k, v in old.items() if _label(parent, k) in names}


def _without(training: Training, old: Any, names: Collection[str], parent: str = "") -> Any:
    if columns := tables.column_names(old):
        return training.frame(parent, *(c for c in columns if _label(parent, c) not in names))
    if type(old) is not dict:
        return old
    labels = {key: _label(parent, key) for key in old}
    return {k: _without(training, old[k], names, n) for k, n in labels.items() if n not in names}


@remembered
def _matters(training: Training, names: frozenset[str]) -> bool:
    """Whether leaving these out changes the law of an observed site in the training rows."""
    whole = training.reference(training.arguments)
    try:
        part = training.reference(_without(training, training.arguments, names))
    except Exception:  # The model needs them.
        return True
    sites = [name for name in training.observed if name in part.sites]
    if names <= training.responses:
        # Without its responses a model may read its own draws instead, or take another form.
        sites = [
            name
            for name in sites
            if not downstream(part.sites[name].parameters, {part.simulation.bits})
            if [n.shape for n in part.sites[name].parameters]
            == [n.shape for n in whole.sites[name].parameters]
        ]
    elif not training.observed:
        sites = [name for name, site in part.sites.items() if site.kind == "deterministic"]
    return bool(differing(whole.values(sites), part.values(sites), broadcast))


def is_harmless(training: Training, names: Collection[str]) -> bool:
    return not (names and _matters(training, frozenset(names)))


def completed(training: Training, arguments: Named) -> Named:
    """The arguments of a prediction, with the settings of the fit that they leave out."""
    omitted = dict(_omitted(training.arguments, arguments))
    if not omitted:
        return arguments
    change = Change(training, arguments)
    resized = change.resized_lengths()

    def lengths(name: str) -> set[int]:
        leaves = tables.leaves({name: omitted[name]}).values()
        sizes = {size for leaf in leaves for size in tables.shape_of(leaf) or ()}
        return sizes | ({leaf for leaf in leaves if type(leaf) is int} & change.row_lengths())

    by_row = {name for name in omitted if lengths(name) & (training.lengths | resized)}
    by_row |= training.responses & omitted.keys()
    left_out = by_row
    if not is_harmless(training, by_row):
        responses = by_row & training.responses
        left_out = responses if is_harmless(training, responses) else set()
        for name in (name for name in omitted if name in by_row - left_out):
            if is_harmless(training, left_out | {name}):
                left_out = left_out | {name}
            elif lengths(name) & resized or not _can_restore(training, arguments, name):
                advice = _advice(training, name)
                raise DataError(
                    f"The fit was given `{name}`, and the model fails or predicts otherwise "
                    f"without it. Pass it for the new rows too. {advice}. "
                    f"{training.call(arguments).lacking()}".strip()
                )
    return _restored(training.arguments, arguments, omitted.keys() - left_out)


def _advice(training: Training, name: str) -> str:
    if name in training.responses:
        return "To predict, zeros will do, unless a row reads the responses"
    if (
        name not in training.leaves
        and tables.values(training.given.columns.get(name)).dtype == bool
    ):
        return "If it is a dummy, make the new rows' dummies without `drop_first`"
    return "If you mean the model's default, pass that"


def _can_restore(training: Training, arguments: Named, name: str) -> bool:
    """False for a column of a frame."""
    restored = _restored(training.arguments, arguments, {name})
    return name not in dict(_omitted(training.arguments, restored))
