"""Conjugate priors whose parameters are counts: each observation adds to those of its element."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import special

from bayesjax.conjugacy.gaussian import POWERS, student
from bayesjax.conjugacy.reading import Law, Link, Reading, broken, data, weights
from bayesjax.frontend.sites import Term


class Conjugate:
    """One site. `first` and `second` are its flat parameters, which `observe` updates."""

    likelihoods: dict[str, str]  # for each family that it suits, the parameter that it may be
    law_name: str
    law_parameters: tuple[str, ...]

    def __init__(self, reading: Reading, name: str, *parameters: Any) -> None:
        self.name, self.shape = name, reading.values[name].shape
        self.first, self.second = (np.full(self.shape, p, float).ravel() for p in parameters)

    def link(self, reading: Reading, term: Term) -> Link:
        parameter = self.likelihoods.get(term.distribution or "")
        if parameter is None or parameter not in term.arguments:
            what = "a factor" if term.is_factor else f"a {term.distribution}"
            raise broken(
                term.name,
                f"it is {what}, and the {self.law_name} prior of '{self.name}' needs one of "
                f"{', '.join(self.likelihoods)}",
            )
        node, shape = term.arguments[parameter], term.elements.shape
        power = POWERS[self.law_name] if parameter == "scale" else 1
        events = node.shape[-1:] if isinstance(self, Dirichlet) else ()
        return reading.link(term, node, self.name, power, shape + events)

    def observe(self, reading: Reading, term: Term) -> None:
        link, counts = self.link(reading, term), weights(term)
        counts = counts.reshape(counts.shape + (1,) * (link.index.ndim - counts.ndim))
        with np.errstate(all="ignore"):  # in masked rows
            gains = self._gains(term, link, data(term, term.value))
        for total, gain in zip((self.first, self.second), gains):
            gain = np.broadcast_to(counts * np.where(counts > 0, gain, 0.0), link.index.shape)
            total += np.bincount(link.index.ravel(), gain.ravel(), total.size)

    def _unscaled(self, term: Term, link: Link) -> None:
        if np.any(link.coefficient != 1):
            raise broken(term.name, f"its probabilities must be '{self.name}' itself")

    @property
    def law(self) -> Law:
        values = (a.reshape(self.shape) for a in (self.first, self.second))
        return self.law_name, dict(zip(self.law_parameters, values))

    def _gains(self, term: Term, link: Link, value: np.ndarray) -> tuple[Any, Any]:
        raise NotImplementedError

    def predictive(self, term: Term, link: Link) -> Law:
        raise NotImplementedError

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        raise NotImplementedError

    def typical(self) -> tuple[np.ndarray, float]:
        """A flat value well inside the support, and the log density there."""
        raise NotImplementedError


class Beta(Conjugate):
    likelihoods = dict.fromkeys(["BernoulliProbs", "BinomialProbs"], "probs")
    law_name, law_parameters = "Beta", ("concentration1", "concentration0")

    def _gains(self, term: Term, link: Link, value: np.ndarray) -> tuple[Any, Any]:
        self._unscaled(term, link)
        return value, data(term, term.arguments.get("total_count")) - value

    def predictive(self, term: Term, link: Link) -> Law:
        heads, tails = self.first[link.index], self.second[link.index]
        if term.distribution == "BernoulliProbs":
            return "BernoulliProbs", {"probs": heads / (heads + tails)}
        trials = data(term, term.arguments["total_count"]).astype(int)
        return "BetaBinomial", dict(concentration1=heads, concentration0=tails, total_count=trials)

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.beta(self.first, self.second, (count, self.first.size))

    def typical(self) -> tuple[np.ndarray, float]:
        a, b = self.first, self.second
        mean = a / (a + b)
        logs = (a - 1) * np.log(mean) + (b - 1) * np.log1p(-mean) - special.betaln(a, b)
        return mean, logs.sum()


class Gamma(Conjugate):
    likelihoods = {"Poisson": "rate", "Exponential": "rate", "Normal": "scale"}  # noqa: RUF012
    law_name, law_parameters = "Gamma", ("concentration", "rate")

    def _gains(self, term: Term, link: Link, value: np.ndarray) -> tuple[Any, Any]:
        if term.distribution == "Normal":
            return 0.5, 0.5 * ((value - data(term, term.arguments["loc"])) / link.coefficient) ** 2
        if term.distribution == "Poisson":
            return value, link.coefficient
        return 1.0, link.coefficient * value

    def predictive(self, term: Term, link: Link) -> Law:
        shape, rate = self.first[link.index], self.second[link.index]
        if term.distribution == "Normal":
            scale = link.coefficient * np.sqrt(rate / shape)
            return student(2 * shape, data(term, term.arguments["loc"]), scale)
        name = "GammaPoisson" if term.distribution == "Poisson" else "Lomax"
        return name, {"concentration": shape, "rate": rate / link.coefficient}

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.gamma(self.first, 1 / self.second, (count, self.first.size))

    def typical(self) -> tuple[np.ndarray, float]:
        shape, mean = self.first, self.first / self.second
        return mean, np.sum(shape * (np.log(shape) - 1) - np.log(mean) - special.gammaln(shape))


class InverseGamma(Gamma):
    likelihoods = {"Normal": "scale"}  # noqa: RUF012
    law_name = "InverseGamma"

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return 1 / super().draw(rng, count)

    def typical(self) -> tuple[np.ndarray, float]:
        precision, log_density = super().typical()
        return 1 / precision, log_density + 2 * np.log(precision).sum()


class Dirichlet(Conjugate):
    likelihoods = dict.fromkeys(["CategoricalProbs", "MultinomialProbs"], "probs")
    law_name, law_parameters = "Dirichlet", ("concentration",)

    def _gains(self, term: Term, link: Link, value: np.ndarray) -> tuple[Any, Any]:
        self._unscaled(term, link)
        if term.distribution == "CategoricalProbs":
            value = value[..., None] == np.arange(link.index.shape[-1])
        return value, 0.0

    def predictive(self, term: Term, link: Link) -> Law:
        counts = self.first[link.index]
        if term.distribution == "CategoricalProbs":
            return "CategoricalProbs", {"probs": counts / counts.sum(axis=-1, keepdims=True)}
        trials = data(term, term.arguments.get("total_count")).astype(int)
        return "DirichletMultinomial", {"concentration": counts, "total_count": trials}

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        rows = self.first.reshape(-1, self.shape[-1])
        return np.hstack([rng.dirichlet(row, count) for row in rows])

    def typical(self) -> tuple[np.ndarray, float]:
        counts = self.first.reshape(-1, self.shape[-1])
        totals = counts.sum(axis=1, keepdims=True)
        logs = (counts - 1) * np.log(counts / totals) - special.gammaln(counts)
        return (counts / totals).ravel(), logs.sum() + special.gammaln(totals).sum()


def conjugate(reading: Reading, name: str) -> Conjugate:
    """A site with its prior's parameters."""
    term = reading.terms[name]
    family = term.distribution
    if np.any(weights(term) != 1):
        raise broken(name, "its prior is masked or scaled")
    for parent in reading.parents(term, *term.arguments.values()):
        raise broken(name, f"its {family} prior depends on '{parent}'")
    given = {key: data(term, node) for key, node in term.arguments.items()}
    if family == "Beta":
        return Beta(reading, name, given["concentration1"], given["concentration0"])
    if family == "Uniform" and np.all(given["low"] == 0) and np.all(given["high"] == 1):
        return Beta(reading, name, 1, 1)
    if family in ("Gamma", "Exponential", "InverseGamma"):
        kind = InverseGamma if family == "InverseGamma" else Gamma
        return kind(reading, name, given.get("concentration", 1), given["rate"])
    if family == "Dirichlet":
        return Dirichlet(reading, name, given["concentration"], 0)
    raise broken(name, f"its {family or 'improper'} prior is not a conjugate family")
