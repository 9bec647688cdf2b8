"""What the methods do about hierarchical models, and say of them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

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


def check_joint_mode(target: SiteTarget, solver: Solver | None, mode: Outcome) -> list[Finding]:
    """A warning, unless a hierarchical model's joint mode is seen to be near the marginal one."""
    if mode.verdict is not Verdict.MODE:
        text = f"The joint mode is degenerate. {marginal_advice(target)}"
        return [warning("joint_mode", text, target.effects)]
    if solver is None or mode.factor is None:
        return check_shifts(target, None)
    shifts = joint_shifts(target, mode.position, mode.factor, lambda x: solver.inspect(x).factor)
    return check_shifts(target, shifts)


@np.errstate(all="ignore")
def joint_shifts(
    target: SiteTarget, position: np.ndarray, factor: np.ndarray, factor_at: Callable[..., Any]
) -> np.ndarray | None:
    """By how many standard deviations each coordinate that is no effect would move, from a joint
    mode or a stack of them to the marginal one. None if they are too many to look at.

    The two densities differ by the log determinant of the effects' Hessian, whose slope over one
    standard deviation is about that.
    """
    if len(outer := np.flatnonzero(~target.layout.coordinates_of(target.effects))) > PROBED:
        return None

    def log_volume(own: np.ndarray) -> np.ndarray:
        """Of the effects given the rest: that of everything, less that of the rest."""
        rest = np.linalg.qr(np.nan_to_num(own[..., outer, :].mT), "r")
        return np.subtract(*(np.log(abs(a.diagonal(0, -2, -1))).sum(axis=-1) for a in (own, rest)))

    step, rows = 0.01, factor[..., outer, :]
    lines = rows @ factor.mT / np.linalg.norm(rows, axis=-1, keepdims=True)
    moved = [log_volume(factor_at(position + step * line)) for line in np.moveaxis(lines, -2, 0)]
    return np.nan_to_num(np.abs(np.array(moved) - log_volume(factor)).T / step, nan=np.inf)


def check_shifts(target: SiteTarget, shifts: np.ndarray | None) -> list[Finding]:
    """A warning of one mode's `joint_shifts`, unless they are all small."""
    advice = marginal_advice(target)
    if shifts is None:
        text = f"A joint mode ignores the volume of the effects, and so misleads. {advice}"
        return [warning("joint_mode", text, target.effects)]
    if shifts.max() < _MISLEADING:
        return []
    worst = int(np.flatnonzero(~target.layout.coordinates_of(target.effects))[shifts.argmax()])
    text = (
        f"The joint mode misleads about '{target.layout.name(worst)}', since it ignores the volume "
        f"of the effects. {advice}"
    )
    return [warning("joint_mode", text, target.layout.sites(worst), shift=shifts.max())]
