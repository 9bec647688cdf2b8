"""Results that were pickled in formats 1 and 2.

Those hold no fingerprint of the model, so it is checked against the numbers that the result itself
records: a mode's height, a chain's log densities, or an exact answer.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding, labelled, warning
from bayesjax.core.pickling import restore
from bayesjax.frontend.definition import Definition
from bayesjax.optimize.outcome import log_densities
from bayesjax.posterior.coordinates import with_coordinates
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.target import ModelTarget, SiteTarget
from bayesjax.results.external import misfit
from bayesjax.runtime.errors import ModelError
from bayesjax.runtime.execution import serial_blas
from bayesjax.storage import records
from bayesjax.storage.fingerprints import require_density, require_params
from bayesjax.storage.parcels import missing, unlabelled

_ROUGH = 0.1  # the error of a log density in float32, or with its kinks and walls rounded off
# Attributes that have other names now. The rest have at most lost their underscore.
_RENAMED = {"_state": "sampler", "_log_evidence": "evidence", "_history": "steps"}


def _posterior_record(stored: bytes) -> records.Record:
    return {"together": unlabelled(stored), "fingerprint": None, "integrated": (), "guesses": None}


def _marginal(whole: Any, sites: Any, guesses: Any) -> Any:
    _, (kind, version, record) = whole.__reduce__()
    return restore(kind, version, {**record, "integrated": sites, "guesses": guesses})


def register_old_names() -> None:
    """Let `pickle` find the functions that old pickles name."""
    for module, name, function in [
        ("posterior", "_load", lambda old: restore("Posterior", 2, _posterior_record(old))),
        ("marginal", "Marginal", _marginal),
        ("api.model", "_load_model", lambda old: restore("Model", 2, unlabelled(old))),
    ]:
        path = f"bayesjax.{module}"
        setattr(sys.modules.setdefault(path, ModuleType(path)), name, function)


class _Reader(pickle.Unpickler):
    """Reads a pickled posterior as a record, without binding it."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_load":
            return _posterior_record
        if name == "Marginal":
            return lambda whole, sites, guesses: {**whole, "integrated": sites, "guesses": guesses}
        return super().find_class(module, name)


def _record(stored: bytes | str) -> records.Record:
    """From a pickled posterior, or the reason why there is none."""
    if isinstance(stored, bytes):
        found = _Reader(io.BytesIO(stored)).load()
    else:
        lost = missing(f"it did not survive pickling: {stored}")
        found = {**_posterior_record(b""), "together": lost}
    # The result's positions take an angle as any other number between two bounds.
    return {**found, "overrides": {"periodic": False}}


def _findings(texts: Iterable[str]) -> list[Finding]:
    return [warning("stored_warning", text) for text in texts]


def _sampler(old: dict[str, Any]) -> dict[str, Any]:
    """Pseudo-data with a negative information stood for the model's own coordinates."""
    state = {name: old[name] for name in ("chains", "samples", "layout", "factor")}
    # It had no split steps, rotation or warp.
    state["samples"] = {**old["samples"], "tuning": [*old["samples"]["tuning"], 0, [], []]}
    space = old["space"]
    if space:
        active = np.array(space[1].min() >= 0, float)
        space = [*(active * np.asarray(part) for part in space), active]
    return {**state, "coordinates": space, "findings": _findings(old["missed"])}


def upgraded(kind: str, old: dict[str, Any]) -> dict[str, Any]:
    """The state of a result of the class called `kind`, from its old attributes."""
    state = {_RENAMED.get(name, name.removeprefix("_")): value for name, value in old.items()}
    state.pop("format", None)
    if "warnings" in state:
        state["findings"] = _findings(state.pop("warnings"))
    if kind in ("BatchFit", "BatchMode"):
        state["messages"] = dict(said := sorted(state["messages"].items()))
        state["findings"] = [f for i, m in said for f in labelled(i, _findings([m]), data_set=i)]
    if state.get("sampler") is not None:
        state["sampler"] = _sampler(state["sampler"])
    if "source" in state:
        state["source"] = _record(state.pop("source")) | {"recorded": dict(state)}
    return state


def dimensions(definition: Definition, labels: Mapping[str, list[Any]]) -> tuple[Any, Any]:
    """The dimensions of each site, and their labels. Plates are known only by their labels."""
    coords = definition.coords
    found = {
        site: [next((dim for dim in coords if coords[dim] == axis), None) for axis in axes]
        for site, axes in labels.items()
    }
    return {**found, **definition.dims}, coords


@serial_blas
def verify(state: Mapping[str, Any], target: SiteTarget) -> None:
    """Raise a `ModelError` unless the result with these attributes could be of this posterior."""
    if "draws" not in state:
        _verify_mode(state, target)
        return
    positions = state["positions"]
    first = {name: array[0, 0] for name, array in state["draws"].items()}
    require_params(target.model.layout, positions[0, 0], first)
    if state.get("laws") is not None:
        _verify_exact(state, target)
    elif state.get("sampler") is not None:
        _verify_chains(state, target)
    elif state["mode"] is not None:
        mode = vars(state["mode"])
        sites = mode.get("integrated")
        _verify_mode(mode, MarginalTarget(target.model, sites) if sites else target)
    elif "lp" in state["sample_stats"] and not target.model.compilation.structure.effects:
        found = log_densities(target.density, positions[:, -1])
        require_density(state["sample_stats"]["lp"][:, -1], found)
    elif not state["findings"]:
        _verify_scores(positions.reshape(-1, positions.shape[-1]), ModelTarget(target.model))


def _verify_mode(state: Mapping[str, Any], target: SiteTarget) -> None:
    position = state["position"]
    require_params(target.layout, position, state["params"])
    position = np.where(state["on_boundary"], np.clip(position, -30, 30), position)
    found = target.value_and_gradient(position, state["jacobian"])[0]
    rough = state["kind"] in ("kink", "wall") or target.placement.single
    require_density(state["log_density"], found, rounding=_ROUGH if rough else None)


def _verify_chains(state: Mapping[str, Any], target: SiteTarget) -> None:
    """The chains' log densities are those of the coordinates in which they ran."""
    sampler = state["sampler"]
    if (sampled := with_coordinates(target, sampler["coordinates"])) is None:
        raise ModelError("it has other random effects than the stored one had")
    found = log_densities(sampled.density, sampler["samples"]["positions"][:, -1])
    rounding = _ROUGH if target.placement.single else None
    require_density(state["sample_stats"]["lp"][:, -1], found, rounding=rounding)


def _verify_exact(state: Mapping[str, Any], target: SiteTarget) -> None:
    evidence, laws, _ = target.model.solve()
    if not isinstance(state["evidence"], str):
        require_density(state["evidence"], evidence)
    for site, (family, parameters) in state["laws"].items():
        name, found = laws.get(site, ("", {}))
        if name != family or not all(np.allclose(found[k], v) for k, v in parameters.items()):
            raise ModelError(f"it gives the site '{site}' another posterior than the stored one")


def _verify_scores(positions: np.ndarray, target: SiteTarget) -> None:
    """Where no density was stored. A fit that passed its checks has 400 effective draws."""
    if found := misfit(target.density, positions, 400):
        site = target.layout.name(found.coordinate)
        raise ModelError(f"the stored draws of '{site}' do not follow its density")
