"""What the checks cost: their share of a first fit, and their growth with the rows.

The checks are those of the data at binding, the test of the mode
and the convergence diagnostics. They are timed by wrapping their functions. The cases run in one
process, so later first fits find the libraries warm, which overstates the share.
"""

import importlib
import time
import tracemalloc
import warnings
from collections.abc import Callable

import numpy as np

import bayesjax as bj
from bayesjax import dist
from benchmarks.problems import load_case, suite_parser
from benchmarks.tables import TARGET_HEADER, number, table, target_row

CHECKS = {
    "bayesjax.posterior.bound": "check",
    "bayesjax.mcmc.initialisation": "laplace_errors",
    "bayesjax.inference.nuts": "_diagnose",
}
spent: list[float] = []


def timed(function: Callable) -> Callable:
    def wrapper(*args, **kwargs):
        began = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent.append(time.perf_counter() - began)

    return wrapper


@bj.model
def grouped_counts(x, group, seen, y):
    slopes = bj.sample("slopes", dist.Normal().expand([x.shape[1]]))
    effects = bj.sample("effects", dist.Normal().expand([100]))
    bj.sample("y", dist.Bernoulli(logits=x @ slopes + effects[group]).mask(seen), obs=y)


def binding_cost(rows: int) -> tuple[float, float]:
    """Seconds and peak bytes of a binding with masked gaps, which takes the checks' slow path."""
    rng = np.random.default_rng(0)
    x, seen = rng.normal(size=(rows, 10)), rng.random(rows) < 0.99
    x[~seen] = np.nan
    data = x, rng.integers(100, size=rows), seen, rng.integers(2, size=rows)
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        grouped_counts(*data)
        seconds.append(time.perf_counter() - began)
    tracemalloc.start()
    grouped_counts(*data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return float(np.median(seconds)), peak


def main() -> None:
    arguments = suite_parser("checks", __doc__).parse_args()
    warnings.simplefilter("ignore", bj.InferenceWarning)
    for path, name in CHECKS.items():
        module = importlib.import_module(path)
        setattr(module, name, timed(getattr(module, name)))
    shares = {}
    for case in arguments.cases:
        problem, _ = load_case(arguments.suite, case)
        function, data = problem.model(), problem.data
        spent.clear()
        began = time.perf_counter()
        bj.nuts(bj.model(function)(**data), seed=0, progress=False)
        shares[case] = sum(spent) / (time.perf_counter() - began - sum(spent))
    print(
        table(
            "Checks", ["Case", "Added to a first fit"], [(c, f"{s:.1%}") for c, s in shares.items()]
        )
    )
    small, large = binding_cost(100_000), binding_cost(1_000_000)
    sizes = [("100,000", *small), ("1,000,000", *large)]
    rows = [(size, number(seconds), number(peak / 1e6)) for size, seconds, peak in sizes]
    print(table("Binding", ["Rows", "Seconds", "Peak MB"], rows))
    targets = [
        target_row("Largest share of a first fit", 0.15, max(shares.values()), at_most=True),
        # Ten times the rows no longer fit in the cache, so linear time allows half as much again.
        target_row("Time, for ten times the rows", 15, large[0] / small[0], at_most=True),
        target_row("Memory, for ten times the rows", 11, large[1] / small[1], at_most=True),
    ]
    print(table("Targets", TARGET_HEADER, targets))


if __name__ == "__main__":
    main()
