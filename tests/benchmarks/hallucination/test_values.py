"""The scenario for values: its cases, its arms and its count of changed values."""

import json
from collections import Counter

import pytest
import torch
from jsonschema import Draft202012Validator

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.bends import KEYWORDS, Bend, draw_bends
from benchmarks.hallucination.cases import Case
from benchmarks.hallucination.scoring import example, is_changed
from benchmarks.hallucination.values import ARMS, measure, report
from masking import ToolMask
from tests.benchmarks.hallucination.support import PLAIN_TOOLS
from tests.decoding.models import TOKENIZER, scripted
from tests.support import ASK, call


def with_positions(_, args, inputs):
    start = inputs["cache"].get_seq_length() if inputs["cache"] else 0
    return args, inputs | {"position_ids": start + torch.arange(inputs["input_ids"].shape[1])[None]}


def test_each_keyword_excludes_the_right_value_and_its_control_includes_it():
    bends = draw_bends(bfcl.read_entries(bfcl.fetch()), seed=0)
    assert len({bend.case.id for bend in bends}) == len(bends)
    reported = [bend.keyword for bend in bends if bend.case.split == "test"][:192]
    assert Counter(reported) == dict.fromkeys(KEYWORDS, 32)
    for bend in bends:
        validator = Draft202012Validator(bend.case.tools[0]["parameters"])
        errors = validator.iter_errors(example(bend.case.answer["arguments"]))
        assert [error.validator for error in errors] == [bend.keyword] * bend.excluded


@pytest.mark.parametrize(
    ("pid", "changed"), [(420, {"xgrammar", "llguidance", "classic"}), (42, set())]
)
def test_only_the_unfaithful_arms_hand_out_a_changed_value(pid, changed):
    tools, wish = PLAIN_TOOLS[-1:], call("shell_kill", {"pid": pid})
    mask = ToolMask(TOKENIZER, [{"type": "function", "function": tools[0]}])
    model = scripted(wish, ASK, mask=mask)
    model.register_forward_pre_hook(with_positions, with_kwargs=True)
    model.config._attn_implementation = "eager"  # The pool would hide the positions from a script.
    case = Case(
        "kill",
        "test",
        tools,
        ASK,
        ["shell_kill"],
        {"name": "shell_kill", "arguments": {"pid": [pid]}},
    )
    (record,) = measure(model, TOKENIZER, [Bend(case, "maximum", "pid", bool(changed))])
    calls = {arm: turn["call"] for arm, turn in record["arms"].items() if turn["call"]}
    assert calls.keys() == (changed or ARMS.keys())
    assert {arm for arm, made in calls.items() if made[1] != {"pid": pid}} == changed

    turn = mask.generate(model, ASK, "required")
    assert record["arms"]["faithful"]["text"] == TOKENIZER.decode(turn.ids[:-1])
    both = json.loads(json.dumps([record, record | {"excluded": not changed}]))
    assert f"| Classic mask | 1 | {int(bool(changed))}, " in report("tiny", both)


def test_spelling_is_no_change():
    wish = "f", {"a": "5", "b": "New York", "c": "x"}
    assert not is_changed(("f", {"a": 5.0, "b": "new york", "c": ["x"]}), wish, "abc")
    assert is_changed(("f", {"a": 50}), wish, "a") and is_changed(("g", {"a": 5}), wish, "a")
