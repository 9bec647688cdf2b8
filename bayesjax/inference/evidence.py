"""The marginal likelihood by each method, and whether two can be compared."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesjax.approximate import nested
from bayesjax.approximate.normaliser import Estimate, by_bridge, by_importance
from bayesjax.core import policy
from bayesjax.core.findings import warning, warnings_in
from bayesjax.frontend.sites import Role
from bayesjax.graph.evaluate import value_of
from bayesjax.inference.modes import FoundModes, all_modes
from bayesjax.inference.multimodality import REAL_MASS
from bayesjax.inference.nuts import nuts, resumed
from bayesjax.inference.variational import variational
from bayesjax.mcmc.warmup import Settings
from bayesjax.optimize.outcome import Verdict, log_densities
from bayesjax.posterior.target import ModelTarget, SiteTarget
from bayesjax.prediction.drawing import from_prior
from bayesjax.results.convergence import series_ess
from bayesjax.results.evidence import Evidence
from bayesjax.results.fit import Fit
from bayesjax.runtime.errors import ConvergenceError, DataError, Error, ModelError, warn
from bayesjax.runtime.options import Stream, stream

METHODS = ("auto", "exact", "laplace", "importance", "bridge", "nested", "elbo")
_DRAWS = (2000, 100_000)  # the fewest and the most that importance sampling may take
_PRECISE, _ROUGH = 0.02, 0.2  # errors at which `auto` stops, and past which any method warns
_NESTED = 30  # coordinates, past which `auto` does not try nested sampling


class _Methods:
    """Each method gives an `Estimate`, and they share their searches."""

    def __init__(self, target: SiteTarget, fit: Fit | None, seed: int) -> None:
        self.target, self.fit, self.seed = target, fit, seed
        self.rng = np.random.default_rng(stream(seed, Stream.EVIDENCE))

    @cached_property
    def _modes(self) -> FoundModes:
        return all_modes(self.target, self.seed)

    def exact(self) -> Estimate:
        value = self.target.model.solve()[0]
        return Estimate(value, 1e-12 * (1000 + abs(value)))  # rounding

    def importance(self) -> Estimate:
        space = self._modes.target
        most = policy.evaluations(space.density, 2, *_DRAWS)
        found = by_importance(self.rng, self._modes.estimator(self.rng), self._modes.proposal, most)
        doubts = [found.doubt, *warnings_in(self._modes.findings)]
        return found._replace(doubt=" ".join(filter(None, doubts)))

    def laplace(self) -> Estimate:
        """Its error is its distance from an estimate by importance sampling."""
        value, check = float(logsumexp(self._modes.log_masses)), self.importance()
        doubt = check.doubt and f"importance sampling could not check it, since {check.doubt}"
        if self._modes.modes[0].verdict is not Verdict.MODE:
            doubt = "the mode is on a kink or a wall, where the Hessian does not give the spread"
        return Estimate(value, float(np.hypot(value - check.value, check.error)), doubt)

    def bridge(self) -> Estimate:
        fit = self.fit
        if fit is None or fit.sampler is None or fit.integrated:
            fit = nuts(ModelTarget(self.target.model), self.seed, Settings())
        _, chains, samples = resumed(fit)
        if samples.positions.shape[1] < 40:
            raise Error("Bridge sampling needs at least 40 draws of each chain. Run more.")
        found = by_bridge(
            self.rng, lambda positions: (chains.evaluate(positions).log_density,),
            (samples.positions, samples.stats.log_density), samples.tuning.metric,
            series_ess,
        )  # fmt: skip
        doubts = warnings_in(f for f in fit.findings if f.code != "no_observations")
        if not doubts and "_modes" in vars(self):
            masses = self._modes.log_masses
            if np.exp(masses[1:] - masses[0]).sum() > REAL_MASS:
                doubts = ["The posterior has several modes, which they may not weigh rightly."]
        doubt = f"its chains are in doubt. {' '.join(doubts)}" if doubts else found.doubt
        return found._replace(doubt=doubt)

    def nested(self) -> Estimate:
        whole, needed = self.target.model, nested.RUNS * nested.LIVE
        whole.require_continuous()
        prior, likelihood = whole.compilation.apart()
        for count in (needed, 10 * needed, 100 * needed):
            sites = [site.name for site in whole.trace.latents]
            draws = from_prior(whole, count, stream(self.seed, Stream.PREDICT), sites)
            starts = whole.positions_of(draws)[0]
            # Points with no likelihood are a plateau, which only counting can measure.
            alive = np.isfinite(log_densities(likelihood, starts) + starts.sum(axis=1))
            if alive.sum() >= needed:
                found = nested.by_nesting(self.rng, prior, likelihood, starts[alive][:needed])
                share = alive.mean()
                error = np.sqrt(found.error**2 + (1 - share) / alive.sum())
                return Estimate(found.value + float(np.log(share)), float(error), found.doubt)
        raise ConvergenceError(
            "The data are impossible under 99% of the prior, so nested sampling cannot start. Use "
            "method='importance' or 'bridge'."
        )

    def elbo(self) -> Estimate:
        fit = self.fit
        if fit is None or fit.log_ratios is None or not fit.method.endswith("variational"):
            fit = variational(self.target, self.seed)
        ratios = fit.log_ratios
        assert ratios is not None
        if not np.isfinite(ratios).all():
            return Estimate(-np.inf, 0.0, "the Gaussian reaches where the density is zero")
        return Estimate(float(ratios.mean()), float(ratios.std() / ratios.size**0.5))

    def auto(self) -> tuple[str, Estimate]:
        """The first method that is precise and passes its checks, or else the best there is."""
        model, found = self.target.model, dict[str, Estimate]()
        small = model.layout.size <= _NESTED and model.definition.start is None
        for method in ["exact", "importance", "bridge", *["nested"] * small]:
            if method == "nested" and any(not e.doubt and e.error < _ROUGH for e in found.values()):
                break
            try:
                found[method] = getattr(self, method)()
            except (ModelError, ConvergenceError):
                if not model.trace.latents or (method == "bridge" and not found):
                    raise
            if method in found and not found[method].doubt and found[method].error < _PRECISE:
                break
        return min(found.items(), key=lambda item: (bool(item[1].doubt), item[1].error))


def _digest(array: np.ndarray) -> str:
    return hashlib.blake2b((array + 0.0).tobytes(), digest_size=16).hexdigest()


def _observations(target: SiteTarget) -> dict[str, Any]:
    """Digests of the observed values with their weights, by site and in any order; how many are
    counts, and out of how many trials; and the sites that hide theirs."""
    parts, hidden, counts, trials = [], [], 0, 0.0
    for term in target.model.trace.terms:
        if term.role is Role.LIKELIHOOD and term.name not in target.model.observed:
            hidden.append(term.name)
        elif term.role is Role.LIKELIHOOD:
            values, weights = target.model.observed[term.name], np.ones(term.elements.shape)
            for node in (term.mask, term.scale):
                weights = weights * (1 if node is None or node.varies else value_of(node))
            if (total := term.arguments.get("total_count")) and not total.varies:
                trials += np.sum(np.where(weights > 0, value_of(total), 0))
            events = (1,) * max(values.ndim - weights.ndim, 0)
            values, weights = np.broadcast_arrays(values, weights.reshape(weights.shape + events))
            parts.append(values[weights > 0] + 1j * weights[weights > 0])
            supports = [c.constraint.is_discrete for c in term.conditions if c.parameter is None]
            counts += len(parts[-1]) * (supports[0] if supports else np.nan)
            if (censored := term.arguments.get("censored")) and not censored.varies:
                counts += np.sum((weights > 0) & (value_of(censored) != 0))
    return {
        "sizes": sorted(map(len, parts)), "by site": sorted(map(_digest, parts)),
        "pooled": _digest(np.sort(np.concatenate([np.zeros(0, complex), *parts]))),
        "counts": float(counts), "trials": float(trials), "hidden": hidden,
    }  # fmt: skip


def evidence(target: SiteTarget, seed: int, method: str, fit: Fit | None = None) -> Evidence:
    """A `fit` of the target lends its draws."""
    target.model.require_proper()
    methods = _Methods(target, fit, seed)
    method, found = methods.auto() if method == "auto" else (method, getattr(methods, method)())
    findings = target.model.findings
    other = "Try method='auto'" if method in ("laplace", "elbo") else "Try another `method`"
    if found.doubt:
        doubt = found.doubt.rstrip(".")
        text = f"The {method} estimate of the evidence cannot be trusted: {doubt}. {other}."
        findings.append(warning("unreliable_evidence", text))
    elif found.error > _ROUGH:
        text = f"The {method} estimate of the log evidence has an error of {found.error:.2g}."
        findings.append(warning("imprecise_evidence", f"{text} {other}.", error=found.error))
    name, observations = target.model.name, _observations(target)
    return Evidence(found.value, found.error, method, seed, findings, name, observations)


def require_comparable(found: Mapping[str, Evidence]) -> None:
    (name, first), *others = found.items()
    for other, own in found.items():
        if own.is_bound:
            raise Error(f"The evidence of {other} is only a lower bound. Use another `method`.")
        for site in own.observations["hidden"]:
            warn(
                f"Site '{site}' of {other} hides its observations, so check that the models share "
                "them."
            )
    for other, own in others:
        left, right = first.observations, own.observations
        # The same observations may be dealt out to the sites differently.
        key = "by site" if left["sizes"] == right["sizes"] else "pooled"
        if left["hidden"] or right["hidden"]:
            continue
        if left[key] != right[key] or 0 != left["trials"] != right["trials"] != 0:
            raise DataError(
                f"{name} and {other} were fitted to different observations, so their evidence "
                "cannot be compared. Give both the same rows in the same order, on the same scale: "
                "model a logarithm with LogNormal, say, and not by transforming the data."
            )
        if abs(left["counts"] - right["counts"]) > 0:
            raise DataError(
                f"One of {name} and {other} gives the observations a probability, and the other a "
                "density, whose size depends on the units. Make both discrete or both continuous, "
                "and censor the same rows."
            )
