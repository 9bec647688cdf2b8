"""Columns that new rows lack, and that the model takes from its frame but draws nothing from.

`obs=df.y` needs a response, and `censored=df.lost` a flag, although neither changes a prediction.
They get one of their training values, once the training rows have shown that any would do.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import column_name
from bayesjax.frontend.matching import lacking
from bayesjax.frontend.simulation import Scored
from bayesjax.prediction import tables
from bayesjax.prediction.omissions import is_harmless
from bayesjax.prediction.probes import broadcast, differing
from bayesjax.prediction.training import Training, remembered


@remembered
def _extremes(training: Training, name: str) -> list[Any]:
    values = training.given.numbers[name]
    return [np.nanargmin(values), np.nanargmax(values)]


def _is_flag(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and np.array_equal(np.unique(values), [0, 1])


@remembered
def _are_inert(training: Training, names: frozenset[str]) -> bool:
    """Whether every site keeps its law when these columns have one value throughout."""
    whole, columns = training.reference(training.arguments), training.given.columns
    for end in (0, 1):
        rows = {n: np.full(len(columns[n]), _extremes(training, n)[end]) for n in names}
        flat = {name: tables.take(columns[name], {0: own}) for name, own in rows.items()}
        try:
            probe = training.probe(tables.with_columns(training.arguments, flat))
        except Exception:  # The model's own code may raise anything.
            return False
        sites = [name for name, site in whole.sites.items() if site.kind != "factor"]
        if probe.shapes != whole.shapes:
            return False
        if differing(whole.values(sites), probe.values(sites), broadcast):
            return False
    return True


@remembered
def _fillable(training: Training, lacked: frozenset[str]) -> Collection[str]:
    numbers, responses = training.given.numbers, frozenset(training.responses)
    # A response that is given may be meant to inform the others, which `predict` must check.
    if not responses <= lacked & numbers.keys() or is_harmless(training, lacked):
        return ()
    flags = {name for name in lacked & numbers.keys() if _is_flag(numbers[name])}
    options = filter(None, dict.fromkeys([responses | flags, responses]))
    return next((names for names in options if _are_inert(training, names)), ())


def _lacked(old: Arguments, name: str, frame: Any) -> dict[str, Any]:
    """By the name of each training column that a new frame lacks, its key there."""
    return {column_name(name, key): key for key in lacking(frame, old.leaves[name])}


def filled(training: Training, given: Arguments) -> tuple[Arguments, Collection[str]]:
    """The new arguments with such columns, and the names of those."""
    old = training.given
    frames = {
        n: own for n, own in given.leaves.items() if tables.are_frames(own, old.leaves.get(n))
    }
    lacked = {n: _lacked(old, n, own) for n, own in frames.items()}
    if not any(lacked.values()) or isinstance(training.function, Scored):
        return given, ()
    names = _fillable(training, frozenset().union(*lacked.values()))

    def complete(name: str, leaf: Any) -> Any:
        if not (wanted := {n: own for n, own in lacked.get(name, {}).items() if n in names}):
            return leaf
        # Training rows keep their own values, so that they are still recognised.
        before = training.leaf_like(name, leaf)
        is_kept = tables.equal(before, tables.take(leaf, {0: slice(len(before))}))
        places, count = np.arange(len(leaf)), len(before) * is_kept
        order = tables.column_names(old.leaves[name])
        for column, key in wanted.items():
            rows = np.where(places < count, places, _extremes(training, column)[1])
            leaf = tables.with_column(leaf, key, tables.take(old.columns[column], {0: rows}))
        present = tables.column_names(leaf)
        return tables.select(leaf, [key for key in order if key in present])

    return given.mapped(complete), names
