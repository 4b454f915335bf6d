"""The client, against a server that doesn't behave."""

import html
import json
import logging
import pickle
import re
import socket
import subprocess
import sys
import traceback
from base64 import b64encode
from urllib.parse import quote

import pytest

from masking import CallEnd, Choice, Conversation, MaskingError, Server, TextDelta, ToolMask
from tests import support
from tests.serving.fake import MODEL, Reply
from tests.support import ASK, call

OPEN = call("browser_open", {"url": "example.com"})
KEY = "sk-s3cret-k3y"
FAULTS = {
    "429": Reply(status=429),
    "500": Reply(status=500),
    "a proxy's 502": Reply(status=502, body="<html>Bad\ngateway</html>"),
    **{fault: Reply("Another answer.", fault=fault, after=4) for fault in ("drop", "close")},
    **{fault: Reply(fault=fault, after=1) for fault in ("garbage", "error", "abort")},
}
IGNORED = [
    (Choice.specified("shell_*"), OPEN, "a call to browser_open"),
    (Choice.auto(), call("rm_rf", {}), "a call to rm_rf"),
    (Choice.none(), OPEN, "a call"),
    (Choice.required(), "I would rather not.", "text where only a call"),
    (Choice.required(), "", "no call"),
    (Choice.auto(), f"{OPEN}\nDone.", "text where only a call"),
    (Choice.required(max_calls=1), f"{OPEN}\n{OPEN}", "more than 1 call"),
    (Choice.auto(), "<think>Hm.</think>No.", "a think block"),
    (Choice.auto(), OPEN[:-20], "the end of its turn inside a call"),
    (Choice.auto(), OPEN.replace('"example.com"', "NaN"), "not JSON"),
    (Choice.auto(), OPEN.replace("arguments", "parameters"), "not a name and its arguments"),
    (Choice.auto(), call("browser_open", {"url": 5}), "arguments that browser_open doesn"),
    (Choice.auto(), call("browser_open", {}), "arguments that"),
    (Choice.auto(), call("browser_open", {"url": "a", "made_up": 1}), "arguments that"),
    (Choice.auto(narrow={"browser_open": {"url": {"const": "a"}}}), OPEN, "arguments that"),
]
# What a server offers, and how many requests it takes to check its tokenizer.
OFFERS = [
    ({}, 1),
    ({"tokenize": 404}, 2),
    ({"tokenize": 403}, 2),
    ({"tokenize": 404, "text_prompts": "taken"}, 3),
    ({"tokenize": 404, "text_prompts": "refused"}, 3),
]


def started(server, mask):
    conversation = Conversation(server, mask)
    conversation.add_user("Open example.com")
    return conversation


def state(conversation):
    return conversation.ids, conversation.messages, conversation.stats, conversation.pending


@pytest.mark.parametrize(("choice", "reply", "cause"), IGNORED)
def test_a_server_that_ignores_the_constraint_is_an_error(serve, classic, choice, reply, cause):
    fake, server = serve(reply)
    conversation = started(server, classic)
    before = state(conversation)
    with pytest.raises(MaskingError, match=f"ignored the constraint.*{cause}"):
        conversation.step(choice)
    assert state(conversation) == before
    assert len(fake.requests) == 1


def test_a_stream_stops_before_it_names_a_forbidden_call(serve, classic):
    _, server = serve(f"Sure.\n{OPEN}")
    events = []
    with pytest.raises(MaskingError, match="ignored the constraint"):
        events.extend(classic.stream(server, ASK, Choice.auto("shell_*")))
    assert {type(event) for event in events} == {TextDelta}


@pytest.mark.parametrize(("offers", "asked"), OFFERS)
@pytest.mark.parametrize("kind", ["smol", "legacy"])
def test_another_tokenizer_is_found_before_the_first_step(serve, mask, kind, offers, asked):
    fake, server = serve(tokenizer=support.tokenizer(kind), **offers)
    with pytest.raises(MaskingError, match="another tokenizer"):
        started(server, mask).step("auto")
    assert (len(fake.paths), fake.requests) == (asked, [])


@pytest.mark.parametrize(("offers", "asked"), OFFERS)
def test_the_tokenizer_is_checked_once_by_whatever_the_server_offers(serve, mask, offers, asked):
    fake, server = serve(**offers)
    assert [mask.generate(server, ASK, "none").text for _ in range(2)] == ["Hello."] * 2
    assert len(fake.paths) == asked + 2


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_fault_is_retried(serve, mask, fault):
    fake, server = serve(fault, fault, OPEN)
    conversation = started(server, mask)
    turn = conversation.step("auto")
    assert (turn.text, len(turn.calls)) == ("", 1)
    assert fake.bodies == [fake.bodies[0]] * 3
    assert conversation.ids == fake.bodies[0]["prompt"] + turn.ids


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_retries_are_bounded_and_leave_the_conversation_as_it_was(serve, mask, pauses, fault):
    fake, server = serve(*[fault] * 3, OPEN, client={"retries": 2})
    conversation = started(server, mask)
    before = state(conversation)
    with pytest.raises(MaskingError, match=r"failed 3 time\(s\), the last with: [^\n]+$"):
        conversation.step("auto")
    assert (len(fake.requests), len(pauses)) == (3, 2)
    assert pauses[0] < pauses[1]
    assert state(conversation) == before
    assert conversation.step("auto").calls


def test_a_silent_server_times_out(serve, mask):
    fake, server = serve(client={"timeout": 0.3, "retries": 1})
    fake.default = lambda _: Reply(fault="stall", after=2)
    with pytest.raises(MaskingError, match=r"failed 2 time.*a timeout, with no answer in 0.3 s"):
        mask.generate(server, ASK, "auto")


def test_a_server_that_is_gone_is_named(serve, mask):
    fake, server = serve()
    fake.shutdown()
    fake.socket.close()
    with pytest.raises(MaskingError, match=f"{fake.url} failed 4 time.*connection"):
        mask.generate(server, ASK, "auto")


@pytest.mark.parametrize(("header", "pause"), [("7", 7), ("86400", 30)])
def test_retry_after_is_honoured_within_reason(serve, mask, pauses, header, pause):
    _, server = serve(Reply(status=429, retry_after=header))
    mask.generate(server, ASK, "auto")
    assert pauses == [pause]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (Reply(status=400), "HTTP 400, 'It went wrong.'"),
        (Reply(status=307), "HTTP 307"),
        (Reply(ids=False), "sends no token ids"),
        (Reply([10**6]), "the id 1000000"),
    ],
)
def test_what_another_try_cannot_mend_is_not_retried(serve, mask, reply, cause):
    fake, server = serve(reply)
    with pytest.raises(MaskingError, match=cause):
        mask.generate(server, ASK, "auto")
    assert len(fake.requests) == 1


def test_a_dropped_live_stream_goes_on_without_repeating_itself(serve, mask):
    reply = f"One moment.\n{OPEN}"
    _, server = serve(Reply(reply, fault="drop", after=9), reply, reply)
    assert list(mask.stream(server, ASK, "auto")) == list(mask.stream(server, ASK, "auto"))


@pytest.mark.parametrize("again", [f"Two moments.\n{OPEN}", ""])
def test_a_live_stream_whose_retry_differs_is_an_error(serve, mask, again):
    _, server = serve(Reply(f"One moment.\n{OPEN}", fault="drop", after=9), again)
    events = []
    with pytest.raises(MaskingError, match="its retry differs"):
        events.extend(mask.stream(server, ASK, "auto"))
    assert not any(isinstance(event, CallEnd) for event in events)


def test_the_key_is_sent_and_shown_nowhere(serve, mask, caplog, tmp_path, monkeypatch):
    caplog.set_level(logging.DEBUG)
    echo = Reply(status=500, body=f'{{"error": {{"message": "{"x" * 290}{KEY}"}}}}')
    monkeypatch.setenv("MASKING_API_KEY", KEY + "\n")
    _, server = serve("Hello.", echo, echo, key=f"Bearer {KEY}", client={"retries": 1})
    conversation = started(server, mask)
    conversation.step("none")
    conversation.save(tmp_path / "saved.json")
    with pytest.raises(MaskingError) as failed:
        mask.generate(server, ASK, "auto")
    with pytest.raises(MaskingError, match="may hold a key"):
        pickle.dumps(server)
    shown = "".join(traceback.format_exception(failed.value)) + caplog.text + repr(server)
    assert KEY[:7] not in shown + (tmp_path / "saved.json").read_text()


def test_a_wrong_key_that_the_server_repeats_is_not_shown(serve, mask):
    _, server = serve(key="Bearer another", client={"api_key": KEY})
    with pytest.raises(MaskingError, match=r"HTTP 401, 'Unauthorized: Bearer \*\*\*'.*api_key"):
        mask.generate(server, ASK, "auto")


@pytest.fixture
def proxy(serve, monkeypatch):
    """A fake that the environment names as the proxy for everything."""
    fake, _ = serve()
    for name in ("http", "https", "all", "no"):
        monkeypatch.delenv(f"{name.upper()}_PROXY", raising=False)
        monkeypatch.setenv(f"{name}_proxy", "" if name == "no" else fake.url)
    return fake


@pytest.mark.parametrize("key", [KEY, None])
def test_a_server_on_this_machine_is_asked_without_the_proxy(proxy, serve, mask, key):
    fake, server = serve(client={"api_key": key})
    assert mask.generate(server, ASK, "none").text == "Hello."
    assert fake.requests and not proxy.requests


@pytest.mark.parametrize(
    ("url", "key", "proxied"),
    [
        ("http://gpu.invalid", KEY, False),
        ("http://me:secret@gpu.invalid", None, False),
        ("https://localhost", KEY, False),
        ("https://gpu.invalid", KEY, True),
        ("http://gpu.invalid", None, True),
    ],
)
def test_a_proxy_is_used_only_where_it_cant_read_a_key(proxy, mask, monkeypatch, url, key, proxied):
    def create_connection(address, *_, **__):
        tried.append(address)
        raise OSError("Not in a test")

    tried = []
    monkeypatch.setattr(socket, "create_connection", create_connection)
    with Server(url, MODEL, api_key=key, retries=0) as server, pytest.raises(MaskingError):
        mask.generate(server, ASK, "none")
    assert [f"{host}:{port}" in proxy.url for host, port in tried] == [proxied]


def test_a_password_in_the_url_is_used_and_not_shown(serve, mask, caplog, monkeypatch):
    monkeypatch.setenv("MASKING_API_KEY", "another server's")
    caplog.set_level(logging.DEBUG)
    fake, _ = serve(key="Basic " + b64encode(f"me:{KEY}".encode()).decode())
    with Server(fake.url.replace("//", f"//me:{KEY}@"), MODEL) as server:
        assert mask.generate(server, ASK, "none").text == "Hello."
    assert KEY not in repr(server) + caplog.text


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("localhost:8000", {}, "URL must look like"),
        (f"http://localhost/v1?key={KEY}", {}, "no query"),
        (f"http://localhost:{KEY}", {}, "URL must look like"),
        ("http://localhost", {"api_key": f"{KEY}\n{KEY}"}, "no HTTP header can hold"),
        ("http://me:secret@localhost", {"api_key": KEY}, "only one of them"),
        ("http://localhost", {"api_key": KEY.encode()}, "must be a string, not bytes"),
        ("http://localhost", {"extra_body": {"temperature": 1}}, "can't set 'temperature'"),
        ("http://localhost", {"extra_body": {"a": {1}}}, "dict of JSON values"),
        ("http://localhost", {"extra_body": KEY}, "dict of JSON values"),
        ("http://localhost", {"timeout": 0}, "timeout must be"),
        ("http://localhost", {"retries": -1}, "retries must be"),
        ("http://localhost", {"cache_salt": KEY * 20}, "1 to 128 characters"),
    ],
)
def test_bad_settings_are_refused(url, options, cause):
    with pytest.raises(MaskingError, match=cause) as raised:
        Server(url, MODEL, **options)
    assert KEY not in str(raised.value)


ESCAPES = {
    "PHP's JSON": lambda key: json.dumps(key).replace("/", "\\/"),
    "Go's JSON": lambda key: json.dumps(key).replace("&", "\\u0026"),
    ".NET's JSON": lambda key: json.dumps(key).replace("+", "\\u002B"),
    "JSON in JSON": lambda key: json.dumps(json.dumps(key).replace("/", "\\/")),
    "a URL": lambda key: quote(key, safe=""),
    "HTML": lambda key: html.escape(key).replace("/", "&#x2F;"),
}


@pytest.mark.parametrize("escape", ESCAPES.values(), ids=ESCAPES)
def test_a_key_is_not_shown_however_the_server_escapes_it(serve, mask, escape):
    key = 'made/up+"key&s3cret'
    _, server = serve(Reply(status=401, body=f"Bad key {escape(key)}."), client={"api_key": key})
    with pytest.raises(MaskingError, match=r"Bad key \W*\*\*\*") as raised:
        mask.generate(server, ASK, "auto")
    assert "s3cret" not in str(raised.value)


def test_a_login_that_the_server_repeats_in_base64_is_not_shown(serve, mask):
    fake, _ = serve(key="Basic another")
    with (
        Server(fake.url.replace("//", f"//me:{KEY}@"), MODEL) as server,
        pytest.raises(MaskingError, match=r"Unauthorized: Basic \*\*\*'"),
    ):
        mask.generate(server, ASK, "none")


def test_the_refusal_of_sglangs_gateway_is_explained(serve, mask):
    said = (  # As sglang-router 0.3.2 answers a prompt of ids.
        "Failed to deserialize the JSON body into the target type: prompt: data did not match any "
        "variant of untagged enum StringOrArray at line 1 column 28"
    )
    _, server = serve(Reply(status=422, body=said), tokenize=404)
    with pytest.raises(MaskingError, match=r"SGLang's gateway.*one of its workers"):
        mask.generate(server, ASK, "auto")


def test_arguments_too_deep_to_check_are_rejected(serve, small):
    lists = {"type": "array", "items": {"$ref": "#/properties/x"}}
    _, server = serve(call("t", {"x": 0}).replace("0", "[" * 250 + "]" * 250))
    mask = ToolMask(small, [support.tool("t", {"x": lists})])
    turn = mask.generate(server, ASK, "required", max_new_tokens=999)
    assert not turn.calls and "deep" in turn.rejected[0].message


def test_without_httpx_only_making_a_server_fails():
    program = "import sys; sys.modules['httpx'] = None; from masking import Server; "
    program += "print('imported'); Server('http://localhost', 'model')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert re.search("MaskingError: Server needs httpx.*\\[server]", done.stderr)


def test_closing_a_stream_hangs_up_on_a_server_that_has_stalled(serve, mask):
    fake, server = serve(Reply("Hello there, you.", fault="stall", after=4))
    events = mask.stream(server, ASK, "none")
    next(events)
    events.close()
    assert fake.hung_up.wait(10)
    assert len(fake.bodies) == 1
