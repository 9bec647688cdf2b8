"""NUTS for a chunk of data sets."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from bayesjax.core.density import split
from bayesjax.core.findings import warning
from bayesjax.inference.chunks import Answers, Chunk
from bayesjax.mcmc import batched
from bayesjax.mcmc.batched import Run
from bayesjax.mcmc.integrator import Point
from bayesjax.mcmc.warmup import Settings
from bayesjax.posterior.target import Init
from bayesjax.results import diagnostics
from bayesjax.results.convergence import convergence, ebfmi
from bayesjax.results.members import Record

CHECKS = ("max_r_hat", "min_ess", "divergences")
_PAIRS = 4  # of the starts of dispersed chains: as many as a single NUTS fit has at most


@np.errstate(all="ignore")
def in_step(chunk: Chunk, settings: Settings, init: Init) -> Answers:
    """All the data sets follow one short warm-up, in one call for each window."""
    example, chains = chunk.group.example, settings.chains
    # All the chains start at one mode, so R-hat would not see a second.
    found = chunk.modes(True, init, pairs=_PAIRS)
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

    def advance(packed: Any, factors: Any) -> Any:
        return chunk.run(function, (packed, own, factors))

    run = batched.sample_batch(chunk.rng, advance, points, factors, settings)
    record = {"mode": chunk.mode_record(found, True)}
    return _checked(chunk, run._replace(centres=centres), usable, settings, record)


def _checked(
    chunk: Chunk, run: Run, usable: np.ndarray, settings: Settings, more: Record
) -> Answers:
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
        "gradient_evaluations": run.gradient_evaluations,
    }  # fmt: skip
    # In the narrowest types, since they could otherwise outweigh the draws.
    narrow = {
        "lp": stats.log_density.copy(), "energy": stats.energy.copy(),
        "acceptance_rate": stats.acceptance_rate.astype(np.float32),
        "n_steps": stats.n_steps.astype(np.uint16), "tree_depth": stats.tree_depth.astype(np.uint8),
    }  # fmt: skip
    chain = {"points": list(run.last), "tuning": run.tuning.state, "centres": run.centres}
    record = {"method": "nuts", "diagnostics": measured, "sample_stats": narrow, "chains": chain}
    return Answers(usable & healthy, [draws, checks], record | more, findings)
