"""Make the stored references of the heavy benchmark, with which every fit must agree.

A reference holds the mean, standard deviation and 5% and 95% quantiles of up to 12 evenly spaced
elements of each site, with their Monte Carlo error. It has one of three sources:

peers     The chains that `benchmarks.heavy` left in `--draws`, if they reach `--least-ess`.
exact     For `drivers`, whose Gaussian part is integrated out and then drawn exactly.
doubling  A long run of bayesjax with doubling trajectories, where no peer mixes.
"""

import json
from pathlib import Path

import numpy as np

import bayesjax as bj
from bayesjax.results.convergence import convergence, ess_mean
from benchmarks import accuracy, heavy_exact
from benchmarks.problems import Problem, heavy_cases, heavy_parser
from benchmarks.tables import progress

STORED = Path(__file__).parent / "results" / "heavy_references.json"
COMPARED = 12  # Elements of each site.
# A normal's is 3. Far beyond it, the errors of a mean and a variance cannot be estimated.
HEAVY_KURTOSIS = 10


def _columns(values: np.ndarray) -> np.ndarray:
    return values.reshape(*values.shape[:2], -1)


def least_ess(draws: dict) -> float:
    """The least bulk or tail ESS of any element that varies; zero if a whole site never moved."""
    found = [np.ravel(convergence(_columns(values))[1:]) for values in draws.values()]
    return float(np.nan_to_num([np.fmin.reduce(sizes) for sizes in found]).min())


def pooled(chains: list[dict]) -> dict:
    return {site: np.concatenate([chain[site] for chain in chains]) for site in chains[0]}


def summarise(draws: dict) -> dict:
    """By site, what `accuracy.Reference` needs. The error is what the least of four ESS implies."""
    summaries = {}
    for site, values in draws.items():
        varying = np.flatnonzero(_columns(values).std(axis=(0, 1)) > 1e-12)
        elements = varying[:: -(-len(varying) // COMPARED)]
        values = _columns(values)[..., elements]
        mean, sd = values.mean(axis=(0, 1)), values.std(axis=(0, 1))
        squares, (r_hat, *sizes) = ((values - mean) / sd) ** 2, convergence(values)
        is_heavy = (squares**2).mean(axis=(0, 1)).max() > HEAVY_KURTOSIS
        size = np.min(sizes if is_heavy else [*sizes, ess_mean(values), ess_mean(squares)], axis=0)
        low, high = np.quantile(values, [0.05, 0.95], axis=(0, 1))
        parts = {"mean": mean, "sd": sd, "q05": low, "q95": high, "mcse_mean": sd / size**0.5}
        summaries[site] = {
            "elements": elements.tolist(),
            "quantiles_only": bool(is_heavy),
            "r_hat": round(float(r_hat.max()), 3),
            "ess": round(float(size.min())),
            "summary": {key: [float(f"{x:.7g}") for x in part] for key, part in parts.items()},
        }
    return summaries


def verdict(draws: dict, summaries: dict, ess_floor: float) -> dict:
    """Whether the draws agree with a reference, and the statistic that is furthest from it."""
    found = accuracy.worst_error(
        {site: _columns(draws[site])[..., one["elements"]] for site, one in summaries.items()},
        {site: one["summary"] for site, one in summaries.items()},
        quantiles_only=[site for site, one in summaries.items() if one["quantiles_only"]],
        ess_floor=ess_floor,
    )
    return {"agrees": found.passed, "furthest": f"{found.label}, {found.z:.1f} errors"}


def stored() -> dict:
    return json.loads(STORED.read_text()) if STORED.exists() else {}


def _peers(problem: Problem, arguments) -> tuple[dict, str]:
    chains, names = [], set()
    for file in sorted(arguments.draws.glob(f"{problem.name}.*.npz")):
        if (name := file.name.split(".")[1]).startswith(tuple(arguments.engines)):
            chain = dict(np.load(file))
            if least_ess(chain) >= arguments.least_ess:
                chains.append(chain)
                names.add(name)
    return pooled(chains), f"{len(chains)} chains of {', '.join(sorted(names))}"


def _exact(problem: Problem, arguments) -> tuple[dict, str]:
    draws = getattr(heavy_exact, problem.name)(**problem.data, count=4 * arguments.length)
    return draws, "Gaussian part exact, scales by independence Metropolis"


def _doubling(problem: Problem, arguments) -> tuple[dict, str]:
    fit = bj.nuts(
        bj.model(problem.model())(**problem.data), seed=1000, trajectory="doubling",
        draws=arguments.length, target_accept=0.95, progress=False,
    )  # fmt: skip
    divergences = fit.diagnostics.divergences
    return dict(fit.draws), f"bayesjax {bj.__version__}, doubling, {divergences} divergences"


def main() -> None:
    sources = {"peers": _peers, "exact": _exact, "doubling": _doubling}
    parser = heavy_parser("heavy_reference", __doc__)
    parser.add_argument("--source", choices=sources, default="peers")
    parser.add_argument("--engines", nargs="+", default=["numpyro", "nutpie", "walnutpie"])
    parser.add_argument("--least-ess", type=float, default=50, help="of a chain that is pooled")
    parser.add_argument("--length", type=int, default=4000, help="a quarter of the new draws")
    arguments = parser.parse_args()
    for problem in heavy_cases(arguments):
        draws, source = sources[arguments.source](problem, arguments)
        sites = summarise(draws)
        references = stored() | {problem.name: {"source": source, "sites": sites}}
        lines = (f"{json.dumps(case)}: {json.dumps(one)}" for case, one in references.items())
        STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        ess, r_hat = ([site[key] for site in sites.values()] for key in ("ess", "r_hat"))
        progress(f"{problem.name}: {source}; least ESS {min(ess)}, largest R-hat {max(r_hat)}")


if __name__ == "__main__":
    main()
