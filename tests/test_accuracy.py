"""The check of Laplace and variational fits, against posteriors known in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import bayesjax as bj
from bayesjax import dist, sample
from bayesjax.approximate import accuracy, importance
from bayesjax.core.factors import Dense, LowRank
from bayesjax.core.gaussian import Gaussian

# These tests provoke warnings, and read them from `findings`.
pytestmark = pytest.mark.filterwarnings("ignore::bayesjax.InferenceWarning")


def codes(fit):
    return [finding.code for finding in fit.findings if finding.is_warning]


def excess(draws, law):
    """The worst error, over what a fit without a warning may have."""
    tails = np.abs(np.quantile(draws, accuracy.TAILS) - law.ppf(accuracy.TAILS)).max()
    shift, ratio = abs(draws.mean() - law.mean()) / law.std(), draws.std() / law.std()
    return max(shift / 0.3, abs(np.log(ratio)) / np.log(1.25), tails / law.std() / 0.4)


@pytest.mark.parametrize(
    "factor",
    [Dense(np.array([[2.0, 1], [-1, 3]])), LowRank(np.r_[1.0, 2], np.c_[0.6, 0.8], np.r_[3.0])],
)
def test_a_gaussian_has_its_density(factor):
    gaussian = Gaussian(np.array([1.0, -2.0]), factor)
    points, logs = gaussian.sample(np.random.default_rng(0), 5)
    law = stats.multivariate_normal(gaussian.mean, gaussian.matrix @ gaussian.matrix.T)
    np.testing.assert_allclose([logs, gaussian.log_density(points)], [law.logpdf(points)] * 2)


def test_the_errors_between_two_gaussians_are_the_closed_forms():
    rng, law = np.random.default_rng(0), stats.norm([0.5, 0], [2.0, 1])
    gaussian = Gaussian(np.zeros(2), Dense(np.eye(2)))

    def target(points):
        return law.logpdf(points).sum(axis=1), points

    drawn = importance.evaluated(target, *gaussian.sample(rng, 40_000))
    probed = accuracy.Prober(rng, (gaussian, target), drawn, lambda x: x)(drawn)
    tails = (stats.norm.ppf(accuracy.TAILS)[:, None] - law.ppf(np.c_[[0.05, 0.95]])) / law.std()
    expected = np.vstack([-law.mean() / law.std(), -np.log(law.std()), tails])
    assert np.all(np.abs(probed.errors - expected) < 4 * probed.noise)


@bj.model
def rate(shape):
    sample("x", dist.Gamma(shape, 1.0))


@bj.model
def location(freedom):
    sample("rest", dist.Normal().expand([20]))
    sample("x", dist.StudentT(freedom))


@pytest.mark.parametrize("method", [bj.laplace, bj.variational])
@pytest.mark.parametrize(
    ("model", "law", "values"),
    [(rate, stats.gamma, [0.5, 2, 6, 30, 300]), (location, stats.t, [2.5, 4, 6, 30])],
)
def test_a_fit_warns_if_it_is_off_and_is_quiet_if_it_is_near(method, model, law, values):
    for value in values:
        fit = method(model(np.array(value, float)), seed=0)
        error = excess(fit.draws["x"], law(value))
        assert fit.warnings or error < 1
        # Pareto k judges the weights, which can be bad where these statistics are not.
        assert error > 0.6 or codes(fit) in ([], ["far_from_gaussian"])
    assert not fit.warnings


@pytest.mark.parametrize("freedom", [2.5, 3.0])
def test_a_polynomial_tail_is_found_with_every_seed(freedom):
    for seed in range(6):
        fit = bj.variational(location(np.array(freedom)), seed=seed)
        assert fit.warnings and fit.draws["x"].std() < stats.t(freedom).std() / 1.2


def contaminated(points):
    """One part in a hundred is eight times as wide, so each spread is 28% larger."""
    parts = [stats.norm.logpdf(points, 0, scale).sum(axis=1) for scale in (1, 8)]
    return np.logaddexp(np.log(0.99) + parts[0], np.log(0.01) + parts[1]), points


def long_diagonal(points):
    """Student's t along the diagonal, with a variance of 21, which doubles each spread."""
    along = points.sum(axis=1) / points.shape[1] ** 0.5
    return (along**2 - np.sum(points**2, axis=1)) / 2 + stats.t.logpdf(along, 2.1), points


@pytest.mark.parametrize("target", [contaminated, long_diagonal])
@pytest.mark.parametrize("seed", range(5))
def test_far_mass_that_follows_no_coordinate_is_found(target, seed):
    rng, gaussian = np.random.default_rng(seed), Gaussian(np.zeros(8), Dense(np.eye(8)))
    drawn = importance.evaluated(target, *gaussian.sample(rng, 1000))
    assert accuracy.Prober(rng, (gaussian, target), drawn, lambda x: x)(drawn).is_open.any()


def test_a_clear_verdict_takes_few_draws():
    fit = bj.laplace(rate(np.array(300.0)), seed=0)
    assert len(fit.log_ratios) < fit.draws["x"].size == fit.corrected().draws["x"].size


def test_each_data_set_of_a_batch_has_its_own_verdict():
    fits = bj.laplace(rate.batch(np.array([2.0, 6, 40, 300])), seed=0)
    assert list(fits.status) == ["warned", "warned", "ok", "ok"]


def test_a_spread_can_be_wrong_on_the_declared_scale_alone():
    @bj.model
    def capped():
        x = sample("x", dist.LogNormal(0, 1.2))
        bj.factor("cap", -jnp.logaddexp(0, 4 * (jnp.log(x) - 2.5)))

    (finding,) = [f for f in bj.laplace(capped(), seed=0).findings if f.is_warning]
    assert finding.code == "wrong_spread" and "unconstrained" not in finding.text


def test_mass_beyond_the_draws_is_found_and_cannot_be_corrected():
    @bj.model
    def shoulder():
        x = sample("x", dist.Normal(0, 30))
        bj.factor("shape", jnp.logaddexp(-(x**2) / 2, -8.0))

    # The plateau holds 1% of the mass and 90% of the variance.
    fit = bj.laplace(shoulder(), seed=0)
    assert codes(fit) == ["long_tail"] and codes(fit.corrected()) == ["unreliable_correction"]


def test_the_hyperparameters_of_a_gaussian_process_have_long_tails():
    x = np.linspace(0, 1, 15)

    @bj.model
    def process(y):
        height, width = (sample(name, dist.LogNormal(0, 3)) for name in ("height", "width"))
        kernel = height * jnp.exp(-((np.subtract.outer(x, x) / width) ** 2)) + 0.04 * np.eye(15)
        sample("y", dist.MultivariateNormal(np.zeros(15), kernel), obs=y)

    assert bj.laplace(process(np.sin(5 * x)), seed=0).warnings


def test_local_scales_of_infinite_variance_are_distrusted():
    @bj.model
    def horseshoe(y):
        scales = sample("scales", dist.HalfCauchy().expand([3]))
        sample("y", dist.Normal(sample("b", dist.Normal(0, scales))), obs=y)

    assert codes(bj.laplace(horseshoe(np.array([0.1, 1, 6])), seed=0)) == ["long_tail"]


def test_log_normal_effects_of_rare_events_are_too_wide():
    @bj.model
    def rates(counts):
        u = sample("u", dist.LogNormal(0, sample("tau", dist.LogNormal(0.5, 0.05))).expand([6]))
        sample("counts", dist.Poisson(u), obs=counts)

    fit, grid = bj.laplace(rates(np.array([0, 0, 1, 0, 2, 9])), seed=0), np.linspace(-9, 5, 999)
    weights = special.softmax(-(grid**2) / (2 * np.e) - np.exp(grid))
    spread = np.cov(np.exp(grid), aweights=weights) ** 0.5
    assert fit.draws["u"][..., 0].std() > 1.25 * spread and fit.warnings
