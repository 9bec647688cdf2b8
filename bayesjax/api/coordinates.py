"""The coordinates in which NUTS runs: the model's own, or those of `compiler.centring`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesjax.api.find_map import Init
from bayesjax.batched import at_draws
from bayesjax.compiler.centring import Centring, find_effects
from bayesjax.mcmc.scout import Scout
from bayesjax.optimize.outcome import Outcome, Verdict
from bayesjax.optimize.search import Landscape
from bayesjax.optimize.solver import Solver
from bayesjax.posterior import Posterior

# Steps between updates of the guesses. With stale ones, a long search overfits the effects.
_ROUNDS = (0, 2, 3, 5, 8)
_AGREED = 0.2  # the change in the log of any spread below which the guesses have settled


class Coordinates:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        self.centring: Centring | None = None
        # The chains need no exact mode, so a kink is not worth a second solver.
        self.landscape: Landscape = replace(posterior._landscape(jacobian=True), thorough=False)
        effects = (
            find_effects(posterior._trace)
            if posterior._definition.optimize and not posterior._integrated
            else []
        )
        self.names = [effect.name for effect in effects]
        self.has_funnel = False  # whether there are effects that could not be rescaled
        self._rescaled = posterior._layout.coordinates_of(self.names)
        self._centre, self._width = self.landscape.centre, self.landscape.width
        if effects:
            zeros = np.zeros(posterior._layout.size)
            self._adopt(Centring(posterior._trace, effects, zeros, zeros))
            self.landscape = replace(
                self.landscape,
                centre=np.where(self._rescaled, 0.0, self._centre),
                width=np.where(self._rescaled, 1.0, self._width),
            )

    def _adopt(self, centring: Centring) -> None:
        self.centring = centring
        self.landscape = replace(
            self.landscape, density=self.posterior._compilation.recentred(centring)
        )

    @np.errstate(all="ignore")
    def tune(self, solver: Solver | Scout) -> np.ndarray:
        """Fit the coordinates to the data, and return a position to search from.

        Guesses and search take turns until they agree. Where they never do, as when effects
        multiply each other, the model keeps its own coordinates.
        """
        if self.centring is None:
            return self._centre
        position = self.landscape.centre
        for steps in _ROUNDS:
            end, before = solver.inspect(position, steps), self.centring
            if end.verdict in (Verdict.BAD_VALUE, Verdict.BAD_DERIVATIVE):
                break
            self._adopt(
                before.refined(end.position, end.gradient, (end.inflation() / end.spread) ** 2)
            )
            solver.density = self.landscape.density
            moved = self.centring.standardised(before.original(end.position))
            ratios = self.centring.spreads(moved) / before.spreads(end.position)
            if steps and end.definite and np.all(np.abs(np.log(ratios)) < _AGREED):
                return moved
            position = moved
        self._adopt(replace(self.centring, information=np.full_like(position, -1.0)))
        self.names, self.has_funnel, solver.density = [], True, self.landscape.density
        self.landscape = replace(self.landscape, centre=self._centre, width=self._width)
        return self._centre

    def place(self, init: Init, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position with the user's initial values set in it, and the coordinates to hold."""
        if self.centring is None or not self.names or not init:
            return self.posterior._placed(init, position)
        original, fixed = self.posterior._placed(init, self.centring.original(position))
        # An effect keeps its value only if its parents keep theirs.
        return self.centring.standardised(original), fixed | (fixed & self._rescaled).any()

    def declared(self, outcome: Outcome) -> Outcome:
        """The end of a search in the model's own coordinates, for a message."""
        if self.centring is None:
            return outcome
        return replace(outcome, position=self.centring.original(outcome.position))

    def original(self, positions: np.ndarray) -> np.ndarray:
        """Draws shaped (chain, draw, coordinate), in the model's own coordinates."""
        if self.centring is None or not self.names:
            return positions
        variables, replaced, _ = self.centring.change
        given = dict(zip(variables, self.posterior._variables_at(positions).values()))
        nodes = {
            site.name: replaced.get(site.position, site.position)
            for site in self.posterior._trace.latents
        }
        pieces = at_draws(nodes, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*positions.shape[:2], -1) for piece in pieces])
