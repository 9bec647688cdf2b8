"""Gather the groups of a fit's export to ArviZ.

A group that the user demands is whole, or an error. One that is left to us is bounded in size, and
is left out if it cannot be had, with one warning for all such groups.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.lowering import total
from bayesjax.core.findings import listed
from bayesjax.frontend.sites import Role
from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import Node, variable
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.dependence import drift
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.observations import observations
from bayesjax.prediction.drawing import Draws, from_prior
from bayesjax.results import columns, export, priors
from bayesjax.results.predictions import Predictions
from bayesjax.runtime.errors import Error, InferenceWarning, ModelError, warn
from bayesjax.runtime.options import Stream, require_choice, require_flag, stream

if TYPE_CHECKING:
    from bayesjax.results.fit import Fit

_PRIOR_DRAWS = 1000
# Numbers in a group that nobody demanded. The limits are fixed, so that an export is the same on
# every machine: 540 MB, or 4,000 replicates of 16,777 observations, and half that for the prior.
_MOST_REPLICATED, _MOST_PRIOR = 2**26, 2**25
_FEWEST = 50  # draws, which is what ArviZ overlays in a predictive check
_TOP_LEVEL = "top_level"


@dataclass(frozen=True)
class Wanted:
    """The options of `Fit.to_arviz`."""

    log_likelihood: bool
    log_prior: bool | str | None
    posterior_predictive: bool | None
    prior: bool | None
    constant_data: bool | None
    masked: bool | None

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value = getattr(self, name)
            if name == "log_prior" and isinstance(value, str):
                require_choice("`log_prior`", value, [_TOP_LEVEL])
            elif name == "log_likelihood" or value is not None:
                require_flag(name, value)


def to_arviz(fit: Fit, wanted: Wanted, predictions: Any) -> Any:
    """The `DataTree` of a fit."""
    dims, coords, observed = fit.source.export(fit.labels)
    found = _Gatherer(fit, observed)
    found.groups["predictions"] = new = _checked(predictions, dims)
    found.log_likelihood(wanted.log_likelihood)
    if fit.source.problem() or found.model.definition.start is None:  # A bare density has no parts.
        found.add("log_prior", wanted.log_prior, found.log_prior)
        found.add("prior", wanted.prior, found.prior)
    if observed or wanted.posterior_predictive:
        found.add("posterior_predictive", wanted.posterior_predictive, found.replicates)
    found.add("constant_data", wanted.constant_data, partial(found.constant_data, new.data))
    attrs = {"inference_library": "bayesjax", "method": fit.method, "seed": fit.seed}
    masked = bool(wanted.posterior_predictive if wanted.masked is None else wanted.masked)
    tree = export.to_arviz(found.groups, dims, coords, attrs, found.counted, masked, found.unpaired)
    if found.thinned is not None and "posterior_predictive" in tree.children:
        tree["posterior_predictive"].coords["draw"] = found.thinned
    found.report()
    return tree


def spaced(available: int, count: int) -> np.ndarray:
    """The indices of at most `count` evenly spaced draws."""
    return np.linspace(0, available - 1, min(count, available)).astype(int)


def size_of(model: BoundModel, sites: Iterable[str]) -> int:
    """The numbers in one draw of these sites, whether latent, deterministic or observed."""
    terms = {term.name: term for term in model.trace.terms}
    reported = model.trace.reported
    return sum(
        reported[name].size
        if name in reported
        else max(terms[name].elements.size, model.observed[name].size)
        for name in sites
    )


def _checked(predictions: Any, dims: Mapping[str, Any]) -> Predictions:
    """A plain dictionary says nothing of its labels, and the fit's may be those of other rows."""
    if not isinstance(predictions, Mapping | None):
        kind = type(predictions).__name__
        raise Error(f"`predictions` is what `predict` returns, not a {kind}.")
    if isinstance(predictions, Predictions):
        return predictions
    return Predictions(dict(predictions or {}), dims)


class _Gatherer:
    def __init__(self, fit: Fit, observed: Draws) -> None:
        self._fit, self._observed = fit, observed
        self.groups: dict[str, Mapping[str, np.ndarray]] = {
            "posterior": fit.draws, "sample_stats": fit.sample_stats, "observed_data": observed,
        }  # fmt: skip
        self.counted: dict[str, np.ndarray] = {}
        self.unpaired: list[str] = []  # constant data whose rows the model puts in another order
        self.thinned: np.ndarray | None = None  # the draws that the replicates belong to
        self._left_out: dict[str, list[str]] = {}  # by the reason
        self._remarks: list[str] = []
        self._is_doubtful = False

    @property
    def model(self) -> BoundModel:
        return self._fit.source.get().model

    @cached_property
    def _drift(self) -> str:
        return drift(self.model)

    def _require_fitted(self) -> None:
        """For the groups that run the model's function again."""
        if self._drift:
            raise ModelError(self._drift)

    def add(self, group: str, option: Any, gather: Callable[[Any], None]) -> None:
        if option is None:
            with self._optional(f"`{group}`"):
                gather(option)
        elif option:
            gather(option)

    @contextlib.contextmanager
    def _optional(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The model's own code may raise anything.
            self._leave_out(what, str(error) if isinstance(error, Error) else f"{error!r}.")

    def _leave_out(self, what: str, reason: str) -> None:
        self._left_out.setdefault(reason, []).append(what)

    def report(self) -> None:
        """Only a gap in the log likelihood puts results in doubt, as those of `az.loo`."""
        sentences = [
            f"The export leaves out {_joined(groups)}. {reason}"
            for reason, groups in self._left_out.items()
        ]
        category = InferenceWarning if self._is_doubtful else UserWarning
        warn(*sentences, *self._remarks, category=category)

    def log_likelihood(self, wanted: bool) -> None:
        if problem := self._fit.source.problem():
            if wanted:
                self._leave_out("the log likelihood", problem)
                self._is_doubtful = True
            return
        model, positions = self.model, self._fit.positions
        nodes = model.compilation.pointwise() if wanted else {}
        sites = [term.name for term in model.trace.terms if term.role is Role.LIKELIHOOD]
        if shared := [name for name in sites if wanted and name not in nodes]:
            nodes[key := "+".join(shared) + "_total"] = _remainder(model, nodes)
            self._is_doubtful = True
            self._remarks.append(
                f"The observations of {listed(shared)} share a discrete site, so they have no "
                f"separate log likelihoods. The export has only their sum, '{key}', which serves "
                "power-scaling but not leave-one-out."
            )
        self.groups["log_likelihood"] = at_draws(
            nodes,
            # A purely discrete model has no variable that would give the shape of the draws.
            model.variables_at(positions) or {variable((0,)): positions},
            "That is the pointwise log likelihood; `to_arviz(log_likelihood=False)` omits it.",
        )
        self.counted = _counted(model, positions)

    def log_prior(self, option: Any) -> None:
        positions = self._fit.positions
        self.groups["log_prior"] = priors.log_prior(self.model, positions, option == _TOP_LEVEL)

    def constant_data(self, new: Mapping[str, np.ndarray], demanded: bool | None) -> None:
        if not demanded:
            self._require_fitted()
        own = columns.constant_data(self.model, new, bool(demanded))
        self.groups["constant_data"], self.groups["predictions_constant_data"] = own
        self.unpaired += ["constant_data"] * bool(columns.reordered(self.model, False))
        self.unpaired += ["predictions_constant_data"] * bool(
            new and columns.reordered(self.model, True)
        )

    def replicates(self, demanded: bool | None) -> None:
        self._require_fitted()
        sites, (chains, length) = list(self._observed), self._fit.positions.shape[:2]
        count, remedy = length, "`posterior_predictive=True, masked=False` keeps them all"
        if not demanded:
            size = size_of(self.model, sites)
            count = _affordable(chains * length, _MOST_REPLICATED, size, remedy, chains) // chains
        predict = self._fit.predictor(draws=count if count < length else None, sites=sites)
        self.groups["posterior_predictive"] = predict()
        if count < length:
            self.thinned = spaced(length, count)
            self._remarks.append(
                f"To save memory, `posterior_predictive` has {chains * count:,} of the "
                f"{chains * length:,} draws; {remedy}, as LOO-PIT needs."
            )

    def prior(self, demanded: bool | None) -> None:
        self._require_fitted()
        model, seed = self.model, stream(self._fit.seed, Stream.PREDICT)
        sites, count = [*self._fit.draws, *self._observed], _PRIOR_DRAWS
        if demanded:
            drawn = from_prior(model, count, seed, sites)
        else:
            remedy, slow = "`prior=True` draws them", priors.open_ended(model)
            large = {name for name in sites if 2 * _FEWEST * size_of(model, [name]) > _MOST_PRIOR}
            reasons = {
                f"A solver may never finish at the prior's extremes; {remedy}.": slow,
                f"They would take too much memory; {remedy}.": large - slow,
            }
            kept = [name for name in sites if name not in slow | large]
            count = _affordable(count, _MOST_PRIOR, size_of(model, kept), remedy)
            drawn = self._bounded_prior(count, seed, kept)
            for reason, names in reasons.items():
                if skipped := [name for name in sites if name in names]:
                    self._leave_out(f"prior draws of {listed(skipped)}", reason)
        self.groups["prior"] = {n: a for n, a in drawn.items() if n not in self._observed}
        self.groups["prior_predictive"] = {n: a for n, a in drawn.items() if n in self._observed}

    def _bounded_prior(self, count: int, seed: np.random.SeedSequence, sites: list[str]) -> Draws:
        """The latent sites alone, if only the observed ones cannot be drawn."""
        try:
            return from_prior(self.model, count, seed, sites)
        except Error as error:
            latent = [name for name in sites if name not in self._observed]
            try:
                drawn = priors.given_observations(self.model, count, seed, latent)
            except Error:
                raise error from None
            self._leave_out("`prior_predictive`", str(error))
            return drawn


def _remainder(model: BoundModel, pointwise: Mapping[str, Node]) -> Node:
    """The log likelihood of the sites that have no `pointwise` one."""
    summed = model.compilation.summed
    apart = {term.name for term in summed.terms}
    known = [node for name, node in pointwise.items() if name not in apart]
    return apply(jnp.subtract, total(summed.parts), total([*summed.prior_parts, *known]))


def _counted(model: BoundModel, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Which elements are observations. Of those that share a discrete site, only a mask tells."""
    counted = observations(model, positions)
    for term in (t for t in model.trace.terms if t.name in model.observed.keys() - counted.keys()):
        if (mask := model.mask(term.name)) is not None:
            counted[term.name] = np.broadcast_to(mask, term.elements.shape)
    return counted


def _affordable(draws: int, most: int, size: int, remedy: str, least: int = 1) -> int:
    """How many of the draws, each of `size` numbers, stay within `most` numbers."""
    count = min(draws, most // max(size, 1))
    if count < min(draws, max(_FEWEST, least)):
        raise Error(f"Its draws would take {8 * draws * size / 1e9:,.1f} GB; {remedy}.")
    return count


def _joined(items: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))
