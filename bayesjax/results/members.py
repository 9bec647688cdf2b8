"""The ordinary result of one data set of a batch, put together when it is asked for.

A *record* holds the attributes of a result that neither its model nor the batch's own arrays give,
as plain values. Data sets that were fitted together share one, each of whose arrays has a leading
axis over them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding
from bayesjax.core.pickling import Stored
from bayesjax.frontend.datasets import Datasets
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.roster import Roster
from bayesjax.mcmc.kernel import Stats
from bayesjax.mcmc.sampler import Samples
from bayesjax.mcmc.tuning import Tuning
from bayesjax.posterior.batch import quietly
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.target import ModelTarget, SiteTarget
from bayesjax.results.diagnostics import Diagnostics
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode
from bayesjax.results.storage import Source
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import serial_blas
from bayesjax.storage.parcels import pack, unpack

type Record = dict[str, Any]
type Arrays = dict[str, np.ndarray]


def record_of(result: Fit | Mode) -> Record:
    """Of a data set that was fitted alone."""
    target, omitted = result.source.get(), ("draws", "labels", "source")
    record = {f.name: getattr(result, f.name) for f in fields(result) if f.name not in omitted}
    if isinstance(result, Fit) and result.mode is not None:
        record["mode"] = record_of(result.mode)
    return record | {"target": target.state | {"priors": target.model.definition.priors}}


def _row(value: Any, row: int) -> Any:
    """One data set's share of a record."""
    if type(value) is dict:
        return {key: _row(item, row) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_row(item, row) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    return value[row].item() if value.ndim == 1 and value.dtype.kind != "f" else value[row].copy()


def _target(model: BoundModel, state: Mapping[str, Any]) -> SiteTarget:
    for kind, names in state.get("priors", ())[len(model.definition.priors) :]:
        model = model.with_priors(kind, names)
    if not state.get("integrated"):
        return ModelTarget(model)
    return MarginalTarget(model, state["integrated"], state.get("guesses"), "rejects" in state)


def _trimmed(model: BoundModel, arrays: Mapping[str, Any]) -> Arrays:
    """Copies in the model's own shapes and types."""
    return {
        name: np.array(np.asarray(arrays[name])[(..., *map(slice, node.shape))], node.dtype)
        for name, node in model.trace.reported.items()
    }


def _mode(model: BoundModel, record: Record, common: Record) -> Mode:
    target = _target(model, record.pop("target", {}))
    if "iterations" in record:  # The history has room for the longest search.
        record["steps"] = [(record["method"], record["steps"][: record.pop("iterations")])]
    plain: Record = {"kind": "interior", "other_modes": [], "integrated": target.integrated}
    plain |= {"on_boundary": np.zeros(target.size, bool), "labels": model.labels}
    own = common | plain | record
    own["params"] = _trimmed(model, own["params"])
    return Mode(**own, source=Source(target))


def _fit(model: BoundModel, record: Record, common: Record) -> Fit:
    own, target = common | record, _target(model, record.get("target", {}))
    own.pop("target", None)
    own["draws"] = _trimmed(model, own["draws"])
    if own.get("log_ratios") is not None:
        own["log_ratios"] = own["log_ratios"].astype(float)
    if "positions" not in own:
        own["positions"] = model.positions_of(own["draws"])
    if own.get("mode") is not None:
        own["mode"] = _mode(model, own["mode"], {"seed": own["seed"], "findings": []})
    if "chains" in own:
        own |= _of_chains(own, own.pop("chains"))
    return Fit(**own, labels=model.labels, source=Source(target))


def _of_chains(own: Record, chains: Record) -> Record:
    """The attributes of a NUTS fit that had no divergence, with a sampler that can go on."""
    measured, narrow = own["diagnostics"], own["sample_stats"]
    for name in ("r_hat", "ess_bulk", "ess_tail"):
        measured[name] = {site: np.asarray(value) for site, value in measured[name].items()}
    found, tuning, shape = (
        Diagnostics(**measured),
        Tuning.restored(chains["tuning"]),
        narrow["lp"].shape,
    )
    stats = {name: a.astype(float if a.dtype.kind == "f" else int) for name, a in narrow.items()}
    stats |= {"step_size": np.full(shape, tuning.step_size), "diverging": np.zeros(shape, bool)}
    columns = Stats(*(stats.get(name, stats["lp"]).astype(float) for name in Stats._fields))
    positions = chains.get("positions", own["positions"])
    samples = Samples(positions, columns, tuning, found.warmup, found.thinning)
    # The chains go on with random streams that are this data set's own.
    streams = np.random.default_rng([own["seed"], *chains["points"][1].view(np.uint32)]).spawn(
        shape[0]
    )
    state = {
        "points": chains["points"], "seeds": np.array([rng.integers(2**53) for rng in streams]),
        "streams": [rng.bit_generator.state for rng in streams], "centres": chains["centres"],
        "counts": [found.warmup + found.thinning * shape[1], found.gradient_evaluations],
    }  # fmt: skip
    sampler: Record = {
        "coordinates": chains.get("coordinates", []), "chains": state, "samples": samples.state,
        "layout": "auto", "findings": [], "factor": None,
    }  # fmt: skip
    return {"diagnostics": found, "sample_stats": stats, "sampler": sampler}


@dataclass
class Records(Stored):
    """`places` has, for each data set, the number of its record and its row there, or -1 if the
    record is all its own."""

    places: np.ndarray
    records: list[Record] = field(default_factory=list)

    def add(self, indices: Any, rows: Any, record: Record) -> None:
        self.places[indices, 0], self.places[indices, 1] = len(self.records), rows
        self.records.append(record)

    def __getitem__(self, index: int) -> Record:
        number, row = self.places[index]
        record = self.records[number]
        return _row(record, row) if row >= 0 else deepcopy(record)


@dataclass(frozen=True)
class Members:
    """The model and the data of a batch's result. In a pickle, the model is that of a few `probes`:
    ordinary results, which check it against their stored densities before it is used."""

    records: Records
    roster: Roster
    bound: tuple[Definition, Datasets] | None
    parcel: Any = None  # of the data
    probes: tuple[Fit | Mode, ...] = ()

    @cached_property
    def _contents(self) -> tuple[Definition, Datasets]:
        if self.bound:
            return self.bound
        model, *_ = [probe.source.get().model for probe in self.probes]
        data = Datasets.restored(unpack(self.parcel), self.roster)
        return replace(model.definition, priors=()), data

    @serial_blas
    def result(self, index: int, common: Record, findings: list[Finding]) -> Any:
        """A `Fit` if the `common` attributes include draws, and otherwise a `Mode`."""
        definition, data = self._contents
        with quietly():
            model = BoundModel(definition, data.arguments(index))
        make = _fit if "draws" in common else _mode
        return make(model, self.records[index] | {"findings": findings}, common)

    def stored(self, probes: Callable[[], tuple[Fit | Mode, ...]]) -> Members:
        if not self.bound:
            return self
        return Members(self.records, self.roster, None, pack(self.bound[1].state), probes())

    @property
    def state(self) -> dict[str, Any]:
        """Of one that is `stored`."""
        return {name: getattr(self, name) for name in ("records", "roster", "parcel", "probes")}

    def with_model(self, model: Any) -> Members:
        """Of one that is `stored`."""
        if not callable(model):
            raise Error(f"`with_model` of a batch takes a model, not {type(model).__name__}.")
        return replace(self, probes=tuple(probe.with_model(model) for probe in self.probes))
