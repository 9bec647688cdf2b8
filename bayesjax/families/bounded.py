"""Truncated and censored distributions, exact however far into a tail their bounds lie.

NumPyro subtracts and clamps values of the `cdf`, so that a far row stops pulling on the parameters,
or makes the density infinite.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

from bayesjax.families.chances import at_ends, interior, log_between, log_tails, quantile
from bayesjax.families.family import Tails
from bayesjax.graph.special import NARROW, log_expit


def _bounds(fn: Any) -> tuple[Any, Any]:
    return getattr(fn, "low", None), getattr(fn, "high", None)


def truncated(fn: Any, value: Any) -> Any:
    return fn.base_dist.log_prob(value) - log_between(fn.base_dist, *_bounds(fn))


def truncated_tails(fn: Any, x: Any) -> Tails:
    base, (low, high) = fn.base_dist, _bounds(fn)
    whole = log_between(base, low, high)
    return log_between(base, low, x) - whole, log_between(base, x, high) - whole


def truncated_quantile(fn: Any, log_odds: Any) -> Any:
    """Each tail of the base is its part outside the bounds, plus a share of the part inside."""
    base, (low, high) = fn.base_dist, _bounds(fn)
    whole = log_between(base, low, high)
    before = -jnp.inf if low is None else log_tails(base, low)[0]
    after = -jnp.inf if high is None else log_tails(base, high)[1]
    below = jnp.logaddexp(before, whole + log_expit(log_odds))
    above = jnp.logaddexp(after, whole + log_expit(-log_odds))
    x = jnp.clip(quantile(base, below - above), low, high)
    if low is None or high is None:
        return x
    is_flat = whole - jnp.minimum(before, after) < math.log(NARROW)
    return jnp.where(is_flat, low + jnp.where(is_flat, high - low, 0) * jax.nn.sigmoid(log_odds), x)


def _unless_censored(fn: Any, value: Any, tail: Any) -> Any:
    base = fn.base_dist
    is_beyond = fn.censored & jnp.logical_or(*at_ends(base, value))
    return jnp.where(fn.censored, tail, base.log_prob(jnp.where(is_beyond, interior(base), value)))


def left_censored(fn: Any, value: Any) -> Any:
    return _unless_censored(fn, value, log_tails(fn.base_dist, value)[0])


def right_censored(fn: Any, value: Any) -> Any:
    return _unless_censored(fn, value, log_tails(fn.base_dist, value)[1])


def _interval(fn: Any, value: Any) -> tuple[Any, Any, Any, Any]:
    """The bounds of each row, with open ends infinite; whether it lies outside them, as NumPyro
    takes both indicators to mean; and whether it is exact."""
    left, right, low, high = fn.left_censored, fn.right_censored, value[..., 0], value[..., 1]
    is_exact = ~left & ~right & jnp.isclose(low, high)
    low, high = jnp.where(left & ~right, -jnp.inf, low), jnp.where(right & ~left, jnp.inf, high)
    return low, high, left & right, is_exact


def interval_censored(fn: Any, value: Any) -> Any:
    base, (low, high, is_outside, is_exact) = fn.base_dist, _interval(fn, value)
    tails = log_tails(base, low)[0], log_tails(base, high)[1]
    outside = jnp.logaddexp(*(jnp.where(is_outside, tail, 0.0) for tail in tails))
    between = log_between(base, low, jnp.where(is_exact, jnp.inf, high))
    at_point = base.log_prob(jnp.where(is_exact, low, interior(base)))
    return jnp.where(is_exact, at_point, jnp.where(is_outside, outside, between))


def _says_nothing(base: Any, x: Any, end: str) -> Any:
    """Where a censoring point is at the end of the support that leaves every value possible. It may
    lie past an end that is computed, but past a fixed one it is a mistake in the data."""
    is_past = at_ends(base, x)[end == "upper_bound"]
    bound = getattr(base.support, end, -jnp.inf if end == "lower_bound" else jnp.inf)
    is_computed = isinstance(bound, jax.core.Tracer)
    return is_past if is_computed else is_past & ((x == bound) | jnp.isinf(x))


def left_checked(fn: Any, value: Any) -> Any:
    is_open = fn.censored & _says_nothing(fn.base_dist, value, "upper_bound")
    return jnp.where(is_open, interior(fn.base_dist), value)


def right_checked(fn: Any, value: Any) -> Any:
    is_open = fn.censored & _says_nothing(fn.base_dist, value, "lower_bound")
    return jnp.where(is_open, interior(fn.base_dist), value)


def interval_checked(fn: Any, value: Any) -> Any:
    base, (low, high, _, is_exact) = fn.base_dist, _interval(fn, value)
    ends = [
        jnp.where(_says_nothing(base, x, end) & ~is_exact, interior(base), x)
        for x, end in [(low, "lower_bound"), (high, "upper_bound")]
    ]
    return jnp.stack(jnp.broadcast_arrays(*ends), axis=-1)


def interval_width(fn: Any, value: Any) -> Any:
    low, high, _, is_exact = _interval(fn, value)
    return jnp.where(is_exact, 0.0, high - low)
