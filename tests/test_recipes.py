"""The recipes in the docs, on the real model that they name."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/guide/recipes.md").read_text(encoding="utf-8")
CODE = {
    section.partition("\n")[0]: re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    for section in PAGE.split("\n## ")
}


def called(conversation):
    return [m["name"] for m in conversation.messages if m["role"] == "tool"]


# What must hold of each recipe's variables once it has run.
CHECKS = {
    "An MCP agent with a policy": lambda outcome, **_: "412" in outcome.text,
    "A read-only phase": lambda conversation, notes, **_: (
        called(conversation) == ["note_read", "note_write"] and notes["shopping"] == "eggs"
    ),
    "Approval before a write": lambda conversation, orders, **_: (
        "order_cancel" in called(conversation) and orders == {"A17": "cancelled"}
    ),
    "A large catalog": lambda turn, mask, search, **_: (
        [(call.name, call.arguments) for call in turn.calls] == [("archive_ticket", {"id": 42})]
        and "delete_photo" in search("Erase picture 7.", 3)
        and "delete_photo" not in mask.search("Erase picture 7.", 3)
    ),
    "A batch for evaluation": lambda right, **_: right == 2,
}


@pytest.fixture(scope="module")
def preamble():
    names = {}
    exec(*CODE["# Recipes"], names)
    return names


@pytest.mark.parametrize("title", list(CODE)[1:])
def test_the_recipe_runs(preamble, title, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr("builtins.input", lambda _: "y")
    names = dict(preamble)
    for code in CODE[title]:
        exec(code, names)
    assert CHECKS[title](**names)
