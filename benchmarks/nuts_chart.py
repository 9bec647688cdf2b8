"""The README's chart: the records of `benchmarks.nuts` as ratios to the best peer of each case."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.nuts_report import FIRST, RATE, Results, compare
from benchmarks.tables import geometric_mean

TITLES = {RATE: "Effective draws per second", FIRST: "Speed of a first fit"}


def draw(results: Results, path: Path) -> None:
    ratios = {
        measure: {case: compare(own, measure, "bayesjax").ratio for case, own in results.items()}
        for measure in TITLES
    }
    cases = sorted(results, key=ratios[RATE].get)
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    for axes, measure in zip(figure.subplots(1, 2, sharex=True, sharey=True), TITLES):
        values = [ratios[measure][case] for case in cases]
        colours = ["C0" if value > 1 else "C3" for value in values]
        bars = axes.barh(cases, [value - 1 for value in values], left=1, color=colours)
        axes.bar_label(bars, [f"{float(f'{value:.2g}'):g}x" for value in values], padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        title = f"{TITLES[measure]}: {geometric_mean(values):.1f}x"
        axes.set(xscale="log", title=title, xlabel="times the best peer")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlim(0.2 * min(1, *ratios[RATE].values()), 3 * max(ratios[RATE].values()))
    figure.savefig(path, dpi=110)
