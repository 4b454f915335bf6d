"""`mask.logprobs` against the engine's own log-probabilities, and against `mask.allowed`."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from masking import Choice, MaskingError, ToolMask
from tests import support
from tests.decoding.models import CLASSIC, TOKENIZER, ask, build, encode, header
from tests.support import ASK, DEVICES, TOOLS, call

CHOICES = [Choice.specified("browser_*"), Choice.none(), Choice.required(max_calls=1), "auto"]
HISTORIES = [ask("Go " * count) for count in (1, 9, 4, 2)]
OPEN = [*encode(call("browser_open", {"url": "a"})), TOKENIZER.eos_token_id]


@pytest.fixture(scope="module", params=DEVICES)
def sampled(request):
    """A model with more logits than tokens, its turns, and each turn's whole sequence."""
    model = build(vocab_size=len(TOKENIZER) + 24).to(request.param)
    options = {"temperature": 1, "seed": 0, "logprobs": True, "max_new_tokens": 40}
    turns = CLASSIC.generate(model, HISTORIES, CHOICES, **options)
    rows = [header(history) + turn.ids for history, turn in zip(HISTORIES, turns, strict=True)]
    return model, turns, [torch.tensor(row, device=model.device) for row in rows]


def random_logits(*shape):
    return torch.randn(*shape, len(TOKENIZER), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_the_engines_values(sampled, side):
    model, turns, rows = sampled
    ids = pad_sequence(rows, True, TOKENIZER.pad_token_id, side)
    attended = ids != TOKENIZER.pad_token_id
    positions = (attended.cumsum(1) - 1).clamp(min=0)
    logits = model(input_ids=ids, attention_mask=attended, position_ids=positions).logits
    got = CLASSIC.logprobs(logits, ids, CHOICES)
    assert got.device == ids.device
    for row, turn in zip(got.tolist(), turns, strict=True):
        expected = [token.masked for token in turn.logprobs]
        assert row == pytest.approx(expected + [0] * (len(row) - len(expected)), abs=1e-4)
        assert sum(expected) > sum(token.raw for token in turn.logprobs)
    model.zero_grad()
    got.sum().backward()
    gradients = torch.cat([weights.grad.flatten() for weights in model.parameters()])
    assert gradients.isfinite().all() and gradients.any()


def test_one_sequence_takes_all_its_logits_or_those_of_its_turn(sampled):
    model, [turn, *_], [ids, *_] = sampled
    logits, expected = model(input_ids=ids[None]).logits, [one.masked for one in turn.logprobs]
    for given in logits, logits[0], logits[0, -len(turn.ids) - 1 :]:
        got = CLASSIC.logprobs(given, ids.tolist(), CHOICES[0])
        assert got.tolist() == pytest.approx(expected, abs=1e-4)
    assert CLASSIC.logprobs(logits, ids[None], CHOICES[0]).shape == (1, len(turn.ids))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_values_and_gradients_are_those_of_the_allowed_tokens(dtype):
    ids = header(ASK) + OPEN
    logits = (30 * random_logits(len(ids))).to(dtype).requires_grad_()
    scores = logits[-len(OPEN) - 1 : -1].double().where(CLASSIC.allowed(ids, "auto"), -torch.inf)
    expected = scores.log_softmax(-1)[range(len(OPEN)), OPEN]
    got = CLASSIC.logprobs(logits, ids, "auto")
    assert got.dtype is torch.promote_types(dtype, torch.float32)
    assert got.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    [ours], [reference] = (torch.autograd.grad(one.sum(), logits) for one in (got, expected))
    torch.testing.assert_close(ours, reference, atol=1e-4, rtol=1e-2)


def test_a_turn_with_nothing_to_choose_still_has_a_gradient():
    for turn in [], OPEN[:1]:
        ids = header(ASK) + turn
        logits = random_logits(len(ids)).requires_grad_()
        got = CLASSIC.logprobs(logits, ids, "required")
        got.sum().backward()
        assert got.tolist() == [0] * len(turn) and not logits.grad.any()


def test_padding_that_is_the_end_token_is_no_part_of_a_cut_off_turn(smol):
    mask, end = ToolMask(smol, TOOLS, faithful=False), smol.eos_token_id
    assert smol.pad_token_id == end
    reply, cut = (
        encode("Hello there", smol),
        encode(call("shell_run", {"command": "ls"})[:-16], smol),
    )
    ids = torch.tensor(header(ASK, mask) + reply + [end] * 2)
    logits, attended = torch.zeros(len(ids), len(smol)), torch.arange(len(ids)) < len(ids) - 2
    assert mask.logprobs(logits, ids, "auto").count_nonzero() == len(reply) + 1
    assert mask.logprobs(logits, ids, "auto", attention_mask=attended).count_nonzero() == len(reply)
    ids = header(ASK, mask) + cut + [end] * 2
    assert not mask.logprobs(torch.zeros(len(ids), len(smol)), ids, "auto")[len(cut) :].any()


def test_what_cannot_be_scored_is_refused():
    ids = torch.tensor([header(ASK) + OPEN] * 2)
    logits, labels = random_logits(*ids.shape), ids.clone()
    labels[:, -3] = -100
    for arguments, message in [
        ((logits, ids, ["auto", Choice.specified("shell_*")]), "doesn't allow row 1.*can't follow"),
        ((logits[:, :-1], ids, "auto"), f"unshifted.*logits_to_keep={len(OPEN) + 1}"),
        ((logits[:1], ids, "auto"), "don't fit 2 row"),
        ((logits[..., :99], ids, "auto"), "cover 99 tokens"),
        ((logits, ids, ["auto"] * 3), "3 choice"),
        ((logits, labels, "auto"), "not labels"),
        ((logits, ids[:, -len(OPEN) :], "auto"), "no assistant header"),
        ((ids, logits, "auto"), "logits must be"),
        ((logits, [[1, 2], [3]], "auto"), "ids must be"),
    ]:
        with pytest.raises(MaskingError, match=message):
            CLASSIC.logprobs(*arguments)
    with pytest.raises(MaskingError, match="attention_mask"):
        CLASSIC.logprobs(logits, ids, "auto", attention_mask=torch.ones(2, 3))


def test_a_model_that_is_being_trained_writes_what_it_would_otherwise():
    model = build(attention_dropout=0.5)
    expected = CLASSIC.generate(model, HISTORIES, "required", max_new_tokens=30)
    model.activation_checkpointing_enable()
    model.train().lm_head.eval()
    assert CLASSIC.generate(model, HISTORIES, "required", max_new_tokens=30) == expected
    assert model.training and model.model.layers[0].training and not model.lm_head.training


def test_two_steps_of_grpo_train_the_masked_policy(tmp_path, monkeypatch):
    """A sample's ratio to its own policy is 1, so the loss is minus the mean advantage."""
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    from examples import grpo

    model = support.tiny_model(TOKENIZER, extra_logits=8, initializer_range=0.02)
    before = model.lm_head.weight.detach().clone()
    settings = {"max_steps": 2, "per_device_train_batch_size": 8, "max_completion_length": 100}
    trainer = grpo.trainer(model, TOKENIZER, output_dir=tmp_path, use_cpu=True, **settings)
    compute, steps = trainer.compute_loss, []

    def watched(model, inputs, **options):
        loss, written = compute(model, inputs, **options), inputs["completion_mask"]
        gains = inputs["advantages"][:, None] * written
        steps.append((loss.item(), -(gains.sum() / written.sum()).item()))
        return loss

    trainer.compute_loss = watched
    trainer.train()
    assert len(steps) == 2
    for loss, expected in steps:
        assert abs(expected) > 1e-3 and loss == pytest.approx(expected, abs=1e-5)
    # Without the mask, every token's logit would have a gradient.
    moved = (model.lm_head.weight != before).any(1)
    assert moved.any() and not moved[len(TOKENIZER) :].any() and not moved[TOKENIZER.pad_token_id]
