"""Densities on the way to their limits, against their definitions in mpmath."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

from bayesjax import dist
from tests.precise import assert_close, ours, truth

lgamma = mp.loggamma


def log_beta(*shapes):
    return sum(map(lgamma, shapes)) - lgamma(sum(shapes))


def negative_binomial(y, mean, shape):
    ways = lgamma(y + shape) - lgamma(shape) - lgamma(y + 1)
    return ways - shape * mp.log1p(mean / shape) - y * mp.log1p(shape / mean)


def inflated(y, mean, shape, gate):
    return mp.log((1 - gate) * mp.exp(negative_binomial(y, mean, shape)) + gate * (y == 0))


def beta_binomial(y, a, b):
    return mp.log(mp.binomial(40, y)) + log_beta(a + y, b + 40 - y) - log_beta(a, b)


def beta_negative_binomial(y, a, b, n):
    return lgamma(n + y) - lgamma(n) - lgamma(y + 1) + log_beta(a + y, b + n) - log_beta(a, b)


def dirichlet_multinomial(y, *shapes):
    ways = lgamma(sum(y) + 1) - sum(lgamma(k + 1) for k in y)
    return ways + log_beta(*(a + k for a, k in zip(shapes, y))) - log_beta(*shapes)


def student(squares, size, df, scale):
    ways = lgamma((df + size) / 2) - lgamma(df / 2) - size * mp.log(scale * mp.sqrt(df * mp.pi))
    return ways - (df + size) / 2 * mp.log1p(squares / scale**2 / df)


def dirichlet(x, *shapes):
    return sum((a - 1) * mp.log(p) for a, p in zip(shapes, x)) - log_beta(*shapes)


def ordinal(y, predictor, *cuts):
    below = [0, *(mp.sigmoid(cut - predictor) for cut in cuts), 1]
    return mp.log(below[int(y) + 1] - below[int(y)])


def stacked(*columns):
    return jnp.stack(columns, axis=-1)


SIZES = [1e-3, 0.7, 14.0, 16.0, 3e4, 1e9, 1e15, 1e40]
COUNTS = [(y, 30, size) for size in SIZES for y in (0, 1, 33)] + [(4e11, 3e11, 2)]
# A family, its definition, and rows of a value followed by parameters.
CASES = {
    "NegativeBinomial2": (dist.NegativeBinomial2, negative_binomial, COUNTS),
    "GammaPoisson": (lambda m, r: dist.GammaPoisson(r, r / m), negative_binomial, COUNTS),
    "NegativeBinomialLogits": (
        lambda m, r: dist.NegativeBinomial(r, logits=jnp.log(m / r)), negative_binomial, COUNTS,
    ),
    "NegativeBinomialProbs": (
        lambda m, r: dist.NegativeBinomial(r, probs=m / (m + r)), negative_binomial, COUNTS[:-1],
    ),
    "zero-inflated": (
        lambda m, r, g: dist.ZeroInflatedNegativeBinomial2(m, r, gate=g), inflated,
        [(*row, 0.2) for row in COUNTS],
    ),
    "BetaBinomial": (
        lambda a, b: dist.BetaBinomial(a, b, 40), beta_binomial,
        [(y, size, 3 * size) for size in SIZES for y in (0, 9, 40)],
    ),
    "BetaNegativeBinomial": (
        dist.BetaNegativeBinomial, beta_negative_binomial,
        [(y, size, 3 * size, 4.5) for size in SIZES for y in (0, 9)],
    ),
    "DirichletMultinomial": (
        lambda *a: dist.DirichletMultinomial(stacked(*a), 12), dirichlet_multinomial,
        [((0, 3, 9), size, 2 * size, 3 * size) for size in SIZES],
    ),
    "StudentT": (
        lambda df, s: dist.StudentT(df, 0.0, s), lambda x, *p: student(x**2, 1, *p),
        [(x, df, 2) for df in [*SIZES, 1e200] for x in (0, 7)],
    ),
    "MultivariateStudentT": (
        lambda df, s: dist.MultivariateStudentT(df, np.zeros(3), s[:, None, None] * np.eye(3)),
        lambda x, *p: student(sum(v**2 for v in x), 3, *p), [((1, -2, 4), df, 2) for df in SIZES],
    ),
    "Gamma": (
        lambda a, mean: dist.Gamma(a, a / mean),
        lambda x, a, m: a * mp.log(a * x / m) - a * x / m - lgamma(a) - mp.log(x),
        [(2 + 3 * a**-0.5, a, 2) for a in SIZES[:6]] + [(1e-300, 1e-3, 1e9)],
    ),
    "Beta": (
        lambda mean, size: dist.BetaProportion(mean, size),
        lambda x, m, n: dirichlet((x, 1 - x), m * n, (1 - m) * n),
        [(0.25 + 0.5 / (1 + n**0.5), 0.25, n) for n in SIZES[:6]] + [(1e-300, 0.25, 3)],
    ),
    "Dirichlet": (
        lambda size: dist.Dirichlet(size[:, None] * np.array([1, 1, 2])),
        lambda x, n: dirichlet(x, n, n, 2 * n), [((0.25, 0.25, 0.5), size) for size in SIZES[:7]],
    ),
    "OrderedLogistic": (
        lambda score, *cuts: dist.OrderedLogistic(score, stacked(*cuts)), ordinal,
        [(y, score, -1, 0.5, 2) for score in (-900, -40, 0.5, 40, 900) for y in range(4)],
    ),
    "BernoulliLogits": (
        lambda x: dist.Bernoulli(logits=x - 1),
        lambda y, x: mp.log(mp.sigmoid((2 * y - 1) * (x - 1))),
        [(y, x) for y in (0, 1) for x in (-900, 1, 900)],
    ),
    "BinomialLogits": (
        lambda x: dist.Binomial(1, logits=x - 1),
        lambda y, x: mp.log(mp.sigmoid((2 * y - 1) * (x - 1))), [(0, 1), (1, 1), (0, 900)],
    ),
    "DoublyTruncatedPowerLaw": (
        lambda alpha: dist.DoublyTruncatedPowerLaw(alpha, 1.0, 9.0),
        lambda x, a: a * mp.log(x) - mp.log(mp.log(9) * mp.hyp1f1(1, 2, (a + 1) * mp.log(9))),
        [(2, alpha) for alpha in (-1, -1 + 1e-12, -1.04, -3, 2, 500)],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_a_density_and_two_derivatives_keep_their_digits(name):
    family, definition, rows = CASES[name]
    values, *parameters = (np.array(column, float) for column in zip(*rows))
    found = ours(lambda *p: family(*p).log_prob(values), parameters, len(rows))

    def exactly(value):
        return tuple(map(mp.mpf, value)) if isinstance(value, tuple) else mp.mpf(value)

    expected = [truth(lambda *p, x=x: definition(exactly(x), *p), own, 470) for x, *own in rows]
    assert_close(found, expected)
