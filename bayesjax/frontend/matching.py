"""Match new data with the training data: columns and keys by name, categories by label."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from bayesjax.frontend import containers, copies
from bayesjax.frontend.containers import as_frame, as_series, is_categorical, is_pandas
from bayesjax.runtime.errors import DataError, warn
from bayesjax.runtime.lazy import pd


class NewCategory(DataError):
    """New data have a category that the training data did not."""


def keys_like(new: Any, old: Any) -> Any:
    """Nested dictionaries with their keys in the training order, since models loop over them."""
    if type(new) in (list, tuple) and type(old) is type(new) and len(new) == len(old):
        nested = any(isinstance(item, dict) for item in new[:1] + new[-1:])
        return type(new)(map(keys_like, new, old)) if nested else new
    order: Any = frame.columns if (frame := as_frame(old)) is not None else old
    if type(new) is not dict or not isinstance(order, dict | list):
        return new
    keys = [*(key for key in order if key in new), *(key for key in new if key not in order)]
    inner = old if isinstance(old, dict) else {}
    return {key: keys_like(new[key], inner.get(key)) for key in keys}


def matched(known: Mapping[str, Any], name: str, new: Any) -> Any:
    """A leaf of the new arguments, given the training leaves and columns by their names."""
    old = known.get(name)
    if is_pandas(new) and is_pandas(old):
        new = _matched_index(new, old)
    if (frame := as_frame(new)) is not None:
        return _matched_frame(known, name, frame)
    if (table := as_frame(old)) is not None and is_pandas(new):  # one row, as `df.iloc[0]` is
        return new[table.columns] if set(table.columns) <= set(new.index) else new
    if (fields := _fields(old)) and set(fields) <= set(_fields(new)):
        return new[fields]
    if containers.is_xarray(new) and containers.is_xarray(old):
        return _matched_xarray(name, new, old)
    return new if old is None or new is None else _matched_column(name, new, old, old)


def _matched_index(new: Any, old: Any) -> Any:
    """A model may read the codes of a categorical index, so its levels get the training codes.
    Other labels follow those."""
    count = old.index.nlevels
    types = [old.index.get_level_values(level).dtype for level in range(count)]
    if new.index.nlevels != count or not any(isinstance(t, pd.CategoricalDtype) for t in types):
        return new
    levels = [new.index.get_level_values(level) for level in range(count)]
    for level, (own, dtype) in enumerate(zip(levels, types)):
        if isinstance(dtype, pd.CategoricalDtype):
            labels = dtype.categories.tolist()
            labels += own[~own.isin(labels)].dropna().unique().tolist()
            levels[level] = pd.CategoricalIndex(own.tolist(), labels, dtype.ordered, name=own.name)
    return new.set_axis(pd.MultiIndex.from_arrays(levels) if count > 1 else levels[0])


def _fields(leaf: Any) -> list[str]:
    """The columns of a structured array. Anything else has none."""
    return list(leaf.dtype.names or ()) if isinstance(leaf, np.ndarray) else []


def _matched_frame(known: Mapping[str, Any], name: str, frame: nw.DataFrame[Any]) -> Any:
    if (old := as_frame(known.get(name))) is not None:
        if absent := _absent_dummies(frame, old):
            zeros = {key: np.zeros(len(frame), dtype) for key, dtype in absent.items()}
            frame = frame.with_columns(copies.column_for(frame, *pair) for pair in zeros.items())
        places = {column: place for place, column in enumerate(frame.columns)}
        kept = [places[column] for column in old.columns if column in places]
        if not places:
            raise DataError(
                f"`{name}` has no columns, but was fitted with {listed(old.columns)}. Pass those; "
                "zeros will do for a response."
            )
        if not kept:
            raise DataError(
                f"`{name}` has the columns {listed(frame.columns)}, but was fitted with "
                f"{listed(old.columns)}. Rename them, or pass an array to match them by position."
            )
        if len(kept) < len(places):
            _check_dummies(name, frame, old)
        frame = frame[:, kept] if kept != list(range(len(places))) else frame

    def matched_column(key: str, own: Any) -> Any:
        return _matched_column(key, own, known[key], own) if key in known else own

    return containers.map_columns(matched_column, name, frame)


def _flags(frame: nw.DataFrame[Any], keys: Iterable[Any]) -> dict[str, np.ndarray]:
    """Those of these columns that hold only zeros and ones."""
    columns = {key: frame.get_column(key) for key in keys if isinstance(key, str)}
    arrays = {
        key: own.to_numpy()
        for key, own in columns.items()
        if (own.dtype == nw.Boolean or own.dtype.is_numeric()) and not own.null_count()
    }
    return {key: a.astype(bool) for key, a in arrays.items() if np.all((a == 0) | (a == 1))}


def _prefixes(key: str) -> list[str]:
    """What may stand before the category in the name of a dummy column, longest first."""
    return [key[: place + 1] for place, letter in enumerate(key) if letter == "_"][::-1]


def _absent_dummies(new: nw.DataFrame[Any], old: nw.DataFrame[Any]) -> dict[str, Any]:
    """The types of the dummy columns that `pd.get_dummies` leaves out of new rows which lack their
    categories. They are surely zero, since each row has its one in another column of the set."""
    given, found = set(new.columns), dict[str, Any]()
    lacked = [key for key in old.columns if key not in given and isinstance(key, str)]
    for prefix in dict.fromkeys(prefix for key in lacked for prefix in _prefixes(key)):
        keys = [[k for k in own.columns if str(k).startswith(prefix)] for own in (new, old)]
        if not (now := _flags(new, keys[0])) or np.any(np.sum([*now.values()], axis=0) != 1):
            continue
        before = _flags(old, keys[1])
        if len(before) == len(keys[1]) and np.sum([*before.values()], axis=0).max() == 1:
            found |= {k: old.get_column(k).to_numpy().dtype for k in before if k not in given}
    return found


def _check_dummies(name: str, new: nw.DataFrame[Any], old: nw.DataFrame[Any]) -> None:
    """Refuse to drop the dummy column of a new category, whose rows would pass for the baseline.
    Where the fit had a baseline, the column may be that one's, and is if it sorts first."""
    fitted, given = set(old.columns), set(new.columns)
    names = [key for key in old.columns if isinstance(key, str)]
    for key, rows in _flags(new, [key for key in new.columns if key not in fitted]).items():
        prefixes = _prefixes(key)
        sets = [[k for k in names if k.startswith(prefix)] for prefix in prefixes]
        sets = sets or [[k for k in names if "_" not in k]]
        siblings = next(filter(None, (_flags(old, own) for own in sets if rows.any())), {})
        totals, present = np.sum([*siblings.values()], axis=0), _flags(new, given & {*siblings})
        if not siblings or totals.max() > 1 or any(own[rows].any() for own in present.values()):
            continue
        text = f"`{name}` has the dummy column {key!r}, and the fit has no coefficient for it."
        if totals.all() and len(siblings) > 1:
            raise DataError(f"{text} Drop those rows, or fit again with that column.")
        if prefixes and key > min(siblings):
            warn(f"{text} Its rows are predicted as the baseline; if it is that, drop the column.")


def lacking(new: Any, old: Any) -> list[Any]:
    """The columns that one frame lacks of another's."""
    if (before := as_frame(old)) is None or (now := as_frame(new)) is None:
        return []
    present = set(now.columns)
    return [column for column in before.columns if column not in present]


def completed(known: Mapping[str, Any], name: str, new: Any) -> Any:
    """A new frame, with one of its training values throughout each column that it lacks."""
    if not (columns := lacking(new, known.get(name))):
        return new
    old, frame = nw.from_native(known[name]), nw.from_native(new)
    for key in columns:
        column = old.get_column(key).drop_nulls()
        # A zero could pass for no column at all.
        row = np.argmax(np.abs(column.to_numpy())) if column.dtype.is_numeric() else 0
        rows = column[np.full(len(frame), row)].to_numpy()
        frame = frame.with_columns(copies.column_for(frame, key, rows))
    return frame[:, [frame.columns.index(column) for column in old.columns]].to_native()


def listed(names: Sequence[Any]) -> str:
    """The first few names, for a message."""
    return ", ".join(map(repr, names[:6])) + (", ..." if len(names) > 6 else "")


def _matched_xarray(name: str, new: Any, old: Any) -> Any:
    """The first dimension holds the rows, and the labels along the others name columns."""
    if set(new.dims) != set(old.dims):
        return new
    new = new.transpose(*old.dims)
    for dim in (dim for dim in old.dims[1:] if dim in old.indexes and dim in new.indexes):
        before, now = old.indexes[dim], new.indexes[dim]
        if set(before) == set(now):
            new = new.sel({dim: before})
        elif before.dtype.kind == "O" and not now[: len(before)].equals(before):
            raise DataError(
                f"`{name}` has the labels {listed(list(now))} along '{dim}', but was fitted with "
                f"{listed(list(before))}. Select those."
            )
    return new


def _matched_column(name: str, new: Any, old: Any, container: Any) -> Any:
    """The new column with the categories or the unit of time of the old one. Categories come in the
    library of `container`."""
    before, now = as_series(old), as_series(new)
    if before is not None and is_categorical(before):
        return _recoded(name, new, before, container)
    if now is not None and is_categorical(now):
        return _decoded(name, now, old)
    if now is not None and before is not None and hasattr(now.dtype, "time_unit"):
        return _in_unit(name, new, now, before.dtype)
    if isinstance(new, np.ndarray) and new.dtype.kind in "mM":
        dates = containers.values(name, old)
        if dates is not None and dates.dtype.kind == new.dtype.kind and dates.dtype != new.dtype:
            _require_same_times(name, new, cast := new.astype(dates.dtype))
            return cast
    return new


def _in_unit(name: str, new: Any, column: nw.Series[Any], dtype: Any) -> Any:
    """Dates in the training unit and time zone, since a model may take them for counts of it."""
    if column.dtype == dtype or not dtype.is_temporal():
        return new
    if bool(getattr(dtype, "time_zone", None)) != bool(getattr(column.dtype, "time_zone", None)):
        raise DataError(
            f"`{name}` has the type {column.dtype}, but was fitted with {dtype}. Give both a time "
            "zone, or neither."
        )
    if dtype == nw.Date and is_pandas(column.to_native()):
        return new
    cast = column.cast(dtype)
    _require_same_times(name, column.to_numpy(), cast.to_numpy())
    return containers.in_container(new, cast)


def _require_same_times(name: str, given: np.ndarray, cast: np.ndarray) -> None:
    if not np.array_equal(given, cast, equal_nan=True):
        raise DataError(
            f"`{name}` holds times that are finer than the {cast.dtype} of the training data. "
            "Round them, or fit again in the finer unit."
        )


def _decoded(name: str, column: nw.Series[Any], old: Any) -> Any:
    """The labels of a categorical column, where the training data had no categories."""
    labels, native = containers.categories(column), column.to_native()
    numbers = containers.values(name, old)
    if numbers is not None and numbers.dtype.kind in "iuf" and not containers.are_numeric(labels):
        raise DataError(
            f"`{name}` has categories such as {labels[0]!r}, but was fitted with numbers, so "
            "nothing says which number each one is. Code them as the training data were coded."
        )
    plain = nw.new_series(column.name, column.to_list(), backend=column.implementation).to_native()
    return plain.set_axis(native.index) if is_pandas(native) else plain


def _coded(name: str, new: Any, labels: list[Any]) -> tuple[np.ndarray | None, list[Any]]:
    """The codes of some labels, and those that have none. Numbers for other kinds of label are
    codes already; if any is not that of a fitted category, they pass as they are, with None."""
    column = as_series(new)
    given = np.array(new if column is None else column.to_list(), object)
    codes = pd.Index(labels, tupleize_cols=False).get_indexer(given.ravel()).reshape(given.shape)
    others = list(dict.fromkeys(given[(codes < 0) & ~pd.isna(given)].tolist()))
    if is_categorical(column) or not containers.is_numbers(others):
        return codes, others
    if containers.are_numeric(labels):
        is_coded = labels == list(range(len(labels))) and any(x < 0 or x % 1 for x in others)
        return (None, []) if is_coded else (codes, others)
    _require_no_digits(name, others, labels)
    if set(others) <= set(range(len(labels))) and np.all(codes < 0) and not pd.isna(given).any():
        return given.astype(int), []
    return None, []


def _require_no_digits(name: str, numbers: list[Any], labels: list[Any]) -> None:
    """Identifiers that were text at the fit come back from a CSV file as numbers."""
    digits = {int(own): own for own in labels if isinstance(own, str) and own.isdecimal()}
    for number in (x for x in numbers if x in digits):
        if labels.index(digits[number]) != number:
            raise DataError(
                f"`{name}` has the number {number}, which could be the code of a category or the "
                f"category {digits[number]!r}. Pass the labels as text, as the fit had them."
            )


def unseen(name: str, new: Any, labels: list[Any]) -> list[Any]:
    """The labels in a new column that are not among these."""
    return _coded(name, new, labels)[1]


def _recoded(name: str, new: Any, old: nw.Series[Any], container: Any) -> Any:
    labels = containers.categories(old)
    codes, others = _coded(name, new, labels)
    if codes is None:
        return new
    if others:
        raise NewCategory(
            f"`{name}` has the category {others[0]!r}, which the training data did not."
        )
    if codes.ndim != 1:
        return codes[()]
    dtype, like = getattr(old.to_native(), "dtype", None), as_series(container)
    return _in_place_of(new, container, _categorical(codes, labels, dtype, like))


def with_categories(column: Any, labels: list[Any], code: int | None = None) -> Any:
    """A categorical column with these categories, which start with its own. It keeps its codes,
    unless all its rows are to have one `code`."""
    own: Any = as_series(column)
    codes = containers.codes(own, labels) if code is None else np.full(len(own), code)
    old: Any = getattr(own.to_native(), "dtype", None)
    dtype = type(old)(labels, old.ordered) if hasattr(old, "ordered") else None
    return _in_place_of(column, column, _categorical(codes, labels, dtype, own))


def _in_place_of(column: Any, container: Any, coded: Any) -> Any:
    if is_pandas(coded) and is_pandas(column):
        coded = coded.set_axis(column.index).rename(column.name)
    return containers.in_container(container, nw.from_native(coded, series_only=True))


def _categorical(codes: np.ndarray, labels: list[Any], dtype: Any, like: Any) -> Any:
    """A native column in the library of `like`, of this `dtype` if that is the library's own."""
    library = nw.get_native_namespace(like)
    if like.implementation.is_pandas():
        dtype = dtype if hasattr(dtype, "ordered") else library.CategoricalDtype(labels)
        return library.Series(library.Categorical.from_codes(codes, dtype=dtype), name=like.name)
    if like.implementation.is_pyarrow():
        indices = library.array(codes, mask=codes < 0)
        return library.chunked_array([library.DictionaryArray.from_arrays(indices, labels)])
    given = [labels[code] if code >= 0 else None for code in codes]
    if not containers.is_instance(
        dtype, "polars", "DataType"
    ):  # Its categories can only be strings.
        dtype = library.Enum(labels) if containers.is_labels(labels) else None
    return library.Series(like.name, given, dtype)
