import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal

from bayesjax.approximate.pareto import smooth_weights
from bayesjax.runtime.errors import Error

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def normal(size=4000):
    return np.random.default_rng(0).normal(size=size)


@pytest.mark.parametrize("shape", [-0.5, 0.2, 0.7, 1.2])
def test_recovers_a_generalised_pareto_shape(shape):
    uniform = np.random.default_rng(0).random(100_000)
    log_weights, k = smooth_weights(np.log((uniform**-shape - 1) / shape))
    # The standard error is (1 + k) / sqrt(949 tail draws); the prior pulls by under 0.011.
    assert abs(k - shape) < 4 * (1 + shape) / 949**0.5 + 0.011
    assert_allclose(np.exp(log_weights).sum(), 1)


# These sizes make the length of the tail a whole number, so its rounding plays no part.
@pytest.mark.parametrize("size", [100, 2500])
@pytest.mark.parametrize("scale", [1e-3, 0.5, 4.0])
def test_agrees_with_arviz(size, scale):
    ratios = scale * normal(size)
    expected, expected_k = array_stats.psislw(-ratios)
    log_weights, k = smooth_weights(ratios)
    assert_allclose(k, expected_k, atol=1e-8)
    assert_allclose(log_weights, expected, atol=1e-8)


def test_weights_estimate_a_shifted_mean():
    x = normal()
    weights = np.exp(smooth_weights(0.5 * x)[0])
    assert abs(weights @ x - 0.5) < 4 * np.sqrt(weights**2 @ (x - 0.5) ** 2)


def test_offset_shape_and_input_are_respected():
    ratios = normal()
    expected, expected_k = smooth_weights(ratios)
    assert_array_equal(ratios, normal())
    log_weights, k = smooth_weights(ratios.reshape(4, -1) - 1e6)
    assert_allclose(log_weights, expected.reshape(4, -1), atol=1e-7)
    assert_allclose(k, expected_k, atol=1e-7)


def test_minus_infinity_has_no_weight():
    expected, expected_k = smooth_weights(normal())
    log_weights, k = smooth_weights(np.append(normal(), [-np.inf] * 500))
    assert_array_equal(log_weights, np.append(expected, [-np.inf] * 500))
    assert k == expected_k


@pytest.mark.parametrize("noise", [0.0, 1e-15, 1e-8])
@pytest.mark.parametrize("offset", [0.0, -1e7])
def test_constant_ratios_have_no_tail(noise, offset):
    log_weights, k = smooth_weights(offset + noise * normal())
    assert k == -np.inf
    assert_allclose(log_weights, -np.log(4000))


def test_truncated_exact_proposal_has_no_tail():
    assert smooth_weights(np.where(normal() > 0, 3.0, -np.inf))[1] == -np.inf


@pytest.mark.parametrize("finite", [0, 1, 20])
def test_too_few_finite_ratios(finite):
    log_weights, k = smooth_weights(np.append(normal(finite), [-np.inf] * 100))
    assert k == np.inf
    assert_allclose(np.exp(log_weights).sum(), min(finite, 1))


@pytest.mark.parametrize("scale", [30, 300, 1e3, 1e4, 1e8])
def test_hopeless_ratios_fail_without_overflow(scale):
    log_weights, k = smooth_weights(scale * normal())
    assert k > 1
    assert_allclose(np.exp(log_weights).sum(), 1)


@pytest.mark.parametrize("step", [0.1, 0.5, 1.0, 2.0])
def test_tied_ratios(step):
    log_weights, k = smooth_weights(np.round(normal() / step) * step)
    assert not np.isnan(k)
    assert_allclose(np.exp(log_weights).sum(), 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_plus_infinity_are_refused(bad):
    with pytest.raises(Error, match="finite or -inf"):
        smooth_weights(np.append(normal(), bad))
