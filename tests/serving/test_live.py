"""Against a real server. It runs only if MASKING_SERVER_URL is set; add -s to see the counts.

MASKING_SERVER_MODEL is the served model, whose tokenizer must load by the same name.
"""

import os
import secrets

import pytest

from masking import ArgumentsDelta, Choice, Conversation, MaskingError, Server, ToolMask
from tests import support
from tests.support import ASK, TOOLS

URL = os.environ.get("MASKING_SERVER_URL", "")
MODEL = os.environ.get("MASKING_SERVER_MODEL", support.SMOL)
pytestmark = pytest.mark.skipif(not URL, reason="MASKING_SERVER_URL is not set")

ONE_TAB = {"browser_open": {"url": {"const": "https://example.org"}, "tab": {"const": 2}}}
STEPS = [
    ("Open example.com", Choice.specified("browser_open", max_calls=1)),
    ("Scroll down", Choice.specified("browser_*", deny="*_open", max_calls=1)),
    ("What did you do so far?", Choice.none()),
    ("List the files", Choice.specified("shell_*", max_calls=1)),
    ("Stop process 42", Choice.specified("shell_kill", max_calls=2)),
    ("Open the other site", Choice.specified("browser_open", narrow=ONE_TAB, max_calls=1)),
    ("Is anything left to do?", Choice.auto("shell_*", max_calls=1)),
    ("Scroll up", Choice.required(deny="shell_*", max_calls=1, think=8)),
    ("Close the browser", Choice.specified("browser_close", max_calls=1)),
    ("Thanks", Choice.none()),
]
LARGEST_BLOCK = 128  # A server caches whole blocks of tokens, and vLLM's are this long on a CPU.


@pytest.fixture(scope="module")
def live():
    with Server(URL, MODEL) as server:
        yield server, ToolMask.from_pretrained(MODEL, TOOLS)


def test_ten_steps_with_changing_choices_keep_hitting_the_cache(live):
    server, mask = live
    # A new salt starts from a cold cache, however often this has run.
    conversation = Conversation(server, mask, cache_salt=secrets.token_urlsafe())
    for request, choice in STEPS:
        before = conversation.ids if conversation.stats.steps else []
        conversation.add_user(request)
        turn = conversation.step(choice, max_new_tokens=48 if choice.mode == "none" else 128)
        step = conversation.stats.steps[-1]
        print(f"{choice!r:.70}", step, turn.finish, [(c.name, c.arguments) for c in turn.calls])
        assert conversation.ids[: len(before)] == before
        assert len(before) - LARGEST_BLOCK - 1 <= step.reused <= len(before)
        assert turn.calls or choice.mode in ("auto", "none")
        for call in turn.calls:
            conversation.observe(call, "Done.")
    print(conversation.stats)


def test_a_stream_adds_up(live):
    server, mask = live
    *events, turn = mask.stream(server, ASK, Choice.specified("browser_scroll", max_calls=1))
    pieces = [event.text for event in events if isinstance(event, ArgumentsDelta)]
    assert len(pieces) > 1
    assert turn.calls[0].arguments["direction"] in "".join(pieces)


def test_another_tokenizer_is_noticed(live):
    server, _ = live
    with pytest.raises(MaskingError, match="another tokenizer"):
        ToolMask(support.tokenizer("bytes"), TOOLS).generate(server, ASK, "auto")
