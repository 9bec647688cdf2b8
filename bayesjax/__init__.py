"""Fast, self-checking MAP, Laplace and NUTS for NumPyro models."""

from numpyro import deterministic, factor, plate, sample
from numpyro import distributions as dist

from bayesjax.api.comparing import bayes_factor, calibrate, compare, evidence
from bayesjax.api.fitting import exact, find_map, find_modes, laplace, metropolis, variational
from bayesjax.api.model import (
    Model,
    from_log_density,
    jeffreys,
    marginalize,
    model,
    prior_predictive,
)
from bayesjax.api.nuts import nuts
from bayesjax.api.validation import kfold, loo
from bayesjax.core.findings import Finding
from bayesjax.core.pickling import restore
from bayesjax.frontend.datasets import shared
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.posterior import Posterior
from bayesjax.results.batches import BatchFit, BatchMode
from bayesjax.results.calibration import Calibration
from bayesjax.results.comparison import Comparison
from bayesjax.results.diagnostics import Diagnostics
from bayesjax.results.evidence import BayesFactor, Evidence
from bayesjax.results.fit import Fit
from bayesjax.results.migration import register_old_names
from bayesjax.results.mode import Mode
from bayesjax.results.modes import Modes
from bayesjax.results.predictions import Predictions
from bayesjax.results.validation import CrossValidation
from bayesjax.runtime.compat import VERSION
from bayesjax.runtime.errors import ConvergenceError, DataError, Error, InferenceWarning, ModelError
from bayesjax.runtime.execution import enable_cache

__version__ = VERSION
_restore = restore  # the one name that pickles hold
register_old_names()

__all__ = [
    "Batch", "BatchFit", "BatchMode", "BayesFactor", "Calibration", "Comparison",
    "ConvergenceError", "CrossValidation", "DataError", "Diagnostics", "Error", "Evidence",
    "Finding", "Fit", "InferenceWarning", "Mode", "Model", "ModelError", "Modes", "Posterior",
    "Predictions", "bayes_factor", "calibrate", "compare", "deterministic", "dist", "enable_cache",
    "evidence", "exact", "factor", "find_map", "find_modes", "from_log_density", "jeffreys",
    "kfold", "laplace", "loo", "marginalize", "metropolis", "model", "nuts", "plate",
    "prior_predictive", "sample", "shared", "variational",
]  # fmt: skip
