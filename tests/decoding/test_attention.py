"""The shortcuts in attention give the logits of transformers' own."""

import pytest
import torch

from masking import Local
from masking.backends.transformers import attention
from masking.engine.runner import Chunk
from tests.decoding.models import build


@pytest.mark.parametrize("largest_mask", [0, 2**25])
@pytest.mark.parametrize("kind", ["full", "sliding", "hybrid"])
def test_chunks_on_top_of_caches(kind, largest_mask, monkeypatch):
    monkeypatch.setattr(attention, "_LARGEST_MASK", largest_mask)
    model = build(kind, num_attention_heads=4)
    runner, rows = Local(model).runner, [list(range(n, 70)) for n in (0, 9)]
    caches = [runner.new_cache() for _ in rows]
    for cache, ids in zip(caches, rows, strict=True):
        runner.score(cache, ids[:20])
        runner.score(cache, ids[20:-8])
    chunks = [Chunk(cache, ids[-8:], 3) for cache, ids in zip(caches, rows, strict=True)]
    for logits, ids in zip(runner.forward(chunks), rows, strict=True):
        expected = model(input_ids=torch.tensor([ids])).logits[0, -3:]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
