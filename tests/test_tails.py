"""Truncation and censoring, against distribution functions in mpmath."""

import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from numpyro.distributions.transforms import AffineTransform, ExpTransform

from bayesjax import dist
from bayesjax.families import chances
from bayesjax.graph import fractions
from tests.precise import assert_close, ours, truth


def gamma_cdf(x, a, rate):
    return mp.gammainc(a, 0, rate * x, regularized=True)


def beta_cdf(x, a, b):
    return mp.betainc(a, b, 0, x, regularized=True)


def student_cdf(x, df, loc, scale):
    z = (x - loc) / scale
    return (1 + mp.sign(z) * beta_cdf(z**2 / (df + z**2), 0.5, df / 2)) / 2


def laplace_cdf(x, loc, scale, k=1):
    z = (x - loc) / scale
    return k**2 * mp.exp(z / k) / (1 + k**2) if z < 0 else 1 - mp.exp(-z * k) / (1 + k**2)


def check_loss_cdf(x, loc, scale, q):
    z = (x - loc) / scale
    return q * mp.exp((1 - q) * z) if z < 0 else 1 - (1 - q) * mp.exp(-q * z)


def power_cdf(x, alpha, low, high):
    if alpha == -1:
        return mp.log(x / low) / mp.log(high / low)
    return (x ** (alpha + 1) - low ** (alpha + 1)) / (high ** (alpha + 1) - low ** (alpha + 1))


def two_normals(first, second):
    parts = dist.Normal(jnp.stack([first, second], -1), 1.0)
    return dist.MixtureSameFamily(dist.Categorical(np.array([0.25, 0.75])), parts)


def two_lifetimes(rate, scale):
    parts = [dist.Exponential(rate), dist.Weibull(scale, 2.0)]
    return dist.MixtureGeneral(dist.Categorical(np.array([0.25, 0.75])), parts)


def reflected_weibull(scale, shape, end):
    return dist.TransformedDistribution(dist.Weibull(scale, shape), AffineTransform(end, -1.0))


# A family, its parameters, its distribution function, and points from far below to far above.
CASES = {
    "Normal": (dist.Normal, (1, 2), mp.ncdf, [-80, -29.5, 1, 3, 28, 80]),
    "StudentT": (dist.StudentT, (4, 1, 2), student_cdf, [-1e80, -9, 1, 3, 1e5, 1e80]),
    "nearly Normal": (dist.StudentT, (1e12, 1, 2), student_cdf, [-80, -9, 1, 3, 30, 80]),
    "Cauchy": (
        dist.Cauchy, (1, 2), lambda x, m, s: mp.atan((x - m) / s) / mp.pi + 0.5,
        [-1e30, -9, 1, 3, 1e9, 1e30],
    ),
    "Laplace": (dist.Laplace, (1, 2), laplace_cdf, [-1700, -9, 0.9, 3, 90, 1700]),
    "AsymmetricLaplace": (dist.AsymmetricLaplace, (1, 2, 1.5), laplace_cdf, [-2e3, 0, 3, 1e3]),
    "AsymmetricLaplaceQuantile": (
        dist.AsymmetricLaplaceQuantile, (1, 2, 0.3), check_loss_cdf, [-2e3, 0, 3, 5e3],
    ),
    "Logistic": (
        dist.Logistic, (1, 2), lambda x, m, s: mp.sigmoid((x - m) / s), [-1700, 1, 3, 1700],
    ),
    "SoftLaplace": (
        dist.SoftLaplace, (1, 2), lambda x, m, s: mp.atan(mp.exp((x - m) / s)) * 2 / mp.pi,
        [-1700, -9, 1, 1700],
    ),
    "Gumbel": (
        dist.Gumbel, (1000, 1), lambda x, m, s: mp.exp(-mp.exp((m - x) / s)),
        [994, 1000, 1050, 1800],
    ),
    "Exponential": (dist.Exponential, (2,), lambda x, r: -mp.expm1(-r * x), [1e-30, 1, 30, 400]),
    "Gamma": (dist.Gamma, (2.5, 2), gamma_cdf, [1e-140, 0.1, 1.25, 3, 40, 400]),
    "narrow Gamma": (dist.Gamma, (3000, 2), gamma_cdf, [700, 1490, 1500, 2500]),
    "vague Gamma": (dist.Gamma, (0.02, 2), gamma_cdf, [1e-90, 0.005, 0.02, 400]),
    "Chi2": (dist.Chi2, (3,), lambda x, df: gamma_cdf(x, df / 2, 0.5), [1e-30, 1, 90, 1600]),
    "InverseGamma": (
        dist.InverseGamma, (3, 2), lambda x, a, b: 1 - gamma_cdf(1 / x, a, b), [0.003, 1, 9, 1e40],
    ),
    "HalfNormal": (dist.HalfNormal, (2,), lambda x, s: 2 * mp.ncdf(x / s) - 1, [1e-30, 1, 20, 80]),
    "HalfCauchy": (
        dist.HalfCauchy, (2,), lambda x, s: mp.atan(x / s) * 2 / mp.pi, [1e-30, 1, 20, 1e30],
    ),
    "LogNormal": (
        dist.LogNormal, (1, 0.5), lambda x, m, s: mp.ncdf(mp.log(x), m, s), [1e-8, 1, 200, 1e9],
    ),
    "Weibull": (
        dist.Weibull, (2, 30), lambda x, s, k: -mp.expm1(-((x / s) ** k)), [1e-12, 1, 2, 2.4],
    ),
    "Gompertz": (
        dist.Gompertz, (0.5, 2), lambda x, c, r: -mp.expm1(-c * mp.expm1(r * x)),
        [1e-30, 1, 2, 3.6],
    ),
    "Dagum": (
        dist.Dagum, (2, 30, 3), lambda x, p, a, b: (1 + (b / x) ** a) ** -p, [1e-5, 3, 9, 1e12],
    ),
    "Levy": (
        dist.Levy, (1, 2), lambda x, m, s: mp.erfc(mp.sqrt(s / 2 / (x - m))), [1.002, 2, 90, 1e40],
    ),
    "Pareto": (dist.Pareto, (2, 30), lambda x, s, a: 1 - (s / x) ** a, [2.001, 2.1, 90, 1e12]),
    "LowerTruncatedPowerLaw": (
        dist.LowerTruncatedPowerLaw, (-9, 2), lambda x, a, s: 1 - (x / s) ** (1 + a),
        [2.1, 3, 1e9, 1e40],
    ),
    "Beta": (dist.Beta, (30, 45), beta_cdf, [1e-12, 0.1, 0.4, 0.5, 0.9, 1 - 1e-8]),
    "U-shaped Beta": (dist.Beta, (0.05, 0.3), beta_cdf, [1e-90, 0.1, 0.5, 1 - 1e-12]),
    "Uniform": (dist.Uniform, (1, 3), lambda x, a, b: (x - a) / (b - a), [1.001, 2, 2.5, 2.999]),
    "LogUniform": (
        dist.LogUniform, (1, 3), lambda x, a, b: power_cdf(x, -1, a, b), [1.1, 2, 2.5, 2.9],
    ),
    "DoublyTruncatedPowerLaw": (
        dist.DoublyTruncatedPowerLaw, (-1, 1, 9), power_cdf, [1.1, 2, 5, 8.9],
    ),
    "Poisson": (dist.Poisson, (800,), lambda x, r: 1 - gamma_cdf(r, x + 1, 1), [0, 780, 800, 2000]),
    "NegativeBinomial2": (
        dist.NegativeBinomial2, (30, 4), lambda x, m, r: beta_cdf(r / (r + m), r, x + 1),
        [0, 9, 90, 5000],
    ),
    "nearly Poisson": (
        dist.GammaPoisson, (3e14, 1e13), lambda x, r, b: 1 - beta_cdf(1 / (1 + b), x + 1, r),
        [0, 29, 90, 400],
    ),
    "log-logistic": (
        lambda m, s: dist.TransformedDistribution(dist.Logistic(m, s), ExpTransform()), (1, 0.1),
        lambda x, m, s: mp.sigmoid((mp.log(x) - m) / s), [1e-30, 2, 300, 1e30],
    ),
    "reflected": (
        reflected_weibull, (2, 3, 5), lambda x, s, k, e: mp.exp(-(((e - x) / s) ** k)),
        [-13, 0, 4, 4.999],
    ),
    "FoldedDistribution": (
        lambda m, s: dist.FoldedDistribution(dist.Normal(m, s)), (1, 2),
        lambda x, m, s: mp.ncdf(x, m, s) - mp.ncdf(-x, m, s), [1e-12, 1, 20, 80],
    ),
    "MixtureSameFamily": (
        two_normals, (-15, 15), lambda x, a, b: (mp.ncdf(x - a) + 3 * mp.ncdf(x - b)) / 4,
        [-55, -1, 1, 55],
    ),
    "MixtureGeneral": (
        two_lifetimes, (2, 3),
        lambda x, r, s: 1 - (mp.exp(-r * x) + 3 * mp.exp(-((x / s) ** 2))) / 4,
        [1e-30, 1, 30, 400],
    ),
    "truncated": (
        lambda m, s: dist.TruncatedNormal(m, s, low=20.0), (1, 2),
        lambda x, m, s: 1 - mp.ncdf(m, x, s) / mp.ncdf(m, 20, s), [20.001, 21, 30, 80],
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_censored_rows_have_their_chances_and_two_derivatives_however_far_out(name):
    family, parameters, cdf, points = CASES[name]
    low, high = np.array([-np.inf, *points], float), np.array([*points, np.inf], float)

    def chance(low, high, *parameters):
        below = 0 if low == -np.inf else cdf(mp.mpf(low), *parameters)
        return mp.log((1 if high == np.inf else cdf(mp.mpf(high), *parameters)) - below)

    def rows(*parameters):
        return chances.log_between(family(*parameters), low, high)

    expected = [
        truth(lambda *p, row=row: chance(*row, *p), parameters, 440) for row in zip(low, high)
    ]
    assert_close(ours(rows, parameters, len(low)), expected)


@pytest.mark.parametrize("name", ["gamma", "student"])
def test_continued_fractions_hold_for_every_shape_that_they_take(name):
    shapes = [fractions.LEAST_SHAPE, 1.0, 4.5, fractions.GREATEST_SHAPE - 0.5]
    if name == "gamma":  # Either side of the change of fraction, each is at its slowest.
        ours_of, cdf = fractions.gamma_fraction, lambda a, x: gamma_cdf(mp.exp(x), a, a)
        cases = [(a, x) for a in shapes for x in (-4, 0.01, np.log1p((2 + a**0.5) / a), 1.5)]
    else:
        ours_of, cdf = fractions.student_fraction, lambda df, x: student_cdf(x, df, 0, 1)
        cases = [(df, x) for df in shapes for x in (-90, 0, 2 * (df / (df + 3)) ** 0.5, 4)]
    shape, x = np.array([(a, x * nudge) for a, x in cases for nudge in (0.999, 1.001)]).T

    def log_odds(a, x):
        return mp.log((chance := cdf(mp.mpf(a), x)) / (1 - chance))

    expected = [truth(lambda x, a=a: log_odds(a, x), [x], 220) for a, x in zip(shape, x)]
    assert_close(ours(lambda x: ours_of(shape, x), [x], len(x)), expected)
