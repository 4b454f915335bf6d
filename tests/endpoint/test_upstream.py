"""In front of another server."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from masking import Server
from tests.decoding.models import TOKENIZER
from tests.endpoint.support import FEW, OPEN, answered, called, data_of, error_of, serving, user
from tests.serving.fake import BLOCK, MODEL, FakeServer, Reply
from tests.support import ASK


@pytest.fixture(scope="module")
def both():
    with (
        FakeServer(TOKENIZER, key="Bearer upstream") as fake,
        Server(fake.url, MODEL, api_key="upstream", retries=0) as server,
        serving(server, key="ours") as api,
    ):
        yield fake, api


def test_a_loop_hits_the_servers_cache_on_one_worker(both):
    fake, api = both
    fake.script = [Reply(OPEN), Reply("Done."), Reply("Hello.")]
    fields = {"tools": FEW, "temperature": 0.5, "seed": 3, "extra_body": {"cache_salt": "tenant"}}
    first = api.chat(tool_choice="required", **fields)
    second = api.streamed(answered(ASK, first), **fields)
    api.chat([user("Another conversation")])
    assert called(first) == [("browser_open", {"url": "https://example.com"})]
    assert second.choices[0].message.content == "Done."
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - BLOCK
    keys = [headers["x-session-id"] for headers, _ in fake.requests[-3:]]
    assert keys[0] == keys[1] != keys[2]
    sent = fake.bodies[-3]
    assert (sent["temperature"], sent["seed"]) == (0.5, 3) and "ours" not in json.dumps(sent)
    assert sent["cache_salt"] == fake.bodies[-2]["cache_salt"] != fake.bodies[-1]["cache_salt"]
    assert "browser_open" in json.dumps(sent["response_format"])


def test_requests_reach_the_server_at_the_same_time(both):
    fake, api = both
    gate = threading.Barrier(20)
    fake.script = [Reply(gate=gate) for _ in range(20)]
    with ThreadPoolExecutor(20) as pool:
        texts = pool.map(lambda _: api.chat().choices[0].message.content, range(20))
    assert list(texts) == ["Hello."] * 20


def test_what_needs_logits_is_refused_and_a_failure_is_a_502(both):
    fake, api = both
    api.http.headers["authorization"] = "Bearer ours"
    assert error_of(api.post(logprobs=True, stream=True))["param"] == "logprobs"
    guarded = api.post(masking={"max_masked_mass": 0.5})
    assert error_of(guarded)["param"] == "masking.max_masked_mass"
    assert error_of(api.post(messages=[user("z " * 4096)]))["code"] == "context_length_exceeded"
    fake.script = [Reply(status=500), Reply(fault="drop", after=2), Reply(OPEN)]
    assert error_of(api.post(), 502)["code"] == "upstream_failed"
    assert json.loads(data_of(api.post(stream=True))[-1])["error"]["code"] == "upstream_failed"
    ignored = api.post(tools=FEW, tool_choice="none")
    assert "ignored the constraint" in error_of(ignored, 502)["message"]
    fake.script = [Reply(status=400), Reply(status=404)]
    refused = error_of(api.post())
    assert refused["code"] == "upstream_refused" and "It went wrong." in refused["message"]
    error_of(api.post(), 502)
