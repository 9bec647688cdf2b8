"""The result of cross-validation."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding, listed
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed, element_labels
from bayesjax.runtime.lazy import pd, xarray


def pareto_limit(draws: int) -> float:
    """The k up to which so many draws give a reliable estimate (Vehtari et al. 2024)."""
    return float(min(1 - 1 / np.log10(draws), 0.7))


def standard_error(pointwise: np.ndarray, groups: np.ndarray | None) -> float:
    """Of the sum, as between data sets. The observations of a group are not independent."""
    deviations = pointwise - pointwise.mean()
    if groups is not None:
        deviations = np.bincount(groups, deviations)[np.unique(groups)]
    return float(np.sqrt(deviations.size * deviations.var(ddof=1)))


@functools.cache
def _joined(*bases: type) -> type:
    return type(bases[0].__name__, bases, {})


def _by_observation(values: np.ndarray | None) -> Any:
    return None if values is None else xarray.DataArray(values, dims="observation")


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Result, Displayed):
    """How well a model predicts observations that it was not fitted to. `az.compare` takes several,
    by name.

    Attributes:
        pointwise: The log predictive density of each observation, as one vector, site by site.
        se: The standard error of `elpd`, as between data sets.
        mcse: Its Monte Carlo error, as between seeds.
        p: The effective number of parameters.
        refitted: The places in `pointwise` of the observations that had refits of their own.
        seed: The seed that reproduces it.
        findings: What the checks found wrong, and which observations were refitted.
        folds: For `kfold`, the fold of each observation.
    """

    pointwise: np.ndarray
    se: float
    mcse: float
    p: float
    refitted: np.ndarray
    seed: int
    findings: list[Finding]
    n_samples: int
    parts: list[tuple[tuple[str, ...], tuple[int, ...], np.ndarray]]  # sites, shape, flat indices
    labels: dict[str, list[Any]]
    values: np.ndarray | None
    influence: np.ndarray | None = None  # Pareto k
    folds: np.ndarray | None = None

    scale = "log"

    @property
    def elpd(self) -> float:
        """The expected log predictive density: the sum of `pointwise`. Larger is better."""
        return float(self.pointwise.sum())

    def summary(self) -> pd.DataFrame:
        """A row for each observation: its `elpd`, its fold or Pareto k, and whether it had refits.
        A k above 0.7 marks one that has much influence on the fit."""
        index: list[str] = []
        for (site, *_), shape, elements in self.parts:
            names = element_labels(site, shape, self.labels[site][: len(shape)])
            index += map(names.__getitem__, elements)
        own = {"pareto_k": self.influence} if self.folds is None else {"fold": self.folds}
        refitted = np.isin(np.arange(len(index)), self.refitted)
        return pd.DataFrame({"elpd": self.pointwise, **own, "refitted": refitted}, index)

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        method = "Leave-one-out" if self.folds is None else f"{self.folds.max() + 1}-fold"
        sites = listed(site for sites, *_ in self.parts for site in sites)
        title = f"{method} cross-validation: {self.pointwise.size:,} observations of {sites}"
        row = {"elpd": f"{self.elpd:.1f}", "se": self.se, "mcse": self.mcse, "p": self.p}
        return pd.DataFrame(row, ["total"]), title, [finding.text for finding in self.findings]

    # The rest is what ArviZ reads.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """ArviZ compares only instances of a class of its own, and `isinstance` asks here. To
        inherit from that would import ArviZ, which takes longer than a small fit."""
        arviz = sys.modules.get("arviz_stats.utils")
        return _joined(CrossValidation, arviz.ELPDData) if arviz else CrossValidation

    @property
    def kind(self) -> str:
        return "loo" if self.folds is None else "loo_kfold"

    @property
    def n_data_points(self) -> int:
        return self.pointwise.size

    @property
    def warning(self) -> bool:
        return bool(self.warnings)

    @property
    def elpd_i(self) -> Any:
        return _by_observation(self.pointwise)

    @property
    def observed(self) -> Any:
        return _by_observation(self.values)

    @property
    def good_k(self) -> float:
        return pareto_limit(self.n_samples)

    @property
    def pareto_k(self) -> Any:
        if self.influence is None:
            return None
        k = self.influence.copy()
        k[self.refitted] = 0  # as ArviZ's own refits have it
        return _by_observation(k)
