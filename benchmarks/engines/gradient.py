"""One chain of a peer, in float64 on one thread, with compiling as a call of its own.

NumPyro runs its own compiled loop, with validation off. nutpie and walnutpie call either NumPyro's
compiled gradient from Python, or a PyMC twin's that Numba has compiled.
"""

import ctypes
import functools
import logging
import os
import signal
import threading
import time
from importlib.metadata import version

# Idle threads spin, and the peer would be charged for it.
os.environ |= dict.fromkeys(["PJRT_NPROC", "RAYON_NUM_THREADS", "OMP_NUM_THREADS"], "1")

import jax
import numpy as np
import numpyro
import nutpie
import pymc as pm
import walnutpie
from jax.flatten_util import ravel_pytree
from numpyro.infer import MCMC, NUTS, util
from nutpie.compiled_pyfunc import from_pyfunc
from scipy.optimize import minimize

from benchmarks.engines import DRAWS
from benchmarks.twins import heavy_pymc

WARMUP = 1000  # Stan's. NumPyro has no default, and this is the most that walnutpie would take.
POINTER = ctypes.POINTER(ctypes.c_double)
C_SLOPE = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, *[POINTER] * 3, ctypes.c_void_p)

numpyro.enable_x64()
numpyro.enable_validation(False)
jax.config.update("jax_cpu_enable_async_dispatch", False)
logging.getLogger("pymc").setLevel(logging.ERROR)


class NumPyro:
    def __init__(self, problem, dense):
        model = problem.model()

        def fit(key):
            kernel = NUTS(model, dense_mass=dense)
            mcmc = MCMC(kernel, num_warmup=WARMUP, num_samples=DRAWS, progress_bar=False)
            mcmc.run(key, extra_fields=["num_steps"], **problem.data)
            return mcmc.get_samples(), mcmc.get_extra_fields()

        self.fit = jax.jit(fit).lower(jax.random.key(0)).compile()

    def nuts(self, seed):
        draws, fields = jax.device_get(self.fit(jax.random.key(seed)))
        return draws, _counts(fields["num_steps"], fields["diverging"])

    def sites(self, draws):
        return draws


class Callback:
    """NumPyro's density, on its unconstrained sites laid end to end in the order of `names`."""

    def __init__(self, problem, names=None):
        self.bound = problem.model(), (), problem.data

        def start(key):
            return util.initialize_model(key, self.bound[0], model_kwargs=problem.data)[0].z

        shapes = jax.eval_shape(start, jax.random.key(0))
        self.names = names or list(shapes)
        flat, self.unravel = ravel_pytree([np.zeros(shapes[name].shape) for name in self.names])
        slope = jax.value_and_grad(lambda x: -util.potential_energy(*self.bound, self._named(x)))
        # One result is quicker to fetch than two.
        self.joined = jax.jit(lambda x: jax.numpy.append(*slope(x)))
        self.size, self.threads = flat.size, threading.local()
        self.joined(np.zeros(self.size))
        self.function = self._finite_slope
        self.model = from_pyfunc(
            self.size,
            lambda: self.slope,
            lambda *_: lambda x: {"x": x[:1]},
            [np.dtype(float)],
            [(1,)],
            ["x"],
        )

    def _named(self, position):
        return dict(zip(self.names, self.unravel(position), strict=True))

    def slope(self, position):
        if not hasattr(self.threads, "held"):
            # Unless it is held, Python's state for a sampler's thread is rebuilt at every call.
            self.threads.held = ctypes.pythonapi.PyGILState_Ensure()
        joined = np.asarray(self.joined(position))
        return joined[0], joined[1:]

    def _finite_slope(self, position):
        """For walnutpie, whose step size would become NaN after one NaN density."""
        value, gradient = self.slope(position)
        return (value, gradient) if np.isfinite(value + gradient.sum()) else (-np.inf, 0.0)

    def sites(self, positions):
        constrain = jax.vmap(lambda x: util.constrain_fn(*self.bound, self._named(x)))
        return jax.device_get(jax.jit(constrain)(positions))

    def nutpie(self, seed, adaptation):
        stats = nutpie.sample(
            self.model, draws=DRAWS, chains=1, seed=seed, adaptation=adaptation,
            progress_bar=False, store_unconstrained=True,
        ).sample_stats  # fmt: skip
        counts = _counts(stats["n_steps"], stats["diverging"])
        return stats["unconstrained_draw"].to_numpy()[0], counts

    def walnutpie(self, seed):
        """Two defaults would cripple it. Warm-up ends when the chains agree, which one chain does
        at once, so its length is fixed. And its metric never forgets the steep gradients of a far
        start, so it starts near zero and a few steps uphill."""
        start = np.random.default_rng(seed).uniform(-0.1, 0.1, self.size)
        start = minimize(
            lambda x: tuple(-part for part in self.slope(x)), start, jac=True,
            method="L-BFGS-B", options={"maxiter": 20},
        ).x  # fmt: skip
        (chain,) = walnutpie.walnuts_pyfunc(
            self.function, inits=start, num_chains=1, seed=seed,
            min_warmup_iter=WARMUP, min_sampling_iter=DRAWS,
        )  # fmt: skip
        return np.asarray(chain), {}


class Twin(Callback):
    def __init__(self, problem):
        with pm.Model() as twin:
            getattr(heavy_pymc, problem.name)(**problem.data)
        self.problem, self.names = problem, [twin.values_to_rvs[v].name for v in twin.value_vars]
        self.model = nutpie.compile_pymc_model(twin, var_names=[])
        self.size = self.model.n_dim
        self.function = (
            C_SLOPE(self.model.compiled_logp_func.address),
            self.model.user_data.ctypes.data,
        )

    def slope(self, position):
        function, data = self.function
        gradient, value = np.full(self.size, np.nan), np.full(1, np.nan)
        function(self.size, *(a.ctypes.data_as(POINTER) for a in (position, gradient, value)), data)
        return value[0], gradient

    @functools.cached_property
    def original(self):
        """The model itself, once the twin is seen to have its density up to a constant."""
        original = Callback(self.problem, self.names)
        points = np.random.default_rng(0).uniform(-0.5, 0.5, (4, self.size))
        found, expected = (np.array([way.slope(x)[0] for x in points]) for way in (self, original))
        if not (spread := np.ptp(found - expected)) <= 1e-6 + 1e-12 * np.abs(expected).max():
            raise ValueError(f"The twin's log density is off by up to {spread:.3g}.")
        return original

    def sites(self, positions):
        return self.original.sites(positions)


def _counts(steps, diverging):
    return {"gradients": int(steps.sum()), "divergences": int(diverging.sum())}


WAYS = {
    "diag": functools.partial(NumPyro, dense=False),
    "dense": functools.partial(NumPyro, dense=True),
    "callback": Callback,
    "twin": Twin,
}


class Engine:
    def __init__(self, problem):
        self.problem, self.compiled = problem, {}

    def versions(self):
        return {name: version(name) for name in ("jax", "numpyro", "nutpie", "walnutpie", "pymc")}

    def compile(self, way):
        self.compiled[way] = WAYS[way](self.problem)

    def chain(self, way, cap, method, *arguments):
        """The draws by site, and what they cost. The process ends at `cap` seconds of CPU time."""
        caller, done = time.pthread_getcpuclockid(threading.get_ident()), threading.Event()

        def clock():
            # The thread that calls walnutpie spins until the chains are done, and is left out.
            return time.process_time() - (method == "walnutpie") * time.clock_gettime(caller)

        def watch():
            while not done.wait(0.5):
                if clock() - start > cap:
                    os.kill(os.getpid(), signal.SIGPROF)

        start = clock()
        threading.Thread(target=watch).start()
        try:
            draws, counts = getattr(self.compiled[way], method)(*arguments)
            seconds = clock() - start
        finally:
            done.set()
        return self.compiled[way].sites(draws), counts | {"seconds": seconds}
