"""Heavy models of other kinds than the suite's, on which bayesjax was not tuned.

`CASES` maps a model's name to the function that simulates its keyword arguments.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit


def survival(x, hospital, time, died):
    """Censored Weibull lifetimes, with a gamma frailty for each hospital."""
    shape = numpyro.sample("shape", dist.Gamma(2, 1))
    intercept = numpyro.sample("intercept", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 1).expand([x.shape[1]]))
    variance = numpyro.sample("variance", dist.Exponential(1))
    with numpyro.plate("hospitals", hospital.max() + 1):
        frailty = numpyro.sample("frailty", dist.Gamma(1 / variance, 1 / variance))
    rate = frailty[hospital] * jnp.exp(intercept + x @ beta)
    log_hazard = jnp.log(rate * shape) + (shape - 1) * jnp.log(time)
    numpyro.factor("lifetimes", jnp.sum(died * log_hazard - rate * time**shape))


def emulator(x, y):
    """An exact Gaussian process, with a length scale for each input."""
    length = numpyro.sample("length", dist.InverseGamma(3, 3).expand([x.shape[1]]))
    amplitude = numpyro.sample("amplitude", dist.HalfNormal(2))
    noise = numpyro.sample("noise", dist.HalfNormal(1))
    mean = numpyro.sample("mean", dist.Normal(0, 2))
    distances = jnp.sum(((x[:, None] - x[None]) / length) ** 2, axis=-1)
    covariance = amplitude**2 * jnp.exp(-0.5 * distances) + (noise**2 + 1e-6) * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(jnp.full(len(x), mean), covariance), obs=y)


def questionnaire(measures, y):
    """Confirmatory factor analysis: each item loads on one of three correlated traits."""
    people, items = y.shape
    corr = numpyro.sample("corr", dist.LKJCholesky(3, 2.0))
    with numpyro.plate("items", items):
        intercept = numpyro.sample("intercept", dist.Normal(0, 5))
        loading = numpyro.sample("loading", dist.LogNormal(0, 1))
        noise = numpyro.sample("noise", dist.Exponential(1))
    with numpyro.plate("people", people):
        traits = numpyro.sample("traits", dist.MultivariateNormal(jnp.zeros(3), scale_tril=corr))
        mean = intercept + loading * traits[:, measures]
        numpyro.sample("y", dist.Normal(mean, noise).to_event(1), obs=y)


def occupancy(habitat, visits, seen):
    """Species that may be present and yet missed, with their presence summed out."""
    columns = habitat.shape[1] + 1
    centre = numpyro.sample("centre", dist.Normal(0, 1.5).expand([columns]))
    spread = numpyro.sample("spread", dist.HalfNormal(1).expand([columns]))
    with numpyro.plate("species", len(seen)):
        effects = numpyro.sample("effects", dist.Normal(centre, spread).to_event(1))
    present, detection = effects[:, 1:] @ habitat.T, effects[:, :1]
    if_present = jax.nn.log_sigmoid(present) + dist.Binomial(visits, logits=detection).log_prob(
        seen
    )
    if_absent = jnp.where(seen == 0, jax.nn.log_sigmoid(-present), -jnp.inf)
    numpyro.factor("seen", jnp.logaddexp(if_present, if_absent).sum())


def _survival():
    rng, patients = np.random.RandomState(0), 15_000
    hospital = rng.choice(200, patients, p=rng.dirichlet(np.full(200, 2.0)))
    age, flags = rng.normal(6.5, 1.2, patients), rng.rand(patients, 5) < [0.5, 0.3, 0.2, 0.1, 0.05]
    x = np.column_stack([age, flags])
    rate = rng.gamma(8, 1 / 8, 200)[hospital] * np.exp(x @ [0.4, -0.2, 0.3, 0, 0.5, 0.8] - 5)
    life, followed = (
        (rng.exponential(size=patients) / rate) ** (1 / 1.3),
        rng.uniform(1, 8, patients),
    )
    died = (life < followed).astype(int)
    return {"x": x, "hospital": hospital, "time": np.minimum(life, followed), "died": died}


def _emulator():
    rng = np.random.RandomState(1)
    x = rng.rand(200, 5)
    mean = 2 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 4 * (x[:, 2] - 0.5) ** 2 + x[:, 3]
    return {"x": x, "y": mean + 0.2 * rng.randn(200)}


def _questionnaire():
    rng, measures = np.random.RandomState(2), np.repeat(np.arange(3), 8)
    root = np.linalg.cholesky([[1, 0.5, 0.3], [0.5, 1, 0.6], [0.3, 0.6, 1]])
    traits = rng.randn(1000, 3) @ root.T
    mean = rng.uniform(2, 4, 24) + rng.uniform(0.5, 1.2, 24) * traits[:, measures]
    return {"measures": measures, "y": mean + rng.uniform(0.4, 0.9, 24) * rng.randn(1000, 24)}


def _occupancy():
    rng = np.random.RandomState(3)
    habitat = np.column_stack([np.ones(250), rng.randn(250, 3)])
    effects = [-1.2, -0.5, 0.6, -0.3, 0] + [0.9, 1.2, 0.6, 0.4, 0.2] * rng.randn(50, 5)
    present, visits = rng.rand(50, 250) < expit(effects[:, 1:] @ habitat.T), rng.randint(2, 6, 250)
    seen = rng.binomial(visits, present * expit(effects[:, :1]))
    return {"habitat": habitat, "visits": visits, "seen": seen}


CASES = {
    "survival": _survival,
    "emulator": _emulator,
    "questionnaire": _questionnaire,
    "occupancy": _occupancy,
}
