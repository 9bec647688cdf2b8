"""A plain export gives ArviZ all that it asks for."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.ode import odeint
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.results import groups
from bayesjax.results.columns import short_names
from tests.problems import EFFECTS, ERRORS, assert_moments

az = pytest.importorskip("arviz")
RNG = np.random.default_rng(0)
X = RNG.normal(size=30)
FRAME = pd.DataFrame(
    {"day": pd.date_range("2024-01-01", periods=30), "a/b": np.arange(30), "x": X}
).assign(y=np.where(np.arange(30) % 5, 1 + 2 * X + RNG.normal(size=30), np.nan))
SEEN = FRAME["y"].notna().to_numpy()
ONLY_LOGS = {"prior": False, "posterior_predictive": False}


@bj.model
def regression(data):
    a, b = bj.sample("a", dist.Normal(0, 5)), bj.sample("b", dist.Normal(1, 2))
    y = data["y"].to_numpy() if "y" in data else None
    with bj.plate("row", len(data)):
        seen = True if y is None else ~np.isnan(y)
        bj.sample("y", dist.Normal(a + b * data["x"].to_numpy()).mask(seen), obs=y)


@pytest.fixture(scope="module")
def fit():
    return bj.laplace(regression(FRAME), draws=1000, seed=0)


@pytest.fixture(autouse=True)
def closed():
    yield
    pyplot.close("all")


def quietly(method, posterior, **options):
    """The log prior is a function of the draws, however good they are."""
    with warnings.catch_warnings(action="ignore", category=bj.InferenceWarning):
        return method(posterior, seed=0, **options)


def test_a_plain_export_of_masked_data_serves_every_check(fit, tmp_path):
    with warnings.catch_warnings(action="error"):
        data = fit.to_arviz(predictions=fit.predict(pd.DataFrame({"x": np.linspace(-3, 3, 7)})))
    if pytest.importorskip("h5py"):
        data.to_netcdf(tmp_path / "fit.nc")
        assert az.from_netcdf(tmp_path / "fit.nc").load().equals(data)
    assert list(data.constant_data) == ["x"]
    assert list(fit.to_arviz(constant_data=True, **ONLY_LOGS).constant_data) == ["x", "day", "a.b"]
    assert_array_equal(data.constant_data["x"], X[SEEN])
    for group in ("log_likelihood", "observed_data", "prior_predictive", "posterior_predictive"):
        assert_array_equal(data[group]["y"]["row"], np.flatnonzero(SEEN))
    assert data.predictions["y"].shape == (1, 1000, 7)
    assert data.predictions_constant_data["x"].dims == data.predictions["y"].dims[2:]
    assert_moments(data.prior["b"].values, 1, 2)
    assert_moments(data.prior_predictive["y"].values, X[SEEN], (26 + 4 * X[SEEN] ** 2) ** 0.5)
    assert list(az.psense_summary(data).index) == ["a", "b"]
    assert az.loo_pit(data)["y"].shape == (SEEN.sum(),)
    for plot in (az.plot_loo_pit, az.plot_ppc_interval, az.plot_prior_posterior, az.plot_lm):
        plot(data)
    az.plot_ppc_dist(data, num_samples=3)
    az.plot_lm(data, group="predictions")


def test_new_groups_keep_their_names_in_the_export_and_the_plot():
    @bj.model
    def towns(data):
        tau = bj.sample("tau", dist.LogNormal(0, 0.2))
        u = bj.sample("u", dist.Normal(0, tau).expand([len(data["town"].cat.categories)]))
        bj.sample("y", dist.Normal(u[data["town"]]), obs=data.get("y"))

    frame = pd.DataFrame({"town": pd.Categorical(["b", "d", "e"] * 10), "y": X})
    fit = quietly(bj.laplace, towns(frame), draws=200)
    new = pd.DataFrame({"town": pd.Categorical(["e", "c", "a"])}, index=["p", "q", "r"])
    predictions = fit.predict(new)
    data = fit.to_arviz(predictions=predictions, **ONLY_LOGS)
    assert list(data.posterior["town"].values) == ["b", "d", "e"]
    assert_array_equal(data.predictions["y"].sel(row="q"), predictions["y"][..., 1])
    codes = data.predictions_constant_data["town"]
    assert list(data.predictions["town"][codes.values].values) == ["e", "c", "a"]
    axes = fit.plot_predictive("y", "town", predictions).axes[0]
    names = [label.get_text() for label in axes.get_xticklabels()]
    medians = dict(zip(new["town"], np.median(predictions["y"], axis=(0, 1))))
    assert dict(zip(names, axes.lines[0].get_ydata())) == pytest.approx(medians)


def test_options_choose_the_groups(fit):
    off = dict.fromkeys(["log_likelihood", "log_prior", "constant_data", *ONLY_LOGS], False)
    bare = fit.to_arviz(**off)
    assert set(bare.children) == {"posterior", "observed_data"}
    assert_array_equal(bare.observed_data["y"], FRAME["y"][SEEN])
    assert fit.to_arviz(**off, masked=True).observed_data["y"].size == 30
    plain = fit.to_arviz(**off, predictions={"y": np.zeros((1, 5, 2))})
    assert plain.predictions["y"].dims == ("chain", "draw", "row")
    for bad in [{"prior": "yes"}, {"log_prior": "top"}, {"predictions": X}, {"masked": 0}]:
        with pytest.raises(bj.Error, match=next(iter(bad))):
            fit.to_arviz(**bad)


def test_power_scaling_gives_the_posterior_of_the_scaled_prior():
    counts = np.array([0.0, 3, 1, 2])  # Whole numbers, though in a column of floats.

    @bj.model
    def rate(y):
        bj.sample("y", dist.Poisson(bj.sample("rate", dist.Gamma(4, 2))), obs=y)

    data = bj.exact(rate(counts), draws=20_000, seed=0).to_arviz(prior=False)
    draws = data.posterior["rate"].values
    for power in (0.5, 1.5):
        weights = np.exp((power - 1) * data.log_prior["rate"].values)
        weights /= weights.sum()
        # With the Jacobian of the logarithm, the shape would be 4 * power + 6.
        exact = (3 * power + 1 + counts.sum()) / (2 * power + 4)
        error = np.sum((weights * (draws - exact)) ** 2) ** 0.5
        assert abs(np.sum(weights * draws) - exact) < 4 * error
    assert data.observed_data["y"].dtype.kind == "i"
    az.plot_ppc_rootogram(data.isel(draw=slice(200), missing_dims="ignore"))


@pytest.mark.parametrize("is_centred", [True, False])
def test_the_log_prior_of_integrated_effects_and_its_top_level(is_centred):
    @bj.model(factors={"pull": "prior"}, coords={"school": list("ABCDEFGH")})
    def schools(y):
        mu, tau = bj.sample("mu", dist.Normal(0, 5)), bj.sample("tau", dist.LogNormal(1, 0.5))
        bj.factor("pull", -0.1 * tau * np.ones(2))
        with bj.plate("school", 8):
            u = bj.sample("u", dist.Normal(mu, tau) if is_centred else dist.Normal())
            bj.sample("y", dist.Normal(u if is_centred else mu + tau * u, ERRORS), obs=y)

    fit = quietly(bj.laplace, schools(EFFECTS), draws=200)
    assert "u" in fit.integrated
    mu, tau, u = (fit.draws[name] for name in ("mu", "tau", "u"))
    found = fit.to_arviz(**ONLY_LOGS).log_prior
    assert_allclose(found["mu"], stats.norm(0, 5).logpdf(mu))
    assert_allclose(found["tau"], stats.lognorm(0.5, scale=np.e).logpdf(tau))
    assert_allclose(found["pull"], -0.2 * tau)
    population = stats.norm(mu, tau) if is_centred else stats.norm()
    assert_allclose(found["u"].sel(school="C"), population.logpdf(u[..., 2]))
    top = fit.to_arviz(log_prior="top_level", **ONLY_LOGS).log_prior
    assert list(top) == ["mu", "tau", "pull"]


def test_a_summed_out_site_leaves_a_mixture_prior_and_a_mixture_likelihood():
    @bj.model
    def slab(y):
        share = bj.sample("share", dist.Dirichlet(np.array([2.0, 3.0])))
        wide = bj.sample("wide", dist.Bernoulli(0.3))
        mu = bj.sample("mu", dist.Normal(0, 1 + 2 * wide))
        with bj.plate("row", len(y)):
            bj.sample("y", dist.Normal(mu, 1 + bj.sample("z", dist.Categorical(share))), obs=y)

    fit = quietly(bj.laplace, slab(X), draws=200)
    data, mu, share = fit.to_arviz(**ONLY_LOGS), fit.draws["mu"], fit.draws["share"]
    assert list(data.log_prior) == ["share", "mu"]
    assert_allclose(data.log_prior["share"], stats.beta(2, 3).logpdf(share[..., 0]))
    mixed = 0.7 * stats.norm(0, 1).pdf(mu) + 0.3 * stats.norm(0, 3).pdf(mu)
    assert_allclose(data.log_prior["mu"], np.log(mixed))
    parts = stats.norm(mu[..., None, None], [1, 2]).logpdf(X[:, None]) + np.log(share)[:, :, None]
    assert_allclose(data.log_likelihood["y"], special.logsumexp(parts, axis=-1))


def test_observations_that_share_a_discrete_site_can_be_power_scaled():
    @bj.model
    def either(y):
        mu, wide = bj.sample("mu", dist.Normal()), bj.sample("wide", dist.Bernoulli(0.3))
        bj.sample("y", dist.Normal(mu, 1 + wide).mask(SEEN), obs=y)

    fit = quietly(bj.laplace, either(X), draws=500)
    with pytest.warns(bj.InferenceWarning, match="'y' share a discrete site"):
        data = fit.to_arviz(**ONLY_LOGS)
    parts = stats.norm(fit.draws["mu"][..., None, None], [1, 2]).logpdf(X[SEEN, None]).sum(axis=2)
    assert_allclose(data.log_likelihood["y_total"], special.logsumexp(parts, -1, [0.7, 0.3]))
    assert_array_equal(data.observed_data["y"], X[SEEN])
    assert az.psense_summary(data, var_names=["mu"]).loc["mu", "likelihood"] > 0.05


def test_jeffreys_prior_is_on_the_declared_scale():
    @bj.model
    def spread(y):
        bj.sample("y", dist.Normal(0, bj.sample("sd", dist.HalfNormal(1))), obs=y)

    fit = quietly(bj.laplace, bj.jeffreys(spread(X)), draws=200)
    with pytest.warns(UserWarning, match="leaves out `prior`.*improper"):
        found = fit.to_arviz().log_prior["sd"]
    assert_allclose(found, 0.5 * np.log(2 * len(X)) - np.log(fit.draws["sd"]))


class Undrawable(dist.Distribution):
    support = dist.constraints.real
    pytree_data_fields = ("loc",)

    def __init__(self, loc):
        self.loc = loc
        super().__init__()

    def log_prob(self, value):
        return -0.5 * (value - self.loc) ** 2


def flat(y):
    mu = bj.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    bj.sample("y", dist.Normal(mu), obs=y)


def unlabelled(y):
    mu = bj.sample("mu", dist.Normal())
    bj.factor("extra", -(mu**2))
    bj.sample("y", dist.Normal(mu), obs=y)


def custom(y):
    bj.sample("y", Undrawable(bj.sample("mu", dist.Normal())), obs=y)


def unlinked(y):
    bj.sample("y", dist.Poisson(bj.sample("mu", dist.Normal(1, 1))), obs=(y > 0) + 1)


def solved(y):
    rate = bj.sample("mu", dist.Normal())
    end = odeint(lambda z, _, k: -k * z, 1.0, jnp.array([0.0, 1.0]), rate)[1]
    bj.sample("y", dist.Normal(end), obs=y + 1)


@pytest.mark.parametrize(
    ("model", "missing", "reason"),
    [
        (flat, {"prior", "prior_predictive"}, "'mu' has an improper prior"),
        (unlabelled, {"log_prior", "prior", "prior_predictive"}, "the factor 'extra'"),
        (custom, {"prior_predictive", "posterior_predictive"}, "Undrawable has no `sample`"),
        (unlinked, {"prior_predictive"}, "Poisson an invalid parameter"),
        (solved, {"prior_predictive"}, "solver may never finish"),
    ],
)
def test_what_cannot_be_had_is_left_out_with_one_warning(model, missing, reason):
    fit = quietly(bj.laplace, bj.model(model)(X), draws=100)
    with pytest.warns(UserWarning, match=reason) as caught:
        data = fit.to_arviz()
    assert [warning.category for warning in caught] == [UserWarning]
    assert {"log_prior", "prior", "prior_predictive", "posterior_predictive"} - {
        *data.children
    } == missing
    if model is not solved:
        with pytest.raises(bj.ModelError, match=reason):
            fit.to_arviz(prior=True)


def test_large_groups_have_fewer_draws_or_none(fit, monkeypatch):
    monkeypatch.setattr(groups, "_MOST_REPLICATED", 30 * 100)
    monkeypatch.setattr(groups, "_MOST_PRIOR", 1000)
    with pytest.warns(UserWarning, match="prior draws of 'y'.*100 of the 1,000 draws"):
        data = fit.to_arviz()
    kept = data.posterior_predictive["draw"].values
    assert len(kept) == 100 and kept[-1] == 999
    assert data.prior["a"].shape == (1, 500) and "prior_predictive" not in data.children
    a, b = (fit.draws[name][:, kept, None] for name in "ab")
    assert_moments((data.posterior_predictive["y"].values - a - b * X[SEEN]).reshape(1, -1), 0, 1)
    whole = fit.to_arviz(posterior_predictive=True, prior=True)
    assert whole.posterior_predictive["y"].shape == whole.prior_predictive["y"].shape


def test_censored_data_say_where_the_event_was_seen():
    @bj.model
    def survival(time, censored, group):
        base = dist.Exponential(bj.sample("rate", dist.LogNormal()))
        with bj.plate("group", 30):
            bj.sample("time", dist.RightCensoredDistribution(base, censored), obs=time / 2)

    fit = quietly(bj.laplace, survival(np.exp(X), ~SEEN, np.arange(30) % 2), draws=100)
    found = fit.to_arviz(prior=False, constant_data=True).constant_data
    assert set(found) == {"time", "time_data", "censored", "group_data"}
    assert_array_equal(found["time"], SEEN)


def test_columns_have_short_names_unless_those_clash():
    names = ["d['x']", "e['x']", "d['a']['b.c']", "r.size", "X[0]", "n", 'd["it\'s"]']
    expected = ["d['x']", "e['x']", "b.c", "size", "X[0]", "n", "it's"]
    assert list(short_names(names).values()) == expected
