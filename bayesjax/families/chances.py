"""The chance below, above or between values, and quantiles, for any family, all in logarithms.

The functions here deal with the ends of a support, so that a family's own formulas need not. An
element at an end is computed at a harmless point instead, or its gradient would be NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from jax.scipy.special import logit
from numpyro.distributions import constraints

from bayesjax.families.family import Tails, family_of
from bayesjax.graph.special import log_window


def _ends(fn: Any) -> tuple[Any, Any]:
    """The bounds of the support; None where there is none. NumPyro's support of a transformed
    distribution is that of its last transform, which may be too wide."""
    if family_of(type(fn)).log_tails is transformed:
        low, high = _or_infinite(*_ends(fn.base_dist))
        for transform in fn.transforms:
            low, high = _ordered(transform.sign, transform(low), transform(high))
        return lax.stop_gradient((low, high))
    if fn.support is constraints.boolean:
        return 0, 1
    return getattr(fn.support, "lower_bound", None), getattr(fn.support, "upper_bound", None)


def _or_infinite(low: Any, high: Any) -> tuple[Any, Any]:
    low, high = -jnp.inf if low is None else low, jnp.inf if high is None else high
    return jnp.asarray(low), jnp.asarray(high)


def _ordered(sign: Any, first: Any, second: Any) -> tuple[Any, Any]:
    return jnp.where(sign == -1, second, first), jnp.where(sign == -1, first, second)


def at_ends(fn: Any, x: Any) -> tuple[Any, Any]:
    """Where no chance lies at or below `x`, and where none lies above it."""
    low, high = _ends(fn)
    top = x == jnp.inf if high is None else x >= high
    if low is None:
        return x == -jnp.inf, top
    return x < low if fn.support.is_discrete else x <= low, top


def interior(fn: Any) -> Any:
    """A point where the density and both tails are finite."""
    low, high = _ends(fn)
    if low is None and high is None:
        return lax.stop_gradient(getattr(fn, "loc", 0.0))
    if fn.support.is_discrete:
        return low
    low, high = _or_infinite(low, high)
    from_low = jnp.where(high == jnp.inf, low + 1 + jnp.abs(low) / 2, (low + high) / 2)
    from_high = jnp.where(high == jnp.inf, 0.0, high - 1 - jnp.abs(high) / 2)
    return lax.stop_gradient(jnp.where(low == -jnp.inf, from_high, from_low))


def _log(chance: Any) -> Any:
    return jnp.where(chance == 0, -jnp.inf, jnp.log(jnp.where(chance == 0, 1.0, chance)))


def _far_tail(fn: Any, x: Any, is_far: Any) -> Any:
    """The log chance beyond a far point, from the slope and curvature of the log density there. It
    is exact for exponential and power tails, and has three digits for a Normal's."""

    def slopes(x: Any) -> Any:
        return jax.grad(lambda x: jnp.sum(fn.log_prob(x)))(x)

    x = jnp.broadcast_to(x, is_far.shape)
    slope, pull_back = jax.vjp(slopes, x)
    slope = jnp.where(is_far, slope, 1.0)
    curvature = jnp.where(is_far, pull_back(jnp.ones_like(x))[0], 0.0)
    return fn.log_prob(x) - 0.5 * jnp.log((slope - curvature / slope) ** 2)


def _from_cdf(fn: Any, x: Any) -> Tails:
    """For a class with no row. Below 1e-12, `1 - cdf` has fewer digits than `_far_tail`."""
    if type(fn).cdf is dist.Distribution.cdf:
        raise NotImplementedError(f"{type(fn).__name__} has no `cdf`, which censoring needs")
    chance = fn.cdf(x)
    below, above = _log(chance), _log(1 - chance)
    if fn.support.is_discrete:
        return below, above
    is_far = jnp.stack([chance == 0, 1 - chance < 1e-12])
    far = _far_tail(fn, x, is_far.any(axis=0))
    return jnp.where(is_far[0], far, below), jnp.where(is_far[1], far, above)


def log_tails(fn: Any, x: Any) -> Tails:
    """The logs of the chances up to `x` and above it, wherever `x` lies."""
    bottom, top = at_ends(fn, x)
    inside = jnp.where(bottom | top, interior(fn), x).astype(float)
    inside = jnp.floor(inside) if fn.support.is_discrete else inside
    below, above = (family_of(type(fn)).log_tails or _from_cdf)(fn, inside)
    return (
        jnp.where(bottom, -jnp.inf, jnp.where(top, 0.0, below)),
        jnp.where(top, -jnp.inf, jnp.where(bottom, 0.0, above)),
    )


def _window(fn: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """The log chance between two points is `outer + log(1 - exp(-gap))`. Both forms of that here
    keep their digits in either tail."""
    if family_of(type(fn)).symmetric:
        is_upper = low + high > 2 * fn.loc
        first = log_tails(fn, jnp.where(is_upper, 2 * fn.loc - high, low))[0]
        second = log_tails(fn, jnp.where(is_upper, 2 * fn.loc - low, high))[0]
        return second - first, second
    (below_low, above_low), (below_high, above_high) = log_tails(fn, low), log_tails(fn, high)
    return (below_high - above_high) - (below_low - above_low), below_high + above_low


def log_between(fn: Any, low: Any, high: Any) -> Any:
    """The log chance above `low` and up to `high`. Either may be None."""
    if low is None or high is None:
        return log_tails(fn, high)[0] if low is None else log_tails(fn, low)[1]
    if family_of(type(fn)).log_tails is mixed:  # Between its modes, neither of its tails is small.
        return _mixing(fn, log_between, low, high)
    low, high = jnp.asarray(low, float), jnp.asarray(high, float)
    gap, outer = _window(fn, low, high)
    is_open = ~jnp.isfinite(gap) | (low == high)
    middle = jnp.where(is_open, interior(fn), (low + high) / 2)
    midpoint = _log(jnp.where(is_open, 0.0, high - low))
    if fn.support.is_discrete:  # The next count is the only one that a narrow window can hold.
        middle = jnp.where(is_open, interior(fn), jnp.floor(low) + 1)
        midpoint = _log(jnp.where(is_open, 0.0, jnp.floor(high) - jnp.floor(low)))
    return log_window(gap, outer, midpoint + fn.log_prob(middle))


def quantile(fn: Any, log_odds: Any) -> Any:
    formula, (low, high) = family_of(type(fn)).quantile, _or_infinite(*_ends(fn))
    if formula is None:  # a user's subclass, with a `cdf` of its own
        return fn.icdf(lax.logistic(log_odds))
    x = formula(fn, jnp.where(jnp.isinf(log_odds), 0.0, log_odds))
    return jnp.where(log_odds == -jnp.inf, low, jnp.where(log_odds == jnp.inf, high, x))


def cdf(fn: Any, value: Any) -> Any:
    """It ends in a logistic function, from which `frontend.links` can recover either tail."""
    below, above = log_tails(fn, jnp.asarray(value))
    return lax.logistic(below - above)


def icdf(fn: Any, q: Any) -> Any:
    return quantile(fn, logit(jnp.asarray(q, float)))


# The tails of distributions that are made of others.


def expanded(fn: Any, x: Any) -> Tails:
    return log_tails(fn.base_dist, x)


def transformed(fn: Any, x: Any) -> Tails:
    sign = 1
    for transform in reversed(fn.transforms):
        sign, x = sign * transform.sign, transform.inv(x)
    return _ordered(sign, *log_tails(fn.base_dist, x))


def folded(fn: Any, x: Any) -> Tails:
    outside = jnp.logaddexp(log_tails(fn.base_dist, -x)[0], log_tails(fn.base_dist, x)[1])
    return log_between(fn.base_dist, -x, x), outside


def _mixing(fn: Any, chance: Callable[..., Any], *points: Any) -> Any:
    """A log chance, or several, from those of a mixture's components."""
    if isinstance(fn, dist.MixtureSameFamily):
        parts = chance(fn.component_distribution, *(jnp.expand_dims(x, -1) for x in points))
    else:
        each = [chance(part, *points) for part in fn.component_distributions]
        parts = jax.tree.map(lambda *logs: jnp.stack(jnp.broadcast_arrays(*logs), -1), *each)
    weights = jax.nn.log_softmax(fn.mixing_distribution.logits)
    return jax.tree.map(lambda logs: jax.nn.logsumexp(weights + logs, axis=-1), parts)


def mixed(fn: Any, x: Any) -> Tails:
    return _mixing(fn, log_tails, x)
