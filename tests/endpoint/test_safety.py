"""Who may ask, what is refused, and what the log says."""

import inspect
import json
import random
import re
import socket
import sys
from itertools import product

import openai
import pytest

from masking import Local, MaskingError
from masking.endpoint.app import MAX_BODY
from masking.endpoint.chat import ChatRequest
from masking.endpoint.dialect import MAX_TOOLS
from masking.endpoint.errors import ApiError
from masking.endpoint.fields import MAX_CHOICES, MAX_MESSAGES
from masking.endpoint.server import listen
from tests.decoding.models import build
from tests.endpoint.support import (
    FEW,
    JSON,
    OPEN,
    error_of,
    finish,
    prepare,
    service,
    serving,
    user,
    wait_for,
)
from tests.support import ASK, tool

BODY = json.dumps({"messages": ASK})
NO_SUCH = {"type": "function", "function": {"name": "no_such"}}
LONG = {"name": "*" * 10_000}
CITY = {"type": "object", "required": ["city"]}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def post(api, body=BODY, **headers):
    return api.http.post(f"{api.url}/chat/completions", content=body, headers=JSON | headers)


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"messages": None}, "messages", "required"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": ["Hello"]}, "messages[0]", "dictionary"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "messages", "'king'"),
        ({"messages": [user([IMAGE])]}, "messages", "only text"),
        ({"messages": ASK * (MAX_MESSAGES + 1)}, "messages", f"at most {MAX_MESSAGES}"),
        ({"tools": [{}] * (MAX_TOOLS + 1)}, "tools", f"at most {MAX_TOOLS}"),
        ({"tools": [FEW[0], FEW[0]]}, "tools", "duplicate"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools", "Tool 1"),
        ({"tools": [tool("a", {"b": {"type": "strung"}})]}, "tools", "strung"),
        ({"tools": FEW, "tool_choice": NO_SUCH}, "tool_choice", "no_such"),
        ({"tools": FEW, "tool_choice": "sometimes"}, "tool_choice", "sometimes"),
        ({"tools": FEW, "tool_choice": {**NO_SUCH, "function": LONG}}, "tool_choice", "over 256"),
        ({"tools": FEW, "tool_choice": LONG["name"]}, "tool_choice", "is not a choice"),
        ({"n": MAX_CHOICES + 1}, "n", str(MAX_CHOICES)),
        ({"temperature": "hot"}, "temperature", "number"),
        ({"temperature": -1}, "temperature", "greater"),
        ({"max_tokens": 0}, "max_tokens", "greater"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"stop": ["a", 1]}, "stop[1]", "string"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 5}}}},
            "response_format",
            "type",
        ),
        *(
            ({"response_format": misplaced}, "response_format.json_schema", "'schema': {...}")
            for misplaced in (
                {"type": "json_schema", "json_schema": CITY},
                {"type": "json_object", "schema": CITY},
                {"type": "json_object", "value": CITY},
                {"type": "text", "json_schema": {"schema": CITY}},
                {"type": "json_object", "json_schema": {"schema": CITY}},
            )
        ),
        ({"logit_bias": {"5": 100}}, "logit_bias", "can't honour"),
        ({"guided_json": CITY}, "guided_json", "response format"),
        ({"structured_outputs": {"regex": "a+"}}, "structured_outputs", "can't honour"),
        ({"continue_final_message": True}, "continue_final_message", "a new one"),
        ({"add_generation_prompt": False}, "add_generation_prompt", "a new one"),
        ({"tools": FEW, "toolChoice": "none"}, "toolChoice", "as tool_choice"),
        ({"Max-Tokens": 5}, "Max-Tokens", "as max_tokens"),
        ({"logitBias": {"5": 100}}, "logit_bias", "can't honour"),
        ({"n_predict": 5}, "n_predict", "limit"),
        ({"repeat_penalty": 1.1}, "repeat_penalty", "repetition_penalty"),
        ({"deny": ["browser_*"]}, "deny", "object masking"),
        ({"extra_body": {"masking": {"deny": "*"}}}, "extra_body", "body itself"),
        ({"messages": [{**ASK[0], "images": ["AAAA"]}]}, "messages", "only text"),
        ({"messages": [{"role": "user", "text": "Hi"}]}, "messages", "'text'"),
        (
            {"messages": [*ASK, {"role": "assistant", "content": "A", "prefix": True}]},
            "messages",
            "prefix",
        ),
        ({"modalities": ["text", "audio"]}, "modalities", "text only"),
        ({"functions": [FEW[0]["function"]]}, "functions", "as tools"),
        ({"web_search_options": {}}, "web_search_options", "can't honour"),
        ({"store": True}, "store", "can't honour"),
        ({"masking": []}, "masking", "object"),
        ({"masking": {"alow": "a"}}, "masking.alow", "Did you mean 'allow'"),
        ({"masking": {"think": "hard"}}, "masking.think", "number of tokens"),
        ({"masking": {"max_masked_mass": 2}}, "masking.max_masked_mass", "less"),
        ({"tools": FEW, "masking": {"allow": "shell_*"}}, "masking.allow", "matches no tool"),
        ({"tools": FEW, "masking": {"deny": "shell_*"}}, "masking.deny", "matches no tool"),
        ({"tools": FEW, "masking": {"narrow": {"a": {}}}}, "masking.narrow", "'a'"),
        ({"tools": FEW, "masking": {"narrow": {"a": 1}}}, "masking.narrow", "must look like"),
        ({"tools": FEW, "tool_choice": "required", "masking": {"deny": "*"}}, "masking", "no tool"),
    ],
)
def test_a_400_names_the_field_and_the_cause(api, fields, param, cause):
    error = error_of(api.post(stream=True, **fields))
    assert (error["param"], error["type"]) == (param, "invalid_request_error")
    assert cause in error["message"] and len(error["message"]) < 2100 and not api.passes


def test_a_field_in_another_case_passes_beside_the_real_one_or_as_a_mere_hint(api):
    assert api.post(maxTokens=2, max_tokens=2, promptCacheKey="a", minTokens=0).is_success


def test_another_servers_fields_pass_where_they_ask_for_nothing(api):
    off = {"add_generation_prompt": True, "min_tokens": 0, "n_predict": -1, "repeat_penalty": 1.0}
    assert api.post(grammar="", thinking={"type": "disabled"}, **off).is_success


def test_every_field_of_openais_api_is_known():
    fields = openai.types.chat.completion_create_params.CompletionCreateParamsBase.__annotations__
    others = dict.fromkeys([*fields.keys() - ChatRequest.model_fields.keys(), "new"], 1)
    assert len(fields) > 30 and ChatRequest(messages=ASK, **others).query().ignored == ["new"]


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"n": NaN}', b"[" * 100_000])
def test_a_body_that_is_no_json_object(api, body):
    assert error_of(post(api, body))["code"] == "invalid_json"


def test_half_a_surrogate_pair_is_no_failure(api):
    assert api.post(messages=[user("Cut \ud83d")]).is_success
    error_of(api.post(tool_choice="\ud83d"))
    error_of(api.post(masking={"\ud83d": 1}))


def test_a_body_past_the_limit(api):
    assert f"{MAX_BODY:,}" in error_of(post(api, b" " * (MAX_BODY + 1)), 413)["message"]
    error_of(post(api, iter([b" " * MAX_BODY, b" "])), 413)  # Without a Content-Length.
    assert post(api, BODY.ljust(MAX_BODY)).is_success


def test_a_web_page_gets_nowhere(api):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain; application/json"):
        error_of(post(api, **{"content-type": kind}), 415)
    for host in ("example.com", "localhost.example.com:8000", "127.0.0.1.example.com"):
        assert error_of(post(api, host=host), 403)["code"] == "invalid_host"
    page = {"origin": "https://example.com", "access-control-request-method": "POST"}
    preflight = api.http.options(f"{api.url}/chat/completions", headers=page)
    assert preflight.status_code == 405 and not api.passes
    assert not any(name.startswith("access-control") for name in preflight.headers)
    for host in ("localhost:8000", "LOCALHOST", "[::1]:8000"):
        assert post(
            api, host=host, **{"content-type": "application/json; charset=utf-8"}
        ).is_success
    for path in ("docs", "openapi.json"):
        error_of(api.http.get(f"{api.root}/{path}"), 404)


def test_a_key(log):
    with serving(key="sesame") as api:
        assert api.chat().choices[0].message.content == "Hello."
        assert post(api, host="example.com", authorization="bearer sesame").is_success
        for wrong in ("", "Bearer", "Bearer sesam", "Basic sesame", "Bearer sésame".encode()):
            assert error_of(post(api, authorization=wrong), 401)["code"] == "invalid_api_key"
        with pytest.raises(openai.AuthenticationError):
            api.client.with_options(api_key="other").models.list()
        assert api.http.get(f"{api.root}/health").is_success
    assert "401 error=invalid_api_key" in str(log()) and "sesam" not in str(log())


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.com"])
def test_another_address_needs_a_key(host, monkeypatch):
    def create_server(address, family):
        raise OSError("Not in a test")

    monkeypatch.setattr(socket, "create_server", create_server)
    with pytest.raises(MaskingError, match="Set MASKING_SERVE_KEY"):
        listen(host, 0, None)
    with pytest.raises(MaskingError, match="Not in a test"):
        listen(host, 0, "sesame")


def test_a_schemas_reference_reads_no_file_and_fetches_nothing(api, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": "from the file"}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"
        api.says = '<tool_call>\n{"name": "a", "arguments": {"b": "mine"}}\n</tool_call>'
        for place in (url, (tmp_path / "schema.json").as_uri()):
            reply = api.post(tools=[tool("a", {"b": {"$ref": place}})], model=place)
            assert reply.status_code in (200, 400) and "from the file" not in reply.text
        error_of(api.post(messages=[user([{"type": "image_url", "image_url": {"url": url}}])]))
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_the_log_has_a_line_for_each_request_and_none_of_its_content(api, log):
    api.says = f"Secret.\n{OPEN}"
    messages, ours = [user("Secret")], {"cache_salt": "Secret"}
    usage = api.chat(messages, ours, tools=FEW).usage
    api.chunks(messages=messages, masking=ours, tools=FEW)
    api.post(messages=[{"role": "Secret"}])
    api.post(**{"line\nbreak" * 100: "Secret"}, max_tokens=1)
    api.before_pass = lambda text: {}[text]
    assert "Secret" not in error_of(api.post(messages=messages), 500)["message"]
    wait_for(lambda: len(log()) == 6)
    whole, streamed, refused, odd, traceback, failed = log()
    prompt, written = usage.prompt_tokens, usage.completion_tokens
    line = f"prompt={prompt} cached=%d completion={written} finish=tool_calls seconds=[0-9.]+"
    assert re.fullmatch("POST /v1/chat/completions 200 " + line % 0, whole)
    assert re.fullmatch("POST /v1/chat/completions 200 " + line % (prompt - 1), streamed)
    assert " 400 error=invalid_value param=messages " in refused and " 500 " in failed
    assert "\n" not in odd and len(odd) < 200 and traceback.startswith("KeyError at\n")
    assert "Secret" not in str(log()) and "browser_open" not in str(log())


SEED = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
        {"role": "user", "content": "Open it", "name": "Ann"},
        {
            "role": "assistant",
            "content": "{}",
            "reasoning_content": "So.",
            "tool_calls": [{"id": "a", "function": {"name": "browser_open", "arguments": "{}"}}],
        },
        {"role": "tool", "tool_call_id": "a", "content": "Done"},
    ],
    "tools": FEW,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": FEW}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "masking": {
        "allow": ["b*"],
        "deny": ["*l"],
        "think": 4,
        "focus": True,
        "cache_salt": "s",
        "max_calls": 1,
        "max_masked_mass": 1,
        "narrow": {"browser_open": {"tab": {"const": 1}}},
    },
    "temperature": 1,
    "top_p": 0.5,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "stop": ["a"],
    "n": 1,
    "logprobs": True,
    "top_logprobs": 1,
    "presence_penalty": 1,
    "repetition_penalty": 1.1,
    "stream_options": {"include_usage": True},
    "store": False,
    "prompt_cache_key": "k",
}
ODD_VALUES = [
    *(None, True, False, 0, -1, 2, 0.5, 1e-30, 1e308, 2**63, 10**400, -(2**63)),
    *("", " ", "*", "[", "auto", "function", "tool", "system", "assistant", "\ud800", "\0"),
    *("<|im_end|>", "[" * 2000, '{"a": 1e999}', [], [[]], [None], [{}], {}, {"": {}}),
    *({"type": "text"}, {"$ref": "#"}, json.loads("[" * 300 + "]" * 300)),
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def mutated(rng):
    request = json.loads(json.dumps(SEED))
    spots = list(places(request))
    for holder, key in rng.sample(spots, rng.randint(1, 2)):
        other, at = rng.choice(spots)
        holder[key] = json.loads(json.dumps(rng.choice([other[at], *rng.choices(ODD_VALUES, k=5)])))
    body = bytearray(json.dumps({**request, "max_tokens": 3}).encode())
    if rng.random() < 0.1:
        body[rng.randrange(len(body))] = rng.randrange(256)
    return bytes(body)


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_request_runs_or_gets_a_400():
    served, rng, outcomes = service(Local(build())), random.Random(0), []
    for _ in range(400):
        try:
            job = prepare(served, mutated(rng))
        except ApiError as error:
            outcomes.append(error.status)
        else:
            outcomes.append(finish(served, job).finish)
    assert 100 < outcomes.count(400) < 350
    assert set(outcomes) <= {400, "length", "stop"}


@pytest.mark.filterwarnings("ignore")
def test_json_that_all_but_fills_the_stack_runs_or_gets_a_400():
    """A parser may take a depth that the next function, one call further down, fails on."""
    served = service(Local(build()))
    turn = '{"messages": [{"role": "assistant", %s}]}'
    field = json.dumps({"messages": ASK, "tools": FEW[:1]})[:-1] + ", %s}"
    shapes = [
        turn % '"content": "DEEP"',
        turn % '"content": "a", "name": DEEP',
        turn % r'"tool_calls": [{"function": {"name": "a", "arguments": "{\"a\": DEEP}"}}]',
        field % '"tool_choice": DEEP',
        field % '"masking": {"think": DEEP}',
        field % '"masking": {"narrow": {"a": DEEP}}',
        field % '"tools": [{"name": "a", "other": DEEP}]',
        field
        % '"response_format": {"type": "json_schema", "json_schema": {"schema": {"a": DEEP}}}',
    ]
    full = sys.getrecursionlimit() - len(inspect.stack(0))
    for shape, depth in product(shapes, range(full - 24, full)):
        try:
            prepare(served, shape.replace("DEEP", "[" * depth + "]" * depth).encode())
        except ApiError as error:
            assert error.status == 400
