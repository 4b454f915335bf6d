"""Templates and conversations for the tests of this layer."""

import copy

import pytest

from masking import ToolMask
from tests import support
from tests.support import HERMES_SOURCE

FOLDER = support.DATA / "chat_templates"
HERMES_3 = FOLDER / "NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja"
QWEN_2_5 = FOLDER / "Qwen-Qwen2.5-7B-Instruct.jinja"
QWEN_3_INSTRUCT = FOLDER / "Qwen-Qwen3-Instruct-2507.jinja"
QWEN_3 = FOLDER / "Qwen-Qwen3.jinja"

SETUPS = [
    *(pytest.param((kind, None), id=kind) for kind in (*support.TOKENIZERS, "legacy", "bytes")),
    *(
        pytest.param(("bytes", path), id=path.stem, marks=support.needs_data)
        for path in (HERMES_3, QWEN_2_5, QWEN_3_INSTRUCT, QWEN_3)
    ),
]


class Setup:
    """A tokenizer and a template, with transformers' own rendering as the reference."""

    def __init__(self, kind, template=None):
        self.kind, self.template = kind, template
        self.tokenizer = support.tokenizer(kind)

    def mask(self, tools=support.TOOLS):
        return ToolMask(self.tokenizer, tools, template=self.template)

    def reference(self, messages, tools=support.TOOLS, **keywords):
        if self.template is None:
            source = self.tokenizer.chat_template if self.kind == "granite" else HERMES_SOURCE
        else:
            source = self.template if isinstance(self.template, str) else self.template.read_text()
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=source,
            add_generation_prompt=True,
            return_dict=False,
            **keywords,
        )


def with_template(kind, source, special=()):
    """A copy of a tokenizer, with another template of its own and more special tokens."""
    tokenizer = copy.deepcopy(support.tokenizer(kind))
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = source
    return tokenizer


def says(role, content):
    return {"role": role, "content": content}


def calls(*arguments, text=""):
    made = [
        {"type": "function", "function": {"name": "browser_open", "arguments": given}}
        for given in arguments
    ]
    return {**says("assistant", text), "tool_calls": made}


HISTORY = [
    says("system", "Be <b>brief</b>."),
    says("user", "Open [both] pages, if 1 < 2. Café ☕\n\n"),
    calls({"url": "a.example?q=<é>"}, {"url": "b.example", "tab": 2}, text="Opening."),
    says("tool", "<html>A</html>"),
    says("tool", ""),
    says("assistant", "Both are open."),
    says("user", " Thanks"),
]
