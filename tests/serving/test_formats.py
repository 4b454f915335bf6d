"""A `Server` for a model of each family."""

import json
import random

import numpy as np
import pytest
import xgrammar
from hypothesis import settings
from pydantic import BaseModel

from masking import Choice, Conversation, MaskingError, ToolMask
from masking import mask as masks
from tests.formats.drawn import unruly
from tests.formats.support import OWN, tokenizer_for
from tests.formats.test_tags import BAD, GOOD, compiler, judge, mask_for, written
from tests.serving.fake import Reply
from tests.support import ASK, TOOLS

WALKS = settings().max_examples // 8


def like(mask, **changes):
    return masks.like(mask, masks.parts_of(mask).catalog.tools, **changes)


def turn_of(name, text):
    return tokenizer_for(name).encode(text, add_special_tokens=False)


def calls_of(name, *calls):
    return turn_of(name, written(name, *calls) + mask_for(name).format.end_of_calls)


@pytest.mark.parametrize("name", OWN)
def test_a_conversation_goes_on_after_a_call(serve, name):
    mask, form = mask_for(name), mask_for(name).format
    answer = turn_of(name, f"{form.before_answer}Done.{form.after_answer}{form.end}")
    fake, server = serve(
        calls_of(name, GOOD[5]), answer, tokenizer=tokenizer_for(name), window=9999
    )
    conversation = Conversation(server, mask)
    conversation.add_user("Go.")
    (call,) = conversation.step(Choice.specified("edit", think=False), max_new_tokens=999).calls
    assert (call.name, call.arguments) == GOOD[5]
    assert turn_of(name, form.end_of_calls)[0] in fake.bodies[0]["stop_token_ids"]
    conversation.observe(call, "Edited.")
    assert conversation.step(Choice.none(think=False)).text == "Done."


@pytest.mark.parametrize("name", OWN)
def test_a_server_that_ignores_the_tag_is_an_error(serve, name):
    replies = [calls_of(name, call) for call in (BAD[0], BAD[2], BAD[5])]
    _, server = serve(*replies, tokenizer=tokenizer_for(name), window=9999)
    for cause in (
        "a call to shell_run",
        "arguments that browser_open",
        "arguments that shell_kill",
    ):
        with pytest.raises(MaskingError, match=f"ignored the constraint.*{cause}"):
            like(mask_for(name), faithful=False).generate(
                server, ASK, Choice.auto(deny="shell_run", think=False)
            )


@pytest.mark.parametrize("faithful", [False, True])
@pytest.mark.parametrize("name", OWN)
def test_a_server_that_obeys_the_tag_is_never_blamed(serve, name, faithful):
    tokenizer, rng = tokenizer_for(name), random.Random(name)
    mask = like(mask_for(name), faithful=faithful)
    turns = [calls_of(name, call) for call in GOOD + BAD]
    fake, server = serve(tokenizer=tokenizer, window=9999)
    bits = xgrammar.allocate_token_bitmask(1, len(tokenizer))

    def obey(request):
        tag = json.dumps(request["response_format"])
        matcher, ids = xgrammar.GrammarMatcher(compiler(name).compile_structural_tag(tag)), []
        wanted = [token for turn in rng.sample(turns, 6) for token in turn]

        def allowed():
            matcher.fill_next_token_bitmask(bits)
            return np.unpackbits(bits.numpy().view(np.uint8), bitorder="little")[: len(tokenizer)]

        for token in unruly(rng, wanted, allowed):
            assert matcher.accept_token(token)
            ids.append(token)
            if token in request["stop_token_ids"]:
                break
        return Reply(ids)

    fake.default, choice = obey, Choice.auto(deny="shell_run", think=False)
    made = [mask.generate(server, ASK, choice, max_new_tokens=300) for _ in range(WALKS)]
    names = {call.name for turn in made for call in turn.calls}
    assert "shell_run" not in names and (names or (faithful and any(t.rejected for t in made)))


class Weather(BaseModel):
    city: str
    degrees: int


@pytest.mark.parametrize("name", ["tagged", "addressed", "json_bare"])
def test_an_answer_follows_its_schema(serve, name):
    mask, choice = ToolMask(tokenizer_for(name), TOOLS), Choice.auto(answer=Weather)
    form, takes = mask.format, judge(name, choice, mask)
    said = ['{"city": "Oslo", "degrees": 3}', '{"city": "Oslo"}', "Cold."]
    texts = [form.before_answer + text + form.after_answer for text in said]
    assert [*map(takes, [*texts, written(name, GOOD[0])])] == [True, False, False, True]
    _, server = serve(
        *(turn_of(name, text + form.end) for text in texts), tokenizer=tokenizer_for(name)
    )
    assert mask.generate(server, ASK, choice).answer == Weather(city="Oslo", degrees=3)
    for cause in ("an answer that its schema", "an answer that is not JSON"):
        with pytest.raises(MaskingError, match=f"ignored the constraint.*{cause}"):
            mask.generate(server, ASK, choice)


def test_an_answer_that_breaks_what_no_tag_enforces_is_rejected(serve, classic):
    _, server = serve("[1, 1]")
    turn = classic.generate(server, ASK, Choice.none(answer={"type": "array", "uniqueItems": True}))
    assert turn.answer is None and [r.reason for r in turn.rejected] == ["invalid_answer"]
