import re

import pytest

from masking import Choice, MaskingError, Policy
from tests.agent.support import CLOSE, OPEN, RUN, SCROLL, act, plain_mask, scripted
from tests.prompt.templates import HISTORY


def research():
    return Policy(
        {
            "browse": Choice.specified("browser_*"),
            "recover": Choice.specified("shell_*"),
            "report": Choice.none(),
        },
        on_call={"browse": {"browser_close": "report"}, "recover": {"*": "browse"}},
        on_error={"*": "recover"},
        on_reply={"report": "done"},
        final="done",
    )


def test_each_kind_of_event_moves_the_state():
    conversation = scripted(OPEN, SCROLL, RUN, CLOSE, "Found it.", policy=research())
    states = []
    for result in ("page", OSError("gone"), "fixed", "closed", None):
        act(conversation, result)
        states.append(conversation.state)
    assert states == ["browse", "recover", "browse", "report", "done"]
    with pytest.raises(MaskingError, match="has ended"):
        conversation.step()
    conversation.add_user("One more.")
    assert conversation.state == "browse"


def test_the_states_choice_is_enforced_unless_step_is_given_one():
    assert scripted(RUN, policy=research()).step(max_new_tokens=40).masked_mass > 0.99
    assert scripted(RUN, policy=research()).step("auto").calls[0].name == "shell_run"


def test_a_call_that_fails_or_is_rejected_is_an_error_and_no_call():
    policy = Policy({"work": "auto"}, on_call={"work": {"browser_close": "done"}}, final="done")
    conversation = scripted(CLOSE, policy=policy)
    act(conversation, {"content": [{"type": "text", "text": "no"}], "isError": True})
    assert conversation.state == "work"
    rejected = scripted(OPEN, policy=research())
    rejected.step(max_new_tokens=2)
    assert rejected.state == "recover"


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_parallel_results_count_in_the_calls_order(order):
    conversation = scripted(f"{CLOSE}\n{OPEN}", policy=research())
    calls = conversation.step().calls
    for at in order:
        conversation.observe(calls[at], ["closed", OSError()][at])
    assert conversation.state == "recover"


def test_a_states_own_transition_comes_before_the_shared_one():
    policy = Policy(
        {"a": "auto", "b": "auto", "c": "auto"},
        on_call={"*": {"browser_open": "c"}, "a": {"browser_*": "b"}},
    )
    conversation = scripted(OPEN, policy=policy)
    assert [act(conversation) and conversation.state for _ in range(2)] == ["b", "c"]


def test_a_function_sees_the_conversation():
    def two_calls_then_text(conversation):
        return "none" if len(conversation.stats.steps) == 2 else "required"

    conversation = scripted(SCROLL, policy=two_calls_then_text)
    assert [len(act(conversation, max_new_tokens=60).calls) for _ in range(3)] == [1, 1, 0]


def test_reply_first_replies_and_then_the_work_goes_on():
    conversation = scripted("On it.", OPEN, "Sure.", CLOSE, policy=Policy.reply_first(research()))
    assert conversation.state == "reply, then browse"
    act(conversation), act(conversation, OSError())
    conversation.add_user("Hurry.")
    conversation.add_user("Please.")
    assert conversation.state == "reply, then recover"
    assert act(conversation).text == "Sure."
    assert conversation.state == "recover"


def test_reply_first_keeps_a_model_from_acting_first():
    conversation = scripted(OPEN, policy=Policy.reply_first())
    assert [len(act(conversation, max_new_tokens=60).calls) for _ in range(2)] == [0, 1]


def test_reply_first_wraps_a_policy_with_states_that_only_user_input_leads_to():
    inner = Policy({"idle": "none", "work": "required"}, on_user={"idle": "work"})
    conversation = scripted("On it.", policy=Policy.reply_first(inner))
    act(conversation)
    assert conversation.state == "work"


def test_a_policy_follows_a_given_history():
    policy = Policy(
        {"start": "auto", "opened": "auto", "told": "auto", "thanked": "auto"},
        on_call={"start": {"browser_open": "opened"}},
        on_reply={"opened": "told"},
        on_user={"told": "thanked"},
    )
    states = [
        scripted("", messages=HISTORY[:n], policy=policy, ask=None).state for n in range(2, 8)
    ]
    assert states == ["start", "start", "start", "opened", "told", "thanked"]


@pytest.mark.parametrize(
    ("states", "keywords", "message"),
    [
        ({}, {}, "needs states"),
        ({"*": "auto"}, {}, "can't name a state"),
        ({"work": "maybe"}, {}, "not a choice"),
        ({"work": "auto"}, {"start": "wrok"}, "no state 'wrok'. Did you mean 'work'"),
        ({"work": "auto"}, {"on_reply": {"work": "rest"}}, "no state 'rest'"),
        ({"work": "auto"}, {"on_error": {"rest": "work"}}, "no state 'rest'"),
        ({"work": "auto"}, {"on_user": "work"}, "on_user must look like"),
        ({"work": "auto"}, {"on_call": {"browser_*": "work"}}, "on_call must look like"),
        ({"work": "auto", "rest": "none"}, {}, "'rest' is unreachable"),
        ({"work": "auto"}, {"final": "done"}, "'done' is unreachable"),
        ({"work": Choice.auto("brwoser_*")}, {}, "state 'work'.*brwoser"),
        ({"work": "auto"}, {"on_call": {"work": {"shel_run": "work"}}}, "mean 'shell_run'"),
        (
            {"work": Choice.auto("shell_*")},
            {"on_call": {"work": {"browser_close": "done"}}, "final": "done"},
            "'done' is unreachable",
        ),
        ({"work": "required"}, {"on_reply": {"work": "end"}, "final": "end"}, "'end' is unreach"),
    ],
)
def test_a_faulty_policy_is_refused_up_front(states, keywords, message):
    with pytest.raises(MaskingError, match=message):
        scripted("", policy=Policy(states, **keywords), mask=plain_mask())


def test_mermaid():
    policy = Policy(
        {"browse": Choice.specified("browser_*")},
        on_call={"browse": {"browser_close": "done"}},
        final="done",
    )
    assert [line.strip() for line in policy.mermaid().splitlines()] == [
        "stateDiagram-v2",
        "browse: browse",
        "browse: specified('browser_*')",
        "[*] --> browse",
        "browse --> done: call browser_close",
        "done --> browse: user",
        "done --> [*]",
    ]


def test_a_states_name_stays_text_in_mermaid():
    diagram = Policy({'a --> b\n<script>"```;': lambda _: "auto"}).mermaid()
    assert len(diagram.splitlines()) == 4 and diagram.count("-->") == 1
    assert not re.search('[<"`]', diagram)
    assert "[*] --> _0" in Policy({"note": "auto"}).mermaid()


@pytest.mark.parametrize("final", [5, [["done"]]])
def test_a_final_state_has_to_be_a_name(final):
    with pytest.raises(MaskingError, match="can't name a state"):
        Policy({"work": "auto"}, final=final)
