"""The checks of a Markov chain fit, and their findings in plain words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtri, ndtri

from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.angles import periods
from bayesjax.frontend.sites import Labels, element_name
from bayesjax.posterior.bound import BoundModel
from bayesjax.results.convergence import MIN_DRAWS, convergence, ebfmi, unwrapped
from bayesjax.results.result import Migrating

# The limits of Vehtari et al. (2021) and Betancourt (2016).
_RHAT, _ESS, _EBFMI = 1.01, 400, 0.3
# On short chains, or among many coordinates, noise alone would pass those limits. They then widen
# to what a sound run passes this seldom, given its autocorrelation time and its E-BFMI.
_FALSE_ALARM, _SOUND_TIME, _SOUND_EBFMI = 0.01, 3.0, 0.5
_CUT_SHORT = 0.1  # a smaller share of trajectories at the depth limit costs little
_BLOCK = 2**22  # values that are gathered for checking at once


@dataclass(frozen=True)
class Diagnostics(Migrating):
    """How Markov chains went. `r_hat`, `ess_bulk` and `ess_tail` map each continuous latent site to
    an array of its shape. `start` says where the chains began, and why; `warmup` counts
    the transitions of each before the first draw, and `thinning` those for each draw. `r_hat`
    is nested R-hat if the chains form `superchains`, each with a start of its own.
    `quarter_turns` is the share of the transitions that were those, rather than doubling ones."""

    r_hat: dict[str, np.ndarray]
    ess_bulk: dict[str, np.ndarray]
    ess_tail: dict[str, np.ndarray]
    ebfmi: np.ndarray
    start: str
    divergences: int = 0
    max_depth_hits: int = 0
    warmup: int = 0
    thinning: int = 1
    step_size: float = np.nan
    target_accept: float = np.nan
    gradient_evaluations: int = 0
    interrupted: bool = False
    superchains: int = 0
    quarter_turns: float = 0.0
    labels: Labels | None = field(default=None, repr=False, compare=False)

    @property
    def max_r_hat(self) -> float:
        """The largest R-hat."""
        return _extreme(self.r_hat, largest=True)[0]

    @property
    def min_ess(self) -> float:
        """The least bulk or tail effective sample size."""
        return min(_extreme(ess, largest=False)[0] for ess in (self.ess_bulk, self.ess_tail))


class _Extreme(NamedTuple):
    value: float
    site: str
    shape: tuple[int, ...] = ()
    place: int = 0

    def element(self, labels: Labels | None) -> str:
        return element_name(self.site, self.shape, self.place, labels or {})


def _extreme(values: Mapping[str, np.ndarray], largest: bool) -> _Extreme:
    """The worst value. Elements that are constant by construction have NaN."""
    found = []
    for name, array in values.items():
        if not np.isnan(array).all():
            index = int(np.nanargmax(array if largest else -array))
            found.append(_Extreme(float(array.flat[index]), name, array.shape, index))
    return (max if largest else min)(found, default=_Extreme(np.nan, ""))


def diagnose(model: BoundModel, draws: Mapping[str, np.ndarray], **run: Any) -> Diagnostics:
    """Of the continuous latent sites among the draws. `run` gives the fields that they do not."""
    latents = {site.name: draws[site.name] for site in model.trace.latents}
    run.setdefault("ebfmi", np.full(len(next(iter(latents.values()))), np.nan))
    latents = unwrapped(latents, periods(model.trace))
    r_hat, ess_bulk, ess_tail = _measure(latents, run.get("superchains", 0))
    return Diagnostics(r_hat, ess_bulk, ess_tail, **run, labels=model.labels)


def _measure(draws: Mapping[str, np.ndarray], superchains: int) -> list[dict[str, np.ndarray]]:
    """R-hat, bulk ESS and tail ESS, each by site."""
    flat = [array.reshape(*array.shape[:2], -1) for array in draws.values()]
    together = sum(array.size for array in flat) <= _BLOCK
    parts = [convergence(block, superchains) for block in ([np.dstack(flat)] if together else flat)]
    ends = np.cumsum([array.shape[2] for array in flat])[:-1]
    return [
        {
            name: piece.reshape(array.shape[2:])
            for (name, array), piece in zip(draws.items(), np.split(np.concatenate(columns), ends))
        }
        for columns in zip(*parts)
    ]


def r_hat_limit(chains: int, draws: int, columns: int, superchains: int = 0) -> float:
    """For the largest of so many columns. The variance of the means that R-hat compares has a
    chi-squared distribution."""
    groups = superchains or 2 * chains
    between = _SOUND_TIME * chdtri(groups - 1, _FALSE_ALARM / columns) / (groups - 1)
    return max(_RHAT, np.sqrt(1 + (between - (not superchains)) * groups / (chains * draws)))


def _limit(found: Diagnostics, chains: int, draws: int) -> float:
    columns = sum(array.size for array in found.r_hat.values())
    return r_hat_limit(chains, draws, max(columns, 1), found.superchains)


@np.errstate(all="ignore")
def _low_ebfmi(energy: np.ndarray) -> np.ndarray:
    """From (..., chain, draw): the least E-BFMI that is low beyond its noise, or NaN. A short chain
    sees too little of the energy's range, so that of all chains together is tested too."""
    chains, draws = energy.shape[-2:]
    if draws < MIN_DRAWS:
        return np.full(energy.shape[:-2], np.nan)

    def if_low(values: np.ndarray, length: int, tests: int) -> np.ndarray:
        error = 3 / np.sqrt(length)  # of the log, from that of a lag-one autocorrelation
        limit = min(_EBFMI, _SOUND_EBFMI * np.exp(ndtri(_FALSE_ALARM / tests) * error))
        return np.where(values < limit, values, np.nan)

    own = ebfmi(energy.reshape(-1, draws)).reshape(energy.shape[:-1])
    pooled = np.mean(np.diff(energy) ** 2, axis=(-2, -1)) / energy.var(axis=(-2, -1))
    least = np.fmin.reduce(if_low(own, draws, chains), -1)
    return np.fmin(least, if_low(pooled, chains * draws, 1))


def needs_longer(found: Diagnostics, chains: int, draws: int, max_thinning: int) -> bool:
    """Whether a run fails for slow mixing, which a longer one could mend."""
    room, total = max_thinning // found.thinning, chains * draws
    # A user who asks for few draws wants a quick look, and no thinning would pass the checks.
    if found.interrupted or room < 2 or total < 4 * _ESS:
        return False
    # The estimate is noisy, so go a tenth past the limit, and try even if half would still miss it.
    short = found.min_ess < 1.1 * _ESS or found.max_r_hat > _limit(found, chains, draws)
    return short and found.min_ess * room > _ESS / 2


def screen(checks: Any, energy: np.ndarray, cut_short: np.ndarray, columns: int) -> tuple[Any, Any]:
    """For many runs, whose checks are arrays and whose `energy` is by (run, chain, draw): which
    have no fault that a fit with more care could mend, and which have mixed."""
    _, chains, draws = energy.shape
    limit = r_hat_limit(chains, draws, columns)
    mixed = (checks["max_r_hat"] <= limit) & (checks["min_ess"] >= _ESS)
    healthy = (checks["divergences"] == 0) & (cut_short <= _CUT_SHORT)
    healthy &= np.isnan(_low_ebfmi(energy))
    return healthy & (mixed | (chains * draws < 4 * _ESS)), mixed


def _check_mixing(found: Diagnostics, chains: int, draws: int) -> Iterator[Finding]:
    worst = _extreme(found.r_hat, largest=True)
    r_hat = worst.value
    if np.isnan(r_hat) and draws < MIN_DRAWS:
        yield warning("too_few_draws", "There are too few draws to check the chains. Ask for more.")
    elif np.isnan(r_hat):
        yield warning("chains_never_moved", "The chains never moved. Check the model.")
    elif r_hat > (limit := _limit(found, chains, draws)):
        text = (
            f"The chains disagree about '{worst.element(found.labels)}' (R-hat {r_hat:.3f}, above "
            f"{limit:.3f}). Run more draws; if it persists, look for several modes or an "
            "unidentified parameter."
        )
        yield warning("high_r_hat", text, [worst.site], r_hat=r_hat)
    worst, part = min(
        (_extreme(found.ess_bulk, largest=False), "centre"),
        (_extreme(found.ess_tail, largest=False), "tails"),
    )
    if (size := worst.value) < _ESS:
        text = (
            f"The draws of '{worst.element(found.labels)}' are worth only {size:.0f} independent "
            f"ones in its {part}, and reliable summaries need {_ESS}. Run about "
            f"{1.5 * _ESS / size:.0f} times as many."
        )
        yield warning("low_ess", text, [worst.site], ess=size)


def check_chains(
    found: Diagnostics, chains: int, draws: int, energy: np.ndarray | None = None
) -> list[Finding]:
    """A warning for each check that failed."""
    total, findings = chains * draws, []
    if found.interrupted:
        text = f"Sampling was interrupted; the fit holds {draws} draws of each chain."
        findings.append(warning("interrupted", text, draws=draws))
    if count := found.divergences:
        text = (
            f"{count} of {total * found.thinning} transitions diverged at a target acceptance of "
            f"{found.target_accept}, so the chains may be missing a narrow part of the posterior. "
            "If a scale has effects drawn around it, write them non-centred (`mu + tau * z`); if "
            "the data bound a parameter, declare that bound in its prior."
        )
        numbers = {"divergences": count, "transitions": total * found.thinning}
        findings.append(warning("divergences", text, (), **numbers))
    findings += _check_mixing(found, chains, draws)
    if (count := found.max_depth_hits) > _CUT_SHORT * total:
        text = (
            f"{count} of {total} trajectories were cut short at the maximum tree depth, so the "
            "chains move slowly. Raise `max_depth`, or reparameterise."
        )
        findings.append(warning("max_depth", text, share=count / total))
    if energy is not None and not np.isnan(least := float(_low_ebfmi(energy))):
        text = (
            f"The chains explore the tails poorly (E-BFMI {least:.2f}, below {_EBFMI}). Funnels "
            "and very heavy tails cause this: reparameterise the model."
        )
        findings.append(warning("low_ebfmi", text, ebfmi=least))
    return findings
