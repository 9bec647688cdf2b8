"""Simulated problems, with exact answers computed in NumPy by none of the engines.

`distance(params)` is the Mahalanobis distance from the mode under the Hessian there. It bounds the
error of every parameter, and of every linear combination, in posterior standard deviations.
"""

import itertools

import numpy as np
from scipy import linalg, special

from benchmarks.accuracy import QUANTILES
from benchmarks.problems import Problem

# For each family, as functions of the linear predictor: log partition function, mean, variance.
FAMILIES = {
    "logistic": (lambda eta: np.logaddexp(0, eta), special.expit, lambda mean: mean * (1 - mean)),
    "poisson": (np.exp, np.exp, lambda mean: mean),
}


def _newton(position, step_at):
    """Undamped Newton iterations, from a start near the mode. `step_at` also gives the gradient."""
    for _ in range(50):
        step, gradient = step_at(position)
        position = position + step
        # A step under 0.001 standard deviations leaves an error of the order of its square.
        if step @ gradient < 1e-6:
            return position
    raise RuntimeError("The reference mode did not converge.")


class Regression:
    """A GLM with an intercept and uncentred, correlated columns whose scales span 10,000-fold."""

    def __init__(self, family: str, rows: int, columns: int):
        rng = np.random.default_rng(0)
        self.log_partition, mean_of, variance_of = FAMILIES[family]
        x = rng.standard_normal((rows, columns))
        x += 0.5 * rng.standard_normal((rows, 1)) + rng.uniform(-1, 1, columns)
        scales = rng.permutation(np.geomspace(0.01, 100, columns))
        x *= scales
        x[:, 0] = scales[0] = 1
        beta = 0.7 * rng.standard_normal(columns) / np.sqrt(columns) / scales
        mean = mean_of(x @ beta)
        y = rng.binomial(1, mean) if family == "logistic" else rng.poisson(mean)
        self.problem = Problem(family, {"x": x, "y": y})

        def step_at(beta):
            mean = mean_of(x @ beta)
            weighted = x * np.sqrt(variance_of(mean))[:, None]
            self.precision, gradient = weighted.T @ weighted, (y - mean) @ x
            return np.linalg.solve(self.precision, gradient), gradient

        self.mode = _newton(beta, step_at)

    def distance(self, params: dict) -> float:
        error = params["beta"] - self.mode
        return float(np.sqrt(error @ self.precision @ error))

    def reference(self) -> dict:
        """Means and standard deviations by Gauss-Hermite quadrature; for a few columns only."""
        x, y = self.problem.data["x"], self.problem.data["y"]
        # The posterior nears a Gaussian as the rows grow, and then a few nodes are enough.
        order = 11 if len(y) <= 1000 else 5 if len(y) <= 100_000 else 3
        nodes, weights = special.roots_hermitenorm(order)
        grid = np.array(list(itertools.product(range(order), repeat=x.shape[1])))
        points = self.mode + nodes[grid] @ np.linalg.inv(np.linalg.cholesky(self.precision))
        log_density = points @ (y @ x) - [self.log_partition(x @ beta).sum() for beta in points]
        mass = special.softmax(log_density + (np.log(weights) + nodes**2 / 2)[grid].sum(axis=1))
        mean = mass @ points
        return {"beta": {"mean": mean, "sd": np.sqrt(mass @ (points - mean) ** 2)}}


class SmoothCounts:
    """Poisson counts around a smooth log rate: as many parameters as counts, in a Markov chain."""

    STEP = 0.3

    def __init__(self, size: int):
        level = np.sin(np.arange(size) / 20)
        y = np.random.default_rng(0).poisson(np.exp(level))
        self.problem = Problem("smooth_counts", {"step": self.STEP, "y": y})
        tie = self.STEP**-2

        def step_at(level):
            pull = np.diff(np.diff(level), prepend=0, append=0)
            gradient = y - np.exp(level) - level + tie * pull
            diagonal = np.exp(level) + 1 + tie * np.r_[1, np.full(size - 2, 2), 1]
            return linalg.solveh_banded([np.full(size, -tie), diagonal], gradient), gradient

        self.mode = _newton(level, step_at)

    def distance(self, params: dict) -> float:
        error = params["level"] - self.mode
        ties = np.sum((np.diff(error) / self.STEP) ** 2)
        return float(np.sqrt((np.exp(self.mode) + 1) @ error**2 + ties))

    def reference(self, sites: slice) -> dict:
        """Marginal summaries of `level[sites]`, by the forward-backward recursions on a grid."""
        grid, width = np.linspace(-4, 4, 401, retstep=True)
        local = np.exp(self.problem.data["y"][:, None] * grid - np.exp(grid) - grid**2 / 2)
        kernel = np.exp(-(((grid[:, None] - grid) / self.STEP) ** 2) / 2)

        def messages(local):
            incoming = np.ones_like(local)
            for index in range(1, len(local)):
                message = kernel @ (incoming[index - 1] * local[index - 1])
                incoming[index] = message / message.sum()
            return incoming

        mass = (local * messages(local) * messages(local[::-1])[::-1])[sites]
        mass /= mass.sum(axis=1, keepdims=True)
        mean = mass @ grid
        summary = {"mean": mean, "sd": np.sqrt(mass @ grid**2 - mean**2), "mcse_mean": 0 * mean}
        for name, level in QUANTILES.items():
            edges = [np.interp(level, row, grid + width / 2) for row in mass.cumsum(axis=1)]
            summary[name] = np.array(edges)
        return {"level": summary}
