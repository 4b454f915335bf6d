"""A small server on loopback that follows vLLM's protocol, and misbehaves when told to."""

import json
import select
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

MODEL = "fake-model"
BLOCK = 16


@dataclass
class Reply:
    """What to do with one request for a completion."""

    says: str | list[int] = "Hello."
    """Text, which gets the end-of-turn token, or the exact ids."""
    status: int = 200
    body: str = '{"error": {"message": "It went wrong."}}'
    retry_after: str | None = None
    fault: str | None = None
    """After `after` tokens: "drop", "close", "stall", "garbage", "error" or "abort"."""
    after: int = 0
    ids: bool = True
    late_finish: bool = False
    """Send the finish reason in a chunk of its own."""
    gate: threading.Barrier | None = None


class FakeServer(ThreadingHTTPServer):
    """Answers with `script`, in order, and then with `default(request)`.

    Args:
        tokenize: the status of /tokenize.
        text_prompts: "echoed" as ids, "taken" without that, or "refused".

    Attributes:
        models: what /v1/models lists, or None to hide that path.
        tokenizer_limit: the `max_model_len` of /tokenize, which on SGLang is not the window.
        requests: the headers and the body of each completion that was asked for.
    """

    request_queue_size = 128

    def __init__(
        self, tokenizer, *script, window=4096, tokenize=200, text_prompts="echoed", key=None
    ):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokenizer, self.window, self.tokenize, self.key = tokenizer, window, tokenize, key
        self.text_prompts = text_prompts
        self.script = [reply if isinstance(reply, Reply) else Reply(reply) for reply in script]
        self.default = lambda request: Reply()
        self.models = [{"id": MODEL, "max_model_len": window}]
        self.tokenizer_limit = window
        self.requests, self.paths, self.cache = [], [], []
        self.lock, self.hung_up = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """A client that hangs up is no error here."""

    @property
    def bodies(self):
        return [body for _, body in self.requests]

    def encode(self, text):
        with self.lock:
            return self.tokenizer.encode(text, add_special_tokens=False)

    def cached(self, body, written):
        """Whole blocks of an earlier request with the same salt, as vLLM counts them."""
        salt, prompt = body.get("cache_salt"), body["prompt"]
        held = [ids for other, ids in self.cache if other == salt]
        self.cache.append((salt, prompt + written))
        ends = range(0, len(prompt), BLOCK)
        return max((n for n in ends for ids in held if ids[:n] == prompt[:n]), default=0)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        if self.path != "/v1/models" or self.server.models is None:
            return self.answer(404, {"detail": "Not Found"})
        return self.answer(200, {"object": "list", "data": self.server.models})

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.paths.append(self.path)
        sent = self.headers.get("authorization")
        if server.key and sent != server.key:
            return self.answer(401, {"error": f"Unauthorized: {sent}"})
        if self.path == "/tokenize" and server.tokenize != 200:
            return self.answer(server.tokenize, {"detail": "Not here"})
        if self.path == "/tokenize":
            ids = server.encode(body["prompt"])
            return self.answer(
                200, {"count": len(ids), "max_model_len": server.tokenizer_limit, "tokens": ids}
            )
        if self.path != "/v1/completions":
            return self.answer(404, {"detail": "Not Found"})
        if body["model"] != MODEL:
            return self.answer(
                404, {"error": {"message": f"The model `{body['model']}` is absent."}}
            )
        if not body.get("stream"):
            return self.sample(body)
        if len(body["prompt"]) + body.get("max_tokens", 16) > server.window:
            return self.answer(400, {"error": {"message": "max_tokens is too large.", "code": 400}})
        with server.lock:
            server.requests.append((self.headers, body))
            reply = server.script.pop(0) if server.script else None
        reply = reply or server.default(body)
        if reply.gate:
            reply.gate.wait(20)
        if reply.status != 200:
            return self.answer(reply.status, reply.body, reply.retry_after)
        return self.complete(body, reply)

    def sample(self, body):
        server, prompt = self.server, body["prompt"]
        if isinstance(prompt, str) and server.text_prompts == "refused":
            return self.answer(400, {"error": {"message": "The prompt must be token ids."}})
        ids = server.encode("<|im_start|>é, the quick brown fox.")[: body["max_tokens"]]
        text = server.tokenizer.decode(ids, skip_special_tokens=True)
        choice = {"text": text, "token_ids": ids}
        if server.text_prompts == "echoed":
            choice["prompt_token_ids"] = server.encode(prompt)
        return self.answer(200, {"choices": [choice]})

    def answer(self, status, body, retry_after=None):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        if retry_after:
            self.send_header("retry-after", retry_after)
        self.end_headers()
        self.wfile.write(data)

    def complete(self, body, reply):
        server, ids = self.server, reply.says
        if isinstance(ids, str):
            ids = [*server.encode(ids), server.tokenizer.eos_token_id]
        limit = body.get("max_tokens", 16)
        ids, finish = ids[:limit], "length" if len(ids) > limit else "stop"
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        self.write(b": keep-alive\r\n\r\n")
        for n, token in enumerate(ids):
            if reply.fault and n == reply.after:
                return self.fail(reply.fault)
            last = n == len(ids) - 1 and not reply.late_finish
            # Real servers leave U+2028 unescaped, and it is no line break in an event stream.
            choice = {"text": "\u2028", "finish_reason": finish if last else None}
            sends_ids = reply.ids and body.get("return_token_ids")
            self.event({"choices": [choice | {"token_ids": [token] if sends_ids else None}]})
        if reply.late_finish:
            self.event({"choices": [{"text": "", "token_ids": [], "finish_reason": finish}]})
        if body.get("stream_options", {}).get("include_usage"):
            details = {"cached_tokens": server.cached(body, ids)}
            usage = {"prompt_tokens": len(body["prompt"]), "prompt_tokens_details": details}
            self.event({"choices": [], "usage": usage})
        self.write(b"data: [DONE]\n\n")
        return self.write(b"")

    def fail(self, fault):
        # After a body that ends properly, the client sends its retry on the same connection.
        # Closing that would lose the retry whenever it won the race.
        self.close_connection = fault in ("drop", "stall")
        if fault == "stall":
            # All that a client sends after its request is the end of the connection.
            if select.select([self.connection], [], [], 20)[0]:
                self.server.hung_up.set()
        elif fault == "garbage":
            self.write(b"data: {not json\n\n")
        elif fault == "error":
            self.event({"error": {"message": "The engine died.", "code": 500}})
        elif fault == "abort":
            self.event({"choices": [{"text": "", "token_ids": [], "finish_reason": "abort"}]})
        if fault != "drop":
            self.write(b"")

    def event(self, value):
        data = f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode()
        self.write(data[:20])  # A chunk may end anywhere.
        self.write(data[20:])

    def write(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
