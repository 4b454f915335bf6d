"""Requests beside each other."""

import json
import socket
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from masking import Local, MaskingError
from masking.endpoint import app, chat, server
from tests.decoding.models import build
from tests.endpoint.support import (
    FEW,
    OPEN,
    SCROLL,
    Brake,
    called,
    data_of,
    error_of,
    serving,
    user,
    wait_for,
)


def text_of(connection):
    with connection.getresponse() as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def test_requests_share_each_pass_while_a_long_prompt_is_read(api):
    api.says = "QWERTZUIOP"
    with Brake() as api.before_pass:
        huge = api.send(messages=[user("HUGE " * 500)])
        assert api.before_pass.reached.wait(60)
        assert api.http.get(f"{api.root}/health").is_success
        small = api.send(messages=[user("Small")], stream=True).getresponse()
    assert text_of(huge) == api.says and b"[DONE]" in small.read()
    shared = [texts for texts in api.batches if len(texts) == 2]
    assert len(shared) >= 5 and shared[0][0].count("HUGE") < 500  # It was still being read.


def test_the_choices_of_one_request_share_their_prompt_and_their_passes(api):
    completion = api.chat([user("Once. " * 20)], n=3, temperature=1)
    assert [choice.message.content for choice in completion.choices] == ["Hello."] * 3
    assert len(api.batches[0]) == 1 and len(api.batches[-1]) == 3


@pytest.mark.parametrize("failure", [MemoryError, MaskingError, TimeoutError])
def test_a_request_that_fails_ends_no_other(api, failure):
    def fail(text):
        if "Bad" in text and "Hel" in text:
            raise failure("It broke.")

    api.before_pass = fail
    good = api.send()
    assert error_of(api.post(messages=[user("Bad")]), 500)["type"] == "server_error"
    assert "error" in json.loads(data_of(api.post(messages=[user("Bad")], stream=True))[-1])
    assert text_of(good) == api.chat().choices[0].message.content == "Hello."


def test_a_stream_sends_each_call_at_once_and_is_kept_alive_meanwhile(api, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE", 0.01)
    api.says = f"{OPEN}\n{SCROLL}"
    with Brake(f'{OPEN}\n<tool_call>\n{{"name": "browser_scroll"') as api.before_pass:
        lines = api.send(tools=FEW, stream=True).getresponse()
        assert b"browser_open" in next(line for line in lines if b"tool_calls" in line)
        assert [next(lines) for _ in range(4)] == [b"\n", b": keep-alive\n"] * 2
    assert b"browser_scroll" in lines.read()
    assert len(called(api.streamed(tools=FEW))) == 2


def test_a_full_queue_is_a_429_and_a_client_that_leaves_frees_its_place(monkeypatch, log):
    monkeypatch.setattr(app, "MAX_RUNNING", 1)
    monkeypatch.setattr(app, "MAX_WAITING", 1)
    with serving() as api:
        with Brake() as api.before_pass:
            first = api.send()
            assert api.before_pass.reached.wait(60)
            waiting = api.send(messages=[user("Leaves")], stream=True)
            waiting.getresponse().readline()
            with pytest.raises(openai.RateLimitError) as refused:
                api.chat()
            assert refused.value.response.headers["retry-after"] == "1"
            waiting.close()
            wait_for(lambda: any("error=hung_up" in line for line in log()))
            third = api.send(stream=True).getresponse()
            assert third.status == 200
        assert text_of(first) == "Hello." and b"[DONE]" in third.read()
        assert not any("Leaves" in text for text in api.passes)


def test_a_client_that_does_not_read_holds_no_place(monkeypatch):
    monkeypatch.setattr(app, "MAX_RUNNING", 1)
    with serving() as api:
        api.says = "0123456789" * 40
        unread = api.send(stream=True, logprobs=True, top_logprobs=20, n=8, temperature=1)
        unread.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        assert api.chat([user("Second")], max_tokens=2).choices[0].finish_reason == "length"
        unread.close()


def test_large_bodies_are_read_one_at_a_time_and_hold_up_no_small_one(api, monkeypatch, log):
    def read(body, model):
        seen.append(body.strip()[-3:])
        brake(body.decode())
        return read_body(body, model)

    seen, large = [], "Large" + " " * app.LARGE_BODY
    read_body = chat.read_body
    monkeypatch.setattr(chat, "read_body", read)
    with Brake("Large") as brake:
        first = api.send(padding=large, max_tokens=11)
        assert brake.reached.wait(60)
        api.send(padding=large, max_tokens=22).close()
        wait_for(lambda: any("error=hung_up" in line for line in log()))
        assert api.post(max_tokens=33).is_success
    assert text_of(first) == "Hello." and seen == [b"11}", b"33}"]


def test_shutting_down_lets_a_short_request_finish_and_fails_a_long_one(monkeypatch):
    monkeypatch.setattr(server, "GRACE", 0.5)
    with ThreadPoolExecutor() as pool, serving() as api:
        api.says = "0123456789" * 400
        with Brake() as api.before_pass:
            long = api.send(stream=True).getresponse()
            short = api.send(stream=True, max_tokens=1).getresponse()
        replies = pool.submit(long.read), pool.submit(short.read)
    assert b"shutting_down" in replies[0].result() and b"[DONE]" in replies[1].result()


def test_an_idle_server_holds_nothing_of_a_request_that_was_given_up(log):
    def hold_up(_, __, inputs):
        caches.append(weakref.ref(inputs["cache"]))
        brake("")

    model, caches = build(), []
    with serving(Local(model, cache_bytes=0)) as api:
        model.register_forward_pre_hook(hold_up, with_kwargs=True)
        with Brake() as brake:
            connection = api.send()
            assert brake.reached.wait(60)
            connection.close()
            wait_for(lambda: any("error=hung_up" in line for line in log()))
        wait_for(lambda: caches[0]() is None)
    assert len(caches) == 1
