"""What ten times the rows, groups or time steps costs, on three models of the heavy suite.

Each size runs in a fresh process, on simulated data. The time for a draw is the CPU time of
continuing a finished fit, so it leaves out compiling and warm-up but not the diagnostics. Memory is
the peak of the first fit, less what is resident after a fit of a toy size, and includes the draws.
"""

import numpy as np

from benchmarks.engines import CHAINS, DRAWS
from benchmarks.heavy_reference import least_ess
from benchmarks.problems import Problem, plain_parser, suite_folder
from benchmarks.tables import number, progress, table
from benchmarks.worker import Worker

TOY_SHARE = 20  # The toy is this many times smaller than the smaller size.


def tall(rows: int) -> dict:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 20)) + rng.normal(size=(rows, 1))
    return {"x": x, "y": (x @ np.linspace(-0.3, 0.3, 20) > rng.logistic(size=rows)).astype(int)}


def slopes(groups: int) -> dict:
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), 20)
    x = np.column_stack([np.ones(len(group)), rng.normal(size=(len(group), 2))])
    effects = rng.normal([1, 0.3, -0.2], [0.6, 0.3, 0.2], (groups, 3))
    mean = np.exp(np.sum(effects[group] * x, axis=1))
    return {"x": x, "group": group, "y": rng.poisson(mean * rng.gamma(4, 1 / 4, len(group)))}


def volatility(steps: int) -> dict:
    rng = np.random.default_rng(0)
    walk = np.cumsum(rng.normal(0, 0.05, steps))
    return {"returns": np.exp(walk - 4.5) * rng.standard_t(10, steps)}


SERIES = {"rows": (tall, 20_000), "groups": (slopes, 100), "steps": (volatility, 1000)}


def _measure(folder, simulate, size: int, toy_size: int) -> np.ndarray:
    """CPU seconds of the first fit, its least ESS, milliseconds for a draw, and megabytes."""
    toy, problem = (Problem(simulate.__name__, simulate(n), folder) for n in (toy_size, size))
    with Worker("bayesjax") as worker:
        baseline = worker.baseline(toy, "nuts")
        worker.load(problem)
        first = worker.call("counted_nuts", 0)
        more = worker.call_compiled("more_draws", DRAWS)
    per_draw = more.core_seconds / (CHAINS * (more.value - DRAWS))
    progress(f"{problem.name}, {size}: {number(first.core_seconds)} s")
    memory = (first.peak - baseline) / 1e6
    return np.array([first.core_seconds, least_ess(first.value[0]), 1e3 * per_draw, memory])


def main() -> None:
    parser = plain_parser("heavy_scaling", __doc__)
    parser.add_argument("folder", type=suite_folder, help="folder with the heavy models.py")
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    arguments, rows = parser.parse_args(), []
    for name in arguments.series:
        simulate, size = SERIES[name]
        sizes = size, 10 * size
        small, large = (_measure(arguments.folder, simulate, n, size // TOY_SHARE) for n in sizes)
        labels = [f"{n:,} {name}" for n in sizes] + ["**ratio**"]
        for label, figures in zip(labels, (small, large, large / small), strict=True):
            rows.append([simulate.__name__, label, *map(number, figures)])
    header = ["Model", "Size", "First fit, CPU s", "ESS", "ms for a draw", "MB"]
    print(table("Ten times the size", header, rows))


if __name__ == "__main__":
    main()
