"""Seeds, penalties, stop strings and log-probabilities, in our own loop and handed over."""

import itertools
import warnings
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from masking import Choice, MaskingError, TextDelta
from tests.decoding.models import (
    MASK,
    TOKENIZER,
    ask,
    build,
    forbid_generate,
    guess_everywhere,
    header,
    plain,
    probabilities,
    scripted,
    shared,
)
from tests.faithful.models import Wants
from tests.support import ASK, call

HANDED_OVER = {"no_repeat_ngram_size": 999}
both_loops = pytest.mark.parametrize("way", [{}, HANDED_OVER], ids=["own", "generate"])
SAMPLE = {"do_sample": True, "temperature": 3.0, "max_new_tokens": 25}


@pytest.fixture
def only_our_loop(monkeypatch):
    forbid_generate(monkeypatch)


@both_loops
def test_a_seed_repeats_a_sample_and_leaves_torchs_state_alone(way):
    model, turns = shared(), []
    for seed in (1, 1, -(2**63)):
        state = torch.manual_seed(len(turns)).get_state()
        turns.append(MASK.generate(model, ASK, "none", seed=seed, **SAMPLE, **way))
        assert torch.equal(state, torch.get_rng_state())
    assert turns[0] == turns[1] != turns[2]


def test_a_seed_holds_whatever_is_guessed_batched_or_run_in_between(monkeypatch):
    def stream(seed):
        return MASK.stream(shared(), ASK, "required", seed=seed, **SAMPLE)

    alone = [list(stream(seed))[-1] for seed in (5, 6)]
    guess_everywhere(monkeypatch)
    mixed = zip(*itertools.zip_longest(stream(5), stream(6)), strict=True)
    assert [[*filter(None, events)][-1] for events in mixed] == alone
    batch = [ask("Hi"), ASK]
    turns = MASK.generate(shared(), batch, "required", seed=5, num_return_sequences=2, **SAMPLE)
    assert turns[2:] == alone and alone[0] != alone[1]


def test_seeded_samples_under_min_p_have_the_models_distribution(only_our_loop):
    options = {"do_sample": True, "temperature": 2, "top_k": -1, "min_p": 0.2, "seed": 0}
    turns = MASK.generate(
        shared(), ASK, "none", max_new_tokens=1, num_return_sequences=300, **options
    )
    counts = Counter(turn.ids[0] for turn in turns)
    chances = probabilities(shared(), header(ASK), [0])[0] ** 0.5
    chances *= MASK.allowed([*header(ASK), 0], "none")[0]
    kept = (chances >= 0.2 * chances.max()).nonzero()[:, 0].tolist()
    assert len(kept) > 3 and counts.keys() <= set(kept)
    expected = chances[kept] / chances[kept].sum() * len(turns)
    assert chisquare([counts[token] for token in kept], expected).pvalue > 0.001


@both_loops
@pytest.mark.parametrize(("frequency", "presence"), [(4, 0), (0, 15), (-9, 2)])
def test_penalties_count_the_turns_own_tokens(way, frequency, presence):
    messages = ask("Run `QQQQQQ`")
    model = scripted(call("shell_run", {"command": "QQQQQQ"}), messages, strength=14.0)

    def reference(ids, scores):
        for token, count in Counter(ids[0, len(header(messages)) :].tolist()).items():
            scores[0, token] -= frequency * count + presence
        return scores

    def run(**options):
        return MASK.generate(model, messages, "required", max_new_tokens=60, **options)

    turn = run(frequency_penalty=frequency, presence_penalty=presence, **way)
    assert turn == run(logits_processor=[reference]) and turn != run()


@pytest.mark.parametrize("stops", ["!", ["No", "e see"], "example.c", "\nLet", ["zzz"]])
def test_stop_strings_end_a_turn_where_transformers_does(stops, only_our_loop):
    model = scripted(f"Let me see! No.\n{call('browser_open', {'url': 'example.com'})}", ASK)
    turn = MASK.generate(model, ASK, "auto", stop_strings=stops)
    (expected,) = plain(
        model, ASK, "auto", stop_strings=stops, tokenizer=TOKENIZER, max_new_tokens=99
    )
    assert turn.ids == expected.ids and turn.finish != "length"


THOUGHT = "<think>\nEND of it\n</think>\n\n"
RUN = call("shell_run", {"command": "echo END"})


@both_loops
@pytest.mark.parametrize(
    ("written", "stop", "text", "calls"),
    [
        (f"{THOUGHT}One EN two END three\n{RUN}", "END", "One EN two ", 0),
        (f"{THOUGHT}Now EN\n{RUN}", ["END", "EN!"], "Now EN", 1),
        (f"{THOUGHT}Go.\n{RUN}", "\n", "Go.", 1),
        (f"{THOUGHT}a\n\nb", "\n\n", "a", 0),
        (f"{THOUGHT}aaab c", ["c", "aab"], "a", 0),
        (f"{THOUGHT}Zoë café!", "é", "Zoë caf", 0),
        (f"{THOUGHT}Almost E", "END", "Almost E", 0),
    ],
)
def test_stop_acts_on_the_text_alone_and_is_left_out_of_it(written, stop, text, calls, way):
    model = scripted(written, ASK)
    *events, turn = MASK.stream(model, ASK, Choice.auto(think=True), stop=stop, **way)
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == text
    assert (turn.text, turn.reasoning, len(turn.calls)) == (text, "END of it", calls)
    assert turn.finish == ("tool_calls" if calls else "stop") and not turn.rejected


@pytest.mark.parametrize("way", [{}, HANDED_OVER, {"num_beams": 2}], ids=str)
def test_logprobs_are_those_of_a_cold_pass_for_every_id(way):
    choice = Choice.specified("browser_*")
    options = {"max_new_tokens": 30, **way}
    turn = MASK.generate(shared(), ASK, choice, logprobs=True, top_logprobs=3, **options)
    without = MASK.generate(shared(), ASK, choice, **options)
    assert turn == without and without.logprobs is None
    assert [one.id for one in turn.logprobs] == turn.ids
    raw = probabilities(shared(), header(ASK), turn.ids)
    kept = raw * MASK.allowed(header(ASK) + turn.ids, choice)
    for one, before, after in zip(turn.logprobs, raw.log(), kept, strict=True):
        after = (after / after.sum()).log()
        best = [token for token in after.topk(3).indices.tolist() if after[token] > -torch.inf]
        assert [other.id for other in one.top] == best
        for each in (one, *one.top):
            assert (each.raw, each.masked) == pytest.approx(
                (float(before[each.id]), float(after[each.id])), abs=2e-3
            )
    assert turn.logprobs[0].token == "<tool_call>"


@both_loops
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 2, "min_p": 0.05, "top_p": 1, "top_k": 5.0},
        {"do_sample": True, "temperature": np.float32(2), "top_k": -1},
        {"repetition_penalty": 2, "encoder_repetition_penalty": 2},
        {"stop_strings": [], "stop": []},
    ],
    ids=str,
)
def test_numbers_may_come_as_json_or_numpy_delivers_them(options, way):
    assert MASK.generate(shared(), ASK, "required", max_new_tokens=2, **options, **way).ids


def test_a_whole_number_in_the_models_config_works_too():
    model = build()
    model.generation_config.update(do_sample=True, temperature=2)
    assert MASK.generate(model, ASK, "required", max_new_tokens=2, **HANDED_OVER).ids


@pytest.mark.parametrize("options", [{"top_k": 5}, {"seed": 0}, {"top_p": 0.5}], ids=str)
def test_a_sampling_option_without_sampling_warns_and_stays_greedy(options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))} can have no effect"):
        turn = MASK.generate(shared(), ASK, "none", max_new_tokens=5, **options)
    model = build()
    model.generation_config.top_p = 0.5
    with warnings.catch_warnings(action="error"):
        assert turn == MASK.generate(model, ASK, "none", max_new_tokens=5, temperature=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eos_token_id": "</s>"}, "a token's id"),
        ({"do_sample": True, "min_p": 1.5}, "min_p must be from 0 to 1"),
        ({"num_beams": -1}, "num_beams must be"),
        ({"stop": [""]}, "non-empty strings"),
        ({"stop_strings": 5}, "non-empty strings"),
        ({"seed": "7"}, "seed must be a whole number"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"presence_penalty": float("inf")}, "must be a number"),
        ({"logprobs": 5}, "True or False"),
        ({"top_logprobs": 2}, "logprobs=True too"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"cache_salt": b"secret"}, "a string, not a bytes"),
        ({"bad_words_ids": "no"}, "transformers refused.*bad_words_ids"),
        ({"no_repeat_ngram_size": "2"}, "transformers refused"),
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(options, message):
    with pytest.raises(MaskingError, match=message):
        MASK.generate(shared(), ASK, "required", max_new_tokens=2, **options)


def test_an_error_in_the_callers_own_processor_stays_its_own():
    def broken(ids, scores):
        raise ValueError("mine")

    with pytest.raises(ValueError, match="mine"):
        MASK.generate(shared(), ASK, "required", logits_processor=[broken])


@pytest.mark.parametrize("option", ["stop", "stop_strings"])
@pytest.mark.parametrize(("kind", "text"), [("string", '"Room 24 is free."'), ("integer", "1243")])
def test_a_stop_string_leaves_an_answer_whole(option, kind, text):
    choice = Choice.none(answer={"type": kind})
    turn = Wants(MASK, text).generate(choice, **{option: ["24"]})
    assert (turn.text, turn.finish, turn.rejected) == (text, "stop", [])
