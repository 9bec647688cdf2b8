"""MAP and Laplace on cases of the suite that are not GLMs, against NumPyro and Stan.

The distance of a MAP is `sqrt(2 * shortfall in log density)`, which near the mode is the
Mahalanobis distance. The highest density comes from SciPy's BFGS on NumPyro's log density, from
several starts. Laplace approximations expand in each library's own unconstrained space, so they
have no common mode: there the distance is the largest gap between the medians of a peer's 4,000
draws and of bayesjax's, in standard deviations.
"""

import argparse
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro.infer import util
from scipy.optimize import minimize

from benchmarks.problems import Problem, load_case
from benchmarks.race import Goal, Outcome, race
from benchmarks.tables import TARGET_HEADER, geometric_mean, number, progress, table, target_row
from benchmarks.twins.check import check_twin, probe, random_points
from benchmarks.worker import PATIENCE, Failed, Worker

PEERS = {
    "numpyro": [{}, {"adam_steps": 2000}, {"adam_steps": 20_000}],
    "cmdstan": [
        {},
        {"algorithm": "LBFGS", "tol_rel_grad": 1e2, "tol_rel_obj": 1.0},
        {"algorithm": "Newton"},
    ],
}
TARGETS = {"numpyro": 5, "cmdstan": 2}
TIMES = {"seconds": "compiled", "first": "first call"}
STARTS = 8
# Two medians of 4,000 draws differ by up to 0.1 by chance, and the spaces add about as much again.
SAME_MEDIAN = 0.2


def _mode_distance(problem: Problem) -> Callable[[dict], float]:
    arguments = problem.model(), (), problem.data
    starts = random_points(problem, STARTS)
    log_density = jax.jit(lambda params: util.log_density(*arguments, params)[0])
    unconstrain = jax.jit(lambda params: ravel_pytree(util.unconstrain_fn(*arguments, params))[0])
    with jax.enable_x64():
        shapes = jax.eval_shape(lambda params: util.unconstrain_fn(*arguments, params), starts[0])
        _, unravel = ravel_pytree({name: np.zeros(one.shape) for name, one in shapes.items()})
        loss = jax.jit(
            jax.value_and_grad(lambda z: -log_density(util.constrain_fn(*arguments, unravel(z))))
        )
        searches = [minimize(loss, unconstrain(one), jac=True, method="BFGS") for one in starts]
    highest = -np.nanmin([search.fun for search in searches])

    def distance(params: dict) -> float:
        with jax.enable_x64():
            reached = float(log_density({name: np.array(params[name]) for name in starts[0]}))
        return math.sqrt(2 * abs(highest - reached))

    return distance


class _MedianGap:
    """Distance of draws from the first set that it is given."""

    def __init__(self) -> None:
        self.first: dict = {}

    def __call__(self, draws: dict) -> float:
        self.first = self.first or draws
        gaps = [
            np.abs(np.median(draws[name], (0, 1)) - np.median(ours, (0, 1))) / ours.std((0, 1))
            for name, ours in self.first.items()
            if name in draws
        ]
        return float(np.max([gap.max() for gap in gaps]))


def _measure(problem: Problem, module: str, goals: dict[str, Goal], python: str | None) -> dict:
    """An outcome for each of "mode" and "laplace"."""
    ladder, twin = PEERS.get(module, [{}]), module == "cmdstan"
    with Worker(module, python if twin else None) as worker:
        try:
            worker.load(problem)
            compiling = worker.call("compile").seconds if twin else 0.0
            if twin:
                check_twin(worker, *probe(problem))
        except Failed as failure:
            return dict.fromkeys(goals, Outcome(failure=failure.headline))
        outcomes = {}
        for method, goal in goals.items():
            outcomes[method] = race(worker, method, ladder, goal)
            # A setting that never found the mode is not compiled again for Laplace.
            ladder = [rung for rung in ladder if rung in outcomes[method].served] or ladder
    outcomes["mode"].first += compiling
    return outcomes


def report(arguments: argparse.Namespace) -> str:
    peers = [name for name in PEERS if name in arguments.peers]
    cap = arguments.cap * PATIENCE
    results = {}
    for case in arguments.cases:
        problem, _ = load_case(arguments.suite, case)
        goals = {
            "mode": Goal(_mode_distance(problem), cap),
            "laplace": Goal(_MedianGap(), cap, SAME_MEDIAN),
        }
        for module in ["bayesjax", *peers]:
            results[case, module] = _measure(problem, module, goals, arguments.peer_python)
            progress(f"{case}, {module}: {number(results[case, module]['mode'].seconds)} s")

    def ratio(case: str, module: str, method: str, time: str) -> float:
        theirs, ours = results[case, module][method], results[case, "bayesjax"][method]
        return (
            getattr(theirs, time) / getattr(ours, time) if theirs.times and ours.times else math.nan
        )

    sections = []
    # Laplace follows MAP in the same process, so its first call would say nothing of compiling.
    for title, method, time in [
        ("MAP", "mode", "first"),
        ("MAP", "mode", "seconds"),
        ("Laplace", "laplace", "seconds"),
    ]:
        rows = [
            [*key, number(ratio(*key, method, time)), *outcomes[method].cells(time)]
            for key, outcomes in results.items()
        ]
        header = ["Case", "Engine", "Time / ours", *Outcome.HEADER]
        sections.append(table(f"{title} of models that are not GLMs, {TIMES[time]}", header, rows))
    targets = []
    for peer in peers:
        solved = [case for case in arguments.cases if results[case, peer]["mode"].times]
        for time, label in TIMES.items():
            mean = geometric_mean([ratio(case, peer, "mode", time) for case in solved])
            name = f"MAP against {peer}, {label}, geometric mean of the {len(solved)} it solved"
            targets.append(target_row(name, TARGETS[peer], mean))
    return "\n".join(
        [*sections, table("Targets for models that are not GLMs", TARGET_HEADER, targets)]
    )
