"""CmdStan through CmdStanPy, on the Stan twins; `CMDSTAN` and `CXX` come from the environment.

Programs are built for this processor, with stanc's optimisations and without range checks.
CmdStan's own main object and precompiled header belong to the installation, so they are built
beforehand, outside any timing; that takes a few minutes the first time.
"""

import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

import cmdstanpy
import numpy as np

from benchmarks.engines import CHAINS, DRAWS

TWINS = Path(__file__).parent.parent / "twins"
MAKE_OPTIONS = {
    "CXXFLAGS": "-march=native",
    "PRECOMPILED_HEADERS": "true",
    "STAN_NO_RANGE_CHECKS": "true",
}
INDICES = ("county", "groups_")  # Data that Stan counts from one.

logging.getLogger("cmdstanpy").disabled = True


class Engine:
    def __init__(self, problem):
        self.data = _stan_data(problem.data)
        # The copy keeps its date, so that a restarted worker finds the executable up to date.
        self.source = shutil.copy2(TWINS / f"{problem.name}.stan", tempfile.gettempdir())
        options = [f"{key}={value}" for key, value in MAKE_OPTIONS.items()]
        command = ["make", "build", *options]
        subprocess.run(command, cwd=cmdstanpy.cmdstan_path(), check=True, capture_output=True)

    def compile(self):
        self.model = cmdstanpy.CmdStanModel(
            stan_file=self.source, stanc_options={"O1": True}, cpp_options=MAKE_OPTIONS
        )

    def nuts(self, seed, metric):
        fit = self.model.sample(
            self.data,
            chains=CHAINS,
            iter_sampling=DRAWS,
            seed=seed,
            metric=metric,
            show_progress=False,
        )
        return _draws(fit)

    def mode(self, seed, **options):
        return self._optimise(seed, jacobian=False, **options).stan_variables()

    def laplace(self, seed, **options):
        mode = self._optimise(seed, jacobian=True, **options)
        return _draws(self.model.laplace_sample(self.data, mode, CHAINS * DRAWS, seed=seed))

    def _optimise(self, seed, **options):
        # The driver judges convergence. With fewer digits a simplex would not sum to one.
        return self.model.optimize(
            self.data, seed=seed, sig_figs=17, require_converged=False, **options
        )

    def log_densities(self, points):
        tables = [self.model.log_prob(p, self.data, jacobian=False, sig_figs=17) for p in points]
        return np.array([table["lp__"].iloc[0] for table in tables])


def _draws(fit):
    return {
        name: values.reshape(CHAINS, DRAWS, *values.shape[1:])
        for name, values in fit.stan_variables().items()
    }


def _stan_data(arguments):
    """Flatten the model's arguments, and add the rows `N` and the matrix's columns `K`."""
    data = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            data |= {f"{name}_{key}": item for key, item in value.items()}
        else:
            data[name] = value
    for name, value in list(data.items()):
        if name.startswith(INDICES):
            data[name] = value + 1
        data |= zip("NK", np.shape(value), strict=False)
    return data
