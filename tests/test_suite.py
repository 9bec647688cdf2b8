"""NUTS with defaults against the reference posteriors, where they are at hand."""

import contextlib
import warnings

import numpy as np
import pytest

import bayesjax as bj
from bayesjax.inference.initialisation import in_own_coordinates
from bayesjax.mcmc.warmup import Settings
from bayesjax.results.convergence import ess_mean
from benchmarks.accuracy import least_ess, worst_error
from tests.conftest import shared_module
from tests.problems import warned

suite = shared_module("suite/models.py")
# Rare excursions decide the sd of `a`: long chains give from 0.94 to 1.3 for one element.
QUANTILES_ONLY = {"election88": True, "irt_2pl": ["a"]}
# The reference is an importance sample whose tail in `sigma_e` is too light. It puts the 95% point
# at 2.46; 24,000 draws put it at 2.7, and an integration that shares no code with ours at 3.0.
MEDIANS_ONLY = {"election88": ["e", "sigma_e"]}


@pytest.mark.parametrize("name", suite.CASES)
def test_matches_the_reference_with_three_seeds(name):
    function, data, reference = suite.load(name)
    posterior = bj.model(function)(**data)  # A warning about the data or the model fails the test.
    for seed in range(3):
        # Under ten divergences come by chance, and the reference would show any harm from them.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\d of \d+ transitions diverged")
            draws = (fit := bj.nuts(posterior, seed=seed)).draws
        assert warned(fit) <= {"divergences"}
        whole = {k: own for k, own in reference.items() if k not in MEDIANS_ONLY.get(name, ())}
        verdict = worst_error(draws, whole, quantiles_only=QUANTILES_ONLY.get(name, False))
        assert verdict.passed, verdict
        for site in MEDIANS_ONLY.get(name, ()):
            below = np.atleast_3d(draws[site] < reference[site]["q50"])
            assert np.all(np.abs(below.mean(axis=(0, 1)) - 0.5) < 4 * 0.5 / ess_mean(below) ** 0.5)
        assert least_ess(draws, reference) > 400


def test_rounding_does_not_decide_whether_crossed_effects_are_rescaled():
    function, data, _ = suite.load("election88")
    model = bj.model(function)
    for step in range(20):  # The search is chaotic, so that each of these takes its own path.
        posterior = model(**{**data, "x": data["x"] * (1 + 1e-9 * step)})
        assert in_own_coordinates(posterior.target(), 0, Settings(), None)[0].target.sites


@pytest.mark.parametrize(
    ("name", "statistic", "limit"),
    [("eight_schools", "mean", 0.15), ("radon", "mean", 0.15), ("election88", "q50", 0.35)],
)
def test_laplace_fits_the_hierarchies(name, statistic, limit):
    function, data, reference = suite.load(name)
    # The scales of election88's small factors have tails that put their spreads off by half.
    with pytest.warns(match="tail is long") if name == "election88" else contextlib.nullcontext():
        draws = bj.laplace(bj.model(function)(**data), seed=0).draws
    for site, truth in reference.items():
        found = (np.mean if statistic == "mean" else np.median)(draws[site], axis=(0, 1))
        np.testing.assert_array_less(np.abs(found - truth[statistic]), limit * truth["sd"])


def test_laplace_warns_where_effects_multiply_each_other():
    function, data, reference = suite.load("irt_2pl")
    with pytest.warns(bj.InferenceWarning, match=r"Run `bj\.nuts"):
        fit = bj.laplace(bj.model(function)(**data), draws=500, seed=0)
    (site,) = {site for finding in fit.findings if finding.is_warning for site in finding.sites}
    draws, truth = fit.draws[site], reference[site]
    shifts = np.abs(draws.mean((0, 1)) - truth["mean"]) / truth["sd"]
    spreads = np.abs(np.log(draws.std((0, 1)) / truth["sd"]))
    assert shifts.max() > 0.3 or spreads.max() > np.log(1.25)  # what `laplace` promises
