"""The graph: one immutable node for each array that a traced function computes."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro

_CONTAINERS = {"pandas", "polars", "scipy", "xarray"}
_STANDARD = os.path.dirname(os.__file__) + os.sep
_LIBRARIES = tuple(
    os.path.dirname(path) + os.sep
    for path in (jax.__file__, np.__file__, numpyro.__file__, os.path.dirname(__file__))
)


class Node:
    """An array, and how it is computed.

    `op` is the name of a JAX primitive or special function, or one of:

    - `variable`: an input;
    - `constant`: data, which compiled code takes as an argument;
    - `literal`: a number that is part of the code;
    - `call`: `function(*inputs, **params)`, for a hashable JAX function;
    - `pick`: one result of an operation that has several.

    `varies` says whether the node depends on a variable. `value` caches the result if not.
    """

    __slots__ = (
        "dtype", "function", "inputs", "op", "params", "shape", "source", "value", "varies",
    )  # fmt: skip

    def __init__(
        self,
        op: str,
        inputs: Sequence[Node],
        like: Any,
        function: Any = None,
        params: Mapping[str, Any] | None = None,
        source: Any = None,
    ) -> None:
        self.op, self.inputs, self.function = op, tuple(inputs), function
        self.shape: tuple[int, ...] = () if like is None else tuple(like.shape)
        self.dtype: Any = None if like is None else like.dtype
        self.params: Mapping[str, Any] = params or {}
        self.source = source
        self.varies: bool = op == "variable" or any(node.varies for node in self.inputs)
        self.value: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def with_inputs(self, inputs: Sequence[Node], like: Any = None, params: Any = None) -> Node:
        """The same operation on other inputs. Its type and parameters stay, unless given."""
        like = self if like is None and self.dtype is not None else like
        return Node(self.op, inputs, like, self.function, params or self.params, self.source)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"


def variable(shape: Sequence[int], dtype: Any = np.float64) -> Node:
    """A new input."""
    return Node("variable", (), jax.ShapeDtypeStruct(tuple(shape), dtype))


def constant(value: Any, op: str = "constant") -> Node:
    """Data. They are copied, unless nobody can write to them."""
    if not (isinstance(value, jax.Array) and is_key(value.dtype)):
        immutable = isinstance(value, jax.Array)
        value = np.asarray(value)
        if not (immutable or is_frozen(value)):
            own = compact(value).copy()
            own.flags.writeable = False
            value = np.broadcast_to(own, value.shape) if value.ndim else own
    return resident(value, op)


def owned(value: np.ndarray) -> Node:
    """Data that the caller has just computed, and so need no copy."""
    return resident(np.asarray(value))


def resident(value: Any, op: str = "constant") -> Node:
    """Data as they are. If that is on their devices, only compiled code may read them."""
    node = Node(op, (), value)
    node.value = value
    return node


def call(function: Any, *inputs: Node, shape: Sequence[int] = (), **params: Hashable) -> Node:
    """A floating-point result of `function`, which is not traced until code is compiled."""
    return Node("call", inputs, jax.ShapeDtypeStruct(tuple(shape), np.float64), function, params)


def is_key(dtype: Any) -> bool:
    """Whether this is the type of a JAX random key, which NumPy cannot hold."""
    return not isinstance(dtype, np.dtype)


def is_inexact(dtype: Any) -> bool:
    """Whether arrays of this type have derivatives."""
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def is_frozen(array: np.ndarray) -> bool:
    """Whether an array and everything that it is a view of are read-only."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return not array.flags.writeable and (array.base is None or isinstance(array.base, mmap.mmap))


def compact(array: np.ndarray) -> np.ndarray:
    """Undo broadcasting: cut to length 1 each axis along which the array repeats itself."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def ancestors(outputs: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The outputs and all that they need, inputs first, without looking past `stop` nodes."""
    seen: set[Node] = set()
    ordered: list[Node] = []
    stack: list[tuple[Any, Iterator[Node]]] = [(None, iter(outputs))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if node.inputs and not (stop and stop(node)):
                    stack.append((node, iter(node.inputs)))
                    break
                ordered.append(node)
        else:
            ordered.append(stack.pop()[0])
    return ordered[:-1]


def varying(outputs: Iterable[Node]) -> list[Node]:
    """The ancestors that depend on a variable, inputs first."""
    return [node for node in ancestors(outputs, lambda node: not node.varies) if node.varies]


def constants(outputs: Iterable[Node]) -> list[Node]:
    """The data that the outputs read, before anything is computed from them."""
    return [node for node in ancestors(outputs) if node.op == "constant"]


def rewrite(outputs: Sequence[Node], rule: Callable[[Node, Node], Node | None]) -> list[Node]:
    """Rebuild a graph. `rule(original, rebuilt)` may replace each node that varies, and each
    constant that such a node reads."""
    new: dict[Node, Node] = {}
    for node in ancestors(outputs, lambda node: not node.varies):
        rebuilt = node
        if node.varies and any(new[child] is not child for child in node.inputs):
            rebuilt = node.with_inputs([new[child] for child in node.inputs])
        new[node] = rule(node, rebuilt) or rebuilt
    return [new[node] for node in outputs]


def substitute(outputs: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The same graph with some nodes replaced."""
    return rewrite(outputs, lambda node, _: replacements.get(node))


def is_user_file(path: str) -> bool:
    """Whether a file is the user's, rather than part of Python, this package or those under it."""
    parts = set(path.split(os.sep))
    standard = path.startswith(_STANDARD) and parts.isdisjoint({"site-packages", "dist-packages"})
    return not (standard or path.startswith(_LIBRARIES) or _CONTAINERS & parts)


def user_line(node: Node) -> tuple[str, int] | None:
    """The file and line of the user's code that made a node."""
    for frame in node.source.frames if node.source is not None else ():
        if frame.file_name == os.path.join(os.path.dirname(__file__), "capture.py"):
            break  # The frames beyond are those that called the library, not the model.
        if is_user_file(frame.file_name):
            return frame.file_name, frame.line_num
    return None
