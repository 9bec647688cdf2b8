"""`compare`."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from bayesjax.api.find_map import Init, quiet_map
from bayesjax.api.laplace import quiet_laplace
from bayesjax.api.model import require_posterior
from bayesjax.api.nuts import CHAINS, DRAWS, quiet_nuts
from bayesjax.errors import ConvergenceError, ModelError, warn
from bayesjax.execution import compile_seconds, serial_blas
from bayesjax.mcmc.sampler import Settings
from bayesjax.options import checked_names, resolve_seed
from bayesjax.posterior import Posterior
from bayesjax.results.comparison import Comparison


@checked_names
@serial_blas
def compare(
    posterior: Posterior,
    *,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Run `find_map`, `laplace` and `nuts`, and say whether the cheap answers were good enough.

    A cheap method that finds no mode is reported in the result, not raised. Code that one method
    compiles is reused by the next, and counts towards the first.

    Example:
        >>> print(bj.compare(coin([1, 0, 1] * 100)).verdict)
        MAP is good enough: it agrees with NUTS.
        Laplace is good enough: it agrees with NUTS.
    """
    require_posterior(posterior)
    chosen = resolve_seed(seed)
    runs: dict[str, Callable[[], Any]] = {
        "map": lambda: quiet_map(posterior, chosen, init=init),
        "laplace": lambda: quiet_laplace(posterior, chosen, init=init),
        "nuts": lambda: quiet_nuts(posterior, chosen, CHAINS, Settings(DRAWS), init, progress),
    }
    results, failures, seconds = {}, {}, {}
    for method, run in runs.items():
        began, compiled = time.perf_counter(), compile_seconds()
        try:
            results[method] = run()
        except (ConvergenceError, ModelError) as error:
            if method == "nuts":
                raise
            failures[method] = str(error)
        compiling = compile_seconds() - compiled
        seconds[method] = (compiling, time.perf_counter() - began - compiling)
    if results["nuts"].warnings:
        warn(" ".join(results["nuts"].warnings))
    return Comparison(results, failures, seconds, [site.name for site in posterior._trace.latents])
