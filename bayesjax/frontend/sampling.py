"""Draw with NumPy the sites that nothing else reads, where their family has a sampler."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator

from bayesjax.families import exact_class, family_of
from bayesjax.runtime.errors import ModelError

# By class, the sampler and the attributes that it takes. A user's subclass may sample otherwise.
SAMPLERS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    cls: sampler
    for own in vars(dist).values()
    if isinstance(own, type) and (sampler := family_of(own).sampler)
    for cls in (own, exact_class(own))
}


class Leaf(NamedTuple):
    """A site that nothing else reads, so that it can be drawn last."""

    family: type
    parameters: Sequence[Any]  # nodes

    @np.errstate(all="ignore")
    def draw(self, name: str, rng: Generator, size: Any, parameters: Sequence[np.ndarray]) -> Any:
        try:
            return SAMPLERS[self.family][0](rng, size, *parameters)
        except ValueError as error:
            raise ModelError(
                f"Site '{name}' cannot be drawn: some draws give {self.family.__name__} an invalid "
                f"parameter ({error}). Keep it in range with a link function, such as `jnp.exp`."
            ) from None
