"""Faster forms of the incomplete functions in `special`, for shapes that are known and moderate.

A continued fraction costs one division a term, where quadrature costs several exponentials a node.
But it has no sound derivative in its shape, and a large shape needs ever more terms.
"""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.graph.special import (
    LOG_ROOT_2PI,
    by_partials,
    log_gamma_density,
    log_odds_of_tail,
    log_rising,
    side,
    whole,
)

_PAIRS = 32  # of terms, which give thirteen digits for shapes in this range:
LEAST_SHAPE, GREATEST_SHAPE = 0.01, 100.0


def _log_fraction(pair: Callable[[Array], tuple[Array, Array]], like: Array) -> Array:
    """The log of `1 / (1 + d1 / (1 + d2 / ...))`, where `pair(m)` is `d[2m + 1], d[2m + 2]`."""

    def step(rest: Array, m: Array) -> tuple[Array, None]:
        odd, even = pair(m)
        return 1 + odd * rest / (rest + even), None

    steps = np.arange(_PAIRS, dtype=like.dtype)[::-1]
    return -jnp.log(lax.scan(step, jnp.ones_like(like), steps, unroll=4)[0])


@by_partials
def _gamma_fraction(a: Array, x: Array, way: Array) -> Array:
    """DLMF 8.9.1 for the lower tail, and 8.9.2 for the upper."""
    factor = jnp.where(way < 0, x, 1 / x)

    def pair(m: Array) -> tuple[Array, Array]:
        share = 1 / ((a + 2 * m) * (a + 2 * m + 1) * (a + 2 * m + 2))
        odd = jnp.where(way < 0, -(a + m) * (a + 2 * m + 2) * share, m + 1 - a)
        return factor * odd, factor * (m + 1) * jnp.where(way < 0, (a + 2 * m) * share, 1.0)

    return _log_fraction(pair, factor) - jnp.log(jnp.where(way < 0, a, x))


@by_partials
def _student_fraction(df: Array, p: Array, is_far: Array) -> Array:
    """DLMF 8.17.22, for the chance outside a distance from the centre, or inside it."""

    def terms(a: Array | float, b: Array | float, m: Array) -> tuple[Array, Array]:
        odd = -(a + m) * (a + b + m) / ((a + 2 * m) * (a + 2 * m + 1))
        return odd, (m + 1) * (b - m - 1) / ((a + 2 * m + 1) * (a + 2 * m + 2))

    def pair(m: Array) -> tuple[Array, Array]:
        outside, inside = terms(df / 2, 0.5, m), terms(0.5, df / 2, m)
        odd, even = (p * jnp.where(is_far > 0, *both) for both in zip(outside, inside))
        return odd, even

    return _log_fraction(pair, p)


@whole
def gamma_fraction(shape: Array, log_ratio: Array) -> Array:
    """As `gamma_log_odds`. The upper fraction is slow to converge near zero or the mean."""
    x = shape * jnp.exp(log_ratio)
    way = side(x - (shape + 2 + jnp.sqrt(shape)))
    tail = log_gamma_density(shape, log_ratio) + _gamma_fraction(shape, x, way)
    return log_odds_of_tail(way, tail)


@whole
def student_fraction(df: Array, z: Array) -> Array:
    """As `student_log_odds`."""
    is_far = z**2 > 4 * df / (df + 3)
    p = jnp.where(is_far, df, z**2) / (df + z**2)
    log = log_rising(df / 2, 0.5) - LOG_ROOT_2PI - (df + 1) / 2 * jnp.log1p(z**2 / df)
    log += _student_fraction(df, p, is_far.astype(z.dtype))
    tail = jnp.where(is_far, log + jnp.log(jnp.where(is_far, side(z) * z, 1.0) / df), -1.0)
    inside = 2 * jnp.where(is_far, 0.0, z) * jnp.exp(log)
    return jnp.where(is_far, log_odds_of_tail(side(z), tail), jnp.log((1 + inside) / (1 - inside)))


# By operation, the one that may take its place.
FRACTIONS = {"gamma_log_odds": "gamma_fraction", "student_log_odds": "student_fraction"}
