import pytest
import torch
from transformers import MistralConfig, MistralForCausalLM

from benchmarks.hallucination.batching import decode
from tests.support import tiny_model, tokenizer


class Recorder:
    """Greedy, but for one step at which it takes the second-best token, as a mask might."""

    def __init__(self, prompt, length, swerve):
        self.prompt, self.length, self.swerve = prompt, length, swerve
        self.ids, self.logits = [], []

    def advance(self, logits):
        self.ids.append(int(logits.topk(2).indices[int(len(self.ids) == self.swerve)]))
        self.logits.append(logits)
        return self.ids[-1] if len(self.ids) < self.length else None


def sliding_model():
    settings = tiny_model(tokenizer("bytes"), num_key_value_heads=1).config.to_diff_dict()
    del settings["model_type"]
    return MistralForCausalLM(MistralConfig(**settings, sliding_window=8)).eval()


def grouped_model():
    return tiny_model(tokenizer("bytes"), num_attention_heads=4, num_key_value_heads=2)


@pytest.mark.parametrize("make_model", [grouped_model, sliding_model])
def test_every_decoder_sees_the_logits_of_a_plain_forward_pass(make_model):
    model = make_model()
    # Two catalogs, together larger than the pool's first size, and jobs that end at other times.
    catalogs = [[(7 * i + start) % 300 for i in range(1100)] for start in (0, 1)]
    jobs = [
        (n, [Recorder([*catalogs[n // 3], n % 2, arm // 2], 3 + n % 4, arm) for arm in range(3)])
        for n in range(6)
    ]
    assert sorted(decode(model, jobs, width=3)) == list(range(6))
    for decoder in (decoder for _, decoders in jobs for decoder in decoders):
        ids = torch.tensor([decoder.prompt + decoder.ids[:-1]])
        with torch.no_grad():
            expected = model(ids, logits_to_keep=decoder.length).logits[0]
        torch.testing.assert_close(torch.stack(decoder.logits), expected, atol=2e-3, rtol=0)


def test_shared_tokens_are_computed_once():
    model, fed = grouped_model(), []
    model.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    catalog = list(range(50))
    jobs = [(n, [Recorder([*catalog, n], 6, swerve) for swerve in (2, 9, 9)]) for n in range(4)]
    list(decode(model, jobs, width=1))
    # Each job: its last prompt token, two tokens in common, and then three on each of two paths.
    assert sum(fed) == 50 + 4 * (1 + 2 + 2 * 3)
