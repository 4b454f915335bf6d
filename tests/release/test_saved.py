"""Conversations that release 1096a04 saved. They stand for users' files: never write them again."""

import json
import shutil
from pathlib import Path

import pytest

from masking import Conversation, ToolMask, Workspace
from tests import support
from tests.release.functions import TOOLS
from tests.release.snapshot import life

SAVED = Path(__file__).parent / "saved"
each_file = pytest.mark.parametrize("name", ["functions", "everything", "history"])


def expected(name):
    return json.loads((SAVED / f"{name}.expected.json").read_text())


@pytest.fixture
def load(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)

    def load(name, file=None):
        tokenizer = support.tokenizer(expected(name)["tokenizer"])
        file_tools = Workspace(tmp_path / "files").tools if name == "everything" else []
        mask = ToolMask(tokenizer, [*TOOLS, *file_tools])
        model = support.tiny_model(tokenizer, max_position_embeddings=200_000)
        return Conversation.load(file or tmp_path / f"{name}.json", model, mask)

    return load


@each_file
def test_it_loads_whole_and_grows_as_it_did(load, name):
    recorded = expected(name)
    del recorded["tokenizer"]
    assert life(load(name), recorded["forks"]) == recorded


@each_file
def test_the_model_goes_on_from_it(load, name):
    conversation = load(name)
    for call in conversation.pending:
        conversation.observe(call, "Done.")
    conversation.add_user("And then?")
    before = conversation.ids
    turn = conversation.step("none", max_new_tokens=3)
    assert conversation.ids[: len(before)] == before
    assert conversation.messages[-1] == turn.to_message()


@each_file
def test_saving_it_again_writes_the_same_records(load, name, tmp_path):
    """The format has records of its own, so no renamed field of a live class can change it."""
    load(name).save(tmp_path / "again.json")
    old, new = (json.loads((tmp_path / f"{file}.json").read_text()) for file in (name, "again"))
    for derived in "tools", "sha256":  # A tool's digest follows how the tool is read.
        assert bool(old.pop(derived)) and bool(new.pop(derived))
    assert new == old
    assert load(name, tmp_path / "again.json").ids == expected(name)["loaded"]["ids"]
