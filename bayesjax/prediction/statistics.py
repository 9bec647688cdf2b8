"""Give a simulation of more rows the statistics of the training rows.

A model's NumPy or pandas code leaves only its results in the graph. So the graphs of the training
rows and of more rows are walked side by side. Data that have no axis over the rows, such as a mean
or a vector of knots, take their training values. Data that have one are restored if the training
values are an exact affine function of the recomputed ones, as after centring or scaling; the same
function then gives the values of the other rows. The caller checks the result.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bayesjax.frontend.simulation import Simulation
from bayesjax.graph.evaluate import value_of
from bayesjax.graph.nodes import Node, ancestors, is_key, owned
from bayesjax.prediction.probes import Alignment, close

_EXACT = 1e-9  # the residual of an identity, as a share of the range
_DEPENDENT = 1e-11  # the singular value of a column that repeats others, as a share of the largest
_CONDITION = 1e5  # Worse conditioned columns, such as a fine basis, approximate anything.
_MOST_COLUMNS = 200  # whose factorisation takes milliseconds


def _changed_data(
    old: list[Node], new: list[Node], align: Alignment
) -> Iterator[tuple[Node, Node, bool]]:
    """Each pair of corresponding data, and whether it differs. Data that JAX computes for each row
    are followed back to their inputs."""
    stack, seen = list(zip(old, new)), set()
    while stack:
        first, second = stack.pop()
        if second in seen or first.op != second.op or len(first.inputs) != len(second.inputs):
            continue
        seen.add(second)
        is_data = not (first.varies or second.varies or is_key(second.dtype))
        # Integers may be codes, so they are restored only where the model takes them for numbers.
        is_cast = second.op == "convert_element_type" and second.inputs[0].dtype.kind == "i"
        if is_data and (first.shape == second.shape or not second.inputs or is_cast):
            pair = align(value_of(first), value_of(second))
            if pair is not None and second.op != "literal":
                yield first, second, not close(*pair, _EXACT)
        else:
            stack.extend(zip(first.inputs, second.inputs))


def _affine(features: np.ndarray, targets: np.ndarray) -> np.ndarray | None:
    """The targets for all rows of the features, if those of the first rows determine them."""
    count = len(targets)
    if not np.isfinite(features[:count]).all() or not np.isfinite(targets).all():
        known = np.isfinite(features[:count]).all(axis=1) & np.isfinite(targets).all(axis=1)
        if known.sum() < 2:
            return None
        found = _affine(np.vstack([features[:count][known], features]), targets[known])
        return None if found is None else found[known.sum() :]
    spread = features[:count].std(axis=0)
    scaled = (features - features[:count].mean(axis=0)) / np.where(spread > 0, spread, 1)
    design = np.column_stack([np.ones(len(features)), scaled])
    weights, _, rank, singular = np.linalg.lstsq(design[:count], targets, _DEPENDENT)
    if singular[0] > _CONDITION * singular[rank - 1]:
        return None
    found, seen = design @ weights, np.unique(design[:count], axis=0)
    later = design[count:][np.isfinite(design[count:]).all(axis=1)]
    if len(seen) <= rank:  # Any function of so few values is affine.
        determined = len(np.unique(np.vstack([seen, later]), axis=0)) == len(seen)
    else:
        inside = later @ np.linalg.pinv(seen, _DEPENDENT) @ seen if rank < seen.shape[1] else later
        determined = np.allclose(inside, later)
    exact = all(close(a, b, _EXACT) for a, b in zip(targets.T, found[:count].T))
    return found if exact and determined else None


def _by_row(first: Node, second: Node, align: Alignment) -> tuple[int, Any, Any] | None:
    """For real data with one axis over the rows: that axis, and as matrices the training values of
    the first rows and the recomputed values of all."""
    axes = [axis for axis, (a, b) in enumerate(zip(first.shape, second.shape)) if a != b]
    if len(axes) != 1 or first.ndim != second.ndim or second.dtype.kind != "f":
        return None
    pair = align(value_of(first), value_of(second))
    assert pair is not None
    arrays = (np.moveaxis(array, axes[0], 0) for array in (pair[0], value_of(second)))
    training, recomputed = (array.reshape(len(array), -1) for array in arrays)
    return axes[0], training, recomputed


def _restored(training: np.ndarray, recomputed: np.ndarray, others: list[np.ndarray]) -> Any:
    """Each column from itself, or else, as for a square or an interaction, from all columns."""
    found = recomputed.copy()
    for index, column in enumerate(training.T):
        if close(column, recomputed[: len(column), index], _EXACT):
            continue
        mapped = _affine(recomputed[:, [index]], column[:, None])
        if mapped is None:
            features = np.hstack([other for other in others if len(other) == len(recomputed)])
            return _affine(features, training) if features.shape[1] <= _MOST_COLUMNS else None
        found[:, index] = mapped[:, 0]
    return found


def _replaced(simulation: Simulation, new: Mapping[Node, Node]) -> Simulation:
    parameters = {name: list(leaf.parameters) for name, leaf in simulation.drawable.items()}
    nodes, structure = jax.tree.flatten((simulation.sites, parameters, simulation.terms))
    rebuilt = dict(new)
    for node in ancestors(nodes, new.__contains__):
        if node not in rebuilt and any(child in rebuilt for child in node.inputs):
            rebuilt[node] = node.with_inputs([rebuilt.get(child, child) for child in node.inputs])
    sites, parameters, terms = jax.tree.unflatten(structure, [rebuilt.get(n, n) for n in nodes])
    sites = {name: sites[name] for name in simulation.sites}  # JAX has sorted them.
    drawable = {n: own._replace(parameters=parameters[n]) for n, own in simulation.drawable.items()}
    return simulation._replace(sites=sites, drawable=drawable, terms=terms)


@np.errstate(all="ignore")
def with_training_statistics(
    training: Simulation, simulation: Simulation, names: Collection[str], align: Alignment
) -> Simulation:
    """`simulation`, with what these sites compute from all rows restored as far as it can be."""
    old, new = (
        [node for name in names for node in own.sites[name].parameters]
        for own in (training, simulation)
    )
    pairs = list(_changed_data(old, new, align))
    rows = {second: found for first, second, _ in pairs if (found := _by_row(first, second, align))}
    replacements = {}
    for first, second, differs in pairs:
        if differs and first.shape == second.shape:
            replacements[second] = owned(value_of(first))
        elif differs and second in rows:
            axis, old_rows, all_rows = rows[second]
            found = _restored(old_rows, all_rows, [recomputed for *_, recomputed in rows.values()])
            if found is not None:
                shape = np.moveaxis(value_of(second), axis, 0).shape
                found = np.moveaxis(found.reshape(shape), 0, axis)
                replacements[second] = owned(found.astype(second.dtype))
    return _replaced(simulation, replacements)
