"""The recipes in docs/guide, with the real frameworks and a server with a real model.

It runs only if MASKING_SERVE_URL is set. MASKING_CLIENTS_PYTHON is a Python with the frameworks:

    pip install openai 'pydantic-ai-slim[openai]' langchain langchain-openai smolagents \\
        openai-agents anthropic inspect-ai
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

URL = os.environ.get("MASKING_SERVE_URL", "")
PYTHON = os.path.abspath(os.environ.get("MASKING_CLIENTS_PYTHON", sys.executable))
pytestmark = pytest.mark.skipif(not URL, reason="MASKING_SERVE_URL is not set")


def recipes(name):
    """Each recipe of a page with its title, after the start that they share."""
    page = (Path(__file__).parents[2] / "docs/guide" / name).read_text(encoding="utf-8")
    sections = page.split("\n## Clients")[1].split("\n## ")[0].split("\n### ")
    start, *codes = (re.search(r"```python\n(.*?)```", part, re.DOTALL)[1] for part in sections)
    for section, code in zip(sections[1:], codes, strict=True):
        yield pytest.param(start, code, id=f"{name}: {section.splitlines()[0]}")


# A framework may write to the terminal too, so what a recipe prints goes to a file.
KEEP = """
def print(answer):
    with open("answers", "a") as answers:
        answers.write(ascii(answer) + "\\n")
"""
NO_TELEMETRY = {
    **dict.fromkeys(("OPENAI_AGENTS_DISABLE_TRACING", "HF_HUB_DISABLE_TELEMETRY"), "1"),
    **dict.fromkeys(("LANGSMITH_TRACING", "LOGFIRE_SEND_TO_LOGFIRE"), "false"),
    "OTEL_SDK_DISABLED": "true",
}


@pytest.mark.parametrize(("start", "recipe"), [*recipes("serve.md"), *recipes("agents.md")])
def test_the_tools_result_reaches_the_answer_whole_and_streamed(start, recipe, tmp_path):
    key = os.environ.get("MASKING_SERVE_KEY", "none")
    script = tmp_path / "recipe.py"  # smolagents reads a tool's source.
    script.write_text(f"{start}\nURL, KEY = {URL!r}, {key!r}\n{KEEP}\n{recipe}", encoding="utf-8")
    subprocess.run([PYTHON, script], env=os.environ | NO_TELEMETRY, cwd=tmp_path, check=True)
    whole, streamed = (tmp_path / "answers").read_text(encoding="utf-8").splitlines()
    assert "17" in whole and "17" in streamed
