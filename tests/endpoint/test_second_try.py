"""After a turn of rejected calls under `auto`, the model is told and writes once more."""

import pytest

from masking import Conversation, Local, ToolMask
from tests.decoding.models import TOKENIZER, build
from tests.endpoint.support import answered, called, plain_mask, serving, wait_for
from tests.support import ASK, call, tool

# No mask can enforce a back-reference, so such a call is written and then rejected.
PICKY = [tool("pick", {"word": {"type": "string", "pattern": "^(.)\\1"}})]
BAD, GOOD = call("pick", {"word": "bad"}), call("pick", {"word": "aa"})
SORRY = "It has to start with a double letter."

both_ways = pytest.mark.parametrize("ask", ["chat", "streamed"])


def tokens(*turns):
    return sum(len(TOKENIZER.encode(turn)) + 1 for turn in turns)


@both_ways
def test_the_client_gets_the_reply_and_usage_counts_both_turns(api, ask, log):
    api.says, api.then_says = BAD, SORRY
    completion = getattr(api, ask)(tools=PICKY)
    [choice], usage = completion.choices, completion.usage
    assert (choice.message.content, choice.finish_reason) == (SORRY, "stop")
    assert not choice.message.tool_calls and not choice.message.refusal
    assert usage.completion_tokens == tokens(BAD, SORRY)
    assert usage.total_tokens == len(TOKENIZER.encode(api.passes[-1])) + 1
    wait_for(lambda: any(" tries=2 " in line for line in log()))


@both_ways
def test_the_client_gets_a_corrected_call_in_each_choice(api, ask):
    api.says, api.then_says = BAD, GOOD
    completion = getattr(api, ask)(tools=PICKY, n=2, temperature=0)
    assert called(completion) == [("pick", {"word": "aa"})]
    assert [len(choice.message.tool_calls) for choice in completion.choices] == [1, 1]
    api.chat(answered(ASK, completion), tools=PICKY, max_tokens=1)
    assert GOOD in api.prompt and BAD not in api.prompt


@both_ways
def test_both_turns_texts_thoughts_and_logprobs_are_joined(api, ask):
    api.says = f"<think>\nOne.\n</think>\n\nRight.\n{BAD}"
    api.then_says = f"<think>\nTwo.\n</think>\n\n{SORRY}"
    [choice] = getattr(api, ask)(tools=PICKY, reasoning_effort="high", logprobs=True).choices
    assert choice.message.content == f"Right.\n\n{SORRY}"
    assert choice.message.reasoning_content == "One.\n\nTwo."
    assert "".join(token.token for token in choice.logprobs.content) == choice.message.content


@both_ways
def test_there_is_no_third_try(api, ask):
    api.says = f"Right.\n{BAD}"
    completion = getattr(api, ask)(tools=PICKY)
    [choice] = completion.choices
    assert choice.message.content == f"Right.\n\nRight.\n\n{choice.message.refusal}"
    assert choice.finish_reason == "content_filter"
    assert completion.usage.completion_tokens == tokens(api.says, api.says)


def test_a_required_call_gets_no_second_try(api):
    api.says, api.then_says = BAD, GOOD
    completion = api.chat(tools=PICKY, tool_choice="required")
    assert not called(completion) and completion.usage.completion_tokens == tokens(BAD)


def test_both_turns_share_the_limit(api):
    api.says, api.then_says = BAD, SORRY * 9
    for more, finish, written in ((30, "length", 30), (3, "content_filter", 0)):
        completion = api.chat(tools=PICKY, max_tokens=tokens(BAD) + more)
        assert completion.choices[0].finish_reason == finish
        assert completion.usage.completion_tokens == tokens(BAD) + written


def test_a_window_without_room_for_the_error_leaves_the_reason(api):
    api.says = BAD
    full = api.chat(tools=PICKY, tool_choice="required").usage.total_tokens
    with serving(window=full + 20) as small:
        small.says, small.then_says = BAD, SORRY
        assert "rejected" in small.chat(tools=PICKY).choices[0].message.content


@pytest.mark.parametrize("says", [BAD, f"{BAD}\n{BAD}"])
def test_the_model_reads_just_what_it_would_in_a_run(api, says):
    api.says, api.then_says = says, SORRY
    api.chat(tools=PICKY)
    served, model = api.prompt, build(num_hidden_layers=1)
    model.endpoint = api
    outcome = Conversation(Local(model), ToolMask(TOKENIZER, PICKY), messages=ASK).run(
        {"pick": str}
    )
    assert outcome.text == SORRY and api.prompt == served


PAY = [tool("pay", {"amount": {"type": "integer", "maximum": 1000}})]
TOO_MUCH = call("pay", {"amount": 5000})


@both_ways
def test_a_call_that_the_mask_would_change_is_told_as_the_model_wanted_it(api, ask):
    api.says, api.then_says = TOO_MUCH, "The most is 1,000."
    completion = getattr(api, ask)(tools=PAY)
    assert not called(completion) and completion.choices[0].message.content == api.then_says
    assert TOO_MUCH in api.prompt and "maximum of 1000" in api.prompt
    required = getattr(api, ask)(tools=PAY, tool_choice="required")
    assert not called(required) and "maximum of 1000" in required.choices[0].message.content


@pytest.mark.parametrize("default", [True, False])
def test_a_request_overrides_the_servers_faithfulness(default):
    def steers(**ours):
        return bool(called(api.chat(tools=PAY, masking={"max_calls": 1, **ours}, max_tokens=80)))

    with serving(plain=plain_mask(TOKENIZER, faithful=default)) as api:
        api.says, api.then_says = TOO_MUCH, "No."
        assert [steers(), steers(faithful=True), steers(faithful=False)] == [not default, 0, 1]
