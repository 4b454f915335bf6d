"""Prompts under every family of call formats."""

import pytest

from masking import Choice, Conversation, Local, ToolMask
from tests.decoding.models import build
from tests.endpoint.support import finish, plain_mask, prepare, service
from tests.formats.support import OWN, exchange, says, tokenizer_for
from tests.support import ASK, TOOLS

SYSTEM = says("system", "Be brief.")
PAST = [*ASK, *exchange(("call_1", "browser_scroll", '{"direction": "up"}'))]
HISTORIES = [
    ASK,
    [SYSTEM, *PAST],
    [*PAST, says("assistant", "Done."), says("user", "Again")],
    [SYSTEM, says("developer", "Be kind."), *ASK],
    [*ASK, says("assistant", "No."), SYSTEM, *ASK],
]


@pytest.fixture(scope="module", params=OWN)
def parts(request):
    tokenizer = tokenizer_for(request.param)
    model, plain = build(tok=tokenizer, num_hidden_layers=1), plain_mask(tokenizer)
    return model, plain, ToolMask(tokenizer, TOOLS[1:2])


def test_a_history_that_is_not_ours_reads_as_under_exact(parts):
    model, plain, _ = parts
    services = [service(Local(model), plain, exact=exact) for exact in (False, True)]
    for messages in HISTORIES:
        for tools in (TOOLS[1:2], []):
            usual, exact = (prepare(one, messages=messages, tools=tools) for one in services)
            assert usual.requests[0].prompt == exact.requests[0].prompt


def test_a_loop_has_the_ids_of_a_conversation(parts):
    model, plain, mask = parts
    served, messages = service(Local(model), plain), [*ASK]
    fields = {"tools": TOOLS[1:2], "tool_choice": "required", "parallel_tool_calls": False}
    opening = Conversation(model, mask).ids
    has_head = mask.prompt(ASK, "auto")["input_ids"][0, : len(opening)].tolist() == opening
    assert has_head or not served.splices  # It is what the log says at the start.
    if not served.splices:
        pytest.skip("The template moves its tools, so each request is rendered as a whole.")
    conversation = Conversation(model, mask, messages=ASK)
    for _ in range(3):
        job = prepare(served, messages=messages, **fields)
        turn, expected = finish(served, job), conversation.step(Choice.required(max_calls=1))
        ids, [call] = [*job.requests[0].prompt, *turn.ids[:-1]], turn.calls
        assert ids == conversation.ids[: len(ids)]
        assert turn.usage.cached_tokens >= expected.usage.cached_tokens
        conversation.observe(expected.calls[0], "Done")
        messages += [turn.to_openai(), says("tool", "Done", tool_call_id=call.id, name=call.name)]
