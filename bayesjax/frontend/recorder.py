"""The NumPyro handler that records the sites of one run of a model."""

from __future__ import annotations

import re
from typing import Any

import jax
import numpy as np
from numpyro.handlers import reparam, seed
from numpyro.primitives import _PYRO_STACK, Messenger

from bayesjax.frontend import control_flow
from bayesjax.frontend.containers import to_array
from bayesjax.frontend.control_flow import Message
from bayesjax.graph.capture import Declare, current_trace
from bayesjax.graph.nodes import Node, ancestors, constant
from bayesjax.runtime.errors import ModelError, warn

_NAMED = 6  # weights in one message


def _weight_names(weights: Any) -> list[str]:
    """As `numpyro.contrib.module` names the leaves of a dictionary, or of an Equinox module."""
    simple = isinstance(weights, dict)
    return [
        jax.tree_util.keystr(path, simple=simple, separator="." * simple).removeprefix(".")
        for path, _ in jax.tree.leaves_with_path(weights)
    ]


class Recorder(Messenger):
    """Records the sites of one run. Subclasses choose the values and say what to keep."""

    def __init__(self, declare: Declare) -> None:
        super().__init__()
        self.declare = declare
        self.sites: dict[str, Message] = {}
        self.variables: dict[str, Node] = {}
        self._scan, self.in_control_flow = (0, False), False
        self._trace = current_trace()
        self._seed, self._drew_key = constant(0), False
        self._arrays: set[str] = set()  # the `param` sites that are one array
        self._weights: dict[str, list[str]] = {}  # and the leaves of those that are pytrees

    def substitute(self, site: Message) -> Any:
        """The `substitute_fn` of the run, which is all that NumPyro hands on to loop bodies."""
        if site["type"] != "sample":
            return None
        infer, step = site["infer"], None
        for loop in control_flow.enclosing_loops():
            step = loop.step if step is None else step * loop.length + loop.step
            infer, self._scan = {**infer, "_scan_current_index": step}, loop[:2]
        name = control_flow.pending_prefix() + site["name"]
        return self.choose({**site, "name": name, "infer": infer})

    def choose(self, site: Message) -> Any:
        """The value of a sample site, or None to leave it be. Loop bodies call this too."""
        raise NotImplementedError

    def estimate(self, site: Message) -> Any:
        """The value of a site that has no prior."""
        raise ModelError(
            f"'{site['name']}' is a numpyro.param site, which has no prior and would stay "
            "at its initial value. Give it a prior with `sample`, or replace it with a constant."
        )

    def random_key(self) -> jax.Array:
        """What `numpyro.prng_key()` gives. NumPyro's samplers give this same key at every call."""
        return jax.random.key(self.declare(self._seed))

    def results(self) -> Any:
        """A pytree of the traced arrays to keep."""
        raise NotImplementedError

    def review(self, results: Any) -> None:
        """Check the finished run, given its `results` as nodes."""
        for name, weights in self._weights.items():
            self._require_priors(name, weights)
        if self._drew_key and self._seed in ancestors(jax.tree.leaves(results)):
            warn(
                "The model uses random numbers that belong to no site, from `numpyro.prng_key()` "
                "or from a latent site under `block`. As under NumPyro's NUTS, they are the same "
                "in every draw of the fit. To infer them, give each a `sample` site."
            )

    def _require_priors(self, name: str, weights: list[str]) -> None:
        """A random module declares its weights as one `param`, and replaces each by a site."""
        module = name.removesuffix("$params")
        scoped = re.compile(re.escape(module) + r"[\W_]*(.*)")
        sampled = {found[1] for site in self.sites if (found := scoped.fullmatch(site))}
        if missing := [f"'{weight}'" for weight in weights if weight.lstrip("_") not in sampled]:
            more = f" and {len(missing) - _NAMED} more" if len(missing) > _NAMED else ""
            raise ModelError(
                f"'{name}' is a numpyro.param site, and there is no prior for its "
                f"{', '.join(missing[:_NAMED])}{more}, which would stay at the initial value. Give "
                "every weight a prior, by `sample` or by the `prior` of `random_flax_module`, "
                f"`random_nnx_module` or `random_eqx_module`; or fix '{name}' on purpose with "
                "`numpyro.handlers.substitute`."
            )

    def _parameter(self, site: Message) -> Any:
        """The value of a `param`. It is None for a module that asks whether it has weights yet."""
        name, initial = site["name"], seed(site["fn"], 0)(*site["args"])
        if name.endswith("_centered") and any(isinstance(h, reparam) for h in _PYRO_STACK):
            return initial  # `LocScaleReparam` gives the same posterior whatever this is.
        if name in self._arrays or np.isscalar(initial) or hasattr(initial, "shape"):
            self._arrays.add(name)
            return self.estimate({**site, "args": (initial,)})
        if initial is not None:
            self._weights[name] = _weight_names(initial)
        return initial

    def steps(self, site: Message) -> tuple[int, ...]:
        """The leading axis that a site gains from the scan around it."""
        return () if site["infer"].get("_scan_current_index") is None else self._scan[:1]

    def read(self, site: Message, node: Node) -> jax.Array:
        """The variable's traced array; inside a scan, its row for this step."""
        array = self.declare(self.variables.setdefault(site["name"], node))
        if not self.steps(site):
            return array
        if len(control_flow.enclosing_loops()) > 1:
            raise ModelError(
                f"Latent site '{site['name']}' is in a `scan` within a `scan`, which NumPyro does "
                "not support either. Declare it outside the inner one, with an axis for its steps."
            )
        (length, flipped), step = self._scan, site["infer"]["_scan_current_index"]
        return array[length - 1 - step if flipped else step]

    def process_message(self, msg: Message) -> None:
        kind, name = msg["type"], msg.get("name")
        if kind == "param" and msg["value"] is None:
            msg["value"] = self._parameter(msg)
        if kind == "prng_key" and msg["value"] is None and msg["kwargs"]["rng_key"] is None:
            msg["value"], self._drew_key = self.random_key(), True
        if kind == "plate" and msg["value"] is None:
            raise ModelError(
                f"Plate '{name}' subsamples {msg['args'][1]} of its {msg['args'][0]} rows, and "
                "these methods need them all. Remove `subsample_size`."
            )
        if kind == "control_flow":
            self.in_control_flow = True
            self._scan = (control_flow.loop_of(msg) or self._scan)[:2]
            control_flow.follow(msg, self)
            stack = msg["kwargs"]["substitute_stack"]
            stack[:] = [
                (how, control_flow.for_a_body(data) if isinstance(data, dict) else data)
                for how, data in stack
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
            if current_trace() != self._trace:
                raise ModelError(
                    f"Site '{msg['name']}' is inside a JAX transformation, such as `jit`, `vmap` "
                    "or `lax.scan`, out of which no site can be read. Use `plate`, or the `scan` "
                    "and `cond` of `numpyro.contrib.control_flow`, and do not `jit` the model."
                )
            if msg["name"] in self.sites:
                raise ModelError(
                    f"Two sites are called '{msg['name']}'. Give each its own name; to use a "
                    "submodel twice, wrap it in `numpyro.handlers.scope`."
                )
            self.sites[msg["name"]] = msg.copy()
