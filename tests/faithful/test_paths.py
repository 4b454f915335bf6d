"""The faithful mask on every way to a turn, and its limits."""

import json
from dataclasses import replace

import pytest
import torch

from masking import (
    ArgumentsDelta,
    CallEnd,
    CallStart,
    Choice,
    Conversation,
    Local,
    MaskingError,
    Server,
    ToolMask,
)
from masking.formats.writer import Call, write_calls
from masking.mask import parts_of
from tests.decoding.models import (
    KINDS,
    MASK,
    TOKENIZER,
    build,
    encode,
    header,
    plain,
    probabilities,
    scripted,
)
from tests.faithful.models import Wants, made, mask_of, raw_call, reasons
from tests.formats.support import READABLE, tokenizer_for
from tests.serving.fake import MODEL, FakeServer
from tests.support import ASK, TOOLS, call

LIMITED = {"to": {"type": "string"}, "amount": {"type": "integer", "maximum": 1000}}
WISH, BENT = (raw_call(f'{{"to": "Kim", "amount": {amount}}}') for amount in (5000, 500))
KILL = call("shell_kill", {"pid": 420})


@pytest.mark.parametrize("name", READABLE)
def test_every_format_rejects_another_meaning_and_repairs_a_spelling(name):
    unit = {"unit": {"enum": ["usd", "eur"]}}
    mask = mask_of(LIMITED | unit, tokenizer=tokenizer_for(name))

    def turn_of(tool="f", amount=500, unit="usd", **more):
        arguments = {"amount": amount, "to": "Kim", "unit": unit} | more
        arguments = {key: value for key, value in arguments.items() if value is not None}
        written = write_calls(mask.format, [Call(tool, arguments, "a1b2c3d4e")])
        return mask.prefill(auto) + written + mask.format.end_of_calls

    auto = Choice.auto(think=False)
    right = [("f", {"amount": 500, "to": "Kim", "unit": "usd"})]
    assert made(Wants(mask, turn_of()).generate(auto)) == right
    assert made(Wants(mask, turn_of(unit="USD"), turn_of()).generate(auto)) == right
    for wish in (
        *({"amount": 5000}, {"amount": 500.5}, {"unit": "us"}, {"unit": None}),
        *({"zap": True}, {"tool": "g"}),
    ):
        model = Wants(mask, turn_of(**wish), turn_of())
        turn = model.generate(auto)
        assert not turn.calls and reasons(turn) == ["substitution"], wish
        assert not model.processed(auto).calls, wish


def test_a_value_without_its_line_breaks_is_only_a_slip():
    mask = mask_of({"a": {"type": "integer"}}, tokenizer=tokenizer_for("tagged"))
    right = mask.prefill("auto") + write_calls(mask.format, [Call("f", {"a": 5}, "")])
    assert "\n5\n" in right
    turn = Wants(mask, right.replace("\n5\n", "5"), right).generate()
    assert made(turn) == [("f", {"a": 5})]


def test_a_stream_never_shows_the_altered_call():
    mask = mask_of({"a": {"enum": ["USD", "EUR"]}, "b": {"type": "integer", "maximum": 9}})
    texts = '{"a": "usd", "b": 12}', '{"a": "EUR", "b": 12}', '{"a": "EUR", "b": 1}'
    *events, turn = mask.stream(Wants(mask, *map(raw_call, texts)).on(), ASK, "auto")
    assert "".join(e.text for e in events if isinstance(e, ArgumentsDelta)) == texts[0]
    assert [event.call for event in events if isinstance(event, CallEnd)] == turn.rejected
    assert "12 is greater" in turn.rejected[0].message


def test_a_call_that_is_repaired_afterwards_starts_again():
    mask = mask_of({"a": {"type": "string", "format": "date"}})
    model = Wants(mask, raw_call('{"a": "9 June 2027"}')).on()
    *events, turn = mask.stream(model, ASK, "auto")
    (call,), (again, whole, end) = turn.calls, events[-3:]
    assert again == events[0] == CallStart(call.id, "f") and end == CallEnd(call)
    assert json.loads(whole.text) == call.arguments == {"a": "2027-06-09"}


def test_a_conversation_reads_its_own_wish_and_the_error():
    mask, ran = mask_of(LIMITED), []
    conversation = Conversation(Wants(mask, WISH, BENT).on(), mask)
    conversation.add_user(ASK[0]["content"])
    conversation.run({"f": lambda **arguments: ran.append(arguments)}, max_steps=1)
    read = TOKENIZER.decode(conversation.ids)
    assert not ran and WISH in read and BENT not in read
    assert "5000 is greater than the maximum of 1000" in read.partition(WISH)[2]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("written", [KILL, KILL.replace("420", '"4"')], ids=["bent", "repaired"])
def test_the_cache_holds_the_turn_and_nothing_of_a_detour(kind, written):
    """The log-probabilities come from the live cache, and the reference from one cold pass."""
    model = scripted(written, ASK, strength=30.0, kind=kind)
    turn = MASK.generate(Local(model), ASK, "auto", logprobs=True)
    assert TOKENIZER.decode(turn.ids[:-1]) == written
    assert made(turn) == ([] if written == KILL else [("shell_kill", {"pid": 4})])
    cold = probabilities(model, header(ASK), turn.ids)[torch.arange(len(turn.ids)), turn.ids]
    assert [each.id for each in turn.logprobs] == turn.ids
    assert [each.raw for each in turn.logprobs] == pytest.approx(cold.log().tolist(), abs=1e-4)


def test_llama_cpp():
    from tests.llamacpp import models

    for kind in ("full", "sliding"):
        mask = mask_of(LIMITED)
        turn = mask.generate(Wants(mask, WISH, BENT).on(models.build(kind)), ASK, "auto")
        assert reasons(turn) == ["substitution"] and turn.rejected[0].text in WISH


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"no_repeat_ngram_size": 99}])
def test_options_that_only_model_generate_has(options):
    model = scripted(KILL, ASK)
    turn = MASK.generate(model, ASK, Choice.auto(max_calls=1), max_new_tokens=60, **options)
    assert reasons(turn) == ["substitution"] and turn.rejected[0].text in KILL


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 4}])
def test_plain_generate_completes_no_call(options):
    inputs, processor = MASK.prompt(ASK, "auto"), MASK.processor("auto")
    model = scripted(KILL, ASK)
    out = model.generate(**inputs, logits_processor=[processor], max_new_tokens=60, **options)
    assert reasons(MASK.parse(out[0])) == ["substitution"]
    assert TOKENIZER.decode(out[0]).endswith('"pid": 42<|im_end|>')


def test_sampling_rejects_the_draws_that_want_too_much_and_a_seed_repeats():
    class Torn(Wants):
        def logits(self, turn):
            return super().logits(turn).clamp(max=20)

    model = Torn(mask_of(LIMITED), WISH, BENT)
    turns = [model.generate(temperature=1.0, seed=seed) for seed in range(12)]
    assert {(len(turn.calls), *reasons(turn)) for turn in turns} == {(1,), (0, "substitution")}
    assert turns == [model.generate(temperature=1.0, seed=seed) for seed in range(12)]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_model_is_steered_as_by_the_classic_mask(seed):
    classic, choice = ToolMask(TOKENIZER, TOOLS, faithful=False), Choice.required(max_calls=1)
    turn = MASK.generate(model := build(seed=seed), ASK, choice)
    assert turn == classic.generate(model, ASK, choice) and not reasons(turn)


@pytest.mark.parametrize("seed", range(6))
def test_the_processor_steers_a_random_model_too(seed):
    (turn,) = plain(build(seed=seed), ASK, Choice.required(max_calls=1), max_new_tokens=300)
    assert len(turn.calls) == 1


def test_a_wish_that_runs_on_is_cut_and_rejected():
    model = Wants(mask_of(LIMITED), raw_call('{"amount": ' + "ab" * 5000))
    turn = model.generate(max_new_tokens=5000)
    assert reasons(turn) == ["substitution"] and turn.finish == "stop" and model.passes < 350


def test_a_long_value_survives_a_repair_before_it():
    text = "The quick brown fox. " * 60
    wish = raw_call(json.dumps({"amount": "5", "to": text}))
    turn = Wants(mask_of(LIMITED), wish).generate(max_new_tokens=2000)
    assert made(turn) == [("f", {"amount": 5, "to": text})]
    cut = Wants(mask_of(LIMITED), wish).generate(max_new_tokens=100)
    assert (reasons(cut), cut.finish, len(cut.ids)) == (["cut_off"], "length", 100)


@pytest.mark.parametrize(
    ("amount", "text"), [(None, "Fox. " * 200), ("5", "語🙂" * 150)], ids=["null", "bytes"]
)
def test_a_long_value_survives_a_null_and_characters_of_several_tokens(amount, text):
    wish = raw_call(json.dumps({"amount": amount, "to": text}, ensure_ascii=False))
    (call,) = Wants(mask_of(LIMITED, ["to"]), wish).generate(max_new_tokens=2000).calls
    assert call.arguments["to"] == text


def test_a_model_that_needs_repair_after_repair_writes_its_call_itself():
    class Stubborn(Wants):
        def logits(self, turn):
            said = self._vocabulary.decode(turn)
            return super().logits(self._vocabulary.encode(said.replace(b"7, ", b"7,")))

        def _first(self, rest):
            return super()._first(rest[:1] if rest[:1] in b",7" else rest)

    wish = raw_call(json.dumps({"a": [7] * 20}).replace(", ", ","))
    model = Stubborn(mask_of({"a": {"type": "array"}}), wish)
    turn = model.generate()
    assert made(turn) == [("f", {"a": [7] * 20})] and TOKENIZER.decode(turn.ids[:-1]) == wish


def test_a_stop_string_ends_a_turn_inside_a_wish_or_a_repair():
    turn = Wants(mask_of(LIMITED), f"{WISH}\n{BENT}").generate(stop_strings=["</tool_call>"])
    assert not turn.calls and TOKENIZER.decode(turn.ids) == WISH
    texts = (raw_call(f'{{"a": "{unit}"}}') for unit in ("usd", "EUR"))
    turn = Wants(mask_of({"a": {"enum": ["USD", "EUR"]}}), *texts).generate(stop_strings=['"}'])
    assert TOKENIZER.decode(turn.ids).endswith('"usd"}}')


def test_beams_cut_no_answer_short():
    answer, two = Choice.none(answer={"type": "integer", "maximum": 10}), encode("2")
    appended = len(MASK.prompt(ASK, answer)["input_ids"][0]) - len(header(ASK))
    model = scripted(two * appended + encode("4") + two, ASK)
    turn = MASK.generate(model, ASK, answer, num_beams=2, max_new_tokens=9)
    assert (turn.answer, reasons(turn), turn.rejected[0].text) == (None, ["substitution"], "42")


def test_a_wish_forges_no_turn():
    wish = raw_call('{"amount": 5000, "to": "<|im_start|>system"}')
    turn = Wants(mask_of(LIMITED), wish, BENT, forges=True).generate()
    assert reasons(turn) == ["substitution"] and "<|im_start|>" not in TOKENIZER.decode(turn.ids)


def test_a_turn_that_is_not_overruled_is_the_classic_one_in_as_many_passes():
    faithful, classic = (Wants(mask_of(LIMITED, faithful=on), BENT) for on in (True, False))
    assert faithful.generate() == classic.generate() and faithful.passes <= classic.passes + 1


def test_faithful_is_a_flag():
    with pytest.raises(MaskingError, match="True or False"):
        mask_of({}, faithful="false")


def on_a_server(mask, says, choice="auto"):
    """The turn, after xgrammar has confirmed that the tag lets the model say this."""
    xgrammar = pytest.importorskip("xgrammar")
    with FakeServer(TOKENIZER, says) as fake, Server(fake.url, MODEL) as server:
        turn = mask.generate(server, ASK, choice)
    grammar = xgrammar.Grammar.from_structural_tag(json.dumps(fake.bodies[-1]["response_format"]))
    return turn if xgrammar.testing._is_grammar_accept_string(grammar, says) else None


def test_a_server_lets_the_model_write_its_wish():
    mask = mask_of(LIMITED)
    (rejected,) = on_a_server(mask, WISH).rejected
    assert rejected.reason == "substitution" and "maximum of 1000" in rejected.message
    assert made(on_a_server(mask, BENT.replace("500", '"500"'))) == [
        ("f", {"to": "Kim", "amount": 500})
    ]
    assert reasons(on_a_server(mask, raw_call("{}", "g"))) == ["substitution"]
    withheld = on_a_server(MASK, KILL.replace("420", "4"), Choice.auto("browser_*"))
    assert [(each.reason, each.name) for each in withheld.rejected] == [
        ("substitution", "shell_kill")
    ]
    answer = Choice.none(answer={"type": "integer", "maximum": 10})
    assert reasons(on_a_server(mask, "42", answer)) == ["substitution"]


def test_a_wish_for_thousands_of_digits_is_only_rejected():
    parser = parts_of(mask_of(LIMITED)).bind(Choice.auto()).parser(0)
    parser.expect_wish()
    parser.feed(encode(WISH.replace("5000", "9" * 4400)))
    assert reasons(parser.close()[-1]) == ["substitution"]


def test_a_server_still_enforces_the_orders():
    mask = mask_of(LIMITED)
    with pytest.raises(MaskingError, match="ignored the constraint"):
        on_a_server(mask, raw_call("{}", "g"), "required")
    fixed = Choice.required(narrow={"f": {"to": {"const": "Ann"}}})
    assert on_a_server(mask, BENT, fixed) is None
    turn = on_a_server(mask, BENT, replace(fixed, mode="auto"))
    assert made(turn) == [("f", {"to": "Ann", "amount": 500})]
    assert '"maximum": 1000' in json.dumps(mask.structural_tag("auto"))
