import importlib
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayesjax.results.convergence import MIN_DRAWS, convergence, ebfmi, ess_mean
from bayesjax.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
module = importlib.import_module("bayesjax.results.convergence")


def autoregression(phi, chains=4, length=1000, repeat=0.0, seed=0):
    """One AR(1) column for each `phi`; a draw repeats the last with probability `repeat`."""
    rng = np.random.default_rng(seed)
    draws = rng.normal(size=(chains, length, len(phi)))
    for t in range(1, length):
        moved = draws[:, t] + np.asarray(phi) * draws[:, t - 1]
        draws[:, t] = np.where(rng.random((chains, 1)) < repeat, draws[:, t - 1], moved)
    return draws


def awkward_columns(chains, length):
    smooth = autoregression([-0.9, -0.3, 0, 0.5, 0.8, 0.95, 1], chains, length, repeat=0.1)
    x, chain = smooth[..., 3], np.arange(chains)[:, None]
    extra = [
        np.round(x),  # Holds both 0.0 and -0.0.
        np.maximum(np.round(x), -0.0),
        x > 0.3,
        x + chain,
        x * (1 + 3 * chain),
        np.exp(30 * x),  # Most values differ only in bits that the sort overwrites.
        -np.exp(30 * x),
    ]
    return np.concatenate([smooth, np.stack(extra, axis=-1)], axis=-1)


@pytest.mark.parametrize(
    ("chains", "length"), [(4, 1000), (3, 333), (1, 200), (2, 10), (4, 13), (2, 25), (8, 86)]
)
def test_agrees_with_arviz(chains, length):
    az = pytest.importorskip("arviz")
    draws = awkward_columns(chains, length)
    result, mean = convergence(draws), ess_mean(draws)
    for i, x in enumerate(np.moveaxis(draws, -1, 0)):
        assert_allclose(result.ess_tail[i], az.ess(x, method="tail", prob=(0.05, 0.95)), rtol=1e-8)
        assert_allclose(result.ess_bulk[i], az.ess(x, method="bulk"), rtol=1e-8)
        assert_allclose(mean[i], az.ess(x / np.ptp(x), method="mean"), rtol=1e-8)
        if chains > 1:
            with np.errstate(all="ignore"):
                assert_allclose(result.rhat[i], az.rhat(x), rtol=1e-8)


def test_ess_matches_the_autoregressive_formula():
    phi = np.array([-0.3, 0.0, 0.5, 0.8])
    draws = autoregression(phi, length=10_000)
    exact = 40_000 * (1 - phi) / (1 + phi)
    # The relative error is about sqrt(4 * lags / draws): 5% at the 25 lags of the slowest column.
    assert_allclose(ess_mean(draws), exact, rtol=0.15)
    assert_allclose(convergence(draws).ess_bulk, exact, rtol=0.15)


def test_rhat_detects_location_scale_and_drift():
    draws = autoregression([0, 0, 0, 0])
    draws[0, :, 1] += 1
    draws[0, :, 2] *= 3
    draws[:, :, 3] += np.linspace(0, 2, 1000)
    rhat = convergence(draws).rhat
    assert rhat[0] < 1.01
    assert np.all(rhat[1:] > 1.05)
    single = convergence(draws[:1]).rhat
    assert single[0] < 1.01
    assert single[3] > 1.05


def test_chains_stuck_apart_fail():
    result = convergence(np.broadcast_to(np.arange(4.0)[:, None, None], (4, 100, 1)))
    assert result.rhat[0] > 100
    assert result.ess_bulk[0] < 10


def test_constant_and_non_finite_columns_are_nan_and_spare_the_rest():
    draws = autoregression([0.3] * 6, length=100)
    draws[..., 0], draws[..., 5] = 0.1, np.inf
    draws[1, 5, 1], draws[2, 7, 3], draws[0, 0, 4] = np.nan, np.inf, -np.inf
    result = np.array([*convergence(draws), ess_mean(draws)])
    assert np.isnan(result[:, [0, 1, 3, 4, 5]]).all()
    assert_allclose(result[:, 2:3], [*convergence(draws[..., 2:3]), ess_mean(draws[..., 2:3])])


@pytest.mark.parametrize("shape", [(4, MIN_DRAWS - 1, 2), (4, 0, 2), (0, 50, 2), (4, 50, 0)])
def test_too_few_draws_are_nan(shape):
    draws = np.random.default_rng(0).normal(size=shape)
    for values in (*convergence(draws), ess_mean(draws)):
        assert values.shape == shape[2:]
        assert np.isnan(values).all()


@pytest.mark.parametrize("scale", [2.0**-700, 2.0**700])
def test_scale_does_not_matter(scale):
    draws = autoregression([0.5], length=200)
    assert_allclose(convergence(draws * scale), convergence(draws))
    assert_allclose(ess_mean(draws * scale), ess_mean(draws))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float32, float])
def test_any_real_dtype_works_and_is_left_unchanged(dtype):
    floats = np.round(np.abs(autoregression([0.5], length=200))).astype(dtype).astype(float)
    draws = floats.astype(dtype)
    assert_array_equal(convergence(draws), convergence(floats.copy()))
    assert_array_equal(ess_mean(draws), ess_mean(floats.copy()))
    assert_array_equal(draws, floats)


def test_results_do_not_depend_on_threads_or_blocks(monkeypatch):
    draws = awkward_columns(4, 200)
    whole = convergence(draws)
    monkeypatch.setattr(module, "_BLOCK_VALUES", 1600)
    results = []
    for cores in (1, 3):
        monkeypatch.setattr(module, "cores", lambda cores=cores: cores)
        results.append(convergence(draws))
    assert_array_equal(*results)
    assert_allclose(results[0], whole, rtol=1e-10)


def test_temporary_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(module, "cores", lambda: 1)
    draws = np.broadcast_to(autoregression([0.0]), (4, 1000, 2000))
    tracemalloc.start()
    convergence(draws)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < draws.nbytes / 3


def test_ebfmi():
    energy = autoregression([0.8], length=20_000)[..., 0]
    # Exactly 2 (1 - phi), with a standard error of 2 sqrt((1 - phi^2) / n) = 0.0085.
    assert_allclose(ebfmi(energy), 0.4, atol=0.034)
    assert_allclose(ebfmi([[0, 1, 3]]), [2.5 / (7 / 3)])
    assert np.isnan(ebfmi([[0.1] * 3, [0, np.inf, 1]])).all()
    assert np.isnan(ebfmi([[1.0]])).all()


@pytest.mark.parametrize("function", [convergence, ess_mean, ebfmi])
def test_wrong_shape_is_refused(function):
    with pytest.raises(Error, match="chain, draw"):
        function(np.zeros(100))
