"""A model before it is bound to data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from bayesjax.frontend.sites import Trace
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import ModelError


@dataclass(frozen=True)
class Definition:
    """A model function and its options. `start`, if given, is a pytree whose leaves are the
    initial values of the latent sites, in order. `priors` lists changes to the priors of sites."""

    function: Callable[..., Any]
    optimize: bool = True
    coords: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    dims: Mapping[str, Sequence[str]] = field(default_factory=dict)
    factors: Mapping[str, str] = field(default_factory=dict)
    start: Any = None
    priors: Sequence[tuple[str, Sequence[str]]] = ()
    precision: str = "float64"
    device: Any = None  # as `devices.describe` gives it
    shard: str | None = None
    periodic: bool = True  # whether the coordinate of an angle goes round its circle

    @property
    def placement(self) -> Placement:
        return Placement.of(self.device, self.shard == "rows", self.precision == "float32")

    def named_axes(self, trace: Trace) -> dict[str, list[str | None]]:
        """The dimension along each axis of each site: the user's `dims`, or else its plates."""
        coords, dims = self.coords, {k: list(v) for k, v in trace.plates.items()}
        shapes = trace.shapes
        for site, names in self.dims.items():
            if site not in shapes or len(names) != len(shapes[site]):
                found = f"has shape {shapes[site]}" if site in shapes else "is not in the model"
                raise ModelError(f"`dims` names the axes {list(names)} of '{site}', which {found}.")
            dims[site] = list(names)
        for site, axes in dims.items():
            for name, size in zip(axes, shapes[site]):
                if name is not None and name in coords and len(coords[name]) != size:
                    raise ModelError(
                        f"`coords` has {len(coords[name])} labels for '{name}', but site '{site}' "
                        f"has {size} elements along it."
                    )
        return dims
