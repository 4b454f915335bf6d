"""The mask's promises, for generated catalogs, choices and logits."""

import json
from itertools import takewhile

import jsonschema
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from masking import Choice, ToolMask
from tests import support
from tests.drive import (
    passes,
    prompt_ids,
    random_walk,
    turn_ids,
    vocabulary_of,
)
from tests.strategies import arguments, catalogs
from tests.support import ASK, call, tool

TOKENIZERS = st.sampled_from(["bytes", "sentencepiece", "legacy"]).map(support.tokenizer)
SEEDS = st.integers(0, 2**16)


def schemas_of(tools):
    return {t["function"]["name"]: t["function"]["parameters"] for t in tools}


@st.composite
def choices(draw, names):
    """A choice, and the names that it allows."""
    allowed = draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    others = [name for name in names if name not in allowed]
    keywords = {"max_calls": draw(st.sampled_from([None, 1, 2]))}
    keywords["think"] = draw(st.sampled_from([False, True, 3]))
    options = [
        (Choice.specified(*allowed, **keywords), allowed),
        (Choice.required(deny=others, **keywords), allowed),
        (Choice.auto(*allowed, **keywords), allowed),
        (Choice.none(think=keywords["think"]), []),
    ]
    return draw(st.sampled_from(options))


def assert_sound(mask, ids, choice, allowed, schemas):
    """Judged by `jsonschema` on the text, as well as by our own parser."""
    turn, relaxed = mask.parse(ids, choice), {gap.tool for gap in mask.check()}
    assert all(r.reason == "invalid_arguments" and r.name in relaxed for r in turn.rejected)
    made = len(turn.calls) + len(turn.rejected)
    assert made <= (choice.max_calls or made)
    if choice.mode in ("required", "specified"):
        assert made and not turn.text
    for rejected in turn.rejected:
        assert json.loads(rejected.text)["name"] in allowed
    for made in turn.calls:
        assert made.name in allowed
        jsonschema.validate(made.arguments, schemas[made.name])


@given(TOKENIZERS, catalogs(), SEEDS, st.data())
def test_every_walk_ends_in_a_sound_turn_and_meets_no_dead_end(tokenizer, tools, seed, data):
    mask, schemas = ToolMask(tokenizer, tools), schemas_of(tools)
    choice, allowed = data.draw(choices(list(schemas)))
    ids = random_walk(mask, choice, seed, limit=500)
    assume(ids[-1] == tokenizer.eos_token_id)  # Chance may never spell what a pattern asks for.
    assert_sound(mask, ids, choice, allowed, schemas)


@given(TOKENIZERS, catalogs(), SEEDS, st.data())
def test_logits_that_want_something_else_get_a_sound_turn(tokenizer, tools, seed, data):
    faithful = data.draw(st.booleans())
    mask, schemas = ToolMask(tokenizer, tools, faithful=faithful), schemas_of(tools)
    choice, allowed = data.draw(choices(list(schemas)))
    attack = call(data.draw(st.sampled_from([*schemas, "invented"])), {"invented": 1})
    wanted = tokenizer.encode(f"{attack}\n{attack}<|im_start|>", add_special_tokens=False)
    closers = tokenizer.convert_tokens_to_ids(['"', "}", "]", "<|im_end|>"])
    ids, processor = mask.prompt(ASK, choice)["input_ids"], mask.processor(choice)
    generator, start = torch.Generator().manual_seed(seed), ids.shape[1] - len(prompt_ids(mask))
    for step in range(start, 400):
        scores = torch.randn(1, len(tokenizer) + 8, generator=generator)
        scores[:, len(tokenizer) :] = 1e30
        scores[:, wanted[step : step + 1] or closers] += 50 if step < len(wanted) else 4
        if step % 17 == 16:
            scores[:] = data.draw(st.sampled_from([-torch.inf, torch.nan]))
        ids = torch.cat([ids, processor(ids, scores).argmax(-1, keepdim=True)], dim=1)
        if ids[0, -1] == tokenizer.eos_token_id:
            break
    assert ids.max() < len(tokenizer)
    assume(ids[0, -1] == tokenizer.eos_token_id)
    if faithful and [r.reason for r in mask.parse(ids, choice).rejected][-1:] == ["substitution"]:
        ended = tokenizer.decode(ids[0, len(prompt_ids(mask)) :]).rpartition("<tool_call>")[2]
        assert "</tool_call>" not in ended
    else:
        assert_sound(mask, ids[0], choice, allowed, schemas)


@given(TOKENIZERS | st.just(support.tokenizer("granite")), catalogs(), st.data())
def test_every_valid_turn_passes(tokenizer, tools, data):
    mask, schemas = ToolMask(tokenizer, tools), schemas_of(tools)
    choice, allowed = data.draw(choices(list(schemas)).filter(lambda pair: pair[1]))
    names = data.draw(
        st.lists(st.sampled_from(allowed), min_size=1, max_size=choice.max_calls or 2)
    )
    text = "\n".join(call(name, data.draw(arguments(schemas[name]))) for name in names)
    assert passes(mask, tokenizer, choice, text)


NAMES = st.lists(
    st.lists(
        st.sampled_from(["browser", "_", "open", "shell", ".", "-", "Get", "é", "🦔", "1"]),
        min_size=1,
    ).map(lambda parts: "".join(parts[:4])),
    min_size=1,
    unique=True,
)


@given(
    st.sampled_from(["bytes", "sentencepiece", "granite"]).map(support.tokenizer), NAMES, st.data()
)
def test_the_trie_agrees_with_a_list_of_tokenised_names(tokenizer, names, data):
    mask = ToolMask(tokenizer, [tool(name) for name in names])
    allowed = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    choice = Choice.specified(*allowed)
    prompt = mask.prompt(ASK, choice, prefill=False)["input_ids"][0].tolist()
    texts = [f'<tool_call>\n{{"name": "{name}", "arguments":' for name in allowed]
    paths = [turn_ids(mask, tokenizer, text, end=False)[1] for text in texts]
    for path in paths:
        for depth, flags in enumerate(mask.allowed(prompt + path, choice)):
            expected = {other[depth] for other in paths if other[:depth] == path[:depth]}
            assert set(flags.nonzero()[:, 0].tolist()) == expected
    agreed = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    shared = [column[0] for column in agreed]
    assert mask.prompt(ASK, choice)["input_ids"][0].tolist() == prompt + shared


@given(TOKENIZERS, catalogs(), st.text(max_size=20), st.data())
def test_the_prompt_does_not_depend_on_the_choice(tokenizer, tools, text, data):
    mask = ToolMask(tokenizer, tools, template=support.TEMPLATE_WITH_EMPTY_THINK)
    messages = [{"role": "user", "content": text}]
    choice, _ = data.draw(choices(list(schemas_of(tools))))
    bare = mask.prompt(messages, "auto", prefill=False)["input_ids"][0].tolist()
    ids = mask.prompt(messages, choice)["input_ids"][0].tolist()
    assert ids[: len(bare)] == bare
    rest = vocabulary_of(mask).decode(ids[len(bare) :])
    assert rest.decode(errors="ignore") == mask.prefill(choice)
