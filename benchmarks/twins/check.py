"""Check that a twin has the log density of the original model, up to a constant."""

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import init_to_uniform

import bayesjax as bj
from benchmarks.problems import Problem
from benchmarks.worker import Failed, Worker

POINTS = 4


def random_points(problem: Problem, count: int) -> list[dict]:
    """Points of the support on the declared scale, uniform on (-2, 2) when unconstrained."""

    @jax.jit
    def draw(key):
        seeded = handlers.seed(problem.model(), key)
        started = handlers.substitute(seeded, substitute_fn=init_to_uniform)
        sites = handlers.trace(started).get_trace(**problem.data).values()
        latent = [site for site in sites if site["type"] == "sample" and not site["is_observed"]]
        return {site["name"]: site["value"] for site in latent}

    with jax.enable_x64():
        return [jax.device_get(draw(jax.random.key(seed))) for seed in range(count)]


def probe(problem: Problem) -> tuple[list[dict], np.ndarray]:
    """Random points, and bayesjax's log density at each."""
    points = random_points(problem, POINTS)
    posterior = bj.model(problem.model())(**problem.data)
    return points, np.array([float(posterior.log_density(point)) for point in points])


def check_twin(worker: Worker, points: list[dict], expected: np.ndarray) -> None:
    """Raise `Failed` unless the worker's compiled twin agrees with a `probe`."""
    spread = np.ptp(worker.call("log_densities", points).value - expected)
    # Far from the mode a log density can reach 1e12, so the allowance for rounding scales with it.
    if not spread <= 1e-6 + 1e-12 * np.abs(expected).max():
        raise Failed(f"WrongTwin: its log density is off by up to {spread:.3g}")
