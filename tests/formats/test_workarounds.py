"""Messages that a template would drop, or object to."""

from functools import partial

import pytest

from masking import MaskingError
from tests.drive import (
    pieces_of,
    prompt_ids,
)
from tests.formats.support import FOLDER, READABLE, exchange, mask_for, says, text_of

USER, ANSWER, MORE = says("user", "Open it."), says("assistant", "Done."), says("user", "More")
TURN, RESULT = exchange(("abcDEF123", "shell_kill", {"pid": 3}))
_LOOP = "{% for m in messages %}"
FLAWS = {
    "drops_empty_results": "{% for m in messages if m.role != 'tool' or m.content %}",
    "drops_late_system": "{% for m in messages if m.role != 'system' or m == messages[0] %}",
    "drops_system": "{% for m in messages if m.role != 'system' or messages[-1].role == 'user' %}",
    "refuses_both": _LOOP
    + "{{ raise_exception('Not both') if m.tool_calls and m.content and m.thinking }}"
    + "{% set m = dict(m, thinking=m.thinking or m.content) if m.tool_calls else m %}",
}


def mask_and_name(name):
    """A template by its name, or one of ours with a flaw, and the name of its tokenizer."""
    if name not in FLAWS:
        return mask_for(name), name
    source = (FOLDER / "addressed.jinja").read_text(encoding="utf-8")
    return mask_for("addressed", template=source.replace(_LOOP, FLAWS[name])), "addressed"


@pytest.mark.parametrize("name", ["drops_empty_results", *READABLE])
def test_an_empty_result_is_written_like_any_other(name):
    mask, name = mask_and_name(name)
    for write in (
        lambda result: prompt_ids(mask, [USER, TURN, result]),
        lambda result: pieces_of(mask).continuation([result], "assistant", past=[TURN, USER]),
    ):
        full, empty = (text_of(name, write(RESULT | {"content": text})) for text in ("§", ""))
        assert empty in (full.replace("§", ""), full.replace("§", " "))


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("name", ["refuses_both", "gpt-oss"])
def test_a_call_can_follow_both_a_thought_and_a_text(name, key):
    mask, name = mask_and_name(name)
    messages = [USER, TURN | {"content": "Stopping it.", key: "It hangs."}, RESULT]
    assert "It hangs.\n\nStopping it." in text_of(name, prompt_ids(mask, messages))


@pytest.mark.parametrize("name", ["drops_late_system", *READABLE])
def test_a_later_system_message_is_written_or_refused(name):
    mask, name = mask_and_name(name)
    first, late = says("system", "Be brief."), says("system", "Speak French.")
    for messages in ([USER, ANSWER, late, MORE], [first, USER, ANSWER, late, MORE]):
        try:
            assert text_of(name, prompt_ids(mask, messages)).count("Speak French.") == 1
        except MaskingError as error:
            assert "The chat template failed" in str(error)


def test_a_later_system_message_keeps_the_roles_alternating():
    late = says("system", "Speak French.")
    mask, joined = mask_for("name_then_json"), says("user", "Speak French.\n\nMore")
    assert prompt_ids(mask, [USER, ANSWER, late, MORE]) == prompt_ids(mask, [USER, ANSWER, joined])
    assert prompt_ids(mask, [USER, late]) == prompt_ids(
        mask, [says("user", "Open it.\n\nSpeak French.")]
    )


@pytest.mark.parametrize("name", ["drops_system", *READABLE])
def test_the_system_prompt_is_still_there_after_a_result(name):
    mask, name = mask_and_name(name)
    messages = [says("system", "Be brief."), USER, TURN, RESULT]
    for write in (partial(prompt_ids, mask), pieces_of(mask).history):
        assert text_of(name, write(messages)).count("Be brief.") == 1
