"""Invalid schemas, the limits, and `narrow`."""

import json
import pickle
import socket

import pytest

from masking import Choice, MaskingError, ToolMask, load_tools
from tests import support
from tests.drive import passes, random_walk, turn_ids
from tests.schemas.probe import Argument, Probe
from tests.support import call, tool

TEXT = {"type": "string"}


def nested(levels):
    schema = TEXT
    for _ in range(levels):
        schema = {"type": "object", "properties": {"v": schema}}
    return schema


def chained(length, link):
    """`length` definitions, each of which is `link` of a reference to the next."""
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {
        "properties": {"v": {"$ref": "#/$defs/d0"}},
        "$defs": {**definitions, f"d{length}": TEXT},
    }


def mask_of(*tools, **options):
    return ToolMask(support.tokenizer("bytes"), tools, **options)


@pytest.mark.parametrize(
    ("schema", "pointer", "cause"),
    [
        ({"type": "strung"}, "/type", "'strung' is invalid"),
        ({"required": "a"}, "/required", "a list of key names"),
        ({"minLength": -1}, "/minLength", "whole number"),
        ({"multipleOf": 0}, "/multipleOf", "above 0"),
        ({"anyOf": []}, "/anyOf", "a list of schemas"),
        ({"properties": {"a/b": "string"}}, "/properties/a~1b", "Write a schema"),
        ({"pattern": "(a"}, "/pattern", "regular expression"),
        ({"patternProperties": {"[z-a]": {}}}, "/patternProperties", "regular expression"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "/pattern", "too long"),
        ({"$ref": "#/$defs/gone"}, "/$ref", "points to nothing"),
        ({"$ref": "other.json#/a"}, "/$ref", "never fetched"),
        ({"$ref": "https://example.com/a.json"}, "/$ref", "never fetched"),
        ({"allOf": [{"$ref": "#/properties/v"}]}, "", "$ref loop"),
    ],
)
def test_the_error_names_the_file_the_tool_and_the_path(
    schema, pointer, cause, monkeypatch, tmp_path
):
    monkeypatch.setattr(socket, "socket", None)
    (path := tmp_path / "a.json").write_text(json.dumps(tool("bad", {"v": schema})))
    mask = mask_of(*load_tools(path), tool("good"))
    assert passes(mask, support.tokenizer("bytes"), "required", call("good", {}))
    with pytest.raises(MaskingError) as raised:
        mask.check()
    message = str(raised.value)
    assert message.startswith(f"{path}: tool 'bad'") and "\n" not in message
    assert f"at /properties/v{pointer}" in message and cause in message


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (nested(65), "64 levels"),
        (nested(3000), "64 levels"),
        (chained(3000, lambda ref: ref), "64 levels"),
        (chained(70, lambda ref: {"items": ref}), "64 levels"),
        ({"description": "é" * 600_000}, "1 MB"),
        (chained(40, lambda ref: {"allOf": [ref, ref]}), "explodes"),
        (chained(40, lambda ref: {"oneOf": [ref, ref]}), "explodes"),
        (
            {"properties": {"v": {"type": "array", "minItems": 10**9}}, "required": ["v"]},
            "explodes",
        ),
        ({"pattern": r"\b\p{L}{20000}"}, "repeats are too long"),
        ({"pattern": r"(?i)(abcdefghij){50000}"}, "repeats are too long"),
        ({"pattern": "(?x)a{1 000 # of them\n 000}"}, "repeats are too long"),
        ({"anyOf": [{"pattern": rf"\b\p{{L}}{{{n}}}"} for n in range(50, 99)]}, "too long to read"),
        ({"pattern": "ab" * 40_000}, "too long to read"),
        ({"pattern": "[" + r"\p{L}\P{N}" * 5_000 + "]"}, "too long to read"),
        ({"properties": {"v": {"enum": [{"a": n} for n in range(9_000)]}}}, "too long to read"),
    ],
)
def test_past_a_limit(schema, cause):
    with pytest.raises(MaskingError, match=cause):
        Probe(schema)


@pytest.mark.parametrize("keyword", ["default", "const", "type", "x-extension"])
def test_a_value_of_any_depth_in_a_schema_works_or_is_refused(keyword):
    value = 1
    for depth in range(1, 1001):
        value = [value] if depth % 2 else {"a": value}
        if depth == 250 and keyword in ("default", "x-extension"):
            mask = mask_of(tool("t", {"v": {keyword: value}}))
            assert mask.prompt(support.ASK, "auto") and pickle.dumps(mask) and not mask.check()
        elif depth in (260, 600) or depth > 900:
            with pytest.raises(MaskingError, match="nests deeper than the limit"):
                mask_of(tool("t", {"v": {keyword: value}}))


def test_a_pattern_that_nests_too_deeply_for_the_mask_is_still_validated():
    probe = Argument({"type": "string", "pattern": "^" + "(?=a)." * 400})
    assert [gap.keyword for gap in probe.gaps] == ["pattern"]
    assert probe.accepts("a" * 400) and not probe.accepts("a" * 399)


def test_at_the_limits():
    value = "a"
    for _ in range(64):
        value = {"v": value}
    probe = Probe(nested(64))
    assert probe.passes(value) and probe.problem(value) is None
    shared = Probe(chained(40, lambda ref: {"properties": {"a": ref, "b": ref}}))
    assert shared.passes({"v": {"b": {"a": {}}}}) and not shared.gaps


def test_a_grammar_that_would_overflow_the_engines_stack_is_not_given_to_it():
    probe = Argument({"prefixItems": [{"type": "integer"}] * 5000})
    assert [gap.keyword for gap in probe.gaps] == ["*"]
    assert probe.takes([1]) and not probe.accepts(["a"])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "pattern": "^" + r"\p{L}" * 140 + "$"}, "é" * 140, "é"),
        ({"anyOf": [{"type": "integer", "multipleOf": n} for n in range(9000, 9099)]}, 9000, 1),
        ({"enum": ["a", "b" * 100_000]}, "a", "b"),
        ({"type": "integer", "minimum": 10**300 // 7, "maximum": 10**300 // 3}, 10**300 // 4, 1),
    ],
    ids=["classes", "multiples", "forced text", "digits"],
)
def test_a_grammar_that_is_costly_to_compile_is_left_to_validation(schema, valid, invalid):
    probe = Argument(schema)
    assert [gap.keyword for gap in probe.gaps] == ["*"]
    assert probe.takes(valid) and not probe.accepts(invalid)


@pytest.mark.parametrize(
    ("pattern", "valid"),
    [
        (r"^[\p{L}\p{M}\p{N} '-]{1,100}$", "Zoë d'Été"),
        (r"\b\p{L}{20}", "é" * 20),
        (
            r"(?i)^[a-f]{8}-[a-f]{4}-[a-f]{4}-[a-f]{4}-[a-f]{12}$",
            "-".join("A" * n for n in (8, 4, 4, 4, 12)),
        ),
    ],
)
def test_patterns_as_people_write_them_are_within_the_budget(pattern, valid):
    probe = Argument({"type": "string", "pattern": pattern})
    assert "*" not in [gap.keyword for gap in probe.gaps]
    assert probe.takes(valid) and not probe.accepts("!")


def test_catalog_limits(tmp_path):
    (path := tmp_path / "0.json").write_text(json.dumps([{"name": f"t{i}"} for i in range(10_001)]))
    tools = load_tools(path)
    assert "10000 tools" in repr(mask_of(*tools[1:]))
    for bad, cause in [
        (tools, "10,000"),
        ([], "empty"),
        (tools[:2] * 2, r"duplicate.*'t0'.*0\.json"),
    ]:
        with pytest.raises(MaskingError, match=cause):
            mask_of(*bad)


def test_validation_does_not_hang():
    assert "does not match" in Argument({"pattern": "^(a+)+$"}).problem({"v": "a" * 999 + "!"})
    assert "too long" in Argument({"pattern": r"^(a|aa)+\1\b$"}).problem({"v": "a" * 999 + "!"})
    keys = Argument({"patternProperties": {"^(a+)+$": {}}, "unevaluatedProperties": False})
    assert "not an allowed key" in keys.problem({"v": {"a" * 999 + "!": 1}})
    value = 1
    for _ in range(40):
        value = [value]
    twice = Argument({"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 2})
    assert "too long" in twice.problem({"v": value})


def test_a_required_key_that_can_never_be_written():
    stuck = tool("stuck", {"a": TEXT}, ["a", "ghost"], additionalProperties=False)
    with pytest.warns(UserWarning, match="'stuck' requires 'ghost'"):
        mask = mask_of(stuck)
    (gap,) = mask.check()
    assert (gap.path, gap.keyword) == ("/required", "required") and "'ghost'" in gap.message
    turn = mask.parse(random_walk(mask, Choice.required(max_calls=1), seed=0))
    assert not turn.calls and "'ghost'" in turn.rejected[0].message


def test_a_nested_one_is_reported_and_its_object_is_not_offered():
    inner = {"type": "object", "properties": {"n": {"enum": []}}, "required": ["n"]}
    probe = Probe({"properties": {"v": inner, "a": TEXT}})
    assert [gap.path for gap in probe.gaps] == ["/properties/v/required"]
    assert all('"v"' not in probe.walk(seed)[:5] for seed in range(10))
    with pytest.raises(MaskingError, match="'n'"):
        mask_of(tool("t", {"v": inner}), strict=True)


def test_one_that_another_part_forbids_is_named():
    closed = {"properties": {"a": TEXT}, "additionalProperties": False}
    (gap,) = Probe({"allOf": [closed, {"required": ["b"]}]}).gaps
    assert gap.path == "/allOf/1/required" and "'b'" in gap.message


def test_arguments_that_are_no_object_are_reported():
    assert [gap.path for gap in Probe(TEXT).gaps] == ["/type"]


READ = tool(
    "read",
    {"path": {"type": "string", "maxLength": 5}, "range": {"properties": {"a": {}, "b": {}}}},
    ["path"],
)


@pytest.mark.parametrize("engine", ["llguidance", None])
@pytest.mark.parametrize(
    ("narrow", "arguments", "valid"),
    [
        ({"path": {"enum": ["a.txt", "long.txt"]}}, {"path": "a.txt"}, True),
        ({"path": {"enum": ["a.txt", "long.txt"]}}, {"path": "b.txt"}, False),
        ({"path": {"enum": ["a.txt", "long.txt"]}}, {"path": "long.txt"}, False),
        (
            {"path": {"$ref": "#/$defs/p", "$defs": {"p": {"pattern": "^a/"}}}},
            {"path": "b/"},
            False,
        ),
        ({"range": False}, {"path": ""}, True),
        ({"range": False}, {"path": "", "range": {}}, False),
        ({"range": {"properties": {"a": {"const": 1}}}}, {"path": "", "range": {"b": 2}}, True),
        ({"range": {"properties": {"z": {}}}}, {"path": "", "range": {"z": 2}}, False),
    ],
)
def test_narrow_holds_as_well_as_the_schema(narrow, arguments, valid, engine):
    mask, tokenizer = mask_of(READ, engine=engine), support.tokenizer("bytes")
    choice, text = Choice.required(narrow={"read": narrow}), call("read", arguments)
    assert passes(mask, tokenizer, choice, text) == (valid or engine is None)
    prompt, turn = turn_ids(mask, tokenizer, text)
    assert bool(mask.parse(prompt + turn, choice).calls) == valid


@pytest.mark.parametrize(
    ("narrow", "cause"),
    [
        ({"pth": {}}, "no argument of 'read'. Did you mean 'path'"),
        ({"path": {"type": "text"}}, "`narrow` gives for 'path', at /type"),
        ({"path": ["a.txt"]}, "Write a schema"),
        ({"path": {"enum": []}}, "no value for 'path'"),
        ({"range": {}, "path": {"minLength": 6}}, "no value for 'path', which"),
    ],
)
def test_a_bad_narrow_is_refused_up_front(narrow, cause):
    with pytest.raises(MaskingError, match=cause):
        mask_of(READ).processor(Choice.required(narrow={"read": narrow}))


@pytest.mark.parametrize("option", [{"engine": "xgrammar"}, {"key_order": "sorted"}])
def test_unknown_options(option):
    with pytest.raises(MaskingError, match=f"is no {next(iter(option))}. Use"):
        mask_of(READ, **option)
