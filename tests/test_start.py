"""What a process loads on its way to a first call."""

import gc
import json
import subprocess
import sys

import pytest

from masking import MaskingError, ToolMask
from tests.support import TOOLS

PROGRAM = """
import gc, json, sys
from masking import Choice, LlamaCpp, ToolMask

path, tools = sys.argv[1], json.loads(sys.argv[2])
mask = ToolMask.from_pretrained(path, tools, faithful=False)
ask = [{"role": "user", "content": "Go"}]
choice = Choice.specified("shell_kill", max_calls=1)
print(mask.generate(LlamaCpp(path), ask, choice).calls[0].name)
print([name for name in ("jsonschema", "transformers.models") if name in sys.modules])
print(gc.isenabled(), gc.get_freeze_count())
"""


def test_a_call_on_a_gguf_needs_neither_jsonschema_nor_transformers_models(tmp_path):
    pytest.importorskip("llama_cpp")
    from tests.llamacpp.files import write

    path = write(tmp_path / "a.gguf", **{"tokenizer.ggml.pre": "qwen2"})
    command = [sys.executable, "-c", PROGRAM, path, json.dumps(TOOLS)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.stdout.splitlines() == ["shell_kill", "[]", "True 0"], done.stderr


@pytest.mark.parametrize("enabled", [False, True])
def test_a_failed_load_leaves_the_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(MaskingError):
            ToolMask.from_pretrained("absent.gguf", TOOLS)
        assert gc.isenabled() == enabled
    finally:
        gc.enable()
