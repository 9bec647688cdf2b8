"""New groups, given by their names.

Their categories follow the fitted ones, and so have codes of their own. What remains is to find the
sites that they index, to see that those have a population to draw from, and to make the model give
them room. From then on the groups are a larger size like any other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bayesjax.compiler.latent import is_pooled
from bayesjax.compiler.passes import attempt
from bayesjax.frontend import containers, matching
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.claims import Place
from bayesjax.frontend.groups import Added, Groups, added_categories, misspelt
from bayesjax.posterior.bound import BoundModel
from bayesjax.prediction import tables
from bayesjax.prediction.changes import NEW, OLD, Change, is_integer
from bayesjax.prediction.omissions import completed
from bayesjax.prediction.probes import broadcast, differing
from bayesjax.prediction.tables import Named
from bayesjax.prediction.training import GROUPS, Training, named
from bayesjax.runtime.errors import DataError, Error, ModelError, warn

type Shapes = dict[str, tuple[int, ...]]

_REFIT = (
    "Check its spelling, drop those rows, or fit again with it among the categories, which needs "
    "no rows."
)


def _subject(column: str, added: Added) -> str:
    first, *others = added.names
    more = f" (and {len(others)} more)" if others else ""
    return f"`{column}` has the category {first!r}{more}, which the training data did not"


def _refusal(column: str, added: Added, reason: str, remedy: str = _REFIT) -> DataError:
    near = misspelt(added.names[:1], added.fitted)
    guess = "".join(f" Did you mean {label!r}?" for label in near.values())
    return matching.NewCategory(f"{_subject(column, added)}, and {reason}.{guess} {remedy}")


@contextlib.contextmanager
def naming_groups(added: Mapping[str, Added]) -> Iterator[None]:
    """Say of any other failure that there were new groups."""
    try:
        yield
    except Error as error:
        subjects = [_subject(column, own) for column, own in added.items() if own.names]
        if not subjects or isinstance(error, matching.NewCategory):
            raise
        kind = ModelError if isinstance(error, ModelError) else DataError
        raise kind(f"{error} Note that {subjects[0]}.") from error


def matched(model: BoundModel, given: Arguments) -> tuple[Arguments, dict[str, Added]]:
    """New arguments coded like the training ones, and the categories that this adds to those."""
    with contextlib.suppress(matching.NewCategory):
        return given.coded_like(model.arguments), {}
    added = added_categories(given, model.arguments, model.labels.columns)
    return given.coded_like(model.arguments.mapped(Groups(added).widened)), added


def with_groups(
    model: BoundModel, training: Training, given: Arguments, added: Mapping[str, Added]
) -> Named:
    """The `completed` arguments, with room for the new groups, and with those under `GROUPS`."""
    groups = Groups(added)
    arguments = completed(training, named(given) | {GROUPS: groups})
    return _Search(model, training, tables.map_leaves(groups.widened, arguments)).arguments()


class _Search:
    def __init__(self, model: BoundModel, training: Training, arguments: Named) -> None:
        self._model, self._training, self._given = model, training, arguments
        self._added: Mapping[str, Added] = arguments[GROUPS].added
        self._named = {column: own for column, own in self._added.items() if own.names}
        self._fitted = {name: value.shape for name, value in training.points[0].items()}
        self._places = [
            (s, axis) for s, shape in self._fitted.items() for axis in range(len(shape))
        ]
        self._error: Exception | None = None

    def _size(self, place: Place) -> int:
        return self._fitted[place[0]][place[1]]

    def _indexed(self, column: str) -> list[Place]:
        return [p for p in self._places if column in self._model.labels.meanings[p].groups]

    def _shapes(self, arguments: Named) -> Shapes | None:
        """Of the sites, for the training rows and the new ones together if the model allows it."""
        change = Change(self._training, arguments)
        for own in [change.laid_out(OLD, NEW), arguments] if change.spans else [arguments]:
            try:
                return self._training.probe(own, latents={}, observed={}).shapes
            except Exception as error:  # The model's own code may raise anything.
                self._error = error
        return None

    def arguments(self) -> Named:
        sizes: dict[Place, int] = {}
        for column, added in self._named.items():
            codes = self._model.labels.columns.codes[column]
            if any(np.array_equal(codes, y) for y in self._training.observed.values()):
                raise _refusal(column, added, "the model observes that column")
            codes_of = {label: code for code, label in enumerate(added.categories)}
            size = 1 + max(codes_of[name] for name in added.names)
            for place in self._indexed(column):
                self._require_population(column, place)
                sizes[place] = max(size, sizes.get(place, 0))
        arguments, shapes = self._with_room(Groups(self._added, sizes))
        change, drawn = Change(self._training, arguments), set()
        for column in self._named:
            grown = self._grown(column, shapes)
            sizes |= {(site, axis): shapes[site][axis] for site, axis in grown}
            for place in grown:
                self._require_population(column, place)
            if places := self._indexed(column) + grown:
                self._require_order(column, places, change)
                drawn.add(column)
            elif not self._is_listing(column) and self._is_read(column):
                reason = "the model does not use that column to pick an effect from a population"
                raise _refusal(column, self._added[column], reason)
        self._warn_of_slips(drawn)
        added = {n: a if n in drawn else a._replace(names=[]) for n, a in self._added.items()}
        found = arguments[GROUPS]
        return arguments | {GROUPS: Groups(added, sizes, found.forced, found.plates)}

    def _with_room(self, groups: Groups) -> tuple[Named, Shapes]:
        """The arguments as they are, if the model counts its groups itself; or with a larger count
        among them; or with the sizes forced on the model."""

        def lacking(shapes: Shapes | None) -> set[Place | None]:
            return {None, *groups.sizes} if shapes is None else {*groups.short(shapes)}

        arguments = self._given | {GROUPS: groups}
        shapes = self._shapes(arguments)
        needed = sorted({(self._size(place), size) for place, size in groups.sizes.items()})
        counts = {n: int(leaf) for n, leaf in self._training.leaves.items() if is_integer(leaf)}
        for name, size in [(n, new) for old, new in needed for n in counts if counts[n] == old]:
            if lacking(shapes):
                trial = self._with_count(arguments, name, size)
                if lacking(found := self._shapes(trial)) < lacking(shapes):
                    arguments, shapes = trial, found
        if forced := [place for place in groups.sizes if place in lacking(shapes)]:
            plates = {self._training.trace.plates[s][a]: groups.sizes[s, a] for s, a in forced}
            named_plates = {plate: size for plate, size in plates.items() if plate}
            arguments = arguments | {
                GROUPS: Groups(self._added, groups.sizes, forced, named_plates)
            }
            shapes = self._shapes(arguments)
        if shapes is None:
            raise DataError(
                f"{str(self._error).rstrip('.')}. If that is about the number of groups, take it "
                "from the column or from an argument, and append an entry for each new group to "
                "any array that has one for each group."
            ) from self._error
        for site, _ in groups.short(shapes):
            raise DataError(
                f"Site '{site}' is one joint draw for all its groups, and cannot gain another. Fit "
                "again with the new groups among the categories; they need no rows."
            )
        return arguments, shapes

    def _with_count(self, arguments: Named, name: str, size: int) -> Named:
        """A count that has always had its default becomes an argument."""
        whole = {name: size} | arguments if name in self._training.parameters else arguments
        return tables.map_leaves(lambda own, leaf: size if own == name else leaf, whole)

    def _grown(self, column: str, shapes: Shapes) -> list[Place]:
        """The other axes that follow the number of a column's categories, as where the model
        indexes by only some of its rows, or has an effect for each category but the first."""
        added, meanings = self._added[column], self._model.labels.meanings
        count, more = len(added.fitted), len(added.categories) - len(added.fitted)
        return [
            (site, axis)
            for site, axis in self._places
            if self._size((site, axis)) in (count - 1, count) and not meanings[site, axis].groups
            if len(shapes.get(site, ())) > axis and not meanings[site, axis].rows
            if 0 < shapes[site][axis] - self._size((site, axis)) <= more
        ]

    def _require_population(self, column: str, place: Place) -> None:
        model, site = self._model, place[0]
        if site in model.effects:
            return
        if not attempt("search for a population", lambda: is_pooled(model.trace, site), []):
            reason = (
                f"site '{site}' has no population to draw it from, since its prior has no unknown "
                "location or scale"
            )
            raise _refusal(column, self._added[column], reason)

    def _require_order(self, column: str, places: list[Place], change: Change) -> None:
        """Refuse to choose the places of new groups where those matter."""
        added, meanings = self._added[column], self._model.labels.meanings
        if added.is_stated:
            return
        walks = {
            t.name for t in self._training.trace.terms if t.distribution == "GaussianRandomWalk"
        }
        walks |= {latent.name for latent in self._training.trace.latents if latent.scanned}
        steps = [s for s, axis in places if s in walks or not meanings[s, axis].is_looked_up]
        lengths = {name: (tables.shape_of(change.old[name]) or ()) for name in change.extended}
        arrays = [name for name, shape in lengths.items() if len(added.fitted) in shape]
        if steps:
            reason = f"its place among the groups matters to site '{steps[0]}'"
        elif arrays and len(added.categories) > len(added.fitted) + 1:
            reason = f"nothing says which of the new entries of `{arrays[0]}` is its own"
        else:
            return
        remedy = "Pass a column whose categories are the fitted ones and then the new, in order."
        raise _refusal(column, added, reason, remedy)

    def _is_listing(self, column: str) -> bool:
        """Whether a column only names the entries of a table, for the groups of another."""
        added, codes = self._added[column], self._model.labels.columns.codes[column]
        has_peer = sum(own.categories is added.categories for own in self._added.values()) > 1
        return has_peer and np.array_equal(codes, np.arange(len(added.fitted)))

    def _is_read(self, column: str) -> bool:
        """Whether the training rows change if they all have a new category."""
        training, added = self._training, self._added[column]

        def relabelled(name: str, leaf: Any) -> Any:
            if (frame := containers.as_frame(leaf)) is not None:
                return containers.map_columns(relabelled, name, frame)
            code = len(added.fitted)
            return (
                matching.with_categories(leaf, added.categories, code) if name == column else leaf
            )

        before = training.reference(training.arguments)
        try:
            after = training.probe(tables.map_leaves(relabelled, training.arguments))
        except Exception:  # The model's own code may raise anything.
            return True
        names = list(before.simulation.outputs)
        return bool(differing(before.values(names), after.values(names), broadcast))

    def _warn_of_slips(self, columns: set[str]) -> None:
        sentences = [
            f"`{column}` has {name!r}, which is predicted as a new group. Did you mean {label!r}?"
            for column, added in self._named.items()
            if column in columns
            for name, label in misspelt(added.names, added.fitted).items()
        ]
        warn(*sentences[:3])
