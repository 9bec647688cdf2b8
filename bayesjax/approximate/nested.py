"""The evidence by BlackJAX's nested slice sampling (Skilling 2006; Yallup et al. 2025)."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from scipy.special import logsumexp

from bayesjax.approximate.normaliser import Estimate
from bayesjax.core.density import Density
from bayesjax.runtime.execution import Compiled, in_parallel

LIVE, RUNS = 300, 4  # independent runs share the cores, and check each other
_DELETED = 75  # points that one step replaces
_LEFT = 0.01  # of the evidence, which the live points may still hold at the end
_MOST_STEPS = 2000  # enough for a posterior that has e**-500 of the prior's volume


def _step(positions: Any, bits: Any, prior: Density, likelihood: Density) -> Any:
    import blackjax

    def log_likelihood(position: Any) -> Any:
        return jax.numpy.fmax(likelihood(position), -np.inf)

    slices = max(5, 3 * positions.shape[1])
    sampler = blackjax.nss(prior, log_likelihood, num_inner_steps=slices, num_delete=_DELETED)
    key = jax.random.wrap_key_data(bits, impl="threefry2x32")
    state, info = sampler.step(key, sampler.init(positions))
    return state.particles.position, state.particles.loglikelihood, info.particles.loglikelihood


def by_nesting(
    rng: np.random.Generator, prior: Density, likelihood: Density, starts: np.ndarray
) -> Estimate:
    """`starts` are `RUNS * LIVE` draws from the prior. Each run estimates the volumes of its own
    shells, and simulating those gives its error."""
    runs = list(zip(starts.reshape(RUNS, LIVE, -1), rng.spawn(RUNS)))
    step = Compiled(_step, runs[0][0], np.zeros(2, np.uint32), prior, likelihood).wait()
    rivals = LIVE - np.arange(_DELETED)  # the live points at each death of a step

    def run(start: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
        (positions, rng), deaths, found = start, list[np.ndarray](), -np.inf
        for count in range(1, _MOST_STEPS):
            bits = rng.integers(2**32, size=2, dtype=np.uint32)
            positions, live, dead = step(positions, bits, prior, likelihood)
            deaths.append(np.sort(dead))
            volume = -count * np.sum(1 / rivals)
            found = np.logaddexp(found, logsumexp(dead) + volume - np.log(LIVE))
            if live.max() + volume < found + np.log(_LEFT):
                break
        else:
            return np.array([np.nan])
        heights = np.concatenate([*deaths, np.sort(live)])
        counts = np.append(np.tile(rivals, count), np.arange(LIVE, 0, -1))
        shrinks = -rng.standard_exponential((100, counts.size)) / counts
        shells = np.cumsum(shrinks, axis=1) - shrinks + np.log(-np.expm1(shrinks))
        return logsumexp(heights + shells, axis=1)

    simulated = in_parallel(run, runs)
    values = np.array([own.mean() for own in simulated])
    if np.isnan(values).any():
        return Estimate(np.nan, np.inf, "the prior is too wide for it to finish")
    spread = np.sqrt(np.mean([own.var() for own in simulated]))
    scatter = values.std(ddof=1)  # It exceeds the spread if the slices mix poorly or miss a mode.
    doubt = f"its runs disagree, by {np.ptp(values):.1f}" if scatter > 2.7 * spread else ""
    return Estimate(float(values.mean()), float(max(spread, scatter) / RUNS**0.5), doubt)
