"""The masked mass, and the guard against substitutions."""

import re

import pytest
import torch

from masking import CallEnd, Choice, Conversation, ToolMask
from tests.decoding.models import (
    KINDS,
    TOKENIZER,
    build,
    fed,
    header,
    probabilities,
    reference_mass,
    scripted,
    watching,
)
from tests.support import ASK, TOKENIZERS, TOOLS, call, tokenizer, tool

MASK = ToolMask(TOKENIZER, TOOLS, faithful=False)  # So that only the guard rejects.
RUN = call("shell_run", {"command": "ls"})
CLOSE = call("browser_close", {})
ONLY_CLOSE = Choice.specified("browser_close", max_calls=1)
LOOPS = [{}, {"no_repeat_ngram_size": 99}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}]


@pytest.mark.parametrize("options", [*LOOPS, {"prefill": False}], ids=str)
@pytest.mark.parametrize(
    "choice",
    [Choice.specified("browser_close"), Choice.specified("browser_*"), Choice.auto("browser_*")],
    ids=repr,
)
def test_the_mass_is_what_its_definition_says(choice, options):
    model = scripted(f"{CLOSE}\n{CLOSE}", ASK, strength=11.0)
    turn = MASK.generate(model, ASK, choice, max_new_tokens=60, **options)
    expected = reference_mass(model, header(ASK), turn.ids, choice)
    assert turn.calls and 0.01 < expected < 0.99
    assert turn.masked_mass == pytest.approx(expected, abs=1e-4)


def leaning(kind, tools, name, strength=60.0):
    """A mask for this kind of tokenizer, and a model that leans toward calling `name`."""
    tok = tokenizer(kind)
    mask = ToolMask(tok, tools, faithful=False)
    return mask, scripted(call(name, {}), ASK, strength, mask=mask, tok=tok)


@pytest.mark.parametrize("name", ["browser_close", "9_lives"])
@pytest.mark.parametrize("kind", [*TOKENIZERS, "legacy"])
def test_the_mass_starts_at_the_names_first_character_for_each_tokenizer(kind, name):
    mask, model = leaning(kind, [*TOOLS, tool("9_lives")], name, strength=15.0)
    choice = Choice.specified(name, max_calls=1)
    turn = mask.generate(model, ASK, choice)
    expected = reference_mass(model, header(ASK, mask), turn.ids, choice, mask, tokenizer(kind))
    assert turn.masked_mass == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("wanted", ["9_lives", "Run a job", "x_" + "qz" * 25])
@pytest.mark.parametrize("kind", ["bytes", "sentencepiece", "legacy"])
def test_any_tools_name_is_reported_whole(kind, wanted):
    mask, model = leaning(kind, [tool(wanted), tool("Zip it up")], wanted)
    choice = Choice.specified("Zip it up", max_calls=1)
    (rejected,) = mask.generate(model, ASK, choice, max_masked_mass=0.5).rejected
    assert rejected.name == wanted and "steered it to 'Zip it up'" in rejected.message


def test_a_model_that_wanted_no_string_wanted_no_name():
    tok = tokenizer("sentencepiece")  # Its quote and the name's start are one token.
    mask = ToolMask(tok, TOOLS, faithful=False)
    model = scripted('<tool_call>\n{"name": lazy dog', ASK, mask=mask, tok=tok)
    assert mask.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5).rejected[0].name is None


def test_an_id_past_the_vocabulary_is_no_name():
    model = build(vocab_size=len(TOKENIZER) + 3)
    bias = torch.zeros(len(TOKENIZER) + 3)
    bias[-1] = 99.0
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias)
    turn = MASK.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5)
    assert turn.rejected[0].name is None
    assert MASK.trace(model, header(ASK) + turn.ids, ONLY_CLOSE)[0].overruled


@pytest.mark.parametrize("options", LOOPS[:3], ids=str)
def test_each_row_of_a_batch_has_its_own_mass(options):
    model = scripted(f"{CLOSE}\n{CLOSE}", ASK, strength=11.0)
    choices = [ONLY_CLOSE, Choice.specified("browser_*"), Choice.specified("shell_*")]
    turns = MASK.generate(model, [ASK] * 3, choices, max_new_tokens=60, **options)
    expected = [
        reference_mass(model, header(ASK), turn.ids, choice)
        for turn, choice in zip(turns, choices, strict=True)
    ]
    assert [turn.masked_mass for turn in turns] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) == 3


def test_a_conversation_tells_the_model_what_is_available():
    conversation = Conversation(scripted(RUN, ASK), MASK, messages=ASK)
    turn = conversation.step(ONLY_CLOSE, max_masked_mass=0.5)
    assert [call.name for call in turn.rejected] == ["shell_run"]
    conversation.step("none", max_new_tokens=1)
    told = conversation.messages[-2]["content"]
    assert "wanted to call 'shell_run'" in told and told.endswith("tools: browser_close.")


def test_the_model_is_never_told_that_an_allowed_tool_is_not_available():
    conversation = Conversation(scripted(RUN, ASK), MASK, messages=ASK)
    narrow = {"shell_run": {"command": {"const": "pwd"}}}
    turn = conversation.step(Choice.required(narrow=narrow, max_calls=1), max_masked_mass=0.5)
    assert [(call.reason, call.name) for call in turn.rejected] == [("substitution", "shell_run")]
    told = conversation.messages[-1]
    assert told["is_error"] and "not available" not in told["content"]


def test_a_turn_without_calls_has_no_mass_and_a_parsed_one_has_none():
    turn = MASK.generate(scripted("Hello", ASK), ASK, "auto", max_masked_mass=0)
    assert turn.masked_mass == 0 and turn.text == "Hello"
    assert MASK.parse(header(ASK) + turn.ids).masked_mass is None


@pytest.mark.parametrize("options", LOOPS[:3], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_substitution_is_rejected_with_the_whole_name_that_was_wanted(kind, options):
    model = scripted(RUN, ASK, kind=kind)
    unguarded = MASK.generate(model, ASK, ONLY_CLOSE, **options)
    assert unguarded.calls[0].name == "browser_close" and unguarded.masked_mass > 0.99
    turn = MASK.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5, **options)
    (rejected,) = turn.rejected
    assert (rejected.reason, rejected.name, turn.calls) == ("substitution", "shell_run", [])
    assert "'shell_run'" in rejected.message and "'browser_close'" in rejected.message
    assert turn.ids == unguarded.ids


@pytest.mark.parametrize("wanted", ["browser_scroll", "browser_closeall", "teleport_café"])
def test_the_wanted_name_may_share_a_prefix_or_be_invented(wanted):
    turn = MASK.generate(scripted(call(wanted, {}), ASK), ASK, ONLY_CLOSE, max_masked_mass=0.5)
    assert turn.rejected[0].name == wanted


def test_the_wanted_name_is_what_the_model_writes_unmasked():
    prompts, names = [ASK, ASK * 2], []
    for model in (build(seed=seed) for seed in range(4)):
        turns = MASK.generate(model, prompts, ONLY_CLOSE, max_masked_mass=0.5)
        for messages, turn in zip(prompts, turns, strict=True):
            inputs = MASK.prompt(messages, Choice.specified("browser_close", "shell_run"))
            free = model.generate(**inputs, max_new_tokens=24)[0, inputs["input_ids"].shape[1] :]
            text = TOKENIZER.decode(free).replace("\ufffd", "")
            names.append(re.match(r'[^\x00- \x7f"\\<>]*', text)[0] or None)
            assert turn.rejected[0].name == names[-1]
    assert any(names)


def test_the_search_for_the_wanted_name_stops_at_what_no_name_holds():
    model = scripted(call("go</tool_call>\x07 and so on", {}), ASK)
    assert MASK.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5).rejected[0].name == "go"


def test_only_the_call_over_the_limit_is_rejected():
    model = scripted(f"{CLOSE}\n{RUN}", ASK)
    choice = Choice.specified("browser_close", max_calls=2)
    with watching(model) as passes:
        *events, turn = MASK.stream(model, ASK, choice, max_masked_mass=0.5)
    assert [one.name for one in turn.calls] == ["browser_close"]
    assert [one.name for one in turn.rejected] == ["shell_run"]
    assert [e.call for e in events if isinstance(e, CallEnd)] == turn.calls + turn.rejected
    assert fed(passes) < 1.1 * len(header(ASK))  # Finding the name reuses the cache.


COMPACT = '<tool_call>\n{"name": "browser_close","arguments":{}}\n</tool_call>'


@pytest.mark.parametrize("text", [COMPACT, '<tool_call>\n{"name": "browser_close"}'])
def test_other_punctuation_after_the_same_name_is_no_substitution(text, granite):
    mask = ToolMask(granite, TOOLS, faithful=False)
    model = scripted(text, ASK, mask=mask, tok=granite)
    turn = mask.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5)
    assert turn.masked_mass > 0.99
    assert [one.name for one in turn.calls] == ["browser_close"] and not turn.rejected


def test_the_rest_of_the_name_still_counts_beside_its_punctuation(granite):
    mask = ToolMask(granite, TOOLS)
    model = scripted(COMPACT, ASK, strength=11.0, mask=mask, tok=granite)
    (rejected,) = mask.generate(model, ASK, ONLY_CLOSE, max_masked_mass=0.5).rejected
    assert rejected.reason == "substitution" and rejected.name != "browser_close"


def test_the_limit_itself_is_allowed():
    model = scripted(CLOSE, ASK, strength=11.0)
    mass = MASK.generate(model, ASK, ONLY_CLOSE).masked_mass
    assert MASK.generate(model, ASK, ONLY_CLOSE, max_masked_mass=mass).calls
    assert not MASK.generate(model, ASK, ONLY_CLOSE, max_masked_mass=mass * 0.99).calls


DELETE = tool("delete", {"path": {"type": "string"}, "n": {"type": "integer"}}, ["path"])
DELETER = ToolMask(
    TOKENIZER, [DELETE, tool("move", {"to": {"enum": ["up", "down", "left"]}})], faithful=False
)
PATHS = {"path": {"enum": ["thesis.docx", "notes.txt"]}}


def narrowed(text, narrow, strength=60.0, kind="full", name="delete", **options):
    """The choice, the model and the turn when a model that wants `text` meets `narrow`."""
    choice = Choice.specified(name, narrow={name: narrow}, max_calls=1)
    model = scripted(text, ASK, strength, kind, DELETER)
    return choice, model, DELETER.generate(model, ASK, choice, max_new_tokens=90, **options)


@pytest.mark.parametrize("options", LOOPS[:3], ids=str)
@pytest.mark.parametrize(
    ("wanted", "narrow", "shown"),
    [
        ({"path": "temp.log"}, PATHS, '"temp.log"'),
        ({"path": "notes.txt.bak"}, PATHS, '"notes.txt.bak"'),
        ({"path": "a", "n": 500}, {"n": {"maximum": 60}}, "500"),
        ({"path": "a", "n": 5}, {"n": False, "path": {"const": "a"}}, '"a",'),
    ],
    ids=["string", "longer string", "number", "key"],
)
def test_an_argument_that_narrow_substitutes_is_rejected(wanted, narrow, shown, options):
    *_, unguarded = narrowed(call("delete", wanted), narrow, **options)
    assert unguarded.calls[0].arguments != wanted and unguarded.masked_mass > 0.99
    *_, turn = narrowed(call("delete", wanted), narrow, max_masked_mass=0.5, **options)
    (rejected,) = turn.rejected
    assert (rejected.reason, rejected.name, turn.calls) == ("substitution", "delete", [])
    assert shown in rejected.message and turn.ids == unguarded.ids


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_that_narrow_allows_pass_the_guard(kind):
    text = call("delete", {"path": "notes.txt", "n": 3})
    *_, turn = narrowed(text, PATHS, kind=kind, max_masked_mass=0.01)
    assert turn.calls[0].arguments == {"path": "notes.txt", "n": 3}


def test_what_the_tools_own_schema_takes_is_not_counted_against_narrow():
    text, narrow = call("move", {"to": "sideways"}), {"to": {"enum": ["up"]}}
    *_, turn = narrowed(text, narrow, name="move", max_masked_mass=0.5)
    assert turn.calls[0].arguments == {"to": "up"} and turn.masked_mass < 0.5


@pytest.mark.parametrize("options", LOOPS[:3], ids=str)
def test_the_mass_that_narrow_takes_is_what_its_definition_says(options):
    text = call("delete", {"path": "notes.txt"})
    choice, model, turn = narrowed(text, PATHS, strength=12.0, **options)
    prompt = header(ASK, DELETER)
    taken = DELETER.allowed(prompt + turn.ids, Choice.specified("delete", max_calls=1))
    taken &= ~DELETER.allowed(prompt + turn.ids, choice)
    expected = 1 - (1 - (probabilities(model, prompt, turn.ids) * taken).sum(-1)).prod().item()
    name = reference_mass(model, prompt, turn.ids, choice, DELETER)
    assert name < expected < 0.99 and turn.masked_mass == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("rest", "vetoed"), [("e", False), ("o", True)])
def test_other_tokens_for_an_allowed_value_are_no_substitution(rest, vetoed):
    """The model wants the letters one by one, where the mask has one token for both."""
    (he,), (h,), (second,) = map(TOKENIZER.encode, ("he", "h", rest))
    ids = TOKENIZER.encode(call("delete", {"path": "he"}))
    model = scripted([h if token == he else token for token in ids], ASK, mask=DELETER)

    def go_on(_, __, inputs, output):
        last = inputs["input_ids"][:, -output.logits.shape[1] :]
        output.logits[..., second] += 200.0 * (last == h)

    model.register_forward_hook(go_on, with_kwargs=True)
    choice = Choice.specified("delete", narrow={"delete": {"path": {"const": "he"}}}, max_calls=1)
    turn = DELETER.generate(model, ASK, choice, max_masked_mass=0.5)
    assert he in turn.ids and turn.masked_mass > 0.99
    assert (len(turn.calls), len(turn.rejected)) == (not vetoed, vetoed)


def test_a_wrong_name_is_reported_before_wrong_arguments():
    text = call("remove", {"path": "temp.log"})
    *_, turn = narrowed(text, PATHS, max_masked_mass=0.5)
    assert [one.name for one in turn.rejected] == ["remove"]
