"""MAP of large, badly scaled regressions: time, and peak memory relative to the data.

Memory is the process's peak, the data included, above what it held after fitting a toy problem.
"""

import argparse
import math

from benchmarks.race import Goal, Outcome, race
from benchmarks.synthetic import Regression
from benchmarks.tables import TARGET_HEADER, least, number, progress, table, target_row
from benchmarks.worker import PATIENCE, Failed, Worker

PROBLEMS = [("logistic", 200_000, 50), ("logistic", 200_000, 200), ("poisson", 1_000_000, 50)]
TOLERANCES = [{"tolerance": tolerance} for tolerance in (1e-2, 1e-4, 1e-6, 1e-8)]
# A label, and its engine and ladder.
OURS = {
    "bayesjax": ("bayesjax", [{}]),
    "bayesjax with standard errors": ("bayesjax", [{"standard_errors": True}]),
}
PEERS = {
    "sklearn": ("sklearn", TOLERANCES),
    "statsmodels": ("statsmodels", TOLERANCES),
    "scipy": ("scipy", TOLERANCES[1:]),  # A gradient of 0.01 is never close enough.
}
RIVAL = "sklearn"  # The peer that the target names.


def _measure(
    case: Regression, module: str, ladder: list[dict], cap: float
) -> tuple[Outcome, float]:
    """The outcome, and peak memory as a multiple of the data's size."""
    toy = Regression(case.problem.name, 500, 3)
    with Worker(module) as worker:
        try:
            baseline = worker.baseline(toy.problem, "mode", **ladder[0])
            worker.load(case.problem)
        except Failed as failure:
            return Outcome(failure=failure.headline), math.nan
        outcome = race(worker, "mode", ladder, Goal(case.distance, cap))
    return outcome, (outcome.peak - baseline) / sum(a.nbytes for a in case.problem.data.values())


def report(arguments: argparse.Namespace) -> str:
    engines = OURS | {name: PEERS[name] for name in PEERS if name in arguments.peers}
    rows, speedups, memories = [], [], []
    for family, size, columns in PROBLEMS:
        size = round(size * arguments.scale)
        case, label = Regression(family, size, columns), f"{family}, {size:,} x {columns}"
        seconds = {}
        for name, (module, ladder) in engines.items():
            cap = arguments.cap * (PATIENCE if module in ("bayesjax", RIVAL) else 1)
            outcome, memory = _measure(case, module, ladder, cap)
            progress(f"{label}, {name}: {number(outcome.seconds)} s {outcome.remark}")
            seconds[name] = outcome.seconds
            ratio = outcome.seconds / seconds["bayesjax"]
            rows.append([label, name, number(ratio), number(memory), *outcome.cells()])
            if name == "bayesjax":
                memories.append(memory)
        speedups.append(seconds.get(RIVAL, math.nan) / seconds["bayesjax"])
    header = ["Problem", "Engine", "Time / ours", "Peak memory / data", *Outcome.HEADER]
    most = -least([-memory for memory in memories])
    targets = [
        target_row("Speed against scikit-learn, worst problem", 2, least(speedups)),
        target_row("Peak memory over the data's size, worst problem", 2.5, most, at_most=True),
    ]
    return "\n".join(
        [
            table("MAP of regressions", header, rows),
            table("Targets for regressions", TARGET_HEADER, targets),
        ]
    )
