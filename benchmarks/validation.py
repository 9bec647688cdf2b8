"""Cross-validation beside the fit that it follows, and `loo` beside ArviZ's.

Each case has a fresh process. Times are CPU seconds, compiling included. The cost of ten folds
counts the fit that they go on from. ArviZ is charged for the pointwise log likelihood that it
needs, and makes no refits, so neither does `loo` here.
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import bayesjax as bj
from benchmarks.problems import suite_folder, suite_module
from benchmarks.tables import TARGET_HEADER, number, progress, table, target_row

HEADER = ["Case", "Rows", "Fit", "Ten folds, in fits", "Repeated", "loo", "ArviZ", "Warnings"]


def _timed(call):
    start, result = time.process_time(), call()
    return time.process_time() - start, result


def _measured(folder: Path, repeats: bool, name: str) -> tuple[float, list[str]] | None:
    warnings.simplefilter("ignore")
    function, data = suite_module(folder).load(name)[:2]

    def both(seed):
        seconds, fit = _timed(lambda: bj.nuts(bj.model(function)(**data), seed=seed))
        more, folded = _timed(lambda: bj.kfold(fit))
        return seconds, 1 + more / seconds, fit, folded

    try:
        seconds, ratio, fit, folded = both(0)
    except bj.ModelError:  # Its rows cannot be left out.
        return None
    again = both(1)[1] if repeats else float("nan")
    ours, result = _timed(lambda: bj.loo(fit, refits=0))
    import arviz
    import xarray

    def theirs():
        arrays = {site: (["chain", "draw", "row"], a.reshape(*a.shape[:2], -1))
                  for site, a in fit.log_likelihood().items()}  # fmt: skip
        tree = xarray.DataTree.from_dict({"log_likelihood": xarray.Dataset(arrays)})
        return [arviz.loo(tree, var_name=site, reff=1.0) for site in arrays]

    figures = seconds, ratio, again, ours, _timed(theirs)[0]
    row = [name, f"{result.pointwise.size:,}", *map(number, figures), str(len(folded.warnings))]
    progress(" ".join(row))
    return ratio, row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.validation", description=__doc__)
    parser.add_argument("folder", type=suite_folder, help="folder with either suite's models.py")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--repeats", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    names = arguments.cases or suite_module(arguments.folder).CASES
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        found = pool.map(partial(_measured, arguments.folder, arguments.repeats), names)
        ratios, rows = zip(*filter(None, found))
    print(table("CPU seconds", HEADER, rows))
    target = target_row("Ten folds, in first fits, at worst", 3, max(ratios), at_most=True)
    print(table("Targets", TARGET_HEADER, [target]))


if __name__ == "__main__":
    main()
