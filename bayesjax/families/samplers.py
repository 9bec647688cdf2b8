"""Samplers. NumPy's serve the families that JAX draws by rejection: it takes seconds to compile
those loops, and runs them 10 to 30 times more slowly."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import while_loop
from numpy.random import Generator
from numpyro.distributions.util import binomial as jax_binomial

from bayesjax.families.densities import finite_df
from bayesjax.graph.special import log_complement

_TINY = np.finfo(float).tiny  # keeps what has underflowed inside its support
_LARGEST_RATE = 1e18  # of a count that 64 bits hold
_LARGE_RATE = 1e3  # from which the expansion is closer than JAX's sampler


def student(rng: Generator, size: Any, df: Any, loc: Any, scale: Any) -> Any:
    return loc + scale * rng.standard_t(np.minimum(df, 1 / _TINY), size)


def gamma(rng: Generator, size: Any, concentration: Any, rate: Any) -> Any:
    return rng.gamma(concentration, 1 / rate, size) + _TINY


def beta(rng: Generator, size: Any, first: Any, second: Any) -> Any:
    return rng.beta(first + _TINY, second + _TINY, size).clip(_TINY, 1 - 2**-53)


def poisson(rng: Generator, size: Any, rate: Any) -> Any:
    return rng.poisson(np.minimum(rate, _LARGEST_RATE), size)


def binomial(rng: Generator, size: Any, count: Any, probs: Any) -> Any:
    return rng.binomial(count.astype(np.int64), probs, size)


def gamma_poisson(rng: Generator, size: Any, *parameters: Any) -> Any:
    return poisson(rng, size, gamma(rng, size, *parameters))


def beta_binomial(rng: Generator, size: Any, count: Any, *parameters: Any) -> Any:
    return binomial(rng, size, count, beta(rng, size, *parameters))


def traced_binomial(fn: Any, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
    """Counts are integers whatever the type of the trials, which NumPyro 0.21 needs to be too."""
    trials = jnp.asarray(fn.total_count).astype(int)
    return jax_binomial(key, fn.probs, trials, sample_shape + fn.batch_shape)


def traced_poisson(fn: Any, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
    """JAX draws in single precision, so that a rate of 1e9 gets 30% too much spread. Large rates
    take the expansion of the quantile in Giles (2016), "Approximation of the inverse Poisson
    cumulative distribution function", whose error in a count is about `0.01 / rate`."""
    shape, is_large = sample_shape + fn.batch_shape, fn.rate > _LARGE_RATE
    small = jax.random.poisson(key, jnp.where(is_large, 0.0, fn.rate), shape)
    rate = jnp.clip(fn.rate, _LARGE_RATE, _LARGEST_RATE)
    w, root = jax.random.normal(jax.random.fold_in(key, 1), shape), jnp.sqrt(rate)
    large = rate + root * w + (2 + w**2) / 6 - w * (2 + w**2) / (72 * root)
    return jnp.where(is_large, large.astype(small.dtype), small)


def traced_student(fn: Any, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
    return fn.loc + fn.scale * jax.random.t(key, finite_df(fn.df), sample_shape + fn.batch_shape)


def _positive_counts(base: Any, key: Any, sample_shape: tuple[int, ...]) -> Any:
    """NumPyro redraws zeros until none is left, which takes for ever at a tiny rate. Where that
    would be slow, these count up from 1, until the chances passed exceed a uniform draw."""
    zeros = jnp.zeros(base.shape(sample_shape), int)
    log_positive = log_complement(base.log_prob(zeros))
    is_low = (log_positive < np.log(1e-3)) | (
        base.log_prob(zeros + 1) - log_positive > np.log(0.25)
    )

    def redraw(state: Any) -> Any:
        tries, counts = state
        new = base.sample(jax.random.fold_in(key, tries), sample_shape).astype(int)
        return tries + 1, jnp.where((counts == 0) & ~is_low, new, counts)

    def count_up(state: Any) -> Any:
        counts, left = state
        counts += left > 0
        chance = jnp.exp(base.log_prob(counts) - log_positive)
        return counts, jnp.where(chance > 0, left - chance, 0.0)

    counts = while_loop(lambda state: jnp.any((state[1] == 0) & ~is_low), redraw, (1, zeros))[1]
    left = is_low * (1 - jax.random.uniform(jax.random.fold_in(key, 0), zeros.shape))
    return while_loop(lambda state: jnp.any(state[1] > 0), count_up, (counts, left))[0]


def traced_hurdle(fn: Any, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
    (gate_key, key), base = jax.random.split(key), fn.base_dist
    draw = _positive_counts if base.support.is_discrete else type(base).sample
    is_zero = jax.random.bernoulli(gate_key, fn.gate, fn.shape(sample_shape))
    return jnp.where(is_zero, 0, draw(base, key, sample_shape))
