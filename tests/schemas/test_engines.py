"""Both engines under the same properties."""

import json
import random
import re

import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st

from masking import Choice, ToolMask
from tests import strategies, support
from tests.constraint.test_tags import compiler
from tests.drive import constraint_of, hurried_model, passes, random_walk
from tests.schemas import wild
from tests.schemas.probe import Argument, Probe

ENGINES = ["llguidance", "outlines"]
KINDS = [*support.TOKENIZERS, "legacy", "bytes"]
INT = {"type": "integer"}


def examples(engine):
    """outlines takes a hundred times longer to compile."""
    count = settings.default.max_examples
    return settings(max_examples=count if engine == "llguidance" else count // 4)


@pytest.mark.parametrize("engine", ENGINES)
def test_sound_and_complete(engine):
    tokenizer, choice = support.tokenizer("bytes"), Choice.required(max_calls=1)

    @examples(engine)
    @given(strategies.schemas(), st.data())
    def check(schema, data):
        mask = ToolMask(tokenizer, {"name": "t", "parameters": schema}, engine=engine)
        gaps = mask.check()
        assert not gaps or engine == "outlines"
        arguments = data.draw(strategies.arguments(schema))
        stricter = [gap for gap in gaps if "fixed order" in gap.message or "deep" in gap.message]
        assert passes(mask, tokenizer, choice, support.call("t", arguments)) or stricter
        turn = mask.parse(random_walk(mask, choice, data.draw(st.integers(0, 99))), choice)
        assert all(strategies.validator(schema).is_valid(call.arguments) for call in turn.calls)
        assert turn.calls or len(gaps) > len(stricter), turn.rejected

    check()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("keyword", "value"),
    [*(("pattern", p) for p in strategies.PATTERNS), *(("format", f) for f in strategies.FORMATS)],
)
def test_a_walk_ends_under_each_pattern_and_format(keyword, value, engine):
    schema = {"properties": {"a": {"type": "string", keyword: value}}, "required": ["a"]}
    mask = ToolMask(support.tokenizer("bytes"), {"name": "t", "parameters": schema}, engine=engine)
    choice = Choice.required(max_calls=1)
    assert all(mask.parse(random_walk(mask, choice, seed), choice).calls for seed in range(10))


def on_a_server(tool, extra_keys):
    """Whether the tool's structural tag takes some arguments."""
    mask = ToolMask(support.tokenizer("bytes"), tool, extra_keys=extra_keys)
    choice = Choice.required(max_calls=1)
    tag = json.dumps(mask.structural_tag(choice))
    grammar = compiler(support.tokenizer("bytes")).compile_structural_tag(tag)
    plain = strategies.validator(constraint_of(mask, choice).compiled.tags.schema(choice, "t"))

    def takes(arguments):
        text = support.call("t", arguments)
        if re.search(r', "\w+": ', text.partition('"v"')[2]):  # A tag orders keys.
            return plain.is_valid(arguments)
        return xgrammar.GrammarMatcher(grammar).accept_string(text)

    return takes


@pytest.mark.filterwarnings("ignore:.*which its schema forbids")
@pytest.mark.parametrize("seed", range(150))
def test_any_mix_of_keywords_agrees_with_jsonschema(seed):
    rng, extra_keys = random.Random(seed), seed % 3 > 0
    schema = wild.schema(rng)
    probe, oracle = Argument(schema, extra_keys=extra_keys), strategies.validator(schema)
    served = on_a_server(probe.tool, extra_keys)
    for value in (wild.value(rng) for _ in range(30)):
        valid = probe.accepts(value)
        assert valid == oracle.is_valid(value) or not (valid or extra_keys), (schema, value)
        assert probe.takes(value) == valid or (probe.gaps and not valid), (schema, value)
        assert served({"v": value}) or not valid, (schema, value)


@pytest.mark.parametrize("kind", KINDS)
def test_forcing_never_blocks_the_tokenizers_own_split(kind):
    parts = [*'ae_-./: 1é日$@("\\\n', "url", "tab", "ing", "Name", "  ", "://", "</tool_call>"]
    rng = random.Random(0)

    def text():
        return "".join(rng.choices(parts, k=rng.randint(1, 4)))

    for _ in range(settings.default.max_examples):
        options = {
            text(): [text(), text(), 1200, None, [text()]][: rng.randint(1, 5)] for _ in "abc"
        }
        properties = {key: rng.choice([{"enum": values}, {}]) for key, values in options.items()}
        probe = Probe({"properties": properties, "required": list(options)}, kind=kind)
        arguments = {
            key: rng.choice(options[key]) for key in rng.sample(list(options), len(options))
        }
        assert probe.passes(arguments), (properties, arguments)


def test_llguidance_forces_what_is_fixed():
    probe = Probe({"properties": {"direction": INT}, "required": ["direction"]}, kind="granite")
    matcher, counts = probe.grammar.matcher(), []
    for token in probe.ids('{"direction": 1}')[:2]:
        counts.append(len(probe.allowed(matcher)))
        matcher.consume([token])
    assert counts == [1, 1]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["sentencepiece", "bytes"])
def test_rollback_agrees_with_a_fresh_matcher(engine, kind):
    schema = support.TOOLS[0]["function"]["parameters"]
    probe, rng = Probe(schema, engine, kind), random.Random(0)
    matcher, written = probe.grammar.matcher(), []
    for seed in range(30):
        ids = probe.ids(probe.walk(seed % 5))
        ids = ids[: rng.randrange(len(ids))]
        shared = next((i for i, (a, b) in enumerate(zip(ids, written, strict=False)) if a != b), 0)
        matcher.rollback(len(written) - shared)
        matcher.consume(ids[shared:])
        fresh, written = probe.grammar.matcher(), ids
        fresh.consume(ids)
        assert probe.allowed(matcher) == probe.allowed(fresh) != []


def test_a_rollback_does_not_bring_back_the_mask_of_another_text():
    probe = Probe({"properties": {"a": INT, "b": INT}, "required": ["a"]})
    may_close, may_not = (probe.vocabulary.encode(b' {"%b": 1' % key) for key in (b"a", b"b"))
    matcher, brace = probe.grammar.matcher(), probe.vocabulary.byte_tokens[ord("}")]
    matcher.consume(may_close)
    assert brace in probe.allowed(matcher)
    matcher.rollback(len(may_close))
    matcher.consume(may_not)
    assert brace not in probe.allowed(matcher)


def test_what_the_mask_may_forget():
    text = {"type": "string"}
    properties = {
        "free": {"anyOf": [text, {"const": "a"}, INT]},
        "short": {**text, "maxLength": 3},
        "set": {"items": {"enum": [1, 2]}, "uniqueItems": True},
        "same": text,
    }
    branches = [{"properties": {"tag": {"const": tag}}} for tag in "xy"]
    grammar = Probe({"properties": properties, "anyOf": branches}).grammar
    paths = [("free",), ("short",), ("set",), ("set", 0), ("same",), ("tag",)]
    free = (0, float("inf"))
    assert [grammar.at(path).lengths for path in paths] == [free, (0, 3), free, free, free, None]
    assert [grammar.at(path).independent for path in paths] == [
        True,
        True,
        True,
        False,
        True,
        False,
    ]


def test_outlines_lists_its_own_gaps_and_enforces_the_rest():
    properties = {
        "n": {**INT, "minimum": 0, "multipleOf": 7},
        "s": {"type": "string", "minLength": 1, "maxLength": 100_000},
        "p": {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        "l": {"type": "array", "items": {"type": "null"}, "minItems": 1, "maxItems": 500},
    }
    probe = Probe({"properties": properties, "required": ["s"]}, "outlines")
    assert {gap.keyword for gap in probe.gaps} == {
        "multipleOf",
        "maxLength",
        "maxItems",
        "properties",
    }
    assert probe.passes({"n": 7, "s": "a", "p": "a-", "l": [None]}) and probe.passes({"s": "é"})
    masked = [{"n": -7, "s": "a"}, {"s": ""}, {"s": "a", "p": "-"}, {"s": "a", "l": []}, {"n": 7}]
    assert not any(map(probe.passes, masked))


def test_outlines_takes_a_few_keys_in_any_order():
    probe = Probe({"properties": dict.fromkeys("abc", INT), "required": ["a"]}, "outlines")
    assert not probe.gaps and probe.passes({"c": 1, "a": 1, "b": 1})
    assert not probe.passes({"c": 1}) and not probe.passes_text('{"a": 1, "a": 1}')


def test_the_processor_works_in_an_outlines_generator():
    import outlines

    tokenizer = support.tokenizer.__wrapped__("bytes")  # outlines changes its padding side.
    mask, choice = ToolMask(tokenizer, support.TOOLS), Choice.specified("shell_kill", max_calls=1)
    model = outlines.from_transformers(hurried_model(tokenizer), tokenizer)
    generator = outlines.Generator(model, processor=mask.processor(choice))
    for prompt in ("Stop it.", "Stop the other one, too."):
        text = generator(prompt, max_new_tokens=80, do_sample=False)
        call = json.loads(text.strip().removeprefix("<tool_call>").removesuffix("</tool_call>"))
        assert call["name"] == "shell_kill" and 1 <= call["arguments"]["pid"] <= 99
