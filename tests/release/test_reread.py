"""A conversation that release 1096a04 saved loads, though each of its tools is now read better."""

import json
import pickle
from pathlib import Path

import pytest

from masking import Conversation, MaskingError, ToolMask, load_tools
from tests import support
from tests.release.reread import TOOLS

SAVED = Path(__file__).parent / "saved" / "reread.json"


def load(tools):
    tokenizer = support.tokenizer("bytes")
    model = support.tiny_model(tokenizer, max_position_embeddings=200_000)
    return Conversation.load(SAVED, model, ToolMask(tokenizer, tools))


def test_it_loads_with_the_same_tools(tmp_path):
    saved = json.loads(SAVED.read_text())
    tools = pickle.loads(pickle.dumps(load_tools(TOOLS, prefix="my_")))
    assert [tool.parameters for tool in tools]  # Looking at a tool doesn't count as editing it.
    conversation = load(tools)
    assert conversation.ids == saved["ids"]

    conversation.save(tmp_path / "again.json")
    today = json.loads((tmp_path / "again.json").read_text())["tools"]
    assert len(today) == len(TOOLS) and today.items().isdisjoint(saved["tools"].items())


def test_an_edited_tool_is_still_noticed():
    def annotated(code: int): ...

    with pytest.raises(MaskingError, match="'my_annotated' differs"):
        load(load_tools([TOOLS[0], annotated, *TOOLS[2:]], prefix="my_"))
