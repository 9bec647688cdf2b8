"""Samplers. NumPy's serve the families that JAX draws by rejection: it takes seconds to compile
those loops, and runs them 10 to 30 times more slowly."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.random import Generator
from numpyro.distributions.util import binomial as jax_binomial

_TINY = np.finfo(float).tiny  # keeps what has underflowed inside its support
_LARGEST_RATE = 1e18  # of a count that 64 bits hold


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
