import pickle
import subprocess
import sys
import threading
from pathlib import Path

import arviz
import numpy as np
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import stats

import bayesjax as bj
from bayesjax import demo, dist
from tests.problems import GROUP, X, Y, assert_moments, coin, exact_line, groups, line, linear


@pytest.fixture(scope="module")
def fit():
    return bj.nuts(line(X, Y), seed=0)


def test_summary_has_the_exact_interval(fit):
    mean, covariance = exact_line()
    truth = stats.norm(mean[1], covariance[1, 1] ** 0.5)
    row = fit.summary(prob=0.8).loc["b"]
    error = np.sqrt(0.1 * 0.9 / row["ess_tail"]) / truth.pdf(truth.ppf(0.1))
    np.testing.assert_allclose(row[["10%", "90%"]], truth.interval(0.8), atol=4.5 * error)
    assert list(fit.summary(interval="hdi", sites="a").index) == ["a"]


def test_prediction_at_new_rows_is_the_exact_predictive(fit):
    new, (mean, covariance) = np.array([-3.0, 0, 4]), exact_line()
    design = np.column_stack([np.ones(3), new])
    variance = np.diag(design @ covariance @ design.T)
    predicted = fit.predict(x=new)
    assert set(predicted) == {"mean", "y"}
    assert_moments(predicted["mean"], design @ mean, variance**0.5)
    assert_moments(predicted["y"], design @ mean, (variance + 0.49) ** 0.5)
    np.testing.assert_array_equal(fit.predict(new, np.zeros(3))["y"], predicted["y"])
    with pytest.raises(bj.DataError, match=r"`x` is missing.*row 1"):
        fit.predict(np.array([0, np.nan]))


def test_prediction_without_arguments_replicates_and_takes_options(fit):
    replicated = fit.predict()
    assert_moments(replicated["y"][..., :3] - fit.draws["mean"][..., :3], 0, 0.7)
    few = fit.predictor(seed=1, draws=10, sites=["y"])()
    assert {name: value.shape for name, value in few.items()} == {"y": (4, 10, 30)}


def test_groups_that_the_model_counts_need_not_all_be_among_the_new_rows():
    @bj.model
    def counted(group, y=None):
        means = bj.sample("means", dist.Normal(0, 5).expand([group.max() + 1]))
        bj.sample("y", dist.Normal(means[group], 0.7), obs=y)

    fit = bj.laplace(counted(GROUP, Y), seed=0)
    assert_moments(fit.predict(np.array([1, 0]))["y"] - fit.draws["means"][..., [1, 0]], 0, 0.7)


def test_prediction_refuses_a_column_that_multiplies_the_rows():
    @bj.model
    def two(x, z, y=None):
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal()) * x + z), obs=y)

    with pytest.raises(bj.DataError, match=r"'y' the shape \(30, 30\)"):
        bj.laplace(two(X, X, Y)).predict(X, X[:, None])


def test_a_scan_is_simulated_forwards():
    @bj.model
    def walk(y):
        drift = bj.sample("drift", dist.Normal(0, 0.1))
        scan(lambda last, seen: (bj.sample("y", dist.Normal(last + drift), obs=seen), None), 0.0, y)

    steps = np.arange(1, 6)
    assert_moments(
        bj.prior_predictive(walk(Y[:5]), seed=0)["y"], 0, np.sqrt(steps + steps**2 / 100)
    )


def test_a_scan_past_its_series_is_a_forecast():
    @bj.model
    def walk(y, future=0):
        drift = bj.sample("drift", dist.Normal(0, 1e-6))
        with handlers.condition(data={"y": y}):
            scan(
                lambda last, _: (bj.sample("y", dist.Normal(last + drift)), None),
                0.0,
                None,
                len(y) + future,
            )

    path = bj.laplace(walk(Y[:5]), seed=0).predict(Y[:5], future=3)["y"]
    np.testing.assert_array_equal(path[0, 0, :5], Y[:5])
    assert_moments(path[..., 5:], Y[4], np.sqrt([1, 2, 3]))


def test_prior_predictive():
    draws = bj.prior_predictive(coin(3, 10, 2.0, 5.0), draws=4000, seed=0)
    truth = stats.betabinom(10, 2, 5)
    assert_moments(draws["heads"], truth.mean(), truth.std())
    with pytest.raises(bj.ModelError, match="'beta' has an improper prior"):
        bj.prior_predictive(linear(X[:, None], Y))


def test_arviz_works_as_installed(fit, tmp_path):
    import matplotlib

    matplotlib.use("agg")
    data = fit.to_arviz(posterior_predictive=True)
    assert (
        data.posterior["mean"].dims
        == data.posterior_predictive["y"].dims
        == ("chain", "draw", "row")
    )
    np.testing.assert_array_equal(data.observed_data["y"], Y)
    np.testing.assert_allclose(
        data.log_likelihood["y"], stats.norm(fit.draws["mean"], 0.7).logpdf(Y)
    )
    assert not data.sample_stats["diverging"].any()
    exact = 0
    for row in range(30):
        mean, covariance = exact_line(np.delete(X, row), np.delete(Y, row))
        design = np.array([1, X[row]])
        exact += stats.norm(design @ mean, np.sqrt(design @ covariance @ design + 0.49)).logpdf(
            Y[row]
        )
    loo = arviz.loo(data)
    # The Monte Carlo error of the sum is about sqrt(parameters / ESS), or 0.03.
    assert loo.elpd == pytest.approx(exact, abs=0.2)
    rival = bj.laplace(groups(GROUP, Y), seed=0).to_arviz()
    assert arviz.compare({"groups": rival, "line": data}).index[0] == "line"
    arviz.plot_trace(data, var_names=["a"])
    arviz.plot_energy(data)
    pytest.importorskip("h5py")
    data.to_netcdf(tmp_path / "fit.nc")
    np.testing.assert_array_equal(
        arviz.from_netcdf(tmp_path / "fit.nc").posterior["a"], fit.draws["a"]
    )


def test_labels_reach_every_output_and_stay_text():
    labels = ["<b>ash</b>", "elm", "oak"]
    named = bj.model(groups, coords={"tree": labels}, dims={"means": ["tree"]})
    fit = bj.laplace(named(GROUP, Y), seed=0)
    assert list(fit.to_arviz().posterior["tree"].values) == labels
    for result in (fit, fit.mode):
        assert "means[elm]" in result.summary().index and "means[elm]" in repr(result)
        assert "<b>ash" not in result._repr_html_() and "&lt;b&gt;ash" in result._repr_html_()
    with pytest.raises(bj.ModelError, match="2 labels for 'tree'"):
        bj.model(groups, coords={"tree": labels[:2]}, dims={"means": ["tree"]})(GROUP, Y)


def test_results_pickle_into_a_new_process(tmp_path):
    @bj.model
    def local(x, y=None):
        bj.sample("y", dist.Normal(bj.sample("b", dist.Normal()) * x, 1.0), obs=y)

    comparison = bj.compare(local(X, Y), seed=0)
    (tmp_path / "results").write_bytes(pickle.dumps(comparison))
    script = """if True:
        import pickle
        comparison = pickle.load(open("results", "rb"))
        mode, laplace, nuts, _ = comparison.results.values()
        print(comparison, mode, laplace.corrected(), nuts)
        print(nuts.predict([1.0, 2.0])["y"].sum().hex())
    """
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.stdout.endswith(
        comparison.results["nuts"].predict([1.0, 2.0])["y"].sum().hex() + "\n"
    ), run.stderr


def test_results_stored_in_format_1_open():
    comparison = pickle.loads((Path(__file__).parent / "format_1.pickle").read_bytes())
    mode, laplace, nuts = comparison.results.values()
    assert mode.params["p"] == pytest.approx(0.3) and mode.iterations > 1
    assert mode.standard_errors["p"] == pytest.approx(np.sqrt(0.21 / 100))
    assert laplace.corrected().draws["p"].shape == (1, 400) and nuts.diagnostics.divergences == 0
    assert_moments(nuts.draws["p"], *stats.beta(31, 71).stats("mv") ** np.array([1, 0.5]), 100)
    assert "NUTS" in repr(nuts) and "Methods" in repr(comparison)


def test_results_stored_in_format_2_open_with_their_models():
    stored = pickle.loads((Path(__file__).parent / "format_2.pickle").read_bytes())
    truth = stats.beta(31, 71)
    assert stored["exact"].log_evidence == pytest.approx(-np.log(101))
    assert stored["exact"].predictive()["heads"].mean == pytest.approx(100 * truth.mean())
    assert stored["likelihood"].likelihood_only
    assert stored["likelihood"].standard_errors["p"] == pytest.approx(np.sqrt(0.21 / 100))
    assert_moments(bj.nuts(stored["nuts"], draws=1000).draws["p"], truth.mean(), truth.std())
    assert "z" in stored["marginal"].integrated and "theta[7]" in stored["marginal"].summary().index


def test_draws_survive_a_model_that_cannot_be_pickled():
    lock = threading.Lock()

    @bj.model
    def guarded(x, y):
        with lock:
            line(x, y)

    fit = bj.laplace(guarded(X, Y), seed=0)
    restored = pickle.loads(pickle.dumps(fit))
    assert restored.summary().equals(fit.summary())
    assert restored.standard_errors["a"] == fit.standard_errors["a"]
    with pytest.raises(bj.Error, match="did not survive pickling"):
        restored.predict()


def test_compare_accepts_a_gaussian_and_reports_a_missing_mode():
    comparison = bj.compare(line(X, Y), seed=0)
    assert comparison.methods["good_enough"].all() and (comparison.methods["run_s"] > 0).all()
    assert comparison.estimates.loc[("b", "map"), "estimate"] == pytest.approx(exact_line()[0][1])
    arcsine = bj.compare(coin(0, 3, 0.5, 0.5), seed=0)
    assert "MAP gave no answer. There is no mode" in arcsine.verdict
    assert "<table" in arcsine._repr_html_()


def test_the_demo_matches_the_published_fit_and_rejects_the_cheap_answers(capsys):
    mode = bj.find_map(demo.o_rings(demo.TEMPERATURE, demo.DAMAGE))
    np.testing.assert_allclose(mode.summary(), [[15.0429, 7.3786], [-0.23216, 0.10824]], rtol=5e-5)
    demo.main()
    assert "Laplace is not good enough" in capsys.readouterr().out
