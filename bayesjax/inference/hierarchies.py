"""What the methods do about hierarchical models, and say of them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import numpy as np

from bayesjax.compiler.latent import products_of
from bayesjax.core.findings import Finding, listed, warning
from bayesjax.frontend.sites import Role
from bayesjax.graph.algebra import degree
from bayesjax.graph.evaluate import evaluate
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.solver import Solver
from bayesjax.posterior.marginal import PROBED, MarginalTarget
from bayesjax.posterior.target import SiteTarget
from bayesjax.runtime.errors import ModelError

_FEW_LEVELS = 50  # below this, the error of an intercept depends markedly on the effects' scale
_FEW_COEFFICIENTS = 8
_MOST_KEPT = 200  # coordinates, each of which costs some twenty inner searches
_MISLEADING = 0.5  # standard deviations


def marginalised(target: SiteTarget, sites: Collection[str]) -> MarginalTarget:
    """With these sites integrated out too. Raises `ModelError` if they cannot be."""
    marginal = MarginalTarget(target.model, [*target.integrated, *sites])
    marginal.joint  # noqa: B018
    return marginal


def latent_field(target: SiteTarget) -> list[str]:
    """The sites to integrate out: the random effects, and as a rule the fixed ones.

    Integrating the fixed effects too takes away the funnel between them and the scales. But it
    expands around their joint mode, which many small groups of counts bias.
    """
    trace, (field, fixed, *_) = target.model.trace, target.model.compilation.structure
    gaussian = all(t.family == "Normal" for t in trace.terms if t.role is Role.LIKELIHOOD)
    few = target.model.layout.coordinates_of(fixed).sum() <= _FEW_COEFFICIENTS
    biased = few and not gaussian and min(field.values()) >= _FEW_LEVELS
    return [*field, *([] if biased else fixed)]


def _trade_sizes(target: SiteTarget, sites: Collection[str]) -> bool:
    """Whether one side of such a product is proportional to the sites. The other can then grow as
    that one shrinks."""
    trace, layout = target.model.trace, target.model.layout
    sources = {site.position for site in trace.latents if site.name in sites}
    sides = [side for product in products_of(trace, sites) for side in product.inputs]
    linear = [side for side in sides if degree([side], sources).power == 1]
    at_zero = layout.point(np.where(layout.coordinates_of(sites), 0.0, 0.3))
    with np.errstate(all="ignore"):
        return not all(np.any(values) for values in evaluate(linear, at_zero))


def gaussian_block(target: SiteTarget) -> list[str] | None:
    """Where effects multiply, as in item response models: the most that can be integrated out with
    no such product among them. Their joint mode would trade the size of one for that of another.
    None if they do not, or if too much would remain."""
    layout, (field, fixed, *_) = target.model.layout, target.model.compilation.structure
    if target.model.trace.discretes or not _trade_sizes(target, sites := [*field, *fixed]):
        return None
    block: list[str] = []
    for name in sorted(sites, key=lambda name: -layout.coordinates_of([name]).sum()):
        block += [] if products_of(target.model.trace, [*block, name]) else [name]
    return block if block and np.sum(~layout.coordinates_of(block)) <= _MOST_KEPT else None


def reduced(target: SiteTarget) -> SiteTarget:
    """The posterior without its `latent_field`, where it has one that can be integrated out."""
    if target.effects and not target.integrated:
        with contextlib.suppress(ModelError):
            return marginalised(target, latent_field(target))
    return target


def marginal_advice(target: SiteTarget) -> str:
    return (
        f"The model is hierarchical, so take the mode with {listed(target.effects)} integrated "
        "out: `bj.find_map(bj.marginalize(posterior))`."
    )


@np.errstate(all="ignore")
def check_joint_mode(target: SiteTarget, solver: Solver | None, mode: Outcome) -> list[Finding]:
    """A warning, unless a hierarchical model's joint mode is seen to be near the marginal one.

    The two densities differ by the log determinant of the effects' Hessian, whose slope over one
    standard deviation is about how many of those the mode would move.
    """
    outer = np.flatnonzero(~target.layout.coordinates_of(target.effects))
    advice = marginal_advice(target)
    if mode.verdict is not Verdict.MODE:
        return [warning("joint_mode", f"The joint mode is degenerate. {advice}", target.effects)]
    if solver is None or mode.factor is None or len(outer) > PROBED:
        text = f"A joint mode ignores the volume of the effects, and so misleads. {advice}"
        return [warning("joint_mode", text, target.effects)]

    def log_volume(factor: np.ndarray | None) -> float:
        """Of the effects given the rest: that of everything, less that of the rest."""
        assert factor is not None
        rest = np.linalg.qr(factor[outer].T, "r") if np.isfinite(factor).all() else factor
        return np.log(np.abs(np.diag(factor))).sum() - np.log(np.abs(np.diag(rest))).sum()

    step = 0.01
    lines = mode.factor[outer] @ mode.factor.T / mode.spread[outer, None]
    moved = [log_volume(solver.inspect(mode.position + step * line).factor) for line in lines]
    shifts = np.nan_to_num(np.abs(np.subtract(moved, log_volume(mode.factor))) / step, nan=np.inf)
    if shifts.max() < _MISLEADING:
        return []
    worst = int(outer[shifts.argmax()])
    text = (
        f"The joint mode misleads about '{target.layout.name(worst)}', since it ignores the volume "
        f"of the effects. {advice}"
    )
    return [warning("joint_mode", text, target.layout.sites(worst), shift=shifts.max())]
