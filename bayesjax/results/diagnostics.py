"""The checks of a Markov chain fit, and their findings in plain words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bayesjax.frontend.sites import element_name
from bayesjax.results.convergence import MIN_DRAWS, convergence

# The limits of Vehtari et al. (2021) and Betancourt (2016).
_RHAT, _ESS, _EBFMI = 1.01, 400, 0.3
_CUT_SHORT = 0.1  # a smaller share of trajectories at the depth limit costs little
_BLOCK = 2**22  # values that are gathered for checking at once


@dataclass(frozen=True)
class Diagnostics:
    """How Markov chains went. `r_hat`, `ess_bulk` and `ess_tail` map each continuous latent site to
    an array of its shape. `start` says where the chains began, and why; `warmup` counts
    the transitions of each before the first draw, and `thinning` those for each draw."""

    r_hat: dict[str, np.ndarray]
    ess_bulk: dict[str, np.ndarray]
    ess_tail: dict[str, np.ndarray]
    divergences: int
    max_depth_hits: int
    ebfmi: np.ndarray
    start: str
    warmup: int
    thinning: int
    step_size: float
    target_accept: float
    gradient_evaluations: int
    interrupted: bool

    @property
    def max_r_hat(self) -> float:
        """The largest R-hat."""
        return _extreme(self.r_hat, largest=True)[0]

    @property
    def min_ess(self) -> float:
        """The least bulk or tail effective sample size."""
        return min(_extreme(ess, largest=False)[0] for ess in (self.ess_bulk, self.ess_tail))


def _extreme(values: Mapping[str, np.ndarray], largest: bool) -> tuple[float, str]:
    """The worst value and its element. Elements that are constant by construction have NaN."""
    sign, found = (1 if largest else -1), []
    for name, array in values.items():
        if not np.isnan(array).all():
            index = int(np.nanargmax(sign * array))
            found.append((sign * float(array.flat[index]), element_name(name, array.shape, index)))
    worst, label = max(found, default=(np.nan, ""))
    return sign * worst, label


def measure(draws: Mapping[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """R-hat, bulk ESS and tail ESS, each by site."""
    flat = [array.reshape(*array.shape[:2], -1) for array in draws.values()]
    together = sum(array.size for array in flat) <= _BLOCK
    parts = [convergence(block) for block in ([np.dstack(flat)] if together else flat)]
    ends = np.cumsum([array.shape[2] for array in flat])[:-1]
    return [
        {
            name: piece.reshape(array.shape[2:])
            for (name, array), piece in zip(draws.items(), np.split(np.concatenate(columns), ends))
        }
        for columns in zip(*parts)
    ]


def needs_longer(found: Diagnostics, total: int, max_thinning: int) -> bool:
    """Whether a run of `total` draws fails for slow mixing, which a longer one could mend."""
    room = max_thinning // found.thinning
    # A user who asks for few draws wants a quick look, and no thinning would pass the checks.
    if found.interrupted or room < 2 or total < 4 * _ESS:
        return False
    # The estimate is noisy, so go a tenth past the limit, and try even if half would still miss it.
    short = found.min_ess < 1.1 * _ESS or found.max_r_hat > _RHAT
    return short and found.min_ess * room > _ESS / 2


def screen(found: Any, ebfmi: np.ndarray, cut_short: np.ndarray, total: int) -> tuple[Any, Any]:
    """For many runs of `total` draws, whose checks are arrays: which have no fault that a fit with
    more care could mend, and which have mixed."""
    mixed = (found.max_r_hat <= _RHAT) & (found.min_ess >= _ESS)
    healthy = (found.divergences == 0) & (cut_short <= _CUT_SHORT) & ~np.any(ebfmi < _EBFMI, axis=1)
    return healthy & (mixed | (total < 4 * _ESS)), mixed


def problems(found: Diagnostics, chains: int, draws: int) -> list[str]:
    """A sentence for each check that failed."""
    total, sentences = chains * draws, []
    if found.interrupted:
        sentences.append(f"Sampling was interrupted; the fit holds {draws} draws of each chain.")
    if found.divergences:
        sentences.append(
            f"{found.divergences} of {total * found.thinning} transitions diverged at a target "
            f"acceptance of {found.target_accept}, "
            "so the chains may be missing a narrow part of the posterior. "
            "If a scale has effects drawn around it, write them non-centred (`mu + tau * z`); if "
            "the data bound a parameter, declare that bound in its prior."
        )
    r_hat, worst = _extreme(found.r_hat, largest=True)
    if np.isnan(r_hat):
        few = "There are too few draws to check the chains. Ask for more."
        sentences.append(few if draws < MIN_DRAWS else "The chains never moved. Check the model.")
    elif r_hat > _RHAT:
        sentences.append(
            f"The chains disagree about '{worst}' (R-hat {r_hat:.3f}, above {_RHAT}). Run more "
            "draws; if it persists, look for several modes or an unidentified parameter."
        )
    (size, worst), part = min(
        (_extreme(found.ess_bulk, largest=False), "centre"),
        (_extreme(found.ess_tail, largest=False), "tails"),
    )
    if size < _ESS:
        sentences.append(
            f"The draws of '{worst}' are worth only {size:.0f} independent ones in its {part}, and "
            f"reliable summaries need {_ESS}. Run about {1.5 * _ESS / size:.0f} times as many."
        )
    if found.max_depth_hits > _CUT_SHORT * total:
        sentences.append(
            f"{found.max_depth_hits} of {total} trajectories were cut short at the maximum tree "
            "depth, so the chains move slowly. Raise `max_depth`, or reparameterise."
        )
    if np.any(found.ebfmi < _EBFMI):
        sentences.append(
            f"The chains explore the tails poorly (E-BFMI {np.nanmin(found.ebfmi):.2f}, below "
            f"{_EBFMI}). Funnels and very heavy tails cause this: reparameterise the model."
        )
    return sentences
