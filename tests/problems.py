"""Small models with known answers, shared so that the tests also share their compiled code."""

import functools

import numpy as np
from scipy import integrate, stats

import bayesjax as bj
from bayesjax import dist
from bayesjax.results.convergence import ess_mean

_rng = np.random.default_rng(11)
X = _rng.normal(size=30)
Y = 0.5 - 1.5 * X + 0.7 * _rng.normal(size=30)
GROUP = np.arange(30) % 3
EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin's (1981) eight schools
ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def flat(*shape, support=dist.constraints.real):
    return dist.ImproperUniform(support, (), shape)


@bj.model
def line(x, y=None):
    a, b = bj.sample("a", dist.Normal(0, 5)), bj.sample("b", dist.Normal(0, 5))
    with bj.plate("row", len(x)):
        bj.sample("y", dist.Normal(bj.deterministic("mean", a + b * x), 0.7), obs=y)


def exact_line(x=X, y=Y):
    """The posterior mean and covariance of (a, b)."""
    design = np.column_stack([np.ones(len(x)), x])
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.eye(2) / 25)
    return covariance @ design.T @ y / 0.49, covariance


@bj.model
def groups(group, y=None):
    means = bj.sample("means", dist.Normal(0, 5).expand([3]))
    bj.sample("y", dist.Normal(means[group], 0.7), obs=y)


@bj.model
def coin(heads, flips, a=1.0, b=1.0):
    bj.sample("heads", dist.Binomial(flips, bj.sample("p", dist.Beta(a, b))), obs=heads)


def tosses(heads=None):
    """Undecorated, so that `format_2.pickle` holds it by name."""
    bj.sample("heads", dist.Binomial(100, bj.sample("p", dist.Beta(1, 1))), obs=heads)


@bj.model
def linear(x, y=None):
    beta = bj.sample("beta", flat(x.shape[1]))
    sigma = bj.sample("sigma", flat(support=dist.constraints.positive))
    bj.sample("y", dist.Normal(x @ beta, sigma), obs=y)


@bj.model
def logistic(x, y=None):
    bj.sample("y", dist.Bernoulli(logits=x @ bj.sample("beta", flat(x.shape[1]))), obs=y)


def schools(y, errors):
    mu, tau = bj.sample("mu", dist.Normal(0, 5)), bj.sample("tau", dist.HalfCauchy(5))
    with bj.plate("school", len(y)):
        bj.sample("y", dist.Normal(bj.sample("theta", dist.Normal(mu, tau)), errors), obs=y)


def standard_schools(y, errors):
    mu, tau = bj.sample("mu", dist.Normal(0, 5)), bj.sample("tau", dist.HalfCauchy(5))
    theta = bj.deterministic("theta", mu + tau * bj.sample("z", dist.Normal().expand([len(y)])))
    bj.sample("y", dist.Normal(theta, errors), obs=y)


@functools.cache
def exact_schools():
    """The mean and standard deviation of tau and of theta, by quadrature over tau."""

    def moments(tau):
        prior = tau**2 * np.eye(8) + 25
        gain = np.linalg.solve(prior + np.diag(ERRORS**2), prior).T
        mean, variance = np.r_[tau, gain @ EFFECTS], np.r_[0, np.diag(gain) * ERRORS**2]
        density = stats.multivariate_normal(cov=prior + np.diag(ERRORS**2)).pdf(EFFECTS)
        return density / (1 + tau**2 / 25) * np.array([1 + 0 * mean, mean, mean**2 + variance])

    total, first, second = integrate.quad_vec(moments, 0, 500, epsabs=0)[0]
    mean, sd = first / total, np.sqrt(second / total - (first / total) ** 2)
    return {"tau": (mean[0], sd[0]), "theta": (mean[1:], sd[1:])}


WAITS = np.array([0.4, 2.9, 1.1, 2.2, 0.7, 5.0])


@bj.model
def skewed():
    shape, rate = bj.sample("shape", dist.Gamma(4.0, 2.0)), bj.sample("rate", dist.LogNormal())
    bj.sample("y", dist.Gamma(shape, rate), obs=WAITS)


@functools.cache
def skewed_truth():
    """The log evidence, and the mean and standard deviation of each site, by quadrature."""
    logs = np.linspace(-7, 4, 551)
    shape, rate = np.exp(np.meshgrid(logs, logs))
    joint = stats.gamma(4, scale=0.5).pdf(shape) * stats.lognorm(1).pdf(rate) * shape * rate
    joint *= stats.gamma(shape, scale=1 / rate).pdf(WAITS[:, None, None]).prod(axis=0)
    means = {
        name: np.average(a, weights=joint) for name, a in {"shape": shape, "rate": rate}.items()
    }
    spreads = [
        np.average((a - m) ** 2, weights=joint) ** 0.5
        for a, m in zip([shape, rate], means.values())
    ]
    return np.log(joint.sum() * 0.02**2), dict(zip(means, zip(means.values(), spreads)))


def regression_data(seed=0, rows=120):
    """Three columns with an intercept, and a continuous and a binary response."""
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(rows), rng.normal(size=(rows, 2))])
    signal = x @ [0.3, 1.0, -0.6]
    return x, signal + rng.normal(size=rows), 1 * (signal > rng.logistic(size=rows))


def warned(result):
    """The codes of its warnings. They are issued as one, so a filter for one hides them all."""
    return {finding.code for finding in result.findings if finding.is_warning}


def assert_moments(draws, mean, sd, least=400):
    """The first two moments agree within 4.5 Monte Carlo errors, from enough draws to tell."""
    standard = ((draws - mean) / sd).reshape(*draws.shape[:2], -1)
    for values, exact in [(standard, 0), (standard**2, 1)]:
        size = ess_mean(values)
        assert size.min() > least
        errors = values.std(axis=(0, 1)) / np.sqrt(size)
        np.testing.assert_array_less(np.abs(values.mean(axis=(0, 1)) - exact), 4.5 * errors)
