"""Pickles that may hold code, and a reader that never runs another Python's bytecode.

cloudpickle stores a function that cannot be imported by name as bytecode. Another version of Python
loads that without complaint, and crashes on running it. So a parcel records which Python packed it,
and `unpack` puts a `Lost` in place of foreign code, and of anything else that fails to load. What
lies beside them, the data above all, still comes out.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import platform
from collections import namedtuple
from collections.abc import Callable
from importlib.util import MAGIC_NUMBER
from types import CodeType
from typing import Any, ClassVar, NoReturn

import jax

from bayesjax.runtime.errors import Error

type Parcel = dict[str, Any]

_MAGIC_OF_3_14 = b"+\x0e\r\n"
_STEPS: dict[int, Any] = pickle._Unpickler.dispatch


class Lost:
    """What stands in for an object that could not be stored or loaded. Any use of it raises."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Error(self.reason)

    __getitem__ = __iter__ = __len__ = __array__ = __call__

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "reason":  # Python probes these.
            raise AttributeError(name)
        raise Error(self.reason)


def pack(value: Any) -> Parcel:
    """The value as plain data, or the reason why it cannot be pickled."""
    import cloudpickle

    try:
        stored = cloudpickle.dumps(value)
    except Exception as error:  # An object's own way of pickling may raise anything.
        return missing(f"it did not survive pickling: {error}")
    return {"pickle": stored, "python": platform.python_version(), "magic": MAGIC_NUMBER}


def require_packed(*parcels: Parcel) -> None:
    """For what is of no use without its code, and so should fail when it is pickled."""
    for parcel in parcels:
        if "lost" in parcel:
            raise pickle.PicklingError(f"The model cannot be stored, since {parcel['lost']}.")


def missing(reason: str) -> Parcel:
    """A parcel that unpacks to a `Lost`."""
    return {"lost": reason}


def unlabelled(stored: bytes) -> Parcel:
    """A parcel from a pickle of format 1 or 2, which does not say what Python wrote it."""
    return {"pickle": stored, "python": None, "magic": None}


def unpack(parcel: Parcel) -> Any:
    """The value, with a `Lost` for each part that cannot be had, or for the whole."""
    if "lost" in parcel:
        return Lost(parcel["lost"])
    try:
        with jax.enable_x64():  # Otherwise JAX narrows its stored arrays to 32 bits.
            return _Reader(parcel).load()
    except Exception as error:
        return Lost(_describe(error))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"it cannot be loaded: {error!r}"


def _magic_of(bytecode: bytes) -> bytes | None:
    """The magic number of Python 3.14, if it wrote this bytecode.

    All code opens with RESUME, the first opcode from 128 up. That is 128 itself since 3.14, and
    since 3.15 an empty cache entry follows it.
    """
    opcodes = bytes(bytecode[::2]).lstrip(bytes(range(128)))
    return _MAGIC_OF_3_14 if len(opcodes) > 1 and opcodes[0] == 128 and opcodes[1] else None


def _regenerate_methods(cls: type) -> None:
    """Give a named tuple or data class back the lost methods that Python had written for it."""
    lost = [k for k, v in vars(cls).items() if isinstance(getattr(v, "__func__", v), Lost)]
    if lost and dataclasses.is_dataclass(cls):
        fields = [(f.name, Any, dataclasses.field(init=f.init)) for f in dataclasses.fields(cls)]
        twin: type = dataclasses.make_dataclass(cls.__name__, fields, frozen="__setattr__" in lost)
    elif lost and hasattr(cls, "_fields"):
        twin = namedtuple(cls.__name__, cls._fields)  # type: ignore[attr-defined, misc, no-redef]
    else:
        return
    for name in vars(twin).keys() & lost:
        setattr(cls, name, vars(twin)[name])


class _Reader(pickle._Unpickler):
    """Python's own unpickler, in the form whose steps can be replaced."""

    stack: list[Any]
    memo: dict[int, Any]

    def __init__(self, parcel: Parcel) -> None:
        super().__init__(io.BytesIO(parcel["pickle"]))
        self._python, self._magic = parcel["python"], parcel["magic"]

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except Exception as error:
            return Lost(f"`{module}.{name}` cannot be imported: {error}")

    def _attempt(self, operands: int, step: Callable[..., None]) -> None:
        """Take a step that turns the top of the stack into one object, or else into a `Lost`."""
        depth, inputs = len(self.stack) - operands, self.stack[-operands:]
        parts = [part for item in inputs for part in (item if type(item) is tuple else [item])]
        lost = next((part for part in parts if isinstance(part, Lost)), None)
        try:
            step(self)
        except Exception as error:
            self.stack[depth:] = [Lost(_describe(error)) if lost is None else lost]

    def _call(self) -> None:
        function, arguments = self.stack[-2:]
        if function is CodeType:
            bytecode = next(item for item in arguments if isinstance(item, bytes))
            if (self._magic or _magic_of(bytecode)) != MAGIC_NUMBER:
                writer = f"Python {self._python}" if self._python else "another version of Python"
                self.stack[-2:] = [Lost(f"its code was stored by {writer}")]
                return
        self._attempt(2, _STEPS[pickle.REDUCE[0]])
        if isinstance(self.stack[-1], type):
            _regenerate_methods(self.stack[-1])

    def _set_state(self) -> None:
        target = self.stack[-2]
        if isinstance(target, Lost):
            self.stack.pop()
            return
        self._attempt(2, _STEPS[pickle.BUILD[0]])
        if self.stack[-1] is not target:  # Nothing may reach the half-built object.
            self.memo.update({k: self.stack[-1] for k, v in self.memo.items() if v is target})

    dispatch: ClassVar[dict[int, Any]] = {  # type: ignore[misc]
        **_STEPS,
        pickle.REDUCE[0]: _call,
        pickle.BUILD[0]: _set_state,
        pickle.NEWOBJ[0]: lambda self: self._attempt(2, _STEPS[pickle.NEWOBJ[0]]),
        pickle.NEWOBJ_EX[0]: lambda self: self._attempt(3, _STEPS[pickle.NEWOBJ_EX[0]]),
    }
