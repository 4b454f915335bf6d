"""What a wheel holds, and what it promises."""

import re
from pathlib import Path

import masking

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    listed = re.findall(r'^    "(masking[\w.]*)",$', (ROOT / "pyproject.toml").read_text(), re.M)
    folders = (path.parent.relative_to(ROOT) for path in ROOT.glob("masking/**/__init__.py"))
    assert set(listed) == {"masking.templates", *(".".join(folder.parts) for folder in folders)}


def test_every_public_name_resolves():
    assert [getattr(masking, name).__name__ for name in masking.__all__] == masking.__all__
    assert not hasattr(masking, "Automaton")


def test_an_error_reads_as_one_line():
    assert (
        str(masking.MaskingError("Not Model(\n  layers\n). Swap them."))
        == "Not Model( layers ). Swap them."
    )
