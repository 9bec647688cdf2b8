"""Compare draws with reference summaries, within Monte Carlo error.

Each scalar component gives a z-score for its mean, its standard deviation, and its 5% and 95%
quantiles. Each statistic is an average of some function of the draws, so its variance is that
function's variance times `1 / ESS + 1 / reference ESS`. The first ESS is ArviZ's for that function;
the second is what the reference's `mcse_mean` implies. The worst score is held to a Bonferroni
limit for the number of comparisons.

Draws map a site to an array `(chain, draw, ...)`. A reference maps a site to its `mean`, `sd`,
`q05`, `q95` and `mcse_mean`, each shaped like the site. Sites it lacks are ignored.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from statistics import NormalDist
from typing import NamedTuple

import arviz
import numpy as np

Draws = Mapping[str, np.ndarray]
Reference = Mapping[str, Mapping[str, np.ndarray]]

QUANTILES = {"q05": 0.05, "q95": 0.95}
# Nominal chance that a right answer fails. Estimated errors give the scores heavier tails than
# a normal's, so the real chance is higher.
FALSE_ALARM = 1e-4
# No run is allowed more error than this many effective draws have. Otherwise a stuck chain would
# pass, on the strength of its own enormous error.
ESS_FLOOR = 100.0


class Verdict(NamedTuple):
    z: float  # The largest absolute z-score.
    label: str  # Where it is, such as "q95 of beta[2]".
    limit: float  # The most that chance explains.

    @property
    def passed(self) -> bool:
        return self.z <= self.limit


def worst_error(
    draws: Draws,
    reference: Reference,
    *,
    quantiles_only: bool | Collection[str] = False,
    ess_floor: float = ESS_FLOOR,
) -> Verdict:
    """The largest z-score over the reference's sites, its label, and the limit it must meet.
    `quantiles_only` holds for all sites, or names some."""
    heavy = reference if quantiles_only is True else quantiles_only or ()
    scores = {
        f"{statistic} of {label}": abs(z) if np.isfinite(z) else math.inf
        for site in reference
        for label, values, summary in _components(draws, {site: reference[site]})
        for statistic, z in _scores(values, summary, site in heavy, ess_floor)
    }
    label = max(scores, key=scores.get)
    limit = -NormalDist().inv_cdf(FALSE_ALARM / (2 * len(scores)))
    return Verdict(float(scores[label]), label, limit)


def least_ess(draws: Draws, reference: Reference) -> float:
    """The least bulk or tail ESS over the reference's sites; zero if one is undefined."""
    sizes = [
        float(arviz.ess(values, **method))
        for _, values, _ in _components(draws, reference)
        for method in ({"method": "bulk"}, {"method": "tail", "prob": (0.05, 0.95)})
    ]
    return float(np.nan_to_num(sizes).min())


def _components(draws: Draws, reference: Reference) -> Iterator[tuple[str, np.ndarray, dict]]:
    for site, summary in reference.items():
        values, shape = np.asarray(draws[site], dtype=float), np.shape(summary["mean"])
        if values.shape[2:] != shape:
            raise ValueError(f"Draws of '{site}' are {values.shape}, not (chain, draw) + {shape}.")
        for index in np.ndindex(shape):
            yield (
                f"{site}{list(index)}" if index else site,
                np.ascontiguousarray(values[:, :, *index]),
                {key: np.asarray(value)[index] for key, value in summary.items()},
            )


def _scores(
    values: np.ndarray, summary: dict, quantiles_only: bool, ess_floor: float
) -> Iterator[tuple[str, float]]:
    if not np.isfinite(values).all() or np.ptp(values) == 0:
        yield "spread", math.inf
        return

    def unit_error(series: np.ndarray) -> float:
        """Standard error of the difference from the reference, for a series of variance one."""
        size = np.fmax(float(arviz.ess(series, method="mean")), ess_floor)
        return math.sqrt(1 / size + (summary["mcse_mean"] / summary["sd"]) ** 2)

    for name, level in QUANTILES.items():
        # Compare the share of draws below the reference's quantile, which needs no density
        # estimate. On the scale 2 asin(sqrt(share)) its variance is one at every level.
        share = np.mean(values <= summary[name])
        gap = 2 * (math.asin(math.sqrt(share)) - math.asin(math.sqrt(level)))
        yield name, gap / unit_error((values <= np.quantile(values, level)).astype(float))
    if not quantiles_only:
        yield "mean", (values.mean() - summary["mean"]) / (summary["sd"] * unit_error(values))
        squares = (values - values.mean()) ** 2
        gap = math.log(squares.mean() / summary["sd"] ** 2)
        yield "sd", gap / (squares.std() / squares.mean() * unit_error(squares))
