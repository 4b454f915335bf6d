"""Conversations that release 1096a04 saved under our template. Never write the files again."""

import json
from pathlib import Path

import pytest

from masking import Choice, Conversation, ToolMask
from tests import support
from tests.formats.replaced import SOURCES, TOOLS, tokenizer_with


@pytest.mark.parametrize("name", SOURCES)
def test_it_goes_on_in_the_template_that_it_began_in(name, tmp_path):
    path, tokenizer = Path(__file__).parent / "saved" / f"{name}.json", tokenizer_with(name)
    mask, model = ToolMask(tokenizer, TOOLS), support.tiny_model(tokenizer)
    assert "the model's own" in str(mask.format)
    conversation = Conversation.load(path, model, mask)
    saved = json.loads(path.read_bytes())["ids"]
    assert conversation.ids == saved

    (call,) = conversation.step(Choice.specified("ping", max_calls=1)).calls
    conversation.observe(call, "again")
    assert tokenizer.decode(conversation.ids[len(saved) :]) == (
        f"\n<|im_start|>assistant\n{support.call('ping', {})}<|im_end|>"
        "\n<|im_start|>user\n<tool_response>\nagain\n</tool_response><|im_end|>"
    )
    conversation.save(tmp_path / "later.json")
    assert Conversation.load(tmp_path / "later.json", model, mask).ids == conversation.ids
