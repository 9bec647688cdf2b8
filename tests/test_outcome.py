"""What the end of a search says of its curvature."""

import numpy as np

from bayesjax.optimize.outcome import Outcome, Verdict


def inflation(factor, spread):
    zero = np.zeros(2)
    return Outcome(Verdict.MODE, zero, 0.0, spread, zero, zero, factor).inflation()


def test_inflation_is_that_of_the_correlation_unless_a_spread_has_overflowed():
    factor = np.array([[0.6, 0.8], [0, 1]])
    np.testing.assert_allclose(inflation(factor, np.ones(2)), 1 / 0.6)
    np.testing.assert_array_equal(inflation(1e200 * factor, np.array([np.inf, 1e200])), 1)
