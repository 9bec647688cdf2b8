"""NumPyro on JAX's default device, each job under one `jit` whose argument is the data."""

import functools

import jax
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

numpyro.enable_x64()


class Engine:
    def __init__(self, case):
        self.model, self.data = case

    def fit(self, verb, chains=4, draws=1000, warmup=1000, dense=False):
        return jax.device_get(self._fit(self.data, verb, chains, draws, warmup, dense))

    def batch(self, verb):
        return jax.device_get(self._batch(self.data, verb))

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _batch(self, data, verb):
        return jax.vmap(lambda own: self._fit(own, verb, 4, 1000, 1000, False))(data)

    @functools.partial(jax.jit, static_argnums=(0, 2, 3, 4, 5, 6))
    def _fit(self, data, verb, chains, draws, warmup, dense):
        key = jax.random.key(0)
        if verb == "nuts":
            mcmc = MCMC(
                NUTS(self.model, dense_mass=dense), num_warmup=warmup, num_samples=draws,
                num_chains=chains, chain_method="vectorized", progress_bar=False,
            )  # fmt: skip
            mcmc.run(key, **data)
            return mcmc.get_samples(group_by_chain=True)
        start = numpyro.infer.init_to_uniform(radius=0.01)
        kind = autoguide.AutoLaplaceApproximation if verb == "laplace" else autoguide.AutoDelta
        # Unless the loss is a mean over the rows, BFGS's first step can leave the support.
        model = numpyro.handlers.scale(self.model, 1.0 if verb == "laplace" else 1 / len(data["y"]))
        guide = kind(model, init_loc_fn=start)
        svi = SVI(model, guide, numpyro.optim.Minimize(), Trace_ELBO(), **data)
        # JAX's BFGS often gives up in a line search, so it restarts for as long as it gains.
        state, *_ = jax.lax.while_loop(
            lambda now: now[1] < now[2] - 1e-10,
            lambda now: (*svi.update(now[0]), now[1]),
            (svi.init(key), 1e300, jax.numpy.inf),
        )
        params = svi.get_params(state)
        if verb == "laplace":
            return guide.sample_posterior(key, params, sample_shape=(1, 4000))
        return guide.median(params)
