"""Devices, sharding and single precision, all on CPUs."""

import pickle
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest

import bayesjax as bj
from tests import hierarchies
from tests.problems import X, Y, line, logistic
from tests.test_gpu import simulated


def outputs(*calls):
    """What each of these scripts printed, all running at once."""
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "text": True}
    runs = [
        subprocess.Popen([sys.executable, "-m", "tests.sharded", *call], **options)
        for call in calls
    ]
    try:
        return [run.communicate(timeout=280)[0].splitlines()[-1] for run in runs]
    finally:
        for run in runs:
            run.kill()


def test_rows_chains_and_data_sets_on_four_devices():
    assert outputs(["devices"]) == ["passed"]


def test_two_processes_that_each_hold_their_own_rows():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = outputs(["host", address, "0"], ["host", address, "1"])
    assert first.startswith("passed") and first == second


def test_the_accelerators_programs_are_right_and_lower_for_cuda():
    assert outputs(["bare"]) == ["passed"]


@pytest.mark.parametrize("device", ["tpu", "cpu:99", "banana", 3, []])
def test_a_missing_device_is_a_clear_error(device):
    with pytest.raises(bj.Error, match=r"no device.*cpu:0|`device` must be"):
        bj.model(line, device=device)


def test_a_fit_from_a_device_that_is_gone_still_predicts():
    posterior = line(X, Y)
    fit = bj.laplace(posterior, draws=10, seed=0)
    expected = fit.predict()["y"]
    posterior.target().model.definition = replace(line.definition, device=[("tpu", 3)])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fit)).predict()["y"], expected)


@pytest.mark.parametrize("name", ["looked_up", "nested", "standard_slopes"])
def test_single_precision_gives_the_same_density_to_its_rounding(name):
    double = hierarchies.bound(name)
    single = bj.model(hierarchies.MODELS[name][0], precision="float32")()
    position = 0.3 * np.random.default_rng(0).normal(size=len(double.coordinates))
    assert "float32" in single.explain()
    gap = np.abs(single.gradient(position) - double.gradient(position)).max()
    assert 0 < gap < 1e-5 * np.abs(double.gradient(position)).max()


@pytest.mark.parametrize("verb", [bj.find_map, bj.laplace, bj.nuts])
def test_single_precision_stops_where_rounding_matters(verb):
    @bj.model(precision="float32")
    def level(y):
        bj.sample("y", dist.StudentT(4.0, bj.sample("mu", dist.Normal(1e6, 10.0)), 1.0), obs=y)

    with pytest.raises(bj.Error, match="float32"):
        verb(level(1e6 + np.random.default_rng(0).standard_t(4, 100)), seed=0)


def test_a_search_that_stalls_in_single_precision_says_so():
    x, y, *_ = simulated(3000, 2)
    x = np.column_stack([np.ones(3000), x[:, 0] + 3e6])
    with pytest.raises(bj.Error, match="float32"):
        bj.find_map(bj.model(logistic, precision="float32")(x, y), seed=0)
