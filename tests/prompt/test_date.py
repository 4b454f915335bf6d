"""Templates are told the real day, and a conversation keeps its first."""

from datetime import date

import pytest

from masking import Choice, Conversation, ToolMask
from masking.formats import template
from masking.prompt import transcript
from tests import support
from tests.drive import prompt_ids
from tests.support import ASK, HERMES_SOURCE, TOOLS

TOKENIZER = support.tokenizer("bytes")
STATING = "frame.system ~ {} -}}}}"
DATED = HERMES_SOURCE.replace("frame.system -}}", STATING.format("strftime_now('%F %H:%M')"))


@pytest.fixture
def on(monkeypatch):
    def set_day(day):
        clock = type("Clock", (date,), {"today": staticmethod(lambda: date(2031, 5, day))})
        for module in template, transcript:
            monkeypatch.setattr(module, "date", clock)

    return set_day


@pytest.mark.parametrize(
    ("expression", "variables", "stated"),
    [
        ("strftime_now('%F %H:%M')", {}, "2031-05-06 00:00"),
        ("date_string | default('26 Jul 2024')", {}, "06 May 2031"),
        ("date_string", {"date_string": "Easter"}, "Easter"),
    ],
)
def test_a_template_is_told_the_day(on, expression, variables, stated):
    on(6)
    source = HERMES_SOURCE.replace("frame.system -}}", STATING.format(expression))
    mask = ToolMask(TOKENIZER, TOOLS, template=source)
    assert stated in TOKENIZER.decode(prompt_ids(mask, ASK, variables))


def test_a_later_day_is_appended_once_also_after_a_load_and_a_change_of_tools(on, tmp_path):
    on(6)
    model = support.tiny_model(TOKENIZER)
    mask = ToolMask(TOKENIZER, TOOLS, template=DATED, focus=True)
    Conversation(model, mask, messages=ASK).save(tmp_path / "run.json")
    on(7)
    conversation = Conversation.load(tmp_path / "run.json", model, mask)
    for _ in range(2):
        turn = conversation.step(Choice.specified("browser_close", max_calls=1))
        conversation.observe(*turn.calls, "Closed.")
    before = conversation.ids
    on(8)
    conversation.add_user("And tomorrow?")
    text = TOKENIZER.decode(conversation.ids)
    assert conversation.ids[: len(before)] == before
    assert [text.count(f"2031-05-0{day}") for day in (6, 7, 8)] == [1, 1, 1]
    assert text.index("2031-05-06") < text.index("browser_close")
    assert conversation.messages[-1]["content"] == "And tomorrow?"


def test_a_template_that_states_no_date_gets_no_later_one(on):
    on(6)
    conversation = Conversation(support.tiny_model(TOKENIZER), ToolMask(TOKENIZER, TOOLS))
    on(7)
    conversation.add_user("Hello.")
    assert "2031" not in TOKENIZER.decode(conversation.ids)
