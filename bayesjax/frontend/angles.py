"""Sites that are angles, whose coordinates go round the circle rather than stop at a seam.

A site is an angle if it lives on an interval whose two ends the density joins smoothly. That is
tested, not read from the prior: a phase with a uniform prior is an angle, and a von Mises site that
the model uses as an ordinary number is not.
"""

from __future__ import annotations

import contextlib
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import Transform

from bayesjax.core.density import Kind
from bayesjax.frontend.layout import Layout, nudged
from bayesjax.frontend.sites import Latent, Role, Trace
from bayesjax.graph.capture import body_of
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.mapping import downstream
from bayesjax.graph.nodes import Node, varying
from bayesjax.graph.program import held_by
from bayesjax.graph.repeats import evaluate_shared

_PERIODIC = {"sin", "cos", "tan", "rem", "floor", "round"}
# Across the seam, in steps of a millionth of the circle, the second differences of a smooth term
# are about 1e-10 of its size, and those at a kink 1e-5.
_STEP, _SMOOTH = 1e-6, 1e-7
_DIRECTIONS = np.array([0, 1, -1, 2, -2, 3, -3]) * 2 * np.pi / 7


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


def _kind(node: Node) -> str:
    return getattr(node.dtype, "kind", "")


def _may_be_periodic(outputs: list[Node], sources: set[Node]) -> bool:
    """Whether the sources reach a periodic function, which is far cheaper to learn than whether the
    density joins its ends."""
    reached = downstream(outputs, sources)
    for node in reached:
        if _kind(node) == "c":
            return True
        if _PERIODIC.isdisjoint(held_by(node)) or _kind(node) in ("i", "u"):
            continue
        if not ((body := body_of(node)) and body.outputs):
            return True
        inner = [n for n in varying(body.outputs) if n.op == "variable" and _kind(n) == "f"]
        fed = {n for n in inner if body.operands.get(n, node) in reached}
        if _may_be_periodic(body.outputs, fed):
            return True
    return False


def _spans_a_turn(site: Latent) -> bool:
    """Whether a site's interval is 2 pi long. A model may wrap such an angle with no periodic
    function, by a sum over turns or the shorter of two arcs."""
    widths = [getattr(part, "scale", None) for part in getattr(site.transform, "parts", ())]
    return any(
        isinstance(width, Node) and not width.varies and np.allclose(value_of(width), 2 * np.pi)
        for width in widths
    )


def _joins_its_ends(site: Latent, terms: list[Node], point: dict[Node, Any]) -> bool:
    """Neighbouring elements cross the seam at different steps, lest their jumps cancel."""
    lag = 2 * (np.arange(site.position.size) % 2).reshape(site.position.shape)
    rows = []
    for step in (-3, -1, 1, 3):
        share = (step - lag) * _STEP % 1
        rows.append(evaluate_shared(terms, {**point, site.position: np.log(share / (1 - share))}))
    usual = evaluate_shared(terms, point)
    sizes = [np.abs(np.nan_to_num(far, neginf=0)).max(initial=1) for far in usual]
    with np.errstate(all="ignore"):
        return all(
            np.all(np.abs(np.diff(near, 2, axis=0)) < _SMOOTH * np.abs(near).max(initial=size))
            for near, size in zip(zip(*rows), sizes)
        )


def _is_unwrapped(site: Latent, trace: Trace) -> bool:
    """Whether this is the site that a `CircularReparam` puts in the place of an angle."""
    angle = site.name.removesuffix("_unwrapped")
    if angle == site.name or angle not in trace.reported or site.kinds.any():
        return False
    roles = {term.name: term.role for term in trace.terms}
    return f"{angle}_factor" in roles and roles[site.name] is Role.IMPROPER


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
    sites = [
        site
        for site in trace.latents
        if site.position.shape == site.value.shape and np.all(site.kinds == Kind.LOGIT)
    ]
    any_periodic = bool(sites) and _may_be_periodic(terms, {site.position for site in sites})
    for site in sites:
        if _spans_a_turn(site) or (any_periodic and _may_be_periodic(terms, {site.position})):
            reached = downstream(terms, {site.position})
            own = [term for term in terms if term in reached]
            # A solver in the model may raise at the ends of a prior, where no fit would go.
            with contextlib.suppress(Exception):
                if all(_joins_its_ends(site, own, point) for point in _trial_points(trace, own)):
                    found.add(site.name)
    return found


def oriented(layout: Layout, position: np.ndarray) -> np.ndarray:
    """The position with each site's angles turned to the best of a few directions.

    Zero may be the very worst place for an angle, and a search from there can end in a false mode,
    where other sites make up for it. Sites that the layout leaves out are held at zero.
    """
    terms = [term.elements for term in layout.trace.terms]
    others = {n: np.zeros(n.shape, n.dtype) for n in varying(terms) if n.op == "variable"}

    def height(trial: np.ndarray) -> float:
        values = evaluate_shared(terms, others | layout.point(trial))
        return np.fmax(sum(map(np.sum, values)), -np.inf)

    for site in reversed(layout.trace.latents):  # Those nearest the data come first.
        if (turning := layout.circular & layout.coordinates_of([site.name])).any():
            position = max((position + turn * turning for turn in _DIRECTIONS), key=height)
    return position


def _lined_up(node: Node, site: Latent) -> np.ndarray:
    """In a scan a bound has a leading axis for the steps, and the site's other axes follow it."""
    between = (1,) * (site.value.ndim - node.ndim) if site.scanned else ()
    return value_of(node).reshape(node.shape[:1] + between + node.shape[1:])


def periods(trace: Trace) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The middle and the length of the circle, for each reported site that is on a fixed one."""
    radians = np.zeros(()), np.array(2 * np.pi)
    found = {name: radians for name, node in trace.reported.items() if node.op == "atan2"}
    for site in trace.latents:
        circle = site.transform
        if isinstance(circle, Wrap) and not (circle.middle.varies or circle.period.varies):
            middle, period = _lined_up(circle.middle, site), _lined_up(circle.period, site)
            found[site.name] = found[site.name.removesuffix("_unwrapped")] = middle, period
    return found
