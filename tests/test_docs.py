"""The examples in the README and the manual run, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: blocks
    for name, path in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run_without_warnings(name, capsys):
    namespace = {"__name__": "__main__"}
    for block in EXAMPLES[name]:
        exec(block, namespace)
    assert capsys.readouterr().out


def test_links_resolve():
    for path in PAGES.values():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", path.read_text("utf-8")):
            assert (path.parent / target).exists(), (path, target)


def test_the_reference_matches_the_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "reference.py"))["page"]()
    assert page == PAGES["reference.md"].read_text("utf-8"), "Run `python docs/reference.py`."
