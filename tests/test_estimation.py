"""Maximum likelihood, the further solvers, Jeffreys' prior and variational Gaussians."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats

import bayesjax as bj
from bayesjax import dist
from tests import hierarchies
from tests.problems import (
    EFFECTS,
    ERRORS,
    X,
    Y,
    assert_moments,
    coin,
    exact_line,
    flat,
    line,
    linear,
    logistic,
    regression_data,
    schools,
)


@bj.model
def shrunk(x, y):
    bj.sample(
        "y", dist.Bernoulli(logits=x @ bj.sample("beta", dist.Normal(0, 0.1).expand([3]))), obs=y
    )


def test_maximum_likelihood_drops_the_prior():
    x, _, y = regression_data()
    posterior, truth = shrunk(x, y), sm.Logit(y, x).fit(disp=0)
    mode = pickle.loads(pickle.dumps(bj.find_map(posterior, prior=False)))
    np.testing.assert_allclose(mode.params["beta"], truth.params, rtol=1e-7)
    np.testing.assert_allclose(mode.standard_errors["beta"], truth.bse, rtol=1e-5)
    assert mode.log_density == pytest.approx(truth.llf) and "likelihood" in repr(mode)
    assert bj.Posterior(mode.source.get()).log_density(mode.params) == pytest.approx(truth.llf)
    assert abs(bj.find_map(posterior).params["beta"][1]) < 0.5 * abs(truth.params[1])


def test_maximum_likelihood_keeps_the_population_of_integrated_effects():
    posterior = bj.model(schools)(3 * EFFECTS, ERRORS)
    with pytest.raises(bj.ModelError, match="Integrate them out"):
        bj.find_map(posterior, prior=False)
    mode = bj.find_map(bj.marginalize(posterior), prior=False, seed=0)
    truth = optimize.minimize(
        lambda p: -stats.norm(p[0], np.hypot(p[1], ERRORS)).logpdf(3 * EFFECTS).sum(), [20, 20]
    )
    np.testing.assert_allclose([mode.params["mu"], mode.params["tau"]], truth.x, rtol=1e-4)


@pytest.mark.parametrize("method", ["bfgs", "gd"])
def test_first_order_solvers_do_the_work_themselves(method):
    x, y, _ = regression_data()
    mode = bj.find_map(linear(x, y), method=method, seed=0)
    np.testing.assert_allclose(mode.params["beta"], np.linalg.lstsq(x, y)[0], rtol=1e-7)
    history = mode.history
    assert (
        mode.method == f"{method} then newton"
        and history[history.solver == "newton"].distance.max() < 1e-3
    )
    with pytest.raises(bj.ConvergenceError, match="separated"):
        bj.find_map(logistic(x, 1 * (x[:, 1] > 0)), method=method, seed=0)


@pytest.mark.parametrize(
    "optimizer",
    [
        None,
        optax.sgd(0.1, momentum=0.5),
        optax.chain(optax.sgd(0.1), optax.scale_by_backtracking_linesearch(5)),
    ],
)
def test_sgd_reads_a_memory_map_in_any_units(optimizer, tmp_path):
    x, y, _ = regression_data(rows=70_001)
    x, y = (x + np.array([0, 0, 100])) * [1, 1e-4, 1e3], 1e3 * y
    np.save(tmp_path / "x.npy", x[np.argsort(y)])
    posterior = linear(np.load(tmp_path / "x.npy", mmap_mode="r"), np.sort(y))
    mode, truth = (
        bj.find_map(posterior, method="sgd", optimizer=optimizer, seed=0),
        sm.OLS(y, x).fit(),
    )
    np.testing.assert_array_less(np.abs(mode.params["beta"] - truth.params), 0.02 * truth.bse)
    assert mode.method == "sgd" and mode.log_density == pytest.approx(truth.llf, abs=1e-3)


def test_sgd_finds_a_rare_feature_and_names_what_it_cannot_fit():
    x, _, y = regression_data(rows=200_000)
    x[12:, 2] = 0
    mode, truth = bj.find_map(logistic(x, y), method="sgd", seed=0), sm.Logit(y, x).fit(disp=0)
    np.testing.assert_array_less(np.abs(mode.params["beta"] - truth.params), 0.1 * truth.bse)
    with pytest.raises(bj.ConvergenceError, match="did not converge"):
        bj.find_map(logistic(x, y), method="sgd", optimizer=optax.sgd(1e-9), max_steps=3, seed=0)
    with pytest.raises(bj.ConvergenceError, match="singular"):
        bj.find_map(logistic(x[:500, [0, 1, 1]], y[:500]), method="sgd", seed=0)
    with pytest.raises(bj.ModelError, match="rows of site 'y' depend on each other"):
        bj.find_map(hierarchies.bound("walk"), method="sgd")
    with pytest.raises(bj.Error, match="options of method='sgd'"):
        bj.find_map(line(X, Y), batch_size=8)


def test_jeffreys_prior_of_a_bernoulli_is_the_arcsine_law():
    posterior = pickle.loads(pickle.dumps(bj.jeffreys(coin(7, 10, 50.0, 2.0))))
    gaps = [
        posterior.log_prior({"p": p}) - stats.beta(0.5, 0.5).logpdf(p) for p in (0.01, 0.4, 0.9)
    ]
    assert np.ptp(gaps) < 1e-12
    truth = stats.beta(7.5, 3.5)
    assert_moments(bj.nuts(posterior, seed=0).draws["p"], truth.mean(), truth.std())
    for verb in (bj.evidence, bj.prior_predictive, bj.exact):
        with pytest.raises(bj.ModelError, match="'p'"):
            verb(posterior)


def test_jeffreys_prior_is_invariant_under_reparameterisation():
    def model(parameters):
        def function():
            a, b = (bj.sample(n, flat(support=dist.constraints.positive)) for n in "ab")
            bj.sample("y", dist.Gamma(*parameters(a, b)), obs=np.abs(Y))

        return bj.jeffreys(bj.model(function)())

    def from_moments(mean, sd):
        return (mean / sd) ** 2, mean / sd**2

    natural, moments = model(lambda a, b: (a, b)), model(from_moments)
    for point in np.random.default_rng(0).uniform(0.5, 3, (3, 2)):
        with jax.enable_x64():
            stretch = np.linalg.slogdet(jax.jacfwd(lambda p: jnp.array(from_moments(*p)))(point))[1]
        shape, rate = from_moments(*point)
        expected = natural.log_prior({"a": shape, "b": rate})
        assert expected == pytest.approx(
            np.log(30 / rate * np.sqrt(shape * special.polygamma(1, shape) - 1))
        )
        assert moments.log_prior(dict(zip("ab", point))) == pytest.approx(expected + stretch)


FAMILIES = {
    "Normal": lambda a, b: dist.Normal(a * b, b), "LogNormal": dist.LogNormal, "Beta": dist.Beta,
    "Categorical": lambda a, b: dist.Categorical(logits=jnp.array([a, b, 1])),
    "Cauchy": dist.Cauchy, "Laplace": dist.Laplace, "StudentT": lambda a, b: dist.StudentT(4, a, b),
    "HalfNormal": lambda a, b: dist.HalfNormal(jnp.array([a, a + b])),
    "HalfCauchy": lambda a, b: dist.HalfCauchy(jnp.array([a, a + b])),
    "Poisson": lambda a, b: dist.Poisson(jnp.array([a, a * b])),
    "Exponential": lambda a, b: dist.Exponential(jnp.array([a, a * b])),
    "Binomial": lambda a, b: dist.Binomial(5, logits=jnp.array([a, a - b])),
    "Multinomial": lambda a, b: dist.Multinomial(5, jnp.array([a, b, 1]) / (a + b + 1)),
}  # fmt: skip


@pytest.mark.parametrize("name", FAMILIES)
def test_the_information_is_the_variance_of_the_score(name):
    family, point = FAMILIES[name], np.array([1.5, 2.0])

    def scores(key):
        draws = family(*point).sample(key, (40_000,))
        return draws[0], jax.jacfwd(
            lambda p: family(*p).log_prob(draws).reshape(40_000, -1).sum(1)
        )(point)

    with jax.enable_x64():
        y, score = map(np.asarray, jax.jit(scores)(jax.random.key(0)))

    @bj.model
    def model():
        bj.sample("y", family(*bj.sample("s", dist.Exponential().expand([2]))), obs=y)

    information = score.T @ score / len(score)
    error = 0.5 * np.std(np.sum(score @ np.linalg.inv(information) * score, 1)) / len(score) ** 0.5
    assert (
        abs(bj.jeffreys(model()).log_prior({"s": point}) - 0.5 * np.linalg.slogdet(information)[1])
        < 4.5 * error
    )


def test_jeffreys_prior_of_a_regression_and_of_counts_without_exposure():
    x, y, _ = regression_data()
    mode = bj.find_map(bj.jeffreys(linear(x, y)), seed=0)  # The prior is sigma**-4.
    assert mode.params["sigma"] ** 2 == pytest.approx(np.linalg.lstsq(x, y)[1][0] / 124)

    @bj.model
    def counts():
        bj.sample(
            "y",
            dist.Poisson(np.arange(3) * bj.sample("rate", dist.Exponential())),
            obs=np.array([0, 2, 5]),
        )

    assert bj.find_map(bj.jeffreys(counts()), seed=0).params["rate"] == pytest.approx(6.5 / 3)


def test_jeffreys_refuses_what_it_cannot_derive():
    x, _, y = regression_data()
    with pytest.raises(bj.ModelError, match="information of 'beta' is singular"):
        bj.jeffreys(logistic(x * [1, 1, 0], y))
    with pytest.raises(bj.ModelError, match="prior of 'theta' depends"):
        bj.jeffreys(bj.model(schools)(EFFECTS, ERRORS), "tau")
    with pytest.raises(bj.ModelError, match="'y' is a NegativeBinomial2"):
        bj.jeffreys(hierarchies.bound("looked_up"), "a")


def test_variational_gaussians_of_a_gaussian():
    x = X + 3
    mean, covariance = exact_line(x)
    full = bj.variational(line(x, Y), seed=0)
    assert_moments(np.dstack([full.draws["a"], full.draws["b"]]), mean, np.diag(covariance) ** 0.5)
    assert full.pareto_k < 0.5 and "Full-Rank" in repr(full)
    with pytest.warns(bj.InferenceWarning, match="mean-field variational approximation cannot"):
        field = bj.variational(line(x, Y), method="mean-field", seed=0)
    assert_moments(field.draws["a"], mean[0], np.linalg.inv(covariance)[0, 0] ** -0.5)


def test_the_variational_gaussian_of_a_skewed_posterior_is_the_closed_form():
    @bj.model
    def counts():
        bj.sample("y", dist.Poisson(bj.sample("rate", dist.Gamma(2.0, 1.0))), obs=np.array([1, 2]))

    # For Gamma(a, b) the log has mean log(a / b) - 1 / (2 a), and variance 1 / a.
    fit = bj.variational(counts(), seed=0)
    assert_moments(np.log(fit.draws["rate"]), np.log(5 / 3) - 0.1, 5**-0.5)
    assert abs(fit.corrected().draws["rate"].mean() - 5 / 3) < 4.5 * 3**0.5 * (5 / 9 / 4000) ** 0.5


def test_bernstein_von_mises():
    """The posterior tends to the Normal at the maximum likelihood, at the rate of 1 / sqrt(n)."""
    distances = []
    for flips in (100, 10_000, 1_000_000):
        posterior = coin(flips // 5, flips, 10.0, 10.0)
        mle, law = (
            bj.find_map(posterior, prior=False, seed=0),
            bj.exact(posterior).distributions["p"],
        )
        normal, beta = (
            stats.norm(mle.params["p"], mle.standard_errors["p"]),
            stats.beta(law.concentration1, law.concentration0),
        )
        grid = normal.ppf(np.linspace(0.001, 0.999, 999))
        distances.append(np.abs(beta.cdf(grid) - normal.cdf(grid)).max())
    assert distances[0] > 0.3 and distances[1] / distances[2] == pytest.approx(10, rel=0.05)
