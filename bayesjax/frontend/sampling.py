"""NumPy's samplers, for the families that JAX draws by rejection.

JAX takes seconds to compile those loops, and runs them 10 to 30 times more slowly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro.distributions as dist
from numpy.random import Generator

from bayesjax.errors import ModelError

_TINY = np.finfo(float).tiny  # keeps what has underflowed inside its support
_LARGEST_RATE = 1e18  # of a count that 64 bits hold


def _student(rng: Generator, size: Any, df: Any, loc: Any, scale: Any) -> Any:
    return loc + scale * rng.standard_t(df, size)


def _gamma(rng: Generator, size: Any, concentration: Any, rate: Any) -> Any:
    return rng.gamma(concentration, 1 / rate, size) + _TINY


def _beta(rng: Generator, size: Any, first: Any, second: Any) -> Any:
    return rng.beta(first + _TINY, second + _TINY, size).clip(_TINY, 1 - 2**-53)


def _poisson(rng: Generator, size: Any, rate: Any) -> Any:
    return rng.poisson(np.minimum(rate, _LARGEST_RATE), size)


def _binomial(rng: Generator, size: Any, count: Any, probs: Any) -> Any:
    return rng.binomial(count.astype(np.int64), probs, size)


def _gamma_poisson(rng: Generator, size: Any, *gamma: Any) -> Any:
    return _poisson(rng, size, _gamma(rng, size, *gamma))


def _beta_binomial(rng: Generator, size: Any, count: Any, *beta: Any) -> Any:
    return _binomial(rng, size, count, _beta(rng, size, *beta))


_GAMMA, _BETA = ("concentration", "rate"), ("concentration1", "concentration0")
_NEGATIVE_BINOMIALS = (
    dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialLogits,
    dist.NegativeBinomialProbs,
)  # fmt: skip
# By class, the sampler and the attributes that it takes. A subclass may sample otherwise.
SAMPLERS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    dist.StudentT: (_student, ("df", "loc", "scale")),
    dist.Gamma: (_gamma, _GAMMA),
    dist.Poisson: (_poisson, ("rate",)),
    dist.BetaBinomial: (_beta_binomial, ("total_count", *_BETA)),
    **dict.fromkeys([dist.Beta, dist.BetaProportion], (_beta, _BETA)),
    **dict.fromkeys(
        [dist.BinomialLogits, dist.BinomialProbs], (_binomial, ("total_count", "probs"))
    ),
    **dict.fromkeys(_NEGATIVE_BINOMIALS, (_gamma_poisson, _GAMMA)),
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
