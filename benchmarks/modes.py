"""MAP and Laplace: bayesjax beside other optimisers, all to the same distance from the mode.

regressions  Large, badly scaled logistic and Poisson regressions, against scikit-learn,
             statsmodels and SciPy, with peak memory.
nonlinear    The suite's cases that are not GLMs, against NumPyro and Stan.
dimension    L-BFGS and Newton-CG on 100,000 parameters and NUTS on 10,000, with peak memory.

Each engine has a process of its own. Times are medians of up to three seeds with code already
compiled; bayesjax's include binding the model and its checks. An answer counts if it is within
0.01 posterior standard deviations of a mode that was found independently.
"""

from benchmarks import modes_dimension, modes_nonlinear, modes_regressions
from benchmarks.problems import CASES, suite_parser

PARTS = {
    "regressions": modes_regressions,
    "nonlinear": modes_nonlinear,
    "dimension": modes_dimension,
}


def main() -> None:
    parser = suite_parser("modes", __doc__)
    parser.set_defaults(cases=[name for name, case in CASES.items() if case.nonlinear_mode])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    peers = [*modes_regressions.PEERS, *modes_nonlinear.PEERS]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the simulated sizes")
    parser.add_argument("--cap", type=float, default=10.0, metavar="SECONDS", help="for slow peers")
    parser.add_argument("--peer-python", help="interpreter that has CmdStanPy")
    arguments = parser.parse_args()
    for part in arguments.parts:
        print(PARTS[part].report(arguments), flush=True)


if __name__ == "__main__":
    main()
