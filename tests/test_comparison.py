"""`compare` from start to finish: its options, hierarchies, mixtures and display."""

import functools
import pickle
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.inference.nuts import continued
from bayesjax.posterior.symmetries import symmetries
from bayesjax.posterior.validation import target_of
from bayesjax.results.diagnostics import check_chains
from bayesjax.results.verdicts import BAD, CLOSE, GOOD
from tests.problems import EFFECTS, ERRORS, assert_moments, coin, exact_schools, schools, warned

_rng = np.random.default_rng(5)
MEANS, COUNTS = np.array([-6.0, 0, 7]), np.array([60, 90, 150])
COMPONENT = np.repeat(np.arange(3), COUNTS)
POINTS = MEANS[COMPONENT] + 0.5 * _rng.normal(size=300)


@bj.model
def rate(shape):
    """A Gamma posterior that is not seen to be one. Its mode is shape^(-1/2) sds below its mean."""
    value = bj.sample("rate", dist.ImproperUniform(dist.constraints.positive, (), ()))
    bj.factor("density", (shape - 1) * jnp.log(value) - value)
    bj.deterministic("log_rate", jnp.log(value))


def on_estimates(error, **options):
    return bj.compare(rate(np.array(error**-2.0)), "map", tolerance=(0.2, np.inf), **options)


@pytest.mark.parametrize(("error", "verdict"), [(0.05, GOOD), (0.2, CLOSE), (0.4, BAD)])
def test_every_seed_gives_the_true_verdict(error, verdict):
    for seed in range(8):
        comparison = on_estimates(error, seed=seed, max_growth=2)
        assert comparison.verdicts == {"map": verdict}
        row = comparison.estimates.loc["rate", "map"]
        assert abs(row["estimate_error"] + error) < 4 * row["estimate_mcse"]


def test_a_close_call_takes_more_draws_and_a_clear_one_none():
    brief = on_estimates(0.15, seed=0, max_growth=1)
    assert brief.verdicts == {"map": CLOSE} and "`max_growth=" in brief.verdict
    assert not brief.growth and not brief.methods.loc["map", "good_enough"]
    longer = on_estimates(0.15, seed=0)
    assert longer.verdicts == {"map": GOOD} and "Settling the verdict" in repr(longer)
    assert longer.results["nuts"].positions.shape[1] == 1000 * longer.growth["nuts"]
    assert not on_estimates(0.5, seed=0).growth


def test_a_method_draws_only_as_much_more_as_it_needs():
    """The mode is near the tolerance, and Laplace's mean is far within it."""
    comparison = bj.compare(rate(np.array(0.17**-2)), tolerance=(0.2, np.inf), seed=0)
    assert comparison.verdicts == {"map": GOOD, "laplace": GOOD}
    assert comparison.growth["nuts"] >= 4 and "laplace" not in comparison.growth


@pytest.mark.parametrize(("count", "afresh"), [(1, False), (100, True)])
def test_divergences_in_further_draws_leave_a_verdict(monkeypatch, count, afresh):
    def diverging(*arguments):
        fit = continued(*arguments)
        checks = replace(fit.diagnostics, divergences=count)
        findings = fit.findings + check_chains(checks, *fit.positions.shape[:2])
        return replace(fit, diagnostics=checks, findings=findings)

    monkeypatch.setattr("bayesjax.inference.comparison.continued", diverging)
    comparison = on_estimates(0.15, seed=0)
    assert comparison.verdicts == {"map": GOOD}
    assert (comparison.results["nuts"].diagnostics.target_accept >= 0.95) == afresh
    assert ("transitions diverged" in repr(comparison)) != afresh


def test_the_user_chooses_the_tolerance_and_the_sites():
    comparison = bj.compare(rate(np.array(4.0)), seed=0)
    assert comparison.verdicts["map"] == BAD and comparison.results["laplace"].warnings
    assert comparison.judge(tolerance=3).verdicts == {"map": GOOD, "laplace": GOOD}
    assert comparison.judge(tolerance=3).tolerance == (3, 5.25)
    logs = comparison.judge(sites="log_rate")
    row, truth = logs.estimates.loc["log_rate", "map"], stats.loggamma(4)
    error = (np.log(3) - truth.mean()) / truth.std()
    assert abs(row["estimate_error"] - error) < 4 * row["estimate_mcse"]
    assert "'log_rate' alone" in logs.verdict and len(logs.estimates) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sites": ["q"]}, "no continuous site 'q'"),
        ({"sites": ["p[0]"]}, r"no element 'p\[0\]'"),
        ({"sites": []}, "nothing to compare"),
        ({"max_growth": 0}, "`max_growth` must"),
        *(
            ({"tolerance": t}, "`tolerance` must")
            for t in (0, np.nan, np.inf, "1", True, (1, 2, 3))
        ),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(bj.Error, match=message):
        bj.compare(coin(3, 10), **options)


def test_a_hierarchy_is_judged_at_its_marginal_mode():
    posterior = bj.model(schools)(EFFECTS, ERRORS)
    comparison = bj.compare(posterior, seed=0)
    with pytest.warns(bj.InferenceWarning, match="on the boundary"):
        mode = bj.find_map(bj.marginalize(posterior), seed=0)
    np.testing.assert_array_equal(comparison.results["map"].position, mode.position)
    assert comparison.verdicts == {"map": BAD, "laplace": GOOD}
    assert comparison.verdict.startswith("Marginal MAP is not good enough")
    assert "`bj.marginalize(posterior)`" in comparison.verdict
    row, (mean, sd) = comparison.estimates.loc["tau", "map"], exact_schools()["tau"]
    assert abs(row["estimate_error"] + mean / sd) < 4 * row["estimate_mcse"]


def test_a_verdict_says_when_it_is_of_the_joint_mode():
    @bj.model
    def kinked(y):
        tau = bj.sample("tau", dist.LogNormal(0, 0.2))
        effects = bj.sample("effects", dist.Normal(0, tau).expand([3]))
        bj.sample("y", dist.Laplace(effects, 1), obs=y)

    assert bj.compare(kinked(np.array([-4.0, 3, 5])), "map", seed=0).verdict.startswith("Joint MAP")


def mixture(y):
    weights = bj.sample("weights", dist.Dirichlet(np.ones(3)))
    means = bj.sample("means", dist.Normal(0, 10).expand([3]))
    bj.deterministic("doubled", 2 * means)
    bj.deterministic("largest", jnp.argmax(weights))
    with bj.plate("row", len(y)):
        bj.sample("y", dist.Normal(means[bj.sample("z", dist.Categorical(weights))], 0.5), obs=y)


@functools.cache
def mixed(seed):
    return bj.compare(bj.model(mixture)(POINTS), seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_a_mixture_is_judged_with_its_labels_aligned(seed):
    """The components are so far apart that the posterior is that of known labels."""
    comparison = mixed(seed)
    assert comparison.verdicts == {"map": GOOD, "laplace": GOOD}
    assert not any(finding.code == "other_mode" for finding in comparison.findings)
    assert warned(comparison.results["nuts"]) and "labels were aligned" in comparison.verdict
    precisions = COUNTS / 0.25 + 0.01
    centres = np.bincount(COMPONENT, POINTS) / 0.25 / precisions
    weights = stats.dirichlet(COUNTS + 1)
    draws = comparison.aligned["nuts"]
    assert_moments(draws["means"], centres, precisions**-0.5)
    assert_moments(draws["weights"], weights.mean(), weights.var() ** 0.5)
    for values in comparison.aligned.values():
        assert np.all(values["z"] == COMPONENT)
        np.testing.assert_array_equal(values["largest"], values["weights"].argmax(axis=-1))
    table = comparison.summary(sites=["means", "doubled"]).xs("map", level="method")
    np.testing.assert_allclose(table["estimate"], np.r_[centres, 2 * centres], atol=1e-5)
    np.testing.assert_allclose(table["sd"], np.outer([1, 2], precisions**-0.5).ravel(), rtol=1e-4)


def test_an_aligned_comparison_is_stored_and_drawn_in_its_labels():
    comparison = pickle.loads(pickle.dumps(mixed(0)))
    assert repr(comparison) == repr(mixed(0)) and comparison.results["nuts"].source._target is None
    axes = comparison.judge(sites=["means[2]"]).plot().axes[0]
    assert axes.lines[0].get_xdata()[0] == pytest.approx(7, abs=0.2)


def test_a_mode_that_differs_by_more_than_labels_leaves_nothing_to_judge():
    @bj.model
    def two_for_three(y):  # The middle cluster can join either neighbour.
        means = bj.sample("means", dist.Normal(0, 10).expand([2]))
        parts = dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(means, 0.5))
        bj.sample("y", parts, obs=y)

    with pytest.warns(bj.InferenceWarning, match="more than their labels"):
        comparison = bj.compare(two_for_three(np.repeat([-3.0, 0, 3], 20)), "map", seed=0)
    assert comparison.verdicts == {"map": "cannot be judged"}
    assert not comparison.methods["good_enough"].any()


def test_like_effects_with_heavy_tails_and_one_mode_are_not_aligned():
    """Sorted draws would put each mean far from the mode, where by symmetry it is."""

    @bj.model
    def alike(y):
        bj.sample("y", dist.Normal(bj.sample("effects", dist.Cauchy().expand([2])), 6), obs=y)

    for seed in range(20):
        options = {"tolerance": (0.2, np.inf), "max_growth": 1, "seed": seed}
        comparison = bj.compare(alike(np.zeros(2)), "map", **options)
        assert not comparison.aligned and comparison.verdicts["map"] != BAD


def blend(weights, means, scales=1.0, y=POINTS[::10]):
    parts = dist.Normal(jnp.asarray(means), scales)
    return bj.sample(f"y{len(y)}", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=y)


def vector(name, *shape, loc=0.0):
    return bj.sample(name, dist.Normal(loc, 5).expand(shape))


def scalars():
    p = bj.sample("p", dist.Beta(2, 2))
    blend(jnp.stack([p, 1 - p]), [vector("mu_a"), vector("mu_b")], bj.sample("s", dist.Uniform()))


def beside_a_regression():
    means, slopes = vector("means", 2, 2), vector("slopes", 2)
    blend(np.ones(2) / 2, means @ np.array([1.0, 0.3]) + slopes @ np.array([1.0, 2]))


def chain():
    moves, means = bj.sample("moves", dist.Dirichlet(np.ones((3, 3)))), vector("means", 3)
    state = bj.sample("start", dist.Categorical(np.ones(3) / 3))
    for step, value in enumerate(POINTS[::50]):
        state = bj.sample(f"z{step}", dist.Categorical(moves[state]))
        bj.sample(f"y{step}", dist.Normal(means[state], 1), obs=value)


def among_many_pairs():
    """Too many axes of two to try every set of them."""
    shift = sum(vector(name, 2) @ np.array([1.0, 2]) for name in "abcdefgh")
    scales = [bj.sample(name, dist.Uniform(0.2, 0.4).expand([2])) for name in ("s", "t")]
    bj.sample("correlation", dist.LKJCholesky(2))
    weights = bj.sample("w", dist.Dirichlet(np.ones(2)))
    blend(weights, vector("means", 2) + shift / 20, scales[0] + scales[1])


def two_mixtures():
    blend(np.ones(2) / 2, vector("a", 2))
    blend(np.ones(2) / 2, vector("b", 2), y=POINTS[::7])


def background():
    blend(np.ones(3) / 3, vector("means", 3), np.array([0.01, 1, 1]))


def unlike_priors():
    blend(np.ones(2) / 2, vector("means", 2, loc=np.array([0, 1e-3])))


def like_groups():
    bj.sample("y", dist.Bernoulli(logits=vector("effects", 3)), obs=np.ones(3))


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (scalars, [({(("p",), None), (("mu_a", "mu_b"), None)}, 2)]),
        (beside_a_regression, [({(("means",), 0)}, 2)]),
        (chain, [({(("moves",), 0), (("moves",), 1), (("means",), 0)}, 3)]),
        (among_many_pairs, [({((name,), 0) for name in ("s", "t", "w", "means")}, 2)]),
        (two_mixtures, [({(("a",), 0)}, 2), ({(("b",), 0)}, 2)]),
        (background, [({(("means",), 0)}, 2)]),
        (unlike_priors, []),
        (like_groups, []),
    ],
)
def test_exactly_the_exchangeable_labels_are_found(model, expected):
    bound = target_of(bj.model(model)()).model
    points = 2 * np.random.default_rng(0).normal(size=(6, bound.layout.size))
    found = symmetries(bound, points, points[:1])
    assert [(set(own.slots), np.sum(own.groups >= 0)) for own in found] == expected


def test_a_large_model_shows_its_verdict_its_times_and_its_worst_rows():
    towns = [f"<b>{index}" for index in range(200)]

    @bj.model(coords={"town": towns})
    def rates(counts):
        with bj.plate("town", len(counts)):
            bj.sample("counts", dist.Poisson(bj.sample("rate", dist.Gamma(2, 1))), obs=counts)

    comparison = bj.compare(rates(np.where(np.arange(200) == 150, 1, 5000)), "map", seed=0)
    text, page = repr(comparison), comparison._repr_html_()
    assert text.startswith("MAP is not good enough: its estimate of rate[<b>150] is off by 0.5")
    assert text.split("`estimates` has all\n")[1].splitlines()[1].startswith("rate[<b>150]  map")
    assert len(text.splitlines()) < 45 and len(comparison.estimates) == 400
    assert page.index("not good enough") < page.index("run_s") < page.index("Estimates")
    assert "<b>" not in page and comparison.methods.loc["map", "element"] == "rate[<b>150]"
    assert comparison.judge(sites=["rate[<b>7]", "rate[<b>9]"]).verdicts == {"map": GOOD}
    worst, *_, errors = comparison.plot().axes
    assert worst.get_xlabel() == "rate[<b>150]"
    # The posterior is Gamma(3, 2), whose mode is 1 with a standard error of 1 / sqrt(2).
    places, heights = worst.lines[1].get_data()
    np.testing.assert_allclose(heights, stats.norm(1, 0.5**0.5).pdf(places), rtol=1e-4)
    share = comparison.methods.loc["map", "interval_error"] / 0.35
    assert errors.collections[0].get_offsets()[0, 1] == pytest.approx(share)


def test_a_discrete_site_is_drawn_in_bins_of_whole_numbers():
    axes = mixed(0).plot(sites=["z[70]"]).axes[0]
    heights, edges, _ = axes.patches[0].get_data()
    assert [*edges, *heights] == [0.5, 1.5, 1]


def test_comparisons_of_earlier_releases_are_measured_too():
    stored = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    assert stored.verdict in repr(stored) and stored.tolerance == (0.2, 0.35)
    assert set(stored.verdicts.values()) == {"cannot be judged"}  # Its chains are short.
    row, truth = stored.estimates.loc["p", "map"], stats.beta(31, 71)
    error = (0.3 - truth.mean()) / truth.std()
    assert abs(row["estimate_error"] - error) < 4 * row["estimate_mcse"]
