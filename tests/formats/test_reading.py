"""What is read from a template, and what is refused."""

import json
import re
from dataclasses import replace

import pytest

from masking import MaskingError, ToolMask
from tests import support
from tests.drive import (
    Call,
    Notation,
    prompt_ids,
    write_calls,
)
from tests.formats.support import OWN, READABLE, REAL, exchange, mask_for, text_of, tokenizer_for
from tests.support import ASK, needs_data

INDEX = support.DATA / "formats" / "index.json"
RECORDED = json.loads(INDEX.read_bytes()) if INDEX.exists() else {"templates": []}
WRITING = [r for r in RECORDED["templates"] if r["writes_calls"] and r["file"][:-6] in READABLE]

SAMPLES = {
    "addressed": 'to=functions.get_weather<|channel|>commentary json<|message|>{"city": "Oslo", ',
    "end_opens_next": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Oslo</",
    "id_as_name": '<|calls|><|call|>functions.get_weather:0<|args|>{"city": "Oslo", "days": 2}<',
    "json_bare": '{"name": "get_weather", "parameters": {"city": "Oslo", "days": 2}}',
    "json_list": '<tool_calls>[{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}}]',
    "json_with_ids": '[CALLS][{"name": "get_weather", "arguments": {"city": "Oslo", "days": 2}, "i',
    "key_value": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Oslo</arg_value><arg_",
    "key_value_section": "<calls:v2>\n<call:v2>get_weather<sep:v2>\n<key:v2>city</key:v2>\n<value",
    "name_then_json": '[CALL]get_weather[ARGS]{"city": "Oslo", "days": 2}',
    "pythonic": "<|calls|>[get_weather(city='Oslo', days=2)]<|/calls|>",
    "quote_tokens": '<|call>call:get_weather{city:<|"|>Oslo<|"|>,days:2}<call|>',
    "tagged": "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</parameter>\n<param",
    "tagged_always_thinking": "<tool_call>\n<function=get_weather>\n<parameter=city>\nOslo\n</par",
    "typed": '<｜ML｜ calls>\n<｜ML｜ invoke name="get_weather">\n<｜ML｜ parameter name="city"',
}


def edited(name, old, new):
    """The mask of one of our templates, with a change to its source."""
    assert old in OWN[name].source
    return mask_for(name, template=OWN[name].source.replace(old, new))


@pytest.mark.parametrize("name", OWN)
def test_every_family_is_read_and_prints_as_a_call(name):
    printed = str(mask_for(name).format)
    assert printed.startswith("Template: the model's own\nA call:\n" + SAMPLES[name])


@pytest.mark.parametrize("record", WRITING, ids=lambda record: record["file"])
def test_a_real_template_is_read_as_it_was_recorded(record):
    format, probe = mask_for(record["file"][:-6]).format, RECORDED["probe"]
    several = record["several_calls"]
    assert (format.between_calls is not None) == several
    assert (format.end_of_calls, format.end) == tuple(record["end"].values())[:2]
    turns = [
        (record["turn"], probe["calls"][: 1 + several]),
        (record["samples"]["no_arguments"], [{"name": "write_file", "arguments": {}}]),
        (record["samples"]["spelling"], [{"name": "write_file", "arguments": probe["spelling"]}]),
    ]
    for text, given in turns:
        spellings = []
        for sort in (False, True):
            calls = enumerate(json.loads(json.dumps(given, sort_keys=sort)))
            written = write_calls(format, [Call(**call, id=f"call{i:05d}") for i, call in calls])
            spellings.append(written + format.end_of_calls)
        thought = min((text.removesuffix(ours) for ours in spellings), key=len)
        assert format.after_user.empty_think.endswith(thought)
    if record["think"]["markers"] and record["model"] != "Granite 3.3":
        opened, closed = record["think"]["markers"]
        assert format.think_open == opened.rstrip("\n")
        assert format.think_close.startswith(closed)


@pytest.mark.parametrize(
    ("name", "after_user", "after_results"),
    [
        ("name_then_json", ("[/INST]", "", ""), ("[/RESULT]", "", "")),
        ("json_list", ("<|over|>", "<think>\n\n</think>\n", ""), None),
        ("quote_tokens", ("<|turn>model\n", "", ""), ("<result|>", "", "")),
        ("key_value", ("<assistant>", "</think>", "<think>"), None),
        ("key_value_section", ("<｜Assistant｜>", "<think:v2></think:v2>", "<think:v2>"), None),
        (
            "tagged_always_thinking",
            ("<|im_start|>assistant\n", "<think>\n\n</think>\n", "<think>\n"),
            None,
        ),
    ],
)
def test_how_a_prompt_ends(name, after_user, after_results):
    format = mask_for(name).format
    assert format.after_user == after_user
    assert format.after_results == (after_results or after_user)


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("addressed", ("<|return|>", "<|call|>")),
        ("end_opens_next", ("<|user|>", "<|observation|>")),
        ("quote_tokens", ("<turn|>", "<|result>")),
        ("key_value_section", ("<｜eos｜>", "<｜eos｜>")),
        ("json_bare", ("<|eot_id|>", "<|eot_id|>", "<|eom_id|>")),
    ],
)
def test_how_a_turn_ends(name, ends):
    format = mask_for(name).format
    assert (format.end, format.end_of_calls, *format.other_ends) == ends


@pytest.mark.parametrize(
    ("name", "markers"),
    [
        ("addressed", ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")),
        ("quote_tokens", ("<|channel>thought", "<channel|>")),
        ("name_then_json", ("[THINK]", "[/THINK]")),
        ("pythonic", ("<think>", "</think>")),
    ],
)
def test_think_markers_come_from_a_past_thought_or_else_from_the_tokens(name, markers):
    format = mask_for(name).format
    assert (format.think_open, format.think_close) == markers


def test_how_values_are_spelled():
    python = {"true": "True", "false": "False", "null": "None"}
    assert mask_for("tagged").format.parameters.scalars == Notation("", "none", **python)
    assert mask_for("pythonic").format.parameters.scalars == Notation("'", "python", **python)
    assert mask_for("pythonic").format.notation == Notation()
    bare = Notation('<|"|>', "none", comma=",", colon=":", bare_keys=True)
    assert mask_for("quote_tokens").format.notation == bare
    repr_ = edited("tagged", "value | tojson if nested else value", "value").format.notation
    assert repr_ == Notation("'", "python", **python)


def test_a_name_can_end_in_two_ways():
    format = mask_for("end_opens_next").format
    assert format.after_name + format.parameters.before_key == "\n<arg_key>"
    assert format.no_arguments == "</tool_call>"


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("json_bare", ('<|python_tag|>{"name": "', '", "parameters": ', "<|python_tag|>")),
        ("tagged", ("<function=", ">\n", "<function=")),
        ("addressed", ("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", "")),
    ],
)
def test_openings_that_only_models_write(name, opening):
    assert opening in mask_for(name).format.other_openings


@pytest.mark.parametrize(
    ("name", "old", "new", "theirs"),
    [
        ("tagged", "if nested else value)", "if nested else value | trim)", "[y]\\n</parameter>"),
        ("tagged", "if nested else value)", "if nested else value | e)", "&amp;"),
        ("pythonic", ' | replace("\'", "\\\\\'")', "", "C:"),
        ("json_list", "| list | tojson", '| list | tojson | replace("420", "4.2e2")', "4.2e2"),
        ("typed", "in m.tool_calls or []", "in (m.tool_calls or [])[:2]", "no_arguments"),
    ],
)
def test_a_reading_that_a_harder_turn_contradicts_is_refused_with_both(name, old, new, theirs):
    with pytest.raises(MaskingError, match=r"would be .* but the template writes") as raised:
        edited(name, old, new)
    assert theirs in str(raised.value).partition("but the template writes")[2]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("call.arguments} | tojson", "call.arguments} | tojson(indent=2)", "Can't read"),
        (
            '{"name": call.name, "parameters": call.arguments}',
            "[call.arguments, call.name]",
            "name",
        ),
    ],
)
def test_a_call_that_fits_no_format_is_refused(old, new, cause):
    with pytest.raises(MaskingError, match=cause):
        edited("json_bare", old, new)


@needs_data
def test_nested_tags_are_refused():
    with pytest.raises(MaskingError, match=r"Can't read a call format.*template='hermes'"):
        mask_for("MiniMax-M3")


def test_a_call_that_holds_the_end_of_the_turn_is_refused():
    with pytest.raises(MaskingError, match=r"would stop at '<.im_end.>' inside the call"):
        edited("pythonic", '"<|calls|>["', '"<|im_end|>calls["')


def test_a_template_that_fails_on_a_call_is_reported_as_failing():
    with pytest.raises(MaskingError, match=r"failed.*No calls"):
        edited("pythonic", "call.function.name", "raise_exception('No calls')")


def test_a_template_may_sort_only_its_outer_keys():
    sorting = edited("tagged", "arguments | items", "arguments | dictsort")
    assert sorting.format == replace(mask_for("tagged").format, key_order="sorted, ignoring case")


def test_a_template_may_write_objects_as_json_and_arrays_as_python():
    mixed = edited("pythonic", "if value is iterable", "if value is mapping")
    assert mixed.format.notation == Notation("'", "python", "True", "False", "None")


def test_escapes_are_filled_into_a_template_that_quotes_a_string_as_it_is():
    source = re.sub(r" \| replace\(.*?\)", "", OWN["pythonic"].source)
    mask, escaping = mask_for("pythonic", template=source), mask_for("pythonic")
    assert mask.format.origin == "the one given, with escapes filled in"
    assert mask.format == escaping.format
    past = [*ASK, *exchange(("a", "shell_run", {"command": "it's\nC:\\", "l": ["'"]}))]
    assert prompt_ids(mask, past) == prompt_ids(escaping, past)


def test_a_think_marker_in_the_prompt_keeps_its_word():
    source = OWN["quote_tokens"].source.replace("m.reasoning_content", "none").rstrip()
    source += (
        "{{ '<|channel>thought\\n<channel|>' if add_generation_prompt and not enable_thinking }}"
    )
    assert mask_for("quote_tokens", template=source).format.think_open == "<|channel>thought"


@pytest.mark.parametrize("key", ["thinking", "reasoning"])
def test_a_past_thought_is_found_under_any_key(key):
    mask = edited("addressed", "m.thinking", f"m.{key}")
    assert mask.format == mask_for("addressed").format


def test_a_template_may_escape_what_is_not_ascii():
    ascii_only = edited("name_then_json", "arguments | tojson", "arguments | tojson(true)")
    assert ascii_only.format == mask_for("name_then_json").format


def test_a_template_that_wants_arguments_as_text_and_no_content_gets_them():
    source = OWN["name_then_json"].source.replace("arguments | tojson", "arguments")
    source = source.replace("m.tool_calls or []", "m.tool_calls or [] if m.content is none")
    mask = mask_for("name_then_json", template=source.replace("content | length > 0", "content"))
    assert prompt_ids(mask, PAST) == prompt_ids(mask_for("name_then_json"), PAST)


def test_a_template_without_tools_whose_calls_are_unreadable_stays_accepted_with_a_warning():
    source = (
        OWN["tagged"].source.replace("tools or []", "[]").replace("else value)", "else value | e)")
    )
    with pytest.warns(UserWarning, match="Our Hermes template is used in place of the one given"):
        assert mask_for("tagged", template=source).format.origin.startswith("ours, since")


def test_a_hermes_template_that_garbles_hard_calls_stays_accepted():
    source = support.TEMPLATE_WITH_EMPTY_THINK.replace(
        '"\\n" if m.content', '"\\n\\n" if m.content'
    )
    sloppy = source.replace("arguments | tojson", "arguments | tojson | replace('&', '+')")
    tokenizer, tools = support.tokenizer("bytes"), support.TOOLS
    with pytest.warns(UserWarning, match="may garble"):
        format = ToolMask(tokenizer, tools, template=sloppy).format
    assert format.between_calls == "\n\n"
    assert replace(format, after_text="\n\n") == ToolMask(tokenizer, tools, template=source).format


@pytest.mark.parametrize(
    ("name", "tool"),
    [("pythonic", "f(x)"), ("quote_tokens", "a{b"), ("id_as_name", "db:1")],
)
def test_a_name_that_the_format_cannot_hold_is_an_error(name, tool):
    tools = [support.tool(tool)]
    with pytest.raises(MaskingError, match="ends a name"):
        ToolMask(tokenizer_for(name), tools)
    assert ToolMask(tokenizer_for("name_then_json"), tools).format


FORGETFUL = (
    "<|im_start|>system\nMine: {{ tools | tojson }} HINT<|im_end|>\n"
    "{% for m in messages ROLES %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"
)
PAST = [*ASK, *exchange(("a", "shell_run", {"command": "ls"}))]


@pytest.mark.parametrize(
    ("hint", "tokens", "call"),
    [
        ("<tool_call>", [], support.call("shell_run", {"command": "ls"})),
        (
            "",
            ["<|tool_call|>"],
            '<|tool_call|>[{"name": "shell_run", "arguments": {"command": "ls"}}]',
        ),
        (
            "",
            ["<|tool_call_start|>", "<|tool_call_end|>"],
            '<|tool_call_start|>[shell_run(command="ls")]<|tool_call_end|>',
        ),
    ],
)
def test_past_calls_are_filled_into_a_template_that_lists_tools(hint, tokens, call):
    source = FORGETFUL.replace("HINT", hint).replace("ROLES", "")
    entry = replace(OWN["pythonic"], source=source, added=tokens)
    tokenizer = entry.tokenizer(tokenizer_for("json_list").backend_tokenizer.to_str())
    mask = ToolMask(tokenizer, support.TOOLS)
    text = tokenizer.decode(prompt_ids(mask, PAST))
    assert mask.format.origin == "the model's own, with past calls filled in"
    assert text.startswith("<|im_start|>system\nMine: ")
    assert f"assistant\n{call}<|im_end|>\n<|im_start|>tool\nDone 0." in text


def test_results_are_filled_in_too():
    source = FORGETFUL.replace("HINT", "<tool_call>").replace("ROLES", "if m.role != 'tool'")
    mask = mask_for("tagged", template=source)
    assert mask.format.origin == "the one given, with past calls and results filled in"
    assert "user\n<tool_response>\nDone 0.\n</tool_response>" in text_of(
        "tagged", prompt_ids(mask, PAST)
    )


def test_a_template_that_lists_tools_but_shows_no_format_is_refused():
    with pytest.raises(MaskingError, match="lists tools but writes no calls"):
        mask_for("pythonic", template=FORGETFUL.replace("ROLES", ""))


def test_the_tools_are_filled_into_a_template_that_writes_calls():
    mask = edited("typed", "tools or []", "[]")
    text = text_of("typed", prompt_ids(mask, [{"role": "system", "content": "Be brief."}, *PAST]))
    assert mask.format.origin == "the one given, with the list of tools filled in"
    assert text.startswith("<｜bos｜>Be brief.\n\n# Tools")
    assert all(json.dumps(tool) in text for tool in support.TOOLS)
    assert mask.format.sample in text


def test_the_format_says_when_our_template_is_in_use(smol):
    tools = support.TOOLS
    assert ToolMask(smol, tools).format.origin == "ours, since the model's own has no tools"
    assert ToolMask(smol, tools, template="hermes").format.origin == "ours, since template='hermes'"


@needs_data
@pytest.mark.parametrize("name", [name for name in READABLE if name in REAL])
def test_no_real_template_is_replaced(name):
    mask = mask_for(name)
    assert mask.format.origin.startswith("the model's own")
    text = text_of(name, prompt_ids(mask, PAST))
    assert all(part in text for part in ("browser_scroll", "ls", "Done 0."))
