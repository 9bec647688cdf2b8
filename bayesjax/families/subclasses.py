"""Give a model the table's formulas, while NumPyro's own classes stay as they are.

A family with formulas of ours has a subclass of the same name that uses them. NumPyro offers a
hook, `COERCIONS`, that chooses what a constructor returns; ours acts only in the thread that runs
a model. So the formulas reach mixtures, loops and the model's own calls of `log_prob` alike.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions.distribution import COERCIONS
from numpyro.distributions.util import validate_sample

from bayesjax.families import chances
from bayesjax.families.family import Family, as_written, family_of, is_numpyro


def _keeping(cls: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """The members of a subclass that holds some arguments, in `given`, as they were passed."""
    signature = inspect.signature(cls)

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        cls.__init__(self, *args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        _keep(self, {name: bound.arguments[name] for name in names})

    def get_args(self: Any) -> dict[str, Any]:
        return {name: self.given[name] if name in names else getattr(self, name) for name in own}

    own = tuple(cls.arg_constraints)
    return {"__init__": __init__, "get_args": get_args, "pytree_data_fields": ("given",)}


def _keep(fn: Any, arguments: dict[str, Any]) -> None:
    rank = len(fn.batch_shape)
    fn.given = {name: lax.broadcast_to_rank(jnp.asarray(a), rank) for name, a in arguments.items()}


def _members(cls: type, family: Family) -> dict[str, Any]:
    members = _keeping(cls, family.keeps) if family.keeps else {}
    if formula := family.log_prob:
        members["log_prob"] = validate_sample(
            lambda self, value, intermediates=None: formula(self, jnp.asarray(value))
        )
    if checked := family.checked:
        members["_validate_sample"] = lambda self, value: jnp.all(
            self.support(checked(self, value)), axis=tuple(range(-self.event_dim, 0))
        )
    if family.sample:
        members["sample"] = family.sample
    if family.exact_cdf:
        members["cdf"] = chances.cdf
    if family.exact_cdf and family.quantile:
        members["icdf"] = chances.icdf
    return members


@cache
def _subclass(cls: type) -> type:
    if not (members := _members(cls, family_of(cls))):
        return cls
    return type(cls)(cls.__name__, (cls,), {**members, "stands_for": cls, "__module__": __name__})


def exact_class(cls: type) -> Any:
    """The class to build in place of this one. A user's own class is built as it is."""
    return _subclass(cls) if is_numpyro(cls) else cls


def _construct(cls: Any, args: Any, kwargs: Any) -> Any:
    """NumPyro checks parameters eagerly, which compiles, and names no site; we check them later.
    Its checks of values stay on, since a `log_prob` in the model relies on them."""
    cls = exact_class(cls)
    fn = cls.__new__(cls, *args, **kwargs)
    vars(fn)["get_args"] = dict  # The constructor then finds no parameters to check.
    fn.__init__(*args, **kwargs)
    vars(fn).pop("get_args", None)
    return fn


@contextlib.contextmanager
def exact_distributions() -> Iterator[None]:
    """Have this thread, and no other, build distributions that use the table's formulas."""
    thread = threading.get_ident()

    def hook(cls: type, args: Any, kwargs: Any) -> Any:
        return _construct(cls, args, kwargs) if threading.get_ident() == thread else None

    COERCIONS.append(hook)
    try:
        yield
    finally:
        COERCIONS.remove(hook)


def copied(fn: Any, change: Callable[[Any], None]) -> Any:
    """A copy of a distribution, with `change` applied to it and to each one inside it."""

    def copy_of(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copy_of, value))
        return copied(value, change) if isinstance(value, dist.Distribution) else value

    new = object.__new__(type(fn))
    vars(new).update({name: copy_of(value) for name, value in vars(fn).items()})
    change(new)
    return new


def _adopt(fn: Any) -> None:
    cls = type(fn)
    if cls is as_written(cls) and exact_class(cls) is not cls:
        if names := family_of(cls).keeps:
            _keep(fn, {name: getattr(fn, name) for name in names})
        fn.__class__ = exact_class(cls)


def exact(fn: Any) -> Any:
    """A copy that uses the table's formulas, even in parts that were built outside the model."""
    return copied(fn, _adopt)
