"""Fast, self-checking MAP, Laplace and NUTS for NumPyro models."""

from numpyro import deterministic, factor, plate, sample
from numpyro import distributions as dist

from bayesjax.api.compare import compare
from bayesjax.api.find_map import find_map
from bayesjax.api.laplace import laplace
from bayesjax.api.marginalize import marginalize
from bayesjax.api.model import Model, from_log_density, model, prior_predictive
from bayesjax.api.nuts import nuts
from bayesjax.errors import ConvergenceError, DataError, Error, InferenceWarning, ModelError
from bayesjax.execution import enable_cache
from bayesjax.posterior import Posterior
from bayesjax.results.comparison import Comparison
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode

__version__ = "0.2.0"

__all__ = [
    "Comparison", "ConvergenceError", "DataError", "Error", "Fit", "InferenceWarning", "Mode",
    "Model", "ModelError", "Posterior", "compare", "deterministic", "dist", "enable_cache",
    "factor", "find_map", "from_log_density", "laplace", "marginalize", "model", "nuts", "plate",
    "prior_predictive", "sample",
]  # fmt: skip
