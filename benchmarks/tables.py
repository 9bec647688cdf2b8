"""Markdown output shared by the benchmarks."""

import math
import sys
from collections.abc import Iterable, Sequence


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


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    body = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    return f"### {title}\n\n{body}\n"


def progress(message: str) -> None:
    """Progress goes to standard error, which leaves standard output as clean Markdown."""
    print(message, file=sys.stderr, flush=True)
