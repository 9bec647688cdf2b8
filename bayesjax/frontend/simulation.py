"""Run a model forwards: from its prior, or from draws of its latent sites."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from numpy.random import Generator

from bayesjax.families import exact, exact_class, family_of
from bayesjax.frontend import checks, terms
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.control_flow import Message, loop_of
from bayesjax.frontend.indices import check_indices
from bayesjax.frontend.recorder import Recorder
from bayesjax.frontend.running import run_model
from bayesjax.frontend.sites import Role, Term
from bayesjax.graph.capture import Declare
from bayesjax.graph.nodes import Node, ancestors, variable
from bayesjax.runtime.errors import DataError, ModelError

_CONTINUED = (dist.MultivariateNormal, dist.GaussianRandomWalk)
# By class, a NumPy sampler and the attributes that it takes. A user's subclass may draw otherwise.
SAMPLERS: dict[type, tuple[Callable[..., Any], tuple[str, ...]]] = {
    cls: sampler
    for own in vars(dist).values()
    if isinstance(own, type) and (sampler := family_of(own).sampler)
    for cls in (own, exact_class(own))
}


class Leaf(NamedTuple):
    """A site that nothing else reads, so that NumPy can draw it last."""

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


@dataclass(frozen=True)
class Known:
    """What a simulation takes from a fit.

    Attributes:
        latents: An example of each latent site. These become variables. A site that has grown
            keeps them as its first elements, and the others are drawn.
        observed: The observations, on which a Gaussian site that has grown is conditioned.
        redrawn: The latent sites to draw from their priors nonetheless.
        kept: The observed sites that keep their observations.
    """

    latents: Mapping[str, np.ndarray] = field(default_factory=dict)
    observed: Mapping[str, np.ndarray] = field(default_factory=dict)
    redrawn: Collection[str] = ()
    kept: Collection[str] = ()


class Scored:
    """A model whose simulations keep the observations, and give their log likelihoods in place of
    draws. An observation then counts among its site's parameters."""

    def __init__(self, function: Callable[..., Any], factors: Mapping[str, str]) -> None:
        self.__wrapped__, self._factors = function, factors

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def scores(self, site: Message) -> bool:
        if site["type"] != "sample" or not site["is_observed"]:
            return False
        is_factor = type(terms.unwrap(site["fn"])[0]) is dist.Unit
        return not is_factor or self._factors.get(site["name"]) == Role.LIKELIHOOD


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Site:
    """A site of a simulation.

    Attributes:
        parameters: The arrays of its distribution; of a deterministic site, its value.
        noise: What was drawn for it, unless that happened inside a loop.
        kind: "drawn", in whole or in part; "given"; "deterministic"; or "factor".
        event_shape: The last axes of its value, along which its elements are dependent.
    """

    value: Node
    parameters: list[Node]
    noise: Node | None
    kind: str = field(metadata={"static": True})
    event_shape: tuple[int, ...] = field(metadata={"static": True})
    in_loop: bool = field(metadata={"static": True})


class Simulation(NamedTuple):
    """`sites`, as a function of two words of random bits and of the given sites' values."""

    bits: Node
    given: dict[str, Node]
    sites: dict[str, Site]
    drawable: dict[str, Leaf]  # the sites whose families NumPy draws faster than JAX
    terms: list[Term]  # what must hold of the parameters of the drawn sites
    arguments: Arguments
    forecast: set[str]  # the observed series that a scan runs past
    has_reversed_scan: bool
    problems: list[str]  # with sites that cannot be drawn

    @property
    def outputs(self) -> dict[str, Node]:
        """The drawn and the deterministic sites."""
        kinds = ("drawn", "deterministic")
        return {name: site.value for name, site in self.sites.items() if site.kind in kinds}

    def leaves(self) -> dict[str, Leaf]:
        """The outputs that NumPy can draw, since nothing else reads them."""
        outputs = self.outputs
        needed = [*outputs.values(), *(n for own in self.drawable.values() for n in own.parameters)]
        readers = Counter([*needed, *(n for node in ancestors(needed) for n in node.inputs)])
        return {name: own for name, own in self.drawable.items() if readers[outputs[name]] == 1}

    def check(self, latents: Mapping[str, np.ndarray]) -> None:
        """Stop if the outputs cannot be drawn, or if the data would make nonsense of them."""
        for problem in self.problems:
            raise ModelError(problem)
        point = {node: latents[name].reshape(node.shape) for name, node in self.given.items()}
        # Any values will do for the draws, and JAX would take long to compile a sampler.
        noise = filter(None, (site.noise for site in self.sites.values()))
        point |= {node: np.ones(node.shape, node.dtype) for node in noise}
        point[self.bits] = np.zeros(2, np.uint32)
        read = [(name, n) for name in self.outputs for n in self.sites[name].parameters]
        check_indices([*self.outputs.items(), *read], self.arguments, {}, point)
        checks.check_simulation(self.terms, self.arguments, point)


class _Simulator(Recorder):
    def __init__(self, declare: Declare, known: Known, scored: Scored | None) -> None:
        super().__init__(declare)
        self.known, self.scored = known, scored
        self.bits = variable((2,), np.uint32)
        self.drawn: set[str] = set()
        self.noise: dict[str, Any] = {}
        self.forecast: set[str] = set()
        self.families: dict[str, type] = {}
        self.has_reversed_scan = False
        self.problems: list[str] = []
        self._keys = 0

    def _key(self, name: str) -> jax.Array:
        key = jax.random.wrap_key_data(self.declare(self.bits), impl="threefry2x32")
        return jax.random.fold_in(key, zlib.crc32(name.encode()))

    def random_key(self) -> jax.Array:
        """A fresh key for each draw and each request, as under NumPyro's `Predictive`."""
        self._keys += 1
        return self._key(f"\0key {self._keys}")

    def process_message(self, msg: Message) -> None:
        """A scan that runs past the series it is conditioned on is a forecast: the series stays,
        and NumPyro draws the rest."""
        super().process_message(msg)
        if msg["type"] != "control_flow" or not (loop := loop_of(msg)):
            return
        self.has_reversed_scan |= msg["args"][4]
        for how, data in msg["kwargs"]["substitute_stack"]:
            if how == "condition" and isinstance(data, dict):
                for name in (name for name, x in data.items() if x.ndim and len(x) < loop.length):
                    self.forecast.add(name)
                    msg["kwargs"]["rng_key"] = self._key(name)

    def choose(self, site: Message) -> Any:
        name, fn = site["name"], site["fn"]
        base = terms.unwrap(fn)[0]
        if type(base) is dist.Unit or site.get("_control_flow_done"):
            return None
        if site["value"] is not None and not site["is_observed"]:
            return None
        if site["is_observed"] and (
            self.scored or name in self.forecast or name in self.known.kept
        ):
            self.drawn.add(name)
            return None
        shape, steps = fn.shape(site["kwargs"]["sample_shape"]), self.steps(site)
        fitted = None if name in self.known.redrawn else self.known.latents.get(name)
        if fitted is not None:
            if _squeezed(fitted.shape) == _squeezed(steps + shape):
                return self.read(site, variable(steps + shape, fitted.dtype))
            return self._grown(site, fitted, shape)
        if site["is_observed"]:
            shape = _observed_shape(np.shape(site["value"]), shape, fn.event_dim)
        past = self.known.observed.get(name)
        if past is not None and not steps and _is_longer(base, past.shape, shape):
            return self._continued(site, jnp.asarray(past), shape)
        value = self._sample(site, shape)
        if type(base) in SAMPLERS and not self.in_control_flow:
            self.families[name] = type(base)
        # A loop may carry the value on, and must then keep its type.
        keeps_type = site["is_observed"] and steps
        return value.astype(jnp.result_type(site["value"])) if keeps_type else value

    def _sample(self, site: Message, shape: tuple[int, ...], fn: Any = None) -> jax.Array:
        """A draw for a site, by default from its own distribution."""
        name, fn = site["name"], site["fn"] if fn is None else fn
        base, mask, _ = terms.unwrap(fn)
        key = self._key(name)
        if self.steps(site):
            key = jax.random.fold_in(key, site["infer"]["_scan_current_index"])
        problem = ""
        if type(base) is dist.ImproperUniform or (mask is False and not site["is_observed"]):
            problem = "has an improper prior, which cannot be drawn from. Give it a proper one"
        else:
            try:
                value = exact(fn).expand(shape[: len(shape) - fn.event_dim]).sample(key)
            except NotImplementedError:
                problem = f"cannot be simulated: {type(base).__name__} has no `sample` method"
        if problem:  # Comparisons need only a stand-in. `Simulation.check` stops any other use.
            value = jax.random.uniform(key, shape).astype(int if fn.support.is_discrete else float)
            self.problems += [f"Site '{name}' {problem}."] * bool(value.size)
        self.drawn.add(name)
        if not (self.in_control_flow or isinstance(base, dist.Delta)):
            self.noise[name] = value
        return value

    def _grown(self, site: Message, fitted: np.ndarray, shape: tuple[int, ...]) -> jax.Array:
        """A latent site whose first groups or steps are the fitted ones."""
        base, steps = terms.unwrap(site["fn"])[0], self.steps(site)
        old, new = fitted.shape, steps + shape
        if not steps and _is_longer(base, old, new):
            return self._continued(site, self.read(site, variable(old, fitted.dtype)), shape)
        batch = len(new) - base.event_dim
        fits = len(old) == len(new) and all(np.less_equal(old, new)) and old[batch:] == new[batch:]
        if not fits or (steps and self._scan[1]):
            raise DataError(
                f"Latent site '{site['name']}' was fitted with shape {old}, and these arguments "
                f"give it {new}. Its size must not change, except that it may gain new groups or "
                "steps at its end, if its prior can draw them without moving the others. Pass the "
                "sizes of the fit, or fit again with the new groups among those that have no rows."
            )
        value = self._sample(site, shape)
        known = self.read(site, variable(old, fitted.dtype)).astype(value.dtype)
        joined = value.at[tuple(map(slice, known.shape))].set(known)
        is_past = not steps or site["infer"]["_scan_current_index"] < len(fitted)
        return jnp.where(is_past, joined, value)

    def _continued(self, site: Message, past: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """A Gaussian vector that starts with `past`, and whose other elements are drawn given
        that. They are the later rows of `loc + scale_tril @ noise`."""
        base, count = terms.unwrap(site["fn"])[0], past.shape[-1]
        past = jnp.broadcast_to(past, (*shape[:-1], count))
        noise = self._sample(site, (*shape[:-1], shape[-1] - count), dist.Normal())
        if isinstance(base, dist.GaussianRandomWalk):
            later = past[..., -1:] + jnp.expand_dims(base.scale, -1) * noise.cumsum(axis=-1)
        else:
            loc = jnp.broadcast_to(base.loc, shape)
            factor = jnp.broadcast_to(base.scale_tril, (*shape, shape[-1]))
            residual = (past - loc[..., :count])[..., None]
            earlier = solve_triangular(factor[..., :count, :count], residual, lower=True)
            white = jnp.concatenate([earlier, noise[..., None]], axis=-2)
            later = loc[..., count:] + (factor[..., count:, :] @ white)[..., 0]
        return jnp.concatenate([past, later], axis=-1)

    def _site(self, name: str, site: Message) -> Site:
        value, in_loop = site["value"], "_control_flow_done" in site
        if site["type"] == "deterministic":
            return Site(value, [value], None, "deterministic", (), in_loop)
        base = terms.unwrap(site["fn"])[0]
        if type(base) is dist.Unit:
            return Site(base.log_factor, [base.log_factor], None, "factor", (), in_loop)
        kind, noise = "drawn" if name in self.drawn else "given", self.noise.get(name)
        return Site(value, list(_arrays(base)), noise, kind, base.event_shape, in_loop)

    def results(self) -> Any:
        sites = {name: self._site(name, site) for name, site in self.sites.items()}
        described, parameters = [], {}
        for name, site in self.sites.items():
            if self.scored and self.scored.scores(site):
                described.append(terms.describe(site, Role.LIKELIHOOD))
            elif name in self.drawn:
                base = terms.unwrap(site["fn"])[0]
                conditions = terms.conditions({**site, "is_observed": False}, base, None)
                described.append(Term(name, Role.PRIOR, site["value"], conditions=conditions))
            if name in self.families:
                parameters[name] = [getattr(base, key) for key in SAMPLERS[type(base)][1]]
        return sites, described, parameters


def _arrays(fn: Any) -> Iterator[Any]:
    """The arrays that decide a distribution's draws. Censoring flags do not."""
    if type(fn).__name__.endswith("CensoredDistribution"):
        fn = fn.base_dist
    for name, value in sorted(vars(fn).items()):
        if isinstance(value, float) or (isinstance(value, int) and name in fn.arg_constraints):
            yield value
        for leaf in jax.tree.leaves(value, lambda item: isinstance(item, dist.Distribution)):
            if isinstance(leaf, dist.Distribution):
                yield from _arrays(leaf)
            elif isinstance(leaf, np.ndarray | jax.Array):
                yield leaf


def _is_longer(base: Any, old: tuple[int, ...], new: tuple[int, ...]) -> bool:
    """Whether a site is a Gaussian vector that has only gained elements at its end."""
    return isinstance(base, _CONTINUED) and old[:-1] == new[:-1] and old[-1:] < new[-1:]


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _observed_shape(observed: Any, expected: Any, event_dim: int) -> tuple[int, ...]:
    """Observations may be all that says how many rows there are, but cannot overrule the model."""
    try:
        shape = np.broadcast_shapes(observed, expected)
    except ValueError:
        return expected
    return shape if np.prod(shape) == np.prod(observed) else expected


def simulate(function: Callable[..., Any], arguments: Arguments, known: Known) -> Simulation:
    """Trace a model in which every site that is not `known` is drawn, observed ones included."""
    scored = function if isinstance(function, Scored) else None
    simulator, (sites, described, parameters) = run_model(
        function, arguments, lambda declare: _Simulator(declare, known, scored)
    )
    for term in (term for term in described if term.role is Role.LIKELIHOOD):
        own = sites[term.name].parameters + [term.value] * (not term.is_factor)
        elements = terms.finish(term).elements
        sites[term.name] = replace(sites[term.name], value=elements, parameters=own, kind="drawn")
    return Simulation(
        simulator.bits,
        simulator.variables,
        {name: sites[name] for name in simulator.sites},
        {name: Leaf(simulator.families[name], own) for name, own in parameters.items()},
        described,
        arguments,
        simulator.forecast,
        simulator.has_reversed_scan,
        simulator.problems,
    )
