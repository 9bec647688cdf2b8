"""Fit the transport of a latent field to the data."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import chain

import numpy as np

from bayesjax.approximate.evaluator import ROUGH
from bayesjax.approximate.integration import Conditional, Status
from bayesjax.approximate.transport import (
    KNOTS,
    SIDES,
    ExactTransport,
    Transport,
    entry_shapes,
    fitted,
)
from bayesjax.compiler.latent import fixed_effects
from bayesjax.compiler.passes import Declined, attempt
from bayesjax.core import policy
from bayesjax.core.density import has_edges
from bayesjax.core.factors import Dense
from bayesjax.frontend.sites import Role, Trace
from bayesjax.graph.algebra import PRODUCTS
from bayesjax.graph.mapping import downstream
from bayesjax.inference.multimodality import could_matter, further_starts
from bayesjax.inference.reparameterisation import MarginalMode, marginal_mode
from bayesjax.mcmc.chains import Chains
from bayesjax.optimize.multistart import Multistart, stratified
from bayesjax.posterior.marginal import MarginalTarget
from bayesjax.posterior.target import Target
from bayesjax.posterior.transported import TransportedTarget
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import in_parallel

_HYPERPARAMETERS = 16  # coordinates at most, since each takes inner searches and splines of its own
_PROBES = 12  # of a transport's error in the bulk
_REACHED = 7.0  # below the mode, in log density: about as far as one draw in 4,000 falls
_SHORT = 0.01  # a step of the noise, over which its density is quadratic


def _multiply(trace: Trace, names: list[str]) -> bool:
    """Whether these sites meet in a product, on their way to a parameter of the observations."""
    observed = [term.parameters for term in trace.terms if term.role is Role.LIKELIHOOD]
    sources = {site.position for site in trace.latents if site.name in names}
    moving = downstream([node for given in observed for node in given.values()], sources)
    return any(node.op in PRODUCTS and all(n in moving for n in node.inputs) for node in moving)


def field_of(target: Target) -> list[str]:
    """The sites to transport, if any: the random effects, the fixed ones that they trade off with,
    and every other site that is too large for a hyperparameter. None has to be Gaussian."""
    model, placement, latents = target.model, target.placement, target.layout.trace.latents
    plain = not (placement.single or placement.rows or len(placement.devices) > 1)
    if not (model.definition.optimize and plain) or target.integrated or target.hints.concave:
        return []
    field, notes = model.compilation.structure.field, model.compilation.notes
    large = [s.name for s in latents if s.position.size > _HYPERPARAMETERS or s.name in field]
    fixed = attempt("search for fixed effects", lambda: fixed_effects(model.trace, large), notes)
    sites = [site.name for site in latents if site.name in [*large, *(fixed or [])]]
    if _multiply(model.trace, sites):
        return []  # Such effects trade sizes, which takes their joint mode far from their mass.
    outer = np.sum(~target.layout.coordinates_of(sites))
    return sites if 0 < outer <= _HYPERPARAMETERS and not target.layout.circular.any() else []


def comes_first(target: Target) -> bool:
    """Whether to try a transport before the model's own coordinates. A flat site may be a field
    whose prior is written as a factor."""
    terms = target.model.trace.terms
    by_factor = any(t.is_factor for t in terms) and any(t.role is Role.IMPROPER for t in terms)
    if not field_of(target):
        return False
    field, *_, effects = target.model.compilation.structure
    rescales = bool(field) and set(field) <= {effect.name for effect in effects}
    # To rescale the steps of a walk leaves them as correlated as they were.
    moving = downstream([term.elements for term in terms], {effect.position for effect in effects})
    rescales &= not any(node.op == "cumsum" for node in moving)
    return policy.transports_first(target.density, by_factor or bool(field), rescales)


class Transporting:
    """The `target` has the shapes of the fitted one, so its code can compile meanwhile."""

    def __init__(self, own: Target, sites: list[str], budget: float) -> None:
        try:
            self._marginal = marginal = MarginalTarget(own.model, sites)
            if not policy.affords_transport(marginal.density, budget):
                raise Declined("its Hessian would cost more than it saves")
            marginal.evaluator  # noqa: B018
        except Error as error:
            raise Declined(str(error).rstrip(".")) from None
        plan, outer = marginal.joint.plan, marginal.size
        entries = sum(map(math.prod, entry_shapes(plan)))
        rank = min(policy.transport_rank(own.density, entries), KNOTS.size * outer)
        self._blank = Transport.blank(plan, marginal.joint.ties, outer, rank)
        self.target = TransportedTarget(own, marginal, self._blank)

    def _along(self, at: Callable[[float], np.ndarray], centre: Conditional) -> list[Conditional]:
        """The inner searches at the knots, with that at the `centre` for any that fails."""
        found = list[Conditional]()
        for side in KNOTS[SIDES]:
            last = centre
            for knot in side:
                end = self._marginal.evaluator.search(at(knot), last.inner, ROUGH)
                last = end if end.status == Status.CONVERGED else centre
                found.append(last)
        return found

    @np.errstate(all="ignore")
    def fit(self) -> MarginalMode | None:
        if (found := marginal_mode(self._marginal)) is None:
            return None
        end, centre = found

        def along(axis: np.ndarray) -> list[Conditional]:
            return self._along(lambda knot: end.position + knot * axis, centre)

        knots = chain(*in_parallel(along, np.diag(end.spread)))
        transport = fitted(self._blank, end.position, end.spread, [centre, *knots])
        if not all(np.isfinite(part).all() for part in transport):
            return None
        target = TransportedTarget(self.target.parent, self._marginal, transport)
        return MarginalMode.of(target, self._marginal, end, centre, np.zeros(centre.inner.size))

    def starts_if_alone(self, rng: np.random.Generator, found: MarginalMode) -> int:
        """How many starts have found no other mode that could matter, or zero if one has. A
        transport is poor far from its own mode, so they search the marginal, and then the field."""
        marginal, home = self._marginal, found.end
        slopes, hints = (
            marginal.evaluator.roaming(home.position, found.effects.inner),
            marginal.hints,
        )
        search = Multistart(slopes, marginal.density, hints, home, Dense(home.factor))
        starts = further_starts(rng, marginal, home, policy.marginal_pairs(marginal.density))
        # Effects that are all but equal make a mode that few starts would reach.
        search.run(np.vstack([starts, home.position - np.outer([4, 7], has_edges(hints.kinds))]))
        peaks = [end for end in search.places if end.found or end.log_density > home.log_density]
        if any(could_matter(hints, home, end) for end in peaks):
            return 0
        fields = 2 * stratified(rng, 2, found.target.size)
        return 0 if any(in_parallel(found.stays_apart, fields)) else search.starts + len(fields)


def _places(chains: Chains, found: MarginalMode) -> np.ndarray:
    """The marginal mode, many times, and then the far knots that chains may reach. There the
    interpolated density is the marginal one, if the noise is zero."""
    target, *_, end = found
    moves = np.multiply.outer(KNOTS[np.abs(KNOTS) > 2], np.diag(end.spread))
    places = end.position + np.vstack([np.zeros((_PROBES, end.position.size)), *moves])
    positions = np.zeros((len(places), target.size))
    positions[:, ~target.rescaled] = places
    values = chains.slopes(target.density, positions)[0]
    return places[~(values < values[0] - _REACHED)]


@np.errstate(all="ignore")
def _error(chains: Chains, found: MarginalMode, places: np.ndarray) -> float:
    """How far a transport is from the Gaussian of Laplace's method around these places, as a Fisher
    divergence. A tail is seldom visited, but an error there can wall it off."""
    (target, *_, end), inner = found, found.target.rescaled
    noise = np.random.default_rng(0).standard_normal((len(places), target.size))
    positions = np.array([0 * noise, _SHORT * noise])
    positions[..., ~inner] = places + noise[:, ~inner] @ end.factor.T
    gradients = chains.slopes(target.density, np.concatenate(positions))[1]
    at_mean, beside = np.split(gradients[:, inner], 2)
    errors = np.sum(at_mean**2 + ((beside - at_mean) / _SHORT + noise[:, inner]) ** 2, axis=1)
    bulk, tails = np.split(np.where(np.isnan(errors), np.inf, errors), [_PROBES])
    return np.sort(bulk)[3 * _PROBES // 4] + tails.max(initial=0) / 10


def cheaper_form(
    chains: Chains, found: MarginalMode, make_chains: Callable[[Target], Chains]
) -> tuple[Chains, MarginalMode]:
    """The interpolated transport or the exact one, whichever promises the cheaper draws."""
    target, _, effects, marginal, end = found
    if marginal.joint.ties is not None or end.factor is None:
        return chains, found
    exact = TransportedTarget(
        target.parent, marginal, ExactTransport(effects.inner, marginal.joint)
    )
    places, work = _places(chains, found), target.density.traits.work
    cost = policy.transported_cost(work, target.size, _error(chains, found, places))
    if not policy.repays_compiling(cost - policy.transported_cost(work + exact.work, target.size)):
        return chains, found
    rival = make_chains(exact), found._replace(target=exact)
    own = policy.transported_cost(work + exact.work, target.size, _error(*rival, places))
    return rival if own <= cost else (chains, found)


def transporting(own: Target, budget: float) -> Transporting | None:
    """None if there is no field, or if to fit it would cost too much of the `budget`."""
    notes, sites = own.model.compilation.notes, field_of(own)
    return attempt("transport", lambda: Transporting(own, sites, budget), notes) if sites else None
