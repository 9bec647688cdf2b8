"""Metropolis samplers, NUTS to a target, going on with a fit, and `compare` over all of them."""

import pickle

import numpy as np
import pytest

import bayesjax as bj
from bayesjax import dist
from tests.problems import (
    EFFECTS,
    ERRORS,
    X,
    Y,
    assert_moments,
    coin,
    exact_schools,
    line,
    schools,
    skewed,
    skewed_truth,
)


@pytest.mark.parametrize("method", ["independence", "random-walk", "riemannian"])
def test_metropolis_against_quadrature(method):
    fit = bj.metropolis(skewed(), method=method, seed=0)
    assert fit.draws["shape"].shape == (4, 1000) and "accepted" in repr(fit)
    for name, (mean, sd) in skewed_truth()[1].items():
        assert_moments(fit.draws[name], mean, sd)
    again = bj.metropolis(skewed(), method=method, seed=0)
    np.testing.assert_array_equal(again.draws["rate"], fit.draws["rate"])


@pytest.mark.parametrize("method", ["independence", "random-walk"])
def test_metropolis_on_a_hierarchy(method):
    fit = bj.metropolis(bj.model(schools)(EFFECTS, ERRORS), method=method, seed=0)
    for name, (mean, sd) in exact_schools().items():
        assert_moments(fit.draws[name], mean, sd)


def test_riemannian_hmc_descends_a_funnel():
    @bj.model
    def funnel():
        bj.sample("x", dist.Normal(0, bj.sample("scale", dist.LogNormal(0, 1.5))).expand([2]))

    fit = bj.metropolis(funnel(), method="riemannian", draws=2000, seed=0)
    assert_moments(np.log(fit.draws["scale"]), 0, 1.5)


def test_a_short_metropolis_run_warns():
    with pytest.warns(bj.InferenceWarning, match="worth only"):
        bj.metropolis(skewed(), draws=30, init={"rate": 3.0}, seed=0)


def test_nuts_runs_to_a_target_under_a_cap():
    fit = bj.nuts(skewed(), target_ess=9000, seed=0)
    assert 9000 <= fit.diagnostics.min_ess < 20_000 and fit.draws["rate"].shape[1] > 1000
    with pytest.warns(bj.InferenceWarning, match="short of the target of 9000"):
        assert bj.nuts(skewed(), target_ess=9000, max_draws=1200, seed=0).draws["rate"].shape == (
            4,
            1200,
        )


@pytest.mark.parametrize(
    "posterior", [lambda: line(X, Y), lambda: bj.model(schools)(EFFECTS, ERRORS)]
)
def test_an_extended_fit_is_the_longer_run(posterior):
    first = bj.nuts(posterior(), seed=0)
    longer, whole = (
        bj.nuts(pickle.loads(pickle.dumps(first)), draws=700),
        bj.nuts(posterior(), draws=1700, seed=0),
    )
    assert longer.diagnostics.warmup == first.diagnostics.warmup
    assert longer.diagnostics.gradient_evaluations == whole.diagnostics.gradient_evaluations
    for name, draws in whole.draws.items():
        np.testing.assert_array_equal(longer.draws[name], draws)
    np.testing.assert_array_equal(
        bj.nuts(first, draws=700).sample_stats["lp"], whole.sample_stats["lp"]
    )
    assert bj.nuts(first, target_ess=6000).diagnostics.min_ess >= 6000


def test_going_on_does_not_take_a_chosen_acceptance_rate_for_a_raised_one():
    first = bj.nuts(line(X, Y), target_accept=0.95, seed=0)
    assert bj.nuts(first, draws=10).findings == first.findings


def test_chains_start_from_an_init_in_the_shape_of_a_log_densitys_argument():
    posterior = bj.from_log_density(lambda x: -0.5 * x @ x, np.zeros(2))
    assert bj.nuts(posterior, init=np.ones(2), seed=0).diagnostics.start.startswith("init")
    assert bj.metropolis(posterior, init=np.ones(2), seed=0).draws["x"].shape[2] == 2


def test_only_a_nuts_fit_goes_on_and_only_as_it_was():
    with pytest.raises(bj.Error, match="Only a NUTS fit"):
        bj.nuts(bj.laplace(line(X, Y)))
    with pytest.raises(bj.Error, match="its own chains"):
        bj.nuts(bj.nuts(line(X, Y), seed=0), chains=2)


def test_compare_measures_every_method_against_the_exact_answer():
    methods = ["mle", "bfgs", "full-rank", "independence", "random-walk", "nuts", "sgd"]
    result = bj.compare(coin(30, 200, 40.0, 40.0), methods, seed=0)
    assert result.reference == "exact" and list(result.failures) == ["sgd"]
    good = result.methods.good_enough
    assert list(good.index[~good]) == ["mle", "sgd"]
    assert result.estimates.loc[("p", "mle"), "estimate_error"] == pytest.approx(
        -0.1 / 0.02583, rel=0.02
    )
    assert "NUTS is good enough: it agrees with the exact answer" in result.verdict
    assert bj.compare(skewed(), "laplace", seed=0).reference == "nuts"
    with pytest.raises(bj.Error, match="Did you mean 'laplace'"):
        bj.compare(skewed(), ["laplce"])
