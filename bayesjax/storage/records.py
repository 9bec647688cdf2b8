"""A posterior as plain data: its code, options and arguments, each in a parcel of its own, so that
the loss of one leaves the others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.definition import Definition
from bayesjax.runtime.errors import Error, ModelError
from bayesjax.storage.fingerprints import Fingerprint
from bayesjax.storage.parcels import Lost, missing, pack, unpack

type Record = dict[str, Any]
type Contents = tuple[Definition, Any]  # with the `Arguments`, or a `Lost`

_SHARED = "the file holds only one process's rows"


def record(
    definition: Definition, arguments: Arguments | None, fingerprint: Fingerprint | None
) -> Record:
    """`arguments` is None where they are shared among processes."""
    options = dict(vars(definition))
    return {
        "function": pack(options.pop("function")),
        "options": pack(options),
        "arguments": missing(_SHARED) if arguments is None else pack(arguments.stored()),
        "fingerprint": fingerprint,
    }


def contents(record: Record) -> Contents:
    """What can be read of a record."""
    if "together" in record:  # Formats 1 and 2 hold everything in one pickle.
        pair = unpack(record["together"])
        options, arguments = ({"function": pair}, pair) if isinstance(pair, Lost) else pair
        function = options.pop("function")
        if options.pop("spans_hosts", False):
            arguments = Lost(_SHARED)
    else:
        function, options = unpack(record["function"]), unpack(record["options"])
        arguments = unpack(record["arguments"])
    definition = Definition(function, **({} if isinstance(options, Lost) else options))
    definition = replace(definition, **record.get("overrides", {}))
    try:
        definition.placement  # noqa: B018
    except Error:  # It was fitted on a device that this machine lacks.
        definition = replace(definition, device=None)
    return definition, arguments if isinstance(arguments, Lost) else Arguments(**arguments)


def require_given(model: Any) -> None:
    """Check the argument of `with_model`."""
    if not (callable(model) or hasattr(model, "target")):
        raise Error(f"`with_model` takes a model or a posterior, not {type(model).__name__}.")


def complete(stored: Contents, model: Any = None) -> tuple[Definition, Arguments]:
    """What to bind, with the code of `model` if one is given. A posterior brings its data too."""
    definition, arguments = stored
    if model is not None:
        given = model if callable(model) else model.target().model
        arguments = arguments if callable(model) else given.arguments
        function = given.definition.function if hasattr(given, "definition") else given
        definition = replace(definition, function=function)
    if isinstance(arguments, Lost):
        raise Error(f"its data are not at hand, since {arguments.reason}")
    if isinstance(definition.function, Lost):
        raise Error(definition.function.reason)
    if callable(model):  # Its parameters may have other names.
        arguments = Arguments.snapshot(definition.function, arguments.args, arguments.kwargs)
    return definition, arguments


@contextlib.contextmanager
def reopening(model: Any = None) -> Iterator[None]:
    """Say what to do about any failure to bind and check a stored model, or `model` instead."""
    try:
        yield
    except Exception as error:  # The model's own code may raise anything.
        cause = str(error).rstrip(".") if isinstance(error, Error) else repr(error)
        if model is None:
            raise Error(
                f"This needs the model, and the stored one cannot be used: {cause}. Give its code "
                "again with `.with_model(model)`, or its data too with `.with_model(model(...))`. "
                "Draws, their summaries and their export need no model."
            ) from error
        raise ModelError(
            f"This model cannot stand in for the stored one: {cause}. Pass the model that was "
            "fitted, or fit this one afresh. To give the data too, pass `model(...)`."
        ) from error


class Detached:
    """A stored posterior whose model cannot be used. It keeps all that was stored, and pickles
    as it was. `with_model` gives a posterior again; anything else raises the `problem`."""

    def __init__(self, problem: str, recipe: tuple[Any, ...], attach: Callable[[Any], Any]) -> None:
        self.problem, self._recipe, self._attach = problem, recipe, attach

    def with_model(self, model: Any) -> Any:
        """The posterior, from the stored data and this model's code."""
        require_given(model)
        return self._attach(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith(("__", "_repr_", "_ipython_")):  # Python and notebooks probe these.
            raise AttributeError(name)
        raise Error(self.problem)

    def __repr__(self) -> str:
        return f"<Posterior without its model. {self.problem}>"
