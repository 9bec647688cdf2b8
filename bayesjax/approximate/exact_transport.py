"""A map from standard normal noise to a latent field, which factors its Hessian at every gradient.

The field is the Gaussian of one Newton step from a fixed point. So a Gaussian field becomes
standard normal exactly, whatever the hyperparameters, which is as good as to integrate it out.

A Gaussian field may lie between bounds. Along any line they leave an interval. So one direction of
the noise, that in which the nearest bound is met, goes through the quantile function of the normal
law on that interval (Genz 1992). Every field within the bounds is reached once, and no other.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import ndtr, ndtri

from bayesjax.approximate.integration import Conditional, Joint
from bayesjax.linalg import sparse
from bayesjax.linalg.ordering import Plan
from bayesjax.runtime.execution import call

_NO_BOUND = 1e30  # An infinity would make gradients NaN.
_FAR = 37.0  # standard deviations, beyond which a normal tail underflows


def _transposed(plan: Plan, factor: sparse.Cholesky, vector: Array) -> Array:
    """The transpose of `sparse.correlate`."""
    pull = jax.vjp(lambda noise: sparse.correlate(plan, factor, noise), vector[:, None])[1]
    return pull(vector[:, None])[0][:, 0]


class Bounds(NamedTuple):
    """Of each coordinate of the field, and the unit `direction` of the noise that heeds them."""

    low: Any
    high: Any
    direction: Any

    @classmethod
    def around(cls, plan: Plan, mode: Conditional, low: np.ndarray, high: np.ndarray) -> Bounds:
        low, high = np.clip([low, high], -_NO_BOUND, _NO_BOUND)
        margins = np.minimum(mode.inner - low, high - mode.inner) * np.sqrt(mode.factor.diagonal)
        nearest = np.arange(plan.size) == margins.argmin()
        direction = call(_transposed, plan, mode.factor, nearest.astype(float))
        return cls(low, high, direction / np.linalg.norm(direction))

    def interval(self, base: Array, line: Array) -> tuple[Array, Array, Array]:
        """Where `base + score * line` is within the bounds: the sign that turns it towards the
        lower tail, which keeps its digits; the normal mass below it then; and that in it."""
        line = jnp.where(jnp.abs(line) > 1e-100, line, 1e-100)
        ends = (jnp.stack([self.low, self.high]) - base) / line
        ends = jnp.clip(jnp.stack([ends.min(axis=0).max(), ends.max(axis=0).min()]), -_FAR, _FAR)
        sign = jnp.where(ends.sum() > 0, -1.0, 1.0)
        below, up_to = ndtr(jnp.where(sign > 0, ends, -ends[::-1]))
        return sign, below, up_to - below


class ExactTransport(NamedTuple):
    """The result is NaN where the Hessian is not definite, or the `bounds` leave no interval."""

    point: Any
    joint: Joint
    bounds: Bounds | None = None

    def _gaussian(self, outer: Array) -> tuple[Array, sparse.Cholesky]:
        point, joint, _ = self
        factor = joint.factor(joint.precision(outer, point))
        slope = jax.grad(joint.value, 1)(outer, point)
        return point + sparse.solve(joint.plan, factor, slope[:, None])[:, 0], factor

    def _correlated(self, factor: sparse.Cholesky, *noise: Array) -> Array:
        return sparse.correlate(self.joint.plan, factor, jnp.stack(noise, axis=1)).T

    def field(self, outer: Array, noise: Array) -> tuple[Array, Array]:
        """The field, and the log Jacobian."""
        (mean, factor), bounds = self._gaussian(outer), self.bounds
        if bounds is None:
            field, volume = mean + self._correlated(factor, noise)[0], jnp.zeros(())
        else:
            score = bounds.direction @ noise
            rest, line = self._correlated(factor, noise - score * bounds[2], bounds.direction)
            sign, below, mass = bounds.interval(mean + rest, line)
            held = sign * ndtri(below + mass * ndtr(sign * score))
            field, volume = mean + rest + held * line, jnp.log(mass) + (held**2 - score**2) / 2
        return lax.optimization_barrier(field), volume - factor.log_det / 2

    def _noise(self, outer: Array, field: Array) -> Array:
        """With `S S'` the inverse of the precision `P`, that of `S` is `S' P`."""
        (mean, factor), (point, joint, bounds) = self._gaussian(outer), self
        pull = jax.jvp(lambda at: jax.grad(joint.value, 1)(outer, at), (point,), (mean - field,))[1]
        noise = _transposed(joint.plan, factor, pull)
        if bounds is None:
            return noise
        held, (line,) = bounds.direction @ noise, self._correlated(factor, bounds.direction)
        sign, below, mass = bounds.interval(field - held * line, line)
        return noise + (sign * ndtri((ndtr(sign * held) - below) / mass) - held) * bounds.direction

    def noise(self, outer: np.ndarray, field: np.ndarray) -> np.ndarray:
        """The inverse of `field`."""
        return call(ExactTransport._noise, self, outer, field)
