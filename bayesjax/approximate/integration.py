"""Integrate inner coordinates out of a density by Laplace's method.

With `u` the inner mode for the outer coordinates `x`, and `H` minus the inner Hessian there,

    marginal(x) = joint(x, u) - log det(H / 2 pi) / 2.

Its gradient is exact. The determinant's share is `-tr(H^-1 dH) / 2`, which needs the inverse only
where `H` has entries, and the mode's movement follows from the implicit function theorem
(Kristensen et al. 2016, "TMB: automatic differentiation and Laplace approximation").
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.density import split
from bayesjax.linalg import sparse
from bayesjax.linalg.ordering import Plan
from bayesjax.optimize import ascent

# Of the Newton decrement. The determinant is wrong by about its root, and differences of the
# gradient magnify that ten thousandfold.
_TOLERANCE = 1e-19
_STEPS = 200
_MOST_DAMPING = 1e12
_PROBED = 8  # coordinates
STEPS = 2 * np.sinh(np.linspace(-2.5, 2.5, 25))  # along them, in standard deviations

VALUE, LOG_DET, POSITION, ATOMS = range(4)  # the outputs of a `Joint`'s function


class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    BAD_VALUE = 2
    INDEFINITE = 3
    UNFINISHED = 4


@dataclass(frozen=True)
class Structure:
    """What compiled code may assume of a `Joint`."""

    outer: tuple[tuple[int, ...], ...]  # the shapes of the pieces
    inner: tuple[tuple[int, ...], ...]
    coloured: tuple[tuple[int, ...], ...]  # for each atom, the inner pieces that it has colours for
    dense: int  # the last rows of the border, which come from products with the Hessian
    batch: int  # how many evaluations to vectorise
    quadratic: bool  # whether the density is Gaussian in the inner coordinates


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Joint:
    """A density of outer and inner coordinates, with the means to form its inner Hessian.

    For each atom, `seeds` has the colours of `compiler.sparsity`, and `targets` the slot of each
    pair's second derivative of each element, or one past the last. The `ties` of `linalg.sparse`
    stand for constant parts of the Hessian that are no atom's.
    """

    function: Any
    seeds: Any
    targets: Any
    plan: Plan
    start: Any  # of the inner search
    structure: Structure = field(metadata={"static": True})
    ties: Any = None

    def factor(self, matrix: Array) -> sparse.Cholesky:
        factor = sparse.cholesky(self.plan, matrix)
        return factor if self.ties is None else sparse.tied(self.plan, factor, self.ties)

    @property
    def blank(self) -> sparse.Cholesky:
        downdates = None if self.ties is None else np.zeros(self.ties.shape)
        return sparse.blank(self.plan)._replace(downdates=downdates)

    def pieces(self, outer: Array, inner: Array) -> list[Array]:
        return [*split(outer, self.structure.outer), *split(inner, self.structure.inner)]

    def output(self, which: int, outer: Array, inner: Array) -> Array:
        return self.function(*self.pieces(outer, inner), only=[which])[0]

    def value(self, outer: Array, inner: Array) -> Array:
        return self.output(VALUE, outer, inner)

    def _shares(self, atom: int, outer: Array, inner: Array) -> Array:
        """The second derivatives of an atom's elements, for each pair of its colours."""
        pieces, seeds = self.pieces(outer, inner), self.seeds[atom]
        own = {
            (i := len(self.structure.outer) + k): pieces[i] for k in self.structure.coloured[atom]
        }

        def elements(moved: dict[int, Array]) -> Array:
            given = (moved.get(index, piece) for index, piece in enumerate(pieces))
            return self.function(*given, only=[ATOMS + atom])[0].ravel()

        def second(*along: Array) -> Array:
            shapes = tuple(piece.shape for piece in own.values())
            left, right = (dict(zip(own, split(seed, shapes))) for seed in along)
            return jax.jvp(lambda at: jax.jvp(elements, (at,), (left,))[1], (own,), (right,))[1]

        table = jax.vmap(jax.vmap(second, (None, 0)), (0, None))(seeds, seeds)
        return jnp.concatenate([table[row, row:] for row in range(len(seeds))])

    @property
    def has_dense_algebra(self) -> bool:
        return max(self.plan.tail.size, self.plan.border.size) > 32

    @property
    def _dense(self) -> Array:
        return self.plan.border[self.plan.border.size - self.structure.dense :]

    def _rows(self, outer: Array, inner: Array) -> Array:
        if not self.structure.dense:
            return jnp.zeros((0, inner.size))
        multiply = jax.linearize(lambda at: jax.grad(self.value, 1)(outer, at), inner)[1]
        units = jax.nn.one_hot(self._dense, inner.size, dtype=float)
        if len(units) <= self.structure.batch:
            return jax.vmap(multiply)(units)
        return lax.map(jax.checkpoint(multiply), units, batch_size=self.structure.batch)

    def precision(self, outer: Array, inner: Array) -> Array:
        """Minus the inner Hessian, in the slots of the plan."""
        rows = self._rows(outer, inner).ravel()
        slots = jnp.zeros(self.plan.slots - rows.size)
        for atom, targets in enumerate(self.targets):
            shares = self._shares(atom, outer, inner)
            slots = slots.at[targets].add(-shares, mode="drop", wrap_negative_indices=False)
        return jnp.concatenate([slots, -rows])

    def trace(self, covariance: Array, outer: Array, inner: Array) -> Array:
        """The trace of the inner Hessian times a symmetric matrix, given in the same slots."""
        rows = self._rows(outer, inner)
        counts = jnp.full(inner.size, 2.0).at[self._dense].set(1.0)
        total = jnp.sum(covariance[covariance.size - rows.size :] * (rows * counts).ravel())
        for atom, targets in enumerate(self.targets):
            times = 1.0 + np.not_equal(*np.triu_indices(len(self.seeds[atom])))
            entries = covariance.at[targets].get(
                mode="fill", fill_value=0.0, wrap_negative_indices=False
            )
            total += jnp.sum(times[:, None] * self._shares(atom, outer, inner) * entries)
        return total

    def __call__(self, *arguments: Array) -> tuple[Array, Array]:
        """The marginal, as the function of a `Density`. It is NaN where the inner search fails."""
        outer = jnp.concatenate([piece.ravel() for piece in arguments[:-2]])
        return _marginal(self, outer), self.output(LOG_DET, outer, self.start)


class Conditional(NamedTuple):
    """The inner search for one outer position. `blame` is the coordinate that still moves most."""

    inner: Any
    joint: Any
    factor: Any
    status: Any
    blame: Any

    @property
    def marginal(self) -> Array:
        value = self.joint + 0.5 * (self.inner.size * np.log(2 * np.pi) - self.factor.log_det)
        return jnp.where(self.status == Status.CONVERGED, value, jnp.nan)


def unstarted(joint: Joint) -> Conditional:
    return Conditional(joint.start, np.float64(-np.inf), joint.blank, np.int32(0), np.int32(-1))


class _Damped(NamedTuple):
    """A factor of minus the Hessian, with its diagonal enlarged by the share `damping`."""

    factor: sparse.Cholesky
    damping: Any
    blame: Any


def _solve(joint: Joint, factor: sparse.Cholesky, vector: Array) -> Array:
    return sparse.solve(joint.plan, factor, vector[:, None])[:, 0]


def _first_of(*cases: tuple[Any, Status]) -> Array:
    return jnp.select([c for c, _ in cases], [np.int32(s) for _, s in cases], np.int32(0))


def condition(joint: Joint, outer: Array, start: Array) -> Conditional:
    """Find the inner mode by Newton's method, damped wherever the Hessian is not definite."""
    plan, slope = joint.plan, jax.value_and_grad(joint.value, 1)
    if joint.structure.quadratic:
        factor = joint.factor(joint.precision(outer, start))
        inner = start + _solve(joint, factor, slope(outer, start)[1])
        value = joint.value(outer, inner)
        status = _first_of(
            (~factor.definite, Status.INDEFINITE), (~jnp.isfinite(value), Status.BAD_VALUE),
            (True, Status.CONVERGED),
        )  # fmt: skip
        return Conditional(inner, value, factor, status, np.int32(-1))

    def propose(search: ascent.Search) -> ascent.Proposal:
        last, (value, gradient) = search.memory, slope(outer, search.position)
        matrix = joint.precision(outer, search.position)

        def attempt(state: Any) -> Any:
            *_, damping = state
            damped = matrix.at[plan.diagonal].add(damping * jnp.abs(matrix[plan.diagonal]))
            return joint.factor(damped), damping, jnp.maximum(10 * damping, 0.03)

        lighter = jnp.where(last.damping > 2e-3, last.damping / 5, 0.0)
        factor, damping, _ = lax.while_loop(
            lambda state: ~state[0].definite & (state[1] < _MOST_DAMPING) & jnp.isfinite(value),
            attempt, (last.factor._replace(definite=np.False_), lighter, lighter),
        )  # fmt: skip
        step = _solve(joint, factor, gradient)
        # A decrement also fades where an effect runs away, but the determinant then keeps falling.
        steady = (damping == 0) & (jnp.abs(factor.log_det - last.factor.log_det) < 1e-3)
        steady |= (damping == 0) & (search.steps == 0) & (gradient @ step < _TOLERANCE)
        blame = jnp.argmax(jnp.abs(gradient * step)).astype(np.int32)
        memory = _Damped(factor, damping, jnp.where(factor.definite, blame, last.blame))
        return ascent.Proposal(
            value, gradient, step, gradient @ step, np.False_, steady, ~factor.definite,
            search.spread, memory,
        )  # fmt: skip

    first = ascent.unstarted(start, _Damped(joint.blank, np.float64(0), np.int32(-1)))
    end = ascent.climb(
        lambda inner: joint.value(outer, inner), first._replace(length=np.float64(1)), propose,
        ascent.Limits(_STEPS, np.inf, _TOLERANCE), spares_trials=True,
    )  # fmt: skip
    status = _first_of(
        (end.status == ascent.Status.CONVERGED, Status.CONVERGED),
        (end.status == ascent.Status.BAD_VALUE, Status.BAD_VALUE),
        (end.memory.damping > 0, Status.INDEFINITE), (True, Status.UNFINISHED),
    )  # fmt: skip
    return Conditional(end.position, end.log_density, end.memory.factor, status, end.memory.blame)


class _Slopes(NamedTuple):
    gradient: Array  # of the marginal
    shift: Array  # from the inner mode to the inner mean, to the first order in the skewness
    drop: Array  # of the Gaussian's log density over that shift
    spread: Array  # the inner standard deviations


def _slopes(joint: Joint, outer: Array, found: Conditional) -> _Slopes:
    covariance = sparse.inverse(joint.plan, found.factor)

    def tilted(outer: Array, inner: Array) -> Array:
        return joint.value(outer, inner) + 0.5 * joint.trace(covariance, outer, inner)

    direct, pull = jax.grad(tilted, (0, 1))(outer, found.inner)
    shift = _solve(joint, found.factor, pull)
    indirect = jax.jvp(lambda at: jax.grad(joint.value)(outer, at), (found.inner,), (shift,))[1]
    return _Slopes(
        direct + indirect, shift, pull @ shift / 2, jnp.sqrt(covariance[joint.plan.diagonal])
    )


@jax.custom_jvp
def _marginal(joint: Joint, outer: Array) -> Array:
    return condition(joint, outer, joint.start).marginal


@_marginal.defjvp
def _marginal_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    joint, outer = primals
    found = condition(joint, outer, joint.start)
    return found.marginal, _slopes(joint, outer, found).gradient @ tangents[1]


def differentiate(joint: Joint, outer: Array, found: Conditional, jacobian: Array) -> Any:
    """The marginal and its gradient, given the inner search."""
    log_det, slope = jax.value_and_grad(lambda x: joint.output(LOG_DET, x, found.inner))(outer)
    value = found.marginal + jnp.where(jacobian, log_det, 0.0)
    return value, _slopes(joint, outer, found).gradient + jnp.where(jacobian, slope, 0.0)


def relocate(joint: Joint, outer: Array, factor: sparse.Cholesky) -> tuple[Array, Array]:
    """For a quadratic density whose factor is known: the marginal and its gradient, less the share
    of the determinant."""
    inner = joint.start + _solve(joint, factor, jax.grad(joint.value, 1)(outer, joint.start))
    return jax.value_and_grad(joint.value)(outer, inner)


class Drawn(NamedTuple):
    marginal: Any  # with the Jacobian; NaN if the inner search failed
    positions: Any  # in the model's own coordinates
    log_ratios: Any  # of the true inner density to the Gaussian


def draw(rows: tuple[Array, Array], joint: Joint) -> Drawn:
    """For each outer position, inner draws from several rows of standard normal noise."""

    def one(row: tuple[Array, Array]) -> Drawn:
        outer, noise = row
        found = condition(joint, outer, joint.start)
        inner = found.inner + sparse.correlate(joint.plan, found.factor, noise.T).T
        ratios = jnp.zeros(len(noise))
        if not joint.structure.quadratic:
            _, shift, drop, spread = _slopes(joint, outer, found)
            # Where the density is nothing like its expansion, as under separation, nor is the
            # shift.
            sound = jnp.abs(found.joint - joint.value(outer, found.inner + shift) - drop) < drop / 2
            inner += shift / jnp.where(sound, 1.0, jnp.maximum(jnp.max(jnp.abs(shift) / spread), 1))
            values = lax.map(
                lambda at: joint.value(outer, at), inner,
                batch_size=min(len(noise), joint.structure.batch),
            )  # fmt: skip
            ratios = values - found.joint + 0.5 * jnp.sum(noise**2, axis=1)
        positions = jax.vmap(lambda at: joint.output(POSITION, outer, at))(inner)
        return Drawn(found.marginal + joint.output(LOG_DET, outer, joint.start), positions, ratios)

    return lax.map(one, rows)


def most_skewed(joint: Joint, outer: Array) -> tuple[Array, Array, Array]:
    """The inner coordinates that the skewness shifts most; the density at `STEPS` along the line of
    each; and how one step moves the model's position."""
    found = condition(joint, outer, joint.start)
    _, shift, _, spread = _slopes(joint, outer, found)
    chosen = lax.top_k(jnp.abs(shift) / spread, min(_PROBED, shift.size))[1]
    units = jax.nn.one_hot(chosen, shift.size, dtype=float) / spread
    lines = sparse.solve(joint.plan, found.factor, units.T).T

    def along(line: Array) -> tuple[Array, Array]:
        logs = lax.map(lambda step: joint.value(outer, found.inner + step * line), STEPS)
        move = jax.jvp(lambda at: joint.output(POSITION, outer, at), (found.inner,), (line,))[1]
        return logs - found.joint, move

    logs, moves = lax.map(along, lines)
    return chosen, logs, moves


def uncertainty(joint: Joint, outer: Array) -> tuple[Array, Array, sparse.Cholesky, Array]:
    """The inner mode; its derivative, with a column for each outer coordinate; the factor of its
    precision; and its covariance given the border, in slots."""
    found = condition(joint, outer, joint.start)
    mixed = jax.jacfwd(lambda at: jax.grad(joint.value, 1)(at, found.inner))(outer)
    following = sparse.solve(joint.plan, found.factor, mixed)
    return found.inner, following, found.factor, sparse.inverse_inside(joint.plan, found.factor)
