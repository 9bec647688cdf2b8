"""Find the chains that are stuck in a mode of negligible mass.

The mass around a chain is the height of its mode times a volume, and both come from its draws and
their gradients. For a Gaussian with independent coordinates they are exact from any draws, however
few and however slowly they mix. So their noise does not grow with the dimension as that of the mean
log density does.
"""

from __future__ import annotations

import numpy as np

from bayesjax.core.factors import Factor
from bayesjax.mcmc.chains import Window

_NEGLIGIBLE = 10.0  # in log mass: a share of 5e-5, where one of 0.01 would matter
_ERRORS = 4.0  # times each measure of the estimate's error, that the gap must exceed besides
_PARTS, _SHORTEST = 3, 16  # of a window, of which the first is spent arriving
_STIFFER = 10.0  # the factor by which the steps of a stranded chain are shorter than most
_PATIENCE = 15  # parts of a window, in which at its present rate it would not catch up


def _log_masses(positions: np.ndarray, forces: np.ndarray, values: np.ndarray) -> np.ndarray:
    """From whitened draws along the last axis but one: the log mass up to a constant, and how far
    from independent and Gaussian the draws are, in the same units."""
    pull = forces.mean(axis=-2)
    positions, forces = (a - a.mean(axis=-2, keepdims=True) for a in (positions, forces))
    spread, steepness = np.mean(positions**2, axis=-2), np.mean(forces**2, axis=-2)
    virial, variance = -np.mean(positions * forces, axis=-2), np.sqrt(spread / steepness)
    mass = values.mean(axis=-1) + np.sum(virial + pull**2 * variance + np.log(variance), -1) / 2
    fit = np.clip(virial / np.sqrt(spread * steepness), 0.05, 1)
    return np.stack([mass, -np.log(fit).sum(axis=-1) / 2])


@np.errstate(all="ignore")
def stranded(window: Window) -> np.ndarray:
    """Which chains can hardly move, in a place that is both lower and of less mass than that of
    the others. Their gradients would spoil the metric for all. The volume is judged from the size
    of the gradients alone, which needs no movement but undervalues a ridge. So it is no test for a
    chain that began at a mode."""
    (_, length, size), stats = window.positions.shape, window.stats
    early, late = np.s_[:, length // 3 : 2 * length // 3], np.s_[:, 2 * length // 3 :]
    heights, steps = stats.log_density[late].mean(axis=1), np.log(stats.step_size[late]).mean(1)
    masses = heights - np.log(np.abs(window.gradients[late])).mean(axis=1).sum(axis=1)
    gaps = np.minimum(np.median(heights) - heights, np.median(masses) - masses)
    is_slow = _PATIENCE * (heights - stats.log_density[early].mean(axis=1)) < gaps
    is_stiff = steps < np.median(steps) - np.log(_STIFFER)
    return (gaps > _NEGLIGIBLE + 2 * _ERRORS * size**0.5) & is_slow & is_stiff


@np.errstate(all="ignore")
def negligible(window: Window, metric: Factor) -> np.ndarray:
    """Which chains are surely in such a mode. One that is still climbing, or does not move, is
    not."""
    chains, length, size = window.positions.shape
    if (part := length // _PARTS) < _SHORTEST or chains < 2:
        return np.zeros(chains, bool)
    kept = np.s_[:, -2 * part :]
    positions = (window.positions[kept] - window.positions[:, -1:]).reshape(-1, size)
    forces = metric.apply_transposed(window.gradients[kept])
    positions, forces = (
        a.reshape(chains, 2, part, size) for a in (metric.solve(positions), forces)
    )
    values = window.stats.log_density[kept].reshape(chains, 2, part)
    masses, misfits = _log_masses(positions, forces, values)
    noise, misfit = np.ptp(masses, axis=1), misfits.mean(axis=1)
    leader = np.argmax(np.nan_to_num(masses.min(axis=1) - noise, nan=-np.inf))
    error = noise + noise[leader] + np.abs(misfit - misfit[leader])
    return masses[leader].min() - masses.max(axis=1) > _NEGLIGIBLE + _ERRORS * error
