"""Models that were written for 32-bit JAX run in 64 bits, and lose no digits to it."""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.lax import scan as imported_scan
from numpyro import sample
from numpyro.contrib import control_flow
from scipy import special, stats

import bayesjax as bj

Y = np.array([0.3, -0.4, 2.5, 3.1, 0.2])
ONE = jnp.ones(())  # float32, as are all the arrays that a 32-bit program makes ahead of its model


@pytest.mark.parametrize(
    "start", [jnp.zeros((), jnp.int32), np.int32(0), np.int8(0), np.float32(0), 0, 0.0, False]
)
def test_a_hidden_chain_may_start_from_any_type(start):
    def model(y=None):
        gap = sample("gap", dist.Normal())

        def step(state, y):
            state = sample("state", dist.Bernoulli(0.1 + 0.8 * state))
            sample("y", dist.Normal(gap * state), obs=y)
            return state, None

        control_flow.scan(step, start, y, length=5)

    paths = np.array(list(itertools.product([0, 1], repeat=5)))
    stays = np.where(np.diff(paths, prepend=0), 0.1, 0.9)
    expected = special.logsumexp((np.log(stays) + stats.norm(3 * paths).logpdf(Y)).sum(1))
    posterior = bj.model(model)(Y)
    assert posterior.log_likelihood({"gap": 3.0}) == pytest.approx(expected, rel=1e-12)
    if start is False:
        first = bj.prior_predictive(posterior, seed=0)["state"][0, :, 0]
        assert abs(first.mean() - 0.1) < 4 * 0.3 / 1000**0.5


def filled(a):
    def step(state):
        index, buffer = state
        return index + 1, lax.dynamic_update_slice(buffer, a[None, None], (index, 0))

    start = (jnp.int32(0), jnp.ones((3, 1), jnp.float32))
    return lax.while_loop(lambda state: state[0] < 3, step, start)[1].prod()


CUBES = {
    "scan": lambda a: lax.scan(lambda c, _: (c * a, None), ONE, length=3)[0],
    "imported": lambda a: imported_scan(lambda c, _: (c * a, None), np.float32(1), length=3)[0],
    "jitted": jax.jit(lambda a: lax.fori_loop(0, 3, lambda _, c: c * a, jnp.float32(1))),
    "while": filled,
    "narrow result": lambda a: (
        a
        ** lax.scan(
            lambda c, x: ((c + x).astype(jnp.int32), None), jnp.zeros((), int), np.ones(3, int)
        )[0]
    ),
    "cond": lambda a: lax.cond(a > 0, lambda: a**3, lambda: ONE),
    "switch": lambda a: lax.switch(1, [lambda _: ONE, lambda x: x**3], a),
    "select": lambda a: lax.select(a > 0, a**3, ONE),
    "numpyro's scan": lambda a: control_flow.scan(lambda c, _: (c * a, None), ONE, None, 3)[0],
    "numpyro's cond": lambda a: control_flow.cond(a > 0, lambda x: x**3, lambda _: ONE, a),
    "odeint": lambda a: odeint(lambda y, t, a: a**3, 0 * ONE, jnp.arange(2.0), a)[1],
    "jvp": lambda a: jax.jvp(lambda x: x**4 / 4, (a,), (jnp.ones((), jnp.float32),))[1],
    "vjp": lambda a: jax.vjp(lambda x: x**4 / 4, a)[1](jnp.float32(1))[0],
    "comparison": lambda a: a**3 * lax.lt(a, (0 * a + 9).astype("float32")),
    "solve": lambda a: lax.linalg.triangular_solve(
        jnp.eye(1, dtype=np.float32), a[None, None] ** 3
    ).sum(),
}


@pytest.mark.parametrize("cube", CUBES.values(), ids=CUBES)
def test_control_flow_over_32_bit_values_keeps_all_64(cube):
    def model():
        sample("y", dist.Normal(cube(sample("a", dist.Normal()))), obs=Y)

    posterior = bj.model(model)()
    assert sys.getprofile() is None
    slope = -0.7 + 3 * 0.7**2 * (Y - 0.7**3).sum()
    assert posterior.gradient([0.7])[0] == pytest.approx(slope, rel=1e-12)


def test_a_carry_that_changes_shape_is_still_the_users_error():
    def model():
        a = sample("a", dist.Normal())
        lax.scan(lambda c, _: (jnp.append(c, a), None), ONE[None], length=3)

    with pytest.raises(bj.ModelError, match="carry input and carry output"):
        bj.model(model)()
    assert sys.getprofile() is None
