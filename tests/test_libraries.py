"""Models that use other JAX libraries, against twins that are written out by hand."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from numpyro.infer.util import log_density
from scipy import stats

import bayesjax as bj
from bayesjax import dist, sample

TIMES = np.linspace(0, 4, 25)
NOISE = np.random.default_rng(0).normal(size=25)


def assert_moments(draws, grid, log_weights):
    """Against quadrature, within four Monte Carlo standard errors."""

    weights = np.exp(log_weights - log_weights.max())
    for power in (1, 2):
        values, truth = draws**power, np.average(grid**power, weights=weights)
        size = arviz.ess(values)
        assert size > 500
        assert abs(values.mean() - truth) < 4 * values.std() / np.sqrt(size)


def test_diffrax():
    diffrax = pytest.importorskip("diffrax")

    @bj.model
    def decay(times, y=None):
        rate = sample("rate", dist.LogNormal(0, 0.5))
        path = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda _, x, rate: -rate * x), diffrax.Tsit5(), 0.0, 4.0, None, 1.0,
            args=rate, saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(rtol=1e-7, atol=1e-9),
        )  # fmt: skip
        sample("y", dist.Normal(bj.deterministic("path", path.ys), 0.05), obs=y)

    y, grid = np.exp(-0.5 * TIMES) + 0.05 * NOISE, np.linspace(0.2, 1, 2000)
    draws = bj.nuts(decay(TIMES, y), seed=0).draws
    likelihood = stats.norm.logpdf(y, np.exp(-grid[:, None] * TIMES), 0.05).sum(axis=1)
    assert_moments(draws["rate"], grid, likelihood + stats.lognorm.logpdf(grid, 0.5))
    np.testing.assert_allclose(draws["path"], np.exp(-draws["rate"][..., None] * TIMES), atol=1e-6)


def test_equinox():
    equinox = pytest.importorskip("equinox")
    network = equinox.nn.MLP("scalar", "scalar", 3, 1, jnp.tanh, key=jax.random.key(0))
    hidden, last = network.layers

    @bj.model
    def last_layer(x, y):
        weight = sample("weight", dist.Normal().expand([1, 3]))
        weight = equinox.error_if(weight, jnp.isinf(weight).any(), "infinite weights")
        own = equinox.tree_at(lambda network: network.layers[1].weight, network, weight)
        sample("y", dist.Normal(jax.vmap(equinox.filter_jit(own))(x), 0.5), obs=y)

    y, (slopes, offsets) = np.sin(TIMES) + 0.5 * NOISE, map(np.ravel, (hidden.weight, hidden.bias))
    features = np.tanh(TIMES[:, None] * slopes + offsets)
    covariance = np.linalg.inv(np.eye(3) + 4 * features.T @ features)
    mode = bj.find_map(last_layer(TIMES, y), seed=0)
    expected = 4 * covariance @ features.T @ (y - np.asarray(last.bias))
    np.testing.assert_allclose(mode.params["weight"][0], expected, rtol=1e-5)


def test_optimistix():
    optimistix = pytest.importorskip("optimistix")

    @bj.model
    def implicit():
        target, newton = sample("target", dist.LogNormal()), optimistix.Newton(1e-12, 1e-12)
        root = optimistix.root_find(lambda x, target: x**3 - target, newton, jnp.ones(2), target)
        sample("y", dist.Normal(root.value[0]), obs=0.0)

    assert implicit().gradient([0.6]) == pytest.approx(-0.6 - np.exp(0.4) / 3)


@pytest.mark.parametrize("kind", ["dense", "quasiseparable"])
def test_tinygp(kind):
    tinygp = pytest.importorskip("tinygp")
    kernels = tinygp.kernels if kind == "dense" else tinygp.kernels.quasisep

    @bj.model
    def process(times, y):
        kernel = kernels.Matern32(sample("length", dist.LogNormal(0, 0.5)))
        sample("y", tinygp.GaussianProcess(kernel, times, diag=0.04).numpyro_dist(), obs=y)

    y, grid = np.sin(2 * TIMES) + 0.2 * NOISE, np.linspace(0.1, 5, 400)
    distances = np.sqrt(3) * np.abs(TIMES[:, None] - TIMES) / grid[:, None, None]
    covariances = (1 + distances) * np.exp(-distances) + 0.04 * np.eye(25)
    truth = np.array([stats.multivariate_normal.logpdf(y, cov=matrix) for matrix in covariances])
    truth += stats.lognorm.logpdf(grid, 0.5)
    posterior = process(TIMES, y)
    assert posterior.log_density({"length": grid[90]}) == pytest.approx(truth[90])
    assert_moments(bj.nuts(posterior, seed=0).draws["length"], grid, truth)


def test_numpyros_hilbert_space_approximation():
    def process(x, y):
        length = sample("length", dist.LogNormal(-0.5, 0.3))
        mean = hsgp_squared_exponential(x, alpha=1.0, length=length, ell=4.0, m=10)
        sample("y", dist.Normal(mean, 0.3), obs=y)

    x, y, grid = TIMES - 2, np.sin(2 * TIMES) + 0.3 * NOISE, np.linspace(0.1, 2.5, 400)
    posterior, params = bj.model(process)(x, y), {"length": 0.7, "beta": np.cos(np.arange(10.0))}
    with jax.enable_x64():
        expected = jax.jit(lambda params: log_density(process, (x, y), {}, params)[0])(params)
    assert posterior.log_density(params) == pytest.approx(float(expected))
    # Solin and Sarkka (2020): sines, weighted by the spectral density.
    frequencies = np.arange(1, 11) * np.pi / 8
    basis = np.sin(frequencies * (x[:, None] + 4)) / 2
    spectra = np.sqrt(2 * np.pi) * grid[:, None] * np.exp(-((grid[:, None] * frequencies) ** 2) / 2)
    covariances = (basis * spectra[:, None]) @ basis.T + 0.09 * np.eye(25)
    truth = np.array([stats.multivariate_normal.logpdf(y, cov=matrix) for matrix in covariances])
    truth += stats.lognorm.logpdf(grid, 0.3, scale=np.exp(-0.5))
    assert_moments(bj.nuts(posterior, seed=0).draws["length"], grid, truth)
