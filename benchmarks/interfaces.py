"""Every public function and result method: the seconds of a first and a repeat call, by rows.

Each size has a fresh process, in which the calls run in order and share what they compile.
Most take a robust regression on 5 columns, whose rows no rewrite can merge. `exact` and the Bayes
factor take conjugate regressions; `marginalize`, shrinkage and labels, a group for every 100 rows;
and a batch, a data set for every 100 rows. Prediction takes 200 new rows. A call is left out from
the size at which it would take minutes or gigabytes.
"""

import argparse
import io
import multiprocessing
import pickle
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd

import bayesjax as bj
from bayesjax import dist
from benchmarks.tables import number, progress, table


@bj.model
def robust(x, y=None):
    beta = bj.sample("beta", dist.Normal(0, 3).expand([x.shape[1]]))
    bj.sample("y", dist.StudentT(5, x @ beta, bj.sample("sd", dist.HalfNormal())), obs=y)


@bj.model
def conjugate(x, y):
    beta = bj.sample("beta", dist.Normal(0, 3).expand([x.shape[1]]))
    bj.sample("y", dist.Normal(x @ beta, 1), obs=y)


@bj.model
def grouped(group, y):
    spread, sd = (bj.sample(name, dist.HalfNormal()) for name in ("spread", "sd"))
    shift = bj.sample("shift", dist.Normal(0, spread).expand([int(group.max()) + 1]))
    bj.sample("y", dist.Normal(shift[group], sd), obs=y)


@bj.model
def named(frame):
    spread, sd = (bj.sample(name, dist.HalfNormal()) for name in ("spread", "sd"))
    shift = bj.sample("shift", dist.Normal(0, spread).expand([len(frame.site.cat.categories)]))
    bj.sample("y", dist.Normal(shift[frame.site], sd), obs=frame.get("y"))


@bj.model
def level(frame):
    mean, sd = bj.sample("mean", dist.Normal(0, 5)), bj.sample("sd", dist.HalfNormal(5))
    bj.sample("y", dist.Normal(mean, sd), obs=frame.y)


def _drawn(figure) -> None:
    figure.savefig(io.BytesIO())


def calls(rows: int) -> dict[str, str]:
    times = {}

    def timed(name, call, most=rows):
        if rows > most:
            return None
        seconds = []
        for _ in range(2):
            start, result = time.perf_counter(), call()
            seconds.append(number(float(f"{time.perf_counter() - start:.2g}")))
        times[name] = " / ".join(seconds)
        progress(f"{rows} {name}: {times[name]}")
        return result

    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(rows, 5)), np.arange(rows) // 100
    y, shift = x.sum(axis=1) + rng.standard_t(5, size=rows), rng.normal(size=rows // 100)
    posterior = timed("binding", lambda: robust(x, y))
    timed("`explain`", posterior.explain)
    mode = timed("`find_map`", lambda: bj.find_map(posterior, seed=0))
    timed("`log_density`", lambda: posterior.log_density(mode.params))
    timed("`hessian`", lambda: posterior.hessian(mode.position))
    timed("`mode.summary`", mode.summary)
    timed("`mode.plot`", lambda: _drawn(mode.plot()))
    approximation = timed("`laplace`", lambda: bj.laplace(posterior, seed=0))
    timed("`corrected`", approximation.corrected)
    fit = timed("`nuts`", lambda: bj.nuts(posterior, seed=0), 100_000) or approximation
    for verb in (bj.metropolis, bj.variational, bj.find_modes, bj.evidence):
        timed(f"`{verb.__name__}`", lambda verb=verb: verb(posterior, seed=0), 100_000)
    timed("`jeffreys`", lambda: bj.jeffreys(conjugate(x, y)))
    timed("`exact`", lambda: bj.exact(conjugate(x, y), seed=0))
    timed("`bayes_factor`", lambda: bj.bayes_factor(conjugate(x, y), conjugate(x[:, 1:], y)))
    timed("`summary`", fit.summary)
    predictions = timed("`predict`", lambda: fit.predict(x[:200]))
    timed("pickling", lambda: pickle.loads(pickle.dumps(fit)))
    timed("`plot_pairs`", lambda: _drawn(fit.plot_pairs()))
    timed("`plot_predictive`", lambda: _drawn(fit.plot_predictive("y", x[:200, 0], predictions)))
    timed("`log_likelihood`", fit.log_likelihood, 10_000)
    timed("that of new rows", lambda: fit.log_likelihood(x[-200:], y[-200:]))
    timed("`loo`", lambda: bj.loo(fit), 100_000)
    timed("`kfold`", lambda: bj.kfold(fit), 100_000)
    timed("`to_arviz`", fit.to_arviz, 10_000)
    timed("`prior_predictive`", lambda: bj.prior_predictive(posterior, seed=0), 10_000)
    comparison = timed("`compare`", lambda: bj.compare(posterior, seed=0), 10_000)
    timed("`judge`", lambda: repr(comparison.judge(tolerance=0.1)), 10_000)
    timed("`comparison.plot`", lambda: _drawn(comparison.plot()), 10_000)
    timed("`calibrate`", lambda: bj.calibrate(conjugate(x, y), seed=0), 1000)
    hierarchy = grouped(group, shift[group] + y)
    timed("`find_map(marginalize)`", lambda: bj.find_map(bj.marginalize(hierarchy), seed=0))
    pooled = timed("hierarchical `laplace`", lambda: bj.laplace(hierarchy, seed=0))
    timed("its `summary`", pooled.summary)
    timed("`plot_shrinkage`", lambda: _drawn(pooled.plot_shrinkage("shift", shift)))
    frame = pd.DataFrame({"site": pd.Categorical(group), "y": shift[group] + y})
    timed("binding a frame, with labels", lambda: named(frame).target().model.labels["shift"])
    by_name = bj.laplace(named(frame), seed=0)
    new = pd.DataFrame({"site": np.arange(200) % 7 + group.max() - 3})
    timed("`predict` of new groups", lambda: by_name.predict(new).summary())
    timed("`kfold` of groups", lambda: bj.kfold(by_name, 5, "site"), 100_000)
    batch = timed("`batch`", lambda: conjugate.batch(x.reshape(-1, 100, 5), y.reshape(-1, 100)))
    modes = timed("its `find_map`", lambda: bj.find_map(batch, seed=0))
    timed("that `summary`", modes.summary)
    timed("one `Mode` of it", lambda: modes[1].summary())
    by_site = timed("`batch` of a `groupby`", lambda: level.batch(frame.groupby("site")))
    fits = timed("its `nuts`", lambda: bj.nuts(by_site, seed=0), 100_000)
    timed("their `summary`", lambda: fits.summary(), 100_000)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 10_000, 100_000, 1_000_000])
    sizes, start = parser.parse_args().rows, time.perf_counter()
    subprocess.run([sys.executable, "-c", "import bayesjax"], check=True)
    title = f"First / repeat seconds; importing takes {number(time.perf_counter() - start)}"
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        columns = list(pool.map(calls, sizes))
    lines = [[name, *(column.get(name, "-") for column in columns)] for name in columns[0]]
    print(table(title, ["Call", *(f"{rows:,} rows" for rows in sizes)], lines))


if __name__ == "__main__":
    main()
