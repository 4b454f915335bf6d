"""Templates of every family: small ones of our own, and the real ones where they are at hand."""

from functools import cache
from pathlib import Path

import pytest

from benchmarks.formats.standins import read_folder, words_of
from masking import ToolMask
from tests import support

FOLDER = Path(__file__).parent / "templates"
OWN = {entry.name: entry for entry in read_folder(FOLDER)}
REAL = {entry.name: entry for entry in read_folder(support.DATA / "formats")}
READABLE = [name for name in (*OWN, *REAL) if name != "MiniMax-M3"]


@cache
def _words(kind):
    return words_of(support.tokenizer(kind))


@cache
def tokenizer_for(name, words="bytes"):
    """A template's stand-in. `words="granite"` gives it a real vocabulary."""
    if name not in OWN | REAL:
        pytest.skip("../shared/data is absent")
    return (OWN | REAL)[name].tokenizer(_words(words))


def mask_for(name, tools=support.TOOLS, template=None):
    return ToolMask(tokenizer_for(name), tools, template=template)


def text_of(name, ids):
    return tokenizer_for(name).decode(ids)


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def exchange(*calls):
    """A message that makes calls, each given as (id, name, arguments), and then their results."""
    made = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, name, arguments in calls
    ]
    results = [says("tool", f"Done {n}.", tool_call_id=call["id"]) for n, call in enumerate(made)]
    return [says("assistant", "", tool_calls=made), *results]
