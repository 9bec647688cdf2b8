"""The Fisher information of one observation, in the parameters of its family."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import polygamma

from bayesjax.families.family import Information


def located(loc: Any, spread: Any) -> Callable[..., Information]:
    """Of a family with a location and a scale, from its information at a scale of 1."""
    return lambda scale, **_: {
        ("loc", "loc"): loc / scale**2,
        ("scale", "scale"): spread / scale**2,
    }


def student(df: Any, **rest: Any) -> Information:
    """For fixed degrees of freedom."""
    return located((df + 1) / (df + 3), 2 * df / (df + 3))(**rest)


def _reciprocal(mean: Any) -> Any:
    """An outcome that cannot happen, as with no exposure, tells nothing."""
    return (mean != 0) / jnp.where(mean != 0, mean, 1.0)


def beta(concentration1: Any, concentration0: Any) -> Information:
    a, b, both = "concentration1", "concentration0", polygamma(1, concentration1 + concentration0)
    own = polygamma(1, concentration1), polygamma(1, concentration0)
    return {(a, a): own[0] - both, (b, b): own[1] - both, (a, b): -both}


def gamma(concentration: Any, rate: Any) -> Information:
    return {
        ("concentration", "concentration"): polygamma(1, concentration),
        ("concentration", "rate"): -1 / rate,
        ("rate", "rate"): concentration / rate**2,
    }


def exponential(rate: Any) -> Information:
    return {("rate", "rate"): rate**-2}


def poisson(rate: Any) -> Information:
    return {("rate", "rate"): _reciprocal(rate)}


def probs(probs: Any, total_count: Any = 1) -> Information:
    return {("probs", "probs"): total_count / (probs * (1 - probs))}


def logits(logits: Any, total_count: Any = 1) -> Information:
    return {("logits", "logits"): total_count * jax.nn.sigmoid(logits) * jax.nn.sigmoid(-logits)}


def categories(probs: Any, total_count: Any = 1) -> Information:
    """Along a last axis of categories. Logits must be turned into `probs` first."""
    return {("probs", "probs"): jnp.expand_dims(total_count, -1) * _reciprocal(probs)}
