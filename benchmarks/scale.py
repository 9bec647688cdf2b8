"""Many data sets and many chains on the CPU.

Batches are timed beside a loop over our own compiled single fits, on a sample of the data sets. 256
vectorised chains are timed beside NumPyro's. All times are of a second call, binding included.
"""

import argparse

import numpy as np

from bayesjax.results.convergence import convergence
from benchmarks import models
from benchmarks.tables import TARGET_HEADER, number, progress, table, target_row
from benchmarks.worker import Reply, Worker

CHAINS, DRAWS = 256, 100


def regressions(count: int, rows: int = 50) -> dict:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, rows, 3))
    return {
        "x": x,
        "y": (x @ rng.normal(size=(count, 3, 1)))[..., 0] + rng.normal(size=(count, rows)),
    }


def second(worker: Worker, method: str, *args: object, **options: object) -> Reply:
    worker.call(method, *args, **options)
    return worker.call(method, *args, **options)


def least_ess(draws: dict) -> float:
    columns = np.dstack([array.reshape(*array.shape[:2], -1) for array in draws.values()])
    return float(np.min(convergence(columns)[1:]))


def agree(ours: dict, theirs: dict) -> bool:
    """Whether two sets of draws have the same means, to five Monte Carlo errors."""
    error = 5 * (1 / least_ess(ours) + 1 / least_ess(theirs)) ** 0.5
    return all(
        np.all(np.abs(a.mean((0, 1)) - theirs[n].mean((0, 1))) < error * a.std((0, 1)))
        for n, a in ours.items()
    )


def _batch(verb: str, count: int, looped: int) -> tuple[list[str], float]:
    with Worker("scale") as worker:
        worker.load((models.linear, regressions(count)))
        loop, batch = second(worker, "loop", verb, looped), second(worker, "batch", verb)
    pairs = [
        (one, {name: array[i] for name, array in batch.value.items()})
        for i, one in enumerate(loop.value)
    ]
    if verb == "nuts":
        right = all(agree(*pair) for pair in pairs)
    else:
        right = all(
            np.allclose(one[name], other[name], atol=1e-6) for one, other in pairs for name in one
        )
    ratio = loop.seconds / looped * count / batch.seconds if right else np.nan
    return [
        f"{count:,} x {verb}",
        *map(number, [batch.seconds, loop.seconds / looped * count, ratio]),
    ], ratio


def _chains() -> tuple[list[str], float]:
    case, runs = (models.linear, {name: a[0] for name, a in regressions(1, 200).items()}), []
    settings = [
        ("scale", {"layout": "vectorized"}),
        ("vectorized", {"warmup": 1000}),
        ("vectorized", {"warmup": 200}),
    ]
    for engine, options in settings:
        with Worker(engine) as worker:
            worker.load(case)
            runs.append(second(worker, "fit", "nuts", chains=CHAINS, draws=DRAWS, **options))
    ours, *theirs = (least_ess(run.value) / run.seconds for run in runs)
    ratio = ours / max(theirs) if agree(runs[0].value, runs[1].value) else np.nan
    return list(map(number, [ours, *theirs, ratio])), ratio


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__).parse_args()
    (modes, first), (fits, second_) = _batch("find_map", 5000, 200), _batch("nuts", 1000, 40)
    print(
        table("Seconds for a batch", ["Job", "Batch", "Loop", "Ratio"], [modes, fits]), flush=True
    )
    progress("chains")
    chains, third = _chains()
    header = ["bayesjax", "NumPyro, 1000 warm-up", "NumPyro, 200 warm-up", "Ratio to the better"]
    print(table(f"ESS per second of {CHAINS} vectorised chains of {DRAWS} draws", header, [chains]))
    goals = [
        ("Batched MAP", 20, first),
        ("Batched NUTS", 3, second_),
        ("Vectorised chains", 3, third),
    ]
    print(table("Targets", TARGET_HEADER, [target_row(*goal) for goal in goals]))


if __name__ == "__main__":
    main()
