"""Find out what the point where a solver stopped really is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesjax.core.density import Density, Kind, has_edges
from bayesjax.optimize.ascent import Search, Status
from bayesjax.optimize.outcome import FAR, Outcome, Verdict, log_densities

_LEVEL = 1e-6  # log densities that are closer than this are taken as equal
_GROWN = 30.0  # a factor by which a spread does not change near a proper mode
_PROBED = 64  # suspicious coordinates that are tried; the rest share the fate of the last
_UNSATURATED = np.array([np.inf, 300.0, 30.0, np.inf])  # by `Kind`, how far a transform works


def collapsing(search: Search, start: np.ndarray | float, kinds: np.ndarray) -> np.ndarray:
    """The direction of the constrained coordinates that the search drove far out, if the density
    was still rising there, or rose until the arithmetic could no longer resolve it."""
    travel = np.where(has_edges(kinds), search.position - start, 0.0)
    if search.status == Status.CONVERGED:
        # The residuals of a perfect fit are rounding errors, and a scale can settle on those.
        resolved = np.all(search.spread > 1e3 * np.finfo(float).eps * np.abs(search.position))
        travel = 0 * travel if resolved else np.minimum(travel, 0)
    elif search.status == Status.FLAT and search.decrement < 1e-3:
        travel = 0 * travel
    return np.where(np.abs(travel) >= max(FAR, 0.5 * np.abs(travel).max()), np.sign(travel), 0.0)


def judge(density: Density, outcome: Outcome, search: Search, kinds: np.ndarray) -> Outcome:
    """The outcome with its verdict."""
    if outcome.verdict is Verdict.BAD_VALUE:
        return outcome
    if (direction := collapsing(search, outcome.start, kinds)).any():
        return replace(outcome, verdict=Verdict.COLLAPSE, direction=direction)
    if search.status not in (Status.CONVERGED, Status.FLAT):
        return outcome
    if (freedom := _freedom(density, outcome, search, kinds)).any():
        return _flat(density, outcome, freedom, kinds)
    if search.status == Status.FLAT and (cusps := search.growth < 1 / _GROWN).any():
        return replace(outcome, verdict=Verdict.KINK, direction=1.0 * cusps)
    if not outcome.definite:
        return replace(outcome, verdict=Verdict.SINGULAR)
    return replace(outcome, verdict=Verdict.MODE, direction=0 * outcome.direction)


def pulled_inwards(
    outcome: Outcome, kinds: np.ndarray, gradient: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The coordinates on a supposed boundary whose gradient points away from it."""
    limit = np.where(outcome.direction != 0, _UNSATURATED[kinds], np.inf)
    far = np.abs(outcome.position) > FAR
    return far & (gradient(np.clip(outcome.position, -limit, limit)) * outcome.direction < 0)


def _along(outcome: Outcome, coordinate: int) -> np.ndarray:
    """How the others follow when a coordinate moves by one standard deviation."""
    if outcome.factor is None:
        return np.where(np.arange(outcome.spread.size) == coordinate, outcome.spread, 0.0)
    with np.errstate(all="ignore"):
        return np.nan_to_num(
            outcome.factor @ (outcome.factor[coordinate] / outcome.spread[coordinate])
        )


def _freedom(density: Density, outcome: Outcome, search: Search, kinds: np.ndarray) -> np.ndarray:
    """Positive for the coordinates whose curvature is not to be believed, the more so the worse.

    Rounding can leave a curvature that looks steady where the gradient has underflowed, or along a
    curved ridge. So wherever a spread has grown suspiciously, walk a tenth of it each way. The
    density then fails to fall on one side, or plunges on both.
    """
    with np.errstate(all="ignore"):
        # Both kinds of rounding inflate a spread about 1e8-fold.
        usual = np.fmin(search.first_spread, 1 + np.abs(outcome.position))
        suspicion = np.fmax(search.spread / usual, outcome.inflation()) / 1e5
        suspicion = np.nan_to_num(np.fmax(suspicion, search.growth / _GROWN), nan=1e300)
    converged, order = search.status == Status.CONVERGED, np.argsort(-suspicion)
    suspects = order[: np.sum(suspicion > 1) or (0 if converged else _PROBED)]
    # A mode close to a boundary is lopsided too, but on it a logarithm's spread would be 1e6.
    suspects = suspects[(kinds[suspects] == Kind.REAL) | (search.spread[suspects] > 1e4)]
    if not suspects.size:
        return np.zeros_like(suspicion)
    lines = np.array([_along(outcome, index) for index in suspects[:_PROBED]])
    values = log_densities(density, outcome.position + 0.1 * np.vstack([lines, -lines]))
    drops = outcome.log_density - values.reshape(2, -1)  # 0.005 by the Hessian
    # A steady curvature vouches for a mode with one steep side, as under separation with a prior.
    sound = (drops.min(axis=0) > 5e-5) & ((drops.min if converged else drops.max)(axis=0) < 0.5)
    if sound.all() and not converged and (outcome.inflation().max() > 1e5 or not outcome.definite):
        # A Hessian that is all noise bends the walk too, which then falls by luck.
        sound[:] = False
    cleared = np.append(sound, np.full(len(suspects) - len(sound), sound[-1]))
    return np.where(np.isin(np.arange(len(suspicion)), suspects[~cleared]), suspicion, 0.0)


def _at_the_edge(
    density: Density, outcome: Outcome, outward: np.ndarray, kinds: np.ndarray
) -> Outcome:
    """A boundary mode, unless the density levels out only because a logit has saturated."""
    saturated = (outward != 0) & (kinds == Kind.LOGIT) & (np.abs(outcome.position) > 30)
    if saturated.any():
        inner, outer = log_densities(
            density, [np.where(saturated, z * outward, outcome.position) for z in (25, 30)]
        )
        if outer - inner > 0.01:
            return replace(outcome, verdict=Verdict.COLLAPSE, direction=outward * saturated)
    return replace(outcome, verdict=Verdict.BOUNDARY, direction=outward)


def _flat(density: Density, outcome: Outcome, freedom: np.ndarray, kinds: np.ndarray) -> Outcome:
    """Tell a boundary from a runaway from a ridge, by going out and back along the coordinates
    whose curvature has gone."""
    position, level, open_ = outcome.position, outcome.log_density - _LEVEL, freedom > 0
    loosest = int(np.argmax(freedom))
    line = _along(outcome, loosest) * open_
    line = line / line[loosest] if line[loosest] else open_.astype(float)
    depths = np.abs(position[open_])
    # Once an element of a simplex has taken all that is left, the later ones no longer matter.
    near_edges = depths.min() > 3 or (depths.max() > FAR and (kinds[open_] == Kind.LOGIT).all())
    for ray in (np.where(open_, position, 0.0), line * position[loosest]):
        # Going back no further than needed keeps an adaptive ODE solver from rates of 1e20.
        ahead, behind = log_densities(density, position + np.outer([1, -0.5], ray))
        for reach in (1, 2):
            if behind >= level - 0.1:
                behind = min(behind, log_densities(density, [position - reach * ray])[0])
        if has_edges(kinds[open_]).all() and near_edges:
            # A scale may underflow further out, so only a finite fall counts against a boundary.
            if behind < level and not -np.inf < ahead < level:
                return _at_the_edge(density, outcome, np.copysign(open_, position), kinds)
        elif behind < level - 0.1 and ahead >= level:
            return replace(outcome, verdict=Verdict.RUNAWAY, direction=ray)
    if outcome.factor is None:  # The matrix-free solver knows only which coordinates take part.
        return replace(outcome, verdict=Verdict.SINGULAR, direction=1.0 * open_)
    shares = np.abs(line) * outcome.inflation() / outcome.spread
    return replace(
        outcome, verdict=Verdict.SINGULAR, direction=line * (shares >= 1e-6 * shares.max())
    )
