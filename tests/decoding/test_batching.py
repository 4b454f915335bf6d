"""Continuous batching: any number of prompts and threads, in bounded memory."""

import gc

import pytest

from masking import Local, MaskingError
from masking.engine.core import Request
from tests.decoding.models import KINDS, MASK, ask, build, header, shared, watching, words
from tests.decoding.talk import CALLS, FOCUSED, computed, head


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [1, 3])
def test_later_waves_compute_no_list_again(kind, size):
    model, options = shared(kind), {"max_new_tokens": 2}
    batch, choices = [ask(words(n, 20)) for n in range(10)], [CALLS[0], CALLS[1]] * 5
    with watching(model) as passes:
        turns = FOCUSED.generate(model, batch, choices, batch_size=size, **options)
    assert max(rows for rows, _ in passes) == size
    assert sum(map(computed, turns)) < head(0) + head(1) + 10 * 50
    alone = [FOCUSED.generate(model, *one, **options) for one in zip(batch, choices, strict=True)]
    assert turns == alone


def test_a_seed_gives_the_same_copies_at_any_batch_size():
    batch = [ask(words(n, 9)) for n in (2, 0, 1)]
    options = {"max_new_tokens": 6, "temperature": 2.0, "seed": 5, "num_return_sequences": 2}
    alone = [turn for one in batch for turn in MASK.generate(shared(), one, "none", **options)]
    for size in (1, 3, None):
        assert MASK.generate(shared(), batch, "none", batch_size=size, **options) == alone


def test_only_the_next_requests_of_a_batch_exist():
    def requests():
        return sum(type(thing) is Request for thing in gc.get_objects())

    def note(*_):
        if len(passes) == 8:
            alive.append(requests())

    model, batch, alive = build(), [ask(words(n, 4)) for n in range(40)], []
    before = requests()
    with watching(model) as passes, model.register_forward_hook(note):
        MASK.generate(model, batch, "none", max_new_tokens=1, batch_size=2)
    assert alive[0] - before < 8


def test_a_last_prompt_that_is_too_long_is_refused_before_any_pass():
    model = build(max_position_embeddings=len(header(ask("A"))) + 40)
    with watching(model) as passes, pytest.raises(MaskingError, match="window"):
        MASK.generate(Local(model), [*[ask("A")] * 9, ask("Z" * 99)], "none", batch_size=2)
    assert not passes


@pytest.mark.parametrize("size", [0, -1, 2.5, "8", True])
def test_a_batch_size_is_a_count(size):
    with pytest.raises(MaskingError, match="batch_size must be a whole number, 1 or more"):
        MASK.generate(shared(), [ask("A")], "none", batch_size=size)
