"""Run a user's model under a trace, and explain it when that fails."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import threading
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.primitives import _PYRO_STACK

from bayesjax.families import exact_distributions
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import as_series, is_categorical, is_labels
from bayesjax.frontend.readings import Run
from bayesjax.frontend.recorder import Recorder
from bayesjax.frontend.reruns import checked_run
from bayesjax.frontend.widening import widened_on_failure
from bayesjax.graph.capture import Declare, capture
from bayesjax.graph.nodes import ancestors, is_user_file
from bayesjax.runtime.errors import DataError, Error, ModelError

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


def run_model(
    function: Callable[..., Any], arguments: Arguments, recorder: Callable[[Declare], Recorder]
) -> tuple[Any, Any]:
    """Trace a model. Returns the recorder, and its results with nodes for the arrays."""
    trace = partial(_run, function, arguments, recorder)
    with _lock, exact_distributions():
        run = checked_run(lambda fresh: widened_on_failure(partial(trace, fresh)), arguments)
    return run.recorder, run.results


def _run(
    function: Callable[..., Any],
    arguments: Arguments,
    make_recorder: Callable[[Declare], Recorder],
    fresh: Callable[[], Arguments],
    eager: bool = False,
) -> Run:
    """The model gets `fresh()` each time that it is traced. `arguments` serve for messages."""
    recorders: list[Recorder] = []
    failures: list[Exception] = []

    def traced(declare: Declare) -> Any:
        recorders.append(recorder := make_recorder(declare))

        try:
            with recorder, numpyro.handlers.substitute(substitute_fn=recorder.substitute):
                given = fresh().declared(declare)
                with arguments.handler or contextlib.nullcontext():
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
        recorders[-1].review(results)
        return Run(recorders[-1], results)
    needed = set(ancestors(results))
    names = [name for name, node in recorders[-1].variables.items() if node in needed]
    if not names and not eager:  # such as `int(jnp.max(group))`, which needs only data
        return _run(function, arguments, make_recorder, fresh, eager=True)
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
    frames = traceback.extract_tb(error.__traceback__)
    folders = (folder for frame in frames for folder in frame.filename.split(os.sep))
    if library := next((name for name in folders if name in ("pandas", "polars")), ""):
        return ModelError(
            f"The model hands {subject} to {library}{_where(error)}, which cannot hold a "
            "parameter. Take the column's `.to_numpy()` before combining the two."
        )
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
    where, last = _where(error), traceback.extract_tb(error.__traceback__)[-1]
    if not where and isinstance(error, TypeError) and "argument" in str(error):
        return error  # The model was called with the wrong arguments.
    if is_user_file(last.filename) and (last.line or "").startswith(("raise", "assert")):
        return error
    summary = f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}"
    if "size of plate" in summary:
        return DataError(f"There are no data: a plate has no rows{where}.")
    hint = ""
    if isinstance(error, TypeError | IndexError):
        code = where.partition("(`")[2]
        for name in _without_numbers(arguments):
            # Of a frame's many columns, only one that the line names is likely to be at fault.
            key = re.search(r"\['(.*)'\]$", name)
            if not key or not code or key[1] in code:
                hint = f" `{name}` does not hold numbers: make it categorical, or pass its codes."
        for name, array in arguments.arrays() if "ndexer must" in summary else ():
            if array.dtype.kind == "f" and np.all((array == np.round(array)) | np.isnan(array)):
                gaps = np.flatnonzero(np.isnan(array))
                hint = f" If `{name}` is the index, " + (
                    f"note that row {gaps[0]} is missing." if gaps.size else "make it integer."
                )
    if lacking := arguments.lacking():
        return DataError(f"The model failed{where}. {summary}{hint} {lacking}")
    return ModelError(f"The model failed{where}. {summary}{hint}")


def _without_numbers(arguments: Arguments) -> list[str]:
    """The columns of strings, dates or other objects."""
    numeric = {name for name, array in arguments.numbers.items() if array.dtype.kind != "M"}
    return [
        name
        for name, column in arguments.columns.items()
        if name not in numeric and not is_categorical(series := as_series(column))
        if series is not None or isinstance(column, np.ndarray) or is_labels(column)
    ]
