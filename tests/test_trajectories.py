"""Every kind of trajectory must be right in the tails, and honest about its errors."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.core import policy
from bayesjax.results.convergence import ess_mean
from tests.problems import flat, warned

PROBABILITIES = np.array([0.01, 0.05, 0.95, 0.99])


def beside_gaussians(law, count):
    """The Gaussians invite long steps and quarter turns."""
    bj.sample("x", law)
    bj.sample("others", dist.Normal(0, np.geomspace(0.1, 10, count)))


def funnel():
    x = bj.sample("x", dist.Normal(0, 1.5))
    bj.sample("others", dist.Normal(0, jnp.exp(x / 2)).expand([3]))


CASES = {
    "skewed": (lambda: beside_gaussians(dist.Gamma(3.0), 8), stats.gamma(3)),
    "very skewed": (lambda: beside_gaussians(dist.Gamma(0.2), 8), stats.gamma(0.2)),
    "heavy": (lambda: beside_gaussians(dist.StudentT(3.0), 8), stats.t(3)),
    "heavy among many": (lambda: beside_gaussians(dist.StudentT(5.0), 150), stats.t(5)),
    "bounded": (lambda: beside_gaussians(dist.Beta(0.7, 4.0), 8), stats.beta(0.7, 4)),
    "funnel": (funnel, stats.norm(0, 1.5)),
}


@pytest.mark.parametrize("warps_past", [np.inf, 0])
@pytest.mark.parametrize("name", CASES)
def test_tail_probabilities_are_right_and_their_errors_honest(name, warps_past, monkeypatch):
    monkeypatch.setattr(policy, "gradients_worth_a_warp", lambda *_: warps_past)
    function, law = CASES[name]
    posterior, seeds = bj.model(function, optimize=False)(), 20
    errors = []
    for seed in range(seeds):
        below = bj.nuts(posterior, seed=seed).draws["x"][..., None] < law.ppf(PROBABILITIES)
        spread = np.sqrt(PROBABILITIES * (1 - PROBABILITIES) / ess_mean(below))
        errors.append((below.mean(axis=(0, 1)) - PROBABILITIES) / spread)
    assert np.all(np.abs(np.mean(errors, axis=0)) < 4 / seeds**0.5)
    assert np.all(np.mean(np.square(errors), axis=0) < stats.chi2(seeds).isf(1e-4) / seeds)


@pytest.mark.parametrize("skewed", [False, True])
def test_a_low_wide_shelf_is_reached_or_warned_of(skewed, monkeypatch):
    def shelf():
        x = bj.sample("x", flat())
        core = x / 2 - jnp.exp(x) - np.log(np.pi) / 2 if skewed else dist.Normal().log_prob(x)
        wide = dist.Normal(10, 10).log_prob(x)
        bj.factor("f", jnp.logaddexp(np.log(0.97) + core, np.log(0.03) + wide))

    monkeypatch.setattr(policy, "gradients_worth_a_warp", lambda *_: 0)
    posterior = bj.model(shelf)()
    with warnings.catch_warnings(action="ignore"):
        fits = [bj.nuts(posterior, seed=seed) for seed in range(16)]
    shares = np.array([np.mean(fit.draws["x"] > 4) for fit in fits])
    assert all(share > 0 or fit.warnings for share, fit in zip(shares, fits))
    assert abs(shares.mean() - 0.03 * stats.norm(10, 10).sf(4)) < 4 * stats.sem(shares)


@pytest.mark.parametrize("size", [5, 80, 3000])
def test_a_gaussian_takes_a_few_gradients_for_each_effective_draw_at_any_size(size):
    fit = bj.nuts(bj.model(beside_gaussians)(dist.Normal(2, 3), size), seed=0)
    turns = np.mean(fit.sample_stats["tree_depth"] == 0)
    assert fit.diagnostics.quarter_turns == pytest.approx(turns, abs=0.03) and turns > 0.5
    assert fit.sample_stats["n_steps"].sum() < 3 * fit.diagnostics.min_ess


def test_a_step_at_its_limit_stays_as_it_is_while_sampling():
    """Or a run that resumes, and so takes up the tuned step again, would part from the unbroken."""
    posterior = bj.model(beside_gaussians)(dist.Normal(2, 3), 5)
    for target in (0.9, 0.95, 0.99):
        fit = bj.nuts(posterior, target_accept=target, seed=0, chains=2)
        assert np.all(fit.sample_stats["step_size"] == fit.diagnostics.step_size)


def test_doubling_can_be_forced():
    posterior = bj.model(beside_gaussians)(dist.Normal(2, 3), 5)
    fit = bj.nuts(posterior, trajectory="doubling", seed=0)
    assert fit.sample_stats["tree_depth"].min() > 0 and fit.diagnostics.quarter_turns == 0
    assert "quarter_turns" not in [finding.code for finding in fit.findings]
    with pytest.raises(bj.Error, match="trajectory"):
        bj.nuts(posterior, trajectory="fixed")


def test_a_funnel_too_deep_for_any_split_is_not_missed_in_silence():
    def deep():
        bj.sample("others", dist.Normal(0, jnp.exp(bj.sample("x", dist.Normal(0, 6)))))

    with pytest.warns(bj.InferenceWarning):
        fit = bj.nuts(bj.model(deep, optimize=False)(), seed=0, max_thinning=1)
    assert warned(fit) & {"divergences", "high_r_hat"}
