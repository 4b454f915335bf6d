"""Deferred tools: unlisted and masked until a message loads them, which only appends."""

import pickle

import pytest

from benchmarks.cache.scripted import Script
from masking import (
    Choice,
    Conversation,
    MaskingError,
    ToolMask,
    Workspace,
    defer,
    load_tools,
    tool_search,
)
from tests import support
from tests.agent.support import RUN, act, count_inputs, following, results, scripted, text_of
from tests.decoding.models import KINDS, build
from tests.support import ASK, TOOLS, call

TOKENIZER = support.tokenizer("bytes")
CATALOG = [*TOOLS[:2], tool_search, *defer(TOOLS[2:])]
MASK = ToolMask(TOKENIZER, CATALOG)
SEARCH = call("tool_search", {"query": "run a command"})
LISTED = ("browser_open", "browser_scroll", "tool_search")


def allowed(messages, mask=MASK):
    return mask.available(messages, "auto").patterns


def test_a_deferred_tool_is_neither_listed_nor_allowed():
    flagged = [*TOOLS[:2], tool_search, *({**one, "defer_loading": True} for one in TOOLS[2:])]
    for mask in MASK, ToolMask(TOKENIZER, flagged), pickle.loads(pickle.dumps(MASK)):
        prompt = mask.prompt(ASK, "auto")["input_ids"]
        assert prompt.equal(ToolMask(TOKENIZER, CATALOG[:3]).prompt(ASK, "auto")["input_ids"])
        assert allowed(ASK, mask) == LISTED
    turn = MASK.generate(following(RUN, mask=MASK), ASK, "auto", max_new_tokens=60)
    assert "shell_run" not in [made.name for made in turn.calls]
    assert "shell_run" not in str(MASK.structural_tag("auto"))


def test_a_message_with_its_definition_loads_it():
    messages = [*ASK, {"role": "user", "content": MASK.load("shell_r*")}]
    assert allowed(messages) == (*LISTED, "shell_run")
    assert MASK.generate(following(RUN, mask=MASK), messages, "auto").calls[0].name == "shell_run"
    assert "shell_run" in str(MASK.structural_tag(MASK.available(messages, "auto")))


def test_the_masks_of_a_turn_are_those_that_the_processor_applied():
    turn = MASK.generate(following(SEARCH, mask=MASK), ASK, "auto")
    ids = MASK.prompt(ASK, "auto").input_ids[0].tolist() + turn.ids
    assert MASK.allowed(ids, "auto").equal(MASK.allowed(ids, Choice.auto(*LISTED)))
    assert not MASK.allowed(ids, "auto").equal(MASK.allowed(ids, Choice.auto(*LISTED, "shell_run")))
    counts = [position.allowed for position in MASK.trace(build(), ids, "auto")]
    assert counts == MASK.allowed(ids, "auto").sum(1).tolist()


def test_another_definition_or_the_models_own_words_load_nothing():
    text = MASK.load("shell_run")
    assert allowed([*ASK, {"role": "assistant", "content": text}, *ASK]) == LISTED
    assert allowed([{"role": "user", "content": text.replace("command", "line")}]) == LISTED
    assert allowed([{"role": "user", "content": MASK.load([])}]) == LISTED


def test_a_choice_of_unloaded_tools_leaves_text_or_is_an_error():
    assert MASK.available(ASK, Choice.auto("shell_*")) == Choice.none()
    with pytest.raises(MaskingError, match="'shell_run' is deferred"):
        MASK.prompt(ASK, Choice.specified("shell_*"))
    with pytest.raises(MaskingError, match="Every tool is deferred"):
        ToolMask(TOKENIZER, defer(TOOLS))


@pytest.mark.parametrize("focus", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_loading_computes_only_the_definition_and_the_new_messages(kind, focus):
    mask, model = ToolMask(TOKENIZER, CATALOG, focus=focus), build(kind)
    Script(model, mask, [SEARCH, RUN])
    conversation = Conversation(model, mask, messages=ASK)
    (search,) = conversation.step().calls
    before, fed = conversation.ids, count_inputs(model)
    conversation.observe(search, mask.load("shell_run"))
    turn = conversation.step()
    assert turn.calls[0].name == "shell_run" and conversation.ids[: len(before)] == before
    assert len(before) - turn.usage.cached_tokens < 8 and not turn.usage.spliced
    assert sum(fed) < len(conversation.ids) - len(before) + 64  # Drafts may be refused.


def test_run_answers_the_search_and_what_it_loaded_outlives_files_and_compaction(tmp_path):
    workspace = Workspace(tmp_path / "files", limit=100, preview=10)
    mask = ToolMask(TOKENIZER, [*CATALOG, *workspace.tools])
    conversation = scripted(SEARCH, RUN, "Done.", mask=mask, workspace=workspace, variation=0)
    outcome = conversation.run({"tool_search": tool_search, "shell_run": lambda command: "a" * 99})
    assert outcome.text == "Done." and "shell_run" in results(conversation)[0]
    conversation.compact(keep=0)
    conversation.save(tmp_path / "saved.json")
    loaded = Conversation.load(tmp_path / "saved.json", following(RUN, mask=mask), mask)
    loaded.add_user("Again.")
    assert act(loaded).calls[0].name == "shell_run"
    assert "shell_run" not in allowed([*conversation.fork("system").messages, *ASK], mask)


@support.needs_data
def test_a_search_over_the_real_catalogs():
    files = sorted((support.DATA / "catalogs").glob("*.json"))
    tools = [tool for file in files for tool in load_tools(file, prefix=f"{file.stem}_")]
    mask = ToolMask(TOKENIZER, [tool_search, *defer(tools)])
    search = call("tool_search", {"query": "close the browser page"})
    conversation = scripted(search, call("playwright_browser_close", {}), "Done.", mask=mask)
    assert len(tools) == 405 and "github" not in text_of(conversation)
    assert conversation.run({"playwright_browser_close": lambda: "Closed."}).text == "Done."
    assert results(conversation)[1] == "Closed."
