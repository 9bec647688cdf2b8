"""Figures of results. Trace, rank and forest plots are ArviZ's: see `Fit.to_arviz`."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bayesjax.frontend.containers import to_array
from bayesjax.results.summary import element_labels
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import require_names, select

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARGINALS, _PAIRED, _POINTS = 11, 5, 4000  # the most that a figure shows
CONTOURED = 500  # coordinates, past which contours would take longer than a fit
NAMED = 40  # groups, past which their labels would overlap
_STACKED, _MOVED = 100, 3  # groups: the most that get a line each, and those named beyond that

type Elements = dict[str, tuple[str, tuple[int, ...]]]  # by label, a site and an index into it


def subplots(rows: int, columns: int, size: tuple[float, float], **options: Any) -> Any:
    from matplotlib import pyplot

    figsize = size[0] * columns, size[1] * rows
    return pyplot.subplots(
        rows, columns, figsize=figsize, squeeze=False, layout="constrained", **options
    )


def text(label: str) -> str:
    """Matplotlib reads what lies between dollar signs as a formula."""
    return label.replace("$", r"\$")


def elements(
    draws: Mapping[str, np.ndarray], labels: Mapping[str, Any], sites: Collection[str] | None
) -> Elements:
    """The sites or single elements that are named, in that order. By default all that vary: the
    continuous first, and of those the smallest sites."""

    def of(site: str) -> Elements:
        shape = draws[site].shape[2:]
        names = element_labels(site, shape, labels.get(site))
        return {label: (site, index) for label, index in zip(names, np.ndindex(shape))}

    found: Elements = {}
    if sites is None:
        for site in sorted(draws, key=lambda s: (draws[s].dtype.kind != "f", draws[s].size)):
            some = draws[site][0, :: -(-draws[site].shape[1] // 50)].astype(float)
            varies = ~np.isclose(some, some[0], rtol=1e-14, atol=0).all(axis=0) | (len(some) == 1)
            found |= dict(itertools.compress(of(site).items(), np.ravel(varies)))
    for name in require_names("sites", [] if sites is None else sites):
        if name in draws:
            found |= of(name)
            continue
        known = {k: v for site in draws if name.startswith(site + "[") for k, v in of(site).items()}
        found |= select(known if name in known else draws, [name])  # type: ignore[arg-type]
    if not found:
        raise Error("There is nothing to plot. Name some `sites`.")
    return found


def _first(figure: Figure, found: Elements, count: int) -> None:
    if len(found) > count:
        figure.suptitle(f"{count} of {len(found):,} elements; `sites` chooses", fontsize="medium")


def _column(draws: Mapping[str, np.ndarray], name: str, index: tuple[int, ...]) -> np.ndarray:
    return draws[name][(..., *index)].ravel().astype(float)


def _edges(draws: np.ndarray, is_discrete: bool) -> np.ndarray:
    """Of a histogram without the farthest draws. No bin splits a whole number."""
    low, high = np.quantile(draws[np.isfinite(draws)], [0.002, 0.998])
    if not is_discrete:
        return np.histogram_bin_edges([low, high], 30)
    width = (high - low) // 30 + 1
    return np.arange(np.floor(low) - 0.5, np.ceil(high) + width, width)


def comparison(
    found: Elements,
    results: Mapping[str, Any],
    standard_errors: Mapping[str, Mapping[str, np.ndarray]],
    methods: pd.DataFrame,
    reference: str,
) -> Figure:
    """`methods` has each one's worst error as a `share` of the tolerance."""
    count = min(len(found), MARGINALS)
    columns = min(count + 1, 4 if count > 5 else 3)
    figure, grid = subplots(count // columns + 1, columns, (3.2, 2.6))
    colours = {method: f"C{i}" for i, method in enumerate(methods.index)}
    for axes, (label, (name, index)) in zip(grid.flat[:count], found.items()):
        truth = results[reference].draws
        is_discrete = truth[name].dtype.kind != "f"
        edges = _edges(_column(truth, name, index), is_discrete)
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
        # A mode's interval is judged too. Its Gaussian may be a spike, so it sets no limits.
        axes.set(xlim=axes.get_xlim(), ylim=(0, 1.1 * axes.get_ylim()[1]))
        scores = np.linspace(-4, 4, 81)
        for method, errors in standard_errors.items():
            if name in errors and (error := errors[name][index]) > 0:
                places = results[method].params[name][index] + error * scores
                heights = np.exp(-(scores**2) / 2) / np.sqrt(2 * np.pi) / error
                axes.plot(places, heights, ":", color=colours[method], linewidth=1.2)
        axes.set(xlabel=text(label), yticks=[])
        axes.locator_params("x", nbins=4, integer=is_discrete)
    axes = grid.flat[count]
    for method in results:
        share = 0.0 if method == reference else methods.loc[method, "share"]
        axes.scatter(*(point := (methods.loc[method, "run_s"], share)), color=colours[method])
        rise = -13 if method == reference else 5  # Nothing else can lie below the reference.
        axes.annotate(method, point, xytext=(0, rise), textcoords="offset points", ha="center")
    axes.axhline(1, color="grey", linestyle="--", linewidth=0.8)
    axes.set(xlabel="seconds, once compiled", ylabel="worst error / tolerance")
    axes.margins(0.2)
    axes.locator_params("x", nbins=4)
    axes.set_xlim(left=0)
    for axes in grid.flat[count + 1 :]:
        axes.remove()
    handles, names = grid.flat[0].get_legend_handles_labels()
    figure.legend(handles, names, loc="outside lower center", ncols=6, frameon=False)
    _first(figure, found, count)
    return figure


def history(table: pd.DataFrame) -> Figure:
    figure, ((height, distance),) = subplots(1, 2, (3.8, 2.8))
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


class Ellipses:
    """The contours that hold 50% and 90% of a Gaussian in the unconstrained coordinates."""

    def __init__(self, constrain: Any, position: np.ndarray, factor: np.ndarray) -> None:
        self._at = lambda steps: [*map(constrain, position + steps @ factor.T)]
        self._nearby = self._at(1e-4 * np.vstack([np.zeros(position.size), np.eye(position.size)]))

    def of(self, pair: Sequence[Any]) -> list[np.ndarray]:
        """For two elements on the declared scale, as (point, element)."""
        if any(name not in self._nearby[0] for name, _ in pair):
            return []

        def values(points: list[Any]) -> np.ndarray:
            return np.array([[point[name][index] for name, index in pair] for point in points])

        # The plane in which the two elements vary, in whitened coordinates.
        nearby, angles = values(self._nearby), np.linspace(0, 2 * np.pi, 49)
        plane = np.linalg.qr(nearby[1:] - nearby[0])[0]
        circle = np.column_stack([np.cos(angles), np.sin(angles)])[:, : plane.shape[1]] @ plane.T
        return [values(self._at(np.sqrt(-2 * np.log1p(-mass)) * circle)) for mass in (0.5, 0.9)]


def _spread(draws: Mapping[str, np.ndarray], name: str, index: tuple[int, ...]) -> np.ndarray:
    """A discrete element is jittered, since its draws would fall on one another."""
    values = _column(draws, name, index)
    if draws[name].dtype.kind == "f":
        return values
    rng = np.random.default_rng([*name.encode(), *index])
    return values + rng.uniform(-0.3, 0.3, len(values))


def pairs(
    found: Elements,
    draws: Mapping[str, np.ndarray],
    curves: Ellipses | None,
    diverging: np.ndarray | None = None,
) -> Figure:
    shown: list[Any] = list(found.items())[:_PAIRED]
    if (size := len(shown) - 1) < 1:
        raise Error("A pair view needs two elements or more. Name further `sites`.")
    side = 2.4 if size > 1 else 4
    figure, grid = subplots(size, size, (side, side), sharex="col", sharey="row")
    for row, column in itertools.product(range(size), repeat=2):
        axes, (labels, pair) = grid[row, column], zip(shown[column], shown[row + 1])
        if column > row:
            axes.remove()
            continue
        x, y = (_spread(draws, *element) for element in pair)
        step = -(-len(x) // _POINTS)
        axes.plot(x[::step], y[::step], ".", markersize=2, alpha=0.25, rasterized=True)
        for curve in curves.of(pair) if curves else ():
            axes.plot(*curve.T, color="C1")
        if diverging is not None and (bad := diverging.ravel()).any():
            axes.plot(x[bad], y[bad], ".", color="C3", markersize=4, label="divergent")
        for axis, (name, _) in zip("xy", pair):
            axes.locator_params(axis, nbins=3, integer=draws[name].dtype.kind != "f")
        axes.set(xlabel=text(labels[0]), ylabel=text(labels[1]))
        axes.label_outer()
    if diverging is not None and diverging.any():
        figure.legend(handles=grid[0, 0].lines[-1:], loc="upper right")
    _first(figure, found, len(shown))
    return figure


def vector(draws: Any, site: str) -> np.ndarray:
    """The draws of a site with one axis."""
    if not isinstance(draws, Mapping):
        raise Error(f"`predictions` is what `predict` returns, not a {type(draws).__name__}.")
    array = np.asarray(select(draws, [site])[site])
    if array.ndim != 3:
        raise Error(f"This plot is of a vector, and '{site}' has shape {array.shape[2:]}.")
    return array


def _estimates(values: Any, site: str, draws: np.ndarray) -> np.ndarray:
    array = np.asarray(to_array("unpooled", values))
    if array.shape != draws.shape[2:] or array.dtype.kind not in "biuf":
        raise Error(
            f"`unpooled` must hold a number for each of the {draws.shape[2]} elements of '{site}', "
            f"and has shape {array.shape} and type {array.dtype}."
        )
    return array


def _quantiles(draws: np.ndarray, shares: list[float]) -> np.ndarray:
    return np.quantile(np.asarray(draws, float), shares, axis=(0, 1))


def _by_label(values: Any, site: str, groups: Sequence[Any] | None, size: int) -> Any:
    """A Series in the order of the groups, if its index says anything of that."""
    if not isinstance(values, pd.Series):
        return values
    wanted, index = pd.Index(range(size) if groups is None else groups), values.index
    if index.is_unique and wanted.isin(index).all():
        return values.loc[wanted]
    if groups is not None and not index.equals(pd.RangeIndex(size)):
        raise Error(
            f"The index of `unpooled` does not hold each label of '{site}' once. Reindex it, or "
            "pass `.to_numpy()` to pair by position."
        )
    return values


def shrinkage(site: str, draws: np.ndarray, unpooled: Any, groups: Sequence[Any] | None) -> Figure:
    labels = element_labels(site, draws.shape[2:], [groups])
    unpooled = _estimates(_by_label(unpooled, site, groups, len(labels)), site, draws)
    means, ends = draws.mean(axis=(0, 1)), _quantiles(draws, [0.05, 0.95])
    if len(labels) > _STACKED:
        return _shrinkage_of_many(site, labels, unpooled, means, ends)
    figure, ((axes,),) = subplots(1, 1, (6, float(np.clip(1 + 0.2 * len(labels), 3, 9))))
    order, rows = np.argsort(unpooled, kind="stable"), np.arange(len(labels))
    axes.hlines(rows, *ends[:, order], color="C0", alpha=0.3, linewidth=4, label="90% interval")
    axes.hlines(rows, unpooled[order], means[order], color="grey", linewidth=0.7)
    axes.plot(unpooled[order], rows, "o", color="C1", fillstyle="none", label="unpooled")
    axes.plot(means[order], rows, "o", color="C0", label="posterior mean")
    named = order if len(order) <= NAMED else order[:0]
    axes.set_yticks(rows[: len(named)], [text(labels[i]) for i in named])
    axes.set(xlabel=text(site))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def _shrinkage_of_many(
    site: str, labels: list[str], unpooled: np.ndarray, means: np.ndarray, ends: np.ndarray
) -> Figure:
    """One estimate against the other, with the names of the groups that moved most."""
    figure, ((axes,),) = subplots(1, 1, (6, 5))
    style = {"color": "C0", "rasterized": True}
    axes.vlines(unpooled, *ends, alpha=0.2, linewidth=0.7, label="90% interval", **style)
    axes.plot(unpooled, means, ".", markersize=3, label="posterior mean", **style)
    axes.axline((means.mean(),) * 2, slope=1, color="C1", linewidth=1, label="no shrinkage")
    for rank, i in enumerate(np.argsort(-np.abs(unpooled - means))[:_MOVED]):
        side = np.sign(means[i] - unpooled[i])  # away from the diagonal
        axes.annotate(
            text(labels[i]), (unpooled[i], means[i]), (0, side * 16 * (rank + 1)),
            textcoords="offset points", ha="center", va="center", fontsize="small",
            arrowprops={"arrowstyle": "-", "linewidth": 0.5},
        )  # fmt: skip
    axes.set(xlabel=f"unpooled {text(site)}", ylabel=text(site))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
