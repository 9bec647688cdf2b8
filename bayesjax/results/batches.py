"""The results of fitting many data sets. Every array has a leading axis over them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from bayesjax.core.findings import Finding
from bayesjax.posterior.bound import Labels
from bayesjax.results.convergence import unwrapped
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed, element_labels
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import select

type Arrays = dict[str, np.ndarray]
_SHOWN = 8  # columns, and messages


@dataclass(frozen=True, eq=False, repr=False)
class _Batched(Result, Displayed):
    status: np.ndarray
    messages: dict[int, str]
    findings: list[Finding]
    seed: int
    labels: Labels
    method: str

    def __len__(self) -> int:
        return len(self.status)

    @property
    def ok(self) -> np.ndarray:
        """Which data sets were fitted and passed every check."""
        return self.status == "ok"

    @property
    def warnings(self) -> list[str]:
        """The `messages`, each with the index of its data set."""
        return [f"{index}: {text}" for index, text in self.messages.items()]

    def _announcement(self) -> list[str]:
        if not self.messages:
            return []
        failed = np.flatnonzero(self.status == "failed")
        index = failed[0] if failed.size else min(self.messages)
        return [
            f"Of {len(self):,} data sets, {failed.size:,} failed and "
            f"{len(self.messages) - failed.size:,} drew warnings; see `status` and `messages`. "
            f"Data set {index}: {self.messages[index]}"
        ]

    def _estimates(self, sites: Collection[str] | None) -> Arrays:
        raise NotImplementedError

    def _names(self, site: str, shape: tuple[int, ...]) -> list[str]:
        """An axis along which the data sets differ in length has no labels."""
        given = zip(self.labels.get(site, ()), shape)
        return element_labels(site, shape, [a if len(a or ()) == n else None for a, n in given])

    def summary(self, *, sites: Collection[str] | None = None) -> pd.DataFrame:
        """A row for each data set: its status, and the mode or posterior mean of each element of
        `sites`, by default all."""
        estimates = self._estimates(sites)
        labels = [text for name, a in estimates.items() for text in self._names(name, a.shape[1:])]
        columns = [array.reshape(len(self), -1) for array in estimates.values()]
        sites = pd.DataFrame(np.hstack([np.zeros((len(self), 0)), *columns]), columns=labels)
        return pd.concat([pd.DataFrame({"status": self.status}), sites], axis=1)

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        words, counts = np.unique(self.status, return_counts=True)
        tally = ", ".join(f"{count:,} {word}" for word, count in zip(words, counts))
        table = self.summary().iloc[:, : 1 + _SHOWN]
        return table, f"{len(self):,} data sets: {tally}", self.warnings[:_SHOWN]


@dataclass(frozen=True, eq=False, repr=False)
class BatchMode(_Batched):
    """The modes of a batch. Values are NaN for a failed data set, and past the end of a short one.

    Attributes:
        status: For each data set, "ok", "warned" or "failed".
        messages: By index, what went wrong with each of the others.
        findings: Those of every data set, with its index as the number "data_set".
        params, standard_errors, log_density: As in a `Mode`, by data set.
    """

    params: Arrays
    standard_errors: Arrays
    log_density: np.ndarray

    def _estimates(self, sites: Collection[str] | None) -> Arrays:
        return select(self.params, sites)


@dataclass(frozen=True, eq=False, repr=False)
class BatchFit(_Batched):
    """Draws for a batch. Values are NaN for a failed data set, and past the end of a short one.

    Attributes:
        status, messages, findings: As in a `BatchMode`.
        draws: Each latent and deterministic site, as (data set, chain, draw, ...).
        checks: By data set, "pareto_k" for Laplace; "max_r_hat", "min_ess" and "divergences" for
            NUTS.
    """

    draws: Arrays
    checks: Arrays
    periods: dict[str, tuple[np.ndarray, np.ndarray]] | None = None  # of the sites that are angles

    def _estimates(self, sites: Collection[str] | None) -> Arrays:
        by_chain = {name: np.moveaxis(a, 0, 2) for name, a in select(self.draws, sites).items()}
        draws = unwrapped(by_chain, self.periods or {})
        return {name: array.mean(axis=(0, 1)) for name, array in draws.items()}
