"""Templates that release 1096a04 replaced by ours, and that are now used as they are."""

from transformers import AutoTokenizer

_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ '<|tool|>' ~ m.tools if m.tools }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
_ASKS = "{{ '<|im_start|>system\nUse <tool_call>: ' ~ tools | tojson ~ '<|im_end|>\n' if tools }}"
SOURCES = {"asks_for_hermes": _ASKS + _TURNS, "tools_in_a_key": _TURNS}
TOOLS = [{"name": "ping", "parameters": {"type": "object", "properties": {}}}]


def tokenizer_with(name):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|tool|>", "<|tool_call|>", "<|/tool_call|>"])
    tokenizer.chat_template = SOURCES[name]
    return tokenizer
