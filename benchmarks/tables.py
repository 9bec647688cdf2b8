"""Markdown output shared by the benchmarks."""

import math
import sys
from collections.abc import Iterable, Sequence

TARGET_HEADER = ("Ratio", "Target", "Measured", "Verdict")


def number(value: float) -> str:
    """Three significant digits, without an exponent for large values."""
    if not math.isfinite(value):
        return "-"
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if abs(rounded) >= 100 else f"{rounded:.3g}"


def geometric_mean(values: Sequence[float]) -> float:
    """NaN if there are no values or one is missing, so that a gap never flatters a mean."""
    if not values or not all(value > 0 for value in values):
        return math.nan
    return math.exp(sum(map(math.log, values)) / len(values))


def least(values: Sequence[float]) -> float:
    """NaN if there are no values or one is missing."""
    return min(values) if values and not any(map(math.isnan, values)) else math.nan


def target_row(name: str, goal: float, ratio: float, at_most: bool = False) -> list[str]:
    met = ratio <= goal if at_most else ratio >= goal
    verdict = "no figure" if math.isnan(ratio) else "met" if met else "**missed**"
    return [name, f"{'at most' if at_most else 'at least'} {goal}x", number(ratio), verdict]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    return f"### {title}\n\n{body}\n"


def progress(message: str) -> None:
    """Progress goes to standard error, which leaves standard output as clean Markdown."""
    print(message, file=sys.stderr, flush=True)
