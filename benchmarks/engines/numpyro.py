"""NumPyro in float64, with one host device per chain.

`MCMC.run` builds a new `pmap` at each call with parallel chains, and so compiles again. To let
repeat fits reuse their code, the same `pmap` of one chain is built here once, as the documentation
of `MCMC` suggests. Warm-up has no default length; it gets Stan's.
"""

import jax
import numpyro
from numpyro.infer import MCMC, NUTS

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


def _keys(seed):
    return jax.random.split(jax.random.key(seed), CHAINS)
