"""Tiny models of each kind of cache, ways to watch and script them, and slow references."""

import math
import random
from contextlib import contextmanager
from functools import cache
from string import ascii_uppercase
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationMixin

from masking import ToolMask
from masking.engine.draft.cost import PassCost
from tests.drive import hurried
from tests.support import TOOLS, tokenizer

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
_KINDS = {
    "full": ("llama", {}),
    "sliding": ("mistral", {"sliding_window": 24}),
    "hybrid": (
        "granitemoehybrid",
        {
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 0,
            "shared_intermediate_size": 32,
            **_MAMBA,
        },
    ),
    "mamba1": ("mamba", {"num_hidden_layers": 1}),
    "mamba1_hybrid": ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}),
}
KINDS = ("full", "sliding", "hybrid")
TOKENIZER = tokenizer("bytes")
MASK = ToolMask(TOKENIZER, TOOLS)
CLASSIC = ToolMask(TOKENIZER, TOOLS, faithful=False)
LONGEST_PASS = 2048
_GENERATE = GenerationMixin.generate


def build(kind="full", tok=TOKENIZER, seed=0, **config):
    """A random model whose turns tend to end. `kind` is one of ours, or a model type."""
    torch.manual_seed(seed)
    family, particular = _KINDS.get(kind, (kind, {}))
    settings = {
        "vocab_size": len(tok),
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16384,
        "initializer_range": 0.5,
        "bos_token_id": None,
        "eos_token_id": tok.eos_token_id,
        "pad_token_id": tok.pad_token_id,
    }
    config = AutoConfig.for_model(family, **settings | particular | config)
    return hurried(AutoModelForCausalLM.from_config(config).eval(), tok, boost=3.0)


shared = cache(build)


def ask(text):
    return [{"role": "user", "content": text}]


def words(seed, count):
    """Random text of `count` tokens."""
    return "".join(random.Random(seed).choices(ascii_uppercase, k=count))


def encode(text, tok=TOKENIZER):
    """`text` as the tokenizer splits it in mid-sequence, with no space put before it."""
    return tok.encode(tok.eos_token + text, add_special_tokens=False)[1:]


def forbid_generate(monkeypatch):
    """Fail the test if anything but `plain` runs `model.generate`."""

    def refuse(*_, **__):
        raise AssertionError("The turn was handed to model.generate.")

    monkeypatch.setattr(GenerationMixin, "generate", refuse)


def plain(model, messages, choice, mask=MASK, prefill=True, **options):
    """The turns that `model.generate` and the processor give."""
    inputs = mask.prompt(messages, choice, prefill=prefill).to(model.device)
    with patch.object(GenerationMixin, "generate", _GENERATE):
        output = model.generate(**inputs, logits_processor=[mask.processor(choice)], **options)
    choices = choice if isinstance(choice, list) else [choice] * len(output)
    return [mask.parse(row, one) for row, one in zip(output, choices, strict=True)]


def header(messages, mask=MASK):
    """A prompt's ids through the assistant header."""
    return mask.prompt(messages, "auto", prefill=False)["input_ids"][0].tolist()


@torch.no_grad()
def probabilities(model, prompt, turn):
    """The model's raw distribution at each position of the turn, from one cold pass."""
    ids = torch.tensor([prompt + turn], device=model.device)
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(turn) + 1).logits
    return logits[0, :-1].double().softmax(-1).cpu()


def reference_mass(model, prompt, turn, choice, mask=MASK, tok=TOKENIZER):
    """The masked mass by its definition, with the names found in the turn's text."""
    raw = probabilities(model, prompt, turn)
    kept = (raw * mask.allowed(prompt + turn, choice)).sum(-1).tolist()
    ends = [len(tok.decode(turn[: i + 1])) for i in range(len(turn))]
    text, masses, at = tok.decode(turn), [0.0], 0
    while (at := text.find('\n{"name": "', at)) >= 0:
        at += len('\n{"name": "')
        quote = (text + '"').index('"', at)
        spans = zip(kept, [0, *ends], ends, strict=False)
        masses.append(1 - math.prod(p for p, start, end in spans if end > at and start <= quote))
    return max(masses)


@contextmanager
def watching(model):
    """The shape of the ids in each forward pass."""
    shapes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape)):
        yield shapes


def guess_everywhere(monkeypatch):
    """Have every guess fed, however unlikely it is."""
    monkeypatch.setattr(PassCost, "min_likelihood", lambda *_, **__: 1e-9)


def fed(shapes):
    return sum(shape.numel() for shape in shapes)


def scripted(text, messages, strength=60.0, kind="full", mask=MASK, tok=TOKENIZER, **config):
    """A model that leans toward answering `messages` with `text`, or ids, position by position."""
    script = [*(encode(text, tok) if isinstance(text, str) else text), tok.eos_token_id]
    first = len(header(messages, mask)) - 1
    model = build(kind, tok, **config)

    def lean(_, __, inputs, output):
        logits = output.logits
        positions = inputs.get("position_ids", torch.arange(inputs["input_ids"].shape[1])[None])
        at = (positions[:, -logits.shape[1] :, None] - first).expand(len(logits), -1, -1)
        tokens = torch.tensor(script)[at.clamp(0, len(script) - 1)]
        logits.scatter_add_(2, tokens, torch.full(tokens.shape, strength))

    model.register_forward_hook(lean, with_kwargs=True)
    return model
