"""`plot_predictive` joins its intervals only where the prediction is a smooth function of `x`."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib import dates
from matplotlib.collections import LineCollection
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.results import abscissa
from bayesjax.results.arrangement import arrange

RNG = np.random.default_rng(0)
NAMES = ["b", r"$\nonsense$", "a"]  # Read as a formula, the second would fail to draw.
FRAME = pd.DataFrame({"arm": pd.Categorical(NAMES * 8, NAMES), "dose": RNG.normal(size=24)})
FRAME["y"] = 3 * FRAME["arm"].cat.codes + 2 * FRAME["dose"] + RNG.normal(size=24)


pytestmark = pytest.mark.usefixtures("drawn")


@pytest.fixture(scope="module")
def fit():
    @bj.model
    def trial(data):
        level = bj.sample("level", dist.Normal(0, 10).expand([3]))
        mean = level[data["arm"]] + bj.sample("slope", dist.Normal(0, 5)) * data["dose"]
        bj.sample("y", dist.Normal(mean), obs=data.get("y"))

    return bj.laplace(trial(FRAME), seed=0)


def intervals(axes):
    """The place and the ends of each 90% interval."""
    assert isinstance(axes.collections[0], LineCollection) and axes.lines[0].get_ls() == "None"
    segments = np.array(axes.collections[0].get_segments())
    return segments[:, 0, 0], segments[:, :, 1]


def test_rows_that_differ_in_another_predictor_have_their_own_intervals(fit):
    ends = np.quantile(fit.predict()["y"], [0.05, 0.95], axis=(0, 1)).T
    axes = fit.plot_predictive("y", "dose").axes[0]
    order = np.argsort(FRAME["dose"])
    assert_allclose(intervals(axes)[0], FRAME["dose"][order])
    assert_allclose(intervals(axes)[1], ends[order])
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("dose", "y")

    axes = fit.plot_predictive("y", "arm").axes[0]
    (places, found), (beside, observed) = intervals(axes), axes.lines[1].get_data()
    rows = [list(FRAME["y"]).index(value) for value in observed]
    assert sorted(rows) == list(range(24)) and len(set(places)) == 24
    assert_array_equal(places, beside)
    assert_array_equal(np.rint(places), FRAME["arm"].cat.codes[rows])
    assert_allclose(found, ends[rows])
    assert [label.get_text()[0] for label in axes.get_xticklabels()] == ["b", "\\", "a"]
    with pytest.raises(bj.Error, match=r"no column 'does'\. Did you mean 'dose'"):
        fit.plot_predictive("y", "does")


def test_alike_rows_share_an_interval_and_a_grid_has_bands(fit):
    new = FRAME[["arm"]].assign(dose=1.0)
    predictions = fit.predict(new)
    places, found = intervals(fit.plot_predictive("y", new["arm"], predictions).axes[0])
    first = predictions["y"][..., :3]
    assert_array_equal(places, [0, 1, 2])
    # The 5% point of 4,000 normal draws has a standard error of 0.034 sd.
    assert_allclose(found.T, np.quantile(first, [0.05, 0.95], axis=(0, 1)), atol=4 * 0.034 * 1.1)
    grid = FRAME.assign(arm=FRAME["arm"].where(FRAME["arm"] == "a", "a")).drop(columns="y")
    axes = fit.plot_predictive("y", grid["dose"], fit.predict(grid)).axes[0]
    assert axes.lines[0].get_ls() == "-"


def normal(means, count=400, sd=1.0):
    return means + sd * np.random.default_rng(1).normal(size=(count, len(means)))


GRID, SCATTERED = np.linspace(0, 1, 150), np.random.default_rng(2).random(150)
NOISE = np.random.default_rng(3).normal(size=150)


@pytest.mark.parametrize(
    ("x", "draws", "is_band"),
    [
        (SCATTERED, normal(5 * np.sin(9 * SCATTERED)), True),
        (GRID[::10], normal(np.sin(9 * GRID[::10]), sd=0.01), True),
        (SCATTERED, normal(9.0 * (SCATTERED > 0.5)), True),
        (GRID, normal(NOISE.cumsum(), sd=0.3), True),
        (GRID, normal(0 * GRID) / normal(0 * GRID)[::-1], True),
        (np.tile(GRID, 2), normal(np.tile(GRID, 2)), True),
        (GRID, normal(10 * GRID + NOISE), False),
        (SCATTERED, normal(10 * SCATTERED + 4 * (NOISE > 1.5)), False),
        (GRID, normal(0 * GRID, sd=np.exp(NOISE)), False),
        (np.tile(GRID, 2), normal(np.r_[GRID, GRID + 2]), False),
        (np.arange(150) % 5, normal(np.arange(150) % 5), False),
    ],
    ids=[
        "curve",
        "coarse",
        "jump",
        "walk",
        "cauchy",
        "repeats",
        "other",
        "rare",
        "scale",
        "arms",
        "doses",
    ],
)
def test_only_a_smooth_function_or_a_series_is_a_band(x, draws, is_band):
    assert arrange(abscissa.read(x, "x", "y", len(x)), draws, False).is_band == is_band


def test_crowded_rows_are_pooled_or_sampled_and_the_figure_says_so(fit):
    group = np.arange(3000) % 3
    means = group + np.random.default_rng(4).normal(size=3000)
    predictions = {"y": normal(means, 100)[None]}
    axes = fit.plot_predictive("y", group == 0, predictions).axes[0]
    assert axes.get_title("right") == "Rows pooled for each x"
    for end, share in zip(intervals(axes)[1][1], [0.05, 0.95]):
        error = (0.05 * 0.95 / 100_000) ** 0.5
        assert stats.norm(means[group == 0]).cdf(end).mean() == pytest.approx(share, abs=4 * error)
    for x, caption in [(np.arange(3000), "200 of 3,000 rows"), (means.astype(str), "order of")]:
        axes = fit.plot_predictive("y", x, predictions).axes[0]
        assert len(intervals(axes)[0]) == 200 and caption in axes.get_title("right")
    (median,) = fit.plot_predictive("y", means, predictions).axes[0].lines
    assert median.get_ls() == "-" and len(median.get_xdata()) <= 501


def test_classes_show_the_share_of_each():
    @bj.model
    def votes(y):
        bj.sample("y", dist.Categorical(bj.sample("p", dist.Dirichlet(np.ones(3)))), obs=y)

    y, is_first = np.array([0, 0, 0, 1, 2, 2, 0, 1, 0, 0]), np.arange(10) < 5
    figure = bj.exact(votes(y), seed=0).plot_predictive("y", is_first)
    for k, axes in enumerate(figure.axes):
        mean, observed = (line.get_ydata() for line in axes.lines)
        assert axes.get_ylabel() == f"share of rows with y = {k}"
        assert_allclose(mean, (np.sum(y == k) + 1) / 13, atol=4 * 0.26 / 4000**0.5)
        assert_allclose(observed, [np.mean(y[5:] == k), np.mean(y[:5] == k)])
    assert k == 2


DAYS = pd.date_range("2024-03-01", periods=3)
WHEN = dates.date2num(DAYS.to_numpy())


@pytest.mark.parametrize(
    ("x", "values", "categories"),
    [
        (["b", "a", "b"], [0, 1, 0], ["b", "a"]),
        (np.array(["b", "a", "b"]), [0, 1, 0], ["b", "a"]),
        (pd.Series(["b", None, "a"]), [0, np.nan, 1], ["b", "a"]),
        (pd.Categorical([7, 5, 7], [9, 7, 5]), [0, 1, 0], ["7", "5"]),
        (pl.Series(["b", "a", "b"], dtype=pl.Enum(["a", "b"])), [1, 0, 1], ["a", "b"]),
        (pl.Series([True, False, None]), [1, 0, np.nan], ["False", "True"]),
        (np.array([True, False, True]), [1, 0, 1], ["False", "True"]),
        (pd.array([1, None, 3], "Int64"), [1, np.nan, 3], None),
        ([1, None, 2.5], [1, np.nan, 2.5], None),
        (range(3), [0, 1, 2], None),
        (DAYS.tz_localize("Asia/Tokyo"), WHEN, None),
        (pd.Series(DAYS.to_period("D")), WHEN, None),
        (pl.Series(list(DAYS.date)), WHEN, None),
        ([datetime.date(2024, 3, 1), None, None], [WHEN[0], np.nan, np.nan], None),
        (DAYS - DAYS[0], [0, 1, 2], None),
    ],
)
def test_x_is_read_as_users_hold_it(x, values, categories):
    found = abscissa.read(x, "x", "y", 3)
    assert_allclose(found.values, values, rtol=1e-12)
    assert found.categories == categories
