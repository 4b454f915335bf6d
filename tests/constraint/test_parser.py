"""`parse`, and the events that add up to it."""

import json
from itertools import pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from masking import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Choice,
    MaskingError,
    ReasoningDelta,
    TextDelta,
    ToolMask,
)
from tests import support
from tests.drive import streamed, turn_ids, vocabulary_of
from tests.support import ASK, TOOLS, call

OPEN = call("browser_open", {"url": "é🦔}}"})
RUN = call("shell_run", {"command": "ls"})
BYTES = support.tokenizer("bytes")
MASK = ToolMask(BYTES, TOOLS)


def parse(text, choice=None, end=True):
    prompt, turn = turn_ids(MASK, BYTES, text, end)
    return MASK.parse(prompt + turn, choice)


def wrap(body):
    return f"<tool_call>\n{body}\n</tool_call>"


def test_a_whole_turn(tokenizer):
    mask = ToolMask(tokenizer, TOOLS)
    prompt, ids = turn_ids(mask, tokenizer, f"<think>\nHm.\n</think>\n\nSure.\n{OPEN}\n{RUN}")
    pads = [tokenizer.pad_token_id] * 3
    turn = mask.parse(torch.tensor(pads + prompt + ids + pads))
    assert (turn.reasoning, turn.text, turn.finish) == ("Hm.", "Sure.", "tool_calls")
    assert [(c.name, c.arguments) for c in turn.calls] == [
        ("browser_open", {"url": "é🦔}}"}),
        ("shell_run", {"command": "ls"}),
    ]
    assert (turn.ids, turn.rejected, turn.masked_mass) == (ids, [], None)
    assert turn.calls[0].id != turn.calls[1].id
    assert turn == mask.parse(prompt + ids)


def test_a_message_goes_back_into_the_template(tokenizer):
    mask = ToolMask(tokenizer, TOOLS)
    prompt, ids = turn_ids(mask, tokenizer, f"Sure.\n{OPEN}\n{RUN}")
    again = mask.prompt([*ASK, mask.parse(prompt + ids).to_message(), *ASK], "auto")
    decode = vocabulary_of(mask).decode
    assert decode(again["input_ids"][0].tolist()).startswith(decode(prompt + ids))


@pytest.mark.parametrize("text", ["", "Hi", "  code\n\n", "a <tool", "x </tool_call> <think>y"])
def test_plain_text_is_kept_as_it_is(text):
    turn = parse(text)
    assert (turn.text, turn.finish, turn.calls, turn.rejected) == (text, "stop", [], [])


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name":"shell_run","arguments":{"command":"ls"}}</tool_call>',
        wrap('  {\n\t"arguments" : {"command": "\\u006cs"} ,\r\n"name": "shell_run"}\n'),
    ],
)
def test_unmasked_output_may_use_any_json_whitespace_and_order(text):
    assert [(c.name, c.arguments) for c in parse(text).calls] == [("shell_run", {"command": "ls"})]


@pytest.mark.parametrize(
    ("text", "reason", "name", "says"),
    [
        (call("shell_runs", {}), "unknown_tool", "shell_runs", "Did you mean 'shell_run'"),
        (call("browser_close", {}), "forbidden_tool", "browser_close", "not available"),
        (call("shell_run", {"command": 1}), "invalid_arguments", "shell_run", "string"),
        (call("shell_run", {"command": "", "x": 1}), "invalid_arguments", "shell_run", "x"),
        (call("shell_run", '{"command": "ls"}'), "invalid_arguments", "shell_run", "a string"),
        (RUN.replace('"ls"', '"a", "command": "b"'), "invalid_arguments", "shell_run", "once"),
        (call("shell_kill", {"pid": float("nan")}), "unparsable", "shell_kill", "NaN"),
        (RUN.replace('"ls"', "1e999"), "unparsable", "shell_run", "finite"),
        (RUN.replace('"ls"', "9" * 5000), "unparsable", "shell_run", "digits"),
        (RUN.replace('"ls"', "[" * 5000), "unparsable", "shell_run", "not valid JSON"),
        (RUN.replace('"ls"', '"l\ns"'), "unparsable", "shell_run", "not valid JSON"),
        (RUN.replace('"ls"', '"ls'), "unparsable", "shell_run", "not valid JSON"),
        (RUN.replace("arguments", "parameters"), "unparsable", "shell_run", "two keys"),
        (RUN.replace("}}", '}, "name": "shell_run"}'), "unparsable", "shell_run", "once"),
        (wrap("[]"), "unparsable", None, "no name"),
        (RUN.removesuffix("</tool_call>"), "cut_off", "shell_run", "closing tag"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_call_is_rejected_and_spares_the_next(text, reason, name, says):
    turn = parse(f"{text}\n{RUN}", Choice.auto("shell_*"))
    (rejected,) = turn.rejected
    assert (rejected.reason, rejected.name) == (reason, name)
    assert says in rejected.message
    assert rejected.text in text
    assert [c.arguments for c in turn.calls] == [{"command": "ls"}]


def test_calls_past_the_limit_or_under_none_or_in_thinking_are_not_handed_out():
    turn = parse(f"{RUN}\n{RUN}", Choice.required(max_calls=1))
    assert (len(turn.calls), [r.reason for r in turn.rejected]) == (1, ["forbidden_tool"])
    assert [r.reason for r in parse(RUN, "none").rejected] == ["forbidden_tool"]
    turn = parse(f"<think>{RUN}</think>")
    assert (turn.reasoning, turn.calls, turn.rejected) == (RUN, [], [])


def test_a_turn_that_is_cut_off_anywhere_says_so_and_hands_out_no_fragment(tokenizer):
    mask = ToolMask(tokenizer, TOOLS)
    prompt, ids = turn_ids(mask, tokenizer, f"{RUN}\n{OPEN}", end=False)
    for n in range(1, len(ids)):
        turn = mask.parse(prompt + ids[:n], "required")
        written = vocabulary_of(mask).decode(ids[:n])
        closed = written.count(b"</tool_call>")
        fragment = written.rpartition(b"</tool_call>")[2].strip()
        assert (turn.finish, turn.text, len(turn.calls)) == ("length", "", closed)
        assert [r.reason for r in turn.rejected] == (["cut_off"] if fragment else [])


@pytest.mark.parametrize("ids", [b"text", [[1], [2]], [0.5], None])
def test_what_is_no_sequence_of_ids_is_refused(ids):
    with pytest.raises(MaskingError, match="one sequence"):
        MASK.parse(ids)


PARTS = [
    OPEN,
    RUN,
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "\n",
    " ",
    "Hi é",
    '"',
    "\\",
]


@given(
    parts=st.lists(st.sampled_from(PARTS).map(str.encode) | st.binary(max_size=3), max_size=10),
    cuts=st.lists(st.integers(0, 300)),
    bytewise=st.booleans(),
)
@example(parts=[OPEN.encode()], cuts=list(range(100)), bytewise=True)
def test_events_add_up_to_the_parse_however_the_tokens_are_chunked(parts, cuts, bytewise):
    vocabulary, data = vocabulary_of(MASK), b"".join(parts)
    ids = [vocabulary.byte_tokens[b] for b in data] if bytewise else vocabulary.encode(data)
    prompt, _ = turn_ids(MASK, BYTES, "")
    chunks = [ids[start:stop] for start, stop in pairwise([0, *sorted(cuts), None])]
    *events, turn = streamed(MASK, "auto", chunks, len(prompt))

    def joined(kind, **match):
        of_kind = [e for e in events if isinstance(e, kind)]
        return "".join(e.text for e in of_kind if match.items() <= vars(e).items())

    assert turn == MASK.parse(prompt + ids)
    assert (joined(TextDelta), joined(ReasoningDelta)) == (turn.text, turn.reasoning)
    ended = [e.call for e in events if isinstance(e, CallEnd)]
    assert sorted(map(repr, ended)) == sorted(map(repr, turn.calls + turn.rejected))
    assert [e.id for e in events if isinstance(e, CallStart)] == [c.id for c in ended]
    for made in turn.calls:
        assert json.loads(joined(ArgumentsDelta, id=made.id)) == made.arguments


@given(st.lists(st.integers(-5, len(BYTES) + 5), max_size=60))
def test_parse_never_raises_on_what_a_model_wrote(ids):
    prompt, _ = turn_ids(MASK, BYTES, "")
    assert MASK.parse(prompt + ids).calls == []


def test_a_call_to_a_tool_with_a_broken_schema_is_rejected():
    mask = ToolMask(BYTES, [support.tool("count", {"n": {"type": "integr"}}), *TOOLS])
    prompt, ids = turn_ids(mask, BYTES, f"{call('count', {'n': 1})}\n{RUN}")
    turn = mask.parse(prompt + ids)
    assert [(r.reason, "integr" in r.message) for r in turn.rejected] == [
        ("invalid_arguments", True)
    ]
    assert [c.name for c in turn.calls] == ["shell_run"]


@pytest.mark.parametrize(("depth", "accepted"), [(100, True), (101, False), (600, False)])
def test_arguments_may_nest_a_hundred_levels_deep(depth, accepted):
    mask = ToolMask(BYTES, [support.tool("keep", {"x": {}})])
    nested = "[" * (depth - 1) + "]" * (depth - 1)
    prompt, ids = turn_ids(mask, BYTES, call("keep", {"x": 0}).replace("0", nested))
    turn = mask.parse(prompt + ids)
    assert ("tool_calls" in turn.to_message(), not turn.rejected) == (accepted, accepted)
