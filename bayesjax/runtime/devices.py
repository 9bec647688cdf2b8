"""Where a posterior's data live, and how work is spread over several devices."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from bayesjax.runtime.errors import Error

_AXIS = "devices"


def describe(device: Any) -> Any:
    """The user's `device` option as plain values, which a pickle can hold."""
    if device is None or isinstance(device, str):
        return device
    devices = list(device) if isinstance(device, list | tuple) else [device]
    if not devices or not all(isinstance(one, jax.Device) for one in devices):
        raise Error(
            "`device` must be a platform such as 'gpu' or 'gpu:1', a JAX device, or a list of "
            f"those devices, not {device!r}."
        )
    return [(one.platform, one.id) for one in devices]


def _find(device: Any) -> list[Any]:
    if isinstance(device, str):
        platform, _, index = device.partition(":")
        return [jax.local_devices(backend=platform)[int(index or 0)]]
    return [{one.id: one for one in jax.devices(platform)}[number] for platform, number in device]


@dataclass(frozen=True)
class Placement:
    """With several `devices`, either the `rows` are sharded, or every device has them all."""

    devices: tuple[Any, ...] = ()  # none for JAX's default
    rows: bool = False
    single: bool = False  # whether the rows are held and computed in float32

    @classmethod
    def of(cls, device: Any, rows: bool, single: bool) -> Placement:
        """From a `describe`d device. Sharded rows use every device of every process by default."""
        try:
            devices = (jax.devices() if rows else []) if device is None else _find(device)
        except (RuntimeError, LookupError, ValueError):
            found = ", ".join(f"{one.platform}:{i}" for i, one in enumerate(jax.local_devices()))
            raise Error(
                f"There is no device {device!r} here. JAX has: {found}. For an NVIDIA GPU, install "
                "JAX's CUDA build, as the extra `cuda` does."
            ) from None
        placement = cls(tuple(dict.fromkeys(devices)), rows and len(devices) > 1, single)
        if placement.spans_hosts and not rows:
            raise Error("Only rows can be spread over several processes. Pass shard='rows'.")
        if placement.spans_hosts and single:
            raise Error(
                "precision='float32' is checked against all the rows, so needs one process."
            )
        return placement

    @property
    def accelerated(self) -> bool:
        return (self.devices[0].platform if self.devices else jax.default_backend()) != "cpu"

    @property
    def spans_hosts(self) -> bool:
        return len({one.process_index for one in self.devices}) > 1

    @property
    def replicas(self) -> int:
        """The number of devices that can each take chains or data sets of their own."""
        return 1 if self.rows else max(len(self.devices), 1)

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (_AXIS,))

    def put(self, arrays: Any) -> Any:
        """A copy on each device. Arrays that are sharded already stay as they are."""
        where = NamedSharding(self._mesh, jax.P()) if len(self.devices) > 1 else None
        where = where or next(iter(self.devices), None)
        with jax.enable_x64():
            homes = jax.tree.map(lambda a: a.sharding if is_sharded(a) else where, arrays)
            return jax.device_put(arrays, homes if self.rows else where)

    def gathered(self, numbers: Any) -> np.ndarray:
        """A row of these numbers from each process."""
        if not self.spans_hosts:
            return np.array([numbers])
        from jax.experimental.multihost_utils import process_allgather

        with jax.enable_x64():
            return process_allgather(np.array(numbers))

    def padded(self, count: int) -> int:
        """How many rows each process must hold, if this one has `count`."""
        own = sum(one.process_index == jax.process_index() for one in self.devices)
        local = own if self.rows else 1
        return -(-int(self.gathered(count).max()) // local) * local

    def shard(self, array: np.ndarray, axis: int) -> Any:
        """This process's rows, as its part of an array whose `axis` runs over all the devices."""
        sharding = NamedSharding(self._mesh, jax.P(*[None] * axis, _AXIS))
        with jax.enable_x64():
            return jax.make_array_from_process_local_data(sharding, array)

    def spread(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Share out the leading axis of a function's first argument and of its results."""
        return function if self.replicas == 1 else _Spread(function, self._mesh)


ANYWHERE = Placement()


def is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.sharding.is_fully_replicated


@dataclass(frozen=True)
class _Spread:
    function: Callable[..., Any]
    mesh: Mesh
    __name__ = "spread"

    def __call__(self, rows: Any, *shared: Any) -> Any:
        own, everywhere = jax.P(_AXIS), [jax.P()] * len(shared)
        return jax.shard_map(
            self.function,
            mesh=self.mesh,
            in_specs=(own, *everywhere),
            out_specs=own,
            check_vma=False,
        )(rows, *shared)
