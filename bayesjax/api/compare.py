"""`compare`."""

from __future__ import annotations

from collections.abc import Collection

from bayesjax.inference import comparison
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import Init, ModelTarget
from bayesjax.posterior.validation import target_of
from bayesjax.results.comparison import Comparison
from bayesjax.results.result import announced
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import checked_names, require_choice, require_names, resolve_seed


@checked_names
@serial_blas
def compare(
    posterior: Posterior,
    methods: Collection[str] = comparison.DEFAULT,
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
    target = target_of(posterior)
    target.model.require_continuous()
    runs = comparison.runs(target, resolve_seed(seed), init, progress)
    methods = require_names("methods", methods)
    for method in methods:
        require_choice("method", method, runs)
    whole = ModelTarget(target.model)
    whole.placed(init, whole.centre)  # A bad `init` is an error, and no failure of a method.
    result = comparison.compare(target, runs, methods)
    announced(result.results[result.reference])
    return result
