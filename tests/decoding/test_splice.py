"""Swapping the head of a cache, against a cold run of the same prompt."""

import random

import pytest
import torch

from masking import Local
from masking.backends.session import Request
from masking.turn import Progress
from tests.decoding.models import MASK, TOKENIZER, build, fed, watching
from tests.support import DEVICES

ROPE = {"rope_theta": 1e4, "original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


def words(seed, count):
    return random.Random(seed).choices(range(20, 200), k=count)


HEADS = [words(f"head {n}", length) for n, length in enumerate((30, 45, 45, 70))]
HEADER = TOKENIZER.encode("<|im_start|>assistant\n")  # The processor looks for it.


def step(session, head, history, reread=range(0), *, focus=True, system=None, **options):
    """A short turn with its log-probabilities. `reread` counts from the start of the history."""
    span = range(len(head) + reread.start, len(head) + reread.stop)
    where = {"head": len(head), "reread": span, "system": system} if focus else {}
    request = Request([*head, *history], MASK._bind("none"), **where)
    *_, turn = session.stream(request, max_new_tokens=3, logprobs=True, top_logprobs=5, **options)
    return turn


def numbers(turn):
    return [one.raw for token in turn.logprobs for one in token.top]


def is_fresh(turn, model, head, history, **options):
    cold = step(MASK._session(model, None), head, history, focus=False, **options)
    return turn == cold and numbers(turn) == pytest.approx(numbers(cold), abs=2e-3)


def computed(turn):
    return turn.usage.prompt_tokens - turn.usage.cached_tokens


def start(model):
    session = MASK._session(model, "key")
    _ = session.splices  # Its passes are not a turn's.
    return session


@pytest.mark.parametrize(
    ("kind", "layers", "splices"),
    [("full", 1, True), ("sliding", 1, True), ("hybrid", 2, False), ("gpt2", 2, False)],
)
@pytest.mark.parametrize("store", [False, True])
def test_any_run_of_changes_forks_and_compactions_gives_the_fresh_logits(
    kind, layers, splices, store
):
    """With one layer, keys and values don't depend on the head, so the splice has to be exact."""
    model, dice = build(kind, num_hidden_layers=layers), random.Random(store)
    runs = [(start(Local(model) if store else model), HEADS[0], words(0, 150), range(130, 150))]
    spliced = 0
    for number in range(25):
        session, head, history, request = runs.pop(dice.randrange(len(runs)))
        action = dice.choice(["change", "change", "ask", "result", "fork", "compact"])
        if action == "change":
            head = dice.choice(HEADS)
        elif action == "fork":
            runs.append((session, head, history, request))
            history = history[: dice.randint(len(history) // 2, len(history))]
            session, request = (
                session.fork(head + history, "key", len(head)),
                range(5, 25),
            )
        elif action == "compact":
            at = dice.randrange(len(history))
            history = history[:at] + words(number, 2) + history[at + 2 :]
        if action == "ask":
            request = range(len(history), len(history) + 12)
        history = history + words(number, 12)
        turn = step(session, head, history, request)
        assert is_fresh(turn, model, head, history), (number, action)
        spliced += turn.usage.spliced
        runs.append((session, head, history + turn.ids, request))
    assert session.splices == splices and (spliced > 5 if splices else not spliced)


@pytest.mark.parametrize("device", DEVICES)
def test_a_deeper_model_is_exact_until_its_first_change_and_reads_the_request_again(device):
    model = build().to(device)
    session, history, request = start(model), words(0, 200), range(150, 170)
    for length in (100, 180):
        turn = step(session, HEADS[0], history[:length])
        assert is_fresh(turn, model, HEADS[0], history[:length]) and not turn.usage.spliced
    twin = session.fork(HEADS[0] + history[:180], "key", len(HEADS[0]))
    with watching(model) as passes:
        turn = step(session, HEADS[1], history, request)
    assert turn.usage.spliced and not is_fresh(turn, model, HEADS[1], history)
    assert computed(turn) == len(HEADS[1]) + len(request) + 20
    assert fed(passes) == computed(turn) + len(turn.ids) - 1
    assert numbers(turn) != pytest.approx(numbers(step(twin, HEADS[1], history)), abs=2e-3)


def test_the_request_is_read_again_in_its_place():
    """With two layers and the whole history read again, only a short rest can be kept."""
    model, history = build(), words(0, 120)
    session = start(model)
    step(session, HEADS[0], history[:100])
    turn = step(session, HEADS[3], history, range(95))
    assert is_fresh(turn, model, HEADS[3], history) and not turn.usage.spliced


def test_a_change_costs_a_head_once_and_never_the_history():
    session, history, costs = start(build()), words(0, 300), []
    for number in range(12):
        request = range(len(history) - 30, len(history) - 20)
        history += words(number, 25)
        costs.append(computed(step(session, HEADS[number % 3], history, request)))
    assert costs == [30 + 325, 45 + 35, 45 + 35, *[35] * 9]
    history += words("more", 25)
    assert computed(step(session, HEADS[2], history, request)) == 25


def test_a_long_message_is_read_again_only_at_its_ends():
    model, history = build(num_hidden_layers=1), words(0, 1500)
    session = start(model)
    step(session, HEADS[0], history[:1490])
    turn = step(session, HEADS[1], history, range(10, 1400))
    assert computed(turn) == len(HEADS[1]) + 512 + 10
    assert is_fresh(turn, model, HEADS[1], history)


def test_a_fork_reads_an_earlier_request_again_though_its_head_is_the_same():
    session, history = start(build()), words(0, 200)
    step(session, HEADS[0], history[:190])
    step(session, HEADS[1], history, range(150, 170))
    fork = session.fork(HEADS[1] + history[:100], "key", len(HEADS[1]))
    assert computed(step(fork, HEADS[1], history[:110], range(50, 70))) == 20 + 10
    assert computed(step(fork, HEADS[1], history[:120], range(50, 70))) == 10


@pytest.mark.parametrize(("kind", "options"), [("hybrid", {}), ("full", {"num_beams": 2})], ids=str)
def test_the_fallback_keeps_an_exact_cache_for_each_list(kind, options):
    model = build(kind)
    session, history, costs = start(model), words(0, 100), []
    for number in range(6):
        history += words(number, 20 - len(HEADER)) + HEADER
        turn = step(session, HEADS[number % 2], history, range(90, 100), **options)
        assert is_fresh(turn, model, HEADS[number % 2], history, **options)
        costs.append(computed(turn))
    assert costs[:2] == [30 + 120, 45 + 140] and max(costs[2:]) <= 41


def test_a_step_that_is_handed_over_leaves_the_spliced_cache_for_the_next():
    session, history = start(build()), words(0, 200)
    step(session, HEADS[0], history[:150])
    assert not step(session, HEADS[1], history[:170] + HEADER, num_beams=2).usage.spliced
    assert computed(step(session, HEADS[1], history)) == len(HEADS[1]) + 50


@pytest.mark.parametrize("passes_before", range(3))
def test_an_interrupt_during_a_change_loses_no_history(passes_before):
    model, history = build(num_hidden_layers=1), words(0, 200)
    session = start(model)
    step(session, HEADS[0], history[:180])

    def interrupt(*_):
        if len(passes) > passes_before:
            raise KeyboardInterrupt

    hook = model.model.norm.register_forward_pre_hook(interrupt)
    with watching(model) as passes, hook, pytest.raises(KeyboardInterrupt):
        step(session, HEADS[1], history, range(150, 170))
    turn = step(session, HEADS[1], history, range(150, 170))
    assert is_fresh(turn, model, HEADS[1], history) and computed(turn) <= 45 + 20 + 20


def test_a_long_head_is_read_in_short_passes():
    model, head = build(), words("long", 600)
    request = Request([*head, *words(0, 20)], MASK._bind("none"), head=len(head))
    work = start(model).work(request, max_new_tokens=1)
    assert [event.done for event in work if isinstance(event, Progress)][:3] == [256, 512, 600]


def rope(rope_type, **more):
    return {"rope_parameters": {"rope_type": rope_type, **ROPE, **more}}


@pytest.mark.parametrize("spread", [0.02, 0.5])
@pytest.mark.parametrize(
    ("family", "config", "sound"),
    [
        ("llama", {}, True),
        ("llama", {"max_position_embeddings": 131072}, True),
        ("llama", rope("yarn", factor=32.0), True),
        ("qwen3", {"head_dim": 8}, True),
        ("granite", {}, True),
        ("smollm3", {"no_rope_layer_interval": 2}, True),
        ("gemma3_text", {"head_dim": 8, "sliding_window": 8, "sliding_window_pattern": 2}, True),
        ("llama", rope("dynamic", factor=2.0), False),
        ("phi3", rope("longrope", **FACTORS), False),
        ("ministral3", {"head_dim": 8}, False),
        ("gpt2", {}, False),
        ("gptj", {"rotary_dim": 4}, False),
        ("bloom", {}, False),
        ("hybrid", {}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_soundness_is_found_out_by_running_the_model(family, config, sound, spread):
    assert start(build(family, initializer_range=spread, **config)).splices == sound


def test_the_check_goes_by_no_name_allows_for_half_precision_and_runs_once():
    def scale_by_position(_, __, inputs, output):
        return output[0] * (1 + (inputs["position_ids"][..., None] > 9000) * 0.3), output[1]

    odd = build()
    odd.model.layers[0].self_attn.register_forward_hook(scale_by_position, with_kwargs=True)
    assert not start(odd).splices
    model = build(initializer_range=0.1).to(torch.bfloat16)
    with watching(model) as passes:
        assert start(model).splices and start(Local(model)).splices
    assert fed(passes) == 4 * 16
