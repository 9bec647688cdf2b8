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
from bayesjax.runtime.lazy import pd, xarray

_SAMPLE_DIMS = ("chain", "draw")
_PAIRED = ("log_likelihood", "observed_data", "posterior_predictive")  # element by element


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Sequence[Any]],
    attrs: Mapping[str, object],
    counted: Mapping[str, np.ndarray] | None = None,
    masked: bool = True,
) -> Any:
    """An `xarray.DataTree` for ArviZ.

    `groups` maps ArviZ's group names to arrays by site, shaped `(chain, draw, ...)` except in
    `observed_data`. Empty groups are left out. `dims[site]` names the axes after chain and draw,
    from the left, and `coords[dim]` labels a dimension. An unnamed axis is `<site>_dim_<i>`.
    `attrs` go on the result and each group, as text. The arrays are shared, not copied. The
    log likelihood of a site keeps only its `counted` elements. Unless `masked`, so do its
    observations and predictions.

    Raises `Error` if shapes and labels disagree, or two sites would be exported under one name.
    """
    # Sampler statistics are not sites, even where a model has a site called `energy`.
    sites = _site_names(s for g, arrays in groups.items() if g != "sample_stats" for s in arrays)
    # ArviZ stacks chain and draw into a dimension called `sample`.
    reserved = {*_SAMPLE_DIMS, "sample", *sites.values()}
    axes = _Axes(dims, coords, reserved)
    datasets = {
        group: _dataset(group, arrays, _site_names(arrays), _Axes({}, {}, ()))
        if group == "sample_stats"
        else _dataset(group, arrays, sites, axes)
        for group, arrays in groups.items()
    }
    if counted:
        cut = {g: datasets[g] for g in (_PAIRED[:1] if masked else _PAIRED) if g in datasets}
        datasets |= _without_gaps(cut, {sites[site]: kept for site, kept in counted.items()})
    # netCDF has no integers beyond 64 bits, and a seed may be one.
    stored = {key: str(value) for key, value in attrs.items()}
    children = {group: own.assign_attrs(stored) for group, own in datasets.items() if own.data_vars}
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=stored), **children})


def _without_gaps(datasets: Mapping[str, Any], counted: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """These groups, each with the same elements left out.

    A vector keeps its dimension, with fewer labels, unless another site needs it whole. Any other
    site gets a dimension of its own, labelled by the flat indices of what is left.
    """
    paired = {group: dict(dataset) for group, dataset in datasets.items()}
    users = [(name, set(array.dims)) for own in paired.values() for name, array in own.items()]
    for name, kept in counted.items():
        if kept.all():
            continue
        dims = datasets["log_likelihood"][name].dims[2:]
        others = [counted.get(other) for other, own in users if own.intersection(dims)]
        keeps_dim = kept.ndim == 1 and all(np.array_equal(kept, own) for own in others)
        labels = {f"{name}_observation": np.flatnonzero(kept)}
        index = {d: xarray.DataArray(i, labels) for d, i in zip(dims, np.argwhere(kept).T)}
        for arrays in (own for own in paired.values() if name in own):
            array = arrays[name]
            if not kept.any():
                del arrays[name]
            elif tuple(map(array.sizes.get, dims)) == kept.shape:  # Observations may be broadcast.
                arrays[name] = (
                    array.isel({dims[0]: kept}) if keeps_dim else array.isel(index).drop_vars(dims)
                )
    return {group: xarray.Dataset(arrays) for group, arrays in paired.items()}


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
    index = pd.Index(given, tupleize_cols=False)
    if index.dtype == object or isinstance(index, pd.CategoricalIndex | pd.MultiIndex):
        index = pd.Index(list(index), tupleize_cols=False)  # Infers the type of the values.
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    values = index.to_numpy()
    return values if values.dtype.kind in "biufmM" else np.array([str(v) for v in index], dtype=str)
