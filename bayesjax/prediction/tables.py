"""Compare, cut and join a model's arguments, each in the container that the model expects."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import narwhals as nw
import numpy as np

from bayesjax.frontend import containers
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.containers import as_frame, as_table, is_labels
from bayesjax.frontend.copies import shape_of, take, values
from bayesjax.runtime.lazy import xarray

type Named = dict[str, Any]  # arguments, by the names of their parameters


def map_leaves(function: Callable[[str, Any], Any], named: Named) -> Named:
    return dict(Arguments((), named, ()).mapped(function).kwargs)


def leaves(named: Named) -> Named:
    """The arrays and settings inside some arguments, by the names that messages give them."""
    return Arguments((), named, ()).leaves


def column_names(leaf: Any) -> list[Any]:
    """Those of a frame. Anything else has none."""
    return [] if (frame := as_frame(leaf)) is None else frame.columns


def are_frames(*leaves: Any) -> bool:
    return all(map(column_names, leaves))


def select(leaf: Any, names: Sequence[Any]) -> Any:
    """Some columns of a frame."""
    frame = nw.from_native(leaf)
    return frame[:, [frame.columns.index(name) for name in names]].to_native()


def with_column(leaf: Any, key: Any, column: Any) -> Any:
    """A frame with this column of its own library, paired with its rows by position."""
    series = nw.from_native(column, series_only=True).alias(key)
    return nw.from_native(leaf).with_columns(series).to_native()


def with_columns(named: Named, changed: Mapping[str, Any]) -> Named:
    """Some arguments, with other native columns in place of those that `changed` names."""

    def replaced(name: str, leaf: Any) -> Any:
        if (frame := as_frame(leaf)) is not None:
            return containers.map_columns(replaced, name, frame)
        if name in changed and containers.is_pandas(leaf):
            return changed[name].set_axis(leaf.index)
        return changed.get(name, leaf)

    return map_leaves(replaced, named)


def columns(name: str, leaf: Any, without: Collection[str] = ()) -> Named:
    """A frame's columns, or else the leaf itself, by name."""
    return {key: column for key, column in all_columns({name: leaf}).items() if key not in without}


def all_columns(named: Named) -> Named:
    """The `leaves`, with each frame taken apart."""
    return Arguments((), named, ()).columns


def equal(first: Any, second: Any) -> bool:
    """Whether two leaves hold the same values, counting missing values as equal."""
    if first is second:
        return True
    if shape_of(first) != shape_of(second):
        return False
    if are_frames(first, second):
        left, right = columns("", first), columns("", second)
        return left.keys() == right.keys() and all(equal(left[c], right[c]) for c in left)
    if containers.is_sparse(first) and containers.is_sparse(second):
        return not (first != second).nnz
    try:
        old, new = values(first), values(second)
        return bool(np.all((old == new) | ((old != old) & (new != new))))
    except (TypeError, ValueError):  # such as random keys, or pandas' NA
        return hasattr(first, "equals") and first.equals(second)


def is_constant(leaf: Any) -> bool:
    """Whether an array has several elements, all equal."""
    array = values(leaf).ravel()
    return array.size > 1 and equal(array[:-1], array[1:])


def has_equal_rows(leaf: Any) -> bool:
    """Whether an array has several rows, all equal. The first two usually settle it."""
    pairs = [(slice(1), slice(1, 2)), (slice(-1), slice(1, None))]
    return all(equal(take(leaf, {0: first}), take(leaf, {0: second})) for first, second in pairs)


def is_relabelled(old: Any, new: Any) -> bool:
    """Whether a column or an index that names the rows of `old` has other names in `new`. Distinct
    numbers count as names if they have only changed places."""
    pairs = list(zip(columns("", old).values(), columns("", new).values()))
    if containers.is_pandas(old) and containers.is_pandas(new):
        pairs.append((old.index, new.index))
    for first, second in ((values(a).tolist(), values(b).tolist()) for a, b in pairs):
        names_rows = np.ndim(first) == 1 and len(set(first)) == len(first)
        if names_rows and first != second and (is_labels(first) or set(first) == set(second)):
            return True
    return False


def _stacked(parts: Sequence[Any]) -> Any:
    """The rows of frames or columns one after another; None if their types do not mix."""
    tables = [as_table(part) for part in parts]
    if any(t is None for t in tables) or len({(type(t), t.implementation) for t in tables}) > 1:
        return None
    is_frame = isinstance(tables[0], nw.DataFrame)
    frames = [table if is_frame else table.alias("column").to_frame() for table in tables]
    types = [frame.schema.dtypes() for frame in frames]
    for place, own in enumerate(zip(*types)):
        if len(set(map(type, own))) > 1:
            if not all(dtype.is_numeric() or dtype == nw.Boolean for dtype in own):
                return None
            frames = [frame.with_columns(nw.nth(place).cast(nw.Float64)) for frame in frames]
    joined = nw.concat(frames)
    # Repeated row numbers would upset pandas' alignment. Any other index may be data.
    index = nw.maybe_get_index(joined)
    if index is not None and index.dtype.kind == "i" and index.has_duplicates:
        joined = nw.maybe_reset_index(joined)
    if is_frame:
        return joined.to_native()
    return containers.in_container(parts[0], joined["column"].alias(tables[0].name))


def join(parts: Sequence[Any], axes: Collection[int], like: Any) -> Any:
    """The parts one after another along these axes, in a container like `like`. Where there are
    several axes, or the parts differ along others, zeros fill the rest."""
    shapes = np.array([shape_of(part) or (0,) for part in parts])
    if set(axes) == {0} and (shapes[:, 1:] == shape_of(like)[1:]).all():  # type: ignore[index]
        if (stacked := _stacked(parts)) is not None:
            return stacked
        if all(type(part) is list for part in parts):
            return [item for part in parts for item in part]
        if all(map(containers.is_sparse, parts)):
            from scipy import sparse

            return sparse.vstack(parts, getattr(like, "format", None))
        if all(map(containers.is_xarray, parts)):
            return xarray.concat(parts, parts[0].dims[0])
    arrays = [values(containers.to_array("", part)) for part in parts]
    along = np.isin(np.arange(shapes.shape[1]), list(axes))
    shape = np.where(along, shapes.sum(axis=0), np.maximum(shapes.max(axis=0), shape_of(like) or 0))
    joined, corner = np.zeros(shape, np.result_type(*arrays)), np.zeros_like(shape)
    for array in arrays:
        joined[tuple(map(slice, corner, corner + array.shape))] = array
        corner += along * array.shape
    if isinstance(like, jax.Array):
        with jax.enable_x64():
            return jax.device_put(joined)
    return joined
