import asyncio
import datetime
import threading
from contextvars import ContextVar
from functools import partial

import pytest
from pydantic import BaseModel, field_validator

from masking import CallEnd, Choice, Conversation, MaskingError, Policy, ToolMask, Turn, load_tools
from masking.agent import Compaction, Observation
from tests import support
from tests.agent.support import (
    CLOSE,
    OPEN,
    RUN,
    SCROLL,
    following,
    plain_mask,
    results,
    scripted,
    snapshot,
)
from tests.support import call


def browser_open(url, tab=0):
    return {"opened": url}


def browser_close():
    return "closed"


def shell_run(command):
    raise PermissionError("not here")


FUNCTIONS = [browser_open, browser_close, shell_run]


def test_a_run_ends_on_a_reply_and_reports_each_event(run):
    conversation, events = scripted(f"{OPEN}\n{RUN}", "Done."), []
    outcome = run(conversation, FUNCTIONS, on_event=events.append)
    assert (outcome.reason, outcome.steps, outcome.text) == ("reply", 2, "Done.")
    assert results(conversation) == [
        '{"opened": "https://example.com"}',
        "Error: PermissionError: not here",
    ]
    milestones = [e for e in events if isinstance(e, CallEnd | Turn | Observation)]
    assert [type(e) for e in milestones] == [CallEnd, CallEnd, Turn, Observation, Observation, Turn]
    assert isinstance(milestones[4].result, PermissionError)


def test_a_run_goes_on_after_a_reply_with_a_transition_and_ends_in_a_final_state(run):
    work = Policy({"work": "auto"}, on_call={"work": {"browser_close": "done"}}, final="done")
    conversation = scripted("On it.", OPEN, CLOSE, policy=Policy.reply_first(work))
    outcome = run(conversation, FUNCTIONS)
    assert (outcome.reason, outcome.steps, conversation.state) == ("final", 3, "done")
    again = run(conversation, FUNCTIONS)
    assert (again.reason, again.steps, again.turn) == ("final", 0, None)


def test_a_run_ends_at_its_limit_with_no_result_owed(run):
    conversation = scripted(CLOSE)
    outcome = run(conversation, {"browser_close": lambda: 1}, max_steps=2)
    assert (outcome.reason, results(conversation)) == ("max_steps", ["1"] * 2)


def test_a_rejected_call_is_not_run_and_does_not_end_the_run(run):
    conversation = scripted(RUN, "Sorry.")
    only = Choice.auto("browser_close")
    outcome = run(conversation, choice=only, max_masked_mass=0.5)
    assert (outcome.reason, outcome.text) == ("reply", "Sorry.")
    assert "Available tools: browser_close." in results(conversation)[0]


def test_a_missing_function_is_an_error_and_the_run_can_be_resumed(run):
    conversation = scripted(f"{OPEN}\n{CLOSE}", "Done.")
    with pytest.raises(MaskingError, match="no function for it"):
        run(conversation, [browser_open])
    assert len(conversation.pending) == 2
    assert run(conversation, FUNCTIONS).text == "Done."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": support.TOOLS}, "Pass functions"),
        ({"tools": 3}, "Pass functions"),
        ({"tools": "Open the page."}, "add_user"),
        ({"max_steps": -1}, "max_steps"),
        ({"on_event": []}, "on_event"),
        ({"approve": True}, "approve"),
        ({"max_rejections": 0}, "max_rejections"),
        ({"max_repeats": 1}, "max_repeats"),
        ({"tool_timeout": "5"}, "tool_timeout"),
        ({"tool_timeout": float("nan")}, "tool_timeout"),
        ({"stream": "false"}, "True or False"),
        ({"tools": [partial(browser_open, tab=1), browser_open]}, "two functions"),
    ],
)
def test_bad_arguments_are_refused_before_any_step(run, options, message):
    conversation = scripted(OPEN)
    with pytest.raises(MaskingError, match=message):
        run(conversation, **options)
    assert not conversation.stats.steps


class Room(BaseModel):
    beds: int


def book(day: datetime.date, room: Room, nights: int = 1) -> "NotImported":  # noqa: F821
    return f"{day:%A}, {room.beds} beds, {nights} night"


def test_a_typed_function_gets_its_own_types_also_under_a_prefix(run):
    mask = ToolMask(support.tokenizer("bytes"), load_tools([book], prefix="hotel_"))
    conversation = scripted(
        call("hotel_book", {"day": "2024-01-01", "room": {"beds": 2}}), mask=mask
    )
    run(conversation, [book], max_steps=1)
    assert results(conversation) == ["Monday, 2 beds, 1 night"]


def test_a_run_compacts_in_one_go_when_the_window_is_nearly_full(run, tmp_path):
    conversation, events = scripted(SCROLL, workspace=tmp_path, window=9000), []
    pages = (letter * 900 for letter in "zy" * 6)
    tools = {"browser_scroll": lambda direction: next(pages)}
    assert run(conversation, tools, max_steps=12, on_event=events.append).steps == 12
    compactions = [event for event in events if isinstance(event, Compaction)]
    assert 1 <= len(compactions) <= 2 and tuple(compactions) == conversation.stats.compactions
    assert all(c.swapped > 2 and c.tokens_before > 7200 for c in compactions)


def test_a_result_that_cannot_be_shown_is_an_error_and_its_tool_runs_once(run):
    conversation, events = scripted(CLOSE, "Sorry.", window=2000), []
    outcome = run(conversation, {"browser_close": lambda: "x" * 9000}, on_event=events.append)
    assert outcome.text == "Sorry." and "window is too full" in results(conversation)[0]
    assert [e.result for e in events if isinstance(e, Observation)] == ["x" * 9000]


def test_a_tool_runs_once_even_if_no_error_fits_the_window(run):
    probe, runs = scripted(CLOSE), []
    probe.step()
    conversation = scripted(CLOSE, window=len(probe.ids) + 20)
    conversation.step()
    for _ in range(2):
        run(conversation, {"browser_close": lambda: runs.append(1) or "x" * 99}, max_steps=0)
    assert runs == [1] and results(conversation) == ["Error: The tool ran, but its result is lost."]


def test_a_reply_that_is_cut_off_fires_no_transition_and_ends_the_run(run):
    policy = Policy({"report": "none"}, on_reply={"report": "done"}, final="done")
    conversation = scripted("More than three tokens of text.", policy=policy)
    outcome = run(conversation, max_new_tokens=3)
    assert (outcome.reason, outcome.turn.finish, outcome.steps) == ("cut_off", "length", 1)
    assert conversation.state == "report" and run(conversation).reason == "final"


@pytest.mark.parametrize(
    ("verdict", "told"),
    [(False, "It was not approved."), (None, "It was not approved."), ("Not now.", "Not now.")],
)
def test_a_call_that_is_refused_is_not_run_and_the_model_reads_an_error(run, verdict, told):
    policy = Policy({"work": "auto", "failed": "auto"}, on_error={"work": "failed"})
    conversation, ran = scripted(f"{RUN}\n{CLOSE}", "Sorry.", policy=policy), []
    tools = {"shell_run": lambda command: ran.append(command), "browser_close": browser_close}
    run(conversation, tools, approve=lambda made: made.name == "browser_close" or verdict)
    assert results(conversation) == [f"Error: This call was not run. {told}", "closed"]
    assert not ran and conversation.state == "failed"


def test_if_approve_raises_the_call_has_not_run_and_is_still_pending(run):
    conversation = scripted(CLOSE)
    with pytest.raises(ZeroDivisionError):
        run(conversation, {"browser_close": pytest.fail}, approve=lambda _: 1 / 0)
    assert len(conversation.pending) == 1


def test_an_async_approve_is_awaited_for_all_calls_before_any_runs_and_run_refuses_it():
    conversation, log = scripted(f"{OPEN}\n{CLOSE}", "Done."), []

    async def approve(made):
        log.append(made.name)
        return made.name == "browser_open"

    tools = {"browser_open": lambda url: log.append("ran"), "browser_close": pytest.fail}
    with pytest.raises(MaskingError, match="approve is async"):
        conversation.run(tools, approve=approve)
    asyncio.run(conversation.arun(tools, approve=approve, concurrent=True))
    assert log == ["browser_open", "browser_close", "ran"]


@pytest.mark.filterwarnings("error")
def test_a_run_ends_after_so_many_turns_in_a_row_in_which_no_call_could_run(run):
    only = Choice.specified("browser_close", "browser_open", max_calls=1)
    conversation = scripted(RUN, CLOSE, RUN, OPEN, policy=only, max_masked_mass=0.5)
    outcome = run(
        conversation, FUNCTIONS, max_rejections=2, approve=lambda made: not made.arguments
    )
    assert (outcome.reason, outcome.steps) == ("rejections", 4)
    assert [text.startswith("Error") for text in results(conversation)] == [1, 0, 1, 1]


def test_a_run_ends_after_three_turns_of_rejections_unless_told_otherwise(run):
    options = {"approve": lambda _: False, "max_steps": 5}
    usual = run(scripted(CLOSE), FUNCTIONS, **options)
    unlimited = run(scripted(CLOSE), FUNCTIONS, max_rejections=None, **options)
    assert (usual.reason, usual.steps, unlimited.reason) == ("rejections", 3, "max_steps")


def test_under_a_higher_limit_a_run_goes_on_past_three_rejections(run):
    options = {"approve": lambda _: False, "max_steps": 5, "max_rejections": 6}
    outcome = run(scripted(CLOSE), FUNCTIONS, **options)
    assert (outcome.reason, outcome.steps) == ("max_steps", 5)


def test_a_blocking_tool_that_outlives_a_cancelled_run_is_not_run_again():
    conversation, entered, released = scripted(CLOSE), threading.Event(), threading.Event()

    async def main():
        tools = {"browser_close": lambda: (entered.set(), released.wait(10))}
        task = asyncio.create_task(conversation.arun(tools))
        await asyncio.to_thread(entered.wait, 10)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        released.set()

    asyncio.run(main())
    assert not conversation.pending and "was cancelled" in results(conversation)[0]


def test_a_stop_iteration_in_a_tool_is_an_error_like_any_other():
    tools = {"browser_close": lambda: next(iter(()))}
    blocking, threaded = scripted(CLOSE, "Sorry."), scripted(CLOSE, "Sorry.")
    blocking.run(tools)
    asyncio.run(asyncio.wait_for(threaded.arun(tools), 60))
    assert results(blocking) == results(threaded) == ["Error: StopIteration"]


def test_run_points_async_tools_to_arun():
    async def browser_close(): ...

    conversation = scripted(CLOSE)
    with pytest.raises(MaskingError, match="arun"):
        conversation.run([browser_close])
    assert asyncio.run(conversation.arun([browser_close], max_steps=0)).reason == "max_steps"
    assert results(conversation) == ["null"]


def test_concurrent_calls_overlap_and_their_results_keep_their_order():
    async def main():
        closed, seen = asyncio.Event(), []

        async def browser_open(url):
            await asyncio.wait_for(closed.wait(), 10)
            return "opened"

        async def browser_close():
            return "closed"

        async def on_event(event):
            if isinstance(event, Observation):
                seen.append(event.result)
                closed.set()

        await conversation.arun([browser_open, browser_close], concurrent=True, on_event=on_event)
        return seen

    conversation = scripted(f"{OPEN}\n{CLOSE}", "Done.")
    assert asyncio.run(main()) == ["closed", "opened"]
    assert results(conversation) == ["opened", "closed"]


def test_the_model_does_not_block_the_event_loop_and_a_cancelled_step_is_undone():
    model, entered, released = following("Some words."), threading.Event(), threading.Event()
    conversation = Conversation(model, plain_mask(), messages=support.ASK)
    before = snapshot(conversation)

    def wait(*_):
        entered.set()
        assert released.wait(10)

    async def main():
        task = asyncio.create_task(conversation.arun())
        await asyncio.to_thread(entered.wait, 10)
        task.cancel()
        await asyncio.sleep(0)
        released.set()
        with pytest.raises(asyncio.CancelledError):
            await task

    model.register_forward_pre_hook(wait)
    asyncio.run(main())
    assert snapshot(conversation) == before
    assert conversation.step().text == "Some words."


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0, "it must be even"
        return n


def test_an_invalid_answer_is_an_error_that_the_model_reads_as_a_users_message():
    choice = Choice.none(answer=Even)
    policy = Policy(
        {"first": choice, "again": choice},
        on_error={"first": "again"},
        on_reply={"first": "early", "again": "late"},
        final=["early", "late"],
    )
    conversation = scripted('{"n": 3}', '{"n": 4}', policy=policy)
    outcome = conversation.run()
    assert (outcome.turn.answer, conversation.state) == (Even(n=4), "late")
    messages = conversation.messages
    assert [message["role"] for message in messages] == ["user", *["user", "assistant"] * 2]
    assert messages[3]["is_error"] and "it must be even" in messages[3]["content"]
    assert scripted(messages=messages, policy=policy, ask=None).state == "late"
    assert scripted('{"n": 3}', policy=choice).run(max_rejections=2).reason == "rejections"


def test_a_run_whose_calls_are_all_cut_off_says_so(run):
    assert run(scripted(OPEN), FUNCTIONS, max_new_tokens=9).reason == "cut_off"


def told(conversation):
    return [" in a row" in text for text in results(conversation)]


@pytest.mark.parametrize("function", [browser_close, lambda: 1 / 0], ids=["result", "error"])
def test_the_third_identical_call_is_pointed_out_and_the_tenth_ends_the_run(run, function):
    conversation = scripted(CLOSE, variation=0)
    outcome = run(conversation, {"browser_close": function})
    assert (outcome.reason, outcome.steps) == ("repeats", 10)
    assert told(conversation) == [False] * 2 + [True] * 8


def test_repeats_are_counted_across_runs_until_the_user_speaks():
    conversation = scripted(CLOSE)
    reasons = [conversation.run(FUNCTIONS, max_steps=1, max_repeats=4).reason for _ in range(6)]
    conversation.add_user("Again.")
    conversation.run(FUNCTIONS, max_steps=1)
    assert reasons.index("repeats") == 3 and told(conversation) == [0, 0, 1, 1, 0, 0, 0]


def test_repeats_within_a_turn_and_repeated_turns_count_too():
    burst = scripted("\n".join([CLOSE] * 5))
    assert burst.run(FUNCTIONS, max_repeats=4).reason == "repeats"
    assert results(burst)[4].startswith("Error: This call was not run") and not burst.pending
    outcome = scripted(f"{OPEN}\n{CLOSE}").run(FUNCTIONS, max_repeats=3)
    assert (outcome.reason, outcome.steps) == ("repeats", 3)


def test_scrolling_and_polling_go_on(tmp_path):
    scrolling, lines = scripted(SCROLL, workspace=tmp_path), iter(range(99))
    tools = {"browser_scroll": lambda direction: "header " * 600 + str(next(lines))}
    assert scrolling.run(tools, max_steps=4, max_repeats=3).reason == "max_steps"
    assert not any(told(scrolling))
    polling, states = scripted(*[CLOSE] * 12, "Done."), iter(["busy"] * 11 + ["ready"])
    assert polling.run({"browser_close": lambda: next(states)}, max_repeats=None).reason == "reply"
    assert results(polling)[-1] == "ready"


@pytest.mark.parametrize("lazy", [False, True])
def test_a_tool_that_takes_too_long_may_have_run_and_the_run_goes_on(run, lazy):
    conversation, released = scripted(CLOSE, "Sorry."), threading.Event()

    def lines():
        yield released.wait()

    tools = {"browser_close": lines if lazy else lambda: released.wait()}
    outcome = run(conversation, tools, tool_timeout=0.01)
    released.set()
    assert outcome.text == "Sorry."
    assert "timed out after 0.01 s. It may have run" in results(conversation)[0]


def test_an_async_tool_that_takes_too_long_is_cancelled():
    async def browser_close():
        await asyncio.Event().wait()

    conversation = scripted(CLOSE)
    asyncio.run(conversation.arun([browser_close], max_steps=1, tool_timeout=0.01))
    assert "may have run" in results(conversation)[0]


def test_within_the_timeout_a_tool_keeps_its_context_and_its_own_errors(run):
    def browser_open(url):
        raise TimeoutError("the page is slow")

    user, conversation = ContextVar("user"), scripted(f"{OPEN}\n{CLOSE}")
    user.set("Ada")
    tools = {"browser_open": browser_open, "browser_close": lambda: user.get()}
    run(conversation, tools, max_steps=1, tool_timeout=600)
    assert results(conversation) == ["Error: TimeoutError: the page is slow", "Ada"]
