"""What a bound model depends on, found by running its function again and comparing the graphs."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections import deque
from collections.abc import Collection
from typing import Any

import numpy as np

from bayesjax.frontend import copies
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.shuffling import shuffled
from bayesjax.frontend.sites import Trace
from bayesjax.graph.evaluate import evaluate
from bayesjax.graph.nodes import is_key, varying
from bayesjax.graph.program import frontier
from bayesjax.posterior.bound import BoundModel

# Runs of the model in a search for the columns that it reads: as many as pass over this many
# numbers in all, which takes a second or two, and within these limits.
_NUMBERS, _RUNS = 2**25, (8, 64)


def _contents(trace: Trace) -> tuple[list[Any], list[np.ndarray]]:
    """The operations on the unknowns, and the data that they read."""
    outputs = [*(term.elements for term in trace.terms), *trace.reported.values()]
    data = [node for node in frontier(outputs) if not is_key(node.dtype)]
    return [(node.op, node.shape) for node in varying(outputs)], evaluate(data)


def _is_same(model: BoundModel, arguments: Arguments) -> bool:
    """Whether the function gives, for these arguments, the graph that it gave at binding."""
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            steps, data = _contents(model.rebind(arguments))
    except Exception:  # The model's own code may raise anything.
        return False
    old_steps, old_data = _contents(model.as_written)
    pairs = (np.array_equal(a, b, equal_nan=True) for a, b in zip(data, old_data))
    return steps == old_steps and len(data) == len(old_data) and all(pairs)


def drift(model: BoundModel) -> str:
    """Sentences that say so, if the function is no longer the model that was bound."""
    if _is_same(model, model.arguments):
        return ""
    return (
        f"{model.name} no longer gives the density that was fitted, on the same arguments: a "
        "variable that it reads from outside has changed, such as a global or that of a loop, or "
        "it draws random numbers of its own. Pass such values as arguments, and fit again."
    )


def surroundings(function: Any) -> list[Any]:
    """The objects that a function reaches by name, itself or through those of its module. While
    they are the same, only an edit in place can have changed it."""
    found, pending, seen = [], [inspect.unwrap(function)], set()
    while pending:
        if not inspect.isfunction(own := pending.pop()) or own in seen:
            continue
        seen.add(own)
        codes, names = [own.__code__], dict[str, None]()
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
            names |= dict.fromkeys(code.co_names)
        values = [own.__globals__.get(name) for name in names]
        for cell in own.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is empty.
                values.append(cell.cell_contents)
        found += values
        pending += [f for f in filter(inspect.isfunction, values) if f.__module__ == own.__module__]
    return found


def _altered(arguments: Arguments, names: Collection[str]) -> Arguments:
    """With these columns shuffled, or shifted where their rows are all alike."""
    arrays = {name: arguments.numbers[name] for name in names}
    alike = {n: a for n, a in arrays.items() if not a.ndim or np.all(a == a[:1])}
    lengths = {(copies.shape_of(arguments.columns[name]) or (0,))[0] for name in arrays} - {0}
    shifted = {n: np.asarray(~a if a.dtype.kind == "b" else a + 1) for n, a in alike.items()}

    def number(name: str, leaf: Any) -> Any:
        return shifted[name].item() if type(leaf) in (bool, int, float) and name in alike else leaf

    moved = shuffled(arguments, lengths, arrays.keys() - alike.keys()).mapped(number)
    is_array = {name for name in alike if not isinstance(arguments.columns[name], int | float)}
    return moved.with_columns({name: shifted[name] for name in is_array})


def columns_read(model: BoundModel, names: Collection[str]) -> set[str]:
    """Those of these numeric columns that change the graph of a model without `drift`.

    The search for labels has recognised most. The rest are altered together, and then by halves.
    One that is still undecided when the runs are spent counts as unread.
    """
    arguments, found = model.arguments, set(model.labels.recognised).intersection(names)
    size = sum(array.size for array in arguments.numbers.values())
    pending = deque(filter(None, [[name for name in names if name not in found]]))
    for _ in range(np.clip(_NUMBERS // max(size, 1), *_RUNS)):
        if pending and not _is_same(model, _altered(arguments, part := pending.popleft())):
            if len(part) == 1:
                found.update(part)
            else:
                pending.extendleft([part[len(part) // 2 :], part[: len(part) // 2]])
    return found
