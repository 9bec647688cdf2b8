"""The evidence of a model, and the comparison of several by theirs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from bayesjax.core.findings import Finding, labelled
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed
from bayesjax.runtime.lazy import pd

# Jeffreys (1961), appendix B, in round numbers.
_SCALE = {100: "decisive", 30: "very strong", 10: "strong", 10**0.5: "substantial"}


@dataclass(frozen=True, eq=False, repr=False)
class Evidence(Result):
    """The marginal likelihood of the observations.

    Attributes:
        log_evidence: Its natural logarithm, or for the method "elbo" a lower bound on that.
        error: One standard error of `log_evidence`. That of a bound says nothing of the gap.
        method: "exact", "laplace", "importance", "bridge", "nested" or "elbo".
        seed: The seed that reproduces it.
        findings: What the checks found wrong.
    """

    log_evidence: float
    error: float
    method: str
    seed: int
    findings: list[Finding]
    model: str
    observations: dict[str, Any]  # digests, by which two results are known to be comparable

    @property
    def is_bound(self) -> bool:
        """Whether `log_evidence` is only a lower bound."""
        return self.method == "elbo"

    def __repr__(self) -> str:
        what = "Lower bound on the log evidence" if self.is_bound else "Log evidence"
        error = "" if self.method == "exact" else f" ± {self.error:.2g}"
        title = f"{what}: {self.log_evidence:.4f}{error} ({self.method})"
        return "\n".join([title, *self.warnings])


def _reading(log_factor: float) -> str:
    grades = (grade for least, grade in _SCALE.items() if abs(log_factor) > math.log(least))
    return next(grades, "barely worth mentioning")


@dataclass(frozen=True, eq=False, repr=False)
class BayesFactor(Result, Displayed):
    """Models compared by their evidence. The factor is that of the first against the second, or
    against the best of the others if there are several.

    Attributes:
        evidence: The `Evidence` of each model, by name.
        prior: The prior probability of each, in the same order.
        seed: The seed that reproduces it.
    """

    evidence: dict[str, Evidence]
    prior: np.ndarray
    seed: int

    @property
    def _pair(self) -> tuple[str, str]:
        first, *others = self.evidence
        return first, max(others, key=lambda name: self.evidence[name].log_evidence)

    @property
    def log_factor(self) -> float:
        """The natural logarithm of `factor`."""
        first, second = (self.evidence[name].log_evidence for name in self._pair)
        return first - second

    @property
    def factor(self) -> float:
        """The ratio of the two models' evidence."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_factor))

    @property
    def error(self) -> float:
        """One standard error of `log_factor`, and so the relative error of `factor`."""
        return math.hypot(*(self.evidence[name].error for name in self._pair))

    @property
    def favoured(self) -> str:
        """The name of the model with the most evidence."""
        return self._pair[self.log_factor < 0]

    @property
    def reading(self) -> str:
        """The strength of the evidence for the `favoured` model, on Jeffreys' scale."""
        return _reading(self.log_factor)

    @property
    def probabilities(self) -> dict[str, float]:
        """The posterior probability of each model."""
        logs = [found.log_evidence for found in self.evidence.values()] + np.log(self.prior)
        return dict(zip(self.evidence, map(float, softmax(logs))))

    @property
    def findings(self) -> list[Finding]:
        """Those of each model's evidence."""
        return [f for name, own in self.evidence.items() for f in labelled(name, own.findings)]

    def summary(self) -> pd.DataFrame:
        """A row for each model."""
        rows = [(own.log_evidence, own.error, own.method) for own in self.evidence.values()]
        table = pd.DataFrame(rows, list(self.evidence), ["log_evidence", "error", "method"])
        return table.assign(prior=self.prior, probability=list(self.probabilities.values()))

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        title = (
            f"Bayes factor of {' against '.join(self._pair)}: {self.factor:.3g} (log "
            f"{self.log_factor:.3f} ± {self.error:.2g}); for {self.favoured}, {self.reading}"
        )
        ends = {_reading(self.log_factor + sign * 2 * self.error) for sign in (-1, 1)}
        doubt = "Within its error, the factor could have another reading."
        return self.summary(), title, self.warnings + ([] if ends == {self.reading} else [doubt])
