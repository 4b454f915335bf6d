"""An action runs once, and only if it is allowed."""

import asyncio
import json
import os
import shutil
import signal
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, initialize, invariant, rule

from benchmarks.cache.scripted import Script
from masking import Choice, Conversation, MaskingError, Policy, ToolMask, Turn
from tests import support
from tests.agent.support import following, results
from tests.support import call, tool

TOKENIZER = support.tokenizer("bytes")
AMOUNT = {"amount": {"type": "integer", "maximum": 9000}}
MASK = ToolMask(TOKENIZER, [tool("pay", AMOUNT), tool("wipe", AMOUNT)])
PAY_5, PAY_7 = call("pay", {"amount": 5}), call("pay", {"amount": 7})


@cache
def model():
    return following(f"{PAY_5}\n{PAY_7}", mask=MASK)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def tools(paid):
    return dict.fromkeys(("pay", "wipe"), lambda amount: paid.append(amount) or "Sent.")


def owing(**options):
    """A conversation whose model has just asked to pay 5 and 7."""
    conversation = Conversation(model(), MASK, messages=support.ASK, **options)
    conversation.step()
    return conversation


def history(*calls):
    made = [{"id": "same", "function": {"name": n, "arguments": given}} for n, given in calls]
    return [*support.ASK, {"role": "assistant", "tool_calls": made}]


def load(path, **options):
    return Conversation.load(path, model(), MASK, **options)


@pytest.mark.parametrize("interrupt", [KeyboardInterrupt, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize("timeout", [None, 600])
def test_an_interrupted_call_is_not_run_again_but_the_next_one_runs(run, paid, interrupt, timeout):
    def pay(amount):
        paid.append(amount)
        if amount == 5:
            raise interrupt

    conversation = owing()
    with pytest.raises(interrupt):
        run(conversation, [pay], tool_timeout=timeout)
    assert [made.arguments for made in conversation.pending] == [{"amount": 7}]
    run(conversation, [pay], max_steps=0)
    assert paid == [5, 7] and "may have run" in results(conversation)[0]


def test_a_half_answered_turn_resumes_from_its_messages_too(run, tools, paid):
    def approve(made):
        if paid:
            raise KeyboardInterrupt
        return True

    conversation = owing()
    with pytest.raises(KeyboardInterrupt):
        run(conversation, tools, approve=approve)
    for _ in range(2):
        stored = json.dumps(conversation.messages)
        conversation = Conversation(model(), MASK, messages=json.loads(stored))
    run(conversation, tools, max_steps=0)
    assert paid == [5, 7] and results(conversation) == ["Sent.", "Sent."]


def test_cancelling_a_run_does_not_leave_an_async_tools_call_pending(paid):
    async def main():
        async def pay(amount):
            paid.append(amount)
            if len(paid) == 2:
                task.cancel()
            await asyncio.Event().wait()

        task = asyncio.create_task(conversation.arun([pay], concurrent=True))
        await asyncio.gather(task, return_exceptions=True)

    conversation = owing()
    asyncio.run(main())
    assert ["may have run" in text for text in results(conversation)] == [True, True]


def test_forks_and_saves_of_a_turn_run_its_calls_once_between_them(run, tools, paid, tmp_path):
    original = owing()
    fork = original.fork()
    original.save(tmp_path / "a" / "run.json")
    fork.save(tmp_path / "b" / "fork.json")
    shutil.copy(tmp_path / "a" / "run.json", tmp_path)
    copies = [load(path) for path in tmp_path.rglob("*.json")]
    for conversation in [*copies, fork, original]:
        run(conversation, tools, max_steps=0)
    assert paid == [5, 7] and results(copies[0]) == ["Sent.", "Sent."]
    assert all("may have run" in text for text in results(original) + results(copies[2]))


def test_a_call_that_was_answered_by_hand_has_run_and_a_refused_one_has_not(tools, paid):
    original = owing()
    fork = original.fork()
    original.observe(original.pending[0], "Sent by hand.")
    original.run(tools, max_steps=0, approve=lambda _: False)
    fork.run(tools, max_steps=0)
    assert paid == [7]


def test_conversations_that_only_look_alike_each_run_their_calls(tools, paid, tmp_path):
    for _ in range(2):
        owing(key="same").save(tmp_path / "run.json")
        load(tmp_path / "run.json").run(tools, max_steps=0)
    assert paid == [5, 7, 5, 7]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_killed_in_a_tool_does_not_have_it_run_again(tools, paid, tmp_path):
    owing().save(tmp_path / "old" / "run.json")
    conversation = load(tmp_path / "old" / "run.json")
    if (child := os.fork()) == 0:
        try:
            conversation.run({"pay": lambda amount: os.kill(os.getpid(), signal.SIGKILL)})
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    moved = (tmp_path / "old").rename(tmp_path / "new")
    load(moved / "run.json").run(tools, max_steps=0)
    assert paid == [7]


def test_a_call_waits_if_its_start_cannot_be_noted(tools, paid, tmp_path):
    conversation = owing()
    conversation.save(tmp_path / "run.json")
    (tmp_path / "run.json.started").write_text("in the way")
    with pytest.raises(MaskingError, match="Can't note"):
        conversation.run(tools)
    (tmp_path / "run.json.started").unlink()
    conversation.run(tools, max_steps=0)
    assert paid == [5, 7]


def only_after_the_user(conversation):
    return "required" if conversation.messages[-1]["role"] == "user" else "none"


@pytest.mark.parametrize(
    ("policy", "calls", "ran", "told"),
    [
        (Choice.auto(deny="wipe"), [("wipe", 1), ("pay", 2)], [2], "not available"),
        ("none", [("pay", 1)], [], "not available"),
        ("auto", [("steal", 1), ("pay", 2)], [2], "no tool named"),
        ("auto", [("pay", 9001)], [], "9000"),
        ("auto", [("pay", "1")], [], "integer"),
        (Choice.auto(max_calls=1), [("pay", 1), ("pay", 2)], [1], "no more than 1"),
        (Choice.auto(narrow={"pay": {"amount": {"const": 3}}}), [("pay", 1)], [], "narrowed"),
        (Policy({"a": "auto"}, on_user={"a": "b"}, final="b"), [("pay", 1)], [], "not available"),
        (only_after_the_user, [("pay", 1)], [1], "Sent."),
    ],
)
def test_calls_from_a_history_pass_the_policy_and_the_schema(
    run, tools, paid, policy, calls, ran, told
):
    messages, asked = history(*((name, {"amount": n}) for name, n in calls)), []
    conversation = Conversation(model(), MASK, messages=messages, policy=policy)
    run(conversation, tools, max_steps=0, approve=lambda made: not asked.append(made))
    assert paid == ran and len(asked) == len(ran) and told in " ".join(results(conversation))


def test_calls_are_checked_again_after_load_and_after_use(tools, paid, tmp_path):
    owing().save(tmp_path / "run.json")
    load(tmp_path / "run.json", policy=Choice.auto("wipe")).run(tools, max_steps=0)
    load(tmp_path / "run.json").run(tools, max_steps=0, choice="none")
    assert not paid
    conversation = owing()
    conversation.use(ToolMask(TOKENIZER, [tool("pay", {"amount": {"maximum": 6}})]))
    conversation.run(tools, max_steps=0)
    assert paid == [5]


def test_a_choice_that_was_given_to_step_holds_for_its_calls(tools, paid):
    conversation = Conversation(model(), MASK, messages=support.ASK, policy="none")
    conversation.step("required")
    conversation.run(tools, max_steps=0)
    assert paid == [5, 7]


def in_place(amount):
    return lambda made: made.arguments.update(amount=amount) or True


@pytest.mark.parametrize(
    "approve", [in_place(1), lambda made: replace(made, arguments={"amount": 1})]
)
def test_an_edit_by_approve_is_used_and_the_model_is_told(run, tools, paid, approve):
    conversation, events = owing(), []
    run(conversation, tools, max_steps=0, approve=approve, on_event=events.append)
    assert paid == [1, 1] and events[0].call.arguments == {"amount": 1}
    assert results(conversation)[0].endswith('ran with these arguments: {"amount": 1}]')


@pytest.mark.parametrize("amount", [9001, 99, True, "5", float("nan"), object()])
def test_after_an_invalid_edit_nothing_runs(run, tools, paid, amount):
    conversation = owing(policy=Choice.auto(narrow={"pay": {"amount": {"maximum": 50}}}))
    run(conversation, tools, max_steps=0, approve=in_place(amount))
    assert not paid and "not run. Its arguments were edited" in results(conversation)[0]


def test_an_edit_between_step_and_run_is_used_too(tools, paid, tmp_path):
    conversation = Conversation(model(), MASK, messages=support.ASK)
    conversation.step().calls[0].arguments["amount"] = 1
    conversation.pending[1].arguments["amount"] = 9001
    conversation.run(tools, max_steps=0)
    conversation = owing()
    conversation.pending[1].arguments["amount"] = 2
    conversation.pending[0].arguments.update(key="s3cret", file=sys.stdin)
    conversation.fork().save(tmp_path / "run.json")
    load(tmp_path / "run.json").run(tools, max_steps=0)
    assert paid == [1, 5, 2] and "s3cret" not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(
    ("typed", "ran"), [("y", True), (" Yes ", True), ("n", False), ("", False), ("yes, 3", False)]
)
def test_approve_can_return_what_a_person_typed(run, tools, paid, typed, ran):
    run(owing(), tools, max_steps=0, approve=lambda _: typed)
    assert paid == [5, 7] * ran


@pytest.mark.parametrize("verdict", [(False, "Too much."), {"amount": 1}, 2])
def test_a_verdict_that_is_neither_yes_nor_no_is_an_error(run, tools, paid, verdict):
    conversation = owing()
    with pytest.raises(MaskingError, match="approve returned"):
        run(conversation, tools, approve=lambda _: verdict)
    assert not paid and len(conversation.pending) == 2


class Agent(RuleBasedStateMachine):
    """Copies of one conversation, which are stepped, run, interrupted, forked, saved and loaded.

    The model gives each call an amount of its own, so an amount that is paid twice is a fault.
    A copy is a conversation and whether its policy denies `wipe`.
    """

    copies, files = Bundle("copies"), Bundle("files")

    def __init__(self):
        super().__init__()
        self.temporary, self.numbers, self.ran = TemporaryDirectory(), count(1), Counter()
        self.model = support.tiny_model(TOKENIZER, max_position_embeddings=200_000)
        self.script, self.forbidden, self.midway = Script(self.model, MASK, [""]), [], []
        self.rewrite()

    def rewrite(self):
        self.script.remove()
        made = (call(name, {"amount": next(self.numbers)}) for name in ("pay", "wipe", "pay"))
        self.script = Script(self.model, MASK, ["\n".join(made)])

    def teardown(self):
        self.temporary.cleanup()

    @initialize(target=copies)
    def begin(self):
        conversation = Conversation(self.model, MASK, messages=support.ASK)
        conversation.step()
        self.rewrite()
        return conversation, False

    @rule(target=copies, copy=copies)
    def fork(self, copy):
        return copy[0].fork(), copy[1]

    @rule(target=files, copy=copies, name=st.sampled_from(["a/x.json", "a/y.json", "b/x.json"]))
    def save(self, copy, name):
        copy[0].save(path := Path(self.temporary.name, name))
        return path

    @rule(target=copies, path=files, deny=st.booleans())
    def load(self, path, deny):
        policy = Choice.auto(deny="wipe") if deny else None
        conversation = Conversation.load(path, self.model, MASK, policy=policy)
        return conversation, deny or "deny" in json.dumps(json.loads(path.read_text())["policy"])

    @rule(
        copy=copies,
        at=st.integers(0, 8),
        action=st.sampled_from(["interrupt", "fork", "save", "deny"]),
        form=st.sampled_from(["run", "arun", "concurrent"]),
    )
    def run(self, copy, at, action, form):
        """Something happens at one point: in `approve`, in a tool, or at an event."""
        (conversation, denies), points = copy, count()

        def point():
            if next(points) != at:
                return
            if action == "fork":
                self.midway.append(self.fork(copy))
            elif action != "interrupt":
                self.midway.append(self.load(self.save(copy, "midway.json"), action == "deny"))
            if action in ("interrupt", "deny"):  # Or no call would be left for the stricter copy.
                raise KeyboardInterrupt if form == "run" else asyncio.CancelledError

        def function(name):
            async def later(amount):
                return now(amount)

            def now(amount):
                self.ran[amount] += 1
                self.forbidden += [amount] * (denies and name == "wipe")
                point()

            return later if form == "concurrent" else now

        def on_event(event):
            if isinstance(event, Turn):
                self.rewrite()
            if hasattr(event, "call") or isinstance(event, Turn):
                point()

        tools = {name: function(name) for name in ("pay", "wipe")}
        options = {"max_steps": 0 if conversation.pending else 1, "on_event": on_event}
        options["approve"] = lambda _: point() or True
        with suppress(KeyboardInterrupt, asyncio.CancelledError):
            if form == "run":
                conversation.run(tools, **options)
            else:
                asyncio.run(conversation.arun(tools, concurrent=form == "concurrent", **options))
            assert not conversation.pending
        self.rewrite()
        while self.midway:
            twin = self.midway.pop()
            if twin[0].pending:
                self.run(twin, -1, action, "run")

    @invariant()
    def nothing_ran_twice_or_against_its_policy(self):
        assert set(self.ran.values()) <= {1} and not self.forbidden


TestAgent = Agent.TestCase
TestAgent.settings = settings(max_examples=settings().max_examples // 2, stateful_step_count=12)
