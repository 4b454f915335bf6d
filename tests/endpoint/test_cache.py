"""The cache across stateless requests."""

import gc
import random
import re
import secrets
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from masking import Local, ToolMask, Turn
from masking.endpoint import history
from masking.endpoint.masks import MAX_MASKS, Masks
from masking.mask import parts_of
from masking.tokenizer.encoder import Encoder
from tests.decoding.models import TOKENIZER, build, header, probabilities
from tests.endpoint.support import (
    FEW,
    OPEN,
    PLAIN,
    SCROLL,
    answered,
    computed,
    finish,
    prepare,
    service,
    serving,
    user,
    wait_for,
)
from tests.support import ASK, TOOLS, call, tool

THOUGHT = "<think>\nThe quick brown fox.\n</think>\n\n"
TYPED = tool("put", {"key": {"type": "string"}, "value": {"type": "number"}})
PUT = call("put", {"key": "é", "value": 2.0})


@pytest.fixture
def salt():
    """For `masking`: a tenant whose cache is empty."""
    return {"cache_salt": secrets.token_hex()}


def cached(completion):
    return completion.usage.prompt_tokens_details.cached_tokens


def with_arguments(text):
    return lambda turn: turn["tool_calls"][0]["function"].update(arguments=text)


def second_request(api, salt, change):
    """How many tokens of the first request and its turn the second had to compute."""
    api.says, fields = (
        f"{THOUGHT}Putting it.\n{PUT}",
        {"tools": [TYPED], "reasoning_effort": "high"},
    )
    first = api.chat(masking=salt, **fields)
    messages = answered(ASK, first)
    change(messages[1])
    return first.usage.total_tokens - cached(api.chat(messages, masking=salt, **fields))


@pytest.mark.parametrize(
    "change",
    [
        lambda turn: None,
        lambda turn: turn.pop("reasoning_content"),
        lambda turn: turn.update(content="Putting it.\n\n", refusal=None, annotations=[]),
        lambda turn: turn.update(content=[{"type": "text", "text": "Putting it."}]),
        with_arguments('{"value":2.0,\n "key":"\\u00e9"}'),
        with_arguments('{"key":"é","value":2}'),
    ],
)
def test_our_own_turn_hits_however_it_is_laid_out(api, salt, change):
    assert second_request(api, salt, change) <= 3  # A turn's last tokens need no pass.
    assert f"{THOUGHT}Putting it.\n{PUT}<|im_end|>" in api.prompt


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        (with_arguments('{"key": "é", "value": 3}'), '"value": 3'),
        (with_arguments('{"key": "é ", "value": 2.0}'), '"é "'),
        (lambda turn: turn["tool_calls"][0]["function"].update(name="get"), '"get"'),
        (lambda turn: turn.update(content="Putting  it."), "Putting  it."),
        (lambda turn: turn.update(content=None), "assistant\n<tool_call>"),
        (lambda turn: turn.update(reasoning_content="No."), "<think>\nNo.\n"),
    ],
)
def test_an_edited_turn_is_obeyed(api, salt, change, shown):
    def edit(turn):
        del turn["reasoning_content"]
        change(turn)

    assert second_request(api, salt, edit) > 3
    assert shown in api.prompt and THOUGHT not in api.prompt


def test_an_answer_in_json_hits_with_other_spacing(api, salt):
    api.says, fields = '{"a": 1, "b": [2]}', {"response_format": {"type": "json_object"}}
    api.chat(masking=salt, **fields)
    api.chat([*ASK, {"role": "assistant", "content": '{"b":[2],"a":1}'}, user("More")], salt)
    assert '{"a": 1, "b": [2]}' in api.prompt


def test_what_the_client_never_saw_is_in_no_later_prompt(api, salt):
    api.says = "One. Two."
    first = api.chat(masking=salt, stop="Two")
    api.chat([*answered(ASK, first), user("And?")], salt)
    assert "One." in api.prompt and "Two" not in api.prompt

    picky = tool("pick", {"word": {"type": "string", "pattern": "^(.)\\1"}})
    api.says = f"{call('pick', {'word': 'bad!'})}\n{call('pick', {'word': 'aa'})}"
    api.chat(answered(ASK, api.chat(masking=salt, tools=[picky])), salt, tools=[picky])
    assert '"aa"' in api.prompt and '"bad!"' not in api.prompt


def test_a_later_system_message_is_appended_to_our_own_turns(api, salt):
    api.says, fields = THOUGHT + "Hello.", {"reasoning_effort": "high"}
    said = {"role": "assistant", "content": "Hello."}
    messages = [*ASK, said, {"role": "system", "content": "Be brief."}, user("And?")]
    for sent in (ASK, messages, [*messages, said, user("More")]):
        api.chat(sent, salt, **fields)
    assert f"{THOUGHT}Hello.<|im_end|>\n<|im_start|>system\nBe brief.<|im_end|>" in api.prompt
    assert api.prompt.count(THOUGHT) == 2


def test_a_turn_that_was_forgotten_is_rendered(monkeypatch):
    monkeypatch.setattr(history, "_MAX_BYTES", 1000)
    with serving() as api:
        api.says = THOUGHT + "Hello."
        first = api.chat(reasoning_effort="high")
        api.chat([user("Something else")], reasoning_effort="high")
        said = {"role": "assistant", "content": first.choices[0].message.content}
        api.chat([*ASK, said, user("And?")], reasoning_effort="high")
        assert "Hello." in api.prompt and THOUGHT not in api.prompt


def test_thoughts_that_the_client_never_sends_do_not_fill_its_window():
    with serving(window=400) as api:
        api.says, messages, kept = f"<think>\n{'Hm. ' * 25}\n</think>\n\nHello.", ASK, []
        for _ in range(5):
            [choice] = api.chat(messages, reasoning_effort="high").choices
            assert (choice.message.content, choice.finish_reason) == ("Hello.", "stop")
            messages = [*messages, {"role": "assistant", "content": "Hello."}, user("And?")]
            kept.append(api.prompt.count("</think>"))
    assert kept[:2] == [0, 1] and kept[-1] == 0


def test_a_history_is_reused_only_under_the_same_salt_and_system_text(api, salt):
    def ask(system, ours, messages):
        messages = [{"role": "system", "content": system}, *messages]
        return api.chat(messages, ours, tools=FEW, reasoning_effort="high")

    api.says = THOUGHT + OPEN
    start = [user("Open it. " * 40), {"role": "assistant", "content": "Which?"}, user("Any.")]
    first = ask("Be brief.", salt, start)
    messages = answered(start, first)
    del messages[-2]["reasoning_content"]
    assert cached(ask("Be brief.", {"cache_salt": "other"}, messages)) == 0
    assert THOUGHT not in api.prompt
    assert cached(ask("Be kind.", salt, messages)) < 12 and THOUGHT not in api.prompt
    assert cached(ask("Be brief.", salt, messages)) > first.usage.prompt_tokens
    assert THOUGHT in api.prompt


def test_many_conversations_each_keep_their_cache(api, salt):
    api.says, histories, totals = SCROLL, [[user(f"Task {i}")] for i in range(5)], {}
    for _ in range(3):
        for i, messages in enumerate(histories):
            completion = api.chat(messages, salt, tools=FEW)
            assert cached(completion) >= totals.get(i, 0) - 3
            histories[i], totals[i] = answered(messages, completion), completion.usage.total_tokens
    assert len(totals) == 5


def changing_lists(api, steps):
    """The tokens computed at each step of a run in which no list of tools recurs."""
    api.says, messages, counts = SCROLL, ASK, []
    for step in range(steps):
        tools = [TOOLS[1], tool(f"only_at_{step}")]
        completion = api.chat(messages, tools=tools)
        assert [f"only_at_{i}" in api.prompt for i in range(steps)].count(True) == 1
        assert f"only_at_{step}" in api.prompt
        messages = answered(messages, completion, "A long result. " * 10)
        counts.append(computed(completion))
    return counts


def test_a_new_list_of_tools_keeps_the_historys_cache(api, log):
    counts = changing_lists(api, 5)[1:]
    assert max(counts) <= min(counts) + 3
    wait_for(lambda: sum(" cache=spliced " in line for line in log()) == 4)


def test_a_request_encodes_only_what_is_new(api, salt, monkeypatch):
    api.says, messages, texts, encode = SCROLL, ASK, [], Encoder.encode
    for step in range(3):
        messages = answered(messages, api.chat(messages, salt, tools=FEW), f"Result {step}")
    monkeypatch.setattr(
        Encoder, "encode", lambda self, text, **how: texts.append(text) or encode(self, text, **how)
    )
    api.chat(messages, salt, tools=FEW)
    assert re.findall(r"Result \d|browser|example", "".join(texts)) == ["Result 2"]


def test_exact_renders_the_request_and_never_splices():
    with serving(exact=True) as api:
        counts = changing_lists(api, 4)[1:]
        assert counts[0] + 100 < counts[1] < counts[2] - 100

        api.says = f"{THOUGHT}{PUT}"
        messages = answered(ASK, api.chat(tools=[TYPED], reasoning_effort="high"))
        del messages[1]["reasoning_content"]
        with_arguments('{"value":2,"key":"é"}')(messages[1])
        completion = api.chat(messages, tools=[TYPED], reasoning_effort="high")
        rendered = TOKENIZER.decode(header(messages, ToolMask(TOKENIZER, [TYPED])))
        assert api.prompt + "<|im_start|>assistant\n" == rendered
        assert cached(completion) > 100


@pytest.mark.filterwarnings("ignore:Decoding is greedy")
def test_with_exact_16_clients_at_once_get_what_each_would_alone():
    lists = [[tool(name) for name in pair] for pair in combinations("abcde", 2)]

    def converse(api, client):
        messages, said = [user(f"Task {client % 4}")], []
        for step in range(2):
            fields = {"temperature": client % 2, "seed": client, "max_tokens": 12, "logprobs": True}
            choice = ("auto", "required", "none")[(client + step) % 3]
            ask = api.streamed if client % 3 else api.chat
            tools = lists[(client + step) % len(lists)]
            [choice] = ask(messages, tools=tools, tool_choice=choice, **fields).choices
            # A call that is cut off shows in nothing but its tokens.
            tokens = [token.token for token in choice.logprobs.content]
            said.append((choice.message.content or "", tokens, choice.finish_reason))
            messages += [{"role": "assistant", "content": "".join(tokens)}, user("Go on")]
        return said

    model = build()
    with serving(Local(model, cache_bytes=0), exact=True) as api:
        alone = [converse(api, client) for client in range(16)]
    with serving(Local(model), exact=True) as api, ThreadPoolExecutor(16) as pool:
        assert list(pool.map(converse, [api] * 16, range(16))) == alone
    assert len(set(map(str, alone))) > 12


@pytest.mark.parametrize("layers", [1, 2])
def test_requests_that_interleave_fail_and_hang_up_leave_the_cache_sound(layers):
    """A turn has the logits of a fresh pass, unless it says that it was spliced.

    With one layer a key depends only on its token and position, so a splice is exact too.
    """
    rng, model = random.Random(layers), build(num_hidden_layers=layers)
    served = service(Local(model, cache_bytes=500_000))
    engine = served.backend.engine(short_steps=True)
    histories, running, spliced = [[user("Start. " * 9)]], {}, []
    while len(spliced) < 16:
        if len(running) < 3:
            fields = {"messages": rng.choice(histories[-3:]), "tools": [tool(rng.choice("abc"))]}
            job = prepare(served, **fields, max_tokens=4, logprobs=True)
            running[job.requests[0]] = fields["messages"], job
            engine.add(job.requests[0])
        if (luck := rng.random()) < 0.05:
            engine.abort(request := rng.choice(list(running)))
            del running[request]
        divisor = luck > 0.15 or luck < 0.05
        with model.model.norm.register_forward_hook(lambda *io, by=divisor: io[2] * (1 / by)):
            outputs = engine.step()
        for request, turn in outputs:
            if isinstance(turn, ArithmeticError):
                del running[request]
            if not isinstance(turn, Turn):
                continue
            messages, job = running.pop(request)
            fresh = probabilities(model, request.prompt, turn.ids)[range(len(turn.ids)), turn.ids]
            if layers == 1 or not turn.usage.spliced:
                assert [t.raw for t in turn.logprobs] == pytest.approx(fresh.log(), abs=2e-3)
            spliced.append(turn.usage.spliced)
            said = served.pieces(job, request, turn)[-1].to_openai()
            histories.append([*messages, said, user("More. " * rng.choice([1, 9]))])
    assert set(spliced) == {False, True}


def test_masks_are_kept_by_catalog_within_a_bound():
    masks, catalogs = Masks(PLAIN), [[tool(f"kept_{i}")] for i in range(MAX_MASKS + 1)]
    first, second, *_ = map(masks.of, catalogs[:-1])
    assert masks.of(catalogs[0]) is first
    masks.of(catalogs[-1])
    assert masks.of(catalogs[0]) is first and masks.of(catalogs[1]) is not second


def test_nothing_else_keeps_a_mask_alive(api, monkeypatch):
    made = []
    monkeypatch.setattr(
        Masks, "of", lambda *_: made.append(parts_of(ToolMask(TOKENIZER, FEW))) or made[-1]
    )
    api.says = OPEN
    api.chat(answered(ASK, api.chat(tools=FEW)), tools=FEW)
    parts = [weakref.ref(part) for part in (made[0], made[0].chat, made[0].compiled)]
    made.clear()
    gc.collect()
    assert [part() for part in parts] == [None] * 3


def test_one_prefix_over_the_default_budget_is_kept():
    served = service(local := Local(build(num_hidden_layers=1), cache_bytes=20_000))
    local.prefixes.keeps_oversized = True

    def cached(text):
        job = prepare(served, messages=[user(text)], max_tokens=1)
        return finish(served, job).usage.cached_tokens

    assert [cached(text) > 400 for text in ("A" * 400, "Small", "A" * 400)] == [False, False, True]
    assert cached("B" * 400) < 400 and cached("B" * 400) > 400 and cached("A" * 400) < 400
