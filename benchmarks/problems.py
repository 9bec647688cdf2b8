"""What an engine is asked to fit, and the table of the suite's cases.

The suite is a folder with a `models.py` that has `CASES` and `load(name)`, which returns a NumPyro
model, its keyword arguments and reference summaries. Nothing here imports JAX until a model is
asked for, because peers run where there is none.
"""

import argparse
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

HELD_OUT = "benchmarks.heavy_held_out"


@dataclass(frozen=True)
class Case:
    """How the benchmarks treat one case of the suite."""

    # Tails so heavy that means and standard deviations cannot be compared.
    quantiles_only: bool = False
    # Compiling, not sampling, dominates a first fit: the target for a cached first fit applies.
    small: bool = True
    # Not a GLM, and has a mode: part of the comparison of optimisers.
    nonlinear_mode: bool = False
    # Peers that may run far past the cap, so that a case which caps every peer has a figure.
    uncapped: tuple[str, ...] = ()


CASES = {
    "eight_schools": Case(),
    "kidiq": Case(),
    "earnings": Case(),
    "ark": Case(),
    "garch": Case(nonlinear_mode=True),
    "hmm": Case(nonlinear_mode=True),
    "gauss_mix": Case(nonlinear_mode=True),
    "sblrc": Case(),
    "wells": Case(),
    "gp_poisson": Case(nonlinear_mode=True),
    "diamonds": Case(small=False),
    "irt_2pl": Case(small=False),
    "radon": Case(small=False),
    "election88": Case(quantiles_only=True, small=False, uncapped=("numpyro-diag",)),
}


@dataclass(frozen=True)
class Problem:
    """A model's name and its keyword arguments. Without a suite, it is one of `module`."""

    name: str
    data: dict[str, Any]
    suite: Path | None = None
    module: str = "benchmarks.models"

    def model(self) -> Callable[..., None]:
        if self.suite is None:
            return getattr(importlib.import_module(self.module), self.name)
        return suite_module(self.suite).load(self.name)[0]


@functools.cache
def suite_module(folder: Path) -> ModuleType:
    sys.path.append(str(folder))
    return importlib.import_module("models")


def load_case(suite: Path, name: str) -> tuple[Problem, dict]:
    """A case of the suite, and its reference summaries."""
    _, data, reference = suite_module(suite).load(name)
    return Problem(name, data, suite), reference


def plain_parser(command: str, description: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m benchmarks.{command}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def suite_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A command line that starts with the suite's folder and a choice of its cases."""
    parser = plain_parser(command, description)
    parser.add_argument("suite", type=suite_folder, help="folder with the suite's models.py")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    return parser


def suite_folder(argument: str) -> Path:
    folder = Path(argument).resolve()
    if not (folder / "models.py").is_file():
        raise argparse.ArgumentTypeError(f"{folder} has no models.py")
    return folder


def heavy_parser(command: str, description: str) -> argparse.ArgumentParser:
    """A command line for `heavy_cases`, with a folder that keeps their draws."""
    parser = plain_parser(command, description)
    parser.add_argument("folder", type=suite_folder, help="folder with the heavy models.py")
    parser.add_argument("--cases", nargs="+", help="by default all, the held-out ones included")
    parser.add_argument("--draws", type=Path, default=Path("build/heavy"), metavar="FOLDER")
    return parser


def heavy_cases(arguments: argparse.Namespace) -> Iterator[Problem]:
    suite, held_out = suite_module(arguments.folder), importlib.import_module(HELD_OUT).CASES
    for name in arguments.cases or [*suite.CASES, *held_out]:
        if name in held_out:
            yield Problem(name, held_out[name](), module=HELD_OUT)
        else:
            yield Problem(name, suite.load(name)[1], arguments.folder)
