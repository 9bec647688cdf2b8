"""The search for every mode, which the methods that build on several share."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from bayesjax.approximate.importance import Estimator
from bayesjax.approximate.proposal import Proposal, mixture
from bayesjax.core import policy
from bayesjax.core.density import log_window, nearest_turn, window_centres
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding, warning
from bayesjax.core.gaussian import Gaussian
from bayesjax.graph.evaluate import evaluate
from bayesjax.inference.failures import failure
from bayesjax.inference.hierarchies import reduced
from bayesjax.inference.optimisation import (
    MAX_STEPS,
    check_higher_ends,
    make_mode,
    search,
    with_factor,
)
from bayesjax.optimize.exploration import explore
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver
from bayesjax.posterior.target import Init, SiteTarget
from bayesjax.results.mode import require_dense
from bayesjax.results.modes import Modes
from bayesjax.runtime.options import Stream, stream

STARTS = 64
_LABELS = 8  # the longest axis that is tried as one of labels


def _relabelled(target: SiteTarget, position: np.ndarray) -> list[np.ndarray]:
    """The position with two neighbouring labels exchanged, in every site that has such an axis."""
    params, starts = target.layout.constrain(position), []
    for size in {n for value in params.values() for n in value.shape if 2 <= n <= _LABELS}:
        square = any(value.shape.count(size) > 1 for value in params.values())
        for label, most in np.ndindex(size - 1, 1 + square):
            order, swapped = np.arange(size), dict(params)
            order[[label, label + 1]] = label + 1, label
            for name, value in params.items():
                for axis in np.flatnonzero(np.equal(value.shape, size))[: 1 + 9 * most]:
                    swapped[name] = swapped[name].take(order, axis)
            starts.append(target.layout.unconstrain(swapped, None))
    return [start for start in starts if np.isfinite(start).all()]


def within_a_turn(estimator: Estimator, centres: np.ndarray) -> Estimator:
    """The estimator with its angles confined, as `Density.around` confines those of a density."""

    def confined(positions: np.ndarray) -> tuple[np.ndarray, ...]:
        values, *extras = estimator(positions)
        return values + log_window(positions, centres), *extras

    return estimator if np.isnan(centres).all() else confined


class FoundModes(NamedTuple):
    """The modes of a posterior, or of its hyperparameters, the heaviest first."""

    target: SiteTarget
    survey: Survey
    modes: list[Outcome]
    log_masses: np.ndarray  # by Laplace's method
    findings: list[Finding]

    @property
    def centres(self) -> np.ndarray:
        """For each angle, the middle of the turn that holds the modes; NaN for the others."""
        positions = np.array([mode.position for mode in self.modes])
        return self.target.layout.centres(window_centres(positions)[0])

    def estimator(self, rng: np.random.Generator) -> Estimator:
        return within_a_turn(self.target.estimator(rng), self.centres)

    @property
    def proposal(self) -> Proposal:
        positions, centres = np.array([mode.position for mode in self.modes]), self.centres
        positions = nearest_turn(positions, centres)
        factors = (Dense(_spread(mode)) for mode in self.modes)
        return mixture([*map(Gaussian, positions, factors)], softmax(self.log_masses))


def _spread(mode: Outcome) -> np.ndarray:
    """A factor of the covariance. Beside a wall, the slope sets the scale if the Hessian does
    not."""
    assert mode.factor is not None
    if mode.verdict is Verdict.MODE or (mode.verdict is Verdict.KINK and mode.definite):
        return mode.factor
    return np.diag(1 / np.fmax(np.abs(mode.gradient), 1 / mode.spread))


def all_modes(
    target: SiteTarget, seed: int, init: Init = None, starts: int | None = None
) -> FoundModes:
    """By default from as many starts as are cheap. Raises if there is no mode."""
    target.model.require_priors()
    target, init = reduced(target).started(init)
    density, hints, size = target.density, target.hints, target.size
    require_dense(size)
    solver = make_solver(density, hints, "auto", MAX_STEPS)
    found, complete = search(target, solver, init, seed), True
    affordable = policy.starts_for_all_modes(density)
    wanted = starts or affordable > 4
    if wanted and not hints.concave and found.best.verdict is not Verdict.BAD_VALUE:
        rng = np.random.default_rng(stream(seed, Stream.SEARCH).spawn(1)[0])
        count = starts or min(int(affordable), 8 if hints.nested else STARTS // 2)
        found, complete = explore(rng, hints, solver, found, count, partial(_relabelled, target))
    ends = [found.best, *found.others]
    if not found.best.found or found.best.verdict is Verdict.BOUNDARY:
        raise failure(target, found.best)
    modes = [with_factor(target, e) for e in ends if e.found and e.verdict is not Verdict.BOUNDARY]
    volumes = [np.linalg.slogdet(_spread(mode))[1] + size / 2 * np.log(2 * np.pi) for mode in modes]
    masses = np.add([mode.log_density for mode in modes], volumes)
    order = np.argsort(-masses, kind="stable")
    findings = target.model.findings + check_higher_ends(target, found)
    findings += target.check_mode(found.best.position)
    if not complete:
        text = (
            f"The search stopped at {len(modes)} modes, and was still finding more, so it may have "
            "missed the highest. If they differ only by labels, order the parameters; otherwise "
            "narrow the priors."
        )
        findings.append(warning("modes_incomplete", text, modes=len(modes)))
    return FoundModes(target, found, [modes[index] for index in order], masses[order], findings)


def _solutions(found: FoundModes) -> np.ndarray:
    """A number for each mode, shared by those of equal height that fit every row equally well."""
    whole, fits = found.target.model, list[np.ndarray]()
    nodes, numbers = list(whole.compilation.pointwise().values()), []
    for mode in found.modes:
        point = whole.layout.point(found.target.lift_mode(mode.position))
        fit = np.concatenate([[mode.log_density], *map(np.ravel, evaluate(nodes, point))])
        same = [np.allclose(fit, other, rtol=1e-9, atol=1e-4) for other in fits]
        numbers.append(same.index(True) if any(same) else len(fits))
        fits += [] if any(same) else [fit]
    return np.array(numbers)


def find_modes(target: SiteTarget, seed: int, init: Init, starts: int) -> Modes:
    found = all_modes(target, seed, init, starts)
    count, layout = found.survey.starts, found.target.layout
    modes = [make_mode(found.target, Survey(mode, [], count), True, seed) for mode in found.modes]
    findings = list(dict.fromkeys([*found.findings, *modes[0].findings]))
    sites = [site.name for site in layout.trace.latents]
    return Modes(modes, softmax(found.log_masses), _solutions(found), findings, sites)
