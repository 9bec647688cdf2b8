"""Relabellings that leave a posterior as it is, as those of a mixture's components do.

Shapes and names only suggest where labels may be. A relabelling counts once the density has been
seen not to change under it, to rounding, at several unrelated points.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from bayesjax.core.density import Kind
from bayesjax.graph.evaluate import evaluate
from bayesjax.posterior.bound import BoundModel

type Values = dict[str, np.ndarray]

_MOST_LABELS = 50
_MOST_SETS = 130  # of slots of one size that are tried, which is all of them for up to nine slots
_FEW = 3  # slots, whose sets take no longer to try than to screen
_VALLEY = 1e-3  # in log density, far more than a mode's own error could make it
_ABSOLUTE, _RELATIVE = 1e-8, 1e-11  # the rounding of a log density whose terms are reordered


class Slot(NamedTuple):
    """A place for labels: an axis of a site; several sites, such as `mu1` and `mu2`; or with one
    site and no axis, a probability and its complement. Values have a leading axis for the draws."""

    sites: tuple[str, ...]
    axis: int | None = None

    @property
    def is_complement(self) -> bool:
        return self.axis is None and len(self.sites) == 1

    def read(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """As (draw, label, ...)."""
        arrays = [values[name] for name in self.sites]
        if self.axis is not None:
            return np.moveaxis(arrays[0], self.axis + 1, 1)
        return np.stack(arrays + [1 - arrays[0]] * self.is_complement, axis=1)

    def permuted(self, values: Mapping[str, np.ndarray], orders: np.ndarray) -> Values:
        """The values, with label `k` of each draw taken from its `orders[k]`."""
        moved = self.read(values)[np.arange(len(orders))[:, None], orders]
        if self.axis is not None:
            return {**values, self.sites[0]: np.moveaxis(moved, 1, self.axis + 1)}
        return {**values, **dict(zip(self.sites, moved.swapaxes(0, 1)))}


class Symmetry(NamedTuple):
    """Labels that the `slots` share. Those with the same entry in `groups` are exchangeable."""

    slots: tuple[Slot, ...]
    groups: np.ndarray

    @property
    def sites(self) -> list[str]:
        return list(dict.fromkeys(name for slot in self.slots for name in slot.sites))


def permuted(slots: Sequence[Slot], values: Values, orders: np.ndarray) -> Values:
    for slot in slots:
        values = slot.permuted(values, orders)
    return values


def _slots(model: BoundModel) -> dict[int, list[Slot]]:
    """By the number of labels."""
    found: dict[int, list[Slot]] = defaultdict(list)
    families: dict[object, list[str]] = defaultdict(list)
    for site in model.trace.latents:
        if not site.value.size:
            continue
        for axis, size in enumerate(site.value.shape):
            found[size].append(Slot((site.name,), axis))
        if site.position.shape == site.value.shape and np.all(site.kinds == Kind.LOGIT):
            found[2].append(Slot((site.name,)))
        stem = re.sub(r"\d+", "", site.name)
        stem = re.sub(r"_[^_]+$", "_", stem) if stem == site.name else stem
        families[stem, site.value.shape, site.kinds.tobytes()].append(site.name)
    for names in families.values():
        found[len(names)].append(Slot(tuple(names)))
    return {size: slots for size, slots in found.items() if 2 <= size <= _MOST_LABELS}


def _sets(slots: Sequence[Slot]) -> Iterator[tuple[Slot, ...]]:
    """The smallest first, so that two mixtures in one model are told apart."""
    for size in range(1, len(slots) + 1):
        if math.comb(len(slots), size) <= max(_MOST_SETS, len(slots)):
            sets = itertools.combinations(slots, size)
            yield from (own for own in sets if not all(slot.is_complement for slot in own))


def _exchange(count: int, label: int) -> np.ndarray:
    """The order, for one draw, in which a label and the next have changed places."""
    order = np.arange(count)
    order[[label, label + 1]] = label + 1, label
    return order[None]


def _agree(one: float, other: float) -> bool:
    return abs(one - other) <= _ABSOLUTE + _RELATIVE * abs(one)


class _Prober:
    """Tries exchanges of two labels at some positions. It runs in NumPy, so that a model with no
    symmetry compiles nothing for it."""

    def __init__(self, model: BoundModel, positions: np.ndarray, peaks: np.ndarray) -> None:
        summed, self._layout = model.compilation.summed, model.layout
        self._terms = [*(term.elements for term in summed.terms), *summed.parts]
        self._positions = np.vstack([positions, peaks])
        self._draws, self._known = len(positions), dict[int, tuple[Values, float]]()

    def _height(self, position: np.ndarray) -> float:
        if not np.isfinite(position).all():
            return np.nan
        return float(sum(map(np.sum, evaluate(self._terms, self._layout.point(position)))))

    def _position(self, values: Values) -> np.ndarray:
        return self._layout.unconstrain({name: array[0] for name, array in values.items()}, None)

    def _at(self, index: int) -> tuple[Values, float]:
        if index not in self._known:
            values = self._layout.constrain(position := self._positions[index])
            self._known[index] = {k: v[None] for k, v in values.items()}, self._height(position)
        return self._known[index]

    def plausible(self, slots: Sequence[Slot], count: int) -> list[Slot]:
        """The slots that could be part of a symmetry, which spares trying most sets. Where all the
        others hold equal values under two labels, one that is can exchange those by itself."""
        values, kept = self._at(0)[0], set[Slot]()
        for order in (_exchange(count, label) for label in {0, count - 2}):
            free = [
                s for s in slots if np.isfinite(self._position(s.permuted(values, order))).all()
            ]
            for slot in free:
                even = values
                for other in (other for other in free if other != slot):
                    moved = other.permuted(even, order)
                    even = {
                        **even,
                        **{name: (even[name] + moved[name]) / 2 for name in other.sites},
                    }
                heights = [
                    self._height(self._position(v)) for v in (even, slot.permuted(even, order))
                ]
                if _agree(*heights) or not np.isfinite(heights[0]):
                    kept.add(slot)
        return [slot for slot in slots if slot in kept]

    def valleys(self, slots: Sequence[Slot], order: np.ndarray) -> np.ndarray | None:
        """For each peak, whether the density falls midway to where its labels have this order.
        None unless that is a symmetry."""
        found = []
        for index, position in enumerate(self._positions):
            values, height = self._at(index)
            image = self._position(permuted(slots, values, order))
            if index >= self._draws:
                found.append(not height - self._height((position + image) / 2) <= _VALLEY)
            elif not _agree(height, self._height(image)):
                return None
        return np.array(found)

    def symmetry(self, slots: tuple[Slot, ...], count: int) -> Symmetry | None:
        """Exchanges of neighbours generate all orders. Those without a valley, as of two groups
        with the same data, map a mode to itself, and leave nothing to align."""
        valleys = cache(lambda label: self.valleys(slots, _exchange(count, label)))
        if valleys(0) is None and valleys(count - 2) is None:
            return None
        exchanges = [*map(valleys, range(count - 1))]
        groups = np.cumsum([0, *(own is None for own in exchanges)])
        parted = np.zeros((count, len(self._positions) - self._draws), bool)  # by (group, peak)
        for group, own in zip(groups, exchanges):
            if own is not None:
                parted[group] |= own
        kept = parted.all(axis=1)[groups]
        return (
            Symmetry(slots, np.where(kept, groups, -1 - np.arange(count))) if kept.any() else None
        )


@np.errstate(all="ignore")
def symmetries(model: BoundModel, positions: np.ndarray, peaks: np.ndarray) -> list[Symmetry]:
    """Those that hold at each of a few typical positions, and lead from each of the `peaks` over a
    valley to another."""
    found, prober = list[Symmetry](), _Prober(model, positions, peaks)
    for count, slots in _slots(model).items():
        used: set[Slot] = set()
        for own in _sets(prober.plausible(slots, count) if len(slots) > _FEW else slots):
            if used.isdisjoint(own) and (symmetry := prober.symmetry(own, count)):
                found.append(symmetry)
                used.update(own)
    return found
