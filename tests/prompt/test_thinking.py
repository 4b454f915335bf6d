"""Whether a turn thinks when its choice doesn't say, and what reaches the template."""

import pytest

from masking import Choice, Conversation, Local, Policy
from masking.endpoint.errors import ApiError
from tests import support
from tests.endpoint.support import plain_mask, prepare, service
from tests.formats.support import mask_for, text_of, tokenizer_for
from tests.support import ASK


def prompt(name, choice="auto", **variables):
    ids = mask_for(name).prompt(ASK, choice, template_kwargs=variables)["input_ids"][0]
    return text_of(name, ids)


def request_for(name, **fields):
    tokenizer = tokenizer_for(name)
    model = Local(support.tiny_model(tokenizer, max_position_embeddings=100_000))
    return prepare(service(model, plain_mask(tokenizer)), messages=ASK, **fields).requests[0]


@pytest.mark.parametrize("name", ["tagged_always_thinking", "MiniMax-M2", "Kimi-K2-Thinking"])
def test_a_model_that_only_thinks_does_so_unless_it_is_told_not_to(name):
    assert prompt(name) == prompt(name, Choice.auto(think=True))
    assert prompt(name, "required") == prompt(name, Choice.required(think=True))
    assert prompt(name, Choice.auto(think=False)).rstrip().endswith("</think>")
    assert prompt(name, enable_thinking=False).rstrip().endswith("</think>")


@pytest.mark.parametrize("name", ["tagged", "quote_tokens", "json_list", "Kimi-K3"])
def test_a_switch_is_off_until_the_choice_or_the_variables_turn_it_on(name):
    off, on = (prompt(name, Choice.auto(think=think)) for think in (False, True))
    assert prompt(name) == off != on == prompt(name, enable_thinking=True)


def test_a_conversation_follows_its_variables_unless_its_policy_says_where_to_think():
    tokenizer, mask = tokenizer_for("tagged"), mask_for("tagged")
    states = {"act": Choice.none(), "plan": Choice.none(think=True)}
    policy = Policy(states, on_user={"act": "plan"})
    for options, choice in ({}, Choice.none(think=True)), ({"policy": policy}, Choice.none()):
        conversation = Conversation(
            support.tiny_model(tokenizer),
            mask,
            messages=ASK,
            template_kwargs={"enable_thinking": True},
            **options,
        )
        turn = conversation.step("none", max_new_tokens=1)
        assert tokenizer.decode(turn.ids[:-1]) == mask.prefill(choice)


@pytest.mark.parametrize(
    ("name", "fields", "think", "text"),
    [
        ("tagged", {}, False, ""),
        ("tagged", {"chat_template_kwargs": {"enable_thinking": True}}, True, ""),
        ("tagged", {"reasoning_effort": "low"}, 256, ""),
        ("tagged_always_thinking", {}, True, ""),
        ("tagged_always_thinking", {"reasoning_effort": "none"}, False, ""),
        ("addressed", {}, True, "Reasoning: medium"),
        ("addressed", {"reasoning_effort": "minimal"}, True, "Reasoning: low"),
        ("addressed", {"reasoning_effort": "low", "masking": {"think": 9}}, 9, "Reasoning: low"),
        ("key_value_section", {"reasoning_effort": "medium"}, True, "<｜mode｜>high"),
        ("key_value_section", {"chat_template_kwargs": {"reasoning_effort": "low"}}, True, ">low"),
        ("Qwen3.8", {"reasoning_effort": "low"}, True, "effort is set to low"),
        ("Kimi-K3", {"reasoning_effort": "low"}, True, "thinking_effort=low"),
    ],
)
def test_a_requests_fields_reach_the_template(name, fields, think, text):
    request = request_for(name, **fields)
    assert repr(request.constraint.choice.think) == repr(think)
    assert text in text_of(name, request.prompt)


def test_variables_that_the_template_refuses_are_blamed():
    with pytest.raises(ApiError, match=r"chat_template_kwargs.*Unknown level"):
        request_for("key_value_section", chat_template_kwargs={"reasoning_effort": "extreme"})


def test_only_a_default_limit_leaves_room_for_a_thought():
    name = "tagged_always_thinking"
    assert request_for(name).limit > 32_768 > request_for(name, reasoning_effort="none").limit
    assert request_for(name, max_tokens=50).limit < 60
