"""The rules of `graph.repeats` for operations that hold programs: loops, conditionals and functions
with custom derivatives. Each is built again, from its programs on the distinct slices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from bayesjax.graph.axes import operation
from bayesjax.graph.capture import apply
from bayesjax.graph.nodes import Node, constants, is_inexact
from bayesjax.graph.operations import CUSTOM, HIJAX, primal
from bayesjax.graph.patterns import Pattern, Repeated, joined
from bayesjax.graph.program import Program, Scan, Switch, While, run

type Results = tuple[Sequence[Node], Sequence[Pattern], Sequence[Sequence[int]]]  # as `Repeated`
type Tracing = Callable[[Any, Sequence[Repeated]], Traced]  # of a function or a jaxpr


class Traced:
    """The results of a function of variables that repeat themselves."""

    def __init__(self, inputs: Sequence[Repeated], outputs: Sequence[Repeated]) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.patterns = [part.pattern for part in outputs]
        self.shapes = [part.shape for part in outputs]

    def by(self, patterns: Sequence[Pattern]) -> Callable[..., list[Any]]:
        """The JAX function of distinct slices, whose results have these patterns."""
        outputs = list(map(Repeated.by, self.outputs, patterns))
        data = constants(outputs)
        program = Program(outputs, [*data, *_distinct(self.inputs)])
        return partial(program, *(node.value for node in data))


def _refined(array: Repeated, *patterns: Pattern) -> Repeated:
    """The same array, by classes that suit these patterns too. They may cover its first axes."""
    pattern = [
        joined([own, *(other[axis] for other in patterns if axis < len(other))], size)
        for axis, (own, size) in enumerate(zip(array.pattern, array.shape))
    ]
    return Repeated(array.by(pattern), pattern, array.shape)


def _settled(
    state: list[Repeated], step: Callable[[list[Repeated]], Sequence[Sequence[Pattern]]]
) -> list[Repeated]:
    """The state, by classes that stay classes under a step, which gives patterns for each part."""
    while True:
        refined = [_refined(part, *found) for part, found in zip(state, step(state))]
        if all(new.distinct.shape == old.distinct.shape for new, old in zip(refined, state)):
            return state
        state = refined


def _distinct(arrays: Sequence[Repeated]) -> list[Node]:
    return [array.distinct for array in arrays]


def _scan(node: Node, inputs: list[Repeated], traced: Tracing) -> Results:
    scan, split = node.function, node.function.fixed + node.function.carried
    fixed, stacked = inputs[: scan.fixed], [_refined(x, [None]) for x in inputs[split:]]
    rows = [Repeated.variable(x.shape[1:], x.distinct.dtype, x.pattern[1:]) for x in stacked]
    trace = functools.cache(lambda *state: traced(scan.body, [*fixed, *state, *rows]))
    state = _settled(inputs[scan.fixed : split], lambda state: [*zip(trace(*state).patterns)])
    body, last = trace(*state), [part.pattern for part in state]
    patterns, shapes = body.patterns[scan.carried :], body.shapes[scan.carried :]
    smaller = replace(scan, body=body.by([*last, *patterns]))
    return (
        apply(smaller, *_distinct([*fixed, *state, *stacked])),
        [*last, *((None, *pattern) for pattern in patterns)],
        [*body.shapes[: scan.carried], *((scan.length, *shape) for shape in shapes)],
    )


def _while(node: Node, inputs: list[Repeated], traced: Tracing) -> Results:
    loop, fixed = node.function, inputs[: node.function.fixed]
    trace = functools.cache(lambda part, *state: traced(part, [*fixed, *state]))

    def step(state: list[Repeated]) -> list[list[Pattern]]:
        # The test and all of the state share their first axes, and so must share their classes.
        (tested,) = trace(loop.test, *state).patterns
        shared = [tested, *(part.pattern[: len(tested)] for part in state)]
        return [[pattern, *shared] for pattern in trace(loop.body, *state).patterns]

    state = _settled(inputs[loop.fixed :], step)
    leading = state[0].pattern[: len(trace(loop.test, *state).shapes[0])]
    patterns = [(*leading, *part.pattern[len(leading) :]) for part in state]
    state = [Repeated(x.by(pattern), pattern, x.shape) for x, pattern in zip(state, patterns)]
    test, body = trace(loop.test, *state), trace(loop.body, *state)
    smaller = replace(loop, test=test.by([leading]), body=body.by(patterns))
    return apply(smaller, *_distinct([*fixed, *state])), patterns, body.shapes


def _switch(node: Node, inputs: list[Repeated], traced: Tracing) -> Results:
    switch = node.function
    bodies = [traced(branch, inputs) for branch in switch.branches]
    found = zip(bodies[0].outputs, *(body.patterns for body in bodies))
    patterns = [_refined(*parts).pattern for parts in found]
    smaller = replace(switch, branches=tuple(body.by(patterns) for body in bodies))
    return apply(smaller, *_distinct(inputs)), patterns, bodies[0].shapes


def _checkpoint(node: Node, inputs: list[Repeated], traced: Tracing) -> Results:
    body = traced(node.params["jaxpr"], inputs)
    smaller = jax.checkpoint(body.by(body.patterns), policy=node.params["policy"])
    return apply(smaller, *_distinct(inputs)), body.patterns, body.shapes


def _barrier(node: Node, inputs: list[Repeated], _: Tracing) -> Results:
    results = apply(lax.optimization_barrier, _distinct(inputs))
    return results, [part.pattern for part in inputs], [part.shape for part in inputs]


def _counts(pattern: Pattern, dtype: Any) -> np.ndarray:
    """How many elements each distinct one stands for."""
    sizes = [np.bincount(classes.codes) if classes else np.ones(1) for classes in pattern]
    return functools.reduce(np.multiply.outer, sizes, np.ones(())).astype(dtype)


def _summed(pattern: Pattern, array: Any) -> Any:
    """The sum over each class."""
    for axis, classes in enumerate(pattern):
        if classes:
            sums = jax.ops.segment_sum(jnp.moveaxis(array, axis, 0), classes.codes, len(classes))
            array = jnp.moveaxis(sums, 0, axis)
    return array


def _linear_solve(node: Node, inputs: list[Repeated], traced: Tracing) -> Results | None:
    jaxprs, ends = node.params["jaxprs"], np.cumsum([0, *node.params["const_lengths"]]).tolist()
    if None in jaxprs or len(jaxprs.solve.out_avals) != len(inputs) - ends[-1]:
        return None
    own = [slice(start, stop) for start, stop in pairwise(ends)]
    trace = functools.cache(
        lambda *state: [traced(jaxpr, [*inputs[part], *state]) for jaxpr, part in zip(jaxprs, own)]
    )
    right = _settled(inputs[ends[-1] :], lambda b: [*zip(*(f.patterns for f in trace(*b)))])
    patterns = [part.pattern for part in right]
    parts = [body.by(patterns) for body in trace(*right)]
    counts = [_counts(part.pattern, part.distinct.dtype) for part in right]

    def smaller(*arrays: Any) -> list[Any]:
        multiply, _, solve, transposed = (partial(f, *arrays[part]) for f, part in zip(parts, own))

        def solve_transposed(_: Any, b: list[Any]) -> list[Any]:
            solved = transposed(*(x / count for x, count in zip(b, counts)))
            return [x * count for x, count in zip(solved, counts)]

        b = list(arrays[ends[-1] :])
        return lax.custom_linear_solve(
            lambda x: multiply(*x), b, lambda _, b: solve(*b), solve_transposed
        )

    operands = _distinct([*inputs[: ends[-1]], *right])
    return apply(smaller, *operands), patterns, [part.shape for part in right]


class _Derivatives:
    """Those of the whole operation, with their own repeats left out."""

    def __init__(self, node: Node, inputs: list[Repeated], body: Traced, traced: Tracing) -> None:
        self._whole = partial(run, node.op, node.function, node.params)
        self._inputs, self._body, self._traced = inputs, body, traced

    def _of(self, moving: Collection[int], arrays: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The operation as a function of some inputs, their values, and the arrays that follow."""
        given = dict(enumerate(arrays[: len(self._inputs)]))

        def function(moved: dict[int, Any]) -> list[Any]:
            return self._whole(*(given | moved).values())

        return function, {index: given[index] for index in moving}, list(arrays[len(given) :])

    def push(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def whole(*arrays: Any) -> list[Any]:
            function, at, steps = self._of(moving, arrays)
            return jax.tree.leaves(jax.jvp(function, (at,), (dict(zip(moving, steps)),)))

        rule = self._traced(whole, [*self._inputs, *(self._inputs[i] for i in moving)])
        results = rule.by(self._body.patterns * 2)(*primals, *moving.values())
        return results[: len(results) // 2], results[len(results) // 2 :]

    def pull(self, saved: tuple[Any, Collection[int]], cotangents: Any) -> tuple[Any, ...]:
        primals, moving = saved

        def whole(*arrays: Any) -> list[Any]:
            function, at, weights = self._of(moving, arrays)
            return jax.tree.leaves(jax.vjp(function, at)[1](weights))

        shares = [
            jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x / _counts(p, x.dtype)
            for x, p in zip(cotangents, self._body.patterns)
        ]
        rule = self._traced(whole, [*self._inputs, *self._body.outputs])
        rows = rule.by([[None] * len(shape) for shape in rule.shapes])(*primals, *shares)
        sums = {i: _summed(self._inputs[i].pattern, array) for i, array in zip(moving, rows)}
        return tuple(map(sums.get, range(len(primals))))


def _custom(node: Node, inputs: list[Repeated], traced: Tracing) -> Results | None:
    body = traced(primal(node.function, node.params, node.inputs), inputs)
    inexact = all(is_inexact(part.distinct.dtype) for part in body.outputs)
    if not (inexact and any(map(any, body.patterns))):
        return None
    forward, rules = body.by(body.patterns), _Derivatives(node, inputs, body, traced)

    def _on_distinct_rows(*arrays: Any) -> list[Any]:  # `graph.operations` knows this name.
        return forward(*arrays)

    def saving(*arrays: Any) -> Any:
        values = [array.value for array in arrays]
        return smaller(*values), (values, {i: None for i, x in enumerate(arrays) if x.perturbed})

    smaller: Any
    if node.op == "custom_vjp_call":
        smaller = jax.custom_vjp(_on_distinct_rows)
        smaller.defvjp(saving, rules.pull, symbolic_zeros=True)
    else:
        smaller = jax.custom_jvp(_on_distinct_rows)
        smaller.defjvp(rules.push, symbolic_zeros=True)
    results = apply(smaller, *_distinct(inputs))
    works = getattr(operation(results[0]).params, "traced", False)  # Some lack a mode that it uses.
    return (results, body.patterns, body.shapes) if works else None


RULES: dict[Any, Callable[[Node, list[Repeated], Tracing], Results | None]] = {
    Scan: _scan, Switch: _switch, While: _while, "custom_linear_solve": _linear_solve,
    "remat2": _checkpoint, "optimization_barrier": _barrier,
    **dict.fromkeys([*CUSTOM, HIJAX], _custom),
}  # fmt: skip
