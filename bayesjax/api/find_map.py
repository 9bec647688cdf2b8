"""`find_map`."""

from __future__ import annotations

from typing import Any

from bayesjax.inference import optimisation
from bayesjax.inference.batches import batch_map
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.result import announced
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import (
    checked_names,
    require_choice,
    require_count,
    require_flag,
    resolve_seed,
)

_DEFAULTS = optimisation.Options()


@checked_names
@serial_blas
def find_map(
    posterior: Posterior | Batch,
    *,
    method: str = "auto",
    jacobian: bool = False,
    init: Init = None,
    seed: int | None = None,
    max_steps: int = _DEFAULTS.max_steps,
    prior: bool = True,
    optimizer: Any = None,
    batch_size: int | None = None,
) -> Any:
    """Find the `Mode` of a posterior, or of its likelihood. A batch gives a `BatchMode`.

    Args:
        method: "auto" or "newton"; "lbfgs", "bfgs" or "gd" (gradient descent), whose answers
            Newton's method confirms; or "sgd", which takes the rows in minibatches.
        jacobian: False for the mode of the parameters as declared; True for that of their
            unconstrained coordinates.
        init: Starting values for some or all sites, on the declared scale. The mode that they
            lead to is returned, even if another start finds a higher one.
        seed: For the further starts that are tried unless the density is log-concave.
        max_steps: Newton steps from each start, or rounds of "sgd". The others may take ten times
            as many.
        prior: False for maximum likelihood, within the supports that the priors declare.
        optimizer: For "sgd", any optax optimiser. Each round gives it 300 steps to cover a
            distance of about 1 in each coordinate; by default Adam, from a rate of 0.1.
        batch_size: For "sgd", the rows in a minibatch; by default 256.

    Raises `ConvergenceError` if there is no mode, the Hessian is singular, or the search fails.
    Warns of other modes, of a mode on a boundary, a kink or a wall, and of a hierarchical model's
    misleading joint mode, for which `find_map(marginalize(posterior))` is the remedy.

    Example:
        >>> bj.find_map(coin([1, 0, 1])).params["p"].round(3)
        0.667
    """
    require_choice("method", method, optimisation.METHODS)
    jacobian, max_steps = require_flag("jacobian", jacobian), require_count("max_steps", max_steps)
    if method != "sgd" and (optimizer is not None or batch_size is not None):
        raise Error("`optimizer` and `batch_size` are options of method='sgd'.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise Error("`optimizer` must be an optax optimiser, such as `optax.adam(0.05)`.")
    batch_size = _DEFAULTS.batch_size if batch_size is None else batch_size
    options = optimisation.Options(
        method, jacobian, init, max_steps, require_flag("prior", prior), optimizer,
        require_count("batch_size", batch_size),
    )  # fmt: skip
    if not prior and jacobian:
        raise Error("A likelihood has no Jacobian. Leave out `jacobian` with `prior=False`.")
    if isinstance(posterior, Batch):
        return announced(batch_map(posterior, resolve_seed(seed), options))
    return announced(optimisation.find_map(target_of(posterior), resolve_seed(seed), options))
