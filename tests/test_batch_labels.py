"""A batch carries labels, and each of its data sets has an ordinary result."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import bayesjax as bj
from bayesjax import dist
from bayesjax.graph.evaluate import evaluate
from tests.problems import assert_moments, exact_line, line

rng = np.random.default_rng(0)
SIZES = {"Oslo": 12, "Bergen": 30, "Tromsø": 21}
FRAME = pd.DataFrame({"city": np.repeat(list(SIZES), list(SIZES.values()))})
FRAME = FRAME.assign(year=2020 + np.arange(63) % 2, x=rng.normal(size=63))
FRAME = FRAME.assign(y=1 + FRAME.x + rng.normal(size=63)).sample(frac=1, random_state=0)
CITIES, KEYS = FRAME.groupby("city"), ["city", "year"]


@bj.model
def level(y, width=1.0):
    bj.sample("y", dist.Normal(bj.sample("mu", dist.Normal(0, width))), obs=y)


@bj.model
def framed(data):
    level(data["y"])


def shrunk(y, width=1.0):
    return np.sum(np.asarray(y)) / (len(y) + width**-2)


def modes_of(batch):
    """By label, from three heights of each posterior's parabola, which compiles nothing."""
    found = {}
    for label, posterior in batch.items():
        model = posterior.target().model
        terms = [term.elements for term in model.trace.terms]
        points = (model.layout.point(np.array([mu])) for mu in (-1.0, 0.0, 1.0))
        low, middle, high = (sum(map(np.sum, evaluate(terms, point))) for point in points)
        found[label] = (high - low) / (2 * (2 * middle - low - high))
    return found


def again(value):
    return pickle.loads(pickle.dumps(value))


@pytest.fixture(scope="module", params=[bj.laplace, bj.nuts])
def fits(request):
    return request.param(line.batch(CITIES["x"], CITIES["y"]), seed=0)


@pytest.mark.parametrize(
    "options",
    [
        {"by": "city"}, {"by": ["city"]}, {"by": KEYS}, {"by": "year", "sort": False},
        {"by": ["year", "city"], "as_index": False}, {"by": FRAME.x > 0},
    ],
)  # fmt: skip
def test_a_groupby_labels_the_results(options):
    expected = FRAME.groupby(**options | {"as_index": True})["y"].apply(shrunk)
    groups = FRAME.groupby(**options)
    for batch in (framed.batch(groups), framed.batch(groups[["y"]]), level.batch(groups["y"])):
        pd.testing.assert_index_equal(batch.index, expected.index)
        assert modes_of(batch) == pytest.approx(expected.to_dict())
    if options["by"] is KEYS:
        modes = bj.find_map(batch, seed=0)
        pd.testing.assert_series_equal(modes.summary()["mu"], expected, check_names=False)
        assert modes["Oslo", 2021].params["mu"] == pytest.approx(expected["Oslo", 2021])
        assert modes.summary(long=True).index.names == [*KEYS, "element"]


def test_other_containers_are_paired_by_their_labels():
    ys = {city: own.to_numpy() for city, own in CITIES["y"]}
    widths = pd.Series({"Tromsø": 0.1, "Oslo": 2.0, "Bergen": 0.5})
    expected = {city: shrunk(y, widths[city]) for city, y in ys.items()}
    for y in (ys, pd.Series(ys), CITIES["y"], CITIES["y"].agg(list)):
        for width in (widths, widths.to_dict(), widths[list(ys)].tolist()):
            assert modes_of(level.batch(y, width)) == pytest.approx(expected)
    wide = pd.DataFrame({city: y[:5] for city, y in ys.items()}).T
    for y in (wide, xr.DataArray(wide)):
        assert modes_of(level.batch(y))["Oslo"] == pytest.approx(shrunk(ys["Oslo"][:5]))
    batch = framed.batch(pl.DataFrame(FRAME.to_dict("list")).group_by("city"))
    assert modes_of(batch) == pytest.approx(CITIES["y"].apply(shrunk).to_dict())


def test_keys_are_paired_by_their_names_and_polars_keeps_an_order_that_was_asked_for():
    cells = pd.DataFrame({"row": [0, 0, 1, 1], "column": [0, 1, 0, 1], "y": [1.0, 2.0, 3.0, 4.0]})
    widths = cells.groupby(["column", "row"])["y"].sum()
    found = modes_of(level.batch(cells.groupby(["row", "column"])["y"], widths))
    assert list(found.values()) == pytest.approx([shrunk([y], y) for y in cells.y])
    groups = pl.DataFrame({"k": ["b", "a"], "y": [1.0, 2.0]}).group_by("k", maintain_order=True)
    assert list(framed.batch(groups).index) == ["b", "a"]


def test_a_dict_that_the_model_reads_by_key_is_not_taken_for_labels():
    rows = np.ones((2, 4))
    assert list(framed.batch({"y": rows, "x": rows}).index) == [0, 1]
    assert list(framed.batch({"y": {"a": rows[0], "b": rows[1]}}).index) == ["a", "b"]
    assert list(framed.batch({"a": {"y": rows[0]}, "b": {"y": rows[1]}}).index) == ["a", "b"]
    with pytest.raises(bj.DataError, match=r"KeyError: 'y'.*as the labels"):
        framed.batch({"z": rows})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((CITIES["y"], pd.Series({"Oslo": 1.0, "Bergen": 1.0})), "'Tromsø', which `width` lacks"),
        ((FRAME.groupby("year")["y"], pd.Series([1.0, 2.0])), "labelled 0, which `y` lacks"),
        ((FRAME.set_index("city")["y"],), "more than once"),
        ((FRAME[:0].groupby("city")["y"],), "`y` has 0"),
    ],
)
def test_labels_that_do_not_pair_are_refused(arguments, message):
    with pytest.raises(bj.DataError, match=message):
        level.batch(*arguments)


def test_an_integer_is_never_a_position_where_it_could_be_a_label():
    batch = level.batch(pd.Series([2.0, 4.0, 6.0], index=[2, 0, 7]))
    modes = bj.find_map(batch, seed=0)
    assert [modes[key].params["mu"] for key in (2, 0, 7)] == pytest.approx([1, 2, 3])
    assert [modes.iloc[at].params["mu"] for at in (0, 1, -1)] == pytest.approx([1, 2, 3])
    for whole in (batch, modes, framed.batch(FRAME.groupby(["year", "city"]))):
        for key in (1, -1):
            with pytest.raises(KeyError, match=r"use `\.iloc`"):
                whole[key]
    named = bj.find_map(level.batch({"a": 2.0, "c": 0.0, "b": 4.0}), seed=0)
    assert named[-1].params == named["b"].params and 0 not in named
    with pytest.raises(bj.Error, match=r"labelled 'd'.*'a', 'c', 'b'"):
        named["d"]
    with pytest.raises(IndexError):
        named[3]


def test_messages_and_iteration_go_by_label():
    @bj.model
    def coin(heads):
        bj.sample("heads", dist.Binomial(10, bj.sample("p", dist.Uniform())), obs=heads)

    with pytest.warns(bj.InferenceWarning, match="Data set odd: "):
        modes = again(bj.find_map(coin.batch({"fair": 5, "odd": 11, "bent": 0}), seed=0))
    assert list(modes.messages) == ["odd", "bent"] and modes.warnings[1].startswith("bent: ")
    assert {label: mode.kind for label, mode in modes.items()} == {
        "fair": "interior", "bent": "boundary",
    }  # fmt: skip
    assert modes["bent"].warnings == [modes.messages["bent"]] and len(modes) == 3
    assert list(modes.summary(long=True)["status"]) == ["ok", "failed", "warned"]
    with pytest.raises(bj.Error, match=r"odd failed.*support"):
        list(modes)


def test_a_mode_has_its_own_rows_and_errors():
    batch = line.batch(CITIES["x"], CITIES["y"])
    modes = bj.find_map(batch, seed=0)
    for mode, (_, rows) in zip(again(modes), CITIES, strict=True):
        mean, covariance = exact_line(rows.x.to_numpy(), rows.y.to_numpy())
        table, variances = again(mode).summary(), covariance.diagonal()
        np.testing.assert_allclose(table[:2], np.column_stack([mean, variances**0.5]))
        assert len(table) == 2 + len(rows) and len(mode.history) == mode.iterations > 0
    pd.testing.assert_frame_equal(
        modes.summary(long=True).loc["Oslo"].drop(columns="status"),
        modes["Oslo"].summary().rename_axis("element"),
    )
    likeliest = again(bj.find_map(level.batch({"Oslo": 2.0}), prior=False))["Oslo"]
    assert again(likeliest).params["mu"] == pytest.approx(2)


def test_a_fit_has_its_own_rows_and_does_all_that_a_fit_does(fits):
    rows, fit = CITIES.get_group("Oslo"), again(again(fits)["Oslo"])
    mean, covariance = exact_line(rows.x.to_numpy(), rows.y.to_numpy())
    np.testing.assert_array_equal(fit.draws["b"], fits.draws["b"][1])
    assert_moments(fit.draws["b"], mean[1], covariance[1, 1] ** 0.5, least=1000)
    assert fit.draws["mean"].shape[2:] == fit.predict()["y"].shape[2:] == (12,)
    assert_moments(fit.predict(np.zeros(1))["mean"][..., 0], mean[0], covariance[0, 0] ** 0.5)
    exported = fit.to_arviz()
    np.testing.assert_array_equal(exported.observed_data["y"], rows.y)
    assert exported.log_likelihood["y"].shape[2:] == (12,) and "mean[11]" in repr(fit)
    np.testing.assert_allclose(fit.mode.position, mean)
    if fits.method == "laplace":
        np.testing.assert_allclose(fit.covariance, covariance)
        assert fit.corrected().draws["b"].shape == (1, 4000)
    else:
        assert fit.diagnostics.min_ess == fits.checks["min_ess"][1]
        longer = bj.nuts(fit, draws=1000).draws["b"]
        np.testing.assert_array_equal(longer[:, :1000], fit.draws["b"])
        assert_moments(longer[:, 1000:], mean[1], covariance[1, 1] ** 0.5, least=1000)


def test_the_summary_is_that_of_each_fit(fits):
    options = {"prob": 0.8, "interval": "hdi"}
    wide, long = fits.summary(**options), fits.summary(**options, long=True)
    assert ("b r_hat" in wide) == (fits.method == "nuts") and "Tromsø" in repr(fits)
    for city, fit in fits.items():
        own = fit.summary(**options).rename_axis("element")
        pd.testing.assert_frame_equal(long.loc[city].drop(columns="status"), own)
        assert wide.loc[city, ["b", "b sd"]].tolist() == pytest.approx(own.loc["b"][:2].tolist())


def test_a_stored_batch_checks_its_model(fits):
    with pytest.raises(bj.ModelError, match="cannot stand in"):
        again(fits).with_model(lambda x, y: level(y))
    assert again(fits).with_model(line)["Oslo"].predict()["y"].shape[2:] == (12,)


def test_each_data_set_keeps_the_labels_of_its_own_sites():
    @bj.model
    def means(data):
        mu = bj.sample("mu", dist.Normal().expand([2]))
        bj.sample("y", dist.Normal(bj.deterministic("mean", mu[data["kind"]])), obs=data["y"])

    def frame(kinds, first):
        rows = [first, first + 1]
        return pd.DataFrame({"kind": pd.Categorical([*kinds]), "y": np.multiply(2.0, rows)}, rows)

    modes = bj.find_map(means.batch([frame("pq", 1), *(frame("qr", 3 + 2 * k) for k in range(11))]))
    wide, long = modes.summary(), modes.summary(long=True)["estimate"]
    expected = [[1, 2, np.nan, 1], [np.nan, 3, 4, 3]]
    np.testing.assert_allclose(wide[["mu[p]", "mu[q]", "mu[r]", "mean[#0]"]][:2], expected)
    assert long[1].to_dict() == pytest.approx({"mu[q]": 3, "mu[r]": 4, "mean[3]": 3, "mean[4]": 4})


def test_a_warning_names_the_elements_of_its_own_data_set():
    @bj.model
    def rates(y):
        bj.sample("y", dist.Poisson(bj.sample("rate", dist.LogNormal(0, 5).expand([2]))), obs=y)

    ys = {key: pd.Series([50 + k, 0], [f"{key}1", f"{key}2"]) for k, key in enumerate("abc")}
    with pytest.warns(bj.InferenceWarning):
        fits = bj.laplace(rates.batch(ys), seed=0)
    assert all(f"'rate[{key}2]'" in fits.messages[key] for key in ys)


def test_results_of_release_0_2_open():
    stored = pickle.loads((Path(__file__).parent / "batches_format_2.pickle").read_bytes())
    for result in again(stored):
        table = result.summary()
        assert list(table["status"] == "failed") == [False, True, False] and len(result) == 3
        assert table["mu"][[0, 2]].tolist() == pytest.approx([1, 3], abs=0.3)
        assert "NaN" in result.messages[1] and "3 data sets" in repr(result)
        with pytest.raises(bj.Error, match=r"release 0\.2"):
            result[0]
