"""What `Fit.predictor` and `Fit.predict` return."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import numpy as np

from bayesjax.core.pickling import Stored
from bayesjax.frontend import containers
from bayesjax.posterior.bound import BoundModel
from bayesjax.prediction.drawing import Draws, run_simulation
from bayesjax.prediction.labelling import labelling
from bayesjax.prediction.planning import Call, planned
from bayesjax.results.summary import element_labels, summarise
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import Stream, checked_names, select, stream

_REMEDY = "Use `fit.predictor(draws=..., sites=...)` for fewer draws or sites, or fewer rows."


class Predictions(Stored, dict[str, np.ndarray]):
    """A dictionary of draws by site, shaped (chain, draw, ...).

    Attributes:
        dims: For each site, the name of the dimension along each of its own axes, or None.
        coords: The labels along each dimension that has them. Rows have the index of the frame
            that they came in, and groups have the fitted names and then the new ones.
        data: The numeric arguments that they were drawn for, by name.
        categories: The names of the codes in each categorical column of `data`.
        new_groups: By column, the categories that the fit had not seen, whose effects were drawn
            from their population.
        observed: The sites that the fit observed.
        rows: The dimensions that run over the rows of a frame or a column.
    """

    def __init__(
        self,
        draws: Draws,
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Sequence[Any]] | None = None,
        data: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(draws)
        self.dims, self.coords, self.data = dims or {}, coords or {}, data or {}
        self.categories: dict[str, list[Any]] = {}
        self.new_groups: dict[str, list[Any]] = {}
        self.observed: list[str] = []
        self.rows: list[str] = []

    def _state(self) -> dict[str, Any]:
        return {**vars(self), "draws": dict(self)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        restored = cls(state["draws"])
        vars(restored).update({name: own for name, own in state.items() if name != "draws"})
        return restored

    def _dims(self, site: str) -> list[str | None]:
        """Those with labels. The user may have replaced a site's draws by others."""
        shape, dims = np.shape(self[site])[2:], self.dims.get(site, ())
        if len(dims) != len(shape):
            return [None] * len(shape)
        return [d if len(self.coords.get(d or "", ())) == n else None for d, n in zip(dims, shape)]

    @checked_names
    def summary(
        self, sites: Collection[str] | None = None, *, prob: float = 0.9, interval: str = "eti"
    ) -> pd.DataFrame:
        """The mean, sd, median and interval of `sites`, by default the observed ones, as in
        `Fit.summary`.

        Where the sites run over the rows of a frame or a column, the table has those rows and
        their index, so that `new.join(predictions.summary())` works. Several sites, or a site with
        more axes, then get columns such as `y_mean` or `p[bus]_mean`. Otherwise there is a row for
        each element, such as `u[Oslo]`.
        """
        if sites is None:
            sites = [name for name in self.observed if name in self] or list(self)
        draws = select(self, sites)
        dims = {name: self._dims(name) for name in draws}
        labels = {name: [self.coords.get(d or "") for d in own] for name, own in dims.items()}
        shared = [dim for dim in self.rows if dims and all(dim in own for own in dims.values())]
        options: dict[str, Any] = {"prob": prob, "interval": interval, "mcmc": False}
        if not shared:
            return summarise(draws, labels=labels, **options)
        tables = {}
        for name, array in draws.items():
            axis = dims[name].index(shared[0])
            array, others = np.moveaxis(array, 2 + axis, -1), labels[name].copy()
            del others[axis]
            elements = element_labels(name, array.shape[2:-1], others)
            for label, index in zip(elements, np.ndindex(array.shape[2:-1])):
                tables[label] = summarise({name: array[:, :, *index]}, **options)
        if len(tables) > 1:
            tables = {label: table.add_prefix(f"{label}_") for label, table in tables.items()}
        index = self.coords[shared[0]]
        return pd.concat([table.set_axis(index) for table in tables.values()], axis=1)


def _flattened(predictions: Predictions) -> tuple[list[Any], tuple[str, ...]]:
    names = tuple(sorted(predictions))
    return [(jax.tree_util.DictKey(name), predictions[name]) for name in names], names


# A function of the arrays may change their axes, so its results have no labels.
jax.tree_util.register_pytree_with_keys(
    Predictions, _flattened, lambda names, arrays: Predictions(dict(zip(names, arrays)))
)


def from_draws(
    model: BoundModel,
    draws: Mapping[str, np.ndarray],
    call: Call,
    seed: np.random.SeedSequence,
    sites: Collection[str] | None,
) -> Predictions:
    """The observed and deterministic sites, for the arguments in `call` or the training data."""
    plan, change = planned(model, draws, call, sites)
    shape = draws[model.trace.unknowns[0]].shape[:2]
    drawn = run_simulation(plan.simulation, sites, draws, seed, shape, _REMEDY)
    given = change.given if change else model.arguments
    shapes = {name: array.shape[2:] for name, array in drawn.items()}
    dims, coords, rows = labelling(model, given, change, shapes)
    data = {n: a for n, a in given.numbers.items() if not change or n not in change.filled}
    found = Predictions(drawn, dims, coords, data)
    coded = (name for name, array in data.items() if array.dtype.kind == "i")
    columns = {name: containers.as_series(given.columns[name]) for name in coded}
    found.categories = {
        name: containers.categories(own)
        for name, own in columns.items()
        if own is not None and containers.is_categorical(own)
    }
    found.observed, found.rows = [name for name in drawn if name in model.observed], rows
    added = change.groups.added if change and change.groups else {}
    found.new_groups = {column: own.names for column, own in added.items() if own.names}
    return found


@dataclass(frozen=True, eq=False)
class Predictor(Stored):
    """What `Fit.predictor` returns: `predict`, at these `draws` of the fit."""

    fit: Any = field(repr=False)
    draws: Draws = field(repr=False)
    seed: int
    sites: list[str] | None

    @serial_blas
    def __call__(self, /, *args: Any, **kwargs: Any) -> Predictions:
        model, random = self.fit.source.get().model, stream(self.seed, Stream.PREDICT)
        return from_draws(model, self.draws, (args, kwargs), random, self.sites)

    def with_model(self, model: Any) -> Predictor:
        """This predictor with its model's code given again, as `Fit.with_model` does it."""
        return replace(self, fit=self.fit.with_model(model))
