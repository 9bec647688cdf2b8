"""What tracing a model yields: its unknowns, and one term of the log density for each site."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import zip_longest
from typing import Any

import numpy as np

from bayesjax.graph.nodes import Node

type Labels = Mapping[str, list[Any]]  # for each site, the labels along each axis, or None


class Role(StrEnum):
    """The part that a term plays in Bayes' rule."""

    PRIOR = "prior"
    IMPROPER = "improper prior"
    LIKELIHOOD = "likelihood"
    UNLABELLED = "factor"


@dataclass(frozen=True)
class Latent:
    """A continuous unknown. `transform`, a NumPyro transform with nodes for its arrays, maps the
    variable `position` to `value`; inside a scan it has a leading axis for the steps."""

    name: str
    position: Node
    value: Node
    log_det: Node
    transform: Any
    scanned: bool
    kinds: np.ndarray  # the `Kind` of each coordinate of `position`
    initial: Node | None = None  # for a `numpyro.param`, which has no prior and no Jacobian


@dataclass(frozen=True)
class Discrete:
    """A discrete unknown. `value` is a variable. `bounds` holds the least and greatest integers
    that its elements may take, or is None if the support is not such a range."""

    name: str
    value: Node
    bounds: tuple[Node, Node] | None


@dataclass(frozen=True)
class Condition:
    """A constraint on an observation or a parameter of a distribution, wherever `mask` holds.

    `aligned` says that its elements broadcast against those of the term.
    """

    parameter: str | None  # None for the observation
    distribution: str
    constraint: Any
    value: Node
    mask: Node | None
    aligned: bool


@dataclass(frozen=True)
class Term:
    """A site's share of the log density: the sum of `elements`.

    For a family that the compiler knows, `elements` is `scale * where(mask, log_prob, 0)`, where
    `log_prob` is that of `family(**parameters)` at `value`. The last `event_dims` axes belong to
    one observation.
    """

    name: str
    role: Role
    elements: Node
    event_dims: int = 0
    is_factor: bool = False
    family: str | None = None
    parameters: Mapping[str, Node] = field(default_factory=dict)
    value: Node | None = None
    mask: Node | None = None
    scale: Node | None = None
    conditions: Sequence[Condition] = ()
    margins: Sequence[Node] = ()  # distances from the walls past which the term is minus infinity
    distribution: str | None = None  # the name of its class
    arguments: Mapping[str, Node] = field(default_factory=dict)  # its parameters, outside a scan


@dataclass(frozen=True)
class Trace:
    """A model bound to its data."""

    latents: Sequence[Latent]
    discretes: Sequence[Discrete]
    terms: Sequence[Term]
    reported: Mapping[str, Node]  # latent and deterministic sites, in the model's order
    plates: Mapping[str, Sequence[str | None]]  # for each site, the plate along each axis
    labels: Labels = field(default_factory=dict)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the value of each site."""
        shapes = {term.name: term.value.shape for term in self.terms if term.value}
        return shapes | {name: node.shape for name, node in self.reported.items()}

    @property
    def unknowns(self) -> list[str]:
        return [site.name for site in self.latents] + [site.name for site in self.discretes]

    @property
    def variables(self) -> list[Node]:
        return [latent.position for latent in self.latents]


def element_name(name: str, shape: Sequence[int], flat_index: int, labels: Labels) -> str:
    """Such as `beta[2]` or `u[Oslo]`."""
    if not shape:
        return name
    index, axes = np.unravel_index(flat_index, tuple(shape)), labels.get(name) or ()
    texts = (str(i if own is None else own[i]) for i, own in zip_longest(index, axes))
    return f"{name}[{', '.join(texts)}]"
