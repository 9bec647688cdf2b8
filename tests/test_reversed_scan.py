"""The sites of a reversed scan are stacked as NumPyro stacks them."""

import jax
import numpy as np
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import log_likelihood

import bayesjax as bj
from bayesjax import dist
from bayesjax.runtime.compat import SCAN_STACKS_BY_POSITION
from tests.problems import assert_moments

pytestmark = [
    # NumPyro announces its change of order at every reversed scan.
    pytest.mark.filterwarnings("ignore:scan.reverse=True"),
    pytest.mark.skipif(SCAN_STACKS_BY_POSITION, reason="NumPyro mixes two orders before 0.23"),
]
PUSH, Y = np.array([3.0, -2, 0, 5]), np.array([7.0, 2, 5.5, 4])


def backwards(push, y=None):
    def step(later, row):
        level = bj.sample("level", dist.Normal(later + row[0], 1))
        bj.sample("y", dist.Normal(level, 0.5), obs=row[1])
        return level, level

    bj.deterministic("by_position", scan(step, 0.0, (push, y), reverse=True)[1])


@pytest.fixture(scope="module")
def fit():
    return bj.laplace(bj.model(backwards)(PUSH, Y), seed=0)


def test_draws_are_in_the_order_of_iteration(fit):
    steps = np.eye(4) - np.eye(4, k=-1)
    covariance = np.linalg.inv(steps.T @ steps + 4 * np.eye(4))
    mean = covariance @ (steps.T @ PUSH[::-1] + 4 * Y[::-1])
    assert_moments(fit.draws["level"], mean, np.diag(covariance) ** 0.5)
    np.testing.assert_allclose(fit.draws["by_position"], fit.draws["level"][..., ::-1])


def test_observed_data_and_log_likelihoods_are_numpyros(fit):
    pytest.importorskip("arviz")
    data, levels = fit.to_arviz(posterior_predictive=True), fit.draws["level"][0, :5]
    with jax.enable_x64():
        sites = handlers.trace(handlers.seed(backwards, 0)).get_trace(PUSH, Y)
        expected = log_likelihood(backwards, {"level": levels}, PUSH, Y)["y"]
    np.testing.assert_array_equal(data.observed_data["y"], sites["y"]["value"])
    np.testing.assert_allclose(data.log_likelihood["y"][0, :5], expected)
    assert_moments(data.posterior_predictive["y"].values - fit.draws["level"], 0, 0.5)


def test_a_latent_series_is_forecast_at_the_front_of_its_inputs(fit):
    found = fit.predict(np.append([20.0, 10], PUSH))
    np.testing.assert_array_equal(found["level"][..., :4], fit.draws["level"])
    assert_moments(found["level"][..., 4:] - fit.draws["level"][..., 3:], [10, 30], [1, 2**0.5])
    np.testing.assert_array_equal(found["by_position"], found["level"][..., ::-1])
    with pytest.raises(bj.DataError, match="'level'"):
        fit.predict(np.append(PUSH, [20.0, 10]))


def test_an_observed_series_is_forecast_as_numpyro_does():
    def model(push, y):
        drift = bj.sample("drift", dist.Normal(0, 1))

        def step(later, push):
            return bj.sample("y", dist.Normal(later + push + drift, 1e-3)), None

        with handlers.condition(data={"y": y}):
            scan(step, 0.0, push, reverse=True)

    y, longer = np.cumsum(PUSH[::-1] + 0.5), np.append([20.0, 10], PUSH)
    found = bj.laplace(bj.model(model)(PUSH, y), seed=0).predict(longer, y)["y"]
    fixed = handlers.seed(handlers.substitute(model, {"drift": 0.5}), 0)
    with jax.enable_x64():
        expected = handlers.trace(fixed).get_trace(longer, jax.numpy.asarray(y))["y"]["value"]
    # NumPyro's one draw has an error of 1.4e-3 by the second step, and the drift adds 1e-3.
    np.testing.assert_allclose(found.mean(axis=(0, 1)), expected, atol=4.5 * 1.8e-3)
