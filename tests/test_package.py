"""What a wheel holds, and what it promises."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import masking
from masking.cli import main

ROOT = Path(__file__).parents[1]


def build_wheel(folder):
    source = folder / "source"
    shutil.copytree(
        ROOT / "masking", source / "masking", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_a_wheel_holds_the_whole_package_its_version_and_its_licence(tmp_path):
    held, source = set(zipfile.ZipFile(build_wheel(tmp_path)).namelist()), tmp_path / "source"
    files = {p.relative_to(source).as_posix() for p in source.glob("masking/**/*") if p.is_file()}
    assert "masking/templates/prefill.jinja" in files and files <= held
    assert f"tool_masking-{masking.__version__}.dist-info/licenses/LICENSE" in held


def test_the_command_prints_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"{masking.__version__}\n"


def test_every_public_name_resolves():
    assert [getattr(masking, name).__name__ for name in masking.__all__] == masking.__all__
    assert not hasattr(masking, "Automaton")


def test_an_error_reads_as_one_line():
    assert (
        str(masking.MaskingError("Not Model(\n  layers\n). Swap them."))
        == "Not Model( layers ). Swap them."
    )
