"""Survival, ODE, state-space and Gaussian-process models, from binding to prediction."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.ode import odeint
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.integrate import solve_ivp

import bayesjax as bj
from bayesjax import dist
from bayesjax.frontend.simulation import SAMPLERS
from tests.problems import assert_moments

TIMES, CENSORED = np.array([0.5, 2.0, 60.0, 3.0]), np.array([0, 1, 1, 0])


def survival(family):
    def model(censored):
        base = family(bj.sample("scale", dist.LogNormal()))
        bj.sample("t", dist.RightCensoredDistribution(base, censored), obs=TIMES)

    return bj.model(model)


@pytest.mark.parametrize(
    ("family", "truth"),
    [
        (lambda scale: dist.Exponential(1 / scale), stats.expon(scale=0.3)),
        (lambda scale: dist.Weibull(scale, 1.5), stats.weibull_min(1.5, scale=0.3)),
        (lambda scale: dist.Normal(1, scale), stats.norm(1, 0.3)),
        (lambda scale: dist.LogNormal(1, scale), stats.lognorm(0.3, scale=np.e)),
        (lambda scale: dist.Logistic(1, scale), stats.logistic(1, 0.3)),
    ],
)
def test_censored_rows_count_in_full_far_out_in_the_tail(family, truth):
    expected = np.where(CENSORED, truth.logsf(TIMES), truth.logpdf(TIMES)).sum()
    assert survival(family)(CENSORED).log_likelihood({"scale": 0.3}) == pytest.approx(expected)

    low, high = truth.ppf([1e-30, 1e-6]), truth.isf([1e-20, 1e-30])
    middle, bottom = truth.ppf([0.2, 0.7]), truth.support()[0]
    rows = [  # the two indicators, the bounds and the chance
        (0, 0, *low, 1e-6), (0, 0, *high, 1e-20), (0, 0, *middle, 0.5), (1, 1, *middle, 0.5),
        (1, 0, bottom, middle[0], 0.2), (0, 1, high[1], np.inf, 1e-30),
        (0, 0, bottom, middle[1], 0.7), (0, 0, middle[0], middle[0], truth.pdf(middle[0])),
    ]  # fmt: skip
    table, is_below = np.array(rows), np.array([1, 1, 0])

    @bj.model
    def bounded():
        base = family(bj.sample("scale", dist.LogNormal()))
        between = dist.IntervalCensoredDistribution(base, table[:, 0], table[:, 1])
        bj.sample("between", between, obs=table[:, 2:4])
        bj.sample("below", dist.LeftCensoredDistribution(base, is_below), obs=np.r_[low, middle[0]])

    posterior, at = bounded(), np.log([0.3])
    expected = np.log([*table[:, 4], 1e-30, 1e-6, truth.pdf(middle[0])]).sum()
    assert posterior.log_likelihood({"scale": 0.3}) == pytest.approx(expected)
    points = [posterior.constrain(at + step) for step in (1e-6, -1e-6)]
    ahead, behind = (posterior.log_density(point, jacobian=True) for point in points)
    assert posterior.gradient(at) == pytest.approx((ahead - behind) / 2e-6, rel=1e-5)


def test_a_left_censored_outlier_pulls_as_a_right_censored_one_does():
    @bj.model
    def tobit(y, side):
        base = dist.Normal(bj.sample("a", dist.Normal(0, 100)), 1)
        bj.sample("y", side(base, np.arange(10) == 9), obs=y)

    y = np.r_[np.full(9, 50.0), 0.0]
    below = bj.find_map(tobit(y, dist.LeftCensoredDistribution), seed=0).params["a"]
    above = bj.find_map(tobit(-y, dist.RightCensoredDistribution), seed=0).params["a"]
    assert below == pytest.approx(-above) and below == pytest.approx(45, abs=0.01)


@pytest.mark.parametrize("dtype", [float, np.uint8])
@pytest.mark.parametrize(
    "family",
    [
        lambda p, n: dist.Binomial(n, p),
        lambda p, n: dist.Binomial(n, logits=jnp.log(p / (1 - p))),
        lambda p, n: dist.BetaBinomial(9 * p, 9 - 9 * p, n),
    ],
)
def test_trials_of_any_dtype_can_be_predicted(family, dtype):
    @bj.model
    def trials(n):
        bj.sample("y", family(bj.sample("p", dist.Beta(200, 600)), n))

    drawn = bj.prior_predictive(trials(np.array([8, 200], dtype)), seed=0)["y"]
    assert_moments(drawn, np.array([2, 50]), drawn.std(axis=(0, 1)))


def test_censoring_indicators_are_checked():
    model = survival(dist.Exponential)
    for bad, message in [(CENSORED + 1, "must be 0 or 1"), ([0, np.nan, 1, 0], "NaN in row 1")]:
        with pytest.raises(bj.DataError, match=message):
            model(bad)
    with pytest.raises(bj.DataError, match="censor the same rows"):
        bj.bayes_factor(model(CENSORED), model(0 * CENSORED), seed=0)

    @bj.model
    def stepwise(censored):
        base = dist.Exponential(bj.sample("rate", dist.LogNormal()))

        def step(_, row):
            return _, bj.sample("t", dist.RightCensoredDistribution(base, row[1]), obs=row[0])

        scan(step, 0.0, (TIMES, censored))

    @bj.model
    def between(censored):
        base = dist.Exponential(bj.sample("rate", dist.LogNormal()))
        bounded = dist.IntervalCensoredDistribution(base, False, right_censored=censored)
        bj.sample("t", bounded, obs=np.c_[TIMES, TIMES + 1])

    for other in (stepwise, between):
        other(CENSORED)
        for bad in (CENSORED + 1, [0, np.nan, 1, 0]):
            with pytest.raises(bj.DataError, match="row 1"):
                other(bad)
    assert dist.RightCensoredDistribution(dist.Normal(), 2).censored.dtype == bool


def test_a_recorded_ode_solution_has_standard_errors():
    def decay(y, solved):
        rate, times = bj.sample("rate", dist.LogNormal()), np.arange(4.0)
        path = (
            odeint(lambda x, _, r: -r * x, 1.0, times, rate) if solved else jnp.exp(-rate * times)
        )
        bj.sample("y", dist.Normal(bj.deterministic("path", path), 0.1), obs=y)

    model, y = bj.model(decay), np.array([1.0, 0.6, 0.3, 0.2])
    expected = bj.find_map(model(y, False), seed=0).standard_errors["path"]
    alone = bj.find_map(model(y, True), seed=0).standard_errors["path"]
    together = bj.find_map(model.batch([y, y + 0.1], bj.shared(True)), seed=0)
    for found in (alone, together.standard_errors["path"][0]):
        np.testing.assert_allclose(found, expected, rtol=1e-3)


def test_searches_start_inside_a_narrow_prior_and_spare_the_ode_solver():
    def slopes(z, _, r):
        return z * jnp.stack([r[0] - r[1] * z[1], r[3] * z[0] - r[2]])

    @bj.model
    def predators(y=None):
        means = np.array([1, 0.05, 1, 0.05])
        r = bj.sample("r", dist.TruncatedNormal(means, means / 2, low=0))
        path = odeint(slopes, np.array([30.0, 4]), np.arange(12.0), r, rtol=1e-6, atol=1e-6)
        bj.sample("y", dist.LogNormal(jnp.log(path), 0.2), obs=y)

    rates = np.array([0.9, 0.05, 0.9, 0.04])
    y = solve_ivp(lambda t, z: slopes(z, t, rates), (0, 11), [30, 4], t_eval=range(12)).y.T
    for seed in range(2):
        fit = bj.nuts(predators(y), seed=seed).summary()
        assert np.all(np.abs(fit["mean"] - rates) < fit["sd"])
    narrow = bj.model(lambda: bj.sample("rate", dist.Gamma(400, 2)))()
    assert np.exp(narrow.target().centre) == pytest.approx(200, rel=0.01)


@pytest.mark.parametrize("reverse", [False, True])
def test_observations_and_masks_stay_data_through_a_scan(reverse):
    @bj.model
    def series(y):
        mean = bj.sample("mean", dist.Normal())

        def step(carry, seen):
            with handlers.mask(mask=~jnp.isnan(seen)):
                bj.sample("y", dist.Normal(carry[0], 1))
            return (carry[0], bj.deterministic("total", carry[1] + jnp.nan_to_num(seen))), None

        with handlers.condition(data={"y": y[::-1] if reverse else y}):
            scan(step, (mean, 0.0), y, reverse=reverse)

    y = np.array([1.0, np.nan, 2.0])
    fit = bj.laplace(series(y), seed=0)
    assert fit.mode.params["mean"] == pytest.approx(1.0)
    np.testing.assert_array_equal(fit.mode.params["total"], [2, 2, 3] if reverse else [1, 1, 3])
    data = fit.to_arviz(posterior_predictive=True)
    np.testing.assert_array_equal(data.observed_data["y"], y[::-1] if reverse else y)
    assert_moments(data.posterior_predictive["y"].values, 1.0, (4 / 3) ** 0.5)


def test_a_gaussian_process_predicts_at_appended_inputs_and_at_new_ones():
    def kernel(x):
        return np.exp(-0.5 * (x[:, None] - x) ** 2) + 1e-6 * np.eye(len(x))

    @bj.model
    def process(x, y=None):
        with bj.plate("row", len(x)):
            f = np.linalg.cholesky(kernel(x)) @ bj.sample("z", dist.Normal())
            bj.sample("y", dist.Normal(bj.deterministic("f", f), 0.3), obs=y)

    x, both = np.arange(5.0), np.append(np.arange(5.0), 2.5)
    fit, covariance = bj.laplace(process(x, np.sin(x)), seed=0), kernel(both)
    weights = np.linalg.solve(covariance[:5, :5] + 0.09 * np.eye(5), covariance[5, :5])
    spread = np.sqrt(covariance[5, 5] - weights @ covariance[5, :5])
    assert_moments(fit.predict(both)["f"][..., 5], weights @ np.sin(x), spread)
    fit.predict(x, np.zeros(5))
    assert_moments(fit.predict(np.array([2.5]))["f"][..., 0], weights @ np.sin(x), spread)


M = np.array([0.2, 0.7])
DRAWN = [
    (lambda m: dist.StudentT(9, m, 2), stats.t(9, M, 2)),
    (lambda m: dist.Gamma(3, m), stats.gamma(3, scale=1 / M)),
    (lambda m: dist.Poisson(m), stats.poisson(M)),
    (lambda m: dist.Beta(m, 2), stats.beta(M, 2)),
    (lambda m: dist.BetaProportion(m, 5), stats.beta(5 * M, 5 - 5 * M)),
    (lambda m: dist.BetaBinomial(m, 2, 9), stats.betabinom(9, M, 2)),
    (lambda m: dist.Binomial(np.array([4, 9]), m), stats.binom([4, 9], M)),
    (lambda m: dist.Binomial(9, logits=jnp.log(m)), stats.binom(9, M / (1 + M))),
    (lambda m: dist.GammaPoisson(3, m), stats.nbinom(3, M / (1 + M))),
    (lambda m: dist.NegativeBinomial2(m, 3), stats.nbinom(3, 3 / (3 + M))),
    (lambda m: dist.NegativeBinomialProbs(3, m), stats.nbinom(3, 1 - M)),
    (lambda m: dist.NegativeBinomialLogits(3, jnp.log(m)), stats.nbinom(3, 1 / (1 + M))),
]


@pytest.mark.parametrize(("family", "truth"), DRAWN)
def test_families_that_numpy_draws(family, truth):
    @bj.model
    def drawn(y):
        m = M + bj.sample("tiny", dist.Normal(0, 1e-9))
        bj.sample("y", family(m).expand([3, 2]), obs=y)

    draws = bj.prior_predictive(drawn(truth.rvs((3, 2), 0)), draws=4000, seed=0)["y"]
    assert draws.shape == (1, 4000, 3, 2)
    assert draws.dtype.kind == ("i" if hasattr(truth.dist, "pmf") else "f")
    shares, grid = np.arange(1, 10)[:, None] / 10, draws.reshape(-1, 1, 2)
    found = np.mean(grid <= truth.ppf(shares), axis=0)
    np.testing.assert_allclose(found, truth.cdf(truth.ppf(shares)), atol=4.5 * 0.5 / 12_000**0.5)


def test_a_site_that_others_read_is_drawn_once():
    @bj.model
    def chain(y):
        rate = bj.sample("rate", dist.Gamma(2, 1))
        bj.deterministic("same", bj.sample("y", dist.Poisson(rate), obs=y))
        bj.sample("z", dist.Poisson(rate), obs=y)

    draws = bj.prior_predictive(chain(1), draws=4000, seed=0)
    np.testing.assert_array_equal(draws["same"], draws["y"])
    assert_moments(draws["z"] - draws["rate"], 0, 2**0.5)
    alone = bj.prior_predictive(chain(1), draws=4000, sites="z", seed=0)
    np.testing.assert_array_equal(alone["z"], draws["z"])
    assert {type(family(M)).__name__ for family, _ in DRAWN} | {"Chi2"} == {
        cls.__name__ for cls in SAMPLERS
    }
    negative = bj.model(lambda: bj.sample("y", dist.Poisson(bj.sample("r", dist.Normal())), obs=1))
    with pytest.raises(bj.ModelError, match="'y' cannot be drawn"):
        bj.prior_predictive(negative(), seed=0)
