"""Messages that a template would drop, or object to."""

import pytest

from tests.formats.support import FOLDER, READABLE, chat_for, exchange, says, text_of

USER, ANSWER, MORE = says("user", "Open it."), says("assistant", "Done."), says("user", "More")
TURN, RESULT = exchange(("abcDEF123", "shell_kill", {"pid": 3}))
_LOOP = "{% for m in messages %}"
FLAWS = {
    "drops_empty_results": "{% for m in messages if m.role != 'tool' or m.content %}",
}


def chat_and_name(name):
    """A template by its name, or one of ours with a flaw, and the name of its tokenizer."""
    if name not in FLAWS:
        return chat_for(name), name
    source = (FOLDER / "addressed.jinja").read_text(encoding="utf-8")
    return chat_for("addressed", template=source.replace(_LOOP, FLAWS[name])), "addressed"


@pytest.mark.parametrize("name", ["drops_empty_results", *READABLE])
def test_an_empty_result_is_written_like_any_other(name):
    chat, name = chat_and_name(name)
    for write in (
        lambda result: chat.encode([USER, TURN, result]),
        lambda result: chat.continuation([result], "assistant", past=[TURN, USER]),
    ):
        full, empty = (text_of(name, write(RESULT | {"content": text})) for text in ("§", ""))
        assert empty in (full.replace("§", ""), full.replace("§", " "))
