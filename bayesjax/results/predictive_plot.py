"""The figure of `Fit.plot_predictive`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from bayesjax.posterior.bound import BoundModel
from bayesjax.results import abscissa, plots
from bayesjax.results.abscissa import Abscissa
from bayesjax.results.arrangement import Arrangement, arrange, fanned
from bayesjax.results.columns import reordered, short_names
from bayesjax.results.groups import size_of
from bayesjax.results.predictions import Predictions
from bayesjax.runtime.errors import Error, suggestion
from bayesjax.runtime.lazy import pd

if TYPE_CHECKING:
    from bayesjax.results.fit import Fit

_REPLICATED, _FEWEST = 2**25, 100  # numbers to draw at most, unless that leaves fewer draws
_POOLED = 2**16  # numbers, which place the ends of an interval to a hundredth of an sd
_CLASSES = 6  # panels
_SHARES = [0.05, 0.95, 0.25, 0.75, 0.5]


def figure(fit: Fit, site: str, x: Any, predictions: Any) -> plots.Figure:
    if not isinstance(site, str):
        raise Error(f"`site` must be the name of one site, not {site!r}.")
    observed = None
    if predictions is None and site not in fit.draws:
        array = plots.vector(_replicated(fit, site), site)
        observed = fit.source.get().model.unmasked(site)
    else:
        array = plots.vector(fit.draws if predictions is None else predictions, site)
    draws = array.reshape(-1, array.shape[2])
    along = abscissa.read(*_chosen(fit, site, x, predictions, array.shape[2]), site, array.shape[2])
    if observed is not None:
        observed = np.broadcast_to(observed, along.values.shape).astype(float)
    panels = _panels(fit, site, draws, observed)
    result, grid = plots.subplots(len(panels), 1, (7, 4 if len(panels) == 1 else 2.4))
    for axes, panel in zip(grid.flat, panels):
        _draw(axes, along, *panel)
    handles = {h.get_label(): h for a in grid.flat for h in a.get_legend_handles_labels()[0]}
    legend = result.legend(
        handles=[*handles.values()], loc="outside upper center", ncols=4, frameon=False
    )
    for label, handle in zip(handles, legend.legend_handles):
        if label == "observed":  # One faint point of a crowd would be invisible.
            handle.set(alpha=1, markersize=6)
    return result


def _replicated(fit: Fit, site: str) -> Any:
    model, (chains, length) = fit.source.get().model, fit.positions.shape[:2]
    size = size_of(model, model.observed.keys() & {site})
    count = -(-max(_REPLICATED // max(size, 1), _FEWEST) // chains)
    return fit.predictor(draws=count if count < length else None, sites=[site])()


def _chosen(fit: Fit, site: str, x: Any, predictions: Any, size: int) -> tuple[Any, str]:
    """The column that `x` stands for, and its name."""
    if not isinstance(x, str | None):
        name = getattr(x, "name", None)
        return x, "x" if name in (None, "") else str(name)
    known = predictions if isinstance(predictions, Predictions) else Predictions({})
    dims, coords = known.dims, known.coords
    if predictions is None:
        dims, coords, _ = fit.source.export(fit.labels)
    dim = next(iter(dims.get(site, ())), None) or ""
    is_labelled = dim in coords and len(coords[dim]) == size
    labels = {dim: pd.Index(coords[dim], tupleize_cols=False)} if is_labelled else {}
    if x is None:
        return labels.get(dim, np.arange(size)), dim or "element"
    columns = fit.source.get().model.arguments.columns if predictions is None else known.data
    columns = {name: own for name, own in columns.items() if hasattr(own, "__len__")}
    names = {short: name for name, short in short_names(columns).items()}
    name = names.get(x, x)
    # A column of the rows' groups is often named like the dimension of a site with one for each.
    if x in labels and (name not in columns or np.shape(columns[name]) != (size,)):
        return labels[x], x
    if name not in columns:
        whose = "training data have no" if predictions is None else "predictions hold no"
        choices = f"{suggestion(x, offered)} " if (offered := {**labels, **names}) else ""
        raise Error(f"The {whose} column '{x}'. {choices}`x` may also be the values themselves.")
    if not fit.source.problem() and site in reordered(fit.source.get().model, bool(known.data)):
        raise Error(
            f"The model seems not to keep its rows in the order of '{x}', as where it sorts them. "
            f"Sort the data before the model sees them, or pass as `x` the values in the order of "
            f"'{site}'."
        )
    if name in known.categories:
        return pd.Categorical.from_codes(columns[name], pd.Index(known.categories[name])), x
    return columns[name], x


def _classes(model: BoundModel, site: str) -> dict[int, Any]:
    """The names of the codes of a site that observes a categorical column."""
    columns = model.labels.columns
    names = columns.coded_as(model.observed[site]) if site in model.observed else ()
    return next((dict(enumerate(columns.categories[name])) for name in names), {})


def _panels(fit: Fit, site: str, draws: np.ndarray, observed: Any) -> list[Any]:
    """A label, draws and observations for each. Classes have no mean, so each gets a panel."""
    if draws.dtype.kind == "f" or draws.max() < 2 or fit.source.problem():
        return [(site, draws, observed)]
    families = {term.name: term.distribution for term in fit.source.get().model.trace.terms}
    if not (families.get(site) or "").startswith(("Categorical", "OrderedLogistic")):
        return [(site, draws, observed)]
    counts = np.bincount(draws[:: -(-draws.size // _POOLED)].ravel().astype(int))
    commonest = np.sort(np.argsort(-counts, kind="stable")[:_CLASSES])
    names, panels = _classes(fit.source.get().model, site), []
    for k in commonest:
        seen = None if observed is None else (observed == k) + 0 * observed
        panels.append((f"{site} = {names.get(k, k)}", draws == k, seen))
    return panels


def _draw(axes: Any, x: Abscissa, label: str, draws: np.ndarray, observed: Any) -> None:
    is_discrete = draws.dtype.kind != "f"
    is_binary = bool(is_discrete and draws.min() >= 0 and draws.max() <= 1)
    layout = arrange(x, draws, is_binary and observed is not None)
    members = layout.members
    # An interval of zeros and ones says nothing. One of their share among several rows does.
    is_share = is_binary and not layout.is_band and max(map(len, members)) > 1
    if is_share and observed is not None:
        seen = [rows[~np.isnan(observed[rows])] for rows in members]
        members = [own if len(own) else rows for own, rows in zip(seen, members)]
    levels = np.array([_summary(draws, rows, is_share) for rows in members]).T
    if is_share or not is_binary:
        _intervals(axes, layout, levels)
    size = float(np.clip(200 / len(members), 2.5, 7))
    style = {} if layout.is_band else {"linestyle": "", "marker": "o", "markersize": size}
    name, centre = ("mean", levels[5]) if is_discrete else ("median", levels[4])
    axes.plot(layout.places, centre, color="C0", label=name, zorder=3, **style)
    if observed is not None and is_share:
        shares = [observed[rows].mean() for rows in members]
        axes.plot(layout.places, shares, "kx", markersize=size, label="observed", zorder=4)
    elif observed is not None:
        _observations(axes, x, layout, observed)
    kind = "share of rows with " if is_share else "chance of " if is_binary else ""
    label += " = 1" if is_binary and " = " not in label else ""
    axes.set(xlabel=plots.text(x.label), ylabel=plots.text(kind + label))
    axes.set_title(plots.text(layout.note), fontsize="small", loc="right")
    _ticks(axes, x, layout)


@np.errstate(invalid="ignore")
def _summary(draws: np.ndarray, rows: np.ndarray, is_share: bool) -> list[float]:
    """The quantiles of the pooled draws, and then their mean."""
    if is_share:
        values = draws[:, rows].mean(axis=1)
    else:
        values = draws[:: max(min(len(draws) * len(rows) // _POOLED, len(draws) // 200), 1), rows]
    return [*np.quantile(values.astype(float), _SHARES), values.mean()]


def _intervals(axes: Any, layout: Arrangement, levels: np.ndarray) -> None:
    width = float(np.clip(150 / len(layout.places), 1.2, 10))
    for ends, alpha, label in [(levels[:2], 0.3, "90%"), (levels[2:4], 0.5, "50%")]:
        style = {"color": "C0", "alpha": alpha, "label": label, "zorder": 2}
        if layout.is_band:
            axes.fill_between(layout.places, *ends, linewidth=0, **style)
        else:
            axes.vlines(layout.places, *ends, linewidth=width, **style)


def _observations(axes: Any, x: Abscissa, layout: Arrangement, observed: np.ndarray) -> None:
    """Those of the rows that are shown. A crowd of them is faint, and lies behind."""
    places, counts = x.values, np.array([*map(len, layout.members)])
    if not layout.is_band:
        places = np.repeat(layout.places, counts) + 0.6 * layout.room * fanned(counts)
        observed = observed[np.concatenate(layout.members)]
    style: dict[str, Any] = {"markersize": 5, "color": "k", "zorder": 4}
    if len(places) > 500:
        alpha = float(np.clip(30 / len(places) ** 0.5, 0.1, 0.8))
        style = {"markersize": 3, "color": "0.55", "alpha": alpha, "zorder": 1, "rasterized": True}
    axes.plot(places, observed, ".", markeredgewidth=0, label="observed", **style)


def _ticks(axes: Any, x: Abscissa, layout: Arrangement) -> None:
    if x.is_dates:
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        axes.xaxis.set_major_locator(locator := AutoDateLocator())
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    elif x.categories is not None:
        names = [*map(plots.text, layout.ticks or ())]
        is_long = len(names) * max(map(len, names), default=0) > 60  # characters across the axis
        slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if is_long else {}
        size = "x-small" if len(names) > 25 else "medium"
        axes.set_xticks(range(len(names)), names, fontsize=size, **slant)
        if names:
            axes.set_xlim(-0.6, len(names) - 0.4)
    elif np.all(x.values[np.isfinite(x.values)] % 1 == 0):
        axes.locator_params("x", integer=True)
