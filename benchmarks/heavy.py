"""First fits of posteriors that take minutes, beside NumPyro, nutpie and walnutpie.

A fit is scored by the least bulk or tail ESS of its sites for each second of CPU time, compiling
included. bayesjax runs with its defaults in a fresh process, and is charged for all its threads.
A run of a peer is one chain, and stands for four such chains that share their compiling.

Each named peer runs one seed, and the best of each case runs the others. A peer is stopped at
`--cap`, or as soon as an ESS of 1000 could no longer make it the best, and is credited with that
ESS at that moment. A fit counts only if it agrees with the stored reference.

Results are saved as they come. Those of bayesjax are replaced; those of peers are kept, so that a
later command only fills the gaps.
"""

import argparse
import json
import math
import platform
import re
from pathlib import Path

import jax
import numpy as np
import numpyro

import bayesjax
from benchmarks import accuracy, heavy_reference
from benchmarks.engines import DRAWS
from benchmarks.heavy_report import OURS, peer_rate, report
from benchmarks.problems import Problem, heavy_cases, heavy_parser
from benchmarks.tables import progress
from benchmarks.worker import Capped, Failed, Worker

STORED = Path(__file__).parent / "results" / "heavy.json"
# The cases of `twins.heavy_pymc`, which cannot be imported without PyMC.
TWINNED = {
    "bym2", "drivers", "prophet", "slopes", "splines",
    "survival", "emulator", "questionnaire", "occupancy",
}  # fmt: skip
QUICK = 5.0  # CPU seconds of a chain.
# The way in, the method and its options. Those that are often best come first, to stop the others.
PEERS = {
    "nutpie-diag": ("callback", "nutpie", "diag"),
    "nutpie-lowrank": ("callback", "nutpie", "low_rank"),
    "numpyro-diag": ("diag", "nuts"),
    "numpyro-dense": ("dense", "nuts"),
    "walnutpie": ("callback", "walnutpie"),
    "nutpie-diag-pymc": ("twin", "nutpie", "diag"),
    "nutpie-lowrank-pymc": ("twin", "nutpie", "low_rank"),
    "walnutpie-pymc": ("twin", "walnutpie"),
}


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


class Case:
    """Runs the engines on one problem, and keeps `stored[engine]["runs"]` up to date."""

    def __init__(self, problem: Problem, stored: dict, arguments: argparse.Namespace):
        self.problem, self.stored, self.arguments = problem, stored, arguments
        self.worker, self.compiled = None, {}

    def best(self) -> tuple[str | None, float]:
        """Of the peers that finished."""
        rates = {
            name: peer_rate(entry)
            for name, entry in self.stored.items()
            if name != OURS and any("ess" in run for run in entry["runs"])
        }
        name = max(rates, key=rates.get, default=None)
        return name, rates.get(name, 0.0)

    def fill(self, name: str, seed: int) -> None:
        """Run a peer, unless its result is stored or would be stopped no later than last time."""
        best, rate = self.best()
        cap = self.arguments.cap
        if rate and name != best:
            cap = min(cap, DRAWS / rate)
        runs = self.stored.get(name, {}).get("runs", [])
        if seed >= len(runs) or (runs[seed].get("capped") and runs[seed]["seconds"] < 0.99 * cap):
            self.record(name, seed, lambda: self._peer(name, seed, cap))

    def _peer(self, name: str, seed: int, cap: float) -> tuple[dict, dict | None]:
        way, method, *options = PEERS[name]
        if not (self.worker and self.worker.alive):
            self.close()
            self.worker, self.compiled = Worker("gradient", self.arguments.peer_python), {}
            self.worker.load(self.problem)
        if way not in self.compiled:
            self.compiled[way] = self.worker.call("compile", way).core_seconds
        run = {"versions": self.worker.call("versions").value, "compiling": self.compiled[way]}
        try:
            draws, counts = self.worker.call("chain", way, cap, method, seed, *options).value
        except Capped:
            return run | {"seconds": cap, "capped": True}, None
        return run | counts, {site: values[None] for site, values in draws.items()}

    def ours(self, seed: int) -> tuple[dict, dict]:
        with Worker("bayesjax") as worker:
            worker.load(self.problem)
            reply = worker.call("counted_nuts", seed, limit=self.arguments.cap)
        draws, counts = reply.value
        run = {"seconds": reply.core_seconds, "wall": reply.seconds, "warnings": reply.warnings}
        versions = {one.__name__: one.__version__ for one in (bayesjax, jax, numpyro)}
        return run | counts | {"versions": versions}, draws

    def record(self, name: str, seed: int, fit) -> None:
        try:
            run, draws = fit()
        except Failed as failure:
            run, draws = {"error": failure.headline}, None
        entry = self.stored.setdefault(name, {"runs": []})
        entry |= {"processor": _processor(), "versions": run.pop("versions", {})}
        entry["runs"][seed : seed + 1] = [run]
        if draws:
            np.savez(self._file(name, seed), **draws)
            run["ess"] = heavy_reference.least_ess(draws)
            self.judge(name)
        progress(f"{self.problem.name}, {name}, seed {seed}: {json.dumps(run)}")
        self.arguments.save()

    def _file(self, name: str, seed: int) -> Path:
        return self.arguments.draws / f"{self.problem.name}.{name}.{seed}.npz"

    def judge(self, name: str) -> None:
        """Compare the draws that are at hand with the reference, and pool a peer's chains."""
        entry, chains = self.stored[name], []
        reference = heavy_reference.stored().get(self.problem.name)
        # A peer's chain is allowed all the error that its own ESS implies.
        floor = accuracy.ESS_FLOOR if name == OURS else 1.0
        for seed, run in enumerate(entry["runs"]):
            if "ess" in run and self._file(name, seed).exists():
                chains.append(dict(np.load(self._file(name, seed))))
                if reference:
                    run |= heavy_reference.verdict(chains[-1], reference["sites"], floor)
        if name != OURS and len(chains) == len(entry["runs"]) > 1:
            entry["pooled_ess"] = heavy_reference.least_ess(heavy_reference.pooled(chains))

    def close(self) -> None:
        if self.worker:
            self.worker.close()


def _measure(case: Case, engines: list[str], seeds: int) -> None:
    for name in (name for name in engines if name in PEERS):
        if PEERS[name][0] == "twin" and case.problem.name not in TWINNED:
            continue
        case.fill(name, 0)
        # A chain that sticks ends quickly, and another seed may well do better.
        if case.stored[name]["runs"][0].get("seconds", math.inf) < QUICK:
            for seed in range(1, min(seeds, 3)):
                case.fill(name, seed)
    # Further seeds may show that the best was only lucky.
    while (best := case.best()[0]) in engines and len(case.stored[best]["runs"]) < seeds:
        case.fill(best, len(case.stored[best]["runs"]))
    if OURS in engines:
        case.stored.pop(OURS, None)
        for seed in range(seeds):
            case.record(OURS, seed, lambda seed=seed: case.ours(seed))


def main() -> None:
    parser, engines = heavy_parser("heavy", __doc__), [*PEERS, OURS]
    parser.add_argument("--engines", nargs="*", choices=engines, default=[OURS])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cap", type=float, default=600.0, metavar="SECONDS")
    parser.add_argument("--out", type=Path, default=STORED, help="JSON file to read and update")
    parser.add_argument("--judge", action="store_true", help="recheck the draws in --draws")
    parser.add_argument("--peer-python", help="interpreter that has nutpie and walnutpie")
    arguments = parser.parse_args()
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    arguments.save = lambda: arguments.out.write_text(json.dumps(results, indent=1))
    arguments.draws.mkdir(parents=True, exist_ok=True)
    for problem in heavy_cases(arguments):
        case = Case(problem, results.setdefault(problem.name, {}), arguments)
        try:
            for name in list(case.stored) if arguments.judge else []:
                case.judge(name)
            _measure(case, arguments.engines, arguments.seeds)
        finally:
            case.close()
        arguments.save()
    print(report(results))


if __name__ == "__main__":
    main()
