"""What all results share."""

from __future__ import annotations

from typing import Any

from bayesjax.core.findings import warnings_in
from bayesjax.core.pickling import Stored
from bayesjax.results import migration
from bayesjax.runtime.errors import warn


class Migrating(Stored):
    """Pickles of formats 1 and 2 name the class itself, and then set its attributes."""

    def __setstate__(self, old: dict[str, Any]) -> None:
        vars(self).update(vars(self._from_state(migration.upgraded(type(self).__name__, old))))


class Result(Migrating):
    """A subclass has `findings`."""

    @property
    def warnings(self) -> list[str]:
        """The text of each finding that is a warning; empty for a healthy result."""
        return warnings_in(self.findings)  # type: ignore[attr-defined]

    def _announcement(self) -> list[str]:
        return self.warnings


def announced[T: Result](result: T) -> T:
    """Issue the warnings of a result, on its way to the user."""
    warn(*result._announcement())
    return result
