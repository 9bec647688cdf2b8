"""The log tails and quantiles of single families. `chances` deals with the ends of the support."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.scipy.special import erf

from bayesjax.families.densities import (
    count_parameters,
    finite_df,
    log_gamma_mean,
    log_power_integral,
    log_unless_zero,
)
from bayesjax.families.family import Tails
from bayesjax.graph import special
from bayesjax.graph.special import log_cloglog, log_complement, log_expit, log_ndtr, side

_LOG_2, _LOG_HALF_PI = math.log(2), math.log(math.pi / 2)


def _standard(fn: Any, x: Any) -> Any:
    return (x - fn.loc) / fn.scale


def _symmetric(log_cdf: Callable[[Any], Any]) -> Callable[[Any, Any], Tails]:
    return lambda fn, x: (log_cdf(z := _standard(fn, x)), log_cdf(-z))


def _from_odds(log_odds: Any) -> Tails:
    return log_expit(log_odds), log_expit(-log_odds)


def _from_hazard(cumulative: Any) -> Tails:
    return log_complement(-cumulative), -cumulative


def _from_log_hazard(log: Any) -> Tails:
    return log_cloglog(log), -jnp.exp(log)


def _two_exponentials(z: Any, asymmetry: Any) -> Tails:
    is_left, left_share = z < 0, asymmetry**2 / (1 + asymmetry**2)
    own = jnp.where(is_left, jnp.log(left_share), -jnp.log1p(asymmetry**2))
    own += jnp.where(is_left, z / asymmetry, -z * asymmetry)
    return _from_odds(-side(z) * (own - log_complement(own)))


def _half_normal(z: Any) -> Tails:
    return jnp.log(erf(z * math.sqrt(0.5))), _LOG_2 + log_ndtr(-z)


def _cauchy_log_cdf(z: Any) -> Any:
    return jnp.log(jnp.arctan2(1.0, -z) / math.pi)


normal = _symmetric(log_ndtr)
logistic = _symmetric(log_expit)
cauchy = _symmetric(_cauchy_log_cdf)
soft_laplace = _symmetric(lambda z: special.log_arctan_exp(z) - _LOG_HALF_PI)


def log_normal(fn: Any, x: Any) -> Tails:
    return normal(fn, jnp.log(x))


def half_normal(fn: Any, x: Any) -> Tails:
    return _half_normal(x / fn.scale)


def levy(fn: Any, x: Any) -> Tails:
    return _half_normal(_standard(fn, x) ** -0.5)[::-1]


def half_cauchy(fn: Any, x: Any) -> Tails:
    return jnp.log(jnp.arctan(x / fn.scale)) - _LOG_HALF_PI, _LOG_2 + _cauchy_log_cdf(-x / fn.scale)


def student(fn: Any, x: Any) -> Tails:
    return _from_odds(special.student_log_odds(finite_df(fn.df), _standard(fn, x)))


def laplace(fn: Any, x: Any) -> Tails:
    return _two_exponentials(_standard(fn, x), getattr(fn, "asymmetry", 1.0))


def quantile_laplace(fn: Any, x: Any) -> Tails:
    asymmetry = jnp.sqrt(fn.quantile / (1 - fn.quantile))
    return _two_exponentials(_standard(fn, x) * fn.quantile / asymmetry, asymmetry)


def gumbel(fn: Any, x: Any) -> Tails:
    return _from_log_hazard(-_standard(fn, x))[::-1]


def exponential(fn: Any, x: Any) -> Tails:
    return _from_hazard(fn.rate * x)


def weibull(fn: Any, x: Any) -> Tails:
    return _from_log_hazard(fn.concentration * (jnp.log(x) - jnp.log(fn.scale)))


def gompertz(fn: Any, x: Any) -> Tails:
    return _from_hazard(fn.concentration * jnp.expm1(fn.rate * x))


def dagum(fn: Any, x: Any) -> Tails:
    """Far out the chance above is `concentration * exp(-logit)`, even where that underflows."""
    logit = fn.sharpness * (jnp.log(x) - jnp.log(fn.scale))
    above = log_cloglog(jnp.log(fn.concentration) + special.log_softplus(-logit))
    return fn.concentration * log_expit(logit), above


def gamma(fn: Any, x: Any) -> Tails:
    log_ratio = jnp.log(x) - log_gamma_mean(fn)
    return _from_odds(special.gamma_log_odds(fn.concentration, log_ratio))


def beta(fn: Any, x: Any) -> Tails:
    logits = jnp.log(x) - jnp.log1p(-x)
    return _from_odds(special.beta_log_odds(fn.concentration1, fn.concentration0, logits))


def uniform(fn: Any, x: Any) -> Tails:
    width = fn.high - fn.low
    return jnp.log((x - fn.low) / width), jnp.log((fn.high - x) / width)


def power_law(fn: Any, x: Any) -> Tails:
    below = log_power_integral(fn.alpha, fn.low, x)
    return _from_odds(below - log_power_integral(fn.alpha, x, fn.high))


def lower_power_law(fn: Any, x: Any) -> Tails:
    return _from_hazard(-(1 + fn.alpha) * jnp.log(x / fn.low))


def bernoulli_logits(fn: Any, x: Any) -> Tails:
    return _from_odds(-fn.logits)


def poisson(fn: Any, x: Any) -> Tails:
    """A count is at most `x` if the next event comes late."""
    return _from_odds(-special.gamma_log_odds(x + 1, log_unless_zero(fn.rate) - jnp.log1p(x)))


def negative_binomial(fn: Any, x: Any) -> Tails:
    return _from_odds(-special.beta_log_odds(x + 1, *count_parameters(fn)))


def _mirrored(lower: Callable[[Any], Any]) -> Callable[[Any, Any], Any]:
    """A symmetric family's quantiles, from those of its lower half at given log chances."""

    def quantile(fn: Any, log_odds: Any) -> Any:
        way = side(log_odds)
        return fn.loc - fn.scale * way * lower(log_expit(-way * log_odds))

    return quantile


def _soft_laplace_lower(log_chance: Any) -> Any:
    angle = math.pi / 2 * jnp.exp(log_chance) + 1e-30  # which keeps the ratio from being 0 / 0
    return log_chance + _LOG_HALF_PI + jnp.log(jnp.tan(angle) / angle)


normal_quantile = _mirrored(special.ndtri_exp)
cauchy_quantile = _mirrored(lambda log_chance: -1 / jnp.tan(math.pi * jnp.exp(log_chance)))
laplace_quantile = _mirrored(lambda log_chance: log_chance + _LOG_2)
soft_laplace_quantile = _mirrored(_soft_laplace_lower)


def logistic_quantile(fn: Any, log_odds: Any) -> Any:
    return fn.loc + fn.scale * log_odds


def student_quantile(fn: Any, log_odds: Any) -> Any:
    return fn.loc + fn.scale * special.student_quantile(finite_df(fn.df), log_odds)


def gamma_quantile(fn: Any, log_odds: Any) -> Any:
    ratio = jnp.exp(special.gamma_log_quantile(fn.concentration, log_odds))
    return ratio * fn.concentration / fn.rate
