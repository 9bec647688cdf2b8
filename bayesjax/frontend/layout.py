"""The flat vector of a model's unconstrained coordinates, and the way to and from its sites."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from bayesjax.core.density import Kind, split
from bayesjax.frontend.containers import to_array
from bayesjax.frontend.sites import Latent, Trace, element_name
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, substitute, variable, varying
from bayesjax.runtime.errors import Error, ModelError, suggestion

_LOCATED = {"Normal", "Cauchy", "Laplace", "StudentT", "LogNormal"}
_IMPLAUSIBLE = 10.0  # in log density


def nudged(position: np.ndarray, size: float = 0.1) -> np.ndarray:
    """A point nearby that has no zeros or ties, which could hide a dependence."""
    return position + size * np.sin(1.0 + np.arange(position.size))


def _inverse(transform: Any, value: Any) -> Any:
    return transform.inv(value)


_inverse_by_step = jax.vmap(_inverse)


def _coordinates(latent: Latent, value: Any) -> Node:
    return apply(_inverse_by_step if latent.scanned else _inverse, latent.transform, value)


@np.errstate(all="ignore")
def _prior_peak(latent: Latent, elements: Node) -> tuple[np.ndarray, np.ndarray] | None:
    """The mode and width of a constrained site's prior, in its coordinates, if the prior all but
    rules out zero for one of them. A rate of 1 where 0.05 is expected can stall an ODE solver."""
    if [node for node in varying([elements]) if node.op == "variable"] != [latent.position]:
        return None

    def height(at: np.ndarray) -> np.ndarray:
        jacobian = at - 2 * np.logaddexp(0, at) * (latent.kinds == Kind.LOGIT)
        return np.fmax(evaluate([elements], {latent.position: at})[0] + jacobian, -np.inf)

    peak = np.zeros(elements.shape)
    first = best = height(peak)
    if not np.any(first < -_IMPLAUSIBLE):
        return None
    for step in 2.0 ** np.arange(3, -8, -1):
        for trial in (peak - step, peak + step):
            better = (value := height(trial)) > best
            peak, best = np.where(better, trial, peak), np.where(better, value, best)
    # A Gaussian's width follows from its height.
    width = np.minimum(np.exp(-best) / np.sqrt(2 * np.pi), 1.0)
    return (peak, width) if np.any(best > first + _IMPLAUSIBLE) else None


class Layout:
    """Maps between positions and declared values, without compiling anything."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.shapes = tuple(node.shape for node in trace.variables)
        kinds = [latent.kinds.ravel() for latent in trace.latents]
        self.kinds = np.concatenate([np.zeros(0, np.int8), *kinds])
        self._edges = np.cumsum([0, *map(len, kinds)])  # of each site's run of coordinates
        self.size = len(self.kinds)
        self.circular = self.kinds == Kind.CIRCULAR

    def centres(self, position: np.ndarray) -> np.ndarray:
        """The angles of a position, with NaN for its other coordinates: see `Density.around`."""
        return np.where(self.circular, position, np.nan)

    @cached_property
    def prior_box(self) -> tuple[np.ndarray, np.ndarray]:
        """A centre and a width for each coordinate: those of its prior where the model states
        them, or where zero would be far out in it, and otherwise zero and NaN."""
        centre, width = np.zeros(self.size), np.full(self.size, np.nan)
        terms = {term.name: term for term in self.trace.terms}
        pieces = zip(self.trace.latents, split(centre, self.shapes), split(width, self.shapes))
        for latent, *targets in pieces:
            term = terms[latent.name]
            if latent.position.shape != term.elements.shape:
                continue
            if np.any(latent.kinds == Kind.CIRCULAR):
                targets[1][...] = 2.0  # Starts this widely spread cover the circle.
            elif term.family in _LOCATED:
                for target, name in zip(targets, ["loc", "scale"]):
                    if not term.parameters[name].varies:
                        target[...] = value_of(term.parameters[name])
            elif latent.kinds.all() and (found := _prior_peak(latent, term.elements)):
                targets[0][...], targets[1][...] = found
        return np.nan_to_num(centre, posinf=0, neginf=0), width

    def point(self, position: np.ndarray) -> dict[Node, Any]:
        """The value of each variable. Discrete sites take their least value."""
        point = dict(zip(self.trace.variables, split(position, self.shapes)))
        # A bound that comes out of a scan is computed along with the scan's own sites.
        point.update({s.value: np.zeros(s.value.shape, np.int64) for s in self.trace.discretes})
        for site in self.trace.discretes:
            least = 0 if site.bounds is None else evaluate(site.bounds[:1], point)[0]
            point[site.value] = np.full(site.value.shape, least, np.int64)
        return point

    def trial_points(self, *positions: np.ndarray) -> list[dict[Node, Any]]:
        """The points at these positions, and more in which the discrete sites take up to 16 values
        from their least to their greatest, since some data are read in only one state."""
        points = [self.point(position) for position in positions]
        sites = [site for site in self.trace.discretes if site.bounds and site.value.size]
        ranges = {site.value: evaluate(site.bounds or (), points[-1]) for site in sites}
        count = int(max([0, *(np.fmin(high - low, 15).max() for low, high in ranges.values())]))
        for share in np.linspace(0, 1, count + 1)[1:]:
            values = {n: low + np.rint(share * (high - low)) for n, (low, high) in ranges.items()}
            values = {n: np.nan_to_num(a, posinf=0).astype(np.int64) for n, a in values.items()}
            points.append({**points[-1], **values})
        return points

    def constrain(self, position: np.ndarray) -> dict[str, np.ndarray]:
        """The continuous latent sites on the declared scale."""
        values = evaluate([latent.value for latent in self.trace.latents], self.point(position))
        return {site.name: np.array(value) for site, value in zip(self.trace.latents, values)}

    def unconstrain(self, values: Mapping[str, Any], rest: np.ndarray | None) -> np.ndarray:
        """The position of these values; `rest` supplies the other sites. A coordinate is infinite
        on the edge of its support, and NaN beyond it."""
        self._check_names(values, complete=rest is None)
        position = np.zeros(self.size) if rest is None else rest.copy()
        for latent, target in zip(self.trace.latents, split(position, self.shapes)):
            if latent.name not in values:
                continue
            value = _shaped(latent, values[latent.name])
            node = _coordinates(latent, value)
            # In a scan, each step's bounds may depend on the step before.
            for _ in range(len(target) if latent.scanned and node.varies else 1):
                target[...] = evaluate([node], self.point(position))[0].reshape(target.shape)
            back = evaluate([latent.value], self.point(position))[0]
            # An inverse may ignore part of a value, such as the last element of a simplex.
            if np.isfinite(target).all() and not np.allclose(back, value, rtol=1e-5, atol=1e-6):
                target[...] = np.nan
        return position

    def inverse(self) -> tuple[dict[str, Node], dict[str, Node]]:
        """The coordinates of each site, as nodes of a new variable for each site's value."""
        latents = self.trace.latents
        values = {site.name: variable(site.value.shape) for site in latents}
        found: dict[Node, Node] = {}
        for site in latents:
            node = _coordinates(site, values[site.name])
            if site.position in varying([node]):
                raise ModelError(
                    f"The support of '{site.name}' changes with its own earlier steps, which this "
                    "method does not allow. Use another."
                )
            (found[site.position],) = substitute([node], found)
        return {site.name: found[site.position] for site in latents}, values

    def _check_names(self, values: Mapping[str, Any], complete: bool) -> None:
        names = [latent.name for latent in self.trace.latents]
        if not isinstance(values, Mapping):
            raise Error(f"Pass a mapping from site names to values. The sites: {', '.join(names)}.")
        for name in values:
            if name not in self.trace.reported:
                raise Error(f"The model has no latent site '{name}'. {suggestion(name, names)}")
        if values and not set(values) & set(names):
            raise Error(
                f"'{next(iter(values))}' is not a continuous latent site, so it cannot be set. "
                f"Choose from: {', '.join(names)}."
            )
        for name in names if complete else ():
            if name not in values:
                raise Error(f"A value for site '{name}' is missing.")

    def coordinates_of(self, names: Any) -> np.ndarray:
        """Which coordinates belong to these sites."""
        chosen = np.array([latent.name in names for latent in self.trace.latents], bool)
        return np.repeat(chosen, np.diff(self._edges))

    def locate(self, coordinate: int) -> tuple[Latent, int]:
        """The site of a coordinate, and its flat index there."""
        owner = np.searchsorted(self._edges[1:], coordinate, side="right")
        return self.trace.latents[owner], int(coordinate - self._edges[owner])

    def sites(self, coordinates: Any) -> list[str]:
        """The names of the sites that hold any of these coordinates."""
        owners = np.unique(np.searchsorted(self._edges[1:], coordinates, side="right"))
        return [self.trace.latents[index].name for index in owners]

    def name(self, coordinate: int) -> str:
        """Such as `beta[2]`; the site alone, where coordinates are not its elements."""
        latent, index = self.locate(coordinate)
        same = latent.position.shape == latent.value.shape
        shape = latent.value.shape if same else ()
        return element_name(latent.name, shape, index, self.trace.labels)

    def labels(self) -> list[str]:
        """A label for each coordinate, which says whether it is transformed."""
        labels = []
        for site in self.trace.latents:
            is_plain = (site.kinds == Kind.REAL) & (site.position.shape == site.value.shape)
            for index, prefix in enumerate(np.where(is_plain, "", "unconstrained ").flat):
                labels.append(f"{prefix}{element_name(site.name, site.position.shape, index, {})}")
        return labels


def _shaped(latent: Latent, value: Any) -> np.ndarray:
    try:
        return np.broadcast_to(np.asarray(to_array(latent.name, value), float), latent.value.shape)
    except (TypeError, ValueError):
        raise Error(
            f"The value for site '{latent.name}' must be numbers of shape {latent.value.shape}."
        ) from None
