"""Every choice between algorithms, and every budget, made by counted cost.

The unit is one array element touched, about 2.5 ns. No clock is read, so one seed gives one result.
A choice here changes how long a fit takes, and never what is checked.
"""

from __future__ import annotations

import jax
import numpy as np

from bayesjax.core.density import Density

_CALL = 400  # what a gradient costs beyond its arrays
_HOST_STEP = 2e5  # a call of compiled code from NumPy, with a step of a search around it


def gradient_cost(density: Density) -> float:
    return density.traits.work + _CALL


def _affords_hessian(density: Density, gradients: float, spare: float) -> bool:
    """Whether to form and factor the Hessian costs no more than so many gradients, plus a `spare`
    amount that nobody would notice."""
    each, size = gradient_cost(density), density.size
    return size * each + size**3 / 3 <= gradients * each + spare


def by_differences(density: Density) -> bool:
    """Whether NUTS should find its start with Hessians from differences of its kernel's gradient,
    and so compile no solver. Twenty of them cost a tenth of the sampling, or under 50 ms. Rounding
    to float32 would swamp the differences, and a large density has faster ways."""
    traits = density.traits
    return not (traits.large or traits.single) and _affords_hessian(density, 160, 1e6)


def newton_throughout(density: Density) -> bool:
    """Whether ten Hessians cost less than the 500 gradients that L-BFGS and its checks take. A
    streamed density forms its Hessian in one pass."""
    return density.traits.thins or _affords_hessian(density, 50, 1e5)


def dense_hessian(density: Density) -> bool:
    """Whether to factor the Hessian costs less than to solve by conjugate gradients."""
    return _affords_hessian(density, 500, 5e7)


def dense_hessian_at_need(density: Density) -> bool:
    """Whether it is worth seconds for each step, where conjugate gradients have failed."""
    return _affords_hessian(density, 2000, 3e9)


def marginal_start(density: Density) -> bool:
    """Whether the mode of this marginal density is cheap enough to start NUTS from."""
    return _affords_hessian(density, 100, 1e6)


def stacks(density: Density) -> bool:
    """Whether many data sets can be fitted together, each with Hessians and a dense metric."""
    return _affords_hessian(density, 100, 4e5)


def dense_metric(density: Density) -> bool:
    """Whether its product costs little beside the data that a gradient reads, and its estimation
    little beside the sampling."""
    data, size = sum(leaf.size for leaf in jax.tree.leaves(density)), density.size
    return size**2 <= 1e4 + 2 * data and size**3 <= 2000 * gradient_cost(density) + 1e6


def chains(density: Density) -> int:
    """A GPU that one gradient leaves idle runs many chains for the price of a few."""
    return 64 if density.traits.accelerated and density.traits.work < 1_000_000 else 4


def search_effort(density: Density) -> float:
    """About what one step of a search costs."""
    return density.size * density.traits.work


def pairs_of_starts(density: Density, nested: bool) -> int:
    """The further starts of a search. A `nested` density runs a search of its own each time."""
    if nested:
        return int(density.traits.work <= 500_000)
    effort = search_effort(density)
    return 4 if effort < 1e6 and newton_throughout(density) else 2 if effort < 1e7 else 1


def rounds_of_starts(density: Density) -> int:
    """At most, where modes of unequal height suggest that there are more."""
    return 3 if search_effort(density) < 1e6 else 1


def _leapfrog_cost(density: Density) -> float:
    return gradient_cost(density) + 20 * density.size


def _sampling_cost(density: Density) -> float:
    """Of a default NUTS fit, if the posterior is as easy as a Gaussian."""
    return 4200 * 3 * density.size**0.25 * _leapfrog_cost(density)


def trial_lengths(density: Density, searches: int) -> int:
    """How many lengths of its step each search can try for the price of the calls that this
    spares. Fewer than three would not bracket it."""
    count = int(4 * _HOST_STEP / (searches * _leapfrog_cost(density)))
    return max(count, 3) if count else 1


def newton_from_all_starts(density: Density) -> bool:
    """Whether the Hessians of ten starts cost less than the further steps that L-BFGS takes."""
    return (density.size - 2) * _leapfrog_cost(density) + 3 * density.size**3 < _HOST_STEP


def pairs_before_chains(density: Density) -> int:
    """Of the starts that look for other modes, half of which are those of dispersed chains. There
    are more where they add little to a step on the host, or where at a hundred gradients each they
    cost a fiftieth of the sampling."""
    leapfrog = _leapfrog_cost(density)
    if (8 + density.size**3 * newton_from_all_starts(density)) * leapfrog < _HOST_STEP / 10:
        return 8
    return int(np.clip(_sampling_cost(density) / (50 * 200 * leapfrog), 4, 8))


def steps_of_starts(density: Density) -> int:
    """So that eight which never converge cost a twentieth of the sampling."""
    step = _HOST_STEP + 16 * _leapfrog_cost(density)
    return int(np.clip(0.05 * _sampling_cost(density) / step, 50, 100))


def most_starts(density: Density) -> int:
    """Where they keep finding new modes, they may cost as much as the sampling, or 0.25 s."""
    start = 60 * (_leapfrog_cost(density) + 100 * density.size)
    return int(min((_sampling_cost(density) + 1e8) / start, 600))


def starts_for_all_modes(density: Density) -> float:
    return 3e7 / (search_effort(density) + 1)


def evaluations(density: Density, seconds: float, fewest: int, most: int) -> int:
    """How many values of the density, without its gradient, take about so long on a few cores."""
    return int(np.clip(2e9 * seconds / (density.traits.work + 1), fewest, most))
