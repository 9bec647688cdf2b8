"""What can be known of a family of distributions, and how to look it up."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

type Tails = tuple[Any, Any]  # the logs of the chances up to a value, and above it
type Information = dict[tuple[str, str], Any]  # one triangle of a matrix, by pairs of parameters


class Recorded(Enum):
    """Where a site is recorded by its family's name and parameters, rather than traced."""

    NEVER = auto()
    OUTSIDE_SCANS = auto()  # A scan does not stack all of its parameters faithfully.
    ALWAYS = auto()


class Family(NamedTuple):
    """One row of the table. Functions take the distribution first, as methods do. Whatever is left
    out stays as NumPyro has it."""

    # In place of NumPyro's methods, wherever a model calls them:
    log_prob: Callable[[Any, Any], Any] | None = None
    sample: Callable[..., Any] | None = None
    exact_cdf: bool = False  # whether `cdf` and `icdf` come from `log_tails` and `quantile`
    keeps: tuple[str, ...] = ()  # arguments that NumPyro's class rounds or forgets

    # For truncation and censoring. Values are inside the support, and log odds are finite.
    log_tails: Callable[[Any, Any], Tails] | None = None
    symmetric: bool = False  # about `loc`, so that a window needs only lower tails
    quantile: Callable[[Any, Any], Any] | None = None  # at given log odds

    # For a site of this family:
    recorded: Recorded = Recorded.NEVER
    site_log_prob: Callable[[Any, Any], Any] | None = None  # if it differs from `log_prob`
    observable: Any = None  # where the density is finite, if NumPyro's support says otherwise
    checked: Callable[[Any, Any], Any] | None = None  # observations, as the checks should see them
    width: Callable[[Any, Any], Any] | None = None  # of observations that are intervals
    has_atom: bool = False  # whether one value has a chance of its own, which no sampler would find
    rewrite: str | None = None  # the name of its rewrite in `compiler.rewrites`
    concave_in: tuple[str, str | None] | None = None  # a parameter, and the op that links it
    information: Callable[..., Information] | None = None  # Fisher's, given the parameters
    sampler: tuple[Callable[..., Any], tuple[str, ...]] | None = None  # NumPy's, and what it takes


# By the name of NumPyro's class, since not every NumPyro has every class. `table` fills it in.
FAMILIES: dict[str, Family] = {}
_UNKNOWN = Family()


def is_numpyro(cls: type) -> bool:
    return cls.__module__.startswith("numpyro.distributions.")


def as_written(cls: type) -> type:
    """The class that a model named, which one of our subclasses may be standing in for."""
    return vars(cls).get("stands_for", cls)


def own_family(fn: Any) -> Family:
    """The row of a distribution's very class."""
    cls = as_written(type(fn))
    return FAMILIES.get(cls.__name__, _UNKNOWN) if is_numpyro(cls) else _UNKNOWN


def family_of(cls: type) -> Family:
    """The row of a class, or of the ancestor whose density and distribution function it has."""
    cls = as_written(cls)
    for ancestor in cls.__mro__:
        if is_numpyro(ancestor) and ancestor.__name__ in FAMILIES:
            inherits = all(getattr(cls, m) is getattr(ancestor, m) for m in ("log_prob", "cdf"))
            return FAMILIES[ancestor.__name__] if inherits else _UNKNOWN
    return _UNKNOWN
