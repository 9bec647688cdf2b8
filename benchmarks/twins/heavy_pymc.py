"""PyMC twins of the heavy cases, each called inside a `pm.Model` with its original's arguments.

A twin has the same unconstrained coordinates as its original, so the two can be compared there.
"""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import transforms


def _corr_of_three(name):
    """A Cholesky factor under LKJ(2), from partial correlations that are independent betas."""
    partial = pt.tanh(pm.Flat(name, shape=3))
    pm.Potential(f"{name}_prior", np.array([2.5, 2.5, 2.0]) * pt.log1p(-(partial**2)))
    (a, b, c), (rest_a, rest_b, rest_c) = partial, pt.sqrt(1 - partial**2)
    return pt.stack([[1.0, 0.0, 0.0], [a, rest_a, 0.0], [b, rest_b * c, rest_b * rest_c]])


def bym2(left, right, scaling, exposure, y):
    n = len(y)
    sigma, rho = pm.HalfNormal("sigma", 1), pm.Beta("rho", 0.5, 0.5)
    theta, phi = pm.Normal("theta", shape=n), pm.Flat("phi", shape=n)
    pm.Potential("neighbours", -0.5 * pt.sum((phi[left] - phi[right]) ** 2))
    pm.Potential("centred", -0.5 * (phi.sum() / (0.001 * n)) ** 2)
    effect = sigma * pt.sqrt(1 - rho) * theta + sigma * pt.sqrt(rho / scaling) * phi
    pm.Poisson("y", pt.exp(np.log(exposure) + pm.Normal("beta0") + effect), observed=y)


def drivers(price, law, y):
    n, reach = len(y), 3 * y.std(ddof=1)
    level = pm.Uniform("mu", y.mean() - reach, y.mean() + reach, shape=n)
    season = pm.Flat("seasonal", shape=n)
    rising = transforms.Chain([transforms.log, transforms.ordered])
    sigma = pm.HalfStudentT(
        "sigma", nu=4, sigma=1, shape=3, default_transform=rising, initval=np.exp([0, 1, 2])
    )
    totals = pt.cumsum(pt.concatenate([np.zeros(1), season]))
    pm.Potential("season_steps", pm.logp(pm.Normal.dist(0, sigma[0]), totals[12:] - totals[:-12]))
    pm.Potential("level_steps", pm.logp(pm.Normal.dist(0, sigma[1]), pt.diff(level)))
    mean = level + season + pm.Flat("beta") * price + pm.Flat("lambda") * law
    pm.Normal("y", mean, sigma[2], observed=y)


def splines(x, basis, y):
    def smooth(suffix, centre, width):
        start = pm.StudentT(f"Intercept{suffix}", nu=3, mu=centre, sigma=width)
        # From PyMC's own start, a scale of 36, the noise overflows and no chain moves.
        scale = pm.HalfStudentT(f"sds{suffix}", nu=3, sigma=36, initval=1.0)
        z = pm.Normal(f"zs{suffix}", shape=basis.shape[1])
        return start + pm.Flat(f"bs{suffix}") * x + basis @ (scale * z)

    pm.Normal("y", smooth("", -13, 36), pt.exp(smooth("_sigma", 0, 10)), observed=y)


def prophet(t, changes, x, widths, multiplies, tau, y):
    delta, beta = pm.Laplace("delta", 0, tau, shape=len(changes)), pm.Normal("beta", 0, widths)
    hinges = np.maximum(t[:, None] - changes, 0)
    trend = pm.Normal("m", 0, 5) + pm.Normal("k", 0, 5) * t + hinges @ delta
    mean = trend * (1 + x @ (beta * multiplies)) + x @ (beta * (1 - multiplies))
    pm.Normal("y", mean, pm.HalfNormal("sigma_obs", 0.5), observed=y)


def slopes(x, group, y):
    beta, tau = pm.Normal("beta", 0, 2, shape=x.shape[1]), pm.HalfNormal("tau", 1, shape=3)
    corr = _corr_of_three("corr")
    effects = (tau[:, None] * corr) @ pm.Normal("z", shape=(3, int(group.max()) + 1))
    mean = pt.exp(x @ beta + sum(effects[k][group] * x[:, k] for k in range(3)))
    pm.NegativeBinomial("y", mean, pm.Gamma("shape", 2, 0.1), observed=y)


def survival(x, hospital, time, died):
    shape, precision = pm.Gamma("shape", 2, 1), 1 / pm.Exponential("variance", 1)
    frailty = pm.Gamma("frailty", precision, precision, shape=int(hospital.max()) + 1)
    log_rate = pm.Normal("intercept", 0, 10) + x @ pm.Normal("beta", shape=x.shape[1])
    log_total = log_rate + pt.log(frailty)[hospital] + shape * np.log(time)
    pm.Potential("lifetimes", died * (log_total + pt.log(shape)) - pt.exp(log_total))


def emulator(x, y):
    length = pm.InverseGamma("length", 3, 3, shape=x.shape[1])
    kernel = pm.HalfNormal("amplitude", 2) ** 2 * pm.gp.cov.ExpQuad(x.shape[1], length)(x)
    covariance = kernel + (pm.HalfNormal("noise", 1) ** 2 + 1e-6) * np.eye(len(x))
    pm.MvNormal("y", pm.Normal("mean", 0, 2) * np.ones(len(x)), covariance, observed=y)


def questionnaire(measures, y):
    people, items = y.shape
    traits = pm.MvNormal("traits", np.zeros(3), chol=_corr_of_three("corr"), shape=(people, 3))
    loading, intercept = (
        pm.LogNormal("loading", shape=items),
        pm.Normal("intercept", 0, 5, shape=items),
    )
    mean = intercept + traits @ (loading * (np.arange(3)[:, None] == measures))
    noise = pm.Exponential("noise", 1, shape=items)
    pm.Potential("y", -0.5 * ((y - mean) ** 2).sum(0) / noise**2 - people * pt.log(noise))


def occupancy(habitat, visits, seen):
    columns = habitat.shape[1] + 1
    centre, spread = (
        pm.Normal("centre", 0, 1.5, shape=columns),
        pm.HalfNormal("spread", shape=columns),
    )
    effects = pm.Normal("effects", centre, spread, shape=(len(seen), columns))
    present, detection = effects[:, 1:] @ habitat.T, effects[:, :1]
    odds = present + seen * detection - visits * pt.softplus(detection)
    pm.Potential("seen", pt.where(seen == 0, pt.softplus(odds), odds) - pt.softplus(present))
