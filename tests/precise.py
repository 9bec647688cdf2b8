"""Compare a function and its first two derivatives with mpmath's, along one path."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np

from bayesjax.families import exact_distributions

SLOPES = (0.7, -0.4, 0.3, 0.2)  # Each parameter grows at its own rate along the path.


def ours(function, parameters, rows):
    """The value, slope and curvature of each row of `function(*parameters)`."""

    def along(t):
        with exact_distributions():
            values = function(*(p * jnp.exp(s * t) for p, s in zip(parameters, SLOPES)))
        return jnp.sum(jnp.where(jnp.isfinite(values), values, 0.0)), values

    def derivatives(t):
        (slope, value), (curvature, _) = jax.jvp(jax.grad(along, has_aux=True), (t,), (t + 1,))
        return jnp.stack([value, slope, curvature], axis=-1)

    with jax.enable_x64():
        quick = jax.jit(derivatives, compiler_options={"xla_backend_optimization_level": 0})
        return np.asarray(quick(np.zeros(rows)))


def truth(function, parameters, digits):
    """The same of a function written in mpmath, for one row."""
    with mp.workdps(digits):
        step = mp.mpf(10) ** -15
        behind, here, ahead = (
            function(*(mp.mpf(float(p)) * mp.exp(s * t) for p, s in zip(parameters, SLOPES)))
            for t in (-step, 0 * step, step)
        )
        if here == -mp.inf:
            return [-np.inf, 0.0, 0.0]
        differences = (ahead - behind) / (2 * step), (ahead - 2 * here + behind) / step**2
        return [float(here), *map(float, differences)]


def assert_close(found, expected):
    """Nine digits of the value and the slope, and seven of the curvature."""
    for order, tolerance in enumerate([1e-9, 1e-9, 1e-7]):
        np.testing.assert_allclose(
            found[:, order], np.array(expected)[:, order], tolerance, tolerance, False, f"{order=}"
        )
