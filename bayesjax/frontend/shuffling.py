"""Confirm claims by experiment: shuffle each column by itself, and run the model again.

An index that equals a column's codes by chance does not follow the shuffle, and nor do the rows of
a model that sorts them. Shuffling keeps each column's type, range and number of levels, so nearly
every model still runs.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bayesjax.frontend import containers, copies
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.claims import Claim, Claims, Columns, Kind, Place, read
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.tracing import bind

_MANY = 2000  # rows, past which a sample of them is tried first


def _taken(leaf: Any, rows: np.ndarray) -> Any:
    taken = copies.take(leaf, {0: rows})
    if isinstance(leaf, jax.Array):
        with jax.enable_x64():
            return jax.device_put(taken)
    return tuple(taken) if type(leaf) is tuple else taken


def _sampled(arguments: Arguments, columns: Columns, length: int) -> Arguments:
    """The arguments with a few of the rows, among which is every level of every category."""
    coded = (codes for codes in columns.codes.values() if len(codes) == length)
    levels = [np.unique(codes, return_index=True)[1] for codes in coded]
    rows = np.unique(np.hstack([columns.telling_rows(length), *levels]))

    def cut(name: str, leaf: Any) -> Any:
        if type(leaf) is int and leaf == length:
            return len(rows)
        return _taken(leaf, rows) if (copies.shape_of(leaf) or ())[:1] == (length,) else leaf

    return arguments.mapped(cut)


def shuffled(arguments: Arguments, lengths: Collection[int], only: Any = None) -> Arguments:
    """With the rows of each column of these lengths, or of `only` some, in an order of its own."""
    rng = np.random.default_rng(0)

    def shuffle(name: str, leaf: Any) -> Any:
        length = (copies.shape_of(leaf) or (0,))[0]
        if length not in lengths:
            return leaf
        if (frame := containers.as_frame(leaf)) is not None:
            return containers.map_columns(shuffle, name, frame)
        if only is not None and name not in only:
            return leaf
        moved = _taken(leaf, rng.permutation(length))
        if containers.as_series(leaf) is not None and length < _MANY and _is_unmoved(leaf, moved):
            moved = _taken(leaf, np.roll(np.arange(length), 1))
        return moved.set_axis(leaf.index) if containers.is_pandas(leaf) else moved

    def reindex(name: str, leaf: Any) -> Any:
        """The model may sort by the index. All of one length keep one, since pandas aligns them."""
        if not containers.is_pandas(leaf) or len(leaf) not in lengths:
            return leaf
        return leaf.set_axis(leaf.index[np.roll(np.arange(len(leaf)), 1)])

    moved = arguments.mapped(shuffle)
    return moved.mapped(reindex) if only is None else moved


def _is_unmoved(leaf: Any, moved: Any) -> bool:
    """A few rows may fall back into their order, which would prove nothing."""
    first, second = (copies.values(own).tolist() for own in (leaf, moved))
    return repr(first) == repr(second)  # A NaN equals nothing.


def _experiments(
    arguments: Arguments, columns: Columns, claims: Collection[Claim]
) -> Iterator[tuple[Arguments, Collection[Kind]]]:
    """Ever more costly or more cautious arguments, each with the claims that it can confirm."""
    lengths = {len(columns.vectors[claim.column]) for claim in claims if claim.column}
    if (longest := max(lengths)) > _MANY:
        sample = _sampled(arguments, columns, longest)
        kept = {(copies.shape_of(sample.columns[c.column]) or (0,))[0] for c in claims if c.column}
        yield shuffled(sample, kept), list(Kind)
    yield shuffled(arguments, lengths), list(Kind)
    # The model may insist on the order of its times, say.
    labelling = [Kind.GROUPS, Kind.COLUMN]
    if named := {claim.column for claim in claims if claim.kind in labelling}:
        yield shuffled(arguments, lengths, named), labelling


def _is_settled(claimed: frozenset[Claim], kept: frozenset[Claim]) -> bool:
    """Whether every position that had a claim of some kind still has one."""
    places = [{(c.kind, c.start, c.lookup) for c in own} for own in (claimed, kept)]
    return places[0] == places[1]


def confirmed(
    definition: Definition, arguments: Arguments, columns: Columns, first: Claims
) -> dict[Place, frozenset[Claim]]:
    """The claims that also hold of shuffled arguments. That something is looked up needs none."""
    everything = set[Claim]().union(*set(first.claims.values()))
    kept = {
        place: frozenset(claim for claim in claims if claim.kind is Kind.LOOKUP)
        for place, claims in first.claims.items()
    }
    if not any(claim.column for claim in everything):
        return kept
    plain = replace(definition, periodic=False, coords={})
    for other, kinds in _experiments(arguments, columns, everything):
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                trace = bind(plain, other)
            dims = plain.named_axes(trace)
        except Exception:  # The model's own code may raise anything.
            continue
        for place, claims in read(trace, dims, Columns(other)).claims.items():
            if place in kept:
                kept[place] |= {c for c in claims & first.claims[place] if c.kind in kinds}
        if all(_is_settled(first.claims[place], kept[place]) for place in kept):
            break
    return kept
