"""Draw the inner coordinates of a marginal density, given the outer ones."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bayesjax.approximate import integration
from bayesjax.approximate.evaluator import Evaluator
from bayesjax.approximate.integration import Conditional, Slopes, Status
from bayesjax.core.gaussian import Gaussian
from bayesjax.runtime.execution import in_parallel

_TOLERANCE = 1e-4  # of the decrement. That leaves a log weight wrong by about a hundredth.
_STEP = 0.1  # of the differences that predict the inner mode, in standard deviations
_REACH = 3.0  # standard deviations, beyond which the prediction is not followed
_PILOT = 256  # draws that tell how many fall within bounds
_MOST_TRIES = 64  # for each draw that is kept
_PROBED = 8  # coordinates
_PAIRS = 16  # of opposite draws, in a round of `variance_errors`
STEPS = 2 * np.sinh(np.linspace(-2.5, 2.5, 25))  # along them, in standard deviations


class Drawn(NamedTuple):
    marginal: Any  # with the Jacobian; NaN if the inner search failed
    positions: Any  # in the model's own coordinates
    log_ratios: Any  # of the true inner density to the Gaussian
    gradients: Any  # of the marginal; NaN where the draws needed none


class Drawer:
    """Makes `each` draws at an outer position, from `size` normals each. Compiling starts at
    once."""

    def __init__(self, evaluator: Evaluator, each: int) -> None:
        joint, self._evaluator = evaluator.joint, evaluator
        self.each, self.size = each, joint.plan.size
        self._start = np.asarray(joint.start)
        self._tries = 0  # for each draw, if any may be out of bounds
        self._trend: tuple[Gaussian, np.ndarray] | None = None
        self._program = evaluator.compiled(
            integration.draw, np.zeros(evaluator.locations.size),
            integration.unstarted(joint), np.zeros((each, self.size)), np.ones(each), self._start,
        )  # fmt: skip

    def near(self, start: np.ndarray, gaussian: Gaussian | None = None) -> Drawer:
        """With inner searches that begin at `start`. If that is the inner mode at the centre of a
        `gaussian` of the outer coordinates, they begin where its trend leads."""
        drawer, evaluator = copy.copy(self), self._evaluator
        drawer._start = start
        if gaussian is not None and not evaluator.joint.structure.quadratic:
            ahead = gaussian.place(_STEP * np.eye(gaussian.mean.size))
            ends = in_parallel(lambda position: evaluator.search(position, start)[::3], ahead)
            slopes = [np.where(status == Status.CONVERGED, end - start, 0) for end, status in ends]
            drawer._trend = gaussian, np.array(slopes) / _STEP
        return drawer

    def bounded(self, rng: np.random.Generator, centre: np.ndarray) -> Drawer | None:
        """One whose `draw` rejects infinite positions, and weighs each outer position by the share
        that is left. None if hardly any are, at this typical position."""
        drawer, noise = copy.copy(self), self.noise(rng, 1, -(-_PILOT // self.each))
        share = np.isfinite(self(centre[None], noise).positions).all(axis=-1).mean()
        drawer._tries = 1 if share > 0.9 else int(min(2 / max(share, 1e-9), _MOST_TRIES))
        return drawer if share * _MOST_TRIES > 0.5 else None

    def noise(self, rng: np.random.Generator, count: int, times: int = 1) -> np.ndarray:
        return rng.standard_normal((count, times * self.each, self.size))

    def draw(self, rng: np.random.Generator, outer: np.ndarray) -> Drawn:
        if not self._tries:
            return self(outer, self.noise(rng, len(outer)))
        parts = np.array_split(outer, -(-len(outer) * self._tries * self.each * self.size // 2**23))
        drawn = (self(own, self.noise(rng, len(own), self._tries)) for own in parts if len(own))
        return Drawn(*map(np.concatenate, zip(*map(self._kept, drawn))))

    @np.errstate(all="ignore")
    def _kept(self, drawn: Drawn) -> Drawn:
        inside = np.isfinite(drawn.positions).all(axis=-1)
        turns = np.arange(self.each) % np.maximum(inside.sum(axis=1, keepdims=True), 1)
        rows = np.arange(len(inside))[:, None]
        kept = rows, np.argsort(~inside, stable=True)[rows, turns]
        marginal = drawn.marginal + np.log(inside.mean(axis=1))
        return Drawn(marginal, drawn.positions[kept], drawn.log_ratios[kept], np.nan * drawn[3])

    def __call__(self, outer: np.ndarray, noise: np.ndarray) -> Drawn:
        """A draw for each row of noise. Every position has the same multiple of `each`."""
        found = self._in_batches(lambda rows: self._batch(outer[rows], noise[rows]), len(outer))
        return Drawn(*map(np.concatenate, zip(*found)))

    def log_ratios(self, outer: np.ndarray, noise: np.ndarray, size: float = 1.0) -> np.ndarray:
        """Of the draws from the same rows of noise at every position. With a `size` below 1, they
        are those of a density that is nearer to a Gaussian: its nth derivatives are smaller by the
        power `n - 2` of that."""

        def ratios(rows: slice) -> np.ndarray:
            return self._batch(outer[rows], size * noise[None], size**2).log_ratios / size**2

        return np.concatenate(self._in_batches(ratios, len(outer)))

    def _in_batches[T](self, function: Callable[[slice], T], count: int) -> list[T]:
        self._evaluator.wait()
        self._program.wait()
        batch = self._evaluator.batch
        return in_parallel(function, (slice(at, at + batch) for at in range(0, count, batch)))

    def _conditions(self, outer: np.ndarray) -> Conditional:
        if self._trend is None:
            return self._evaluator.conditions(outer, self._start, _TOLERANCE)
        scores = np.clip(self._trend[0].whiten(outer), -_REACH, _REACH)
        found = self._evaluator.conditions(outer, self._start + scores @ self._trend[1], _TOLERANCE)
        failed = np.asarray(found.status)[: len(outer), None] != Status.CONVERGED
        if not failed.any():
            return found
        starts = np.where(failed, self._start, np.asarray(found.inner)[: len(outer)])
        return self._evaluator.conditions(outer, starts, _TOLERANCE)

    def _placed(self, outer: np.ndarray, found: Conditional, *moves: Any) -> list[np.ndarray]:
        return [np.asarray(a)[: len(outer)] for a in self._program(outer, found, *moves)[:3]]

    @np.errstate(all="ignore")
    def _shifts(self, outer: np.ndarray, found: Conditional, slopes: Slopes) -> np.ndarray:
        """Where the density is nothing like its expansion, as under separation, nor is the shift,
        so it is held to a standard deviation."""
        sizes = np.max(np.abs(slopes.shift) / slopes.spread, axis=1)
        if not np.any(sizes > 1):
            return slopes.shift
        change = self._placed(outer, found, 0.0, 1.0, slopes.shift)[2][:, 0]
        sound = np.abs(change + slopes.drop) < slopes.drop / 2
        return slopes.shift / np.where(sound, 1.0, np.maximum(sizes, 1))[:, None]

    def _batch(self, outer: np.ndarray, noise: np.ndarray, step: float = 1.0) -> Drawn:
        found, shifts, gradients = self._conditions(outer), np.zeros(()), np.nan * outer
        if not self._evaluator.joint.structure.quadratic:
            slopes = self._evaluator.derivatives(outer, found)
            shifts, gradients = self._shifts(outer, found, slopes), slopes.gradient
        parts = np.split(noise, noise.shape[1] // self.each, axis=1)
        marginal, *rest = zip(*(self._placed(outer, found, part, step, shifts) for part in parts))
        return Drawn(marginal[0], *map(np.hstack, rest), gradients)  # type: ignore

    @np.errstate(all="ignore")
    def most_skewed(self, position: np.ndarray) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """The inner coordinates that the skewness shifts most; the log density at `STEPS` along the
        line of each; and how one step moves the model's position."""
        evaluator, outer = self._evaluator, position[None]
        found, lines = evaluator.conditions(outer, self._start), []
        slopes = evaluator.derivatives(outer, found)
        steps = np.resize(STEPS, (-(-STEPS.size // self.each), self.each))
        for index in np.argsort(-np.abs(slopes.shift[0]) / slopes.spread[0])[:_PROBED]:
            force = (np.arange(self.size) == index) / slopes.spread[0, index]
            line = evaluator.derivatives(outer, found, forces=force).response
            _, positions, logs = map(
                np.hstack, zip(*(self._placed(outer, found, 0.0, own, line) for own in steps))
            )
            move = (positions[0, 1] - positions[0, 0]) / (STEPS[1] - STEPS[0])
            lines.append((int(index), logs[0, : STEPS.size], move))
        return lines

    def variance_errors(
        self, rng: np.random.Generator, position: np.ndarray
    ) -> Iterator[np.ndarray]:
        """Endless rounds of rows, whose mean is the share by which each inner coordinate's true
        variance exceeds its Gaussian's, to the second order.

        Let `d(u)` be where a Newton step with the mode's Hessian leads from `u`, less the mode.
        Stein's identity makes the excess `var(d) + cov(d, u)`. Its `shift` away from the mode holds
        that step, so differences along draws give both terms, for all coordinates at once.
        """
        evaluator = self._evaluator
        outer = np.tile(position, (min(evaluator.batch, _PAIRS), 1))
        found = evaluator.conditions(outer, self._start)
        slopes, mode = evaluator.derivatives(outer[:1], found), np.asarray(found.inner)
        shift = self._shifts(outer[:1], found, slopes)

        def pulled(offsets: np.ndarray) -> np.ndarray:
            inner = mode + shift
            inner[: len(offsets)] += _STEP * offsets
            moved = evaluator.derivatives(outer[: len(offsets)], found._replace(inner=inner))
            return (moved.shift + _STEP * offsets) / slopes.spread

        def differences(noise: np.ndarray) -> np.ndarray:
            offsets = (np.asarray(self._program(outer, found, noise, 0.0, 0.0)[3]) - mode)[
                : len(outer)
            ]
            ahead, behind = pulled(offsets), pulled(-offsets)
            linear = (ahead - behind) / (2 * _STEP) * offsets / slopes.spread
            return np.stack([linear, (ahead + behind - 2 * centre) / (2 * _STEP**2)])

        centre, calls = pulled(0 * shift), -(-_PAIRS // len(outer))
        while True:
            noises = [self.noise(rng, len(outer)) for _ in range(calls)]
            linear, bent = np.hstack(in_parallel(differences, noises))
            yield linear + (bent - bent.mean(axis=0)) ** 2 * len(bent) / (len(bent) - 1)

    def variance_shares(self, centre: np.ndarray, outer: np.ndarray) -> np.ndarray:
        """Of each inner coordinate's variance, the share that is its Gaussian's at the `centre`.
        The rest is that of its mode, over these outer draws."""

        def modes(rows: slice) -> np.ndarray:
            found, count = self._conditions(outer[rows]), len(outer[rows])
            converged = np.asarray(found.status)[:count] == Status.CONVERGED
            return np.asarray(found.inner)[:count][converged]

        own = self._evaluator.derivatives(centre[None], self._conditions(centre[None])).spread[0]
        return 1 / (1 + np.vstack(self._in_batches(modes, len(outer))).var(axis=0) / own**2)
