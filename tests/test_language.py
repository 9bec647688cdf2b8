"""NumPyro models run unchanged, and give NumPyro's density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import cond, scan
from numpyro.distributions import constraints
from numpyro.infer.reparam import LocScaleReparam
from numpyro.infer.util import log_density
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from tests.problems import GROUP, X, Y, exact_line, flat, line


def every_constraint():
    bj.sample("simplex", dist.Dirichlet(jnp.array([2.0, 3, 4])))
    bj.sample("ordered", flat(3, support=constraints.ordered_vector))
    root = bj.sample("root", dist.LKJCholesky(3, 2.0))
    bj.sample("zero_sum", dist.ZeroSumNormal(1.5, (4,)))
    top = bj.sample("top", dist.Gamma(3.0, 1.0))
    bj.sample("below", dist.Uniform(0, top))
    bj.sample("free", flat(support=constraints.interval(-top, top)))
    bj.sample("cut", dist.TruncatedNormal(0.0, top, low=1.0))
    bj.sample("y", dist.MultivariateNormal(0.0, scale_tril=root), obs=X.reshape(10, 3))


def handled():
    with bj.plate("outer", 3, dim=-2), bj.plate("inner", 10, dim=-1):
        rate = bj.sample("rate", dist.LogNormal(0, 1))
        with handlers.mask(mask=X.reshape(3, 10) > 0), handlers.scale(scale=2.5):
            bj.sample("y", dist.Poisson(rate), obs=GROUP.reshape(3, 10))
    with handlers.scale(scale=np.array([1.0, 3.0])):
        wide = bj.sample("wide", dist.HalfCauchy(1.0).expand([2, 4]).to_event(1))
    bj.factor("penalty", -jnp.sum(wide**2))


def scanned():
    width = bj.sample("width", dist.HalfNormal(1.0))

    def step(previous, y):
        level = bj.sample("level", dist.Uniform(previous - width, previous + width))
        bj.sample("y", dist.StudentT(4, level, 0.7), obs=y)
        return level, None

    scan(step, 0.0, Y[:6])


def branching():
    switch = bj.sample("switch", dist.Normal(0, 1))
    cond(
        switch > 0,
        lambda _: bj.sample("size", dist.Gamma(2.0, 1.0)),
        lambda _: bj.sample("size", dist.Gamma(3.0, 2.0)),
        None,
    )


@handlers.reparam(config={"effect": LocScaleReparam(0)})
def reparameterised():
    scale = bj.sample("scale", dist.Exponential(1.0))
    count = int(jnp.max(GROUP)) + 1
    effect = bj.sample("effect", dist.Normal(1.0, scale).expand([len(jnp.unique(GROUP))]))
    with bj.plate("row", len(Y)) as rows:
        bj.sample("y", dist.Normal(effect[GROUP] * np.log(count), Y.std()), obs=Y[rows])


def compound():
    logit = bj.sample("logit", dist.Normal(0, 1), sample_shape=(2,))
    bj.sample("a", dist.ZeroInflatedPoisson(jax.nn.sigmoid(logit[0]), 2.0), obs=GROUP)
    bj.sample("b", dist.OrderedLogistic(logit[1] * X, jnp.array([-1.0, 1.0])), obs=GROUP)
    shifted = dist.transforms.AffineTransform(logit[0] - 9, 2.0)
    bj.sample("c", dist.TransformedDistribution(dist.Gamma(2.0), shifted), obs=Y)


class Bare(dist.Distribution):
    """No support, no constraints and no sampler."""

    def __init__(self, centre):
        self.centre = centre
        super().__init__(jnp.shape(centre))

    def log_prob(self, value):
        return -((value - self.centre) ** 2)


def improvised():
    effect = bj.sample("effect", dist.Normal().expand([3]))
    bj.deterministic("parts", {"first": effect[0], "pair": (effect[1], effect[2])})
    bj.sample("y", Bare(effect[GROUP.astype(np.int32)] * X.astype(np.float32)), obs=Y)


def awkward_for_rewrites():
    b, scale = bj.sample("b", dist.Normal().expand([3])), bj.sample("scale", dist.HalfNormal())
    member = GROUP[:, None] <= np.arange(3)
    bj.sample("twice", dist.Normal(member @ b + member[::-1] @ b, scale), obs=Y)
    bj.sample("filled", dist.Normal(b.at[GROUP * 4].get(mode="fill", fill_value=0.0)), obs=Y)
    with handlers.mask(mask=X > 0):
        bj.sample("far", dist.Poisson(jnp.exp(scale * np.where(X > 0, X, 0))), obs=GROUP)


MODELS = [
    improvised,
    awkward_for_rewrites,
    every_constraint,
    handled,
    scanned,
    branching,
    reparameterised,
    compound,
]


@pytest.mark.parametrize("function", MODELS)
def test_density_transforms_and_derivatives(function):
    posterior = bj.model(function)()
    rng = np.random.default_rng(0)
    position, vector = 0.5 * rng.normal(size=(2, len(posterior.coordinates)))
    params = posterior.constrain(position)
    with jax.enable_x64():
        expected = float(log_density(function, (), {}, jax.device_put(params))[0])
    assert posterior.log_density(params) == pytest.approx(expected, rel=1e-10)
    np.testing.assert_allclose(posterior.unconstrain(params), position, atol=1e-9)

    def along(step):
        return posterior.log_density(posterior.constrain(position + step * vector), jacobian=True)

    gradient, hessian = posterior.gradient(position), posterior.hessian(position)
    assert gradient @ vector == pytest.approx((along(1e-5) - along(-1e-5)) / 2e-5, rel=1e-6)
    change = posterior.gradient(position + 1e-6 * vector) - gradient
    np.testing.assert_allclose(hessian @ vector, change / 1e-6, rtol=1e-3, atol=1e-4)


def test_jacobian_follows_a_moving_bound_and_ignores_scaling():
    @bj.model
    def nested():
        with handlers.scale(scale=3.0):
            top = bj.sample("top", dist.Exponential(1.0))
            bj.sample("free", flat(support=constraints.interval(0, top)))

    params, posterior = {"top": 2.0, "free": 0.5}, nested()
    jacobian = posterior.log_density(params, jacobian=True) - posterior.log_density(params)
    assert jacobian == pytest.approx(np.log(2.0) + np.log(2.0 * 0.25 * 0.75))
    assert posterior.log_density({"top": 2.0, "free": 2.5}) == -np.inf


def test_prior_and_likelihood_keep_their_constants():
    posterior, params = line(X, Y), {"a": 0.2, "b": -1.0}
    assert posterior.log_prior(params) == pytest.approx(stats.norm(0, 5).logpdf([0.2, -1]).sum())
    assert posterior.log_likelihood(params) == pytest.approx(
        stats.norm(0.2 - X, 0.7).logpdf(Y).sum()
    )
    precision = np.linalg.inv(exact_line()[1])
    np.testing.assert_allclose(
        posterior.hessian_vector_product([0, 0], [1, 2]), -precision @ [1, 2]
    )


def test_a_factor_needs_its_role_where_that_matters():
    def tilted():
        bj.factor("tilt", 2 * bj.sample("x", dist.Normal(0, 1)))

    with pytest.raises(bj.ModelError, match="factor 'tilt'"):
        bj.model(tilted)().log_prior({"x": 1.0})
    assert bj.model(tilted, factors={"tilt": "likelihood"})().log_likelihood({"x": 1.0}) == 2
    with pytest.raises(bj.ModelError, match="Did you mean 'tilt'"):
        bj.model(tilted, factors={"tlt": "prior"})()


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    "family",
    [
        lambda logit: dist.Bernoulli(logits=logit),
        lambda logit: dist.Binomial(1, logits=logit),
        lambda logit: dist.ZeroInflatedDistribution(dist.Bernoulli(logits=logit), gate=1e-12),
    ],
)
def test_derivatives_are_right_at_a_logit_of_zero(family, optimize):
    def function(y):
        bj.sample("y", family(bj.sample("logit", flat())), obs=y)

    posterior = bj.model(function, optimize=optimize)(np.array([1, 1, 1, 0]))
    assert posterior.gradient([0.0]) == pytest.approx(1.0)
    assert posterior.hessian([0.0]) == pytest.approx(-1.0)


def test_a_model_inside_a_model_is_a_submodel():
    @bj.model
    def slope(width):
        return bj.sample("b", dist.Normal(0, width))

    @bj.model
    def outer(x, y):
        a = handlers.scope(slope, "intercept")(5)
        bj.sample("y", dist.Normal(a + slope(5) * x, 0.7), obs=y)

    expected = line(X, Y).log_density({"a": 1.0, "b": 2.0})
    assert outer(X, Y).log_density({"intercept/b": 1.0, "b": 2.0}) == pytest.approx(expected)
    assert "b" in handlers.trace(handlers.seed(outer, 0)).get_trace(X, Y)


def test_from_log_density_takes_any_pytree():
    def function(p):
        return -0.5 * jnp.sum((p["v"] - jnp.array([1.0, 2.0])) ** 2) - (p["w"]["x"] + 3) ** 2

    posterior = bj.from_log_density(function, {"v": np.zeros(2), "w": {"x": 0}})
    mode = bj.find_map(posterior)
    np.testing.assert_allclose([*mode.params["v"], mode.params["w.x"]], [1, 2, -3])
    assert posterior.log_density({"v": [1, 2], "w": {"x": -2}}) == pytest.approx(-1)


def test_float64_whatever_the_settings_and_leaves_them_alone():
    data = 1e9 + X
    narrow = jax.jit(lambda: jnp.sum(data * jnp.ones(30)))
    narrow()  # JAX now remembers a 32-bit copy of this array.

    @bj.model
    def closed():
        bj.sample("y", dist.Normal(bj.sample("mu", flat()) + data, 1.0), obs=data + 0.25)

    assert closed().gradient([0.0]) == pytest.approx(30 * 0.25, rel=1e-5)
    assert not jax.config.jax_enable_x64 and jnp.ones(1).dtype == jnp.float32
    with pytest.raises(ValueError):
        numpyro.distributions.Normal(0, -1)  # NumPyro's validation is still on


def test_new_data_of_the_same_shape_compile_nothing(compilations):
    @bj.model
    def smoother(y, decay, trials):
        level = bj.sample("level", dist.Normal(y.mean(), 3 * y.std()))
        path = jax.lax.scan(lambda carry, _: (decay * carry, carry), level, None, len(y))[1]
        bj.sample("y", dist.Normal(path, 1.0), obs=y)
        bj.sample("k", dist.Binomial(trials, logits=level), obs=3)

    def fit_all(*data):
        posterior = smoother(*data)
        fit = bj.nuts(posterior, seed=0)
        return bj.find_map(posterior).params["level"], bj.laplace(posterior), fit.predict()

    before = fit_all(Y, 0.9, 10)[0]
    assert compilations
    compilations.clear()
    assert abs(fit_all(2 * X + 1, 1.0, 20)[0] - before) > 0.1
    assert not compilations


def test_a_posterior_owns_its_data_and_a_new_binding_sees_changes():
    y, store = Y.copy(), {"shift": np.zeros(30)}

    @bj.model
    def shifted(y):
        bj.sample("y", dist.Normal(bj.sample("mu", flat()) + store["shift"], 1.0), obs=y)

    first = shifted(y)
    y += 1
    store["shift"] -= 2
    assert first.gradient([0.0]) == pytest.approx(Y.sum())
    assert shifted(y).gradient([0.0]) == pytest.approx(Y.sum() + 90)


def test_an_edited_custom_derivative_is_never_stale():
    def gradient(factor):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, t: (x[0] ** 2, factor * x[0] * t[0]))
        return bj.from_log_density(square, 0.0).gradient([1.0])

    assert [gradient(5.0), gradient(2.0)] == [5, 2]


def test_a_custom_derivative_that_closes_over_data_is_never_stale():
    @bj.model
    def scaled(x):
        @jax.custom_vjp
        def times(b):
            return b * x

        times.defvjp(lambda b: (b * x, None), lambda _, g: (jnp.sum(g * x),))
        bj.factor("f", jnp.sum(times(bj.sample("b", flat()))))

    assert scaled(X).gradient([0.0]) == pytest.approx(X.sum())
    assert scaled(Y).gradient([0.0]) == pytest.approx(Y.sum())
