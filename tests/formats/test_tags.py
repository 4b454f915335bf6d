"""Each format's structural tag, compiled by xgrammar."""

import json
import re
from functools import cache

import pytest
import xgrammar

from masking import Choice, ToolMask
from tests.formats.support import OWN, exchange, tokenizer_for
from tests.support import ASK, TOOLS, tool

# Real templates for what none of our own has.
OTHERS = ["Command-R7B", "Inkling", "Kimi-K3", "Llama-4-pythonic-vllm", "MiniCPM5", "Seed-OSS"]
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}}}
EDIT = {
    "all": {"type": "boolean"},
    "code": {"type": "string", "pattern": r"^[A-Z]{2}\d$"},
    "free": {},
    "limit": {"anyOf": [{**WHOLE, "minimum": 1}, {"type": "null"}]},
    "new": TEXT,
    "place": {"type": "object", "properties": {"file": TEXT, "line": WHOLE}, "required": ["line"]},
    "span": {"type": "array", "items": WHOLE, "minItems": 1, "maxItems": 2},
    "tree": {"$ref": "#/$defs/t"},
}
CATALOG = [
    *TOOLS,
    tool("edit", EDIT, ["new"], **{"$defs": {"t": TREE}}),
    tool("env", {"n": WHOLE}, [], additionalProperties=TEXT),
]
GOOD = [
    ("browser_open", {"url": "a.b"}),
    ("browser_close", {}),
    ("browser_scroll", {"direction": "up"}),
    ("shell_kill", {"pid": 70}),
    ("edit", {"all": True, "code": "NO1", "limit": None, "new": "  it's <b>é</b>\n\\ (1, 2)\n"}),
    ("edit", {"new": "", "place": {"file": "it's", "line": 3}, "span": [1, 2]}),
    ("edit", {"free": {"a": [1.5, None, "b c", {"d": False}]}, "new": "7"}),
    ("edit", {"new": "x", "tree": {"kids": [{"kids": [{"kids": []}]}, {}]}}),
    ("env", {}),
    ("env", {"n": 1, "nn": "a", "other": "b"}),
]
BAD = [
    ("shell_run", {"command": "ls"}),
    ("browser", {}),
    ("browser_open", {}),
    ("browser_close", {"force": True}),
    ("browser_scroll", {"direction": "left"}),
    ("shell_kill", {"pid": 100}),
    ("shell_kill", {"pid": "seven"}),
    ("edit", {"all": True}),
    ("edit", {"all": 1, "new": ""}),
    ("edit", {"code": "no", "new": ""}),
    ("edit", {"limit": 0, "new": ""}),
    ("edit", {"new": "", "place": {"file": "a"}}),
    ("edit", {"new": "", "span": []}),
    ("edit", {"new": "", "span": [1, 2, 3]}),
    ("edit", {"new": "", "tree": {"kids": 1}}),
    ("env", {"n": "one"}),
]


@cache
def mask_for(name):
    return ToolMask(tokenizer_for(name), CATALOG)


@cache
def compiler(name):
    info = xgrammar.TokenizerInfo.from_huggingface(tokenizer_for(name))
    return xgrammar.GrammarCompiler(info, max_threads=1)


def written(name, *calls):
    """The template's own text for a turn with `calls`, less its end."""
    mask = mask_for(name)
    history = [*ASK, *exchange(*((f"call0000{n}", *call) for n, call in enumerate(calls)))]
    text = tokenizer_for(name).decode(mask.prompt(history, "auto")["input_ids"][0])
    turn = text.rpartition(ASK[0]["content"])[2].partition(mask.format.after_user.header)[2]
    turn, form = turn.partition("Done 0.")[0], mask.format
    thought = rf"\s*(?:{re.escape(form.think_open)})?\s*{re.escape(form.think_close)}"
    turn = re.sub(rf"\A(?:{re.escape(form.after_user.empty_think) or '(?!)'}|{thought})", "", turn)
    return turn.rpartition(form.end_of_calls)[0]


def judge(name, choice, mask=None):
    """Whether a server would let a model write a text, token by token, and then end the turn."""
    tag = (mask or mask_for(name)).structural_tag(choice)
    grammar, tokenizer = compiler(name).compile_structural_tag(json.dumps(tag)), tokenizer_for(name)

    def takes(text):
        matcher = xgrammar.GrammarMatcher(grammar)
        ids = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
        return all(map(matcher.accept_token, ids))

    return takes


@pytest.mark.parametrize("name", [*OWN, *OTHERS])
def test_a_tag_takes_the_templates_own_calls_and_no_bad_ones(name):
    takes = judge(name, Choice.auto(deny="shell_run"))
    for calls, valid in ((GOOD, True), (BAD, False)):
        for call in calls:
            text = written(name, call)
            assert takes(text) == valid, text


@pytest.mark.parametrize("name", OWN)
def test_a_tag_holds_to_the_mode(name):
    form, small = mask_for(name).format, ToolMask(tokenizer_for(name), TOOLS)
    answer = form.before_answer + "Hi, 1 < 2." + form.after_answer
    thought = f"{form.think_open}Hm.{form.think_close}"
    one, several = written(name, GOOD[0]), form.between_calls is not None
    texts = {"answer": answer, "one": one, "thought": thought + one, "nothing": one[:-3]}
    texts |= {"two": written(name, *GOOD[:2]), "three": written(name, *GOOD[:3])} if several else {}
    for choice, expected in [
        (Choice.none(think=False), {"answer"}),
        (Choice.auto(max_calls=1, think=False), {"answer", "one"}),
        (Choice.required(max_calls=2, think=False), {"one", "two"}),
        (Choice.specified("browser_*", think=True), {"one", "two", "three", "thought"}),
    ]:
        takes = judge(name, choice, small)
        assert {kind for kind in texts if takes(texts[kind])} == expected & texts.keys(), choice
