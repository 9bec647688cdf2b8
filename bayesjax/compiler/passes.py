"""How every analysis and rewrite declines.

None of them is needed for a right answer, and a model may hold any operation of JAX or of a library
built on it. So a pass that cannot cope, for a reason that it foresaw or not, leaves the model as it
is written, and leaves a note for `explain`.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from bayesjax.graph.nodes import Node
from bayesjax.runtime.errors import Error

_log = logging.getLogger(__name__)


class Declined(Exception):
    """A pass does not apply. The message says why."""


class Pass:
    """Gives outputs with the same values and derivatives, and keeps notes of what it did."""

    name: str

    def __init__(self) -> None:
        self.notes: dict[str, None] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def __call__(self, outputs: Sequence[Node]) -> list[Node]:
        raise NotImplementedError


def attempt[T](name: str, step: Callable[[], T], notes: list[str]) -> T | None:
    """The result of a pass, or None, with the reason added to `notes`.

    An `Error` is a verdict on the model or its data, and goes on to the user. The traceback of any
    other exception is logged at the level DEBUG.
    """
    try:
        return step()
    except Error:
        raise
    except Declined as reason:
        notes.append(f"no {name}: {reason}")
    except Exception as error:
        _log.debug("no %s", name, exc_info=True)
        summary = f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"
        notes.append(f"no {name}: it met something that it does not know ({summary})")
    return None
