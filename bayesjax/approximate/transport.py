"""A map from standard normal noise to a whole latent field, given the hyperparameters.

Given them, the field is near the Gaussian of Laplace's method, whose sparse factor whitens it
(Kleppe 2019; Osmundsen, Kleppe and Liesenfeld 2021). To factor it afresh would cost many gradients.
So its mean and factor are found at a few knots along each hyperparameter, and interpolated by a sum
of splines, one for each. A gradient then takes only a triangular solve.

    field = origin + spread * (shift + T noise)

`T` has a unit diagonal and is triangular in the order of elimination. So the map is a bijection
whose log Jacobian is the sum of the log spreads, whatever the numbers: they affect only the speed.
An effect that is written non-centred moves with its spread, which leaves `shift` and `T` constant.
Where interpolation is too coarse, `approximate.exact_transport` takes its place.

A tie, such as a soft constraint on a sum, then moves the field along the direction in which kriging
would, until that sum has shrunk to its own spread. This multiplies the Jacobian by the shrinkage.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.linalg import solve_triangular

from bayesjax.approximate.integration import Conditional
from bayesjax.core.density import split
from bayesjax.linalg import sparse
from bayesjax.linalg.ordering import Plan

# In standard deviations, outwards on either side. The last lie deep in any funnel, where spreads
# follow their scale exactly: an error in that slope would grow until it walled off the tail.
KNOTS = np.array([-1.5, -3.5, -7.0, 1.5, 3.5, 7.0])
SIDES = np.arange(KNOTS.size).reshape(2, -1)
_LEVELLING = 2.0  # beyond the knots, over which `T` levels out, lest a far point make it singular


def _features(scores: Any, xp: Any) -> Any:
    """Functions whose span holds the cubic splines with these knots and one at zero."""
    scores = scores[..., None]
    return xp.concatenate([1 + 0 * scores, scores, xp.abs(scores - np.append(KNOTS, 0)) ** 3], -1)


def _cardinal() -> np.ndarray:
    """The weights of the features in the natural spline that is 1 at each knot and 0 at the others.
    Two constraints make it straight beyond the last knots."""
    rows = _features(np.append(KNOTS, 0), np)
    straight = np.hstack([np.zeros((2, 2)), rows[:, :2].T])
    return np.linalg.inv(np.vstack([rows, straight]))[:, : KNOTS.size]


_CARDINAL = _cardinal()


def _weights(scores: Any, xp: Any) -> Any:
    """Of the centre, which is 1, and of the change from there to each knot."""
    return xp.concatenate([np.ones(1), (_features(scores, xp) @ _CARDINAL).ravel()])


def _product(weights: Any, vector: Any, matrices: Any) -> Any:
    """The vector times the weighted sum of the matrices, which is far slower to form."""
    return (weights[:, None] * vector).ravel() @ matrices.reshape(-1, matrices.shape[-1])


def _kriged(tie: Any, row: Any, field: Any, share: Any) -> Any:
    """The move that adds this share to the distance of a tied sum from its mean."""
    return row[:-2] * (share * (tie @ field - row[-2]) / (tie @ row[:-2]))


class Transport(NamedTuple):
    """`centre` and `width` standardise the hyperparameters. `log_spreads` and `shifts` have a row
    for each of the `_weights`. The entries of `T` are too many for that, so their rows are a few
    principal components, to which `mixing` maps the weights. They are the `multipliers` of a
    `Plan`'s edges, the transposed `triangles` of its tail, and the `loadings` of its border. For
    each weight and tie, `kriging` has the direction, the sum's mean and the log shrinkage."""

    centre: Any
    width: Any
    origin: Any
    log_spreads: Any
    shifts: Any
    mixing: Any
    multipliers: Any
    triangles: Any
    loadings: Any
    edges: Any
    tail: Any
    border: Any
    ties: Any
    kriging: Any

    @classmethod
    def blank(cls, plan: Plan, ties: Any, outer: int, rank: int) -> Transport:
        """Of the right shapes."""
        rows, size = 1 + KNOTS.size * outer, plan.size
        shapes = [outer, outer, size, (rows, size), (rows, size), (1 + rank, rows)]
        arrays = map(np.zeros, [*shapes, *((1 + rank, *shape) for shape in entry_shapes(plan))])
        ties = np.zeros((0, size)) if ties is None else ties
        kriging = np.zeros((rows, len(ties), size + 2))
        return cls(*arrays, *map(np.asarray, (plan.edges, plan.tail, plan.border, ties, kriging)))

    @property
    def work(self) -> int:
        """An entry in a product with a vector costs about a sixth of another element."""
        products = sum(part.size for part in self[3:9]) + self.kriging.size
        return products // 6 + 3 * self.edges.size + 8 * self.origin.size

    def _at(self, outer: Any, xp: Any) -> tuple[Any, ...]:
        """The log spreads, the shifts, the weights of the components, and the kriging."""
        scores = (outer - self.centre) / self.width
        within = xp.clip(scores, KNOTS.min(), KNOTS.max())
        near = within + _LEVELLING * xp.tanh((scores - within) / _LEVELLING)
        weights, levelled = _weights(scores, xp), _weights(near, xp)
        kriging = xp.tensordot(levelled, self.kriging, 1)
        return weights @ self.log_spreads, weights @ self.shifts, self.mixing @ levelled, kriging

    def field(self, outer: Array, noise: Array) -> tuple[Array, Array]:
        """The field, and the log Jacobian."""
        (log_spread, shift, weights, kriging), inside = self._at(outer, jnp), noise
        if self.border.size:
            shift += _product(weights, noise[self.border], self.loadings)
            inside = inside.at[self.border].set(0.0)
        if self.tail.size:
            inside = inside.at[self.tail].set(_product(weights, noise[self.tail], self.triangles))
        if self.edges.size:
            multipliers = jnp.tensordot(weights, self.multipliers, 1)
            inside = sparse.substitute(self.edges, multipliers, inside, True)
        field = self.origin + jnp.exp(log_spread) * (shift + inside)
        for tie, row in zip(self.ties, kriging):
            field += _kriged(tie, row, field, jnp.expm1(row[-1]))
        # Without the barrier XLA repeats this arithmetic for every row that reads the field.
        return lax.optimization_barrier(field), log_spread.sum() + kriging[:, -1].sum()

    def noise(self, outer: np.ndarray, field: np.ndarray) -> np.ndarray:
        """The inverse of `field`, in NumPy."""
        log_spread, shift, weights, kriging = self._at(outer, np)
        for tie, row in zip(self.ties[::-1], kriging[::-1]):
            field = field + _kriged(tie, row, field, np.expm1(-row[-1]))
        multipliers, triangle, loadings = (np.tensordot(weights, part, 1) for part in self[6:9])
        whitened = (field - self.origin) * np.exp(-log_spread) - shift
        own = {"unit_diagonal": True, "check_finite": False}
        on_border = solve_triangular(loadings[:, self.border].T, whitened[self.border], **own)
        whitened -= on_border @ loadings
        pivots, neighbours = self.edges[:, 0].ravel(), self.edges[:, 1].ravel()
        noise = whitened.copy()
        np.add.at(noise, pivots, multipliers.ravel() * whitened[neighbours])
        noise[self.tail] = solve_triangular(triangle.T, noise[self.tail], **own)
        noise[self.border] = on_border
        return noise


def entry_shapes(plan: Plan) -> list[tuple[int, ...]]:
    """Of the multipliers, the triangle and the loadings."""
    return [plan.edges.shape[::2], (plan.tail.size,) * 2, (plan.border.size, plan.size)]


def _unit_form(plan: Transport, factor: sparse.Cholesky) -> tuple[np.ndarray, np.ndarray]:
    """The spreads, and the entries of `T`."""
    spread = factor.pivots**-0.5
    spread[plan.tail], spread[plan.border] = 1 / np.diag(factor.tail), 1 / np.diag(factor.border)
    ends = spread[plan.edges]
    parts = [
        factor.multipliers[:-1] * (ends[:, 1] / ends[:, 0]).ravel(),
        solve_triangular(factor.tail * spread[plan.tail], np.eye(plan.tail.size)).T,
        factor.loadings / spread,
    ]
    return spread, np.concatenate([part.ravel() for part in parts])


def _kriging(ties: np.ndarray, end: Conditional) -> np.ndarray:
    """A downdate times its tie is `1 / shrinkage - shrinkage`."""
    downdates = ties if end.factor.downdates is None else end.factor.downdates
    reach = np.vecdot(downdates, ties)
    return np.column_stack([downdates / reach[:, None], ties @ end.inner, -np.arcsinh(reach / 2)])


def _changes(rows: np.ndarray, found: Sequence[Conditional]) -> np.ndarray:
    """The first row, and the change from it to each knot. Where the search there failed, the
    change goes on in a straight line."""
    changes = (rows[1:] - rows[0]).reshape((len(rows) // KNOTS.size, KNOTS.size, *rows.shape[1:]))
    for index, end in enumerate(found[1:]):
        axis, knot = divmod(index, KNOTS.size)
        if end is found[0]:
            nearer = changes[axis, knot - 1] / KNOTS[knot - 1] if knot not in SIDES[:, 0] else 0
            changes[axis, knot] = nearer * KNOTS[knot]
    return np.concatenate([rows[:1], *changes])


def _origin(modes: np.ndarray, spreads: np.ndarray) -> np.ndarray:
    """That which leaves the shifts most nearly constant, by least squares with a ridge. In a funnel
    it must be where the neck points, or the shifts would grow without bound beyond the knots."""
    narrowing, moves = spreads[0] / spreads - 1, (modes - modes[0]) / spreads
    slopes = np.sum(narrowing * moves, axis=0) / (np.sum(narrowing**2, axis=0) + 1e-3)
    narrowest = np.argsort(spreads, axis=0)[:2]
    (tip, above), (neck, wider) = (np.take_along_axis(a, narrowest, 0) for a in (modes, spreads))
    apex = tip - neck * (above - tip) / np.fmax(wider - neck, neck)
    return np.where(wider > 2 * neck, apex, modes[0] + slopes * spreads[0])


def fitted(
    blank: Transport, centre: np.ndarray, width: np.ndarray, found: Sequence[Conditional]
) -> Transport:
    """From the inner searches at the centre, and then at the `KNOTS` of each hyperparameter, where
    that at the centre stands for any that failed."""
    spreads, entries = map(np.array, zip(*(_unit_form(blank, end.factor) for end in found)))
    modes = np.array([end.inner for end in found])
    origin = _origin(modes, spreads)
    changes, rank = _changes(entries, found)[1:], len(blank.mixing) - 1
    # The components should serve the bulk of the posterior more than its far tails, and the
    # coefficients of each knot are then its projection on them.
    weighed = changes / np.resize(KNOTS**2, len(changes))[:, None]
    components = np.linalg.eigh(weighed @ weighed.T)[1][:, ::-1][:, :rank].T @ weighed
    coefficients = np.linalg.lstsq(components.T, changes.T, rcond=1e-6)[0]
    mixing = np.zeros_like(blank.mixing)
    mixing[0, 0], mixing[1:, 1:] = 1, coefficients
    rows = np.vstack([entries[0], components])
    multipliers, triangles, loadings = split(rows, tuple(part.shape[1:] for part in blank[6:9]))
    return blank._replace(
        centre=centre, width=width, origin=origin, log_spreads=_changes(np.log(spreads), found),
        shifts=_changes((modes - origin) / spreads, found), mixing=mixing,
        multipliers=multipliers, triangles=triangles, loadings=loadings,
        kriging=_changes(np.array([_kriging(blank.ties, end) for end in found]), found),
    )  # fmt: skip
