"""The recipes in docs/serve.md, with the real frameworks and a server that runs a real model.

It runs only if MASKING_SERVE_URL is set. MASKING_CLIENTS_PYTHON is a Python with the frameworks.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

URL = os.environ.get("MASKING_SERVE_URL", "")
PYTHON = os.environ.get("MASKING_CLIENTS_PYTHON", sys.executable)
pytestmark = pytest.mark.skipif(not URL, reason="MASKING_SERVE_URL is not set")

PAGE = (Path(__file__).parents[2] / "docs" / "serve.md").read_text(encoding="utf-8")
SECTIONS = PAGE.split("\n## Clients")[1].split("\n## ")[0].split("\n### ")
START, *RECIPES = (re.search(r"```python\n(.*?)```", part, re.DOTALL)[1] for part in SECTIONS)
TITLES = [section.partition("\n")[0] for section in SECTIONS[1:]]
NO_TELEMETRY = {
    **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("LANGSMITH_TRACING", "LOGFIRE_SEND_TO_LOGFIRE"), "false"),
    "OTEL_SDK_DISABLED": "true",
}


@pytest.mark.parametrize("recipe", RECIPES, ids=TITLES)
def test_the_tools_result_reaches_the_answer_whole_and_streamed(recipe, tmp_path):
    key = os.environ.get("MASKING_SERVE_KEY", "none")
    script = tmp_path / "recipe.py"  # smolagents reads a tool's source.
    script.write_text(f"{START}\nURL, KEY = {URL!r}, {key!r}\n{recipe}", encoding="utf-8")
    printed = subprocess.check_output([PYTHON, script], env=os.environ | NO_TELEMETRY, text=True)
    whole, streamed = printed.splitlines()
    assert "17" in whole and "17" in streamed
