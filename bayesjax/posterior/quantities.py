"""What the check of an approximation looks at, and how it words an error."""

from __future__ import annotations

import numpy as np

from bayesjax.approximate.accuracy import LIMITS, TAILS
from bayesjax.core.density import Kind, split
from bayesjax.core.findings import Finding, warning
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.sites import element_name
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.mapping import vectorise
from bayesjax.graph.nodes import variable


class Quantities:
    """The coordinates, and then the elements of each constrained site on its declared scale."""

    def __init__(self, layout: Layout) -> None:
        self._layout, latents = layout, layout.trace.latents
        self._sites = [s for s in latents if s.kinds.any() and np.all(s.kinds != Kind.CIRCULAR)]

    @np.errstate(all="ignore")
    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if not self._sites:
            return positions
        layout, flat = self._layout, positions.reshape(-1, self._layout.size)
        rows = {node: variable((len(flat), *node.shape)) for node in layout.trace.variables}
        nodes = vectorise([site.value for site in self._sites], rows, len(flat))
        point = layout.point(flat[0]) | dict(zip(rows.values(), split(flat, layout.shapes)))
        values = [a.reshape(*positions.shape[:-1], -1) for a in evaluate(nodes, point)]
        return np.concatenate([positions, *values], axis=-1)

    def name(self, column: int) -> tuple[str, str]:
        """The site, and words for the quantity."""
        if (index := column - self._layout.size) < 0:
            scale = " on its unconstrained scale" if self._layout.kinds[column] else ""
            return self._layout.sites(column)[0], f"'{self._layout.name(column)}'{scale}"
        for site in self._sites:
            if index < site.value.size:
                break
            index -= site.value.size
        labels = self._layout.trace.labels
        return site.name, f"'{element_name(site.name, site.value.shape, index, labels)}'"

    def findings(self, errors: np.ndarray, method: str, remedy: str) -> list[Finding]:
        """A warning of the worst of `accuracy.errors`, if any is past its limit. That of a mean
        comes first, since it moves the tails too."""
        sizes = np.abs(errors) / LIMITS
        if not len(failed := np.flatnonzero(sizes.max(axis=1) > 1)):
            return []
        row = failed[0] if failed[0] < 2 else sizes.max(axis=1).argmax()
        site, name = self.name(column := int(sizes[row].argmax()))
        error, start = errors[row, column], f"The {method} approximation"
        if row == 1:
            ratio = np.exp(error)
            text = f"{start} gives {name} about {ratio:.2g} times its true spread. {remedy}"
            return [warning("wrong_spread", text, [site], ratio=ratio)]
        amount = f"by about {abs(error):.2g} standard deviations. {remedy}"
        if row == 0:
            text = f"{start} misplaces {name} {amount}"
            return [warning("wrong_mean", text, [site], shift=abs(error))]
        text = f"{start} misplaces the {TAILS[row - 2]:.0%} point of {name} {amount}"
        return [warning("wrong_tail", text, [site], shift=abs(error), tail=TAILS[row - 2])]
