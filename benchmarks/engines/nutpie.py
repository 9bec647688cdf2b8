"""nutpie with its defaults, on the PyMC twins compiled by Numba."""

import logging

import numpy as np
import nutpie
import pymc as pm
from pymc.model.transform.conditioning import remove_value_transforms

from benchmarks.engines import CHAINS, DRAWS
from benchmarks.twins import pymc_models

logging.getLogger("pymc").setLevel(logging.ERROR)


class Engine:
    def __init__(self, problem):
        self.twin, self.data = getattr(pymc_models, problem.name), problem.data

    def compile(self):
        with pm.Model() as self.model:
            self.twin(**self.data)
        self.compiled = nutpie.compile_pymc_model(self.model)

    def nuts(self, seed, adaptation):
        trace = nutpie.sample(
            self.compiled,
            draws=DRAWS,
            chains=CHAINS,
            seed=seed,
            adaptation=adaptation,
            save_warmup=False,
            progress_bar=False,
        )
        return {name: values.to_numpy() for name, values in trace.posterior.data_vars.items()}

    def log_densities(self, points):
        # PyMC copies only models without starting values; nutpie has already taken them.
        for variable in self.model.free_RVs:
            self.model.set_initval(variable, None)
        # Interpreted, since compiling would take longer than these few evaluations.
        log_density = remove_value_transforms(self.model).compile_logp(mode="FAST_COMPILE")
        return np.array([log_density(point) for point in points])
