"""How results are pickled.

A result is stored as plain dictionaries, lists and NumPy arrays under a format number, so that it
opens in later releases. Its model and data go along in a record that is read only when it is
needed, so the draws open even where the model's code no longer can.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from bayesjax.errors import Error
from bayesjax.frontend.angles import periods
from bayesjax.marginal import Marginal
from bayesjax.posterior import Posterior, restored
from bayesjax.results import migration
from bayesjax.storage import records
from bayesjax.storage.parcels import unpack

FORMAT = 3


class Source:
    """The posterior that a result came from, or its stored form.

    `verify` stands in for the fingerprint of a record that has none.
    """

    def __init__(
        self,
        posterior: Posterior | None,
        record: records.Record | None = None,
        verify: Callable[[Posterior], None] | None = None,
    ) -> None:
        self._posterior, self._record, self._verify = posterior, record or {}, verify

    def get(self) -> Posterior:
        """The posterior. A stored one is first checked against the stored density."""
        if self._posterior is None:
            self._posterior = self._opened(None)
        return self._posterior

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
        return Source(self.get()._with_model(model, positions()))

    def _opened(self, model: Any) -> Posterior:
        record = self._record
        with records.reopening(model):
            posterior = self.like(restored(records.contents(record), model, record["fingerprint"]))
            if record["fingerprint"] is None and self._verify is not None:
                self._verify(posterior)
        return posterior

    def like(self, whole: Posterior) -> Posterior:
        """A posterior with the same sites integrated out as the stored one."""
        sites = self._record["integrated"]
        return Marginal(whole, sites, self._record["guesses"]) if sites else whole

    @cached_property
    def periods(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The middle and the length of the circle of each site that is an angle."""
        return self._record.get("periods", {}) if self._record else periods(self.get()._trace)

    def export(self, labels: dict[str, list[Any]]) -> tuple[Any, Any, dict[str, np.ndarray]]:
        """The dimensions of each site, their labels and the observations, without running code."""
        if "dims" in self._record:
            options = unpack(self._record["options"])
            coords = options["coords"] if isinstance(options, dict) else {}
            return self._record["dims"], coords, self._record["observed"]
        if self.problem():
            return *migration.dimensions(records.contents(self._record)[0], labels), {}
        posterior = self.get()
        return posterior._dims, posterior._definition.coords, posterior._observed

    def stored(self, positions: Callable[[], np.ndarray]) -> records.Record:
        """The record, with a fingerprint at `positions()`, which are of the whole posterior."""
        if self._record:
            return self._record
        posterior = self.get()
        return {
            **posterior._whole._record(positions()),
            "integrated": posterior._integrated,
            "guesses": posterior._guesses if isinstance(posterior, Marginal) else None,
            "periods": self.periods,
            "dims": posterior._dims,
            "observed": posterior._observed,
        }


class Stored:
    """Pickling for a result whose attributes are plain values, other results and a `_source`."""

    _source: Source

    def _typical_positions(self) -> np.ndarray:
        """A few positions of the whole posterior where this result lies."""
        raise NotImplementedError

    def with_model(self, model: Any) -> Self:
        """This result with its model's code given again, as after a change of Python.

        The data and the model's options come from the result. To give the data too, pass a
        posterior. Raises `ModelError` if the model's density differs at the stored draws.
        """
        records.require_given(model)
        source = self._source.with_model(model, self._typical_positions)
        inner = {k: v.with_model(model) for k, v in vars(self).items() if isinstance(v, Stored)}
        result = object.__new__(type(self))
        vars(result).update(vars(self), **inner, _source=source)
        return result

    def __getstate__(self) -> dict[str, Any]:
        source = self._source.stored(self._typical_positions)
        return {**vars(self), "_source": source, "format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise Error(
                "This result was stored by a newer release of bayesjax. Upgrade to open it."
            )
        record = state["_source"] if state["format"] == 3 else migration.record(state["_source"])
        vars(self).update(state, _source=Source(None, record, partial(migration.verify, state)))
        del vars(self)["format"]
