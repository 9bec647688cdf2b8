"""How our objects are pickled.

A pickle names one function, `bayesjax._restore`, and holds the public name of a class, a format
number and plain values. So modules and classes are free to move.
"""

from __future__ import annotations

from typing import Any, Self

from bayesjax.runtime.errors import Error

FORMAT = 3
_classes: dict[str, type[Stored]] = {}


class Stored:
    """A public class whose attributes are plain values or other such objects, unless it says how
    else to store them."""

    def __init_subclass__(cls) -> None:
        _classes.setdefault(cls.__name__, cls)

    def _state(self) -> Any:
        return dict(vars(self))

    @classmethod
    def _from_state(cls, state: Any) -> Self:
        restored = object.__new__(cls)
        vars(restored).update(state)
        return restored

    def __reduce__(self) -> tuple[Any, ...]:
        return recipe(type(self).__name__, self._state())


def recipe(kind: str, state: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns for an object of the class called `kind`."""
    return restore, (kind, FORMAT, state)


def restore(kind: str, version: int, state: Any) -> Any:
    if version > FORMAT:
        raise Error("This was stored by a newer release of bayesjax. Upgrade to open it.")
    return _classes[kind]._from_state(state)


restore.__module__, restore.__qualname__ = "bayesjax", "_restore"
