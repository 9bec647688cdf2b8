"""Where the chains of `nuts` begin, and in what coordinates."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np

from bayesjax.api.coordinates import Coordinates
from bayesjax.api.failures import failure, names_of
from bayesjax.api.find_map import Init
from bayesjax.devices import Placement
from bayesjax.errors import Error
from bayesjax.frontend.sites import Role
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.scout import LARGEST, Scout
from bayesjax.mcmc.start import MANY_CHAINS, Start, choose_start
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Survey, make_solver, survey
from bayesjax.optimize.solver import Solver
from bayesjax.options import Stream, stream
from bayesjax.posterior import Posterior

_SEARCH_STEPS = 50  # A mode that takes longer to find is seldom a good start.
_FUNNEL_STEPS = 4  # enough to find the units, where going on would only descend a funnel


class Beginning(NamedTuple):
    chains: Chains
    start: Start
    found: Survey
    where: str  # in words


def _is_improper(posterior: Posterior, chains: Chains, outcome: Outcome) -> bool:
    """Whether the density stays level far along the direction that the search found open."""
    if outcome.verdict not in (Verdict.RUNAWAY, Verdict.SINGULAR, Verdict.BOUNDARY):
        return False
    flat = [term.name for term in posterior._trace.terms if term.role is Role.IMPROPER]
    moving = outcome.direction != 0
    if not (moving & posterior._layout.coordinates_of(flat)).any():
        return False
    sizes = np.abs(outcome.position) + outcome.spread / outcome.inflation()
    reach = np.min(sizes[moving] / np.abs(outcome.direction[moving]))
    point = chains.evaluate(outcome.position + 1e4 * reach * outcome.direction)
    return bool(point.log_density > outcome.log_density - 0.01)


def _why_dispersed(posterior: Posterior, outcome: Outcome) -> str:
    if outcome.verdict is Verdict.MODE:
        return "dispersed starts, since the mode is not typical of the posterior"
    reason = "the mode is on an edge" if outcome.found else "no mode was found"
    names = names_of(posterior._layout, outcome)
    return f"dispersed starts, since {reason}" + (f" ({names})" if names else "")


def _search(
    space: Coordinates, chains: Chains, init: Init, rng: np.random.Generator
) -> tuple[Survey, Solver | Scout | None]:
    """Tune the coordinates and look for the mode, with the least compiling that will do: none for
    a small model, and for a large hierarchical one only its marginal, which needs no solver."""
    traits = chains.density.traits  # The scout takes differences, which float32 would swamp.
    small = chains.size <= LARGEST and not (traits.large or traits.single)
    if not small and (marginal := space.marginal()) and (mode := space.fit(marginal)):
        return Survey(mode, [], 1), None
    solver: Solver | Scout = Scout(chains, space.landscape.kinds)
    if not small or space.landscape.marginal:
        solver = make_solver(space.landscape, "auto", _SEARCH_STEPS)
    position = space.tune(solver.inspect)
    if (
        position is None
        and small
        and (marginal := space.marginal())
        and (mode := space.fit(marginal))
    ):
        return Survey(mode, [], 1), None
    begin = space.place(init, space.give_up() if position is None else position)
    chains.density = space.landscape.density
    if position is None:
        nearby = solver.inspect(begin[0], _FUNNEL_STEPS, chains.density)
        if nearby.verdict is Verdict.UNFINISHED:
            return Survey(nearby, [], 1), solver
    if isinstance(solver, Scout) and (found := solver.survey(rng, space.landscape, *begin)):
        return found, solver
    solver = make_solver(space.landscape, "auto", _SEARCH_STEPS)
    return survey(rng, space.landscape, solver, *begin), solver


def make_chains(
    space: Coordinates, count: int, layout: str, seed: np.random.SeedSequence
) -> Chains:
    placement = space.posterior._placement
    if space.posterior._integrated:
        placement = Placement(placement.devices[:1])
    if layout == "auto":
        several = len(placement.devices) > 1 or placement.accelerated
        layout = (
            "vectorized"
            if several or (count >= MANY_CHAINS and space.landscape.density.traits.large)
            else "threads"
        )
    if layout == "threads" and placement.spans_hosts:
        raise Error("Chains that span processes cannot run on threads. Leave out `layout`.")
    return Chains(space.landscape.density, count, seed, None if layout == "threads" else placement)


def begin(space: Coordinates, seed: int, count: int, layout: str, init: Init) -> Beginning:
    chain_seed, start_seed = stream(seed, Stream.DRAWS).spawn(2)
    posterior, rng = space.posterior, np.random.default_rng(start_seed)
    chains = make_chains(space, count, layout, chain_seed)
    found, solver = _search(space, chains, init, rng)
    best, start, chains.density = found.best, None, space.landscape.density
    if best.verdict is not Verdict.BAD_VALUE and not _is_improper(posterior, chains, best):
        start = choose_start(rng, chains, space.landscape, solver, best, partial(space.place, init))
    if start is None:
        if best.found and init:
            raise Error("The density is zero at `init`. Give values that the data allow.")
        raise failure(posterior, space.declared(best))
    chains.points = start.points
    if posterior._layout.circular.any():
        centres = posterior._layout.centres(start.points.position.mean(axis=0))
        chains.density = chains.density.around(centres)
        chains.points = chains.evaluate(start.points.position)
    where = "the mode" if solver else "the marginal mode"
    where = where if start.at_mode else _why_dispersed(posterior, best)
    where = f"init, with other sites from {where}" if init else where
    if space.names:
        where += f", in coordinates that rescale {', '.join(space.names)} with their priors"
    return Beginning(chains, start, found, where)
