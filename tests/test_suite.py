"""NUTS with defaults against the reference posteriors, where they are at hand."""

import warnings

import pytest

import bayesjax as bj
from benchmarks.accuracy import least_ess, worst_error
from tests.conftest import shared_module

suite = shared_module("suite/models.py")


@pytest.mark.parametrize("name", suite.CASES)
def test_matches_the_reference_with_three_seeds(name):
    function, data, reference = suite.load(name)
    posterior = bj.model(function)(**data)  # A warning about the data or the model fails the test.
    for seed in range(3):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"\d of \d+ transitions diverged")
            draws = bj.nuts(posterior, seed=seed).draws
        verdict = worst_error(draws, reference, quantiles_only=name == "election88")
        assert verdict.passed, verdict
        assert least_ess(draws, reference) > 400
