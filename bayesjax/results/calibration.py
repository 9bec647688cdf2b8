"""The result of simulation-based calibration."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from bayesjax.core.findings import Finding, warning
from bayesjax.posterior.bound import Labels
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed, site_labels
from bayesjax.runtime.lazy import pd

RANKS = 100
_BINS = 10
_FALSE_ALARM = 0.001  # over all the elements together


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Result, Displayed):
    """The ranks of true values among the draws that were fitted to their simulated data.

    Attributes:
        ranks: For each latent site, the rank among 99 draws, by fitted simulation.
        status, messages: Of each simulation's fit, as in a `BatchFit`.
    """

    ranks: dict[str, np.ndarray]
    status: np.ndarray
    messages: dict[int, str]
    method: str
    seed: int
    labels: Labels

    def summary(self) -> pd.DataFrame:
        """A row for each element: the mean rank as a share, how often the 90% interval held the
        truth, and the p-value of a chi-squared test that the ranks are uniform."""
        ranks = np.hstack([array.reshape(len(array), -1) for array in self.ranks.values()])
        labels = site_labels({name: array[0] for name, array in self.ranks.items()}, self.labels)
        counts = np.sum(ranks[..., None] * _BINS // RANKS == np.arange(_BINS), axis=0)
        expected = len(ranks) / _BINS
        columns = {
            "mean_rank": (ranks.mean(axis=0) + 0.5) / RANKS,
            "coverage_90%": np.mean((ranks >= 0.05 * RANKS) & (ranks < 0.95 * RANKS), axis=0),
            "p_value": chdtrc(_BINS - 1, np.sum((counts - expected) ** 2, axis=1) / expected),
        }
        return pd.DataFrame(columns, labels)

    @property
    def findings(self) -> list[Finding]:
        """What the ranks, or the share of failed fits, show to be wrong."""
        tests, failed = self.summary()["p_value"], np.flatnonzero(self.status == "failed")
        found = []
        if tests.min() < _FALSE_ALARM / len(tests):
            text = (
                f"The ranks of '{tests.idxmin()}' are not uniform (p = {tests.min():.1g}), so "
                f"{self.method} does not recover this model's posterior."
            )
            sites = [name for name, array in self.ranks.items() for _ in array[0].flat]
            found.append(warning("ranks_not_uniform", text, [sites[tests.argmin()]], p=tests.min()))
        if len(failed) > 0.01 * len(self.status):
            text = (
                f"{len(failed)} simulations could not be fitted, which biases the ranks. Narrow "
                f"the priors. The first: {self.messages[failed[0]]}"
            )
            found.append(warning("simulations_failed", text, failed=len(failed)))
        return found

    @property
    def passed(self) -> bool:
        """Whether there are no `warnings`."""
        return not self.warnings

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        doubtful = np.sum(self.status != "ok")
        title = f"Calibration of {self.method}: {len(self.status)} fits, {doubtful} with messages"
        return self.summary(), title, self.warnings
