"""Mixed models as a NumPyro user would write them, with flat priors, and their data."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import constraints


def _flat(name, support=constraints.real, shape=()):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def _predictor(x, groups):
    total = x @ _flat("beta", shape=(x.shape[1],))
    for name, codes in groups.items():
        scale = _flat(f"sd_{name}", constraints.positive)
        with numpyro.plate(f"{name}_level", int(codes.max()) + 1):
            total = total + numpyro.sample(name, dist.Normal(0.0, scale))[codes]
    return total


def binomial(x, groups, y, trials=1):
    numpyro.sample("y", dist.Binomial(trials, logits=_predictor(x, groups)), obs=y)


def logistic(x, groups, y):
    numpyro.sample("y", dist.Bernoulli(logits=_predictor(x, groups)), obs=y)


def normal(x, groups, y):
    mean = _predictor(x, groups)
    numpyro.sample("y", dist.Normal(mean, _flat("sigma", constraints.positive)), obs=y)


def slopes(x, group, y):
    beta, scales = _flat("beta", shape=(2,)), _flat("sd", constraints.positive, (2,))
    root = _flat("root", constraints.corr_cholesky, (2, 2))
    with numpyro.plate("level", int(group.max()) + 1):
        b = numpyro.sample("b", dist.MultivariateNormal(beta, scale_tril=scales[:, None] * root))
    mean = (b[group] * x).sum(axis=1)
    numpyro.sample("y", dist.Normal(mean, _flat("sigma", constraints.positive)), obs=y)


class Mixed(NamedTuple):
    """A model with its arguments, and the same as a table and a formula for R."""

    model: Callable
    data: dict
    table: pd.DataFrame
    formula: str
    family: str


def _design(table, *columns):
    dummies = pd.get_dummies(table[list(columns)], drop_first=True)
    return np.column_stack([np.ones(len(table)), dummies.to_numpy(float)])


def _crossed(model, table, response, fixed, factors, family, **more):
    groups = {name: pd.factorize(table[name])[0] for name in factors}
    data = {"x": _design(table, *fixed), "groups": groups, "y": table[response].to_numpy(), **more}
    formula = f"{response} ~ " + " + ".join([*fixed, *(f"(1 | {name})" for name in factors)])
    return Mixed(model, data, table, formula, family)


def load(folder: Path, name: str) -> Mixed:
    """One of lme4's data sets, from a folder of CSV files."""
    table = pd.read_csv(next(folder.glob(f"{name}.csv*")), dtype={"period": str})
    if name == "sleepstudy":
        group, y = pd.factorize(table["Subject"])[0], table["Reaction"].to_numpy()
        data = {"x": _design(table, "Days"), "group": group, "y": y}
        return Mixed(slopes, data, table, "Reaction ~ Days + (Days | Subject)", "gaussian")
    if name == "cbpp":
        trials = table["size"].to_numpy()
        case = _crossed(
            binomial, table, "incidence", ["period"], ["herd"], "binomial", trials=trials
        )
        return case._replace(
            formula="cbind(incidence, size - incidence) ~ factor(period) + (1 | herd)"
        )
    if name == "verbagg":
        table = table.assign(r2=1 * (table["r2"] == "Y"))
        return _crossed(logistic, table, "r2", ["Anger", "Gender"], ["id", "item"], "binomial")
    return _crossed(normal, table, "y", ["service"], ["s", "d"], "gaussian")


def simulated(groups: int, seed: int = 0) -> Mixed:
    """A logistic regression with a random intercept, and ten rows a group on average."""
    rng = np.random.default_rng(seed)
    x, group = rng.normal(size=(10 * groups, 2)), rng.integers(groups, size=10 * groups)
    logits = -0.5 + x @ [0.8, -0.4] + rng.normal(size=groups)[group]
    y = 1 * (logits > rng.logistic(size=len(x)))
    table = pd.DataFrame({"y": y, "x1": x[:, 0], "x2": x[:, 1], "g": group})
    return _crossed(logistic, table, "y", ["x1", "x2"], ["g"], "binomial")
