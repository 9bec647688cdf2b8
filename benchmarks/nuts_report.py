"""Turn the records of `benchmarks.nuts` into figures, ratios and Markdown tables."""

import math
from collections.abc import Callable
from enum import IntEnum
from statistics import median
from typing import NamedTuple

from benchmarks.engines import CHAINS, DRAWS
from benchmarks.problems import CASES
from benchmarks.tables import TARGET_HEADER, geometric_mean, least, number, table, target_row

Records = dict[str, dict]  # By engine.
Results = dict[str, Records]  # By case.

LEGEND = f"""\
ESS per second is the median over the seeds whose answers were right. *wrong*: no answer was; such
a peer is used only where no peer is right. *capped*: the fit was stopped, and the figure is a
bound, which for ESS supposes at most {CHAINS * DRAWS:,} effective draws. *open*: a capped peer's
bound does not rule out that it is the best. A case without a right answer from bayesjax has no
ratio, and then neither has the mean.
"""


class Standing(IntEnum):
    """How far a figure can be relied on, best first."""

    RIGHT = 0
    WRONG = 1
    CAPPED = 2
    FAILED = 3


class Figure(NamedTuple):
    value: float
    standing: Standing
    note: str = ""

    def __str__(self) -> str:
        notes = [self.standing.name.lower() if self.standing else "", self.note]
        note = ", ".join(filter(None, notes))
        return number(self.value) + (f" ({note})" if note else "")


MISSING = Figure(math.nan, Standing.FAILED)


def is_peer(name: str) -> bool:
    return not name.startswith("bayesjax")


def ess_rate(record: dict) -> Figure:
    fits = record["fits"]
    if not fits:
        capped = record.get("capped_at")
        return Figure(CHAINS * DRAWS / capped, Standing.CAPPED) if capped else MISSING
    right = [fit for fit in fits if fit["right"]]
    rate = median(fit["ess"] / fit["seconds"] for fit in right or fits)
    if not right:
        return Figure(rate, Standing.WRONG)
    notes = [f"{len(fits) - len(right)} wrong"] if len(right) < len(fits) else []
    if len(fits) < 3:
        notes.append("1 seed" if len(fits) == 1 else "2 seeds")
    return Figure(rate, Standing.RIGHT, ", ".join(notes))


def first_fit(record: dict) -> Figure:
    if first := record.get("first"):
        standing = Standing.RIGHT if first["right"] else Standing.WRONG
        return Figure(record["compile_seconds"] + first["seconds"], standing)
    if capped := record.get("capped_at"):
        return Figure(record["compile_seconds"] + capped, Standing.CAPPED)
    return MISSING


class Measure(NamedTuple):
    title: str
    figure: Callable[[dict], Figure]
    power: int  # The figure to this power is a speed.


RATE = Measure("ESS per second", ess_rate, 1)
FIRST = Measure("Seconds to a first fit", first_fit, -1)


class Comparison(NamedTuple):
    ours: Figure
    peer: str
    theirs: Figure
    ratio: float  # Above one when bayesjax is faster.


def compare(records: Records, measure: Measure, ours: str, family: str = "") -> Comparison:
    """One of our engines against the best of the peers whose names start with `family`."""
    figures = {name: measure.figure(record) for name, record in records.items()}
    peers = {
        name: one for name, one in figures.items() if is_peer(name) and name.startswith(family)
    }

    def speed(figure: Figure) -> float:
        return figure.value**measure.power

    best = min(peers, key=lambda name: (peers[name].standing, -speed(peers[name])), default="-")
    mine, theirs = figures.get(ours, MISSING), peers.get(best, MISSING)
    bounds = [speed(one) for one in peers.values() if one.standing == Standing.CAPPED]
    if any(bound > speed(theirs) for bound in bounds):
        best += " (open)"
    comparable = mine.standing == Standing.RIGHT and speed(theirs) > 0
    return Comparison(mine, best, theirs, speed(mine) / speed(theirs) if comparable else math.nan)


def _ratios(results: Results, measure: Measure, ours: str, family: str = "") -> list[float]:
    return [compare(records, measure, ours, family).ratio for records in results.values()]


def _comparison_table(results: Results, measure: Measure, other: str) -> str:
    """Ratios for bayesjax, and for one `other` of our engines."""
    columns = [("bayesjax", ""), ("bayesjax", "numpyro"), (other, "")]
    ratios = [_ratios(results, measure, *column) for column in columns]
    rows = []
    for (case, records), *row in zip(results.items(), *ratios, strict=True):
        best = compare(records, measure, "bayesjax")
        rows.append([case, best.ours, best.peer, best.theirs, *map(number, row)])
    rows.append(["**geometric mean**", "", "", "", *(number(geometric_mean(r)) for r in ratios)])
    header = ["Case", "bayesjax", "Best peer", "Its figure", "Ratio", "Ratio to NumPyro"]
    return table(measure.title, [*header, f"Ratio of {other}"], rows)


def _engine_table(results: Results, title: str, cell: Callable[[dict], object], skip="") -> str:
    names = dict.fromkeys(name for records in results.values() for name in records if name != skip)
    rows = [
        [case, *(cell(records[name]) if name in records else "" for name in names)]
        for case, records in results.items()
    ]
    return table(f"{title}, every engine", ["Case", *names], rows)


def targets(results: Results) -> list[tuple[str, float, float]]:
    """Each target's description, the ratio it asks for, and the ratio measured."""
    small = {case: records for case, records in results.items() if CASES[case].small}

    def mean(measure: Measure, family: str = "") -> float:
        return geometric_mean(_ratios(results, measure, "bayesjax", family))

    worst_rate = least(_ratios(results, RATE, "bayesjax"))
    worst_cached = least(_ratios(small, FIRST, "bayesjax-cached"))
    return [
        ("ESS per second against NumPyro, geometric mean", 2.5, mean(RATE, "numpyro")),
        ("First fit against NumPyro, geometric mean", 2.5, mean(FIRST, "numpyro")),
        ("ESS per second against the best peer, geometric mean", 5, mean(RATE)),
        ("ESS per second against the best peer, worst case", 2, worst_rate),
        ("First fit against the best peer, geometric mean", 3, mean(FIRST)),
        ("Cached first fit against the best peer, worst small case", 5, worst_cached),
    ]


def _remarks(results: Results) -> list[list[str]]:
    rows = []
    for case, records in results.items():
        for name, record in records.items():
            remarks = [record["error"]] if "error" in record else []
            if "capped_at" in record:
                remarks.append(f"stopped after {record['capped_at']:g} s")
            for fit in record["fits"]:
                seed = f"seed {fit['seed']}"
                if not fit["right"]:
                    remarks.append(f"{seed} wrong: z = {fit['z']:.1f} for {fit['label']}")
                if fit["compilations"]:
                    remarks.append(f"{seed} includes compiling")
                if "InferenceWarning" in fit["warnings"]:
                    remarks.append(f"{seed} warned")
            if remarks:
                rows.append([case, name, "; ".join(remarks)])
    return rows


def report(results: Results) -> str:
    goals = [target_row(*target) for target in targets(results)]
    sections = [
        _comparison_table(results, RATE, "bayesjax-plain"),
        _comparison_table(results, FIRST, "bayesjax-cached"),
        table(f"Targets, on {len(results)} of {len(CASES)} cases", TARGET_HEADER, goals),
        LEGEND,
        _engine_table(results, RATE.title, ess_rate, skip="bayesjax-cached"),
        _engine_table(results, FIRST.title, first_fit),
        _engine_table(
            results, "Seconds to import", lambda one: number(one.get("import_seconds", math.nan))
        ),
        table("Remarks", ["Case", "Engine", "Remark"], _remarks(results)),
    ]
    return "\n".join(sections)
