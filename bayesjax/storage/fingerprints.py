"""A model's density at a few positions, by which to tell later whether it is the same model.

A model can change under a stored result: its module is edited, a library gives a function another
meaning, or the user supplies the wrong code. The sums are taken in NumPy, so nothing compiles.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesjax.frontend.layout import Layout
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import Node
from bayesjax.graph.repeats import evaluate_shared
from bayesjax.runtime.errors import ModelError

type Fingerprint = dict[str, Any]

# A difference of 1e-4 in a log density changes no probability by more than 0.01%. It leaves room
# for the rounding of other machines, and for a library that gains a few digits.
_ABSOLUTE, _RELATIVE = 1e-4, 1e-8


@np.errstate(all="ignore")
def take(layout: Layout, positions: np.ndarray) -> Fingerprint:
    """The params, and the log density of each site, at each row of `positions`."""
    terms = layout.trace.terms
    sums = np.zeros((len(terms), len(positions)))
    for row, position in enumerate(positions):
        values = evaluate_shared([term.elements for term in terms], _point(layout, position, row))
        sums[:, row] = [np.sum(elements, where=np.isfinite(elements)) for elements in values]
    return {
        "positions": positions,
        "params": [layout.constrain(position) for position in positions],
        "terms": {term.name: own for term, own in zip(terms, sums)},
    }


def _point(layout: Layout, position: np.ndarray, shift: int) -> dict[Node, Any]:
    """The elements of each discrete site take its states in turn, so that all of them count."""
    point = layout.point(position)
    for site in layout.trace.discretes:
        if site.bounds is not None:
            low, high = evaluate(site.bounds, point)
            turns = shift + np.arange(site.value.size).reshape(site.value.shape)
            point[site.value] = (low + turns % np.fmax(high - low + 1, 1)).astype(np.int64)
    return point


def require_match(stored: Fingerprint, layout: Layout) -> None:
    """Raise a `ModelError` that says where a model differs from the one that was stored."""
    for position, params in zip(stored["positions"], stored["params"]):
        require_params(layout, position, params)
    old, new = stored["terms"], take(layout, stored["positions"])["terms"]
    gaps = {name: np.max(np.abs(old.get(name, 0) - new.get(name, 0))) for name in {**new, **old}}
    worst = max(gaps, key=gaps.__getitem__, default="")
    require_density(sum(old.values()), sum(new.values()), f", most at site '{worst}'")


def require_params(layout: Layout, position: np.ndarray, params: Mapping[str, Any]) -> None:
    """Check that a position still stands for the stored values of the continuous latent sites."""
    for site in layout.trace.latents:
        if site.name not in params:
            raise ModelError(f"it has a latent site '{site.name}', which the stored one had not")
        if site.value.shape != np.shape(params[site.name]):
            raise ModelError(
                f"its site '{site.name}' has shape {site.value.shape}, where the stored one had "
                f"{np.shape(params[site.name])}"
            )
    if layout.size != len(position):
        raise ModelError(
            f"it has {layout.size} unconstrained coordinates, where the stored one had "
            f"{len(position)}, for the sites {', '.join(params)}"
        )
    for name, value in layout.constrain(position).items():
        if not np.allclose(value, params[name], rtol=1e-6, atol=1e-9, equal_nan=True):
            raise ModelError(f"its site '{name}' has another support, or another place in order")


def require_density(
    stored: Any, found: Any, where: str = "", rounding: float | None = None
) -> None:
    """Check that log densities agree. `rounding` is for those that are less exact than usual."""
    if not np.allclose(found, stored, rtol=_RELATIVE, atol=rounding or _ABSOLUTE):
        gap = np.max(np.abs(np.subtract(found, stored)))
        raise ModelError(f"its log density differs from the stored one by {gap:.3g}{where}")
