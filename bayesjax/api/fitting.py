"""The methods that fit a posterior, other than `nuts`."""

from __future__ import annotations

from typing import Any

from bayesjax.inference import modes, optimisation
from bayesjax.inference.batches import batch_laplace, batch_map
from bayesjax.inference.exact import exact as run_exact
from bayesjax.inference.laplace import DRAWS
from bayesjax.inference.laplace import laplace as run_laplace
from bayesjax.inference.metropolis import METHODS as METROPOLIS_METHODS
from bayesjax.inference.metropolis import metropolis as run_metropolis
from bayesjax.inference.variational import METHODS as VARIATIONAL_METHODS
from bayesjax.inference.variational import variational as run_variational
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.fit import Fit
from bayesjax.results.modes import Modes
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


@checked_names
@serial_blas
def find_modes(
    posterior: Posterior, *, starts: int = modes.STARTS, init: Init = None, seed: int | None = None
) -> Modes:
    """Find the distinct modes of a posterior, and the share of its mass around each.

    After the search that `laplace` makes, more run on all cores: from about `starts` dispersed
    points, from as many again while new modes turn up, and from each mode with its labels
    exchanged. These are modes of the unconstrained density, with any random effects integrated
    out. No search can prove that it has found them all.

    Raises `ConvergenceError` if there is none.

    Example:
        >>> len(bj.find_modes(coin([1, 0, 1])))
        1
    """
    target, starts = target_of(posterior), require_count("starts", starts)
    return announced(modes.find_modes(target, resolve_seed(seed), init, starts))


@checked_names
@serial_blas
def laplace(
    posterior: Posterior | Batch,
    *,
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
    marginalize: bool = True,
) -> Any:
    """Approximate a posterior by a Gaussian at its mode, in unconstrained coordinates.

    The fit has one chain of independent `draws` on the declared scale, with `mode`, `covariance`,
    `standard_errors`, `pareto_k` and `corrected()`. `init` and `seed` are as in `find_map`. A
    batch gives a `BatchFit`.

    A hierarchical model has no useful joint mode. Unless `marginalize` is False, its effects are
    integrated out, as `fit.integrated` records; the hyperparameters are then integrated over
    numerically, so that skewed ones come out right, and the effects are drawn given each.

    Raises `ConvergenceError` if there is no mode with a definite Hessian. Warns unless importance
    sampling finds the means within 0.3 standard deviations of the posterior's, the spreads within
    25%, and the 5% and 95% points within 0.4 standard deviations.

    Example:
        >>> bj.laplace(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    draws, marginalize = require_count("draws", draws), require_flag("marginalize", marginalize)
    target = posterior if isinstance(posterior, Batch) else target_of(posterior)
    if target.integrated and not marginalize:
        raise Error("This posterior is already marginal. Pass the one that the model gave.")
    if isinstance(target, Batch):
        return announced(batch_laplace(target, resolve_seed(seed), draws, init, marginalize))
    return announced(run_laplace(target, resolve_seed(seed), draws, init, marginalize))


@checked_names
@serial_blas
def variational(
    posterior: Posterior,
    *,
    method: str = VARIATIONAL_METHODS[0],
    draws: int = DRAWS,
    init: Init = None,
    seed: int | None = None,
) -> Fit:
    """Fit the Gaussian with the highest evidence lower bound, starting from Laplace's.

    `method` is "full-rank", or "mean-field" for independent coordinates, which understates the
    spread of correlated ones. Random effects are integrated out first. The fit is like that of
    `laplace`, with the same check, and `evidence(fit, method="elbo")` gives its bound.

    Example:
        >>> bj.variational(coin([1, 0, 1] * 10)).draws["p"].shape
        (1, 4000)
    """
    target, draws = target_of(posterior), require_count("draws", draws)
    require_choice("method", method, VARIATIONAL_METHODS)
    return announced(run_variational(target, resolve_seed(seed), method, draws, init))


@checked_names
@serial_blas
def metropolis(
    posterior: Posterior,
    *,
    method: str = METROPOLIS_METHODS[0],
    chains: int = Settings.chains,
    draws: int = Settings.draws,
    init: Init = None,
    seed: int | None = None,
) -> Fit:
    """Sample a posterior by Metropolis-Hastings, with proposals from its Hessian.

    Args:
        method: "independence" proposes from a heavy-tailed Laplace approximation at every mode;
            "random-walk" takes steps shaped like it; "riemannian" is Hamiltonian Monte Carlo with
            the local Hessian as its metric, for small models.
        draws: For each chain, after whatever thinning the method chooses.

    Warns as `nuts` does. Raises `ConvergenceError` if there is no mode to build on.

    Example:
        >>> bj.metropolis(coin([1, 0, 1])).draws["p"].shape
        (4, 1000)
    """
    target = target_of(posterior)
    require_choice("method", method, METROPOLIS_METHODS)
    shape = require_count("chains", chains), require_count("draws", draws)
    init = None if init is None else target.model.by_site(init)
    return announced(run_metropolis(target, resolve_seed(seed), method, shape, init))


@checked_names
@serial_blas
def exact(posterior: Posterior, *, draws: int = DRAWS, seed: int | None = None) -> Fit:
    """The posterior in closed form, for a conjugate or a purely discrete model.

    The fit has `distributions`, `log_evidence` and `predictive(...)`, and independent `draws`.

    Raises `ModelError`, naming the site that breaks conjugacy, for any other model.

    Example:
        >>> bj.exact(coin([1, 0, 1])).distributions["p"].concentration1
        array(3.)
    """
    model, draws = target_of(posterior).model, require_count("draws", draws)
    return announced(run_exact(model, resolve_seed(seed), draws))
