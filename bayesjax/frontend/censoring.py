"""Censored densities that stay exact in the tails.

NumPyro clamps the `cdf`, so that a censored row far from the rest stops pulling on the parameters.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr


def _by_symmetry(log_cdf: Callable[[Any], Any], z: Any) -> tuple[Any, Any]:
    return log_cdf(z), log_cdf(-z)


def _by_hazard(cumulative: Any) -> tuple[Any, Any]:
    return jnp.log(-jnp.expm1(-cumulative)), -cumulative


# The logs of the chances below and above a value.
TAILS: dict[type, Callable[[Any, Any], tuple[Any, Any]]] = {
    dist.Exponential: lambda fn, x: _by_hazard(fn.rate * x),
    dist.Weibull: lambda fn, x: _by_hazard((x / fn.scale) ** fn.concentration),
    dist.Normal: lambda fn, x: _by_symmetry(log_ndtr, (x - fn.loc) / fn.scale),
    dist.LogNormal: lambda fn, x: _by_symmetry(log_ndtr, (jnp.log(x) - fn.loc) / fn.scale),
    dist.Logistic: lambda fn, x: _by_symmetry(jax.nn.log_sigmoid, (x - fn.loc) / fn.scale),
}


def _lowest(fn: Any) -> Any:
    return getattr(fn.support, "lower_bound", -jnp.inf)


def without_open_ends(fn: Any, value: Any) -> Any:
    """Observations for the checks. An interval's open ends may lie outside the support."""
    if type(fn) is not dist.IntervalCensoredDistribution:
        return value
    is_left, is_right, _, _, is_point = fn._get_censoring_masks(value)
    ends = [is_left | (value[..., 0] == _lowest(fn)), is_right | (value[..., 1] == jnp.inf)]
    is_open = jnp.stack(ends, axis=-1) & ~is_point[..., None]
    return jnp.where(is_open, fn.support.feasible_like(value), value)


def _tails(base: Any, x: Any) -> tuple[Any, Any]:
    """With finite gradients at the ends of the support too."""
    bottom, top = x <= _lowest(base), x == jnp.inf
    below, above = TAILS[type(base)](base, jnp.where(bottom | top, 1.0, x))
    return (
        jnp.where(bottom, -jnp.inf, jnp.where(top, 0.0, below)),
        jnp.where(top, -jnp.inf, jnp.where(bottom, 0.0, above)),
    )


def left(fn: Any, value: Any) -> Any:
    base = fn.base_dist
    return jnp.where(fn.censored, _tails(base, value)[0], base.log_prob(value))


def right(fn: Any, value: Any) -> Any:
    base = fn.base_dist
    return jnp.where(fn.censored, _tails(base, value)[1], base.log_prob(value))


def interval(fn: Any, value: Any) -> Any:
    base, low, high = fn.base_dist, value[..., 0], value[..., 1]
    is_left, is_right, _, is_outside, is_point = fn._get_censoring_masks(value)
    under_low, over_low = _tails(base, jnp.where(is_left, -jnp.inf, low))
    under_high, over_high = _tails(base, jnp.where(is_right, jnp.inf, high))
    upper = over_low < under_high  # A difference of the smaller tails loses no digits.
    more, less = jnp.where(upper, over_low, under_high), jnp.where(upper, over_high, under_low)
    between = more + jnp.log(-jnp.expm1(jnp.where(is_point | is_outside, -1.0, less - more)))
    outside = jnp.logaddexp(*(jnp.where(is_outside, tail, 0.0) for tail in (under_low, over_high)))
    at_point = base.log_prob(jnp.where(is_point, low, 1.0))
    return jnp.where(is_point, at_point, jnp.where(is_outside, outside, between))
