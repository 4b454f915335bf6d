"""Requests beside each other."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import openai
import pytest

from masking import MaskingError
from masking.endpoint import app, scheduler, server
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


@pytest.fixture(autouse=True)
def endless_patience(monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE", 600)


def text_of(connection):
    with connection.getresponse() as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


def test_requests_take_turns_between_tokens_and_chunks_of_a_prompt(api):
    api.says = "QWERTZUIOP"
    with Brake() as api.before_pass:
        huge = api.send(messages=[user("HUGE " * 500)])
        assert api.before_pass.reached.wait(60)
        assert api.http.get(f"{api.root}/health").is_success
        small = api.send(messages=[user("Small")], stream=True).getresponse()
    assert text_of(huge) == api.says and b"[DONE]" in small.read()
    order = ["HUGE" in text for text in api.passes]
    assert len(list(groupby(order))) >= 10
    assert api.passes[order.index(False) + 1].count("HUGE") < 500  # It was still being read.


def test_a_step_that_drags_on_holds_up_nobody(api, monkeypatch):
    monkeypatch.setattr(scheduler, "PATIENCE", 0.02)
    with Brake("Slow") as api.before_pass:
        slow = api.send(messages=[user("Slow")])
        assert api.before_pass.reached.wait(60)
        assert api.chat().choices[0].message.content == "Hello."
    assert text_of(slow) == "Hello."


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
    monkeypatch.setattr(scheduler, "MAX_RUNNING", 1)
    monkeypatch.setattr(scheduler, "MAX_WAITING", 1)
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
    monkeypatch.setattr(scheduler, "MAX_RUNNING", 1)
    with serving() as api:
        unread = api.send(stream=True)
        assert api.chat().choices[0].message.content == "Hello."
        unread.close()


def test_shutting_down_lets_a_short_request_finish_and_fails_a_long_one(monkeypatch):
    monkeypatch.setattr(server, "GRACE", 0.5)
    with ThreadPoolExecutor() as pool, serving() as api:
        api.says = "0123456789" * 400
        with Brake() as api.before_pass:
            long = api.send(stream=True).getresponse()
            short = api.send(stream=True, max_tokens=1).getresponse()
        replies = pool.submit(long.read), pool.submit(short.read)
    assert b"shutting_down" in replies[0].result() and b"[DONE]" in replies[1].result()
