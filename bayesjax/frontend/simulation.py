"""Run a model forwards: from its prior, or from draws of its latent sites."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist

from bayesjax.errors import DataError, ModelError
from bayesjax.frontend import checks, terms
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.indices import check_indices
from bayesjax.frontend.recorder import Message, Recorder
from bayesjax.frontend.running import run_model
from bayesjax.frontend.sampling import SAMPLERS, Leaf
from bayesjax.frontend.sites import Role, Term
from bayesjax.graph.capture import Declare
from bayesjax.graph.nodes import Node, ancestors, variable


class Simulation(NamedTuple):
    """`outputs`, as a function of two words of random bits and of the given sites' values."""

    bits: Node
    given: dict[str, Node]
    outputs: dict[str, Node]
    leaves: dict[str, Leaf]  # the outputs that NumPy had better draw


class _Simulator(Recorder):
    def __init__(
        self,
        declare: Declare,
        given: Mapping[str, Any],
        local: Collection[str],
        effects: Mapping[str, Collection[int]],
    ) -> None:
        super().__init__(declare)
        self.given, self.local, self.effects = given, local, effects
        self.bits = variable((2,), np.uint32)
        self.drawn: set[str] = set()
        self.forecast: set[str] = set()
        self.families: dict[str, type] = {}

    def _key(self, name: str) -> jax.Array:
        key = jax.random.wrap_key_data(self.declare(self.bits), impl="threefry2x32")
        return jax.random.fold_in(key, zlib.crc32(name.encode()))

    def process_message(self, msg: Message) -> None:
        """A scan that runs past the series it is conditioned on is a forecast: the series stays,
        and NumPyro draws the rest."""
        super().process_message(msg)
        if msg["type"] == "control_flow" and msg["fn"].__name__ == "scan_wrapper":
            for how, data in msg["kwargs"]["substitute_stack"]:
                for name, series in (
                    data.items() if how == "condition" and isinstance(data, dict) else ()
                ):
                    if series.ndim and len(series) < self._scan[0]:
                        self.forecast.add(name)
                        msg["kwargs"]["rng_key"] = self._key(name)

    def _has_grown(self, site: Message, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
        """Whether a site has only gained elements that its prior can draw given their parents."""
        fn, steps = site["fn"], self.steps(site)
        if len(old) != len(new) or (steps and self._scan[1]):
            return False
        free = {len(new) - fn.event_dim + frame.dim for frame in site["cond_indep_stack"]}
        batch = len(new) - terms.unwrap(fn)[0].event_dim
        free |= {axis for axis in self.effects.get(site["name"], ()) if axis < batch}
        return all(a == b or (a < b and axis in free) for axis, (a, b) in enumerate(zip(old, new)))

    def choose(self, site: Message) -> Any:
        name, fn = site["name"], site["fn"]
        base, mask, _ = terms.unwrap(fn)
        if type(base) is dist.Unit or site.get("_control_flow_done"):
            return None
        if site["value"] is not None and not site["is_observed"]:
            return None
        if name in self.forecast and site["is_observed"]:
            self.drawn.add(name)
            return None
        shape = fn.shape(site["kwargs"]["sample_shape"])
        steps, fitted = self.steps(site), None if name in self.local else self.given.get(name)
        if fitted is not None and _squeezed(fitted.shape) == _squeezed(steps + shape):
            return self.read(site, variable(steps + shape, fitted.dtype))
        if fitted is not None and not self._has_grown(site, fitted.shape, steps + shape):
            raise DataError(
                f"Latent site '{name}' was fitted with shape {fitted.shape}, and these arguments "
                f"give it {steps + shape}. Its size must not change, except that a plate may grow "
                "for new groups: pass the number of groups as an argument, rather than counting "
                "them in the data. To forecast a series, write it as a `scan`, or as a `cumsum` of "
                "steps in a plate."
            )
        if type(base) is dist.ImproperUniform or (mask is False and not site["is_observed"]):
            raise ModelError(
                f"Site '{name}' has an improper prior, which cannot be drawn from. Give it a "
                "proper one."
            )
        if site["is_observed"]:
            shape = _observed_shape(np.shape(site["value"]), shape, fn.event_dim)
        key = self._key(name)
        if self.steps(site):
            key = jax.random.fold_in(key, site["infer"]["_scan_current_index"])
        self.drawn.add(name)
        try:
            value = fn.expand(shape[: len(shape) - fn.event_dim]).sample(key)
        except NotImplementedError:
            raise ModelError(
                f"Site '{name}' cannot be simulated: {type(base).__name__} has no `sample` method."
            ) from None
        if fitted is not None:  # The first groups or steps are the fitted ones.
            known = self.read(site, variable(fitted.shape, fitted.dtype)).astype(value.dtype)
            joined = value.at[tuple(map(slice, known.shape))].set(known)
            is_past = not steps or site["infer"]["_scan_current_index"] < len(fitted)
            return jax.numpy.where(is_past, joined, value)
        if type(base) in SAMPLERS and not self.in_control_flow:
            self.families[name] = type(base)
        # A loop may carry the value on, and must then keep its type.
        keeps_type = site["is_observed"] and self.steps(site)
        return value.astype(jax.numpy.result_type(site["value"])) if keeps_type else value

    def results(self) -> Any:
        values, described, parameters = {}, [], {}
        for name, site in self.sites.items():
            if site["type"] == "deterministic" or name in self.drawn:
                values[name] = site["value"]
            if name in self.drawn:
                base = terms.unwrap(site["fn"])[0]
                conditions = terms.conditions({**site, "is_observed": False}, base, None)
                described.append(Term(name, Role.PRIOR, site["value"], conditions=conditions))
            if name in self.families:
                parameters[name] = [getattr(base, key) for key in SAMPLERS[type(base)][1]]
        return values, described, parameters


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _observed_shape(observed: Any, expected: Any, event_dim: int) -> tuple[int, ...]:
    """Observations may be all that says how many rows there are, but cannot overrule the model."""
    try:
        shape = np.broadcast_shapes(observed, expected)
    except ValueError:
        return expected
    return shape if np.prod(shape) == np.prod(observed) else expected


def simulate(
    function: Callable[..., Any],
    arguments: Arguments,
    example: Mapping[str, np.ndarray],
    redrawn: Collection[str] = (),
    effects: Mapping[str, Collection[int]] | None = None,
) -> Simulation:
    """Trace a model whose sites in `example`, but for those in `redrawn`, take given values of
    those shapes. All other sites are drawn, observed ones included. So are the new elements of a
    grown plate, or along the given axes of `effects`."""
    simulator, (values, described, parameters) = run_model(
        function, arguments, lambda declare: _Simulator(declare, example, redrawn, effects or {})
    )
    outputs = {name: values[name] for name in simulator.sites if name in values}
    check_indices(outputs.items(), arguments, {})
    given = simulator.variables
    point = {node: example[name].reshape(node.shape) for name, node in given.items()}
    checks.check_simulation(described, arguments, {**point, simulator.bits: np.zeros(2, np.uint32)})
    needed = [*outputs.values(), *(node for own in parameters.values() for node in own)]
    readers = Counter([*needed, *(child for node in ancestors(needed) for child in node.inputs)])
    leaves = {
        name: Leaf(simulator.families[name], own)
        for name, own in parameters.items()
        if readers[outputs[name]] == 1
    }
    return Simulation(simulator.bits, given, outputs, leaves)
