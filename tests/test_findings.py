"""Warnings and decisions as data."""

import ast
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import bayesjax as bj
from bayesjax import dist
from tests.problems import EFFECTS, ERRORS, X, Y, line, schools

# These tests provoke warnings, and read them from `findings`.
pytestmark = pytest.mark.filterwarnings("ignore::bayesjax.InferenceWarning")


def by_code(result):
    return {finding.code: finding for finding in result.findings}


@bj.model
def coin(heads):
    bj.sample("heads", dist.Binomial(10, bj.sample("p", dist.Beta(1, 1))), obs=heads)


def test_the_manual_lists_exactly_the_codes_in_use():
    used = set()
    for path in Path(bj.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warning", "decision"):
                parts = ast.walk(node.args[0])
                used |= {part.value for part in parts if isinstance(part, ast.Constant)}
    page = (Path(__file__).parents[1] / "docs" / "findings.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(\w+)`", page, re.MULTILINE)) == used


def test_findings_hold_the_sites_and_numbers_behind_each_warning():
    fit = bj.nuts(line(X, Y), draws=30, seed=0)
    found = by_code(pickle.loads(pickle.dumps(fit)))
    assert found["low_ess"].numbers == {"ess": fit.diagnostics.min_ess}
    assert f"'{found['low_ess'].sites[0]}'" in found["low_ess"].text
    assert not found["started_at_mode"].is_warning
    assert fit.warnings == [f.text for f in fit.findings if f.is_warning]
    assert by_code(bj.find_map(coin(0)))["boundary_mode"].sites == ("p",)


def test_decisions_are_no_warnings():
    posterior = bj.model(schools)(EFFECTS, ERRORS)
    fit = bj.laplace(posterior, seed=0)
    assert by_code(fit)["marginalised"].sites == fit.integrated and not fit.warnings
    assert by_code(bj.nuts(posterior, seed=0))["reparameterised"].sites == ("theta",)


def test_a_whole_has_the_findings_of_its_parts():
    modes = bj.find_map(coin.batch(np.array([3, 0, 11])), seed=0)
    found = [(f.code, f.numbers["data_set"]) for f in modes.findings]
    assert found == [("boundary_mode", 1), ("failed", 2)]
    comparison = bj.compare(coin(0), ["map"], seed=0)
    assert by_code(comparison)["boundary_mode"].text.startswith("map: ")
