"""NumPyro, BlackJAX, optax and SciPy used directly, each under one `jit` that holds its data.

Where a method needs the Laplace approximation, finding it is part of the method. Each returns what
`methods.py` judges: a mode, draws shaped (chain, draw, coordinate), or an evidence with its error.
"""

import functools

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
from jax.scipy import optimize, special, stats
from numpyro.infer import SVI, Trace_ELBO, autoguide, util

from benchmarks.engines import CHAINS, DRAWS

numpyro.enable_x64()
compiled = functools.partial(jax.jit, static_argnums=0)


class Engine:
    def __init__(self, case):
        self.model, self.data = case
        self.size = self.data["x"].shape[1]

    def run(self, method, seed):
        return jax.device_get(getattr(self, method.replace("-", "_"))(jax.random.key(seed)))

    def _density(self, beta):
        return util.log_density(self.model, (), self.data, {"beta": beta})[0]

    def _prior(self, beta):
        return stats.norm.logpdf(beta, 0, 2.5).sum()

    def _mode(self, start):
        return optimize.minimize(lambda beta: -self._density(beta), start, method="BFGS").x

    def _laplace(self):
        mode = self._mode(jnp.full(self.size, 0.01))
        return mode, jnp.linalg.cholesky(jnp.linalg.inv(-jax.hessian(self._density)(mode)))

    def _chains(self, key, sampler, start, thinning, warmup):
        def draw(state, key):
            step = lambda state, key: (sampler.step(key, state)[0], None)  # noqa: E731
            state = jax.lax.scan(step, state, jax.random.split(key, thinning))[0]
            return state, state.position

        def chain(key):
            return jax.lax.scan(draw, sampler.init(start), jax.random.split(key, warmup + DRAWS))[1]

        return jax.vmap(chain)(jax.random.split(key, CHAINS))[:, warmup:]

    def _proposal(self):
        mode, root = self._laplace()
        return numpyro.distributions.MultivariateStudentT(8.0, mode, root)

    @compiled
    def bfgs(self, key):
        return self._mode(0.01 * jax.random.normal(key, (self.size,)))

    @compiled
    def gd(self, key):
        optimiser = optax.chain(
            optax.sgd(1.0), optax.scale_by_backtracking_linesearch(30, store_grad=True)
        )
        loss = lambda beta: -self._density(beta)  # noqa: E731

        def step(state):
            beta, memory, _ = state
            value, gradient = optax.value_and_grad_from_state(loss)(beta, state=memory)
            update, memory = optimiser.update(
                gradient, memory, beta, value=value, grad=gradient, value_fn=loss
            )
            return beta + update, memory, jnp.linalg.norm(gradient)

        start = 0.01 * jax.random.normal(key, (self.size,))
        return jax.lax.while_loop(lambda s: s[2] > 1e-2, step, (start, optimiser.init(start), 1.0))[
            0
        ]

    def _variational(self, key, guide):
        schedule = optax.cosine_decay_schedule(0.05, 3000)
        svi = SVI(self.model, guide, optax.adam(schedule), Trace_ELBO(), **self.data)
        state = jax.lax.fori_loop(0, 3000, lambda _, one: svi.update(one)[0], svi.init(key))
        return guide.sample_posterior(key, svi.get_params(state), sample_shape=(1, CHAINS * DRAWS))[
            "beta"
        ]

    @compiled
    def full_rank(self, key):
        return self._variational(key, autoguide.AutoMultivariateNormal(self.model))

    @compiled
    def mean_field(self, key):
        return self._variational(key, autoguide.AutoNormal(self.model))

    @compiled
    def independence(self, key):
        proposal = self._proposal()
        sampler = blackjax.irmh(
            self._density, proposal.sample, lambda new, old: proposal.log_prob(old.position)
        )
        return self._chains(key, sampler, proposal.loc, 1, 50)

    @compiled
    def random_walk(self, key):
        mode, root = self._laplace()
        sampler = blackjax.normal_random_walk(self._density, 2.38 / self.size**0.5 * root)
        return self._chains(key, sampler, mode, 3 * self.size, 50)

    @compiled
    def riemannian(self, key):
        sampler = blackjax.rmhmc(
            self._density, 0.6, lambda beta: -jax.hessian(self._density)(beta), 3
        )
        return self._chains(key, sampler, self._laplace()[0], 1, 50)

    @compiled
    def importance(self, key):
        proposal = self._proposal()
        draws = proposal.sample(key, (8000,))
        ratios = jax.lax.map(self._density, draws, batch_size=100) - proposal.log_prob(draws)
        value = special.logsumexp(ratios) - np.log(8000)
        return value, jnp.exp(ratios - value).std() / 8000**0.5

    @compiled
    def nested(self, key):
        likelihood = lambda beta: self._density(beta) - self._prior(beta)  # noqa: E731
        sampler = blackjax.nss(
            self._prior, likelihood, num_inner_steps=3 * self.size, num_delete=300
        )

        def step(state):
            key, own = jax.random.split(state[1])
            return sampler.step(own, state[0])[0], key

        state = sampler.init(2.5 * jax.random.normal(key, (1200, self.size)))
        unfinished = lambda s: s[0].integrator.logZ_live > s[0].integrator.logZ - 4.6  # noqa: E731
        found = jax.lax.while_loop(unfinished, step, (state, key))[0].integrator
        return jnp.logaddexp(found.logZ, found.logZ_live), jnp.sqrt(-found.logX / 1200)
