"""NumPyro's handlers, modules and control flow mean what they mean under NumPyro's own samplers."""

import functools
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib import module
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer import reparam
from numpyro.infer.util import log_density
from scipy import stats

import bayesjax as bj

N = dist.Normal
RNG = np.random.default_rng(0)
X = RNG.normal(size=(12, 2))
Y = X @ [1.0, -0.5] + 0.3 + 0.5 * RNG.normal(size=12)


def some_params(posterior):
    return posterior.constrain(np.sin(1.0 + np.arange(len(posterior.coordinates))) / 2)


def assert_numpyros_density(model, *args):
    posterior = bj.model(model)(*args)
    params = some_params(posterior)
    with jax.enable_x64():
        expected = jax.jit(lambda p: log_density(model, args, {}, p)[0])(params)
    assert posterior.log_density(params) == pytest.approx(float(expected), rel=1e-10)
    return posterior


def linen(prior):
    return module.random_flax_module("net", nn.Dense(1), prior, input_shape=(2,))


@functools.cache
def nnx_layers():
    """Flax 0.12.12 cannot import NNX on JAX 0.12.2."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    with jax.core.eval_context():
        rngs = nnx.Rngs(0)
        normalised = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
        return nnx.Linear(2, 1, rngs=rngs), normalised


def with_nnx(prior):
    return module.random_nnx_module("net", nnx_layers()[0], prior)


def equinox(prior):
    return jax.vmap(module.random_eqx_module("net", EQX_LAYER, prior))


EQX_LAYER = eqx.nn.Linear(2, 1, key=jax.random.key(0))


@pytest.mark.parametrize("network", [linen, with_nnx, equinox])
def test_a_linear_network_fits_and_predicts_as_the_regression_that_it_is(network):
    @bj.model
    def model(x, y=None):
        mean = numpyro.deterministic("mean", network(N(0, 2))(x)[:, 0])
        sample("y", N(mean, 0.5), obs=y)

    design, new = np.column_stack([X, np.ones(12)]), np.array([[2.0, 1.0], [-1.0, 0.0]])
    covariance = np.linalg.inv(design.T @ design / 0.25 + np.eye(3) / 4)
    rows = np.column_stack([new, np.ones(2)])
    mean, sd = rows @ covariance @ design.T @ Y / 0.25, np.diag(rows @ covariance @ rows.T) ** 0.5
    fit = bj.nuts(model(X, Y), seed=0)
    predicted, size = fit.predict(new)["mean"], fit.diagnostics.min_ess
    assert size > 1000
    assert np.all(np.abs(predicted.mean((0, 1)) - mean) < 4 * sd / size**0.5)
    np.testing.assert_allclose(predicted.std((0, 1)), sd, rtol=4 / (2 * size) ** 0.5)


@pytest.mark.parametrize(
    ("network", "weight"), [(linen, "kernel"), (with_nnx, "kernel"), (equinox, "weight")]
)
def test_a_weight_without_a_prior_is_named(network, weight):
    def model():
        sample("y", N(network({"bias": N()})(X)[:, 0]), obs=Y)

    with pytest.raises(bj.ModelError, match=rf"net\$params.*no prior for its '{weight}', which"):
        bj.model(model)()


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False)(nn.Dense(3)(x))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=True)(nn.tanh(x)))


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.SimpleCell(1))(x)  # Its carry starts as float32.


def batch_norm():
    net = module.random_flax_module(
        "net", Normalised(), N(), input_shape=(1, 2), mutable=["batch_stats"]
    )
    sample("y", N(net(X)[:, 0]), obs=Y)


MLP = eqx.nn.MLP(2, "scalar", 3, 1, key=jax.random.key(0))


def scoped_networks():
    for name in "ab":
        with handlers.scope(prefix=name):
            net = module.random_eqx_module("net", MLP, lambda _, shape: N(0, shape[-1]), "_")
            sample("y", N(jax.vmap(net)(X)), obs=Y)


def nnx_batch_norm():
    net = module.random_nnx_module("net", nnx_layers()[1], dist.Cauchy())
    sample("y", N(net(X)[:, 0]), obs=Y)


def frozen_on_purpose():
    with handlers.substitute(data={"net$params": {"kernel": np.ones((2, 1)), "bias": np.ones(1)}}):
        net = linen({"bias": N()})
    sample("y", N(net(X)[:, 0]), obs=Y)


def nested_handlers():
    def inner():
        a, scale = sample("a", N()), sample("scale", dist.HalfNormal(1))
        b = sample("b", N(a + sample("fixed", N()) + sample("forced", N(a)), scale))
        with handlers.block(), handlers.seed(rng_seed=0):
            noise = sample("hidden", N())
        with handlers.mask(mask=Y > 0), handlers.scale(scale=0.5):
            sample("y", N(b + noise).expand([12]))

    inner = handlers.reparam(inner, {"b": reparam.LocScaleReparam(0)})
    inner = handlers.do(handlers.substitute(inner, {"fixed": 0.3}), {"forced": 2.0})
    handlers.scope(handlers.condition(inner, {"y": Y}), "part")()


def branches():
    a = sample("a", N())
    b = cond(
        a > 0, lambda _: sample("b", dist.Gamma(2.0)), lambda _: sample("b", dist.Gamma(3.0)), 0
    )
    sample("y", N(a + b), obs=Y)


def lifted():
    with handlers.lift(prior=N()):
        a = numpyro.param("a", 1.0)
    sample("y", N(a * numpyro.primitives.mutable("gain", 2.0)), obs=Y)


@pytest.mark.parametrize(
    "model",
    [
        batch_norm,
        nnx_batch_norm,
        scoped_networks,
        frozen_on_purpose,
        nested_handlers,
        branches,
        lifted,
    ],
)
def test_the_density_is_numpyros(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", bj.InferenceWarning)
        assert_numpyros_density(model)


def test_a_recurrent_network_runs_in_64_bits():
    def model():
        net = module.random_flax_module("net", Recurrent(), N(), input_shape=(12, 2))
        numpyro.deterministic("states", states := net(X)[:, 0])
        sample("y", N(states), obs=Y)

    posterior = bj.model(model)()
    params = some_params(posterior)
    weights, state, expected = {n.split(".", 1)[1]: w for n, w in params.items()}, np.zeros(1), 0
    for x, y in zip(X, Y):
        state = np.tanh(x @ weights["i.kernel"] + weights["i.bias"] + state @ weights["h.kernel"])
        expected += stats.norm(state[0]).logpdf(y)
    assert posterior.log_likelihood(params) == pytest.approx(expected, rel=1e-12)


def test_a_reparameterisation_with_its_default_centring_is_sampled():
    @handlers.reparam(config={"a": reparam.LocScaleReparam()})
    def model():
        sample("y", N(sample("a", N(1, 2))), obs=Y)

    mode = bj.laplace(bj.model(model)(), seed=0).mode
    assert mode.params["a"] == pytest.approx((Y.sum() + 0.25) / 12.25)
    assert mode.standard_errors["a"] == pytest.approx(12.25**-0.5)


def walk(y):
    def step(level, y):
        level = sample("level", N(level, 0.5))
        sample("y", N(level), obs=y)
        return level, None

    scan(step, 0.0, y, length=12)


def walk_density(levels, y):
    steps = np.diff(levels, prepend=0.0)
    return stats.norm(0, 0.5).logpdf(steps).sum() + stats.norm(levels).logpdf(y).sum()


def test_a_scope_gives_each_scan_its_own_sites():
    def model():
        handlers.scope(walk, "a")(Y)
        handlers.condition(handlers.scope(walk, "b"), {"b/y": -Y})(None)

    posterior = bj.model(model)()
    params = some_params(posterior)
    assert list(params) == ["a/level", "b/level"]
    expected = walk_density(params["a/level"], Y) + walk_density(params["b/level"], -Y)
    assert posterior.log_density(params) == pytest.approx(expected)


def test_a_site_in_a_cond_in_a_scan_has_a_value_for_each_step():
    def step(level, y):
        move = lambda scale: lambda level: sample("level", N(level, scale))  # noqa: E731
        level = cond(y > 0, move(2.0), move(0.5), level)
        sample("y", N(level), obs=y)
        return level, None

    posterior = bj.model(lambda: scan(step, 0.0, Y))()
    levels = some_params(posterior)["level"]
    assert len(posterior.coordinates) == 12
    prior = stats.norm(0, np.where(Y > 0, 2, 0.5)).logpdf(np.diff(levels, prepend=0.0)).sum()
    assert posterior.log_prior({"level": levels}) == pytest.approx(prior)


def test_a_scan_in_a_cond_has_its_own_length():
    def model():
        cond(sample("a", N()) > 0, walk, walk, Y)

    posterior = bj.model(model)()
    params = some_params(posterior)
    expected = stats.norm.logpdf(params["a"]) + walk_density(params["level"], Y)
    assert posterior.log_density(params) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda carry, y: (carry, walk(y)), "'level' is in a `scan` within a `scan`"),
        (lambda carry, y: (carry + numpyro.param("w", 1.0), None), "'w' is a numpyro.param"),
    ],
)
def test_what_a_scan_cannot_hold_is_refused(step, message):
    with pytest.raises(bj.ModelError, match=message):
        bj.model(lambda: scan(step, 0.0, np.stack([Y, Y])))()


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: lambda y: jax.lax.map(f, y)])
def test_a_site_inside_a_jax_transformation_is_named(transform):
    with pytest.raises(bj.ModelError, match="Site 'x' is inside a JAX transformation"):
        bj.model(lambda: transform(lambda y: sample("x", N(y)))(Y))()


def test_a_random_key_is_numpyros_and_draws_a_warning_if_it_matters():
    def model(weight):
        noise = jax.random.normal(numpyro.prng_key(), (12,))
        sample("y", N(sample("a", N()) + (noise if weight else 0)), obs=Y)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        bj.model(model)(False)
    with pytest.warns(bj.InferenceWarning, match="belong to no site"):
        posterior = bj.model(model)(True)
    with jax.enable_x64():
        noise = np.asarray(jax.random.normal(jax.random.key(0), (12,)))
    assert posterior.log_likelihood({"a": 0.0}) == pytest.approx(stats.norm(noise).logpdf(Y).sum())
