"""The results of fitting many data sets. Every array has a leading axis over them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from bayesjax.core.density import split
from bayesjax.core.findings import Finding
from bayesjax.frontend.roster import Indexed, Roster
from bayesjax.posterior.bound import Labels
from bayesjax.results.convergence import unwrapped
from bayesjax.results.fit import Fit
from bayesjax.results.members import Arrays, Members
from bayesjax.results.mode import Mode
from bayesjax.results.result import Result
from bayesjax.results.summary import Displayed, element_labels, summarise
from bayesjax.runtime.errors import Error
from bayesjax.runtime.lazy import pd
from bayesjax.runtime.options import checked_names, require_flag, select

_SHOWN = 8  # columns, and messages
_SPARSE = 10  # columns of a wide table for each element of a site, at most


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Batched[T](Indexed[T], Result, Displayed):
    status: np.ndarray
    messages: dict[Any, str]
    findings: list[Finding]
    seed: int
    labels: Labels  # of the sites
    method: str
    roster: Roster
    members: Members | None = None
    # The data sets whose sites have other labels than `labels`, after those.
    relabelled: tuple[tuple[Labels, list[int]], ...] = ()

    @property
    def ok(self) -> np.ndarray:
        """Which data sets were fitted and passed every check."""
        return self.status == "ok"

    @property
    def warnings(self) -> list[str]:
        """The `messages`, each after the label of its data set."""
        return [f"{self.roster.text(at)}: {text}" for at, text in self._messages.items()]

    @cached_property
    def _messages(self) -> dict[int, str]:
        """By position."""
        return dict(zip(np.flatnonzero(~self.ok).tolist(), self.messages.values()))

    def _announcement(self) -> list[str]:
        if not self.messages:
            return []
        failed = np.flatnonzero(self.status == "failed")
        at = failed[0] if failed.size else min(self._messages)
        return [
            f"Of {len(self):,} data sets, {failed.size:,} failed and "
            f"{len(self.messages) - failed.size:,} drew warnings; see `status` and `messages`. "
            f"Data set {self.roster.text(at)}: {self._messages[at]}"
        ]

    def _sound(self) -> list[int]:
        return np.flatnonzero(self.status != "failed").tolist()

    def _require_members(self) -> Members:
        if self.members is None:
            raise Error(
                "This result was stored by release 0.2, which kept neither the model nor the data "
                "of a batch. Its arrays and its `summary()` need neither. Fit the batch again to "
                "take one data set out of it."
            )
        return self.members

    def _assembled(self, position: int, **arrays: Any) -> Any:
        members, name = self._require_members(), self.roster.text(position)
        if self.status[position] == "failed":
            raise Error(
                f"Data set {name} failed, so it has no result; `items()` leaves such ones out. "
                f"{self._messages[position]}"
            )
        findings = [
            replace(
                finding,
                text=finding.text.removeprefix(f"{name}: "),
                numbers={k: v for k, v in finding.numbers.items() if k != "data_set"},
            )
            for finding in self._findings.get(position, ())
        ]
        return members.result(position, {"seed": self.seed, **arrays}, findings)

    @cached_property
    def _findings(self) -> dict[float, list[Finding]]:
        found: dict[float, list[Finding]] = {}
        for finding in self.findings:
            found.setdefault(finding.numbers["data_set"], []).append(finding)
        return found

    def _stored(self) -> Members:
        def probes() -> Any:
            sound = self._sound()
            return tuple(map(self._member, sorted({sound[0], sound[len(sound) // 2], sound[-1]})))

        return self._require_members().stored(probes)

    def with_model(self, model: Any) -> Self:
        """This result with its model's code given again, as after a change of Python. Raises
        `ModelError` if the density of the first, the middle or the last data set differs."""
        return replace(self, members=self._stored().with_model(model))

    def _state(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return state | {"members": self.members and self._stored().state}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        members = state.get("members") and Members(**state["members"], bound=None)
        numbered = Roster(range(len(state["status"])))
        return super()._from_state({"roster": numbered, **state, "members": members})

    def _names(self, site: str, shape: tuple[int, ...], long: bool) -> list[tuple[Any, list[str]]]:
        """Sets of data sets, each with its names for a site's elements. Later sets overrule. Labels
        that few of them share would leave the columns of a wide table all but empty, so it
        has positions instead, as in `mean[#0]`."""
        found = []
        for labels, chosen in ((self.labels, slice(None)), *self.relabelled):
            given = zip(labels.get(site, ()), shape)
            axes = [own and [*own[:size], *range(len(own), size)] for own, size in given]
            found.append((chosen, element_labels(site, shape, axes)))
        is_sparse = len({name for _, names in found for name in names}) > _SPARSE * len(found[0][1])
        if is_sparse and not long:
            positions = [[f"#{at}" for at in range(size)] for size in shape]
            return [(slice(None), element_labels(site, shape, positions))]
        return found

    def _table(self, sites: Arrays, columns: list[str], long: bool) -> pd.DataFrame:
        """`sites` have a last axis over the `columns`, the first of which is the estimate."""
        numbers, codes, count = dict[str, int](), [np.zeros((len(self), 0), int)], len(self)
        for site, array in sites.items():
            codes.append(np.empty((count, array[0].size // len(columns)), int))
            for chosen, names in self._names(site, array.shape[1:-1], long):
                codes[-1][chosen] = [numbers.setdefault(name, len(numbers)) for name in names]
        flat = [a.reshape(count, -1, len(columns)) for a in sites.values()]
        values = np.hstack([np.zeros((count, 0, len(columns))), *flat])
        is_failed = (self.status == "failed")[:, None]
        rows, places = np.nonzero(~np.isnan(values[..., 0]) | (is_failed & long))
        used, elements = np.unique(np.hstack(codes)[rows, places], return_inverse=True)
        values, names = values[rows, places], np.array(list(numbers), object)[used]
        if long:
            keys = [self.index.get_level_values(k)[rows] for k in range(self.index.nlevels)]
            index = pd.MultiIndex.from_arrays([*keys, pd.Index(names[elements], name="element")])
            table = pd.DataFrame(values, index, columns)
        else:
            wide, ends = np.full((count, len(names), len(columns)), np.nan), ["", *columns[1:]]
            wide[rows, elements] = values
            titles = [f"{name} {end}" if end else name for name in names for end in ends]
            table = pd.DataFrame(wide.reshape(count, -1), self.index, titles)
        table.insert(0, "status", self.status[rows] if long else self.status, allow_duplicates=True)
        return table

    def _estimates(self) -> Arrays:
        raise NotImplementedError

    def _display(self) -> tuple[pd.DataFrame, str, list[str]]:
        words, counts = np.unique(self.status, return_counts=True)
        tally = ", ".join(f"{count:,} {word}" for word, count in zip(words, counts))
        estimates = {name: array[..., None] for name, array in self._estimates().items()}
        table = self._table(estimates, [""], long=False).iloc[:, : 1 + _SHOWN]
        table.index = pd.Index(map(self.roster.text, range(len(self))))
        return table, f"{len(self):,} data sets: {tally}", self.warnings[:_SHOWN]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchMode(_Batched[Mode]):
    """The modes of a batch. `modes[label]` or `modes[i]` is the `Mode` of one data set; where
    labels are numbers, an integer is always a label. Arrays follow `index`, and are NaN for a
    failed data set and past the end of a short one.

    Attributes:
        status: For each data set, "ok", "warned" or "failed".
        messages: By label, what went wrong with each of the others.
        findings: Those of every data set, with its position as the number "data_set".
        params, standard_errors, log_density: As in a `Mode`, by data set.
    """

    params: Arrays
    standard_errors: Arrays
    log_density: np.ndarray

    def _member(self, position: int) -> Mode:
        mode = self._assembled(position, params={k: v[position] for k, v in self.params.items()})
        vars(mode)["standard_errors"] = {
            name: np.array(self.standard_errors[name][(position, *map(slice, value.shape))])
            for name, value in mode.params.items()
        }
        return mode

    def _estimates(self) -> Arrays:
        return self.params

    @checked_names
    def summary(self, *, sites: Collection[str] | None = None, long: bool = False) -> pd.DataFrame:
        """A row for each data set: its status, and for each element of `sites`, by default all,
        columns such as "b" and "b std_error". With `long`, a row for each data set and element,
        with the columns of a `Mode`'s summary."""
        params = select(self.params, sites)
        both = {name: np.stack([a, self.standard_errors[name]], -1) for name, a in params.items()}
        return self._table(both, ["estimate", "std_error"], require_flag("long", long))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchFit(_Batched[Fit]):
    """Draws for a batch. `fits[label]` or `fits[i]` is the `Fit` of one data set; where labels are
    numbers, an integer is always a label. Arrays follow `index`, and are NaN for a failed data set
    and past the end of a short one.

    Attributes:
        status, messages, findings: As in a `BatchMode`.
        draws: Each latent and deterministic site, as (data set, chain, draw, ...).
        checks: By data set, "pareto_k" for Laplace; "max_r_hat", "min_ess" and "divergences" for
            NUTS.
    """

    draws: Arrays
    checks: Arrays
    periods: dict[str, tuple[np.ndarray, np.ndarray]] | None = None  # of the sites that are angles

    def _member(self, position: int) -> Fit:
        return self._assembled(position, draws={k: v[position] for k, v in self.draws.items()})

    def _by_chain(self, sites: Collection[str] | None) -> Arrays:
        """As the draws of one fit, in which the data sets are a site's first axis."""
        draws = {name: np.moveaxis(a, 0, 2) for name, a in select(self.draws, sites).items()}
        return unwrapped(draws, self.periods or {})

    def _estimates(self) -> Arrays:
        return {name: array.mean(axis=(0, 1)) for name, array in self._by_chain(None).items()}

    @checked_names
    def summary(
        self,
        *,
        prob: float = 0.9,
        interval: str = "eti",
        sites: Collection[str] | None = None,
        long: bool = False,
    ) -> pd.DataFrame:
        """A row for each data set: its status, and for each element of `sites`, by default all,
        what a `Fit`'s summary has, in columns such as "b" (the mean), "b sd" and "b 5%". With
        `long`, a row for each data set and element, with the columns of a `Fit`'s summary."""
        draws, long = self._by_chain(sites), require_flag("long", long)
        table = summarise(draws, prob=prob, interval=interval, mcmc=self.method == "nuts")
        shapes = [array.shape[2:] for array in draws.values()]
        pieces = split(table.to_numpy().T, tuple(shapes))
        found = {name: np.moveaxis(piece, 0, -1) for name, piece in zip(draws, pieces)}
        return self._table(found, list(table.columns), long)
