"""Time against error for MAP, Laplace, corrected Laplace and NUTS.

suite  The suite's cases, against their references.
rows   A logistic regression of four coefficients as its rows grow, against quadrature.

The location error is the largest gap between an estimate and the posterior mean, in posterior
standard deviations; the spread error is the largest relative error of a standard deviation. Where
tails are too heavy for moments, the median and the width of the 90% interval stand in. The
draws of Laplace and NUTS carry Monte Carlo error of a few hundredths. Times are of one fit with
code already compiled, binding and checks included; a corrected fit includes the fit it corrects.
"""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks.accuracy import Draws, Reference
from benchmarks.problems import CASES, Problem, load_case, suite_parser
from benchmarks.synthetic import Regression
from benchmarks.tables import number, progress, table
from benchmarks.worker import Failed, Worker

METHODS = {
    "MAP": ("mode", {}),
    "Laplace": ("laplace", {}),
    "Corrected Laplace": ("laplace", {"corrected": True}),
    "NUTS": ("nuts", {}),
}
ROWS = [100, 1000, 10_000, 100_000, 1_000_000]
# The 90% interval of a normal distribution, in standard deviations.
INTERVAL_WIDTH = 3.29


def errors(draws: Draws, reference: Reference, quantiles_only: bool = False) -> tuple[float, float]:
    """The location and spread errors, over the sites that the draws and the reference share."""
    locations, spreads = [], []
    for site in reference.keys() & draws.keys():
        values, exact = draws[site], reference[site]
        if quantiles_only:
            low, centre, high = np.quantile(values, [0.05, 0.5, 0.95], axis=(0, 1))
            scale = (exact["q95"] - exact["q05"]) / INTERVAL_WIDTH
            gap, spread = centre - exact["q50"], (high - low) / INTERVAL_WIDTH
        else:
            scale = exact["sd"]
            gap, spread = values.mean(axis=(0, 1)) - exact["mean"], values.std(axis=(0, 1))
        locations.append(np.abs(gap / scale).max())
        spreads.append(np.abs(spread / scale - 1).max())
    return float(np.max(locations)), float(np.max(spreads))


def _cells(
    problem: Problem, reference: Reference, quantiles_only: bool, cap: float
) -> Iterator[str]:
    """One cell for each method."""
    with Worker("bayesjax") as worker:
        for method, options in METHODS.values():
            try:
                worker.load(problem)  # Also restarts a worker that the last method's cap stopped.
                reply = worker.call_compiled(method, 0, limit=cap, **options)
            except Failed as failure:
                yield f"over {cap:g} s" if failure.kind == "Capped" else f"raised {failure.kind}"
                continue
            if method == "mode":
                point = {name: np.asarray(value)[None, None] for name, value in reply.value.items()}
                measured = errors(point, reference, quantiles_only)[:1]
            else:
                measured = errors(reply.value, reference, quantiles_only)
            notes = " (with compiling)" * bool(reply.compilations)
            notes += " (warned)" * ("InferenceWarning" in reply.warnings)
            yield f"{number(reply.seconds)} s; {', '.join(f'{e:.2f}' for e in measured)}{notes}"


def _suite(arguments: argparse.Namespace) -> Iterator[tuple]:
    for name in arguments.cases:
        yield name, *load_case(arguments.suite, name), CASES[name].quantiles_only


def _rows(arguments: argparse.Namespace) -> Iterator[tuple]:
    for rows in arguments.rows:
        case = Regression("logistic", rows, 4)
        yield f"{rows:,} rows", case.problem, case.reference(), False


PARTS = {"suite": _suite, "rows": _rows}


def main() -> None:
    parser = suite_parser("tradeoff", __doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--cap", type=float, default=45.0, metavar="SECONDS", help="for one fit")
    arguments = parser.parse_args()
    for part in arguments.parts:
        rows = []
        for label, *task in PARTS[part](arguments):
            rows.append([label, *_cells(*task, arguments.cap)])
            progress(" | ".join(rows[-1]))
        title = f"Time; location error, spread error: {part}"
        print(table(title, ["Problem", *METHODS], rows), flush=True)


if __name__ == "__main__":
    main()
