"""The model behind a result.

In a pickle, the model and its data are a record that is read only when it is needed. So the draws
open even where the model's code no longer can.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesjax.frontend.angles import periods
from bayesjax.posterior.bound import Labels
from bayesjax.posterior.marginal import reopened
from bayesjax.posterior.target import SiteTarget
from bayesjax.results import migration
from bayesjax.results.result import Result
from bayesjax.runtime.errors import Error
from bayesjax.storage import records
from bayesjax.storage.parcels import unpack


class Source:
    """The target that a result came from, or its stored form."""

    def __init__(self, target: SiteTarget | None, record: records.Record | None = None) -> None:
        self._target, self._record = target, record or {}

    def get(self) -> SiteTarget:
        """The target. A stored one is first checked against the stored density."""
        if self._target is None:
            self._target = self._opened(None)
        return self._target

    def problem(self) -> str:
        """Why the posterior cannot be had, or nothing if it can."""
        try:
            self.get()
        except Error as error:
            return str(error)
        return ""

    def with_model(self, model: Any, positions: Callable[[], np.ndarray]) -> Source:
        """A source with other code, which must give the same density at `positions()`."""
        if self._record:
            return Source(self._opened(model))
        target = self.get()
        return Source(target.rebuilt(target.model.with_model(model, positions())))

    def _opened(self, model: Any) -> SiteTarget:
        with records.reopening(model):
            target = reopened(self._record, model)
            if "recorded" in self._record:
                migration.verify(self._record["recorded"], target)
        return target

    @cached_property
    def periods(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The middle and the length of the circle of each site that is an angle."""
        return self._record.get("periods", {}) if self._record else periods(self.get().model.trace)

    def export(self, labels: Labels) -> tuple[Any, Any, dict[str, np.ndarray]]:
        """The dimensions of each site, their labels and the observations, without running code."""
        if "dims" in self._record:
            options = unpack(self._record["options"])
            coords = options["coords"] if isinstance(options, dict) else {}
            coords = {**self._record.get("coords", {}), **coords}
            return self._record["dims"], coords, self._record["observed"]
        if self.problem():
            return *migration.dimensions(records.contents(self._record)[0], labels), {}
        model = self.get().model
        return model.dims, model.labels.coords, model.observed

    def stored(self, positions: Callable[[], np.ndarray]) -> records.Record:
        """The record, with a fingerprint at `positions()`, which are of the model."""
        if self._record:
            return self._record
        target = self.get()
        model = target.model
        exports = {"periods": self.periods, "dims": model.dims, "observed": model.observed}
        used = {dim for axes in model.dims.values() for dim in axes}
        exports["coords"] = {dim: own for dim, own in model.labels.coords.items() if dim in used}
        return model.record(positions()) | target.state | exports


class WithModel(Result):
    """A result whose attributes are plain values, other results and a `source`."""

    source: Source

    def _typical_positions(self) -> np.ndarray:
        """A few positions of the model where this result lies."""
        raise NotImplementedError

    def with_model(self, model: Any) -> Self:
        """This result with its model's code given again, as after a change of Python.

        The data and the model's options come from the result. To give the data too, pass a
        posterior. Raises `ModelError` if the model's density differs at the stored draws.
        """
        records.require_given(model)
        source = self.source.with_model(model, self._typical_positions)
        inner = {k: v.with_model(model) for k, v in vars(self).items() if isinstance(v, WithModel)}
        result = object.__new__(type(self))
        vars(result).update(vars(self), **inner, source=source)
        return result

    def _state(self) -> dict[str, Any]:
        return {**vars(self), "source": self.source.stored(self._typical_positions)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        return super()._from_state({**state, "source": Source(None, state["source"])})
