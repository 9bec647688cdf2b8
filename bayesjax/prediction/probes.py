"""Evaluate simulations at two draws, to see whether they give the same rows the same law."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayesjax.frontend.simulation import Simulation
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node

type Point = Mapping[str, np.ndarray]
type Values = dict[str, list[np.ndarray]]
type Alignment = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray] | None]

# Differences below this share of an array's range are rounding, even after a Cholesky factor of a
# kernel or a user's float32 arithmetic, and are far below any Monte Carlo error.
TOLERANCE = 1e-6
_ROUNDING = 1e-11  # of its magnitude


def _stand_in(node: Node, level: int, varied: bool) -> np.ndarray:
    """Values in place of random ones. They are all equal, or if `varied`, a function of the
    distance from the end, so that the last rows get the same whatever comes before them."""
    shares = np.float64((0.6, 0.35)[level])
    for axis, size in enumerate(reversed(node.shape) if varied else ()):
        distance = np.arange(size)[::-1].reshape(-1, *(1,) * axis)
        shares = (shares + distance * np.sqrt(2 + axis / 7)) % 1
    values = 0.1 + 0.8 * shares if node.dtype.kind == "f" else shares > 0.5
    return np.broadcast_to(np.asarray(values, node.dtype), node.shape)


class Probe:
    """A simulation, and the parameters of its sites at two `points` of the posterior."""

    def __init__(self, simulation: Simulation, points: Sequence[Point]) -> None:
        self.simulation, self.sites, self.points = simulation, simulation.sites, points
        self.shapes = {name: site.value.shape for name, site in self.sites.items()}
        self._values: dict[Any, Values] = {}

    @property
    def grown(self) -> list[str]:
        """The latent sites that have gained elements."""
        return [name for name in self.simulation.given if self.sites[name].kind == "drawn"]

    def values(
        self, names: Iterable[str], local: Collection[str] = (), varied: bool = False
    ) -> Values:
        """For each site, its parameters at the first point and then at the second. Draws, and the
        latent sites in `local`, take stand-in values."""
        names = [name for name in names if name in self.sites]
        known = self._values.setdefault((frozenset(local), varied and bool(local)), {})
        if missing := [name for name in names if name not in known]:
            first, second = (self.at(missing, i, self.stand_ins(local, i, varied)) for i in (0, 1))
            known.update({name: first[name] + second[name] for name in missing})
        return {name: known[name] for name in names}

    def before_forecast(self, values: Values, count: int) -> Values:
        """These values, without the steps of a forecast that follow the first `count`."""
        looped = [n for n in values if self.simulation.forecast and self.sites[n].in_loop]
        return values | {n: [a[:count] if a.ndim else a for a in values[n]] for n in looped}

    def moved_rows(self, other: Values) -> int:
        """The most rows of any site in which `other` differs from the values at the first point."""
        counts = [0]
        for name, own in self.values(other).items():
            for first, second in zip(own, other[name]):
                moved = np.atleast_1d((first != second) & (first == first))
                if moved.any():
                    is_shared = first.shape[:1] != self.shapes[name][:1]
                    rows = int(moved.reshape(len(moved), -1).any(axis=1).sum())
                    counts.append(self.shapes[name][0] if is_shared else rows)
        return max(counts)

    def stand_ins(self, names: Iterable[str], level: int, varied: bool = False) -> dict[Node, Any]:
        """One of two sets of values for these sites."""
        sites = [self.sites[name] for name in names if name in self.sites]
        return {s.value: _stand_in(s.value, level, varied) for s in sites if not s.in_loop}

    def noise(self, names: Iterable[str], level: int) -> dict[Node, Any]:
        """One of two sets of values for what these sites draw."""
        nodes = filter(None, (self.sites[name].noise for name in names if name in self.sites))
        return {node: _stand_in(node, level, False) for node in nodes}

    def inputs(self, index: int) -> dict[Node, Any]:
        """The values of the variables and of the draws at one point."""
        point, simulation = self.points[index], self.simulation
        given = {node: point[name].reshape(node.shape) for name, node in simulation.given.items()}
        given[simulation.bits] = np.full(2, index, np.uint32)
        return given | self.noise(self.sites, index)

    def at(self, names: Sequence[str], index: int, overrides: Mapping[Node, Any]) -> Values:
        """The parameters of these sites at one point."""
        nodes = [node for name in names for node in self.sites[name].parameters]
        found = iter(evaluate(nodes, self.inputs(index) | dict(overrides)))
        return {name: [next(found) for _ in self.sites[name].parameters] for name in names}


@np.errstate(all="ignore")
def close(first: np.ndarray, second: np.ndarray, tolerance: float = TOLERANCE) -> bool:
    """Whether two arrays of one shape are equal but for rounding."""
    if first.dtype.kind != "f" and second.dtype.kind != "f":
        return np.array_equal(first, second)
    finite = first[np.isfinite(first)].astype(float) if first.dtype.kind != "c" else np.abs(first)
    if not finite.size:
        return np.array_equal(first, second, equal_nan=True)
    # Quartiles, since a few huge elements, as of an exponential, must not excuse all the others.
    low, high = np.quantile(finite[:: 1 + finite.size // 1000], [0.25, 0.75])
    spread = np.maximum(high - low, np.abs(first - (low + high) / 2))
    allowed = tolerance * spread + _ROUNDING * (np.abs(first) + np.abs(finite).mean())
    same = (first == second) | (np.isnan(first) & np.isnan(second))
    return bool(np.all(same | ((np.abs(first - second) <= allowed) & np.isfinite(first))))


def differing(
    first: Values, second: Values, *alignments: Alignment, tolerance: float = TOLERANCE
) -> list[str]:
    """The sites of both whose parameters differ, however the alignments pair their elements."""

    def agree(left: np.ndarray, right: np.ndarray) -> bool:
        pairs = (align(left, right) for align in alignments)
        return any(pair is not None and close(*pair, tolerance) for pair in pairs)

    return [
        name
        for name, own in first.items()
        if name in second
        if len(own) != len(second[name]) or not all(map(agree, own, second[name]))
    ]


def broadcast(first: np.ndarray, second: np.ndarray) -> Any:
    """Pair all the elements."""
    try:
        return np.broadcast_arrays(first, second)
    except ValueError:
        return None


def leading(first: np.ndarray, second: np.ndarray) -> Any:
    """Pair the first elements along each axis."""
    if first.ndim != second.ndim:
        return broadcast(first, second)
    common = (*map(slice, np.minimum(first.shape, second.shape).astype(int)), ...)
    return first[common], second[common]


def trailing(first: np.ndarray, second: np.ndarray) -> Any:
    """Pair the last elements along each axis."""
    if first.ndim != second.ndim:
        first, second = first.ravel(), second.ravel()
    return leading(np.asarray(np.flip(first)), np.asarray(np.flip(second)))


def subset(rows: np.ndarray, count: int, whole: np.ndarray, part: np.ndarray) -> Any:
    """Pair some of the `count` rows of one array with the first rows of another."""
    for axis, (size, other) in enumerate(zip(whole.shape, part.shape)):
        if size == count != other and whole.ndim == part.ndim:
            whole = whole.take(rows, axis)
    fits = all(size <= other for size, other in zip(whole.shape, part.shape))
    return leading(whole, part) if fits else None
