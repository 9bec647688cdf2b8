"""NumPyro models for the data of `benchmarks.synthetic`."""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist


def _flat_coefficients(x):
    # Flat, because statsmodels' Newton solver takes no prior.
    return numpyro.sample("beta", dist.ImproperUniform(dist.constraints.real, (), x.shape[1:]))


def logistic(x, y):
    numpyro.sample("y", dist.Bernoulli(logits=x @ _flat_coefficients(x)), obs=y)


def poisson(x, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(x @ _flat_coefficients(x))), obs=y)


def smooth_counts(step, y):
    """One log rate per count, each tied to its neighbours."""
    level = numpyro.sample("level", dist.Normal(0.0, 1.0).expand([len(y)]))
    numpyro.factor("smoothness", dist.Normal(0.0, step).log_prob(jnp.diff(level)).sum())
    numpyro.sample("y", dist.Poisson(jnp.exp(level)), obs=y)


def proper_logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 2.5).expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def linear(x, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 5.0).expand([x.shape[1]]).to_event(1))
    numpyro.sample("y", dist.Normal(x @ beta, numpyro.sample("sigma", dist.HalfNormal(2.0))), obs=y)


def unit_logistic(x, y):
    beta = numpyro.sample("beta", dist.Normal(0.0, 1.0).expand([x.shape[1]]))
    numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def sales(data):
    level, slope = (numpyro.sample(name, dist.Normal(0.0, 2.0)) for name in ("level", "slope"))
    numpyro.sample("sales", dist.Poisson(jnp.exp(level + slope * data["price"])), obs=data["sales"])


def grouped_counts(group, x, y):
    level, slope = (numpyro.sample(name, dist.Normal(0.0, 2.0)) for name in ("level", "slope"))
    scale = numpyro.sample("scale", dist.HalfNormal(1.0))
    effect = numpyro.sample("effect", dist.Normal(0.0, scale).expand([12]))
    numpyro.sample("y", dist.Poisson(jnp.exp(level + slope * x + effect[group])), obs=y)
