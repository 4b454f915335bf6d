"""Ways to drive a mask through its public API."""

import json
import random
import re

import torch

from masking.constraint.tokens import token_tables
from tests.support import ASK, tiny_model


def turn_ids(mask, tokenizer, text, end=True):
    """A prompt, and then `text` as the tokenizer splits it there."""
    prompt = mask.prompt(ASK, "auto", prefill=False)["input_ids"][0].tolist()
    # After an added token, there is no start of a text for the tokenizer to put a space before.
    written = tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False)[1:]
    vocabulary = mask._vocabulary
    if not vocabulary.control.isdisjoint(written):
        written = vocabulary.encode(vocabulary.as_tokenized(text).encode())
    return prompt, [*written, *([tokenizer.eos_token_id] if end else [])]


def passes(mask, tokenizer, choice, text, end=True):
    """Whether the mask lets a model write `text`, and then end the turn."""
    prompt, turn = turn_ids(mask, tokenizer, text, end)
    return passes_ids(mask, choice, prompt, turn)


def passes_ids(mask, choice, prompt, turn):
    allowed = mask.allowed(prompt + turn, choice)
    return bool(allowed[torch.arange(len(turn)), turn].all())


def random_walk(mask, choice, seed, limit=2000):
    """The ids of a prompt and of a turn that an unruly model writes under the mask."""
    rng, constraint = random.Random(seed), mask._bind(choice)
    ids = mask.prompt(ASK, choice, prefill=False)["input_ids"][0].tolist()
    state, planned = constraint.start, []
    for step in range(limit):
        allowed = constraint.allowed(state)
        assert len(allowed), "a dead end"
        planned = planned or _plan(constraint, state, rng)
        if planned and planned[0] in allowed:
            tokens = [planned.pop(0)]
        else:
            planned, hasty = [], rng.random() < 0.3 + step / 150
            tokens = hasty and _closers(constraint, state, allowed, rng)
            tokens = tokens or allowed.to_array(allowed.size).nonzero()[0]
        ids.append(int(rng.choice(tokens)))
        if ids[-1] in constraint.compiled.ends:
            break
        state = constraint.step(state, ids[-1])
    return ids


def _plan(constraint, state, rng):
    """What chance would never spell: the end of thinking, a required key, or a pattern's word."""
    encode, cursor = constraint.compiled.vocabulary.encode, getattr(state.node, "cursor", None)
    if getattr(state.node, "thinking", False) and rng.random() < 0.1:
        return encode(b"</think>")
    if cursor and cursor.quoted and not cursor.text and cursor.levels[-1].at is None:
        schema = json.dumps(constraint.position(state).tool.parameters, ensure_ascii=False)
        lists = "".join(re.findall(r'"required": \[(.*?)\]', schema))
        if keys := re.findall(r'"((?:[^"\\]|\\.)*")', lists):
            return encode(rng.choice(keys).encode()) if rng.random() < 0.7 else []
    elif cursor and cursor.quoted and rng.random() < 0.2:
        schema = json.dumps(constraint.position(state).tool.parameters, ensure_ascii=False)
        if words := re.findall(r'"pattern": "(\w+)', schema):
            return encode(rng.choice(words).encode())
    return []


def _closers(constraint, state, allowed, rng):
    """Tokens that bring the end nearer. Without a lean toward them, no string would ever close."""
    pieces, tables = (
        constraint.compiled.vocabulary.pieces,
        token_tables(constraint.compiled.vocabulary),
    )
    in_string = getattr(getattr(state.node, "cursor", None), "quoted", False)
    brackets = allowed.among(tables.usable) if len(allowed) < 2000 and not in_string else []
    brackets = [t for t in brackets if re.fullmatch(rb"[]}][^,]*", pieces[t])]
    kinds = [brackets, allowed.among(tables.containing(b'"'))]
    ends = [token for token in constraint.compiled.ends if token in allowed]
    return ends or kinds.pop(rng.random() < 0.3) or kinds.pop()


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
