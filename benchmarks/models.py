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
