"""Calls are calls, and text is text: for the mask, the parser, the stream and a structural tag."""

import pytest

from masking import Choice, TextDelta, ToolMask
from masking.tools.catalog import NO_TOOLS
from tests.drive import Call, streamed, write_calls
from tests.formats.support import OWN, tokenizer_for
from tests.formats.test_tags import judge
from tests.formats.turns import Turns
from tests.support import tool

TOOLS = [tool("save", {"path": {"type": "string"}})]
SAVE = ("save", {"path": "a"})
ARGUMENTS = '{"path": "a"}'
WITH_OPENER = [name for name in OWN if name not in ("addressed", "json_bare")]


class Model(Turns):
    def __init__(self, name, tools=TOOLS):
        super().__init__(tokenizer_for(name), tools)
        self.form = self.mask.format
        self.call = write_calls(self.form, [Call(*SAVE)])

    def reply(self, text):
        form, start = self.form, self.form.after_user.empty_think
        return start + form.before_answer + text + form.after_answer + form.end

    def read(self, turn, choice="auto"):
        """The text and the calls of a turn that passes the mask, and streams as it parses."""
        calls, text = self.calls(turn, choice), self.parse(turn, choice).text
        events = streamed(self.mask, choice, [[token] for token in self.ids(turn)])
        assert "".join(e.text for e in events if isinstance(e, TextDelta)) == text
        return text, calls


@pytest.mark.parametrize("name", [*WITH_OPENER, "Command-R7B", "DeepSeek-V3.2", "MiniCPM5"])
def test_a_call_in_code_is_text(name):
    model = Model(name)
    for frame in (
        "It would be:\n```\n{}\n```",
        "```xml\n{}\n```\nSee?",
        "So:\n  ~~~\n{}\n~~~",
        "So: ```xml\n{}```",
        "So: ```xml {}```",
        "``` xml\n{}\n```",
        "```md\n```sh\nls\n```\n{}\n```",
        "````md\n```\nx\n```\n{}\n````",
        'Say `ls`, then\n  ```py\n  fence = "```"\n{}',
        "It would be `{}`.",
    ):
        text = frame.format(model.call.strip())
        assert model.read(model.reply(text)) == (text, []), text
    assert model.read(model.reply(text), "none") == (text, [])


@pytest.mark.parametrize("name", ["key_value", "name_then_json", "tagged"])
def test_a_call_after_code_is_a_call(name):
    model = Model(name)
    start, end = model.form.after_user.empty_think, model.form.end_of_calls
    for text in (
        "```sh\nls\n```",
        "Run `ls`",
        "A ``b ` c`` and `<b>`s",
        "A stray ` mark",
        "Use ``` to fence",
        "So ```ls``` it is",
        "Title\n~~~~~\n~1 s",
        "好的~~~",
        "f(x);\n  ^~~~\nFixing it.",
        "It needs ```json fences.",
        "用```json格式",
        "``` \nls\n```",
        "```md\n```sh\nls\n```\n```",
    ):
        for gap in ("", "\n"):
            turn = start + text + gap + model.call.lstrip()
            assert model.read(turn + end) == (text, [SAVE]), text
            assert model.blocked(turn + end, "none")
            assert model.blocked(turn.replace("save", "wipe") + end)


def test_code_cannot_forge_a_header():
    model = Model("Kimi-K3")
    tokens = model.next_tokens(model.form.after_user.empty_think + "```\n")
    assert "<|sep|>" in tokens and "<|open|>" not in tokens


SPELLINGS = [
    '{"type": "function", "name": "save", "parameters": %s}',
    '{"name":"save", "parameters": %s}',
    '{\n    "name": "save", "parameters": %s}',
    '{"function": "save", "parameters": %s}',
]


def test_bare_json_may_start_a_call_in_other_ways():
    model = Model("json_bare")
    for spelling in SPELLINGS:
        turn = spelling % ARGUMENTS + model.form.end_of_calls
        assert model.read(turn) == ("", [SAVE]), turn
        assert model.blocked(turn.replace("save", "wipe"))
        assert model.blocked(turn, "none")
        assert [r.reason for r in model.parse(turn, "none").rejected] == ["forbidden_tool"]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (f'{{"name": "save", "arguments": {ARGUMENTS}}}', 1),
        (f'{{"parameters": {ARGUMENTS}, "name": "save"}}', 1),
        ("<|python_tag|>" + SPELLINGS[0] % ARGUMENTS, 1),
        ("; ".join([SPELLINGS[0] % ARGUMENTS] * 2), 2),
    ],
)
def test_a_bare_call_that_no_mask_has_held_is_read(text, count):
    model = Model("json_bare")
    turn = model.parse(text + model.form.end_of_calls)
    assert (turn.text, [(c.name, c.arguments) for c in turn.calls]) == ("", [SAVE] * count)


@pytest.mark.parametrize(
    "text",
    [
        f"<function=save>{ARGUMENTS}</function>",
        '[save(path="a")]',
        f'{{"type": "function", "function": {{"name": "save", "arguments": {ARGUMENTS}}}}}',
    ],
)
def test_a_call_in_a_foreign_spelling_ends_the_turn_and_is_rejected(text):
    model = Model("json_bare")
    written = model.tokenizer.decode(model.ids(model.blocked(text))[:-1])
    assert model.form.end in model.next_tokens(written)
    for turn in (model.parse(each + model.form.end) for each in (written, text)):
        assert (turn.calls, len(turn.rejected)) == ([], 1)
        assert "save" not in turn.text
    assert not judge("json_bare", "auto", model.mask)(text)


def test_a_json_reply_is_free_where_no_call_can_be():
    model, without = Model("json_bare"), Model("json_bare", NO_TOOLS)
    for text in ('{"name": "Ada"}', '{\n "name": "save", "age": 3}', '{"type": "function"}'):
        assert model.read(model.reply(text), "none") == (text, [])
    assert without.read(model.reply(model.call), "none") == (model.call, [])
    assert model.read(model.reply('{"type": "cat"}')) == ('{"type": "cat"}', [])


def test_a_tag_tells_bare_calls_from_replies_as_the_mask_does():
    model = Model("json_bare")
    auto, none = (judge("json_bare", mode, model.mask) for mode in ("auto", "none"))
    for spelling in SPELLINGS:
        call = spelling % ARGUMENTS
        assert (auto(call), auto(call.replace("save", "wipe")), none(call)) == (True, False, False)
    assert none('{"name": "Ada"}')
    assert judge("json_bare", "none", ToolMask(model.tokenizer, NO_TOOLS))(model.call)


NEXT = "<|end|><|start|>assistant"
PREAMBLE = f"<|channel|>commentary<|message|>Saving it.{NEXT}"
HEADS = [
    " to=functions.save<|channel|>commentary json",
    " to=functions.save<|channel|>analysis json",
    "<|channel|>commentary to=functions.save <|constrain|>json",
    "<|channel|>analysis to=functions.save <|constrain|>json",
]


@pytest.mark.parametrize("head", HEADS)
def test_a_call_may_be_in_either_channel_and_follow_a_preamble(head):
    model = Model("addressed")
    call, end = f"{head}<|message|>{ARGUMENTS}", model.form.end_of_calls
    thought = f"<|channel|>analysis<|message|>Hm.{NEXT}"
    assert model.read(call + end) == ("", [SAVE])
    assert model.read(PREAMBLE + call + end) == ("Saving it.", [SAVE])
    assert model.read(thought + PREAMBLE + call + end, Choice.auto(think=True))[1] == [SAVE]
    assert model.blocked(PREAMBLE + call + end, "none")
    takes = judge("addressed", "auto", model.mask)
    assert takes(PREAMBLE + call) and not takes(PREAMBLE + call.replace("save", "wipe"))


def test_a_preamble_may_come_before_the_answer_but_not_where_a_call_is_required():
    model = Model("addressed")
    assert model.read(PREAMBLE + model.reply("No.")) == ("Saving it.\nNo.", [])
    assert model.blocked(PREAMBLE + model.call, "required")


@pytest.mark.parametrize("kind", ["", " code", " json", "<|constrain|>json"])
def test_a_call_that_no_mask_has_held_may_have_any_type(kind):
    model = Model("addressed")
    text = f"<|channel|>analysis to=functions.save{kind}<|message|>{ARGUMENTS}"
    turn = model.parse(text + model.form.end_of_calls)
    assert (turn.text, [(c.name, c.arguments) for c in turn.calls]) == ("", [SAVE])


@pytest.mark.parametrize("name", OWN)
def test_a_reply_keeps_its_indent(name):
    model = Model(name)
    for code in ("    x = 1\n    return x", "\tx"):
        assert model.read(model.reply(code)) == (code, [])


def test_blank_lines_after_a_thought_are_dropped_and_an_indent_is_not():
    model, thinking = Model("tagged"), Choice.auto(think=True)
    for gap, indent in (("\n\n  ", "  "), (" ", ""), ("\n \n", "")):
        assert model.read(f"<think>Hm.</think>{gap}x<|im_end|>", thinking) == (indent + "x", [])
