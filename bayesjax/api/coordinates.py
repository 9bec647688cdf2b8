"""The coordinates in which NUTS runs: the model's own, or those of `compiler.centring`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bayesjax.api.find_map import Init, facing_the_data
from bayesjax.compiler.centring import Change, Guesses
from bayesjax.compiler.effects import all_effects
from bayesjax.compiler.guessing import Centring
from bayesjax.compiler.passes import attempt
from bayesjax.density import Density, split
from bayesjax.draws import at_draws
from bayesjax.errors import Error
from bayesjax.graph.nodes import owned, substitute
from bayesjax.marginal import Marginal
from bayesjax.mcmc.scout import LARGEST
from bayesjax.optimize.outcome import UNUSABLE, Outcome, Verdict
from bayesjax.optimize.search import Landscape, make_solver, scattered
from bayesjax.posterior import Posterior

type Inspect = Callable[[np.ndarray, int, Density], Outcome]

# Steps between updates of the guesses. With stale ones, a long search overfits the effects.
_ROUNDS = (0, 2, 3, 5, 8, 8, 8, 8, 8)
_AGREED = 0.2  # the change in the log of any spread below which the guesses have settled
_SETTLING = 1.0  # and below which a long round earns another
_HYPERPARAMETERS = 100  # at most, for a marginal fit to be quick
_MARGINAL_STEPS = 60


class Coordinates:
    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        self.centring: Centring | None = None
        # The chains need no exact mode, so a kink is not worth a second solver.
        rescales = posterior._definition.optimize and not posterior._integrated
        effects = all_effects(posterior._trace) if rescales else []

        def rescale() -> tuple[Centring, Density]:
            change = Change(posterior._trace, effects, dense=posterior._layout.size <= LARGEST)
            guesses = change.no_guesses
            return Centring(change, guesses), posterior._compilation.recentred(change, guesses)

        found = attempt("rescaling", rescale, posterior._compilation.notes) if effects else None
        self.centring, density = found or (None, None)
        self.names = [effect.name for effect in effects] if found else []
        self._rescaled = posterior._layout.coordinates_of(self.names)
        self._own: Landscape = replace(
            facing_the_data(posterior, posterior._landscape(True, density)), thorough=False
        )
        if posterior._layout.circular.any():  # Searches go unconfined, but share the chains' code.
            free = replace(self._own.density, centres=np.full(posterior._layout.size, np.nan))
            self._own = replace(self._own, density=free)
        self.landscape = replace(
            self._own,
            centre=np.where(self._rescaled, 0.0, self._own.centre),
            width=np.where(self._rescaled, 1.0, self._own.width),
        )

    def _adopt(self, centring: Centring) -> None:
        density = self.landscape.density.supplied(*centring.guesses)
        self.centring, self.landscape = centring, replace(self.landscape, density=density)

    @np.errstate(all="ignore")
    def tune(self, inspect: Inspect) -> np.ndarray | None:
        """Fit the coordinates to the data, and return a position to search from.

        Guesses and search take turns until they agree. None if they never do, as when effects
        multiply each other.
        """
        position, first = self.landscape.centre, self.centring
        for steps in _ROUNDS if self.centring else ():
            end = inspect(position, steps, self.landscape.density)
            if not steps and end.verdict in UNUSABLE and not end.lacks_hessian:
                end = self._usable_nearby(inspect, end)
            if not self.centring or end.verdict in UNUSABLE:
                break
            try:
                better, position, change = self.centring.refined(
                    end.position, end.gradient, end.curvature()
                )
            except np.linalg.LinAlgError:
                break
            self._adopt(better)
            if steps and end.definite and change < _AGREED:
                return position
            if steps == _ROUNDS[-1] and not (end.definite or change < _SETTLING):
                break
        if first is None:
            return position
        self._adopt(first)
        return None

    def _usable_nearby(self, inspect: Inspect, failed: Outcome) -> Outcome:
        free = np.zeros(failed.position.size, bool)
        starts = scattered(np.random.default_rng(0), self.landscape, failed.position, free)
        ends = (inspect(start, 0, self.landscape.density) for start in starts)
        return next((end for end in ends if end.verdict not in UNUSABLE), failed)

    def marginal(self) -> Marginal | None:
        """The posterior of everything but the effects, if it is quick to fit, already compiling."""
        outer, standard = ~self._rescaled, self.centring
        if standard is None or standard.change.coupled or outer.sum() > _HYPERPARAMETERS:
            return None

        def build() -> Marginal | None:
            try:
                marginal = Marginal(self.posterior, self.names)
                marginal._evaluator  # noqa: B018
            except Error:
                return None
            return marginal if marginal._integrand.standardises_only else None

        return attempt("marginal start", build, self.posterior._compilation.notes)

    @np.errstate(all="ignore")
    def fit(self, marginal: Marginal) -> Outcome | None:
        """Fit the coordinates to the marginal mode, if there is one, and return it in them."""
        landscape, effects = facing_the_data(marginal, marginal._landscape(True)), self._rescaled
        end = make_solver(landscape, "auto", _MARGINAL_STEPS).run(landscape.centre)
        if end.verdict is not Verdict.MODE or self.centring is None:
            return None
        found = marginal._evaluator.search(end.position)
        position, curvature, spread = np.ones((3, effects.size))
        position[~effects], spread[~effects] = end.position, end.spread
        position[effects], curvature[effects] = found.inner, found.factor.diagonal
        better, position, _ = self.centring.refined(position, 0 * position, curvature)
        self._adopt(better)
        zeros = np.zeros_like(position)
        return replace(
            end, position=position, spread=spread, direction=zeros, gradient=zeros, factor=None,
            circular=self.posterior._layout.circular,
        )  # fmt: skip

    @property
    def state(self) -> list[np.ndarray]:
        """The guesses, if there are effects."""
        return list(self.landscape.density.supplies)

    @state.setter
    def state(self, guesses: list[np.ndarray]) -> None:
        if self.centring is not None and guesses[1].min() < 0:
            self.give_up()
        elif self.centring is not None:
            self._adopt(Centring(self.centring.change, Guesses(*guesses)))

    def give_up(self) -> np.ndarray:
        """Go back to the model's own coordinates, and return a position to search from."""
        assert self.centring is not None
        none = self.centring.change.no_guesses
        self._adopt(replace(self.centring, guesses=none._replace(information=none.information - 1)))
        self.landscape = replace(self._own, density=self.landscape.density)
        self.centring, self.names = None, []
        return self._own.centre

    def place(self, init: Init, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position with the user's initial values set in it, and the coordinates to hold."""
        if self.centring is None or not init:
            return self.posterior._placed(init, position)
        original, fixed = self.posterior._placed(init, self.centring.original(position))
        # An effect keeps its value only if its parents keep theirs.
        return self.centring.standardised(original), fixed | (fixed & self._rescaled).any()

    @np.errstate(all="ignore")
    def declared(self, outcome: Outcome) -> Outcome:
        """The end of a search in the model's own coordinates, for a message."""
        if self.centring is None:
            return outcome
        return replace(outcome, position=self.centring.original(outcome.position))

    def original(self, positions: np.ndarray) -> np.ndarray:
        """Draws shaped (chain, draw, coordinate), in the model's own coordinates."""
        if self.centring is None:
            return positions
        change, guesses = self.centring.change, self.centring.guesses
        nodes = [change.replaced.get(node, node) for node in change.old]
        nodes = substitute(nodes, dict(zip(change.guesses, map(owned, guesses))))
        given = dict(zip(change.variables, split(positions, change.shapes)))
        named = {site.name: node for site, node in zip(self.posterior._trace.latents, nodes)}
        pieces = at_draws(named, given, "Ask for fewer draws.").values()
        return np.dstack([piece.reshape(*positions.shape[:2], -1) for piece in pieces])
