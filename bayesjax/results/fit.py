"""The result of every method that gives draws."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesjax.approximate import importance
from bayesjax.conjugacy.reading import Law
from bayesjax.conjugacy.solution import distribution
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding, warning
from bayesjax.core.gaussian import Gaussian
from bayesjax.optimize.outcome import log_densities
from bayesjax.posterior.bound import Labels
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.validation import target_of
from bayesjax.prediction.drawing import Draws, in_closed_form
from bayesjax.prediction.likelihood import log_likelihood
from bayesjax.results import groups, plots, predictive_plot
from bayesjax.results.convergence import unwrapped
from bayesjax.results.diagnostics import Diagnostics, check_chains, diagnose
from bayesjax.results.external import check_density, checked_positions
from bayesjax.results.mode import Mode, require_dense
from bayesjax.results.predictions import Predictor
from bayesjax.results.result import announced
from bayesjax.results.storage import Source, WithModel
from bayesjax.results.summary import Displayed, summarise
from bayesjax.runtime.errors import Error, ModelError, warn
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import (
    Stream,
    checked_names,
    require_count,
    require_names,
    resolve_seed,
    select,
    stream,
)

_SHOWN = 200  # elements of a site, past which a display leaves it out rather than summarise it


@dataclass(frozen=True, eq=False, repr=False)
class Fit(WithModel, Displayed):
    """Draws from a posterior, or from an approximation to it.

    Attributes:
        draws: Each latent and deterministic site, on the declared scale, as (chain, draw, ...).
        method: Such as "nuts", "laplace", "marginal laplace", "corrected laplace" or "exact".
        seed: The seed that reproduces the fit.
        findings: What the checks found wrong, and what the method decided.
        positions: The draws in the unconstrained coordinates of all continuous latent sites.
        mode: The mode of the unconstrained density that the method used, if any.
        diagnostics: For Markov chains, the results of their checks.
        sample_stats: For those, statistics of each transition under ArviZ's names.
        pareto_k: For approximations, the tail index of the importance ratios; above 0.7 is bad.
        integrated: The sites that were integrated out by Laplace's method, and drawn afterwards.
    """

    draws: Draws
    method: str
    seed: int
    findings: list[Finding]
    positions: np.ndarray
    labels: Labels
    source: Source
    mode: Mode | None = None
    diagnostics: Diagnostics | None = None
    sample_stats: Draws = field(default_factory=dict)
    pareto_k: float | None = None
    log_ratios: np.ndarray | None = None  # of the first draws, or of all
    integrated: tuple[str, ...] = ()
    sampler: dict[str, Any] | None = None  # from which NUTS can go on
    laws: dict[str, Law] | None = None
    evidence: float | str = ""  # or why there is none

    @classmethod
    @serial_blas
    def from_positions(
        cls, posterior: Posterior, positions: Any, *, method: str = "external", seed: int = 0
    ) -> Fit:
        """A checked fit from another algorithm's draws of `posterior.target()`, shaped (chain,
        draw, coordinate). `method` names that algorithm, and `seed` is for predictions and for
        sites that were summed or integrated out.

        Warns if R-hat or the effective sample size fails, or if the gradient at the draws shows
        that they do not follow the posterior.
        """
        target, seed = target_of(posterior), resolve_seed(seed)
        if not isinstance(method, str):
            raise Error(f"`method` must be the name of the algorithm, not {method!r}.")
        model, own = target.model, checked_positions(target, positions)
        model.require_priors()
        model.require_room(own.shape[0] * own.shape[1])
        rng = np.random.default_rng(stream(seed, Stream.EFFECTS))
        rows = own.reshape(-1, target.size)
        values, lifted = log_densities(target.density, rows), target.lift(own, rng)
        draws = model.draws_at(lifted, stream(seed, Stream.DISCRETE))
        diagnostics = diagnose(model, draws, start="not recorded")
        findings = [
            *model.findings, *check_chains(diagnostics, *own.shape[:2]),
            *check_density(target, own, values, diagnostics.min_ess),
            *target.check_draws(rows, rng),
        ]  # fmt: skip
        fit = cls(
            draws, method, seed, findings, lifted, model.labels, Source(target), None, diagnostics,
            {"lp": values.reshape(own.shape[:2])}, integrated=target.integrated,
        )  # fmt: skip
        return announced(fit)

    def _exact_laws(self, what: str) -> dict[str, Law]:
        if self.laws is None:
            raise Error(f"{what} belongs to an exact fit, and this is a fit by {self.method}.")
        return self.laws

    @cached_property
    def distributions(self) -> dict[str, Any]:
        """For an exact fit, each latent site's marginal posterior, as a NumPyro distribution."""
        laws = self._exact_laws("`distributions`")
        return {name: distribution(law) for name, law in laws.items()}

    @property
    def log_evidence(self) -> float:
        """For an exact fit, the log marginal likelihood. For others, call `bj.evidence(fit)`."""
        self._exact_laws("`log_evidence`, unlike `bj.evidence(fit)`,")
        if isinstance(self.evidence, str):
            raise ModelError(self.evidence)
        return self.evidence

    @serial_blas
    def predictive(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """For an exact fit, the predictive distribution of each element of each observed site, as
        NumPyro distributions. It takes arguments as `predict` does."""
        self._exact_laws("`predictive`")
        return in_closed_form(self.source.get().model, (args, kwargs), self.draws)

    def _typical_positions(self) -> np.ndarray:
        chains, length, _ = self.positions.shape
        return self.positions[[0, chains // 2, -1], [0, length // 2, -1]]

    def _state(self) -> dict[str, Any]:
        return {k: v for k, v in super()._state().items() if k != "distributions"}

    def unwrapped_draws(self, sites: Collection[str] | None = None) -> Draws:
        """The draws of `sites`, with those of an angle kept together across its seam."""
        return unwrapped(select(self.draws, sites), self.source.periods)

    def _laplace_mode(self, what: str) -> Any:
        """None for a fit whose effects multiply, which is not built around a mode."""
        if self.pareto_k is None:
            raise Error(
                f"{what} belongs to a Laplace or variational fit, and this is a fit by "
                f"{self.method}."
            )
        return self.mode

    @property
    def covariance(self) -> np.ndarray:
        """For Laplace, the inverse of minus the Hessian, ordered as `posterior.coordinates`. For
        the other approximations, the covariance of the draws."""
        mode = self._laplace_mode("`covariance`")
        if self.method != "laplace":
            target = self.source.get()
            require_dense(target.layout.size)
            kept = ~target.model.layout.coordinates_of(target.integrated)
            return np.atleast_2d(np.cov(self.positions[0][:, kept], rowvar=False))
        return mode.factor @ mode.factor.T

    @property
    def standard_errors(self) -> Draws:
        """For Laplace, standard errors on the declared scale, by the delta method. For the other
        approximations, the standard deviations of the draws."""
        mode = self._laplace_mode("`standard_errors`")
        if self.method == "laplace":
            return mode.standard_errors
        return {name: np.asarray(a.std(axis=(0, 1))) for name, a in self.unwrapped_draws().items()}

    @serial_blas
    def corrected(self) -> Fit:
        """For an approximation, the draws resampled by Pareto-smoothed importance weights.

        This removes the error of the Gaussian if the weights are reliable and the draws reach all
        of the posterior, and warns otherwise.
        """
        mode = self._laplace_mode("`corrected()`")
        if self.log_ratios is None:
            raise Error("This fit is already corrected.")
        ratios, points = self.log_ratios, self.positions[0]
        if len(ratios) < len(points):
            target, gaussian = self.source.get(), Gaussian(mode.position, Dense(mode.factor))
            density = target.density.around(target.layout.centres(mode.position))
            logs = gaussian.log_density(points), log_densities(density, points)
            ratios = importance.Sample(points, *logs).log_ratios
        weights = importance.weigh(ratios)
        rng = np.random.default_rng(stream(self.seed, Stream.RESAMPLE))
        chosen = importance.resample(rng, weights.weights, len(ratios))
        findings = list(mode.findings if mode else self.source.get().model.findings)
        if not weights.reliable or any(f.code == "long_tail" for f in self.findings):
            k, size = weights.pareto_k, weights.effective_size
            text = (
                f"The importance correction cannot be trusted (Pareto k {k:.2f}, {size:.0f} "
                "effective draws). Run `bj.nuts(posterior)` instead."
            )
            findings.append(warning("unreliable_correction", text, pareto_k=k, ess=size))
            warn(text)
        return replace(
            self, draws={name: array[:, chosen] for name, array in self.draws.items()},
            method=f"corrected {self.method.removeprefix('marginal ')}",
            findings=findings, pareto_k=weights.pareto_k,
            positions=self.positions[:, chosen], log_ratios=None,
        )  # fmt: skip

    @checked_names
    def summary(
        self, *, prob: float = 0.9, interval: str = "eti", sites: Collection[str] | None = None
    ) -> pd.DataFrame:
        """A row for each element of `sites`, by default all: mean, sd, median and a credible
        interval of mass `prob`, equal-tailed ("eti") or of highest density ("hdi"). Chains add the
        Monte Carlo error of the mean, effective sample sizes and R-hat."""
        draws = self.unwrapped_draws(sites)
        mcmc, nests = self.diagnostics is not None, getattr(self.diagnostics, "superchains", 0)
        return summarise(
            draws, prob=prob, interval=interval, labels=self.labels, mcmc=mcmc, superchains=nests
        )

    def predict(self, /, *args: Any, **kwargs: Any) -> Draws:
        """Call the model with these arguments at each draw, drawing observed sites afresh.

        An omitted setting keeps its training value, and what the model computes from all its rows,
        such as a mean, keeps its fitted value. Where that cannot be done, this raises `DataError`.
        With no arguments at all, it replicates the training data. Returns the observed and
        deterministic sites as (chain, draw, ...). `predictor` takes options.
        """
        return self.predictor()(*args, **kwargs)

    @checked_names
    def predictor(
        self,
        *,
        seed: int | None = None,
        draws: int | None = None,
        sites: Collection[str] | None = None,
    ) -> Callable[..., Draws]:
        """A `predict` with its own `seed` (by default the fit's), that uses only `draws` evenly
        spaced draws of each chain, or returns only `sites`."""
        seed = self.seed if seed is None else resolve_seed(seed)
        values = self.draws
        if draws is not None:
            kept = groups.spaced(self.positions.shape[1], require_count("draws", draws))
            values = {name: array[:, kept] for name, array in values.items()}
        sites = None if sites is None else require_names("sites", sites)
        return Predictor(self, values, seed, sites)

    @serial_blas
    def log_likelihood(self, /, *args: Any, **kwargs: Any) -> Draws:
        """The log likelihood of each observation at each draw, by observed site, shaped (chain,
        draw, ...). A masked element has zero.

        With no arguments, these are the training rows. Otherwise the arguments are read as
        `predict` reads them, and must include the new responses. The effect of a new group is
        drawn from its population at each draw.
        """
        model, seed = self.source.get().model, stream(self.seed, Stream.PREDICT)
        return log_likelihood(model, self.draws, self.positions, (args, kwargs), seed)

    def plot_pairs(self, *, sites: Collection[str] | None = None) -> plots.Figure:
        """The draws of each pair of elements of `sites`, which may name single ones, as "b[3]". If
        the fit has a `mode`, curves enclose 50% and 90% of the Laplace approximation there, for
        the sites that are among its coordinates. Divergent transitions are red."""
        draws, bad = self.unwrapped_draws(), self.sample_stats.get("diverging")
        return plots.pairs(plots.elements(draws, self.labels, sites), draws, self._curves(), bad)

    def _curves(self) -> plots.Ellipses | None:
        mode = self.mode
        if mode is None or mode.kind != "interior" or mode.position.size > plots.CONTOURED:
            return None
        try:
            target, factor = mode.source.get(), (self.sampler or {}).get("factor")
            factor = mode.dense_factor() if factor is None else factor
        except Error:  # The draws need no model.
            return None
        return plots.Ellipses(target.layout.constrain, mode.position, factor)

    def plot_predictive(
        self, site: str, x: Any = None, predictions: Draws | None = None
    ) -> plots.Figure:
        """The median and the 50% and 90% intervals of a vector site against `x`: from the result
        of `predict`, or by default for replicated data, with the observations on top.

        `x` holds numbers, dates or labels, or names a column of the data; by default it is the
        site's labels. The intervals are joined into bands only where they are a smooth function of
        `x`. Otherwise each category or row has its own. Counts show their mean."""
        return predictive_plot.figure(self, site, x, predictions)

    def plot_shrinkage(self, site: str, unpooled: Any) -> plots.Figure:
        """For each group of a vector site, how far its posterior lies from an `unpooled` estimate,
        such as the mean of its own data. A Series is matched to the site's labels by its index."""
        draws = plots.vector(self.draws, site)
        return plots.shrinkage(site, draws, unpooled, self.labels.get(site, [None])[0])

    @checked_names
    @serial_blas
    def to_arviz(
        self,
        *,
        predictions: Draws | None = None,
        log_likelihood: bool = True,
        log_prior: bool | str | None = None,
        posterior_predictive: bool | None = None,
        prior: bool | None = None,
        constant_data: bool | None = None,
        masked: bool | None = None,
    ) -> Any:
        """The fit as a `DataTree` for ArviZ: the draws, sample statistics, observed and constant
        data, the pointwise log likelihood, the log prior, replicated data, draws from the prior
        and its predictive, and any `predictions`, which are what `predict` returned.

        False omits a group. None includes it if it can be had, with fewer draws if it is large,
        and warns of what is missing. True gives it whole, or raises. `log_prior="top_level"` has
        only the priors that are no level of a hierarchy, for `az.psense_summary`. The constant data
        are the columns that the model reads; `constant_data=True` adds every other numeric one.

        The log likelihood omits masked elements. So do the data and their replicates, unless
        `masked` is true, as it is by default with `posterior_predictive=True`.
        """
        options = log_likelihood, log_prior, posterior_predictive, prior, constant_data, masked
        return groups.to_arviz(self, groups.Wanted(*options), predictions)

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        chains, length, _ = self.positions.shape
        notes = list(self.warnings)
        if found := self.diagnostics:
            name, stats, note = self.method, self.sample_stats, ""
            if "diverging" in stats:
                name, note = "NUTS", f", {found.divergences} divergences"
            elif "acceptance_rate" in stats:
                name, note = name.title(), f", {stats['acceptance_rate'].mean():.0%} accepted"
            title = f"{name}: {chains} chains of {length} draws{note}"
        elif self.laws is not None:
            title = "Exact: " + ", ".join(f"{site} ~ {law[0]}" for site, law in self.laws.items())
        else:
            title = f"{self.method.title()}: {length} draws, Pareto k {self.pareto_k:.2f}"
        if self.integrated:
            title += f"; {', '.join(self.integrated)} integrated out"
        large = [name for name, array in self.draws.items() if array[0, 0].size > _SHOWN]
        if large:
            notes.insert(0, f"Not shown, but in summary(): {', '.join(large)}.")
        return self.summary(sites=[name for name in self.draws if name not in large]), title, notes
