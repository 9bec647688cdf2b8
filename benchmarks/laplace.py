"""First fits by `laplace`: their error, and their time beside NUTS.

Each fit has a fresh process, and is charged for all its threads, compiling included. The error is
the largest of any compared mean, in the reference's standard deviations. On the heavy suite the
peer's time is what the best one in `results/heavy.json` needs for an ESS of 400.
"""

import argparse
import json
import math

import numpy as np

from benchmarks import heavy, heavy_reference
from benchmarks.heavy_report import OURS, peer_rate
from benchmarks.problems import CASES, Problem, load_case, suite_folder, suite_module
from benchmarks.tables import TARGET_HEADER, least, number, progress, table, target_row
from benchmarks.worker import Capped, Failed, Worker

HIERARCHIES = ("bym2", "volatility", "drivers", "slopes", "ratings")
ESS, TOLERANCE = 400, 0.2


def _fit(problem: Problem, method: str, arguments: argparse.Namespace):
    """The reply, or None if the method refused or ran past the cap."""
    with Worker("bayesjax") as worker:
        worker.load(problem)
        try:
            return worker.call(method, arguments.seed, limit=arguments.cap)
        except (Capped, Failed):
            return None


def _error(draws: dict, sites: dict) -> float:
    errors = []
    for site, one in sites.items():
        means = np.ravel(draws[site].mean(axis=(0, 1)))[one.get("elements", slice(None))]
        mean, sd = (np.ravel(one["summary"][key]) for key in ("mean", "sd"))
        errors.append(np.max(np.abs(means - mean) / sd))
    return max(errors, default=math.nan)


def _case(arguments: argparse.Namespace, name: str) -> tuple[Problem, dict, float]:
    """The problem, its reference by site, and the best peer's seconds."""
    if name in CASES:
        problem, reference = load_case(arguments.folder, name)
        return problem, {site: {"summary": own} for site, own in reference.items()}, math.nan
    problem = Problem(name, suite_module(arguments.folder).load(name)[1], arguments.folder)
    engines = json.loads(heavy.STORED.read_text()).get(name, {})
    rates = [peer_rate(entry) for engine, entry in engines.items() if engine != OURS]
    sites = heavy_reference.stored().get(name, {}).get("sites", {})
    return problem, sites, ESS / (max(rates, default=0) or math.nan)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.laplace", description=__doc__)
    parser.add_argument("folder", type=suite_folder, help="folder with either suite's models.py")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cap", type=float, default=600.0, metavar="SECONDS")
    parser.add_argument("--nuts", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    rows, errors, over_peers, over_nuts = [], [], [], []
    for name in arguments.cases or suite_module(arguments.folder).CASES:
        problem, sites, peer = _case(arguments, name)
        own = _fit(problem, "laplace", arguments)
        nuts = _fit(problem, "nuts", arguments) if arguments.nuts else None
        seconds, theirs = (reply.core_seconds if reply else math.nan for reply in (own, nuts))
        error = _error(own.value, sites) if own else math.nan
        verdict = "no fit" if own is None else "warns" if own.warnings else "quiet"
        rows.append([name, *map(number, (seconds, theirs, peer, error)), verdict])
        progress(" ".join(rows[-1]))
        over_nuts += [theirs / seconds] if own else []
        if name in HIERARCHIES:
            errors.append(error / TOLERANCE)
            over_peers.append(peer / seconds)
    header = ["Case", "laplace", "nuts", "Best peer", "Error", "Verdict"]
    print(table("CPU seconds of a first fit", header, rows))
    targets = [target_row("Against nuts, at worst", 1, least(over_nuts))]
    if errors:
        targets += [
            target_row("Hierarchies against the best peer, at worst", 10, least(over_peers)),
            target_row(f"Their largest error over {TOLERANCE}", 1, np.max(errors), at_most=True),
        ]
    print(table("Targets", TARGET_HEADER, targets))


if __name__ == "__main__":
    main()
