"""PyMC twins. Each takes its NumPyro model's arguments, and is called inside a `pm.Model`."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.transforms import Ordered


def eight_schools(sigma, y):
    mu = pm.Normal("mu", 0, 5)
    tau = pm.HalfCauchy("tau", 5)
    z = pm.Normal("theta_trans", shape=len(y))
    pm.Normal("y", pm.Deterministic("theta", mu + tau * z), sigma, observed=y)


def kidiq(x, y):
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Normal("y", x @ beta, pm.HalfCauchy("sigma", 2.5), observed=y)


def earnings(height, y):
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * height, pm.HalfFlat("sigma"), observed=y)


def diamonds(x, y):
    b = pm.Normal("b", shape=x.shape[1])
    intercept = pm.StudentT("Intercept", nu=3, mu=8, sigma=10)
    pm.Normal("y", intercept + x @ b, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def ark(lags, y):
    alpha = pm.Normal("alpha", 0, 10)
    beta = pm.Normal("beta", 0, 10, shape=lags.shape[1])
    pm.Normal("y", alpha + lags @ beta, pm.HalfCauchy("sigma", 2.5), observed=y)


def garch(sigma1, y):
    mu = pm.Flat("mu")
    alpha0 = pm.HalfFlat("alpha0")
    alpha1 = pm.Uniform("alpha1", 0, 1)
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat_over_region", pt.log1p(-alpha1))
    first = pt.as_tensor(np.float64(sigma1) ** 2)
    later = pytensor.scan(
        lambda drive, variance, beta1: drive + beta1 * variance,
        sequences=alpha0 + alpha1 * (y[:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=beta1,
        return_updates=False,
    )
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def gp_poisson(x, k):
    rho = pm.Gamma("rho", 25, 4)
    alpha = pm.HalfNormal("alpha", 2)
    z = pm.Normal("f_tilde", shape=len(x))
    kernel = alpha**2 * pt.exp(-0.5 * (x[:, None] - x) ** 2 / rho**2) + 1e-10 * np.eye(len(x))
    f = pm.Deterministic("f", pt.linalg.cholesky(kernel) @ z)
    pm.Poisson("k", pt.exp(f), observed=k)


def hmm(y):
    rows = [pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")]
    means = np.array([3.0, 10.0])
    mu = pm.Normal("mu", means, default_transform=Ordered(positive=True), initval=means)
    log_emission = pm.logp(pm.Normal.dist(mu), y[:, None])

    def step(emission, forward, log_transition):
        return pt.logsumexp(forward[:, None] + log_transition, axis=0) + emission

    forward = pytensor.scan(
        step,
        sequences=log_emission[1:],
        outputs_info=log_emission[0],
        non_sequences=pt.log(pt.stack(rows)),
        return_updates=False,
    )
    pm.Potential("y", pt.logsumexp(forward[-1]))


def gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, default_transform=Ordered(), initval=[-1.0, 1.0])
    sigma = pm.HalfNormal("sigma", 2, shape=2)
    theta = pm.Beta("theta", 5, 5)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def sblrc(x, y):
    beta = pm.Normal("beta", 0, 10, shape=x.shape[1])
    pm.Normal("y", x @ beta, pm.HalfNormal("sigma", 10), observed=y)


def wells(x, y):
    alpha = pm.Flat("alpha")
    beta = pm.Flat("beta", shape=x.shape[1])
    pm.Bernoulli("y", logit_p=alpha + x @ beta, observed=y)


def radon(n_counties, county, x, y):
    mu_alpha = pm.Normal("mu_alpha", 0, 10)
    sigma_alpha = pm.HalfNormal("sigma_alpha")
    beta = pm.Normal("beta", 0, 10, shape=x.shape[1])
    z = pm.Normal("alpha_raw", shape=n_counties)
    alpha = pm.Deterministic("alpha", mu_alpha + sigma_alpha * z)
    pm.Normal("y", alpha[county] + x @ beta, pm.HalfNormal("sigma_y"), observed=y)


def irt_2pl(y):
    items, people = y.shape
    theta = pm.Normal("theta", 0, pm.HalfCauchy("sigma_theta", 2), shape=people)
    a = pm.LogNormal("a", 0, pm.HalfCauchy("sigma_a", 2), shape=items)
    b = pm.Normal("b", pm.Normal("mu_b", 0, 5), pm.HalfCauchy("sigma_b", 2), shape=items)
    pm.Bernoulli("y", logit_p=a[:, None] * (theta - b[:, None]), observed=y)


def election88(sizes, groups, x, y):
    logits = x @ pm.Normal("beta", 0, 100, shape=x.shape[1])
    for name, size in sizes.items():
        effect = pm.Normal(name, 0, pm.Uniform(f"sigma_{name}", 0, 100), shape=size)
        logits += effect[groups[name]]
    pm.Bernoulli("y", logit_p=logits, observed=y)
