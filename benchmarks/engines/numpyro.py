"""NumPyro in float64, with one host device per chain.

`MCMC.run` builds a new `pmap` at each call with parallel chains, and so compiles again. To let
repeat fits reuse their code, the same `pmap` of one chain is built here once, as the documentation
of `MCMC` suggests. Warm-up has no default length; it gets Stan's. For the same reason the
route to a mode, an automatic guide fitted by `SVI`, runs under a single `jit`.
"""

import functools

import jax
import numpyro
from numpyro.infer import MCMC, NUTS, SVI, Trace_ELBO, autoguide

from benchmarks.engines import CHAINS, DRAWS

WARMUP = 1000

numpyro.set_host_device_count(CHAINS)
numpyro.enable_x64()


class Engine:
    def __init__(self, problem, dense=False):
        self.model, self.data, self.dense = problem.model(), problem.data, dense

    def compile(self):
        def chain(key):
            kernel = NUTS(self.model, dense_mass=self.dense)
            mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
            mcmc.run(key, **self.data)
            return mcmc.get_samples()

        self.chains = jax.pmap(chain).lower(_keys(0)).compile()

    def nuts(self, seed):
        return jax.device_get(self.chains(_keys(seed)))

    def mode(self, seed, adam_steps=None):
        return jax.device_get(self._optimise(seed, adam_steps, False))

    def laplace(self, seed, adam_steps=None):
        return jax.device_get(self._optimise(seed, adam_steps, True))

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def _optimise(self, seed, adam_steps, laplace):
        """Fit a guide by BFGS, or else by Adam with a step that decays from 0.1 to 0.0001."""
        guide = (autoguide.AutoLaplaceApproximation if laplace else autoguide.AutoDelta)(self.model)
        if adam_steps is None:
            optimiser, updates = numpyro.optim.Minimize(), 1
        else:
            optimiser = numpyro.optim.Adam(lambda step: 0.1 * 0.001 ** (step / adam_steps))
            updates = adam_steps
        fit_key, draw_key = jax.random.split(jax.random.key(seed))
        svi = SVI(self.model, guide, optimiser, Trace_ELBO(), **self.data)
        state = jax.lax.fori_loop(0, updates, lambda _, one: svi.update(one)[0], svi.init(fit_key))
        params = svi.get_params(state)
        if laplace:
            return guide.sample_posterior(draw_key, params, sample_shape=(1, CHAINS * DRAWS))
        return guide.median(params)


def _keys(seed):
    return jax.random.split(jax.random.key(seed), CHAINS)
