"""Requests in the shapes that Codex and Claude Code send: on every template, and damaged."""

import json
import re
from copy import deepcopy

import pytest

from masking import Local
from masking.endpoint.errors import ApiError
from masking.endpoint.messages import Messages
from masking.endpoint.responses import Responses
from tests.decoding.models import build, shared
from tests.endpoint.support import plain_mask, service
from tests.formats.support import READABLE, tokenizer_for
from tests.support import custom

SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}, "required": ["cmd"]}


def function(name, about, **more):
    schema = {"type": "object", "properties": {"cmd": {"type": "string", "description": about}}}
    return {"type": "function", "name": name, "description": "It.", "parameters": schema, **more}


def space(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": [*tools]}


def says(role, *texts, kind="input_text"):
    return {"role": role, "content": [{"type": kind, "text": text} for text in texts]}


# Each text that the model must read is a word like Q1.
CODEX = {
    "model": "local",
    "tools": [
        function("exec_command", "Q1", strict=False),
        space("goals", function("get_goal", "Q2")),
        custom("apply_patch", 'start: "Q3"'),
        {"type": "tool_search", "execution": "client", "parameters": SCHEMA},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "reasoning": {"summary": "auto"},
    "text": {"verbosity": "low"},
    "input": [
        {"type": "additional_tools", "role": "developer", "tools": [function("wait", "Q5")]},
        says("developer", "Q6"),
        says("developer", "Q7", "Q8"),
        says("user", "Q9"),
        says("user", "Q10"),
        {"type": "reasoning", "summary": [], "encrypted_content": None},
        says("assistant", "Q11", kind="output_text"),
        {"type": "function_call", "call_id": "a", "name": "get_goal", "namespace": "goals"}
        | {"arguments": '{"cmd": "Q12"}'},
        {"type": "function_call_output", "call_id": "a", "output": "Q13"},
        {"type": "custom_tool_call", "call_id": "b", "name": "apply_patch", "input": "Q14"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Q15"},
        {"type": "tool_search_call", "call_id": "c", "arguments": {"cmd": "Q16"}},
        {"type": "tool_search_output", "call_id": "c"}
        | {"tools": [space("agents", function("spawn", "Q17", defer_loading=True))]},
        says("assistant", "Q18", kind="output_text"),
        says("developer", "Q19"),
        says("user", "Q20"),
        says("user", "Q21"),
    ],
}
CLAUDE_CODE = {
    "model": "local",
    "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "high"},
    "system": says("system", "x-anthropic-billing-header: v=1;", "Q1", "Q2", kind="text")[
        "content"
    ],
    "tools": [
        {"name": "Bash", "input_schema": function("", "Q3")["parameters"]},
        {"name": "Cron", "description": "Q4", "input_schema": SCHEMA, "defer_loading": True},
        {"name": "ToolSearch", "input_schema": SCHEMA},
    ],
    "messages": [
        says("user", "Q6", "Q7", kind="text"),
        {"role": "system", "content": "Q8"},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hmm.", "signature": ""},
                {"type": "tool_use", "id": "a", "name": "ToolSearch", "input": {"cmd": "Q9"}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "tool_result", "tool_use_id": "a"}
                | {"content": [{"type": "tool_reference", "tool_name": "Cron"}]},
                {"type": "text", "text": "Q10"},
            ],
        },
        says("system", "Q11", kind="text"),
    ],
}
# Each request, the field of its history, and the length of that in the agent's first request.
SHAPES = [(Responses, CODEX, "input", 5), (Messages, CLAUDE_CODE, "messages", 2)]


def prompt(served, dialect, body):
    return served.prepare(dialect(json.dumps(body).encode(), "tiny").query).requests[0].prompt


@pytest.mark.parametrize("name", READABLE)
def test_the_model_reads_all_of_a_request_on_every_template(name):
    tokenizer = tokenizer_for(name)
    model = build(tok=tokenizer, num_hidden_layers=1)
    served = service(Local(model), plain_mask(tokenizer))
    for dialect, body, field, first in SHAPES:
        for asked in body, body | {field: body[field][:first]}:
            wanted = set(re.findall(r"Q\d+", json.dumps(asked)))
            wanted -= {"Q4"} if dialect is Messages and asked is not body else set()
            read = tokenizer.decode(prompt(served, dialect, asked))
            assert set(re.findall(r"Q\d+", read)) == wanted


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from () if key in ("parameters", "input_schema") else places(value[key], (*path, key))


@pytest.mark.parametrize(("dialect", "body"), [shape[:2] for shape in SHAPES])
def test_a_wrong_value_anywhere_is_served_or_gets_a_400(dialect, body):
    served, refused = service(Local(shared())), 0
    for *path, last in places(body):
        for wrong in None, [{}], {"type": []}:
            inner = damaged = deepcopy(body)
            for key in path:
                inner = inner[key]
            inner[last] = wrong
            try:
                prompt(served, dialect, damaged)
            except ApiError as error:
                assert error.status == 400
                refused += 1
    assert refused > 100
