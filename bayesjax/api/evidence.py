"""`evidence` and `bayes_factor`."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bayesjax import prediction
from bayesjax.api.exact import solve
from bayesjax.api.find_modes import Atlas, atlas
from bayesjax.api.nuts import CHAINS, DRAWS, REAL_MASS, quiet_nuts, resumed
from bayesjax.api.variational import quiet_variational
from bayesjax.approximate import nested
from bayesjax.approximate.normaliser import Estimate, by_bridge, by_importance
from bayesjax.errors import ConvergenceError, DataError, Error, ModelError, warn
from bayesjax.execution import serial_blas
from bayesjax.frontend.sites import Role
from bayesjax.graph.evaluate import value_of
from bayesjax.mcmc.sampler import Settings
from bayesjax.optimize.outcome import Verdict, log_densities
from bayesjax.options import Stream, checked_names, require_choice, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.convergence import ess_mean
from bayesjax.results.evidence import BayesFactor, Evidence
from bayesjax.results.fit import Fit
from bayesjax.storage.records import Detached

METHODS = ("auto", "exact", "laplace", "importance", "bridge", "nested", "elbo")
_DRAWS = (2000, 100_000)  # the fewest and the most that importance sampling may take
_WORK = 4e9  # array elements that they may touch, within those limits
_PRECISE, _ROUGH = 0.02, 0.2  # errors at which `auto` stops, and past which any method warns
_NESTED = 30  # coordinates, past which `auto` does not try nested sampling


class _Estimator:
    """Each method gives an `Estimate`, and they share their searches."""

    def __init__(self, posterior: Posterior, fit: Fit | None, seed: int) -> None:
        self.posterior, self.fit, self.seed = posterior, fit, seed
        self.rng = np.random.default_rng(stream(seed, Stream.EVIDENCE))

    @cached_property
    def _atlas(self) -> Atlas:
        return atlas(self.posterior, self.seed)

    def exact(self) -> Estimate:
        value = solve(self.posterior._whole)[0]
        return Estimate(value, 1e-12 * (1000 + abs(value)))  # rounding

    def importance(self) -> Estimate:
        space = self._atlas.posterior
        most = int(np.clip(_WORK / (space._density.traits.work + 1), *_DRAWS))
        found = by_importance(self.rng, self._atlas.target(self.rng), self._atlas.proposal, most)
        return found._replace(doubt=" ".join(filter(None, [found.doubt, *self._atlas.doubts])))

    def laplace(self) -> Estimate:
        """Its error is its distance from an estimate by importance sampling."""
        value, check = float(logsumexp(self._atlas.log_masses)), self.importance()
        doubt = check.doubt and f"importance sampling could not check it, since {check.doubt}"
        if self._atlas.modes[0].verdict is not Verdict.MODE:
            doubt = "the mode is on a kink or a wall, where the Hessian does not give the spread"
        return Estimate(value, float(np.hypot(value - check.value, check.error)), doubt)

    def bridge(self) -> Estimate:
        fit = self.fit
        if fit is None or fit._state is None or fit.integrated:
            fit = quiet_nuts(self.posterior._whole, self.seed, CHAINS, Settings(DRAWS), None, None)
        _, chains, samples = resumed(fit)
        if samples.positions.shape[1] < 40:
            raise Error("Bridge sampling needs at least 40 draws of each chain. Run more.")
        found = by_bridge(
            self.rng, lambda positions: chains.evaluate(positions).log_density,
            (samples.positions, samples.stats.log_density), samples.tuning.metric,
            lambda series: float(np.nan_to_num(ess_mean(series[..., None])[0], nan=series.size)),
        )  # fmt: skip
        doubts = [text for text in fit.warnings if text not in self.posterior._doubts]
        if (
            "_atlas" in vars(self)
            and np.exp(self._atlas.log_masses[1:] - self._atlas.log_masses[0]).sum() > REAL_MASS
        ):
            doubts = doubts or [
                "The posterior has several modes, which they may not weigh rightly."
            ]
        return (
            found._replace(doubt=f"its chains are in doubt. {' '.join(doubts)}")
            if doubts
            else found
        )

    def nested(self) -> Estimate:
        whole, needed = self.posterior._whole, nested.RUNS * nested.LIVE
        whole._density  # noqa: B018  (refuses a model with nothing continuous)
        prior, likelihood = whole._compilation.apart()
        for count in (needed, 10 * needed, 100 * needed):
            sites = [site.name for site in whole._trace.latents]
            draws = prediction.from_prior(whole, count, stream(self.seed, Stream.PREDICT), sites)
            starts = whole._positions_of(draws)[0]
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
        if fit is None or not fit.method.endswith("variational"):
            fit = quiet_variational(self.posterior, self.seed)
        ratios = fit._log_ratios
        assert ratios is not None
        if not np.isfinite(ratios).all():
            return Estimate(-np.inf, 0.0, "the Gaussian reaches where the density is zero")
        return Estimate(float(ratios.mean()), float(ratios.std() / ratios.size**0.5))

    def auto(self) -> tuple[str, Estimate]:
        """The first method that is precise and passes its checks, or else the best there is."""
        found: dict[str, Estimate] = {}
        small = (
            self.posterior._whole._layout.size <= _NESTED
            and self.posterior._definition.start is None
        )
        for method in ["exact", "importance", "bridge", *["nested"] * small]:
            if method == "nested" and any(not e.doubt and e.error < _ROUGH for e in found.values()):
                break
            try:
                found[method] = getattr(self, method)()
            except (ModelError, ConvergenceError):
                if not self.posterior._trace.latents or (method == "bridge" and not found):
                    raise
            if method in found and not found[method].doubt and found[method].error < _PRECISE:
                break
        return min(found.items(), key=lambda item: (bool(item[1].doubt), item[1].error))


def _digest(array: np.ndarray) -> str:
    return hashlib.blake2b((array + 0.0).tobytes(), digest_size=16).hexdigest()


def _observations(posterior: Posterior) -> dict[str, Any]:
    """Digests of the observed values with their weights, by site and in any order; how many are
    counts, and out of how many trials; and the sites that hide theirs."""
    parts, hidden, counts, trials = [], [], 0, 0.0
    for term in posterior._trace.terms:
        if term.role is Role.LIKELIHOOD and term.name not in posterior._observed:
            hidden.append(term.name)
        elif term.role is Role.LIKELIHOOD:
            values, weights = posterior._observed[term.name], np.ones(term.elements.shape)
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


def _evidence(source: Posterior | Fit, method: str, seed: int) -> Evidence:
    if isinstance(source, Detached):
        raise Error(source.problem)
    if not isinstance(source, Posterior | Fit):
        raise Error(
            f"The evidence is of one posterior or its fit, not of a {type(source).__name__}. "
            "Call the model with its data to get one, or take `batch[i]`."
        )
    fit = source if isinstance(source, Fit) else None
    posterior = source._source.get() if isinstance(source, Fit) else source
    require_choice("method", method, METHODS)
    posterior._require_proper()
    estimator = _Estimator(posterior, fit, seed)
    method, found = estimator.auto() if method == "auto" else (method, getattr(estimator, method)())
    warnings = list(posterior._doubts)
    other = "Try method='auto'" if method in ("laplace", "elbo") else "Try another `method`"
    if found.doubt:
        warnings.append(
            f"The {method} estimate of the evidence cannot be trusted: {found.doubt.rstrip('.')}. "
            f"{other}."
        )
    elif found.error > _ROUGH:
        warnings.append(
            f"The {method} estimate of the log evidence has an error of {found.error:.2g}. {other}."
        )
    return Evidence(
        found.value, found.error, method, seed, warnings, posterior._name, _observations(posterior)
    )


@checked_names
@serial_blas
def evidence(
    posterior: Posterior | Fit, *, method: str = "auto", seed: int | None = None
) -> Evidence:
    """The log marginal likelihood of a posterior, or of the one behind a fit, with its error.

    Args:
        method: "exact", "laplace", "importance", "bridge", "nested", or "elbo" for a lower bound.
            "auto" tries exact, importance, bridge and nested in turn, until one passes its checks.
            "bridge" reuses the draws of a NUTS fit, and "elbo" those of a variational one.

    Raises `ModelError`, naming the site, if a prior is improper. Warns if the checks fail.

    Example:
        >>> round(bj.evidence(coin([1, 0, 1])).log_evidence, 4)
        -2.4849
    """
    found = _evidence(posterior, method, resolve_seed(seed))
    warn(*found.warnings)
    return found


def _require_comparable(found: Mapping[str, Evidence]) -> None:
    (name, first), *others = found.items()
    for other, own in found.items():
        if own.is_bound:
            raise Error(f"The evidence of {other} is only a lower bound. Use another `method`.")
        for site in own._observations["hidden"]:
            warn(
                f"Site '{site}' of {other} hides its observations, so check that the models share "
                "them."
            )
    for other, own in others:
        left, right = first._observations, own._observations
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


@checked_names
@serial_blas
def bayes_factor(
    *models: Any,
    prior: Any = None,
    method: str = "auto",
    seed: int | None = None,
) -> BayesFactor:
    """Compare two or more models of the same observations by their evidence.

    Args:
        models: Posteriors, fits or results of `evidence`; or one list of those, or one mapping
            from names to them.
        prior: The models' prior probabilities or odds, in order or by name; by default equal.
        method: As in `evidence`.

    Raises `DataError` if the models were fitted to different observations.

    Example:
        >>> bj.bayes_factor(coin([1] * 12), fair([1] * 12)).reading
        'decisive'
    """
    named = models[0] if len(models) == 1 and isinstance(models[0], Mapping) else None
    if len(models) == 1 and isinstance(models[0], list | tuple):
        models = tuple(models[0])
    given = list(named.values() if named else models)
    if hasattr(prior, "keys"):
        if not named or set(prior.keys()) != set(named):
            raise Error("A `prior` by name needs the models as a mapping with the same names.")
        prior = [prior[name] for name in named]
    if len(given) < 2:
        raise Error("A Bayes factor compares two or more models.")
    try:
        odds = np.ones(len(given)) if prior is None else np.array(prior, float).reshape(len(given))
    except (TypeError, ValueError):
        odds = np.zeros(1)
    if not np.all((odds > 0) & np.isfinite(odds)):
        raise Error(f"`prior` must be {len(given)} positive numbers, one for each model.")
    seed = resolve_seed(seed)
    results = [
        m if isinstance(m, Evidence) else _evidence(m, method, seed + i)
        for i, m in enumerate(given)
    ]
    names = [str(name) for name in named] if named else [own._model for own in results]
    if len(set(names)) < len(names):
        names = [f"{name} {index}" for index, name in enumerate(names, 1)]
    result = BayesFactor(dict(zip(names, results)), odds / odds.sum(), seed)
    _require_comparable(result.evidence)
    warn(*result.warnings)
    return result
