"""Cross-validation and pointwise log likelihoods, against closed forms and quadrature."""

import pickle
import tracemalloc

import arviz as az
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats
from scipy.special import logsumexp

import bayesjax as bj
from bayesjax import dist
from bayesjax.posterior.observations import Observations
from bayesjax.posterior.validation import target_of

rng = np.random.default_rng(5)
X = rng.normal(size=40)
Y = 1 + 2 * X + rng.normal(size=40)
ROWS = np.arange(40)


@bj.model
def conjugate(x, y=None):
    sd = jnp.sqrt(bj.sample("variance", dist.InverseGamma(2, 1)))
    b = bj.sample("b", dist.Normal(0, 10 * sd).expand([2]))
    bj.sample("y", dist.Normal(b[0] + b[1] * x, sd), obs=y)


def student(x, y, folds):
    """The predictive density of each row of `conjugate`, from the other folds."""
    design, found = np.column_stack([np.ones(len(x)), x]), np.empty(len(x))
    for fold in np.unique(folds):
        out = folds == fold
        own, seen = design[~out], y[~out]
        covariance = np.linalg.inv(own.T @ own + np.eye(2) / 100)
        mean = covariance @ own.T @ seen
        shape, rate = 2 + len(seen) / 2, 1 + seen @ (seen - own @ mean) / 2
        spread = rate / shape * (1 + np.sum(design[out] @ covariance * design[out], axis=1))
        found[out] = stats.t.logpdf(y[out], 2 * shape, design[out] @ mean, spread**0.5)
    return found


def gaussian(y, covariances, log_priors, folds):
    """The same for a Gaussian vector of mean zero, whose covariance is unknown on a grid."""
    found = np.empty(len(y))
    for fold in np.unique(folds):
        out = folds == fold
        own, across = covariances[:, ~out][:, :, ~out], covariances[:, out][:, :, ~out]
        inverse = np.linalg.inv(own)
        logs = log_priors - (np.linalg.slogdet(own)[1] + inverse @ y[~out] @ y[~out]) / 2
        variances = covariances[:, out, out] - np.sum(across @ inverse * across, axis=2)
        each = stats.norm.logpdf(y[out], across @ inverse @ y[~out], variances**0.5)
        found[out] = logsumexp(each + (logs - logsumexp(logs))[:, None], axis=0)
    return found


def agrees(result, exact, most=0.3):
    """In total, and in each row, whose error cannot much exceed the total's."""
    assert 0 < result.mcse < most
    assert abs(result.elpd - exact.sum()) < 4 * result.mcse
    assert np.abs(result.pointwise - exact).max() < 4 * result.mcse
    assert not result.warnings


def codes(result):
    return [finding.code for finding in result.findings]


@pytest.fixture(scope="module")
def fit():
    return bj.nuts(conjugate(X, Y), seed=0)


def test_loo_matches_the_closed_form_and_arviz(fit):
    result = bj.loo(fit)
    agrees(result, student(X, Y, ROWS))
    theirs = az.loo(fit.to_arviz(), pointwise=True, reff=1.0)
    np.testing.assert_allclose(result.pointwise, theirs.elpd_i, atol=2e-3)
    np.testing.assert_allclose(result.summary()["pareto_k"], theirs.pareto_k, atol=0.02)
    assert result.p == pytest.approx(theirs.p, abs=0.01)
    assert result.se == pytest.approx(np.sqrt(40 * result.pointwise.var(ddof=1)))


def test_monte_carlo_errors_are_honest():
    fits = [bj.nuts(conjugate(X, Y), seed=seed) for seed in range(16)]
    for method, folds in (bj.loo, ROWS), (lambda fit: bj.kfold(fit, ROWS % 4), ROWS % 4):
        results = list(map(method, fits))
        scores = np.array([(r.elpd - student(X, Y, folds).sum()) / r.mcse for r in results])
        assert stats.chi2.ppf(5e-4, 16) < scores @ scores < stats.chi2.isf(5e-4, 16)


@pytest.mark.parametrize(("x", "y"), [(0.0, 25.0), (30.0, 20.0)])
def test_an_influential_row_is_refitted_and_named(x, y):
    xs, ys = np.where(ROWS == 7, x, X), np.where(ROWS == 7, y, Y)
    fit = bj.nuts(conjugate(xs, ys), seed=1)
    result, exact = bj.loo(fit), student(xs, ys, ROWS)
    agrees(result, exact, 0.5)
    assert list(result.refitted) == [7] and "'y[7]'" in result.findings[0].text
    with pytest.warns(bj.InferenceWarning, match=r"'y\[7\]'.*refits=1"):
        assert abs(bj.loo(fit, refits=0).pointwise[7] - exact[7]) > 2
    result = bj.kfold(fit, 5)
    agrees(result, student(xs, ys, result.folds), 1.0)
    assert 7 in result.refitted


def test_a_fit_without_chains_is_corrected_and_refitted():
    ys = np.where(ROWS == 7, 10.0, Y)
    agrees(bj.loo(bj.laplace(conjugate(X, ys), seed=0)), student(X, ys, ROWS), 0.5)


def test_folds_share_one_program_and_depend_on_no_seed(fit, compilations):
    result = bj.kfold(conjugate(X, Y), seed=3)
    agrees(result, student(X, Y, result.folds))
    assert np.bincount(result.folds).tolist() == [4] * 10
    compilations.clear()
    np.testing.assert_array_equal(bj.kfold(fit).folds, result.folds)
    np.testing.assert_array_equal(bj.kfold(conjugate(X, Y), seed=3).pointwise, result.pointwise)
    bj.kfold(fit, ROWS // 4)
    assert not compilations


def test_results_go_into_arviz_and_pickle(fit):
    blind = bj.nuts(conjugate(np.roll(X, 1), Y), seed=0)
    for method in bj.loo, bj.kfold:
        results = {"blind": method(blind), "line": pickle.loads(pickle.dumps(method(fit)))}
        table = az.compare(results, round_to="none")
        assert list(table.index) == ["line", "blind"]
        assert table["elpd"]["line"] == results["line"].elpd
        assert f"{results['line'].elpd:.1f}" in str(results["line"])


GROUP = np.arange(48) // 4
GROUPED = 2 * rng.normal(size=12)[GROUP] + rng.normal(size=48)
SCALES = np.linspace(0.01, 10, 400)


def hierarchy(frame, centred):
    scale = bj.sample("scale", dist.HalfNormal(2))
    u = bj.sample("u", dist.Normal(0, scale if centred else 1).expand([12]))
    effects = u if centred else scale * u
    bj.sample("y", dist.Normal(effects[frame["group"].to_numpy()], 1), obs=frame["y"])


@pytest.mark.parametrize("centred", [True, False])
def test_whole_groups_are_predicted_from_their_population(centred):
    frame = pd.DataFrame({"group": GROUP, "y": GROUPED})
    covariances = np.eye(48) + SCALES[:, None, None] ** 2 * (GROUP[:, None] == GROUP)
    fit = bj.nuts(bj.model(hierarchy)(frame, centred), seed=0)
    for groups in "group", None:
        result = bj.kfold(fit, 4, groups)
        agrees(result, gaussian(GROUPED, covariances, -(SCALES**2) / 8, result.folds), 1.0)
        assert (frame.assign(f=result.folds).groupby("group").f.nunique() == 1).all() == bool(
            groups
        )


def test_rows_with_effects_of_their_own():
    def schools(y):
        u = bj.sample("u", dist.Normal(0, bj.sample("scale", dist.HalfNormal(2))).expand([8]))
        bj.sample("y", dist.Normal(u, 1), obs=y)

    y, covariances = GROUPED[::6], (1 + SCALES[:, None, None] ** 2) * np.eye(8)
    result = bj.loo(bj.nuts(bj.model(schools)(y), seed=0))
    agrees(result, gaussian(y, covariances, -(SCALES**2) / 8, np.arange(8)), 0.5)
    assert result.refitted.size


def test_a_gaussian_process_is_taken_apart():
    kernel, y = np.exp(-((X[:20, None] - X[:20]) ** 2)), np.sin(2 * X[:20]) + Y[20:] / 8

    def process(y):
        noise = bj.sample("noise", dist.HalfNormal(2))
        bj.sample("y", dist.MultivariateNormal(0, kernel + noise**2 * np.eye(20)), obs=y)

    noises = SCALES / 5
    grid = kernel + noises[:, None, None] ** 2 * np.eye(20), -(noises**2) / 8
    fit = bj.nuts(bj.model(process)(y), seed=0)
    agrees(bj.loo(fit), gaussian(y, *grid, np.arange(20)))
    result = bj.kfold(fit, 4)
    agrees(result, gaussian(y, *grid, result.folds))
    with pytest.raises(bj.ModelError, match="'y' is one joint draw"):
        fit.log_likelihood(y + 1)


TIMES = rng.exponential(2, size=30)
ENDED = TIMES < 3
TIMES = np.minimum(TIMES, 3)


def lifetimes(folds):
    shape, rate = (2 + (folds[:, None] != folds) @ a.astype(float) for a in (ENDED, TIMES))
    law = stats.lomax(shape, 0, rate)
    return np.where(ENDED, law.logpdf(TIMES), law.logsf(TIMES))


def censored(rate, t, ended):
    bj.sample("t", dist.RightCensoredDistribution(dist.Exponential(rate), ~ended), obs=t)


def by_factor(rate, t, ended):
    bj.factor("rest", ended * jnp.log(rate) - rate * t)


def by_masks(rate, t, ended):
    bj.sample("t", dist.Exponential(rate).mask(ended), obs=t)
    bj.factor("rest", jnp.where(ended, 0, -rate * t))


def padded(rate, t, ended):
    with handlers.mask(mask=np.arange(35) < 30):
        censored(rate, np.append(t, [np.nan] * 5), np.append(ended, [True] * 5))


@pytest.mark.parametrize("spelling", [censored, by_factor, by_masks, padded])
def test_each_lifetime_is_one_observation_however_it_is_written(spelling):
    def model(t, ended):
        spelling(bj.sample("rate", dist.Gamma(2, 2)), t, ended)

    factors = {"rest": "likelihood"} if spelling in (by_factor, by_masks) else {}
    fit = bj.nuts(bj.model(model, factors=factors)(TIMES, ENDED), seed=0)
    agrees(bj.loo(fit), lifetimes(np.arange(30)))
    result = bj.kfold(fit, 3)
    agrees(result, lifetimes(result.folds))
    rate, t, ended = fit.draws["rate"][..., None], TIMES[::-1] / 2, np.roll(ENDED, 1)
    found = sum(fit.log_likelihood(t, ended).values())[..., :30]
    np.testing.assert_allclose(found, ended * np.log(rate) - rate * t)


def test_summed_out_sites():
    @bj.model
    def mixture(y):
        share = bj.sample("share", dist.Beta(2, 2))
        with bj.plate("row", len(y)):
            bj.sample("y", dist.Normal(3.0 * bj.sample("z", dist.Bernoulli(share)), 1), obs=y)

    def logs(share, y):
        return np.log(share * stats.norm.pdf(y, 3) + (1 - share) * stats.norm.pdf(y))

    def exact(folds):
        grid = np.linspace(0, 1, 500)[1:-1, None]
        rest = np.log(grid * (1 - grid)) + logs(grid, Y) @ (folds[:, None] != folds)
        return logsumexp(rest + logs(grid, Y), axis=0) - logsumexp(rest, axis=0)

    fit = bj.nuts(mixture(Y), seed=0)
    agrees(bj.loo(fit), exact(ROWS))
    agrees(bj.kfold(fit, ROWS % 3), exact(ROWS % 3))
    share = fit.draws["share"][..., None]
    np.testing.assert_allclose(fit.log_likelihood()["y"], logs(share, Y))
    np.testing.assert_allclose(fit.log_likelihood(X[:5])["y"], logs(share, X[:5]))


def test_imputed_values_are_no_observations():
    @bj.model
    def imputing(y):
        mean, gaps = bj.sample("mean", dist.Normal(0, 10)), np.flatnonzero(np.isnan(y))
        filled = bj.sample("filled", dist.Normal().expand([len(gaps)]).mask(False))
        bj.sample("y", dist.Normal(mean, 2).to_event(0), obs=jnp.asarray(y).at[gaps].set(filled))

    result = bj.loo(bj.nuts(imputing(np.where(ROWS < 4, np.nan, Y)), seed=0))
    agrees(result, gaussian(Y[4:], 4 * np.eye(36)[None] + 100, np.zeros(1), ROWS[4:]))
    assert result.summary().index[0] == "y[4]"


def test_the_row_that_bounds_a_parameter_is_refitted():
    @bj.model
    def uniform(y):
        bj.sample("y", dist.Uniform(0, bj.sample("top", dist.LogNormal(1, 1))), obs=y)

    y, tops = np.array([0.3, 1.1, 0.7, 2.0, 0.9, 1.4]), np.linspace(1.4, 40, 100_000)
    without = stats.lognorm.pdf(tops, 1, scale=np.e) / tops**5
    with pytest.warns(bj.InferenceWarning, match="diverged"):
        result = bj.loo(bj.nuts(uniform(y), seed=0))
    assert list(result.refitted) == [3]
    assert abs(result.pointwise[3] - np.log(without @ ((tops > 2) / tops) / without.sum())) < (
        4 * result.mcse
    )


SHUFFLE = np.random.default_rng(0).permutation(39)
PANEL = np.random.default_rng(0).normal(size=(5, 30))


def lagged(y):
    bj.sample("y", dist.Normal(bj.sample("a", dist.Normal()) * np.exp(y[:-1]), 1), obs=y[1:])


def lagged_outside(before, y):
    bj.sample("y", dist.Normal(bj.sample("a", dist.Normal()) * before, 1), obs=y)


def scanned(y=None):
    a = bj.sample("a", dist.Normal())

    def step(last, value):
        return bj.sample("y", dist.Normal(a * last, 1), obs=value), None

    scan(step, 0.0, jnp.asarray(Y if y is None else y))


def lagged_factor(y):
    bj.factor("y", -((y[1:] - bj.sample("a", dist.Normal()) * y[:-1]) ** 2))


def lagged_standardised(y):
    lagged((y - y.mean()) / y.std())


def lagged_level(y):
    lagged_outside(y[:-1], np.diff(y))


def lagged_residuals(y):
    errors = y - bj.sample("b", dist.Normal())
    bj.sample("y", dist.Normal(bj.sample("a", dist.Normal()) * errors[:-1]), obs=errors[1:])


def lagged_column(table):
    lagged(table[:, 2])


def summed_factor(y):
    bj.factor("y", -jnp.sum((y - bj.sample("a", dist.Normal())) ** 2))


def one_class(y):
    mean = bj.sample("a", dist.Normal()) * bj.sample("z", dist.Bernoulli(0.5))
    bj.sample("y", dist.Normal(mean), obs=y)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (lagged, [Y], r"'y\[\d+\]' reads the observation 'y\["),
        (lagged, [(Y > 1) * 1.0], "reads the observation"),
        (lagged_outside, [Y[:-1], Y[1:]], "reads the observation"),
        *(
            (lagged_outside, pair, "reads the observation")
            for pair in [
                (np.sort(Y)[:-1], np.sort(Y)[1:]),  # It only grows.
                (Y[1:], Y[:-1]),  # The newest row is first.
                (Y[SHUFFLE], Y[SHUFFLE + 1]),
                (PANEL[:-1].ravel(), PANEL[1:].ravel()),  # A panel, by date.
                (Y.reshape(2, 20)[:, :-1], Y.reshape(2, 20)[:, 1:]),
                (np.round(9 * Y[:-1]), np.round(9 * Y[1:]).astype(int)),
            ]
        ),
        (lagged_standardised, [Y], "reads the observation"),
        (lagged_level, [Y], "reads the observation"),
        (lagged_residuals, [Y], "reads the observation"),
        (lagged_column, [np.outer(Y, range(8))], "reads the observation"),
        (scanned, [Y], "reads the observation"),
        (scanned, [], "reads the observation"),
        (lagged_factor, [Y], "reads the observation"),
        (summed_factor, [Y], "'y' has one log likelihood for all its data"),
        (one_class, [Y], "'y' share a discrete site"),
    ],
)
def test_rows_that_are_not_apart_are_refused_before_any_fit(
    function, arguments, message, monkeypatch
):
    monkeypatch.delattr("bayesjax.inference.validation.nuts")
    factors = {"y": "likelihood"} if "factor" in function.__name__ else {}
    with pytest.raises(bj.ModelError, match=message):
        bj.kfold(bj.model(function, factors=factors)(*arguments))


def hurdle(y):
    a = bj.sample("a", dist.Normal())
    bj.sample("some", dist.Bernoulli(logits=a), obs=y > 0)
    bj.sample("y", dist.LogNormal(a).mask(y > 0), obs=np.where(y > 0, y, 1.0))


def on_its_scale(y):
    bj.sample("y", dist.Normal(y.mean() + y.std() * bj.sample("a", dist.Normal()), 2), obs=y)


def waves(y):
    a = bj.sample("a", dist.Normal())
    for wave in range(1, len(y)):
        bj.sample(f"y{wave}", dist.Normal(a * y[wave - 1]), obs=y[wave])


def split(t, ended):
    rate = bj.sample("rate", dist.Gamma(2, 2))
    bj.sample("t", dist.Exponential(rate), obs=t[ended])
    bj.factor("rest", -rate * t[~ended])


def sorting(y, key):
    lagged_outside(1.0, ((y - y.mean()) / y.std())[np.argsort(key)])


def averaged(group, y):
    count = np.bincount(group)
    mean = bj.sample("a", dist.Normal())
    bj.sample("y", dist.Normal(mean, count**-0.5), obs=np.bincount(group, y) / count)


def observations_of(function, *arguments):
    factors = {"rest": "likelihood"} if function is split else {}
    model = target_of(bj.model(function, factors=factors)(*arguments)).model
    return Observations(model, np.full((1, 1, 1), 0.3), None)


@pytest.mark.parametrize(
    ("function", "arguments", "count"),
    [
        (lagged_outside, [X, Y[:20].repeat(2)], 40),
        (lagged_outside, [stats.rankdata(X), stats.rankdata(Y)], 40),
        (lagged_outside, [np.round(X, 1), np.round(Y / 2, 1)], 40),
        (on_its_scale, [Y], 40),
        (sorting, [Y, X], 40),
        (averaged, [ROWS % 8, Y], 8),
        (hurdle, [np.exp(Y) * (ROWS > 3)], 40),
        (split, [TIMES, np.arange(30) > 0], 30),
        (waves, [PANEL.reshape(15, 10)], 10),  # Each subject's series is one observation.
    ],
)
def test_rows_that_are_apart_are_counted_once(function, arguments, count):
    found = observations_of(function, *arguments)
    found.require_apart()
    assert found.size == count


def test_groups_follow_their_rows_when_the_model_sorts_or_splits_them():
    found = observations_of(sorting, Y[:32], X[:32]).by_observation("groups", ROWS[:32])
    np.testing.assert_array_equal(found, np.argsort(X[:32]))
    groups, order = np.arange(30) // 10, np.argsort(~ENDED, kind="stable")
    result = bj.kfold(
        bj.model(split, factors={"rest": "likelihood"})(TIMES, ENDED), 2 - groups, seed=0
    )
    np.testing.assert_array_equal(result.folds, 2 - groups[order])
    agrees(result, lifetimes(groups)[order])


def test_an_imputed_predictor_keeps_its_prior_when_its_row_is_left_out():
    @bj.model
    def model(x, y):
        filled = bj.sample("filled", dist.Normal().expand([4]).mask(False))
        x = jnp.asarray(x).at[:4].set(filled)
        bj.sample("x", dist.Normal(0, 1), obs=x)
        bj.sample("y", dist.Normal(bj.sample("a", dist.Normal(0, 10)) + x, 2), obs=y)

    known = ROWS >= 4
    result = bj.kfold(model(np.where(known, X, np.nan), Y), 4, seed=0)
    covariance = np.diag(5.0 - known)[None] + 100
    exact = gaussian(Y - known * X, covariance, np.zeros(1), result.folds)
    agrees(result, exact + known * stats.norm.logpdf(X))


def test_a_series_is_scored_one_step_ahead_or_left_out_whole():
    @bj.model
    def panel(y):
        a = bj.sample("a", dist.Normal())
        bj.sample("y", dist.Normal(a * y[:, :-1], 2), obs=y[:, 1:])

    y = Y.reshape(5, 8)
    fit = bj.nuts(panel(y), seed=0)
    with pytest.raises(bj.ModelError, match="reads the observation"):
        bj.loo(fit)
    before, after, exact = y[:, :-1], y[:, 1:], []
    for own in np.eye(5, dtype=bool):
        variance = 1 / (1 + np.sum(before[~own] ** 2) / 4)
        mean = variance * np.sum(before[~own] * after[~own]) / 4 * before[own]
        exact += [*stats.norm.logpdf(after[own], mean, np.sqrt(4 + variance * before[own] ** 2))]
    agrees(bj.kfold(fit, groups=np.arange(5)), np.concatenate(exact))
    fit = bj.laplace(bj.model(scanned)(Y[:30]), seed=0)
    expected = stats.norm.logpdf(Y[30:], fit.draws["a"][..., None] * Y[29:-1])
    np.testing.assert_allclose(fit.log_likelihood(Y)["y"][..., 30:], expected)


def test_a_mediator_is_left_out_with_its_row():
    @bj.model
    def mediated(m, y):
        b = bj.sample("b", dist.Normal(0, 10).expand([2]))
        bj.sample("m", dist.Normal(b[0], 1), obs=m)
        bj.sample("y", dist.Normal(b[1] * m, 1).to_event(1), obs=y)

    fit, prior = bj.nuts(mediated(X, Y), seed=0), np.zeros(1)
    first = gaussian(X, np.eye(40)[None] + 100, prior, ROWS)
    second = gaussian(Y, np.eye(40)[None] + 100 * np.outer(X, X), prior, ROWS)
    agrees(bj.loo(fit), first + second)
    agrees(bj.loo(fit, sites=["y"]), second)
    with pytest.raises(bj.ModelError, match=r"'y\[\d+\]' reads the observation 'm\["):
        bj.loo(fit, sites=["m"])


def test_new_rows_get_the_training_statistics_and_new_groups_their_population():
    @bj.model
    def model(x, group, count, y=None):
        b, scale = bj.sample("b", dist.Normal()), bj.sample("scale", dist.HalfNormal(1))
        u = bj.sample("u", dist.Normal(0, scale).expand([count]))
        response = None if y is None else (y - y.mean()) / y.std()
        bj.sample("y", dist.Normal(b * (x - x.mean()) + u[group], 1), obs=response)

    fit = bj.nuts(model(X, ROWS % 8, 8, Y), seed=0)
    x, group, y = np.array([3.0, 4, 5]), np.array([2, 0, 8]), np.array([5.0, 9, 2])
    found = fit.log_likelihood(x, group, 9, y)["y"]
    errors = (y - Y.mean()) / Y.std() - fit.draws["b"][..., None] * (x - X.mean())
    known = stats.norm.logpdf(errors[..., :2], fit.draws["u"][..., group[:2]])
    np.testing.assert_allclose(found[..., :2], known)
    gaps = np.exp(found[..., 2]) - stats.norm.pdf(
        errors[..., 2], 0, np.hypot(1, fit.draws["scale"])
    )
    assert abs(gaps.mean()) < 4 * gaps.std() / np.sqrt(gaps.size)
    with pytest.raises(bj.DataError, match="`y`"):
        fit.log_likelihood(x, group, 9)
    with pytest.raises(bj.DataError, match="'y'"):
        fit.log_likelihood(x, group, 9, np.array([1.0, np.nan, 2]))


def test_a_factor_without_a_label_is_a_prior_unless_it_has_data():
    @bj.model
    def model(y, censored):
        mean = bj.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
        bj.factor("extra", dist.Normal(mean, 10).log_prob(censored).sum())
        bj.sample("y", dist.Normal(mean, 2), obs=y)

    result = bj.loo(bj.nuts(model(Y, 0.0), seed=0))
    agrees(result, gaussian(Y, 4 * np.eye(40)[None] + 100, np.zeros(1), ROWS))
    assert codes(result) == ["factor_as_prior"]
    with pytest.raises(bj.ModelError, match="whether the factor 'extra' holds observations"):
        bj.kfold(model(Y, X))


def test_a_matrix_that_is_one_event_has_an_observation_in_each_element():
    @bj.model
    def model(y):
        normal = dist.Normal(bj.sample("mean", dist.Normal(0, 10)), 2)
        bj.sample("y", normal.expand(y.shape).to_event(2), obs=y)

    result = bj.loo(bj.nuts(model(Y.reshape(4, 10)), seed=0))
    agrees(result, gaussian(Y, 4 * np.eye(40)[None] + 100, np.zeros(1), ROWS))


def test_loo_streams():
    x = np.random.default_rng(0).normal(size=(2, 20_000))
    fit = bj.nuts(conjugate(x[0], x.sum(axis=0)), seed=0, draws=400)
    tracemalloc.start()
    result = bj.loo(fit)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1600 * 20_000 * 8 / 3
    assert abs(result.p - 3) < 4 * result.mcse < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 1}, "at least 2"),
        ({"folds": np.zeros(40)}, "one fold"),
        ({"groups": np.arange(7)}, r"shape \(7,\)"),
        ({"groups": [None] + ["a"] * 39}, "missing in row 0"),
        ({"folds": [(ROWS[:10], ROWS[10:])] * 2}, "one label for each row"),
        ({"groups": "city"}, "no column 'city'"),
        ({"folds": ROWS, "groups": ROWS}, "alone"),
        ({"sites": ["b"]}, "not an observed site"),
    ],
)
def test_bad_options(fit, options, message):
    with pytest.raises(bj.Error, match=message):
        bj.kfold(fit, **options)
