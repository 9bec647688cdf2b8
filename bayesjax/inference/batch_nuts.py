"""NUTS for a chunk of data sets."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bayesjax.core import policy
from bayesjax.core.density import split
from bayesjax.core.findings import decision, warning
from bayesjax.graph.closure import Closure
from bayesjax.inference.chunks import Answers, Chunk
from bayesjax.inference.reparameterisation import AGREED, ROUNDS
from bayesjax.mcmc import batched
from bayesjax.mcmc.batched import Run
from bayesjax.mcmc.integrator import Point
from bayesjax.mcmc.warmup import Settings
from bayesjax.optimize.outcome import log_density_by_rows
from bayesjax.posterior.groups import Group, closed, signature
from bayesjax.posterior.reparameterised import ReparameterisedTarget, reparameterised
from bayesjax.posterior.target import Init
from bayesjax.results import diagnostics
from bayesjax.results.convergence import convergence, ebfmi

CHECKS = ("max_r_hat", "min_ess", "divergences")
_CAUTIOUS = 0.9  # a target acceptance for hierarchies, since a divergence means fitting again
_PAIRS = 4  # of the starts of dispersed chains: as many as a single NUTS fit has at most


class Rescaling(NamedTuple):
    """The change of coordinates of a group's effects, as an example has it."""

    target: ReparameterisedTarget
    change: Closure


def rescaling(group: Group) -> Rescaling | None:
    """None unless one map suits all the examples, and they are enough to repay its compiling."""
    if not policy.repays_stacking(len(group.indices), is_nested=False):
        return None
    coupled, found = policy.by_differences(group.density), []
    for example in group.examples:
        if (target := reparameterised(example, coupled)) is None:
            return None
        found.append(Rescaling(target, closed(target.standardisation.change, target.placement)[0]))
    if len({signature(own.change) for own in found}) > 1:
        return None
    leaves = zip(*(jax.tree.leaves(own.change) for own in found))
    return found[0] if all(np.array_equal(a, own[0]) for own in leaves for a in own) else None


def _rescaled(chunk: Chunk, rescaling: Rescaling) -> tuple[Chunk, np.ndarray]:
    """The chunk in coordinates that are fitted to each data set, as by `by_search`, and the starts
    of its searches there."""
    target, own = rescaling.target, chunk.rows
    template = replace(chunk.group.template, change=rescaling.change)
    group = chunk.group._replace(template=template)
    maps = [target.standardisation] * len(own[0])

    def fitted() -> Chunk:
        data = [np.stack(column) for column in zip(*(map.data for map in maps))]
        return chunk._replace(group=group, rows=[*own, *data])

    starts = chunk.starts(None, _PAIRS)
    starts[:, :, target.rescaled] = chunk.rng.uniform(-2, 2, starts.shape[1:])[:, target.rescaled]
    starts[:, 0], is_open = target.hints.centre, np.arange(len(maps)) < len(chunk.indices)
    for steps in ROUNDS:
        end = fitted().modes(starts, steps=steps, is_near=True)
        for row in np.flatnonzero(is_open):
            is_open[row] = False
            with contextlib.suppress(np.linalg.LinAlgError):
                inverse = np.linalg.inv(end.factor[row])
                at = end.position[row], end.gradient[row], inverse.T @ inverse
                maps[row], starts[row, 0], change = maps[row].refined(*at)
                is_open[row] = not (steps and end.definite[row] and change < AGREED)
        if not is_open.any():
            break
    return fitted(), starts


@np.errstate(all="ignore")
def in_step(chunk: Chunk, settings: Settings, init: Init, rescaling: Rescaling | None) -> Answers:
    """All the data sets follow one short warm-up, in one call for each window."""
    example, chains, leaves = chunk.group.example, settings.chains, len(chunk.rows)
    if rescaling:
        chunk, starts = _rescaled(chunk, rescaling)
        settings = replace(settings, target_accept=settings.target_accept or _CAUTIOUS)
    # All the chains start at one mode, so R-hat would not see a second.
    found = chunk.modes(starts if rescaling else chunk.starts(init, _PAIRS))
    count, size = found.position.shape
    factors = np.where(found.clean[:, None, None], found.factor, np.eye(size))
    offsets = 1.5 * chunk.rng.standard_normal((count, chains, size)) @ factors.mT
    placed, fixed = example.placed(init, example.centre)
    starts = np.where(fixed, placed, np.nan_to_num(found.position)[:, None] + offsets)
    points = Point(starts, *chunk.slopes(starts))
    usable = found.clean & np.isfinite(points.log_density + points.gradient.sum(axis=2)).all(axis=1)
    if not usable.any():
        return Answers(usable, [], {}, {})
    # A data set without sound starts runs as a copy of one that has them.
    stand_in, centres = np.where(usable, np.arange(count), usable.argmax()), None
    rows, points, factors = jax.tree.map(lambda a: a[stand_in], (chunk.rows, points, factors))
    own = example.placement.put(rows) if example.placement.replicas == 1 else rows
    chunk = chunk._replace(rows=own)
    if has_angles := bool(example.layout.circular.any()):
        centres = example.layout.centres(found.position[stand_in])
        own, points = (own, centres), batched.confined(points, centres)
    function = batched.Advance(example.placement.accelerated, has_angles)

    def advance(packed: Any, gaussians: Any) -> Any:
        return chunk.run(function, (packed, own, gaussians))

    def log_density(row: int) -> Any:
        return log_density_by_rows(chunk.density(row))

    # An angle may be moved by a whole turn, and chains in lockstep share one centre.
    turns = settings.trajectory == "auto" and not (has_angles or function.lockstep)
    run = batched.sample_batch(
        chunk.rng, advance, points, factors, settings, log_density if turns else None
    )
    answers = _checked(chunk, run._replace(centres=centres), usable, settings)
    if not rescaling:
        return answers._replace(record=answers.record | {"mode": chunk.mode_record(found, True)})
    target, record = rescaling.target, answers.record
    record["chains"] |= {"coordinates": rows[leaves:], "positions": run.positions.copy()}
    record["diagnostics"]["start"] += f", {target.description}"
    note = decision("reparameterised", f"NUTS ran {target.description}.", target.sites)
    findings = {row: [*answers.findings.get(row, ()), note] for row in range(count)}
    return answers._replace(findings=findings)


def _checked(chunk: Chunk, run: Run, usable: np.ndarray, settings: Settings) -> Answers:
    stats, (count, chains, length, _) = run.stats, run.positions.shape
    draws, names = (
        chunk.draws(run.positions),
        [s.name for s in chunk.group.example.model.trace.latents],
    )
    latent = np.concatenate([draws[name].reshape(count, chains, length, -1) for name in names], 3)
    columns = np.moveaxis(latent, 0, 2).reshape(chains, length, -1)
    r_hat, bulk, tail = measures = [array.reshape(count, -1) for array in convergence(columns)]
    worst, least = np.fmax.reduce(r_hat, 1), np.fmin.reduce(np.fmin(bulk, tail), 1)
    checks = dict(zip(CHECKS, (worst, least, stats.diverging.sum((1, 2)))))
    cut_short = np.sum(stats.n_steps == 2**settings.max_depth - 1, axis=(1, 2))
    shares = cut_short / (chains * length)
    healthy, mixed = diagnostics.screen(checks, stats.energy, shares, r_hat.shape[1])
    findings = {}
    for row in np.flatnonzero(~mixed):
        figures = f"R-hat {worst[row]:.3f}; ESS {least[row]:.0f}"
        text = f"The draws are too few for their checks ({figures}). Ask for more."
        findings[row] = [warning("too_few_draws", text, r_hat=worst[row], ess=least[row])]
    shapes = tuple(draws[name].shape[3:] for name in names)
    by_site = [dict(zip(names, split(array, shapes))) for array in measures]
    measured = dict(zip(("r_hat", "ess_bulk", "ess_tail"), by_site)) | {
        "ebfmi": ebfmi(stats.energy.reshape(-1, length)).reshape(count, chains),
        "start": "the mode", "max_depth_hits": cut_short, "warmup": run.warmup,
        "step_size": run.tuning.step_size, "target_accept": run.tuning.target_accept,
        "gradient_evaluations": run.gradient_evaluations, "quarter_turns": run.tuning.turns,
    }  # fmt: skip
    # In the narrowest types, since they could otherwise outweigh the draws.
    narrow = {
        "lp": stats.log_density.copy(), "energy": stats.energy.copy(),
        "acceptance_rate": stats.acceptance_rate.astype(np.float32),
        "n_steps": stats.n_steps.astype(np.uint16), "tree_depth": stats.tree_depth.astype(np.uint8),
    }  # fmt: skip
    chain = {"points": list(run.last), "tuning": run.tuning.state, "centres": run.centres}
    record = {"method": "nuts", "diagnostics": measured, "sample_stats": narrow, "chains": chain}
    return Answers(usable & healthy, [draws, checks], record, findings)
