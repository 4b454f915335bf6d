"""Tiny GGUF models, a way to watch them, and a slow reference that shares no code with the loop."""

from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import pytest
import torch

from masking import LlamaCpp
from tests.decoding.models import MASK, TOKENIZER
from tests.llamacpp.files import file_of

llama_cpp = pytest.importorskip("llama_cpp")

ROUNDING = 0.03  # Of a log-probability: llama.cpp keeps keys and values in half precision.


def build(kind="full", seed=0, **keywords):
    """Without `cache_bytes` it keeps nothing between calls, like a bare transformers model."""
    return LlamaCpp(file_of(kind, seed), **{"window": 2048, "cache_bytes": 0} | keywords)


shared = cache(build)


@contextmanager
def watching(_=None, after=lambda: None):
    """The shape of the ids in each call of llama.cpp, which `after` follows."""
    shapes, decode = [], llama_cpp.llama_decode

    def counted(context, batch):
        result = decode(context, batch)
        if not result:
            shapes.append(torch.Size([1, batch.n_tokens]))
            after()
        return result

    with patch.object(llama_cpp, "llama_decode", counted):
        yield shapes


@cache
def _library_model(kind, seed):
    path = str(file_of(kind, seed))
    return llama_cpp.Llama(path, n_ctx=2048, n_threads=1, n_threads_batch=1, logits_all=True)


def next_logits(ids, kind="full", seed=0):
    """By llama-cpp-python's own class, which goes on from what it holds if `ids` does."""
    model = _library_model(kind, seed)
    if (
        model.n_tokens >= len(ids)
        or list(model.input_ids[: model.n_tokens]) != ids[: model.n_tokens]
    ):
        model.reset()
    model.eval(ids[model.n_tokens :])
    return torch.from_numpy(model.scores[len(ids) - 1].copy())


def one_at_a_time(messages, choice, limit, kind="full", seed=0):
    """The greedy turn, from a pass for each token."""
    ids, processor = MASK.prompt(messages, choice)["input_ids"][0].tolist(), MASK.processor(choice)
    for _ in range(limit):
        scores = processor(torch.tensor([ids]), next_logits(ids, kind, seed)[None])
        ids.append(int(scores.argmax()))
        if ids[-1] == TOKENIZER.eos_token_id:
            break
    return MASK.parse(ids, choice)
