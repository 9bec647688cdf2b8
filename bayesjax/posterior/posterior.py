"""The posterior that users hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from bayesjax.core.pickling import Stored, recipe
from bayesjax.frontend.layout import nudged
from bayesjax.optimize.newton import hessian_products
from bayesjax.posterior.marginal import reopened
from bayesjax.posterior.target import ModelTarget, SiteTarget
from bayesjax.runtime.errors import Error
from bayesjax.runtime.execution import call, serial_blas
from bayesjax.runtime.memory import require_memory
from bayesjax.storage import records
from bayesjax.storage.parcels import require_packed


class Posterior(Stored):
    """A model bound to a snapshot of its data. Call a `bj.model` to get one.

    `params` are mappings from site names to values on the declared scale. A `position` is a flat
    vector of the unconstrained coordinates that the algorithms work in, named by `coordinates`.
    After `bj.marginalize`, both are of the remaining sites alone.
    """

    def __init__(self, target: SiteTarget) -> None:
        self._target, self._model = target, target.model
        self._layout, self._trace = target.layout, target.model.trace

    def target(self) -> SiteTarget:
        """The compiled posterior, for any JAX algorithm. Its `log_density(position)` includes the
        Jacobian, and can be traced, differentiated and vmapped. A position has `size` numbers."""
        return self._target

    @property
    def coordinates(self) -> list[str]:
        """A label for each entry of a position."""
        return self._layout.labels()

    def constrain(self, position: Any) -> dict[str, np.ndarray]:
        """The params at a position."""
        return self._layout.constrain(self._vector(position))

    def unconstrain(self, params: Mapping[str, Any]) -> np.ndarray:
        """The position of these params; NaN where a value is outside its support."""
        return self._layout.unconstrain(self._model.by_site(params), None)

    def log_density(self, params: Mapping[str, Any], *, jacobian: bool = False) -> float:
        """The log prior plus the log likelihood, constants included and discrete sites summed out.

        With `jacobian`, the density of the unconstrained coordinates instead.
        """
        return self._at(params, lambda x: self._target.value_and_gradient(x, jacobian)[0])

    def log_prior(self, params: Mapping[str, Any]) -> float:
        """The prior's share of `log_density`. An improper prior counts as zero."""
        self._model.require_roles("Splitting the density")
        return self._at(params, self._target.log_prior)

    def log_likelihood(self, params: Mapping[str, Any]) -> float:
        """The likelihood's share of `log_density`."""
        self._model.require_roles("Splitting the density")
        return self._at(params, self._target.log_likelihood)

    def gradient(self, position: Any, *, jacobian: bool = True) -> np.ndarray:
        """The gradient of the log density with respect to the position."""
        return np.array(self._target.value_and_gradient(self._vector(position), jacobian)[1])

    def hessian_vector_product(
        self, position: Any, vector: Any, *, jacobian: bool = True
    ) -> np.ndarray:
        """The Hessian times a vector, at the cost of a few gradients."""
        return self._products(position, self._vector(vector)[None], jacobian)[0]

    def hessian(self, position: Any, *, jacobian: bool = True) -> np.ndarray:
        """The Hessian of the log density with respect to the position."""
        size = self._target.size
        require_memory(4 * size**2, "The dense Hessian", "Use `hessian_vector_product`.")
        return self._products(position, np.eye(size), jacobian)

    def explain(self) -> str:
        """What the compiler found in the model, and what it did with each term."""
        return self._target.explain()

    @serial_blas
    def with_model(self, model: Any) -> Posterior:
        """This posterior with its model's code given again, as after a change of Python.

        Raises `ModelError` if the model's density differs from this one's.
        """
        records.require_given(model)
        return Posterior(self._target.rebuilt(self._model.with_model(model, self._trials())))

    def __repr__(self) -> str:
        target, name = self._target, self._model.name
        sites = ", ".join(s for s in self._trace.unknowns if s not in target.integrated)
        rest = ", ".join(map(repr, target.integrated))
        rest = f", with {rest} integrated out" if rest else ""
        return f"<Posterior of {name} over {sites or 'nothing'}{rest}>"

    def _at(self, params: Mapping[str, Any], function: Any) -> float:
        position = self.unconstrain(params)
        return -np.inf if np.isnan(position).any() else float(function(position))

    def _vector(self, position: Any) -> np.ndarray:
        if isinstance(position, Mapping) or np.shape(position) != (self._target.size,):
            raise Error(
                f"Expected a flat vector of {self._target.size} numbers. `unconstrain(params)` "
                "gives the position of named values."
            )
        return np.array(position, float)

    def _products(self, position: Any, rows: np.ndarray, jacobian: bool) -> np.ndarray:
        density = self._target.density.configured(jacobian=jacobian)
        arguments = density, self._vector(position), rows
        return np.array(call(hessian_products, *arguments, large=density.traits.large)[2])

    def _trials(self) -> np.ndarray:
        """Positions of the model at which to compare densities."""
        return np.array([nudged(ModelTarget(self._model).centre, size) for size in (0.1, -0.3)])

    def _state(self) -> records.Record:
        record = self._model.record(self._trials())
        require_packed(record["function"], record["options"], record["arguments"])
        return record | self._target.state

    @classmethod
    def _from_state(cls, state: records.Record) -> Any:
        def attach(model: Any = None) -> Posterior:
            with records.reopening(model):
                return Posterior(reopened(state, model))

        try:
            return attach()
        except Error as error:
            return records.Detached(str(error), recipe("Posterior", state), attach)
