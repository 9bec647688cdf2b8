"""Export of draws to ArviZ.

xarray and netCDF accept fewer names than a model does, so some change on the way:

- `/` in the name of a site or a dimension becomes `.`: `school/mu` is exported as `school.mu`.
- A dimension named like a site, or `chain`, `draw` or `sample`, gains the suffix `_dim`.
- A dimension repeated within a site is numbered: `(school, school_2)`, with the same labels.
- A site named `chain` or `draw` gains a trailing underscore.
- Constant data named like one of their group's dimensions gain the suffix `_data`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from bayesjax.results.predictions import Predictions
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd, xarray

_SAMPLE_DIMS = ("chain", "draw")
_REPLICATED = ("posterior_predictive", "prior_predictive")
_PAIRED = ("log_likelihood", "observed_data", *_REPLICATED, "constant_data")  # element by element
_CONSTANT = {"constant_data": "observed_data", "predictions_constant_data": "predictions"}


def to_arviz(
    groups: Mapping[str, Mapping[str, np.ndarray]],
    dims: Mapping[str, Sequence[str | None]],
    coords: Mapping[str, Sequence[Any]],
    attrs: Mapping[str, object],
    counted: Mapping[str, np.ndarray] | None = None,
    masked: bool = True,
    unpaired: Collection[str] = (),
) -> Any:
    """An `xarray.DataTree` for ArviZ.

    `groups` maps ArviZ's group names to arrays by site, shaped `(chain, draw, ...)` except for
    data. Empty groups are left out. `dims[site]` names the axes after chain and draw, from the
    left, and `coords[dim]` labels a dimension; `predictions` may bring their own. An unnamed axis
    is `<site>_dim_<i>`. `attrs` go on the result and each group, as text. The arrays are shared,
    not copied. The log likelihood of a site keeps only its `counted` elements. Unless `masked`, so
    do its observations, its replicates and the constant data beside it. The groups of constant data
    that are `unpaired` share no dimension with a site.

    Raises `Error` if shapes and labels disagree, or two sites would be exported under one name.
    """
    by_site = {group: arrays for group, arrays in groups.items() if group not in _CONSTANT}
    # Sampler statistics are not sites, even where a model has a site called `energy`.
    sites = _site_names(s for g, arrays in by_site.items() if g != "sample_stats" for s in arrays)
    # ArviZ stacks chain and draw into a dimension called `sample`.
    reserved = {*_SAMPLE_DIMS, "sample", *sites.values()}
    axes, datasets = _Axes(dims, coords, reserved), {}
    for group, arrays in by_site.items():
        names, own = sites, axes
        if group == "sample_stats":
            names, own = _site_names(arrays), _Axes({}, {}, ())
        elif group == "predictions" and isinstance(arrays, Predictions):
            own = _Axes(arrays.dims, arrays.coords, reserved)
        datasets[group] = _dataset(group, arrays, names, own)
    for group in (group for group in _CONSTANT if groups.get(group)):
        owner = groups[_CONSTANT[group]]
        first = [sites[name] for name in getattr(owner, "observed", ()) if name in owner]
        beside = xarray.Dataset() if group in unpaired else datasets[_CONSTANT[group]]
        datasets[group] = _constants(groups[group], beside, [n for n in first if n in beside])
    if counted:
        cut = {g: datasets[g] for g in (_PAIRED[:1] if masked else _PAIRED) if g in datasets}
        datasets |= _without_gaps(cut, {sites[site]: kept for site, kept in counted.items()})
    for group in (group for group in _REPLICATED if group in datasets):
        datasets["observed_data"] = _typed_like(datasets["observed_data"], datasets[group])
    # netCDF has no integers beyond 64 bits, and a seed may be one.
    stored = {key: str(value) for key, value in attrs.items()}
    children = {group: own.assign_attrs(stored) for group, own in datasets.items() if own.data_vars}
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=stored), **children})


def _constants(arrays: Mapping[str, np.ndarray], sites: Any, first: Sequence[str]) -> Any:
    """Arguments, on the leading dimensions of one of these `sites` that has their lengths. The
    `first` sites are tried first, since there may be as many groups as rows. Real vectors along
    those dimensions come first, since `az.plot_lm` takes the first for its `x`."""
    variables, coords = {}, dict[str, Any]()
    for given, array in arrays.items():
        options = (_shared_dims(array.shape, sites, names) for names in (first, sites))
        name, rows = given.replace("/", "."), next((d for d in options if d is not None), [])
        own = [f"{name}_dim_{axis}" for axis in range(len(rows), array.ndim)]
        variables[name] = (*rows, *own), array
        coords |= {dim: sites[dim] for dim in rows}
        coords |= dict(zip(own, map(np.arange, array.shape[len(rows) :])))

    def rank(name: str) -> tuple[bool, ...]:
        dims, array = variables[name]
        return not (dims and dims[0] in sites.dims), len(dims) > 1, array.dtype.kind != "f"

    taken, named = {*coords, *_SAMPLE_DIMS, "sample"}, {}
    for name in sorted(variables, key=rank):
        free = name
        while free in taken or (free != name and free in variables):
            free += "_data"
        named[free] = variables[name]
    return xarray.Dataset(named, coords)


def _shared_dims(shape: Sequence[int], sites: Any, names: Iterable[str]) -> list[str] | None:
    """The dimensions of the first of these sites whose leading lengths are these, as far as both
    go, or None. If such sites label their rows differently, as for two frames, none is chosen."""
    axes = ([dim for dim in sites[name].dims if dim not in _SAMPLE_DIMS] for name in names)
    found = [
        dims[: len(shape)]
        for dims in axes
        if dims and shape and all(size == sites.sizes[dim] for size, dim in zip(shape, dims))
    ]
    if not found:
        return None
    labels = {dims[0]: sites.indexes[dims[0]] for dims in found}.values()
    named = [own for own in labels if not own.equals(pd.RangeIndex(len(own)))]
    return found[0] if all(own.equals(named[0]) for own in named) else []


def _without_gaps(datasets: Mapping[str, Any], counted: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """These groups, each with the same elements left out.

    A vector keeps its dimension, with fewer labels, unless another site needs it whole. Any other
    site gets a dimension of its own, labelled by the flat indices of what is left. Constant data
    follow, unless the sites on their dimensions disagree.
    """
    paired = {group: dict(dataset) for group, dataset in datasets.items()}
    constants = paired.get("constant_data", {})
    users = [
        (name, tuple(dim for dim in array.dims if dim not in _SAMPLE_DIMS))
        for arrays in paired.values()
        for name, array in arrays.items()
        if arrays is not constants
    ]
    for name, kept in counted.items():
        dims = max((own for user, own in users if user == name), key=len, default=())[: kept.ndim]
        if kept.all() or len(dims) < kept.ndim:
            continue
        others = [counted.get(other) for other, own in users if set(own).intersection(dims)]
        is_agreed = all(np.array_equal(kept, own) for own in others)
        labels = {f"{name}_observation": np.flatnonzero(kept)}
        index = {d: xarray.DataArray(i, labels) for d, i in zip(dims, np.argwhere(kept).T)}
        places = [(arrays, name) for arrays in paired.values() if name in arrays]
        if not kept.any():
            for arrays, _ in places:
                del arrays[name]
            continue
        for arrays, key in places + [(constants, key) for key in constants if is_agreed]:
            array = arrays[key]
            if tuple(map(array.sizes.get, dims)) != kept.shape:  # Observations may be broadcast.
                continue
            keeps_dim = is_agreed and kept.ndim == 1
            arrays[key] = (
                array.isel({dims[0]: kept}) if keeps_dim else array.isel(index).drop_vars(dims)
            )
    return {group: xarray.Dataset(arrays) for group, arrays in paired.items()}


@np.errstate(invalid="ignore")
def _typed_like(observed: Any, replicated: Any) -> Any:
    """ArviZ takes integers for discrete data, and anything else for continuous. So observations
    get the type of their replicates, whatever column they came in, if that loses nothing."""
    shared = [name for name in observed.data_vars if name in replicated]
    cast = {name: observed[name].astype(replicated[name].dtype) for name in shared}
    return observed.assign({n: a for n, a in cast.items() if (a == observed[n]).all()})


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
