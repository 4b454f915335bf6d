from benchmarks.narrow.cases import draw
from benchmarks.narrow.measure import measure, table
from masking import ToolMask
from tests.decoding.models import TOKENIZER, scripted
from tests.support import ASK, call

PROPERTIES = {"city": {"type": "string"}, "days": {"type": "integer"}, "wind": {"type": "boolean"}}
FUNCTION = {
    "name": "get.weather",
    "parameters": {"type": "dict", "properties": PROPERTIES, "required": ["city", "days"]},
}


def entry(city, wind):
    accepted = {"city": [city], "days": [4], "wind": wind}
    question = {"id": city, "question": [ASK], "function": [FUNCTION]}
    return question, {"ground_truth": [{"get.weather": accepted}]}


ENTRIES = [entry("Oslo", [True]), entry("OSLO", [True, ""]), entry("Rome", [True])]


def test_a_trial_says_whether_its_narrow_leaves_a_right_call():
    trials = {(t.case.id, t.kind, t.possible): t.narrow for t in draw(ENTRIES, 9)}
    assert trials["Oslo", "string", False] == {"city": {"enum": ["Rome"]}}  # "OSLO" would be right.
    assert trials["Oslo", "string", True] == {"city": {"enum": ["Rome", "Oslo"]}}
    assert trials["Oslo", "number", True] == {"days": {"minimum": 2, "maximum": 8}}
    assert trials["Oslo", "key", False] == trials["OSLO", "key", True] == {"wind": False}
    assert len(trials) == 15 and len(draw(ENTRIES, 1)) == 6


def test_a_substitution_is_counted_as_caught_and_a_right_call_as_kept():
    trials = [t for t in draw(ENTRIES, 9) if (t.case.id, t.kind) == ("Oslo", "string")]
    text = call("get_weather", {"city": "Oslo", "days": 4, "wind": True})
    model = scripted(text, ASK, mask=ToolMask(TOKENIZER, trials[0].case.tools))
    rows = [measure(model, TOKENIZER, trial, 0.5) for trial in trials]
    assert [row["arguments"]["city"] for row in rows] == ["Rome", "Oslo"]
    assert "| string | 1 of 1 | 0 of 1 |" in table(rows)
