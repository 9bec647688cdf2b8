"""The further solvers, samplers and evidence estimates, each beside its nearest peer.

The problem is a logistic regression of 1,000 rows and 5 coefficients. Each method of each engine
has a fresh process. A first call includes compiling; a repeat is the median of three. Samplers are
compared by seconds for each effective draw, and evidence estimates by seconds for the same error.
An answer counts if it is within Monte Carlo error of long runs of importance sampling in NumPy.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import median

import arviz
import numpy as np
from scipy import optimize, special, stats

from benchmarks.models import proper_logistic
from benchmarks.tables import number, progress, table
from benchmarks.worker import Worker

PEERS = {
    "bfgs": "JAX's BFGS", "gd": "optax", "full-rank": "NumPyro", "mean-field": "NumPyro",
    "independence": "BlackJAX", "random-walk": "BlackJAX", "riemannian": "BlackJAX",
    "importance": "NumPyro", "nested": "BlackJAX",
}  # fmt: skip
MAPPED = (10_000_000, 10)


def _simulated(rows: int, columns: int) -> dict:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    return {"x": x, "y": 1 * (x @ rng.normal(0, 0.5, columns) > rng.logistic(size=rows))}


class Truth:
    def __init__(self, x: np.ndarray, y: np.ndarray):
        def density(beta: np.ndarray) -> np.ndarray:
            return special.log_expit((2 * y - 1) * (beta @ x.T)).sum(-1) + stats.norm(
                0, 2.5
            ).logpdf(beta).sum(-1)

        self.mode = optimize.minimize(lambda beta: -density(beta), np.zeros(x.shape[1])).x
        chances = special.expit(x @ self.mode)
        covariance = np.linalg.inv(x.T * (chances * (1 - chances)) @ x)
        proposal = stats.multivariate_t(self.mode, covariance, 20, seed=0)
        draws = proposal.rvs(100_000)
        ratios = np.concatenate([*map(density, np.split(draws, 20))]) - proposal.logpdf(draws)
        self.log_evidence = special.logsumexp(ratios) - np.log(len(ratios))
        self.mean, self.sd = special.softmax(ratios) @ draws, np.diag(covariance) ** 0.5

    def worth(self, answer: object) -> float:
        """What a right answer is worth, to divide its time by; NaN for a wrong one."""
        if isinstance(answer, tuple):
            return (
                answer[1] ** -2
                if abs(answer[0] - self.log_evidence) < 4 * answer[1] + 0.003
                else np.nan
            )
        if answer.ndim == 1:
            return 1.0 if np.all(np.abs(answer - self.mode) < 0.01 * self.sd) else np.nan
        right = np.all(np.abs(answer.mean((0, 1)) - self.mean) < 0.15 * self.sd)
        right &= np.all(np.abs(answer.std((0, 1)) / self.sd - 1) < 0.12)
        sizes = [arviz.ess(answer[..., i], method="bulk") for i in range(answer.shape[2])]
        return (min(sizes) if len(answer) > 1 else 1.0) if right else np.nan


def _measure(worker: Worker, method: str, truth: Truth) -> tuple[float, float, float]:
    """Seconds of the first call and of a repeat, and the worth of an answer."""
    first = worker.call("run", method, 0)
    repeats = [
        worker.call("run", method, seed) for seed in range(1, 2 if first.seconds > 15 else 4)
    ]
    return (
        first.seconds,
        median(r.seconds for r in repeats),
        np.median([truth.worth(r.value) for r in repeats]),
    )


def _row(method: str, peer: str, ours: tuple, theirs: tuple) -> list[str]:
    repeat = theirs[1] / theirs[2] / (ours[1] / ours[2])
    row = [
        method,
        peer,
        *map(number, [ours[0], theirs[0], theirs[0] / ours[0], ours[1], theirs[1], repeat]),
    ]
    progress(" ".join(row))
    return row


def _bridge(case: tuple, truth: Truth, rscript: str) -> list[str]:
    """From the same NUTS draws."""
    with Worker("methods") as worker, tempfile.TemporaryDirectory() as folder:
        worker.load(case)
        draws, files = worker.call("nuts").value, [f"{folder}/data.csv", f"{folder}/draws.csv"]
        ours = _measure(worker, "bridge", truth)
        np.savetxt(files[0], np.column_stack([case[1]["y"], case[1]["x"]]), delimiter=",")
        np.savetxt(files[1], draws.reshape(-1, draws.shape[2]), delimiter=",")
        output = subprocess.check_output(
            [rscript, Path(__file__).with_name("bridge.R"), *files], text=True
        )
    first, repeat = (tuple(map(float, line.split())) for line in output.splitlines())
    return _row("bridge", "bridgesampling", ours, (first[0], repeat[0], truth.worth(repeat[1:])))


def _mapped(case: tuple) -> str:
    with tempfile.TemporaryDirectory() as name:
        for key, array in _simulated(*MAPPED).items():
            np.save(Path(name) / key, array)
        with Worker("methods") as worker:
            worker.load(case)
            first, repeat = (worker.call("mapped", Path(name), "sgd") for _ in range(2))
            mode, errors = worker.call("mapped", Path(name), "newton").value
    figures = first.seconds, repeat.seconds, np.max(np.abs(repeat.value[0] - mode) / errors)
    header = ["First call", "Repeat", "Distance in standard deviations"]
    return table(
        f"sgd on a memory map of {MAPPED[0]:,} x {MAPPED[1]}", header, [map(number, figures)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    parser.add_argument(
        "--methods", nargs="*", choices=[*PEERS, "bridge", "sgd"], default=[*PEERS, "bridge", "sgd"]
    )
    parser.add_argument("--rscript", default="Rscript")
    arguments = parser.parse_args()
    case = proper_logistic, _simulated(1000, 5)
    truth, rows = Truth(**case[1]), []
    for method in (method for method in PEERS if method in arguments.methods):
        results = []
        for engine in ("methods", "direct"):
            with Worker(engine) as worker:
                worker.load(case)
                results.append(_measure(worker, method, truth))
        rows.append(_row(method, PEERS[method], *results))
    if "bridge" in arguments.methods:
        rows.append(_bridge(case, truth, arguments.rscript))
    header = [
        "Method",
        "Peer",
        "First call",
        "Theirs",
        "Ratio",
        "Repeat",
        "Theirs",
        "Ratio at equal worth",
    ]
    print(table("Seconds for the further methods", header, rows))
    if "sgd" in arguments.methods:
        print(_mapped(case))


if __name__ == "__main__":
    main()
