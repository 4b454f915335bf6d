"""The shortcuts in attention give the logits of transformers' own."""

import pytest
import torch
from transformers import AttentionInterface

from masking import Local
from masking.backends.transformers import attention
from masking.engine.runner import Chunk
from tests.decoding.models import MASK, ask, build


@pytest.mark.parametrize("largest_mask", [0, 2**25])
@pytest.mark.parametrize("kind", ["full", "sliding", "hybrid"])
def test_chunks_on_top_of_caches(kind, largest_mask, monkeypatch):
    monkeypatch.setattr(attention, "_LARGEST_MASK", largest_mask)
    model = build(kind, num_attention_heads=4)
    runner, rows = Local(model).runner, [list(range(n, 70)) for n in (0, 9)]
    caches = [runner.new_cache() for _ in rows]
    for cache, ids in zip(caches, rows, strict=True):
        runner.score(cache, ids[:20])
        runner.score(cache, ids[20:-9])
        runner.score(cache, ids[-9:-8])
    chunks = [Chunk(cache, ids[-8:], 3) for cache, ids in zip(caches, rows, strict=True)]
    for logits, ids in zip(runner.forward(chunks), rows, strict=True):
        expected = model(input_ids=torch.tensor([ids])).logits[0, -3:]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 8, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in ("full", "sliding", "diffllama")),
        ("deepseek_v3", LATENT),  # It and diffllama change what the cache gives before attention.
    ],
)
@pytest.mark.parametrize("ragged_from", [0, 35])  # Shorter pasts are padded, as all are on a GPU.
def test_rows_that_join_leave_and_advance_unevenly(kind, config, ragged_from, monkeypatch):
    monkeypatch.setattr("masking.backends.transformers.runner._LONG_PAST", ragged_from)
    model = build(kind, **config)
    runner, rows = Local(model).runner, [list(range(n, n + 70)) for n in (0, 9, 30)]
    caches = [runner.new_cache() for _ in rows]
    expected = model(input_ids=torch.tensor(rows)).logits
    for widths in [(30, 20, 0), (1, 1, 1), (1, 1, 1), (2, 5, 3), (1, 1, 1), (0, 4, 4), (3, 0, 0)]:
        fed = [(row, len(caches[row]), n) for row, n in enumerate(widths) if n]
        chunks = [Chunk(caches[row], rows[row][at : at + n], n) for row, at, n in fed]
        for logits, (row, at, n) in zip(runner.forward(chunks), fed, strict=True):
            torch.testing.assert_close(logits, expected[row, at : at + n], atol=2e-3, rtol=0)
        caches[1].crop(len(caches[1]) - (widths[1] > 1) * caches[1].croppable)


def test_long_rows_of_a_model_whose_last_layers_share_keys(monkeypatch):
    monkeypatch.setattr("masking.backends.transformers.runner._LONG_PAST", 0)
    model = build(
        "gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=12,
        vocab_size_per_layer_input=1000,
        **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 8),
    )
    runner, rows = Local(model).runner, [list(range(n, 40)) for n in (0, 5, 9)]
    chunks = []
    for ids, width, keep in zip(rows, (8, 6, 2), (1, 1, 0), strict=True):
        runner.score(cache := runner.new_cache(), ids[:-width])
        chunks.append(Chunk(cache, ids[-width:], keep))
    for logits, ids in zip(runner.forward(chunks)[:2], rows, strict=False):
        expected = model(input_ids=torch.tensor([ids])).logits[0, -1:]
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_a_programs_own_attention_gets_plain_arguments(monkeypatch):
    def own(module, query, key, value, mask, **keywords):
        seen.append((type(key), "shortcuts" in keywords))
        return usual(module, query, key, value, mask, **keywords)

    local, seen, usual = Local(build()), [], AttentionInterface()["sdpa"]
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", own)
    MASK.generate(local, [ask("A"), ask("BB")], "none", max_new_tokens=2)
    assert set(seen) == {(torch.Tensor, False)}
