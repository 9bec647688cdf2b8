"""The NumPyro handler that records the sites of one run of a model."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from numpyro.primitives import Messenger

from bayesjax.compat import SCAN_STACKS_BY_POSITION
from bayesjax.errors import ModelError
from bayesjax.frontend.arguments import to_array
from bayesjax.graph.capture import Declare
from bayesjax.graph.nodes import Node

type Message = dict[str, Any]


def _on_device(data: dict[str, Any]) -> dict[str, Any]:
    return {name: jax.numpy.asarray(to_array(name, value)) for name, value in data.items()}


class Recorder(Messenger):
    """Records the sites of one run. Subclasses choose the values and say what to keep."""

    def __init__(self, declare: Declare) -> None:
        super().__init__()
        self.declare = declare
        self.sites: dict[str, Message] = {}
        self.variables: dict[str, Node] = {}
        self._scan, self.in_control_flow = (0, False), False

    def choose(self, site: Message) -> Any:
        """The value of a sample site, or None to leave it be. Loop bodies call this too."""
        raise NotImplementedError

    def estimate(self, site: Message) -> Any:
        """The value of a site that has no prior."""
        raise ModelError(
            f"'{site['name']}' is a numpyro.{site['type']} site, which has no prior and would stay "
            "at its initial value. Give it a prior with `sample`, or replace it with a constant."
        )

    def results(self) -> Any:
        """A pytree of the traced arrays to keep."""
        raise NotImplementedError

    def steps(self, site: Message) -> tuple[int, ...]:
        """The leading axis that a site gains from the scan around it."""
        return () if site["infer"].get("_scan_current_index") is None else self._scan[:1]

    def read(self, site: Message, node: Node) -> jax.Array:
        """The variable's traced array; inside a scan, its row for this step."""
        array = self.declare(self.variables.setdefault(site["name"], node))
        if not self.steps(site):
            return array
        (length, flipped), step = self._scan, site["infer"]["_scan_current_index"]
        return array[length - 1 - step if flipped else step]

    def process_message(self, msg: Message) -> None:
        kind, name = msg["type"], msg.get("name")
        self.in_control_flow |= kind == "control_flow"
        if kind in ("param", "mutable") and msg["value"] is None:
            msg["value"] = self.estimate(msg)
        if kind == "plate" and msg["value"] is None:
            raise ModelError(
                f"Plate '{name}' subsamples {msg['args'][1]} of its {msg['args'][0]} rows, and "
                "these methods need them all. Remove `subsample_size`."
            )
        if kind == "control_flow" and msg["fn"].__name__ == "scan_wrapper":
            _, _, rows, length, reverse = msg["args"]
            length = len(jax.tree.leaves(rows)[0]) if length is None else length
            self._scan = (length, reverse and SCAN_STACKS_BY_POSITION)
        if kind == "control_flow":  # NumPyro indexes what a scan is conditioned on by a tracer.
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [
                (how, _on_device(data) if isinstance(data, dict) else data) for how, data in stack
            ]
        if kind in ("sample", "deterministic") and type(msg["value"]) is not np.ndarray:
            msg["value"] = to_array(str(name), msg["value"])

    def postprocess_message(self, msg: Message) -> None:
        self.in_control_flow &= msg["type"] != "control_flow"
        if msg["type"] == "deterministic" and isinstance(msg["value"], dict | list | tuple | None):
            for path, leaf in jax.tree.leaves_with_path(msg["value"]):
                name = f"{msg['name']}.{jax.tree_util.keystr(path, simple=True, separator='.')}"
                self.postprocess_message({**msg, "name": name, "value": leaf})
        elif msg["type"] in ("sample", "deterministic"):
            if msg["name"] in self.sites:
                raise ModelError(
                    f"Two sites are called '{msg['name']}'. Give each its own name; to use a "
                    "submodel twice, wrap it in `numpyro.handlers.scope`."
                )
            self.sites[msg["name"]] = msg.copy()
