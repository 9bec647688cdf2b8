"""SciPy's L-BFGS-B on a jitted value and gradient, started at zero."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

jax.config.update("jax_enable_x64", True)


@functools.partial(jax.jit, static_argnums=1)
@jax.value_and_grad
def _loss(beta, family, x, y):
    eta = x @ beta
    return jnp.mean((jax.nn.softplus(eta) if family == "logistic" else jnp.exp(eta)) - y * eta)


class Engine:
    def __init__(self, problem):
        self.family, self.x, self.y = problem.name, problem.data["x"], problem.data["y"]

    def mode(self, seed, tolerance):
        x, y = jnp.asarray(self.x), jnp.asarray(self.y)
        result = minimize(
            lambda beta: jax.device_get(_loss(beta, self.family, x, y)),
            np.zeros(x.shape[1]),
            jac=True,
            method="L-BFGS-B",
            options={"ftol": 0, "gtol": tolerance},
        )
        return {"beta": result.x}
