"""Drafts and wishes on a cache that can't be cropped, in transformers and in llama.cpp."""

import random
from importlib import import_module

import pytest
import torch

from masking import Local
from masking.engine.core import CacheKey
from masking.engine.runner import Chunk
from tests.decoding import models
from tests.decoding.models import KINDS, MASK, TOKENIZER, ask, guess_everywhere, header, words
from tests.faithful.models import Wants, made
from tests.support import ASK, DEVICES, call

each_kind = pytest.mark.parametrize("kind", ["sliding", "hybrid"])
each_runtime = pytest.mark.parametrize("runtime", [*DEVICES, "llamacpp"])
# The first draft is wrong in the name, and a later one in the value.
SCROLL = call("browser_scroll", {"direction": "down"})
REPAIRED = call("shell_kill", {"pid": "4"})


def backend(runtime, kind):
    """`runtime` is llama.cpp, or a device of transformers."""
    if runtime in DEVICES:
        return Local(models.build(kind).to(runtime))
    return import_module("tests.llamacpp.models").build(kind, cache_bytes=2**24)


def assert_fresh(runner, cache, logits):
    expected = runner.score(runner.new_cache(), cache.ids, len(logits))
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)


@each_runtime
@each_kind
@pytest.mark.parametrize("rows", [1, 6])
def test_what_is_undone_leaves_no_trace(runtime, kind, rows):
    """Six rows are more than llama.cpp's context holds, and a pass may be wider than the window."""
    runner, rng = backend(runtime, kind).runner, random.Random(0)
    caches = [runner.new_cache() for _ in range(rows)]
    for cache in caches:
        runner.score(cache, rng.choices(range(200), k=rng.randint(5, 40)))
    for width in (9, 1, 30, 5, 12, 3):
        starts = [len(cache) for cache in caches]
        for cache in caches:
            cache.commit(undoable=True)
        chunks = [Chunk(cache, rng.choices(range(200), k=width), 1) for cache in caches]
        logits = runner.forward(chunks)[-1]
        whole = caches[-1].fork()
        for cache, start in zip(caches, starts, strict=True):
            cache.crop(length := start + rng.randint(width // 2, width))
            assert len(cache) == length if kind == "sliding" and rows == 1 else len(cache) >= start
        assert_fresh(runner, whole, logits)
    for cache in (*caches, whole):
        assert_fresh(runner, cache, runner.score(cache, [1, 2], 2))


@each_runtime
@each_kind
@pytest.mark.parametrize("text", [SCROLL, REPAIRED], ids=["drafted", "repaired"])
def test_a_call_takes_the_passes_that_it_takes_with_full_attention(
    runtime, kind, text, monkeypatch
):
    guess_everywhere(monkeypatch)
    turns, passes = [], []
    for one in ("full", kind):
        model, widths = Wants(MASK, text).on(backend(runtime, one)), []
        MASK.generate(model, ASK, "auto", max_new_tokens=1)
        model.runner.forward = _noting(model.runner.forward, widths)
        turns.append(MASK.generate(model, ASK, "auto"))
        passes.append(len(widths))
    assert turns[0] == turns[1] and made(turns[0])
    assert passes[1] <= 1.2 * passes[0] < len(turns[0].ids)
    assert max(widths) < 100 < len(header(ASK))  # Nothing goes back to the prompt.
    cache = model.prefixes.match([*header(ASK), *turns[1].ids], CacheKey()).cache
    assert len(cache) >= len(header(ASK)) - 1
    del model.runner.forward  # Its own logits again.
    assert_fresh(model.runner, cache, model.runner.score(cache, [1, 2], 2))


@each_runtime
@pytest.mark.parametrize("kind", KINDS)
def test_a_wish_that_copies_the_request_is_drafted(runtime, kind):
    """The copy departs from the request halfway, so one draft is wrong."""
    said = ask(f"Kill {words(0, 80)}")
    wish = call("shell_kill", {"pid": words(0, 80)[:50] + words(1, 10)})
    model = (wants := Wants(MASK, wish, messages=said)).on(backend(runtime, kind))
    turn = MASK.generate(model, said, "auto", seed=0, do_sample=True)
    assert TOKENIZER.decode(turn.ids[:-1]) == wish and turn.rejected
    assert wants.passes < len(turn.ids) - 30
    cache = model.prefixes.match([*header(said), *turn.ids], CacheKey()).cache
    assert len(cache) == len(header(said)) + len(turn.ids) - 1
    del model.runner.forward
    assert_fresh(model.runner, cache, model.runner.score(cache, [1, 2], 2))


def _noting(forward, widths):
    def noted(chunks):
        widths.append(len(chunks[0].ids))
        return forward(chunks)

    return noted


def test_a_window_keeps_no_more_than_its_own_tokens_in_the_count():
    runner = backend("llamacpp", "sliding").runner
    cache = runner.new_cache()
    runner.score(cache, [7] * 300)
    assert cache.nbytes == pytest.approx(len(cache.dump()["state"]), rel=0.01)
