"""Leave-one-out counts only real observations."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesjax as bj
from bayesjax import dist

az = pytest.importorskip("arviz")
Y = np.random.default_rng(0).normal(3, 1, 24)
SEEN = np.arange(24) % 3 > 0


def by_handler(mu, y):
    with bj.plate("row", 24), handlers.mask(mask=SEEN):
        bj.sample("y", dist.Normal(mu), obs=y)


def padded(mu, y):
    bj.sample("y", dist.Normal(mu).mask(SEEN.reshape(4, 6)), obs=y.reshape(4, 6))


def in_a_scan(mu, y):
    def step(_, row):
        return None, bj.sample("y", dist.Normal(mu).mask(row[1]), obs=row[0])

    scan(step, None, (y, SEEN))


def with_a_class(mu, y):
    with bj.plate("row", 24):
        unused = bj.sample("class", dist.Bernoulli(0.3))
        bj.sample("y", dist.Normal(mu + 0 * unused).mask(SEEN), obs=y)


def by_hand(mu, y):
    bj.factor("y", jnp.where(SEEN, dist.Normal(mu).log_prob(np.nan_to_num(y)), 0.0))


def beside_another_site(mu, y):
    by_handler(mu, y)
    with bj.plate("row", 24):
        bj.sample("whole", dist.Normal(mu), obs=Y)
        bj.sample("none", dist.Normal(mu).mask(np.zeros(24, bool)), obs=Y)


@pytest.mark.parametrize(
    "likelihood", [by_handler, padded, in_a_scan, with_a_class, by_hand, beside_another_site]
)
def test_masked_rows_stay_out_of_the_log_likelihood(likelihood):
    @bj.model(factors={"y": "likelihood"} if likelihood is by_hand else None)
    def model(y):
        likelihood(bj.sample("mu", dist.Normal(0, 10)), y)

    fit = bj.laplace(model(np.where(SEEN, Y, np.nan)), draws=500, seed=0)
    data = fit.to_arviz(prior=False)
    found = data.log_likelihood["y"]
    np.testing.assert_allclose(found, stats.norm(fit.draws["mu"][..., None]).logpdf(Y[SEEN]))
    np.testing.assert_array_equal(found[found.dims[-1]], np.flatnonzero(SEEN))
    assert az.loo(data, var_name="y", reff=1.0).n_data_points == SEEN.sum()
    assert "none" not in data.log_likelihood and not data.log_likelihood.dataset.isnull().any()["y"]


@pytest.mark.parametrize("likelihood", [by_handler, padded, beside_another_site])
def test_observations_and_predictions_pair_with_the_log_likelihood(likelihood):
    model = bj.model(lambda y: likelihood(bj.sample("mu", dist.Normal(0, 10)), y))
    fit = bj.laplace(model(np.where(SEEN, Y, np.nan)), draws=2000, seed=0)
    data, whole = fit.to_arviz(prior=False), fit.predict()["y"]
    np.testing.assert_array_equal(data.observed_data["y"], Y[SEEN])
    np.testing.assert_array_equal(
        data.posterior_predictive["y"], whole.reshape(1, -1, 24)[..., SEEN]
    )
    # Without one row, the others give a normal posterior, and so a normal prediction of that row.
    total, precision = Y[SEEN].sum(), SEEN.sum() - 1 + 10**-2
    if likelihood is beside_another_site:
        total, precision = total + Y.sum(), precision + Y.size
    exact = stats.norm((total - Y[SEEN]) / precision, (1 + 1 / precision) ** 0.5).cdf(Y[SEEN])
    np.testing.assert_allclose(az.loo_pit(data)["y"], exact, atol=4 * 0.5 / 2000**0.5)
    unpaired = fit.to_arviz(posterior_predictive=True, prior=False)
    np.testing.assert_array_equal(unpaired.posterior_predictive["y"], whole)
    assert unpaired.observed_data["y"].size == Y.size
    light = fit.to_arviz(log_likelihood=False, posterior_predictive=True, prior=False, masked=False)
    assert light.posterior_predictive["y"].equals(data.posterior_predictive["y"])
