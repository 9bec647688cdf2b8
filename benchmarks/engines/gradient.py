"""One chain of a peer, on NumPyro's JAX gradient in float64, with validation off.

NumPyro runs its own compiled loop. nutpie and walnutpie call the compiled gradient from Python, and
keep their defaults but for the number of draws.
"""

import jax
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import initialize_model

from benchmarks.engines import DRAWS

WARMUP = 1000  # NumPyro has no default, and gets Stan's.

numpyro.enable_x64()
numpyro.enable_validation(False)


class Engine:
    def __init__(self, problem):
        self.model, self.data = problem.model(), problem.data

    def numpyro(self, seed, dense):
        kernel = NUTS(self.model, dense_mass=dense)
        mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
        mcmc.run(jax.random.key(seed), **self.data)
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    def _flat(self, seed):
        """The size, the log density with its gradient, and the way from positions to sites."""
        found = initialize_model(jax.random.key(seed), self.model, model_kwargs=self.data)
        start, unravel = ravel_pytree(found.param_info.z)
        compiled = jax.jit(jax.value_and_grad(lambda x: -found.potential_fn(unravel(x))))

        def slope(position):
            value, gradient = compiled(position)
            return float(value), np.asarray(gradient)

        def sites(positions):
            constrain = jax.vmap(jax.vmap(lambda x: found.postprocess_fn(unravel(x))))
            return jax.device_get(jax.jit(constrain)(positions))

        return start.size, slope, sites

    def nutpie(self, seed, adaptation):
        import nutpie
        from nutpie.compiled_pyfunc import from_pyfunc

        size, slope, sites = self._flat(seed)
        model = from_pyfunc(
            size, lambda: slope, lambda *_: lambda x: {"x": x}, [np.dtype(float)], [(size,)], ["x"]
        )
        trace = nutpie.sample(
            model, draws=DRAWS, chains=1, seed=seed, adaptation=adaptation, progress_bar=False
        )
        return sites(trace.posterior["x"].to_numpy())

    def walnutpie(self, seed):
        from walnutpie import walnuts_pyfunc

        size, slope, sites = self._flat(seed)
        chains = walnuts_pyfunc(
            slope, num_params=size, num_chains=1, seed=seed, min_sampling_iter=DRAWS
        )
        return sites(np.array(chains))
