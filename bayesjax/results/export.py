"""Export of draws to ArviZ.

xarray and netCDF accept fewer names than a model does, so some change on the way:

- `/` in the name of a site or a dimension becomes `.`: `school/mu` is exported as `school.mu`.
- A dimension named like a site, or `chain`, `draw` or `sample`, gains the suffix `_dim`.
- A dimension repeated within a site is numbered: `(school, school_2)`, with the same labels.
- A site named `chain` or `draw` gains a trailing underscore.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayesjax.runtime.errors import Error

_SAMPLE_DIMS = ("chain", "draw")


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Sequence[Any]],
    attrs: Mapping[str, str | int | float],
    counted: Mapping[str, np.ndarray] | None = None,
) -> Any:
    """An `xarray.DataTree` for ArviZ.

    `groups` maps ArviZ's group names to arrays by site, shaped `(chain, draw, ...)` except in
    `observed_data`. Empty groups are left out. `dims[site]` names the axes after chain and draw,
    from the left, and `coords[dim]` labels a dimension. An unnamed axis is `<site>_dim_<i>`.
    `attrs` go on the result and on each group. The arrays are shared, not copied. The log
    likelihood of a site keeps only the elements that are `counted`.

    Raises `Error` if shapes and labels disagree, or two sites would be exported under one name.
    """
    import xarray

    # Sampler statistics are not sites, even where a model has a site called `energy`.
    sites = _site_names(s for g, arrays in groups.items() if g != "sample_stats" for s in arrays)
    # ArviZ stacks chain and draw into a dimension called `sample`.
    reserved = {*_SAMPLE_DIMS, "sample", *sites.values()}
    axes = _Axes(dims, coords, reserved)
    stored = {key: _attribute(value) for key, value in attrs.items()}
    datasets = {}
    for group, arrays in groups.items():
        if group == "sample_stats":
            dataset = _dataset(group, arrays, _site_names(arrays), _Axes({}, {}, ()))
        else:
            dataset = _dataset(group, arrays, sites, axes)
        if group == "log_likelihood" and counted:
            dataset = _without_gaps(dataset, {sites[site]: kept for site, kept in counted.items()})
        if dataset.data_vars:
            datasets[group] = dataset.assign_attrs(stored)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=stored), **datasets})


def _without_gaps(dataset: Any, counted: Mapping[str, np.ndarray]) -> Any:
    """A vector keeps its dimension, with fewer labels, unless another site needs it whole. Any
    other site gets a dimension of its own, labelled by the flat indices of what is left."""
    import xarray

    arrays = {}
    for name, kept in counted.items():
        array, dims = dataset[name], dataset[name].dims[2:]
        others = [own for key, own in counted.items() if {*dims} & {*dataset[key].dims}]
        if kept.all():
            arrays[name] = array
        elif kept.any() and kept.ndim == 1 and all(np.array_equal(kept, own) for own in others):
            arrays[name] = array[..., kept]
        elif kept.any():
            coords = {dim: array[dim].values for dim in _SAMPLE_DIMS}
            coords[f"{name}_observation"] = np.flatnonzero(kept)
            arrays[name] = xarray.DataArray(array.values[:, :, kept], coords, list(coords))
    return xarray.Dataset(arrays)


def _site_names(sites: Iterable[str]) -> dict[str, str]:
    """The exported name of each site."""
    owners: dict[str, str] = {}
    for site in sites:
        name = f"{site}_" if site in _SAMPLE_DIMS else site.replace("/", ".")
        if owners.setdefault(name, site) != site:
            raise Error(
                f"The sites '{owners[name]}' and '{site}' would both be exported to ArviZ as "
                f"'{name}'. Rename one of them."
            )
    return {site: name for name, site in owners.items()}


class _Axes:
    """Gives each dimension an exported name of its own, the same in every group."""

    def __init__(
        self,
        dims: Mapping[str, Sequence[str | None]],
        coords: Mapping[str, Sequence[Any]],
        reserved: Collection[str],
    ) -> None:
        self._dims, self._coords = dims, coords
        # Names that need no change are claimed first, so that a changed one cannot take them.
        declared = {dim for names in dims.values() for dim in names if dim is not None}
        self._names = {(d, 1): d for d in declared if d not in reserved and "/" not in d}
        self._taken = {*reserved, *self._names.values()}

    def of(self, site: str, shape: Sequence[int]) -> dict[str, Any]:
        """The exported names of a site's own axes, in order, each with its labels."""
        declared = list(self._dims.get(site, ()))
        axes = {}
        for axis, size in enumerate(shape):
            dim = declared[axis] if axis < len(declared) else None
            if dim is None:
                dim = f"{site}_dim_{axis}"
            labels = _labels(self._coords[dim]) if dim in self._coords else np.arange(size)
            if len(labels) != size:
                raise Error(
                    f"The dimension '{dim}' has {len(labels)} labels, but length {size} in "
                    f"'{site}'."
                )
            axes[self._name(dim, declared[:axis].count(dim) + 1)] = labels
        return axes

    def _name(self, dim: str, occurrence: int) -> str:
        if (dim, occurrence) not in self._names:
            name = dim.replace("/", ".") + (f"_{occurrence}" if occurrence > 1 else "")
            while name in self._taken:
                name += "_dim"
            self._taken.add(name)
            self._names[dim, occurrence] = name
        return self._names[dim, occurrence]


def _dataset(
    group: str, arrays: Mapping[str, np.ndarray], names: Mapping[str, str], axes: _Axes
) -> Any:
    import xarray

    leading = () if group == "observed_data" else _SAMPLE_DIMS
    variables, coords, owners = {}, dict[str, Any](), dict[str, str]()
    for site, array in arrays.items():
        values = np.asarray(array)
        if values.ndim < len(leading):
            raise Error(f"'{site}' in {group} needs shape (chain, draw, ...), not {values.shape}.")
        labelled = {dim: np.arange(n) for dim, n in zip(leading, values.shape, strict=False)}
        labelled |= axes.of(site, values.shape[len(leading) :])
        for dim, labels in labelled.items():
            owner, size = owners.setdefault(dim, site), len(coords.setdefault(dim, labels))
            if size != len(labels):
                raise Error(
                    f"In {group}, the dimension '{dim}' has length {size} in '{owner}' but "
                    f"{len(labels)} in '{site}'."
                )
        variables[names[site]] = (tuple(labelled), values)
    return xarray.Dataset(variables, coords)


def _labels(given: Any) -> np.ndarray:
    """Labels that netCDF can store: numbers, times (in UTC if they had a zone), or else text."""
    import pandas as pd

    index = pd.Index(given, tupleize_cols=False)
    if index.dtype == object or isinstance(index, pd.CategoricalIndex | pd.MultiIndex):
        index = pd.Index(list(index), tupleize_cols=False)  # Infers the type of the values.
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    values = index.to_numpy()
    return values if values.dtype.kind in "biufmM" else np.array([str(v) for v in index], dtype=str)


def _attribute(value: object) -> object:
    """netCDF has no booleans or None, and no integers beyond 64 bits: those become text."""
    if isinstance(value, bool | np.bool_):
        return int(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**64 else str(value)
    return value if isinstance(value, float | np.number) else str(value)
