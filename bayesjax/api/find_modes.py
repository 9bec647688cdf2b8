"""`find_modes`, and the atlas of modes that the methods built on Laplace's share."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayesjax.api.failures import failure
from bayesjax.api.find_map import MAX_STEPS, Init, make_mode, search, with_factor
from bayesjax.api.marginalize import reduced
from bayesjax.api.model import require_posterior
from bayesjax.approximate.proposal import Proposal, Target, mixture
from bayesjax.density import log_window, window_centres, within_half_turn
from bayesjax.errors import warn
from bayesjax.execution import serial_blas
from bayesjax.graph.evaluate import evaluate
from bayesjax.optimize.exploration import explore
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver
from bayesjax.options import Stream, checked_names, require_count, resolve_seed, stream
from bayesjax.posterior import Posterior
from bayesjax.results.mode import require_dense
from bayesjax.results.modes import Modes

STARTS = 64
_START_WORK = 3e7  # coordinates times array elements, over all the starts that other methods try
_LABELS = 8  # the longest axis that is tried as one of labels


def _relabelled(posterior: Posterior, position: np.ndarray) -> list[np.ndarray]:
    """The position with two neighbouring labels exchanged, in every site that has such an axis."""
    params, starts = posterior._layout.constrain(position), []
    for size in {n for value in params.values() for n in value.shape if 2 <= n <= _LABELS}:
        square = any(value.shape.count(size) > 1 for value in params.values())
        for label, most in np.ndindex(size - 1, 1 + square):
            order, swapped = np.arange(size), dict(params)
            order[[label, label + 1]] = label + 1, label
            for name, value in params.items():
                for axis in np.flatnonzero(np.equal(value.shape, size))[: 1 + 9 * most]:
                    swapped[name] = swapped[name].take(order, axis)
            starts.append(posterior._layout.unconstrain(swapped, None))
    return [start for start in starts if np.isfinite(start).all()]


def within_a_turn(target: Target, centres: np.ndarray) -> Target:
    """The target with its angles confined, as `Density.around` confines those of a density."""

    def confined(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, whole = target(positions)
        return values + log_window(positions, centres), whole

    return target if np.isnan(centres).all() else confined


class Atlas(NamedTuple):
    """The modes of a posterior, or of its hyperparameters, the heaviest first."""

    posterior: Posterior
    survey: Survey
    modes: list[Outcome]
    log_masses: np.ndarray  # by Laplace's method
    doubts: list[str]

    @property
    def centres(self) -> np.ndarray:
        """For each angle, the middle of the turn that holds the modes; NaN for the others."""
        positions = np.array([mode.position for mode in self.modes])
        return self.posterior._layout.centres(window_centres(positions)[0])

    def target(self, rng: np.random.Generator) -> Target:
        return within_a_turn(self.posterior._target(rng), self.centres)

    @property
    def proposal(self) -> Proposal:
        positions, centres = np.array([mode.position for mode in self.modes]), self.centres
        nearest = centres + within_half_turn(positions - centres)
        positions = np.where(np.isnan(centres), positions, nearest)
        return mixture(list(positions), [*map(_spread, self.modes)], softmax(self.log_masses))


def _spread(mode: Outcome) -> np.ndarray:
    """A factor of the covariance. Beside a wall, the slope sets the scale if the Hessian does
    not."""
    assert mode.factor is not None
    if mode.verdict is Verdict.MODE or (mode.verdict is Verdict.KINK and mode.definite):
        return mode.factor
    return np.diag(1 / np.fmax(np.abs(mode.gradient), 1 / mode.spread))


def atlas(posterior: Posterior, seed: int, init: Init = None, starts: int | None = None) -> Atlas:
    """By default from as many starts as are cheap. Raises if there is no mode."""
    posterior._require_priors()
    posterior, init = reduced(posterior)._started(init)
    landscape = posterior._landscape(jacobian=True)
    require_dense(size := landscape.density.size)
    solver = make_solver(landscape, "auto", MAX_STEPS)
    found, complete = search(posterior, landscape, solver, init, seed), True
    affordable = _START_WORK / (size * landscape.density.traits.work + 1)
    wanted = starts or affordable > 4
    if wanted and not landscape.concave and found.best.verdict is not Verdict.BAD_VALUE:
        rng = np.random.default_rng(stream(seed, Stream.SEARCH).spawn(1)[0])
        count = starts or min(int(affordable), 8 if landscape.marginal else STARTS // 2)
        found, complete = explore(
            rng, landscape, solver, found, count, partial(_relabelled, posterior)
        )
    ends = [found.best, *found.others]
    if not found.best.found or found.best.verdict is Verdict.BOUNDARY:
        raise failure(posterior, found.best)
    modes = [
        with_factor(posterior, e) for e in ends if e.found and e.verdict is not Verdict.BOUNDARY
    ]
    volumes = [np.linalg.slogdet(_spread(mode))[1] + size / 2 * np.log(2 * np.pi) for mode in modes]
    masses = np.add([mode.log_density for mode in modes], volumes)
    order = np.argsort(-masses, kind="stable")
    unbounded = replace(found, others=[end for end in found.others if not end.found])
    doubts = make_mode(
        posterior, replace(unbounded, best=replace(found.best, verdict=Verdict.MODE)), True, seed
    ).warnings
    if not complete:
        doubts.append(
            f"The search stopped at {len(modes)} modes, and was still finding more, so it may have "
            "missed the highest. If they differ only by labels, order the parameters; otherwise "
            "narrow the priors."
        )
    return Atlas(posterior, found, [modes[index] for index in order], masses[order], doubts)


def _solutions(found: Atlas) -> np.ndarray:
    """A number for each mode, shared by those of equal height that fit every row equally well."""
    whole, fits = found.posterior._whole, list[np.ndarray]()
    nodes, numbers = list(whole._compilation.pointwise().values()), []
    for mode in found.modes:
        point = whole._layout.point(found.posterior._whole_position(mode.position))
        fit = np.concatenate([[mode.log_density], *map(np.ravel, evaluate(nodes, point))])
        same = [np.allclose(fit, other, rtol=1e-9, atol=1e-4) for other in fits]
        numbers.append(same.index(True) if any(same) else len(fits))
        fits += [] if any(same) else [fit]
    return np.array(numbers)


@checked_names
@serial_blas
def find_modes(
    posterior: Posterior, *, starts: int = STARTS, init: Init = None, seed: int | None = None
) -> Modes:
    """Find the distinct modes of a posterior, and the share of its mass around each.

    After the search that `laplace` makes, more run on all cores: from about `starts` dispersed
    points, from as many again while new modes turn up, and from each mode with its labels
    exchanged. These are modes of the unconstrained density, with any random effects integrated
    out. No search can prove that it has found them all.

    Raises `ConvergenceError` if there is none.

    Example:
        >>> len(bj.find_modes(coin([1, 0, 1])))
        1
    """
    require_posterior(posterior)
    seed = resolve_seed(seed)
    found = atlas(posterior, seed, init, require_count("starts", starts))
    count = found.survey.starts
    modes = [
        make_mode(found.posterior, Survey(mode, [], count), True, seed) for mode in found.modes
    ]
    doubts = list(dict.fromkeys([*found.doubts, *modes[0].warnings]))
    warn(*doubts)
    sites = [site.name for site in found.posterior._layout.trace.latents]
    return Modes(modes, softmax(found.log_masses), _solutions(found), doubts, sites)
