"""Results that were pickled in formats 1 and 2.

Those hold no fingerprint of the model, so it is checked against the numbers that the result itself
records: a mode's height, a chain's log densities, or an exact answer.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesjax.compiler.centring import Change
from bayesjax.compiler.effects import all_effects
from bayesjax.conjugacy.enumeration import enumerate_states
from bayesjax.conjugacy.solution import Solution
from bayesjax.definition import Definition
from bayesjax.errors import ModelError
from bayesjax.execution import serial_blas
from bayesjax.optimize.outcome import log_densities
from bayesjax.posterior import Posterior
from bayesjax.storage import records
from bayesjax.storage.fingerprints import require_density, require_params
from bayesjax.storage.parcels import missing

_DENSE_RESCALING = 150  # coordinates, up to which format 2 rescaled effects jointly
_ROUGH = 0.1  # the error of a log density in float32, or with its kinks and walls rounded off
_SCORES = 200  # draws; a chain that passed its checks has twice as many effective ones
_IMPOSSIBLE = 7.0  # standard errors


class _Reader(pickle.Unpickler):
    """Reads a pickled posterior as a record, without binding it."""

    def find_class(self, module: str, name: str) -> Any:
        if name == "_load":
            return lambda stored: {**records.migrated(stored), "integrated": ()}
        if name == "Marginal":
            return lambda whole, sites, guesses: {**whole, "integrated": sites, "guesses": guesses}
        return super().find_class(module, name)


def record(stored: bytes | str) -> records.Record:
    """From a pickled posterior, or the reason why there is none."""
    if isinstance(stored, bytes):
        found = _Reader(io.BytesIO(stored)).load()
    else:
        lost = missing(f"it did not survive pickling: {stored}")
        found = {"together": lost, "fingerprint": None, "integrated": ()}
    # The result's positions take an angle as any other number between two bounds.
    return {**found, "overrides": {"periodic": False}}


def dimensions(definition: Definition, labels: Mapping[str, list[Any]]) -> tuple[Any, Any]:
    """The dimensions of each site, and their labels. Plates are known only by their labels."""
    coords = definition.coords
    found = {
        site: [next((dim for dim in coords if coords[dim] == axis), None) for axis in axes]
        for site, axes in labels.items()
    }
    return {**found, **definition.dims}, coords


@serial_blas
def verify(state: Mapping[str, Any], posterior: Posterior) -> None:
    """Raise a `ModelError` unless the result with these attributes could be of this posterior."""
    if "draws" not in state:
        _verify_mode(state, posterior)
        return
    positions = state["_positions"]
    first = {name: array[0, 0] for name, array in state["draws"].items()}
    require_params(posterior._whole._layout, positions[0, 0], first)
    if state.get("_laws") is not None:
        _verify_exact(state, posterior)
    elif state.get("_state") is not None:
        _verify_chains(state, posterior)
    elif state["mode"] is not None:
        mode = state["mode"]
        _verify_mode(vars(mode), mode._source.like(posterior._whole))
    elif "lp" in state["sample_stats"] and not all_effects(posterior._trace):
        found = log_densities(posterior._density, positions[:, -1])
        require_density(state["sample_stats"]["lp"][:, -1], found)
    elif not state["warnings"]:
        _verify_scores(positions.reshape(-1, positions.shape[-1]), posterior._whole)


def _verify_mode(state: Mapping[str, Any], posterior: Posterior) -> None:
    position = state["position"]
    require_params(posterior._layout, position, state["params"])
    position = np.where(state["_on_boundary"], np.clip(position, -30, 30), position)
    found = posterior._first(position, state["jacobian"])[0]
    rough = state["kind"] in ("kink", "wall") or posterior._placement.single
    require_density(state["log_density"], found, rounding=_ROUGH if rough else None)


def _verify_chains(state: Mapping[str, Any], posterior: Posterior) -> None:
    """The chains' log densities are those of the coordinates in which they ran."""
    density, sampler = posterior._density, state["_state"]
    if sampler["space"]:
        dense = posterior._layout.size <= _DENSE_RESCALING
        change = Change(posterior._trace, all_effects(posterior._trace), dense=dense)
        if [*map(np.shape, change.no_guesses)] != [*map(np.shape, sampler["space"])]:
            raise ModelError("it has other random effects than the stored one had")
        density = posterior._compilation.recentred(change, sampler["space"])
    found = log_densities(density, sampler["samples"]["positions"][:, -1])
    rounding = _ROUGH if posterior._placement.single else None
    require_density(state["sample_stats"]["lp"][:, -1], found, rounding=rounding)


def _verify_exact(state: Mapping[str, Any], posterior: Posterior) -> None:
    trace = posterior._trace
    if trace.latents:
        solution = Solution(trace)
        evidence, laws = solution.log_evidence, solution.laws
    else:
        evidence, laws = enumerate_states(trace, posterior._layout.trial_points(np.zeros(0)))
    if not isinstance(state["_log_evidence"], str):
        require_density(state["_log_evidence"], evidence)
    for site, (family, parameters) in state["_laws"].items():
        name, found = laws.get(site, ("", {}))
        if name != family or not all(np.allclose(found[k], v) for k, v in parameters.items()):
            raise ModelError(f"it gives the site '{site}' another posterior than the stored one")


def _verify_scores(positions: np.ndarray, posterior: Posterior) -> None:
    """Where no density was stored, check that the draws come from this one: the gradient g of the
    log density has mean 0 under it, and (x - mean) * g has mean -1 (Stein's identity)."""
    rows = np.unique(np.linspace(0, len(positions) - 1, _SCORES).astype(int))
    slopes = np.array([posterior.gradient(position) for position in positions[rows]])
    terms = np.hstack([slopes, 1 + slopes * (positions[rows] - positions.mean(0))])
    errors = np.abs(terms.mean(0)) * len(rows) ** 0.5 / terms.std(0)
    if not errors.max() < _IMPOSSIBLE:
        site = posterior._layout.name(int(np.argmax(errors)) % positions.shape[1])
        raise ModelError(f"the stored draws of '{site}' do not follow its density")
