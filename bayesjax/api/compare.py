"""`compare`."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from bayesjax.api import find_map, metropolis, variational
from bayesjax.api.exact import quiet_exact
from bayesjax.api.find_map import Init, likelihood, quiet_map
from bayesjax.api.laplace import quiet_laplace
from bayesjax.api.metropolis import quiet_metropolis
from bayesjax.api.model import require_posterior
from bayesjax.api.nuts import CHAINS, DRAWS, quiet_nuts
from bayesjax.api.variational import quiet_variational
from bayesjax.errors import Error, warn
from bayesjax.execution import compile_seconds, serial_blas
from bayesjax.mcmc.sampler import Settings
from bayesjax.options import checked_names, require_choice, require_names, resolve_seed
from bayesjax.posterior import Posterior
from bayesjax.results.comparison import Comparison

DEFAULT = ("map", "laplace", "nuts")
_EXACT_DRAWS = 20_000  # which leave an error of under a hundredth of a standard deviation


def _runs(
    posterior: Posterior, seed: int, init: Init, progress: bool | None
) -> dict[str, Callable[[], Any]]:
    shape = CHAINS, DRAWS
    return {
        "map": partial(quiet_map, posterior, seed, init=init),
        "mle": lambda: replace(
            quiet_map(likelihood(posterior), seed, init=init), likelihood_only=True
        ),
        **{m: partial(quiet_map, posterior, seed, m, init=init) for m in find_map.METHODS[1:]},
        "laplace": partial(quiet_laplace, posterior, seed, init=init),
        **{
            m: partial(quiet_variational, posterior, seed, m, init=init)
            for m in variational.METHODS
        },
        **{
            m: partial(quiet_metropolis, posterior, seed, m, shape, init)
            for m in metropolis.METHODS
        },
        "variational": partial(
            quiet_variational, posterior, seed, variational.METHODS[0], init=init
        ),
        "metropolis": partial(
            quiet_metropolis, posterior, seed, metropolis.METHODS[0], shape, init
        ),
        "nuts": partial(quiet_nuts, posterior, seed, CHAINS, Settings(DRAWS), init, progress),
        "exact": partial(quiet_exact, posterior, seed, _EXACT_DRAWS),
    }


@checked_names
@serial_blas
def compare(
    posterior: Posterior,
    methods: Collection[str] = DEFAULT,
    *,
    init: Init = None,
    seed: int | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Run several methods, and say whether each was good enough.

    They are measured against the exact answer if there is one, and otherwise against NUTS. A method
    that gives no answer is reported in the result, not raised. Code that one method compiles is
    reused by the next, and counts towards the first.

    Args:
        methods: Any of "map", "mle", "laplace", "variational", "metropolis", "nuts" and "exact",
            and any `method` of `find_map`, `variational` or `metropolis`.

    Example:
        >>> print(bj.compare(coin([1, 0, 1] * 100), ["map", "laplace"]).verdict)
        MAP is good enough: it agrees with the exact answer.
        Laplace is good enough: it agrees with the exact answer.
    """
    require_posterior(posterior)
    posterior._density  # noqa: B018  (refuses a model with nothing continuous)
    runs = _runs(posterior, resolve_seed(seed), init, progress)
    methods = require_names("methods", methods)
    for method in methods:
        require_choice("method", method, runs)
    posterior._whole._placed(init, posterior._whole._centre)
    results: dict[str, Any] = {}
    failures: dict[str, str] = {}
    seconds: dict[str, tuple[float, float]] = {}

    def run(method: str, needed: bool = False) -> None:
        began, compiled = time.perf_counter(), compile_seconds()
        try:
            results[method] = runs[method]()
        except Error as error:
            if needed:
                raise
            failures[method] = str(error)
        compiling = compile_seconds() - compiled
        seconds[method] = (compiling, time.perf_counter() - began - compiling)

    run("exact")
    reference = "exact" if results else "nuts"
    order = list(dict.fromkeys([*methods, reference]))
    for method in order:
        if method != "exact":
            run(method, needed=method == reference)
    warn(*results[reference].warnings)
    tables = ({m: table[m] for m in order if m in table} for table in (results, failures, seconds))
    return Comparison(*tables, [site.name for site in posterior._trace.latents], reference)  # type: ignore
