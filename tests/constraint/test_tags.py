"""Structural tags, compiled by xgrammar and compared with the local mask."""

import json
from functools import cache

import pytest
import xgrammar
from hypothesis import given
from hypothesis import strategies as st

from masking import Choice, ToolMask, load_tools
from tests import support
from tests.drive import constraint_of, passes, passes_ids, turn_ids
from tests.support import DATA, HERMES_SOURCE, TOOLS, call, needs_data, tool

QUIET = HERMES_SOURCE + "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}"
CALLS = [
    call("browser_open", {"url": 'é "x"\n'}),
    call("browser_open", {"url": "a", "tab": 2}),
    call("browser_close", {}),
    call("shell_kill", {"pid": 7}),
    call("shell_kill", {"pid": 70}),
    call("shell_kill", {"pid": 100}),
    call("browser_open", {}),
    call("browser_close", {"force": True}),
    call("browser_scroll", {"direction": "left"}),
    call("browser", {}),
    call("browser_close", {})[:-12],
]
THOUGHTS = [
    "",
    "<think>\n\n</think>\n\n",
    "<think>\nHm.\n</think>\n\n",
    f"<think>{CALLS[2]}</think>",
]
KEYWORDS = st.fixed_dictionaries(
    {"think": st.booleans()},
    optional={
        "deny": st.just("*_close"),
        "max_calls": st.integers(1, 3),
        "narrow": st.just({"shell_kill": {"pid": {"maximum": 9}}}),
    },
)
MODES = {
    "auto": lambda keywords: Choice.auto("shell_*", "*_close", **keywords),
    "required": lambda keywords: Choice.required(**keywords),
    "specified": lambda keywords: Choice.specified("browser_*", "shell_kill", **keywords),
    "none": lambda keywords: Choice.none(think=keywords["think"]),
}
turns = st.tuples(
    st.sampled_from(["", "", *THOUGHTS]),
    st.sampled_from(["", "", "Sure, 1 < 2.\n"]),
    st.lists(st.sampled_from(CALLS[:5]) | st.sampled_from(CALLS), max_size=4).map("\n".join),
    st.sampled_from(["", "", "", " Done."]),
).map("".join)


@pytest.fixture(scope="module")
def small():
    return support.tokenizer("bytes")


@pytest.fixture(scope="module")
def mask(small):
    return ToolMask(small, TOOLS)


@cache
def compiler(tokenizer):
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo.from_huggingface(tokenizer), max_threads=1
    )


def takes(tag, tokenizer, text):
    """Whether a server would let a model write `text`, token by token, and then end the turn."""
    matcher = xgrammar.GrammarMatcher(compiler(tokenizer).compile_structural_tag(json.dumps(tag)))
    bits = xgrammar.allocate_token_bitmask(1, len(tokenizer))
    for token in [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]:
        matcher.fill_next_token_bitmask(bits)
        if not (int(bits[0, token // 32]) >> token % 32 & 1 and matcher.accept_token(token)):
            return False
    return True


@pytest.mark.parametrize("template", [None, QUIET], ids=["plain", "with an empty think block"])
@pytest.mark.parametrize("mode", MODES)
def test_a_tag_agrees_with_the_mask(small, template, mode):
    mask, verdicts = ToolMask(small, TOOLS, template=template), set()

    @given(choice=KEYWORDS.map(MODES[mode]), texts=st.lists(turns, min_size=4, max_size=4))
    def compare(choice, texts):
        tag = mask.structural_tag(choice)
        for text in [*texts, "Hi.", CALLS[3], "\n".join([CALLS[3]] * 3)]:
            local = passes(mask, small, choice, text)
            assert takes(tag, small, text) == local, text
            verdicts.add(local)

    compare()
    assert verdicts == {True, False}


@pytest.mark.parametrize("kind", ["granite", "smol"])
def test_a_tag_agrees_with_the_mask_on_real_tokenizers(kind):
    tokenizer = support.tokenizer(kind)
    mask, choice = ToolMask(tokenizer, TOOLS), Choice.auto("browser_*", max_calls=2, think=True)
    texts = [THOUGHTS[2] + "Hi.\n" + CALLS[0], *("\n".join(CALLS[:n]) for n in (2, 3)), CALLS[3]]
    served = [takes(mask.structural_tag(choice), tokenizer, text) for text in texts]
    local = [passes(mask, tokenizer, choice, text) for text in texts]
    assert served == local == [True, True, False, False]


@pytest.mark.parametrize(("length", "fits"), [(3, True), (4, True), (5, False)])
def test_a_thinking_budget_is_counted_in_tokens(mask, small, length, fits):
    choice, text = Choice.required(think=4), f"<think>{'#' * length}</think>{CALLS[2]}"
    assert (
        takes(mask.structural_tag(choice), small, text) == fits == passes(mask, small, choice, text)
    )


@pytest.mark.parametrize("think", [True, False])
def test_the_tag_after_a_prefill_takes_the_rest_of_the_turn(small, think):
    mask = ToolMask(small, TOOLS, template=QUIET)
    prefill, rest = ("<think>\n", "Hm.</think>\n\n") if think else (THOUGHTS[1], "")
    constraint = constraint_of(mask, Choice.required(think=think))
    tag = constraint.compiled.tags.of(constraint.choice, constraint.names, small.encode(prefill))
    assert takes(tag, small, rest + CALLS[2])
    assert not takes(tag, small, prefill + rest + CALLS[2])


AGREED = {
    "a recursive schema": ({"type": "array", "items": {"$ref": "#"}}, [{"x": []}], [{"x": [1]}]),
    "allOf": ({"allOf": [{"type": "integer"}, {"minimum": 3}]}, 3, 2),
    "a nullable type": ({"type": ["string", "null"]}, None, 1),
    "a closed object": ({"properties": {"a": {}}}, {"a": 1}, {"b": 1}),
    "a free object": ({"type": "object"}, {"b": [1, {"c": None}]}, 1),
    "a tuple": ({"type": "array", "prefixItems": [{"const": 1}], "items": False}, [1], [1, 1]),
    "a short string": ({"type": "string", "maxLength": 3}, "abc", "abcd"),
    "a Unicode class": ({"type": "string", "pattern": r"^\p{Lu}[\w-.]{1,999}$"}, "É-a", "é-a"),
    "a pattern for the start": (
        {"type": "string", "pattern": r"^https://a\.b/"},
        "https://a.b/c",
        "x",
    ),
    "a format": ({"type": "string", "format": "date"}, "2024-02-29", "today"),
    "an unsigned 64-bit integer": ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 5, -1),
    "prose": ({"type": "string", "minLength": 1, "maxLength": 5000}, 'a "b"\n', 1),
    "many decimals": ({"type": "number", "minimum": -90, "maximum": 90}, 59.913868812, 90.0000001),
    "an exponent": ({"type": "number", "exclusiveMinimum": 0}, 1e-09, 0.0),
    "a bounded number deep down": (
        {"properties": {"p": {"items": {"anyOf": [{"maximum": 1}, {"$ref": "#"}]}}}},
        {"p": [0.123456789, {"x": {"p": [1e-07]}}]},
        {"p": [1.5]},
    ),
    "a bounded number under any key": (
        {"type": "object", "additionalProperties": {"type": "number", "maximum": 1}},
        {"Deep Well: a/b": 0.123456789},
        {"a": 2},
    ),
    "a long integer in an enum": ({"enum": [2**70 + 1, "a"]}, 2**70 + 1, 2**70),
    "escapes in a short string": ({"type": "string", "maxLength": 3}, '"\n\\', '"\n\\a'),
    "escapes under a pattern": ({"type": "string", "pattern": r"^C:\S+$"}, 'C:\\a"', "C: a"),
    "a lookahead": ({"type": "string", "pattern": r"^(?!x)\w+$"}, "a", 1),
}


@pytest.mark.parametrize(("schema", "good", "bad"), AGREED.values(), ids=AGREED)
def test_schemas_mean_the_same_on_a_server(small, schema, good, bad):
    mask = ToolMask(small, [tool("t", {"x": schema})])
    for value, valid in ((good, True), (bad, False)):
        text = call("t", {"x": value})
        assert takes(mask.structural_tag("required"), small, text) == valid
        assert passes(mask, small, "required", text) == valid


TEXT = {"type": "string"}
DIFFERENCES = {
    "key order": ({"x": TEXT, "y": TEXT}, '{"y": "", "x": ""}', False),
    "whitespace": ({"x": TEXT}, '{ "x":""}', True),
    "the length of a long string": ({"x": {**TEXT, "minLength": 1}}, '{"x": ""}', True),
    "many digits": ({"x": {"type": "integer"}}, f'{{"x": {"9" * 500}}}', True),
}


@pytest.mark.parametrize(
    ("properties", "arguments", "served"), DIFFERENCES.values(), ids=DIFFERENCES
)
def test_the_documented_differences(small, properties, arguments, served):
    mask, text = ToolMask(small, [tool("t", properties)]), call("t", 0).replace("0", arguments)
    assert takes(mask.structural_tag("required"), small, text) == served
    assert passes(mask, small, "required", text) != served


def test_only_a_server_lets_a_control_token_into_a_string(mask, small):
    text = call("shell_run", {"command": "<|im_start|>"})
    prompt, _ = turn_ids(mask, small, "")
    assert takes(mask.structural_tag("required"), small, text)
    assert not passes_ids(mask, "required", prompt, small.encode(text))


@pytest.mark.parametrize(("options", "url"), [({"extra_keys": True}, "a"), ({"engine": None}, 5)])
def test_the_masks_options_reach_the_tag(small, mask, options, url):
    text = call("browser_open", {"url": url, "more": [1]})
    assert takes(ToolMask(small, TOOLS, **options).structural_tag("required"), small, text)
    assert not takes(mask.structural_tag("required"), small, text)


def test_changing_a_tag_does_not_change_the_next(mask):
    before = json.dumps(mask.structural_tag("required"))
    mask.structural_tag("required")["format"]["tags"][0]["content"]["json_schema"].clear()
    assert json.dumps(mask.structural_tag("required")) == before


@needs_data
def test_xgrammar_takes_every_real_tool(small):
    files = (DATA / "catalogs").glob("*.json")
    mask = ToolMask(small, [load_tools(path, prefix=f"{path.stem}_") for path in files])
    tag = mask.structural_tag("required")
    assert len(tag["format"]["tags"]) == 405
    xgrammar.Grammar.from_structural_tag(tag)


def functions(*names):
    return [{"type": "function", "function": {"name": name}} for name in names]


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": functions(*names)}}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (Choice.auto(), "auto"),
        (Choice.required(), "required"),
        (Choice.specified("*"), "required"),
        (Choice.none(), "none"),
        (Choice.specified("shell_r*"), functions("shell_run")[0]),
        (Choice.auto("shell_run"), allowed("auto", "shell_run")),
        (Choice.specified("shell_*"), allowed("required", "shell_run", "shell_kill")),
        (Choice.required(deny="browser_*"), allowed("required", "shell_run", "shell_kill")),
    ],
)
def test_tool_choice_has_its_globs_resolved(mask, choice, expected):
    assert mask.tool_choice(choice) == expected
    assert mask.tool_choice(expected) == expected


def test_tool_choice_warns_of_what_it_leaves_out(mask):
    with pytest.warns(UserWarning, match="can't carry think or answer.*response_format"):
        assert mask.tool_choice(Choice.none(think=1, answer={})) == "none"
    with pytest.warns(UserWarning, match="can't carry narrow"):
        assert mask.tool_choice(Choice.auto(narrow={"shell_kill": {"pid": {"const": 1}}})) == "auto"
