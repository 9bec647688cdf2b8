"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text("utf-8") for name, path in PAGES.items()}
IMPORTS, *WORKED = TEXTS["examples.md"].split("\n## ")


def run(text):
    """The variables that the Python blocks of a text leave."""
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, namespace)
    return namespace


@pytest.mark.parametrize(
    "name", [name for name, text in TEXTS.items() if "```python" in text and name != "examples.md"]
)
def test_examples_run_without_warnings(name, capsys):
    run(TEXTS[name])
    assert capsys.readouterr().out


def covers(draws, truth):
    """Whether each truth is within four standard deviations. Of the hundred or so that are tested,
    one would be further out once in 150 sets of seeds."""
    return np.all(np.abs(draws.mean((0, 1)) - np.asarray(truth)) < 4 * draws.std((0, 1)))


def recovers(fit, **truths):
    """Each site has its true value, and a spread that the posterior's must be under: at most half
    of the prior's, so that a fit which ignored the data could not pass."""
    assert not fit.warnings
    for site, (truth, spread) in truths.items():
        assert covers(fit.draws[site], truth), site
        assert np.all(fit.draws[site].std((0, 1)) < spread), site


def regression(fit, predicted, **_):
    recovers(fit, base=(400, 50), slope=([9, -20], 3), noise=(80, 10))
    assert {"slope[area]", "slope[distance]"} <= set(fit.summary().index)
    assert predicted["rent"].mean((0, 1)) == pytest.approx([810, 1100], abs=4 * 12)


def multilevel(fit, predicted, city_effects, **_):
    recovers(fit, typical=(30, 4), between=(5, 3), within=(6, 1), u=(city_effects, 4))
    draws = fit.draws
    oslo = draws["u"][..., city_effects.index.get_loc("Oslo")]
    assert fit.summary().loc["u[Oslo]", "mean"] == pytest.approx(oslo.mean())
    known, new = np.moveaxis(predicted["minutes"] - draws["typical"][..., None], -1, 0)
    for scores in (
        (known - oslo) / draws["within"],
        new / np.hypot(draws["between"], draws["within"]),
    ):
        assert (scores.mean(), scores.std()) == pytest.approx((0, 1), abs=4 / scores.size**0.5)


def survival(fit, predicted, **_):
    recovers(fit, scale=(3, 0.5), shape=(1.5, 0.2), benefit=(0.5, 0.2))
    chances = np.exp(-((5 / (3 * np.exp([0, 0.5]))) ** 1.5))
    errors = (predicted["years"] > 5).mean((0, 1)) - chances
    assert np.all(np.abs(errors) < 4 * np.sqrt(chances * (1 - chances) / 150))


def series(fit, predicted, future, **_):
    recovers(fit, start=(100, 5), drift=(0.5, 0.5), wander=(2, 1), noise=(3, 1))
    assert covers(predicted["sales"], future["sales"])
    first, *_, last = predicted["sales"].std((0, 1))
    assert first < last < 10  # The truth gives 6.8, and a series that started afresh would miss.


def process(fit, predicted, grid, **_):
    recovers(fit, noise=(0.2, 0.1))
    assert covers(predicted["y"], np.sin(grid))
    assert predicted["y"].std((0, 1)).max() < 0.35  # Unconditioned, it would be about 1.


def mixture(fit, chance_old, is_old, **_):
    recovers(fit, young=(20, 1), growth=(12, 1), share=(0.3, 0.1), spread=(3, 0.5))
    assert np.mean((chance_old > 0.5) != is_old) < 0.02 + 4 * np.sqrt(0.02 / is_old.size)


def ode(fit, predicted, infected, **_):
    recovers(fit, contact=(0.9, 0.1), recovery=(0.3, 0.05), R0=(3, 0.3))
    expected = np.asarray(infected(np.arange(20.0), 0.9, 0.3))[15:]
    assert covers(predicted["sick"], expected)
    assert np.all(predicted["sick"].std((0, 1)) < 2 * np.sqrt(expected))


CHECKS = [regression, multilevel, survival, series, process, mixture, ode]


@pytest.mark.parametrize(
    ("section", "check"), [*zip(WORKED, CHECKS, strict=True)], ids=[c.__name__ for c in CHECKS]
)
def test_worked_examples_recover_their_truth(section, check):
    check(**run(IMPORTS + section))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_resolve():
    for name, path in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", TEXTS[name]):
            linked = path.parent / (target or name)
            assert linked.exists(), (name, target)
            assert not anchor or anchor in anchors(linked), (name, target, anchor)


def test_the_reference_matches_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert page == TEXTS["reference.md"], "Run `python docs/reference.py`."
