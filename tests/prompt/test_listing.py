import json

import pytest

from masking import MaskingError, load_tools
from tests import support
from tests.drive import prompt_ids
from tests.prompt.templates import HERMES_3, Setup
from tests.support import ASK, DATA, HERMES_SOURCE, needs_data, tool

AWKWARD = {
    "a list of types": {"x": {"type": ["string", "null"], "maxLength": 7771}},
    "a null type": {"x": {"type": "null", "title": "7771"}},
    "a boolean schema": {"x": True, "y": False, "z": {"const": 7771}},
    "nested types": {
        "x": {"type": "object", "additionalProperties": {"type": ["null"], "n": 7771}}
    },
}


def text_of(setup, tools):
    return setup.tokenizer.decode(prompt_ids(setup.mask(tools), ASK))


@needs_data
def test_every_real_tool_is_listed_once_and_in_order(setup):
    files = sorted((DATA / "catalogs").glob("*.json"))
    tools = [t for path in files for t in load_tools(path, prefix=f"{path.stem}_")]
    text = text_of(setup, tools)
    places = [text.index(f'{t.name}", "description"') for t in tools]
    assert len(tools) == 405
    assert places == sorted(places)
    assert "probe" not in text.replace("probes", "")


@needs_data
@pytest.mark.filterwarnings("ignore:.*which its schema forbids")
@pytest.mark.parametrize("properties", AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_schema_that_hermes_3_crashes_on_is_still_shown(properties, place):
    setup, tools = Setup("bytes", HERMES_3), [tool("a", {"x": {"type": "string"}}), tool("b")]
    entry = setup.reference(ASK, tools[:1], tokenize=False).split("<tools> ")[1].split(" </t")[0]
    tools.insert(place, tool("odd", properties))
    text = text_of(setup, tools)
    assert '"name": "odd"' in text
    assert "7771" in text
    assert entry in text


@needs_data
def test_hermes_3_takes_a_tool_with_nothing_but_a_name():
    assert '"name": "bare"' in text_of(Setup("bytes", HERMES_3), [{"name": "bare"}])


def test_a_schema_that_the_template_cannot_take_at_all_moves_to_the_description():
    picky = (
        "{% for t in tools if 'odd' in t.function.parameters.properties %}{{ 1 / 0 }}{% endfor %}"
    )
    odd = tool("a", {"odd": {"type": "string"}})
    shown = json.dumps("Runs a. Arguments: " + json.dumps(odd["function"]["parameters"]))
    assert shown in text_of(Setup("bytes", picky + HERMES_SOURCE), [odd])


def test_a_tool_that_the_template_refuses_is_named():
    picky = "{% for t in tools if 'rm' in t.function.name %}{{ 1 / 0 }}{% endfor %}"
    with pytest.raises(MaskingError, match="Tool 'rm' can't be listed"):
        text_of(Setup("bytes", picky + HERMES_SOURCE), [tool("rm"), tool("ls")])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(tool | tojson)", "loop.index ~ (tool | tojson)"),
        (
            "(tool | tojson)",
            "tool.function.description ~ tool.function.name ~ tool.function.parameters",
        ),
        ("frame.start ~", "(tools | map(attribute='function.name') | join(' ')) ~"),
        ("frame.start ~", "(tools | length) ~"),
        ("(tool | tojson)", "(tool | string)"),
    ],
)
def test_other_ways_to_list_tools_give_the_same_ids_as_transformers(old, new):
    setup = Setup("bytes", HERMES_SOURCE.replace(old, new))
    assert prompt_ids(setup.mask(), ASK) == setup.reference(ASK)


@pytest.mark.parametrize("variables", [{"wide": 2}, {"hide": True}])
def test_variables_can_change_the_list(variables):
    source = HERMES_SOURCE.replace("(tool | tojson)", "(tool | tojson(indent=wide or none))")
    setup = Setup("bytes", source.replace("{% if tools %}", "{% if tools and not hide %}"))
    mask = setup.mask()
    assert prompt_ids(mask, ASK) == setup.reference(ASK)
    assert (
        prompt_ids(mask, ASK, variables)
        == setup.reference(ASK, **variables)
        != setup.reference(ASK)
    )


def test_the_template_sees_each_tool_once_and_never_many_at_a_time():
    source = "{{ saw(tools | length) if saw }}" + support.tokenizer("granite").chat_template
    mask = Setup("granite", source).mask([support.tool(f"t{i}") for i in range(1000)])
    seen = []
    spy = {"saw": lambda count: seen.append(count) or ""}
    prompt_ids(mask, ASK, spy)
    assert max(seen) < 40
    assert 1000 <= sum(seen) < 1100
    seen.clear()
    prompt_ids(mask, [{"role": "system", "content": "Another."}, *ASK], spy)
    assert seen == [2]
