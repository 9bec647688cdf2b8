"""The marginal mode and Laplace's approximation, for a chunk of hierarchical data sets.

The methods are those of a single fit, around one program of `approximate.arrows`. But where that
estimates the error of the effects' Gaussians, a batch removes it by importance weights, and leaves
a data set to a fit of its own if those are too uneven.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.sparse import coo_array, csgraph

from bayesjax.approximate import hyperparameters, importance
from bayesjax.approximate.arrows import Arrow, Conditional, conditional
from bayesjax.approximate.levels import Levels
from bayesjax.compiler.lowering import total
from bayesjax.compiler.passes import attempt
from bayesjax.core import policy
from bayesjax.core.density import Kind
from bayesjax.core.factors import Dense
from bayesjax.core.findings import decision, listed
from bayesjax.core.gaussian import Gaussian
from bayesjax.graph.algebra import degree
from bayesjax.inference.chunks import FAR_TAILS, Answers, Chunk
from bayesjax.inference.hierarchies import gaussian_block
from bayesjax.optimize import batched
from bayesjax.optimize.ascent import TOLERANCE, Limits
from bayesjax.optimize.batched import Found
from bayesjax.optimize.search import dispersed
from bayesjax.optimize.solver import reach
from bayesjax.posterior.groups import Group, Template
from bayesjax.posterior.joints import Pattern
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.quantities import Quantities
from bayesjax.posterior.target import Init
from bayesjax.results.members import Record
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import in_batches

_BLOCK = 32  # outer positions in one call, which divides each part of a round of nodes
_NODES = (512, 512)  # in a round, and unless a doubt calls for more
_INNER_STEPS, _ROUGH = 30, 1e-2  # Two more steps follow that decrement, and then the weights.
_OUTER_REACH = 3.0  # A scale of effects that is far too small has no gradient to bring it back.
_STEP = 1e-3  # of the differences that show how the inner mode moves, in standard deviations
# At so many standard deviations a Gaussian's draws end. If the log density has fallen by less than
# this share of the Gaussian's, the mass beyond them adds about a tenth to the effect's spread.
_FAR, _LEAST_FALL = 3.0, 0.55
_EFFECTIVE = 0.3  # the least share of the draws that must survive their weights


class Plan(NamedTuple):
    """How to integrate sites out of each data set of a group. The `marginal` is an example's."""

    marginal: MarginalTarget
    arrow: Arrow
    is_quadratic: bool


def _arrows(marginal: MarginalTarget) -> Iterator[Arrow]:
    """With ever more of the integrated sites, from the largest, in the blocks."""
    model, size = marginal.model, marginal.model.layout.size
    is_inner = model.layout.coordinates_of(marginal.integrated)
    outer, inner = np.flatnonzero(~is_inner), np.flatnonzero(is_inner)
    yield Arrow(outer, np.zeros((0, 0), int), inner)
    sites = [site for site in model.trace.latents if site.name in marginal.integrated]
    summed = model.compilation.summed
    value = total([*(term.elements for term in summed.terms), *summed.parts])
    pattern = attempt("pattern", lambda: Pattern(value, [s.position for s in sites]), [])
    if pattern is None or pattern.ties.size:
        return
    pairs = inner[pattern.entries[:, pattern.entries.min(axis=0) >= 0]]
    links = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), (size, size)).tocsr()
    names = [site.name for site in sorted(sites, key=lambda site: -site.position.size)]
    for count in range(1, len(names) + 1):
        chosen = np.flatnonzero(model.layout.coordinates_of(names[:count]))
        chosen = np.setdiff1d(chosen, inner[pattern.full])
        owners = csgraph.connected_components(links[chosen][:, chosen], directed=False)[1]
        if len(sizes := np.unique(np.bincount(owners))) == 1:
            blocks = chosen[np.argsort(owners, stable=True)].reshape(-1, sizes[0])
            yield Arrow(outer, blocks, np.setdiff1d(inner, chosen))


def plan(group: Group, sites: Collection[str]) -> Plan | None:
    """None where only a single fit can cope, or would be quicker."""
    if not policy.repays_stacking(len(group.indices), is_nested=True):
        return None
    example, traits = group.examples[-1], group.density.traits
    kinds = example.layout.kinds[example.layout.coordinates_of(sites)]
    is_special = example.layout.circular.any() or np.any(kinds == Kind.LOGIT) or traits.thins
    if is_special or (traits.first, traits.second) != ("reverse", "forward"):
        return None
    try:
        marginal = MarginalTarget(example.model, list(sites))
        parts = marginal.integrand
    except Error:  # Each data set will say why.
        return None
    arrow = min(_arrows(marginal), key=lambda own: own.blocks.shape[1] + own.border.size)
    widths = arrow.blocks.shape[1], arrow.border.size
    if gaussian_block(example) or not policy.integrates_together(
        group.density, sum(widths), max(widths)
    ):
        return None
    is_quadratic = not kinds.any() and degree([parts.value], parts.inner).power <= 2
    return Plan(marginal, arrow, is_quadratic)


@dataclass(frozen=True)
class _Conditions:
    jacobian: bool
    __name__ = "conditions"

    def __call__(self, points: Any, rows: Any, template: Template, *shared: Any) -> Conditional:
        def one(owner: Any, outer: Any, start: Any) -> Conditional:
            density = template.member([array[owner] for array in rows], self.jacobian).density
            return conditional(density, shared[0], outer, start, shared[1])

        return jax.vmap(one)(*points)


def _reported(rows: Any, template: Template) -> Any:
    return jax.vmap(lambda own, *at: batched.reported(template.member(own), *at))(*rows)


def _inner_rows(centre: Conditional) -> np.ndarray:
    """Rows that factor the covariance of the effects, by data set."""
    count, size = centre.mode.shape
    return centre.factor.apply(np.eye(size)[:, None].repeat(count, axis=1)).swapaxes(0, 1)


class _Marginals:
    """The marginal densities of a chunk's data sets, each of which starts its inner searches where
    the highest so far ended."""

    def __init__(self, chunk: Chunk, plan: Plan, jacobian: bool, init: Init) -> None:
        self._chunk, self._plan, self._function = chunk, plan, _Conditions(jacobian)
        example, count = chunk.group.example, len(chunk.rows[0])
        self._first = example.placed(init, example.hints.centre)[0]
        self._starts = np.tile(self._first[plan.arrow.inner], (count, 1))
        self._heights, self._rows = np.full(count, -np.inf), example.placement.put(chunk.rows)
        self._moves = np.zeros(0)  # of each inner mode, along the axes of the outer Gaussian
        self._reach = reach(chunk.group.density, example.layout.kinds)

    def at(
        self,
        owners: np.ndarray,
        outer: np.ndarray,
        tolerance: float = TOLERANCE,
        starts: Any = None,
    ) -> Conditional:
        arrow, limits = self._plan.arrow, None
        if not self._plan.is_quadratic:
            limits = Limits(np.int32(_INNER_STEPS), self._reach[arrow.inner], np.float64(tolerance))
        points = owners, outer, self._starts[owners] if starts is None else starts
        shared = self._rows, self._chunk.group.template, arrow, limits
        return in_batches(self._function, points, _BLOCK, *shared)

    def _slopes(self, owners: np.ndarray, outer: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found = self.at(owners, outer)
        higher = np.flatnonzero(found.marginal > self._heights[owners])
        higher = higher[np.argsort(found.marginal[higher])]  # The last of each is kept.
        self._heights[owners[higher]] = found.marginal[higher]
        self._starts[owners[higher]] = found.mode[higher]
        return found.marginal, found.gradient + 0 * found.marginal[:, None]

    def modes(self, steps: int = batched.STEPS) -> Found:
        """With the sites at each, whose errors include those of the outer coordinates."""
        chunk, (marginal, arrow, _) = self._chunk, self._plan
        own, outer, count = chunk.group.example.hints, arrow.outer, len(self._heights)
        hints = replace(
            own, kinds=own.kinds[outer], centre=own.centre[outer], width=own.width[outer]
        )
        shaped = replace(chunk.group.density.traits, shapes=marginal.layout.shapes)
        further = dispersed(chunk.rng, replace(chunk.group.density, traits=shaped), hints, None, 2)
        starts = np.tile([self._first[outer], *further], (count, 1, 1))
        limits = np.where(hints.kinds == Kind.REAL, np.inf, _OUTER_REACH)
        found = batched.on_host(self._slopes, starts, np.fmin(limits, self._reach[outer]), steps)
        centre = self.at(owners := np.arange(count), found.position)
        self._starts, clean = np.nan_to_num(centre.mode), found.clean & np.isfinite(centre.marginal)
        if not self._plan.is_quadratic:  # The effects may have another mode on the opposite side.
            mirrored = 2 * own.centre[arrow.inner] - self._starts
            other = self.at(owners, found.position, starts=mirrored)
            clean &= ~(np.abs(other.marginal - centre.marginal) > 1e-6)
            clean &= np.isnan(other.marginal) | np.isclose(other.mode, centre.mode, 1e-4).all(
                axis=1
            )
        position, columns = (
            arrow.position(found.position, centre.mode),
            self._columns(found, centre),
        )
        sites, errors = chunk.run(_reported, (chunk.rows, position, columns))
        return found._replace(clean=clean, sites=sites, errors=errors)

    def _columns(self, found: Found, centre: Conditional) -> np.ndarray:
        """Rows that factor the covariance of the whole position, by data set."""
        arrow, (count, size), rows = self._plan.arrow, found.position.shape, found.factor.mT
        points = found.position[:, None] + _STEP * np.concatenate([rows, -rows], axis=1)
        modes = self.at(np.arange(count).repeat(2 * size), points.reshape(-1, size)).mode
        moves = np.subtract(*modes.reshape(count, 2, size, -1).swapaxes(0, 1)) / (2 * _STEP)
        self._moves = np.nan_to_num(moves)
        inner = _inner_rows(centre)
        fixed = arrow.position(np.zeros((*inner.shape[:2], size)), inner)
        return np.concatenate([arrow.position(rows, moves), fixed], axis=1)

    def least_falls(self, found: Found) -> np.ndarray:
        """By data set, how little the density may fall along an effect's line, as a share of its
        Gaussian's fall. No weights can make up for a tail that the draws do not reach."""
        centre = self.at(np.arange(len(found.position)), found.position)
        covariance = (rows := _inner_rows(centre)).mT @ rows
        lines = _FAR * covariance / np.sqrt(covariance.diagonal(0, 1, 2))[..., None]
        ends = centre.mode[:, None] + np.hstack([0 * lines[:, :1], lines, -lines])
        outer = found.position[:, None].repeat(ends.shape[1], axis=1)
        values = self._chunk.values(self._plan.arrow.position(outer, ends))
        return np.fmin.reduce(values[:, :1] - values[:, 1:], axis=1) / (_FAR**2 / 2)

    def record(self, found: Found) -> Record:
        state = {"integrated": self._plan.marginal.integrated}
        return self._chunk.mode_record(found, self._function.jacobian) | {"target": state}

    def drawn(self, row: int, start: Gaussian, draws: int) -> tuple[Any, ...] | None:
        """For one data set: positions, the log density of their effects' Gaussians on the scale of
        the joint density, and the Pareto k of their nodes. None if those leave any doubt."""
        rng, (marginal, arrow, _), parts = self._chunk.rng, self._plan, list[Conditional]()

        def estimator(nodes: np.ndarray) -> tuple[np.ndarray, ...]:
            first = sum(len(part.marginal) for part in parts)
            # A call takes as long as its farthest node, so those go together.
            order = np.argsort(np.abs(scores := start.whiten(nodes)).max(axis=1))
            guesses = self._starts[row] + np.clip(scores[order], -2, 2) @ self._moves[row]
            parts.append(found := self.at(np.full(len(nodes), row), nodes[order], _ROUGH, guesses))
            back = np.argsort(order)
            return found.marginal[back], first + back, 0 * nodes, found.gradient[back]

        levels, quantities = Levels(start, []), Quantities(marginal.layout)
        nodes = hyperparameters.integrate(rng, estimator, levels, quantities, _NODES)
        if not nodes.weights.reliable or nodes.noise.max() > 1 or nodes.failed.mean() >= FAR_TAILS:
            return None
        chosen = importance.resample(rng, nodes.weights.weights, draws)
        places = np.array(nodes.positions)[chosen]
        own = jax.tree.map(lambda *arrays: np.concatenate(arrays)[places], *parts)
        noise = rng.standard_normal(own.mode.shape)
        positions = arrow.position(
            nodes.nodes[chosen], own.mode + own.shift + own.factor.apply(noise)
        )
        return positions, own.joint - np.vecdot(noise, noise) / 2, nodes.weights.pareto_k


@np.errstate(all="ignore")
def marginal_modes(chunk: Chunk, plan: Plan, jacobian: bool, init: Init, steps: int) -> Answers:
    marginals = _Marginals(chunk, plan, jacobian, init)
    found = marginals.modes(steps)
    return Answers(found.clean, chunk.mode_tables(found), marginals.record(found), {})


@np.errstate(all="ignore")
def integrated(chunk: Chunk, plan: Plan, draws: int, init: Init, chose: bool) -> Answers:
    """It says so if it `chose` the sites to integrate out."""
    marginals, count = _Marginals(chunk, plan, True, init), max(draws, importance.CHECKED)
    found, size = marginals.modes(), chunk.group.density.size
    clean, tails = found.clean.copy(), np.full(len(found.clean), np.nan)
    if not plan.is_quadratic:
        clean &= marginals.least_falls(found) > _LEAST_FALL
    positions, logs = np.zeros((len(clean), count, size)), np.zeros((len(clean), count))
    for row in np.flatnonzero(clean[: len(chunk.indices)]):
        drawn = marginals.drawn(row, Gaussian(found.position[row], Dense(found.factor[row])), count)
        clean[row] = drawn is not None
        if drawn is not None:
            positions[row], logs[row], tails[row] = drawn
    ratios = [] if plan.is_quadratic else chunk.values(positions) - logs
    for row in np.flatnonzero(clean[: min(len(ratios), len(chunk.indices))]):
        weights = importance.weigh(np.where(np.isfinite(ratios[row]), ratios[row], -np.inf))
        clean[row] = weights.reliable and weights.effective_size >= _EFFECTIVE * count
        positions[row] = positions[row, importance.resample(chunk.rng, weights.weights, count)]
    sites, checks = plan.marginal.integrated, {"pareto_k": tails}
    text = f"The model is hierarchical, so {listed(sites)} were integrated out."
    findings = {row: [decision("marginalised", text, sites)] * chose for row in range(len(clean))}
    record = checks | {
        "method": "marginal laplace", "mode": marginals.record(found), "integrated": sites,
        "log_ratios": np.zeros((len(clean), draws), np.int8),
        "target": {"integrated": () if chose else sites},
    }  # fmt: skip
    return Answers(clean, [chunk.draws(positions[:, None, :draws]), checks], record, findings)
