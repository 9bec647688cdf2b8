"""Turn the verdict of a search into a sentence that names the site, the cause and the remedy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bayesjax.core.density import Kind
from bayesjax.frontend.checks import check_condition, first, row_name
from bayesjax.frontend.layout import Layout
from bayesjax.frontend.running import quote_line
from bayesjax.frontend.sites import Term
from bayesjax.graph.evaluate import evaluate, evaluate_all
from bayesjax.graph.nodes import Node, user_line, varying
from bayesjax.inference.undefined import first_origin, has_density, of_value, singular_factor
from bayesjax.optimize.outcome import FOUND, UNUSABLE, Outcome, Verdict
from bayesjax.posterior.bound import BoundModel
from bayesjax.posterior.target import Target
from bayesjax.runtime.errors import ConvergenceError, Error, ModelError

_NAMED = 6  # coordinates in one message
_NO_START = "No start with a finite density was found"
_CHECK_SITE = "Check the site's data and parameters, or pass an `init` where it is finite."


def _involved(outcome: Outcome) -> list[int]:
    return [int(index) for index in np.flatnonzero(np.nan_to_num(outcome.direction))]


def names_of(layout: Layout, outcome: Outcome) -> str:
    """The parameters that a verdict is about."""
    involved = _involved(outcome)
    names = list(dict.fromkeys(f"'{layout.name(index)}'" for index in involved[: 10 * _NAMED]))
    more = f" and {len(involved) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def values_of(layout: Layout, position: np.ndarray, coordinates: list[int]) -> str:
    """Such as "tau = 1e-09"."""
    params, shown = layout.constrain(position), {}
    for coordinate in coordinates[:_NAMED]:
        latent, index = layout.locate(coordinate)
        value = params[latent.name]
        value = value.flat[index] if value.shape == latent.position.shape else value
        text = np.array2string(np.asarray(value), threshold=6, formatter={"all": "{:.4g}".format})
        shown[layout.name(coordinate)] = " ".join(text.split())
    return ", ".join(f"{name} = {text}" for name, text in shown.items())


def _combination(layout: Layout, direction: np.ndarray) -> str:
    """Such as "a - b"."""
    involved, parts = np.flatnonzero(direction), []
    for index in involved[:_NAMED]:
        weight, name = direction[index] / direction[involved[0]], layout.name(int(index))
        name = name if layout.kinds[index] == Kind.REAL else f"unconstrained({name})"
        size = "" if f"{abs(weight):.3g}" == "1" else f"{abs(weight):.3g} * "
        parts.append(f"{'-' if weight < 0 else '+'} {size}{name}")
    return " ".join(parts).removeprefix("+ ") + (" ..." if len(involved) > _NAMED else "")


def no_mode(layout: Layout, outcome: Outcome) -> str:
    """Why a search that ran has no mode to show."""
    names = names_of(layout, outcome)
    values = values_of(layout, outcome.position, _involved(outcome))
    if outcome.verdict in (Verdict.RUNAWAY, Verdict.BOUNDARY):
        return (
            f"There is no mode: the density never falls as {names} runs away ({values}). Either "
            "the data are perfectly separated, or they bound it on one side only. Give it a "
            "proper prior, such as a Normal."
        )
    growing = (outcome.direction > 0) & (layout.kinds == Kind.LOG)
    if outcome.verdict is Verdict.COLLAPSE and np.array_equal(growing, outcome.direction != 0):
        return (
            f"There is no mode: the density keeps rising as {names} grows without bound "
            f"({values}). The data may favour the limiting model, such as a Poisson or a Normal. "
            "Use that, or give it a prior with a lighter tail."
        )
    if outcome.verdict is Verdict.COLLAPSE:
        return (
            f"There is no mode: the density keeps rising as {names} runs to the edge of its range "
            f"({values}). That is a funnel, or a scale collapsing onto the data. Use `bj.nuts`, "
            "or a prior that vanishes at the edge, such as an InverseGamma for a scale."
        )
    if outcome.verdict is Verdict.SINGULAR:
        along = f" along the direction {_combination(layout, outcome.direction)}"
        return (
            f"The Hessian is singular: the data and priors do not determine {names}"
            f"{along if outcome.factor is not None else ''}. Remove the redundant parameter or "
            "collinear column, or give it a prior that is not flat."
        )
    if outcome.out_of_steps:
        return (
            f"The search did not converge in its steps: {names} was still moving ({values}). "
            "Check that its prior is proper, pass a better `init`, or raise `max_steps`."
        )
    return (
        f"The search stalled where the gradient in {names} is not zero ({values}), so the density "
        "has a kink, a jump or too much rounding error there. Write it with smooth functions, "
        "declare bounds in the priors, or use `bj.nuts`."
    )


def _bad_value(model: BoundModel, position: np.ndarray) -> Error:
    point, summed = model.layout.point(position), model.compilation.summed
    # A term that a discrete site touches may be impossible in one state and harmless in the sum.
    for term in [*summed.terms, *model.trace.terms]:
        elements = evaluate([term.elements], point)[0]
        if np.isfinite(elements).all():
            continue
        index, origin = first(~np.isfinite(elements)), of_value([term], point)
        try:
            for condition in () if origin else term.conditions:
                check_condition(term, condition, model.arguments, point)
        except Error as error:
            return type(error)(f"{_NO_START}. {error}")
        start = f"{_NO_START}: the log density of site '{term.name}' is {elements[index]}"
        if origin:
            cause = f". At the first start, {origin.explanation()}"
        else:
            cause = f"{_first_infinity(term, point)}. {_CHECK_SITE}"
        return ModelError(f"{start}{row_name(index)}{cause}")
    return ModelError(f"{_NO_START}. Pass an `init` where it is finite.")


def _first_infinity(term: Term, point: dict[Node, object]) -> str:
    """The user's line where a number first stops being finite."""
    values = evaluate_all([term.elements], point)
    for node in varying([term.elements]):
        is_real = node.dtype is not None and node.dtype == np.float64
        if is_real and (line := user_line(node)) and not np.isfinite(values[node]).all():
            return f", starting at {quote_line(*line)}"
    return ""


def _bad_derivative(target: Target, outcome: Outcome) -> Error:
    if outcome.lacks_hessian:
        return ModelError(
            "The density and its gradient are finite, but its Hessian is NaN or infinite. Use "
            "`bj.nuts`, which needs none."
        )
    undefined = 1.0 * ~np.isfinite(outcome.gradient)
    names = names_of(target.layout, replace(outcome, direction=undefined))
    origin = first_origin(target, [outcome.position], gradient=True)
    cause = "look for `sqrt`, `norm` or `log` at zero, and for a branch of `jnp.where` that is NaN."
    return ModelError(
        f"The density is finite but its gradient{f' with respect to {names}' * bool(names)} is NaN "
        f"or infinite, and no start avoided that: {origin.explanation() if origin else cause}"
    )


@np.errstate(all="ignore")
def _numerical_stall(target: Target, outcome: Outcome) -> str | None:
    """Why a search stalled, if it is for a NaN just ahead or a matrix that is all but singular."""
    ahead = outcome.gradient * outcome.spread**2
    if outcome.factor is not None:
        ahead = outcome.factor @ (outcome.gradient @ outcome.factor)
    ahead = np.nan_to_num(ahead / max(1.0, np.abs(ahead / outcome.spread).max()))
    if origin := first_origin(target, outcome.position + np.outer(np.logspace(-6, 0, 7), ahead)):
        values = values_of(target.layout, outcome.position, _involved(outcome))
        return (
            f"The search stalled ({values}), since the density rises towards values at which it "
            f"is NaN: {origin.explanation()}"
        )
    if origin := singular_factor(target, outcome.position):
        return f"The search stalled amid rounding error: {origin.explanation()}"
    return None


def _inner_failure(marginal: Target, outcome: Outcome) -> Error | None:
    """A search stalls just short of where the inner one fails."""
    if not marginal.integrated or outcome.verdict in (Verdict.SINGULAR, *FOUND):
        return None
    ahead = np.nan_to_num(outcome.gradient * outcome.spread**2)
    for length in (0, 1e-3, 0.03, 1)[: 4 if outcome.verdict is Verdict.UNFINISHED else 1]:
        position = outcome.position + length * ahead
        if error := marginal.inner_failure(position):
            if origin := first_origin(marginal, [position]):
                message = f"The density is NaN where the search went: {origin.explanation()}"
                return ConvergenceError(message, marginal.layout.constrain(position))
            return error
    return None


def failure(target: Target, outcome: Outcome) -> Error:
    """The error for a search that found no mode."""
    layout, whole = target.layout, target.model
    if outcome.verdict is Verdict.UNFINISHED and (message := _numerical_stall(target, outcome)):
        return ConvergenceError(message, layout.constrain(outcome.position))
    if error := _inner_failure(target, outcome):
        return error
    if outcome.verdict not in UNUSABLE:
        rounding = " Rounding to float32 can cause this too: try precision='float64'."
        message = no_mode(layout, outcome) + rounding * target.model.placement.single
        return ConvergenceError(message, layout.constrain(outcome.position))
    position = target.lift_mode(outcome.position)
    point = whole.layout.point(position)
    # Some solvers call a value bad when only its gradient is.
    if outcome.verdict is Verdict.BAD_DERIVATIVE or has_density(whole, point):
        return _bad_derivative(target, outcome)
    return _bad_value(whole, position)
