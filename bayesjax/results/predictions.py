"""What `Fit.predictor` and `Fit.predict` return."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bayesjax.core.pickling import Stored
from bayesjax.prediction.drawing import Draws, from_draws
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import Stream, stream


class Predictions(dict[str, np.ndarray]):
    """Draws by site, shaped (chain, draw, ...).

    Attributes:
        dims: For each site, the name of the dimension along each of its own axes, or None.
        coords: The labels along each dimension that has them.
        data: The numeric arguments that they were drawn for, by name.
    """

    def __init__(
        self,
        draws: Draws,
        dims: Mapping[str, Sequence[str | None]] | None = None,
        coords: Mapping[str, Sequence[Any]] | None = None,
        data: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        super().__init__(draws)
        self.dims, self.coords, self.data = dims or {}, coords or {}, data or {}


@dataclass(frozen=True, eq=False)
class Predictor(Stored):
    """What `Fit.predictor` returns: `predict`, at these `draws` of the fit."""

    fit: Any = field(repr=False)
    draws: Draws = field(repr=False)
    seed: int
    sites: list[str] | None

    @serial_blas
    def __call__(self, /, *args: Any, **kwargs: Any) -> Predictions:
        model, random = self.fit.source.get().model, stream(self.seed, Stream.PREDICT)
        return Predictions(from_draws(model, self.draws, (args, kwargs), random, self.sites))

    def with_model(self, model: Any) -> Predictor:
        """This predictor with its model's code given again, as `Fit.with_model` does it."""
        return replace(self, fit=self.fit.with_model(model))
