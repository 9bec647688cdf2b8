"""Laplace's approximation for a chunk of data sets."""

from __future__ import annotations

import numpy as np

from bayesjax.approximate import accuracy, importance
from bayesjax.core.factors import Dense
from bayesjax.core.findings import Finding
from bayesjax.core.gaussian import Gaussian
from bayesjax.inference.chunks import FAR_TAILS, Answers, Chunk
from bayesjax.inference.laplace import USE_NUTS, check_gaussian, check_weights
from bayesjax.optimize.outcome import log_density_by_rows
from bayesjax.posterior.quantities import Quantities
from bayesjax.posterior.target import Init

_BLOCK = importance.CHECKED // 4  # points, so that draws and probes share their compiled code
_RECHECKED = (2 * importance.CHECKED, 4 * importance.CHECKED)  # draws, as `check_gaussian` has them


@np.errstate(all="ignore")
def gaussians(chunk: Chunk, draws: int, init: Init) -> Answers:
    found, layout = chunk.modes(chunk.starts(init)), chunk.group.example.layout
    factors = np.where(found.clean[:, None, None], found.factor, np.eye(layout.size))
    gaussian, quantities = (
        Gaussian(np.nan_to_num(found.position), Dense(factors)),
        Quantities(layout),
    )
    positions, logs = gaussian.sample(chunk.rng, max(draws, importance.CHECKED))

    def estimator(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        total = points.shape[1]
        padded = np.pad(points, [(0, 0), (0, -total % _BLOCK), (0, 0)], "edge")
        blocks = np.split(padded, padded.shape[1] // _BLOCK, axis=1)
        return np.hstack([*map(chunk.values, blocks)])[:, :total], points

    checked = slice(importance.CHECKED)
    sample = importance.evaluated(estimator, positions[:, checked], logs[:, checked])
    weights = [*map(importance.weigh, sample.log_ratios)]
    probed = accuracy.Prober(chunk.rng, (gaussian, estimator), sample, quantities)(sample)

    def verdict(row: int) -> list[Finding]:
        """Among many quantities noise alone can pass a limit, so a close call takes more draws."""
        example = chunk.example(row)
        if unreliable := check_weights(example.layout, weights[row], sample.points[row]):
            return unreliable
        own = accuracy.Probed(probed.reference, *(array[row] for array in probed[1:]))
        doubts = Quantities(example.layout).findings(own.errors, "Laplace", USE_NUTS)
        if not doubts or own.is_clear:
            return doubts
        values, one = (
            log_density_by_rows(chunk.density(row)),
            Gaussian(gaussian.mean[row], Dense(factors[row])),
        )
        pair = one, lambda points: (values(points), points)
        is_vague[row] = False
        return check_gaussian(example, chunk.rng, pair, _RECHECKED)[2]

    is_vague = probed.is_vague.any(axis=1)
    findings = {int(row): verdict(row) for row in np.flatnonzero(found.clean[: len(chunk.indices)])}
    checks = {"pareto_k": np.array([own.pareto_k for own in weights])}
    warned = [bool(findings.get(row)) for row in range(len(logs))]
    is_defined = np.isinf(sample.log_ratios).mean(axis=1) < FAR_TAILS
    settled = found.clean & is_defined & (~is_vague | warned)
    record = checks | {
        "method": "laplace", "mode": chunk.mode_record(found, True),
        "log_ratios": sample.log_ratios[:, :draws],
    }  # fmt: skip
    return Answers(settled, [chunk.draws(positions[:, None, :draws]), checks], record, findings)
