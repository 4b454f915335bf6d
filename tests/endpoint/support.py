"""The real server with a tiny model, which says what a test tells it to."""

import http.client
import json
import threading
import time
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import httpx
import openai
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from benchmarks.serve.running import running
from masking import Local, ToolMask
from masking.endpoint.chat import ChatCompletions
from masking.endpoint.server import HttpServer
from masking.endpoint.service import Service
from masking.mask import parts_of
from masking.tools.catalog import NO_TOOLS
from tests.decoding.models import TOKENIZER, build
from tests.support import ASK, TOOLS, call

OPEN = call("browser_open", {"url": "https://example.com"})
SCROLL = call("browser_scroll", {"direction": "down"})
RUN = call("shell_run", {"command": "ls"})
FEW = TOOLS[:2]
plain_mask = partial(ToolMask, tools=NO_TOOLS)
PLAIN = plain_mask(TOKENIZER)
_HEADER = b"<|im_start|>assistant\n"


class Endpoint:
    """Attributes:
    says: what the model writes in each turn. With None, it has its own mind.
    then_says: what it writes instead, if anything, once it has been told of a rejected call.
    passes: the text in a sequence's cache after each forward pass.
    batches: those texts, grouped by the pass that they shared.
    before_pass: is called with that text, before the pass.
    """

    def __init__(self, url, key, server):
        self._requests = server.server_state.tasks
        self.url, self.root = url, url.removesuffix("/v1")
        self.http = httpx.Client(trust_env=False, timeout=60)
        if not key:  # So that both clients are one tenant.
            self.http.headers["authorization"] = "Bearer none"
        self.client = openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=60)
        self.reset()

    def reset(self):
        """A request outlives its reply for a moment, and would log into the next test."""
        wait_for(lambda: not self._requests)
        self.says, self.before_pass = "Hello.", lambda text: None
        self.passes, self.batches, self.then_says = [], [], None

    @property
    def prompt(self):
        """The text before the latest turn."""
        return self.passes[-1].rpartition(_HEADER.decode())[0]

    def chat(self, messages=ASK, masking=None, **fields):
        """A completion, checked against the client's own types, which it doesn't do itself."""
        extra = {"extra_body": {"masking": masking}} if masking else {}
        create = self.client.chat.completions.with_raw_response.create
        reply = create(**{"model": "any", "messages": messages, **extra, **fields})
        return ChatCompletion.model_validate_json(reply.text, strict=True)

    def post(self, **fields):
        body = json.dumps({"messages": ASK, **fields})
        return self.http.post(f"{self.url}/chat/completions", content=body, headers=JSON)

    def chunks(self, **fields):
        """The chunks of a stream that ends well, as JSON."""
        reply = self.post(stream=True, **fields)
        assert reply.headers["content-type"].startswith("text/event-stream"), reply.text
        *events, done = data_of(reply)
        assert done == "[DONE]"
        for event in events:
            ChatCompletionChunk.model_validate_json(event, strict=True)
        return [json.loads(event) for event in events]

    def streamed(self, messages=ASK, **fields):
        """A completion, as the client's helper puts it together from a stream."""
        stream = self.client.chat.completions.create(
            model="any",
            messages=messages,
            stream=True,
            stream_options={"include_usage": True},
            **fields,
        )
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in stream:
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def send(self, **fields):
        """A connection with a request on it, whose reply nobody has read."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        body = json.dumps({"messages": ASK, **fields})
        connection.request("POST", "/v1/chat/completions", body, JSON)
        return connection

    def steer(self, runner, forward, chunks):
        held = [cache.ids + ids for cache, ids, _ in chunks]
        texts = [TOKENIZER.decode(ids) for ids in held]
        for text in texts:
            self.before_pass(text)
        self.passes += texts
        self.batches.append(texts)
        output = forward(runner, chunks)
        for ids, logits in zip(held, output if self.says is not None else (), strict=False):
            for back in range(len(logits)):
                past, _, said = _decode(ids[: len(ids) - back]).rpartition(_HEADER)
                says = (b"was not run" in past and self.then_says) or self.says
                rest = _VOCABULARY.encode(says.encode()[len(said) :])
                logits[-1 - back, rest[0] if rest else TOKENIZER.eos_token_id] += 100
        return output


JSON = {"content-type": "application/json"}
_VOCABULARY = parts_of(PLAIN).vocabulary  # In bytes, since a pass may end inside a character.
_decode = _VOCABULARY.decode


def service(model, plain=PLAIN, **options):
    """What the server runs, for tests that have more requests than HTTP has time for."""
    return Service(model, plain, "tiny", **options)


def prepare(service, body=None, **fields):
    """A request's job, or the `ApiError` that a client would get."""
    return service.prepare(ChatCompletions(body or json.dumps(fields).encode(), "tiny").query)


def finish(service, job):
    """The job's last turn, as the client would get it."""
    pieces = job.requests[-1]
    while not isinstance(pieces, list):  # It is a request: the first, or a second try.
        *_, (request, turn) = service.backend.engine().run([pieces])
        pieces = service.pieces(job, request, turn)
    return pieces[-1]


@contextmanager
def serving(model=None, key=None, plain=PLAIN, **options):
    own = build(num_hidden_layers=1) if model is None else None
    server = HttpServer(service(model or Local(own), plain, **options), key)
    with running(server) as url:
        endpoint = Endpoint(url, key, server)
        if own:
            own.endpoint = endpoint
        with endpoint.http, endpoint.client:
            yield endpoint


def data_of(reply):
    return [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]


def deltas(chunks):
    return [choice["delta"] for chunk in chunks for choice in chunk["choices"]]


def called(completion):
    calls = completion.choices[0].message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def computed(completion):
    usage = completion.usage
    return usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens


def answered(messages, completion, result="ok"):
    """The history with this turn, and with a result for each of its calls."""
    turn = completion.choices[0].message.model_dump(exclude_none=True)
    ids = [call["id"] for call in turn.get("tool_calls", ())]
    return [*messages, turn, *({"role": "tool", "tool_call_id": i, "content": result} for i in ids)]


def user(text):
    return {"role": "user", "content": text}


def error_of(reply, status=400):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def wait_for(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.005)
    raise AssertionError("It never happened.")


class Brake:
    """For `before_pass`: holds up the passes whose text has `word`, until it is released."""

    def __init__(self, word=""):
        self.word, self.reached, self.released = word, threading.Event(), threading.Event()

    def __call__(self, text):
        if self.word in text:
            self.reached.set()
            assert self.released.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.released.set()
