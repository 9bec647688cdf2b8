"""How results are pickled.

A result is stored as plain dictionaries, lists and NumPy arrays under a format number, so that it
opens in later releases. Its model and data go along as bytes that are read only when they are
needed, so the draws open even where the model's code no longer can.
"""

from __future__ import annotations

import pickle
from typing import Any

from bayesjax.errors import Error
from bayesjax.posterior import Posterior

FORMAT = 2  # Format 1 lacks only fields whose defaults suit it.


class Source:
    """The posterior that a result came from, or its stored form."""

    def __init__(self, posterior: Posterior | None, stored: bytes | str = b"") -> None:
        self._posterior, self._stored = posterior, stored

    def get(self) -> Posterior:
        if self._posterior is None:
            reason: object = self._stored
            if isinstance(self._stored, bytes):
                try:
                    self._posterior = pickle.loads(self._stored)
                except Exception as error:
                    reason = error
            if self._posterior is None:
                raise Error(
                    f"This needs the model, which did not survive pickling ({reason}). Draws, "
                    "their summaries and a mode's `params` are unaffected."
                )
        return self._posterior

    def stored(self) -> bytes | str:
        """The posterior as bytes, or the reason why it cannot be pickled."""
        try:
            return self._stored or pickle.dumps(self._posterior)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            return str(error)


class Stored:
    """Pickling for a result whose attributes are plain values, other results and a `_source`."""

    _source: Source

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": self._source.stored(), "format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise Error(
                "This result was stored by a newer release of bayesjax. Upgrade to open it."
            )
        vars(self).update(state, _source=Source(None, state["_source"]))
        del vars(self)["format"]
