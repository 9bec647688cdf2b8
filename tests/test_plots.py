"""The figures show the right numbers."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path

import bayesjax as bj
from bayesjax import dist
from bayesjax.results import plots
from tests.problems import EFFECTS, ERRORS, X, Y, exact_line, line, schools, skewed

pytestmark = pytest.mark.usefixtures("drawn")


def test_a_comparison_shows_densities_the_mode_and_the_errors():
    comparison = bj.compare(line(X, Y), seed=0)
    a, b, errors = comparison.plot().axes
    for axes, mean in zip((a, b), exact_line()[0]):
        assert axes.lines[0].get_xdata()[0] == pytest.approx(mean)
        for heights, edges, _ in (patch.get_data() for patch in axes.patches):
            assert heights @ np.diff(edges) == pytest.approx(0.996, abs=0.01)
    assert [text.get_text() for text in errors.texts] == list(comparison.results)
    assert len(comparison.plot(sites=["b"]).axes) == 2
    mode = comparison.results["map"]
    np.testing.assert_array_equal(
        mode.plot().axes[0].lines[0].get_ydata(), mode.history["log_density"]
    )


def test_ellipses_hold_their_share_of_the_laplace_draws():
    with pytest.warns(bj.InferenceWarning, match="misplaces 'shape'"):
        fit = bj.laplace(skewed(), seed=0)
    points, *curves = fit.plot_pairs().axes[0].lines
    inside = [Path(c.get_xydata()).contains_points(points.get_xydata()).mean() for c in curves]
    assert inside == pytest.approx([0.5, 0.9], abs=4 * 0.5 / 4000**0.5)


def test_bands_follow_x_in_order():
    fit, x = bj.laplace(line(X, Y), seed=0), np.array([2.0, -1.0, 0.0])
    median, observed = fit.plot_predictive("y", pd.Series(X, name="dose")).axes[0].lines
    np.testing.assert_array_equal(observed.get_xydata(), np.column_stack([X, Y]))
    assert median.axes.get_xlabel() == "dose"
    (median,) = fit.plot_predictive("mean", x, fit.predict(x)).axes[0].lines
    a, b = exact_line()[0]
    np.testing.assert_allclose(median.get_ydata(), a + b * np.sort(x), atol=0.03)
    with pytest.raises(bj.Error, match="each of the 30 elements of 'y'"):
        fit.plot_predictive("y", x)
    with pytest.raises(bj.Error, match="'a' has shape"):
        fit.plot_predictive("a")
    with pytest.raises(bj.Error, match="two elements"):
        fit.plot_pairs(sites=["a"])


def test_shrinkage_keeps_each_group_with_its_label():
    names = [rf"$\nonsense{i}$" for i in range(8)]  # Read as a formula, it would fail to draw.
    fit = bj.laplace(bj.model(schools, coords={"school": names})(EFFECTS, ERRORS), seed=0)
    axes = fit.plot_shrinkage("theta", list(EFFECTS)).axes[0]
    unpooled, means = (curve.get_xdata()[-1] for curve in axes.lines)
    assert (unpooled, means) == (28, pytest.approx(fit.draws["theta"][..., 0].mean()))
    assert "nonsense0" in axes.get_yticklabels()[-1].get_text()
    assert len(fit.plot_pairs().axes) == 10

    by_name = pd.Series(EFFECTS, names).sort_values()
    again = fit.plot_shrinkage("theta", by_name).axes[0]
    for first, second in zip(axes.lines, again.lines):
        np.testing.assert_array_equal(first.get_xydata(), second.get_xydata())
    for bad in (by_name.rename(str.upper), None):
        with pytest.raises(bj.Error, match="`unpooled`"):
            fit.plot_shrinkage("theta", bad)
    chosen = fit.plot_pairs(sites=["tau", f"theta[{names[6]}]"]).axes[0].lines[0]
    np.testing.assert_array_equal(chosen.get_ydata(), fit.draws["theta"][0, :, 6])


def test_binary_data_show_their_mean_and_no_masked_values():
    @bj.model
    def votes(y):
        p = bj.sample("p", dist.Beta(1, 1))
        bj.deterministic("one", 1.0 + 0 * p)
        bj.deterministic("odds", p / (1 - p))
        bj.sample("y", dist.Bernoulli(p).mask(y >= 0), obs=y)

    fit = bj.nuts(votes(np.array([1, 1, 0, -999, 1])), seed=0)
    days = pd.Series(pd.date_range("2024-01-01", periods=5, tz="Asia/Tokyo"))
    mean, observed = fit.plot_predictive("y", days).axes[0].lines
    np.testing.assert_allclose(mean.get_ydata(), 4 / 6, atol=0.04)
    np.testing.assert_array_equal(observed.get_ydata(), [1, 1, 0, np.nan, 1])
    (axes,) = fit.plot_pairs().axes
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("p", "odds")
    for bad in [("y", None, fit.predict()["y"]), (["y"],), ("z",)]:
        with pytest.raises(bj.Error):
            fit.plot_predictive(*bad)


def test_the_contours_of_a_nuts_fit_compile_nothing(compilations):
    fit = bj.nuts(line(X, Y), seed=0)
    compilations.clear()
    points, *curves = fit.plot_pairs(sites=["a", "b"]).axes[0].lines
    inside = [Path(c.get_xydata()).contains_points(points.get_xydata()).mean() for c in curves]
    assert inside == pytest.approx([0.5, 0.9], abs=4 * 0.5 / 1500**0.5)
    assert not compilations


def test_many_groups_shrink_along_a_diagonal_and_pairs_mark_divergences():
    draws = np.random.default_rng(0).normal(size=(1, 50, 101))
    unpooled = np.where(np.arange(101) == 7, 9.0, 0.0)
    (axes,) = plots.shrinkage("u", draws, unpooled, None).axes
    np.testing.assert_allclose(axes.lines[0].get_data(), [unpooled, draws[0].mean(axis=0)])
    assert axes.texts[0].get_text() == "u[7]"

    sites, bad = {"u": draws[..., 0], "z": (draws[..., 1] > 0) * 1}, draws[..., 2] > 1
    points, marked = plots.pairs(plots.elements(sites, {}, None), sites, None, bad).axes[0].lines
    np.testing.assert_array_equal(np.rint(points.get_ydata()), sites["z"][0])
    np.testing.assert_array_equal(marked.get_xydata(), points.get_xydata()[bad[0]])
    assert len(set(points.get_ydata())) == 50
