"""The compiled posterior in other algorithms' hands, and their draws in ours."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from tests.problems import EFFECTS, ERRORS, X, Y, assert_moments, exact_line, line, schools

TIMES = 1.7e9 + np.arange(8.0)  # Rounding to float32 would make them all equal.


@bj.model
def counts(times, y):
    rate, slope = bj.sample("rate", dist.Gamma(2, 1)), bj.sample("slope", dist.Normal())
    bj.sample("y", dist.Poisson(rate * jnp.exp((slope * times - slope * 1.7e9) / 8)), obs=y)


def truth(position):
    rate, slope = np.exp(position[0]), position[1]
    likelihood = stats.poisson.logpmf(np.arange(8), rate * np.exp(slope * np.arange(8) / 8)).sum()
    return stats.gamma.logpdf(rate, 2) + position[0] + stats.norm.logpdf(slope) + likelihood


@pytest.mark.parametrize("wide", [False, True])
def test_the_log_density_takes_every_transformation_in_either_precision(wide):
    posterior, points = counts(TIMES, np.arange(8)), np.array([[0.25, 0.5], [-1.0, 2.0]])
    target = posterior.target()
    density, slope = target.log_density, jax.grad(target.log_density)
    gradients = [posterior.gradient(point) for point in points]

    def scanned(point):
        return jax.lax.scan(lambda _, x: (None, slope(x)), None, point[None])[1][0]

    with jax.enable_x64(wide):
        for found, expected in [
            (density(points[0]), truth(points[0])),
            (density([-1, 2]), truth(points[1])),
            (jax.vmap(jax.jit(density))(points), [*map(truth, points)]),
            (jax.jit(jax.vmap(slope))(points), gradients),
            (jax.vmap(scanned)(points), gradients),
            (jax.grad(lambda x: jax.vmap(density)(x).sum())(points), gradients),
            (jax.jacfwd(density)(points[0]), gradients[0]),
            (jax.jit(jax.hessian(density))(points[0]), posterior.hessian(points[0])),
        ]:
            assert found.dtype == (np.float64 if wide else np.float32)
            np.testing.assert_allclose(found, expected, rtol=1e-5)
    with pytest.raises(bj.Error, match=f"flat vector of {target.size} numbers"):
        density(points)


@pytest.mark.parametrize("wide", [False, True])
def test_the_first_use_of_a_posterior_may_be_inside_jit(wide):
    posterior, point = counts(TIMES, np.arange(8)), np.array([0.25, 0.5])
    with jax.enable_x64(wide):
        value, gradient = jax.jit(jax.value_and_grad(posterior.target().log_density))(point)
    np.testing.assert_allclose(value, truth(point), rtol=1e-5)
    np.testing.assert_allclose(gradient, posterior.gradient(point), rtol=1e-5)


def test_a_marginal_posterior_is_a_target_too():
    marginal = bj.marginalize(bj.model(schools)(EFFECTS, ERRORS))
    value, gradient = jax.value_and_grad(marginal.target().log_density)(jnp.ones(2))
    assert value == pytest.approx(marginal.log_density(marginal.constrain([1, 1]), jacobian=True))
    np.testing.assert_allclose(gradient, marginal.gradient([1, 1]), rtol=1e-5)


def gaussian_draws(mean, covariance, shape=(4, 500)):
    return np.random.default_rng(0).multivariate_normal(mean, covariance, shape)


def test_right_draws_make_a_whole_fit():
    mean, covariance = exact_line()
    fit = bj.Fit.from_positions(line(X, Y), gaussian_draws(mean, covariance), method="<mine>")
    fit = pickle.loads(pickle.dumps(fit))
    assert not fit.findings and repr(fit).startswith("<mine>: 4 chains of 500 draws\n")
    assert_moments(fit.predict([0.0])["mean"][..., 0], mean[0], covariance[0, 0] ** 0.5)
    assert fit.to_arviz().log_likelihood["y"].shape == (4, 500, len(Y))


def test_the_name_of_another_algorithm_lends_no_bound_on_the_evidence():
    posterior = line(X, Y)
    fit = bj.Fit.from_positions(posterior, gaussian_draws(*exact_line()), method="variational")
    bound, exact = bj.evidence(fit, method="elbo", seed=0), bj.evidence(posterior, seed=0)
    assert bound.log_evidence == pytest.approx(exact.log_evidence, abs=0.05)


def test_a_single_draw_is_only_too_few():
    with pytest.warns(bj.InferenceWarning, match="too few"):
        fit = bj.Fit.from_positions(line(X, Y), gaussian_draws(*exact_line(), (1, 1)))
    assert [finding.code for finding in fit.findings] == ["too_few_draws"]


COVARIANCE = np.array([[1.0, 0.8, 0.0], [0.8, 1.0, 0.0], [0.0, 0.0, 4.0]])


@pytest.mark.parametrize(
    ("mean", "covariance", "what"),
    [
        ([0, 0, 1], COVARIANCE, "mean"),
        ([0, 0, 0], COVARIANCE * [1, 1, 0.5], "spread"),
        ([0, 0, 0], COVARIANCE * 2, "spread"),
        ([0, 0, 0], np.diag(1 / np.linalg.inv(COVARIANCE).diagonal()), "correlations"),
    ],
)
def test_well_mixed_draws_of_another_density_are_caught(mean, covariance, what):
    posterior = bj.model(lambda: bj.sample("x", dist.MultivariateNormal(np.zeros(3), COVARIANCE)))()
    with pytest.warns(bj.InferenceWarning, match=f"error in their {what}"):
        fit = bj.Fit.from_positions(posterior, gaussian_draws(mean, covariance))
    assert [(f.code, f.sites) for f in fit.findings] == [("biased_draws", ("x",))]


@pytest.mark.parametrize(
    "prior", [dist.Cauchy(), dist.Laplace(), dist.Gamma(0.3, 1), dist.VonMises(3, 0.5)]
)
def test_right_draws_of_hard_densities_raise_no_alarm(prior):
    posterior = bj.model(lambda: bj.sample("x", prior.expand([20])))()
    model = posterior.target().model
    for seed in range(5):
        draws = bj.prior_predictive(posterior, draws=2000, seed=seed)
        assert not bj.Fit.from_positions(posterior, model.positions_of(draws)).warnings


def test_chains_that_disagree_or_fail_are_named():
    posterior, draws = line(X, Y), gaussian_draws(*exact_line())
    with pytest.warns(bj.InferenceWarning, match="disagree about 'a'"):
        bj.Fit.from_positions(posterior, draws + np.arange(4)[:, None, None] * [1, 0])
    with pytest.raises(bj.Error, match=r"positions\[None\]"):
        bj.Fit.from_positions(posterior, draws[0])
    draws[2, 7, 1] = np.nan
    with pytest.raises(bj.Error, match="nan for 'b' at draw 7 of chain 2"):
        bj.Fit.from_positions(posterior, draws)
