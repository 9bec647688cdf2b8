"""A prediction is right, or refused by name. Most tests compare each draw with its closed form."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan

import bayesjax as bj
from bayesjax import dist, sample
from bayesjax.posterior.draws import at_draws
from bayesjax.prediction import training
from bayesjax.results.predictions import from_draws
from tests.problems import assert_moments, flat

N = dist.Normal
_rng = np.random.default_rng(3)
X, Y, NEW = _rng.normal(10, 2, 40), _rng.normal(size=40), np.array([14.0, 9.3, 3])
G = np.arange(40) % 4
LABELS = np.array(["oak", "elm", "yew", "ash"])


class Draws:
    """Stands in for a fit. Predictions are functions of the draws, so any draws will test them,
    and these need no compiled density."""

    def __init__(self, model, *args, factors=None, count=300, **kwargs):
        self.posterior = bj.model(model, factors=factors)(*args, **kwargs)
        rng, trace = np.random.default_rng(0), self.posterior.target().model.trace
        size = len(self.posterior.coordinates)
        positions = self.posterior.target().model.variables_at(rng.normal(0, 0.7, (1, count, size)))
        self.draws = at_draws({site.name: site.value for site in trace.latents}, positions, "")
        for site in trace.discretes:
            self.draws[site.name] = rng.integers(2, size=(1, count, *site.value.shape))

    def __getitem__(self, name):
        return self.draws[name] if self.draws[name].ndim > 2 else self.draws[name][..., None]

    def predict(self, *args, sites=None, **kwargs):
        seed = np.random.SeedSequence(0)
        return from_draws(self.posterior.target().model, self.draws, (args, kwargs), seed, sites)


def observe(mean, y):
    """With no noise, so that a draw of `y` shows its mean."""
    sample("y", dist.Delta(mean), obs=y)


def assert_close(found, expected):
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=1e-6)
    assert found.shape[2:] == np.shape(expected)[2:]


def regression(feature):
    def model(x, y=None):
        observe(sample("a", N()) + sample("b", N()) * feature(x), y)

    return model


ROW_WISE = {
    "numpy": lambda x: np.log(x) + np.where(x > 10, 1, 0),
    "len": lambda x: x * np.ones(len(x)),
    "own positions": lambda x: np.column_stack([x, -x])[np.arange(len(x)), (x > 10) * 1],
    "jax": lambda x: jnp.stack([x, x**2], 1)[jnp.arange(len(x)), 1],
    "loop": lambda x: np.array([max(value, 9.5) for value in x]),
    "vmap": lambda x: jax.vmap(jnp.sin)(x),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_models_predict_any_number_of_rows(name):
    fit = Draws(regression(ROW_WISE[name]), X, Y)
    for new in (NEW, NEW[:1], X[::-1] + 1, X[:7], np.append(X, NEW)):
        with jax.enable_x64():
            feature = np.asarray(ROW_WISE[name](new))
        assert_close(fit.predict(new)["y"], fit["a"] + fit["b"] * feature)


# Each as a function of the rows, and of those from which its statistics come.
RECOVERED = {
    "centred": lambda x, of: x - of.mean(),
    "standardised": lambda x, of: (x - np.mean(of)) / np.std(of, ddof=1),
    "range": lambda x, of: (x - of.min()) / np.ptp(of),
    "median": lambda x, of: x - np.median(of),
    "first": lambda x, of: x - of[0],
    "whole years": lambda x, of: x.astype(int) - of.astype(int).min(),
    "length": lambda x, of: x / len(of),
    "jax": lambda x, of: jnp.tanh((x - jnp.mean(of)) / jnp.std(of)),
    "jax knot": lambda x, of: jnp.maximum(jnp.asarray(x) - np.quantile(of, 0.3), 0),
}


@pytest.mark.parametrize("name", RECOVERED)
def test_statistics_of_the_rows_keep_their_training_values(name):
    fit = Draws(regression(lambda x: RECOVERED[name](x, x)), X, Y)
    for new in (NEW, NEW[:1], X + 3, np.append(X, NEW)):
        with jax.enable_x64():
            feature = np.asarray(RECOVERED[name](new, X))
        assert_close(fit.predict(new)["y"], fit["a"] + fit["b"] * feature)


LOST = {
    "ranks": lambda x: np.argsort(np.argsort(x)) / 10,
    "mean ranks": lambda x: pd.Series(x).rank(pct=True).to_numpy(),
    "knot": lambda x: np.maximum(x - np.quantile(x, 0.3), 0),
    "boundary": lambda x: np.sin(3 * x / np.abs(x).max()),
    "winsorised": lambda x: np.clip(x, *np.quantile(x, [0.1, 0.9])),
    "bins": lambda x: pd.cut(x, 4, labels=False),
}


@pytest.mark.parametrize("name", LOST)
def test_statistics_that_cannot_be_recovered_are_refused(name):
    fit = Draws(regression(LOST[name]), X, Y)
    for new in (np.array([17.0, 18, 30]), X * 1.5, np.append(X, [10, 18, 30])):
        with pytest.raises(bj.DataError, match=r"'y'.*`x`"):
            fit.predict(new)


def test_a_design_matrix_with_powers_and_a_summary_is_restored():
    def design(x, of):
        z = (x - of.mean(0)) / of.std(0)
        return np.column_stack([np.ones(len(x)), z, z[:, 0] ** 2, z[:, 0] * z[:, 1]])

    def model(x, y=None):
        b = sample("b", N().expand([5]))
        bj.deterministic("slope", b[1] / x[:, 0].std())
        sample("y", dist.Poisson(bj.deterministic("rate", jnp.exp(design(x, x) @ b / 9))), obs=y)

    x, new = np.column_stack([X, Y]), np.array([[14.0, 1], [9, -2]])
    fit = Draws(model, x, G)
    found, rate = fit.predict(new), np.exp(fit["b"] @ design(new, x).T / 9)
    assert_close(found["rate"], rate)
    assert_close(found["slope"], fit["b"][..., 1] / X.std())
    assert_moments((found["y"] - rate) / rate**0.5, 0, 1, 100)


def test_a_basis_for_a_gaussian_process_keeps_its_boundary():
    from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential

    def model(x, y=None, of=None):
        of = x if of is None else of
        boundary, length = (
            1.5 * float(np.abs(of - of.mean()).max()),
            sample("length", dist.LogNormal()),
        )
        observe(hsgp_squared_exponential(x - of.mean(), 1.0, length, boundary, 6), y)

    fit = Draws(model, X, Y, count=2)
    point = {name: value[0, 1] for name, value in fit.draws.items()}
    with jax.enable_x64():
        sites = handlers.trace(handlers.substitute(model, point)).get_trace(NEW, NEW, X)
    np.testing.assert_allclose(fit.predict(NEW)["y"][0, 1], sites["y"]["fn"].v, atol=1e-9)


def test_masked_training_rows_do_not_stop_new_ones():
    def model(x, y=None):
        b = sample("b", N())
        with handlers.mask(mask=~np.isnan(x)):
            observe(b * (x - np.nanmean(x)), y)

    fit = Draws(model, np.append(np.nan, X[1:]), Y, count=2)
    assert_close(fit.predict(NEW)["y"], fit["b"] * (NEW - X[1:].mean()))


def test_the_columns_of_a_matrix_are_never_taken_for_rows():
    def model(x, y=None):
        observe(x @ sample("b", N().expand([x.shape[1]])), y)

    x = X[:9].reshape(3, 3)
    fit = Draws(model, x, Y[:3], count=2)
    assert_close(fit.predict(x + 1)["y"], fit["b"] @ (x + 1).T)
    fit = Draws(model, X.reshape(10, 4), Y[:10], count=2)
    for shape, words in [
        ((2, 3), "fitted columns"),
        ((2, 5), "fitted columns"),
        ((0, 4), "no rows"),
    ]:
        with pytest.raises(bj.DataError, match=words):
            fit.predict(np.ones(shape))


def test_a_total_is_that_of_the_new_rows_or_is_refused():
    def model(x, centre, y=None):
        mean = sample("b", N()) * (x - centre * x.mean())
        bj.deterministic("total", mean.sum())
        observe(mean, y)

    fit = Draws(model, X, False, Y)
    assert_close(fit.predict(NEW, False)["total"][..., None], fit["b"] * NEW.sum())
    fit = Draws(model, X, True, Y)
    with pytest.raises(bj.DataError, match="'total' sums up"):
        fit.predict(NEW, True)
    assert_close(fit.predict(NEW, True, sites=["y"])["y"], fit["b"] * (NEW - X.mean()))


def test_observations_that_are_totals_are_those_of_the_new_rows():
    def model(x, g, y=None):
        observe(sample("b", N()) * np.bincount(g, x, 4), y)

    fit = Draws(model, X, G, Y[:4])
    assert_close(fit.predict(NEW, G[:3])["y"], fit["b"] * np.append(NEW, 0))


@dataclasses.dataclass
class Record:
    x: object


class Plain:
    def __init__(self, x):
        self.x = x


def arrow(x):
    return pytest.importorskip("pyarrow").table({"x": x})


def polars(x):
    return pytest.importorskip("polars").DataFrame({"x": x})


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (lambda x: pd.DataFrame({"x": x, "note": "a"}), lambda d: d["x"]),
        (pd.Series, lambda d: d),
        (arrow, lambda d: d["x"].to_numpy()),
        (pd.Index, lambda d: d.to_numpy()),
        (polars, lambda d: d["x"].to_numpy()),
        (lambda x: {"x": x}, lambda d: d["x"]),
        (lambda x: [float(v) for v in x], np.asarray),
        (Record, lambda d: d.x),
        (Plain, lambda d: d.x),
        (lambda x: np.stack([x, x]), lambda d: d[1]),
    ],
)
def test_centring_is_found_in_any_container(wrap, read):
    fit = Draws(regression(lambda d: np.asarray(read(d) - read(d).mean())), wrap(X), Y)
    for new in (NEW, X + 1):
        assert_close(fit.predict(wrap(new))["y"], fit["a"] + fit["b"] * (new - X.mean()))


def test_one_number_or_a_count_of_rows_stands_for_what_it_did():
    def model(x, z, n, y=None):
        b = sample("b", N())
        with bj.plate("row", n):
            observe(b * (x - np.mean(x)) + z, y)

    fit = Draws(model, X, Y, 40, Y)
    assert_close(fit.predict(14.0, NEW, 3)["y"], fit["b"] * (14 - X.mean()) + NEW)
    assert_close(fit.predict(X + 1, Y, 40)["y"], fit["b"] * (X + 1 - X.mean()) + Y)


CODERS = {
    "unique": (lambda g: np.unique(g, return_inverse=True)[1], np.array),
    "list": (lambda g: np.array([sorted(set(g)).index(label) for label in g]), list),
    "factorize": (lambda g: pd.factorize(g)[0], pd.Series),
    "category": (lambda g: g.astype("category").cat.codes.to_numpy(), pd.Series),
}


@pytest.mark.parametrize("rows", [40, 4000])
@pytest.mark.parametrize("name", CODERS)
def test_labels_that_the_model_codes_keep_their_codes(name, rows):
    code, wrap = CODERS[name]

    def model(g, y=None):
        codes = code(g)
        with bj.plate("group", codes.max() + 1):
            u = sample("u", N())
        observe(u[codes], y)

    labels = LABELS[np.arange(rows) % 4].tolist()
    labels[13] = "fir"  # in one row only
    fit, codes = Draws(model, wrap(labels), np.zeros(rows)), dict(zip(labels, code(wrap(labels))))
    for new in (["yew", "elm"], ["fir"], ["ash", "yew", "oak", "elm", "fir"]):
        assert_close(fit.predict(wrap(new))["y"], fit["u"][..., [codes[label] for label in new]])
    found = fit.predict(wrap(["zelkova", "oak"]))["y"]
    assert_close(found[..., 1], fit["u"][..., codes["oak"]])
    assert_moments(found[..., 0], 0, 1, 100)
    if name != "factorize":
        with pytest.raises(bj.DataError, match=r"'y'.*`g`"):
            fit.predict(wrap(["beech", "oak"]))


def test_dummy_columns_that_the_model_makes_keep_their_order():
    def model(g, y=None):
        observe(pd.get_dummies(g).to_numpy(float) @ sample("u", N().expand([4])), y)

    fit = Draws(model, pd.Series(LABELS[G]), Y)
    assert_close(fit.predict(pd.Series(["yew", "elm"]))["y"], fit["u"][..., [3, 1]])
    with pytest.raises(bj.DataError, match="`g`"):
        fit.predict(pd.Series(["yew", "elm", "fir", "oak"]))


def assert_fresh(found, old):
    """That draws are standard normal and unrelated to the fitted ones."""
    assert_moments(found, 0, 1, 100)
    assert abs(np.mean(found * old[..., : found.shape[-1]])) < 4.5 / found.size**0.5


@pytest.mark.parametrize("size", ["plate", "expand", "written in"])
def test_new_rows_draw_their_own_latents(size):
    def model(x, g, y=None):
        if size == "plate":
            with bj.plate("row", len(x)):
                noise = sample("noise", N())
        else:
            noise = sample("noise", N().expand([len(x) if size == "expand" else 40]))
        observe(sample("u", N().expand([4]))[g] + x + noise, y)

    fit = Draws(model, X, G, Y)
    for rows in (40,) if size == "written in" else (3, 40):
        x, g = X[:rows] + 1, G[:rows]
        assert_fresh(fit.predict(x, g)["y"] - x - fit["u"][..., g], fit["noise"])
    # An unchanged column that tells the rows apart shows that these are the same units.
    assert_close(fit.predict(X, 3 - G)["y"], fit["u"][..., 3 - G] + X + fit["noise"])


@pytest.mark.parametrize("rows", [40, 2000])
def test_new_rows_never_inherit_imputations(rows):
    def model(x, y=None):
        gaps = np.flatnonzero(np.isnan(x))
        observe(jnp.asarray(x).at[gaps].set(sample("fill", N().expand([len(gaps)]))), y)

    x = np.resize(X, rows)
    x[[3, 17]] = np.nan
    fit = Draws(model, x, np.zeros(rows))
    for new in ([np.nan, 1, np.nan], [np.nan, 2], np.roll(x, -3)):
        assert_fresh(fit.predict(np.array(new))["y"][..., :1], fit["fill"])
    assert_close(fit.predict(NEW)["y"], NEW[None, None])
    appended = fit.predict(np.append(x, np.nan))["y"]
    assert_close(appended[..., [3, 17]], fit["fill"])
    assert_fresh(appended[..., -1:], fit["fill"])


@pytest.mark.parametrize("form", ["numbers given", "size written in", "concatenated"])
def test_imputations_that_the_rows_do_not_size_are_refused(form):
    def model(x, gaps, y=None):
        fill = sample("fill", N().expand([2]))
        if form == "concatenated":
            observe(jnp.concatenate([x, fill]), y)
        else:
            rows = gaps if form == "numbers given" else np.flatnonzero(x == 0)
            observe(jnp.asarray(x).at[rows].set(fill), y)

    x = X[2:] if form == "concatenated" else np.append([0, 0], X[2:])
    fit = Draws(model, x, np.array([0, 1]), Y, count=2)
    for new, gaps in [(2 * x, [0, 1]), (np.roll(x, 1), [1, 2]), (np.array([3.0, 0, 0]), [1, 2])]:
        with pytest.raises(bj.DataError, match=r"'fill'|`x`"):
            fit.predict(new, np.array(gaps))


def test_gaps_under_an_improper_prior_stop_only_rows_that_have_gaps():
    def model(x, y=None):
        gaps = np.flatnonzero(np.isnan(x))
        x = jnp.asarray(x).at[gaps].set(sample("fill", N().expand([len(gaps)]).mask(False)))
        sample("x", N(), obs=x)
        observe(sample("b", flat()) * x, y)

    fit = Draws(model, np.append(np.nan, X[1:]), Y)
    assert_close(fit.predict(NEW)["y"], fit["b"] * NEW)
    with pytest.raises(bj.ModelError, match="'fill' has an improper prior"):
        fit.predict(np.array([1, np.nan]))


def test_a_gap_that_a_comparison_would_hide_is_refused():
    with pytest.raises(bj.DataError, match=r"'y' through a comparison.*`x` in row 1"):
        Draws(regression(lambda x: 1.0 * (x > 10)), X, Y).predict(np.array([1, np.nan]))


def test_a_predictor_that_is_also_observed_keeps_its_mean():
    def model(x, z, y=None):
        sample("x", N(10, 2), obs=x)
        observe(sample("b", N()) * (x - x.mean()) + z, y)

    fit = Draws(model, X, G, Y)
    assert_close(fit.predict(X + 1, G)["y"], fit["b"] * (X + 1 - X.mean()) + G)


@pytest.mark.parametrize("arrange", [np.sort, lambda x: np.concatenate([x, -x])])
def test_a_model_may_sort_or_stack_its_rows(arrange):
    fit = Draws(regression(arrange), X, arrange(Y))
    assert_close(fit.predict(NEW)["y"], fit["a"] + fit["b"] * arrange(NEW))


@pytest.mark.parametrize("groups", [4, 90])
def test_a_table_of_groups_is_not_taken_for_rows(groups):
    def model(g, size, centre, y=None):
        u = sample("u", N().expand([len(size)]))
        observe((u + size - centre * size.mean())[g], y)

    size = np.linspace(0, 1, groups)
    fit = Draws(model, G, size, False, Y)
    for g in (G, G[:3]):
        assert_close(fit.predict(g, size + 1, False)["y"], fit["u"][..., g] + size[g] + 1)
    with pytest.raises(bj.DataError, match=r"'y'.*`size`"):
        Draws(model, G, size, True, Y).predict(G[:3], size + 1, True)


def test_new_rows_may_look_up_a_shorter_table():
    def model(item, price, centre, y=None):
        observe(sample("b", N()) * (price - centre * price.mean())[item], y)

    fit = Draws(model, G, X[:4], False, Y, count=2)
    assert_close(fit.predict(np.array([1, 0, 1]), NEW[:2], False)["y"], fit["b"] * NEW[[1, 0, 1]])
    with pytest.raises(bj.DataError, match=r"'y'.*`price`"):
        Draws(model, G, X[:4], True, Y, count=2).predict(np.array([1, 0, 1]), NEW[:2], True)


def test_centring_is_found_behind_an_indicator_that_is_mostly_off():
    def model(x, y=None):
        observe(sample("on", dist.Bernoulli(0.5)) * sample("b", N()) * (x - x.mean()), y)

    fit = Draws(model, X, Y)
    fit.draws["on"] = 1 * (np.arange(300) == 7)[None]
    assert_close(fit.predict(NEW)["y"], fit["on"] * fit["b"] * (NEW - X.mean()))


def assert_unrelated(found, classes):
    assert np.mean(np.round(found) == classes) == pytest.approx(0.5, abs=2.25 / found.size**0.5)


def test_subjects_keep_their_classes_and_new_ones_draw_theirs():
    def wide(age, t, y=None):
        b = sample("b", N())
        with bj.plate("subject", len(age), dim=-2):
            z = sample("z", dist.Bernoulli(0.5))
            with bj.plate("time", len(t), dim=-1):
                observe(z * t + 0 * b * age[:, None], y)

    fit = Draws(wide, X[:8], np.arange(5.0), Y.reshape(8, 5))
    for t in (np.arange(8.0), NEW, np.arange(5.0) + 5):
        assert_close(fit.predict(X[:8], t)["y"], fit["z"] * t)
        assert_close(fit.predict(X[:8], t, np.zeros((8, len(t))))["y"], fit["z"] * t)
    others = fit.predict(X[8:16], np.arange(5.0))["y"][..., 1:2]
    assert_unrelated(others, fit["z"])

    fit = Draws(lambda t, y=None: wide(X[:8], t, y), np.arange(5.0), Y.reshape(8, 5))
    for t in (np.arange(5.0), np.arange(5.0) + 5):
        assert_close(fit.predict(t, np.zeros((8, 5)))["y"], fit["z"] * t)

    def long(subject, count, x, y=None):
        with bj.plate("subject", count):
            z = sample("z", dist.Bernoulli(0.5))
        observe(sample("b", N()) * z[subject] * x, y)

    fit = Draws(long, G, 4, X, Y)
    found = fit.predict(np.array([2, 0, 4]), 5, NEW)
    assert_close(found["y"], fit["b"] * found["z"][..., [2, 0, 4]] * NEW)
    assert_close(found["z"][..., :4], fit["z"])


def test_a_mixture_draws_the_classes_of_new_rows():
    def model(y):
        mean = sample("mean", N())
        with bj.plate("row", len(y)):
            observe(sample("z", dist.Bernoulli(0.5)) + 0 * mean, y)

    fit = Draws(model, Y)
    assert_close(fit.predict(Y)["y"], fit["z"])
    assert_unrelated(fit.predict(-Y)["y"], fit["z"])


def grouped(effects, **options):
    def model(g, count, y=None, shift=0):
        observe(effects(count)[g] + shift, y)

    return Draws(model, G, 4, Y, **options)


def standard(count):
    with bj.plate("group", count):
        return sample("u", N())


def tied(count):
    u = standard(count)
    bj.factor("tie", -(u.sum() ** 2))
    return u


def softly_tied(count):
    u = standard(count)
    sample("tie", N(u.sum(), 0.01), obs=0.0)
    return u


def neighbours(count):
    chain = np.eye(count, k=1) + np.eye(count, k=-1)
    return sample("u", dist.CAR(np.zeros(count), 0.5, 1.0, chain))


def kernel(x):
    return np.exp(-0.5 * np.subtract.outer(x, x) ** 2) + 1e-6 * np.eye(len(x))


COUPLED = {
    "centred": lambda count: (u := standard(count)) - u.mean(),
    "softmax": lambda count: jax.nn.softmax(standard(count)),
    "last": lambda count: jnp.append(u := standard(count - 1), -u.sum()),
    "zero sum": lambda count: sample("u", dist.ZeroSumNormal(1.0, (count,))),
    "simplex": lambda count: sample("u", dist.Dirichlet(np.ones(count))),
    "scaled": lambda count: standard(count) / np.sqrt(count),
    "factor": tied,
    "observed sum": softly_tied,
    "neighbours": neighbours,
    "stretched": lambda count: sample(
        "u", dist.MultivariateNormal(0.0, kernel(np.linspace(0, 3, count)))
    ),
}


@pytest.mark.parametrize("name", COUPLED)
def test_a_new_group_that_would_move_the_old_ones_is_refused(name):
    fit = grouped(COUPLED[name], count=2)
    assert_close(fit.predict(G[:2], 4)["y"], fit.predict()["y"][..., :2])
    with pytest.raises(bj.DataError, match="'u'"):
        fit.predict(np.array([0, 4]), 5)


def test_a_new_group_and_a_new_setting_are_told_apart():
    fit = grouped(standard)
    found = fit.predict(np.array([1, 4]), 5, shift=2)["y"] - 2
    assert_close(found[..., 0], fit["u"][..., 1])
    assert_fresh(found[..., 1:], fit["u"])


def test_a_new_group_is_standardised_as_the_old_ones_were():
    def model(g, size, y=None):
        slope = sample("slope", N())
        with bj.plate("group", len(size)):
            u = sample("u", N(slope * (size - size.mean()), 1e-9))
        observe(u[g], y)

    fit = Draws(model, G, X[:4], Y)
    found = fit.predict(np.array([2, 4]), np.append(X[:4], 20))["y"]
    assert_close(found[..., :1], fit["u"][..., 2:3])
    assert_close(found[..., 1:], fit["slope"] * (20 - X[:4].mean()))
    with pytest.raises(bj.DataError, match="'u' was fitted with shape"):
        fit.predict(np.array([2, 4]), X[5:10])


@pytest.mark.parametrize("form", ["centred", "non-centred", "observed"])
def test_a_gaussian_process_is_conditioned_on_what_was_fitted(form):
    def model(x, y=None):
        mean, root = sample("mean", N()), np.linalg.cholesky(kernel(x))
        if form == "observed":
            sample("y", dist.MultivariateNormal(mean, scale_tril=root), obs=y)
        elif form == "centred":
            observe(sample("f", dist.MultivariateNormal(mean, scale_tril=root)), y)
        else:
            observe(mean + root @ sample("z", N().expand([len(x)])), y)

    x = np.array([0.0, 3, 1, 4, 2])
    fit = Draws(model, x, np.sin(x))
    fitted = np.sin(x) if form == "observed" else fit.predict()["y"]
    for new in (np.array([2.5, 5]), x + 0.5):
        covariance = kernel(np.append(x, new))
        weights = np.linalg.solve(covariance[:5, :5], covariance[:5, 5:])
        mean = fit["mean"] + (fitted - fit["mean"]) @ weights
        spread = np.diag(covariance[5:, 5:] - covariance[5:, :5] @ weights) ** 0.5
        assert_moments(fit.predict(new)["y"] - mean, 0, spread, 100)
        assert_moments(fit.predict(np.append(x, new))["y"][..., 5:] - mean, 0, spread, 100)


@pytest.mark.parametrize("form", ["cumsum", "scan", "distribution"])
def test_a_walk_continues_only_where_the_rows_say_so(form):
    def model(t, x, y=None):
        if form == "cumsum":
            level = jnp.cumsum(sample("step", N().expand([len(t)])))
        elif form == "scan":
            level = scan(lambda last, _: (sample("level", N(last)),) * 2, 0.0, None, len(t))[1]
        else:
            level = sample("level", dist.GaussianRandomWalk(1.0, len(t)))
        observe(level + x, y)

    t = np.arange(40.0)
    fit = Draws(model, t, X, Y)
    level, spread = fit.predict()["y"] - X, np.sqrt([1, 2, 3])
    longer = fit.predict(np.arange(43.0), np.append(X, NEW))["y"]
    assert_close(longer[..., :40], level + X)
    assert_moments(longer[..., 40:] - NEW - level[..., -1:], 0, spread, 100)
    assert_close(fit.predict(np.arange(40.0, 43), NEW)["y"], longer[..., 40:])
    assert_close(fit.predict(t, 2 * X)["y"], level + 2 * X)
    with pytest.raises(bj.DataError, match=r"'(step|level)'.*Append"):
        fit.predict(np.array([5.0, 6, 7]), NEW)


def test_a_trend_or_a_lag_does_not_silently_start_again():
    fit = Draws(regression(lambda x: x + np.arange(len(x))), X, Y)
    for new in (np.append(X, NEW), X[:5], 2 * X):
        assert_close(fit.predict(new)["y"], fit["a"] + fit["b"] * (new + np.arange(len(new))))
    with pytest.raises(bj.DataError, match=r"'y' depends on the place.*`x`"):
        fit.predict(NEW)
    fit = Draws(regression(lambda x: np.cumsum(x / x.max())), X, Y)
    with pytest.raises(bj.DataError, match=r"'y'.*`x`"):
        fit.predict(X / 2)


def test_an_autoregression_predicts_one_step_ahead_in_another_series():
    def model(y):
        observe(sample("b", N()) * y[:-1], y[1:])

    fit = Draws(model, Y)
    assert_close(fit.predict(NEW)["y"], fit["b"] * NEW[:-1])


def test_a_horizon_that_rescales_time_is_refused():
    def model(steps, y=None):
        observe(sample("b", N()) * np.linspace(0, 1, steps), y)

    with pytest.raises(bj.DataError, match=r"'y'.*`steps`"):
        Draws(model, 40, Y).predict(50)


def test_a_forecast_may_start_from_another_series():
    def model(y, future=0):
        drift = sample("drift", N())
        with handlers.condition(data={"y": y}):
            step = lambda last, _: (sample("y", N(last + drift, 1e-9)), None)  # noqa: E731
            scan(step, 0.0, None, len(y) + future)

    fit = Draws(model, Y)
    for y in (Y, NEW, X):
        assert_close(fit.predict(y, 2)["y"][..., len(y) :], y[-1] + fit["drift"] * [1, 2])


@pytest.mark.parametrize("start", ["first time", "zero"])
def test_an_ode_is_solved_from_the_fitted_start(start):
    from jax.experimental.ode import odeint

    def model(t, y=None):
        times = t if start == "first time" else np.append(0.0, t)
        path = odeint(lambda x, _, r: -r * x, 1.0, times, sample("rate", dist.LogNormal()) / 5)
        observe(path[-len(t) :], y)

    t = np.arange(5.0) + (start == "zero")
    fit = Draws(model, t, np.ones(5), count=2)
    for new in (np.linspace(0 if start == "first time" else 0.2, 3, 9), t + 6):
        assert_close(fit.predict(new)["y"], np.exp(-fit["rate"] / 5 * new))


def test_a_model_that_insists_on_an_order_or_a_size_is_checked_in_other_ways():
    def ordered(x, centre, y=None):
        assert np.all(np.diff(x) > 0)
        observe(sample("b", N()) * (x - centre * x.mean()), y)

    def sized(x, centre, y=None):
        b = sample("b", N())
        with bj.plate("row", 40):
            observe(b * (x - centre * x.mean()), y)

    for model in (ordered, sized):
        x = np.sort(X)
        fit = Draws(model, x, False, Y)
        assert_close(fit.predict(x + 1, False)["y"], fit["b"] * (x + 1))
        with pytest.raises(bj.DataError, match="`x`"):
            Draws(model, x, True, Y).predict(x + 1, True)


def test_omitted_settings_keep_their_training_values():
    def model(x, y=None, power=1, link=None, knots=(), options=None, **more):
        feature = (link or np.abs)(x) ** power + np.sum(knots) + more.get("shift", 0)
        observe(sample("b", N()) * feature * (options or {}).get("scale", 1), y)

    knots = np.array([1.0, 2])
    fit = Draws(model, X, Y, 2, np.log, knots, {"scale": 3, "name": "a"}, shift=1)
    assert_close(fit.predict(NEW)["y"], 3 * fit["b"] * (np.log(NEW) ** 2 + 4))
    assert_close(fit.predict(NEW, options={})["y"], 3 * fit["b"] * (np.log(NEW) ** 2 + 4))
    assert_close(fit.predict(NEW, power=1, link=None)["y"], 3 * fit["b"] * (NEW + 4))


def test_omitted_rows_are_refused_unless_predictions_do_not_read_them():
    def model(x, y=None, offset=0.0, weights=1.0, seen=True, n=None):
        b = sample("b", N())
        with bj.plate("row", n or len(x)), handlers.scale(scale=weights), handlers.mask(mask=seen):
            observe(b * x + offset, y)

    fit = Draws(model, X, Y, offset=Y, weights=X, seen=X > 9, n=40)
    for new in (NEW, X + 1):
        with pytest.raises(bj.DataError, match="given `offset`"):
            fit.predict(new)
    assert_close(fit.predict(NEW, offset=0.0)["y"], fit["b"] * NEW)
    assert_close(fit.predict(NEW, offset=-NEW)["y"], fit["b"] * NEW - NEW)
    assert_close(fit.predict(X)["y"], fit["b"] * X + Y)

    def framed(data):
        observe(
            sample("b", N()) * data["x"].to_numpy() + np.asarray(data.get("z", 0)), data.get("y")
        )

    fit = Draws(framed, pd.DataFrame({"x": X, "z": -X, "y": Y, "id": G}))
    assert_close(fit.predict(pd.DataFrame({"x": NEW, "z": 1.0}))["y"], fit["b"] * NEW + 1)
    with pytest.raises(bj.DataError, match="z"):
        fit.predict(pd.DataFrame({"x": NEW}))


def test_a_statistic_of_the_response_is_not_silently_dropped():
    def model(x, y=None):
        observe(sample("b", N()) * x + (0 if y is None else y.mean()), y)

    fit = Draws(model, X, Y)
    with pytest.raises(bj.DataError, match="given `y`"):
        fit.predict(NEW)
    assert_close(fit.predict(NEW, np.zeros(3))["y"], fit["b"] * NEW + Y.mean())


@pytest.mark.parametrize("centre", [False, True])
def test_repeated_predictions_never_run_the_model_on_all_the_training_rows(centre):
    lengths = []

    def model(x, g, count, y=None):
        lengths.append(len(x))
        observe(sample("b", N()) * (x - centre * x.mean()) + standard(count)[g], y)

    x = np.random.default_rng(0).normal(size=50_000)
    fit = Draws(model, x, np.arange(50_000) % 4, 4, x + 1, count=2)
    fit.predict(NEW + 1, G[:3], 5)
    lengths.clear()
    found = fit.predict(NEW, G[:3], 5)["y"]
    assert_close(found, fit["b"] * (NEW - centre * x.mean()) + fit["u"][..., :3])
    assert sum(lengths) < 1000


def test_what_predictions_remember_goes_with_the_posterior():
    import gc

    fit = Draws(regression(np.log), X, Y, count=2)
    fit.predict(NEW)
    gc.collect()
    count = len(training._trainings)
    del fit
    gc.collect()
    assert len(training._trainings) == count - 1


def test_closed_form_predictions_are_checked_too():
    def model(x, y=None, scale=1.0, centre=False):
        sample("y", N(sample("b", N()) * (x - centre * x.mean()), scale), obs=y)

    fit = bj.exact(bj.model(model)(X, Y, scale=3.0), seed=0)
    assert fit.predictive(np.zeros(1))["y"].scale == pytest.approx(3)
    fit = bj.exact(bj.model(model)(X, Y, centre=True), seed=0)
    with pytest.raises(bj.DataError, match="`predict` allows for"):
        fit.predictive(NEW)
    assert_moments(fit.predict(NEW)["y"] - fit.draws["b"][..., None] * (NEW - X.mean()), 0, 1)


def test_an_omitted_response_is_not_carried_over():
    def model(flips, heads=None):
        sample("heads", dist.Binomial(flips, sample("p", dist.Beta(1, 1))), obs=heads)

    found = bj.exact(bj.model(model)(100, 30), seed=0).predictive(10)["heads"]
    assert found.mean == pytest.approx(10 * 31 / 102)
