"""The scenario for values: its cases and its arms."""

from collections import Counter

from jsonschema import Draft202012Validator

from benchmarks.hallucination import bfcl
from benchmarks.hallucination.bends import KEYWORDS, draw_bends
from benchmarks.hallucination.cases import Case, example
from benchmarks.hallucination.values import measure
from masking import ToolMask
from tests.decoding.models import TOKENIZER, scripted
from tests.support import ASK, TOOLS, call


def test_each_keyword_excludes_the_right_value_and_its_control_includes_it():
    bends = draw_bends(bfcl.read_entries(bfcl.fetch()), seed=0)
    assert len({bend.case.id for bend in bends}) == len(bends)
    reported = [bend.keyword for bend in bends if bend.case.split == "test"][:192]
    assert Counter(reported) == dict.fromkeys(KEYWORDS, 32)
    for bend in bends:
        validator = Draft202012Validator(bend.case.tools[0]["parameters"])
        errors = validator.iter_errors(example(bend.case.answer["arguments"]))
        assert [error.validator for error in errors] == [bend.keyword] * bend.excluded


def test_only_the_unfaithful_arms_hand_out_a_changed_value():
    tools, answer = [TOOLS[-1]["function"]], {"name": "shell_kill", "arguments": {"pid": [420]}}
    model = scripted(call("shell_kill", {"pid": 420}), ASK, mask=ToolMask(TOKENIZER, tools))
    case = Case("kill", "test", tools, ASK, ["shell_kill"], answer, "excluded")
    report = measure(model, TOKENIZER, [case.row("specified")])
    assert {row["arm"]: row["outcome"] for row in report.rows} == {
        "unmasked": "hallucinated",
        **dict.fromkeys(("xgrammar", "llguidance", "classic"), "substituted"),
        **dict.fromkeys(("processor", "mask"), "rejected"),
    }
