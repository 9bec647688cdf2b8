"""Bind a model to its data: find its unknowns, their transforms, and the terms of its density."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import ImproperUniform, Unit, biject_to, constraints

from bayesjax.core.density import Kind
from bayesjax.frontend import terms
from bayesjax.frontend.angles import Circle, find_angles
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.recorder import Message, Recorder
from bayesjax.frontend.running import run_model
from bayesjax.frontend.sites import Discrete, Latent, Role, Trace
from bayesjax.graph.capture import Declare
from bayesjax.graph.nodes import variable
from bayesjax.runtime.errors import ModelError, suggestion

# A transform built inside a loop body leaves it as a deterministic site with this in its name.
_SMUGGLED = "\0"
_FACTORS = (
    constraints.lower_cholesky, constraints.scaled_unit_lower_cholesky,
    constraints.softplus_lower_cholesky, constraints.positive_definite,
    constraints.positive_semidefinite,
)  # fmt: skip


def _kinds(support: Any, declared: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    support = terms.base_constraint(support)
    kinds = np.full(shape, Kind.LOGIT, np.int8)
    if support is constraints.real or isinstance(support, constraints.zero_sum):
        kinds[...] = Kind.REAL
    elif isinstance(support, constraints.greater_than | constraints.less_than) or support in (
        constraints.positive_ordered_vector, constraints.softplus_positive,
    ):  # fmt: skip
        kinds[...] = Kind.LOG
    elif support is constraints.ordered_vector:
        kinds[..., 0], kinds[..., 1:] = Kind.REAL, Kind.LOG
    elif isinstance(support, Circle):
        kinds[...] = Kind.CIRCULAR
    elif support in _FACTORS:  # The diagonal comes last.
        kinds[...], kinds[..., -declared[-1] :] = Kind.REAL, Kind.LOG
    return kinds


class _Binder(Recorder):
    """Gives each latent site the transform of a new variable."""

    def __init__(
        self, declare: Declare, factors: Mapping[str, str], angles: Collection[str]
    ) -> None:
        super().__init__(declare)
        self.factors, self.angles = factors, angles
        self.traits: dict[str, tuple[bool, np.ndarray]] = {}  # a `Latent`'s `scanned` and `kinds`
        self.details: dict[str, Any] = {}
        self.initial: dict[str, Any] = {}

    def postprocess_message(self, msg: Message) -> None:
        if _SMUGGLED in msg.get("name", ""):
            self.details[msg["name"].partition(_SMUGGLED)[2]] = msg["value"]
        else:
            super().postprocess_message(msg)

    def choose(self, site: Message) -> Any:
        if site["value"] is not None:
            return None
        name, fn, steps = site["name"], site["fn"], self.steps(site)
        if name.endswith("_unobserved") and terms.unwrap(fn)[1] is not None:
            raise ModelError(
                f"Site '{name.removesuffix('_unobserved')}' uses `obs_mask`, which adds unknowns "
                "that have no density. Put it under `numpyro.handlers.mask(mask=...)` instead; "
                "`fit.predict()` then draws the missing values."
            )
        declared = fn.shape(site["kwargs"]["sample_shape"])
        if fn.support.is_discrete:
            value = self.read(site, variable(steps + declared, np.int64))
            # In the site's own shape, so that they still line up with it once a scan stacks them.
            details = jax.tree.map(lambda bound: jnp.broadcast_to(bound, declared), _support(fn))
        else:
            base = terms.base_constraint(fn.support)
            support = Circle.of(base) if name in self.angles else fn.support
            transform = _transform(name, support)
            shape = transform.inverse_shape(declared)
            position = self.read(site, variable(steps + shape))
            log_det: Any = 0.0
            value = position
            if terms.base_constraint(support) is not constraints.real:
                value = transform(position)
                log_det = jnp.sum(transform.log_abs_det_jacobian(position, value))
            details = (log_det, transform)
            self.traits[name] = bool(steps), _kinds(support, declared, steps + shape)
        if self.in_control_flow:
            numpyro.deterministic(_SMUGGLED + name, details)
        else:
            self.details[name] = details
        return value

    def estimate(self, site: Message) -> Any:
        """An array `param` becomes a latent site with a flat prior."""
        name, initial = site["name"], site["args"][0]
        if name in self.initial:
            return self.sites[name]["value"]
        if self.in_control_flow:
            raise ModelError(
                f"'{name}' is a numpyro.param site that cannot be estimated. Declare it outside "
                "any `scan` or `cond`."
            )
        support = site["kwargs"].get("constraint", constraints.real)
        fn = ImproperUniform(support, (), np.shape(initial))
        latent = {
            **site, "type": "sample", "fn": fn, "kwargs": {"sample_shape": ()}, "infer": {},
            "is_observed": False, "scale": None, "cond_indep_stack": [],
        }  # fmt: skip
        latent["value"] = self.choose(latent)
        self.postprocess_message(latent)
        self.initial[name], self.details[name] = initial, (0.0, self.details[name][1])
        return latent["value"]

    def _role(self, site: Message) -> Role:
        if type(terms.unwrap(site["fn"])[0]) is Unit:
            return Role(self.factors.get(site["name"], Role.UNLABELLED))
        return Role.LIKELIHOOD if site["is_observed"] else Role.PRIOR

    def results(self) -> Any:
        samples = [site for site in self.sites.values() if site["type"] == "sample"]
        values = {
            name: site["value"]
            for name, site in self.sites.items()
            if site["type"] == "deterministic" or name in self.variables
        }
        described = [terms.describe(site, self._role(site)) for site in samples]
        return described, values, self.details, self.initial


def _transform(name: str, support: Any) -> Any:
    try:
        return biject_to(support)
    except NotImplementedError:
        raise ModelError(
            f"Site '{name}' lives on {support}, which has no unconstrained coordinates. "
            "Reparameterise it, as `numpyro.infer.reparam.ProjectedNormalReparam` does a sphere."
        ) from None


def _support(fn: Any) -> Any:
    """The bounds of a discrete site's elements, if it has any."""
    support = terms.base_constraint(fn.support)
    if support is constraints.boolean:
        return 0, 1
    if isinstance(support, constraints.integer_interval):
        return support.lower_bound, support.upper_bound
    return None


def _plates_of(site: Message) -> list[str | None]:
    """The plate along each axis of a site's value, where one of the right size lies along it."""
    shape = np.shape(site["value"])
    names: list[str | None] = [None] * len(shape)
    event_dim = site["fn"].event_dim if site["type"] == "sample" else 0
    for frame in site.get("cond_indep_stack", ()):
        axis = len(shape) - event_dim + frame.dim
        if axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    return names


def bind(definition: Definition, arguments: Arguments) -> Trace:
    """Trace a model on its arguments. Unless it is `periodic`, angles stay on their intervals, as
    results stored in formats 1 and 2 have them."""
    trace = _bind(definition, arguments, ())
    angles = find_angles(trace) if definition.periodic else ()
    return _bind(definition, arguments, angles) if angles else trace


def _bind(definition: Definition, arguments: Arguments, angles: Collection[str]) -> Trace:
    factors = definition.factors
    binder, (traced, values, details, initial) = run_model(
        definition.function, arguments, lambda declare: _Binder(declare, factors, angles)
    )
    known = [term.name for term in traced if term.is_factor]
    for name in set(factors) - set(known):
        raise ModelError(f"The model has no factor called '{name}'. {suggestion(name, known)}")
    latents, discretes = [], []
    for name, node in binder.variables.items():
        if name not in binder.traits:
            discretes.append(Discrete(name, node, details[name]))
        else:
            log_det, transform = details[name]
            traits = *binder.traits[name], initial.get(name)
            latents.append(Latent(name, node, values[name], log_det, transform, *traits))
    reported = {name: values[name] for name in binder.sites if name in values}
    plates = {name: _plates_of(site) for name, site in binder.sites.items()}
    return Trace(latents, discretes, [terms.finish(term) for term in traced], reported, plates)
