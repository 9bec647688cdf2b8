"""Cheap pseudo-random numbers for use inside compiled loops."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import Array, lax


def random_bits(seed: Any, counter: Any) -> Array:
    """Word number `counter` of the SplitMix64 stream of `seed` (Steele et al. 2014).

    JAX's own generator takes as long to compile as a whole sampler.
    """
    bits = seed + lax.convert_element_type(counter, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = lax.mul(bits ^ lax.shift_right_logical(bits, np.uint64(shift)), np.uint64(factor))
    return bits ^ lax.shift_right_logical(bits, np.uint64(31))


def uniform(seed: Any, counter: Any) -> Array:
    """The same as a number in [0, 1)."""
    top = lax.shift_right_logical(random_bits(seed, counter), np.uint64(11))
    return top.astype(np.int64).astype(np.float64) * 2.0**-53
