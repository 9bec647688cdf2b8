"""Methods measured against the exact answer, or against NUTS."""

from __future__ import annotations

import html
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from bayesjax.core.findings import Finding, labelled, listed, warnings_in
from bayesjax.results import marginals, plots, verdicts
from bayesjax.results.fit import Fit
from bayesjax.results.marginals import Marginals
from bayesjax.results.mode import Mode
from bayesjax.results.result import Result
from bayesjax.results.summary import element_labels, html_table, text_table
from bayesjax.results.verdicts import BAD, CLOSE, GOOD, TOLERANCE, Errors, Ruling
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import checked_names, require_names, select, suggestion

type Values = dict[str, np.ndarray]

_INITIALS = {"map", "mle", "nuts", "lbfgs", "bfgs", "gd", "sgd"}
_STATISTICS = ("estimate of", "5% point of", "95% point of")
_ROWS = 30  # of estimates, which leave room on a screen for the verdict
_OF_DIVERGENCES = ("divergences", "inner_search_failed")
_FARTHEST = 64  # times the draws, past which a close call is as good as a tie


def checked_tolerance(tolerance: Any) -> tuple[float, float]:
    """The limits for an estimate and for an end of an interval, from one number or both."""
    if isinstance(tolerance, Real) and not isinstance(tolerance, bool):
        pair = [float(tolerance), float(f"{float(tolerance) * TOLERANCE[1] / TOLERANCE[0]:.12g}")]
    else:
        pair = list(tolerance) if isinstance(tolerance, tuple | list | np.ndarray) else []
    valid = [float(n) for n in pair if isinstance(n, Real) and float(n) > 0]
    if len(pair) != 2 or len(valid) != 2 or min(valid) == np.inf:
        raise Error(
            "`tolerance` must be a positive number of posterior standard deviations, or a pair of "
            f"them for the estimates and the intervals, not {tolerance!r}."
        )
    return valid[0], valid[1]


def chosen_elements(
    shapes: Mapping[str, tuple[int, ...]], labels: Mapping[str, Any], sites: Collection[str]
) -> dict[str, np.ndarray]:
    """For each site that `sites` name, whole or by elements, which of its elements they do."""
    chosen: dict[str, np.ndarray] = {}
    for name in require_names("sites", sites):
        site = name if name in shapes else next((s for s in shapes if name.startswith(s + "[")), "")
        if not site:
            raise Error(
                f"There is no continuous site '{name}' to judge. {suggestion(name, shapes)}"
            )
        named: Any = np.ones(np.prod(shapes[site], dtype=int), bool)
        if site != name:
            named = np.equal(texts := element_labels(site, shapes[site], labels.get(site)), name)
            if not named.any():
                raise Error(f"There is no element '{name}'. Choose from: {listed(texts)}.")
        chosen[site] = named | chosen.get(site, False)
    if not any(named.any() for named in chosen.values()):
        raise Error("There is nothing to compare. Name some `sites`.")
    return chosen


def diverged_by_chance(fit: Fit, growth: int) -> bool:
    """Whether a run of `growth` times the usual length, which began without a divergence, has had
    no more than one in each such length. An ordinary run would often pass at that rate."""
    return growth > 1 and fit.diagnostics is not None and fit.diagnostics.divergences <= growth


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """The result of `compare`.

    Attributes:
        results: The `Mode` or `Fit` of each method that gave one, in the labels that it found.
        failures: The message of each method that did not.
        seconds: For each method, the time that an ordinary fit spent compiling and running.
        sites: The sites or elements that are judged.
        reference: What they are measured against, "exact" or "nuts".
        tolerance: The errors allowed in an estimate and in an end of its interval, in posterior
            standard deviations.
        aligned: For a mixture, each method's `draws` or `params` with the components in one order.
        growth: For each method that drew more to settle a close call, how many times as many.
        extra_seconds: The time that those draws took.
    """

    results: Mapping[str, Any]
    failures: Mapping[str, str]
    seconds: Mapping[str, tuple[float, float]]
    sites: list[str]
    reference: str = "nuts"
    tolerance: tuple[float, float] = TOLERANCE
    aligned: Mapping[str, Values] = field(default_factory=dict)
    growth: Mapping[str, int] = field(default_factory=dict)
    extra_seconds: float = 0.0
    latents: list[str] = field(default_factory=list)  # the continuous ones
    standard_errors: Mapping[str, Values] = field(default_factory=dict)  # of modes, as `aligned`
    checks: list[Finding] | None = None  # of the reference, once its labels are aligned

    def _state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Comparison:
        return cls(**{"latents": state["sites"], **state})

    @property
    def seed(self) -> int:
        """The seed that reproduces every method."""
        return self.results[self.reference].seed

    def _findings_of(self, method: str) -> list[Finding]:
        findings = self.results[method].findings
        if self.checks is None:
            return findings
        # The reference's checks say whether the other modes differ by more than their labels.
        others = [finding for finding in findings if finding.code != "other_mode"]
        return self.checks if method == self.reference else others

    @property
    def findings(self) -> list[Finding]:
        """Those of each method. A mixture's leave out what its labels alone would cause."""
        return [f for name in self.results for f in labelled(name, self._findings_of(name))]

    @property
    def _alarms(self) -> list[Finding]:
        """The reference's warnings, but for those that it owes to running on."""
        fit, growth = self.results[self.reference], self.growth.get(self.reference, 1)
        excused = _OF_DIVERGENCES if diverged_by_chance(fit, growth) else ()
        findings = self._findings_of(self.reference)
        return [f for f in findings if f.is_warning and f.code not in excused]

    def _announcement(self) -> list[str]:
        return warnings_in(self._alarms)

    @property
    def _doubts(self) -> list[str]:
        return warnings_in(doubts(self))

    def with_model(self, model: Any) -> Comparison:
        """This comparison with its model's code given again, as `Fit.with_model` does it."""
        return replace(self, results={k: v.with_model(model) for k, v in self.results.items()})

    @checked_names
    def judge(self, *, tolerance: Any = None, sites: Collection[str] | None = None) -> Comparison:
        """The same fits, judged with another `tolerance` or on other `sites`, as `compare` takes
        those. It draws nothing more."""
        limits = self.tolerance if tolerance is None else checked_tolerance(tolerance)
        names = self.sites if sites is None else require_names("sites", sites)
        judged = replace(self, tolerance=limits, sites=names)
        judged._chosen  # noqa: B018  (checks the names)
        return judged

    @cached_property
    def _chosen(self) -> dict[str, np.ndarray]:
        fit = self.results[self.reference]
        shapes = {name: a.shape[2:] for name, a in fit.draws.items() if a.dtype == np.float64}
        return chosen_elements(shapes, fit.labels, self.sites)

    @cached_property
    def _names(self) -> list[str]:
        fit, names = self.results[self.reference], list[str]()
        for site, chosen in self._chosen.items():
            texts = element_labels(site, fit.draws[site].shape[2:], fit.labels.get(site))
            names += itertools.compress(texts, chosen)
        return names

    def _flat(self, values: Mapping[str, Any]) -> np.ndarray:
        return np.concatenate([np.ravel(values[site]) for site in self._chosen])

    def _measured(self, method: str) -> Marginals:
        result, sites, aligned = self.results[method], [*self._chosen], self.aligned.get(method)
        if isinstance(result, Fit):
            return marginals.of_fit(result, sites, self.latents, aligned)
        if method in self.standard_errors:
            errors = self._flat(self.standard_errors[method])
        else:
            errors = result.summary(sites=sites)["std_error"].to_numpy()
        return marginals.of_mode(self._flat(aligned or result.params), errors)

    @cached_property
    def _marginals(self) -> dict[str, Marginals]:
        fit, found = self.results[self.reference], {m: self._measured(m) for m in self.results}
        turns = self._flat({
            site: np.broadcast_to(fit.source.periods.get(site, (0, np.nan))[1], array.shape[2:])
            for site, array in select(fit.draws, self._chosen).items()
        })  # fmt: skip
        # Two estimates of an angle may lie on either side of its seam.
        centre, kept = found[self.reference].estimate, np.flatnonzero(self._flat(self._chosen))
        return {
            m: own.moved(np.nan_to_num(turns * np.rint((centre - own.estimate) / turns))).taken(
                kept
            )
            for m, own in found.items()
        }

    @cached_property
    def _errors(self) -> dict[str, Errors]:
        found, truth = self._marginals, self._marginals[self.reference]
        return {m: verdicts.errors(own, truth) for m, own in found.items() if m != self.reference}

    @cached_property
    def _rulings(self) -> dict[str, Ruling]:
        judged = {} if self._doubts else self._errors
        return {method: verdicts.ruling(own, self.tolerance) for method, own in judged.items()}

    @property
    def verdicts(self) -> dict[str, str]:
        """For each method but the reference: "good enough", "not good enough", "too close to
        call", "no answer", or "cannot be judged" if the reference failed its checks."""
        found = dict.fromkeys(self.results, "cannot be judged")
        found |= dict.fromkeys(self.failures, "no answer")
        found |= {method: ruling.verdict for method, ruling in self._rulings.items()}
        return {method: found[method] for method in self.seconds if method != self.reference}

    def summary(self, *, sites: Collection[str] | None = None) -> pd.DataFrame:
        """The `estimates` of `sites`, by default those that are judged."""
        return (self if sites is None else self.judge(sites=sites)).estimates

    @property
    def estimates(self) -> pd.DataFrame:
        """A row for each element and method: the estimate (mode or mean), its sd or standard
        error, a 90% interval, how far the estimate and the worse end of the interval are from the
        reference, in posterior standard deviations, and the Monte Carlo errors of those two."""
        return self._table(np.arange(len(self._names)))

    def _table(self, elements: np.ndarray) -> pd.DataFrame:
        columns = ["estimate", "sd", "5%", "95%"]
        columns += ["estimate_error", "interval_error", "estimate_mcse", "interval_mcse"]
        cells = np.full((len(self.results), len(columns), len(elements)), np.nan)
        for rows, (method, own) in zip(cells, self._marginals.items()):
            rows[[0, 2, 3]], rows[1] = own.points[:, elements], own.sd[elements]
            if errors := self._errors.get(method):
                worse = 1 + np.abs(errors.found[1:, elements]).argmax(axis=0)
                rows[4:6] = errors.found[0, elements], np.abs(errors.found[worse, elements])
                rows[6:] = errors.mcse[0, elements], errors.mcse[worse, elements]
        levels = [[self._names[element] for element in elements], list(self.results)]
        index = pd.MultiIndex.from_product(levels, names=["parameter", "method"])
        return pd.DataFrame(cells.transpose(2, 0, 1).reshape(len(index), -1), index, columns)

    @property
    def methods(self) -> pd.DataFrame:
        """A row for each method: its times in seconds, its worst errors, its verdict, whether that
        is `good_enough`, and the element that does most to decide it."""
        rows, found = {}, self.verdicts
        for method, seconds in self.seconds.items():
            errors, ruling = self._errors.get(method), self._rulings.get(method)
            sizes = np.fmax.reduce(np.abs(errors.found), axis=1) if errors else np.full(3, np.nan)
            verdict = found.get(method, "reference")
            good = not self._doubts if method == self.reference else verdict == GOOD
            element = self._names[ruling.element] if ruling else ""
            rows[method] = [*seconds, sizes[0], np.fmax(*sizes[1:]), good, verdict, element]
        columns = ["compile_s", "run_s", "estimate_error", "interval_error", "good_enough"]
        return pd.DataFrame.from_dict(rows, "index", columns=[*columns, "verdict", "element"])

    def _sentence(self, method: str) -> str:
        result, name = self.results.get(method), method.upper() if method in _INITIALS else method
        if isinstance(result, Mode) and result.integrated:
            name = f"marginal {name}"
        elif isinstance(result, Mode) and any(f.code == "joint_mode" for f in result.findings):
            name = f"joint {name}"
        name = name[0].upper() + name[1:]
        if result is None:
            return f"{name} gave no answer. {self.failures[method]}"
        (verdict, statistic, element), errors = self._rulings[method], self._errors[method]
        if verdict == GOOD:
            truth = "NUTS" if self.reference == "nuts" else "the exact answer"
            return f"{name} is good enough: it agrees with {truth}."
        what = f"{_STATISTICS[statistic]} {self._names[element]}"
        size, noise = abs(errors.found[statistic, element]), errors.mcse[statistic, element]
        if np.isnan(size):
            return (
                f"{name} is {verdict}: {'it' if verdict == BAD else 'the reference'} has no {what}."
            )
        style = f".{2 + (noise < 0.005)}f" if size < 1000 else ".2g"
        text = (
            f"{name} is {verdict}: its {what} is off by {size:{style}} ± {noise:{style}} "
            f"posterior standard deviations, and {self.tolerance[statistic > 0]:g} is allowed."
        )
        farthest = _FARTHEST * self.growth.get(self.reference, 1)
        if verdict == CLOSE and (growth := growth_to_settle(self, [method], farthest)):
            text += f" `max_growth={max(growth.values())}` may settle it."
        return text

    def _verdict(self) -> list[str]:
        if why := " ".join(self._doubts):
            lines = [f"NUTS failed its checks, so nothing can be judged against it. {why}"]
        else:
            lines = [*map(self._sentence, self.verdicts)]
        modes = [own for own in self.results.values() if isinstance(own, Mode)]
        notes = [f for own in modes for f in own.findings if f.code == "marginalised"]
        notes += [f for f in self.checks or [] if f.code == "labels_aligned"]
        if not set(self.latents) <= set(self.sites):
            lines.append(f"This is of {listed(self.sites)} alone.")
        return [*lines, *dict.fromkeys(finding.text for finding in notes)]

    @property
    def verdict(self) -> str:
        """Whether the cheap answers were good enough, in words."""
        return "\n".join(self._verdict())

    def _worst(self) -> np.ndarray:
        """The elements, from each method's worst in turn."""
        places = np.full(len(self._names), np.inf)
        for errors in self._errors.values():
            sizes = np.fmax.reduce(verdicts.shares(np.abs(errors.found), self.tolerance))
            places = np.fmin(places, np.argsort(np.argsort(-sizes, kind="stable")))
        places[[ruling.element for ruling in self._rulings.values()]] = -1
        return np.argsort(places, kind="stable")

    def plot(self, *, sites: Collection[str] | None = None) -> plots.Figure:
        """Each method's marginals over the reference's, and its time against its worst error.
        Of many elements it shows the worst, unless `sites` are named."""
        views = dict(self.results)
        for method, values in self.aligned.items():
            key = "draws" if isinstance(views[method], Fit) else "params"
            views[method] = replace(views[method], **{key: values})
        truth = views[self.reference]
        if sites is None and self.sites == self.latents:
            found = plots.elements(truth.unwrapped_draws(self.sites), truth.labels, None)
        else:
            found = plots.elements(
                truth.draws, truth.labels, self.sites if sites is None else sites
            )
        if sites is None and len(found) > plots.MARGINALS:
            worst = (self._names[element] for element in self._worst())
            found = {name: found[name] for name in worst if name in found}
        table = self.methods
        shares = (table[["estimate_error", "interval_error"]] / [*self.tolerance]).max(axis=1)
        table = table.assign(share=shares)
        return plots.comparison(found, views, self.standard_errors, table, self.reference)

    def _tables(self) -> list[tuple[pd.DataFrame, str, list[str]]]:
        methods = self.methods[
            ["verdict", "compile_s", "run_s", "estimate_error", "interval_error"]
        ]
        most, seconds = max(self.growth.values(), default=1), self.extra_seconds
        further = [f"Settling the verdict took {seconds:.2g} s more, for {most} times the draws."]
        count, shown = len(self._names), max(_ROWS // len(self.results), 1)
        table = self._table(self._worst()[:shown] if count > shown else np.arange(count))
        table = table.iloc[:, :6].set_axis(["  ".join(pair) for pair in table.index])
        title = f": the worst {shown} of {count:,} elements; `estimates` has all" * (count > shown)
        said = set(self._doubts)
        notes = [
            f"{method}: {text}"
            for method in self.results
            for text in warnings_in(self._findings_of(method))
            if method != self.reference or text not in said
        ]
        parts = (methods, "Methods", further * (most > 1)), (table, f"Estimates{title}", notes)
        return [(own.astype(object).where(own.notna(), ""), *rest) for own, *rest in parts]  # type: ignore[misc]

    def __repr__(self) -> str:
        return "\n\n".join(
            [self.verdict, *(text_table(*parts) for parts in self._tables())]
        ).lstrip()

    def _repr_html_(self) -> str:
        lines = [f"<p><strong>{html.escape(line)}</strong></p>\n" for line in self._verdict()]
        return "".join([*lines, *(html_table(*parts) for parts in self._tables())])


def doubts(comparison: Comparison) -> list[Finding]:
    """Why the reference is none."""
    alarms = comparison._alarms if comparison.reference == "nuts" else []
    return [finding for finding in alarms if finding.code != "no_observations"]


def growth_to_settle(comparison: Comparison, methods: Collection[str], most: int) -> dict[str, int]:
    """Which methods should make how many times their usual draws, up to `most`, so that the errors
    that these `methods` show now would be clear. The reference grows as far as any of them needs,
    and each of those only as far as it then must."""
    reference, found = comparison.reference, comparison._marginals
    had = {method: comparison.growth.get(method, 1) for method in found}

    def settles(method: str, own: int, of_reference: int) -> bool:
        sides = (method, own), (reference, of_reference)
        errors = verdicts.errors(*(found[m].grown(max(times / had[m], 1)) for m, times in sides))
        return verdicts.ruling(errors, comparison.tolerance).verdict != CLOSE

    steps = [2**power for power in range(most.bit_length())]
    needs = {m: next((n for n in steps[1:] if settles(m, n, n)), 0) for m in methods}
    growth = {reference: max(needs.values(), default=0)}
    for method in (m for m in methods if needs[m] and isinstance(comparison.results[m], Fit)):
        enough = (n for n in steps if settles(method, n, growth[reference]))
        growth[method] = next(enough, needs[method])
    return {method: times for method, times in growth.items() if times > had[method]}
