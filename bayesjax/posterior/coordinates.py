"""Put a target back into the coordinates in which stored chains ran."""

from __future__ import annotations

from typing import Any

import numpy as np

from bayesjax.compiler.reparameterisation import PseudoData
from bayesjax.posterior.reparameterised import reparameterised
from bayesjax.posterior.target import Target
from bayesjax.posterior.transported import TransportedTarget


def with_coordinates(target: Target, state: Any) -> Target | None:
    """`state` is a `Target.coordinates`. None if they are of other effects."""
    if not state:
        return target
    if isinstance(state, dict):
        return TransportedTarget.restored(target, state)
    data = PseudoData(*state)
    found = reparameterised(target, coupled=data.coupling.size > 0)
    suits = found and [*map(np.shape, found.data)] == [*map(np.shape, data)]
    return found.with_data(data) if found and suits else None
