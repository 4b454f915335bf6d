"""Outputs and conversations in the forms that researchers hold them in."""

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from transformers import pipeline

from masking import Choice, Conversation, MaskingError, ToolMask
from masking.formats.writer import Call, write_calls
from tests.decoding.models import MASK, TOKENIZER, ask, header, scripted, shared
from tests.formats.support import READABLE, exchange, mask_for, tokenizer_for
from tests.support import ASK, TOOLS, call

OPEN = call("browser_open", {"url": "café"})
CALLS = [("browser_open", {"url": "café"})]
HISTORY = [*ASK, *exchange(("call00001", "shell_run", {"command": "ls"}))]


def made(turn):
    assert not turn.rejected and turn.finish == "tool_calls"
    return [(one.name, one.arguments) for one in turn.calls]


@pytest.mark.parametrize("name", READABLE)
def test_text_is_parsed_as_its_ids_are_in_every_format(name):
    mask, tokenizer = mask_for(name), tokenizer_for(name)
    form, prompt = mask.format, header(HISTORY, mask)
    written = write_calls(form, [Call(*CALLS[0])])
    ids = prompt + tokenizer.encode(written + form.end_of_calls, add_special_tokens=False)
    assert mask.parse(tokenizer.decode(ids)).calls == mask.parse(ids).calls
    thought = f"{form.think_open}Hm.{form.think_close}"
    for text in written, written + form.end_of_calls, thought + written:
        assert made(turn := mask.parse(text)) == CALLS
    assert turn.reasoning == "Hm."
    cut = mask.parse(written[: written.index("fé")])
    assert (cut.calls, cut.finish, cut.rejected[0].reason) == ([], "length", "cut_off")
    reply = mask.parse(form.before_answer + "Hello.")
    assert (reply.text, reply.finish) == ("Hello.", "stop")


def test_text_from_any_tokenizer(tokenizer):
    mask = ToolMask(tokenizer, TOOLS)
    prompt = header(HISTORY, mask)
    assert made(mask.parse(tokenizer.decode(prompt) + OPEN + tokenizer.eos_token)) == CALLS
    assert made(mask.parse([OPEN])) == CALLS
    assert mask.parse(tokenizer.decode(prompt) + "Hel").finish == "length"
    assert mask.parse(OPEN, "none").calls == mask.parse("").calls == []
    assert mask.parse(OPEN, Choice.auto("shell_*")).rejected[0].reason == "forbidden_tool"
    assert mask.parse("12", Choice.none(answer={"type": "integer"})).answer == 12
    # The history's call must not be handed out again.
    with pytest.raises(MaskingError, match="skip_special_tokens=False"):
        mask.parse(tokenizer.decode(prompt, skip_special_tokens=True) + "Done.")


def test_text_whose_start_was_in_the_prompt():
    for choice in Choice.required(), Choice.specified("browser_*"):
        assert made(MASK.parse(OPEN.removeprefix(MASK.prefill(choice)), choice)) == CALLS
        assert made(MASK.parse(OPEN, choice)) == CALLS
        assert MASK.parse("I can't.", choice).text == "I can't."
    thinking = mask_for("tagged_always_thinking")
    quoting = [("shell_run", {"command": "echo </think>"})]
    first, second = (write_calls(thinking.format, [Call(*one)]) for one in CALLS + quoting)
    turn = thinking.parse(f"Not {first}.</think>\n\n{second}")
    assert made(turn) == quoting and turn.reasoning.startswith("Not")
    assert made(thinking.parse(second)) == made(MASK.parse(call(*quoting[0]))) == quoting


def test_a_pipelines_output():
    generate = pipeline("text-generation", scripted(OPEN, ASK), tokenizer=TOKENIZER, device="cpu")
    prompt = TOKENIZER.decode(header(ASK))
    for options in {}, {"return_full_text": False}, {"return_tensors": True}:
        output = generate(prompt, do_sample=False, **options)
        assert made(MASK.parse(output)) == made(MASK.parse(output[0])) == CALLS
    with pytest.raises(MaskingError, match="one output, but got 2"):
        MASK.parse(output * 2)


def test_a_chat_pipelines_output():
    def parse(**fields):
        return MASK.parse([{"generated_text": [*HISTORY, {"role": "assistant", **fields}]}])

    assert made(parse(content=OPEN)) == CALLS
    calls = exchange(("1", *CALLS[0]), ("2", "shell_kill", {"pid": 0}))[0]["tool_calls"]
    turn = parse(content="Sure.", thinking="Hm.", tool_calls=calls)
    assert (turn.text, turn.reasoning, turn.calls[0].arguments) == ("Sure.", "Hm.", CALLS[0][1])
    assert turn.rejected[0].reason == "invalid_arguments"
    with pytest.raises(MaskingError, match="role 'user'"):
        MASK.parse({"generated_text": ASK})


def columns(rows):
    dataset = Dataset.from_dict({"column": rows})
    return [
        tuple(rows),
        np.array(rows, dtype=object),
        pd.Series(rows, index=range(5, 5 + len(rows))),
        dataset["column"],
        dataset.to_pandas()["column"],  # Each list in it is an array, at any depth.
        dataset.data["column"],
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [ASK],
        [ASK, ask("Close it.")],
        [ASK, [*ASK, *exchange(("1", "shell_run", {"command": "ls", "flags": ["-l", "-a"]}))]],
    ],
    ids=["one", "even", "ragged"],
)
def test_a_column_of_conversations_is_a_batch(rows):
    choices = ["required", "none"][: len(rows)]
    expected = MASK.prompt(rows, choices)["input_ids"]
    turns = MASK.generate(shared(), rows, choices, max_new_tokens=2)
    for column, chosen in zip(columns(rows), columns(choices), strict=True):
        assert MASK.prompt(column, chosen)["input_ids"].equal(expected)
        assert MASK.generate(shared(), column, chosen, max_new_tokens=2) == turns
        scores = expected.new_zeros(len(rows), len(TOKENIZER)).float()
        masked = MASK.processor(chosen)(expected, scores)
        assert masked.equal(MASK.processor(choices)(expected, scores))
        with pytest.raises(MaskingError, match="one conversation"):
            MASK.stream(shared(), column, "auto")


def test_a_cell_of_a_column_is_one_conversation():
    cell = Dataset.from_dict({"messages": [HISTORY]}).to_pandas()["messages"][0]
    assert isinstance(cell, np.ndarray) and header(cell) == header(HISTORY)
    ours, expected = (Conversation(shared(), MASK, messages=one) for one in (cell, HISTORY))
    assert ours.ids == expected.ids
