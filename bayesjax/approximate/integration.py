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

# Of the Newton decrement. The determinant is wrong by about its root, and differences of the
# gradient magnify that ten thousandfold.
TOLERANCE = 1e-19
_STEPS = 200
_MOST_DAMPING = 1e12
_SHORTEST = 1e-120  # share of a step
_NEAR = 1e-6  # below this, a decrement that has stopped falling is rounding error
_PATIENCE = 5  # steps without gain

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
    stand for constant parts of the Hessian that are no atom's, and `pins` are theirs.
    """

    function: Any
    seeds: Any
    targets: Any
    plan: Plan
    start: Any  # of the inner search
    structure: Structure = field(metadata={"static": True})
    ties: Any = None
    pins: Any = None

    def factor(self, matrix: Array) -> sparse.Cholesky:
        if self.ties is None:
            return sparse.cholesky(self.plan, matrix)
        return sparse.with_ties(self.plan, matrix, self.ties, self.pins)

    @property
    def blank(self) -> sparse.Cholesky:
        return sparse.blank(self.plan, 0 if self.ties is None else len(self.ties))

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
        rows = self._rows(outer, inner)
        if self.ties is not None and rows.size:  # Products with the Hessian have counted them.
            rows += self.ties[:, self._dense].T @ self.ties
        slots = jnp.zeros(self.plan.slots - rows.size)
        for atom, targets in enumerate(self.targets):
            shares = self._shares(atom, outer, inner)
            slots = slots.at[targets].add(-shares, mode="drop", wrap_negative_indices=False)
        return jnp.concatenate([slots, -rows.ravel()])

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


def _solve(joint: Joint, factor: sparse.Cholesky, vector: Array) -> Array:
    return sparse.solve(joint.plan, factor, vector[:, None])[:, 0]


def _first_of(*cases: tuple[Any, Any]) -> Array:
    """The value of the first case that holds, or of the last."""
    found = cases[-1][1]
    for holds, value in reversed(cases[:-1]):
        found = jnp.where(holds, value, found)
    return jnp.asarray(found)


class _Search(NamedTuple):
    """The numbers of an inner search. The first three are of the last accepted point."""

    value: Any
    decrement: Any
    log_det: Any
    idle: Any  # steps since the last gain
    steps: Any
    length: Any  # of the next trial along the step from there
    damping: Any  # the share by which the next trial's diagonal is enlarged
    rounds: Any
    status: Any


def _judged(last: _Search, value: Any, decrement: Any, log_det: Any, tolerance: Any) -> Array:
    """The search after a trial, as one vector with a last element that says whether it is accepted.
    XLA compiles that as one operation."""
    is_first, gain = last.steps == 0, value - last.value
    noise = 16 * np.finfo(float).eps * jnp.abs(value)
    # Near a mode the gain is below the rounding error of a long sum, but the step is sound.
    slack = noise + jnp.where(last.decrement < 1e-3, 1e-4, 0.0)
    gained = jnp.isfinite(value) & (
        is_first | (gain >= 1e-4 * last.length * last.decrement - slack)
    )
    definite = ~jnp.isnan(log_det)
    accepted = gained & definite & jnp.isfinite(decrement)
    redamped = gained & ~definite & (last.damping < _MOST_DAMPING)
    # A decrement also fades where an effect runs away, but the determinant then keeps falling.
    steady = (jnp.abs(log_det - last.log_det) < 1e-3 + 30 * tolerance**0.5) & (last.length >= 1)
    small = (decrement < tolerance) | ((decrement < _NEAR) & (4 * decrement > last.decrement))
    done = (
        accepted & (last.damping == 0) & jnp.where(is_first, decrement < TOLERANCE, steady & small)
    )
    idle = jnp.where((gain > noise + 1e-12) & (decrement > 1e-12), 0, last.idle + 1)
    # A step that gained more than a quadratic would, as on the steep side of an exponential, is
    # followed by a longer one. One that failed is shortened ever faster.
    steep = ~is_first & (last.length >= 1) & (gain > 0.6 * last.decrement) & (last.decrement > 1)
    longer = jnp.where(steep & (decrement > 10), jnp.minimum(2 * last.length, 8), 1.0)
    shorter = jnp.where(last.length > 1, 1.0, 0.5 * last.length**1.5)
    moved = _Search(
        value, decrement, log_det, idle, last.steps + 1, longer,
        jnp.where(last.damping > 2e-3, last.damping / 5, 0.0), 0, 0,
    )  # fmt: skip
    stayed = last._replace(
        length=jnp.where(redamped, last.length, shorter),
        damping=jnp.where(redamped, jnp.maximum(10 * last.damping, 0.03), last.damping),
    )
    new = _Search(*(jnp.where(accepted, *pair) for pair in zip(moved, stayed)))
    stuck = (new.idle >= _PATIENCE) | (new.steps > _STEPS) | (new.length < _SHORTEST)
    stuck |= (~accepted & ~redamped & (is_first | gained)) | (last.rounds > 5 * _STEPS)
    status = _first_of(
        (done, Status.CONVERGED), (~stuck, Status.RUNNING),
        (is_first & ~jnp.isfinite(value), Status.BAD_VALUE),
        (last.damping > 0, Status.INDEFINITE), (True, Status.UNFINISHED),
    )  # fmt: skip
    return jnp.array([*new._replace(rounds=last.rounds + 1, status=status), accepted], float)


def condition(joint: Joint, outer: Array, start: Array, tolerance: Any = TOLERANCE) -> Conditional:
    """Find the inner mode by Newton's method, damped wherever the Hessian is not definite.

    Every trial is a whole evaluation, since few fail. So the code holds the density and the
    factorisation once, in one loop, which halves the time to compile it.
    """
    plan, slope = joint.plan, jax.value_and_grad(joint.value, 1)
    if joint.structure.quadratic:
        factor = joint.factor(joint.precision(outer, start))
        inner = start + _solve(joint, factor, slope(outer, start)[1])
        value = joint.value(outer, inner)
        status = _first_of(
            (~factor.definite, Status.INDEFINITE), (~jnp.isfinite(value), Status.BAD_VALUE),
            (True, Status.CONVERGED),
        )  # fmt: skip
        return Conditional(inner, value, factor, status.astype(np.int32), np.int32(-1))

    def iterate(state: Any) -> Any:
        numbers, position, step, _ = state
        last = _Search(*numbers[:-1])
        trial = position + last.length * step
        (value, gradient), matrix = slope(outer, trial), joint.precision(outer, trial)
        factor = joint.factor(sparse.enlarged(plan, matrix, last.damping))
        new = _solve(joint, factor, gradient)
        numbers = _judged(last, value, gradient @ new, factor.log_det, tolerance)
        return (
            numbers,
            *(jnp.where(numbers[-1], *pair) for pair in [(trial, position), (new, step)]),
            factor,
        )

    first = np.array([*_Search(-np.inf, np.inf, np.nan, 0, 0, 1, 0, 0, Status.RUNNING), 0])
    numbers, position, step, factor = lax.while_loop(
        lambda state: state[0][-2] == Status.RUNNING, iterate,
        (first, start, jnp.zeros_like(start), joint.blank),
    )  # fmt: skip
    end = _Search(*numbers[:-1])
    converged = end.status == Status.CONVERGED
    blame = jnp.argmax(jnp.abs(step**2 * factor.diagonal)).astype(np.int32)
    return Conditional(
        position + jnp.where(converged, step, 0.0),
        end.value + jnp.where(converged, end.decrement / 2, 0.0), factor,
        end.status.astype(np.int32), jnp.where(end.steps > 0, blame, -1),
    )  # fmt: skip


class Slopes(NamedTuple):
    value: Any  # of the marginal
    gradient: Any
    shift: Any  # from the inner mode to the inner mean, to the first order in the skewness
    drop: Any  # of the Gaussian's log density over that shift
    spread: Any  # the inner standard deviations
    response: Any  # the inner covariance times a force


def _slopes(joint: Joint, outer: Array, found: Conditional, force: Array | None = None) -> Slopes:
    covariance = sparse.inverse(joint.plan, found.factor)

    def tilted(outer: Array, inner: Array) -> Array:
        return joint.value(outer, inner) + 0.5 * joint.trace(covariance, outer, inner)

    direct, pull = jax.grad(tilted, (0, 1))(outer, found.inner)
    forces = pull[:, None] if force is None else jnp.stack([pull, force], 1)
    solved = sparse.solve(joint.plan, found.factor, forces)
    shift, spread = solved[:, 0], jnp.sqrt(sparse.diagonal_of(joint.plan, covariance))
    indirect = jax.jvp(lambda at: jax.grad(joint.value)(outer, at), (found.inner,), (shift,))[1]
    return Slopes(found.marginal, direct + indirect, shift, pull @ shift / 2, spread, solved[:, -1])


@jax.custom_jvp
def _marginal(joint: Joint, outer: Array) -> Array:
    return condition(joint, outer, joint.start).marginal


@_marginal.defjvp
def _marginal_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    joint, outer = primals
    found = condition(joint, outer, joint.start)
    return found.marginal, _slopes(joint, outer, found).gradient @ tangents[1]


def differentiate(
    joint: Joint, outer: Array, found: Conditional, jacobian: Array, force: Array
) -> Slopes:
    """The marginal and its derivatives, given the inner search."""
    log_det, slope = jax.value_and_grad(lambda x: joint.output(LOG_DET, x, found.inner))(outer)
    own = _slopes(joint, outer, found, None if joint.structure.quadratic else force)
    if joint.structure.quadratic:  # Nothing is skewed.
        own = Slopes(*own[:2], *np.zeros((4, 0)))
    return own._replace(
        value=own.value + jnp.where(jacobian, log_det, 0.0),
        gradient=own.gradient + jnp.where(jacobian, slope, 0.0),
    )


def relocate(joint: Joint, outer: Array, factor: sparse.Cholesky) -> tuple[Array, Array]:
    """For a quadratic density whose factor is known: the marginal and its gradient, less the share
    of the determinant."""
    inner = joint.start + _solve(joint, factor, jax.grad(joint.value, 1)(outer, joint.start))
    return jax.value_and_grad(joint.value)(outer, inner)


def draw(
    joint: Joint, outer: Array, found: Conditional, noise: Array, steps: Array, line: Array
) -> tuple[Array, Array, Array, Array]:
    """Draw from the inner Gaussian for each row of standard normal `noise`, and move that so many
    `steps` along a line. Gives the marginal with its Jacobian, the model's own positions, the log
    ratios of the true inner density to the Gaussian's before the move, and the first inner draw."""
    inner = found.inner + sparse.correlate(joint.plan, found.factor, noise.T).T
    ratios = jnp.zeros(len(noise))
    if not joint.structure.quadratic:
        inner += steps[:, None] * line
        ratios = lax.map(lambda at: joint.value(outer, at), inner)
        ratios += 0.5 * jnp.sum(noise**2, axis=1) - found.joint
    positions = jax.vmap(lambda at: joint.output(POSITION, outer, at))(inner)
    return found.marginal + joint.output(LOG_DET, outer, joint.start), positions, ratios, inner[0]


def uncertainty(joint: Joint, outer: Array, found: Conditional) -> tuple[Array, Array]:
    """The derivative of the inner mode, with a column for each outer coordinate, and the inner
    covariance given the border and without the ties, in slots."""
    mixed = jax.jacfwd(lambda at: jax.grad(joint.value, 1)(at, found.inner))(outer)
    following = sparse.solve(joint.plan, found.factor, mixed)
    return following, sparse.inverse_inside(joint.plan, found.factor)
