"""Merge the rows of a term whose data are equal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.compiler.passes import Declined
from bayesjax.graph.nodes import Node
from bayesjax.graph.rows import NotRowWise, Rows

FEWEST_ROWS = 200  # below this a gradient is mostly overhead, and merging gains nothing
_WORTHWHILE = 0.7  # the largest share of distinct rows that is worth a different program


class Merged(NamedTuple):
    """`outputs` has a row for each group of equal rows, and some repeats to pad it."""

    outputs: list[Node]
    groups: np.ndarray  # of each original row
    distinct: int
    sources: np.ndarray  # the group of each new row

    def sums(self, values: np.ndarray) -> np.ndarray:
        """The sum over each group, shared out among its repeats."""
        columns = values.reshape(len(values), -1).T
        totals = np.stack([np.bincount(self.groups, c, self.distinct) for c in columns], axis=-1)
        shared = totals / np.bincount(self.sources)[:, None]
        return shared[self.sources].reshape(-1, *values.shape[1:])

    def at_rows(self, values: np.ndarray) -> np.ndarray:
        """The value of each original row's group."""
        return values[: self.distinct][self.groups]

    def __str__(self) -> str:
        return f"{len(self.groups):,} rows merged into {self.distinct:,}"


def padded(count: int) -> int:
    """The next of four sizes in each doubling, so that similar data share compiled code."""
    step = max(8, 2 ** max(count.bit_length() - 3, 0))
    return -(-count // step) * step


def _hashes(columns: Sequence[np.ndarray], count: int) -> np.ndarray:
    rng, total = np.random.default_rng(0), np.zeros(count, np.uint64)
    for column in columns:
        flat = column.reshape(count, -1)
        factors = rng.integers(2**63, size=flat.shape[1], dtype=np.uint64) * 2 + 1
        block = max(1, 2**16 // max(flat.shape[1], 1))
        for start in range(0, count, block):
            bits = np.ascontiguousarray(flat[start : start + block], float).view(np.uint64)
            bits = (bits ^ (bits >> 32)) * factors  # Round numbers differ only in their top bits.
            total[start : start + block] += (bits ^ (bits >> 29)) @ factors
    return total


def _may_repeat(columns: Sequence[np.ndarray], count: int) -> bool:
    """Whether a sample has any equal rows. Were merging worthwhile, it would expect ten pairs."""
    size = min(count, int(6 * count**0.5))
    sample = np.random.default_rng(0).choice(count, size, replace=False)
    return np.unique(_hashes([column[sample] for column in columns], size)).size < size


def equal_rows(columns: Sequence[np.ndarray], count: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each group of equal ones, and the group of each row. Raises `Declined` if
    the groups are many."""
    if not _may_repeat(columns, count):
        raise Declined("few rows are equal")
    _, firsts, groups = np.unique(_hashes(columns, count), return_index=True, return_inverse=True)
    if padded(len(firsts)) > _WORTHWHILE * count:
        raise Declined(f"{len(firsts):,} of its {count:,} rows are distinct")
    for column in columns:
        for start in range(0, count, 2**14):
            block = slice(start, start + 2**14)
            if not np.array_equal(column[block], column[firsts[groups[block]]]):
                raise Declined("rows that seemed equal are not")
    return firsts, groups


def merge(outputs: Sequence[Node]) -> Merged:
    """The outputs for one row of each group whose data are equal. Raises `Declined`."""
    count = outputs[0].shape[0] if outputs[0].shape else 1
    if count < FEWEST_ROWS:
        raise Declined("there are too few rows to gain")
    try:
        rows = Rows(outputs)
    except NotRowWise:
        raise Declined("each row has parameters of its own, or depends on other rows") from None
    columns = rows.columns()
    firsts, groups = equal_rows(columns, count)
    size = padded(len(firsts)) if columns else 1
    # The order of the hashes scatters each group's rows, which makes summing over groups faster.
    sources = np.arange(size) % len(firsts)
    return Merged(rows.take(firsts[sources]), groups, len(firsts), sources)
