"""Sites that are angles, whose coordinates go round the circle rather than stop at a seam.

A site is an angle if it lives on an interval whose two ends the density joins smoothly. That is
tested, not read from the prior: a phase with a uniform prior is an angle, and a von Mises site that
the model uses as an ordinary number is not.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from bayesjax.density import Kind
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.sites import Latent, Role, Trace
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node, varying
from bayesjax.graph.program import held_by

_PERIODIC = {"sin", "cos", "tan", "rem"}
# Across the seam, in steps of a millionth of the circle, the second differences of a smooth term
# are about 1e-10 of its size, and those at a kink 1e-5.
_STEP, _SMOOTH = 1e-6, 1e-7


class Circle(constraints.interval):
    """An interval whose ends are one point."""

    @classmethod
    def of(cls, support: Any) -> Circle:
        """The real line stands for the unwrapped angle of a `CircularReparam`."""
        return cls(getattr(support, "lower_bound", -np.pi), getattr(support, "upper_bound", np.pi))


class Wrap(Transform):
    """From radians on the real line to a point of a `Circle`, with zero at its middle."""

    def __init__(self, middle: Any, period: Any) -> None:
        self.middle, self.period = middle, period

    def __call__(self, x: Any) -> Any:
        turns = x / (2 * np.pi)
        return self.middle + self.period * (turns - jnp.round(turns))

    def _inverse(self, y: Any) -> Any:
        return (y - self.middle) / self.period * (2 * np.pi)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.broadcast_to(jnp.log(self.period / (2 * np.pi)), jnp.shape(x))

    def tree_flatten(self) -> Any:
        return (self.middle, self.period), (("middle", "period"), {})


@biject_to.register(Circle)
def _onto(circle: Any) -> Wrap:
    low, high = circle.lower_bound, circle.upper_bound
    return Wrap((low + high) / 2, high - low)


def _may_be_periodic(node: Node) -> bool:
    return bool(_PERIODIC & held_by(node)) or getattr(node.dtype, "kind", "") == "c"


def _joins_its_ends(site: Latent, terms: list[Node], point: dict[Node, Any]) -> bool:
    """Neighbouring elements cross the seam at different steps, lest their jumps cancel."""
    lag = 2 * (np.arange(site.position.size) % 2).reshape(site.position.shape)
    rows = []
    for step in (-3, -1, 1, 3):
        share = (step - lag) * _STEP % 1
        rows.append(evaluate(terms, {**point, site.position: np.log(share / (1 - share))}))
    with np.errstate(all="ignore"):
        return all(
            np.all(np.abs(np.diff(values, 2, axis=0)) < _SMOOTH * np.abs(values).max(initial=1))
            for values in zip(*rows)
        )


def _is_unwrapped(site: Latent, trace: Trace) -> bool:
    """Whether this is the site that a `CircularReparam` puts in the place of an angle."""
    roles, angle = (
        {term.name: term.role for term in trace.terms},
        site.name.removesuffix("_unwrapped"),
    )
    replaced = angle != site.name and angle in trace.reported and f"{angle}_factor" in roles
    return replaced and roles[site.name] is Role.IMPROPER and not site.kinds.any()


def _trial_points(trace: Trace, terms: list[Node]) -> list[dict[Node, Any]]:
    """Points with no zeros or ties. The data of a batch are variables too, and get such values."""
    layout = Layout(trace)
    data = {
        node: nudged(np.ones(node.size)).reshape(node.shape).astype(node.dtype)
        for node in varying(terms)
        if node.op == "variable"
    }
    return [data | point for point in layout.trial_points(nudged(np.zeros(layout.size), 0.5))]


def find_angles(trace: Trace) -> set[str]:
    """The sites of a trace that should be traced again, on a `Circle`."""
    found = {site.name for site in trace.latents if _is_unwrapped(site, trace)}
    terms = [term.elements for term in trace.terms]
    for site in trace.latents:
        on_interval = site.position.shape == site.value.shape and np.all(site.kinds == Kind.LOGIT)
        reached = downstream(terms, {site.position}) if on_interval else set()
        if any(map(_may_be_periodic, reached)):
            own = [term for term in terms if term in reached]
            if all(_joins_its_ends(site, own, point) for point in _trial_points(trace, own)):
                found.add(site.name)
    return found


def periods(trace: Trace) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The middle and the length of the circle, for each reported site that is on a fixed one."""
    found = {name: (0.0, 2 * np.pi) for name, n in trace.reported.items() if n.op == "atan2"}
    for site in trace.latents:
        circle = site.transform
        if isinstance(circle, Wrap) and not (circle.middle.varies or circle.period.varies):
            found[site.name] = value_of(circle.middle), value_of(circle.period)
            if site.scanned:  # The leading axis is that of the steps.
                found[site.name] = tuple(array[0] for array in found[site.name])
            if site.name.removesuffix("_unwrapped") in trace.reported:
                found[site.name.removesuffix("_unwrapped")] = found[site.name]
    return {
        name: (np.asarray(middle), np.asarray(period)) for name, (middle, period) in found.items()
    }
