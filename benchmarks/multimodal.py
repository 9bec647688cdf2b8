"""How often a default NUTS fit reveals a second mode, beside four dispersed NumPyro chains.

Each posterior has a region that one of its modes lies in, and a known mass there. A run reveals the
modes if its share of draws in that region is within 0.15 of the mass, or if it warns. NumPyro's
chains start uniformly in (-2, 2), make 150 warm-up transitions and 100 draws at a depth of at most
6, and warn if the split R-hat of the site with the modes is above 1.05. Short runs favour them,
since slow mixing then counts as a warning. Where the other modes hold no mass, the last columns
count the runs that are right and give no warning.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import NUTS
from scipy import special, stats

import bayesjax as bj
from bayesjax import dist, sample
from benchmarks.tables import progress, table

WARMUP, DRAWS = 150, 100


class Problem(NamedTuple):
    """`mass` is the probability that the site `x` lies between the `bounds`."""

    model: Callable[[], None]
    mass: float
    bounds: tuple[float, float] = (0.0, np.inf)

    def is_right(self, x: np.ndarray) -> bool:
        return abs(np.mean((self.bounds[0] < x) & (x < self.bounds[1])) - self.mass) < 0.15


def others(count: int) -> None:
    """Coordinates that have nothing to do with the modes, on scales from 0.1 to 1."""
    if count:
        y = np.random.default_rng(0).normal(size=count)
        b = sample("b", dist.Normal().expand([count]))
        sample("others", dist.Normal(b, np.geomspace(0.1, 10, count)), obs=y)


def sign_flip(size: int, centre: float = 0.0) -> Problem:
    """Only the square of the distance from `centre` is observed."""

    def model():
        sample("y", dist.Normal((sample("x", dist.Normal(centre, 2)) - centre) ** 2, 0.1), obs=1.0)
        others(size - 1)

    return Problem(model, 0.5, (centre, np.inf))


def unequal(size: int, weight: float = 0.3) -> Problem:
    """A wide mode, and one a tenth as wide that holds this `weight`."""

    def model():
        parts = dist.Normal(np.array([-0.5, 1.7]), np.array([0.2, 0.02]))
        sample("x", dist.MixtureSameFamily(dist.Categorical(np.array([1 - weight, weight])), parts))
        others(size - 1)

    return Problem(model, weight, (1.0, np.inf))


def tilted(size: int) -> Problem:
    """A sign flip whose negative mode is 40 lower in log density."""

    def model():
        sample("y", dist.Normal(sample("x", dist.Normal(5, 0.5)) ** 2, 0.05), obs=1.0)
        others(size - 1)

    return Problem(model, 1.0)


def mixture(size: int) -> Problem:
    """Two components whose labels can be exchanged."""
    y = np.random.default_rng(0).normal(np.tile([-1.0, 1.0], 40), 0.3)

    def model():
        means = jnp.stack([sample(name, dist.Normal(0, 2)) for name in ("x", "second")])
        parts = dist.Normal(means, sample("sd", dist.HalfNormal(1)))
        sample("y", dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), parts), obs=y)
        others(size - 3)

    return Problem(model, 0.5)


def frequency(size: int, span: float = 30.0) -> Problem:
    """Dozens of modes, of which one holds all the mass."""
    rng = np.random.default_rng(0)
    times = rng.uniform(0, span, 50)
    y = np.cos(3.7 * times) + 0.5 * rng.normal(size=50)

    def model():
        wave = jnp.cos(sample("x", dist.Uniform(0, 8)) * times)
        sample("y", dist.Normal(wave, sample("sd", dist.HalfNormal(1))), obs=y)
        others(size - 2)

    return Problem(model, 1.0, (3.65, 3.75))


def hierarchy_mean(size: int, counts: bool = False) -> Problem:
    """The mean of the effects is the square of `x`."""
    rng = np.random.default_rng(0)
    truth = rng.normal(1.5, 0.5, size - 2)
    y = rng.poisson(np.exp(truth)) if counts else rng.normal(truth, 0.5)

    def model():
        mean, scale = sample("x", dist.Normal(0, 2)) ** 2, sample("scale", dist.HalfNormal(1))
        effects = sample("effects", dist.Normal(mean, scale).expand([size - 2]))
        sample("y", dist.Poisson(jnp.exp(effects)) if counts else dist.Normal(effects, 0.5), obs=y)

    return Problem(model, 0.5)


def hierarchy_scale(size: int) -> Problem:
    """A few precise groups agree, and a few rough ones do not. The rest say little."""
    errors = np.r_[[0.03] * 4, [2.0] * 4, [50.0] * (size - 9)]
    y = np.r_[0.02, -0.02, 0.01, -0.01, 7, -7, 6.5, -6.5, np.zeros(size - 9)]

    def model():
        effects = sample(
            "effects", dist.Normal(0, sample("x", dist.HalfNormal(5))).expand([y.size])
        )
        sample("y", dist.Normal(effects, errors), obs=y)

    grid = np.geomspace(1e-5, 50, 1000)
    logs = stats.norm.logpdf(y, 0, np.hypot(errors, grid[:, None])).sum(axis=1) - grid**2 / 50
    return Problem(model, special.softmax(logs + np.log(grid)) @ (grid > 0.5), (0.5, np.inf))


def one_effect(size: int) -> Problem:
    """The modes are in the effects, of which only the squares are observed."""
    y = np.random.default_rng(0).normal(np.r_[1.0, np.zeros(size - 2)], 0.01)

    def model():
        effects = sample("z", dist.Normal(0, sample("scale", dist.HalfNormal(1))).expand([y.size]))
        bj.deterministic("x", effects[0])
        sample("y", dist.Normal(effects**2, np.r_[0.1, np.ones(size - 2)]), obs=y)

    return Problem(model, 0.5)


def no_mode(size: int) -> Problem:
    """A sign flip beside a funnel that is written so that it cannot be rescaled."""
    y = np.random.default_rng(0).normal(0, 1.2, size - 2)

    def model():
        sample("square", dist.Normal(sample("x", dist.Normal(0, 2)) ** 2, 0.1), obs=1.0)
        scale = sample("scale", dist.HalfNormal(1))
        effects = sample("effects", dist.ImproperUniform(dist.constraints.real, (), (y.size,)))
        bj.factor("prior", dist.Normal(0, scale).log_prob(effects).sum())
        sample("y", dist.Normal(effects, 1), obs=y)

    return Problem(model, 0.5)


FAMILIES: dict[str, tuple[Callable[[int], Problem], tuple[int, ...]]] = {
    "sign flip": (sign_flip, (2, 60, 5000)),
    "sign flip about 1.2": (partial(sign_flip, centre=1.2), (2, 500)),
    "wide and narrow": (unequal, (2, 100, 1000)),
    "mixture": (mixture, (3, 300)),
    "hierarchy, mean": (hierarchy_mean, (20, 1000)),
    "hierarchy of counts, mean": (partial(hierarchy_mean, counts=True), (300,)),
    "hierarchy, scale": (hierarchy_scale, (12, 400)),
    "hierarchy, one effect": (one_effect, (200,)),
    "beside a funnel": (no_mode, (30,)),
    "frequency": (frequency, (2, 300)),
    "negligible mode": (tilted, (2, 2000)),
}


def ours(problem: Problem, seeds: int) -> np.ndarray:
    """For each seed, whether the run was right and whether it warned."""
    posterior = bj.model(problem.model)()
    fits = (bj.nuts(posterior, seed=seed) for seed in range(seeds))
    return np.array([(problem.is_right(fit.draws["x"]), bool(fit.warnings)) for fit in fits])


def numpyros(problem: Problem, seeds: int) -> np.ndarray:
    """The same, from one compiled program."""

    def chain(key):
        kernel = NUTS(problem.model, max_tree_depth=6)
        state = kernel.init(key, WARMUP, None, (), {})

        def step(state, _):
            state = kernel.sample(state, (), {})
            return state, kernel.postprocess_fn((), {})(state.z)["x"]

        return jax.lax.scan(step, state, length=WARMUP + DRAWS)[1][WARMUP:]

    with jax.enable_x64():
        keys = jax.random.split(jax.random.PRNGKey(0), 4 * seeds)
        runs = np.array(jax.jit(partial(jax.lax.map, chain))(keys)).reshape(seeds, 4, DRAWS)
    return np.array([(problem.is_right(x), not split_gelman_rubin(x) < 1.05) for x in runs])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.multimodal", description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments, rows = parser.parse_args(), []
    warnings.simplefilter("ignore", bj.InferenceWarning)
    for name in arguments.families:
        family, sizes = FAMILIES[name]
        for size in sizes:
            problem = family(size)
            runs = [engine(problem, arguments.seeds).T for engine in (ours, numpyros)]
            revealed = [np.sum(right | warned) for right, warned in runs]
            clean = [np.sum(right & ~warned) if problem.mass == 1 else "" for right, warned in runs]
            rows.append([name, f"{size:,}", *revealed, *clean])
            progress(" ".join(map(str, rows[-1])))
    header = ["Posterior", "Coordinates", "Revealed", "by NumPyro", "Right and quiet", "NumPyro"]
    print(table(f"Runs out of {arguments.seeds}", header, rows))


if __name__ == "__main__":
    main()
