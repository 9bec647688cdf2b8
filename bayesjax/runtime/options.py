"""Checks of the options that users pass, and the random streams that a seed stands for."""

from __future__ import annotations

import functools
import inspect
import reprlib
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import IntEnum
from numbers import Integral
from typing import Any

import jax
import numpy as np

from bayesjax.runtime.errors import Error, suggestion


class Stream(IntEnum):
    """The independent uses of one seed."""

    SEARCH = 0
    DRAWS = 1
    DISCRETE = 2
    PREDICT = 3
    RESAMPLE = 4
    EFFECTS = 5
    EVIDENCE = 6
    REFITS = 7


def stream(seed: int, use: Stream) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(use),))


def resolve_seed(seed: Any) -> int:
    """The user's seed, or a fresh one for None."""
    if seed is None and jax.distributed.is_initialized():
        raise Error("Processes that work together need the same `seed`. Pass one.")
    return secrets.randbits(32) if seed is None else require_count("seed", seed, least=0)


def require_count(name: str, value: Any, least: int = 1, most: float = np.inf) -> int:
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_integer and least <= int(value) <= most):
        bounds = f"of at least {least}" if most == np.inf else f"from {least} to {most}"
        raise Error(f"`{name}` must be an integer {bounds}, not {value!r}.")
    return int(value)


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"Unknown {name} {value!r}. {suggestion(value, choices)}")


def require_names(name: str, value: Any) -> list[str]:
    """One name or several, each once."""
    names = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in names):
        raise Error(f"`{name}` must be a name or a list of names, not {reprlib.repr(value)}.")
    return list(dict.fromkeys(map(str, names)))


def select[T](values: Mapping[str, T], sites: Collection[str] | None) -> dict[str, T]:
    """The entries that the user's `sites` option names."""
    names = values if sites is None else require_names("sites", sites)
    for name in names:
        if name not in values:
            raise Error(f"There is no site '{name}' here. {suggestion(name, values)}")
    return {name: values[name] for name in names}


def require_mapping(name: str, value: Any) -> Mapping[Any, Any]:
    """None stands for an empty one."""
    if not isinstance(value, Mapping | None):
        raise Error(f"`{name}` must be a mapping by name, not a {type(value).__name__}.")
    return value or {}


def require_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def checked_names[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Answer a misspelt option with the nearest real one."""
    known = [name for name in inspect.signature(function).parameters if name != "self"]

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in kwargs:
            require_choice(f"`{function.__name__}` option", name, known)
        return function(*args, **kwargs)

    return checked
