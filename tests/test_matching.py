"""In prediction, columns match by name and categories by label."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import bayesjax as bj
from bayesjax import dist
from bayesjax.frontend.arguments import Arguments
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.target import ModelTarget
from tests.features import mean_of, model_of

EFFECTS, WEIGHTS = np.array([10.0, 20.0, 30.0]), np.array([1.0, 100.0])
FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]
CATEGORIES = {
    "bare": pd.Categorical,
    "pandas": lambda v: pd.Series(v, dtype="category"),
    "enum": lambda v: pl.Series(v, dtype=pl.Enum(sorted(set(v)))),
    "polars": lambda v: pl.Series(v, dtype=pl.Categorical),
    "arrow": lambda v: pa.array(pd.Categorical(v)),
}
STRINGS = {"list": list, "array": np.array, "series": pd.Series, "polars strings": pl.Series}


def on_new(feature, old, new):
    """The feature of new data, matched with the old as `predict` does it."""
    model = model_of(feature)(old).target().model
    arguments = Arguments.snapshot(model.definition.function, (new,), {})
    matched = BoundModel(model.definition, arguments.coded_like(model.arguments))
    return mean_of(bj.Posterior(ModelTarget(matched))).tolist()


def effect(b, g):
    return (b * EFFECTS)[g]


def weighted(b, frame):
    return frame @ (b * WEIGHTS)


@pytest.mark.parametrize("old", CATEGORIES)
def test_categories_match_by_label_in_any_container(old):
    training = CATEGORIES[old](list("cabcab"))
    for convert in (CATEGORIES | STRINGS).values():
        assert on_new(effect, training, convert(["c", "b", "c"])) == [30, 20, 30]
        with pytest.raises(bj.DataError, match="category 'd'"):
            on_new(effect, training, convert(["c", "d"]))
    assert on_new(effect, training, np.array([2, 0])) == [30, 10]
    with pytest.raises(bj.DataError, match="missing category in row 1"):
        on_new(effect, training, ["c", None])


@pytest.mark.parametrize("frame", FRAMES)
def test_categories_match_inside_frames_and_dictionaries(frame):
    coded = CATEGORIES[{pd.DataFrame: "pandas", pl.DataFrame: "enum", pa.table: "arrow"}[frame]]
    old = frame({"x": [1.0, 2.0, 3.0], "g": coded(list("abc"))})
    feature = lambda b, d: effect(b, d["in"]["g"]) * d["in"]["x"]  # noqa: E731
    for new in [*FRAMES, dict]:
        rows = new({"g": ["c", "b"], "x": [1.0, 2.0]})
        assert on_new(feature, {"in": old}, {"in": rows}) == [30, 40]


def test_a_model_that_reads_the_codes_itself_gets_the_training_codes():
    old = pd.Series([30, 10, 20], dtype="category")
    assert on_new(lambda b, g: effect(b, g.cat.codes.values), old, pd.Series([30, 20])) == [30, 20]
    old, new = (CATEGORIES["enum"](list(labels)) for labels in ("abc", "cb"))
    assert on_new(lambda b, g: effect(b, g.to_physical().to_numpy()), old, new) == [30, 20]


def test_categories_are_refused_where_the_training_data_had_bare_codes():
    with pytest.raises(bj.DataError, match="fitted with numbers"):
        on_new(effect, np.arange(3), pd.Categorical(["c", "b"]))
    assert on_new(effect, np.arange(3), pd.Categorical([2, 1])) == [30, 20]


@pytest.mark.parametrize("old", FRAMES)
def test_columns_match_by_name(old):
    training = old({"dose": [1.0, 2.0], "age": [3.0, 5.0]})
    for new in FRAMES:
        rows = new({"note": ["a"], "age": [2.0], "dose": [1.0]})
        assert on_new(weighted, training, rows) == [201]
        with pytest.raises(bj.DataError, match="'dose'"):
            on_new(weighted, training, new({"age": [2.0], "Dose": [1.0]}))
    for feature in (lambda b, d: (b * WEIGHTS * d).sum(1), lambda b, d: b * np.asarray(d)[:, 0]):
        with pytest.raises(bj.DataError, match="lacks 'dose'"):
            on_new(feature, training, old({"age": [7.0]}))
    assert on_new(lambda b, d: b * d["age"], training, old({"age": [2.0]})) == [2]


def test_keys_and_coordinates_match_by_name():
    stacked = lambda b, d: weighted(b, jnp.column_stack([*d.values()]))  # noqa: E731
    one, two = np.ones(1), np.full(1, 2.0)
    assert on_new(stacked, {"u": one, "v": one}, {"v": two, "u": one}) == [201]
    old = xr.DataArray(np.ones((3, 2)), {"name": ["u", "v"]}, ("row", "name"))
    new = xr.DataArray([[2.0], [1.0]], {"name": ["v", "u"]}, ("name", "row"))
    assert on_new(weighted, old, new) == [201]
    assert on_new(weighted, pd.DataFrame({"u": one, "v": one}), pd.Series({"v": 2, "u": 1})) == 201


@pytest.mark.parametrize("container", [np.array, pd.Series, pl.Series])
def test_dates_come_in_the_training_unit(container):
    old, new = container(np.array([1, 2], "M8[ms]")), container(np.array([5000], "M8[us]"))
    counted = lambda b, t: b * np.asarray(t).astype(float)  # noqa: E731
    assert on_new(counted, old, new) == [5]
    with pytest.raises(bj.DataError, match="finer"):
        on_new(counted, old, container(np.array([5001], "M8[us]")))


def test_predict_matches_a_frame_without_its_response():
    @bj.model
    def model(df):
        means = bj.sample("means", dist.Normal(0, 100).expand([3]))
        bj.sample("y", dist.Normal(bj.deterministic("mean", means[df.g] * df.x)), obs=df.get("y"))

    old = pd.DataFrame({"y": np.tile(EFFECTS, 2), "g": pd.Categorical(list("abcabc")), "x": 1.0})
    fit = bj.laplace(model(old), draws=10, seed=0)
    predicted = fit.predict(pd.DataFrame({"x": [1.0, 2.0], "g": ["c", "b"]}))["mean"]
    np.testing.assert_allclose(predicted, fit.draws["means"][..., [2, 1]] * [1, 2])
