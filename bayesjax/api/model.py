"""Make models and posteriors, change those, and draw from their priors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import numpyro
from numpyro.distributions import ImproperUniform, constraints

from bayesjax.core.pickling import Stored
from bayesjax.frontend.arguments import Arguments
from bayesjax.frontend.definition import Definition
from bayesjax.frontend.layout import nudged
from bayesjax.frontend.running import inside_model
from bayesjax.graph.evaluate import evaluate
from bayesjax.inference.hierarchies import marginalised
from bayesjax.posterior.batch import Batch, quietly
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.posterior import Posterior
from bayesjax.posterior.target import ModelTarget
from bayesjax.posterior.validation import require_sites, target_of
from bayesjax.prediction.drawing import from_prior
from bayesjax.runtime import devices
from bayesjax.runtime.devices import Placement
from bayesjax.runtime.errors import Error, ModelError
from bayesjax.runtime.execution import serial_blas
from bayesjax.runtime.options import (
    Stream,
    checked_names,
    require_choice,
    require_count,
    require_flag,
    require_mapping,
    resolve_seed,
    stream,
)
from bayesjax.storage.parcels import Lost, Parcel, pack, require_packed, unpack

_JEFFREYS = 30  # coordinates at most; every gradient differentiates the model along each of them


class Model(Stored):
    """A model function. Called with its arguments it gives a `Posterior`; called inside another
    model, it runs as a part of that one and returns what the function returns."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        self.definition = definition

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self.definition.function
        if inside_model() or isinstance(function, Lost):
            return function(*args, **kwargs)
        arguments = Arguments.snapshot(function, args, kwargs)
        return Posterior(ModelTarget(BoundModel(self.definition, arguments)))

    def batch(self, /, *args: Any, **kwargs: Any) -> Batch:
        """Bind many data sets, for `find_map`, `laplace` or `nuts` to fit together.

        Every argument has an item for each data set, and their lengths may differ. It is a list or
        an array; or a `groupby`, a pandas frame or series, or a dict, whose labels the results then
        carry. Wrap an argument that all of them share in `bj.shared`.
        """
        return Batch(self.definition, args, kwargs)

    def _state(self) -> Parcel:
        parcel = pack(vars(self.definition))
        require_packed(parcel)
        return parcel

    @classmethod
    def _from_state(cls, state: Parcel) -> Model:
        fields = unpack(state)
        fields = {"function": fields} if isinstance(fields, Lost) else fields
        if isinstance(lost := fields["function"], Lost):
            reason = f"A stored model cannot be run, since {lost.reason}. Define it again."
            fields["function"] = Lost(reason)
        return Model(Definition(**fields))

    def __repr__(self) -> str:
        function = self.definition.function
        return f"<Model {getattr(function, '__name__', '')}{inspect.signature(function)}>"


@checked_names
def model(
    fn: Callable[..., Any] | None = None,
    *,
    precision: str = "float64",
    optimize: bool = True,
    coords: Mapping[str, Sequence[Any]] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    factors: Mapping[str, str] | None = None,
    device: Any = None,
    shard: str | None = None,
) -> Any:
    """Make a model of a NumPyro model function. Works as a decorator, with or without options.

    Args:
        precision: "float64", or "float32" for the arithmetic on rows, which every fit then checks
            against float64. The user's JAX settings are left alone.
        optimize: Whether the compiler may rewrite the density into a faster, equivalent one.
        coords: Labels along each named dimension. Plates are named dimensions.
        dims: The dimension along each axis of a site, where its plates do not say.
        factors: The role of each `factor` site, "prior" or "likelihood".
        device: Where the data live and the fits run: "cpu", "gpu", "gpu:1", a JAX device, or a list
            of devices, among which chains and data sets are shared out. By default JAX's own.
        shard: "rows" to share out the rows instead, by default among all devices. Under
            `jax.distributed`, each process then passes only its own rows.

    Example:
        >>> @bj.model
        ... def coin(flips):
        ...     bj.sample("flips", dist.Bernoulli(bj.sample("p", dist.Beta(1, 1))), obs=flips)
        >>> posterior = coin([1, 0, 1])
    """
    require_choice("precision", precision, ["float64", "float32"])
    if shard is not None:
        require_choice("shard", shard, ["rows"])
    placing = {"precision": precision, "device": devices.describe(device), "shard": shard}
    if device is not None:  # Refuse a missing one now.
        Placement.of(placing["device"], shard == "rows", False)
    for role in require_mapping("factors", factors).values():
        require_choice("role of a factor", role, ["prior", "likelihood"])
    optimize, factors = require_flag("optimize", optimize), dict(factors or {})
    coords = {name: list(labels) for name, labels in require_mapping("coords", coords).items()}
    dims = {
        site: [axes] if isinstance(axes, str) else list(axes)
        for site, axes in require_mapping("dims", dims).items()
    }

    def decorate(function: Callable[..., Any]) -> Model:
        if not callable(function):
            raise Error(f"`bj.model` takes a function, not {type(function).__name__}.")
        inner = function.definition.function if isinstance(function, Model) else function
        return Model(Definition(inner, optimize, coords, dims, factors, **placing))

    return decorate if fn is None else decorate(fn)


def from_log_density(fn: Callable[[Any], Any], init: Any) -> Posterior:
    """A posterior from a JAX function that maps a pytree of real arrays to a log density.

    `init` gives the shape of the pytree, and the point where searches start. Each leaf becomes a
    site named by its path, such as "a.b"; a lone array is called "x".

    Example:
        >>> posterior = bj.from_log_density(lambda p: -0.5 * p["mu"] ** 2, {"mu": 1.0})
    """

    def is_vector(item: Any) -> bool:
        return type(item) is list and bool(item) and all(map(np.isscalar, item))

    start = jax.tree.map(lambda leaf: np.array(leaf, float), init, is_leaf=is_vector)
    paths, treedef = jax.tree.flatten_with_path(start)
    shapes = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "x": leaf.shape
        for path, leaf in paths
    }

    def log_density() -> None:
        flat = [ImproperUniform(constraints.real, (), shape) for shape in shapes.values()]
        value = fn(jax.tree.unflatten(treedef, map(numpyro.sample, shapes, flat)))
        if np.shape(value) != ():
            raise ModelError(f"The log density has shape {np.shape(value)}. Sum it to a scalar.")
        numpyro.factor("log density", value)

    definition = Definition(log_density, start=start)
    return Posterior(ModelTarget(BoundModel(definition, Arguments((), {}, ()))))


@checked_names
@serial_blas
def prior_predictive(
    posterior: Posterior,
    *,
    draws: int = 1000,
    sites: Collection[str] | None = None,
    seed: int | None = None,
) -> dict[str, np.ndarray]:
    """Draw `sites` from the prior, as arrays shaped (1, draws, ...): by default all of them,
    observed ones included.

    Raises `ModelError` if the prior is improper, or includes a `factor`.

    Example:
        >>> bj.prior_predictive(coin([1, 0, 1]))["flips"].shape
        (1, 1000, 3)
    """
    model = target_of(posterior).model
    random = stream(resolve_seed(seed), Stream.PREDICT)
    return from_prior(model, require_count("draws", draws), random, sites)


@checked_names
@serial_blas
def marginalize(posterior: Posterior | Batch, sites: Collection[str] | None = None) -> Any:
    """Integrate latent sites out of a posterior by Laplace's method, as lme4 and TMB do.

    Every method accepts the result, and its modes and fits hold the integrated sites again, with
    their uncertainty. The integral is exact where those sites are Gaussian given the rest. A batch
    gives a batch.

    Args:
        sites: By default the random effects: Normal, multivariate Normal, log-normal and random
            walk sites whose scale is a parameter, centred or not.

    Raises `ModelError` if there are none, or if they are too many to treat as dense and have no
    structure.

    Example:
        >>> mode = bj.find_map(bj.marginalize(schools(effects, errors)))
    """
    if isinstance(posterior, Batch):
        with quietly():
            _, first = next(posterior.items())
        return posterior.marginalised(marginalize(first, sites).target().integrated)
    target = target_of(posterior)
    model = target.model
    if not (names := model.effects if sites is None else require_sites(model, sites)):
        known = ", ".join(site.name for site in model.trace.latents)
        raise ModelError(
            f"{model.name} has no random effects to integrate out: no Gaussian site whose "
            f"scale is a parameter. To name others, pass `sites` from: {known}."
        )
    return Posterior(marginalised(target, names))


@checked_names
@serial_blas
def jeffreys(posterior: Posterior, sites: Collection[str] | None = None) -> Posterior:
    """The same posterior with Jeffreys' prior in place of the priors of `sites`, by default all.

    The prior is derived from the Fisher information of the observed sites, on the supports that the
    model declares. It is not normalised, so the result has no evidence.

    Raises `ModelError` if the information of an observed site is unknown or singular.

    Example:
        >>> fit = bj.nuts(bj.jeffreys(coin([1, 0, 1])))  # Beta(2.5, 1.5)
    """
    target = target_of(posterior)
    model, layout = target.model, target.layout
    model.require_all_rows("Jeffreys' prior")
    if target.integrated or model.trace.discretes:
        raise ModelError(
            "Jeffreys' prior needs a likelihood with no site integrated or summed out."
        )
    names = require_sites(model, model.trace.unknowns if sites is None else sites)
    if not 0 < (size := layout.coordinates_of(names).sum()) <= _JEFFREYS:
        raise Error(
            f"Jeffreys' prior is for 1 to {_JEFFREYS} coordinates, and these sites have {size}."
        )
    result = target.with_priors("jeffreys", names)
    priors = [term.elements for term in result.model.trace.terms if term.name in names]
    trials = [nudged(target.centre, size) for size in (0, 0.1, 1e-9)]
    if not any(np.isfinite(sum(map(np.sum, evaluate(priors, layout.point(x))))) for x in trials):
        raise ModelError(
            f"The Fisher information of {', '.join(map(repr, names))} is singular: the data do not "
            "determine them all. Remove the redundant parameter, or name fewer `sites`."
        )
    return Posterior(result)
