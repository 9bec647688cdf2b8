"""Data sets that share compiled code: a program, and the leaves in which they differ."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bayesjax.compiler.compilation import Compilation
from bayesjax.compiler.lowering import cost, total
from bayesjax.compiler.reparameterisation import Reparameterisation
from bayesjax.core.density import Density, split
from bayesjax.graph.closure import Closure, close
from bayesjax.graph.nodes import Node, variable
from bayesjax.posterior.bound import BoundModel, Labels
from bayesjax.posterior.target import ModelTarget
from bayesjax.runtime.devices import Placement


class Member(NamedTuple):
    """One data set, inside compiled code."""

    density: Density
    most_probable: Closure
    drawn: Closure

    @classmethod
    def of(
        cls, compilation: Compilation, density: Density, data: Sequence[Node], finish: Any = None
    ) -> Member:
        """`data` are the variables that the density is supplied with. `finish(name, node)` may
        change each reported site."""
        bits, variables = variable((2,), np.uint32), [*compilation.trace.variables, *data]

        def sites(bits: Node | None, inputs: list[Node]) -> Closure:
            reported = compilation.reported(bits).items()
            nodes = [finish(name, node) if finish else node for name, node in reported]
            return close(nodes, inputs, compilation.placement)

        return cls(density, sites(None, variables), sites(bits, [bits, *variables]))

    def sites(self, position: Any, bits: Any = None) -> list[Any]:
        """The reported sites. Discrete ones are drawn with `bits`, or else are the most
        probable."""
        density = self.density
        if isinstance(density.function, _Rescaled):
            position = density.function.restored(position, density.supplies)[0]
            density = density.function.inner
        pieces = [*split(position, density.traits.shapes), *density.supplies]
        return self.most_probable(*pieces) if bits is None else self.drawn(bits, *pieces)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Rescaled:
    """The function of a density in the coordinates of a `Reparameterisation`, which it does not
    need the graph of that density for. Its supplies are the pseudo-data."""

    inner: Density
    change: Closure

    def restored(self, position: Any, data: Sequence[Any]) -> tuple[Any, Any]:
        *pieces, log_det = self.change(*split(position, self.inner.traits.shapes), *data)
        return jnp.concatenate([piece.ravel() for piece in pieces]), log_det

    def __call__(self, position: Any, smoothing: Any, rows: Any, *data: Any) -> tuple[Any, Any]:
        inner, (own, log_det) = self.inner, self.restored(position, data)
        pieces = [own] if inner.traits.flat else split(own, inner.traits.shapes)
        value, more = inner.function(*pieces, smoothing, rows, *inner.supplies)
        return value, log_det + more


def closed(change: Reparameterisation, placement: Placement) -> tuple[Closure, int]:
    """The model's own variables and the log Jacobian, as a function; and its work."""
    nodes = [*(change.replaced.get(node, node) for node in change.old), total(change.log_dets)]
    return close(nodes, [*change.variables, *change.data], placement), cost(nodes)[0]


def _rescaled(density: Density, change: Closure, work: int, data: Sequence[Any]) -> Density:
    traits = replace(density.traits, flat=True, work=density.traits.work + work)
    return Density(_Rescaled(density, change), density.settings, traits, tuple(data))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Template:
    """A `Member` that lacks the leaves in which data sets differ. Those are None in `leaves`. With
    a `change` of coordinates, a data set's pseudo-data follow its own leaves."""

    leaves: list[Any]
    treedef: Any = field(metadata={"static": True})
    change: Closure | None = None

    def member(self, own: Sequence[Any], jacobian: bool = True) -> Member:
        given = iter(own)
        leaves = [next(given) if leaf is None else leaf for leaf in self.leaves]
        member = jax.tree.unflatten(self.treedef, leaves)
        density = member.density.configured(jacobian=jacobian)
        if self.change is not None:
            density = _rescaled(density, self.change, 0, [*given])
        return member._replace(density=density)


def _supplied(function: Any, supplies: Sequence[Any], *arguments: Any) -> Any:
    return function(*arguments, *supplies)


class _Borrowed(Compilation):
    """With another form of the same density, whose code is compiled already. Its data go inside its
    function, since that is where a single fit counts them to choose its metric."""

    def __init__(self, own: Compilation, density: Density) -> None:
        function = jax.tree_util.Partial(_supplied, density.function, density.supplies)
        vars(self).update(vars(own), density=replace(density, function=function, supplies=()))

    def reparameterised(self, change: Reparameterisation) -> Density:
        return _rescaled(self.density, *closed(change, self.placement), change.no_data)


class Group(NamedTuple):
    """Data sets that share one program. `rows` holds their own leaves. `examples` are a few of them
    as they are bound alone, from the shortest to the longest. If they are padded, `lengths` are
    their own, and `is_merged` says whether each was traced by itself."""

    indices: np.ndarray
    rows: list[np.ndarray]
    template: Template
    examples: list[ModelTarget]
    density: Density
    lengths: np.ndarray | None = None
    is_merged: bool = False

    @property
    def example(self) -> ModelTarget:
        return self.examples[0]

    @property
    def is_abstract(self) -> bool:
        """Whether its data are variables, from which the compiler could not compute ahead."""
        return bool(self.density.supplies)

    @property
    def compiles_once(self) -> bool:
        """Whether, by the examples, the data sets would share their code even if fitted alone."""
        return len({signature(own.density) for own in self.examples}) == 1

    def labelled(self, labels: Labels) -> ModelTarget:
        """The example, naming its elements as another data set does."""
        model = copy.copy(self.example.model)
        model.layout = copy.copy(model.layout)
        model.layout.trace = replace(model.layout.trace, labels=labels)
        return ModelTarget(model)

    def lent(self, index: int, model: BoundModel) -> BoundModel:
        """The model of one of the data sets, with the group's density in place of its own."""
        row, model = np.searchsorted(self.indices, index), copy.copy(model)
        own = model.placement.put([array[row] for array in self.rows])
        model.compilation = _Borrowed(model.compilation, self.template.member(own).density)
        return model


def signature(tree: Any) -> Any:
    """Equal for pytrees that compiled code cannot tell apart."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, *((leaf.shape, leaf.dtype) for leaf in leaves)
