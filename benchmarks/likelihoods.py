"""Ten likelihoods of 10,000 simulated rows, which were written after the compiler's passes."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro import factor, sample

ROWS, COLUMNS, GROUPS = 10_000, 5, 80


def _predictor(x, group, name=""):
    beta = sample(f"beta{name}", dist.Normal().expand([COLUMNS]))
    z = sample(f"z{name}", dist.Normal().expand([GROUPS]))
    return x @ beta + sample(f"tau{name}", dist.HalfNormal()) * z[group]


def gamma(x, group, size):
    shape = sample("shape", dist.Exponential())
    sample("y", dist.Gamma(shape, shape / jnp.exp(_predictor(x, group))), obs=size)


def proportions(x, group, share):
    mean, precision = jax.nn.sigmoid(_predictor(x, group)), sample("precision", dist.Gamma(2, 0.1))
    sample("y", dist.Beta(mean * precision, (1 - mean) * precision), obs=share)


def beta_binomial(x, group, count):
    mean, precision = jax.nn.sigmoid(_predictor(x, group)), sample("precision", dist.Gamma(2, 0.1))
    sample("y", dist.BetaBinomial(mean * precision, (1 - mean) * precision, 20), obs=count)


def zero_inflated(x, group, count):
    gate = sample("gate", dist.Beta(1, 3))
    sample("y", dist.ZeroInflatedPoisson(gate, jnp.exp(_predictor(x, group))), obs=count)


def softmax(x, choice):
    weights = sample("weights", dist.Normal().expand([COLUMNS, 4]))
    sample("y", dist.Categorical(logits=x @ weights), obs=choice)


def probit(x, group, choice):
    sample(
        "y", dist.Bernoulli(jax.scipy.stats.norm.cdf(_predictor(x, group))), obs=1 * (choice > 1)
    )


def log_logistic(x, group, size):
    """Survival times, censored at 2."""
    shape, scale = sample("shape", dist.LogNormal()), jnp.exp(_predictor(x, group))
    t = np.minimum(size, 2)
    odds = (t / scale) ** shape
    factor("y", jnp.sum((size < 2) * jnp.log(shape / t * odds / (1 + odds)) - jnp.log1p(odds)))


def generalised_poisson(x, group, count):
    rate, spread = jnp.exp(_predictor(x, group)), sample("spread", dist.Beta(1, 3))
    shifted = rate + spread * count
    factor("y", jnp.log(rate) + (count - 1) * jnp.log(shifted) - shifted - gammaln(count + 1))


def outliers(x, group, size):
    """A regression whose errors are a mixture, written with `logaddexp`."""
    mean, weight = _predictor(x, group), sample("weight", dist.Beta(1, 9))
    scale = sample("scale", dist.HalfNormal())
    usual, wide = (dist.Normal(mean, k * scale).log_prob(np.log(size)) for k in (1, 5))
    factor("y", jnp.logaddexp(jnp.log1p(-weight) + usual, jnp.log(weight) + wide))


def dose_response(group, choice, size):
    """A Hill curve for each group, at four doses."""
    with numpyro.plate("groups", GROUPS):
        top, half = sample("top", dist.LogNormal()), sample("half", dist.LogNormal())
    hill, dose = sample("hill", dist.LogNormal()), 2.0**choice
    mean = top[group] * dose**hill / (half[group] ** hill + dose**hill)
    sample("y", dist.LogNormal(jnp.log(mean), sample("scale", dist.HalfNormal())), obs=size)


CASES = {
    model.__name__: model
    for model in [
        gamma, proportions, beta_binomial, zero_inflated, softmax, probit, log_logistic,
        generalised_poisson, outliers, dose_response,
    ]
}  # fmt: skip


def load(name):
    """The model, and its arguments by name."""
    rng, code = np.random.default_rng(0), CASES[name].__code__
    columns = {
        "x": rng.normal(size=(ROWS, COLUMNS)),
        "group": np.sort(rng.integers(GROUPS, size=ROWS)),
        "size": rng.gamma(2, 0.7, ROWS),
        "share": rng.beta(2, 3, ROWS),
        "count": rng.binomial(20, rng.beta(1, 5, ROWS)),
        "choice": rng.integers(4, size=ROWS),
    }
    return CASES[name], {key: columns[key] for key in code.co_varnames[: code.co_argcount]}
