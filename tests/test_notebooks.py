"""The notebooks run, and are stored with their outputs."""

from pathlib import Path

import nbclient
import nbformat
import pytest

NOTEBOOKS = sorted((Path(__file__).resolve().parents[1] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_without_warnings(path):
    notebook = nbformat.read(path, as_version=4)
    assert notebook.cells[-1].outputs
    assert "InferenceWarning:" not in str(nbclient.execute(notebook).cells)
