"""Predictions for groups by name, and the labels of predictions."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.frontend.groups import misspelt
from bayesjax.posterior.target import ModelTarget
from bayesjax.results.storage import Source

CITIES = ["Oslo", "Bergen", "Tromsø"]
RNG = np.random.default_rng(0)
N, DRAWS = 24, 1000
DF = pd.DataFrame({
    "city": pd.Categorical.from_codes(np.arange(N) % 3, CITIES),
    "x": RNG.normal(size=N), "y": RNG.normal(size=N),
})  # fmt: skip
NEW = pd.DataFrame(
    {"city": ["Voss", "Tromsø", "Alta", "Oslo", "Voss"], "x": np.arange(5.0)},
    pd.Index([50, 10, 40, 20, 30], name="id"),
)


def fitted(function, *args, **options):
    """A fit with arbitrary draws, which is all that prediction needs."""
    model = bj.model(function, **options)(*args).target().model
    positions = np.random.default_rng(1).normal(0.3, 0.5, (1, DRAWS, model.layout.size))
    draws = model.draws_at(positions, np.random.SeedSequence(0))
    return bj.Fit(draws, "test", 0, [], positions, model.labels, Source(ModelTarget(model)))


def scales():
    return bj.sample("mu", dist.Normal()), bj.sample("tau", dist.HalfNormal())


def centred(count):
    mu, tau = scales()
    with bj.plate("town", count):
        return bj.sample("u", dist.Normal(mu, tau))


def non_centred(count, noise=dist.Normal()):  # noqa: B008
    mu, tau = scales()
    return bj.deterministic("u", mu + tau * bj.sample("z", noise.expand([count]).to_event(1)))


def with_zeros(count):
    mu, tau = scales()
    return bj.sample("u", dist.Normal(mu + jnp.zeros(count), tau))


def observe(df, mean):
    y = df["y"] if "y" in df.columns else None
    bj.sample("y", dist.Normal(bj.deterministic("mean", mean)), obs=y)


def grouped(effects, count):
    return lambda df: observe(df, effects(count(df))[df["city"]])


def assert_from_population(fit, *effects):
    """Each is standard normal once standardised, and independent of the others."""
    white = np.array([((own - fit.draws["mu"]) / fit.draws["tau"])[0] for own in effects])
    moments = np.c_[white @ white.T / DRAWS - np.eye(len(white)), white.mean(axis=1)]
    assert np.abs(moments).max() < 4.5 * np.sqrt(2 / DRAWS)


def assert_right(fit, mean):
    """For the rows of `NEW`."""
    np.testing.assert_allclose(mean[..., [1, 3]], fit.draws["u"][..., [2, 0]], atol=1e-12)
    np.testing.assert_array_equal(mean[..., 0], mean[..., 4])
    assert_from_population(fit, mean[..., 0], mean[..., 2])


COUNTS = {
    "categories": lambda df: len(df.city.cat.categories),
    "nunique": lambda df: df.city.nunique(),
    "max": lambda df: int(df.city.cat.codes.max()) + 1,
    "literal": lambda df: 3,
}


@pytest.mark.parametrize(
    ("effects", "count"),
    [(centred, count) for count in ("categories", "max", "literal")]
    + [(non_centred, "literal"), (with_zeros, "nunique")],
)
def test_new_groups_come_from_the_population(effects, count):
    fit = fitted(grouped(effects, COUNTS[count]), DF)
    found = fit.predict(NEW)
    assert_right(fit, found["mean"])
    assert found.new_groups == {"df['city']": ["Voss", "Alta"]}
    assert found.coords[found.dims["u"][0]] == [*CITIES, "Alta", "Voss"]
    np.testing.assert_array_equal(found["u"][..., 3], found["mean"][..., 2])
    np.testing.assert_array_equal(fit.predict(NEW[::-1])["mean"], found["mean"][..., ::-1])
    known = fit.predict(NEW.iloc[[1, 3]])["mean"]
    np.testing.assert_allclose(known, fit.draws["u"][..., [2, 0]], atol=1e-12)


def test_a_plate_that_is_made_larger_scales_nothing():
    def model(df):
        mu, tau = scales()
        with bj.plate("town", 3):
            u = bj.sample("u", dist.Normal(mu, tau))
            bj.sample("y", dist.Normal(u[df.city]), obs=df.y)

    fit, rows = fitted(model, DF[:3]), DF[:4].assign(city=[*CITIES, "Voss"])
    expected = stats.norm.logpdf(rows.y, fit.predict(rows)["u"])
    np.testing.assert_allclose(fit.log_likelihood(rows)["y"], expected)


def test_a_count_among_the_arguments_grows_by_itself():
    def model(df, degree, count=3):
        observe(
            df, with_zeros(count)[df.city] + 0 * bj.sample("b", dist.Normal().expand([degree]))[0]
        )

    fit = fitted(model, DF, 3, 3)
    for count in ({}, {"count": 3}, {"count": 4}, {"count": 5}):
        found = fit.predict(NEW, **count)
        assert_right(fit, found["mean"])
        assert "b" not in found
    assert_right(fit, fitted(model, DF, 3).predict(NEW)["mean"])


def test_counting_groups_in_many_rows_or_in_rows_that_lack_some():
    many = DF.iloc[[0] * 7 + [1] + [0] * 500 + [2] * 500].reset_index(drop=True)
    fit = fitted(grouped(centred, COUNTS["nunique"]), many)
    assert_right(fit, fit.predict(NEW)["mean"])
    assert_from_population(fit, fit.predict(NEW[:1])["mean"][..., 0])
    appended = pd.concat([many, NEW], ignore_index=True).drop(columns="y")
    assert_right(fit, fit.predict(appended)["mean"][..., -5:])


@pytest.mark.parametrize("dtype", [pl.Enum(sorted(CITIES)), pl.Categorical])
def test_polars(dtype):
    def model(df):
        observe(df, centred(df["city"].n_unique())[df["city"]])

    df = pl.DataFrame({"city": pl.Series(list(DF.city), dtype=dtype), "y": DF.y.values})
    fit = fitted(model, df)
    found = fit.predict(pl.DataFrame({"city": list(NEW.city)}))
    np.testing.assert_array_equal(found["mean"][..., [1, 3]], fit.draws["u"][..., [2, 1]])
    assert_from_population(fit, found["mean"][..., 0], found["mean"][..., 2])
    assert found.summary().index.equals(pd.RangeIndex(5))


def test_two_columns_share_their_new_groups():
    def model(home, away, y=None):
        u = centred(len(home.cat.categories))
        bj.sample("y", dist.Normal(bj.deterministic("gap", u[home] - u[away])), obs=y)

    fit = fitted(model, DF.city, DF.city[::-1].set_axis(DF.index), DF.y)
    found = fit.predict(pd.Series(["Voss", "Oslo", "Voss"]), pd.Series(["Alta", "Voss", "Voss"]))
    u = dict(zip(found.coords["town"], np.moveaxis(found["u"], -1, 0)))
    expected = [u["Voss"] - u["Alta"], u["Oslo"] - u["Voss"], 0 * u["Voss"]]
    np.testing.assert_allclose(found["gap"], np.stack(expected, -1))
    assert_from_population(fit, u["Voss"], u["Alta"])


def test_a_table_of_groups_gives_the_order_of_new_ones():
    def model(df, size):
        observe(df, (non_centred(len(df.city.cat.categories)) + np.asarray(size))[df.city])

    sizes = pd.Series([1.0, 2, 3, 100, 200], [*CITIES, "Voss", "Alta"])
    fit = fitted(model, DF, sizes[:3])
    assert_right(fit, fit.predict(NEW, sizes)["mean"] - sizes[NEW.city].to_numpy())
    fit = fitted(model, DF, sizes.values[:3])
    with pytest.raises(bj.DataError, match=r"'Voss'.*which of the new entries of `size`"):
        fit.predict(NEW, sizes.values)
    stated = NEW.astype({"city": pd.CategoricalDtype(sizes.index)})
    assert_right(fit, fit.predict(stated, sizes.values)["mean"] - sizes[NEW.city].to_numpy())
    with pytest.raises(bj.DataError, match=r"append an entry for each new group.*'Voss'"):
        fit.predict(NEW)


def test_heavy_tailed_effects_and_filtered_rows():
    fit = fitted(grouped(lambda n: non_centred(n, dist.Laplace(0, 0.5**0.5)), COUNTS["max"]), DF)
    assert fit.predict(NEW)["z"][..., 3].std() == pytest.approx(1, abs=4.5 * np.sqrt(1.25 / DRAWS))

    def filtered(df):
        df = df[df.x > -0.5]
        observe(df, centred(len(df.city.cat.categories))[df.city])

    fit = fitted(filtered, DF)
    assert_right(fit, fit.predict(NEW)["mean"])


def fixed(count):
    return bj.sample("u", dist.Normal(0, 10).expand([count]))


@pytest.mark.parametrize(
    ("mean", "reason"),
    [
        (lambda df: fixed(3)[df.city], "'u' has no population"),
        (lambda df: fixed(len(df.city.cat.categories))[df.city], "'u' has no population"),
        (lambda df: jnp.append(0, fixed(df.city.nunique() - 1))[df.city], "'u' has no population"),
        (lambda df: (d := pd.get_dummies(df.city).values) @ fixed(d.shape[1]), "no population"),
        (lambda df: fixed(1) * (df.city == "Oslo").values, "does not use that column"),
        (lambda df: jax.nn.softmax(centred(df.city.nunique()))[df.city], "ties the elements"),
        (lambda df: centred(len(df.city.cat.categories)).cumsum()[df.city], "its place among"),
        (lambda df: bj.sample("u", dist.ZeroSumNormal(scales()[1], (3,)))[df.city], "joint draw"),
    ],
)
def test_a_category_without_a_population_is_named(mean, reason):
    with pytest.raises(bj.DataError, match=reason) as caught:
        fitted(lambda df: observe(df, mean(df)), DF).predict(NEW)
    assert "`df['city']` has the category 'Voss'" in str(caught.value)


@pytest.mark.parametrize("family", [dist.Normal, dist.NegativeBinomial2, dist.LogNormal])
def test_the_noise_of_the_observations_is_no_population(family):
    def model(df):
        means = bj.sample("means", dist.HalfNormal(10).expand([3]))
        noise = bj.sample("noise", dist.HalfNormal())
        bj.sample("y", family(means[df.city], noise), obs=df.get("y"))

    with pytest.raises(bj.DataError, match="'means' has no population"):
        fitted(model, DF.assign(y=1 + np.arange(N))).predict(NEW)


def test_a_column_that_the_model_ignores_may_hold_anything():
    found = fitted(lambda df: observe(df, fixed(1) * df.x.values), DF).predict(NEW)
    assert found["y"].shape == (1, DRAWS, 5) and not found.new_groups


def test_a_new_dummy_column_is_not_dropped():
    def model(X, y=None):
        bj.sample("y", dist.Normal(X @ fixed(X.shape[1])), obs=y)

    cities = pd.concat([DF[["city", "x"]].astype({"city": str}), NEW[:2]], ignore_index=True)
    X = pd.get_dummies(cities)
    with pytest.raises(bj.DataError, match="'city_Voss'"):
        fitted(model, X[:N].drop(columns="city_Voss"), DF.y).predict(X[N:])
    fit = fitted(model, X[:N].drop(columns=["city_Bergen", "city_Voss"]), DF.y)
    assert fit.predict(X[:3])["y"].shape == (1, DRAWS, 3)
    with pytest.warns(bj.InferenceWarning, match="'city_Voss'.*baseline"):
        fit.predict(X[N:])


def test_a_likely_slip_draws_a_warning():
    fit = fitted(grouped(centred, COUNTS["categories"]), DF)
    with pytest.warns(bj.InferenceWarning, match="'Olso'.*new group. Did you mean 'Oslo'"):
        fit.predict(NEW.assign(city="Olso"))
    slips = {"oslo ": "Oslo", "Bergan": "Bergen", "Tromso": "Tromsø"}
    assert misspelt([*slips, "Voss"], CITIES) == slips
    assert not misspelt(["ward C", "id 13", "D", 2024], ["ward A", "ward B", "id 12", "A", 2023])


@pytest.fixture(scope="module")
def predictions():
    def model(df):
        mean = centred(3)[df.city] + df.x.values
        bj.deterministic("pair", jnp.stack([mean, -mean], 1))
        bj.deterministic("mean", mean)
        with bj.plate("flat", len(df)):
            bj.sample("y", dist.Normal(mean), obs=df.get("y"))

    return fitted(model, DF).predict(NEW)


def test_a_summary_joins_the_new_frame(predictions):
    rows = {"pair": ["flat", None], "mean": ["flat"], "y": ["flat"]}
    assert predictions.dims == {"u": ["town"], **rows}
    np.testing.assert_array_equal(predictions.data["df['x']"], NEW.x)
    joined = NEW.sort_index().join(predictions.summary(prob=0.8))
    assert list(joined) == ["city", "x", "mean", "sd", "median", "10%", "90%"]
    np.testing.assert_allclose(joined.loc[40, "90%"], np.quantile(predictions["y"][..., 2], 0.9))
    wide = predictions.summary(["mean", "pair"])
    np.testing.assert_allclose(wide["pair[1]_mean"], -predictions["mean"].mean((0, 1)))
    assert list(predictions.summary(sites=["u"]).index[-2:]) == ["u[Alta]", "u[Voss]"]


def test_predictions_are_still_a_dictionary(predictions):
    assert repr(predictions) == repr({**predictions})
    means = jax.tree.map(np.mean, predictions)
    assert jax.tree.map(lambda a, b: a.ndim + b.ndim, predictions, means)["y"] == 3
    assert means == {name: array.mean() for name, array in predictions.items()}
    stored = pickle.dumps(predictions)
    assert b"bayesjax." not in stored
    pd.testing.assert_frame_equal(pickle.loads(stored).summary(), predictions.summary())


def test_rows_that_the_model_sorts_or_replaces_lose_their_labels():
    def sorting(df):
        df = df.sort_values("x")
        observe(df, fixed(1) * df.x.values)

    found = fitted(sorting, DF.sort_values("x")).predict(NEW[::-1])
    assert list(found.summary().index) == [f"y[{i}]" for i in range(5)]
    by_index = fitted(lambda df: observe(df.sort_index(), fixed(1) * df.sort_index().x.values), DF)
    assert not by_index.predict(NEW).coords

    def line(x, y=None):
        bj.sample("y", dist.Normal(fixed(1) * x), obs=y)

    named = {"coords": {"day": list("abcde")}, "dims": {"y": ["day"]}}
    fit = fitted(line, DF.x.values[:5], DF.y.values[:5], **named)
    assert fit.predict().coords == named["coords"] and not fit.predict(NEW.x.values).coords
    assert fit.predict(NEW.x).summary().index.equals(NEW.index)
