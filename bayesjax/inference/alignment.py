"""Put the components of a mixture in one order, and check the chains again in it.

Each draw takes the labels that bring it nearest to a pivot, which is fitted to the reference's
draws as k-means fits its centres. That is a function of the draw alone, so R-hat means what it did,
and modes that differ by more than labels stay apart.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesjax.compiler.passes import attempt
from bayesjax.core.density import has_edges
from bayesjax.core.findings import Finding, decision, listed, warning
from bayesjax.inference.multimodality import missed_modes
from bayesjax.inference.optimisation import MAX_STEPS, search
from bayesjax.optimize.exploration import explore
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import make_solver
from bayesjax.posterior.symmetries import Slot, Symmetry, Values, permuted, symmetries
from bayesjax.posterior.target import SiteTarget
from bayesjax.results.diagnostics import check_chains, diagnose
from bayesjax.results.fit import Fit
from bayesjax.results.mode import Mode
from bayesjax.runtime.errors import Error
from bayesjax.runtime.options import Stream, stream

_PROBES = 4  # draws at which a symmetry must hold
_STARTS = 8  # in each round of a search for other modes
_FITTED, _ROUNDS = 1000, 20  # the draws to which a pivot is fitted, and the most passes over them
_SAME = 0.1  # standard deviations, within which two modes are one
_NEGLIGIBLE = 10.0  # in log density, beyond one for each coordinate, which a wider mode may gain
_OF_LABELS = {"high_r_hat", "low_ess", "missed_mode"}  # the warnings that labels alone can cause


def _features(slots: Sequence[Slot], later: Sequence[Slot], values: Values) -> np.ndarray:
    """What tells the components apart, as (draw, label, feature). Where labels run along a site in
    two ways, as in a transition matrix, sorting makes one way blind to the other."""
    parts = []
    for slot in slots:
        others = [o for o in [*slots, *later] if o != slot and set(o.sites) & set(slot.sites)]
        own = slot.read(values)
        own = own.reshape(*own.shape[:2], -1)
        if any(other.is_complement for other in others):
            own = np.abs(own - 0.5)
        parts.append(np.sort(own, axis=2) if others else own)
    return np.concatenate(parts, axis=2)


class _Pivot(NamedTuple):
    """A mean and a spread for each (label, feature)."""

    mean: np.ndarray
    spread: np.ndarray
    groups: np.ndarray

    def orders(self, features: np.ndarray) -> np.ndarray:
        """For each draw and label of the pivot, the draw's own label."""
        from scipy.optimize import linear_sum_assignment

        costs = np.stack([(((features - m) / s) ** 2).sum(2) for m, s in zip(*self[:2])], axis=1)
        costs = np.where(self.groups[:, None] == self.groups, np.fmin(costs, 1e100), np.inf)
        orders = costs.argmin(axis=2)
        for draw in np.flatnonzero(np.any(np.sort(orders) != np.arange(len(self.groups)), axis=1)):
            orders[draw] = linear_sum_assignment(costs[draw])[1]
        return orders


def _fitted(features: np.ndarray, groups: np.ndarray, first: int) -> _Pivot:
    """From consecutive draws, starting at the `first`. Labels seldom switch between two of those,
    so their differences give a first spread. The components end in the order of the feature that
    parts them best, which another seed then finds too."""
    least = 1e-9 * features.std(axis=(0, 1)) + 1e-100
    spread = np.median(np.abs(np.diff(features, axis=0)), axis=(0, 1)) + least
    pivot = _Pivot(features[first], np.broadcast_to(spread, features.shape[1:]), groups)
    some = features[:: -(-len(features) // _FITTED)]
    for _ in range(_ROUNDS):
        aligned = np.take_along_axis(some, pivot.orders(some)[:, :, None], axis=1)
        pivot, last = _Pivot(aligned.mean(axis=0), aligned.std(axis=0) + least, groups), pivot
        if np.array_equal(pivot.mean, last.mean):
            break
    gaps = np.diff(np.sort(pivot.mean, axis=0), axis=0).mean(axis=0) / pivot.spread.mean(axis=0)
    order = np.arange(len(groups))
    order[np.argsort(groups, kind="stable")] = np.lexsort([pivot.mean[:, gaps.argmax()], groups])
    return _Pivot(pivot.mean[order], pivot.spread[order], groups)


def _rows(draws: Mapping[str, np.ndarray], names: Sequence[str]) -> Values:
    return {name: draws[name].reshape(-1, *draws[name].shape[2:]) for name in names}


class Alignment:
    """One order for the components, fitted to a reference."""

    def __init__(self, target: SiteTarget, found: Sequence[Symmetry], reference: Fit) -> None:
        self._target, self._model, self._symmetries = target, target.model, found
        self._names = [site.name for site in target.model.trace.latents]
        self._pivots: list[_Pivot] = []
        self._kept = ~target.model.layout.coordinates_of(target.integrated)
        self._ends: list[Outcome] | None = None
        values, first = _rows(reference.draws, self._names), reference.sample_stats["lp"].argmax()
        for index, (slots, groups) in enumerate(found):
            features = self._features(index, values)
            self._pivots.append(_fitted(features, groups, int(first)))
            values = permuted(slots, values, self._pivots[-1].orders(features))

    def _features(self, index: int, values: Values) -> np.ndarray:
        later = [slot for own in self._symmetries[index + 1 :] for slot in own.slots]
        return _features(self._symmetries[index].slots, later, values)

    def _aligned(self, values: Values, errors: Values | None = None) -> tuple[Values, Values]:
        """The continuous latent sites by row, and any standard errors, which follow them."""
        for index, (pivot, (slots, _)) in enumerate(zip(self._pivots, self._symmetries)):
            orders = pivot.orders(self._features(index, values))
            values = permuted(slots, values, orders)
            errors = errors and permuted([s for s in slots if not s.is_complement], errors, orders)
        return values, errors or {}

    def _point(self, params: Mapping[str, np.ndarray]) -> Values:
        values = self._aligned({name: params[name][None] for name in self._names})[0]
        return {name: array[0] for name, array in values.items()}

    def draws(self, fit: Fit) -> tuple[Values, np.ndarray]:
        """The draws and their positions. Discrete and deterministic sites are computed again from
        the aligned ones, so those that hold component numbers agree with them."""
        rows = self._aligned(_rows(fit.draws, self._names))[0]
        values = {name: array.reshape(fit.draws[name].shape) for name, array in rows.items()}
        positions = self._model.positions_of(values)
        return self._model.draws_at(
            positions, stream(fit.seed, Stream.DISCRETE)
        ) | values, positions

    def mode(self, mode: Mode, errors: Values) -> tuple[Values, Values]:
        """The `params` and standard errors. Those of a deterministic site take another Hessian."""
        rows = ({name: own[name][None] for name in self._names} for own in (mode.params, errors))
        values, moved = ({k: v[0] for k, v in own.items()} for own in self._aligned(*rows))
        if all(np.array_equal(values[name], mode.params[name]) for name in values):
            return mode.params, errors
        position = np.nan_to_num(
            self._model.layout.unconstrain(values, None), posinf=700, neginf=-700
        )
        rest = {name: np.full(array.shape, np.nan) for name, array in errors.items()}
        if mode.kind in ("interior", "boundary") and self._model.real_sites.keys() - values.keys():
            kept = ~self._model.layout.coordinates_of(mode.integrated)
            edge = (
                has_edges(self._model.layout.kinds) & (abs(position) > 30) & any(mode.on_boundary)
            )
            with contextlib.suppress(Error):
                there = replace(mode, position=position[kept], on_boundary=edge[kept], factor=None)
                rest = there.standard_errors
        return self._model.params(position) | values, rest | moved

    def _modes(self, fit: Fit) -> list[tuple[float, np.ndarray]]:
        """Heights and positions: of the modes that NUTS found, if it kept them."""
        target = self._target
        if fit.mode is not None:
            sites = [site.name for site in target.layout.trace.latents]
            return [
                (
                    own["log_density"],
                    target.layout.unconstrain({s: own["params"][s] for s in sites}, None),
                )
                for own in [vars(fit.mode), *fit.mode.other_modes]
            ]
        solver = make_solver(target.density, target.hints, "auto", MAX_STEPS)
        rng = np.random.default_rng(stream(fit.seed, Stream.SEARCH).spawn(1)[0])
        found = search(target, solver, None, fit.seed)
        found = explore(rng, target.hints, solver, found, _STARTS, lambda position: [])[0]
        return [(e.log_density, e.position) for e in [found.best, *found.others] if e.found]

    def _distinct_modes(self, fit: Fit, draws: Values) -> list[Outcome] | None:
        """Those that differ by more than labels and could hold real mass, aligned and with their
        Hessians, if there are several. None if there is no mode to go by."""
        target, layout = self._target, self._model.layout
        if not (modes := self._modes(fit)):
            return None
        floor = max(height for height, _ in modes) - _NEGLIGIBLE - target.size
        near = {name: _SAME * draws[name].std(axis=(0, 1)) + 1e-12 for name in self._names}
        distinct: list[Values] = []
        for position in (position for height, position in modes if height > floor):
            point = self._point(layout.constrain(target.lift_mode(position)))
            if not any(all(np.all(abs(point[k] - p[k]) <= near[k]) for k in p) for p in distinct):
                distinct.append(point)
        if len(distinct) < 2:
            return []
        solver = make_solver(target.density, target.hints, "dense", MAX_STEPS)
        return [solver.run(layout.unconstrain(point, None)[self._kept]) for point in distinct]

    def _missed(self, fit: Fit, draws: Values, positions: np.ndarray) -> list[Finding]:
        if self._ends is None:
            with contextlib.suppress(Error):
                self._ends = self._distinct_modes(fit, draws)
        if self._ends is None:  # Then a warning of a mode cannot be put down to labels.
            return [finding for finding in fit.findings if finding.code == "missed_mode"]
        text = "The posterior has modes that differ by more than their labels"
        if any(end.verdict is not Verdict.MODE or end.factor is None for end in self._ends):
            text += ", and their masses are unknown. Fit each in turn, starting there with `init`."
            return [warning("missed_mode", text, share=np.nan)]
        missed = missed_modes(self._target, self._ends, positions[..., self._kept])
        return [replace(finding, text=f"{text}. {finding.text}") for finding in missed]

    def findings(self, fit: Fit, draws: Values, positions: np.ndarray) -> list[Finding]:
        """Those of the reference, whose aligned draws these are."""
        sites = [name for own in self._symmetries for name in own.sites]
        text = f"The components of {listed(sites)} are exchangeable, so their labels were aligned."
        findings = [finding for finding in fit.findings if finding.code not in _OF_LABELS]
        findings += check_chains(diagnose(self._model, draws, start=""), *positions.shape[:2])
        findings += self._missed(fit, draws, positions)
        return [*findings, decision("labels_aligned", text, sites)]


def alignment(target: SiteTarget, reference: Fit) -> Alignment | None:
    """None unless the model has exchangeable components. One with a single mode has none, and one
    whose rows are in other processes cannot be tried here."""
    model = target.model
    if reference.diagnostics is None or model.placement.spans_hosts or target.hints.concave:
        return None
    rows = reference.positions.reshape(-1, model.layout.size)
    probes = rows[np.linspace(0, len(rows) - 1, _PROBES).astype(int)]
    with contextlib.suppress(Error):
        # A heavy tail has valleys with no second mode, so draws stand in only for want of a mode.
        peaks = probes
        if reference.mode is not None:
            params = {site.name: reference.mode.params[site.name] for site in model.trace.latents}
            peaks = model.layout.unconstrain(params, None)[None]
        if found := attempt("search for labels", partial(symmetries, model, probes, peaks), []):
            model.layout.inverse()  # which a support that moves within a scan lacks
            return Alignment(target, found, reference)
    return None
