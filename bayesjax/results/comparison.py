"""Methods measured against the exact answer, or against NUTS."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding, labelled
from bayesjax.results import plots
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode
from bayesjax.results.result import Result
from bayesjax.results.summary import html_table, text_table
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import select

# In posterior standard deviations. An error of 0.2 in a mean costs a 90% interval under one point
# of coverage. The ends of intervals carry about three times the Monte Carlo error of a mean.
_ESTIMATE, _INTERVAL = 0.2, 0.35
_INITIALS = {"map", "mle", "nuts", "lbfgs", "bfgs", "gd", "sgd"}


def _shortfall(estimates: pd.DataFrame, truth: str) -> str:
    """Why the method that made these estimates is not good enough."""
    errors = estimates[["estimate_error", "interval_error"]].abs()
    worst = (errors / [_ESTIMATE, _INTERVAL]).max(axis=1).idxmax()
    estimate, interval = errors.loc[[worst]].iloc[0]
    if estimate < _ESTIMATE and interval < _INTERVAL:
        return f"it agrees with {truth}, but failed its own checks"
    ends = "" if np.isnan(interval) else f", and an end of its interval by {interval:.2f}"
    return f"its estimate of {worst} is off by {estimate:.2f} posterior standard deviations{ends}"


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The result of `compare`.

    Attributes:
        results: The `Mode` or `Fit` of each method that gave one.
        failures: The message of each method that did not.
        seconds: For each method, its time spent compiling and running.
        sites: The continuous latent sites, which are what is compared.
        reference: What they are measured against, "exact" or "nuts".
    """

    results: Mapping[str, Any]
    failures: Mapping[str, str]
    seconds: Mapping[str, tuple[float, float]]
    sites: list[str]
    reference: str = "nuts"

    @property
    def seed(self) -> int:
        """The seed that reproduces every method."""
        return self.results[self.reference].seed

    @property
    def findings(self) -> list[Finding]:
        """Those of each method."""
        return [f for name, own in self.results.items() for f in labelled(name, own.findings)]

    def with_model(self, model: Any) -> Comparison:
        """This comparison with its model's code given again, as `Fit.with_model` does it."""
        return replace(self, results={k: v.with_model(model) for k, v in self.results.items()})

    def summary(self, *, sites: Collection[str] | None = None) -> pd.DataFrame:
        """The `estimates` of `sites`, by default all."""
        return replace(self, sites=list(select(dict.fromkeys(self.sites), sites))).estimates

    @property
    def estimates(self) -> pd.DataFrame:
        """A row for each element and method: the estimate (mode or mean), its sd or standard
        error, a 90% interval, and how far the estimate and the worse end of the interval are from
        the reference, in posterior standard deviations."""
        tables = {method: self._table(result) for method, result in self.results.items()}
        truth = tables[self.reference]
        turns = self._turns()
        for method in set(tables) - {self.reference}:
            # Two estimates of an angle may lie on either side of its seam.
            apart = np.rint((tables[method]["estimate"] - truth["estimate"]) / turns)
            tables[method][["estimate", "5%", "95%"]] -= np.nan_to_num(turns * apart)[:, None]
            error = (tables[method] - truth).div(truth["sd"].where(truth["sd"] > 1e-14), axis=0)
            tables[method]["estimate_error"] = error["estimate"]
            tables[method]["interval_error"] = error[["5%", "95%"]].abs().max(axis=1)
        joined = pd.concat(tables, names=["method", "parameter"]).swaplevel()
        return joined.iloc[np.arange(len(joined)).reshape(len(tables), -1).T.ravel()]

    def _turns(self) -> np.ndarray:
        """For each row of a table, the length of its circle, or NaN if it is no angle."""
        fit = self.results[self.reference]
        turns = [
            np.broadcast_to(fit.source.periods.get(name, (0, np.nan))[1], draws.shape[2:]).ravel()
            for name, draws in select(fit.draws, self.sites).items()
        ]
        return np.concatenate([[], *turns])

    def _table(self, result: Mode | Fit) -> pd.DataFrame:
        if isinstance(result, Fit):
            table = result.summary(sites=self.sites).rename(columns={"mean": "estimate"})
            return table[["estimate", "sd", "5%", "95%"]].copy()
        table = result.summary(sites=self.sites).rename(columns={"std_error": "sd"})
        half = 1.6448536269514722 * table["sd"]  # the 95% point of a standard normal
        return table.assign(**{"5%": table["estimate"] - half, "95%": table["estimate"] + half})

    @property
    def methods(self) -> pd.DataFrame:
        """A row for each method: its times in seconds, its worst errors, and whether they are
        small enough for it to stand in for the reference."""
        table = pd.DataFrame(self.seconds, index=["compile_s", "run_s"]).T
        errors = self.estimates.reindex(columns=["estimate_error", "interval_error"])
        table = table.join(errors.abs().groupby("method").max())
        close = (table["estimate_error"] < _ESTIMATE) & (table["interval_error"] < _INTERVAL)
        sound = np.array([m in self.results and not self.results[m].warnings for m in table.index])
        return table.assign(good_enough=(close | (table.index == self.reference)) & sound)

    @property
    def verdict(self) -> str:
        """Whether the cheap answers were good enough, in words."""
        methods, estimates = self.methods, self.estimates
        if self.reference == "nuts" and (warnings := self.results["nuts"].warnings):
            opening = "NUTS failed its checks, so nothing can be judged against it."
            return " ".join([opening, *warnings])
        sentences = []
        truth = "NUTS" if self.reference == "nuts" else "the exact answer"
        for method in (method for method in self.seconds if method != self.reference):
            name = method.upper() if method in _INITIALS else method.capitalize()
            if method in self.failures:
                sentences.append(f"{name} gave no answer. {self.failures[method]}")
            elif methods.loc[method, "good_enough"]:
                sentences.append(f"{name} is good enough: it agrees with {truth}.")
            else:
                reason = _shortfall(estimates.xs(method, level="method"), truth)
                sentences.append(f"{name} is not good enough: {reason}.")
                sentences += self.results[method].warnings
        return "\n".join(sentences)

    def plot(self, *, sites: Collection[str] | None = None) -> plots.Figure:
        """Each method's marginals over the reference's, and its time against its worst error."""
        truth = self.results[self.reference]
        found = plots.elements(truth.unwrapped_draws(self.sites), truth.labels, sites)
        return plots.comparison(found, self.results, self.methods, self.reference)

    def _display(self, render: Any) -> list[str]:
        estimates = self.estimates
        estimates.index = [f"{parameter}  {method}" for parameter, method in estimates.index]
        return [
            render(estimates.astype(object).where(estimates.notna(), ""), "Estimates"),
            render(self.methods.astype(object).fillna(""), "Methods", self.verdict.splitlines()),
        ]

    def __repr__(self) -> str:
        return "\n\n".join(self._display(text_table))

    def _repr_html_(self) -> str:
        return "".join(self._display(html_table))
