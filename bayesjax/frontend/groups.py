"""The categories that new data add to the fitted ones, and the room that a model needs for them."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from numpyro.primitives import Messenger

from bayesjax.frontend import containers, copies, matching, terms
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.claims import Columns, Place
from bayesjax.frontend.control_flow import Message

_SHORTEST = 4  # letters, below which any name is one slip away from many others


class Added(NamedTuple):
    """The categories of a column.

    Attributes:
        fitted: Those of the training data.
        categories: Those, and then the new ones.
        names: The new ones that this column has rows for.
        is_stated: Whether the order of the new ones is the user's.
    """

    fitted: list[Any]
    categories: list[Any]
    names: list[Any]
    is_stated: bool


def _listings(arguments: Arguments, training: Arguments, count: int) -> Iterator[list[Any]]:
    """The columns and indexes that had `count` entries at the fit, as a table of groups has."""
    old = training.columns | training.leaves
    for name, leaf in (arguments.columns | arguments.leaves).items():
        shape = copies.shape_of(leaf) or ()
        if (copies.shape_of(old.get(name)) or ())[:1] == (count,) < shape[:1]:
            if containers.is_pandas(leaf):
                yield leaf.index.tolist()
            if len(shape) == 1:
                yield copies.values(leaf).tolist()


def added_categories(
    arguments: Arguments, training: Arguments, columns: Columns
) -> dict[str, Added]:
    """For each categorical training column that must gain some. Columns with the same categories,
    such as the home and the away team, gain the same ones, and so keep one code for each name.

    They come in the order of any list of categories or table that starts with the fitted ones.
    Otherwise they are sorted, so that the order of the rows changes nothing.
    """
    pools, found = defaultdict(list), dict[str, Added]()
    for name, labels in columns.categories.items():
        pools[tuple(labels)].append(name)
    for key, members in pools.items():
        fitted, given = list(key), {name: arguments.columns.get(name) for name in members}
        names = {n: matching.unseen(n, x, fitted) for n, x in given.items() if x is not None}
        if not (new := {label: None for own in names.values() for label in own}):
            continue
        series = (containers.as_series(own) for own in given.values())
        coded = (own for own in series if own is not None and containers.is_categorical(own))
        declared = map(containers.declared_categories, coded)
        orders = [*_listings(arguments, training, len(fitted)), *filter(None, declared)]
        stated = [
            own
            for own in orders
            if own[: len(fitted)] == fitted and len(set(own)) == len(own) and new.keys() <= set(own)
        ]
        if not stated and _are_codes(fitted, new):
            stated = [list(range(int(max(new)) + 1))]
        labels = stated[0] if stated else fitted + sorted(new, key=_alphabetical)
        found |= {n: Added(fitted, labels, names.get(n, []), bool(stated)) for n in members}
    return found


def _are_codes(fitted: list[Any], new: Collection[Any]) -> bool:
    """Whether the categories are 0, 1, 2, ..., and the new ones are later integers. Those must then
    be their own codes too."""
    is_counted = containers.are_numeric(fitted) and fitted == list(range(len(fitted)))
    return is_counted and containers.is_numbers([*new]) and all(x > 0 and not x % 1 for x in new)


def _alphabetical(label: Any) -> tuple[Any, ...]:
    return (0, label) if containers.is_numbers([label]) else (1, str(label))


def _folded(name: str) -> str:
    """Without its case, accents, spaces and punctuation."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold())) or name


def _slips(name: str) -> set[str]:
    """Two names share one of these if they differ by a letter that is added, dropped, changed or
    moved."""
    folded = _folded(name)
    places = range(len(folded)) if len(folded) >= _SHORTEST and folded.isalpha() else ()
    return {folded, *(folded[:i] + folded[i + 1 :] for i in places)}


def misspelt(names: Sequence[Any], fitted: Sequence[Any]) -> dict[Any, Any]:
    """The fitted name that each new one looks like a slip for, if any. Names that are as close to
    each other, as `ward A` and `ward B` are, follow a scheme, and prove nothing."""
    slips = {label: _slips(str(label)) for label in fitted}
    counts = Counter(slip for own in slips.values() for slip in own)
    near = {slip: label for label, own in slips.items() for slip in own}
    same = Counter(_folded(str(label)) for label in fitted)
    exact = {_folded(str(label)): label for label in fitted}
    found = {}
    for name in names:
        if same[_folded(str(name))] == 1:
            found[name] = exact[_folded(str(name))]
            continue
        for label in (near[slip] for slip in sorted(_slips(str(name))) if slip in near):
            if all(counts[slip] == 1 for slip in slips[label]):
                found[name] = label
    return found


class Groups(Messenger):
    """The new groups of one prediction, and the `sizes` that they need of the axes of sites.

    As a handler it gives those sizes to the `plates`, and to the `forced` sites. That is for a
    model whose number of groups is written into it.
    """

    def __init__(
        self,
        added: Mapping[str, Added],
        sizes: Mapping[Place, int] | None = None,
        forced: Sequence[Place] = (),
        plates: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__()
        self.added, self.sizes, self.forced, self.plates = added, sizes or {}, forced, plates or {}
        self._shares: dict[str, float] = {}

    def __enter__(self) -> None:
        self._shares.clear()
        super().__enter__()

    def __eq__(self, other: object) -> bool:
        fields = "added", "sizes", "forced", "plates"
        return isinstance(other, Groups) and all(vars(self)[f] == vars(other)[f] for f in fields)

    def widened(self, name: str, leaf: Any) -> Any:
        """A frame or column whose categories include the new ones. Its codes stay."""
        if (frame := containers.as_frame(leaf)) is not None:
            has_groups = any(key.startswith(f"{name}[") for key in self.added)
            return containers.map_columns(self.widened, name, frame) if has_groups else leaf
        is_widened = name in self.added and containers.is_categorical(containers.as_series(leaf))
        return matching.with_categories(leaf, self.added[name].categories) if is_widened else leaf

    def short(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Place]:
        """The axes that lack room, where the sites have these shapes."""
        return [
            (site, axis)
            for (site, axis), size in self.sizes.items()
            if site in shapes and shapes[site][axis : axis + 1] < (size,)
        ]

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "plate" and msg["args"][0] < self.plates.get(msg["name"], 0):
            self._shares[msg["name"]] = msg["args"][0] / self.plates[msg["name"]]
            msg["args"] = self.plates[msg["name"]], None
            msg["value"] = jnp.arange(self.plates[msg["name"]])
        # A plate that finds more indices than its size takes them for a subsample, and scales.
        for frame in msg["cond_indep_stack"] if msg["type"] == "sample" else ():
            if frame.name in self._shares and msg["scale"] is not None:
                msg["scale"] = msg["scale"] / self._shares[frame.name]
        axes = [axis for site, axis in self.forced if site == msg.get("name")]
        if msg["type"] == "sample" and axes:
            base, _, event_dims = terms.unwrap(msg["fn"])
            shape = list(own := msg["fn"].shape(msg["kwargs"]["sample_shape"]))
            for axis in axes:
                shape[axis] = max(shape[axis], self.sizes[msg["name"], axis])
            if tuple(shape) != own:
                batch = shape[: len(shape) - base.event_dim]
                msg["fn"] = base.expand(batch).to_event(event_dims)
                msg["kwargs"]["sample_shape"] = ()
