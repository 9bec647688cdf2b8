"""What an analysis meets on its way from a frame to labelled predictions and a shared file."""

import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal

import bayesjax as bj
from bayesjax import dist
from tests.test_new_groups import fitted

RNG = np.random.default_rng(0)
DF = pd.DataFrame({
    "g": pd.Categorical(["c", "a", "b"] * 8), "x": RNG.normal(size=24),
    "y": RNG.exponential(size=24), "lost": np.arange(24) % 4 == 1,
})  # fmt: skip
LEAN = {"prior": False, "posterior_predictive": False, "log_likelihood": False, "log_prior": False}


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def observe(mean, y):
    bj.sample("y", dist.Normal(bj.deterministic("mean", mean)), obs=y)


def effects(count):
    tau = bj.sample("tau", dist.HalfNormal())
    with bj.plate("group", count):
        return bj.sample("u", dist.Normal(0, tau))


def grouped(df):
    observe(effects(len(df.g.cat.categories))[df.g], df.get("y"))


def exported(fit, **options):
    pytest.importorskip("arviz")
    return fit.to_arviz(**LEAN | options)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, dict])
def test_the_export_holds_only_the_columns_that_the_model_reads(container):
    def model(data):
        day, angle, size = (np.asarray(data[key]) for key in ("day", "angle", "size"))
        mean = bj.sample("a", dist.Normal()) * day + bj.sample("b", dist.Normal()) * np.sin(angle)
        observe(mean * size, np.asarray(data["y"]))

    # The identifier rises with the day, and two columns are constant.
    data = {
        "id": np.arange(24) + 1000, "day": np.arange(24.0), "salary": RNG.normal(size=24),
        "angle": RNG.uniform(0, 20, 24), "size": np.full(24, 2.0), "zip": np.full(24, 7),
        "y": DF.y.to_numpy(),
    }  # fmt: skip
    fit = fitted(model, container(data))
    predictions = fit.predict(container({key: own[:5] for key, own in data.items()}))
    tree = exported(fit, predictions=predictions)
    assert set(tree.constant_data) == set(tree.predictions_constant_data)
    assert set(tree.constant_data) == {"day", "angle", "size"}
    assert set(exported(fit, constant_data=True).constant_data) == set(data) - {"y"}


def test_the_export_tells_read_settings_from_unread_ones():
    def model(x, y, settings):
        observe(bj.sample("b", dist.Normal(0, settings["scale"])) * x, y)

    fit = fitted(model, DF.x.to_numpy(), DF.y.to_numpy(), {"scale": 2.0, "pin": 1234, "on": True})
    assert set(exported(fit).constant_data) == {"x", "scale"}


def test_new_columns_lie_along_rows_where_there_are_as_many_groups():
    fit = fitted(grouped, DF)
    tree = exported(fit, predictions=fit.predict(pd.DataFrame({"g": ["z", "z", "a", "b"]})))
    assert tree.predictions["u"].shape == tree.predictions["y"].shape
    assert tree.predictions_constant_data["g"].dims == tree.predictions["y"].dims[2:]


def test_columns_of_one_frame_never_get_the_labels_of_another():
    def model(first, second):
        b = bj.sample("b", dist.Normal())
        bj.sample("one", dist.Normal(b * first.x), obs=first.y)
        bj.sample("two", dist.Normal(b * second.x), obs=second.y)

    fit = fitted(model, DF[:12].rename(index="a{}".format), DF[12:].rename(index="b{}".format))
    assert fit.labels["two"][0][0] == "b12"
    column = exported(fit).constant_data["second['x']"]
    assert "a0" not in column[column.dims[0]].values.tolist()


def survival(df):
    rate = bj.deterministic("rate", jnp.exp(bj.sample("b", dist.Normal()) * df["x"].to_numpy()))
    times = dist.RightCensoredDistribution(dist.Exponential(rate), df["lost"].to_numpy())
    bj.sample("y", times, obs=df["y"].to_numpy())


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("x", [[0.5], [0.5, -1.0]])
def test_new_rows_need_no_response_or_censoring_flag(container, x):
    fit = fitted(survival, container({key: DF[key].to_numpy() for key in ("y", "x", "lost")}))
    predictions = fit.predict(container({"x": x}))
    assert_allclose(predictions["rate"], np.exp(fit.draws["b"][..., None] * x))
    scaled = predictions["y"] * predictions["rate"]
    assert abs(scaled.mean() - 1) < 4 / scaled.size**0.5
    assert list(predictions.data) == ["df['x']"]
    for lacking in ({"x": x}, {"x": x, "y": np.ones(len(x))}):
        with pytest.raises(bj.DataError, match="lacks"):
            fit.log_likelihood(container(lacking))


@pytest.mark.parametrize("column", ["y", "lost"])
def test_a_column_that_a_site_reads_is_not_made_up(column):
    def model(df):
        mean = bj.sample("b", dist.Normal()) * df.x
        bj.deterministic("gap", mean - df[column])
        observe(mean, df.y)

    with pytest.raises(bj.DataError, match=f"given `df..{column}"):
        fitted(model, DF).predict(pd.DataFrame({"x": [0.5, 1.0]}))


def test_training_rows_without_their_flags_keep_their_own_effects():
    def model(df):
        frailty = bj.sample("frailty", dist.Normal().expand([len(df)]))
        rate = bj.deterministic("rate", jnp.exp(frailty + df.x))
        bj.sample("y", dist.RightCensoredDistribution(dist.Exponential(rate), df.lost), obs=df.y)

    fit = fitted(model, DF)
    longer = pd.concat([DF[["x"]], pd.DataFrame({"x": [0.1]})], ignore_index=True)
    assert_allclose(fit.predict(longer)["rate"][..., :24], fit.draws["rate"])


def test_dummies_of_new_rows_need_only_their_own_categories():
    def model(X, y=None):
        observe(X @ bj.sample("b", dist.Normal().expand([X.shape[1]])), y)

    fit = fitted(model, pd.get_dummies(DF[["x", "g"]], drop_first=True), DF.y)
    b, new = fit.draws["b"], pd.DataFrame({"x": [1.0, 0.0], "g": ["a", "c"]})
    assert_allclose(fit.predict(pd.get_dummies(new))["mean"], b[..., [0, 2]])
    with pytest.raises(bj.DataError, match=r"g_b.*drop_first"):  # A row could be `a` or `b`.
        fit.predict(pd.get_dummies(new, drop_first=True))


@pytest.mark.parametrize("levels", ["g", ["g", "lost"]])
def test_a_categorical_index_gets_the_training_codes(levels):
    def model(df):
        observe(effects(3)[df.index.get_level_values("g").codes], df.get("y"))

    fit = fitted(model, DF.set_index(levels))
    new = pd.DataFrame({"g": pd.Categorical(["c", "b"]), "lost": True, "x": 0.0}).set_index(levels)
    assert_allclose(fit.predict(new)["mean"], fit.draws["u"][..., [2, 1]])
    assert len(fit.plot_predictive("mean", None, fit.predict(new)).axes[0].get_xticks()) == 2


def test_numbers_for_a_categorical_column_never_pick_the_wrong_group():
    new = pd.DataFrame({"g": [2, 1]})
    fit = fitted(grouped, DF)
    assert_allclose(fit.predict(new)["mean"], fit.draws["u"][..., [2, 1]])
    digits = fitted(grouped, DF.assign(g=DF.g.cat.rename_categories(["1", "2", "3"])))
    with pytest.raises(bj.DataError, match="or the category '2'"):
        digits.predict(new)
    counted = fitted(grouped, DF.assign(g=DF.g.cat.rename_categories([0, 1, 2])))
    predictions = counted.predict(pd.DataFrame({"g": [5, 1]}))
    assert predictions.new_groups == {"df['g']": [5]}
    assert_allclose(predictions["mean"][..., 0], predictions["u"][..., 5])
    assert_allclose(predictions["mean"][..., 1], counted.draws["u"][..., 1])


def test_an_unused_category_is_named_as_the_cause():
    def model(df):
        observe(effects(df.g.nunique())[df.g], df.y)

    with pytest.raises(bj.DataError, match="remove_unused_categories"):
        bj.model(model)(DF[DF.g != "a"])


def test_coords_in_the_order_of_appearance_draw_a_warning():
    with pytest.warns(bj.InferenceWarning, match="element 0 of 'u' as 'c'.*uses it for 'a'"):
        assert fitted(grouped, DF, coords={"group": ["c", "a", "b"]}).labels["u"] == [[*"cab"]]
    with warnings.catch_warnings(action="error"):
        assert fitted(grouped, DF, coords={"group": ["x", "y", "z"]}).labels["u"] == [[*"xyz"]]


@pytest.mark.parametrize("has_predicted", [False, True])
def test_a_variable_that_changes_after_the_fit_is_noticed(has_predicted):
    def model(df):
        observe(effects(3)[df[column]], df.get("y"))

    column, frame = "g", DF.assign(h=pd.Categorical([*"ppqqrr"] * 4))
    fit, new = fitted(model, frame), frame[:2]
    with warnings.catch_warnings(action="error"):
        assert not has_predicted or fit.predict(new)
    column = "h"
    assert fit.labels["u"] in ([None], [[*"abc"]])
    for arguments in ([new], [new], []):
        with pytest.warns(bj.InferenceWarning, match="no longer gives the density"):
            fit.predict(*arguments)
    with pytest.warns(UserWarning, match="leaves out `posterior_predictive` and `constant_data`"):
        assert "posterior_predictive" not in exported(fit, posterior_predictive=None).children


def sorting(df):
    df = df.sort_values("t", kind="stable")
    observe(bj.sample("b", dist.Normal()) * df.x.to_numpy(), df.get("y"))


def test_a_column_that_was_constant_may_sort_the_new_rows():
    def plain(df):
        observe(bj.sample("b", dist.Normal()) * df.x, df.get("y"))

    new = pd.DataFrame({"t": [2, 1], "x": [5.0, 9.0]}, ["five", "nine"])
    assert list(fitted(sorting, DF.assign(t=0)).predict(new).summary().index) == ["y[0]", "y[1]"]
    assert list(fitted(plain, DF.assign(t=0)).predict(new).summary().index) == ["five", "nine"]


def test_columns_are_not_paired_with_rows_that_the_model_has_sorted():
    frame = DF.assign(t=RNG.permutation(24))
    fit = fitted(sorting, frame)
    with pytest.raises(bj.Error, match="order of 'x'"):
        fit.plot_predictive("y", "x")
    tree = exported(fit)
    assert tree.constant_data["x"].dims != tree.observed_data["y"].dims
    fit = fitted(sorting, frame.sort_values("t"))
    points = fit.plot_predictive("y", "x").axes[0].lines[-1].get_xydata()
    assert_array_equal(np.sort(points[:, 1]), np.sort(DF.y))
    with pytest.raises(bj.Error, match="order of 'x'"):
        fit.plot_predictive("y", "x", fit.predict(frame[:5]))


def test_data_transformed_beyond_recognition_are_still_plotted_against_a_column():
    def model(df):
        observe(bj.sample("level", dist.Normal()), df.y / df.x)

    assert fitted(model, DF).plot_predictive("y", "x").axes[0].get_xlabel() == "x"


@pytest.mark.parametrize("is_ordered", [False, True])
def test_plots_name_classes_and_categories_that_the_model_does_not_read(is_ordered):
    def model(df):
        logits = df.x.to_numpy()[:, None] * bj.sample("b", dist.Normal().expand([3]))
        ordered = dist.OrderedLogistic(logits[:, 0], np.array([-1.0, 1.0]))
        bj.sample("choice", ordered if is_ordered else dist.Categorical(logits=logits), obs=df.g)

    fit = fitted(model, DF.assign(firm=pd.Categorical(["IBM", "GE"] * 12)))
    predictions = fit.predict(pd.DataFrame({"firm": ["Ford", "GE"], "x": [0.0, 1.0]}))
    figure = fit.plot_predictive("choice", "firm", predictions)
    assert [axes.get_ylabel()[-10:] for axes in figure.axes] == [f"choice = {k}" for k in "abc"]
    assert [tick.get_text() for tick in figure.axes[0].get_xticklabels()] == ["GE", "Ford"]
