"""NUTS on the suite: bayesjax beside NumPyro, nutpie and CmdStan.

Every engine draws 4 chains of 1000 in float64, in a fresh process with no compilation cache. A
first fit runs from model and data in hand to draws in NumPy, compiling included. Repeat fits reuse
the compiled code and nothing else. The variants of nutpie, and those of CmdStan, share one
compilation, which is charged to both. ESS and accuracy are computed here, outside the timing.

A peer has `--cap` seconds of sampling for a case: a fit that outlasts them is stopped, and a
further seed starts only if it should end within them. Results are saved as they come, and
replace the entries of the same case and engine in an existing file.
"""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks import accuracy, nuts_chart, nuts_report
from benchmarks.problems import CASES, load_case, suite_parser
from benchmarks.tables import number, progress
from benchmarks.twins.check import check_twin, probe
from benchmarks.worker import PATIENCE, Capped, Failed, Reply, Worker


@dataclass(frozen=True)
class Sampler:
    module: str
    setup: dict = field(default_factory=dict)  # For the engine's constructor.
    variant: dict = field(default_factory=dict)  # For each fit; needs no compilation of its own.
    twin: bool = False  # Runs a twin of the model, under `--peer-python`.


SAMPLERS = {
    "bayesjax": Sampler("bayesjax"),
    "bayesjax-cached": Sampler("bayesjax"),
    "bayesjax-plain": Sampler("bayesjax", {"optimize": False}),
    "numpyro-diag": Sampler("numpyro"),
    "numpyro-dense": Sampler("numpyro", {"dense": True}),
    "nutpie-diag": Sampler("nutpie", variant={"adaptation": "diag"}, twin=True),
    "nutpie-lowrank": Sampler("nutpie", variant={"adaptation": "low_rank"}, twin=True),
    "cmdstan-diag": Sampler("cmdstan", variant={"metric": "diag_e"}, twin=True),
    "cmdstan-dense": Sampler("cmdstan", variant={"metric": "dense_e"}, twin=True),
}


class Contest:
    """Measures the engines on one case. A record is a JSON object, read by `nuts_report`."""

    def __init__(self, case: str, arguments: argparse.Namespace):
        self.problem, self.reference = load_case(arguments.suite, case)
        self.case, self.arguments = CASES[case], arguments
        self.worker: Worker | None = None
        self.twin_module: str | None = None  # Whose compiled twin the worker holds.
        self.start_up: dict = {}

    @cached_property
    def probe(self) -> tuple:
        return probe(self.problem)

    def records(self, names: list[str]) -> Iterator[tuple[str, dict]]:
        try:
            for name in names:
                yield name, self._record(name)
        finally:
            self._stop()

    def _record(self, name: str) -> dict:
        patient = name.startswith("bayesjax") or name in self.case.uncapped
        limit = self.arguments.cap * (PATIENCE if patient else 1)
        record = {"fits": [], "compile_seconds": 0.0}
        try:
            if name == "bayesjax-cached":
                with tempfile.TemporaryDirectory() as cache:
                    self._first_fit(name, {}, limit, cache=cache)  # Fills the cache.
                    self._first_fit(name, record, limit, cache=cache)
            else:
                first = self._first_fit(name, record, limit)
                self._repeat_fits(name, record, limit, first)
        except Capped:
            record["capped_at"] = limit
        except Failed as failure:
            record["error"] = failure.headline
        return record

    def _stop(self) -> None:
        if self.worker is not None:
            self.worker.close()

    def _start(self, sampler: Sampler, **setup: object) -> None:
        """Leave a worker ready to sample: a new one, unless it holds this sampler's twin."""
        if sampler.module == self.twin_module:
            if not self.worker.alive:  # The other variant was capped.
                self.worker.load(self.problem)
                self.worker.call("compile")
            return
        self._stop()
        self.twin_module = None
        self.worker = Worker(sampler.module, self.arguments.peer_python if sampler.twin else None)
        self.start_up = {
            "import_seconds": self.worker.load(self.problem, **sampler.setup, **setup).seconds,
            "compile_seconds": self.worker.call("compile").seconds,
        }
        if sampler.twin:
            check_twin(self.worker, *self.probe)
            self.twin_module = sampler.module

    def _first_fit(self, name: str, record: dict, limit: float, **setup: object) -> Reply:
        self._start(SAMPLERS[name], **setup)
        record |= self.start_up
        reply = self.worker.call("nuts", 0, limit=limit, **SAMPLERS[name].variant)
        record["first"] = self._judge(reply, 0)
        return reply

    def _repeat_fits(self, name: str, record: dict, limit: float, first: Reply) -> None:
        fits = record["fits"]
        if first.counts_as_repeat:
            fits.append(record["first"])
        budget = math.inf if name == "bayesjax" else self.arguments.cap
        for seed in range(len(fits), self.arguments.seeds):
            if fits and sum(fit["seconds"] for fit in fits) + fits[-1]["seconds"] > budget:
                break
            reply = self.worker.call_compiled("nuts", seed, limit=limit, **SAMPLERS[name].variant)
            fits.append(self._judge(reply, seed))

    def _judge(self, reply: Reply, seed: int) -> dict:
        verdict = accuracy.worst_error(
            reply.value, self.reference, quantiles_only=self.case.quantiles_only
        )
        return {
            "seed": seed,
            "seconds": reply.seconds,
            "compilations": reply.compilations,
            "warnings": reply.warnings,
            "ess": accuracy.least_ess(reply.value, self.reference),
            "right": verdict.passed,
            **verdict._asdict(),
        }


def _describe(record: dict) -> str:
    parts = [f"{number(fit['ess'])} ESS in {number(fit['seconds'])} s" for fit in record["fits"]]
    if "first" in record:
        parts.insert(0, f"first fit {number(nuts_report.first_fit(record).value)} s")
    parts += [f"{key} {record[key]}" for key in ("capped_at", "error") if key in record]
    return "; ".join(parts)


def _arguments() -> argparse.Namespace:
    parser = suite_parser("nuts", __doc__)
    peers = [name for name in SAMPLERS if nuts_report.is_peer(name)]
    families = list(dict.fromkeys(SAMPLERS[name].module for name in peers))
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--peers", nargs="*", choices=families, default=families)
    choice.add_argument(
        "--engines",
        nargs="*",
        choices=SAMPLERS,
        help="run just these; none prints the saved tables",
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cap", type=float, default=30.0, metavar="SECONDS")
    parser.add_argument("--out", type=Path, help="JSON file to save to, and to merge with")
    parser.add_argument("--chart", type=Path, help="image file for a chart of the ratios")
    parser.add_argument("--peer-python", help="interpreter that has nutpie, PyMC and CmdStanPy")
    arguments = parser.parse_args()
    if arguments.engines is None:
        wanted = ["bayesjax", *arguments.peers]
        arguments.engines = [name for name, one in SAMPLERS.items() if one.module in wanted]
    return arguments


def main() -> None:
    arguments = _arguments()
    out = arguments.out
    results = json.loads(out.read_text()) if out and out.exists() else {}
    names = [name for name in SAMPLERS if name in arguments.engines]
    for case in arguments.cases if names else []:
        for name, record in Contest(case, arguments).records(names):
            progress(f"{case}, {name}: {_describe(record)}")
            results.setdefault(case, {})[name] = record
            if out:
                partial = out.with_suffix(".partial")
                partial.write_text(json.dumps(results, indent=1))
                partial.replace(out)
    results = {case: results[case] for case in arguments.cases if case in results}
    print(nuts_report.report(results))
    if arguments.chart:
        nuts_chart.draw(results, arguments.chart)


if __name__ == "__main__":
    main()
