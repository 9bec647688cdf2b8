"""The result of a search for every mode."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding
from bayesjax.results.mode import Mode
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed, site_labels
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import select

_SHOWN = 12  # columns of parameters


@dataclass(frozen=True, eq=False, repr=False)
class Modes(Result, Displayed, Sequence[Mode]):
    """A sequence of distinct modes, the heaviest first.

    Attributes:
        masses: The share of the posterior around each, by Laplace's method.
        solutions: A number for each. Modes that share one are the same fit under other labels or
            signs.
        findings: What the checks found wrong.
    """

    modes: list[Mode]
    masses: np.ndarray
    solutions: np.ndarray
    findings: list[Finding]
    sites: list[str]

    def __getitem__(self, index: Any) -> Any:
        return self.modes[index]

    def __len__(self) -> int:
        return len(self.modes)

    @property
    def seed(self) -> int:
        """The seed that reproduces the search."""
        return self.modes[0].seed

    @property
    def label_switching(self) -> bool:
        """Whether any modes share a solution."""
        return len(set(self.solutions)) < len(self)

    def with_model(self, model: Any) -> Modes:
        """These modes with their model's code given again, as `Fit.with_model` does it."""
        return replace(self, modes=[mode.with_model(model) for mode in self.modes])

    def summary(self) -> pd.DataFrame:
        """A row for each mode: its mass, log density and solution, and the latent sites there."""
        params = [select(mode.params, self.sites) for mode in self.modes]
        values = [np.concatenate([*map(np.ravel, own.values())]) for own in params]
        sites = pd.DataFrame(values, columns=site_labels(params[0], self.modes[0].labels))
        heights = [mode.log_density for mode in self.modes]
        columns = {"mass": self.masses, "log_density": heights, "solution": self.solutions}
        return pd.concat([pd.DataFrame(columns), sites], axis=1)

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        advice = "Modes of one solution differ only by label switching. Order the parameters."
        notes = [*self.warnings, advice] if self.label_switching else self.warnings
        title = f"{len(self)} mode{'s' * (len(self) > 1)} from {self.modes[0].starts} starts"
        return self.summary().iloc[:, : 3 + _SHOWN], title, notes
