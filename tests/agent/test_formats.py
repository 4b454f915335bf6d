"""A conversation grows as its template would render it, under each family of call formats."""

import re
import warnings

import pytest

from masking import Choice, Conversation, ToolMask, Workspace
from tests.agent.support import snapshot
from tests.formats.support import OWN, tokenizer_for
from tests.support import tiny_model, tool

LAMP, BELL = tool("lamp", {"power": {"enum": ["on"]}}), tool("bell")
TOOLS_LAST = {"json_with_ids"}  # Its template lists the tools late, so there is no head to swap.
PAGE = "It is lit. " * 20


def only(name, calls=1):
    return Choice.specified(name, max_calls=calls, think=False)


def assert_as_if_given(conversation, turns, model, tokenizer, mask):
    """All but the model's own words is what the template writes for the whole history."""
    given = Conversation(model, mask, messages=conversation.messages)
    ours, pieces, format = tokenizer.decode(conversation.ids), [], mask.format
    for turn in turns:
        before, found, ours = ours.partition(tokenizer.decode(turn.ids[:-1]))
        assert found
        pieces.append(before)
        end = tokenizer.decode(turn.ids[-1:])
        if ours.startswith(end) and end not in (format.end, format.end_of_calls):
            ours = format.end + ours.removeprefix(end)  # The model chose another end that it has.
    # An id that the model makes up stands where the template has a digest of ours.
    *pieces, theirs = (
        re.sub(r"\b[A-Za-z0-9]{9}\b", "ID", text)
        for text in (*pieces, ours, tokenizer.decode(given.ids))
    )
    assert re.fullmatch("((?!Result).)*".join(map(re.escape, pieces)), theirs, re.DOTALL)


@pytest.mark.parametrize("name", OWN)
def test_it_changes_its_list_compacts_and_loads_with_the_templates_own_text(name, tmp_path):
    tokenizer, workspace = tokenizer_for(name), Workspace(tmp_path)
    model, tools = tiny_model(tokenizer), [LAMP, BELL, *workspace.tools]
    mask, whole = ToolMask(tokenizer, tools, focus=True), ToolMask(tokenizer, tools)
    conversation, turns = Conversation(model, mask, workspace=workspace), []
    conversation.add_user("Go.")
    bare = mask.prompt(conversation.messages, "none").input_ids[0]
    assert tokenizer.decode(bare).startswith(tokenizer.decode(conversation.ids))
    for choice in (
        only("lamp"),
        Choice.none(answer={"type": "string", "pattern": "^fin[e]$"}, think=False),
        only("lamp"),
        only("bell"),
    ):
        turns.append(turn := conversation.step(choice))
        if choice.answer:
            assert turn.answer == "fine"
            conversation.add_user("Go on.")
        else:
            conversation.observe(*turn.calls, f"{PAGE}Result {len(turns)}")
    assert conversation.stats.focus == ("exact" if name in TOOLS_LAST else "splice")
    assert_as_if_given(conversation, turns, model, tokenizer, ToolMask(tokenizer, [BELL]))

    assert conversation.compact().swapped == 2
    other = conversation.fork()
    other.use(whole)
    assert_as_if_given(other, turns, model, tokenizer, whole)

    (cut_off,) = conversation.step(only("lamp"), max_new_tokens=1).rejected
    assert cut_off.message in tokenizer.decode(conversation.ids)
    conversation.save(tmp_path / "run.json")
    loaded = Conversation.load(tmp_path / "run.json", model, mask)
    assert snapshot(loaded) == snapshot(conversation)
    assert loaded.step(only("bell")).calls


def test_a_result_quotes_the_id_that_the_model_made_up_also_after_a_compaction(tmp_path):
    tokenizer, workspace = tokenizer_for("json_with_ids"), Workspace(tmp_path)
    mask = ToolMask(tokenizer, [BELL, *workspace.tools], focus=True)
    conversation = Conversation(tiny_model(tokenizer), mask, workspace=workspace)
    conversation.add_user("Go.")
    for _ in range(2):
        for call in conversation.step(only("bell", calls=2)).calls:
            conversation.observe(call, PAGE)
    assert conversation.compact()
    text = tokenizer.decode(conversation.ids)
    written = re.findall(r'"id": "(\w+)"', text)
    assert len(written) >= 2 and written == re.findall(r"\[RESULT\](\w+):", text)


def test_a_switch_in_the_system_prompt_is_set_by_the_policy_or_else_a_thought_warns():
    tokenizer, think = tokenizer_for("key_value"), Choice.auto(think=2)
    model, mask = tiny_model(tokenizer), ToolMask(tokenizer, [BELL])
    ready, unready = (Conversation(model, mask, policy=choice) for choice in (think, "auto"))
    assert "Think first." in tokenizer.decode(ready.ids)
    with warnings.catch_warnings(action="error"):
        ready.step(max_new_tokens=1)
    with pytest.warns(UserWarning, match="template_kwargs=.*True"):
        unready.step(think, max_new_tokens=1)
