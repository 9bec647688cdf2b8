"""The tables of the heavy benchmark, from its stored results."""

import math
import statistics

from benchmarks import heavy_held_out
from benchmarks.engines import CHAINS, DRAWS
from benchmarks.tables import TARGET_HEADER, geometric_mean, least, number, table, target_row

OURS = "bayesjax"
HEADER = (
    "Case", "CPU seconds", "ESS", "Gradients per effective draw", "Warned", "Agrees", "Rate",
    "Best peer", "Its rate", "Ratio",
)  # fmt: skip


def peer_rate(entry: dict, checked: bool = True) -> float:
    """The median over seeds. One chain's least ESS is noisy and so tends to be low; it is replaced
    by the chain's share of the pooled ESS where that is larger."""
    share = entry.get("pooled_ess", 0) / len(entry["runs"])

    def rate(run: dict) -> float:
        if "error" in run or (checked and run.get("agrees") is False):
            return 0.0
        return max(run.get("ess", DRAWS), share) / (run["seconds"] + run["compiling"] / CHAINS)

    return statistics.median(map(rate, entry["runs"]))


def _is_bound(entry: dict) -> bool:
    return 2 * sum(run.get("capped", False) for run in entry["runs"]) >= len(entry["runs"])


def _peers(engines: dict) -> dict[str, float]:
    """Each peer's rate, under a name that says how it stands."""
    peers = {name: entry for name, entry in engines.items() if name != OURS}
    checked = any(map(peer_rate, peers.values()))
    return {
        name + " (capped)" * _is_bound(entry) + " (no peer agrees)" * (not checked): peer_rate(
            entry, checked
        )
        for name, entry in peers.items()
    }


def _row(case: str, engines: dict) -> tuple[list, float]:
    """A case's row, and its ratio. There is none unless every seed of ours agrees."""
    runs, peers = engines.get(OURS, {}).get("runs", []), _peers(engines)
    done = [run for run in runs if "ess" in run]

    def median(figure) -> float:
        return statistics.median(map(figure, done)) if done else math.nan

    agreeing = sum(run.get("agrees", False) for run in runs)
    rate = median(lambda run: run["ess"] / run["seconds"])
    best = max(peers, key=peers.get, default="none")
    ratio = rate / peers[best] if peers.get(best) and agreeing == len(runs) else math.nan
    row = [
        case, number(median(lambda run: run["seconds"])), number(median(lambda run: run["ess"])),
        number(median(lambda run: run["gradients"] / max(run["ess"], 1))),
        f"{sum(bool(run['warnings']) for run in done)} of {len(runs)}",
        f"{agreeing} of {len(runs)}", number(rate), best, number(peers.get(best, math.nan)),
        number(ratio),
    ]  # fmt: skip
    return row, ratio


def _section(title: str, results: dict) -> list[str]:
    rows, ratios = zip(*(_row(*item) for item in results.items()), strict=True)
    counted = [ratio for ratio in ratios if not math.isnan(ratio)]
    targets = [
        target_row("Geometric mean", 10, geometric_mean(ratios)),
        target_row("Worst case", 2, least(ratios)),
        # A case that does not count is a loss.
        ["Median", "", number(statistics.median(counted + [0] * (len(rows) - len(counted)))), ""],
    ]
    if 0 < len(counted) < len(rows):
        name = f"Geometric mean of the {len(counted)} cases that count"
        targets.append([name, "", number(geometric_mean(counted)), ""])
    return [table(title, HEADER, rows), table(f"{title}: ratios", TARGET_HEADER, targets)]


def _every_peer(results: dict) -> str:
    def cell(entry: dict) -> str:
        runs = entry["runs"]
        bound = "under " * _is_bound(entry)
        wrong = " (disagrees)" * (peer_rate(entry) == 0 < peer_rate(entry, checked=False))
        return f"{bound}{number(peer_rate(entry, checked=False))}{wrong} [{len(runs)}]"

    names = sorted({name for engines in results.values() for name in engines} - {OURS})
    rows = [
        [case, *(cell(engines[name]) if name in engines else "" for name in names)]
        for case, engines in results.items()
    ]
    return table("Every peer's rate [seeds]", ["Case", *names], rows)


def report(results: dict) -> str:
    tables = []
    for title, is_held_out in [("First fits", False), ("Held-out models", True)]:
        part = {k: v for k, v in results.items() if (k in heavy_held_out.CASES) == is_held_out}
        tables += _section(title, part) if part else []
    return "\n".join([*tables, _every_peer(results)])
