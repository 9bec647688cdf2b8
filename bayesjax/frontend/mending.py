"""What NumPyro's distributions do differently while a model is traced."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions.util import validate_sample

from bayesjax.frontend import censoring


def _unchecked(original: Any) -> Any:
    """NumPyro checks parameters eagerly, which compiles, and names no site; we check them later.
    Its checks of values stay on, since a `log_prob` in the model relies on them."""
    return lambda self, strict=True: None


def _keeping_indicators(original: Any) -> Any:
    """NumPyro casts them to boolean, which would hide NaN and codes such as 1 and 2 from checks."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments
        for name in self.arg_constraints.keys() & given:
            setattr(self, name, jnp.asarray(given[name]).reshape(getattr(self, name).shape))

    return __init__


def _with_booleans(original: Any) -> Any:
    def method(self: Any, value: Any) -> Any:
        cast = copy.copy(self)
        vars(cast).update({name: getattr(self, name) != 0 for name in self.arg_constraints})
        return original(cast, value)

    return method


def _with_exact_tails(exact: Callable[[Any, Any], Any], original: Any) -> Any:
    @validate_sample
    def log_prob(self: Any, value: Any) -> Any:
        return (exact if type(self.base_dist) in censoring.TAILS else original)(self, value)

    return log_prob


def _with_integer_trials(original: Any) -> Any:
    return lambda key, p, n=1, shape=(): original(key, p, jnp.asarray(n).astype(int), shape)


_CENSORED = {
    dist.LeftCensoredDistribution: censoring.left,
    dist.RightCensoredDistribution: censoring.right,
    dist.IntervalCensoredDistribution: censoring.interval,
}
_CHANGES: list[tuple[Any, str, Callable[[Any], Any]]] = [
    (dist.Distribution, "validate_args", _unchecked),
    (dist.discrete, "binomial", _with_integer_trials),
    (dist.IntervalCensoredDistribution, "_get_censoring_masks", _with_booleans),
    *((owner, "__init__", _keeping_indicators) for owner in _CENSORED),
    *((owner, "log_prob", partial(_with_exact_tails, exact)) for owner, exact in _CENSORED.items()),
]


@contextlib.contextmanager
def mended() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner, name, change in _CHANGES:
            undo.callback(setattr, owner, name, original := getattr(owner, name))
            setattr(owner, name, change(original))
        yield
