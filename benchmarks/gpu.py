"""Large data, many data sets and many chains on a GPU, beside NumPyro there and bayesjax's CPU
path.

Times are of a second call where two fit in a job's share of the time, and otherwise of the first;
ours include binding and moving the data. A job that outlasts its share is stopped, and its figure
is then a bound. A peer's answer counts if it agrees with ours.
"""

import argparse
import os
import time

import numpy as np

from benchmarks import models
from benchmarks.scale import agree, least_ess, regressions
from benchmarks.tables import TARGET_HEADER, number, progress, table, target_row
from benchmarks.worker import Capped, Failed, Worker

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
COLUMNS = 100
SECONDS = 430  # for all the jobs


class Clock:
    """Shares out the time that is left among the jobs that are."""

    def __init__(self, jobs: int):
        self.end, self.jobs = time.monotonic() + SECONDS, jobs

    def run(self, worker: Worker, case: tuple, setup: dict, method: str, *args, **options):
        """The seconds and the answer; no answer if the job was stopped, and no seconds if it
        failed."""
        share, self.jobs = max((self.end - time.monotonic()) / self.jobs * 1.5, 1), self.jobs - 1
        try:
            if not (worker.alive and getattr(worker, "holds", None) == (id(case), setup)):
                worker.load(case, **setup)
                worker.holds = id(case), setup
            reply = worker.call(method, *args, limit=share, **options)
            if 2 * reply.seconds < share:
                reply = worker.call(method, *args, limit=share, **options)
        except Capped:
            return share, None
        except Failed as failure:
            progress(failure.headline)
            return np.nan, None
        return reply.seconds, reply.value


def _logistic(rows: int) -> dict:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, COLUMNS))
    return {"x": x, "y": 1 * (x @ rng.normal(0, 0.1, COLUMNS) > rng.logistic(size=rows))}


def _cost(seconds: float, answer: dict | None, ours: dict | None, verb: str, rows: int) -> float:
    """Seconds, or for NUTS seconds for 1,000 effective draws. A stopped run is given 4,000."""
    if answer is None or ours is None:
        return seconds / (4 if verb == "nuts" else 1) if ours is not None else np.nan
    if verb == "find_map":  # A standard deviation is about 2 / sqrt(rows).
        gaps = np.concatenate([np.abs(answer[name] - ours[name]).ravel() for name in ours])
        return seconds if np.mean(gaps < 0.1 / rows**0.5) > 0.9 else np.nan
    return (
        (seconds * 1000 / least_ess(answer) if verb == "nuts" else seconds)
        if agree(ours, answer)
        else np.nan
    )


def _bandwidth(worker: Worker, case: tuple, device: str) -> float:
    """Bytes a second that a gradient must read: the data twice, once in each direction."""
    worker.load(case, device=device)
    size, position = worker.call("hold").value, np.zeros(COLUMNS)
    worker.call("gradients", position, 1)
    return 2 * size * 20 / worker.call("gradients", position, 20).seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="gpu", help="'cpu' with a small --scale tries it out")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    parser.add_argument("--bandwidth", type=float, default=3350, help="the device's, in GB/s")
    arguments = parser.parse_args()
    rows, count, chains = (max(round(n * arguments.scale), 32) for n in (5_000_000, 100_000, 4096))
    clock, large = Clock(15), (models.proper_logistic, _logistic(rows))
    batch = models.linear, regressions(count)
    small = models.linear, {name: a[0] for name, a in regressions(1, 200).items()}
    many = {"chains": chains, "draws": 50}
    jobs = {
        f"MAP, {rows:,} rows": (large, "fit", "find_map", {}, {}),
        f"Laplace, {rows:,} rows": (large, "fit", "laplace", {}, {}),
        f"NUTS, {rows:,} rows": (
            large,
            "fit",
            "nuts",
            {"chains": 4, "draws": 200},
            {"warmup": 200},
        ),
        f"MAP, {count:,} data sets": (batch, "batch", "find_map", {}, {}),
        f"NUTS, {chains:,} chains": (small, "fit", "nuts", many, {"warmup": 200}),
    }
    engines = [
        ("scale", {"device": arguments.device}),
        ("vectorized", {}),
        ("scale", {"device": "cpu"}),
    ]
    costs, answers, stopped = {name: [] for name in jobs}, {}, {name: [] for name in jobs}
    for engine, setup in engines:
        with Worker(engine) as worker:
            if not answers:
                speed = _bandwidth(worker, large, arguments.device) / 1e9
            for name, (case, method, verb, options, theirs) in jobs.items():
                more = theirs if engine == "vectorized" else {}
                seconds, answer = clock.run(worker, case, setup, method, verb, **options, **more)
                size = case[1]["y"].shape[-1]
                costs[name].append(
                    _cost(seconds, answer, answers.setdefault(name, answer), verb, size)
                )
                stopped[name].append(answer is None and np.isfinite(seconds))
                progress(f"{name}, {engine} {setup}: {number(seconds)} s")
    header = ["Job", "bayesjax", "NumPyro", "bayesjax on the CPU"]
    lines = [
        [name, *(f"{'over ' * s}{number(c)}" for c, s in zip(costs[name], stopped[name]))]
        for name in jobs
    ]
    print(table("Seconds, or for NUTS seconds for 1,000 effective draws", header, lines))
    targets = [
        target_row(f"{name}, against NumPyro", 3, own[1] / own[0]) for name, own in costs.items()
    ]
    targets.append(
        target_row(
            f"A gradient's {speed:.0f} GB/s, over the bandwidth", 0.5, speed / arguments.bandwidth
        )
    )
    print(table("Targets", TARGET_HEADER, targets))


if __name__ == "__main__":
    main()
