"""The model reads all that the user gave, and what a template can take is left as it is."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from benchmarks.formats import inputs
from masking import Choice, Conversation, ToolMask
from tests import support
from tests.drive import prompt_ids
from tests.formats.support import READABLE, exchange, mask_for, says, text_of, tokenizer_for

SYSTEM, DEVELOPER = says("system", "Be brief."), says("developer", "Use metres.")
USER, ANSWER, MORE = says("user", "Open it."), says("assistant", "Done."), says("user", "More")
TURN, RESULT = exchange(("abcDEF123", "shell_run", {"command": "ls"}))
PLAIN_TOOLS = [support.TOOLS[0], support.TOOLS[3]]


def shown(name, messages, tools=PLAIN_TOOLS):
    return text_of(name, prompt_ids(mask_for(name, tools), messages))


@pytest.mark.parametrize("name", READABLE)
def test_every_piece_of_text_reaches_the_prompt(name):
    first = 4 * READABLE.index(name)
    assert list(inputs.problems(tokenizer_for(name), range(first, first + 4))) == []


@pytest.mark.parametrize("name", READABLE)
def test_the_history_of_a_coding_agent_is_shown_once(name):
    late = says("system", "Three files changed.")
    spoken = {**TURN, "content": "Listing."}
    messages = [SYSTEM, DEVELOPER, USER, MORE, spoken, RESULT, late, ANSWER, says("user", "Why?")]
    text = shown(name, messages)
    assert [text.count(message["content"]) for message in messages] == [1] * len(messages)


def digest_of_prompts(name):
    """Of histories that every template wrote whole in an earlier release, on 1 January 2025."""
    mask, on_that_day = mask_for(name, PLAIN_TOOLS), {"strftime_now": lambda _: "2025-01-01"}
    two = exchange(("a", "shell_run", {"command": "<b>"}), ("b", "browser_open", {"url": "é"}))
    histories = [
        [USER],
        [SYSTEM, USER, ANSWER, MORE],
        [SYSTEM, USER, TURN, {**RESULT, "content": '{"files": ["a"]}'}],
        [USER, *two, ANSWER, MORE, {**TURN, "reasoning_content": "Hm."}, RESULT],
    ]
    ids = [prompt_ids(mask, messages, on_that_day) for messages in histories]
    return sha256(json.dumps(ids).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", READABLE)
def test_an_ordinary_history_keeps_the_ids_that_it_had(name):
    before = json.loads((Path(__file__).parent / "saved" / "prompts.json").read_bytes())
    assert digest_of_prompts(name) == before[name]


@pytest.mark.parametrize(
    ("name", "given", "same_as"),
    [
        ("Qwen3.6", [SYSTEM, DEVELOPER, USER], [says("system", "Be brief.\n\nUse metres."), USER]),
        ("Qwen3.6", [USER, DEVELOPER], [says("user", "Open it.\n\nUse metres.")]),
        ("name_then_json", [USER, MORE], [says("user", "Open it.\n\nMore")]),
        ("Llama-3.2", [SYSTEM, TURN, RESULT], [SYSTEM, says("user", ""), TURN, RESULT]),
        ("tagged", [{**USER, "name": "Ingrid"}], [says("user", "Ingrid: Open it.")]),
        (
            "json_bare",
            [USER, {**TURN, "content": "Done."}, RESULT],
            [USER, ANSWER, TURN, RESULT],
        ),
    ],
)
def test_what_has_no_place_goes_to_the_nearest(name, given, same_as):
    assert shown(name, given) == shown(name, same_as)


@pytest.mark.parametrize(
    ("name", "messages", "text"),
    [
        ("Mistral-Small-3.2", [USER, {**TURN, "content": "Hm."}, RESULT], "]Hm.[TOOL_CALLS]shell"),
        ("Mistral-Small-3.2", [USER, TURN, RESULT, MORE], "[/TOOL_RESULTS][AVAILABLE_TOOLS]"),
        ("Qwen3.6", [USER, says("assistant", "Cut at </think>, ok."), MORE], "Cut at </think>, ok"),
        ("Qwen3.6", [USER, says("assistant", "<think>Hm</think>Yes"), MORE], "assistant\nYes"),
        ("Nemotron-Nano-v2", [says("user", "Open /srv/thinking.")], "Open /srv/thinking."),
        ("Kimi-K2-Thinking", [{**USER, "name": "Ingrid"}], "Ingrid<|im_middle|>Open it."),
        ("gpt-oss", [USER, TURN, {**RESULT, "content": {"a": ["<b>"]}}], '|>{"a": ["<b>"]}<|end|>'),
    ],
)
def test_a_part_that_a_template_would_lose_is_written(name, messages, text):
    assert text in shown(name, messages)


def test_a_conversation_starts_from_several_system_messages_and_encodes_a_result_once():
    tokenizer = tokenizer_for("Llama-3.2")
    model, mask = support.tiny_model(tokenizer), mask_for("Llama-3.2")
    conversation = Conversation(model, mask, messages=[SYSTEM, DEVELOPER, USER, TURN])
    conversation.observe(*conversation.pending, {"depth": 41})
    text = tokenizer.decode(conversation.ids)
    assert all(part in text for part in ("Be brief.", "Use metres.", '\n\n{"depth": 41}<'))


class Place(BaseModel):
    postcode: str = Field(pattern="^[0-9]{4}$", description="Four digits.")
    kind: Literal["quay", "buoy"]


class Ship(BaseModel):
    """Sends a crate."""

    stops: list[Place]
    back: Place | None
    crates: int = Field(le=731)
    description: str = Field(description="What is in it.")


@pytest.mark.parametrize(
    "name", ["gpt-oss", "Gemma-4-31B", "FunctionGemma", "Seed-OSS", "Apertus", "tagged"]
)
def test_a_nested_model_is_shown_with_all_that_it_is_held_to(name):
    text = shown(name, [USER], [Ship])
    assert all(part in text for part in ("[0-9]{4}", "Four digits.", "buoy", "731", "What is in"))
    assert ("$ref" in text) == (name == "tagged")


def test_references_that_stand_for_millions_of_values_are_not_inlined():
    levels = {
        f"L{n}": {
            "type": "object",
            "properties": {key: {"$ref": f"#/$defs/L{n + 1}"} for key in "ab"},
        }
        for n in range(24)
    }
    schema = {"properties": {"x": {"$ref": "#/$defs/L0"}}, "$defs": {**levels, "L24": {"const": 7}}}
    text = shown("gpt-oss", [USER], [{"name": "f", "parameters": schema}])
    assert '"L24": {"const": 7}' in text and len(text) < 100_000


@pytest.mark.parametrize("name", READABLE)
@pytest.mark.parametrize("messages", [[USER], [USER, TURN, RESULT]], ids=["user", "result"])
def test_an_answers_schema_is_appended(name, messages):
    mask = mask_for(name)
    plain, asked = (
        text_of(name, mask.prompt(messages, choice, prefill=False)["input_ids"][0])
        for choice in (Choice.auto(), Choice.auto(answer=Place))
    )
    last = messages[-1]["content"]
    assert asked.startswith(plain.rpartition(last)[0] + last)
    assert "Four digits." in asked.rpartition(last)[2]
    assert asked.endswith(mask.format.after_user.header)


def test_a_conversation_shows_a_schema_once_for_each_request():
    tokenizer, choice = tokenizer_for("tagged"), Choice.none(answer={"enum": ["quay"]})
    mask = ToolMask(tokenizer, PLAIN_TOOLS)
    conversation = Conversation(support.tiny_model(tokenizer), mask, messages=[USER])
    for notes in 1, 2:
        conversation.step(choice), conversation.step(choice)
        assert tokenizer.decode(conversation.ids).count('{"enum": ["quay"]}') == notes
        conversation.add_user("Today's date is now Friday, so again.")  # No note of ours.
