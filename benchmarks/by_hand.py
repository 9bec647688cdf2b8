"""Likelihoods that are tuned directly in JAX, for their own data and with no care for tails.

Each has the latent sites and the density of its namesake.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from scipy import special


def _normal(name, scale, *shape):
    return numpyro.sample(name, dist.Normal(0, scale).expand(shape))


@jax.custom_jvp
def _log_product(factors):
    return jnp.sum(jnp.log(jnp.prod(factors.reshape(16, -1), axis=0)))


_log_product.defjvps(lambda step, _, factors: jnp.sum(step / factors))


def slopes(x, group, y):
    """`gammaln` for each distinct count, no `exp` undone by a `log`, and columns stored apart."""
    beta = _normal("beta", 2, x.shape[1])
    tau = numpyro.sample("tau", dist.HalfNormal(1).expand([3]))
    corr = numpyro.sample("corr", dist.LKJCholesky(3, 2.0))
    effects = (tau[:, None] * corr) @ _normal("z", 1, 3, group.max() + 1)
    shape = numpyro.sample("shape", dist.Gamma(2, 0.1))
    columns, (counts, repeats) = np.ascontiguousarray(x.T), np.unique(y, return_counts=True)
    logits = beta @ columns + sum(effects[k][group] * columns[k] for k in range(3)) - jnp.log(shape)
    ways = repeats @ (gammaln(counts + shape) - gammaln(shape) - special.gammaln(counts + 1))
    numpyro.factor("y", ways + jnp.sum(y * logits - (y + shape) * jnp.log1p(jnp.exp(logits))))


def hier_2pl(item, person, y):
    """Broadcasting over the grid, one exponential for each answer, and logs of products."""
    mu = numpyro.sample("mu", dist.Normal(0, np.array([1.0, 5.0])))
    tau = numpyro.sample("tau", dist.Exponential(0.1).expand([2]))
    corr = numpyro.sample("L_Omega", dist.LKJCholesky(2, 4.0))
    pairs = dist.MultivariateNormal(mu, scale_tril=tau[:, None] * corr).expand([item.max() + 1])
    xi, theta = numpyro.sample("xi", pairs), _normal("theta", 1, person.max() + 1)
    signs = np.zeros((len(xi), len(theta)))
    signs[item, person] = 1 - 2 * y
    odds = jnp.exp(signs * jnp.exp(xi[:, :1]) * (theta - xi[:, 1:]))
    numpyro.factor("y", -_log_product(1 + odds))


def ratings(x, rater, item, y):
    """One exponential for each row, with the cutpoints' taken once, and logs of products."""
    ordered = dist.transforms.OrderedTransform()
    cuts = numpyro.sample(
        "cuts", dist.TransformedDistribution(dist.Normal(0, 2).expand([4]), ordered)
    )
    score = _normal("beta", 1, x.shape[1]) @ np.ascontiguousarray(x.T)
    for name, index in [("rater", rater), ("item", item)]:
        scale = numpyro.sample(f"{name}_sd", dist.HalfNormal(1))
        score += (scale * _normal(f"{name}_z", 1, index.max() + 1))[index]
    odds, low, high = (
        jnp.exp(score),
        jnp.pad(jnp.exp(cuts), (1, 0)),
        jnp.pad(jnp.exp(-cuts), (0, 1)),
    )
    factors = (1 + low[y] / odds) * (1 + high[y] * odds)
    numpyro.factor("y", np.bincount(y) @ jnp.log1p(-low * high) - _log_product(factors))


def lifetimes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(10_000, 4))
    t = rng.weibull(1.5, 10_000) * np.exp(x @ [0.3, -0.2, 0.1, 0])
    return {"x": x, "t": np.minimum(t, 2), "died": 1.0 * (t < 2)}


def weibull(x, t, died):
    """Proportional hazards with censoring, as it is usually written."""
    k, risk = numpyro.sample("k", dist.LogNormal()), x @ _normal("beta", 1, x.shape[1])
    log_hazard = jnp.log(k) + (k - 1) * jnp.log(t) + risk
    numpyro.factor("t", jnp.sum(died * log_hazard - t**k * jnp.exp(risk)))


def _weibull(x, t, died):
    """Its linear terms summed ahead, and one exponential."""
    k, beta = numpyro.sample("k", dist.LogNormal()), _normal("beta", 1, x.shape[1])
    linear = died.sum() * jnp.log(k) + (k - 1) * (died @ np.log(t)) + (died @ x) @ beta
    columns = np.vstack([np.log(t), x.T])
    numpyro.factor("t", linear - jnp.sum(jnp.exp(jnp.append(k, beta) @ columns)))


TUNED = {"slopes": slopes, "hier_2pl": hier_2pl, "ratings": ratings, "weibull": _weibull}
