"""Mixed models by maximum likelihood: bayesjax beside lme4 and glmmTMB.

Each engine has a fresh process, with its data loaded and its packages imported. Times are medians
of three fits, or one fit for a peer that takes over 5 s. Ours include binding, the checks, finding
the structure and the Hessian of the estimates. Memory is the whole process's peak. Our fit counts
if its log likelihood is within 0.001 of the better peer's, or above it.
"""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import mixed_models
from benchmarks.tables import TARGET_HEADER, number, progress, table, target_row
from benchmarks.worker import Worker

PEERS = ("lme4", "glmmTMB")
GROUPS = 10_000
SIMULATED = "simulated"


def _ours(case: mixed_models.Mixed) -> dict[str, float]:
    with Worker("mixed") as worker:
        worker.load((case.model, case.data))
        first, *repeats = (worker.call("mode", seed) for seed in range(4))
    seconds = median(reply.seconds for reply in repeats)
    return {
        "first": first.seconds,
        "seconds": seconds,
        "value": first.value,
        "peak": repeats[-1].peak,
    }


def _peer(rscript: str, package: str, case: mixed_models.Mixed) -> tuple[float, float]:
    """Seconds and log likelihood. One BLAS thread is the faster setting for both peers."""
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        case.table.to_csv(file.name, index=False)
        script = Path(__file__).with_suffix(".R")
        lines = subprocess.check_output(
            [rscript, script, package, file.name, case.formula, case.family, "3"],
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
            text=True,
        ).splitlines()
    seconds, values = zip(*(map(float, line.split()) for line in lines))
    return median(seconds), values[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixed", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds lme4's data sets as CSV files")
    parser.add_argument("--rscript", default="Rscript")
    arguments = parser.parse_args()
    names = ["sleepstudy", "cbpp", "verbagg", "insteval"]
    cases = {name: mixed_models.load(arguments.folder, name) for name in names}
    cases[SIMULATED] = mixed_models.simulated(GROUPS)
    rows, ours, fastest, peers = [], {}, {}, {}
    for name, case in cases.items():
        ours[name] = own = _ours(case)
        peers[name] = {package: _peer(arguments.rscript, package, case) for package in PEERS}
        times, values = zip(*peers[name].values())
        right = own["value"] > max(values) - 1e-3
        fastest[name] = min(times) if right else float("nan")
        figures = (
            own["first"],
            own["seconds"],
            *times,
            fastest[name] / own["seconds"],
            own["peak"] / 1e6,
        )
        rows.append([name, *map(number, figures), f"{own['value'] - max(values):+.4f}"])
        progress(" ".join(rows[-1]))
    header = [
        "Case",
        "First fit",
        "Compiled",
        *PEERS,
        "Ratio",
        "Peak MB",
        "Log likelihood over theirs",
    ]
    print(table("Seconds to fit a mixed model", header, rows))

    floor = _ours(cases["cbpp"])
    base = ours[SIMULATED]
    tenfold = _ours(mixed_models.simulated(10 * GROUPS))
    memory = (tenfold["peak"] - floor["peak"]) / (base["peak"] - floor["peak"])
    targets = [
        target_row(
            "verbagg against the faster peer", 2, fastest["verbagg"] / ours["verbagg"]["seconds"]
        ),
        target_row(
            "10,000 groups against the faster peer", 5, fastest[SIMULATED] / base["seconds"]
        ),
        target_row("10,000 groups, first fit", 1, fastest[SIMULATED] / base["first"]),
        target_row(
            "insteval against lme4", 1, peers["insteval"]["lme4"][0] / ours["insteval"]["seconds"]
        ),
        target_row("insteval's memory over 2 GB", 1, ours["insteval"]["peak"] / 2e9, at_most=True),
        target_row(
            "Time for ten times the groups", 13, tenfold["seconds"] / base["seconds"], at_most=True
        ),
        target_row("Memory above cbpp's for ten times the groups", 13, memory, at_most=True),
    ]
    print(table("Targets", TARGET_HEADER, targets))


if __name__ == "__main__":
    main()
