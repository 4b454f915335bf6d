"""Every notebook runs under its quick setting, and is committed with clean, real outputs."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
notebooks = pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in outputs(notebook))


@notebooks
def test_it_runs(path, monkeypatch):
    monkeypatch.setenv("MASKING_QUICK", "1")
    notebook = nbformat.read(path, as_version=4)
    committed = plots(notebook)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": FOLDER}}).execute()
    assert plots(notebook) == committed


@notebooks
def test_its_outputs_are_from_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert plots(notebook)
    for output in outputs(notebook):
        assert output.output_type != "error" and output.get("name") != "stderr"
        output.get("data", {}).pop("image/png", None)
        assert not re.search(r"site-packages|/(home|root|Users|work)/|it/s", json.dumps(output))
