"""Run a user's model under a trace, and explain it when that fails."""

from __future__ import annotations

import linecache
import threading
import traceback
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.primitives import _PYRO_STACK, Messenger

from bayesjax.errors import DataError, Error, ModelError
from bayesjax.frontend.arguments import Arguments, to_array
from bayesjax.frontend.mending import mended
from bayesjax.graph.capture import Declare, capture
from bayesjax.graph.nodes import Node, ancestors, is_user_file

Message = dict[str, Any]

# NumPyro keeps its handlers in a global, so one model runs at a time.
_lock = threading.RLock()

_NEEDS_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.NonConcreteBooleanIndexError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)


def inside_model() -> bool:
    """Whether this thread is running a model, under our handlers or NumPyro's."""
    with _lock:
        return bool(_PYRO_STACK)


def _on_device(data: dict[str, Any]) -> dict[str, Any]:
    return {name: jax.numpy.asarray(to_array(name, value)) for name, value in data.items()}


class Recorder(Messenger):
    """Records the sites of one run. Subclasses choose the values and say what to keep."""

    def __init__(self, declare: Declare) -> None:
        super().__init__()
        self.declare = declare
        self.sites: dict[str, Message] = {}
        self.variables: dict[str, Node] = {}
        self._scan, self.in_control_flow = (0, False), False

    def choose(self, site: Message) -> Any:
        """The value of a sample site, or None to leave it be. Loop bodies call this too."""
        raise NotImplementedError

    def estimate(self, site: Message) -> Any:
        """The value of a site that has no prior."""
        raise ModelError(
            f"'{site['name']}' is a numpyro.{site['type']} site, which has no prior and would stay "
            "at its initial value. Give it a prior with `sample`, or replace it with a constant."
        )

    def results(self) -> Any:
        """A pytree of the traced arrays to keep."""
        raise NotImplementedError

    def steps(self, site: Message) -> tuple[int, ...]:
        """The leading axis that a site gains from the scan around it."""
        return () if site["infer"].get("_scan_current_index") is None else self._scan[:1]

    def read(self, site: Message, node: Node) -> jax.Array:
        """The variable's traced array; inside a scan, its row for this step."""
        array = self.declare(self.variables.setdefault(site["name"], node))
        if not self.steps(site):
            return array
        (length, reverse), step = self._scan, site["infer"]["_scan_current_index"]
        return array[length - 1 - step if reverse else step]

    def process_message(self, msg: Message) -> None:
        kind, name = msg["type"], msg.get("name")
        self.in_control_flow |= kind == "control_flow"
        if kind in ("param", "mutable") and msg["value"] is None:
            msg["value"] = self.estimate(msg)
        if kind == "plate" and msg["value"] is None:
            raise ModelError(
                f"Plate '{name}' subsamples {msg['args'][1]} of its {msg['args'][0]} rows, and "
                "these methods need them all. Remove `subsample_size`."
            )
        if kind == "control_flow" and msg["fn"].__name__ == "scan_wrapper":
            _, _, rows, length, reverse = msg["args"]
            self._scan = (len(jax.tree.leaves(rows)[0]) if length is None else length, reverse)
        if kind == "control_flow":  # NumPyro indexes what a scan is conditioned on by a tracer.
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [
                (how, _on_device(data) if isinstance(data, dict) else data) for how, data in stack
            ]
        if kind in ("sample", "deterministic") and type(msg["value"]) is not np.ndarray:
            msg["value"] = to_array(str(name), msg["value"])

    def postprocess_message(self, msg: Message) -> None:
        self.in_control_flow &= msg["type"] != "control_flow"
        if msg["type"] == "deterministic" and isinstance(msg["value"], dict | list | tuple | None):
            for path, leaf in jax.tree.leaves_with_path(msg["value"]):
                name = f"{msg['name']}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
                self.postprocess_message({**msg, "name": name, "value": leaf})
        elif msg["type"] in ("sample", "deterministic"):
            if msg["name"] in self.sites:
                raise ModelError(
                    f"Two sites are called '{msg['name']}'. Give each its own name; to use a "
                    "submodel twice, wrap it in `numpyro.handlers.scope`."
                )
            self.sites[msg["name"]] = msg.copy()


def run_model(
    function: Callable[..., Any], arguments: Arguments, recorder: Callable[[Declare], Recorder]
) -> tuple[Any, Any]:
    """Trace a model. Returns the recorder, and its results with nodes for the arrays."""
    with _lock, mended():
        try:
            return _run(function, arguments, recorder)
        except Exception as error:
            if isinstance(error, Error) and error.__cause__ is None:
                raise
        return _run(function, arguments.as_arrays(), recorder)


def _run(
    function: Callable[..., Any],
    arguments: Arguments,
    make_recorder: Callable[[Declare], Recorder],
    eager: bool = False,
) -> tuple[Any, Any]:
    recorders: list[Recorder] = []
    failures: list[Exception] = []

    def traced(declare: Declare) -> Any:
        recorders.append(recorder := make_recorder(declare))

        def choose(site: Message) -> Any:
            return recorder.choose(site) if site["type"] == "sample" else None

        try:
            with recorder, numpyro.handlers.substitute(substitute_fn=choose):
                given = arguments.declared(declare)
                function(*given.args, **given.kwargs)
        except _NEEDS_VALUE as error:
            failures.append(error)
            return _culprits(error)
        return recorder.results()

    try:
        results = capture(traced, eager)
    except Error:
        raise
    except Exception as error:
        if not failures:
            raise _explained(error, arguments) from error.__cause__ or error
        results = []  # The culprit belongs to a loop body, which no longer exists.
    if not failures:
        return recorders[-1], results
    needed = set(ancestors(results))
    names = [name for name, node in recorders[-1].variables.items() if node in needed]
    if not names and not eager:  # such as `int(jnp.max(group))`, which needs only data
        return _run(function, arguments, make_recorder, eager=True)
    raise _needs_value(failures[0], names) from failures[0]


def _culprits(error: Exception) -> list[Any]:
    """The traced arrays in the frame that asked for a concrete value."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        found = [value for value in frame.f_locals.values() if isinstance(value, jax.core.Tracer)]
        if found:
            return found
    return []


def quote_line(path: str, number: int) -> str:
    """A line of the model, for a message."""
    code = linecache.getline(path, number).strip()
    return f"line {number} of {path}" + (f" (`{code}`)" if code else "")


def _where(error: Exception) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if is_user_file(f.filename)]
    frames = [f for f in frames if not f.filename.endswith("contextlib.py")]
    return f" at {quote_line(frames[-1].filename, frames[-1].lineno or 0)}" if frames else ""


def _needs_value(error: Exception, names: list[str]) -> Error:
    subject = " and ".join(f"'{name}'" for name in names) or "a parameter"
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return ModelError(
            f"The model hands {subject} to NumPy{_where(error)}, which cannot be differentiated. "
            "Use the function of the same name in `jax.numpy`, and wrap data in `jnp.asarray` "
            "before indexing them with a parameter."
        )
    return ModelError(
        f"The model needs the value of {subject} in Python{_where(error)}, but it runs only once, "
        "with its parameters symbolic. For control flow use `jnp.where` or `jax.lax.cond`; in "
        "place of `math`, `int` and `float` use `jax.numpy`."
    )


def _explained(error: Exception, arguments: Arguments) -> Exception:
    """A library's complaint, placed in the model. The model's own exceptions pass unchanged."""
    frames = traceback.extract_tb(error.__traceback__)
    if not _where(error) and isinstance(error, TypeError) and "argument" in str(error):
        return error  # The model was called with the wrong arguments.
    if is_user_file(frames[-1].filename) and (frames[-1].line or "").startswith(
        ("raise", "assert")
    ):
        return error
    summary = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    if "size of plate" in summary:
        return DataError(f"There are no data: a plate has no rows{_where(error)}.")
    hint = ""
    if isinstance(error, TypeError | IndexError):
        for name, column in arguments.columns():
            if hasattr(column, "dtype") and np.asarray(column).dtype.kind in "OSUM":
                hint = f" `{name}` does not hold numbers: make it categorical, or pass its codes."
        for name, array in arguments.arrays() if "ndexer must" in summary else ():
            if array.dtype.kind == "f" and np.all((array == np.round(array)) | np.isnan(array)):
                gaps = np.flatnonzero(np.isnan(array))
                hint = f" If `{name}` is the index, " + (
                    f"note that row {gaps[0]} is missing." if gaps.size else "make it integer."
                )
    return ModelError(f"The model failed{_where(error)}. {summary}{hint}")
