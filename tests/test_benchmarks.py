"""The benchmarks' own logic: what counts as right, and which figures a ratio may use."""

import math

import numpy as np
import pytest
from scipy import stats

from benchmarks import accuracy, heavy_reference, heavy_report, nuts_report
from benchmarks.race import Goal, race
from benchmarks.synthetic import Regression, SmoothCounts
from benchmarks.tables import geometric_mean
from benchmarks.worker import Capped, Failed, Worker

NORMAL = {"mean": 0.0, "sd": 1.0, "q05": -1.645, "q95": 1.645, "mcse_mean": 0.01}
REFERENCE = {"x": {key: np.full(3, value) for key, value in NORMAL.items()}}


def normal_draws(correlation=0.0):
    values = np.random.default_rng(0).standard_normal((4, 1000, 3))
    for draw in range(1, 1000):
        values[:, draw] *= math.sqrt(1 - correlation**2)
        values[:, draw] += correlation * values[:, draw - 1]
    return values


@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.9])
def test_right_draws_pass(correlation):
    assert accuracy.worst_error({"x": normal_draws(correlation)}, REFERENCE).passed


@pytest.mark.parametrize(
    ("spoil", "label"),
    [
        (lambda x: x + 0.15, "mean of x[1]"),
        (lambda x: x * 1.12, "sd of x[1]"),
        (lambda x: x * 0, "spread of x[1]"),
        (lambda x: x * np.nan, "spread of x[1]"),
    ],
)
def test_wrong_draws_fail_by_name(spoil, label):
    values = normal_draws()
    values[..., 1] = spoil(values[..., 1])
    verdict = accuracy.worst_error({"x": values}, REFERENCE)
    assert not verdict.passed
    assert verdict.label == label


def test_a_stuck_chain_cannot_hide_behind_its_own_error():
    values = normal_draws()
    values[0] = 2.0 + 1e-3 * values[0]
    assert not accuracy.worst_error({"x": values}, REFERENCE).passed
    assert accuracy.least_ess({"x": values}, REFERENCE) < 20


def test_quantiles_only_ignores_moments():
    reference = {"x": REFERENCE["x"] | {"mean": np.full(3, 5.0)}}
    assert accuracy.worst_error({"x": normal_draws()}, reference, quantiles_only=True).passed


def record(rate, right=True):
    return {"fits": [{"ess": rate, "seconds": 1.0, "right": right}]}


CAPPED = {"fits": [], "capped_at": 10.0}  # At most 400 ESS per second.


@pytest.mark.parametrize(
    ("peers", "best", "ratio"),
    [
        ({"a": record(500), "b": record(250)}, "a", 2.0),
        ({"a": record(500, right=False), "b": record(250)}, "b", 4.0),
        ({"a": record(500, right=False), "b": CAPPED}, "a", 2.0),
        ({"a": record(100), "b": CAPPED}, "a (open)", 10.0),
        ({"a": {"fits": [], "error": "Crash"}, "b": CAPPED}, "b", 2.5),
    ],
)
def test_the_best_peer(peers, best, ratio):
    result = nuts_report.compare({"bayesjax": record(1000), **peers}, nuts_report.RATE, "bayesjax")
    assert (result.peer, result.ratio) == (best, ratio)


def test_our_wrong_answer_spoils_the_mean():
    records = {"bayesjax": record(1000, right=False), "a": record(1)}
    ratio = nuts_report.compare(records, nuts_report.RATE, "bayesjax").ratio
    assert math.isnan(geometric_mean([4.0, ratio]))


def test_quadrature_matches_importance_sampling():
    case = Regression("logistic", 100, 4)
    proposal = stats.multivariate_t(np.zeros(4), df=5, seed=0)
    noise = proposal.rvs(100_000)
    points = case.mode + noise @ np.linalg.inv(np.linalg.cholesky(case.precision))
    eta = points @ case.problem.data["x"].T
    log_density = eta @ case.problem.data["y"] - np.logaddexp(0, eta).sum(axis=1)
    mean = np.average(points, axis=0, weights=np.exp(log_density - proposal.logpdf(noise)))
    exact = case.reference()["beta"]
    assert np.abs((mean - exact["mean"]) / exact["sd"]).max() < 5 / math.sqrt(50_000)


def test_chain_marginals_surround_the_mode():
    case = SmoothCounts(200)
    exact = case.reference(slice(None))["level"]
    assert np.abs((exact["mean"] - case.mode) / exact["sd"]).max() < 0.2


def test_a_worker_races_reports_errors_and_is_capped():
    case = Regression("poisson", 500, 3)
    with Worker("scipy") as worker:
        worker.load(case.problem)
        ladder = [{"tolerance": 1e3}, {"tolerance": 1e-8}]
        outcome = race(worker, "mode", ladder, Goal(case.distance, cap=60))
        assert len(outcome.times) == 3
        assert outcome.distance < 0.01
        with pytest.raises(Failed, match="TypeError"):
            worker.call("mode")
        worker.load(Regression("poisson", 600, 3).problem)
        with pytest.raises(Capped):  # The new shape has to compile.
            worker.call("mode", 0, tolerance=1e-8, limit=1e-4)
        assert not worker.alive


def peer(*runs, **entry):
    return {"runs": [{"compiling": 40.0, "seconds": 90.0} | run for run in runs]} | entry


@pytest.mark.parametrize(("agrees", "ratio"), [(True, "| 4 |\n"), (False, "| - |\n")])
def test_a_heavy_fit_counts_against_the_best_peer_and_only_if_it_agrees(agrees, ratio):
    ours = {"ess": 2000, "seconds": 50, "gradients": 8000, "warnings": [], "agrees": agrees}
    engines = {
        "bayesjax": {"runs": [ours]},
        "numpyro-diag": peer({"ess": 200, "agrees": True}),
        "numpyro-dense": peer({"ess": 5000, "agrees": False}),
        "nutpie-diag": peer({"capped": True}),
    }
    assert "| 40 | nutpie-diag (capped) | 10 " + ratio in heavy_report.report({"case": engines})


@pytest.mark.parametrize(("pooled", "rate"), [(900, 3), (30, 2)])
def test_pooling_a_peers_chains_never_lowers_its_rate(pooled, rate):
    entry = peer({"ess": 100}, {"ess": 200}, {"ess": 250}, pooled_ess=pooled)
    assert heavy_report.peer_rate(entry) == rate


def test_a_heavy_reference_tells_right_draws_from_wrong():
    rng = np.random.default_rng(0)

    def draws(shift=0.0, width=1.0):
        field = shift + rng.normal(size=(4, 1000, 5, 8))
        field[:, :, 0, 0] = 1.0  # As in a Cholesky factor.
        return {"field": field, "scale": width * rng.standard_cauchy((4, 1000))}

    sites = heavy_reference.summarise(draws())
    assert [site["quantiles_only"] for site in sites.values()] == [False, True]
    cases = draws(), draws(shift=0.2), draws(width=0.5)
    verdicts = [heavy_reference.verdict(case, sites, accuracy.ESS_FLOOR) for case in cases]
    assert [verdict["agrees"] for verdict in verdicts] == [True, False, False]
