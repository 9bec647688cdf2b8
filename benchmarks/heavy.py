"""First fits of posteriors that take minutes, beside NumPyro, nutpie and walnutpie.

Every fit runs in a fresh process with its defaults, compiling included, and is scored by the least
bulk or tail ESS of the latent sites for each second of one core. bayesjax runs four chains and is
charged the time of all its threads. To save hours, a peer runs one chain. Its figure is that of
four chains which share the compiling that it reports, and so leaves out any disagreement between
them. A peer that outlasts `--cap` is credited with an ESS of 1000 at that moment.

Our draws are compared with those of the peer that has the largest ESS, if that is over 100.
Results are saved as they come, and replace those of the same case and engine in an existing file.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import numpy as np

from bayesjax.results.convergence import convergence, ess_mean
from benchmarks import accuracy
from benchmarks.engines import CHAINS, DRAWS
from benchmarks.problems import Problem, suite_folder, suite_module
from benchmarks.tables import (
    TARGET_HEADER,
    geometric_mean,
    least,
    number,
    progress,
    table,
    target_row,
)
from benchmarks.worker import PATIENCE, Capped, Failed, Worker

PEERS = {
    "numpyro-diag": ("numpyro", False),
    "numpyro-dense": ("numpyro", True),
    "nutpie-diag": ("nutpie", "diag"),
    "nutpie-lowrank": ("nutpie", "low_rank"),
    "walnutpie": ("walnutpie",),
}
COMPARED = 12  # elements of each site


def _columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(*values.shape[:2], -1)


def _compared(draws: dict) -> dict:
    """Evenly spaced elements, without those that are constant by construction."""
    chosen = {}
    for name, values in draws.items():
        values = _columns(values)
        values = values[..., values.std(axis=(0, 1)) > 1e-12]
        chosen[name] = values[..., :: max(-(-values.shape[-1] // COMPARED), 1)]
    return chosen


def _least_ess(draws: dict) -> float:
    """Zero if a whole site never moved."""
    found = [np.ravel(convergence(_columns(values))[1:]) for values in draws.values()]
    return float(np.nan_to_num([np.fmin.reduce(sizes) for sizes in found]).min())


def _summaries(draws: dict) -> dict:
    """In the form of `accuracy.Reference`, with the error that the least ESS implies."""
    summaries = {}
    for name, values in _compared(draws).items():
        sd, size = values.std(axis=(0, 1)), np.min([*convergence(values)[1:], ess_mean(values)], 0)
        low, high = np.quantile(values, [0.05, 0.95], axis=(0, 1))
        parts = {"mean": values.mean(axis=(0, 1)), "sd": sd, "q05": low, "q95": high}
        summaries[name] = {
            k: v.tolist() for k, v in (parts | {"mcse_mean": sd / size**0.5}).items()
        }
    return summaries


def _peer_run(problem: Problem, name: str, seed: int, arguments: argparse.Namespace) -> dict:
    method, *options = PEERS[name]
    with Worker("gradient", arguments.peer_python) as worker:
        worker.load(problem)
        try:
            reply = worker.call(method, seed, *options, limit=arguments.cap)
        except Capped:
            return {"rate": DRAWS / arguments.cap, "capped": True}
        except Failed as failure:
            return {"rate": 0.0, "error": failure.headline}
    ess, shared = _least_ess(reply.value), reply.compile_seconds
    seconds = shared + CHAINS * (reply.core_seconds - shared)
    run = {"rate": CHAINS * ess / seconds, "ess": ess}
    return run | {"summaries": _summaries(reply.value)} if ess > accuracy.ESS_FLOOR else run


def _our_run(problem: Problem, seed: int, peers: dict, cap: float) -> dict:
    with Worker("bayesjax") as worker:
        worker.load(problem)
        try:
            reply = worker.call("nuts", seed, limit=PATIENCE * cap)
        except Failed as failure:
            return {"rate": 0.0, "error": failure.headline}
    ess = _least_ess(reply.value)
    run = {"rate": ess / reply.core_seconds, "ess": ess, "warned": bool(reply.warnings)}
    finished = [one for name in PEERS for one in peers.get(name, []) if "summaries" in one]
    if finished:
        reference = max(finished, key=lambda one: one["ess"])["summaries"]
        run["agrees"] = accuracy.worst_error(_compared(reply.value), reference).passed
    return run | {"seconds": reply.seconds}


def _median(runs: list[dict], key: str) -> float:
    return statistics.median(run.get(key, math.nan) for run in runs)


def report(results: dict) -> str:
    rows, ratios = [], []
    for case, engines in results.items():
        if not (ours := engines.get("bayesjax")):
            continue
        rates = {name: _median(engines[name], "rate") for name in PEERS if name in engines}
        best = max(rates, key=rates.get, default="none")
        is_capped = any(run.get("capped") for run in engines.get(best, []))
        agrees = [run["agrees"] for run in ours if "agrees" in run]
        rate = _median(ours, "rate")
        ratios.append(rate / rates[best] if rates.get(best) and all(agrees) else math.nan)
        rows.append([
            case, number(_median(ours, "seconds")), number(_median(ours, "ess")),
            sum(run.get("warned", True) for run in ours),
            "unchecked" if not agrees else "yes" if all(agrees) else "**no**", number(rate),
            best + " (capped)" * is_capped, number(rates.get(best, math.nan)), number(ratios[-1]),
        ])  # fmt: skip
    header = [
        "Case",
        "Seconds",
        "ESS",
        "Warned",
        "Agrees",
        "Rate",
        "Best peer",
        "Its rate",
        "Ratio",
    ]
    targets = [
        target_row("Geometric mean", 10, geometric_mean(ratios)),
        target_row("Worst case", 2, least(ratios)),
    ]
    return table("First fits", header, rows) + "\n" + table("Targets", TARGET_HEADER, targets)


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.heavy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    engines = [*PEERS, "bayesjax"]
    parser.add_argument("folder", type=suite_folder, help="folder with the heavy models.py")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--engines", nargs="*", choices=engines, default=engines)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cap", type=float, default=600.0, metavar="SECONDS")
    parser.add_argument("--out", type=Path, help="JSON file to save to, and to merge with")
    parser.add_argument("--peer-python", help="interpreter that has nutpie and walnutpie")
    arguments = parser.parse_args()
    out, models, seeds = arguments.out, suite_module(arguments.folder), range(arguments.seeds)
    results = json.loads(out.read_text()) if out and out.exists() else {}
    for case in arguments.cases or models.CASES:
        problem, own = Problem(case, models.load(case)[1], arguments.folder), results.get(case, {})
        for name in (name for name in engines if name in arguments.engines):
            own[name] = [
                _peer_run(problem, name, seed, arguments)
                if name in PEERS
                else _our_run(problem, seed, own, arguments.cap)
                for seed in seeds
            ]
            results[case] = own
            progress(f"{case}, {name}: {number(_median(own[name], 'rate'))} ESS a second")
            if out:
                out.write_text(json.dumps(results))
    print(report(results))


if __name__ == "__main__":
    main()
