"""Every notebook runs from a wheel in an empty folder, and is committed with real outputs."""

import json
import os
import re
from pathlib import Path
from zipfile import ZipFile

import nbformat
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

from tests.test_package import build_wheel

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
LOCAL = re.compile(r"site-packages|/(home(?!/user/)|root|Users|work|tmp)/|it/s")
# An editable install puts the checkout within reach, so this takes it out again.
ONLY_INSTALLED = """\
import sys, masking
assert masking.__file__.startswith({site!r})
sys.modules.update(benchmarks=None, examples=None, tests=None)"""


def code(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def plots(cells):
    return sum("image/png" in output.get("data", {}) for output in outputs(cells))


def test_they_run_from_a_wheel_in_an_empty_folder(tmp_path):
    """One kernel runs them all, since importing torch takes as long as a quick notebook."""
    site, folder = tmp_path / "site", tmp_path / "empty"
    ZipFile(build_wheel(tmp_path)).extractall(site)
    folder.mkdir()
    committed = [code(path) for path in NOTEBOOKS]
    each = [[new_code_cell(cell.source) for cell in cells] for cells in committed]
    cells = [new_code_cell(ONLY_INSTALLED.format(site=str(site)))]
    cells += (cell for own in each for cell in (*own, new_code_cell("%reset -f")))
    notebook = new_notebook()
    notebook.cells = cells
    env = os.environ | {"MASKING_QUICK": "1", "PYTHONPATH": str(site)}
    NotebookClient(notebook, timeout=600).execute(cwd=folder, env=env)
    assert [*map(plots, each)] == [*map(plots, committed)]
    assert not [*folder.iterdir()]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_its_outputs_are_from_one_clean_run(path):
    cells = code(path)
    counts = [cell.execution_count for cell in cells]
    assert counts == list(range(1, len(counts) + 1))
    assert plots(cells)
    for output in outputs(cells):
        assert output.output_type != "error" and output.get("name") != "stderr"
        output.get("data", {}).pop("image/png", None)
        assert not LOCAL.search(json.dumps(output))
