"""Short conversations, and the cold run that each of their steps is compared with."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from masking import Choice, Conversation, ToolMask
from tests.decoding.models import TOKENIZER, header, shared, words
from tests.support import tool

# Two of them give heads of the same length.
NAMES = ["Q", "XX", "ZZZZ", "WWWW"]
FOCUSED = ToolMask(TOKENIZER, [tool(name) for name in NAMES], focus=True)
CALLS = [Choice.specified(name, max_calls=1) for name in NAMES]
SMALL = ToolMask(TOKENIZER, [tool(NAMES[0])])


@cache
def head(number):
    """The tokens of the system text and the tools, under `CALLS[number]`."""
    return len(Conversation(shared(), ToolMask(TOKENIZER, [tool(NAMES[number])])).ids)


def listed(number):
    """Those of its tokens that no other list's head starts with."""
    text = TOKENIZER.decode(Conversation(shared(), ToolMask(TOKENIZER, [tool(NAMES[number])])).ids)
    return len(TOKENIZER.encode(text[text.index(f'"{NAMES[number]}"') + 1 :]))


def say(conversation, text):
    """Add a user's message, and give the number of its tokens."""
    before = len(conversation.ids)
    conversation.add_user(text)
    return len(conversation.ids) - before


def started(model, mask=FOCUSED, text="Go.", **settings):
    conversation = Conversation(model, mask, **settings)
    conversation.add_user(text)
    return conversation


def step(conversation, choice="none", result="ok", **options):
    """A turn with its log-probabilities. Its calls get this result."""
    usual = {"max_new_tokens": 3 if choice == "none" else 30, "logprobs": True, "top_logprobs": 5}
    turn = conversation.step(choice, **usual | options)
    for call in turn.calls:
        conversation.observe(call, result)
    return turn


def reopened(conversation, model, mask=FOCUSED, **settings):
    """The same ids, with no cache but what `model` itself keeps."""
    with TemporaryDirectory() as folder:
        conversation.save(Path(folder) / "saved.json")
        return Conversation.load(Path(folder) / "saved.json", model, mask, **settings)


def cold(conversation, model, choice="none", mask=FOCUSED, **options):
    """The conversation's next turn, from an empty cache."""
    turn = step(reopened(conversation, model, mask), choice, **options)
    assert not turn.usage.cached_tokens
    return turn


def numbers(turn):
    return [one.raw for token in turn.logprobs or () for one in token.top]


def same(turn, expected):
    return (
        turn == expected
        and numbers(turn) == pytest.approx(numbers(expected), abs=2e-3)
        and turn.masked_mass == pytest.approx(expected.masked_mass, abs=1e-4)
    )


def computed(turn):
    return turn.usage.prompt_tokens - turn.usage.cached_tokens


def splices(model):
    """Whether a change of tools keeps the history's cache."""
    conversation = started(model)
    step(conversation, CALLS[0], words(0, 30))
    step(conversation, max_new_tokens=1)
    return step(conversation, CALLS[1], max_new_tokens=1).usage.spliced


def opening_with(seed, count=50):
    """Messages that share only the first few tokens with those of another seed."""
    return [{"role": "system", "content": words(seed, count)}, {"role": "user", "content": "Go."}]


WHOLE = len(header(opening_with(0), SMALL)) - 1
"""What a hit is worth in `cached`. A prompt's last token is always fed, for its logits."""


def cached(model, seed=0, count=50, **options):
    turn = SMALL.generate(model, opening_with(seed, count), "none", max_new_tokens=3, **options)
    return turn.usage.cached_tokens
