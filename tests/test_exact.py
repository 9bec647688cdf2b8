"""Conjugate and discrete models against closed forms, quadrature and brute force."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from scipy import integrate, special, stats

import bayesjax as bj
from bayesjax import dist
from tests.problems import (
    GROUP,
    X,
    Y,
    assert_moments,
    coin,
    exact_line,
    line,
    logistic,
    regression_data,
)


def log_prob(distribution, value):
    return np.asarray(distribution.log_prob(value))


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def test_beta_binomial():
    fit = pickle.loads(pickle.dumps(bj.exact(coin(15, 20, 10.0, 10.0), seed=0)))
    law, truth = fit.distributions["p"], stats.beta(25, 15)
    assert (type(law), law.concentration1, law.concentration0) == (dist.Beta, 25, 15)
    assert fit.log_evidence == pytest.approx(stats.betabinom(20, 10, 10).logpmf(15))
    assert_moments(fit.draws["p"], truth.mean(), truth.std())
    predictive, truth = fit.predictive(None, 8)["heads"], stats.betabinom(8, 25, 15)
    np.testing.assert_allclose(log_prob(predictive, np.arange(9)), truth.logpmf(np.arange(9)))
    assert_moments(fit.predict(None, 8)["heads"], truth.mean(), truth.std())
    assert "p ~ Beta" in repr(fit) and fit.to_arviz().log_likelihood["heads"].shape == (1, 4000)


SIZES, COUNTS = 1 + np.arange(30) % 4, np.arange(30) % 5
# A prior, and a likelihood of one element of its site.
PAIRS = {
    "bernoulli": (dist.Uniform(0, 1), lambda p: dist.Bernoulli(p), 1 * (X > 0.3)),
    "poisson": (dist.Gamma(2.0, 3.0), lambda rate: dist.Poisson(SIZES * rate), COUNTS),
    "exponential": (dist.Exponential(2.0), lambda rate: dist.Exponential(rate / SIZES), np.abs(Y)),
    "precision": (dist.Gamma(2.0, 3.0), lambda t: dist.Normal(X, (t * SIZES) ** -0.5), Y),
    "variance": (dist.InverseGamma(3.0, 2.0), lambda v: dist.Normal(1, 2 * jnp.sqrt(v)), Y),
    "normal": (dist.Normal(1.0, 2.0), lambda mean: dist.Normal(mean, SIZES), Y),
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_pair_by_group_with_masks_and_weights_against_quadrature(name):
    (prior, likelihood, y), weights = PAIRS[name], (X < 1) * (1 + SIZES % 2)

    @bj.model
    def model():
        site = bj.sample("site", prior.expand([3]))
        with handlers.mask(mask=X < 1), handlers.scale(scale=1.0 + SIZES % 2):
            bj.sample("y", likelihood(site[GROUP]), obs=y)

    fit, edges = bj.exact(model(), seed=0), np.linspace(-14, 14, 20_001)
    grid = np.asarray(dist.biject_to(prior.support)(edges))[:, None]
    rows = log_prob(likelihood(grid), y)
    joint = np.exp(log_prob(prior, grid) + (rows * weights) @ np.eye(3)[GROUP])
    totals = integrate.simpson(joint, x=grid[:, 0], axis=0)
    assert fit.log_evidence == pytest.approx(np.log(totals).sum(), abs=1e-5)
    found = np.exp(log_prob(fit.distributions["site"], grid))
    np.testing.assert_allclose(found, joint / totals, atol=1e-4)
    predictive = integrate.simpson(np.exp(rows) * found[:, GROUP], x=grid[:, 0], axis=0)
    np.testing.assert_allclose(np.exp(log_prob(fit.predictive()["y"], y)), predictive, rtol=1e-4)
    law = fit.distributions["site"]
    assert_moments(fit.draws["site"], np.asarray(law.mean), np.sqrt(np.asarray(law.variance)))


def test_dirichlet_with_categorical_and_multinomial():
    @bj.model
    def dice(rolls, tallies):
        p = bj.sample("p", dist.Dirichlet(np.array([1.0, 2, 3])).expand([2]))
        bj.sample("rolls", dist.Categorical(p[np.arange(len(rolls)) % 2]), obs=rolls)
        bj.sample("tallies", dist.Multinomial(6, p[1]), obs=tallies)

    fit = bj.exact(dice(np.array([0, 2, 0, 1, 2]), np.array([1, 0, 5])), seed=0)
    before, after = np.array([[1, 2, 3], [1, 2, 3]]), np.array([[3, 2, 4], [2, 3, 9]])
    np.testing.assert_array_equal(fit.distributions["p"].concentration, after)
    norms = [np.sum(special.gammaln(a).sum(1) - special.gammaln(a.sum(1))) for a in (after, before)]
    assert fit.log_evidence == pytest.approx(norms[0] - norms[1] + np.log(6))
    expected = stats.dirichlet_multinomial(after[1], 6).logpmf([2, 2, 2])
    assert log_prob(fit.predictive()["tallies"], np.array([2, 2, 2])) == pytest.approx(expected)
    assert_moments(fit.draws["p"][:, :, 1], after[1] / 14, stats.dirichlet(after[1]).var() ** 0.5)


def test_regression_with_known_variance():
    fit, (mean, covariance) = bj.exact(line(X, Y), seed=0), exact_line()
    assert fit.distributions["b"].loc == pytest.approx(mean[1])
    marginal = stats.multivariate_normal(cov=25 * (1 + np.outer(X, X)) + 0.49 * np.eye(30))
    assert fit.log_evidence == pytest.approx(marginal.logpdf(Y))
    assert_moments(fit.draws["a"] + fit.draws["b"], mean.sum(), covariance.sum() ** 0.5)
    assert fit.predictive(np.ones(1))["y"].scale == pytest.approx((covariance.sum() + 0.49) ** 0.5)


@pytest.mark.parametrize("multivariate", [False, True])
def test_regression_with_inverse_gamma_variance(multivariate):
    (x, y, _), prior = regression_data(rows=25), 4 * np.eye(3) + multivariate

    @bj.model
    def model(x, y=None):
        variance = bj.sample("variance", dist.InverseGamma(3.0, 2.0))
        normal = dist.Normal(1.0, 2 * jnp.sqrt(variance)).expand([3])
        beta = bj.sample(
            "beta", dist.MultivariateNormal(1.0, variance * prior) if multivariate else normal
        )
        bj.sample("y", dist.Normal(x @ beta, variance**0.5), obs=y)

    def log_evidence(x, y):
        return stats.multivariate_t(x.sum(1), 2 / 3 * (x @ prior @ x.T + np.eye(len(y))), 6).logpdf(
            y
        )

    fit = bj.exact(model(x[1:], y[1:]), seed=0)
    assert fit.log_evidence == pytest.approx(log_evidence(x[1:], y[1:]))
    assert log_prob(fit.predictive(x[:1])["y"], y[0]) == pytest.approx(
        log_evidence(x, y) - fit.log_evidence
    )
    beta, variance = fit.distributions["beta"], fit.distributions["variance"]
    precision = np.linalg.inv(prior) + x[1:].T @ x[1:]
    assert variance.concentration == 15 and beta.df == 30
    np.testing.assert_allclose(
        beta.covariance_matrix, np.linalg.inv(precision) * variance.rate / 15
    )
    assert_moments(fit.draws["beta"], np.asarray(beta.mean), np.asarray(beta.variance) ** 0.5)


def test_a_flat_prior_has_a_posterior_but_no_evidence():
    @bj.model
    def model():
        bj.sample(
            "y",
            dist.Normal(bj.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))),
            obs=Y,
        )

    fit = bj.exact(model())
    assert fit.distributions["mu"].loc == pytest.approx(Y.mean())
    with pytest.raises(bj.ModelError, match="'mu' has an improper prior"):
        _ = fit.log_evidence


def test_the_base_rate_problem_and_monty_hall():
    @bj.model
    def screening():
        ill = bj.sample("ill", dist.Bernoulli(0.01))
        bj.sample("test", dist.Bernoulli(jnp.where(ill, 0.9, 0.08)), obs=1)

    @bj.model
    def monty():
        car = bj.sample("car", dist.Categorical(np.ones(3) / 3))
        opens = jnp.array([[0, 0.5, 0.5], [0, 0, 1], [0, 1, 0]])
        bj.sample("opened", dist.Categorical(opens[car]), obs=2)

    fit = bj.exact(screening(), seed=0)
    assert fit.distributions["ill"].probs == pytest.approx(0.009 / 0.0882)
    assert fit.log_evidence == pytest.approx(np.log(0.0882)) and "ill" in repr(fit)
    fit = bj.exact(monty(), seed=0)
    np.testing.assert_allclose(fit.distributions["car"].probs, [1 / 3, 2 / 3, 0], atol=1e-12)
    assert_moments(fit.draws["car"], 2 / 3, 2**0.5 / 3)
    assert fit.predict()["opened"].shape == (1, 4000)


def test_coupled_discrete_sites_against_brute_force():
    @bj.model
    def total():
        faces = bj.sample("faces", dist.DiscreteUniform(1, 4).expand([3]))
        bj.sample("y", dist.Normal(faces @ np.array([1, 2, 3]), 1.5), obs=11.0)

    states = np.array([*itertools.product(range(1, 5), repeat=3)])
    joint = stats.norm(states @ [1, 2, 3], 1.5).pdf(11) / 64
    fit = bj.exact(total())
    assert fit.log_evidence == pytest.approx(np.log(joint.sum()))
    np.testing.assert_allclose(fit.distributions["faces"].mean, joint @ states / joint.sum())


def with_site(prior, likelihood):
    return bj.model(lambda: bj.sample("y", likelihood(bj.sample("s", prior)), obs=1))()


@pytest.mark.parametrize(
    ("posterior", "message"),
    [
        (lambda: logistic(*regression_data()[::2]), "'y' breaks.*Bernoulli"),
        (lambda: with_site(dist.HalfNormal(), dist.Poisson), "'s' breaks.*HalfNormal"),
        (lambda: with_site(dist.Beta(2, 2), lambda p: dist.Bernoulli(p / 2)), "'y' breaks"),
        (lambda: with_site(dist.Beta(2, 2), lambda p: dist.Bernoulli(1 - p)), "'y' breaks"),
        (lambda: with_site(dist.Gamma(2, 2), lambda r: dist.Poisson(r + 1)), "'y' breaks"),
        (
            lambda: with_site(dist.Gamma(2, 2), lambda r: dist.Normal(0, r)),
            "'y' breaks.*square root",
        ),
        (lambda: with_site(dist.Gamma(2, 2), lambda r: dist.Normal(r, r**-0.5)), "'y' breaks"),
        (
            lambda: with_site(dist.Gamma(2, 2).expand([2]), lambda r: dist.Poisson(r.sum())),
            "'y' breaks",
        ),
        (lambda: with_site(dist.Normal(), lambda m: dist.Normal(m**2)), "'y' breaks.*not linear"),
        (
            lambda: with_site(
                dist.Normal(),
                lambda m: dist.Normal(m, bj.sample("v", dist.InverseGamma(2, 2)) ** 0.5),
            ),
            "'s' breaks.*'v'",
        ),
        (
            lambda: with_site(
                dist.Dirichlet(np.ones(3)), lambda p: dist.Categorical(p[::-1] ** 2 / (p @ p))
            ),
            "'y' breaks",
        ),
    ],
)
def test_near_misses_name_the_site(posterior, message):
    with pytest.raises(bj.ModelError, match=message):
        bj.exact(posterior())
