"""Conversations that earlier releases saved. They stand for users' files: never write them again.

1096a04 saved `functions`, `everything` and `history`. a1c5d28 saved `plain`, as version 1, and
`focused`, as version 2. `tools.json` has the definitions that all of them were saved with, which is
how 1096a04 read the functions in `functions.py`.
"""

import json
import shutil
from pathlib import Path

import pytest

from masking import Choice, Conversation, ToolMask, Workspace, load_tools
from tests import support
from tests.release import functions
from tests.release.snapshot import life

SAVED = Path(__file__).parent / "saved"
BY_1096A04 = ["functions", "everything", "history"]
each_file = pytest.mark.parametrize("name", [*BY_1096A04, "plain", "focused"])
pytestmark = pytest.mark.filterwarnings("error:.*other tools")


def expected(name):
    return json.loads((SAVED / f"{name}.expected.json").read_text())


def records(path):
    return json.loads(path.read_text())


@pytest.fixture
def load(tmp_path):
    shutil.copytree(SAVED, tmp_path, dirs_exist_ok=True)

    def load(name, file=None, tools=None):
        tokenizer = support.tokenizer(expected(name)["tokenizer"])
        tools = tools or load_tools(SAVED / "tools.json")
        if records(SAVED / f"{name}.json")["workspace"]:
            tools = [*tools, *Workspace(tmp_path / "files").tools]
        mask = ToolMask(tokenizer, tools, focus=name == "focused")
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
def test_saving_it_again_writes_the_same_records_as_version_3(load, name, tmp_path):
    """This also shows that the policy, its `answer=`, the guard and the focus were all read."""
    load(name).save(tmp_path / "again.json")
    old, new = records(SAVED / f"{name}.json"), records(tmp_path / "again.json")
    del old["built_in"], old["sha256"], new["sha256"]
    for choice in old["policy"]["states"].values():
        if choice["mode"] == "specified":
            choice["patterns"] = choice["patterns"] or ["*"]
    assert bool(new.pop("claims")) == bool(expected(name)["loaded"]["pending"])
    old["workspace"] = old["workspace"] and {**old["workspace"], "plan": None}
    assert new.pop("day") == "2025-01-01"
    assert new == {"max_masked_mass": None, "focus": None, "salted": False, **old, "version": 3}
    assert load(name, tmp_path / "again.json").ids == expected(name)["loaded"]["ids"]


@pytest.mark.parametrize(
    ("name", "choice"),
    [("history", Choice.specified("*")), ("plain", Choice.specified("*", deny="_pay"))],
)
def test_a_saved_specified_without_a_pattern_still_means_every_tool(load, name, choice):
    turns = []
    for given in None, choice:
        conversation = load(name)
        for call in conversation.pending:
            conversation.observe(call, "Done.")
        turns.append(conversation.step(given, max_new_tokens=8, do_sample=False).ids)
    assert turns[0] == turns[1]


@pytest.mark.parametrize("name", BY_1096A04)
def test_functions_that_are_now_read_otherwise_get_a_warning_and_keep_the_history(load, name):
    with pytest.warns(UserWarning, match="'_pay' has changed, 'flight_book' has changed"):
        conversation = load(name, tools=functions.TOOLS)
    saved, recorded = records(SAVED / f"{name}.json"), expected(name)["loaded"]
    opening = conversation.fork("system").ids
    assert conversation.ids == opening + saved["ids"][saved["parts"][0]["end"] :]
    assert "The flight's number." in support.tokenizer(expected(name)["tokenizer"]).decode(opening)
    assert (conversation.messages, conversation.state) == (recorded["messages"], recorded["state"])
    assert [call.id for call in conversation.pending] == [c["id"] for c in recorded["pending"]]
