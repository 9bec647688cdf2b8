"""Where chains start, and with what metric: at the mode if it deserves that, and otherwise not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bayesjax.core.density import Kind, has_edges
from bayesjax.core.factors import Dense, Factor
from bayesjax.core.hints import Hints
from bayesjax.mcmc import metric as metrics
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.integrator import Point
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.quick import QuickSolver
from bayesjax.optimize.solver import Solver

_DISPERSION = 2.0  # standard deviations, so that chains must contract before they can agree
PROBES = 8
# From this many, chain `i` starts where chain `i % SUPERCHAINS` does, as nested R-hat needs.
MANY_CHAINS, SUPERCHAINS = 32, 8

# Sets the user's initial values in a position, and says which coordinates they are.
type Place = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Start(NamedTuple):
    points: Point  # with a row for each chain
    metric: Factor
    at_mode: bool
    centre: np.ndarray


def _laplace_metric(chains: Chains, spread: np.ndarray, factor: np.ndarray | None) -> Factor:
    """The metric of a Laplace approximation, or of its diagonal if that is all there is."""
    if factor is None:
        return metrics.from_scales(spread, chains.dense)
    return metrics.from_factor(factor, chains.dense)


def laplace_errors(chains: Chains, mode: Outcome, noise: np.ndarray) -> np.ndarray:
    """By how much the Laplace approximation misses the log density, at its draws from this
    standard normal `noise`."""
    values = chains.evaluate(mode.position + Dense(mode.factor).apply(noise)).log_density
    return mode.log_density - 0.5 * np.sum(noise**2, axis=1) - values


def is_typical(errors: np.ndarray, size: int) -> bool:
    """Whether the density around a mode resembles its Laplace approximation at all. In a funnel or
    on a spike, the errors are far more than the predicted drop itself."""
    return bool(np.median(np.abs(errors)) < 1 + 0.5 * size**0.5)


def distinct_starts(chains: Chains) -> int:
    return SUPERCHAINS if chains.count >= MANY_CHAINS else chains.count


def _scatter(
    rng: np.random.Generator, chains: Chains, centre: np.ndarray, metric: Factor, fixed: np.ndarray
) -> Point | None:
    """Over-dispersed states around `centre`, each pulled in until its density is reasonable.
    Coordinates that are `fixed` stay. None if the centre itself is unusable."""
    count = distinct_starts(chains)
    offsets = _DISPERSION * metric.apply(rng.standard_normal((count, centre.size))) * ~fixed
    middle, *values = chains.evaluate(np.vstack([centre, centre + offsets])).log_density
    # A Gaussian would drop by about twice the dimension.
    floor = middle - 8 * centre.size - 20
    far = ~np.greater(values, floor)
    for shrink in [*np.full(11, 0.5), 0.0]:
        if far.any():
            offsets[far] *= shrink
            far[far] = ~(chains.evaluate(centre + offsets[far]).log_density > floor)
    return None if far.any() else chains.evaluate(centre + offsets[np.arange(chains.count) % count])


def _widened(hints: Hints, outcome: Outcome) -> np.ndarray:
    """Where the search ended, but with every scale back at its initial size or above.

    The data pull a chain in quickly from a scale that is too large, whereas it can only diffuse
    out of the neck of a funnel. The other coordinates keep what the search learnt of their units.
    """
    position, centre, kinds = outcome.position, hints.centre, hints.kinds
    collapsed = (outcome.direction != 0) & (outcome.verdict is Verdict.COLLAPSE)
    others = position[(kinds == Kind.LOG) & ~collapsed]
    floor = np.maximum(centre, np.median(others)) if others.size else centre
    reset = np.where(kinds == Kind.LOG, floor, centre)
    return np.where(collapsed | (has_edges(kinds) & (position < centre)), reset, position)


def _cautious_metric(chains: Chains, hints: Hints, local: Outcome) -> Factor:
    """A diagonal metric from the curvature at a point, kept within the prior's width."""
    cap = np.where(hints.kinds == Kind.REAL, np.nan_to_num(hints.width, nan=np.inf), 0.5)
    spread = local.spread / local.inflation()
    spread = np.where(np.isfinite(spread) & (spread > 0), spread, 1.0)
    return metrics.from_scales(np.minimum(spread, cap), chains.dense)


def choose_start(
    rng: np.random.Generator,
    chains: Chains,
    hints: Hints,
    solver: Solver | QuickSolver | None,
    outcome: Outcome,
    place: Place,
    metric: Factor | None = None,
) -> Start | None:
    """Start around the end of a search, with any `metric` that is known to suit it. None if no
    usable start is found."""
    if outcome.verdict in (Verdict.MODE, Verdict.KINK):
        metric = metric or _laplace_metric(chains, outcome.spread, outcome.factor)
        # A diagonal says too little of the shape to be tested, but a funnel gives no mode at all.
        if outcome.factor is None or is_typical(
            laplace_errors(chains, outcome, rng.standard_normal((PROBES, chains.size))), chains.size
        ):
            centre, fixed = place(outcome.position)
            if points := _scatter(rng, chains, centre, metric, fixed):
                return Start(points, metric, True, centre)
    if solver is None:
        return None
    for position in (_widened(hints, outcome), outcome.position):
        centre, fixed = place(position)
        metric = _cautious_metric(chains, hints, solver.inspect(centre, 0, chains.density))
        if points := _scatter(rng, chains, centre, metric, fixed):
            return Start(points, metric, False, centre)
    return None


def shared_out(
    rng: np.random.Generator,
    chains: Chains,
    start: Start,
    centres: Sequence[np.ndarray | None],
    place: Place,
) -> Point:
    """The states with the chains taking these centres in turn. A chain is not scattered in what
    sets its centre apart, since the mode there may be narrower."""
    if not centres:
        return start.points
    points, turns = start.points, np.arange(chains.count) % distinct_starts(chains) % len(centres)
    spread = np.sqrt(np.mean(start.metric.apply(rng.standard_normal((32, chains.size))) ** 2, 0))
    for turn, given in enumerate(centres):
        centre, fixed = place(start.centre if given is None else given)
        apart = np.abs(centre - start.centre) > spread
        if given is not None and (
            own := _scatter(rng, chains, centre, start.metric, fixed | apart)
        ):
            for part, new in zip(points := Point(*map(np.array, points)), own):
                part[turns == turn] = new[turns == turn]
    return points
