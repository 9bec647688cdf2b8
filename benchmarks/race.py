"""Time an engine to a given accuracy.

Stopping rules differ between libraries, so a peer has a ladder of settings, cheapest first, and
only its first attempt that gets close enough is timed. bayesjax has one rung: its defaults.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import ClassVar

from benchmarks.tables import number
from benchmarks.worker import Failed, Worker

# In posterior standard deviations: less than the Monte Carlo error of 10,000 independent draws.
CLOSE_ENOUGH = 0.01
SEEDS = 3


@dataclass(frozen=True)
class Goal:
    distance: Callable[[dict], float]  # Of an engine's answer.
    cap: float  # Seconds for one call; no further seed starts once they are spent.
    tolerance: float = CLOSE_ENOUGH


@dataclass
class Outcome:
    HEADER: ClassVar = ("Seconds", "Distance", "Remark")  # Of `cells`.

    first: float = math.nan  # Seconds of the first call, compiling included.
    times: list[float] = field(default_factory=list)  # Of the seeds that got close enough.
    distances: list[float] = field(default_factory=list)  # Of every seed.
    served: list[dict] = field(default_factory=list)  # The rung of each of `times`.
    peak: float = math.nan
    failure: str = ""

    @property
    def seconds(self) -> float:
        return median(self.times) if self.times else math.nan

    @property
    def distance(self) -> float:
        return median(self.distances) if self.distances else math.nan

    @property
    def remark(self) -> str:
        misses = len(self.distances) - len(self.times)
        remarks = [f"{misses} of {len(self.distances)} too far" if misses else "", self.failure]
        return "; ".join(filter(None, remarks))

    def cells(self, time: str = "seconds") -> list[str]:
        return [number(getattr(self, time)), number(self.distance), self.remark]


def race(worker: Worker, method: str, ladder: Sequence[dict], goal: Goal) -> Outcome:
    """Call `method(seed, **rung)` for a few seeds, each climbing until it is close enough."""
    outcome, spent = Outcome(), 0.0
    try:
        first = worker.call(method, 0, limit=goal.cap, **ladder[0])
        outcome.first = first.seconds
        for seed in range(SEEDS):
            for rung in ladder:
                if seed == 0 and rung is ladder[0] and first.counts_as_repeat:
                    reply = first
                else:
                    reply = worker.call_compiled(method, seed, limit=goal.cap, **rung)
                distance, spent = goal.distance(reply.value), spent + reply.seconds
                if distance <= goal.tolerance:
                    outcome.times.append(reply.seconds)
                    outcome.served.append(rung)
                    break
            outcome.distances.append(distance)
            outcome.peak = reply.peak
            if spent > goal.cap:
                break
    except Failed as failure:
        outcome.failure = failure.headline
    return outcome
