"""Many data sets and many chains on the CPU.

Batches are timed beside a loop over our own single fits, on a sample of the data sets. 256
vectorised chains are timed beside NumPyro's. Binding is included. Times are of a second call,
unless the table says that they are of a first.
"""

import argparse
import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd

from bayesjax.results.convergence import convergence
from benchmarks import models
from benchmarks.tables import TARGET_HEADER, number, progress, table, target_row
from benchmarks.worker import Reply, Worker

CHAINS, DRAWS = 256, 100
VERBS = ("find_map", "laplace", "nuts")


def regressions(count: int, rows: int = 50) -> dict:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, rows, 3))
    return {
        "x": x,
        "y": (x @ rng.normal(size=(count, 3, 1)))[..., 0] + rng.normal(size=(count, rows)),
    }


def _lengths(rng: np.random.Generator, count: int, middle: int, equal: bool) -> np.ndarray:
    return (
        rng.integers(middle // 2, 3 * middle // 2, count) if not equal else np.full(count, middle)
    )


def frames(rng: np.random.Generator, count: int, equal: bool) -> tuple:
    """Counts of sales against price, in one frame with about 60 rows for each store."""
    store = np.arange(count).repeat(lengths := _lengths(rng, count, 60, equal))
    price = rng.normal(size=store.size)
    sales = rng.poisson(np.exp(1.5 + rng.normal(-0.4, 0.2, count)[store] * price))
    frame = pd.DataFrame({"store": [f"s{n:03}" for n in store], "price": price, "sales": sales})
    return (models.sales, frame), lengths


def hierarchies(rng: np.random.Generator, count: int, equal: bool) -> tuple:
    """Counts with a slope and the intercepts of 12 groups, in about 120 rows."""
    data = {"group": [], "x": [], "y": []}
    for rows in (lengths := _lengths(rng, count, 120, equal)):
        group, x = rng.integers(12, size=rows), rng.normal(size=rows)
        y = rng.poisson(np.exp(rng.normal(1, 0.6, 12)[group] + 0.3 * x))
        for own, array in zip(data.values(), (group, x, y)):
            own.append(array)
    return (models.grouped_counts, data), lengths


def wide(rng: np.random.Generator, count: int, equal: bool) -> tuple:
    """Logistic regressions with 120 coefficients, in about 1,000 rows."""
    lengths = _lengths(rng, count, 1000, equal)
    xs = [rng.normal(size=(rows, 120)) / 10 for rows in lengths]
    ys = [1 * (x @ rng.normal(size=120) > rng.logistic(size=len(x))) for x in xs]
    return (models.unit_logistic, {"x": xs, "y": ys}), lengths


KINDS = {"pandas": frames, "hierarchical": hierarchies, "wide": wide}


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


def _is_right(verb: str, loop: list[dict], batch: dict) -> bool:
    pairs = [(one, {name: array[i] for name, array in batch.items()}) for i, one in enumerate(loop)]
    if verb != "find_map":
        return all(agree(*pair) for pair in pairs)
    return all(np.allclose(one[n], other[n], atol=1e-6) for one, other in pairs for n in one)


def _kind(name: str, verb: str, equal: bool, sizes: argparse.Namespace) -> list[float]:
    """The seconds of the batch and of the loop, for a first call and then for a second. The loop's
    first pays for the compiling of each distinct length what it did for those in its sample."""
    count, looped, clock = sizes.count, sizes.looped, "core_seconds" if sizes.cpu else "seconds"
    case, lengths = KINDS[name](np.random.default_rng(0), count, equal)
    # The mode that people take of a hierarchy is the marginal one.
    options = {"marginal": name == "hierarchical" and verb == "find_map"}
    with Worker("scale") as worker:
        worker.load(case)
        batches = [worker.call("batch", verb, **options) for _ in range(2)]
    with Worker("scale") as worker:
        worker.load(case)
        loops = [worker.call("loop", verb, some, **options) for some in (1, looped, looped)]
    first, again, one, cold, warm = (getattr(reply, clock) for reply in (*batches, *loops))
    new, sampled = (len(set(own)) - 1 for own in (lengths, lengths[:looped]))
    compiling = max(cold - warm, 0) * new / sampled if loops[1].compilations and sampled else 0
    times = [first, one + compiling + warm / looped * (count - 1), again, warm / looped * count]
    return times if _is_right(verb, loops[-1].value, batches[-1].value) else [np.nan] * 4


def _kinds(options: argparse.Namespace) -> Iterator[list[str]]:
    for name, rows, verb in itertools.product(options.kinds, options.rows, options.verbs):
        progress(job := f"{name}, {rows} rows, {verb}")
        first, loop, again, warm = _kind(name, verb, rows == "equal", options)
        yield [job, *map(number, [first, loop, loop / first, again, warm, warm / again])]


def _batch(verb: str, count: int, looped: int) -> tuple[list[str], float]:
    with Worker("scale") as worker:
        worker.load((models.linear, regressions(count)))
        loop, batch = second(worker, "loop", verb, looped), second(worker, "batch", verb)
    right = _is_right(verb, loop.value, batch.value)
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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, help="time only these kinds of batch")
    parser.add_argument("--verbs", nargs="+", choices=VERBS, default=VERBS)
    parser.add_argument("--rows", nargs="+", choices=(rows := ("equal", "unequal")), default=rows)
    parser.add_argument("--count", type=int, default=200, help="data sets in the batch")
    parser.add_argument("--looped", type=int, default=20, help="data sets in the loop")
    parser.add_argument("--cpu", action="store_true", help="CPU time, for a busy machine")
    options = parser.parse_args()
    only, options.kinds = options.kinds, options.kinds or list(KINDS)
    title = (
        f"{'CPU seconds' if options.cpu else 'Seconds'} for {options.count} data sets. The loop "
        f"is timed over {options.looped} and scaled, with its compiling once for each length"
    )
    header = ["Job", "First batch", "First loop", "Ratio", "Second batch", "Second loop", "Ratio"]
    print(table(title, header, list(_kinds(options))), flush=True)
    if only:
        return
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
