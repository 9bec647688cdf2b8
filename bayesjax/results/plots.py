"""Figures of results. Trace, rank and forest plots are ArviZ's: see `Fit.to_arviz`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesjax.errors import Error
from bayesjax.frontend.arguments import to_array
from bayesjax.prediction import select
from bayesjax.results.summary import element_labels

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MARGINALS, _PAIRED, _POINTS = 11, 5, 4000  # the most that a figure shows
_NAMED = 40  # groups, past which their labels would overlap

Elements = dict[str, tuple[str, tuple[int, ...]]]  # by label, a site and an index into it


def _subplots(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    from matplotlib import pyplot

    figsize = size[0] * columns, size[1] * rows
    return pyplot.subplots(
        rows, columns, figsize=figsize, squeeze=False, layout="constrained", **options
    )


def _text(label: str) -> str:
    """Matplotlib reads what lies between dollar signs as a formula."""
    return label.replace("$", r"\$")


def elements(
    draws: Mapping[str, np.ndarray], labels: Mapping[str, Any], sites: Collection[str] | None
) -> Elements:
    """The elements of the sites: in the order given, or else the smallest sites first."""
    chosen = select(draws, sites)
    names = sorted(chosen, key=lambda name: chosen[name].size) if sites is None else chosen
    return {
        label: (name, index)
        for name in names
        for label, index in zip(
            element_labels(name, chosen[name].shape[2:], labels.get(name)),
            np.ndindex(chosen[name].shape[2:]),
        )
    }


def _first(figure: Figure, found: Elements, count: int) -> None:
    if len(found) > count:
        figure.suptitle(f"{count} of {len(found):,} elements; `sites` chooses", fontsize="medium")


def _column(draws: Mapping[str, np.ndarray], name: str, index: tuple[int, ...]) -> np.ndarray:
    return draws[name][(..., *index)].ravel().astype(float)


def comparison(
    found: Elements, results: Mapping[str, Any], methods: pd.DataFrame, reference: str
) -> Figure:
    count = min(len(found), _MARGINALS)
    columns = min(count + 1, 4 if count > 5 else 3)
    figure, grid = _subplots(count // columns + 1, columns, (3.2, 2.6))
    colours = {method: f"C{i}" for i, method in enumerate(methods.index)}
    for axes, (label, (name, index)) in zip(grid.flat[:count], found.items()):
        truth = _column(results[reference].draws, name, index)
        edges = np.histogram_bin_edges(np.quantile(truth, [0.002, 0.998]), 30)
        for method, result in results.items():
            style = {"color": colours[method], "label": method}
            if not hasattr(result, "draws"):
                axes.axvline(result.params[name][index], **style)
                continue
            values = _column(result.draws, name, index)
            # Draws that fall outside the panel still count in the total.
            heights = np.histogram(values, edges)[0] / len(values) / np.diff(edges)
            filled = method == reference
            axes.stairs(heights, edges, fill=filled, alpha=0.35 if filled else 1, **style)
        axes.set(xlabel=_text(label), yticks=[])
    grid.flat[0].legend(fontsize="small")
    axes, errors = grid.flat[count], methods[["estimate_error", "interval_error"]].max(axis=1)
    for method in results:
        point = methods.loc[method, "run_s"], 0.0 if method == reference else errors[method]
        axes.scatter(*point, color=colours[method])
        axes.annotate(method, point, xytext=(0, 5), textcoords="offset points", ha="center")
    axes.set(xlabel="seconds, once compiled", ylabel="worst error, in posterior sd")
    axes.margins(0.2)
    axes.set_xlim(left=0)
    for axes in grid.flat[count + 1 :]:
        axes.remove()
    _first(figure, found, count)
    return figure


def history(table: pd.DataFrame) -> Figure:
    figure, ((height, distance),) = _subplots(1, 2, (3.8, 2.8))
    for solver, rows in table.groupby("solver", sort=False):
        height.plot(rows["log_density"], ".-", label=solver)
        distance.semilogy(rows["distance"].where(rows["distance"] > 0), ".-")
    height.set(xlabel="iteration", ylabel="log density")
    distance.set(xlabel="iteration", ylabel="distance to the mode, in sd")
    for axes in (height, distance):
        axes.locator_params("x", integer=True)
    if len(table):
        height.legend()
    return figure


def ellipses(
    constrain: Any, position: np.ndarray, factor: np.ndarray, pair: list[Any]
) -> np.ndarray:
    """The contours that hold 50% and 90% of a Gaussian in the unconstrained coordinates, for two
    elements on the declared scale, as (contour, point, element)."""

    def at(steps: np.ndarray) -> np.ndarray:
        points = map(constrain, position + steps @ factor.T)
        return np.array([[point[name][index] for name, index in pair] for point in points])

    # The plane in which the two elements vary, in whitened coordinates.
    slopes = at(1e-4 * np.eye(position.size)) - at(-1e-4 * np.eye(position.size))
    plane, angles = np.linalg.qr(slopes)[0], np.linspace(0, 2 * np.pi, 49)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])[:, : plane.shape[1]] @ plane.T
    return np.array([at(np.sqrt(-2 * np.log1p(-mass)) * circle) for mass in (0.5, 0.9)])


def pairs(found: Elements, draws: Mapping[str, np.ndarray], contours: Any) -> Figure:
    """`contours` gives the `ellipses` of two elements, if they have any."""
    shown = list(found.items())[:_PAIRED]
    if (size := len(shown) - 1) < 1:
        raise Error("A pair view needs two elements or more. Name further `sites`.")
    side = 2.4 if size > 1 else 4
    figure, grid = _subplots(size, size, (side, side), sharex="col", sharey="row")
    for row, column in itertools.product(range(size), repeat=2):
        axes, (labels, pair) = grid[row, column], zip(shown[column], shown[row + 1])
        if column > row:
            axes.remove()
            continue
        x, y = (_column(draws, *element) for element in pair)
        step = -(-len(x) // _POINTS)
        axes.plot(x[::step], y[::step], ".", markersize=2, alpha=0.25, rasterized=True)
        for curve in contours(pair):
            axes.plot(*curve.T, color="C1")
        axes.set(xlabel=_text(labels[0]), ylabel=_text(labels[1]))
        axes.label_outer()
    _first(figure, found, len(shown))
    return figure


def _along(name: str, values: Any, site: str, draws: np.ndarray) -> np.ndarray:
    """An argument with a number for each element of a vector site."""
    if draws.ndim != 3:
        raise Error(f"This plot is of a vector, and '{site}' has shape {draws.shape[2:]}.")
    array = np.arange(draws.shape[2]) if values is None else np.asarray(to_array(name, values))
    if array.shape != draws.shape[2:] or array.dtype.kind not in "biufM":
        raise Error(
            f"`{name}` must hold a number for each of the {draws.shape[2]} elements of '{site}', "
            f"and has shape {array.shape} and type {array.dtype}."
        )
    return array


def bands(site: str, draws: np.ndarray, x: Any, observed: np.ndarray | None) -> Figure:
    label, x = str(getattr(x, "name", None) or "x"), _along("x", x, site, draws)
    figure, ((axes,),) = _subplots(1, 1, (6, 3.6))
    order = np.argsort(x, kind="stable")
    levels = np.quantile(draws.astype(float), [0.05, 0.95, 0.25, 0.75, 0.5], axis=(0, 1))[:, order]
    axes.fill_between(x[order], *levels[:2], color="C0", alpha=0.2, linewidth=0, label="90%")
    axes.fill_between(x[order], *levels[2:4], color="C0", alpha=0.4, linewidth=0, label="50%")
    axes.plot(x[order], levels[4], color="C0", label="median")
    if observed is not None:
        axes.plot(x, np.broadcast_to(observed, x.shape), "k.", markersize=3, label="observed")
    axes.set(xlabel=_text(label), ylabel=_text(site))
    axes.legend()
    return figure


def shrinkage(site: str, draws: np.ndarray, unpooled: Any, labels: list[str]) -> Figure:
    unpooled = _along("unpooled", unpooled, site, draws)
    figure, ((axes,),) = _subplots(1, 1, (6, float(np.clip(1 + 0.2 * len(labels), 3, 9))))
    order, rows = np.argsort(unpooled, kind="stable"), np.arange(len(labels))
    means, ends = draws.mean(axis=(0, 1)), np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    axes.hlines(rows, *ends[:, order], color="C0", alpha=0.3, linewidth=4, label="90% interval")
    axes.hlines(rows, unpooled[order], means[order], color="grey", linewidth=0.7)
    axes.plot(unpooled[order], rows, "o", color="C1", fillstyle="none", label="unpooled")
    axes.plot(means[order], rows, "o", color="C0", label="posterior mean")
    named = order if len(order) <= _NAMED else order[:0]
    axes.set_yticks(rows[: len(named)], [_text(labels[i]) for i in named])
    axes.set(xlabel=_text(site))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
