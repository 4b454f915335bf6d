"""Ways to drive a mask through its public API."""

import random

import torch

from tests.support import ASK, tiny_model


def turn_ids(mask, tokenizer, text, end=True):
    """A prompt, and then `text` as the tokenizer splits it there."""
    prompt = mask.prompt(ASK, "auto", prefill=False)["input_ids"][0].tolist()
    # After a line break there is no start of a text for a tokenizer to put a space before.
    before, both = (tokenizer.encode(t, add_special_tokens=False) for t in ("a\n", "a\n" + text))
    written = both[len(before) :] if both[: len(before)] == before else None
    if written is None:
        written = mask._automaton.vocabulary.encode(text.encode())
    return prompt, [*written, *([tokenizer.eos_token_id] if end else [])]


def passes(mask, tokenizer, choice, text, end=True):
    """Whether the mask lets a model write `text`, and then end the turn."""
    prompt, turn = turn_ids(mask, tokenizer, text, end)
    return passes_ids(mask, choice, prompt, turn)


def passes_ids(mask, choice, prompt, turn):
    allowed = mask.allowed(prompt + turn, choice)
    return bool(allowed[torch.arange(len(turn)), turn].all())


def random_walk(mask, choice, seed, limit=2000):
    """The ids of a prompt and of a turn that an unruly model writes under the mask.

    It leans toward punctuation, ever more so, as otherwise no string would ever close.
    """
    rng, constraint = random.Random(seed), mask._bind(choice)
    automaton = constraint.automaton
    pieces, lexicon = automaton.vocabulary.pieces, automaton.envelope(True, True, False).lexicon
    ids = mask.prompt(ASK, choice, prefill=False)["input_ids"][0].tolist()
    state = constraint.start
    for step in range(limit):
        allowed = constraint.allowed(state)
        assert len(allowed), "a dead end"
        tokens = allowed.to_array(allowed.size).nonzero()[0]
        if rng.random() < 0.3 + step / 150:
            ends = [token for token in automaton.ends if token in allowed]
            few = tokens if len(tokens) < 2000 else allowed.among(lexicon.quoting | lexicon.closing)
            closing = [t for t in few if pieces[t].lstrip()[:1] in b"]}" and b"," not in pieces[t]]
            hasty = [closing, allowed.among(lexicon.quoting)]
            tokens = ends or hasty.pop(rng.random() < 0.15) or hasty.pop() or tokens
        ids.append(int(tokens[rng.randrange(len(tokens))]))
        if ids[-1] in automaton.ends:
            break
        state = constraint.step(state, ids[-1])
    return ids


def hurried(model, tokenizer, boost=25.0):
    """Make a random model fond of closing things, so that its turns end."""
    bias = torch.zeros(model.config.vocab_size)
    for text in ('"', "}", "]"):
        bias[tokenizer.convert_tokens_to_ids(text)] = boost
    bias[tokenizer.eos_token_id] = boost
    model.lm_head.register_forward_hook(lambda _, __, logits: logits + bias.to(logits))
    return model


def hurried_model(tokenizer, **options):
    return hurried(tiny_model(tokenizer, **options), tokenizer)
