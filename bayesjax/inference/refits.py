"""Fit a model again without some of its observations, from the warm state of its NUTS fit.

The chains go on in the fit's coordinates, with its metric and step size. If they then mix worse
than they did, they are tuned again; and if that fails too, the model is fitted afresh.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import ndtri

from bayesjax.compiler import holdout
from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.latent import Effect
from bayesjax.core import policy
from bayesjax.core.findings import Finding
from bayesjax.frontend.sites import Trace
from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import Node, variable
from bayesjax.inference.initialisation import make_chains
from bayesjax.inference.nuts import nuts
from bayesjax.mcmc.chains import Chains
from bayesjax.mcmc.sampler import Sampler, Samples
from bayesjax.mcmc.warmup import Settings, Warmup, recentred
from bayesjax.posterior.coordinates import with_coordinates
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.target import SiteTarget
from bayesjax.results.convergence import convergence
from bayesjax.results.diagnostics import r_hat_limit
from bayesjax.results.fit import Fit
from bayesjax.runtime.options import Stream, stream

_SETTLING = 20  # transitions, or three times the fit's autocorrelation time if that is more
_SHORTEST = 50  # draws of a chain, below which its halves could not be compared
_EFFECTIVE = 100  # draws, at least, of the slowest coordinate
_USUAL_TIME = 1.5  # of autocorrelation: half of what the limit on R-hat allows for
_PATIENCE = 2  # refits in a row that need tuning again, after which all get it at once
_AFRESH = 400  # draws of each chain: the fewest for which a slow run is lengthened
_REDRAWS = 8  # of the effects that no data inform, for each draw of the rest

type Freed = dict[Effect, np.ndarray]


class Refit(NamedTuple):
    positions: np.ndarray  # of the model, by (chain, draw)
    findings: list[Finding]
    freed: Freed


def _from_prior(loc: Any, scale: Any, noise: Any, is_matrix: bool) -> Any:
    return loc + ((scale @ noise[..., None])[..., 0] if is_matrix else scale * noise)


def _finished(samples: Samples) -> Samples:
    if samples.interrupted:
        raise KeyboardInterrupt
    return samples


class Refits:
    """Each has at least `draws` draws in all."""

    def __init__(self, fit: Fit, seed: int, draws: int) -> None:
        assert fit.sampler is not None and fit.diagnostics is not None
        self._target, self._state = fit.source.get(), fit.sampler
        self._samples = Samples.restored(fit.sampler["samples"])
        self._seeds = stream(seed, Stream.REFITS)
        self._failures = 0
        self._rng = np.random.default_rng(self._seeds)
        self.budget = policy.refits(self._target.density, fit.diagnostics.gradient_evaluations)
        chains, length, _ = fit.positions.shape
        # Chains that differ in the labels of a mixture, say, can agree only in their density.
        self._agreed = not any(finding.code == "high_r_hat" for finding in fit.findings)
        least = fit.diagnostics.min_ess if self._agreed else np.nan
        self._time = float(np.fmax(chains * length / least, 1.0))
        wanted = max(draws, min(_EFFECTIVE * self._time, chains * length))
        length = max(int(np.ceil(wanted / chains)), _SHORTEST)
        self._settings = Settings(chains, length, layout=fit.sampler["layout"])

    @cached_property
    def _readers(self) -> holdout.Readers:
        model = self._target.model
        return holdout.Readers(model.trace, model.compilation.structure.effects)

    def _target_of(self, trace: Trace) -> SiteTarget:
        whole, model = self._target.model, copy.copy(self._target.model)
        model.trace = trace
        model.compilation = Compilation(trace, whole.definition.optimize, whole.placement)
        model.compilation.structure = whole.compilation.structure
        return self._target.rebuilt(model)

    def __call__(self, kept: holdout.Kept, extra: tuple[Node, float] | None = None) -> Refit:
        """With the observations that are `kept`, and any `extra` log likelihood times a weight."""
        trace = holdout.held_out(self._target.model.trace, kept)
        target = self._target_of(holdout.tempered(trace, *extra) if extra else trace)
        freed = {} if extra else self._readers.freed(kept)
        (seed,) = self._seeds.spawn(1)
        if sampled := with_coordinates(target, self._state["coordinates"]):
            if freed:
                chosen = np.zeros(target.model.layout.size, bool)
                views = target.model.variables_at(chosen)
                for effect, flags in freed.items():
                    views[effect.position][...] = flags
                sampled = sampled.without_data(chosen)
            chains = make_chains(sampled, self._settings, seed, self._samples.tuning.is_dense)
            if (samples := self._warm(chains)) is not None:
                return Refit(sampled.lift(samples.positions, self._rng), [], freed)
        settings = Settings(draws=max(self._settings.draws, _AFRESH))
        fit = nuts(target, int(seed.generate_state(1)[0]), settings, progress=False)
        _finished(Samples.restored((fit.sampler or {})["samples"]))
        return Refit(fit.positions, [f for f in fit.findings if f.is_warning], freed)

    def _warm(self, chains: Chains) -> Samples | None:
        old, tuning = self._samples, self._samples.tuning
        chains.density = replace(chains.density, centres=self._state["chains"].get("centres"))
        chains.points = chains.evaluate(old.positions[:, self._rng.integers(len(old))])
        if not np.isfinite(chains.points.log_density).all():
            return None
        doubling = tuning.with_turns(0.0)
        if self._failures < _PATIENCE:
            length = int(min(max(_SETTLING, 3 * self._time), self._settings.draws)) * old.thinning
            window = jax.tree.map(
                lambda a: a[:, length // 4 :], chains.adapt(length, doubling, 0.0)
            )
            begun = replace(old.first(0), tuning=recentred(tuning, window))
            samples = _finished(Sampler.following(chains, begun).extended(self._settings.draws))
            if self._is_sound(samples):
                self._failures = 0
                return samples
            self._failures += 1
        warmup = Warmup.of(self._settings, tuning.metric, chains.density)
        depth = warmup.tuning.max_depth
        sampler = Sampler(chains, replace(warmup, tuning=doubling._replace(max_depth=depth)))
        samples = _finished(sampler.run())
        while samples.thinning < old.thinning:
            samples = _finished(sampler.thinned())
        return samples if self._is_sound(samples) else None

    def _is_sound(self, samples: Samples) -> bool:
        """Whether the chains diverge no more than the fit's, and agree as well as they would if
        they mixed half as fast."""
        old, (chains, length, _) = self._samples, samples.positions.shape
        before = old.stats.diverging.sum()
        if samples.stats.diverging.sum() > 2 * before * length / len(old) + 2 * bool(before):
            return False
        values = samples.stats.log_density[..., None]
        values = np.dstack([values, samples.positions]) if self._agreed else values
        r_hat, slowness = convergence(values).rhat, max(self._time, 2) / _USUAL_TIME
        return bool(np.all(r_hat <= r_hat_limit(chains, int(length / slowness), len(r_hat))))

    def redrawn(self, refit: Refit) -> np.ndarray:
        """The positions, each with several draws from the prior of the effects that no data
        inform. Those are stratified, so that together they cover it evenly."""
        if not refit.freed:
            return refit.positions
        positions = refit.positions.repeat(_REDRAWS, axis=1)
        views, shape = self._target.model.variables_at(positions), positions.shape[:2]
        for effect, flags in refit.freed.items():
            if not flags.any():
                continue
            count, node = shape[0] * shape[1], effect.position
            ranks = self._rng.permuted(np.tile(np.arange(count), (flags.sum(), 1)), axis=1).T
            values = np.zeros((*shape, *node.shape))
            shares = (ranks + self._rng.random(ranks.shape)) / count
            values[..., flags] = ndtri(shares).reshape(*shape, -1)
            if not effect.standard:
                noise, is_matrix = variable(node.shape), effect.axis is not None
                drawn = apply(_from_prior, effect.loc, effect.scale, noise, is_matrix=is_matrix)
                values = at_draws({"": drawn}, views | {noise: values}, "Ask for fewer draws.")[""]
            np.copyto(views[node], values, where=flags)
        return positions
