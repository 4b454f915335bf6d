"""A past call, read back by the parser, has the arguments that it was given and no others."""

import pytest

from masking import ToolMask
from tests import support
from tests.drive import (
    Call,
    write_calls,
)
from tests.formats.support import OWN, REAL, exchange, says, tokenizer_for

TEXT = {"type": "string"}
PROPERTIES = {"a": TEXT, "list": {"type": "array", "items": TEXT}, "root": TEXT}
TOOLS = [support.tool("f", PROPERTIES, [])]
ASK = says("user", "Go.")
# Real templates whose strings end in ways that none of ours do.
OTHERS = ("Kimi-K3", "Llama-4-pythonic-vllm", "MiniCPM5", "MiniMax-M2", "Seed-OSS", "FunctionGemma")


def read_back(mask, tokenizer, arguments):
    """The turn that the parser sees in a prompt's own ids for a past call."""
    format = mask.format
    ids = mask.prompt([ASK, *exchange(("1", "f", arguments))], "auto")["input_ids"][0].tolist()
    before = tokenizer.decode(ids).partition(ASK["content"])
    header = "".join(before[:2]) + "".join(before[2].partition(format.after_user.header)[:2])
    start = next(n for n in range(len(ids)) if len(tokenizer.decode(ids[:n])) >= len(header))
    end = ids.index(tokenizer.convert_tokens_to_ids(format.end_of_calls), start)
    return mask.parse(ids[: end + 1])


@pytest.mark.parametrize("name", [*OWN, *(name for name in OTHERS if name in REAL)])
def test_a_value_that_spells_another_parameter_stays_one_value(name):
    tokenizer = tokenizer_for(name)
    mask = ToolMask(tokenizer, TOOLS)
    for first in ("FIRST", ["FIRST"]):
        key = "a" if first == "FIRST" else "list"
        written = write_calls(mask.format, [Call("f", {key: first, "root": "LAST"})])
        forged = written[written.index("FIRST") : written.index("LAST") + len("LAST")]
        turn = read_back(mask, tokenizer, {key: forged if key == "a" else [forged]})
        (call,) = turn.calls
        assert list(call.arguments) == [key]
        value = call.arguments[key] if key == "a" else call.arguments[key][0]
        assert value.replace("\\x22", '"').replace("\\", "") == forged
