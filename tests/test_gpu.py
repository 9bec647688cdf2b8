"""Fits on a GPU against known answers: `python -m unittest tests.test_gpu`. Needs no pytest.

`tests/test_devices.py` runs the same checks on CPUs, down the accelerator's code paths.
"""

import unittest
import warnings

import jax
import numpy as np
from scipy import special

import bayesjax as bj
from tests.problems import (
    EFFECTS,
    ERRORS,
    assert_moments,
    exact_line,
    exact_schools,
    line,
    logistic,
    schools,
    skewed,
    skewed_truth,
)


def simulated(rows, columns, seed=0):
    """Logistic data, with their mode and standard errors by Newton's method in NumPy."""
    rng = np.random.default_rng(seed)
    x, mode = rng.normal(size=(rows, columns)), np.zeros(columns)
    y = 1 * (x @ rng.normal(0, 0.3, columns) > rng.logistic(size=rows))
    for _ in range(8):
        chances = special.expit(x @ mode)
        covariance = np.linalg.inv(x.T * (chances * (1 - chances)) @ x)
        mode = mode + covariance @ ((y - chances) @ x)
    return x, y, mode, np.sqrt(np.diag(covariance))


class Checks:
    device: object
    rows: int

    def setUp(self):
        warnings.simplefilter("error", bj.InferenceWarning)

    def on(self, model, **options):
        return bj.model(model, device=self.device, **options)

    def test_large_data_in_both_precisions(self):
        x, y, mode, errors = simulated(self.rows, 8)
        for precision, tolerance in [("float64", 1e-5), ("float32", 0.01)]:
            posterior = self.on(logistic, precision=precision)(x, y)
            found = bj.find_map(posterior, seed=0)
            np.testing.assert_array_less(np.abs(found.params["beta"] - mode), tolerance * errors)
            np.testing.assert_allclose(found.standard_errors["beta"], errors, rtol=tolerance)
        for fit in (bj.laplace(posterior, seed=0), bj.nuts(posterior, chains=4, draws=500, seed=0)):
            assert_moments(fit.draws["beta"], mode, errors)

    def test_many_chains(self):
        fit = bj.nuts(self.on(skewed)(), draws=100, seed=0)
        assert fit.draws["rate"].shape == (64, 100)
        for name, (mean, sd) in skewed_truth()[1].items():
            assert_moments(fit.draws[name], mean, sd)

    def test_many_data_sets(self):
        x, y = np.random.default_rng(0).normal(size=(2, 6, 20))
        batch, truths = self.on(line).batch(x, y), [*map(exact_line, x, y)]
        np.testing.assert_allclose(
            bj.find_map(batch, seed=0).params["b"], [m[1] for m, _ in truths]
        )
        for fits in (bj.laplace(batch, seed=0), bj.nuts(batch, seed=0)):
            for draws, (mean, covariance) in zip(fits.draws["b"], truths):
                assert_moments(draws, mean[1], covariance[1, 1] ** 0.5)

    def test_a_hierarchy(self):
        fit = bj.laplace(self.on(schools)(EFFECTS, ERRORS), seed=0)
        assert_moments(fit.draws["tau"], *exact_schools()["tau"])


@unittest.skipUnless(jax.default_backend() == "gpu", "needs a GPU")
class TestGPU(Checks, unittest.TestCase):
    device, rows = "gpu", 500_000

    def test_the_data_are_on_the_gpu(self):
        leaves = jax.tree.leaves(
            self.on(logistic)(*simulated(1000, 3)[:2]).target().density.function
        )
        assert {device.platform for leaf in leaves for device in leaf.devices()} == {"gpu"}
