"""Newton's method on many data sets at once. It vouches only for clean modes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import tangents
from bayesjax.optimize.ascent import Limits, Status
from bayesjax.optimize.newton import newton

STEPS = 40  # A data set that needs more would hold up its whole chunk.


class Found(NamedTuple):
    """For one data set. `sites` and `errors` are the reported sites and their standard errors."""

    clean: Any
    position: Any
    log_density: Any
    factor: Any
    sites: Any
    errors: Any
    starts: Any
    steps: Any  # from the first start
    history: Any  # of those


@dataclass(frozen=True)
class Solve:
    """For each data set's leaves, search from every start. `template.member` makes a data set."""

    jacobian: bool
    __name__ = "solve"

    def __call__(self, rows: tuple[Any, Array], template: Any, limits: Limits) -> Found:
        return jax.vmap(
            lambda own, starts: self._one(template.member(own, self.jacobian), starts, limits)
        )(*rows)

    def _one(self, member: Any, starts: Array, limits: Limits) -> Found:
        search = jax.vmap(lambda start: newton(member.density, start, limits, STEPS + 1))
        ends = search(starts)
        first = jax.tree.map(lambda array: array[0], ends)
        position, spread, factor = first.position, first.spread, first.memory.factor
        # What `classification` would probe, or a second mode, is left to a fit of its own.
        inverse = solve_triangular(factor / spread[:, None], jnp.eye(len(factor)))
        usual = jnp.minimum(first.first_spread, 1 + jnp.abs(position))
        plain = (jnp.maximum(spread / usual, jnp.linalg.norm(inverse, axis=0)) < 1e5) & (
            first.growth < 30
        )
        # A mode just as high, whole turns away, is the same value of an angle.
        offsets, level = ends.position - position, abs(ends.log_density - first.log_density) < 1e-6
        offsets -= level[:, None] * 2 * jnp.pi * jnp.round(offsets / (2 * jnp.pi))
        same = jnp.all(jnp.abs(offsets) < 0.01 * spread, axis=1)
        beaten = (ends.status != Status.CONVERGED) & ~(ends.log_density > first.log_density)
        clean = (first.status == Status.CONVERGED) & first.memory.definite & jnp.all(same | beaten)
        clean &= jnp.all(plain & (spread > 1e-12 * jnp.abs(position)))

        def real_sites(position: Array) -> list[Array]:
            return [site.astype(float) for site in member.sites(position)]

        forward = member.most_probable.program.has_forward_mode
        slopes = jax.vmap(lambda column: tangents(real_sites, position, column, forward))(factor.T)
        sites = real_sites(position)
        errors = [
            jnp.sqrt(jnp.sum(slope**2, axis=0)) + 0 * site for slope, site in zip(slopes, sites)
        ]
        record = len(starts), first.steps, first.history
        return Found(clean, position, first.log_density, factor, sites, errors, *record)
