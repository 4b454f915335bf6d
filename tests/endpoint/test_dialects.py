"""What must be the same in every dialect, whole and streamed."""

import json
from itertools import count

import pytest

from masking.endpoint import app
from tests.endpoint.speakers import API_ERROR, SPEAKERS, Messages, Responses, in_turn
from tests.endpoint.support import FEW, OPEN, RUN, SCROLL, Brake, data_of, serving, wait_for
from tests.support import TOOLS, call

OPENED, SCROLLED = (
    ("browser_open", {"url": "https://example.com"}),
    ("browser_scroll", {"direction": "down"}),
)
_KEYS = (f"key-{number}" for number in count())


@pytest.fixture(params=SPEAKERS)
def dialect(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def client(request, dialect, api):
    """It has a key, and so a cache, of its own."""
    return dialect(api, request.param, next(_KEYS)).say("Go.")


def test_a_loop_gives_the_same_prompts_and_computes_each_token_once(client, api):
    in_turn(api, f"Sure.\n{OPEN}\n{SCROLL}", "Done, café.")
    first = client.ask(FEW)
    assert (first.text, first.calls, first.ending) == ("Sure.", [OPENED, SCROLLED], "calls")
    client.answer("Loaded")
    second = client.ask(FEW)
    assert (second.text, second.calls, second.ending) == ("Done, café.", [], "stop")
    assert first.cached == 0 and second.cached >= first.prompt + first.written - 2
    seen, other = api.prompt, SPEAKERS[0](api).say("Go.")
    other.ask(FEW), other.answer("Loaded")
    assert other.ask(FEW).prompt == second.prompt and api.prompt == seen


@pytest.mark.parametrize(
    ("says", "choice", "options", "calls"),
    [
        (OPEN, "none", {}, []),
        (f"{SCROLL}\n{OPEN}", "required", {}, [SCROLLED, OPENED]),
        (f"{SCROLL}\n{OPEN}", "required", {"one": True}, [SCROLLED]),
        (f"{SCROLL}\n{SCROLL}", "browser_scroll", {}, [SCROLLED]),
        (SCROLL, "required", {"deny": "browser_open"}, [SCROLLED]),
    ],
    ids=["none", "required", "one", "named", "deny"],
)
def test_a_choice_is_enforced(client, api, says, choice, options, calls):
    api.says = says
    assert client.ask(FEW, choice, **options).calls == calls


def test_a_call_that_must_not_run_is_no_ordinary_stop(client, api):
    api.says = RUN
    heard = client.ask(TOOLS, "browser_close", max_masked_mass=0.5)
    assert (heard.calls, heard.ending) == ([], "rejected") and "substitution" in heard.text


def test_client_and_model_learn_of_a_call_that_was_rejected_beside_a_good_one(client, api):
    in_turn(api, f"Both.\n{OPEN}\n{call('browser_scroll', {'direction': 'left'})}", "Sorry.")
    heard = client.ask(FEW)
    assert (heard.calls, heard.ending) == ([OPENED], "calls")
    assert heard.text.startswith("Both.\n\nThe model's call to 'browser_scroll' was rejected")
    client.answer("Loaded")
    assert client.ask(FEW).text == "Sorry." and "was rejected" in api.prompt
    assert api.prompt.count("<|im_start|>assistant") == 1


def test_a_turn_that_is_cut_off_hands_out_no_call(client, api):
    api.says = OPEN
    heard = client.ask(FEW, limit=8)
    assert (heard.calls, heard.ending, heard.written) == ([], "length", 8)


def test_an_answer_follows_its_schema(client, api):
    api.says = '{"n": 7}'
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    assert json.loads(client.ask(schema=schema).text) == {"n": 7}
    api.says = "Seven"
    assert json.loads(client.say("Again").ask(schema=schema).text) == {"n": 7}


def test_a_thought_comes_apart_and_stays_with_its_tenant(client, api):
    in_turn(api, "<think>\nA secret.\n</think>\n\nHello.", "Bye.")
    heard = client.ask(think=True)
    assert (heard.thought, heard.text) == ("A secret.", "Hello.")
    assert client.say("More").ask().cached >= heard.prompt + heard.written - 2
    stranger = type(client)(api, key="other").say("Go.").say("Hello.", "assistant").say("More")
    stranger.ask()
    assert "secret" not in api.prompt


def test_a_late_system_message_keeps_the_cache(client, api):
    first = client.say("Be brief.", "system").ask(FEW)
    second = client.say("Be kind.", "system").say("More").ask(FEW)
    assert second.cached >= first.prompt + first.written - 2
    assert "Be brief." in api.prompt and "Be kind." in api.prompt


def test_a_change_of_tools_keeps_the_historys_cache(client, api):
    client.say("Long. " * 60).say("Noted.", "assistant").say("So?").ask(FEW)
    assert client.say("More").ask(TOOLS[3:]).cached > 200


def test_a_bad_field_is_named(client):
    with pytest.raises(API_ERROR, match=r"tool_choice: .*browser_open") as raised:
        client.ask(FEW, "browser_opn")
    assert raised.value.status_code == 400
    for fields in {"temperature": "hot"}, {"guided_regex": "a+"}, {"masking": {"alow": []}}:
        reply = client.post(**fields)
        assert reply.status_code == 400 and next(iter(fields)) in reply.json()["error"]["message"]


def test_keys_and_the_window(dialect):
    with serving(key="sesame", window=300) as api:
        with pytest.raises(API_ERROR) as raised:
            dialect(api).say("Hi").ask()
        kind = raised.value.response.json()["error"]["type"]
        assert raised.value.status_code == 401
        assert kind == ("authentication_error" if dialect is Messages else "invalid_request_error")
        assert dialect(api, key="sesame").say("Hi").ask(limit=20_000).text == "Hello."
        with pytest.raises(API_ERROR) as raised:
            dialect(api, True, "sesame").say("Z" * 400).ask()
        error = raised.value.response.json()["error"]
        assert raised.value.status_code == 400
        if dialect is Messages:
            assert error["message"].startswith("prompt is too long: 4")
        else:
            assert error["code"] == "context_length_exceeded"


def test_a_stream_stays_alive_as_its_client_counts_it(dialect, api, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE", 0.01)
    sign = {Responses: "event: response.in_progress", Messages: "event: ping"}.get(dialect, ": ")
    body = {"model": "any", "stream": True, **dialect.least}
    with (
        Brake() as api.before_pass,
        api.http.stream("POST", api.root + dialect.path, json=body) as r,
    ):
        signs = (line for line in r.iter_lines() if line.startswith(sign))
        assert next(signs) and next(signs) and next(signs)


def test_a_failure_ends_a_stream_in_the_dialects_own_way(dialect, api):
    def fail(text):
        raise MemoryError

    api.before_pass = fail
    last = json.loads(data_of(dialect(api).post(stream=True))[-1])
    error = last["response"]["error"] if dialect is Responses else last["error"]
    assert "MemoryError" in error["message"]
    assert last.get("type") == {Responses: "response.failed", Messages: "error"}.get(dialect)


def test_a_retry_goes_on_with_the_prompt_where_the_first_try_hung_up(dialect, api, log):
    client = dialect(api).say(f"{dialect.path} " + "FIRST " * 150 + "THEN " * 400)
    body = {"model": "any", "stream": True, **dialect.least}
    body["input" if dialect is Responses else "messages"] = client.history
    url, key = api.root + dialect.path, {"authorization": "Bearer none"}
    with Brake("THEN") as api.before_pass:
        with api.http.stream("POST", url, json=body, headers=key):
            assert api.before_pass.reached.wait(60)
        wait_for(log)
    assert client.ask().cached > 600


def test_an_image_is_refused_by_name(dialect, api):
    kind = {Responses: "input_image", Messages: "image"}.get(dialect, "image_url")
    with pytest.raises(API_ERROR, match=rf"(input|messages)\[1\].*{kind}"):
        dialect(api).say("See:").say([{"type": kind, "image_url": "data:,"}]).ask()


@pytest.mark.parametrize("dialect", [Responses, Messages])
@pytest.mark.parametrize("streams", [False, True])
def test_the_server_searches_deferred_tools_and_the_model_goes_on(dialect, streams, api):
    name = "tool_search" if dialect is Responses else "tool_search_tool_bm25"
    search = {"type": name} if dialect is Responses else {"type": f"{name}_20251119", "name": name}
    tools = [search, FEW[0], *(dialect.tool(tool, defer_loading=True) for tool in TOOLS[1:])]
    in_turn(api, call(name, {"query": "command"}), RUN, "Done.")
    client = dialect(api, streams, next(_KEYS)).say("Go.")
    heard = client.ask(tools)
    assert (heard.calls, heard.ending) == ([("shell_run", {"command": "ls"})], "calls")
    head, _, history = api.passes[-1].partition("Go.")
    assert "shell_run" not in head and '"name": "shell_run", "description"' in history
    assert "browser_scroll" not in head + history
    before = api.passes[-1]
    client.answer()
    last = client.ask(tools)
    assert last.text == "Done." and api.passes[-1].startswith(before)
    assert last.prompt - last.cached < 60

    api.before_pass, api.says = len, call(name, {"query": "zebra"})
    assert dialect(api, streams).say("Go.").ask(tools, limit=999).calls == []
    assert api.passes[-1].count("No tool was found") == 3
