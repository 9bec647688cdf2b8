"""`marginalize`, and what the other verbs say and do about hierarchical models."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

import numpy as np

from bayesjax.api.model import require_posterior, require_sites
from bayesjax.approximate import hyperparameters
from bayesjax.compiler.hierarchy import fixed_effects
from bayesjax.errors import ModelError
from bayesjax.execution import serial_blas
from bayesjax.frontend.sites import Role
from bayesjax.marginal import Marginal
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.solver import Solver
from bayesjax.options import checked_names
from bayesjax.posterior import Posterior

_FEW_LEVELS = 50  # below this, the error of an intercept depends markedly on the effects' scale
_FEW_COEFFICIENTS = 8
_PROBED = 12  # coordinates, at most, along which a check looks
# In standard deviations, for a mode as for a mean.
_MISLEADING, _DISPLACED = 0.5, 0.25
_SKEWED, _WIDER = 0.6, 1.3  # the true mean and spread of an effect, over its Gaussian's spread


@checked_names
@serial_blas
def marginalize(posterior: Posterior, sites: Collection[str] | None = None) -> Posterior:
    """Integrate latent sites out of a posterior by Laplace's method, as lme4 and TMB do.

    Every method accepts the result, and its modes and fits hold the integrated sites again, with
    their uncertainty. The integral is exact where those sites are Gaussian given the rest.

    Args:
        sites: By default the random effects: Normal, multivariate Normal, log-normal and random
            walk sites whose scale is a parameter, centred or not.

    Raises `ModelError` if there are none, or if they are too many to treat as dense and have no
    structure.

    Example:
        >>> mode = bj.find_map(bj.marginalize(schools(effects, errors)))
    """
    require_posterior(posterior)
    whole, known = posterior._whole, [site.name for site in posterior._whole._trace.latents]
    names = whole._effects if sites is None else require_sites(whole, sites)
    if not names:
        raise ModelError(
            f"{posterior._name} has no random effects to integrate out: no Gaussian site whose "
            f"scale is a parameter. To name others, pass `sites` from: {', '.join(known)}."
        )
    marginal = Marginal(whole, [*posterior._integrated, *names])
    marginal._joint  # noqa: B018  (refuses now what cannot be done)
    return marginal


def latent_field(posterior: Posterior) -> list[str]:
    """The sites to integrate out: the random effects, and as a rule the fixed ones.

    Integrating the fixed effects too takes away the funnel between them and the scales. But it
    expands around their joint mode, which many small groups of counts bias.
    """
    trace, effects = posterior._trace, posterior._effects
    fixed = fixed_effects(trace, effects)
    sizes = {site.name: site.position.size for site in trace.latents}
    gaussian = all(t.family == "Normal" for t in trace.terms if t.role is Role.LIKELIHOOD)
    many_groups = min(sizes[name] for name in effects) >= _FEW_LEVELS
    if many_groups and not gaussian and sum(sizes[name] for name in fixed) <= _FEW_COEFFICIENTS:
        fixed = []
    return [*effects, *fixed]


def reduced(posterior: Posterior) -> Posterior:
    """The posterior without its `latent_field`, where it has one that can be integrated out."""
    if posterior._effects and not posterior._integrated:
        with contextlib.suppress(ModelError):
            return marginalize(posterior, latent_field(posterior))
    return posterior


def marginal_advice(posterior: Posterior) -> str:
    names = ", ".join(f"'{name}'" for name in posterior._effects)
    return (
        f"The model is hierarchical, so take the mode with {names} integrated out: "
        "`bj.find_map(bj.marginalize(posterior))`."
    )


@np.errstate(all="ignore")
def joint_mode_doubt(posterior: Posterior, solver: Solver | None, mode: Outcome) -> list[str]:
    """A sentence, unless a hierarchical model's joint mode is seen to be near the marginal one.

    The two densities differ by the log determinant of the effects' Hessian, whose slope over one
    standard deviation is about how many of those the mode would move.
    """
    outer = np.flatnonzero(~posterior._layout.coordinates_of(posterior._effects))
    advice = marginal_advice(posterior)
    if mode.verdict is not Verdict.MODE:
        return [f"The joint mode is degenerate. {advice}"]
    if solver is None or mode.factor is None or len(outer) > _PROBED:
        return [f"A joint mode ignores the volume of the effects, and so misleads. {advice}"]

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
    return [
        f"The joint mode misleads about '{posterior._layout.name(int(outer[shifts.argmax()]))}', "
        f"since it ignores the volume of the effects. {advice}"
    ]


def inner_doubt(
    marginal: Marginal, drawer: hyperparameters.Drawer, draws: np.ndarray, rng: np.random.Generator
) -> list[str]:
    """A sentence if the Gaussians that stand in for the effects misrepresent one, or displace the
    remaining sites. `draws` are positions of those."""
    if marginal._joint.structure.quadratic or len(draws) < 2:
        return []
    centre = np.median(draws, axis=0)
    chosen, means, spreads = marginal._skewness(centre)(centre)
    excess = np.nan_to_num(
        np.fmax(np.abs(means) / _SKEWED, np.abs(np.log(spreads) / np.log(_WIDER))), nan=2
    )
    if excess.max() > 1:
        return [
            "The Laplace approximation cannot be trusted: "
            f"{marginal._inner_name(chosen[excess.argmax()])} is far from Gaussian, as when the "
            "data bound it on one side only, or have heavy tails. Run `bj.nuts` on the whole "
            "posterior instead."
        ]
    probed = np.argsort(marginal._layout.kinds == 0, kind="stable")[:_PROBED]  # scales first
    deviations = draws - draws.mean(axis=0)
    scores = deviations[:, probed] / np.fmax(deviations[:, probed].std(axis=0), 1e-300)
    directions = scores.T @ deviations / len(draws)
    shifts = hyperparameters.bias(rng, drawer, centre, directions)
    if shifts.max() < _DISPLACED:
        return []
    amount = f" by at least {shifts.max():.1f} standard deviations" if shifts.max() < 10 else ""
    worst = marginal._layout.name(int(probed[shifts.argmax()]))
    return [
        f"The Laplace approximation misplaces '{worst}'{amount}, because {marginal._names} are far "
        "from Gaussian given it, as with few counts in each group or with effects that multiply "
        "each other. Run `bj.nuts` on the whole posterior instead."
    ]
