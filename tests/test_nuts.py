import gc
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.mcmc import chains
from tests.problems import (
    EFFECTS,
    ERRORS,
    X,
    Y,
    assert_moments,
    coin,
    exact_line,
    flat,
    line,
    linear,
    logistic,
    regression_data,
    schools,
    warned,
)  # fmt: skip


def test_matches_a_beta_and_starts_from_the_mode():
    fit, truth = bj.nuts(coin(7, 10), seed=0), stats.beta(8, 4)
    assert fit.draws["p"].shape == (4, 1000) and fit.diagnostics.start == "the mode"
    assert_moments(fit.draws["p"], truth.mean(), truth.std(), least=1000)
    assert fit.mode.params["p"] == pytest.approx(8 / 12)


@pytest.mark.parametrize("seed", range(3))
def test_matches_a_regression_in_any_units(seed):
    x, y, _ = regression_data(seed)
    units, size = 10 ** np.random.default_rng(seed).uniform(-6, 9, 3), 10.0 ** (7 * seed - 6)
    fit = bj.nuts(linear((x + np.array([0, 0, 1e5])) * units, y * size), seed=seed)
    estimate, residual = np.linalg.lstsq(x, y)[:2]
    sd = np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * residual / (120 - 3 - 3))
    assert_moments(fit.draws["beta"][..., 1:] * units[1:] / size, estimate[1:], sd[1:], least=1000)


def test_simulation_based_calibration():
    @bj.model
    def waits(y=None):
        shape, rate = bj.sample("shape", dist.Gamma(4.0, 2.0)), bj.sample("rate", dist.LogNormal())
        with bj.plate("row", 6):
            bj.sample("y", dist.Gamma(shape, rate), obs=y)

    prior, ranks = bj.prior_predictive(waits(), draws=200, seed=0), []
    with pytest.warns(bj.InferenceWarning):  # These runs are too short for the checks.
        for index, y in enumerate(prior["y"][0]):
            draws = bj.nuts(waits(y), chains=1, draws=190, seed=index).draws
            ranks.append(
                [np.sum(draws[k][0, ::10] < prior[k][0, index]) for k in ("shape", "rate")]
            )
    for column in np.transpose(ranks):
        assert stats.chisquare(np.bincount(column // 2, minlength=10)).pvalue > 1e-3


def test_without_rescaling_a_funnel_is_not_started_in_and_warns():
    with pytest.warns(bj.InferenceWarning):
        fit = bj.nuts(bj.model(schools, optimize=False)(EFFECTS, ERRORS), seed=0, max_thinning=1)
    assert "no mode was found ('tau')" in fit.diagnostics.start and fit.mode is None
    assert np.median(fit.draws["tau"]) > 1


def test_a_large_correlated_gaussian():
    scales = 10 ** np.linspace(-3, 3, 600)

    def log_density(x):
        return -0.5 * jnp.sum((x / scales) ** 2) - 5 * jnp.sum(x / scales) ** 2

    draws = bj.nuts(bj.from_log_density(log_density, np.ones(600)), seed=0).draws["x"] / scales
    assert_moments(draws[..., ::60], 0, np.sqrt(1 - 10 / 6001))
    assert_moments(draws.sum(axis=2), 0, np.sqrt(600 / 6001))


def test_separation_beside_many_random_effects_is_refused():
    rng = np.random.default_rng(0)
    groups, treated = rng.integers(400, size=3000), np.arange(3000) < 20
    counts = rng.poisson(np.exp(0.5 * rng.normal(size=400)[groups])) * ~treated

    def model():
        effects = bj.sample("u", dist.Normal(0, bj.sample("sd", dist.HalfNormal())).expand([400]))
        rate = jnp.exp(effects[groups] + bj.sample("b", flat()) * treated)
        bj.sample("y", dist.Poisson(rate), obs=counts)

    with pytest.raises(bj.ConvergenceError, match="'b' runs away"):
        bj.nuts(bj.model(model)(), seed=0)


def test_improper_posteriors_are_refused():
    x, _, y = regression_data()
    with pytest.raises(bj.ConvergenceError, match="separated"):
        bj.nuts(logistic(x, 1 * (x[:, 1] > 0)), seed=0)
    with pytest.raises(bj.ConvergenceError, match="singular"):
        bj.nuts(logistic(x[:, [0, 1, 1]], y), seed=0)


def test_a_missed_mode_is_reported():
    @bj.model
    def squared():
        bj.sample("y", dist.Normal(bj.sample("root", dist.Normal(0, 5)) ** 2, 0.1), obs=9.0)

    with pytest.warns(bj.InferenceWarning, match=r"missed a mode at root = -?3.*50%"):
        bj.nuts(squared(), seed=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draws": 40}, "worth only"),
        ({"draws": 5}, "too few draws"),
        ({"max_depth": 1, "target_accept": 0.99, "max_thinning": 1}, "disagree about.*cut short"),
    ],
)
def test_failed_checks_warn_in_words(options, message):
    with pytest.warns(bj.InferenceWarning, match=message):
        assert bj.nuts(line(X, Y), seed=0, **options).warnings


def test_divergences_warn():
    @bj.model
    def bounded(y):
        bj.sample("y", dist.Uniform(0, bj.sample("top", dist.Pareto(1.0, 2.0))), obs=y)

    with pytest.warns(bj.InferenceWarning, match="diverged.*declare that bound"):
        assert bj.nuts(bounded(np.array([1.0, 3.0])), seed=0).draws["top"].min() >= 3


def test_a_slow_chain_is_run_longer_and_thinned():
    with pytest.warns(bj.InferenceWarning, match="cut short"):
        crawling = {"max_depth": 2, "target_accept": 0.999, "trajectory": "doubling"}
        fit = bj.nuts(line(X, Y), seed=0, max_thinning=64, **crawling)
    assert warned(fit) == {"max_depth"}
    assert fit.diagnostics.thinning > 1 and fit.draws["a"].shape == (4, 1000)


def test_init_is_where_the_chains_start(monkeypatch):
    starts = []
    adapt = chains.Chains.adapt

    def spy(self, *args, **kwargs):
        starts.append(self.points.position)
        return adapt(self, *args, **kwargs)

    monkeypatch.setattr(chains.Chains, "adapt", spy)
    fit, (mean, covariance) = bj.nuts(line(X, Y), init={"a": 40}, seed=0), exact_line()
    assert np.all(starts[0][:, 0] == 40) and np.ptp(starts[0][:, 1]) > 0
    assert_moments(fit.draws["a"], mean[0], covariance[0, 0] ** 0.5)


def test_ctrl_c_keeps_the_draws_so_far(monkeypatch):
    whole = bj.nuts(line(X, Y), seed=0)
    parallel, calls = chains.in_parallel, []

    def interrupted(function, items, worth):
        calls.append(results := parallel(function, items, worth))
        if sum(chunk[0].shape[1] for chunk in calls) > whole.diagnostics.warmup + 700:
            raise KeyboardInterrupt
        return results

    monkeypatch.setattr(chains, "in_parallel", interrupted)
    with pytest.warns(bj.InferenceWarning, match="interrupted"):
        draws = bj.nuts(line(X, Y), seed=0).draws["a"]
    assert 500 <= draws.shape[1] <= 700
    np.testing.assert_array_equal(draws, whole.draws["a"][:, : draws.shape[1]])


def test_draws_do_not_depend_on_chunks(monkeypatch):
    expected = bj.nuts(line(X, Y), seed=3).draws["a"]
    monkeypatch.setattr(chains, "_CHUNK_SECONDS", 1e-4)
    np.testing.assert_array_equal(bj.nuts(line(X, Y), seed=3).draws["a"], expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the cores")
def test_draws_do_not_depend_on_the_number_of_cores():
    script = """if True:
        import os, sys
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
        import numpy as np, bayesjax as bj
        from tests.problems import logistic
        rng = np.random.default_rng(0)
        posterior = logistic(rng.normal(size=(20_000, 30)), rng.integers(2, size=20_000))
        print(bj.nuts(posterior, draws=50, seed=0).draws["beta"].sum().hex())
    """
    root = os.path.dirname(os.path.dirname(__file__))
    runs = [
        subprocess.run([sys.executable, "-c", script, n], cwd=root, capture_output=True, check=True)
        for n in ("1", "64")
    ]
    assert runs[0].stdout.startswith((b"0x", b"-0x")) and runs[0].stdout == runs[1].stdout


def test_progress_shows_when_asked_and_not_in_logs(capsys):
    bj.nuts(line(X, Y), seed=0)
    assert not capsys.readouterr().err
    bj.nuts(line(X, Y), seed=0, progress=True)
    assert "Sampling" in capsys.readouterr().err


def test_progress_shows_while_the_start_is_still_sought(capsys, monkeypatch):
    shown = []

    def slow(*arguments):
        for _ in range(600):  # A minute, only if the bar never shows.
            shown.append(capsys.readouterr().err)
            if "finding a start" in "".join(shown):
                raise KeyboardInterrupt
            time.sleep(0.1)

    monkeypatch.setattr("bayesjax.inference.nuts.initialise", slow)
    with pytest.raises(KeyboardInterrupt):
        bj.nuts(line(X, Y), seed=0, progress=True)
    assert "bayesjax-progress" not in [thread.name for thread in threading.enumerate()]


def test_fits_from_several_threads_agree_with_serial_ones():
    def fit(seed):
        posterior = line(X, Y + seed) if seed % 2 else coin(seed + 10, 40)
        results = bj.nuts(posterior, seed=seed), bj.laplace(posterior, seed=seed)
        return [*results[0].draws.values(), *results[1].predict().values()]

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(fit, range(12)))
    for seed, arrays in enumerate(together):
        for one, other in zip(arrays, fit(seed), strict=True):
            np.testing.assert_array_equal(one, other)


def test_refits_leave_memory_flat():
    @bj.model
    def robust(x, y):
        bj.sample("y", dist.StudentT(5, x @ bj.sample("beta", flat(2)), y.std()), obs=y)

    def resident_after(seeds):
        for seed in seeds:
            data = np.random.default_rng(seed).normal(size=(20_000, 3))  # half a megabyte
            bj.find_map(robust(data[:, :2], data[:, 2]), seed=0)
            bj.nuts(line(X, data[:30, 0]), seed=0)
        gc.collect()
        return psutil.Process().memory_info().rss

    before = resident_after(range(20))
    assert resident_after(range(20, 220)) - before < 25e6  # Keeping the data would take 96e6.


@pytest.mark.parametrize("size", [1, 3])
def test_warm_up_recovers_from_a_metric_that_is_far_too_wide(size):
    """The Hessian of exp(-x**4) vanishes at its mode."""
    posterior = bj.from_log_density(lambda x: -jnp.sum(x**4), np.full(size, 0.3))
    for seed in range(8):
        fit = bj.nuts(posterior, seed=seed)
        assert fit.diagnostics.step_size > 0.1
        assert_moments(fit.draws["x"][..., 0], 0, stats.gennorm(4).std())
