"""What a mixture computes from a component alone, it computes once for that component."""

import pickle
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.special import logsumexp
from numpyro.contrib.control_flow import scan

import bayesjax as bj
from bayesjax import dist, sample
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import ancestors, variable
from bayesjax.graph.patterns import Repeated
from bayesjax.graph.program import held_by
from bayesjax.graph.repeats import without_repeats

from .programs import newton_root

ROWS = 23  # No other axis has this size, or a multiple of it.
Y = np.random.default_rng(0).uniform(0.2, 1.0, (ROWS, 3))
WEIGHTS = np.array([0.3, 0.7])
GRID = np.linspace(0, 1, 50)


def matrix(theta):
    return jnp.exp(theta)[..., None] * np.eye(3) + 0.3


# Each takes the parameters of a component, with or without an axis for the rows.


def multivariate_normal(theta, y):
    return dist.MultivariateNormal(theta, matrix(theta)).log_prob(y)


def linear_algebra(theta, y):
    solved = jnp.linalg.solve(matrix(theta), y[..., None])[..., 0]
    spread = jnp.linalg.slogdet(matrix(theta) @ matrix(-theta) + jnp.linalg.inv(matrix(theta)))
    return spread[1] - (solved * y).sum(-1) + jnp.linalg.eigvalsh(matrix(theta))[..., 0]


def flattened_quadrature(theta, y):
    heights = jax.scipy.special.i0(theta.reshape(-1, 1) * GRID)
    return (theta * y - jnp.log(jnp.trapezoid(heights, GRID)).reshape(theta.shape)).sum(-1)


def recursion(theta, y):
    def step(level, time):
        return jax.scipy.special.i0e(level + time * theta), level

    last, path = lax.scan(step, jnp.zeros_like(theta), GRID)
    return -((y - last - path[7]) ** 2).sum(-1)


def root_in_a_branch(theta, y):
    def root(target):
        return lax.custom_root(
            lambda x: x**2 - target, 1.0, lambda *_: newton_root(target), lambda f, y: y / f(1.0)
        )

    mean = jax.checkpoint(jnp.vectorize(root))(jnp.exp(theta))
    mean = lax.cond(Y.sum() > 0, jax.scipy.special.i0e, jnp.sin, mean)
    return -((y - mean) ** 2).sum(-1)


def differential_equation(theta, y):
    def decay(rate):
        return odeint(
            lambda x, _, k: -k * x**2, 1.0, jnp.array([0.0, 1.0]), rate, rtol=1e-12, atol=1e-12
        )[1]

    return -((y[..., 0] - jnp.vectorize(decay)(jnp.exp(theta[..., 0]))) ** 2)


def gamma_function(theta, y):
    return -((y - jax.scipy.special.gamma(1 + jnp.exp(theta))) ** 2).sum(-1)


def delays(theta, y):
    def convolved(rates):
        cases, delay = jnp.exp(rates[0] * GRID), jnp.exp(rates[1] * GRID[:5])
        seen = jnp.convolve(cases, GRID[:4]) + jnp.convolve(GRID, delay[:4])
        return lax.reduce_window(jnp.convolve(seen, delay), 0.0, lax.add, [19], [19], "VALID")

    return -((y - jnp.vectorize(convolved, signature="(3)->(3)")(theta) / 99) ** 2).sum(-1)


COSTLY = {"conv_general_dilated", "bessel_i0e", "cholesky", "eigh", "lu", "while"}


def costly_work_by_row(posterior):
    return [
        node
        for node in ancestors(posterior.target().model.compilation.summed.parts)
        if held_by(node) & COSTLY
        if any(size % ROWS == 0 for child in node.inputs for size in child.shape)
    ]


def assert_matches(posterior, by_hand):
    position = np.cos(np.arange(6.0))
    with jax.enable_x64():
        value, gradient = jax.jit(jax.value_and_grad(by_hand))(position.reshape(2, 3))
    prior = -0.5 * (position**2 + np.log(2 * np.pi)).sum()
    found = posterior.log_density(posterior.constrain(position))
    assert found == pytest.approx(float(value) + prior, rel=1e-9)
    expected = np.ravel(gradient) - position
    np.testing.assert_allclose(posterior.gradient(position), expected, rtol=1e-8)


@pytest.mark.parametrize(
    "component",
    [
        multivariate_normal, linear_algebra, flattened_quadrature, recursion, root_in_a_branch,
        differential_equation, gamma_function, delays,
    ],
)  # fmt: skip
def test_a_component_is_computed_once(component):
    @bj.model
    def mixture():
        theta = sample("theta", dist.Normal().expand([2, 3]).to_event(2))
        with bj.plate("rows", ROWS):
            bj.factor("y", component(theta[sample("z", dist.Categorical(WEIGHTS))], Y))

    def by_hand(theta):
        table = jax.vmap(component, (0, None))(theta, Y)
        return logsumexp(table + np.log(WEIGHTS)[:, None], axis=0).sum()

    posterior = mixture()
    assert not costly_work_by_row(posterior)
    assert_matches(posterior, by_hand)


def test_rows_that_share_a_subject_share_the_work():
    subject = np.arange(ROWS) % 5

    @bj.model
    def classes():
        theta = sample("theta", dist.Normal().expand([2, 3]).to_event(2))
        z = sample("z", dist.Categorical(WEIGHTS).expand([5]))
        bj.factor("y", multivariate_normal(theta[z[subject]], Y))

    def by_hand(theta):
        table = jax.vmap(multivariate_normal, (0, None))(theta, Y) @ np.eye(5)[subject]
        return logsumexp(table + np.log(WEIGHTS)[:, None], axis=0).sum()

    assert not costly_work_by_row(classes())
    assert_matches(classes(), by_hand)


def test_the_steps_of_a_chain_share_the_work_even_if_each_reads_two_states():
    moves = np.array([[0.7, 0.3], [0.2, 0.8]])

    @bj.model
    def chain():
        theta = sample("theta", dist.Normal().expand([2, 3]).to_event(2))

        def step(before, y):
            z = sample("z", dist.Categorical(jnp.asarray(moves)[before]))
            bj.factor("y", linear_algebra(theta[z], y + before))
            return z, None

        scan(step, 0, Y)

    def by_hand(theta):
        def step(weights, y):
            pairs = jax.vmap(lambda before: jax.vmap(linear_algebra, (0, None))(theta, y + before))
            return logsumexp(weights[:, None] + np.log(moves) + pairs(np.arange(2)), axis=0), None

        return logsumexp(lax.scan(step, jnp.array([0.0, -jnp.inf]), Y)[0])

    assert not costly_work_by_row(chain())
    assert_matches(chain(), by_hand)


STEPS = [
    lambda a: a.T, lambda a: a[::-1], lambda a: a[1:], lambda a: a[:, ::2], lambda a: jnp.sin(a),
    lambda a: a.reshape(a.shape[::-1]), lambda a: a.reshape(-1, 1), lambda a: jnp.cumsum(a, 1),
    lambda a: jnp.concatenate([a, a[:2] + 1]), lambda a: a - a.mean(0), lambda a: a @ a.T / 9,
    lambda a: a[np.arange(8) % len(a)], lambda a: a * np.arange(a.shape[1]), lambda a: jnp.sort(a),
    lambda a: a.at[:, 0].set(a[:, -1]), lambda a: jnp.pad(a, [(0, 0), (1, 2)]),
    lambda a: jnp.take_along_axis(a, a.argsort(1)[:, :2], 1), lambda a: jnp.logaddexp(a, a[:, :1]),
    lambda a: jnp.stack([a, -a], 1).reshape(len(a), -1), lambda a: jnp.tile(a, (2, 1)),
    lambda a: lax.scan(lambda c, row: (jnp.roll(c, 1) + row, c), 0 * a[0], a)[1],
    lambda a: jnp.einsum("ij,ij->i", a, np.cos(np.arange(a.size)).reshape(a.shape))[:, None],
]  # fmt: skip


def test_leaving_out_repeats_changes_no_value():
    rng = np.random.default_rng(0)
    for _ in range(40):
        codes = np.add.outer(3 * rng.integers(rng.integers(1, 4), size=12), rng.integers(2, size=6))
        given = Repeated.integers(codes)
        whole, output = (variable(codes.shape),) * 2
        for index in rng.integers(len(STEPS), size=4):
            output = (
                apply(STEPS[index], output) if output.size and len(output.shape) == 2 else output
            )
        smaller = Repeated.variable(codes.shape, np.float64, given.pattern)
        (found,) = without_repeats([output], {whole: smaller})
        (expected,) = evaluate([output], {whole: np.sin(codes)})
        (values,) = evaluate([found], {smaller.distinct: np.sin(given.distinct.value)})
        np.testing.assert_allclose(values, expected, atol=1e-12)


def test_the_checks_of_the_data_compute_a_component_once_too():
    @bj.model
    def mixture(y):
        rates = sample("rates", dist.LogNormal().expand([2]))
        z = sample("z", dist.Categorical(WEIGHTS).expand([len(y)]))
        mean = jnp.exp(-rates[z][:, None] * np.linspace(0, 1, 5000)).mean(-1)
        sample("y", dist.Normal(mean).mask(~np.isnan(y)), obs=y)

    y = np.append(np.linspace(0, 1, 2000), np.nan)
    tracemalloc.start()
    try:
        pickle.dumps(mixture(y))
        assert tracemalloc.get_traced_memory()[1] < 8 * 5000 * y.size  # one array by row
    finally:
        tracemalloc.stop()
