"""`nuts`."""

from __future__ import annotations

import os
from dataclasses import replace
from numbers import Real
from typing import Any

from bayesjax.core import policy
from bayesjax.inference import checkpoints
from bayesjax.inference import nuts as inference
from bayesjax.inference.batches import batch_nuts
from bayesjax.mcmc.kernel import DEPTH_LIMIT
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.batch import Batch
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init
from bayesjax.posterior.validation import target_of
from bayesjax.results.fit import Fit
from bayesjax.results.result import announced
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_choice, require_count, resolve_seed


@checked_names
@serial_blas
def nuts(
    posterior: Posterior | Batch | Fit,
    *,
    chains: int | None = None,
    draws: int = Settings.draws,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
    warmup: int = 0,
    target_accept: float | None = None,
    max_depth: int = Settings.max_depth,
    max_thinning: int = Settings.max_thinning,
    target_ess: int | None = None,
    max_draws: int = Settings.max_draws,
    layout: str = Settings.layout,
    trajectory: str = Settings.trajectory,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Any:
    """Sample a posterior with the No-U-Turn sampler, on all cores, and check the result.

    Chains start around the mode, preconditioned by its Hessian, unless that mode is missing or
    misleading; `fit.diagnostics.start` says which. Ctrl-C keeps the draws so far.

    Args:
        posterior: Or a NUTS fit, whose chains go on without a new warm-up. The result has its
            draws and `draws` more, or with `target_ess` as many more as that needs.
        chains: By default 4; on a GPU, 64 if the model is small enough to leave it idle. From 32
            on, without `init`, R-hat is nested R-hat, and chains may be short.
        draws: For each chain.
        init: Values of some or all sites, on the declared scale, at which every chain starts.
        seed: One seed gives one result, whatever the number of cores.
        progress: Whether to show a bar. By default, in terminals and notebooks, for slow runs.
        warmup: The least number of warm-up transitions. Warm-up lengthens itself as needed.
        target_accept: A fixed target. By default it starts at 0.8, and divergences raise it.
        max_depth: Trajectories stop at `2**max_depth` steps.
        max_thinning: A run that mixes too slowly for its checks is doubled and thinned, so that it
            still gives `draws`, up to this many transitions for each.
        target_ess: Draw on until every bulk and tail ESS has reached this, or each chain has
            `max_draws`.
        layout: "threads" runs each chain as a call of its own, and "vectorized" many in each call,
            shared out among the model's devices. "auto" chooses by the device.
        trajectory: With "auto", the Gaussian part of the posterior is solved exactly. If warm-up
            finds it safe and faster, skewed coordinates are warped and most transitions are quarter
            turns. "doubling" keeps to No-U-Turn trajectories of leapfrog steps.
        checkpoint: A file to write to as the chains run. The same call resumes from it, and gives
            the draws that an unbroken run would.

    Returns a `Fit`, or for a batch a `BatchFit`.

    Warns, and records in `fit.warnings`, if any check fails. Raises `ConvergenceError` if the
    posterior is found to be improper.

    Example:
        >>> bj.nuts(coin([1, 0, 1])).draws["p"].shape
        (4, 1000)
    """
    if target_accept is not None and not (
        isinstance(target_accept, Real) and 0 < target_accept < 1
    ):
        raise Error(f"`target_accept` must be between 0 and 1, not {target_accept!r}.")
    require_choice("layout", layout, ["auto", "threads", "vectorized"])
    require_choice("trajectory", trajectory, ["auto", "doubling"])
    settings = Settings(
        chains=Settings.chains if chains is None else require_count("chains", chains),
        draws=require_count("draws", draws),
        warmup=require_count("warmup", warmup, least=0),
        target_accept=target_accept and float(target_accept),
        max_depth=require_count("max_depth", max_depth, most=DEPTH_LIMIT),
        max_thinning=require_count("max_thinning", max_thinning),
        target_ess=None if target_ess is None else require_count("target_ess", target_ess),
        max_draws=require_count("max_draws", max_draws),
        layout=layout,
        trajectory=trajectory,
    )
    if target_ess is None and max_draws != Settings.max_draws:
        raise Error("`max_draws` caps a run with `target_ess`. Otherwise set `draws`.")
    if isinstance(posterior, Batch):
        if checkpoint is not None or target_ess is not None:
            raise Error("A batch takes neither `checkpoint` nor `target_ess`. Fit it in parts.")
        return announced(batch_nuts(posterior, resolve_seed(seed), settings, init))
    if isinstance(posterior, Fit):
        given = any(x is not None for x in (chains, init, seed, checkpoint))
        if given or settings != Settings(draws=draws, target_ess=target_ess, max_draws=max_draws):
            raise Error(
                "A fit goes on with its own chains, seed and tuning, so they cannot be set."
            )
        settings = replace(settings, draws=0 if target_ess else draws, max_thinning=1)
        return announced(inference.continued(posterior, settings, progress))
    target = target_of(posterior)
    init = None if init is None else target.model.by_site(init)
    if target_ess:
        settings = replace(settings, draws=min(draws, max_draws), max_thinning=1)
    if chains is None:
        settings = replace(settings, chains=policy.chains(target.density))
    if checkpoint is None:
        return announced(inference.nuts(target, resolve_seed(seed), settings, init, progress))
    with checkpoints.opened(checkpoint, target, seed, settings, init, chains) as run:
        return announced(inference.nuts(target, run.seed, run.settings, init, progress, run))
