"""High dimension: each method at two sizes, to show that memory grows no faster than the size.

Memory is the process's peak above what it held after fitting a toy problem. One fit is timed, with
its compiling. A mode is checked against banded Newton iterations, and draws against exact
marginals at 100 evenly spaced sites.
"""

import argparse

from benchmarks import accuracy
from benchmarks.race import CLOSE_ENOUGH
from benchmarks.synthetic import SmoothCounts
from benchmarks.tables import number, progress, table
from benchmarks.worker import PATIENCE, Failed, Worker

# A label, and the engine's method, its options and the larger size.
METHODS = {
    "L-BFGS": ("mode", {"method": "lbfgs"}, 100_000),
    "Newton-CG": ("mode", {"method": "newton"}, 100_000),
    "NUTS": ("nuts", {}, 10_000),
}
GROWTH = 4
TOY_SIZE = 20


def _check_mode(case: SmoothCounts, params: dict) -> tuple[bool, str]:
    distance = case.distance(params)
    return distance <= CLOSE_ENOUGH, f"distance {number(distance)}"


def _check_draws(case: SmoothCounts, draws: dict) -> tuple[bool, str]:
    sites = slice(None, None, max(1, len(case.mode) // 100))
    chosen = {"level": draws["level"][..., sites]}, case.reference(sites)
    verdict = accuracy.worst_error(*chosen)
    return (
        verdict.passed,
        f"worst z {verdict.z:.1f}, least ESS {number(accuracy.least_ess(*chosen))}",
    )


def _measure(method: str, options: dict, size: int, limit: float) -> list[str]:
    case = SmoothCounts(size)
    with Worker("bayesjax") as worker:
        try:
            baseline = worker.baseline(SmoothCounts(TOY_SIZE).problem, method, **options)
            worker.load(case.problem)
            reply = worker.call(method, 0, limit=limit, **options)
        except Failed as failure:
            return ["-", "-", "-", failure.headline]
    right, detail = (_check_mode if method == "mode" else _check_draws)(case, reply.value)
    memory = reply.peak - baseline
    figures = reply.seconds, memory / 1e6, memory / 1e3 / size
    return [*map(number, figures), f"{'right' if right else '**wrong**'}: {detail}"]


def report(arguments: argparse.Namespace) -> str:
    rows = []
    for label, (method, options, largest) in METHODS.items():
        largest = round(largest * arguments.scale)
        for size in (largest // GROWTH, largest):
            cells = _measure(method, options, size, 3 * PATIENCE * arguments.cap)
            progress(f"{label}, {size:,} parameters: {cells[0]} s")
            rows.append([label, f"{size:,}", *cells])
    header = ["Method", "Parameters", "Seconds", "Peak MB", "kB per parameter", "Answer"]
    return table("High dimension", header, rows)
