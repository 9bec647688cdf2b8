"""What NumPyro's distributions do differently while a model is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr
from numpyro.distributions.util import validate_sample

_LOG_SURVIVAL: dict[type, Callable[[Any, Any], Any]] = {
    dist.Exponential: lambda fn, x: -fn.rate * x,
    dist.Weibull: lambda fn, x: -((x / fn.scale) ** fn.concentration),
    dist.Normal: lambda fn, x: log_ndtr((fn.loc - x) / fn.scale),
    dist.LogNormal: lambda fn, x: log_ndtr((fn.loc - jnp.log(x)) / fn.scale),
    dist.Logistic: lambda fn, x: jax.nn.log_sigmoid((fn.loc - x) / fn.scale),
}


def _unchecked(original: Any) -> Any:
    """NumPyro checks parameters eagerly, which compiles, and names no site; we check them later.
    Its checks of values stay on, since a `log_prob` in the model relies on them."""
    return lambda self, strict=True: None


def _keeping_indicator(original: Any) -> Any:
    """NumPyro casts it to boolean, which would hide NaN and codes such as 1 and 2 from checks."""

    def __init__(self: Any, base_dist: Any, censored: Any = False, **options: Any) -> None:
        original(self, base_dist, censored, **options)
        self.censored = jnp.asarray(censored).reshape(self.censored.shape)

    return __init__


def _with_exact_tail(original: Any) -> Any:
    """NumPyro takes `1 - cdf`, and so lets no censored row cost more than 36 in log density."""

    @validate_sample
    def log_prob(self: Any, value: Any) -> Any:
        base = self.base_dist
        if type(base) not in _LOG_SURVIVAL:
            return original(self, value)
        tail = _LOG_SURVIVAL[type(base)](base, value)
        return jnp.where(self.censored, tail, base.log_prob(value))

    return log_prob


_CHANGES = [
    (dist.Distribution, "validate_args", _unchecked),
    (dist.LeftCensoredDistribution, "__init__", _keeping_indicator),
    (dist.RightCensoredDistribution, "__init__", _keeping_indicator),
    (dist.RightCensoredDistribution, "log_prob", _with_exact_tail),
]


@contextlib.contextmanager
def mended() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, change in _CHANGES:
            undo.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, change(original))
        yield
