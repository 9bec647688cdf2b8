"""Run several methods on one posterior."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from bayesjax.inference import metropolis, optimisation, variational
from bayesjax.inference.exact import exact
from bayesjax.inference.laplace import laplace
from bayesjax.inference.nuts import nuts
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.target import Init, SiteTarget, Target
from bayesjax.results.comparison import Comparison
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import compile_seconds

DEFAULT = ("map", "laplace", "nuts")
_EXACT_DRAWS = 20_000  # which leave an error of under a hundredth of a standard deviation


def runs(
    target: SiteTarget, seed: int, init: Init, progress: bool | None
) -> dict[str, Callable[[], Any]]:
    """Each method that can be compared, ready to run."""
    options = optimisation.Options(init=init)
    modes = {"map": options, "mle": options._replace(prior=False)}
    modes |= {name: options._replace(method=name) for name in optimisation.METHODS[1:]}
    found: dict[str, Callable[[], Any]] = {
        name: partial(optimisation.find_map, target, seed, own) for name, own in modes.items()
    }
    found["laplace"] = partial(laplace, target, seed, init=init)
    for kind in variational.METHODS:
        found[kind] = partial(variational.variational, target, seed, kind, init=init)
    for kind in metropolis.METHODS:
        found[kind] = partial(metropolis.metropolis, target, seed, kind, init=init)
    found["variational"] = found[variational.METHODS[0]]
    found["metropolis"] = found[metropolis.METHODS[0]]
    found["nuts"] = partial(nuts, target, seed, Settings(), init, progress)
    found["exact"] = partial(exact, target.model, seed, _EXACT_DRAWS)
    return found


def compare(
    target: Target, runs: Mapping[str, Callable[[], Any]], methods: Collection[str]
) -> Comparison:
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
    tables = ({m: table[m] for m in order if m in table} for table in (results, failures, seconds))
    return Comparison(*tables, [site.name for site in target.model.trace.latents], reference)  # type: ignore
