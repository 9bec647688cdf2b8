import datetime

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesjax.results.export import to_arviz
from bayesjax.runtime.errors import Error

az = pytest.importorskip("arviz")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(2, 200, *shape))


def reloaded(data, tmp_path):
    path = str(tmp_path / "fit.nc")
    pytest.importorskip("h5py")  # It has no build for Python 3.15.
    data.to_netcdf(path)
    return az.from_netcdf(path)


def fit(shift=0.0):
    """A normal mean, with a plate named like a site and a scoped site."""
    y = np.linspace(-1, 1, 12)
    mu = shift + normal() / 12**0.5
    groups = {
        "posterior": {"school/mu": mu, "school": normal(2), "energy": normal(seed=1)},
        "sample_stats": {
            "diverging": normal() > 2.5,
            "energy": normal(seed=2),
            "lp": normal(seed=3),
            "tree_depth": np.full((2, 200), 2),
            "n_steps": np.full((2, 200), 3),
            "acceptance_rate": np.full((2, 200), 0.9),
            "step_size": np.full((2, 200), 0.5),
        },
        "log_likelihood": {"y": -0.5 * (y - mu[..., None]) ** 2},
        "posterior_predictive": {"y": mu[..., None] + normal(12)},
        "observed_data": {"y": y},
    }
    dims = {"school": ["school"], "y": ["y"], "energy": []}
    return to_arviz(groups, dims, {"school": ["Choate", "Deerfield"]}, {"seed": 2**63})


def test_the_export_is_a_data_tree():
    assert type(fit()).__name__ == "DataTree"


def test_summary_loo_and_compare():
    data = fit()
    summary = az.summary(data, round_to="none")
    assert list(summary.index) == ["school.mu", "school[Choate]", "school[Deerfield]", "energy"]
    assert_allclose(float(summary.loc["energy", "mean"]), normal(seed=1).mean())
    assert az.loo(data, pointwise=True).pareto_k.shape == (12,)
    assert list(az.compare({"far": fit(1.0), "near": data}).index) == ["near", "far"]


def test_plots():
    pytest.importorskip("matplotlib").use("agg")
    import matplotlib.pyplot as plt

    az.plot_trace(fit())
    az.plot_energy(fit())
    plt.close("all")


def test_netcdf_round_trip(tmp_path):
    data = fit()
    back = reloaded(data, tmp_path)
    assert int(back.attrs["seed"]) == int(back.posterior.attrs["seed"]) == 2**63
    assert back.sample_stats["diverging"].dtype == bool
    assert_array_equal(back.posterior["school"], normal(2))
    assert back.observed_data["y"].dims == ("y_dim",)


@pytest.mark.parametrize("value", [0, 2**63 - 1, 2**63 + 1, 2**70, 0.5, "nuts"])
def test_attributes_survive_exactly(value, tmp_path):
    back = reloaded(to_arviz({"posterior": {"x": normal()}}, {}, {}, {"a": value}), tmp_path)
    assert type(value)(back.attrs["a"]) == value


def test_awkward_names(tmp_path):
    dims = {
        "a": ["chain", "draw", "sample"],
        "cov": ["g", "g"],
        "b": ["g_2", None],
        "c/d": ["a", "a_dim", "e/f"],
        "draw": [],
    }
    sites = {site: normal(*[2] * len(names)) for site, names in dims.items()}
    data = to_arviz({"posterior": sites}, dims, {"g": ["u", "v"], "a": [5, 6]}, {})
    posterior = reloaded(data, tmp_path).posterior
    assert {name: array.dims[2:] for name, array in posterior.data_vars.items()} == {
        "a": ("chain_dim", "draw_dim", "sample_dim"),
        "cov": ("g", "g_2_dim"),
        "b": ("g_2", "b_dim_1"),
        "c.d": ("a_dim_dim", "a_dim", "e.f"),
        "draw_": (),
    }
    assert list(posterior["g_2_dim"].values) == ["u", "v"]
    assert list(posterior["a_dim_dim"].values) == [5, 6]
    assert len(az.summary(data)) == 25


def test_summed_event_axes_keep_the_leading_dimensions():
    groups = {"log_likelihood": {"y": normal(3)}, "observed_data": {"y": np.ones((3, 2)), "n": 4}}
    data = to_arviz(groups | {"sample_stats": {}}, {"y": ["row", "event"]}, {"unused": [1]}, {})
    assert data.log_likelihood["y"].dims == ("chain", "draw", "row")
    assert data.observed_data["y"].dims == ("row", "event")
    assert data.observed_data["n"].dims == ()
    assert not hasattr(data, "sample_stats")


def test_gaps_leave_whole_events_and_broadcast_observations():
    kept = np.array([True, False, True])
    groups = {
        "log_likelihood": {"y": normal(3), "z": normal(3), "n": normal(3)},
        "observed_data": {"y": np.eye(3, 2), "z": np.eye(3, 2), "n": 4, "whole": np.ones(3)},
    }
    dims = {"y": ["row", "event"], "whole": ["row"]}
    observed = to_arviz(groups, dims, {}, {}, dict.fromkeys("yzn", kept), False).observed_data
    assert observed["y"].dims == ("y_observation", "event")
    assert observed["z"].dims == ("z_dim_0", "z_dim_1")
    assert_array_equal(observed["y"], np.eye(3, 2)[kept])
    assert_array_equal(observed["z"], np.eye(3, 2)[kept])
    assert observed["n"] == 4 and observed["whole"].shape == (3,)


DAYS = pd.date_range("2024-01-01", periods=2)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (range(3, 5), [3, 4]),
        (pd.Index(["b", "é"], name="other"), ["b", "é"]),
        (pd.Series(["b", "a"], index=[7, 8]), ["b", "a"]),
        (pd.Categorical(["b", "a"]), ["b", "a"]),
        (pd.CategoricalIndex([2, 1]), [2, 1]),
        (pd.array([2, 1], dtype="Int64"), [2, 1]),
        (DAYS, DAYS.to_numpy()),
        (list(DAYS.to_pydatetime()), DAYS.to_numpy()),
        (DAYS.tz_localize("UTC"), DAYS.to_numpy()),
        (DAYS.to_period("D"), ["2024-01-01", "2024-01-02"]),
        ([datetime.date(2024, 1, 1), 3], ["2024-01-01", "3"]),
        (pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]), ["('a', 1)", "('a', 2)"]),
    ],
)
def test_coordinates(labels, expected, tmp_path):
    data = to_arviz({"posterior": {"x": normal(2)}}, {"x": ["g"]}, {"g": labels}, {})
    assert_array_equal(reloaded(data, tmp_path).posterior["g"], expected)
    assert len(az.summary(data)) == 2


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"posterior": {"a/b": normal()}, "log_likelihood": {"a.b": normal()}}, "both be exported"),
        ({"posterior": {"x": normal(3)}}, "2 labels, but length 3"),
        ({"posterior": {"u": normal(3), "v": normal(4)}}, "length 3 in 'u' but 4 in 'v'"),
        ({"posterior": {"a": normal(), "b": normal()[:1]}}, "'chain' has length 2"),
        ({"posterior": {"a": np.ones(3)}}, "chain, draw"),
    ],
)
def test_inconsistent_input_is_refused(groups, message):
    with pytest.raises(Error, match=message):
        to_arviz(groups, {"x": ["g"], "u": ["h"], "v": ["h"]}, {"g": [1, 2]}, {})
