"""The modes of many data sets at once. It vouches only for clean ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import Density, tangents
from bayesjax.optimize import host
from bayesjax.optimize.ascent import Limits, Proposal, Search, Status
from bayesjax.optimize.differences import Differences
from bayesjax.optimize.matrix_free import lbfgs
from bayesjax.optimize.newton import newton

STEPS = 40  # of Newton's method. A data set that needs more would hold up its whole chunk.
_APPROACHED = 1e-10  # a decrement of L-BFGS, which leaves Newton's method two steps


class Ends(NamedTuple):
    """Of a data set's searches, by start."""

    position: Any
    log_density: Any
    status: Any


class Found(NamedTuple):
    """For one data set. `sites` and `errors` are the reported sites and their standard errors."""

    clean: Any
    position: Any
    log_density: Any
    gradient: Any
    factor: Any
    definite: Any
    starts: Any
    steps: Any  # of Newton's method, from the first start
    history: Any  # of those
    sites: Any = None
    errors: Any = None


def _found(first: Search, ends: Ends, stiffness: Any, xp: Any) -> Found:
    """What `classification` would probe, or a second mode, is left to a fit of its own. The
    `stiffness` of a coordinate is its standard deviation over that given the others."""
    position, spread, hessian = first.position, first.spread, first.memory
    usual = xp.minimum(first.first_spread, 1 + xp.abs(position))
    plain = (xp.maximum(spread / usual, stiffness) < 1e5) & (first.growth < 30)
    # A mode just as high, whole turns away, is the same value of an angle.
    offsets, level = ends.position - position, abs(ends.log_density - first.log_density) < 1e-6
    offsets -= level[:, None] * 2 * np.pi * xp.round(offsets / (2 * np.pi))
    same = xp.all(xp.abs(offsets) < 0.01 * spread, axis=1)
    beaten = (ends.status != Status.CONVERGED) & ~(ends.log_density > first.log_density)
    clean = (first.status == Status.CONVERGED) & hessian.definite & xp.all(same | beaten)
    clean &= xp.all(plain & (spread > 1e-12 * xp.abs(position)))
    return Found(
        clean, position, first.log_density, first.gradient, hessian.factor, hessian.definite,
        len(offsets), first.steps, first.history,
    )  # fmt: skip


def reported(member: Any, position: Array, columns: Array) -> tuple[list[Array], list[Array]]:
    """The sites and their standard errors, where the rows of `columns` factor the covariance."""

    def real_sites(position: Array) -> list[Array]:
        return [site.astype(float) for site in member.sites(position)]

    forward, sites = member.most_probable.program.has_forward_mode, real_sites(position)
    slopes = jax.vmap(lambda column: tangents(real_sites, position, column, forward))(columns)
    return sites, [jnp.sqrt(jnp.sum(a**2, axis=0)) + 0 * site for a, site in zip(slopes, sites)]


@dataclass(frozen=True)
class Solve:
    """For each data set's leaves, search from every start. `template.member` makes a data set.

    Searches that go `in_step` all take Newton's steps, as one vectorised loop. Otherwise each in
    turn takes up to so many steps of `approach` by L-BFGS, and Newton's method confirms the first.
    """

    jacobian: bool
    in_step: bool
    __name__ = "solve"

    def __call__(self, rows: Any, template: Any, limits: Limits, approach: Array) -> Found:
        def one(row: tuple[Any, Array]) -> Found:
            member = template.member(row[0], self.jacobian)
            first, ends = self._searched(member.density, row[1], limits, approach)
            factor = first.memory.factor
            inverse = solve_triangular(factor / first.spread[:, None], jnp.eye(len(factor)))
            found = _found(first, ends, jnp.linalg.norm(inverse, axis=0), jnp)
            sites, errors = reported(member, first.position, factor.T)
            return found._replace(sites=sites, errors=errors)

        return jax.vmap(one)(rows) if self.in_step else lax.map(one, rows)

    def _searched(
        self, density: Density, starts: Array, limits: Limits, approach: Array
    ) -> tuple[Search, Ends]:
        if self.in_step:
            ends = jax.vmap(lambda start: newton(density, start, limits, STEPS + 1))(starts)
            first = jax.tree.map(lambda array: array[0], ends)
            return first, Ends(ends.position, ends.log_density, ends.status)

        def approached(start: Array) -> Ends:
            end = lbfgs(density, start, Limits(approach, limits.reach, np.float64(_APPROACHED)))
            return Ends(end.position, end.log_density, end.status)

        unmoved = Ends(starts, jnp.full(len(starts), -np.inf), jnp.zeros(len(starts), np.int32))
        near = lax.cond(approach > 0, lambda: lax.map(approached, starts), lambda: unmoved)
        return newton(density, near.position[0], limits, STEPS + 1, vectorised=True), near


@np.errstate(all="ignore")
def on_host(slopes: Any, starts: np.ndarray, reach: np.ndarray, steps: int) -> Found:
    """The same from gradients alone, for starts by (data set, start). `slopes(owners, positions)`
    takes the data set of each row too, which `host.ascend` carries as a last coordinate."""
    count, each, size = starts.shape
    owners = np.arange(count).repeat(each)[:, None]

    def padded(array: np.ndarray, filling: float = 0.0) -> np.ndarray:
        return np.column_stack([array, np.full(len(array), filling)])

    def carrying(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, gradients = slopes(points[:, -1].astype(int), points[:, :-1])
        return values, padded(gradients)

    def propose(search: Search, value: np.ndarray, gradient: np.ndarray) -> Proposal:
        own, position = search.position[:, -1].astype(int), search.position[:, :-1]
        strategy = Differences(lambda points: slopes(own.repeat(size), points))
        found = strategy(search._replace(position=position), value, gradient[:, :-1])
        step, spread = padded(found.step), padded(found.spread, 1.0)
        return found._replace(gradient=gradient, step=step, spread=spread)

    limits = Limits(min(steps, STEPS), np.append(reach, np.inf))
    ends = host.ascend(carrying, np.hstack([starts.reshape(-1, size), owners]), propose, limits)

    def judged(own: list[Search]) -> Found:
        vectors = ("position", "gradient", "spread", "growth", "first_spread")
        first = own[0]._replace(**{name: getattr(own[0], name)[:-1] for name in vectors})
        history = np.pad(first.history, [(0, STEPS + 1 - len(first.history)), (0, 0)])
        rows = np.nan_to_num(first.memory.factor / first.spread[:, None])
        stiffness = np.linalg.norm(np.linalg.pinv(rows), axis=0)
        others = Ends(*map(np.array, zip(*((e.position[:-1], *e[1:4:2]) for e in own))))
        return _found(first._replace(history=history), others, stiffness, np)

    found = [judged([ends[row * each + k] for k in range(each)]) for row in range(count)]
    return jax.tree.map(lambda *arrays: np.array(arrays), *found)
