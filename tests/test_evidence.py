"""The evidence, Bayes factors and the search for modes, against quadrature and closed forms."""

import warnings

import jax.numpy as jnp
import numpy as np
import pytest
from numpyro import handlers
from scipy import integrate, special, stats

import bayesjax as bj
from bayesjax import dist
from tests.problems import (
    EFFECTS,
    ERRORS,
    X,
    Y,
    assert_moments,
    coin,
    line,
    linear,
    regression_data,
    schools,
    skewed,
    skewed_truth,
)


@pytest.mark.parametrize("method", ["importance", "bridge", "nested"])
def test_intervals_cover_the_truth_over_fifty_seeds(method):
    posterior, truth = skewed(), skewed_truth()[0]
    runs = [bj.evidence(posterior, method=method, seed=seed) for seed in range(50)]
    scores = np.array([(run.log_evidence - truth) / run.error for run in runs])
    assert np.mean(np.abs(scores) < 1.96) >= 0.85 and scores.std() > 0.6
    assert max(run.error for run in runs) < 0.2


def test_laplace_is_exact_for_a_gaussian_and_knows_its_error_elsewhere():
    exact, found = bj.evidence(line(X, Y)), bj.evidence(line(X, Y), method="laplace", seed=0)
    assert exact.method == "exact" and found.log_evidence == pytest.approx(exact.log_evidence)
    found = bj.evidence(skewed(), method="laplace", seed=0)
    assert found.error == pytest.approx(abs(found.log_evidence - skewed_truth()[0]), abs=0.02)


def test_the_elbo_is_a_labelled_bound_and_tight_for_a_gaussian():
    tight = bj.evidence(line(X, Y), method="elbo", seed=0)
    assert tight.log_evidence == pytest.approx(bj.exact(line(X, Y)).log_evidence)
    bound = bj.evidence(skewed(), method="elbo", seed=0)
    assert bound.is_bound and "Lower bound" in repr(bound)
    assert 3 * bound.error < skewed_truth()[0] - bound.log_evidence < 0.2
    with pytest.raises(bj.Error, match="lower bound"):
        bj.bayes_factor(bound, skewed())


# The funnel's neck may cost the NUTS run behind "bridge" a divergence, as rounding decides.
@pytest.mark.filterwarnings(r"ignore:.*\b\d of \d+ transitions diverged")
@pytest.mark.parametrize("method", ["auto", "laplace", "bridge", "nested"])
def test_centred_eight_schools(method):
    found = bj.evidence(bj.model(schools)(EFFECTS, ERRORS), method=method, seed=0)
    assert found.error < 0.2 and abs(found.log_evidence + 31.3113) < 4 * found.error


def test_bridge_sampling_reuses_a_fit(compilations):
    fit = bj.nuts(skewed(), seed=0)
    compilations.clear()
    found = bj.evidence(fit, method="bridge", seed=0)
    assert not compilations and abs(found.log_evidence - skewed_truth()[0]) < 4 * found.error


@pytest.mark.parametrize("method", ["auto", "laplace", "importance", "bridge", "nested", "elbo"])
def test_an_improper_prior_is_refused_by_name(method):
    with pytest.raises(bj.ModelError, match="'beta' has an improper prior"):
        bj.evidence(linear(*regression_data()[:2]), method=method)


@bj.model
def mixture(y, size):
    mu = bj.sample("mu", dist.Normal(0, 5).expand([size]))
    bj.sample(
        "y",
        dist.MixtureSameFamily(dist.Categorical(jnp.ones(size) / size), dist.Normal(mu, 0.3)),
        obs=y,
    )


@pytest.mark.parametrize("size", [2, 4])
def test_a_mixture_has_a_mode_for_each_labelling_and_the_evidence_counts_them(size):
    clusters = 4.0 * np.arange(size)[:, None] - 5 + 0.3 * X[:8]
    posterior, copies = mixture(clusters.ravel(), size), special.factorial(size)
    modes = bj.find_modes(posterior, seed=0)
    best = modes.solutions == 0
    assert best.sum() == copies and modes.label_switching and "label switching" in repr(modes)
    np.testing.assert_allclose(modes.masses[best], 1 / copies, rtol=1e-4)
    # The clusters are so far apart that each is a conjugate problem of its own.
    each = stats.multivariate_normal(cov=25 + 0.09 * np.eye(8)).logpdf(clusters).sum()
    found = bj.evidence(posterior, seed=0)
    assert (
        abs(found.log_evidence - each - np.log(copies) + clusters.size * np.log(size))
        < 4 * found.error
        < 0.05
    )
    if size == 2:
        with pytest.warns(bj.InferenceWarning, match=r"missed a mode.*50%"):
            bj.nuts(posterior, seed=0)
        with pytest.warns(bj.InferenceWarning, match="missed a mode"):
            bj.evidence(posterior, method="bridge", seed=0)


def test_unequal_modes_get_their_masses_and_the_independence_sampler_visits_both():
    @bj.model
    def root():
        bj.sample("y", dist.Normal(bj.sample("x", dist.Normal(1, 2)) ** 2, 0.3), obs=4.0)

    grid = np.linspace(-4, 4, 8001)
    weights = special.softmax(stats.norm(1, 2).logpdf(grid) + stats.norm(grid**2, 0.3).logpdf(4))
    modes, mean = bj.find_modes(root(), seed=0), weights @ grid
    assert len(modes) == 2 and not modes.label_switching and modes[0].params["x"] > 0
    assert modes.masses[0] == pytest.approx(weights[grid > 0].sum(), abs=0.005)
    assert_moments(
        bj.metropolis(root(), seed=0).draws["x"], mean, np.sqrt(weights @ (grid - mean) ** 2)
    )


@bj.model
def fair(heads, flips):
    bj.sample("heads", dist.Binomial(flips, 0.5), obs=heads)


def test_lindleys_paradox():
    """Boys among births: significant at 5%, and yet strong evidence for one half."""
    heads, flips = 49_581, 98_451
    assert stats.binomtest(heads, flips).pvalue < 0.05
    result = bj.bayes_factor(fair(heads, flips), coin(heads, flips))
    assert result.factor == pytest.approx(stats.binom(flips, 0.5).pmf(heads) * (flips + 1))
    assert (result.favoured, result.reading) == ("fair", "strong")
    factors = [
        bj.bayes_factor(fair(n // 2 + int(n**0.5), n), coin(n // 2 + int(n**0.5), n))
        for n in (10**2, 10**6, 10**8)
    ]
    assert [f.reading for f in factors] == ["barely worth mentioning", "decisive", "decisive"]


def test_posterior_probabilities_of_several_models():
    models = {"<even>": fair(15, 20), "flat": coin(15, 20), "bent": coin(15, 20, 30.0, 10.0)}
    result = bj.bayes_factor(models, prior=[2, 1, 1])
    joint = [2 * stats.binom(20, 0.5).pmf(15), 1 / 21, stats.betabinom(20, 30, 10).pmf(15)]
    np.testing.assert_allclose([*result.probabilities.values()], joint / np.sum(joint))
    assert (result.favoured, result.reading) == ("bent", "strong")
    assert "&lt;even&gt;" in result._repr_html_()
    with pytest.raises(bj.Error, match="3 positive numbers"):
        bj.bayes_factor(models, prior=[1, 1])


@pytest.mark.parametrize("other", [Y[::-1], np.exp(Y), np.r_[Y[:-1], 0]])
def test_different_observations_are_refused(other):
    assert bj.bayes_factor(line(X, Y), line(2 * X, list(Y))).error < 1e-6
    with pytest.raises(bj.DataError, match="different observations"):
        bj.bayes_factor(line(X, Y), line(X, other))


def test_a_plain_log_density_has_its_integral():
    found = bj.evidence(bj.from_log_density(lambda x: -(x**4), 0.3), seed=0)
    assert (
        abs(found.log_evidence - np.log(integrate.quad(lambda x: np.exp(-(x**4)), -9, 9)[0]))
        < 4 * found.error
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_narrow_mode_among_dozens_is_found(seed):
    rng = np.random.default_rng(1)
    times, grid = np.sort(rng.uniform(0, 30, 40)), np.linspace(0, 20, 100_001)
    y = np.sin(13.3 * times) + rng.normal(0, 0.5, 40)

    @bj.model
    def wave():
        bj.sample(
            "y", dist.Normal(jnp.sin(bj.sample("f", dist.Uniform(0, 20)) * times), 0.5), obs=y
        )

    truth = special.logsumexp(
        stats.norm(np.sin(np.outer(grid, times)), 0.5).logpdf(y).sum(1)
    ) - np.log(1e5)
    # The search cannot know that it has found the one mode of dozens that matters.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*still finding more")
        found = bj.evidence(wave(), method="importance", seed=seed)
    assert abs(found.log_evidence - truth) < 4 * found.error < 0.05


def test_what_makes_two_models_comparable():
    def pair(order, family=dist.Normal):
        data = {"x": 1.0 * (X > 0), "z": 1.0 * (Y > 0)}
        return bj.model(lambda: [bj.sample(n, family(0.4), obs=data[n]) for n in order])()

    assert bj.bayes_factor(pair("xz"), pair("zx")).factor == pytest.approx(1)
    with pytest.raises(bj.DataError, match="a probability, and the other a density"):
        bj.bayes_factor(pair("xz"), pair("xz", dist.Bernoulli))
    with pytest.raises(bj.DataError, match="different observations"):
        bj.bayes_factor(coin(3, 10), coin(3, 1000))
    with pytest.raises(bj.ModelError, match="'p' has a scaled or masked prior"):
        bj.evidence(bj.model(handlers.scale(coin, 0.1))(3, 10))
