"""Special functions that stay whole in a graph, rather than becoming hundreds of operations."""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.scipy import special


def betaln(a: Array, b: Array) -> Array:
    """Within about 1e-11 of JAX's own, whose second derivative takes ten seconds to compile."""
    a, b = jnp.asarray(a, float), jnp.asarray(b, float)
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    total = a + b
    # The two large terms cancel. From 1000 on, Stirling's series loses less than that does.
    series = small - (large - 0.5) * jnp.log1p(small / large) - small * jnp.log(total)
    series += small / (12 * large * total)
    exact = special.gammaln(large) - special.gammaln(total)
    return special.gammaln(small) + jnp.where(large > 1000, series, exact)


SPECIAL: dict[str, Callable[..., Array]] = {
    "betaln": betaln,
    "log_ndtr": special.log_ndtr,
    "logit": special.logit,
    "ndtr": special.ndtr,
}
