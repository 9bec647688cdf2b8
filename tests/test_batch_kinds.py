"""Batches of pandas objects, of hierarchies and of many coordinates are fitted together."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from scipy import optimize, special, stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.core import policy
from bayesjax.graph.evaluate import evaluate
from bayesjax.inference import batches
from tests.problems import (
    EFFECTS,
    ERRORS,
    assert_moments,
    exact_schools,
    schools,
    standard_schools,
    warned,
)

rng = np.random.default_rng(5)
LENGTHS = [24, 31, 40, 27, 36, 40]
FRAME = pd.DataFrame({"site": np.repeat(list("abcdef"), LENGTHS), "unused": np.nan})
FRAME["kind"] = pd.Categorical(rng.choice(["low", "high"], len(FRAME)), ["low", "high", "rare"])
FRAME.loc[30, "kind"] = "rare"  # in none of the examples that a batch looks at
FRAME["x"], FRAME["z"], FRAME["y"] = rng.normal(2, 0.5, (3, len(FRAME)))


@pytest.fixture
def alone(monkeypatch):
    """The data sets that were fitted one by one. A few are treated as if they were many."""
    monkeypatch.setattr("bayesjax.core.policy.repays_stacking", lambda *_, **__: True)
    found, fit = [], batches._Collection.alone
    monkeypatch.setattr(
        batches._Collection, "alone", lambda *args: found.extend(args[1]) or fit(*args)
    )
    return found


def assert_own_densities(batch, b):
    """All the data sets are in one group, where each has the density that it has alone."""
    (group,) = batch.groups
    for row, posterior in enumerate(batch):
        model = posterior.target().model
        terms = evaluate([term.elements for term in model.trace.terms], model.layout.point(b))
        with jax.enable_x64():
            found = group.template.member([array[row] for array in group.rows]).density(b)
        assert found == pytest.approx(sum(map(np.sum, terms)), rel=1e-12)


FEATURES = {  # and whether the model can be traced once, on stand-ins
    "columns": (lambda data, b: b[0] * data.x + b[1] * data["z"].to_numpy(), True),
    "matrix": (lambda data, b: data[["x", "z"]] @ b[:2], True),
    "index": (lambda data, b: b[data.kind] + b[data["kind"].cat.codes.values], True),
    "label": (lambda data, b: b[0] * (data.kind == "rare") + b[1], False),
    "standardised": (lambda data, b: b[0] * (data.x - data.x.mean()) / data.x.std(), False),
    "ranks": (lambda data, b: b[0] * np.log(data.x.rank()) / len(data), False),
}


@pytest.mark.parametrize("name", FEATURES)
def test_frames_of_several_lengths_make_one_group_with_their_own_densities(name, monkeypatch):
    feature, is_abstract = FEATURES[name]

    @bj.model
    def model(data):
        b = bj.sample("b", dist.Normal().expand([3]))
        bj.sample("y", dist.Normal(feature(data, b)), obs=data.y)

    bound, bind = [], bj.Batch._target
    monkeypatch.setattr(bj.Batch, "_target", lambda self, i: bound.append(i) or bind(self, i))
    batch, b = model.batch(FRAME.groupby("site")), np.array([0.3, -1.0, 2.0])
    assert (len(bound) <= 3) == is_abstract
    assert_own_densities(batch, b)


def test_series_that_do_not_line_up_and_categories_in_another_order_are_not_stacked():
    @bj.model
    def model(kind, y):
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal().expand([2]))[kind]), obs=y)

    kinds = [pd.Series(pd.Categorical(["p", "q"], ["p", "q"])) for _ in range(6)]
    ys = [pd.Series([2.0, 4.0 + k]) for k in range(6)]
    failures = model.batch(kinds, [ys[0], ys[1][::-1], *ys[2:]]).failures
    assert list(failures) == [1] and "different pandas indexes" in failures[1]
    kinds[1] = kinds[1].cat.reorder_categories(["q", "p"])
    assert_own_densities(model.batch(kinds, ys), np.array([0.3, -1.0]))


def test_long_data_sets_are_sampled_through_their_sufficient_statistics(monkeypatch, alone):
    @bj.model
    def level(y):
        bj.sample("y", dist.Normal(bj.sample("mu", dist.Normal())), obs=y)

    seen, run = [], batches.in_step
    monkeypatch.setattr(batches, "in_step", lambda c, **k: seen.append(c.group) or run(c, **k))
    rng = np.random.default_rng(0)
    ys = [rng.normal(k, 1, 5000 + k) for k in range(3)]
    fits = bj.nuts(level.batch(ys), seed=0)
    assert seen and not any(group.is_abstract for group in seen) and not alone
    for y, draws in zip(ys, fits.draws["mu"]):
        assert_moments(draws, y.sum() / (len(y) + 1), (len(y) + 1) ** -0.5)


@pytest.mark.parametrize(("verb", "model"), [(bj.laplace, standard_schools), (bj.nuts, schools)])
def test_eight_schools_match_quadrature(verb, model, alone):
    orders = [np.roll(np.arange(8), k) for k in range(4)]
    fits = verb(bj.model(model).batch(EFFECTS[orders], ERRORS[orders]), seed=0)
    assert fits.ok.all() and len(alone) <= (verb is bj.nuts)
    exact = exact_schools()
    for order, fit in zip(orders, fits):
        assert_moments(fit.draws["tau"], *exact["tau"])
        assert_moments(fit.draws["theta"], *(a[order] for a in exact["theta"]))
    fit = pickle.loads(pickle.dumps(fits))[next(k for k in range(4) if k not in alone)]
    assert fit.predict()["y"].shape[2:] == (8,) and fit.findings and not fit.warnings
    if verb is bj.nuts:
        assert_moments(bj.nuts(fit, draws=1000).draws["tau"][:, 1000:], *exact["tau"])


@bj.model
def counts(group, y):
    scale = bj.sample("scale", dist.LogNormal(-0.5, 0.5))
    effect = bj.sample("effect", dist.Normal(1.0, scale).expand([5]))
    bj.sample("y", dist.Poisson(bj.deterministic("rate", jnp.exp(effect[group]))), obs=y)


GROUPS = [rng.integers(5, size=n) for n in LENGTHS[:3]]
COUNTS = [rng.poisson(np.exp(rng.normal(1, 0.7, 5))[group]) for group in GROUPS]


def test_effects_that_are_not_gaussian_match_quadrature(alone):
    fits = bj.laplace(counts.batch(GROUPS, COUNTS), seed=0)
    assert fits.ok.all() and not alone
    scale, effect = np.linspace(0.02, 5, 250)[:, None, None], np.linspace(-6, 6, 601)
    for group, y, fit in zip(GROUPS, COUNTS, fits):
        events, rows = (np.bincount(group, own, 5)[:, None] for own in (y, None))
        joint = stats.norm(1, scale).pdf(effect) * np.exp(events * effect - rows * np.exp(effect))
        weights = stats.lognorm(0.5, scale=np.exp(-0.5)).pdf(scale.ravel()) * joint.sum(2).prod(1)
        given = [(joint * effect**power).sum(2) / joint.sum(2) for power in (1, 2)]
        for name, moments in [("scale", [scale.ravel(), scale.ravel() ** 2]), ("effect", given)]:
            first, second = (weights @ own / weights.sum() for own in moments)
            assert_moments(fit.draws[name], first, np.sqrt(second - first**2))
        assert fit.draws["rate"].shape == (1, 4000, len(y)) and fit.integrated == ("effect",)


def test_an_effect_that_the_data_bound_on_one_side_warns_as_in_a_single_fit(alone):
    @bj.model
    def counts(y):
        u = bj.sample("u", dist.Normal(1, bj.sample("s", dist.LogNormal(0.5, 0.7))).expand([6]))
        bj.sample("y", dist.Poisson(8 * jnp.exp(u)), obs=y)

    with pytest.warns(bj.InferenceWarning):
        fits = bj.laplace(counts.batch([[20, 31, 9, 44, 15, 27], [0, 0, 3, 900, 40, 2000]]), seed=0)
    assert alone == [1] and not fits[0].warnings and "skewed_effect" in warned(fits[1])


def test_marginal_modes_are_those_of_single_fits(alone):
    batch = bj.marginalize(counts.batch(GROUPS, COUNTS))
    modes = bj.find_map(batch, seed=0)
    assert modes.ok.all() and not alone
    for mode, posterior in zip(pickle.loads(pickle.dumps(modes)), batch):
        single = bj.find_map(posterior, seed=0)
        assert mode.log_density == pytest.approx(single.log_density, abs=1e-6)
        pd.testing.assert_frame_equal(mode.summary(), single.summary(), rtol=2e-3)
        assert mode.integrated == single.integrated


def test_correlated_effects_integrate_exactly_and_a_boundary_is_left_to_a_single_fit(alone):
    prior = np.array([[1.0, 0.0], [0.6, 0.8]])

    @bj.model
    def slopes(group, x, y):
        scale = bj.sample("scale", dist.ImproperUniform(dist.constraints.positive, (), ()))
        u = bj.sample("u", dist.MultivariateNormal(scale_tril=scale * prior).expand([6]))
        bj.sample("y", dist.Normal(u[group, 0] + u[group, 1] * x), obs=y)

    rng = np.random.default_rng(0)
    group, xs = np.arange(30) % 6, rng.normal(size=(3, 30))
    ys = (rng.normal(size=(3, 6))[:, group] * (1 + xs) + rng.normal(size=(3, 30))) * [[2], [0], [3]]
    with pytest.warns(bj.InferenceWarning, match="boundary"):
        modes = bj.find_map(bj.marginalize(slopes.batch(bj.shared(group), xs, ys)), seed=0)
    assert alone == [1] and warned(modes[1]) == {"boundary_mode"}
    for row in (0, 2):
        design = np.column_stack([np.ones(30), xs[row]]) @ prior
        shape = design @ design.T * (group == group[:, None])
        best = optimize.minimize_scalar(
            lambda s, y=ys[row], k=shape: (
                -stats.multivariate_normal.logpdf(y, cov=s**2 * k + np.eye(30))
            ),
            bounds=(0.1, 20),
        )
        assert modes.params["scale"][row] == pytest.approx(best.x, rel=1e-4)
        assert modes.log_density[row] == pytest.approx(-best.fun)


def test_a_joint_mode_draws_the_warning_of_a_single_fit(alone):
    batch = bj.model(standard_schools).batch(np.stack([EFFECTS, 2 * EFFECTS]), bj.shared(ERRORS))
    with pytest.warns(bj.InferenceWarning, match="joint mode"):
        modes = bj.find_map(batch, jacobian=True, seed=0)
        singles = [bj.find_map(posterior, jacobian=True, seed=0) for posterior in batch]
    assert not alone and [mode.warnings for mode in modes] == [mode.warnings for mode in singles]


@bj.model
def wide(x, y):
    beta = bj.sample("beta", dist.Normal().expand([x.shape[1]]))
    bj.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def test_many_coordinates_match_closed_forms(alone):
    rng = np.random.default_rng(0)
    xs = [rng.normal(size=(rows, 130)) / 20 for rows in (150, 170, 160, 155)]
    ys = [rng.integers(2, size=len(x)) for x in xs]
    batch = wide.batch(xs, ys)
    modes, fits = bj.find_map(batch, seed=0), bj.laplace(batch, seed=0)
    assert modes.ok.all() and fits.ok.all() and not alone
    for x, y, mode, fit in zip(xs, ys, modes, fits):
        beta = mode.params["beta"]
        chances = special.expit(x @ beta)
        np.testing.assert_allclose(x.T @ (y - chances), beta, atol=1e-8)
        covariance = np.linalg.inv(x.T * chances * (1 - chances) @ x + np.eye(130))
        np.testing.assert_allclose(mode.standard_errors["beta"] ** 2, covariance.diagonal(), 1e-5)
        np.testing.assert_allclose(fit.covariance, covariance, atol=1e-5)


def test_data_sets_that_are_sampled_alone_share_their_code(compilations):
    @bj.model
    def model(y):
        b = bj.sample("b", dist.Normal().expand([120]))  # too many for a common warm-up
        bj.sample("y", dist.StudentT(9, b[0]), obs=y)

    rng = np.random.default_rng(0)
    ys = [rng.normal(size=rows) for rows in (20, 23, 26)]
    bj.nuts(model.batch(ys[::2]), seed=0)
    compilations.clear()
    fits = bj.nuts(model.batch(ys), seed=0)
    assert not compilations
    grid = np.linspace(-3, 3, 601)
    weights = special.softmax(stats.t.logpdf(ys[1][:, None] - grid, 9).sum(axis=0) - grid**2 / 2)
    mean = weights @ grid
    assert_moments(fits[1].draws["b"][..., 0], mean, np.sqrt(weights @ (grid - mean) ** 2))


def test_a_borrowed_density_has_the_metric_of_a_single_fit():
    batch = wide.batch([rng.normal(size=(n, 120)) for n in (90, 99)], [np.ones(90), np.ones(99)])
    own = batch[0].target().model
    assert policy.dense_metric(own.density)
    assert policy.dense_metric(batch.groups[0].lent(0, own).density)


def test_lengths_are_divided_only_where_the_padding_costs_more_than_compiling():
    lengths = np.arange(500, 1500, 5)
    assert not policy.length_cuts(lengths, 1e4, False) + policy.length_cuts(lengths, 1e5, True)
    parts = np.split(lengths, policy.length_cuts(lengths, 2e6, False))
    assert len(parts) <= 20 and sum(len(part) * part[-1] for part in parts) < 1.05 * lengths.sum()


@pytest.mark.parametrize("feature", [jnp.log, np.log])  # traced once, and for each data set
def test_ranges_of_lengths_keep_their_own_data_sets(feature, monkeypatch):
    @bj.model
    def model(data):
        mean = bj.deterministic("mean", bj.sample("b", dist.Normal()) * feature(data.x.values))
        bj.sample("y", dist.Normal(mean), obs=data.y)

    seen, run = [], batches._modes
    monkeypatch.setattr(batches, "_modes", lambda c, **k: seen.append(c.group) or run(c, **k))
    monkeypatch.setattr(policy, "length_cuts", lambda own, *_: [1, 3] * (len(own) == 6))
    modes = bj.find_map(model.batch(FRAME.groupby("site")), seed=0)
    assert [list(group.lengths) for group in seen] == [[24], [31, 27], [40, 36, 40]]
    for site, rows in FRAME.groupby("site"):
        x = np.log(rows.x.to_numpy())
        np.testing.assert_allclose(modes[site].params["mean"], x * (x @ rows.y) / (x @ x + 1))


def test_a_density_that_is_undefined_among_the_draws_warns_as_in_a_single_fit():
    @bj.model
    def model(y):
        b = bj.sample("b", dist.Normal())
        bj.sample("y", dist.Normal(b + 1e-9 * jnp.sqrt(b + 1.25)), obs=y)

    with pytest.warns(bj.InferenceWarning, match="density is NaN"):
        assert list(bj.laplace(model.batch([0.0, 4.0]), seed=0).status) == ["warned", "ok"]


def test_a_warning_of_tracing_is_recorded_for_each_data_set():
    @bj.model
    def model(y):
        jitter = jax.random.normal(numpyro.prng_key())
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal()) + jitter), obs=y)

    assert list(model.batch([np.ones(3), np.ones(4)]).findings) == [0, 1]


def test_a_gradient_that_only_the_padding_spoils_fails_no_data_set():
    @bj.model
    def drift(t, y):
        moves = bj.sample("speed", dist.Normal()) * jnp.sqrt(jnp.diff(t))
        bj.sample("y", dist.Normal(moves), obs=y[1:])

    modes = bj.find_map(drift.batch([np.arange(3.0), np.arange(4.0)], [np.ones(3), np.ones(4)]))
    np.testing.assert_allclose(modes.params["speed"], [2 / 3, 3 / 4])
