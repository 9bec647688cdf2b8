"""The exact posterior of a conjugate model."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesjax.conjugacy.families import conjugate
from bayesjax.conjugacy.gaussian import NORMALS, POWERS, Regression, student
from bayesjax.conjugacy.reading import Law, Reading, broken
from bayesjax.core.density import split
from bayesjax.frontend.sites import Latent, Role, Term, Trace
from bayesjax.graph.evaluate import evaluate


class _Integers(dist.CategoricalProbs):
    """A categorical distribution on the integers from `low` on, which has moments."""

    pytree_aux_fields = ("low",)

    def __init__(self, probs: np.ndarray, low: int = 0) -> None:
        self.low = low
        super().__init__(probs, validate_args=False)

    @property
    def mean(self) -> Any:
        return self.probs @ np.arange(self.probs.shape[-1]) + self.low

    @property
    def variance(self) -> Any:
        return self.probs @ (np.arange(self.probs.shape[-1]) + self.low) ** 2 - self.mean**2

    @property
    def support(self) -> Any:
        return dist.constraints.integer_interval(self.low, self.low + self.probs.shape[-1] - 1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return super().sample(key, sample_shape) + self.low

    def log_prob(self, value: Any) -> Any:
        return jnp.where(self.support(value), super().log_prob(value - self.low), -np.inf)


def distribution(law: Law) -> dist.Distribution:
    name, parameters = law
    if name == "CategoricalProbs":
        return _Integers(**parameters)
    if name != "Lomax":
        return getattr(dist, name)(**parameters)
    rate = parameters["rate"]
    shift = dist.transforms.AffineTransform(-rate, 1.0, dist.constraints.greater_than(rate))
    return dist.TransformedDistribution(dist.Pareto(rate, parameters["concentration"]), shift)


def _is_normal(site: Latent, prior: Term) -> bool:
    """Whether a prior is Normal, or its limit: flat on the real line."""
    is_flat = prior.role is Role.IMPROPER and not prior.elements.varies and not site.kinds.any()
    return is_flat or prior.family in NORMALS


class Solution:
    """Raises a `ModelError` that names the site which breaks conjugacy."""

    def __init__(self, trace: Trace) -> None:
        for site in trace.discretes:
            raise broken(site.name, "it is discrete, and other latent sites are continuous")
        self.names = [site.name for site in trace.latents]
        self.reading = reading = Reading(trace, self.names)
        normal = [site.name for site in trace.latents if _is_normal(site, reading.terms[site.name])]
        self.sites = {name: conjugate(reading, name) for name in self.names if name not in normal}
        rows = []
        for term in reading.terms.values():
            parents = [] if term.name in self.sites else reading.parents(term, term.elements)
            if set(parents) & set(normal):
                rows.append(term)
            elif parents:
                self.sites[parents[0]].observe(reading, term)
        self.regression = Regression(reading, normal, rows) if normal else None
        self._variance = None
        if self.regression and self.regression.scaled_by:
            self._variance = self.sites[self.regression.scaled_by]
            self._variance.first += self.regression.count / 2
            self._variance.second += self.regression.squares / 2
            if self._variance.first[0] <= 0:
                raise broken(self._variance.name, "too few rows leave its posterior improper")

    def _student(self) -> tuple[float | None, float]:
        """The degrees of freedom and the squared scale that the variance gives Gaussian sites."""
        if self._variance is None:
            return None, 1.0
        return 2 * self._variance.first[0], self._variance.second[0] / self._variance.first[0]

    @property
    def laws(self) -> dict[str, Law]:
        laws = {name: site.law for name, site in self.sites.items()}
        laws |= self.regression.laws(*self._student()) if self.regression else {}
        return {name: laws[name] for name in self.names}

    def draw(self, rng: np.random.Generator, count: int) -> dict[str, np.ndarray]:
        draws = {
            n: site.draw(rng, count).reshape(count, *site.shape) for n, site in self.sites.items()
        }
        if regression := self.regression:
            noise = rng.standard_normal((count, regression.size)) @ regression.factor.T
            if site := self._variance:
                noise *= draws[site.name].reshape(count, 1) ** POWERS[site.law_name]
            draws |= zip(regression.names, split(regression.mean + noise, regression.shapes))
        return draws

    @property
    def log_evidence(self) -> float:
        """By Bayes' rule at one point, so that every constant of the model counts."""
        point: dict[str, Any] = {}
        posterior = 0.0
        for name, site in self.sites.items():
            value, log_density = site.typical()
            point[name], posterior = value.reshape(site.shape), posterior + log_density
        if regression := self.regression:
            point |= zip(regression.names, split(regression.mean, regression.shapes))
            posterior += np.log(np.abs(np.diag(regression.root))).sum()
            posterior -= regression.size / 2 * np.log(2 * np.pi * self._student()[1])
        given = {self.reading.values[name]: value for name, value in point.items()}
        terms = evaluate([term.elements for term in self.reading.terms.values()], given)
        return float(sum(map(np.sum, terms)) - posterior)

    @np.errstate(divide="ignore")  # by an exposure of zero
    def predictive(self, trace: Trace, observed: list[str]) -> dict[str, Law]:
        """The law of each element of these sites, in a trace of the same model on other data."""
        reading = Reading(trace, self.names)
        for name, value in reading.values.items():
            if value.shape != self.reading.values[name].shape:
                raise broken(name, "these arguments change its size, which only `predict` allows")
        return {name: self._predictive(reading, reading.terms[name]) for name in observed}

    def _predictive(self, reading: Reading, term: Term) -> Law:
        parents = reading.parents(term, *term.arguments.values())
        if not parents:
            arrays = evaluate(list(term.arguments.values()))
            return term.distribution or "", dict(zip(term.arguments, arrays))
        if self.regression is None or not set(parents) & set(self.regression.names):
            site = self.sites[parents[0]]
            return site.predictive(term, site.link(reading, term))
        (freedom, variance), regression = self._student(), self.regression
        scale = regression.unit_scale(reading, term)
        scale = scale if term.family == "Normal" else np.linalg.norm(scale, axis=-1)
        shape = term.elements.shape + (() if term.family == "Normal" else scale.shape[-1:])
        loc = regression.linear(reading, term.parameters["loc"], shape)
        spread = scale**2 + np.sum((loc[..., :-1] @ regression.factor) ** 2, axis=-1)
        return student(freedom, loc @ np.append(regression.mean, 1), np.sqrt(variance * spread))
