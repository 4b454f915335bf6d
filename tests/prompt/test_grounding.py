"""`mask.ungrounded`: the arguments that a conversation never gave."""

import pytest

from masking import Conversation, MaskingError, ToolCall, ToolMask
from tests.decoding.models import TOKENIZER, ask, scripted
from tests.formats.support import says
from tests.support import call, tool

NESTED = {"type": "array", "items": {"properties": {"unit": {"default": "kg"}}}}
MASK = ToolMask(TOKENIZER, [tool("act", {"x": {}, "size": {"default": 10}, "rows": NESTED}, [])])


def marked(messages, **arguments):
    return MASK.ungrounded({"name": "act", "arguments": arguments}, messages)


@pytest.mark.parametrize(
    ("text", "given", "invented"),
    [
        ("Convert 20 to CHF.", ["CHF", 20, 20.0, "20"], ["USD", 2, 200]),
        ("Send $1,200.50, less 5%.", [1200.5, 0.05, 5], [1200.05, 120]),
        ("Twenty-five seats, for 2 million or 3k.", [25, 2e6, 3000], [26, 2e3]),
        ("Weather in sao paulo and LA?", ["São Paulo, Brazil", "Los Angeles"], ["Lima, Paulo"]),
        ("Book March 13th at 2 pm.", ["2027-03-13", "13/03/2027", "14:00"], ["2027-04-13", "2:30"]),
        ("Book it for tomorrow.", ["tomorrow"], ["2023-10-06"]),
        ("It is 2023-10-05. Book it for tomorrow.", ["2023-10-06"], ["12:00"]),
        ("Mail kim@acme.org.", ["kim@acme.org", "https://acme.org"], ["kim@example.org"]),
        ("Close tickets 4821 and 7.", ["T-4821", "ticket", [4821, 7]], ["T-4822", [4821, 8]]),
        ("请查询红星科技的工单", ["红星科技"], ["蓝天科技"]),
        ("Go.", [True, None, "", [], {}], [0, "now", {"a": ["now"]}]),
    ],
)
def test_a_value_counts_in_any_of_its_spellings(text, given, invented):
    assert [value for value in given + invented if marked(ask(text), x=value)] == invented


def test_a_default_needs_no_source():
    assert marked(ask("Go."), size=10, rows=[{"unit": "kg"}]) == []
    assert marked(ask("Go."), size=11, rows=[{"unit": "lb"}]) == ["size", "rows"]


def test_the_model_is_no_source_of_its_own_values():
    called = says("assistant", "", tool_calls=[{"name": "act", "arguments": {"x": "Oslo"}}])
    offer, error = says("assistant", "Oslo?"), says("tool", "No Oslo.", is_error=True)
    for later in [offer], [called], [called, error], [called, error, *ask("Again.")]:
        assert marked([*ask("Go."), *later], x="Oslo") == ["x"]
    for later in [offer, *ask("Yes.")], [called, says("tool", '{"city": "Oslo"}')]:
        assert marked([*ask("Go."), *later], x="Oslo") == []
    assert marked([says("system", "The user is in Oslo."), *ask("Go.")], x="Oslo") == []


def test_approve_can_refuse_a_guess_and_its_reason_is_no_source():
    model = scripted(call("act", {"x": "Oslo"}), ask("Go."), mask=MASK)
    conversation, asked, ran = Conversation(model, MASK, messages=ask("Go.")), [], []

    def approve(call):
        asked.append(call)
        return not MASK.ungrounded(call, conversation.messages) or "Nobody said Oslo."

    conversation.run({"act": lambda x: ran.append(x)}, approve=approve, max_steps=1)
    assert not ran and "Nobody said Oslo." in conversation.messages[-1]["content"]
    assert MASK.ungrounded(asked[0], conversation.messages) == ["x"]


@pytest.mark.parametrize("given", [{"x": 1}, ToolCall("1", "other", "other", {})])
def test_what_is_no_call_to_its_tools_is_refused(given):
    with pytest.raises(MaskingError, match="no call to one of"):
        MASK.ungrounded(given, ask("Go."))
