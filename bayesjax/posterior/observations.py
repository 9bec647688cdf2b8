"""The observations that cross-validation leaves out, and their log likelihoods, a block at a time.

They are numbered site by site. Masked and imputed elements are none. Sites share their numbers
where they describe one observation between them: under masks that do not overlap, as for censored
and uncensored rows, or where one reads what the other observes in that row.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesjax.compiler import holdout
from bayesjax.compiler.lowering import cost
from bayesjax.core.findings import listed
from bayesjax.frontend.sites import Role, Term, element_name
from bayesjax.graph.capture import apply
from bayesjax.graph.evaluate import evaluate, value_of
from bayesjax.graph.nodes import Node, compact, owned, varying
from bayesjax.graph.program import frontier
from bayesjax.graph.rows import NotRowWise, Rows
from bayesjax.posterior import series
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.draws import at_draws
from bayesjax.posterior.experiments import Experiments
from bayesjax.runtime.errors import Error, ModelError, suggestion

_BLOCK = 2**21, 2**25  # values: 16 MB, or up to 256 MB where each block repeats much work
_TRIED = 4  # draws at which to see what varies


def _within(flags: np.ndarray, term: Term, shape: tuple[int, ...]) -> np.ndarray:
    """Whether any element of each observation has its flag."""
    if term.value is not None and np.ndim(flags) > term.elements.ndim:
        flags = flags.any(axis=tuple(range(term.elements.ndim - flags.ndim, 0)))
    flags = np.broadcast_to(flags, term.elements.shape)
    return flags.any(axis=tuple(range(len(shape), flags.ndim)))


def _counted(term: Term, node: Node, points: list[dict[Node, Any]]) -> np.ndarray:
    if term.is_factor:  # Its padding is zero.
        counted = np.any([evaluate([node], point)[0] != 0 for point in points], axis=0)
    else:
        counted = np.full(node.shape, term.elements.varies or bool(term.conditions))
    for own in (term.mask, term.scale):
        if own is not None and not own.varies:
            counted = counted & _within(value_of(own) != 0, term, node.shape)
    if term.value is not None and term.value.varies and not term.is_factor:
        first, *others = (evaluate([term.value], point)[0] for point in points)
        if (fixed := np.all([first == other for other in others], axis=0)).any():
            return counted & _within(fixed, term, node.shape)
        # Residuals hold data, and the two sides of a soft constraint do not.
        return counted & any(data.size >= first.size > 1 for data in frontier([term.value]))
    return counted


def observations(model: BoundModel, positions: np.ndarray) -> dict[str, np.ndarray]:
    """For each site of `compilation.pointwise`, which of its elements are real observations.
    `positions` are draws."""
    rows = positions.reshape(math.prod(positions.shape[:-1]), -1)
    points = [model.layout.point(rows[i]) for i in np.linspace(0, len(rows) - 1, _TRIED, dtype=int)]
    nodes = model.compilation.pointwise()
    return {
        t.name: _counted(t, nodes[t.name], points) for t in model.trace.terms if t.name in nodes
    }


def shared_discrete(name: str) -> ModelError:
    return ModelError(
        f"The observations of '{name}' share a discrete site that is summed out, so they have no "
        "log likelihoods of their own. If each subject has its own such site, make a subject's "
        "observations one event, with `.to_event(1)`."
    )


@dataclass(frozen=True)
class Part:
    """Sites with the same observations. `elements` are the flat indices of those."""

    sites: tuple[str, ...]
    shape: tuple[int, ...]
    elements: np.ndarray


def unlabelled_priors(model: BoundModel, purpose: str) -> list[str]:
    """The factors without a label, if none reads more data than parameters. One that does may hold
    observations, and is refused."""
    terms = [term for term in model.trace.terms if term.role is Role.UNLABELLED]
    for term in terms:
        unknowns = sum(node.size for node in varying([term.elements]) if not node.inputs)
        data = (compact(value_of(node)).size for node in frontier([term.elements]))
        if max(data, default=0) > unknowns:
            raise ModelError(
                f"{purpose} depends on whether the factor '{term.name}' holds observations. Say "
                f"so with bj.model(fn, factors={{'{term.name}': 'likelihood'}}), or else 'prior'."
            )
    return [term.name for term in terms]


def _chosen_terms(model: BoundModel, sites: Collection[str] | None) -> dict[str, Term]:
    model.require_all_rows("Cross-validation")
    terms = {term.name: term for term in model.trace.terms if term.role is Role.LIKELIHOOD}
    if not (terms and terms.keys() >= set(sites or ())):
        model.require_roles("Cross-validation")
    for name in (name for name in sites or () if name not in terms):
        raise Error(f"{name!r} is not an observed site. {suggestion(name, terms)}")
    return {name: term for name, term in terms.items() if sites is None or name in sites}


def _parts(counted: Mapping[str, np.ndarray], links: list[series.Link]) -> list[Part]:
    # Only some links are known, so one ties all the sites of its shape.
    tied = {
        shape
        for site, index, reader, at in links
        if site != reader and reader in counted
        if (shape := counted[site].shape) == counted[reader].shape
        if index[: len(shape)] == at[: len(shape)]
    }
    found: list[tuple[list[str], np.ndarray]] = []
    for name, own in counted.items():
        for sites, theirs in found if own.size > 1 else ():
            if own.shape == theirs.shape and (own.shape in tied or not (own & theirs).any()):
                sites.append(name)
                theirs |= own
                break
        else:
            found.append(([name], np.array(own)))
    return [Part(tuple(sites), own.shape, np.flatnonzero(own)) for sites, own in found if own.any()]


def _rows_first(*arrays: Any, axis: int) -> Any:
    return jnp.moveaxis(jnp.atleast_1d(sum(arrays[1:], arrays[0])), axis, 0)


def _taken(array: Any, rows: Any) -> Any:
    return array[rows]


def _subset(node: Node, rows: np.ndarray) -> Node:
    try:
        return Rows([node]).take(rows)[0]
    except NotRowWise:
        return apply(_taken, node, owned(rows))


class Observations:
    """Those of the `sites`, by default all. `positions` are draws of the model."""

    def __init__(
        self, model: BoundModel, positions: np.ndarray, sites: Collection[str] | None
    ) -> None:
        self.model, self._terms = model, _chosen_terms(model, sites)
        self.unlabelled = [] if sites else unlabelled_priors(model, "Cross-validation")
        self._nodes, known = model.compilation.pointwise(), observations(model, positions)
        for name in (name for name in self._terms if name not in known):
            raise shared_discrete(name)
        counted = {name: known[name] for name in self._terms}
        for name, term in self._terms.items():
            if term.value is not None and holdout.is_joint(term) and not term.value.varies:
                counted[name] = np.ones(term.value.shape, bool)
        self._require_rows(counted)
        self._links = [link for link in series.links(model) if link.site in self._terms]
        self._counted, self.parts = counted, _parts(counted, self._links)
        self._starts = np.cumsum([0, *(part.elements.size for part in self.parts)])
        self.size = int(self._starts[-1])
        if self.size < 2:
            raise ModelError(
                f"Cross-validation needs several observations, and {model.name} has {self.size}."
            )

    def _require_rows(self, counted: Mapping[str, np.ndarray]) -> None:
        """Refuse a site that lumps its rows together, unless it is one of many that a loop made."""
        single = [self._terms[name] for name, own in counted.items() if own.size == own.sum() == 1]
        for term in single if len(single) < 3 else ():
            is_vector = term.value is not None and term.value.size > 1
            if not term.elements.ndim if term.is_factor else is_vector:
                remedy = "Give `factor` a term for each row, without summing them"
                if not term.is_factor:
                    remedy = "Only a `MultivariateNormal` with no mask can be taken apart"
                raise ModelError(
                    f"Site '{term.name}' has one log likelihood for all its data, so no row can be "
                    f"left out. {remedy}. To score the other sites alone, name them in `sites`."
                )

    def locate(self, number: int) -> tuple[Part, int]:
        """The part, and the flat index in its sites."""
        which = int(np.searchsorted(self._starts, number, side="right")) - 1
        return self.parts[which], int(self.parts[which].elements[number - self._starts[which]])

    def _number(self, site: str, index: tuple[int, ...]) -> int | None:
        for part, start in zip(self.parts, self._starts):
            if site in part.sites and len(index) >= len(part.shape):
                flat = np.ravel_multi_index(index[: len(part.shape)], part.shape, mode="clip")
                place = int(np.searchsorted(part.elements, flat))
                return start + place if flat in part.elements[place : place + 1] else None
        return None

    def require_apart(self, groups: np.ndarray | None = None) -> None:
        """Refuse observations that others read, unless those are of the same group."""
        for link in self._links:
            source, reader = self._number(*link[:2]), self._number(*link[2:])
            if source is None or source == reader or (reader is None and link.site == link.reader):
                continue
            if groups is None or reader is None or groups[source] != groups[reader]:
                first, second = (
                    site + f"[{', '.join(map(str, index))}]" * bool(index)
                    for site, index in (link[:2], link[2:])
                )
                raise ModelError(
                    f"The likelihood of '{second}' reads the observation '{first}', as in a "
                    "series, so that cannot be left out by itself. Fit the earlier rows, and score "
                    "the later ones with `fit.log_likelihood`; or leave out whole series, with "
                    "`bj.kfold(posterior, groups=...)`."
                )

    def by_observation(self, name: str, array: np.ndarray) -> np.ndarray:
        """From a value for each row of the data; or else for each observation, or for each element
        or row of every site."""
        experiments = Experiments(self.model)
        columns = [
            own for own in experiments.names if experiments.columns[own].shape[:1] == array.shape
        ]
        if not columns and array.shape == (self.size,):
            return array
        rows, pieces = experiments.rows(columns, self._counted), []
        for part in self.parts:
            if rows.keys() >= set(part.sites):
                own = np.max([np.where(self._counted[s], rows[s], 0) for s in part.sites], axis=0)
                pieces.append(array[own.ravel()[part.elements]])
            elif array.shape in (part.shape, part.shape[:1]) and array.ndim:
                own = array.reshape(array.shape + (1,) * (len(part.shape) - array.ndim))
                pieces.append(np.broadcast_to(own, part.shape).ravel()[part.elements])
            else:
                raise Error(
                    f"`{name}` has shape {array.shape}, and the observations of "
                    f"{listed(part.sites)} have {part.shape}. Give a value for each of their rows, "
                    "or name only the other `sites`."
                )
        return np.concatenate(pieces)

    def values(self) -> np.ndarray | None:
        """What was observed, if each observation is one number."""
        pieces = []
        for part in self.parts:
            arrays = [self.model.observed.get(site) for site in part.sites]
            if arrays[0] is None or arrays[0].shape != part.shape:
                return None
            pieces.append(arrays[0].ravel()[part.elements])
        return np.concatenate(pieces)

    def kept(self, left_out: np.ndarray) -> dict[str, np.ndarray]:
        """The mask of each site, without the observations that have these numbers."""
        found: dict[str, np.ndarray] = {}
        for part, own in self._by_part(left_out):
            flags = np.ones(part.shape, bool)
            flags.flat[own] = False
            # The term of an imputed element is its prior, and stays.
            found |= {site: flags | ~self._counted[site] for site in part.sites}
        return found

    def _by_part(self, numbers: np.ndarray) -> Iterator[tuple[Part, np.ndarray]]:
        """Flat indices, from numbers in ascending order."""
        pieces = np.split(numbers, np.searchsorted(numbers, self._starts[1:-1]))
        for part, start, own in zip(self.parts, self._starts, pieces):
            yield part, part.elements[own - start]

    def _by_rows(self, part: Part, flat: np.ndarray, kept: holdout.Kept) -> tuple[Node, Any, Any]:
        """The log likelihoods with their longest axis first; and for each of these elements, its
        row and its flat place in that."""
        shape = part.shape or (1,)
        nodes = [
            holdout.conditionals(term, kept.get(term.name, np.ones(shape, bool)))
            if self._nodes[term.name].shape != part.shape
            else self._nodes[term.name]
            for term in map(self._terms.__getitem__, part.sites)
        ]
        if len(nodes) > 1:
            flags = (owned(self._counted[site]) for site in part.sites)
            nodes = [apply(jnp.where, own, node, 0.0) for own, node in zip(flags, nodes)]
        axis = int(np.argmax(shape))
        after = math.prod(shape[axis + 1 :])
        before, rows, rest = np.unravel_index(flat, (math.prod(shape[:axis]), shape[axis], after))
        return apply(_rows_first, *nodes, axis=axis), rows, before * after + rest

    def node(self, number: int, kept: holdout.Kept) -> Node:
        """The log likelihood of one observation."""
        part, flat = self.locate(number)
        whole, rows, places = self._by_rows(part, np.array([flat]), kept)
        return apply(_taken, apply(jnp.ravel, _subset(whole, rows)), owned(places))

    def blocks(
        self, positions: np.ndarray, numbers: np.ndarray, kept: holdout.Kept
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """The log likelihoods of the observations with these ascending numbers, given those that
        are kept. Each block is some places among the numbers, a matrix with a row for each draw,
        and its column for each place."""
        count, done = math.prod(positions.shape[:2]), 0
        variables = self.model.variables_at(positions)
        for part, flat in self._by_part(numbers):
            if not flat.size:
                continue
            whole, rows, places = self._by_rows(part, flat, kept)
            distinct, rows = np.unique(rows, return_inverse=True)
            width, repeated = whole.size // whole.shape[0], cost([_subset(whole, rows[:1])])[0]
            length = max(int(np.clip(repeated * count, *_BLOCK)) // (count * width), 1)
            # Few lengths, so that folds of unequal sizes share their code.
            unit = 1 << max(len(distinct).bit_length() - 3, 0)
            length = min(length, -(-len(distinct) // unit) * unit)
            order = np.argsort(rows, kind="stable")
            edges = np.searchsorted(rows[order], np.arange(length, len(distinct), length))
            for first, own in zip(range(0, len(distinct), length), np.split(order, edges)):
                node = _subset(whole, distinct.take(first + np.arange(length), mode="clip"))
                given = {n: variables[n] for n in varying([node]) if n in variables} or variables
                matrix = at_draws({"": node}, given, "Ask for fewer draws.")[""].reshape(count, -1)
                yield done + own, matrix, (rows[own] - first) * width + places[own]
            done += flat.size

    def logs(self, positions: np.ndarray, number: int, kept: holdout.Kept) -> np.ndarray:
        """Those of one observation, by (chain, draw)."""
        ((_, matrix, columns),) = self.blocks(positions, np.array([number]), kept)
        return matrix[:, columns[0]].reshape(positions.shape[:2])

    def at_walls(self, positions: np.ndarray) -> np.ndarray:
        """The numbers of the observations that bound a parameter, as the largest bounds the top of
        a uniform. Without them the posterior reaches where no draw can be."""
        rows = positions.reshape(-1, self.model.layout.size)
        rows, found = rows[:: 1 + len(rows) // 100], set()
        for name, term in self._terms.items():
            for margin in (own for own in term.margins if own.shape == term.elements.shape):
                gaps = (evaluate([margin], self.model.layout.point(row))[0] for row in rows)
                least, places = np.array([(gap.min(), gap.argmin()) for gap in gaps]).T
                if least.min() < least.std():
                    indices = zip(*np.unravel_index(np.unique(places).astype(int), margin.shape))
                    found |= {self._number(name, index) for index in indices}
        return np.array(sorted(number for number in found if number is not None), int)

    def name(self, number: int) -> str:
        part, flat = self.locate(number)
        site, axes = part.sites[0], self.model.labels.get(part.sites[0], [])
        return element_name(site, part.shape, flat, {site: axes[: len(part.shape)]})
