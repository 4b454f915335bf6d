"""Tokenizers, tiny models and a small catalog for all tests."""

import json
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

HERMES_SOURCE = (files("masking") / "templates" / "hermes.jinja").read_text(encoding="utf-8")
HERMES_TAGS = [f"<{s}{tag}>" for tag in ("tool_call", "tool_response", "think") for s in ("", "/")]
GRANITE = "ibm-granite/granite-4.0-350m"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = ("granite", "smol", "sentencepiece")
DATA = Path(__file__).parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def tool(name, properties=None, required=None, **schema):
    """A tool in OpenAI's Chat shape. Every property is required unless `required` says less."""
    properties = properties or {}
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required, **schema}
    function = {"name": name, "description": f"Runs {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def call(name, arguments):
    """A call as a Hermes template writes it."""
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


TOOLS = [
    tool("browser_open", {"url": {"type": "string"}, "tab": {"type": "integer"}}, ["url"]),
    tool("browser_scroll", {"direction": {"enum": ["up", "down"]}}),
    tool("browser_close"),
    tool("shell_run", {"command": {"type": "string"}}),
    tool("shell_kill", {"pid": {"type": "integer", "minimum": 1, "maximum": 99}}),
]
ASK = [{"role": "user", "content": "Open example.com"}]

_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def tokenizer(kind):
    """One of TOKENIZERS, or a trained variant. It is shared: copy it before you change it.

    `sentencepiece` has no tag tokens, and merges text across the parts of a call.
    `legacy` has tag tokens, and adds a space after every added token.
    `bytes` is byte-level, with tag tokens and a ChatML frame, like Qwen's.
    """
    if kind in ("granite", "smol"):
        return AutoTokenizer.from_pretrained(GRANITE if kind == "granite" else SMOL)
    backend = _train_byte_level() if kind == "bytes" else _train_sentencepiece(kind == "legacy")
    backend.add_special_tokens(["<|pad|>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"])
    if kind != "sentencepiece":
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in HERMES_TAGS])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|pad|>", chat_template=_CHATML
    )


def _corpus():
    calls = [
        call("browser_open", {"url": "https://example.com", "tab": 2}),
        call("browser_scroll", {"direction": "down"}),
        call("browser_close", {}),
        call("shell_run", {"command": 'ls -la /tmp && echo "done"'}),
        call("shell_kill", {"pid": 42, "force": True, "signals": [1, 9.5, None]}),
    ]
    prose = "The quick brown fox jumps over the lazy dog. system user assistant café 0123456789"
    thought = "<think>\nLet me see.\n</think>\n\n"
    return [prose, thought + calls[0], *calls, *(f"{a}\n{b}" for a in calls for b in calls)]


def _train_sentencepiece(legacy):
    scheme = "always" if legacy else "first"
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    reserved = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=520, special_tokens=reserved, show_progress=False)
    backend.train_from_iterator(_corpus(), trainer)
    settings = json.loads(backend.to_str())
    settings["added_tokens"] = settings["added_tokens"][:1]  # Bytes are ordinary tokens.
    return Tokenizer.from_str(json.dumps(settings))


def _train_byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_corpus(), trainer)
    return backend


def tiny_model(tokenizer, seed=0, extra_logits=0, **config):
    """A random two-layer model over `tokenizer`."""
    torch.manual_seed(seed)
    settings = {
        "vocab_size": len(tokenizer) + extra_logits,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 8192,
        "initializer_range": 0.5,  # Wide logits, so that rounding never decides an argmax.
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    return LlamaForCausalLM(LlamaConfig(**settings | config)).eval()


# Hermes calls in a ChatML frame, with an empty think block when thinking is off.
TEMPLATE_WITH_EMPTY_THINK = """\
<|im_start|>system
{% for tool in tools or [] %}
{{ tool | tojson }}
{% endfor %}
<|im_end|>
{% for m in messages %}
<|im_start|>{{ "user" if m.role == "tool" else m.role }}
{% if m.role == "tool" %}
<tool_response>
{{ m.content }}
</tool_response>{% else %}{{ m.content }}{% endif %}
{% for c in m.tool_calls or [] %}{{ "\\n" if m.content or not loop.first }}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{{ "<think>\\n\\n</think>\\n\\n" if enable_thinking is false }}{% endif %}"""


def lines_run(function, *arguments):
    """Work, counted in the lines of this package that run, since a clock is no fit for a test."""
    lines, tracer = 0, sys.gettrace()

    def count(frame, event, _):
        nonlocal lines
        lines += event == "line"
        return count if frame.f_globals.get("__name__", "").startswith("masking") else None

    sys.settrace(count)
    try:
        function(*arguments)
    finally:
        sys.settrace(tracer)
    return lines


def custom(name, definition, syntax="lark"):
    """A custom tool, as the Responses API defines one."""
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": name, "description": f"Runs {name}.", "format": grammar}


PATCH_TOOL = custom(
    "apply_patch",
    """start: "*** Begin Patch" LF file+ "*** End Patch" LF?
file: "*** Add File: " path ("+" line)+ | "*** Update File: " path (/[-+ ]|@@/ line)+
path: /.+/ LF
line: /.*/ LF
%import common.LF
""",
)
PATCH = """*** Begin Patch
*** Update File: a.py
@@ def f():
-\tprint("café")
+\tprint('a\\n', {"b": [1]}):
*** End Patch
"""
