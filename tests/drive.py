"""Ways to drive a mask.

The tests of prompts, formats and the constraint reach past the public API only from here.
"""

import json
import random
import re
from functools import reduce
from itertools import accumulate

import torch

from masking import Choice
from masking.constraint.tokens import token_tables
from masking.formats.call_format import CallFormat as CallFormat
from masking.formats.call_format import Notation as Notation
from masking.formats.call_format import Parameters as Parameters
from masking.formats.call_format import TurnStart as TurnStart
from masking.formats.call_format import ValueLiterals as ValueLiterals
from masking.formats.writer import Call as Call
from masking.formats.writer import write_calls as write_calls
from tests.support import ASK, tiny_model


def constraint_of(mask, choice):
    """The automaton. Walking it is much quicker than asking `mask.allowed` for each prefix."""
    return mask._parts.bind(choice)


def vocabulary_of(mask):
    return constraint_of(mask, "auto").compiled.vocabulary


def pieces_of(mask):
    """What writes the pieces that a `Conversation` appends. It needs no model."""
    return mask._parts.chat


def prompt_ids(mask, messages=ASK, template_kwargs=None, *, think=False):
    """A prompt through its assistant header."""
    choice = Choice.auto(think=think)
    prompt = mask.prompt(messages, choice, prefill=False, template_kwargs=template_kwargs)
    return prompt["input_ids"][0].tolist()


def state_after(constraint, ids):
    return reduce(constraint.step, ids, constraint.start)


def accepts(mask, choice, turn):
    """Whether the mask allows each of a turn's ids."""
    constraint = constraint_of(mask, choice)
    states = accumulate(turn, constraint.step, initial=constraint.start)
    return all(t in constraint.allowed(state) for t, state in zip(turn, states, strict=False))


def streamed(mask, choice, chunks, offset=0):
    """The events of a turn whose ids arrive in these chunks. The last is the `Turn`."""
    parser = constraint_of(mask, choice).parser(offset)
    return [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()


def cached_and_fresh_masks(mask, turns):
    """At each token of these turns' arguments, the mask and that of a new grammar matcher."""
    constraint, grammars = constraint_of(mask, "required"), {}
    tables, size = token_tables(vocabulary_of(mask)), vocabulary_of(mask).size
    for turn in turns:
        state, written = constraint.start, []
        for token in turn:
            if position := constraint.position(state):
                if state.tool not in grammars:
                    grammars[state.tool] = constraint.compiled.engine.compile(position.tool, {})
                matcher = grammars[state.tool].matcher()
                matcher.consume(written)
                fresh = tables.token_set(matcher.bitmask()).to_array(size)
                cached = constraint.allowed(state).to_array(size)
                if position.cursor.unique:  # Repeats are banned on top.
                    fresh &= cached | ~tables.containing(b'"')
                yield written, cached.tolist(), fresh.tolist()
                written.append(token)
            state = constraint.step(state, token)


def turn_ids(mask, tokenizer, text, end=True):
    """A prompt, and then `text` as the tokenizer splits it there."""
    prompt = prompt_ids(mask)
    # After an added token, there is no start of a text for the tokenizer to put a space before.
    written = tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False)[1:]
    vocabulary = vocabulary_of(mask)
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
    rng, constraint = random.Random(seed), constraint_of(mask, choice)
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
    vocabulary = constraint.compiled.vocabulary
    pieces, tables = vocabulary.pieces, token_tables(vocabulary)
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
