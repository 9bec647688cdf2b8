"""The models and data of `python312_format_*.pickle`, which Python 3.12 wrote.

Each function is local, so that those files hold it as bytecode.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

import bayesjax as bj
from bayesjax import dist

X = np.linspace(-1, 1, 30)
Y = 1 + 2 * X + np.cos(50 * X)
GROUP = np.arange(30) % 6


def models(width=5.0):
    """By name. Another `width` changes one prior of each."""

    @jax.jit
    def mean(a, b, x):
        return a + b * x

    def line(data):
        a, b = bj.sample("a", dist.Normal(0, width)), bj.sample("b", dist.Normal(0, 5))
        bj.sample("y", dist.StudentT(5, mean(a, b, data.x), 1), obs=data.y)

    def groups(group, y):
        tau = bj.sample("tau", dist.LogNormal(0, width / 10))
        with bj.plate("group", 6):
            u = bj.sample("u", dist.Normal(0, tau))
        bj.sample("y", dist.Normal(u[group], 2), obs=y)

    def coin(heads):
        bj.sample("heads", dist.Binomial(20, bj.sample("p", dist.Beta(1, width / 5))), obs=heads)

    def switch(count):
        bj.sample(
            "count", dist.Poisson(1 + width * bj.sample("on", dist.Bernoulli(0.3))), obs=count
        )

    def wind(y):
        bj.sample("y", dist.VonMises(bj.sample("mu", dist.VonMises(0, 5 / width)), 4), obs=y)

    return {"line": line, "groups": groups, "coin": coin, "switch": switch, "wind": wind}


def results():
    """What the files hold, by the name of the model and the kind of result."""

    class Pair(NamedTuple):
        x: np.ndarray
        y: np.ndarray

    @dataclasses.dataclass(frozen=True)
    class Record:
        x: np.ndarray
        y: np.ndarray

    line, groups, coin, switch, wind = models().values()
    pair, record = bj.model(line)(Pair(X, Y)), bj.model(line)(Record(X, Y))
    grouped = bj.model(groups, coords={"group": list("abcdef")})(GROUP, Y)
    return {
        ("line", "nuts"): bj.nuts(pair, chains=2, draws=400, seed=0),
        ("line", "mode"): bj.find_map(record, seed=0),
        ("line", "posterior"): pair,
        ("line", "model"): bj.model(line),
        ("groups", "nuts"): bj.nuts(grouped, chains=2, draws=400, seed=0),
        ("groups", "laplace"): bj.laplace(grouped, draws=100, seed=0),
        ("groups", "posterior"): bj.marginalize(grouped),
        ("coin", "mode"): bj.find_map(bj.model(coin)(0), seed=0),
        ("coin", "exact"): bj.exact(bj.model(coin)(3), draws=10, seed=0),
        ("switch", "exact"): bj.exact(bj.model(switch)(3), draws=10, seed=0),
        ("wind", "laplace"): bj.laplace(bj.model(wind)(1 + X), draws=100, seed=0),
    }
