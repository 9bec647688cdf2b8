"""What users call around a fit: the seconds of a first and a repeat call, as the rows grow.

The model is a regression on 5 columns and 20 groups. `predict` and the predictive plot take 200
new rows; `to_arviz` and `prior_predictive` are left out past 10,000 rows, where they hold
gigabytes.
"""

import argparse
import io
import pickle
import subprocess
import sys
import time

import numpy as np

import bayesjax as bj
from bayesjax import dist
from benchmarks.tables import number, progress, table


@bj.model
def shifted(x, group, y=None):
    beta = bj.sample("beta", dist.Normal(0, 3).expand([x.shape[1]]))
    shift = bj.sample("shift", dist.Normal(0, 3).expand([20]))
    bj.sample("y", dist.Normal(x @ beta + shift[group], bj.sample("sd", dist.HalfNormal())), obs=y)


def _drawn(figure) -> None:
    figure.savefig(io.BytesIO())


def calls(rows: int) -> dict[str, str]:
    times = {}

    def timed(name, call):
        seconds = []
        for _ in range(2):
            start, result = time.perf_counter(), call()
            seconds.append(number(time.perf_counter() - start))
        times[name] = " / ".join(seconds)
        progress(f"{rows} {name}: {times[name]}")
        return result

    rng = np.random.default_rng(0)
    x, group = rng.normal(size=(rows, 5)), np.arange(rows) % 20
    y, new = x.sum(axis=1) + np.sin(group) + rng.normal(size=rows), (x[:200], group[:200])
    posterior = timed("binding", lambda: shifted(x, group, y))
    mode = timed("`find_map`", lambda: bj.find_map(posterior, seed=0))
    timed("`mode.summary`", mode.summary)
    timed("`laplace`", lambda: bj.laplace(posterior, seed=0))
    fit = timed("`nuts`", lambda: bj.nuts(posterior, seed=0))
    timed("`evidence`", lambda: bj.evidence(posterior, seed=0))
    timed("`summary`", fit.summary)
    predictions = timed("`predict`", lambda: fit.predict(*new))
    timed("pickling", lambda: pickle.loads(pickle.dumps(fit)))
    timed("`plot_pairs`", lambda: _drawn(fit.plot_pairs()))
    timed("`plot_predictive`", lambda: _drawn(fit.plot_predictive("y", x[:200, 0], predictions)))
    if rows <= 10_000:
        timed("`to_arviz`", fit.to_arviz)
        timed("`prior_predictive`", lambda: bj.prior_predictive(posterior, seed=0))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.interfaces", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500, 10_000, 100_000])
    sizes, start = parser.parse_args().rows, time.perf_counter()
    subprocess.run([sys.executable, "-c", "import bayesjax"], check=True)
    title = f"First / repeat seconds; importing takes {number(time.perf_counter() - start)}"
    columns = [calls(rows) for rows in sizes]
    lines = [[name, *(column.get(name, "-") for column in columns)] for name in columns[0]]
    print(table(title, ["Call", *(f"{rows:,} rows" for rows in sizes)], lines))


if __name__ == "__main__":
    main()
